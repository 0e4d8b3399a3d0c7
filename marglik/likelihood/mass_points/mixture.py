"""The likelihood of a model whose groups each take one of a few points, with two derivatives."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import log_softmax

from marglik.errors import InputError
from marglik.models.families import Rows
from marglik.models.model import Model
from marglik.numerics.arrays import Floats
from marglik.numerics.jit import jit

_STEP = 1e-6


class Points(NamedTuple):
    """In the orthonormal columns of a ``Mixture``; ``places`` is (point, column)."""

    slopes: Floats
    dispersion: Floats
    places: Floats
    logits: Floats

    @property
    def flat(self) -> Floats:
        return np.concatenate([part.ravel() for part in self])

    def at(self, flat: Floats) -> "Points":
        """As many points, with these values."""
        parts = np.split(flat, np.cumsum([part.size for part in self[:3]]))
        return Points(parts[0], parts[1], parts[2].reshape(self.places.shape), parts[3])


@cache
def _loop(row_term: Any, curvature_term: Any, shape_term: Any) -> Any:
    def loop(eta: Floats, logs: Floats, rows: Rows, shapes: Rows, out: Floats) -> None:
        """Add each row's term; and, if ``out`` has room, its slopes in η, δ, ηη, ηδ and δδ."""
        for k in range(len(eta)):
            for i, row in enumerate(rows.source):
                at, y, trials, weight = eta[k, row], rows.y[i], rows.trials[i], rows.weights[i]
                value, by_eta, by_log = row_term(at, y, trials, logs[row])
                out[0, k, row] += weight * value
                if len(out) > 1:
                    bends = curvature_term(at, y, trials, logs[row])
                    ahead = row_term(at, y, trials, logs[row] + _STEP)[2]
                    out[1, k, row] += weight * by_eta
                    out[2, k, row] += weight * by_log
                    out[3, k, row] += weight * bends[0]
                    out[4, k, row] += weight * bends[3]
                    out[5, k, row] += weight * (ahead - by_log) / _STEP
        for i, row in enumerate(shapes.source):
            value, by_log = shape_term(shapes.y[i], shapes.trials[i], logs[row])
            out[0, :, row] += shapes.weights[i] * value
            if len(out) > 1:
                ahead = shape_term(shapes.y[i], shapes.trials[i], logs[row] + _STEP)[1]
                out[2, :, row] += shapes.weights[i] * by_log
                out[5, :, row] += shapes.weights[i] * (ahead - by_log) / _STEP

    return jit(loop)


def _orthonormal(matrix: Floats, sizes: Floats) -> Floats:
    """What the columns must be combined by to have a mean square of 1 and no correlation."""
    _, values, turn = np.linalg.svd(np.linalg.qr(matrix / sizes, mode="r"), full_matrices=False)
    kept = values > 1e-9
    return (turn[kept] / sizes).T / values[kept] * np.sqrt(len(matrix))


def _lengths(matrix: Floats) -> Floats:
    return np.linalg.norm(matrix, axis=0) + 1e-300


