"""Frames for effects that are independent given the parameters, whatever their shapes.

One gradient of h then has every effect's own slope. Summed along a grid, the slopes give each a
log density that is linear between nodes, and z goes to its quantile in that. Skewness, heavy tails
and second modes all pass into the map; what error is left shows in the weights, as in any frame.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from scipy.special import ndtr, ndtri

from marglik.numerics.arrays import Floats
from marglik.numerics.jit import jit
from marglik.samplers.latent.frames import Frame

# The grid's ends, in units of the peak's width; beyond them the tails fall as 1 / x².
_REACH, _STEEPEST, _CELLS = 100.0, 25.0, 2**20


@cache
def _grid(nodes: int) -> Floats:
    return 1.3 * np.sinh(math.asinh(_REACH / 1.3) * np.linspace(-1, 1, nodes))


@jit
def _tabulate(grid: Floats, logs: Floats, below: Floats) -> None:
    """Turn each effect's slopes, in ``logs``, into its log density; fill in the mass ``below``."""
    for i in range(len(logs)):
        own, before, top = logs[i], logs[i, 0], 0.0
        own[0] = 0.0
        for k in range(1, len(grid)):
            rise = 0.5 * (before + own[k]) * (grid[k] - grid[k - 1])
            rise = -math.copysign(math.inf, grid[k] + grid[k - 1]) if math.isnan(rise) else rise
            before, own[k] = own[k], own[k - 1] + min(max(rise, -_STEEPEST), _STEEPEST)
            top = max(top, own[k])
        height = math.exp(-top)
        below[i, 0] = -grid[0] * height
        for k in range(1, len(grid)):
            rise, before, height = own[k] - own[k - 1], height, math.exp(own[k] - top)
            mean = (height - before) / rise if abs(rise) > 1e-6 else 0.5 * (height + before)
            below[i, k] = below[i, k - 1] + mean * (grid[k] - grid[k - 1])
        total = below[i, -1] + grid[-1] * height
        level = top + math.log(total)
        for k in range(len(grid)):
            own[k], below[i, k] = own[k] - level, below[i, k] / total


@jit
def _quantiles(grid: Floats, logs: Floats, below: Floats, values: Floats, totals: Floats) -> None:
    """Turn rows of chances into quantiles, and add up each row's log density."""
    for i in range(len(logs)):
        for row in range(len(values)):
            chance, k = values[row, i], np.searchsorted(below[i], values[row, i]) - 1
            if k < 0 or k == len(grid) - 1:
                ratio = below[i, 0] / chance if k < 0 else (1 - below[i, k]) / (1 - chance)
                values[row, i] = grid[max(k, 0)] * ratio
                totals[row] += logs[i, max(k, 0)] - 2 * math.log(ratio)
                continue
            width, rise = grid[k + 1] - grid[k], logs[i, k + 1] - logs[i, k]
            share = (chance - below[i, k]) / (below[i, k + 1] - below[i, k])
            share = math.log1p(share * math.expm1(rise)) / rise if rise else share
            values[row, i] = grid[k] + share * width
            totals[row] += logs[i, k] + share * rise


@dataclass(frozen=True, eq=False)
class Gridded(Frame):
    """With this many nodes for each effect."""

    nodes: int

    @classmethod
    def of(cls, frame: Frame, nodes: int) -> Frame:
        """The frame itself if there are no nodes."""
        parts = frame.model, frame.inner, frame.point, frame.factor, frame.height
        return cls(*parts, nodes) if nodes else frame

    @cached_property
    def _tables(self) -> tuple[Floats, Floats, Floats]:
        """Each effect's width; and at its nodes the log density and the mass below."""
        grid, inner = _grid(self.nodes), self.inner
        widths = self.factor.correlate(np.ones((1, len(inner))))[0]
        logs, below = np.empty((2, len(inner), len(grid)))
        for first in range(0, len(grid), step := max(_CELLS // len(self.point), 1)):
            points = np.repeat(self.point[None], len(own := grid[first : first + step]), axis=0)
            points[:, inner] += np.outer(own, widths)
            logs[:, first : first + step] = (
                self.model.joint.slopes(points)[1][:, inner] * widths
            ).T
        _tabulate(grid, logs, below)
        return widths, logs, below

    def _placed(self, standard: Floats) -> tuple[Floats, Floats]:
        """The whole points, and the log density of their effects."""
        (widths, logs, below), totals = self._tables, np.zeros(len(standard))
        values = ndtr(np.ascontiguousarray(standard)).clip(1e-300, 1 - 1e-16)
        _quantiles(_grid(self.nodes), logs, below, values, totals)
        points = np.repeat(self.point[None], len(standard), axis=0)
        points[:, self.inner] += values * widths
        return points, totals - np.log(widths).sum()

    def points(self, standard: Floats) -> Floats:
        return self._placed(standard)[0]

    def standard(self, effects: Floats) -> Floats:
        (widths, logs, below), grid = self._tables, _grid(self.nodes)
        x, i = (effects - self.point[self.inner]) / widths, np.arange(len(widths))
        k = (grid.searchsorted(x) - 1).clip(0, len(grid) - 2)
        share, rise = (x - grid[k]) / (grid[k + 1] - grid[k]), logs[i, k + 1] - logs[i, k]
        share = np.where(rise == 0, share, np.expm1(share * rise) / np.expm1(rise))
        chances = below[i, k] + share * (below[i, k + 1] - below[i, k])
        chances = np.where(x < grid[0], below[:, 0] * grid[0] / x, chances)
        chances = np.where(x > grid[-1], 1 - (1 - below[:, -1]) * grid[-1] / x, chances)
        return ndtri(chances.clip(1e-300, 1 - 1e-16))

    def log_weights(self, standard: Floats) -> Floats:
        points, logs = self._placed(standard)
        values = self.model.joint.log_density(points) - logs
        return np.where(values < math.inf, values, -math.inf)
