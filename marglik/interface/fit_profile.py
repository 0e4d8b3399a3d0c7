"""Intervals, p-values and significance functions from one parameter's profile likelihood."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from marglik.errors import InputError, ReliabilityWarning, unknown
from marglik.interface import profile_plots
from marglik.interface.fit_summary import number, probability
from marglik.interface.report import Report, Section, jsonable
from marglik.likelihood.higher.path import PIVOTS, WITH_Q, HigherPath
from marglik.likelihood.paths import ONLY_LOCAL, Path, Pivot
from marglik.numerics.arrays import Floats

ALTERNATIVES = ("two-sided", "less", "greater")
# Multiplications in one Newton step, past which printing leaves the higher-order pivots out.
_PRINTED_WORK = 2e7
_LARGE_NP = 2.0


def normal_quantile(level: float) -> float:
    """The z for which ±z holds ``level`` of a normal distribution."""
    if not isinstance(level, Real) or not 0 < level < 1:
        raise InputError(f"level must be between 0 and 1, such as 0.95, not {level!r}.")
    return float(-special.ndtri((1 - level) / 2))


@dataclass(frozen=True, repr=False, eq=False)
class Profile(Report):
    """The profile of the ML log likelihood in one parameter.

    The pivot ``"r"`` is the signed root of the likelihood ratio; ``"wald"`` is the estimate over
    its standard error (in the log of a dispersion, and the arcsine of a correlation). A model
    without random effects also has ``"score"``, ``"rstar"``, ``"lugannani-rice"`` and
    ``"modified-wald"``; and, if its errors have a scale, ``"rstar-frw"``. Each is positive where
    the estimate is above the value tested. ``continuity=True`` corrects the pivots that rest on
    r* for the discreteness of a logistic or log-linear model.

    Examples
    --------
    >>> import marglik as ml
    >>> table = {"hits": [7, 2], "misses": [3, 8], "x": [1, 0]}
    >>> profile = ml.fit(ml.Model("cbind(hits, misses) ~ x", table, "binomial")).profile("x")
    >>> [round(profile.pvalue(0, "rstar", continuity=c), 3) for c in (False, True)]
    [0.027, 0.071]
    """

    _path: Path

    @property
    def name(self) -> str:
        """The parameter."""
        return self._path.name

    @property
    def pivots(self) -> tuple[str, ...]:
        """The pivots that this parameter has."""
        return self._path.pivots

    @property
    def estimate(self) -> float:
        """Its maximum-likelihood estimate."""
        path = self._path
        return path.to_natural(path.centre) if path.runs_off is None else path.runs_off

    @property
    def se(self) -> float:
        """The standard error of that."""
        with self._computing():
            return self._natural(self._path.centre, self._path.se)[1]

    @property
    def modified_estimate(self) -> float:
        """The maximum of the modified profile likelihood: nearly the conditional estimate."""
        return self._modified[0]

    @property
    def modified_se(self) -> float:
        """The standard error from its curvature."""
        return self._modified[1]

    @property
    def diagnostics(self) -> "pd.Series[float]":
        """``INF`` and ``NP``: the largest adjustments of r within 3.5 standard errors.

        The first is for the information, and the second for the nuisance parameters. Above about
        0.2, first-order answers are visibly off.
        """
        with self._computing():
            return pd.Series(self._higher("INF and NP").diagnostics, _labels("INF", "NP").copy())

    def interval(
        self, level: float = 0.95, pivot: str = "r", *, continuity: bool = False
    ) -> tuple[float, float]:
        """The lower and upper limits. One that the data do not set is the end of the range."""
        size, (low, high) = normal_quantile(level), self._pair(pivot, continuity)
        with self._computing():
            lower, upper = self._path.limits([(low, size), (high, -size)])
        return self._path.to_natural(lower), self._path.to_natural(upper)

    def pvalue(
        self,
        value: float = 0.0,
        pivot: str = "r",
        *,
        continuity: bool = False,
        alternative: str = "two-sided",
    ) -> float:
        """The p-value of ``value``; for a variance of zero, allowing for the boundary.

        The ``alternative`` may also be that the parameter is ``"less"`` or ``"greater"``.
        """
        if alternative not in ALTERNATIVES:
            raise unknown("alternative", alternative, ALTERNATIVES)
        pair, (working,) = self._pair(pivot, continuity), self._working([value])
        with self._computing():
            if alternative != "two-sided" and working not in self._path.bounds:
                side = 1 if alternative == "less" else -1
                (column,) = self._path.columns(np.array([working]), [pair[side > 0]])
                return float(special.ndtr(side * column[0]))
            return self._tests(working, [pair])[0][1]

    def statistic(self, values: ArrayLike, pivot: str = "r", *, continuity: bool = False) -> Any:
        """The pivot at a value, or at each of an array. A correction moves it towards 0."""
        pair, working = self._pair(pivot, continuity), self._working(values)
        with self._computing():
            found = _nearer(*self._columns(working, pair))
        return found.reshape(np.shape(values)) if np.ndim(values) else float(found[0])

    def significance(self, values: ArrayLike, pivot: str = "r", *, continuity: bool = False) -> Any:
        """The significance function: Φ of the pivot. It falls from 1 to 0 as the value rises."""
        return special.ndtr(self.statistic(values, pivot, continuity=continuity))

    def curve(
        self, level: float = 0.999, points: int = 41, *, values: ArrayLike | None = None
    ) -> pd.DataFrame:
        """``value``, ``loglik`` and the signed root ``r`` across the interval of this level.

        With higher-order pivots, also each of those, ``modified_loglik``, ``q``, and the
        information and nuisance adjustments ``r_inf`` and ``r_np``. ``values`` replaces the grid.
        """
        size, path, r = normal_quantile(level), self._path, Pivot("r")
        with self._computing():
            if values is None:
                ends = path.limits([(r, size), (r, -size)])
                first, last = (path.centre if math.isinf(end) else end for end in ends)
                working = np.linspace(first, last, points)
            else:
                working = self._working(values)
            names = path.pivots if isinstance(path, HigherPath) else ["r"]
            found = dict(zip(names, path.columns(working, list(map(Pivot, names))), strict=True))
            columns = {"value": np.array([path.to_natural(value) for value in working.tolist()])}
            columns |= {"loglik": path.loglik - 0.5 * found["r"] ** 2, "r": found["r"]} | found
            if isinstance(path, HigherPath):
                sample = path.sample(working)
                whole, nuisance, _ = sample.adjustments()
                columns |= {"modified_loglik": path.loglik + sample.modified}
                columns |= {"q": sample.r * np.exp(sample.r * whole)}
                columns |= {"r_inf": whole - nuisance, "r_np": nuisance}
        return pd.DataFrame(columns)

    def table(
        self, value: float | None = None, level: float = 0.95, *, continuity: bool = False
    ) -> pd.DataFrame:
        """Each pivot's ``lower`` and ``upper`` limits, and its ``statistic`` and ``p_value``.

        The test is of ``value``: by default 0, if the parameter can be 0. ``continuity`` adds rows
        for the corrected pivots.
        """
        return self._table(self._path.pivots, value, level, continuity)

    def plot(self, level: float = 0.95, ax: Any = None, *, kind: str = "likelihood") -> Any:
        """Draw the profile with the interval of this level, and return the matplotlib axes.

        The ``kind`` may also be ``"pivots"``, ``"significance"`` or ``"adjustments"``; or
        ``"all"``, which returns a figure of the four.
        """
        if kind == "adjustments":
            self._higher("the adjustments")
        return profile_plots.plot(self, level, normal_quantile(level), ax, kind)

    def to_dict(
        self, value: float | None = None, level: float = 0.95, *, continuity: bool = False
    ) -> dict[str, Any]:
        """The estimates, ``table`` and diagnostics, as JSON can hold them."""
        found: dict[str, Any] = {"estimate": self.estimate, "se": self.se, "level": level}
        found |= {"value": self._tested(value)}
        found |= {"table": self.table(value, level, continuity=continuity)}
        if isinstance(self._path, HigherPath):
            names = ("modified_estimate", "modified_se", "diagnostics")
            found |= {name: getattr(self, name) for name in names}
        return jsonable(found)

    def sections(
        self, value: float | None = None, level: float = 0.95, continuity: bool = False
    ) -> list[Section]:
        path, notes = self._path, []
        heading = {"Parameter": self.name, "ML estimate": _with_error(self.estimate, self.se)}
        pivots = path.pivots
        if isinstance(path, HigherPath) and path.work > _PRINTED_WORK and not continuity:
            pivots, notes = Path.pivots, ["For so many rows, only table() computes r*."]
        elif isinstance(path, HigherPath):
            heading["Modified estimate"] = _with_error(*self._modified) or "none"
            heading["Diagnostics"] = ", ".join(f"{k} {v:.3f}" for k, v in self.diagnostics.items())
            if path.diagnostics[1] > _LARGE_NP:
                notes.append("The nuisance adjustment is so large that r* too may be off.")
        elif path.is_irregular:
            which = "Without its correction, r*" if continuity and path.has_correction else "r*"
            notes.append(f"{which} is undefined: {path.first_order}.")
        is_corrected = continuity and (path.has_correction or not path.is_irregular)
        table = self._table(pivots, value, level, is_corrected)
        cells = {f"{50 - 50 * level:g}%": table["lower"], f"{50 + 50 * level:g}%": table["upper"]}
        shown = {name: column.map(number) for name, column in cells.items()}
        if (tested := self._tested(value)) is not None:
            shown[f"at {tested:g}"] = table["statistic"].map(lambda z: number(z, 4))
            shown["p-value"] = table["p_value"].map(probability)
        return [heading, pd.DataFrame(shown), "\n".join(notes)]

    def _table(
        self, names: Sequence[str], value: float | None, level: float, continuity: bool
    ) -> pd.DataFrame:
        size, path, tested = normal_quantile(level), self._path, self._tested(value)
        has_two = isinstance(path, HigherPath) and path.has_two_rstars
        pairs = {n: self._pair(n, False) for n in names if has_two or n != "rstar-frw"}
        if continuity:
            pairs |= {f"{n}, corrected": self._pair(n, True) for n in WITH_Q[:2]}
        wanted = [each for low, high in pairs.values() for each in ((low, size), (high, -size))]
        with self._computing():
            if "modified-wald" in pairs:  # Its grid gives every search a close start.
                path.limits([(Pivot("modified-wald"), 0.0)])
            cells = np.reshape([path.to_natural(limit) for limit in path.limits(wanted)], (-1, 2))
            if tested is not None:
                tests = self._tests(self._working([tested])[0], list(pairs.values()))
                cells = np.hstack([cells, tests])
        columns = ["lower", "upper", "statistic", "p_value"][: cells.shape[1]]
        return pd.DataFrame(cells, _labels(*pairs).rename("pivot"), _labels(*columns).copy())

    def _tested(self, value: float | None) -> float | None:
        return 0.0 if value is None and math.isfinite(self._path.to_working(0.0)) else value

    def _columns(self, working: Floats, pivots: Sequence[Pivot]) -> list[Floats]:
        distinct = list(dict.fromkeys(pivots))
        found = dict(zip(distinct, self._path.columns(working, distinct), strict=True))
        return [found[pivot] for pivot in pivots]

    def _tests(
        self, working: float, pairs: Sequence[tuple[Pivot, Pivot]]
    ) -> list[tuple[float, float]]:
        """Each pair's statistic and two-sided p-value."""
        columns = self._columns(np.array([working]), [pivot for pair in pairs for pivot in pair])
        sizes = _nearer(*np.reshape(columns, (-1, 2)).T).tolist()
        return [
            (
                z,
                self._path.chance(z, working)
                if low.name == "r"
                else 2 * special.ndtr(-abs(z)).item(),
            )
            for z, (low, _) in zip(sizes, pairs, strict=True)
        ]

    def _working(self, values: ArrayLike) -> Floats:
        try:
            natural = np.asarray(values, float).ravel().tolist()
        except (TypeError, ValueError):
            natural = []
        if not natural:
            raise InputError(f"Give {self.name} a number, or an array of them; not {values!r}.")
        working = np.array([self._path.to_working(value) for value in natural])
        if (bad := ~np.isfinite(working)).any():
            raise InputError(f"{natural[bad.argmax()]:g} is outside the range of {self.name}.")
        return working

    def _natural(self, centre: float, se: float) -> tuple[float, float]:
        """An estimate and its error, by the delta method."""
        to_natural = self._path.to_natural
        if math.isnan(se) or to_natural(centre + se) == centre + se:
            return to_natural(centre), se
        change = to_natural(centre + 1e-4 * se) - to_natural(centre - 1e-4 * se)
        return to_natural(centre), change / 2e-4

    @property
    def _modified(self) -> tuple[float, float]:
        with self._computing():
            return self._natural(*self._higher("the modified likelihood").modified_maximum)

    def _higher(self, what: str) -> HigherPath:
        if not isinstance(self._path, HigherPath):
            raise InputError(
                f"{self.name} has no higher-order results, such as {what}: "
                f"{self._path.first_order}. Use the pivot r."
            )
        return self._path

    def _pair(self, name: str, continuity: bool) -> tuple[Pivot, Pivot]:
        """The pivot for a lower limit, and that for an upper one."""
        path = self._path
        if name not in PIVOTS:
            raise unknown("pivot", name, PIVOTS)
        if continuity and name not in WITH_Q:
            raise InputError("The continuity correction is for pivot='rstar' or 'lugannani-rice'.")
        if continuity and name != "rstar-frw" and path.has_correction:
            return Pivot(name, 1), Pivot(name, -1)
        if name not in path.pivots and path.is_irregular:
            message = f"The pivot {name!r} is undefined: {path.first_order}. This is from r instead"
            one_sided = ", and has one side only." if math.isinf(path.runs_off or 0) else "."
            warnings.warn(message + one_sided, ReliabilityWarning, 3)
            return Pivot("r"), Pivot("r")
        if name not in path.pivots:
            self._higher(f"the pivot {name!r}")
            raise InputError(f"{name!r} needs errors with a scale; use pivot='rstar'.")
        if continuity and math.isnan(self._higher("").lattice):
            raise InputError(
                "The continuity correction needs a sufficient statistic on a lattice, which only "
                "logistic and Poisson log-linear models have. Leave it out."
            )
        return Pivot(name, int(continuity)), Pivot(name, -int(continuity))

    @contextmanager
    def _computing(self) -> Iterator[None]:
        path = self._path
        path.doubt = ONLY_LOCAL if path.doubt == ONLY_LOCAL else ""  # The others are of one value.
        with path.computing():
            yield
        if path.doubt:
            warnings.warn(f"In the profile of {self.name}, {path.doubt}.", ReliabilityWarning, 4)


@cache
def _labels(*names: str) -> pd.Index:
    """Making an index of text takes as long as a batch of small fits."""
    return pd.Index(names)


def _nearer(lowered: Floats, raised: Floats) -> Floats:
    """Of two corrections, the one nearer to 0; 0 if they lie on both sides of it."""
    return np.maximum(lowered, np.minimum(raised, 0.0))


def _with_error(estimate: float, se: float) -> str:
    return number(estimate) + ("" if math.isnan(se) else f" (standard error {number(se)})")
