"""Results about responses that were not seen."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from marglik.errors import EstimationError, InputError
from marglik.interface.figures import panels, plain
from marglik.interface.fit_profile import normal_quantile
from marglik.interface.fit_summary import number
from marglik.interface.report import Report, Section
from marglik.likelihood.joint.profile import JointPath
from marglik.numerics.arrays import Floats

# The curve is followed, in steps of asinh(standard errors), until this much log mass is lost.
_STEP, _DROP = 0.07, 18.0


@dataclass(frozen=True, repr=False, eq=False)
class PredictiveLikelihood(Report):
    """The profile h-likelihood of one unobservable, normalised on the scale v that h uses."""

    _path: JointPath

    @cached_property
    def _grid(self) -> tuple[Floats, Floats, Floats]:
        """v, its density and its distribution function."""
        from scipy.integrate import cumulative_simpson
        from scipy.interpolate import CubicHermiteSpline

        path, knots = self._path, [(0.0, 0.0, 0.0)]
        with path.computing():
            for side in (-1, 1):
                for t in side * _STEP * np.arange(1, 300):
                    station = path.at(path.centre + path.first_step * math.sinh(t))
                    height = station.loglik - path.loglik + math.log(math.cosh(t))
                    slope = station.slope * path.first_step * math.cosh(t) + math.tanh(t)
                    knots.append((t, height, slope))
                    if height < -_DROP:
                        break
                else:
                    raise EstimationError(f"The data are too few to predict {path.name}.")
        ts, heights, slopes = np.array(sorted(knots)).T
        fine = np.linspace(ts[0], ts[-1], 8001)
        masses = np.exp(CubicHermiteSpline(ts, heights, slopes)(fine))
        below = cumulative_simpson(masses, x=fine, initial=0)
        density = masses / (below[-1] * path.first_step * np.cosh(fine))
        return path.centre + path.first_step * np.sinh(fine), density, below / below[-1]

    def quantile(self, chances: ArrayLike) -> Any:
        """The values below which the response lies with these chances."""
        given, (working, _, below) = np.asarray(chances, float), self._grid
        if not ((given > 0) & (given < 1)).all():
            raise InputError(f"Chances must be between 0 and 1, not {chances!r}.")
        return np.vectorize(self._path.to_natural)(np.interp(given, below, working))[()]

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """The equal-tailed limits."""
        tail = special.ndtr(-normal_quantile(level))
        return self.quantile(tail).item(), self.quantile(1 - tail).item()

    def curve(self) -> pd.DataFrame:
        """Each ``value`` of the response, with its ``density`` and the chance ``below`` it."""
        working, density, below = (each[::20] for each in self._grid)
        natural = np.vectorize(self._path.to_natural)
        step = 1e-4 * self._path.first_step
        with np.errstate(all="ignore"):
            density = density * 2 * step / (natural(working + step) - natural(working - step))
        return pd.DataFrame({"value": natural(working), "density": density, "below": below})

    def plot(self) -> Any:
        """The density with its 95% limits; returns the matplotlib figure."""
        figure, (ax,) = panels(1, 3.2)
        curve = self.curve().query("0.001 < below < 0.999")
        ax.plot(curve["value"], curve["density"])
        for limit in self.interval():
            ax.axvline(limit, color="grey", linestyle=":")
        ax.set(xlabel=plain(self._path.name), ylabel="predictive density", ylim=(0, None))
        return figure

    def sections(self) -> list[Section]:
        lower, middle, upper = map(number, self.quantile([0.025, 0.5, 0.975]))
        return [
            {"Response": self._path.name, "Median": middle, "95% limits": f"{lower} to {upper}"}
        ]


@dataclass(frozen=True, repr=False, eq=False)
class MissingSensitivity(Report):
    """How the estimates move if responses are missing not at random.

    Attributes
    ----------
    table
        ``estimate``, ``se``, ``lower`` and ``upper``, by ``missing_odds`` and parameter.
    """

    table: pd.DataFrame
    level: float

    def plot(self) -> Any:
        """Each parameter's curve with its Wald limits; returns the matplotlib figure."""
        groups = self.table.groupby("parameter", sort=False)
        figure, axes = panels(len(groups), 2.8)
        for ax, (name, rows) in zip(axes, groups, strict=False):
            odds = rows.index.get_level_values(0)
            ax.plot(odds, rows["estimate"], marker=".")
            ax.fill_between(odds, rows["lower"], rows["upper"], alpha=0.25)
            ax.set(title=plain(str(name)), xlabel="log odds of missing, per unit")
        return figure

    def sections(self) -> list[Section]:
        rows = self.table
        cells = rows["estimate"].map(number) + " (" + rows["se"].map(lambda se: number(se, 3)) + ")"
        table = pd.DataFrame(cells.unstack(sort=False)).rename(index=lambda odds: number(odds, 4))
        return ["ML estimates, with standard errors.", table]
