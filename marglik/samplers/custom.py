"""The target of a model that the user wrote."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np

from marglik.errors import InputError
from marglik.models.custom import CustomModel, Layout, bounded, unbounded
from marglik.numerics.arrays import Flags, Floats, Integers
from marglik.samplers.density import Density, Start, whole_space

_SIZES, _MAX_SWEEPS = 8.0 ** np.arange(-14, 15), 20
_LOG_RANGE = 300.0
# Nanoseconds, by counts, for one Newton step from each of the starts.
_SEARCH_WORK = 1e7


class Batched(Protocol):
    """A log density at ``count`` points, whose parameters lie along the first axes."""

    @property
    def cost(self) -> float:
        """Rough nanoseconds for one point."""

    def __call__(self, values: Mapping[str, Floats], count: int) -> Floats: ...


@dataclass(frozen=True, eq=False, kw_only=True)
class CustomTarget(Density):
    """Its parameters are some of the model's entries, on the whole real line.

    Attributes
    ----------
    likelihood, own_prior
        Either may be left out.
    kept, tie, held
        The entries that vary, and the others: all values are ``held + tie @`` the kept ones.
    prior_at
        If given, the values that the prior reads in place of the entries that are not kept.
    unwarped
        The kept entries that are their own parameters, in spite of their bounds.
    stretch, about
        The prior of each entry is widened by this factor, about this value.
    """

    layout: Layout
    likelihood: Batched | None
    own_prior: Batched | None
    kept: Integers
    tie: Floats
    held: Floats
    unwarped: Flags
    prior_at: Floats | None = None
    stretch: Floats | float = 1.0
    about: Floats | float = 0.0

    no_mode = (
        "it is improper, or its highest point is on an edge or down a funnel. Declare every edge "
        "as a Parameter's bound, and write hierarchical models non-centred."
    )

    @classmethod
    def of(cls, layout: Layout, likelihood: Batched | None, prior: Batched | None) -> Self:
        """The product of the functions, over all entries."""
        size = len(layout.names)
        return cls(
            layout=layout,
            likelihood=likelihood,
            own_prior=prior,
            kept=np.arange(size),
            tie=np.eye(size),
            held=np.zeros(size),
            unwarped=np.zeros(size, bool),
            **whole_space(size),
        )

    @classmethod
    def posterior(cls, model: CustomModel) -> Self:
        """A model's posterior. Its functions are compiled now, so that their cost is known."""
        target = cls.of(model.layout, model.log_likelihood, model.log_prior)
        target.log_density(target._candidates[:1])
        return target

    def keeping(self, kept: Integers, held: Floats, tie: Floats | None = None) -> Self:
        """The density of only these entries, with the others held or tied to them."""
        if tie is None:
            tie, held = np.eye(len(held))[:, kept], np.where(np.isin(self.kept, kept), 0.0, held)
        space = whole_space(len(kept))
        return replace(self, kept=kept, tie=tie, held=held, unwarped=self.unwarped[kept], **space)

    @property
    def cost(self) -> float:
        return 200.0 + sum(
            function.cost for function in (self.likelihood, self.own_prior) if function
        )

    @property
    def has_prior(self) -> bool:
        return self.own_prior is not None

    @cached_property
    def _bounds(self) -> tuple[Floats, Floats]:
        """Of each parameter: its own, and those of the entries that are tied to it alone."""
        alone = (self.tie != 0) & (np.count_nonzero(self.tie, axis=1) == 1)[:, None]
        limits = np.array([self.layout.lower, self.layout.upper]) - self.held
        ends = np.sort(limits[:, :, None] / np.where(alone, self.tie, 1.0), axis=0)
        lower = np.where(alone, ends[0], -np.inf).max(axis=0, initial=-np.inf)
        upper = np.where(alone, ends[1], np.inf).min(axis=0, initial=np.inf)
        return np.where(self.unwarped, -np.inf, lower), np.where(self.unwarped, np.inf, upper)

    def values(self, parameters: Floats) -> Floats:
        """All the model's entries at each row of ``parameters``."""
        return bounded(parameters, *self._bounds)[0] @ self.tie.T + self.held

    def parameters_of(self, values: Floats) -> Floats:
        """The inverse of ``values``."""
        return unbounded(values[:, self.kept], *self._bounds)

    def scale_rows(self) -> Floats:
        return np.eye(len(self.kept))[np.isfinite(self._bounds).any(axis=0)]

    def _call(self, function: Batched | None, values: Floats, valid: Flags) -> Floats:
        """Only within the bounds; a value that is held may lie on one."""
        out, layout = np.full(len(values), -math.inf), self.layout
        inside = np.where(
            self.tie.any(axis=1),
            (values > layout.lower) & (values < layout.upper),
            (values >= layout.lower) & (values <= layout.upper),
        )
        valid = valid & inside.all(axis=1)
        out[valid] = function(layout.split(values[valid]), valid.sum()) if function else 0.0
        return out

    @cached_property
    def _edges(self) -> Floats:
        """The least and greatest parameters whose values a double tells from the bounds."""
        ends = np.array(self._bounds)
        with np.errstate(all="ignore"):
            unit = np.where(np.isfinite(ends).all(axis=0), ends[1] - ends[0], 1.0)
            reach = np.clip(-np.log(1e-10 * np.abs(ends) / unit), 5.0, _LOG_RANGE)
        reach = np.where(np.isfinite(ends), reach, _LOG_RANGE)
        return np.where(np.isfinite(ends).any(axis=0), reach, np.inf) * [[-1], [1]]

    def _continued(self, density: Callable[[Floats], Floats], parameters: Floats) -> Floats:
        """Past an edge a density goes on as the power law that it is, as a vague gamma must."""
        within = np.clip(parameters, *self._edges)
        values, beyond = density(within), parameters - within
        if (far := beyond.any(axis=1) & np.isfinite(values)).any():
            length = np.abs(beyond[far]).max(axis=1)
            inner = density(within[far] - beyond[far] / length[:, None])
            # So far out, a rise is rounding; followed on, it would outweigh the whole posterior.
            values[far] += length * np.where(
                inner > -math.inf, np.fmin(values[far] - inner, 0), -np.inf
            )
        return values

    def _log_prior(self, parameters: Floats) -> Floats:
        values = self.values(parameters)
        if self.prior_at is not None:
            values = np.where(np.isin(np.arange(len(self.held)), self.kept), values, self.prior_at)
        if np.any(self.stretch != 1.0):
            values = self.about + (values - self.about) / self.stretch
        log_jacobian = (
            bounded(parameters, *self._bounds)[1].sum(axis=1) - np.log(self.stretch).sum()
        )
        return self._call(self.own_prior, values, np.ones(len(values), bool)) + log_jacobian

    def _log_joint(self, parameters: Floats) -> Floats:
        prior = self._log_prior(parameters)
        return prior + self._call(self.likelihood, self.values(parameters), prior > -math.inf)

    def log_prior(self, parameters: Floats) -> Floats:
        return self._continued(self._log_prior, parameters)

    def log_joint(self, parameters: Floats) -> Floats:
        return self._continued(self._log_joint, parameters)

    @cached_property
    def _candidates(self) -> Floats:
        """Parameters to try: the user's start or the middle, then ever more scattered ones."""
        given = self.parameters_of(self.layout.start[None])[0]
        noise = np.random.default_rng(0).standard_normal((256, len(given)))
        scatter = np.append(0.0, np.geomspace(1, 30, len(noise) - 1))[:, None]
        return np.where(np.isnan(given), 0.0, given) + scatter * noise

    def starts(self) -> list[Start]:
        inverse = np.linalg.inv(self.basis)
        points = (self._candidates - self.origin) @ inverse.T
        finite = points[self.log_density(points) > -math.inf]
        if not len(finite):
            raise InputError(
                "The log density is not finite at any point that was tried. Check the functions, "
                "the bounds, and the data for missing values; or give each Parameter a start."
            )
        count = int(np.clip(_SEARCH_WORK / (self.cost * self.dimension * self.gradient_cost), 1, 6))
        nearer = map(self._nearer, finite[:: 1 + len(finite) // 16][:count])
        return [Start(point, self._steps(point)) for point in nearer]

    def _nearer(self, point: Floats) -> Floats:
        """Climb by coordinates, in steps of any magnitude, until Newton's method is safe."""
        steps = np.concatenate([[0.0], _SIZES, -_SIZES])
        for _ in range(_MAX_SWEEPS):
            gain = 0.0
            for axis in np.eye(len(point)):
                values = self.log_density(trials := point + np.outer(steps, axis))
                point, gain = trials[values.argmax()], gain + values.max() - values[0]
            if gain < 10:
                break
        return point

    def _steps(self, point: Floats) -> Floats:
        """For each coordinate, about the largest step over which the log density bends by 1."""
        steps = np.multiply.outer(_SIZES, np.eye(len(point))).reshape(-1, len(point))
        values = self.log_density(np.vstack([point, point + steps, point - steps]))
        with np.errstate(invalid="ignore"):
            bend = np.abs(values[1:].reshape(2, len(_SIZES), -1).sum(axis=0) - 2 * values[0])
        gentle = np.logical_and.accumulate(bend < max(1.0, 1e-6 * abs(values[0])))
        return np.diag(_SIZES[np.maximum(gentle.sum(axis=0) - 1, 0)])
