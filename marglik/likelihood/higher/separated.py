"""A separated coefficient's exact conditional tail, approximated from half a step inside.

Its sufficient statistic is at the end of its range, where r* is undefined. Half a step inwards
the estimate is finite, and r* there gives the same tail, once q's δ is 2 sinh(δ / 2).
"""

import copy
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.linalg import null_space

from marglik.likelihood.higher.ascent import ascend
from marglik.likelihood.higher.path import HigherPath
from marglik.likelihood.higher.surface import Derivatives, LinearSurface
from marglik.likelihood.paths import Pivot
from marglik.likelihood.profile import FittedPath
from marglik.models.model import Model
from marglik.numerics.arrays import Flags, Floats

# Along a whitened direction, a search that runs off stops with far less information than this.
_SPENT = 1e-7


def with_rows(model: Model, kept: Flags) -> Model:
    """A copy in which the other rows have no weight."""
    model = copy.copy(model)
    model.response = model.response._replace(weights=model.response.weights * kept)
    return model


class Shifted(LinearSurface):
    """A canonical model whose sufficient statistics are moved by ``shift``."""

    def __init__(self, model: Model, axes: Floats, shift: Floats) -> None:
        super().__init__(model, axes)
        self._shift = shift

    def derivatives(self, thetas: Floats) -> Derivatives:
        value, gradient, information = super().derivatives(thetas)
        return Derivatives(value + thetas @ self._shift, gradient + self._shift, information)


def half_way_path(model: Model, name: str, step: float) -> HigherPath | None:
    """With the coefficient's statistic moved by half of ``step``; None if it has no room."""
    whole = LinearSurface(model)
    weights = whole.coefficients(np.eye(whole.size))[:, model.coef_names.index(name)]
    # Rows that the other coefficients predict perfectly by themselves say nothing of this one.
    others = null_space(weights[None])
    held = ascend(whole, np.zeros((1, whole.size)), others)
    if not held.converged[0]:
        return None
    sizes, turn = np.linalg.eigh(others.T @ held.information[0] @ others)
    loose = (others @ turn[:, sizes < _SPENT]).T
    axes = null_space(loose) if len(loose) else np.eye(whole.size)
    kept = np.linalg.norm(loose @ whole.x, axis=0) < 1e-5
    surface = Shifted(with_rows(model, kept), axes, 0.5 * step * weights @ axes)
    top = ascend(surface, np.zeros((1, surface.size)), np.eye(surface.size))
    if not (top.is_regular and np.linalg.eigvalsh(top.information[0])[0] > _SPENT):
        return None
    path = HigherPath(name, surface, top, weights @ axes)
    path.lattice, path.is_half_way = abs(step), True
    return path


class SeparatedPath(FittedPath):
    """r and Wald's pivot are the fit's; those with a continuity correction are from half way."""

    lattice: float

    @property
    def has_correction(self) -> bool:
        return self._half_way is not None

    @property
    def _inwards(self) -> int:
        return 1 if self.runs_off == -math.inf else -1

    @cached_property
    def _half_way(self) -> HigherPath | None:
        if not (self.lattice > 0 and math.isinf(self.runs_off or 0)):
            return None
        with self.computing():
            return half_way_path(self.h.model, self.name, self._inwards * self.lattice)

    def columns(self, values: Floats, pivots: Sequence[Pivot]) -> list[Floats]:
        return [self._column(values, pivot) for pivot in pivots]

    def limits(self, wanted: Sequence[tuple[Pivot, float]]) -> list[float]:
        return [self._limit(pivot, target) for pivot, target in wanted]

    def _column(self, values: Floats, pivot: Pivot) -> Floats:
        if pivot.correction == self._inwards:  # No table is more extreme, so this tail is empty.
            return np.full(len(values), -self._inwards * math.inf)
        if not (pivot.correction and (path := self._half_way)):
            return super().columns(values, [pivot])[0]
        column = path.columns(values, [pivot])[0]
        self.doubt, path.doubt = self.doubt or path.doubt, ""
        return column

    def _limit(self, pivot: Pivot, target: float) -> float:
        if pivot.correction == self._inwards:
            return -self._inwards * math.inf
        if not (pivot.correction and (path := self._half_way)):
            return super().limits([(pivot, target)])[0]
        limit = path.limits([(pivot, target)])[0]
        self.doubt, path.doubt = self.doubt or path.doubt, ""
        return limit
