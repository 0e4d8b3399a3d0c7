"""The profile of a Laplace criterion in any parameter, effect or reported quantity."""

import copy
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse, special

from marglik.errors import InputError
from marglik.likelihood.joint.estimate import JointEstimate, calculating, outer_search, warped
from marglik.likelihood.joint.laplace import TIGHT, Laplace, State
from marglik.likelihood.joint.search import Search
from marglik.likelihood.paths import NOT_CONVERGED, ONLY_LOCAL, Path, Pivot
from marglik.models.custom import bounded, unbounded
from marglik.numerics.arrays import Floats, Integers

# How far from the estimate, in the log or logit, a value stands for a finite or infinite bound.
_TO_FINITE, _TO_INFINITE = 10.0, 30.0
_HOPELESS = 500.0
_NO_DENSITY = (
    "{} has no predictive likelihood, because a variance can shrink to zero around it. Sample the "
    "model with target='h-likelihood'."
)


@dataclass(frozen=True, eq=False)
class Station:
    """The maximum with the quantity at a working ``value``, and the profile's slope there."""

    value: float
    loglik: float
    slope: float
    point: Floats
    information: Floats | None


class _Held(Laplace):
    """A criterion in which one coordinate moves so that the path's quantity keeps its value.

    That coordinate's place in the gradient holds the derivative in the value.
    """

    def __init__(self, path: "JointPath", value: float) -> None:
        vars(self).update(vars(path.found.criterion))
        self.path, self.value = path, value

    def __call__(self, point: Floats, tolerance: float = TIGHT) -> State:
        path, point, j = self.path, point.copy(), self.path.coordinate
        for _ in range(50):
            working, rates = path.working(point)
            if abs(gap := self.value - working) <= 1e-9 * path.first_step + 1e-14 * abs(working):
                state = path.found.criterion(point, tolerance)
                gradient = state.gradient - (slope := state.gradient[j] / rates[j]) * rates
                gradient[j] = slope
                return replace(state, gradient=gradient)
            point[j] += gap / rates[j]
        raise np.linalg.LinAlgError("The quantity cannot take this value.")


