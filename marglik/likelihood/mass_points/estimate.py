"""A fitted mixture in the user's terms, with the errors of anything that it gives."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from scipy.special import softmax

from marglik.errors import InputError
from marglik.likelihood.mass_points.mixture import Mixture, Points
from marglik.likelihood.mass_points.search import MAX_POINTS, Climbed, path
from marglik.models.model import Model
from marglik.numerics.arrays import Flags, Floats, Integers
from marglik.numerics.native import single_threaded_blas

if TYPE_CHECKING:
    from marglik.models.effects import MassPoints

# With less information than these, a point has run off; and a direction is level.
_RAN_OFF, _FLAT = 1e-6, 1e-4


class Named(NamedTuple):
    """In the user's columns. The effects are (point, column), about their mean."""

    coef: Floats
    dispersion: Floats
    effects: Floats
    shares: Floats


@dataclass(frozen=True, eq=False)
class MassEstimate:
    """The ``best`` of each number of points, and the one that was chosen."""

    mixture: Mixture
    best: list[Climbed]
    chosen: Climbed
    #: Further rows whose squares add to the covariance of the coefficients.
    slack: Floats | None = None

    @cached_property
    def points(self) -> Points:
        """In ascending order."""
        own = self.chosen.points
        order = np.argsort((own.places @ self.mixture.to_effect.T)[:, 0])
        return own._replace(places=own.places[order], logits=own.logits[order])

    @cached_property
    def chances(self) -> Floats:
        """Of each point, for each group given its data."""
        return self.mixture.mixed(self.points)[1]

    @cached_property
    def _information(self) -> Floats:
        with np.errstate(all="ignore"):
            return np.nan_to_num(self.mixture.slopes(self.points)[1])

    @property
    def _coordinates(self) -> Integers:
        """Those of each point's place."""
        return self.points.at(np.arange(float(len(self._information)))).places.astype(int)

    @cached_property
    def ran_off(self) -> Flags:
        """The points that are at infinity, as that of groups with no success is."""
        own = [self._information[np.ix_(at, at)] for at in self._coordinates]
        return np.linalg.eigvalsh(own)[:, 0] < _RAN_OFF

    @cached_property
    def axes(self) -> tuple[Floats, Floats]:
        """Rows S with SᵀS the covariance; and the directions in which the likelihood is level."""
        free, size = np.ones(len(self._information), bool), len(self._information)
        free[self._coordinates[self.ran_off]] = False
        free[size - len(self.points.logits) + self.points.logits.argmax()] = False
        sizes, turn = np.linalg.eigh(self._information[np.ix_(free, free)])
        rows, is_level = (
            turn.T @ np.eye(size)[free],
            sizes < max(_FLAT, 1e-13 * sizes.max(initial=0)),
        )
        return rows[~is_level] / np.sqrt(sizes[~is_level, None]), rows[is_level]

    def named(self, points: Points) -> Named:
        """The coefficients take the mean of the finite points."""
        mixture, shares = self.mixture, softmax(points.logits)
        finite = shares * (~self.ran_off if not self.ran_off.all() else 1.0)
        mean = finite @ points.places / finite.sum()
        fixed = mixture.to_coef @ np.append(points.slopes, mean)
        coef, level = np.split(fixed, [len(mixture.model.coef_names)])
        effects = (points.places - mean) @ mixture.to_effect.T + level
        return Named(coef, mixture.to_dispersion @ points.dispersion, effects, shares)

    def changes(self, function: Callable[[Named], Floats]) -> Floats:
        """Rows whose squares add up to a function's variance; NaN if the data leave it open."""
        points = self.points

        def slope(row: Floats) -> Floats:
            size = 1e-4 / max(1.0, float(np.abs(row).max()))
            ends = [function(self.named(points.at(points.flat + s * row))) for s in (size, -size)]
            return (ends[0] - ends[1]) / (2 * size)

        found, level = (np.array([*map(slope, rows), slope(0 * points.flat)]) for rows in self.axes)
        is_open = np.abs(level).max(axis=0) > 0.01 * np.abs(found).max(axis=0) + 1e-9
        named = self.named(points)
        for row in () if self.slack is None else self.slack:
            ends = [function(named._replace(coef=named.coef + s * row)) for s in (1e-4, -1e-4)]
            found = np.concatenate([found, [(ends[0] - ends[1]) / 2e-4]])
        return np.where(is_open, math.nan, found)

    def widened(self, coef: Floats, covariance: Floats) -> "MassEstimate":
        """With errors no less than a smoother fit's, together with the distance to that fit.

        If the effects are really continuous, the likelihood has many narrow peaks in a coefficient
        that is constant within groups, and the curvature of one says little.
        """
        gap = self.named(self.points).coef - coef
        root = np.linalg.cholesky(covariance + np.outer(gap, gap))
        own = np.linalg.solve(root, np.nan_to_num(self.changes(lambda named: named.coef)).T)
        sizes, turn = np.linalg.eigh(np.eye(len(coef)) - own @ own.T)
        return replace(self, slack=(root @ turn * np.sqrt(sizes.clip(0))).T)

    def errors(self, function: Callable[[Named], Floats]) -> Floats:
        """Its standard errors."""
        return np.sqrt((self.changes(function) ** 2).sum(axis=0))


def parameter_count(points: Points) -> int:
    """The shares add up to 1."""
    return len(points.flat) - 1


def bic(mixture: Mixture, found: Climbed) -> float:
    """With the groups as the sample."""
    return parameter_count(found.points) * math.log(len(mixture.term.grouping)) - 2 * found.loglik


def estimate_mass_points(model: Model) -> MassEstimate:
    """Fit a model whose one random term has mass points."""
    with single_threaded_blas(), np.errstate(all="ignore"):
        mixture = Mixture(model)
        law, groups = cast("MassPoints", mixture.term.distribution), len(mixture.term.grouping)
        if law.count and law.count > MAX_POINTS:
            raise InputError(f"There can be at most {MAX_POINTS} mass points; ask for fewer.")
        can_fit_all = np.bincount(mixture.codes).max() <= mixture.z.shape[1]
        if can_fit_all and model.family.continuous and mixture.d.size and not law.count:
            raise InputError(
                "A point for each group would fit every row exactly, so the likelihood has no "
                "maximum. Give their number, as in 'mass_points(2)'."
            )
        best = path(mixture, min(law.count or MAX_POINTS, groups))
    chosen = min(best, key=lambda each: bic(mixture, each)) if law.by_bic else best[-1]
    return MassEstimate(mixture, best, chosen)
