"""Quadrature, level by level, for effects on which Laplace's method fails.

A Student-t effect can have two modes, and an effect on a variance makes a funnel. That effect gets
a trapezoid rule, close at the mode and stretched to cover its prior. The level's other effects are
integrated at each of its nodes. The gradient is the mean of h's under the same rule.
"""

import copy
import math
from abc import ABC, abstractmethod
from dataclasses import replace
from itertools import product
from typing import Self

import numpy as np
from scipy import sparse
from scipy.special import logsumexp

from marglik.likelihood.joint.laplace import TIGHT, Laplace, State, adjoint_of, find_peak
from marglik.models.latent import Latent
from marglik.models.structured.levels import Levels
from marglik.numerics.arrays import Floats

# The rule reaches this many standard deviations of the prior, and of the density at its mode.
_REACH = 7.0
# Within this many of the latter, nodes are about evenly spaced.
_EVEN = 3.0
_STEP = 1e-4
WIDEST_SD = 1.5
NEGLIGIBLE = 1e-14
# A rule is enough if the next changes the log likelihood by less.
CLOSE = 2e-4
#: The most evaluations of h that one level may take.
MAX_LEVEL_POINTS = 5000


class LevelQuadrature(Laplace, ABC):
    """The marginal likelihood, by ``nodes`` nodes in each level's first effect.

    Attributes
    ----------
    points
        The evaluations of h that one level takes, roughly.
    tilt
        Under REML, its adjustment to first order: a point, the value there, and the gradient.
    """

    def __init__(self, latent: Latent, levels: Levels, nodes: int) -> None:
        super().__init__(latent.joint, latent.places(latent.random), latent.places(()))
        self.levels, self.nodes, self.points, self.slack = levels, nodes, nodes, CLOSE
        self.tilt: tuple[Floats, float, Floats] | None = None
        #: Whether the other effects are normal given the first.
        self.is_normal = not len(levels.others) or latent.joint.block(levels.others).quadratic

    @property
    def is_exact(self) -> bool:
        return False

    def tilted(self, point: Floats, value: float, gradient: Floats) -> Self:
        other = copy.copy(self)
        other.tilt = point, value, gradient
        return other

    def __call__(self, point: Floats, tolerance: float = TIGHT) -> State:
        state = self.integrate(point)
        assert state.factor is not None
        # The nodes move with the mode. Where effects are sharply known, that small part counts.
        adjoint = adjoint_of(state.factor, self.inner, state.gradient)
        state = replace(state, gradient=state.gradient + self.joint.bend(state.point, adjoint)[0])
        if self.tilt is None:
            return state
        origin, height, slope = self.tilt
        value = state.value + height + float(slope @ (state.point - origin))
        return replace(state, value=value, gradient=state.gradient + slope)

    @abstractmethod
    def integrate(self, point: Floats) -> State:
        """The criterion without its tilt."""

    def trapezoid(self, modes: Floats, sds: Floats) -> tuple[Floats, Floats]:
        """The first effects' nodes and their log weights, as (node, level)."""
        scale = _EVEN * sds
        low, high = (
            np.arcsinh(np.maximum(_REACH - side * modes, _REACH * sds) / scale) for side in (-1, 1)
        )
        x = np.linspace(-low, high, self.nodes)
        return modes + scale * np.sinh(x), np.log(scale * np.cosh(x) * (x[1] - x[0]))


