"""Derivatives of the log likelihood across the sample space, on which q rests.

Both versions give a gap, φ̂ - φ̃ or Skovgaard's Q, and a Jacobian, ∂φ/∂θ at θ̃ or his S.
"""

from abc import ABC, abstractmethod

import numpy as np

from marglik.likelihood.higher.rows import BENDS, SLOPES, VALUE, RowSlopes
from marglik.likelihood.higher.surface import CELLS, Predictors, Surface
from marglik.models.families import Response
from marglik.numerics.arrays import Floats


class Tangent(ABC):
    """Anchored at the estimate."""

    def __init__(self, surface: Surface, estimate: Floats) -> None:
        self.surface, self.fitted = surface, surface.predictors(estimate[None])
        self.batch = surface.batch

    @abstractmethod
    def _by_row(self, at: Predictors) -> tuple[Floats, Floats]:
        """Each row's part of the gap and of the Jacobian, in its two predictors."""

    def __call__(self, thetas: Floats) -> tuple[Floats, Floats]:
        """The gap and the Jacobian at each row of ``thetas``."""
        surface, gaps, jacobians = self.surface, [], []
        for start in range(0, len(thetas), self.batch):
            at = surface.predictors(thetas[start : start + self.batch])
            gap, jacobian = self._by_row(at)
            gaps.append(surface.total(self.fitted, gap))
            jacobians.append(surface.cross(self.fitted, jacobian, at))
        return np.concatenate(gaps), np.concatenate(jacobians)


class FraserReidWu(Tangent):
    """For y = η + σe: φ = Vᵀ ∂ℓ/∂y, where V is ∂y/∂θ with e held (Fraser, Reid and Wu 1999)."""

    def __init__(self, surface: Surface, estimate: Floats) -> None:
        super().__init__(surface, estimate)
        eta, logs, _ = self.fitted
        self._moves = np.array([np.ones(eta.shape), surface.response.y - eta])
        self._score = surface.rows(eta, logs, bends=False)[SLOPES.start]

    def _by_row(self, at: Predictors) -> tuple[Floats, Floats]:
        terms = self.surface.rows(at.eta, at.logs)  # The slope in y is minus that in η.
        gap = self._moves * (terms[SLOPES.start] - self._score)
        return gap, -self._moves[:, None] * terms[BENDS[0]]


class Skovgaard(Tangent):
    """Covariances of the score at θ̂ with ℓ̂ - ℓ̃ and with the score at θ̃ (Skovgaard 1996).

    They are sums over the family's nodes for each row's response.
    """

    def __init__(self, surface: Surface, estimate: Floats) -> None:
        super().__init__(surface, estimate)
        family, (_, trials, weights, _) = surface.family, surface.response
        eta, logs, _ = self.fitted
        counts, self._log_unit = weights, np.zeros(1)
        if not family.weights_count:
            counts, self._log_unit = np.ones(len(weights)), -0.5 * np.log(weights)
        y, chances = family.nodes(eta[0], trials, logs[0] + self._log_unit)
        self._nodes, self.batch = len(y), min(self.batch, max(CELLS // (5 * y.size), 1))
        stacked = Response(y.ravel(), np.tile(trials, len(y)), np.ones(y.size))
        self._rows = RowSlopes(family, stacked)
        at_fit = self._at_nodes(self.fitted)[:, 0]
        scores = at_fit[SLOPES] - (chances * at_fit[SLOPES]).sum(axis=1, keepdims=True)
        self._weighted = scores * (chances * counts)
        self._value = at_fit[VALUE]

    def _at_nodes(self, at: Predictors) -> Floats:
        """(layer, batch, node, row)."""
        eta, logs = (np.tile(each, self._nodes) for each in (at.eta, at.logs + self._log_unit))
        return self._rows(eta, logs, bends=False).reshape(3, len(eta), self._nodes, -1)

    def _by_row(self, at: Predictors) -> tuple[Floats, Floats]:
        terms = self._at_nodes(at)
        terms[VALUE] = self._value - terms[VALUE]
        covariances = np.einsum("aji,cbji->acbi", self._weighted, terms)
        return covariances[:, VALUE], covariances[:, SLOPES]
