"""Predictions with several numbers a row: survival curves, and the chances of categories."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy import sparse, special

from marglik.likelihood.joint.estimate import JointEstimate
from marglik.models.latent import Values
from marglik.models.model import Model
from marglik.models.structured.formula_latent import FormulaLatent
from marglik.models.structured.terms import Effects
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.normal_points import normal_points
from marglik.numerics.threads import spans
from marglik.numerics.tracing import functions
from marglik.numerics.tracing.arrays import traced
from marglik.numerics.tracing.programs import Program
from marglik.numerics.tracing.terms import entries_of
from marglik.prediction.from_draws import mean_error, summarised
from marglik.prediction.request import Request
from marglik.prediction.structured import has_new_levels

_CELLS = 2**21
_STEP = 1e-5


@dataclass(frozen=True, eq=False)
class Outlook(ABC):
    """An array (row, column) that depends on each row's predictors.

    It is computed on a ``working`` scale without bounds, where a fit's intervals are formed.
    """

    latent: FormulaLatent
    rows: Model
    request: Request

    @abstractmethod
    def working(self, eta: Floats, weights: Floats, more: Any) -> Floats:
        """The array for a weighted mixture of (node, row, predictor)."""

    @abstractmethod
    def shown(self, working: Floats) -> Floats:
        """The same on the scale that was asked for; it may rise or fall."""

    def more(self, values: Values, rng: Generator | None = None) -> Any:
        """What else it depends on, row by row: estimated, or else drawn."""
        return None

    def added_variance(self, estimate: JointEstimate, inputs: list[Any], slopes: Floats) -> Any:
        """What the error in that adds, given the inputs' Jacobians and the slopes in them."""
        return 0.0

    @property
    def averages(self) -> bool:
        return self.request.kind.name == "marginal"

    @property
    def has_new_effects(self) -> bool:
        return self.request.kind.name == "conditional" and has_new_levels(self.rows.random)

    def predictors(self, values: Values, *standard: Any) -> Any:
        """(row, predictor), plain or traced; unknown effects are at their means."""
        values, mean = {**values, **self.latent.model.held}, self.latent.means[0]
        is_conditional = self.request.kind.name == "conditional"
        eta = (
            mean(values, self.rows, *standard) if is_conditional else mean.fixed(values, self.rows)
        )
        return eta.reshape(len(self.rows.rows), -1)

    def _unknown(self, values: Values) -> list[tuple[Effects, Floats]]:
        """What each standardised effect that the data do not show adds to (row, predictor)."""
        values, count = {**values, **self.latent.model.held}, len(self.rows.rows)
        return [
            (effects, (loading * np.sqrt(effects.unknown(values, term))).reshape(count, -1))
            for effects, term in zip(self.latent.means[0].effects, self.rows.random, strict=True)
            for loading in effects.loadings(values, term.design.matrix)
        ]

    def at(self, values: Values, eta: Floats, more: Any) -> Floats:
        """The working array at these predictors, averaged over the effects if that was asked."""
        if not self.averages:
            return self.working(eta[None], np.ones(1), more)
        unknown = self._unknown(values)
        scores, weights = normal_points(len(unknown))
        nodes = np.array(
            [e.quantiles(values, z) for (e, _), z in zip(unknown, scores.T, strict=True)]
        )
        loadings, parts = np.array([loading for _, loading in unknown]), []
        width = eta.shape[1] if more is None else more.shape[1]
        for part in spans(len(eta), _CELLS // (len(weights) * width) + 1):
            etas = eta[part] + np.tensordot(nodes.T, loadings[:, part], 1)
            parts.append(self.working(etas, weights, None if more is None else more[part]))
        return np.concatenate(parts)

    def from_fit(self, estimate: JointEstimate) -> dict[str, Floats]:
        """The columns of ``predict``, by the delta method."""
        latent, point = self.latent, estimate.state.point
        values = latent.values_at(point)
        eta, more = self.predictors(values), self.more(values)
        centre, (count, width) = self.at(values, eta, more), eta.shape
        if not self.request.counted:
            return {"estimate": self.shown(centre)}
        whole = self.predictors(latent.unpacked(functions.point(latent.size))[0])
        jacobian = Program(entries_of(traced(whole))).jacobian(point)[1]
        jacobian = sparse.csr_array(jacobian, (eta.size, latent.size))
        inputs = [jacobian[j::width] for j in range(width)]
        ends = [[self.at(values, eta + s, more) for s in (e, -e)] for e in _STEP * np.eye(width)]
        for j in self._averaged_over():
            inputs.append(sparse.eye_array(latent.size, format="csr")[np.full(count, j)])
            step = _STEP * (np.arange(latent.size) == j)
            ends.append([self.at(latent.values_at(point + s), eta, more) for s in (step, -step)])
        slopes = np.nan_to_num(np.array([a - b for a, b in ends]) / (2 * _STEP), posinf=0, neginf=0)
        covariance = _row_covariances(estimate, inputs)
        for effects, loading in self._unknown(values) if self.has_new_effects else ():
            law, scale = effects.term.distribution, np.maximum(values[effects.sds][:1], 1e-100)
            size = law.moments(scale)[1] / scale**2 if law.link else 1.0
            covariance[:width, :width] += size * loading.T * loading.T[:, None]
        variance = np.einsum("aik,abi,bik->ik", slopes, covariance, slopes)
        se = np.sqrt((variance + self.added_variance(estimate, inputs, slopes)).clip(0))
        reach = special.ndtri((1 + self.request.level) / 2) * se
        lower, upper = np.sort([self.shown(centre + side * reach) for side in (-1, 1)], axis=0)
        rate = np.abs(self.shown(centre + _STEP) - self.shown(centre - _STEP)) / (2 * _STEP)
        se = np.where(se == 0, 0 * self.shown(centre), rate * se)
        return {"estimate": self.shown(centre), "se": se, "lower": lower, "upper": upper}

    def _averaged_over(self) -> Integers:
        """The coordinates of the law of the effects, if the array is a mean over them."""
        effects = self.latent.means[0].effects * self.averages
        return self.latent.places({n for e in effects for n in (e.sds, e.partials, e.rho, e.df)})

    def from_draws(self, points: Floats, rng: Generator) -> dict[str, Floats]:
        """The same, as summaries over the draws."""
        centres, drawn = [], []
        for values in map(self.latent.values_at, points):
            more = self.more(values, rng)
            centres.append(self.shown(self.at(values, self.predictors(values), more)))
            if self.has_new_effects:
                eta = self.predictors(values, partial(Effects.drawn, rng=rng, held=True))
                drawn.append(self.shown(self.at(values, eta, more)))
        flat = np.reshape(centres, (len(points), -1))
        columns = {"estimate": flat.mean(axis=0)}
        if self.request.counted:
            columns |= summarised(np.reshape(drawn or flat, flat.shape), self.request, self.rows)
        columns["mcse"] = mean_error(flat)
        return {name: column.reshape(centres[0].shape) for name, column in columns.items()}


def _row_covariances(estimate: JointEstimate, inputs: list[Any]) -> Floats:
    """(input, input, row), from the variances of sums."""
    pairs = list(combinations_with_replacement(range(len(inputs)), 2))
    sums = sparse.vstack([inputs[a] + inputs[b] for a, b in pairs], format="csr")
    out, (i, j) = np.empty((len(inputs), len(inputs), inputs[0].shape[0])), np.transpose(pairs)
    out[i, j] = out[j, i] = estimate.variances(sums).reshape(len(pairs), -1)
    own = out.diagonal().T / 4
    return (out - own - own[:, None]) / 2
