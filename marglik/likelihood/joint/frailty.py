"""The criteria that only a Cox model has: gamma frailties exactly, and the second-order term."""

import math

import numpy as np

from marglik.errors import InputError
from marglik.likelihood.joint.laplace import TIGHT, Laplace, SecondOrder, State, find_peak
from marglik.models.cox_joint import CoxJoint
from marglik.models.effects import GammaEffects, stirling_rests
from marglik.models.formula import INTERCEPT
from marglik.models.structured.survival import SurvivalLatent
from marglik.numerics.arrays import Floats
from marglik.numerics.vector import LOG_2PI


class SharedGamma(Laplace):
    """The marginal likelihood of one gamma frailty, with the baseline profiled out.

    At the peak of h, the integral over a frailty exceeds its height by a function of a, the shape
    plus the level's events alone (Therneau, Grambsch and Pankratz 2003).
    """

    joint: CoxJoint

    def __init__(self, model: SurvivalLatent) -> None:
        super().__init__(model.joint, model.places(model.random), model.places(model.profiled))
        events = (self.joint.by_column @ self.joint.sets.events)[self.integrated]
        self.events, self.counts = np.unique(events, return_counts=True)
        self.log_sd = model.spans[model.effects[0].sds].start

    @property
    def is_exact(self) -> bool:
        return True

    def __call__(self, point: Floats, tolerance: float = TIGHT) -> State:
        assert self.block is not None
        peak = find_peak(self.joint, self.block, point, tolerance)
        shape = math.exp(-2 * point[self.log_sd])
        a = shape + self.events
        rests, slopes = stirling_rests(a, np.empty((2, len(a))))
        gradient = peak.gradient.copy()
        gradient[self.log_sd] -= 2 * shape * (self.counts @ (slopes - 0.5 / a))
        value = peak.value + float(self.counts @ (rests + 0.5 * (LOG_2PI - np.log(a))))
        return State(peak.point, value, gradient, peak.factor)


class SecondOrderFrailty(SecondOrder):
    """Given the baseline and the coefficients the frailties are independent (Ha and Lee 2003).

    For gamma frailties the term is 1 / 12a, the first of Stirling's series, and would diverge on
    levels with no event. So there the whole series is summed.
    """

    joint: CoxJoint

    def __init__(self, model: SurvivalLatent) -> None:
        Laplace.__init__(
            self, model.joint, model.places(model.random), model.places(model.profiled)
        )
        self.frailties = model.places([model.effects[0].u])
        self.is_gamma = isinstance(model.effects[0].term.distribution, GammaEffects)

    def correction(self, point: Floats) -> float:
        h2, h3, h4 = self.joint.held_bends(point, self.frailties)
        if self.is_gamma:
            return float(stirling_rests(-h2, np.empty((2, len(h2))))[0].sum())
        return self.term(h2, h3, h4)


def frailty_criterion(model: SurvivalLatent, integration: str) -> Laplace | None:
    """The criterion of this name, unless Laplace's is."""
    terms = model.model.random
    is_shared = [(term.names, term.field) for term in terms] == [((INTERCEPT,), None)]
    if integration == "auto" and is_shared and isinstance(terms[0].distribution, GammaEffects):
        is_restricted = bool(set(model.coefficients) & set(model.random))
        return SecondOrderFrailty(model) if is_restricted else SharedGamma(model)
    if integration != "laplace2":
        return None
    if not is_shared:
        raise InputError(
            "The second-order term needs one shared frailty, as in (1 | g). Use "
            "integration='laplace'."
        )
    return SecondOrderFrailty(model)
