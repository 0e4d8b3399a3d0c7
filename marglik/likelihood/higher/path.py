"""The higher-order pivots of one parameter (Brazzale, Davison and Reid 2007).

r* = r + log(q / r) / r, which splits into r + r_np + r_inf with r_np = log(C) / r. The modified
profile log likelihood is ℓ̃ - log C. Work is in t, standard errors above the estimate.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from marglik.likelihood.higher.ascent import Summits
from marglik.likelihood.higher.stations import Stations
from marglik.likelihood.higher.surface import Surface
from marglik.likelihood.higher.tangents import FraserReidWu, Skovgaard, Tangent
from marglik.likelihood.paths import NOT_CONVERGED, ONLY_LOCAL, Path, Pivot, Search
from marglik.numerics.arrays import Floats
from marglik.numerics.native import single_threaded_blas

PIVOTS = ("wald", "modified-wald", "score", "r", "rstar", "lugannani-rice", "rstar-frw")
#: The pivots that use q, and so take a continuity correction.
WITH_Q = ("rstar", "lugannani-rice", "rstar-frw")
# The adjustments are 0/0 at the estimate. Between the middle knots they are interpolated; where the
# information jumps, over a span on which the jumps do not show.
_KNOTS, _KINKED_KNOTS = np.array([-0.2, -0.1, 0.1, 0.2]), np.array([-0.75, 0.75])
_GRID = np.linspace(-3.5, 3.5, 29)
# Offsets about a maximum, and the matrix that fits a polynomial to the heights there.
_STENCIL, _KINKED_STENCIL = (
    (offsets, np.linalg.pinv(np.vander(offsets, terms, increasing=True)))
    for offsets, terms in ((np.linspace(-0.1, 0.1, 5), 5), (np.linspace(-1.5, 1.5, 13), 3))
)
_NUDGE, _TOLERANCE = 1e-4, 5e-4
_UNDEFINED = "q and r differ in sign, as between two maxima of the likelihood, so r* is undefined"
_NO_CHANCE = "Lugannani and Rice's formula leaves [0, 1]; use r*"
_AT_EDGE = "another parameter runs to the end of its range, where r stands in for r*"
_AMBIGUOUS = (
    "a second maximum is nearly as high, so these pivots may mislead; sample with "
    "target='conditional' for exact intervals"
)
# In log likelihood.
_NEARLY_AS_HIGH = 2.0


class Point(NamedTuple):
    """A constrained maximum, as ``Path`` reads it."""

    loglik: float
    slope: float


class Adjustments(NamedTuple):
    """r* - r; its nuisance part r_np; and -t / r, which the continuity correction needs."""

    whole: Floats
    nuisance: Floats
    stretch: Floats


class Sample:
    """What is known at some values of t. Each part is computed when first asked for."""

    def __init__(self, path: "HigherPath", t: Floats) -> None:
        self.path, self.t = path, t
        self.found = found = path.stations.at(t)
        drop = path.stations.top.value[0] - found.value
        if drop.min() < -1e-3:
            path.doubt = ONLY_LOCAL
        self.r = np.copysign(np.sqrt(2 * np.where(found.converged, drop, np.nan).clip(0)), -t)
        if path.is_ambiguous:
            path.doubt = path.doubt or _AMBIGUOUS
        self.at_edge = np.zeros(len(t), bool)
        self._adjustments: dict[type[Tangent], Adjustments] = {}

    def direct(self, kind: type[Tangent]) -> Adjustments:
        """The adjustments by their formulas, which fail near the estimate."""
        path, axes = self.path, self.path.stations.axes
        tangent = path.tangent(kind)
        gap, jacobians = tangent(np.vstack([path.stations.estimate, self.found.thetas]))
        jacobians = axes.T @ jacobians @ axes
        jacobians[1:, :, 0] = gap[1:] @ axes
        signs, whole = np.linalg.slogdet(jacobians)
        nuisance = np.linalg.slogdet(jacobians[:, 1:, 1:])[1]
        half = 0.5 * np.linalg.slogdet(self.found.information[:, 1:, 1:])[1]
        log_ratio = whole[1:] - whole[0] - half - np.log(signs[1:] * signs[0] * self.r)
        return Adjustments(
            *np.array([log_ratio, nuisance[1:] - nuisance[0] - half, -self.t]) / self.r
        )

    def adjustments(self, kind: type[Tangent] | None = None) -> Adjustments:
        """Smooth through the estimate."""
        kind = kind or self.path.default
        if kind not in self._adjustments:
            table, near = np.array(self.direct(kind)), np.abs(self.t) < self.path.window
            if near.any():
                curves = self.path.near_estimate(kind)
                table[:, near] = (np.vander(self.t[near], len(curves)) @ curves).T
            edge = self.path.surface.on_edge(self.found.thetas, self.path.stations.axes[:, 1:])
            table[:2, edge] = 0.0
            self.at_edge = edge
            self._adjustments[kind] = Adjustments(*np.where(np.isfinite(table), table, np.nan))
        return self._adjustments[kind]

    @property
    def why_undefined(self) -> str:
        """The cause of a pivot that is NaN."""
        if not self.found.converged.all():
            return NOT_CONVERGED
        return _UNDEFINED if np.isnan(self.adjustments().whole).any() else _NO_CHANCE

    @property
    def modified(self) -> Floats:
        """The modified profile log likelihood, less the maximum of the likelihood."""
        return -self.r * (0.5 * self.r + self.adjustments().nuisance)

    def pivot(self, pivot: Pivot) -> Floats:
        """On the normal scale."""
        name, r = pivot.name, self.r
        if name == "score":
            return np.where(self.found.converged, self.found.gradient[:, 0], np.nan)
        if name not in WITH_Q:
            return r
        whole, _, stretch = self.adjustments(FraserReidWu if name == "rstar-frw" else None)
        if pivot.correction:
            step = pivot.correction * self.path.lattice * self.path.stations.se
            delta = np.where(np.abs(step * self.t) < 1e-7, 1e-7, step * self.t)
            growth = np.log(special.exprel(delta)) / delta - 0.5 * self.path.is_half_way
            whole = whole - step * stretch * growth
        if name != "lugannani-rice":
            return r + whole
        # The smaller tail is Φ(-|r|) + φ(r) (1/|q| - 1/|r|), taken in logs to keep its digits.
        side = np.copysign(1.0, r)
        mills = math.sqrt(math.pi / 2) * special.erfcx(np.abs(r) / math.sqrt(2))
        share = mills - side * whole * special.exprel(-whole * r)
        log_tail = np.log(share) - 0.5 * (r * r + math.log(2 * math.pi))
        return np.where(np.abs(log_tail) < math.inf, -side * special.ndtri_exp(log_tail), math.nan)


class HigherPath(Path):
    """The profile of ``weights @ θ`` on a surface whose maximum is ``top``.

    Attributes
    ----------
    lattice
        The step of the parameter's sufficient statistic; NaN if it has none.
    is_half_way
        Whether the surface has that statistic moved by half a step, for a continuity correction.
    """

    first_order = ""
    lattice = math.nan
    is_half_way = False

    def __init__(self, name: str, surface: Surface, top: Summits, weights: Floats) -> None:
        self.name, self.surface, self.stations = name, surface, Stations(surface, top, weights)
        self.centre = float(weights @ top.thetas[0])
        self.loglik = float(top.value[0]) + surface.constant
        family = surface.family
        has_sigma = family.dispersion == "sigma"
        self.pivots = PIVOTS if has_sigma else PIVOTS[:-1]
        self.default = FraserReidWu if has_sigma and not family.is_normal else Skovgaard
        self._knots = _KINKED_KNOTS if family.is_kinked else _KNOTS
        self.window = float(np.abs(self._knots).min())
        self.is_ambiguous = surface.runner_up < _NEARLY_AS_HIGH
        self._tangents: dict[type[Tangent], Tangent] = {}
        self._curves: dict[type[Tangent], Floats] = {}

    @property
    def se(self) -> float:
        return self.stations.se

    @property
    def first_step(self) -> float:
        return self.stations.se

    @property
    def work(self) -> float:
        """Rough multiplications for one step at one value."""
        surface = self.surface
        return len(surface.response.y) * (surface.size**2 + 100 * surface.family.node_count)

    @property
    def has_two_rstars(self) -> bool:
        """Whether Skovgaard's differs from Fraser, Reid and Wu's."""
        return self.surface.family.is_normal and self.surface.is_curved

    @contextmanager
    def computing(self) -> Iterator[None]:
        with single_threaded_blas(), np.errstate(all="ignore"):
            yield

    def tangent(self, kind: type[Tangent]) -> Tangent:
        """One version's derivatives across the sample space."""
        if kind not in self._tangents:
            self._tangents[kind] = kind(self.surface, self.stations.estimate)
        return self._tangents[kind]

    def near_estimate(self, kind: type[Tangent]) -> Floats:
        """The coefficients of the polynomials that interpolate the adjustments."""
        if kind not in self._curves:
            sample = vars(self).get("grid") or Sample(self, self._knots)
            values = np.array(sample.direct(kind))[:, : len(self._knots)]
            self._curves[kind] = np.linalg.solve(np.vander(self._knots), values.T)
        return self._curves[kind]

    def sample(self, values: Floats) -> Sample:
        """At these working values."""
        return Sample(self, (values - self.centre) / self.stations.se)

    def at(self, value: float) -> Point:
        found = self.sample(np.array([value])).found
        if not found.converged[0]:
            raise np.linalg.LinAlgError
        slope = found.gradient[0, 0] / self.stations.se
        return Point(found.value[0] + self.surface.constant, slope)

    def columns(self, values: Floats, pivots: Sequence[Pivot]) -> list[Floats]:
        found: dict[Pivot, Floats] = {}
        if others := [pivot for pivot in pivots if not pivot.name.endswith("wald")]:
            sample = self.sample(values)
            found = {pivot: sample.pivot(pivot) for pivot in others}
            if undefined := [pivot for pivot in others if np.isnan(found[pivot]).any()]:
                self._blame(undefined[0], others, sample.why_undefined)
            if sample.at_edge.any():
                self.doubt = self.doubt or _AT_EDGE
        for pivot in set(pivots) - set(others):
            centre, se = self._line(pivot)
            found[pivot] = (centre - values) / se
        return [found[pivot] for pivot in pivots]

    def limits(self, wanted: Sequence[tuple[Pivot, float]]) -> list[float]:
        """All the searches go in step, so that each round is one batch."""
        limits, searches = [math.nan] * len(wanted), {}
        for j, (pivot, target) in enumerate(wanted):
            if pivot.name.endswith("wald"):
                centre, se = self._line(pivot)
                limits[j] = centre - target * se
            elif not math.isnan(origin := self._at_estimate(pivot)):
                side, size = -1 if target > origin else 1, max(abs(target - origin), 1e-9)
                first = self._guess(pivot, target, side) or size
                peaks = pivot.name == "score"
                search = self.search(size, side, first * self.stations.se, _TOLERANCE, peaks)
                searches[j] = (search, next(search), side, origin)
            else:
                self._blame(pivot, [each for each, _ in wanted], self._middle.why_undefined)
        while searches:
            searches = self._round(searches, wanted, limits)
        return limits

    def _round(
        self,
        searches: dict[int, tuple[Search, float, int, float]],
        wanted: Sequence[tuple[Pivot, float]],
        limits: list[float],
    ) -> dict[int, tuple[Search, float, int, float]]:
        values, se = np.array([value for _, value, _, _ in searches.values()]), self.stations.se
        nudges = _NUDGE * (se + np.abs(values - self.centre))
        asked, going = {wanted[j][0] for j in searches}, {}
        is_plain = asked == {Pivot("r")}  # Its slope is known, and needs no second fit.
        sample = self.sample(values if is_plain else np.concatenate([values, values + nudges]))
        pivots = {pivot: sample.pivot(pivot).tolist() for pivot in asked}
        for pivot in asked & {Pivot("rstar"), Pivot("rstar-frw")}:
            if (gaps := np.isnan(pivots[pivot]) & sample.found.converged).any():
                # The limit may lie beyond the gap, so r carries the search across it.
                pivots[pivot] = np.where(gaps, sample.r, pivots[pivot]).tolist()
                self.doubt = self.doubt or _UNDEFINED
        if is_plain:
            slopes = sample.found.gradient[:, 0] / (se * sample.r)
            pivots[Pivot("r")] += (sample.r - slopes * nudges).tolist()
        for k, (j, (search, _, side, origin)) in enumerate(searches.items()):
            pivot, doubt = wanted[j][0], self.doubt
            here, there = pivots[pivot][k :: len(values)]
            try:
                value = search.send((side * (origin - here), (here - there) / float(nudges[k])))
                going[j] = (search, value, side, origin)
            except StopIteration as finished:
                limits[j] = float(finished.value)
                if math.isnan(here) and pivot.name == "lugannani-rice":
                    limits[j], self.doubt = math.nan, doubt
                    self._blame(pivot, [each for each, _ in wanted], _NO_CHANCE)
                elif sample.at_edge[k] and pivot.name in WITH_Q:
                    self.doubt = self.doubt or _AT_EDGE
        return going

    def _blame(self, pivot: Pivot, asked: Sequence[Pivot], cause: str) -> None:
        """In a table beside r*, a blank for Lugannani and Rice's pivot says enough."""
        if pivot.name != "lugannani-rice" or all(each.name != "rstar" for each in asked):
            self.doubt = self.doubt or cause

    def _line(self, pivot: Pivot) -> tuple[float, float]:
        return (self.centre, self.se) if pivot.name == "wald" else self.modified_maximum

    def _at_estimate(self, pivot: Pivot) -> float:
        if pivot.name not in WITH_Q:
            return 0.0
        sample = vars(self).get("grid") or self._middle
        return float(sample.pivot(pivot)[np.flatnonzero(sample.t == 0)[0]])

    @cached_property
    def _middle(self) -> Sample:
        return Sample(self, np.zeros(1))

    def _guess(self, pivot: Pivot, target: float, side: int) -> float:
        """The distance in standard errors, if the grid is known and reaches the target."""
        if "grid" not in vars(self):
            return 0.0
        sizes = -side * self.grid.pivot(pivot)[-len(_GRID) :][len(_GRID) // 2 :: side]
        if not (beyond := int(np.argmax(sizes > -side * target))):
            return 0.0
        around = slice(max(beyond - 2, 0), beyond + 2)
        guess = _through(sizes[around].tolist(), _GRID[len(_GRID) // 2 :][around], -side * target)
        spacing = _GRID[1] - _GRID[0]
        return guess if (beyond - 1) * spacing < guess <= beyond * spacing else beyond * spacing

    @cached_property
    def grid(self) -> Sample:
        """The knots, then the estimate ± 3.5 standard errors."""
        return Sample(self, np.concatenate([self._knots, _GRID]))

    @cached_property
    def diagnostics(self) -> tuple[float, float]:
        """INF and NP: the largest sizes of the information and nuisance adjustments."""
        whole, nuisance, _ = self.grid.adjustments()
        return float(np.fmax.reduce(np.abs(whole - nuisance))), float(
            np.fmax.reduce(np.abs(nuisance))
        )

    @cached_property
    def modified_maximum(self) -> tuple[float, float]:
        """The maximum of the modified profile likelihood, and the error from its curvature."""
        is_kinked, heights = self.surface.family.is_kinked, self.grid.modified[-len(_GRID) :]
        stencil, fitting = _KINKED_STENCIL if is_kinked else _STENCIL
        best = len(_GRID) // 2  # Climb, for far out C can vanish and give a false peak.
        for side in (1, -1):
            while 0 <= best + side < len(_GRID) and heights[best + side] > heights[best]:
                best += side
        t, longest = float(_GRID[best]), 2.0 if best in (0, len(_GRID) - 1) else 0.2
        for _ in range(30):
            terms = np.append(fitting @ Sample(self, t + stencil).modified, [0.0, 0.0]).tolist()
            _, slope, bend, third, fourth = terms[:5]
            if not bend < 0:
                break
            move = -slope / (2 * bend)
            if abs(move) < 1.5 * stencil[-1]:
                for _ in range(4):
                    curvature = 2 * bend + move * (6 * third + 12 * fourth * move)
                    move -= (
                        slope + move * (2 * bend + move * (3 * third + 4 * fourth * move))
                    ) / curvature
                if curvature < 0:
                    se = self.stations.se
                    return self.centre + (t + move) * se, se / math.sqrt(-curvature)
            t += min(max(move, -longest), longest)
        return math.nan, math.nan


def _through(x: list[float], y: Floats, at: float) -> float:
    """Lagrange's polynomial through the points; NaN if two share an x."""
    if len(set(x)) < len(x):
        return math.nan
    shares = (math.prod((at - other) / (own - other) for other in x if other != own) for own in x)
    return float(sum(share * value for share, value in zip(shares, y.tolist(), strict=True)))
