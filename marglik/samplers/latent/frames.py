"""Coordinates in which a joint density's effects are nearly standard normal, at any parameters.

Draws and integrals are exact in whatever coordinates, so long as those depend on the parameters
alone. The search for the peak therefore always starts from the same guess, and may be rough.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from marglik.likelihood.joint.estimate import first_state, warped
from marglik.likelihood.joint.laplace import TIGHT, Laplace, State, find_peak
from marglik.likelihood.joint.search import Search, Summit
from marglik.models.custom import Layout, Parameter, bounded, unbounded
from marglik.models.joint import Factor
from marglik.models.latent import Latent
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.vector import LOG_2PI

#: A log or logit goes no farther towards its bound than this; beyond, rounding swamps h.
EDGE = 14.0
_ROUGH = 0.1

#: A log weight at each row of outer coordinates.
type Weight = Callable[[Floats], Floats]


class Outer:
    """The parameters of a model that are not random: their entries, and their coordinates."""

    def __init__(self, model: Latent) -> None:
        layout = model.layout
        names = [name for name in model.spans if name not in model.random]
        limits = np.array([layout.lower, layout.upper, layout.start])
        declared = {}
        for name in names:
            lower, upper, start = limits[:, model.spans[name]].reshape(3, *layout.shapes[name])
            declared[name] = Parameter(lower, upper, layout.shapes[name], start)
        self.layout, self.places = Layout(declared), model.places(names)
        self.basis = np.eye(len(self.places))
        for name in model.bases.keys() & set(names):
            at = self.places.searchsorted(model.places([name]))
            self.basis[np.ix_(at, at)] = model.bases[name]
        self._inverse = np.linalg.inv(self.basis)

    def entries(self, coordinates: Floats) -> tuple[Floats, Floats]:
        """The values at each row, and the log Jacobian of the bounds."""
        values, logs = bounded(coordinates @ self.basis.T, self.layout.lower, self.layout.upper)
        return values, logs.sum(axis=1)

    def joined(self, values: Mapping[str, Floats], count: int) -> Floats:
        """Rows of entries, from ``count`` values of each parameter."""
        parts = (values[n].reshape(count, math.prod(s)) for n, s in self.layout.shapes.items())
        return np.hstack([np.zeros((count, 0)), *parts])

    def coordinates(self, entries: Floats) -> Floats:
        """The inverse of ``entries``; far out for a value on its bound."""
        found = unbounded(entries, self.layout.lower, self.layout.upper)
        return np.nan_to_num(found, posinf=1e3, neginf=-1e3) @ self._inverse.T


class Weighted(Laplace):
    """The Laplace criterion plus a log weight, such as a prior, whose slope is differenced."""

    def __init__(self, model: Latent, weight: Weight | None = None) -> None:
        super().__init__(model.joint, model.places(model.random), np.arange(0))
        self.model, self.weight = model, weight

    def __call__(self, point: Floats, tolerance: float = TIGHT) -> State:
        state = super().__call__(point, tolerance)
        if self.weight is None:
            return state
        at = point[self.outer]
        sizes = 1e-6 * (1 + np.abs(at))
        values = self.weight(at + np.vstack([0 * at, np.diag(sizes), -np.diag(sizes)]))
        gradient = state.gradient.copy()
        gradient[self.outer] += np.subtract(*values[1:].reshape(2, -1)) / (2 * sizes)
        return replace(state, value=state.value + values[0], gradient=gradient)

    def search(self, free: Integers | None = None) -> Search:
        """Over these coordinates; by default all the outer ones."""
        return Search(self, self.outer if free is None else free, warped(self.model))

    def summit(self, start: Floats | None = None, free: Integers | None = None) -> Summit:
        """The maximum, from a point or from the model's own start."""
        return self.search(free).settle(first_state(self.model, self, start))


@dataclass(frozen=True, eq=False)
class Frame:
    """The effects are ``point[inner] + R⁻¹ z``; ``height`` is about h there."""

    model: Latent
    inner: Integers
    point: Floats
    factor: Factor
    height: float

    @cached_property
    def log_volume(self) -> float:
        """Of the map from z, times the normal's constant."""
        return 0.5 * (len(self.inner) * LOG_2PI - self.factor.log_determinant())

    def points(self, standard: Floats) -> Floats:
        """The whole point at each row of z."""
        points = np.repeat(self.point[None], len(standard), axis=0)
        points[:, self.inner] += self.factor.correlate(standard)
        return points

    def standard(self, effects: Floats) -> Floats:
        """The z of each row of effects."""
        return self.factor.standardise(effects - self.point[self.inner])

    def log_weights(self, standard: Floats) -> Floats:
        """Log of the joint density over the standard normal one of z."""
        return self._over_normal(self.model.joint.log_density(self.points(standard)), standard)

    def slopes(self, standard: Floats) -> tuple[Floats, Floats]:
        """The same, and its gradient in z."""
        values, gradients = self.model.joint.slopes(self.points(standard))
        pulled = self.factor.pull_back(gradients.take(self.inner, axis=1))
        return self._over_normal(values, standard), pulled + standard

    def _over_normal(self, values: Floats, standard: Floats) -> Floats:
        values = values + 0.5 * np.vecdot(standard, standard) + self.log_volume
        return np.where(values < math.inf, values, -math.inf)