class Mixture:
    """η = x · slopes + z · place + offset, where x is the part of the design outside z's span.

    Attributes
    ----------
    unit
        The rough spread of η, by which both are multiplied.
    to_coef, to_effect, to_dispersion
        From the slopes and the mean place: the user's coefficients, followed by the mean of the
        effects, which is 0 for a column that the fixed part has too. From a place, and from the
        dispersion: the same in the user's columns.
    """

    def __init__(self, model: Model) -> None:
        if len(model.terms) > 1 or model.outcome is not None or model.effect_spreads:
            raise InputError(
                "Mass points are for a single random term, such as (1 | g) or (x | g), with a "
                "response that is complete and independent given it. Remove the rest."
            )
        (self.term,), family, design = model.random, model.family, model.design
        if self.term.field is not None:
            raise InputError("Mass points are independent across levels; remove the matrix.")
        self.model, count, own = model, len(model.rows), self.term.design.matrix
        self.rough = family.rough_predictor(model.response) - design.offset
        self.unit = (float(self.rough.std()) or 1.0) if family.link == "identity" else 1.0
        self.to_effect = self.unit * _orthonormal(own, _lengths(own))
        self.z = own @ self.to_effect
        rest = design.matrix - self.z @ np.linalg.lstsq(self.z, design.matrix)[0]
        self.x = self.unit * rest @ _orthonormal(rest, _lengths(design.matrix))
        scaled = design.matrix / _lengths(design.matrix)
        outside = _lengths(own - scaled @ np.linalg.lstsq(scaled, own)[0]) > 1e-8 * _lengths(own)
        both = np.hstack([design.matrix, own * outside])
        found = np.linalg.lstsq(both / _lengths(both), np.hstack([self.x, self.z]))[0]
        self.to_coef = found / np.where(both.any(axis=0), _lengths(both), np.inf)[:, None]
        spread, self.log_offset = (
            np.ones((count, int(family.dispersion is not None))),
            np.zeros(count),
        )
        if model.dispersion is not None:
            spread, self.log_offset = model.dispersion.matrix, model.dispersion.offset
        self.to_dispersion = _orthonormal(spread, _lengths(spread))
        self.d, self.codes = spread @ self.to_dispersion, self.term.grouping.codes
        shape = len(self.term.grouping), count
        self._sums = sparse.csr_array((np.ones(count), (self.codes, np.arange(count))), shape)
        self._rows, self._shapes = (
            Rows._make(map(np.array, part))  # Numba compiles anew for each memory layout.
            for part in (family.rows(model.response), family.shape_rows(model.response))
        )
        self._constant = float(family.data_term(model.response).sum())

    def _terms(self, points: Points, order: int) -> Floats:
        """As (derivative, point, row)."""
        family = self.model.family
        eta = self.x @ points.slopes + self.model.design.offset + points.places @ self.z.T
        out, logs = np.zeros((order, *eta.shape)), self.d @ points.dispersion + self.log_offset
        loop = _loop(family.row_term, family.curvature_term, family.shape_term)
        loop(np.ascontiguousarray(eta), logs, self._rows, self._shapes, out)
        return out

    def at_places(self, points: Points) -> Floats:
        """Each group's log likelihood at each place, less a constant, as (group, point)."""
        return np.fmax(self._sums @ self._terms(points, 1)[0].T, -1e300)

    def mixed(self, points: Points, logs: Floats | None = None) -> tuple[Floats, Floats]:
        """Each group's log likelihood, less that constant; and its chance of each point."""
        logs = (self.at_places(points) if logs is None else logs) + log_softmax(points.logits)
        top = logs.max(axis=1, keepdims=True)
        total = (chances := np.exp(logs - top)).sum(axis=1, keepdims=True)
        return (top + np.log(total))[:, 0], chances / total

    def loglik(self, points: Points) -> float:
        """With every constant."""
        return float(self.mixed(points)[0].sum()) + self._constant

    def own_places(self, points: Points) -> Floats:
        """For each group, about the place that suits it best: Newton's steps from the mean."""
        places = np.tile(
            np.exp(log_softmax(points.logits)) @ points.places, (self._sums.shape[0], 1)
        )
        family, fixed = self.model.family, self.x @ points.slopes + self.model.design.offset
        loop = _loop(family.row_term, family.curvature_term, family.shape_term)
        logs, width = self.d @ points.dispersion + self.log_offset, self.z.shape[1]
        squares = (self.z[:, :, None] * self.z[:, None]).reshape(len(logs), -1)
        for _ in range(8):
            out, eta = np.zeros((6, 1, len(logs))), fixed + np.vecdot(self.z, places[self.codes])
            loop(eta[None], logs, self._rows, self._shapes, out)
            bends = (self._sums @ (np.abs(out[3].T) * squares)).reshape(-1, width, width)
            slopes = (self._sums @ (out[1].T * self.z))[:, :, None]
            step = np.nan_to_num(np.linalg.solve(bends + 0.01 * np.eye(width), slopes)[:, :, 0])
            places += step / np.maximum(np.abs(step).max(axis=1, keepdims=True), 1.0)
        return places

    def slopes(self, points: Points) -> tuple[Floats, Floats]:
        """The gradient, and minus the Hessian by Louis's (1982) identity."""
        terms, (count, width) = np.nan_to_num(self._terms(points, 6)), points.places.shape
        chances = self.mixed(points, np.fmax(self._sums @ terms[0].T, -1e300))[1]
        shares, size = np.exp(log_softmax(points.logits)), len(points.flat)
        shared, means = self.x.shape[1] + self.d.shape[1], np.zeros((len(chances), size))
        hessian, split = np.zeros((size, size)), self.x.shape[1]
        for k in range(count):
            # A point's rows depend on the shared parameters and on its own place and logit alone.
            at = np.r_[:shared, shared + k * width + np.arange(width), size - count + k]
            weights = chances[self.codes, k]
            own = np.where(weights > 0, terms[:, k], 0.0)
            by_eta, by_log = np.zeros((2, len(weights), len(at)))
            by_eta[:, :split], by_log[:, split:shared], by_eta[:, shared:-1] = (
                self.x,
                self.d,
                self.z,
            )
            scores = self._sums @ (own[1, :, None] * by_eta + own[2, :, None] * by_log)
            scores[:, -1] = 1.0
            means[:, at] += (weighted := chances[:, [k]] * scores)
            bends = (weights * own[3:])[:, :, None]
            part = by_eta.T @ (bends[0] * by_eta + bends[1] * by_log) + scores.T @ weighted
            hessian[np.ix_(at, at)] += part + by_log.T @ (bends[1] * by_eta + bends[2] * by_log)
        hessian -= means.T @ means
        hessian[-count:, -count:] -= len(chances) * (np.diag(shares) - np.outer(shares, shares))
        gradient = means.sum(axis=0)
        gradient[-count:] -= len(chances) * shares
        return gradient, -hessian
