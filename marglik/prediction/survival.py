"""Relative risks and survival curves."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy import special

from marglik.likelihood.joint.estimate import JointEstimate
from marglik.models.baseline import Baseline
from marglik.models.latent import Values
from marglik.models.structured.survival import SurvivalLatent, outcome_of
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.threads import spans
from marglik.prediction.whole import Outlook

_CELLS = 2**22


class Risks(Outlook):
    """The hazard, relative to that of a row whose columns and frailties are all 0."""

    def working(self, eta: Floats, weights: Floats, more: Any) -> Floats:
        return np.asarray(special.logsumexp(eta, 0, weights[:, None, None]))

    def shown(self, working: Floats) -> Floats:
        return working if self.request.scale == "link" else np.exp(working)


@dataclass(frozen=True, eq=False)
class Curves(Outlook):
    """The chance of outliving each time. It works on the log of the cumulative hazard."""

    latent: SurvivalLatent
    times: Floats

    @cached_property
    def strata(self) -> Integers:
        return outcome_of(self.rows).strata[:, None]

    def more(self, values: Values, rng: Generator | None = None) -> Floats:
        """The log of the baseline's cumulative hazard; NaN once no one is followed."""
        baseline = self.latent.baseline(values, rng, averaged=rng is None)
        places = baseline.places(self.strata, self.times)
        logs = np.log(baseline.levels[places]) - baseline.shift
        return np.where(self.times > baseline.ends[self.strata], np.nan, logs)

    def working(self, eta: Floats, weights: Floats, more: Any) -> Floats:
        if len(eta) == 1:
            return np.asarray(eta[0] + more)
        hazards = np.exp(eta + more)
        failed = np.tensordot(weights, -np.expm1(-hazards), 1)
        lasted = special.logsumexp(-hazards, 0, weights[:, None, None])
        return np.log(-np.where(failed < 0.5, np.log1p(-failed), lasted))

    def shown(self, working: Floats) -> Floats:
        return working if self.request.scale == "link" else np.exp(-np.exp(working))

    def added_variance(self, estimate: JointEstimate, inputs: list[Any], slopes: Floats) -> Floats:
        """The baseline moves with the coefficients and frailties, and has its own error."""
        joint: Any = self.latent.joint
        baseline: Baseline = self.latent.baseline(self.latent.values_at(estimate.state.point))
        places, which = np.unique(baseline.places(self.strata, self.times), return_inverse=True)
        which, hazards = which.reshape(slopes.shape[1:]), baseline.hazards
        own = baseline.running(hazards.jumps / hazards.totals) / baseline.levels**2
        variances, across = np.nan_to_num(own[places]), np.zeros(slopes.shape)
        for part in spans(len(places), _CELLS // max(joint.size, len(hazards.risks)) + 1):
            gradients = (joint.by_column @ baseline.slopes(places[part])).T
            moved = _times_covariance(estimate, gradients)
            variances[part] += (moved * gradients).sum(axis=1)
            i, k = np.nonzero((which >= part.start) & (which < part.stop))
            for jacobian, out in zip(inputs, across, strict=True):
                out[i, k] = (jacobian @ moved.T)[i, which[i, k] - part.start]
        return slopes[0] * (slopes[0] * variances[which] + 2 * (slopes * across).sum(axis=0))


def _times_covariance(estimate: JointEstimate, rows: Floats) -> Floats:
    spread, factor, inner = estimate.spread, estimate.state.factor, estimate.criterion.inner
    out = np.nan * rows if spread is None else rows @ spread.T @ spread
    if factor is not None:
        out[:, inner] += factor.solve(rows[:, inner])
    return out
