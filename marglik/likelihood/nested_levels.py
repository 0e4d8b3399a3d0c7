"""Quadrature in each level's first effect, with Laplace's method for the many effects inside it.

Where that effect is on a variance, the mode of h is far from where the mass lies. So the rule is
centred on the mode that is left when the inner effects have been integrated.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import logsumexp

from marglik.likelihood.joint.laplace import Peak, State, adjoint_of, find_peak
from marglik.likelihood.levels import NEGLIGIBLE, WIDEST_SD, LevelQuadrature
from marglik.models.latent import Latent
from marglik.models.structured.levels import Levels
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.vector import LOG_2PI

_STEP = 1e-4


@dataclass(frozen=True, eq=False)
class _Errors:
    """The effects' covariance, as the first effects' ``sds`` and the others' ``given`` those.

    Each row of ``moves`` is how all the effects move with one first effect.
    """

    given: Any
    others: Integers
    moves: Any
    sds: Floats

    def solve(self, sides: Floats) -> Floats:
        found: Floats = (sides @ self.moves.T * self.sds**2) @ self.moves
        found[:, self.others] += self.given.solve(sides[:, self.others])
        return found

    def variances(self, combinations: Any) -> Floats:
        rows = sparse.csr_array(combinations)
        own = self.given.variances(rows[:, self.others])
        return np.asarray(own + (rows @ self.moves.T).power(2) @ self.sds**2)


class NestedQuadrature(LevelQuadrature):
    """It works on points of the weighted sum, whose weights are 1 but in ``_gradient``."""

    def __init__(self, latent: Latent, levels: Levels, nodes: int) -> None:
        super().__init__(latent, levels, nodes)
        self._block, self._size = levels.weighted.block(levels.others), latent.size
        self.points = 4 * nodes

    def integrate(self, point: Floats) -> State:
        first, weighted, size = self.levels.first, self.levels.weighted, self._size
        centre, errors = self._centre(point)
        nodes, logs = self.trapezoid(centre.point[first], errors.sds)
        peaks, middle = {}, int(np.abs(nodes - centre.point[first]).sum(axis=1).argmin())
        terms = np.full(nodes.shape, -np.inf)
        for way in (range(middle, self.nodes), range(middle - 1, -1, -1)):
            near = centre
            with suppress(np.linalg.LinAlgError):  # Far nodes can overflow.
                for k in way:
                    near = peaks[k] = self._peak(near.point, nodes[k])
                    terms[k] = logs[k] + self._heights(near)
        totals = logsumexp(terms, axis=0)
        shares, point = np.exp(terms - totals), centre.point[:size]
        (whole,), (slope,) = self.joint.slopes(point[None])
        (part,), (own,) = weighted.slopes(centre.point[None])
        used = np.flatnonzero(shares.max(axis=1) > NEGLIGIBLE)
        mean = np.sum([self._gradient(peaks[k], shares[k]) for k in used.tolist()], 0) - own
        value = float(whole - part + totals.sum()) + 0.5 * len(self.levels.others) * LOG_2PI
        return State(point, value, slope + mean[:size], errors)  # type: ignore[arg-type]

    def drift(self, state: State, directions: Floats) -> Floats:
        moved = directions.copy()
        for row in moved:
            step = 1e-3 / max(np.abs(row).max(), 1e-3)
            ahead = self._centre(state.point + step * row)[0].point[: self._size]
            row[self.inner] = (ahead - state.point)[self.inner] / step
        return moved

    def _peak(self, point: Floats, first: Floats) -> Peak:
        point = point.copy()
        point[self.levels.first] = first
        return find_peak(self.levels.weighted, self._block, point)

    def _heights(self, peak: Peak) -> Floats:
        """Each level's log density of its first effect."""
        factor: Any = peak.factor
        volumes = np.bincount(self.levels.owners, factor.log_pivots(), len(self.levels.first))
        return peak.gradient[self._size :] - 0.5 * volumes

    def _gradient(self, peak: Peak, weights: Floats | float) -> Floats:
        """That of their weighted sum. The weights move neither the peak nor its factor."""
        weighted, others, point = self.levels.weighted, self.levels.others, peak.point.copy()
        point[self._size :] = weights
        factor: Any = peak.factor
        slope = weighted.slopes(point[None])[1][0]
        slope = slope - 0.5 * self._block.determinant_slope(point, factor)
        if self.is_normal:
            return slope
        return slope + weighted.bend(peak.point, adjoint_of(factor, others, slope))[0]

    def _centre(self, point: Floats) -> tuple[Peak, _Errors]:
        """Newton's method in every level's first effect at once."""
        first, others, owners = self.levels.first, self.levels.others, self.levels.owners
        here = self._peak(np.append(point, np.ones(len(first))), point[first])
        reach, before = np.ones(len(first)), np.zeros(len(first))
        for _ in range(60):
            ahead = self._peak(here.point, here.point[first] + _STEP)
            slope, other = (self._gradient(peak, 1.0)[first] for peak in (here, ahead))
            bends = np.maximum((slope - other) / _STEP, WIDEST_SD**-2)
            if not np.abs(slope / np.sqrt(bends)).max() > 1e-7:
                break
            reach = np.where(slope * before < 0, reach / 2, reach)
            before = (slope / bends).clip(-reach, reach)
            here = self._peak(here.point, here.point[first] + before)
        places = np.searchsorted(self.inner, np.concatenate([first, others]))
        rates = (ahead.point - here.point)[self.inner[places]] / _STEP
        moves = sparse.csr_array((rates, (np.append(np.arange(len(first)), owners), places)))
        return here, _Errors(here.factor, places[len(first) :], moves, bends**-0.5)
