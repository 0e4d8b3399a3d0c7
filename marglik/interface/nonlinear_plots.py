"""The plots of a nonlinear regression: profiles with contours, and influence."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from marglik.interface import profile_plots
from marglik.interface.figures import panels, plain
from marglik.interface.fit_profile import Profile, normal_quantile
from marglik.likelihood.higher.nonlinear import NonlinearPath, pair_profile, region_size
from marglik.likelihood.paths import Pivot
from marglik.numerics.arrays import Floats

_POINTS = 35
# Where the profile levels off, the axis ends this many standard errors out.
_WIDEST = 12.0


class _Axis(NamedTuple):
    """A parameter's grid, with -r and the constrained maxima along it."""

    path: NonlinearPath
    place: int
    working: Floats
    roots: Floats
    thetas: Floats

    def shown(self, working: Floats, as_root: bool) -> Floats:
        if as_root:
            return np.interp(working, self.working, self.roots, math.nan, math.nan)
        return np.array([self.path.to_natural(value) for value in working.tolist()])


def _axis(profile: Profile, size: float) -> _Axis:
    path = profile._path
    assert isinstance(path, NonlinearPath)
    with path.computing():
        ends = np.array(path.limits([(Pivot("r"), size), (Pivot("r"), -size)]))
        low, high = np.clip(ends, path.centre - _WIDEST * path.se, path.centre + _WIDEST * path.se)
        sample = path.sample(working := np.linspace(low, high, _POINTS))
    roots = np.fmax.accumulate(np.nan_to_num(-sample.r, nan=-size)) + 1e-9 * np.arange(_POINTS)
    return _Axis(path, path.place, working, roots, sample.found.thetas)


def profile_matrix(profiles: Sequence[Profile], level: float) -> Any:
    """The figure that ``NonlinearFit.plot_profiles`` describes."""
    from matplotlib import pyplot

    size, count = normal_quantile(level), len(profiles)
    sizes = [region_size(level / 2), region_size(level)]
    axes = [_axis(profile, sizes[1] + 0.5) for profile in profiles]
    side = 2.4 * count + 1
    figure, grid = pyplot.subplots(
        count, count, figsize=(side, side), layout="constrained", squeeze=False
    )
    for j, (profile, axis) in enumerate(zip(profiles, axes, strict=True)):
        curve = profile.curve(values=axis.shown(axis.working, False))[
            ["value", "wald", "r", "rstar"]
        ]
        profile_plots.draw(profile, curve, "pivots", level, size, grid[j, j])
    for j, k in combinations(range(count), 2):
        with axes[j].path.computing():
            roots = pair_profile(axes[j].path, axes[k].place, axes[j].working, axes[k].working)
        _pair(grid[k, j], axes[j], axes[k], roots.T, sizes, as_root=False)
        _pair(grid[j, k], axes[k], axes[j], roots, sizes, as_root=True)
    if count > 1:
        figure.legend(
            *grid[1, 0].get_legend_handles_labels(),
            loc="outside upper center",
            ncols=4,
            frameon=False,
        )
    return figure


def _pair(
    ax: Any, across: _Axis, up: _Axis, roots: Floats, sizes: list[float], as_root: bool
) -> None:
    def line(x: Floats, y: Floats, style: str, label: str) -> None:
        ax.plot(across.shown(x, as_root), up.shown(y, as_root), style, linewidth=1, label=label)

    x, y = (axis.shown(axis.working, as_root) for axis in (across, up))
    ax.contour(x, y, np.ma.masked_invalid(roots), sizes, colors="C0")
    ax.plot([], [], "C0", label="likelihood regions")
    rows = across.path.stations.axes[[across.place, up.place]]
    turn = np.linspace(0, 2 * math.pi, 200)
    edge = sizes[1] * np.linalg.cholesky(rows @ rows.T) @ np.array([np.cos(turn), np.sin(turn)])
    line(across.path.centre + edge[0], up.path.centre + edge[1], "C1--", "Wald")
    line(across.working, across.thetas[:, up.place], "C7-", "trace along x")
    line(up.thetas[:, across.place], up.working, "C7:", "trace along y")
    labels = [
        f"-r of {plain(a.path.name)}" if as_root else plain(a.path.name) for a in (across, up)
    ]
    ax.set(xlabel=labels[0], ylabel=labels[1], xlim=(x[0], x[-1]), ylim=(y[0], y[-1]))


def influence_panels(table: pd.DataFrame, coefficients: int) -> Any:
    """Four panels of what ``NonlinearFit.influence`` returns."""
    figure, (spread, normal, leverage, influence) = panels(4, width=4.2)
    count, residuals = len(table), table["studentized"].to_numpy()
    spread.plot(table["fitted"], residuals, ".")
    spread.axhline(0, color="grey", linestyle=":")
    spread.set(xlabel="fitted", ylabel="studentized residual")
    normal.plot(special.ndtri((np.arange(count) + 0.5) / count), np.sort(residuals), ".")
    normal.axline((0, 0), slope=1, color="grey", linestyle=":")
    normal.set(xlabel="normal quantile", ylabel="studentized residual")
    leverage.plot(table["leverage"], table["cook"], ".")
    leverage.axvline(2 * coefficients / count, color="grey", linestyle=":")
    leverage.set(xlabel="leverage", ylabel="Cook's distance")
    sizes = table["displacement"].to_numpy()
    influence.vlines(np.arange(count), 0, sizes)
    for row in np.argsort(-sizes)[:3]:
        influence.annotate(plain(table.index[row]), (row, sizes[row]), ha="center", va="bottom")
    influence.margins(y=0.1)
    influence.set(xlabel="row", ylabel="likelihood displacement", ylim=(0, None))
    return figure
