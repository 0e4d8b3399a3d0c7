"""The profile log likelihood of one parameter of a formula's model, random effects and all."""

import math
from contextlib import AbstractContextManager
from functools import cached_property
from typing import NamedTuple

import numpy as np

from marglik.likelihood.adjusted import average_information
from marglik.likelihood.charts import Objective, reach_of
from marglik.likelihood.comparison import tail_probability
from marglik.likelihood.estimation import computing
from marglik.likelihood.integration import marginal_of
from marglik.likelihood.mode import Mode
from marglik.likelihood.optimise import maximise, newton_step
from marglik.likelihood.parameters import Correlation, Linear, Parameter, Section, StandardDeviation
from marglik.likelihood.paths import NOT_CONVERGED, ONLY_LOCAL, Path
from marglik.likelihood.search import Maximum, off_boundary
from marglik.likelihood.uncertainty import Uncertainty
from marglik.numerics.arrays import Floats

#: A limit that is this far in some row's log dispersion is infinite.
FARTHEST_LOG = 40.0


class Station(NamedTuple):
    """The maximum with the parameter at a working ``value``, and the profile's slope there."""

    value: float
    loglik: float
    slope: float
    x: Floats
    information: Floats | None
    mode: Mode


class ProfilePath(Path):
    """The constrained maxima along one parameter, each started from its neighbours."""

    def __init__(self, maximum: Maximum, parameter: Parameter) -> None:
        self.maximum, self.parameter, self.h = maximum, parameter, maximum.h
        self.name, self.bounds = parameter.name, parameter.bounds
        self.loglik, self.criterion = maximum.evaluation.value, maximum.criterion
        self._freedom = maximum.freedom
        if isinstance(parameter, Linear) and parameter.is_coef:
            self.criterion = marginal_of(self.criterion)
        elif self.criterion.joint:
            self._freedom = self._freedom._replace(coef=self._freedom.coef[:, :0])
        self._start = off_boundary(self.h, maximum.parameters)
        centre = parameter.working(maximum.parameters)
        self.centre = parameter.working(self._start) if math.isnan(centre) else centre

    @property
    def se(self) -> float:
        return self.first_step

    @property
    def first_step(self) -> float:
        return self._linear[0]

    @property
    def farthest(self) -> float:
        if isinstance(self.parameter, Linear) and not self.parameter.is_coef:
            return FARTHEST_LOG / self.parameter.leverage
        return super().farthest

    def to_natural(self, working: float) -> float:
        return self.parameter.to_natural(working)

    def to_working(self, natural: float) -> float:
        return self.parameter.to_working(natural)

    @cached_property
    def section(self) -> Section:
        """For each working value, the chart of the other parameters."""
        return self.parameter.section(self._freedom, self._start)

    @cached_property
    def _stations(self) -> list[Station]:
        origin, basis = self.section(self.centre)
        x = (self._start - origin) @ basis
        return [Station(self.centre, self.loglik, 0, x, None, self.maximum.mode)]

    def _tangent(self, value: float, x: Floats) -> Floats:
        step = 1e-7 if isinstance(self.parameter, Correlation) else 1 + abs(value)
        return (self.section(value + step).point(x) - self.section(value).point(x)) / step

    @cached_property
    def _linear(self) -> tuple[float, Floats]:
        """A rough standard error, and how the other coordinates move with the parameter."""
        start, x = self._start, self._stations[0].x
        full, reach = average_information(self.h, self.maximum.evaluation), reach_of(self.h, start)
        full = full + np.diag(1 / reach**2)
        basis, tangent = self.section(self.centre).basis, self._tangent(self.centre, x)
        pull = tangent @ full @ basis
        # Scaled down, so that the step is not cut short by its reach.
        small = 1e-9 / (1 + np.abs(pull).sum()) / reach.max()
        drift = -newton_step(basis.T @ full @ basis, small * pull, np.sqrt(reach**2 @ basis**2))
        path = tangent + basis @ drift / small
        return 1 / math.sqrt(abs(path @ full @ path) + 1e-300), drift / small

    @cached_property
    def _floor(self) -> float:
        """The profile of a correlation is never below that of either variance at zero."""
        pair = self.parameter
        assert isinstance(pair, Correlation)
        singles = (StandardDeviation(self.h, "", pair.term, (j,)) for j in pair.columns)
        return max(ProfilePath(self.maximum, single).at(0.0).loglik for single in singles)

    def at(self, value: float) -> Station:
        near = min(self._stations, key=lambda station: abs(station.value - value))
        while abs(value - near.value) > 4 * max(abs(near.value - self.centre), self.first_step):
            gone = max(abs(near.value - self.centre), self.first_step)
            near = self._solve(near.value + math.copysign(3 * gone, value - near.value), near)
        return near if near.value == value else self._solve(value, near)

    def _solve(self, value: float, near: Station) -> Station:
        centre, chart = self._stations[0], self.section(value)
        drift = self._linear[1]
        if near is not centre:
            drift = (near.x - centre.x) / (near.value - centre.value)
        objective, x = Objective(self.criterion, chart), near.x + drift * (value - near.value)
        moved = off_boundary(self.h, chart.point(x)) if near is not centre else chart.point(x)
        x = (moved - chart.origin) @ chart.basis
        is_close = abs(value - near.value) < 0.3 * abs(value - self.centre)
        information = near.information if is_close else None
        point, information, converged = maximise(
            objective, x, near.mode, information, tolerance=1e-6
        )
        mode, loglik = point.evaluation.mode, point.value
        slope = float(point.evaluation.gradient @ self._tangent(value, point.x))
        if isinstance(self.parameter, Correlation):
            reached = self.parameter.working(mode.parameters)
            if not abs(reached - value) <= abs(reached + value) + 1e-9:
                return near._replace(value=value, loglik=self._floor, slope=0.0)
        if loglik > centre.loglik + 1e-3:
            self.doubt = ONLY_LOCAL
        elif not converged:
            self.doubt = NOT_CONVERGED
        # Only the nearest few matter, and each holds arrays as long as the data.
        self._stations[1:] = [
            *self._stations[1:][-2:],
            Station(value, loglik, slope, point.x, information, mode),
        ]
        return self._stations[-1]


class FittedPath(ProfilePath):
    """The path of a fit's parameter, with the fit's own standard error."""

    def __init__(self, uncertainty: Uncertainty, parameter: Parameter) -> None:
        super().__init__(uncertainty.estimate.maximum, parameter)
        self._uncertainty, self.runs_off = uncertainty, uncertainty.estimate.limits.get(self.name)
        if math.isnan(parameter.working(self.maximum.parameters)):
            self.runs_off = math.nan

    @cached_property
    def se(self) -> float:
        if self.runs_off is not None:
            return math.nan
        return self._uncertainty.standard_error(self.parameter)

    def computing(self) -> AbstractContextManager[None]:
        return computing(self.h)

    def chance(self, root: float, value: float) -> float:
        """For a variance of zero, allowing for the boundary."""
        if isinstance(self.parameter, StandardDeviation) and value == 0:
            return tail_probability(root**2, len(self.h.terms[self.parameter.term].names), True)
        return super().chance(root, value)