class FlatQuadrature(LevelQuadrature):
    """A level's few other effects get a Gauss-Hermite rule about their conditional mode."""

    def __init__(self, latent: Latent, levels: Levels, nodes: int) -> None:
        super().__init__(latent, levels, nodes)
        others = levels.others[np.argsort(levels.owners, kind="stable")]
        self._places = np.vstack([levels.first, others.reshape(len(levels.first), -1).T])
        # Two nodes are exact for normal effects, whose scores are quadratic.
        count = 2 if self.is_normal else 1 + 2 * round(nodes**0.5 / 2.5)
        x, w = np.polynomial.hermite_e.hermegauss(count)
        picks = np.array(list(product(range(count), repeat=len(self._places) - 1)), int)
        self._inner, self._inner_logs = x[picks], (np.log(w) + x**2 / 2)[picks].sum(axis=1)
        columns = np.searchsorted(self.inner, levels.first)
        self._first = sparse.eye_array(len(self.inner), format="csr")[columns]
        self.points = nodes * len(picks)

    def integrate(self, point: Floats) -> State:
        assert self.block is not None
        for _ in range(2):  # Again, if a level has a higher mode elsewhere.
            peak = find_peak(self.joint, self.block, point, 1e-10)
            sds = np.minimum(np.sqrt(peak.factor.variances(self._first)), WIDEST_SD)
            effects, logs = self._rule(peak.point, sds)
            at_peak = self._slopes(peak.point, peak.point[self._places][None])[0]
            heights = self._slopes(peak.point, effects)[:, len(point) :]
            heights = np.where(np.isfinite(heights + logs), heights, -np.inf)
            best, own = heights.argmax(axis=0), at_peak[len(point) :]
            if not (higher := np.flatnonzero(heights.max(axis=0) > own + 1e-3)).size:
                break
            point = peak.point.copy()
            point[self._places[:, higher]] = effects[best[higher], :, higher].T
        terms = heights + np.nan_to_num(logs)
        totals = logsumexp(terms, axis=0)
        shares = np.exp(terms - totals)
        # Far nodes can overflow, and 0 × ∞ would spoil the sum.
        effects = np.where(shares[:, None] > NEGLIGIBLE, effects, peak.point[self._places])
        used = shares.max(axis=1) > NEGLIGIBLE
        mean = self._slopes(peak.point, effects[used], shares[used]).sum(axis=0)
        value = peak.value + float(totals.sum() - own.sum())
        return State(peak.point, value, peak.gradient + (mean - at_peak)[: len(point)], peak.factor)

    def _slopes(self, point: Floats, effects: Floats, weights: Floats | float = 1.0) -> Floats:
        """The weighted sum's gradient at each node of (node, effect, level)."""
        points = np.empty((len(effects), self.levels.weighted.size))
        points[:, : len(point)], points[:, len(point) :] = point, weights
        points[:, self._places] = effects
        return self.levels.weighted.slopes(points)[1]

    def _rule(self, point: Floats, sds: Floats) -> tuple[Floats, Floats]:
        """The nodes as (node, effect, level), and their log weights."""
        mode = point[self._places]
        effects = np.repeat(mode[None], self.nodes, axis=0)
        effects[:, 0], logs = self.trapezoid(mode[0], sds)
        if len(mode) == 1:
            return effects, logs
        roots, log_volumes = self._centre(point, effects)
        effects = np.repeat(effects[:, None], len(self._inner), axis=1)
        effects[:, :, 1:] += np.einsum("nlij,qj->nqil", roots, self._inner)
        logs = (logs + log_volumes)[:, None] + self._inner_logs[:, None]
        return effects.reshape(-1, *mode.shape), logs.reshape(-1, len(sds))

    def _centre(self, point: Floats, effects: Floats) -> tuple[Floats, Floats]:
        """Move the others to their modes; give roots of their covariances, and log volumes."""
        others, count, step = self._places[1:], len(effects), 1.0 if self.is_normal else _STEP
        shifts = np.diag([0.0, *[step] * len(others)])[:, None, :, None]
        for _ in range(1 if self.is_normal else 30):
            slopes = self._slopes(point, (effects + shifts).reshape(-1, *effects.shape[1:]))
            heights = np.nan_to_num(slopes[:count, len(point) :], nan=-math.inf)
            pulls = np.nan_to_num(slopes[:, others], posinf=0.0, neginf=0.0)
            pulls = pulls.reshape(-1, count, *others.shape)
            bends = ((pulls[0] - pulls[1:]) / step).transpose(1, 3, 0, 2).clip(-1e150, 1e150)
            is_single = len(others) == 1
            sizes, axes = (
                (bends[..., 0], np.ones(bends.shape)) if is_single else np.linalg.eigh(bends)
            )
            sizes = np.maximum(sizes, WIDEST_SD**-2)
            roots = axes / np.sqrt(sizes)[:, :, None]
            standard = np.einsum("nlij,nil->nlj", roots, pulls[0])
            move = np.einsum("nlij,nlj->nil", roots, standard)
            effects[:, 1:] += move if self.is_normal else move.clip(-1.0, 1.0)
            left = np.square(standard).sum(axis=2)
            if not (left[heights + left > heights.max(axis=0) - 30] > 1e-3).any():
                break
        return roots, -0.5 * np.log(sizes).sum(axis=2)
