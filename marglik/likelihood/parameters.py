"""The parameters that users name, each with the slice of the parameter space where it is fixed."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from marglik.likelihood.charts import Chart, Freedom
from marglik.likelihood.hlikelihood import HLikelihood
from marglik.numerics.arrays import Floats

# For each working value of a parameter, the chart of all the others.
type Section = Callable[[float], Chart]


@dataclass(frozen=True, eq=False)
class Parameter(ABC):
    """A scalar function of the parameter vector, with a working scale that profiles move on."""

    h: HLikelihood
    name: str
    bounds = (-math.inf, math.inf)

    @abstractmethod
    def working(self, parameters: Floats) -> float:
        """Its value on the working scale."""

    @abstractmethod
    def section(self, freedom: Freedom, parameters: Floats) -> Section:
        """The charts that fix it, on axes that suit ``parameters``."""

    def to_natural(self, working: float) -> float:
        """The value that users see."""
        return working

    def to_working(self, natural: float) -> float:
        """The inverse of ``to_natural``; NaN outside the parameter's range."""
        return natural


@dataclass(frozen=True, eq=False)
class Linear(Parameter):
    """A coefficient of the mean or of the log dispersion: ``weights @ parameters[block]``."""

    block: slice
    weights: Floats

    @property
    def is_coef(self) -> bool:
        return self.block is self.h.coef

    @property
    def leverage(self) -> float:
        """The most that a unit of a dispersion's coefficient moves any row's log dispersion."""
        return float(np.abs(self.weights @ self.h.d).max() / (self.weights @ self.weights))

    def working(self, parameters: Floats) -> float:
        return float(self.weights @ parameters[self.block])

    def section(self, freedom: Freedom, parameters: Floats) -> Section:
        if self.is_coef:
            others = freedom._replace(coef=freedom.coef[:, :0])
        else:
            others = freedom._replace(spread=False)
        axes = np.zeros((self.h.size, len(self.weights)))
        axes[self.block] = _axes_from(self.weights[None])
        basis = np.hstack([axes[:, 1:], others.chart(self.h, parameters).basis])
        along, here = axes[:, 0] / self.working(axes[:, 0]), self.working(parameters)
        return lambda value: Chart(parameters + (value - here) * along, basis)


@dataclass(frozen=True, eq=False)
class Dispersion(Linear):
    """The one dispersion parameter, whose working scale is its log."""

    def to_natural(self, working: float) -> float:
        return math.exp(working) if working < 700 else math.inf

    def to_working(self, natural: float) -> float:
        return math.log(natural) if natural > 0 else math.nan


@dataclass(frozen=True, eq=False)
class _OfCovariance(Parameter):
    """A function of some ``columns`` of a term's covariance.

    Sections turn Λ so that those columns involve only the leading corner of a triangle.
    """

    term: int
    columns: tuple[int, ...]

    def rows(self, parameters: Floats) -> Floats:
        """The rows of the user's Λ for these columns."""
        return self.h.effect_back[self.term][list(self.columns)] @ self.h.root(
            parameters, self.term
        )

    def _frame(self, freedom: Freedom, parameters: Floats) -> tuple[Floats, Floats, Chart]:
        """The user's rows in turned axes, the corner's cells, and the chart of everything else."""
        h, count = self.h, len(self.columns)
        back = h.effect_back[self.term][list(self.columns)]
        left = _axes_from(back)
        right = _axes_from(left.T @ h.root(parameters, self.term))
        cells = [(i, j) for i in range(len(left)) for j in range(i + 1)]
        directions = np.zeros((h.size, len(cells)))
        directions[h.blocks[self.term]] = np.array(
            [np.outer(left[:, i], right[:, j]).ravel() for i, j in cells]
        ).T
        corner, rest = np.split(directions, [count * (count + 1) // 2], axis=1)
        basis = np.hstack([rest, freedom.chart(h, parameters, without=self.term).basis])
        origin = parameters - corner @ (parameters @ corner)
        return (back @ left)[:, :count], corner, Chart(origin, basis)


@dataclass(frozen=True, eq=False)
class StandardDeviation(_OfCovariance):
    """The standard deviation of one column's effects; the working scale is their scale."""

    bounds = (0.0, math.inf)

    def working(self, parameters: Floats) -> float:
        return math.hypot(*self.rows(parameters)[0])

    def section(self, freedom: Freedom, parameters: Floats) -> Section:
        back, corner, (origin, basis) = self._frame(freedom, parameters)
        return lambda value: Chart(origin + corner[:, 0] * (value / back[0, 0]), basis)

    def to_natural(self, working: float) -> float:
        return self.h.terms[self.term].distribution.sd(working)

    def to_working(self, natural: float) -> float:
        return self.h.terms[self.term].distribution.scale(natural) if natural >= 0 else math.nan


@dataclass(frozen=True, eq=False)
class Correlation(_OfCovariance):
    """The correlation of two columns' effects; the working scale is its arcsine.

    A section is linear in two signed standard deviations, so it also holds the opposite value.
    """

    bounds = (-math.pi / 2, math.pi / 2)

    def working(self, parameters: Floats) -> float:
        first, second = self.rows(parameters)
        if not (length := math.hypot(*first)) or not second.any():
            return math.nan
        along = second @ first / length
        return math.atan2(along, math.hypot(*(second - along * first / length)))

    def section(self, freedom: Freedom, parameters: Floats) -> Section:
        back, corner, (origin, basis) = self._frame(freedom, parameters)

        def chart(angle: float) -> Chart:
            first = np.array([back[1, 1], -back[1, 0], 0.0]) / math.hypot(*back[1])
            second = np.array([0.0, math.sin(angle), math.cos(angle)])
            second -= first * (first @ second)
            plane = np.array([first, second / math.hypot(*second)])
            return Chart(origin, np.hstack([corner @ plane.T, basis]))

        return chart

    def to_natural(self, working: float) -> float:
        return math.sin(working)

    def to_working(self, natural: float) -> float:
        return math.asin(natural) if abs(natural) <= 1 else math.nan


def _axes_from(rows: Floats) -> Floats:
    """An orthogonal Q for which ``rows @ Q`` is lower triangular, with no negative diagonal."""
    axes, triangle = np.linalg.qr(rows.T, mode="complete")
    axes[:, : len(rows)] *= np.where(triangle.diagonal() < 0, -1.0, 1.0)
    return axes


def named_parameters(h: HLikelihood) -> dict[str, Parameter]:
    """Every parameter: coefficients, standard deviations and correlations, the dispersion."""
    found: list[Parameter] = [
        Linear(h, name, h.coef, weights)
        for name, weights in zip(h.model.coef_names, h.coef_back, strict=True)
    ]
    for t, term in enumerate(h.terms):
        group, names = term.grouping.name, term.names
        found += [StandardDeviation(h, f"sd {group} {n}", t, (j,)) for j, n in enumerate(names)]
        found += [
            Correlation(h, f"corr {group} {names[j]},{names[k]}", t, (j, k))
            for j, k in combinations(range(len(names)), 2)
        ]
    if h.model.dispersion is not None:
        for name, weights in zip(h.dispersion.names, h.spread_back, strict=True):
            found.append(Linear(h, f"dispersion {name}", h.spread, weights))
    elif (own := h.conditional.dispersion) is not None:
        name = f"dispersion {own}" if own in h.model.coef_names else own
        found.append(Dispersion(h, name, h.spread, h.spread_back[0]))
    return {parameter.name: parameter for parameter in found}