class JointPath(Path):
    """The path of entry j of a named array, which lies within ``limits`` if they are known.

    A random entry is taken out of the integral, which gives its predictive h-likelihood. For any
    other, coefficients that REML integrated are first estimated by ML.
    """

    first_order = "they are for regressions of one predictor without random effects"

    def __init__(
        self,
        found: JointEstimate,
        label: str,
        entry: tuple[str, int],
        limits: tuple[float, float] | None = None,
    ) -> None:
        self.name, self._quantity = label, found.model.scalar(*entry)
        with calculating(found.model):
            used = np.flatnonzero(self._quantity(found.state.point)[1])
            self.found = found = _with_outer(found, label, used)
            point, self.loglik = found.state.point, found.state.value
            self._limits = np.array(limits or self._range(used))[:, None]
            #: What its lower limit is reported as.
            self.least = float(self._limits[0, 0])
            if np.isinf(self._limits).all() and len(used) > 1 and found.on_boundary[used].any():
                raise InputError(f"{label} rests on a parameter at its bound; profile that one.")
            self.centre, rates = self.working(point)
            self._se = math.sqrt(found.variances(sparse.csr_array(rates[None]))[0])
            scales = np.zeros(len(point))
            scales[found.search.free] = found.search.scales(found.state)
        self.coordinate = int(np.argmax(np.abs(rates) * scales))
        self._rough = float(np.abs(rates) @ scales)
        self._stations = [Station(self.centre, self.loglik, 0.0, point, None)]
        if is_bounded := np.isfinite(self._limits).any():
            reach = np.where(np.isfinite(self._limits[:, 0]), _TO_FINITE, _TO_INFINITE)
            self.bounds = (self.centre - reach[0], self.centre + reach[1])
        if found.on_boundary[used].all():
            rises = (
                found.nearest_bound(self.coordinate) == found.model.layout.upper[self.coordinate]
            )
            side = int(rises == (rates[self.coordinate] > 0))
            self._se, self._rough = math.nan, 3 * self._rough
            if is_bounded:
                ends = self.centre + _TO_INFINITE * (np.arange(2) - side)
                self.runs_off, self.bounds = float(self._limits[side, 0]), tuple(ends.tolist())

    def _range(self, used: Integers) -> tuple[float, float]:
        """That of a quantity of one log or logit alone, from its values far out."""
        if len(used) > 1 or not warped(self.found.model)[used].all():
            return -math.inf, math.inf
        points = np.tile(self.found.state.point, (2, 1))
        points[:, used[0]] = -800.0, 800.0
        low, high = sorted(self._quantity(point)[0] for point in points)
        here = self._quantity(self.found.state.point)[0]
        low, high = (0.0 if abs(end) < 1e-150 else end for end in (low, high))
        return (low, high) if low < here < high else (-math.inf, math.inf)

    def working(self, point: Floats) -> tuple[float, Floats]:
        """The quantity on the working scale, and its gradient."""
        natural, rates = self._quantity(point)
        working = unbounded(np.array([natural]), *self._limits)
        return float(working[0]), rates * np.exp(-bounded(working, *self._limits)[1][0])

    @property
    def se(self) -> float:
        return self._se

    @property
    def first_step(self) -> float:
        return self._se if self._se > 0 else self._rough

    def to_natural(self, working: float) -> float:
        if working in self.bounds:
            return float(self._limits[1, 0]) if self.bounds.index(working) else self.least
        return float(bounded(np.array([working]), *self._limits)[0][0])

    def to_working(self, natural: float) -> float:
        for limit, edge in zip((self.least, self._limits[1, 0]), self.bounds, strict=True):
            if natural == limit and math.isfinite(limit):
                return edge
        return float(unbounded(np.array([natural]), *self._limits)[0])

    def computing(self) -> AbstractContextManager[Any]:
        return calculating(self.found.model)

    def chance(self, root: float, value: float) -> float:
        """On a bound, half of the estimates lie on it too (Self and Liang 1987)."""
        tails = 1 if value in self.bounds and abs(root) > 1e-3 else 2
        return float(tails * special.ndtr(-abs(root)))

    def columns(self, values: Floats, pivots: Sequence[Pivot]) -> list[Floats]:
        """A bound is infinitely far on Wald's scale."""
        pairs = zip(pivots, super().columns(values, pivots), strict=True)
        at_bound = np.isin(values, self.bounds)
        return [np.where(at_bound & (p.name == "wald"), math.nan, column) for p, column in pairs]

    def at(self, value: float) -> Station:
        near = min(self._stations, key=lambda station: abs(station.value - value))
        while near.value != value:
            if value in self.bounds and near.loglik < self.loglik - _HOPELESS:
                return replace(near, value=value, loglik=-math.inf)
            most = 3 * max(abs(near.value - self.centre), self.first_step)
            most = min(most, 2.0) if np.isfinite(self.bounds).all() else most
            near = self._solve(float(np.clip(value, near.value - most, near.value + most)), near)
        return near

    def _solve(self, value: float, near: Station) -> Station:
        found, held = self.found, _Held(self, value)
        free = found.search.free[found.search.free != self.coordinate]
        search, state = Search(held, free, warped(found.model)), held(near.point)
        if not math.isfinite(state.value):
            raise np.linalg.LinAlgError("The likelihood is not finite here.")
        is_close = abs(value - near.value) < 0.3 * abs(value - self.centre)
        summit = search.climb(state, near.information if is_close else None, 1e-8, 60)
        if summit.converged and search.flat(summit.information).any():
            summit = search.settle(summit.state)
        state = summit.state
        if state.value > self.loglik + 1e-3:
            self.doubt = ONLY_LOCAL
        elif not summit.converged and state.value > self.loglik - _HOPELESS:
            self.doubt = NOT_CONVERGED
        slope = float(state.gradient[self.coordinate])
        station = Station(value, state.value, slope, state.point, summit.information)
        self._stations[1:] = [*self._stations[1:][-4:], station]
        return station


def _with_outer(found: JointEstimate, label: str, used: Integers) -> JointEstimate:
    """The fit of a criterion in which the ``used`` coordinates are all outer ones."""
    model, criterion = found.model, found.criterion
    effects = np.setdiff1d(criterion.integrated, model.places(model.coefficients))
    random = np.intersect1d(effects, used)
    if not len(used) or (len(random) and len(used) > 1):
        raise InputError(
            f"{label} has no profile, since it is constant or joins several random effects. Use "
            "its standard error, or sample the model."
        )
    if len(random) and found.on_boundary.any():
        raise InputError(_NO_DENSITY.format(label))
    profiled = criterion.profiled[: 0 if np.isin(used, criterion.profiled).any() else None]
    integrated = np.setdiff1d(criterion.integrated, random) if len(random) else effects
    if len(integrated) + len(profiled) == len(criterion.inner):
        return found
    other = copy.copy(criterion)  # It keeps what a subclass knows of its model.
    Laplace.__init__(other, criterion.joint, integrated, profiled)
    search = outer_search(model, other)
    state = other(found.state.point)
    # Re-estimating a variance at each value of its own effect leaves a pole at zero.
    if len(random) and not search.climb(state, most_steps=40).converged:
        raise InputError(_NO_DENSITY.format(label))
    return JointEstimate(model, search, search.settle(state))
