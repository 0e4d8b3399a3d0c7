"""The path of a formula model's parameter: a higher-order one wherever that exists."""

import math
from functools import cached_property

import numpy as np

from marglik.likelihood.estimation import Estimate, computing
from marglik.likelihood.higher.ascent import Summits, ascend
from marglik.likelihood.higher.path import HigherPath
from marglik.likelihood.higher.robust import RobustSurface
from marglik.likelihood.higher.separated import SeparatedPath, with_rows
from marglik.likelihood.higher.surface import INFINITE_SHAPE, LinearSurface, Surface
from marglik.likelihood.hlikelihood import spans
from marglik.likelihood.parameters import Linear, Parameter
from marglik.likelihood.paths import Path
from marglik.likelihood.profile import FARTHEST_LOG, FittedPath
from marglik.likelihood.uncertainty import Uncertainty
from marglik.models.model import Model
from marglik.numerics.arrays import Floats

#: The most nodes, over all rows, that Skovgaard's covariances may sum over.
MAX_NODES = 5_000_000


class RegressionPath(HigherPath):
    """A coefficient, or the dispersion, of a fit by ML."""

    def __init__(
        self,
        uncertainty: Uncertainty,
        parameter: Linear,
        surface: Surface,
        top: Summits,
        weights: Floats,
    ) -> None:
        super().__init__(parameter.name, surface, top, weights)
        self._uncertainty, self._parameter = uncertainty, parameter

    def to_natural(self, working: float) -> float:
        return self._parameter.to_natural(working)

    def to_working(self, natural: float) -> float:
        return self._parameter.to_working(natural)

    @cached_property
    def se(self) -> float:
        if self.has_two_rstars:  # The fit takes β and σ as orthogonal, and Wald's pivot follows it.
            return self._uncertainty.standard_error(self._parameter)
        return self.stations.se

    @cached_property
    def farthest(self) -> float:
        parameter = self._parameter
        return super().farthest if parameter.is_coef else FARTHEST_LOG / parameter.leverage

    @cached_property
    def lattice(self) -> float:  # type: ignore[override]
        return lattice_step(self._parameter.h.model, self.name)


def lattice_step(model: Model, name: str) -> float:
    """The step by which Σxy can change while the other sufficient statistics stay."""
    if (model.family.name, model.family.link) not in (("binomial", "logit"), ("poisson", "log")):
        return math.nan
    j, (_, trials, weights, _) = model.coef_names.index(name), model.response
    others = model.design.select([k for k in range(len(model.coef_names)) if k != j])
    values = np.unique(model.design.matrix[trials > 0, j])
    if others.names and spans(others, np.ones((1, len(trials))), weights * trials):
        values = values - values[0]
    return common_step(values)


def common_step(values: Floats) -> float:
    """The greatest number of which all values are whole multiples; 0 if there is none."""
    sizes = np.abs(values)
    step, least = float(sizes.max()), 1e-6 * sizes.max()
    while step > least:
        rests = np.abs(sizes - step * np.rint(sizes / step))
        if rests.max() < 1e-3 * least:
            return step
        step = float(rests[rests >= 1e-3 * least].min())
    return 0.0


class Regression:
    """Gives each parameter of a fit by ML its path."""

    def __init__(self, uncertainty: Uncertainty) -> None:
        self._uncertainty, self._fit = uncertainty, uncertainty.estimate

    def path(self, parameter: Parameter) -> Path:
        """A first-order one says why it is no more."""
        fit, path = self._fit, FittedPath(self._uncertainty, parameter)
        if reason := _unsuited(fit):
            path.first_order = reason
            return path
        assert isinstance(parameter, Linear)
        reason = "the likelihood has no regular maximum"
        if parameter.name in fit.limits:
            reason = f"the data are separated, so {parameter.name} has no finite estimate"
            path = SeparatedPath(self._uncertainty, parameter)
            path.lattice = lattice_step(fit.h.model, parameter.name)
        elif _has_infinite_shape(fit):
            reason = "the estimate of the shape is in effect infinite"
        elif fit.maximum.converged:
            with computing(fit.h):
                surface, top = self._surface
                weights = np.zeros(surface.size)
                if parameter.is_coef:
                    weights[surface.coef] = parameter.weights @ fit.maximum.freedom.coef
                else:
                    weights[surface.spread] = parameter.weights
                if top.is_regular:
                    return RegressionPath(self._uncertainty, parameter, surface, top, weights)
        path.first_order, path.is_irregular = reason, True
        return path

    @cached_property
    def _surface(self) -> tuple[LinearSurface, Summits]:
        """Rows that a separated coefficient predicts say nothing of the others, and are dropped."""
        h, found = self._fit.h, self._fit.maximum
        model, axes, values = h.model, found.freedom.coef, found.parameters
        if self._fit.limits:
            loose = np.linalg.norm(h.x - axes @ (axes.T @ h.x), axis=0) > 1e-6
            kept = h.conditional.by_data_row(loose.astype(float)) == 0
            model = with_rows(model, kept)
        kind = RobustSurface if model.family.has_many_modes else LinearSurface
        surface = kind(model, axes if self._fit.limits else None)
        start = np.append(values[h.coef] @ axes, values[h.spread])
        return surface, ascend(surface, start[None], np.eye(surface.size))


def _has_infinite_shape(fit: Estimate) -> bool:
    logs = fit.maximum.mode.log_dispersion
    return bool(len(fit.h.d) and not fit.h.model.family.continuous and logs.max() > INFINITE_SHAPE)


def _unsuited(fit: Estimate) -> str:
    model = fit.h.model
    if fit.h.terms:
        return Path.first_order
    if fit.settings.overdispersion is not None:
        return "a quasi-likelihood gives the response no distribution"
    if len(model.rows) * model.family.node_count > MAX_NODES:
        most = MAX_NODES // model.family.node_count
        return f"the limit for them is {most:,} rows, at which size r is as good"
    return ""