@dataclass(frozen=True, eq=False)
class Frames:
    """A model's frames about one ``center``.

    Attributes
    ----------
    spread
        A root of the covariance that is guessed for the outer coordinates.
    drift
        How the effects' peak moves with each of those.
    """

    model: Latent
    outer: Outer
    center: Floats
    spread: Floats
    drift: Floats

    @classmethod
    def about(cls, criterion: Weighted, summit: Summit, free: Integers | None = None) -> Self:
        """At a maximum over the ``free`` coordinates; by default all the outer ones."""
        model, state, search = criterion.model, summit.state, criterion.search(free)
        scales, at = search.scales(state), criterion.outer.searchsorted(search.free)
        information = summit.information + np.diag(0.1 * search.warped)
        sizes, turn = np.linalg.eigh(information * scales * scales[:, None])
        spread = np.eye(len(criterion.outer))
        spread[np.ix_(at, at)] = scales[:, None] * turn / np.sqrt(np.maximum(np.abs(sizes), 1e-12))
        directions = np.zeros((len(spread), model.size))
        directions[np.arange(len(spread)), criterion.outer] = 1.0
        drift = criterion.drift(state, directions)[:, criterion.inner]
        return cls(model, Outer(model), state.point, spread, drift)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("laplace", "_home")}

    @cached_property
    def laplace(self) -> Laplace:
        return Weighted(self.model)

    @property
    def is_exact(self) -> bool:
        """Whether z is exactly standard normal."""
        return self.laplace.is_exact

    @property
    def are_independent(self) -> bool:
        """Whether the effects are so, given the parameters and the data."""
        return self.laplace.block is not None and self.laplace.block.independent

    def grid_cost(self, nodes: int) -> float:
        """Rough nanoseconds for tabulating each effect at this many nodes."""
        return nodes * (0.5 * self.model.joint.cost + 15.0 * self.model.size)

    @property
    def cost(self) -> float:
        """Rough nanoseconds for one frame."""
        return 1e5 + (4 if self.is_exact else 8) * self.model.joint.cost

    @cached_property
    def _limits(self) -> Floats:
        layout, at = self.outer.layout, self.center[self.outer.places]
        reach = np.where(np.isfinite([layout.lower, layout.upper]), EDGE, np.inf)
        is_share = np.isfinite(layout.upper - layout.lower)
        return np.where(is_share, [np.minimum(at, 0), np.maximum(at, 0)], at) + reach * [[-1], [1]]

    def coordinates(self, entries: Floats) -> Floats:
        """The outer coordinates of each row of values, kept off the bounds."""
        return np.clip(self.outer.coordinates(entries), *self._limits)

    def start(self, coordinates: Floats) -> Floats:
        """The whole point, with a guess at the effects' peak."""
        point, places = self.center.copy(), self.outer.places
        point[places], step = coordinates, coordinates - self.center[places]
        if not self.is_exact:
            # Along a log, a straight line soon overshoots.
            step = np.where(np.isinf(self._limits).all(axis=0), step, np.clip(step, -1, 1))
            point[self.laplace.inner] += step @ self.drift
        return point

    @cached_property
    def _home(self) -> Factor:
        assert self.laplace.block is not None
        return self.laplace.block.expand(self.center).factor(0.0)

    def __call__(self, coordinates: Floats, tolerance: float = _ROUGH) -> Frame:
        """The frame at some outer coordinates. Where there is no peak, that of the centre."""
        block, point = self.laplace.block, self.start(coordinates)
        assert block is not None
        try:
            peak = find_peak(self.model.joint, block, point, 0 if block.quadratic else tolerance)
        except np.linalg.LinAlgError:
            point[block.chosen] = self.center[block.chosen]
            return Frame(self.model, block.chosen, point, self._home, -math.inf)
        point, height = peak.point, peak.value
        if not block.quadratic:
            slope = peak.gradient[None, block.chosen]
            point[block.chosen] += (step := peak.factor.solve(slope)[0])
            height += 0.5 * float(step @ slope[0])
        return Frame(self.model, block.chosen, point, peak.factor, height)
