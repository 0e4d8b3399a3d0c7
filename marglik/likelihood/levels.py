"""Quadrature, level by level, for effects on which Laplace's method fails.

A Student-t effect can have two modes, and an effect on a variance makes a funnel. That effect gets
a trapezoid rule, close at the mode and stretched to cover its prior. At each of its nodes the
level's other effects get a Gauss-Hermite rule about their conditional mode. The gradient is the
mean of h's under the same rule.
"""

import copy
import math
from dataclasses import replace
from itertools import product
from typing import Self

import numpy as np
from scipy import sparse
from scipy.special import logsumexp

from marglik.likelihood.joint.laplace import TIGHT, Laplace, State, find_peak
from marglik.models.latent import Latent
from marglik.models.structured.levels import Levels
from marglik.numerics.arrays import Floats

# The rule reaches this many standard deviations of the prior, and of the density at its mode.
_REACH = 7.0
# Within this many of the latter, nodes are about evenly spaced.
_EVEN = 3.0
_STEP = 1e-4
_NEGLIGIBLE = 1e-14


class LevelQuadrature(Laplace):
    """The marginal likelihood, by ``nodes`` nodes in each level's first effect.

    Attributes
    ----------
    tilt
        Under REML, its adjustment to first order: a point, the value there, and the gradient.
    """

    def __init__(self, latent: Latent, levels: Levels, nodes: int) -> None:
        super().__init__(latent.joint, latent.places(latent.random), latent.places(()))
        self.levels, self.nodes, others = levels, nodes, np.sort(levels.places[1:].ravel())
        self.tilt: tuple[Floats, float, Floats] | None = None
        self.is_normal = not len(others) or latent.joint.block(others).quadratic
        width = len(levels.places)
        # Two nodes are exact for normal effects, whose scores are quadratic.
        x, w = np.polynomial.hermite_e.hermegauss(
            2 if self.is_normal else 1 + 2 * round(nodes**0.5 / 2.5)
        )
        picks = np.array(list(product(range(len(x)), repeat=width - 1)), int)
        self._inner, self._inner_logs = x[picks], (np.log(w) + x**2 / 2)[picks].sum(axis=1)
        columns = np.searchsorted(self.inner, levels.places[0])
        self._first = sparse.eye_array(len(self.inner), format="csr")[columns]

    @property
    def is_exact(self) -> bool:
        return False

    @property
    def points(self) -> int:
        """The nodes of one level."""
        return self.nodes * len(self._inner)

    def tilted(self, point: Floats, value: float, gradient: Floats) -> Self:
        other = copy.copy(self)
        other.tilt = point, value, gradient
        return other

    def __call__(self, point: Floats, tolerance: float = TIGHT) -> State:
        assert self.block is not None
        for _ in range(2):  # Again, if a level has a higher mode elsewhere.
            peak = find_peak(self.joint, self.block, point, 1e-10)
            sds = np.minimum(np.sqrt(peak.factor.variances(self._first)), 1.5)
            effects, logs = self._rule(peak.point, sds)
            at_peak = self._slopes(peak.point, peak.point[self.levels.places][None])[0]
            heights = self._slopes(peak.point, effects)[:, len(point) :]
            heights = np.where(np.isfinite(heights + logs), heights, -np.inf)
            best, own = heights.argmax(axis=0), at_peak[len(point) :]
            if not (higher := np.flatnonzero(heights.max(axis=0) > own + 1e-3)).size:
                break
            point = peak.point.copy()
            point[self.levels.places[:, higher]] = effects[best[higher], :, higher].T
        terms = heights + np.nan_to_num(logs)
        totals = logsumexp(terms, axis=0)
        shares = np.exp(terms - totals)
        # Far nodes can overflow, and 0 × ∞ would spoil the sum.
        effects = np.where(shares[:, None] > _NEGLIGIBLE, effects, peak.point[self.levels.places])
        used = shares.max(axis=1) > _NEGLIGIBLE
        mean = self._slopes(peak.point, effects[used], shares[used]).sum(axis=0)
        value = peak.value + float(totals.sum() - own.sum())
        state = State(
            peak.point, value, peak.gradient + (mean - at_peak)[: len(point)], peak.factor
        )
        if self.tilt is None:
            return state
        origin, height, slope = self.tilt
        value += height + float(slope @ (state.point - origin))
        return replace(state, value=value, gradient=state.gradient + slope)

    def _slopes(self, point: Floats, effects: Floats, weights: Floats | float = 1.0) -> Floats:
        """The weighted sum's gradient at each node of (node, effect, level)."""
        points = np.empty((len(effects), self.levels.weighted.size))
        points[:, : len(point)], points[:, len(point) :] = point, weights
        points[:, self.levels.places] = effects
        return self.levels.weighted.slopes(points)[1]

    def _rule(self, point: Floats, sds: Floats) -> tuple[Floats, Floats]:
        """The nodes as (node, effect, level), and their log weights."""
        mode, scale = point[self.levels.places], _EVEN * sds
        low, high = (
            np.arcsinh(np.maximum(_REACH - side * mode[0], _REACH * sds) / scale)
            for side in (-1, 1)
        )
        x = np.linspace(-low, high, self.nodes)
        effects = np.repeat(mode[None], self.nodes, axis=0)
        effects[:, 0] += scale * np.sinh(x)
        logs = np.log(scale * np.cosh(x) * (x[1] - x[0]))
        if len(mode) == 1:
            return effects, logs
        roots, log_volumes = self._centre(point, effects)
        effects = np.repeat(effects[:, None], len(self._inner), axis=1)
        effects[:, :, 1:] += np.einsum("nlij,qj->nqil", roots, self._inner)
        logs = (logs + log_volumes)[:, None] + self._inner_logs[:, None]
        return effects.reshape(-1, *mode.shape), logs.reshape(-1, len(sds))

    def _centre(self, point: Floats, effects: Floats) -> tuple[Floats, Floats]:
        """Move the others to their modes; give roots of their covariances, and log volumes."""
        others, count = self.levels.places[1:], len(effects)
        step = 1.0 if self.is_normal else _STEP
        shifts = (
            step
            * np.eye(len(others) + 1)[:, None, :, None]
            * (np.arange(len(others) + 1) > 0)[:, None]
        )
        for _ in range(1 if self.is_normal else 30):
            slopes = self._slopes(point, (effects + shifts).reshape(-1, *effects.shape[1:]))
            heights = np.nan_to_num(slopes[:count, len(point) :], nan=-math.inf)
            pulls = np.nan_to_num(slopes[:, others], posinf=0.0, neginf=0.0).reshape(
                -1, count, *others.shape
            )
            bends = ((pulls[0] - pulls[1:]) / step).transpose(1, 3, 0, 2).clip(-1e150, 1e150)
            sizes, axes = (
                (bends[..., 0], np.ones(bends.shape)) if len(others) == 1 else np.linalg.eigh(bends)
            )
            sizes = np.maximum(sizes, 0.3)
            roots = axes / np.sqrt(sizes)[:, :, None]
            standard = np.einsum("nlij,nil->nlj", roots, pulls[0])
            move = np.einsum("nlij,nlj->nil", roots, standard)
            effects[:, 1:] += move if self.is_normal else move.clip(-1.0, 1.0)
            left = np.square(standard).sum(axis=2)
            if not (left[heights + left > heights.max(axis=0) - 30] > 1e-3).any():
                break
        return roots, -0.5 * np.log(sizes).sum(axis=2)
