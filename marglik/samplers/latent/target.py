"""The posterior of a latent model's parameters that are not random."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from marglik.errors import InputError
from marglik.likelihood.joint.estimate import JointEstimate, calculating
from marglik.models.latent import Latent
from marglik.models.structured.formula_latent import FormulaLatent
from marglik.numerics.arrays import Floats, Integers
from marglik.samplers.custom import CustomTarget
from marglik.samplers.density import Density, Start
from marglik.samplers.latent.frames import Frames, Outer, Weighted
from marglik.samplers.latent.integral import Integral, Rule

_STEP = 1e-4
# How many times the usual particles go into the one value of a target with no parameter.
_LONE_SHARE = 1000


@dataclass(frozen=True)
class Prior:
    """A function of the parameters by name, as a user's log prior is."""

    function: Callable[[Mapping[str, Floats], int], Floats]
    cost: float = 1e3

    def __call__(self, values: Mapping[str, Floats], count: int) -> Floats:
        return self.function(values, count) if values else np.zeros(count)


@dataclass(frozen=True, eq=False, kw_only=True)
class LatentTarget(CustomTarget):
    """A target whose likelihood is the integral over the effects: at first by Laplace's method."""

    likelihood: Integral

    starts_near_mode = True

    @classmethod
    def of_latent(cls, model: Latent) -> Self:
        """A model's posterior."""
        if isinstance(model, FormulaLatent) and model.model.outcome is None:
            model.prior.require_proper_posterior()
        outer, prior = Outer(model), Prior(model.log_prior)

        def log_prior(coordinates: Floats) -> Floats:
            values, log_jacobian = outer.entries(coordinates)
            return prior(outer.layout.split(values), len(values)) + log_jacobian

        with calculating(model):
            criterion = Weighted(model, log_prior)
            summit = criterion.summit()
            if (flat := criterion.search().flat(summit.information)).any():
                raise InputError(
                    f"The posterior of {outer.layout.names[flat.argmax()]} does not die away "
                    "towards its bound, so it is improper or nearly so. Give it a proper prior."
                )
            is_flat = isinstance(model, FormulaLatent) and model.prior.joints[0].flat
            if is_flat and len(JointEstimate(model, criterion.search(), summit).runaway):
                raise InputError(
                    "The posterior is improper: the data are separated where the prior is flat. "
                    "Give the coefficients a proper prior, such as Normal(0, 2.5), or the default."
                )
            return cls.of(outer.layout, Integral(Frames.about(criterion, summit)), prior)

    @property
    def frames(self) -> Frames:
        return self.likelihood.frames

    def unbiased(self) -> Self:
        """With estimates of the integral in place of Laplace's."""
        with calculating(self.frames.model):
            return replace(self, likelihood=self.likelihood.tuned())._settled()

    def keeping(self, kept: Integers, held: Floats, tie: Floats | None = None) -> Self:
        return super().keeping(kept, held, tie)._settled()

    def _settled(self) -> Self:
        """With no parameter left, one precise value is the evidence."""
        if self.dimension or not (rule := self.likelihood.rule).particles:
            return self
        precise = replace(
            self.likelihood, rule=rule._replace(particles=_LONE_SHARE * rule.particles)
        )
        with calculating(self.frames.model):
            value = float(precise(self.layout.split(self.held[None]), 1)[0])
        return replace(self, likelihood=replace(self.likelihood, known=value))

    @cached_property
    def smooth(self) -> Density:
        if not self.likelihood.rule.particles:
            return self
        return replace(self, likelihood=replace(self.likelihood, rule=Rule()))

    @property
    def gradient_cost(self) -> float:
        return 3.0

    @property
    def rounding(self) -> float:
        lone = 0.0 if self.dimension else math.sqrt(self.likelihood.rule.noise / _LONE_SHARE)
        return lone + (1e-5 if len(self.kept) < len(self.held) else 1e-8)

    def coordinates(self, points: Floats) -> Floats:
        """The model's outer coordinates at each row of ``points``."""
        return self.frames.coordinates(self.values(self.parameters(points)))

    def along(self, points: Floats, axes: Floats) -> tuple[Floats, Floats]:
        """Laplace's exact gradient; the prior and the change of coordinates are differenced."""
        frames, count = self.frames, axes.shape[1]
        steps = _STEP * np.vstack([np.zeros(len(axes)), axes.T, -axes.T])
        near = (points[:, None] + steps).reshape(-1, self.dimension)
        values, slopes = np.full(len(points), -math.inf), np.full((len(points), count), math.nan)
        with np.errstate(all="ignore"):
            priors = self.log_prior(self.parameters(near)).reshape(len(points), -1)
            moved = self.coordinates(near).reshape(len(points), len(steps), -1)
            for i in np.flatnonzero(np.isfinite(priors[:, 0])):
                with suppress(np.linalg.LinAlgError):
                    state = frames.laplace(frames.start(moved[i, 0]), 1e-8)
                    rises = (
                        priors[i] + (moved[i] - moved[i, 0]) @ state.gradient[frames.outer.places]
                    )
                    values[i] = state.value + priors[i, 0] + self.log_jacobian
                    slopes[i] = (rises[1 : count + 1] - rises[count + 1 :]) / (2 * _STEP)
        return np.where(values < math.inf, values, -math.inf), slopes

    def starts(self) -> list[Start]:
        frames = self.frames
        steps = np.vstack([np.zeros(len(frames.spread)), _STEP * frames.spread.T])
        entries = frames.outer.entries(frames.center[frames.outer.places] + steps)[0]
        # A hypothesis may have moved a bound past the centre, or next to it.
        ends, whole = ([own.lower, own.upper] for own in (self.layout, frames.outer.layout))
        sds = np.linalg.norm(entries[1:] - entries[0], axis=0) / _STEP
        margins = np.minimum(sds / 2, (ends[1] - ends[0]) / 4) * np.not_equal(ends, whole).any(
            axis=0
        )
        entries = entries + (entries[0].clip(ends[0] + margins, ends[1] - margins) - entries[0])
        near = np.linalg.solve(self.basis, (self.parameters_of(entries) - self.origin).T).T
        if not (np.isfinite(near).all() and self.smooth.log_density(near[:1])[0] > -math.inf):
            return super().starts()
        return [Start(near[0], np.linalg.qr((near[1:] - near[0]) / _STEP, mode="r").T)]
