"""The plots of one parameter's profile."""

import math
from typing import TYPE_CHECKING, Any

import pandas as pd
from scipy import special

from marglik.errors import InputError, unknown
from marglik.interface.figures import panels, plain

if TYPE_CHECKING:
    from marglik.interface.fit_profile import Profile

KINDS = ("likelihood", "pivots", "significance", "adjustments", "all")
_LINES = {
    "wald": ("Wald", "C1", "--"),
    "score": ("score", "C4", ":"),
    "r": ("r", "C0", "-"),
    "rstar": ("r*", "C3", "-"),
    "lugannani-rice": ("Lugannani–Rice", "C2", "-."),
}
_GUIDE = {"color": "grey", "linestyle": ":", "linewidth": 1}


def plot(profile: "Profile", level: float, size: float, ax: Any, kind: str) -> Any:
    """One kind of plot on the axes, or a figure of all; ``size`` is the level's normal quantile."""
    from matplotlib import pyplot

    if kind not in KINDS:
        raise unknown("kind of plot", kind, KINDS)
    if kind == "all" and ax is not None:
        raise InputError("kind='all' makes a figure of its own; leave ax out.")
    curve = profile.curve(max(level, 0.999), 81 if "rstar" in profile.pivots else 41)
    if kind != "all":
        return draw(profile, curve, kind, level, size, ax or pyplot.subplots()[1])
    figure, axes = panels(4 if "rstar" in curve else 3, width=4.2)
    for each, panel in zip(KINDS, axes, strict=False):
        draw(profile, curve, each, level, size, panel)
    return figure


def draw(
    profile: "Profile", curve: pd.DataFrame, kind: str, level: float, size: float, ax: Any
) -> Any:
    """One kind of plot of a curve."""
    values = curve["value"]
    if kind == "likelihood":
        ax.plot(values, -0.5 * curve["r"] ** 2, label="profile")
        if (modified := curve.get("modified_loglik")) is not None:
            ax.plot(values, modified - modified.max(), "C3", label="modified profile")
        for limit in filter(math.isfinite, profile.interval(level)):
            ax.axvline(limit, **_GUIDE)
        guides, label = [-0.5 * size**2], "relative log likelihood"
    elif kind == "adjustments":
        ax.plot(values, curve["r_inf"], "C0", label="information")
        ax.plot(values, curve["r_np"], "C3", label="nuisance")
        guides, label = [-0.2, 0.2], "adjustment of r"
    else:
        is_plain = kind == "pivots"
        for name, (text, colour, style) in _LINES.items():
            if name in curve:
                heights = curve[name] if is_plain else special.ndtr(curve[name])
                ax.plot(values, heights, color=colour, linestyle=style, label=text)
        guides = [-size, size] if is_plain else [(1 - level) / 2, (1 + level) / 2]
        label = "pivot" if is_plain else "significance"
        ax.set_ylim((-size - 2, size + 2) if is_plain else (-0.02, 1.02))
    if len(ax.get_legend_handles_labels()[1]) > 1:
        ax.legend(frameon=False, fontsize="small")
    for height in guides:
        ax.axhline(height, **_GUIDE)
    ax.set(xlabel=plain(profile.name), ylabel=label)
    return ax
