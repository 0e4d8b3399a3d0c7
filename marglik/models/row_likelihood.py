"""The log likelihood of a batch of parameter vectors, over blocks of rows that fit the cache.

A parameter vector is the coefficients, then the log dispersion if the family has one.
"""

import math
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from numba import types

from marglik.models.design import triangular_root
from marglik.models.families import Family, Gaussian, Rows
from marglik.models.model import Model
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.jit import by_address, inline, jit
from marglik.numerics.native import call
from marglik.numerics.scattered import Scattered
from marglik.numerics.tall import Tall, beside, is_tall

BLOCK_ROWS = 288
_BATCH = 48
# A quick term's error of 1e-11 is multiplied by the row's weight.
_MAX_QUICK_WEIGHT = 1e4

_POINTER = types.CPointer(types.float64)
# Points, rows, eta, the rows' (y, trials, weights), log dispersions, values, dispersion slopes.
_LOOP = types.float64(types.intp, types.intp, *[_POINTER] * 5)


class CompiledRows(NamedTuple):
    """What ``log_likelihood`` reads. The last three fields are addresses of the family's loops."""

    design: Floats  # (block, column, row); an offset is one more column, with coefficient 1
    outcomes: Floats  # (block, y | trials | weight, row); padding has weight 0
    shapes: Floats  # (y | trials | weight, distinct row)
    constant: float
    coefs: int
    value_loop: int
    slope_loop: int
    shape_loop: int


@jit
def log_likelihood(data: CompiledRows, parameters: Floats, values: Floats, slopes: Floats) -> None:
    """Add each point's log likelihood to ``values``, and gradient to ``slopes`` if it has rows."""
    blocks, columns, rows = data.design.shape
    has_dispersion = parameters.shape[1] > data.coefs
    loop = data.slope_loop if len(slopes) else data.value_loop
    for start in range(0, len(parameters), _BATCH):
        count = min(_BATCH, len(parameters) - start)
        coef, back = np.empty((count, columns)), np.empty((count, columns))
        eta, work = np.empty((count, rows)), np.empty((3, count))
        dispersion, total, pull = work[0], work[1], work[2]
        for i in range(count):
            for j in range(columns):
                coef[i, j] = parameters[start + i, j] if j < data.coefs else 1.0
            dispersion[i] = parameters[start + i, data.coefs] if has_dispersion else 0.0
            total[i], pull[i] = data.constant, 0.0
        for block in range(blocks):
            design = data.design[block]
            np.dot(coef, design, eta)
            call(loop, (count, rows, eta, data.outcomes[block], dispersion, total, pull))
            if len(slopes):
                np.dot(eta, design.T, back)
                for i in range(count):
                    for j in range(data.coefs):
                        slopes[start + i, j] += back[i, j]
        if has_dispersion:
            distinct = data.shapes.shape[1]
            call(data.shape_loop, (count, distinct, eta, data.shapes, dispersion, total, pull))
        for i in range(count):
            values[start + i] += total[i]
            if has_dispersion and len(slopes):
                slopes[start + i, data.coefs] += pull[i]


@inline
def _no_quick_term(eta: float, y: float) -> float:
    return math.inf


@cache
def _value_loop(row_term: Any, quick_term: Any) -> Any:
    has_quick = quick_term is not _no_quick_term

    def loop(count: int, n: int, eta: Any, rows: Any, dispersion: Any, total: Any, _: Any) -> float:
        for point in range(count):
            at, log_dispersion = point * n, dispersion[point]
            value = 0.0
            if has_quick:
                for i in range(n):
                    value += rows[2 * n + i] * quick_term(eta[at + i], rows[i])
            if not (has_quick and abs(value) < 1e300):
                value = 0.0
                for i in range(n):
                    term = row_term(eta[at + i], rows[i], rows[n + i], log_dispersion)[0]
                    value += rows[2 * n + i] * term
            total[point] += value
        return 0.0

    return by_address(_LOOP, loop)


@cache
def _slope_loop(row_term: Any) -> Any:
    """The loop that also overwrites eta with each row's weighted score."""

    def loop(
        count: int, n: int, eta: Any, rows: Any, dispersion: Any, total: Any, pull: Any
    ) -> float:
        for point in range(count):
            at, log_dispersion = point * n, dispersion[point]
            value = slope = 0.0
            for i in range(n):
                term, score, rate = row_term(eta[at + i], rows[i], rows[n + i], log_dispersion)
                weight = rows[2 * n + i]
                value += weight * term
                slope += weight * rate
                eta[at + i] = weight * score
            total[point] += value
            pull[point] += slope
        return 0.0

    return by_address(_LOOP, loop)


@cache
def _shape_loop(shape_term: Any) -> Any:
    def loop(
        count: int, n: int, _: Any, rows: Any, dispersion: Any, total: Any, pull: Any
    ) -> float:
        for point in range(count):
            for i in range(n):
                term, rate = shape_term(rows[i], rows[n + i], dispersion[point])
                total[point] += rows[2 * n + i] * term
                pull[point] += rows[2 * n + i] * rate
        return 0.0

    return by_address(_LOOP, loop)


class Likelihood:
    """A model's likelihood, laid out for the compiled loops."""

    def __init__(self, model: Model) -> None:
        model.require_plain()
        self.model = model
        self.family: Family = model.family
        design, response = model.design, model.response
        self.coefs = len(design.names)
        self.size = self.coefs + (self.family.dispersion is not None)
        #: Row i of the likelihood has the predictor (matrix @ coef + offset)[rows.source[i]].
        self.matrix, self.offset = design.matrix, design.offset
        self.rows = self.family.rows(response)
        if isinstance(self.family, Gaussian):
            # Least squares depends on the data only through the triangular factor of [X y].
            stacked = beside(design.matrix, response.y - design.offset)
            root = triangular_root(stacked, response.weights)
            ones = np.ones(len(root))
            self.matrix, self.offset = root[:, :-1], 0 * ones
            self.rows = Rows(np.arange(len(root)), root[:, -1].copy(), ones, ones)
        self.is_tall = is_tall(len(self.rows.y))
        #: Rough nanoseconds for one evaluation. Budgets use it, so that they go by counts.
        self.cost = len(self.rows.y) * (2.0 + 0.06 * self.coefs) + 200.0 + 0.5 * self.size**2

    def __getstate__(self) -> dict[str, Any]:
        """Addresses mean nothing in another process."""
        return {
            key: value for key, value in vars(self).items() if key not in ("compiled", "in_place")
        }

    @cached_property
    def in_place(self) -> tuple[Floats, Scattered, Scattered, Integers]:
        """The map of the stored columns; those and any offset; the outcomes; and their source.

        The source is empty if each row is its own.
        """
        whole, rows, count = Tall.of(self.matrix, np.eye(self.coefs)), self.rows, len(self.offset)
        offset = [self.offset] * bool(self.offset.any() or not self.coefs)
        is_own = np.array_equal(rows.source, np.arange(count))
        columns = Scattered([*whole.stored.arrays, *offset], count)
        source = np.ascontiguousarray(rows.source[: 0 if is_own else None])
        return whole.transform, columns, Scattered(rows[1:], len(rows.y)), source

    def _blocks(self) -> tuple[Floats, Floats]:
        rows = self.rows
        blocks = -(-len(rows.y) // BLOCK_ROWS)
        width = 8 * -(-len(rows.y) // (8 * blocks))
        # Padding repeats the last row, so that its terms are finite whenever that row's are.
        padded = np.minimum(np.arange(blocks * width), len(rows.y) - 1).reshape(blocks, width)
        source = rows.source[padded]
        columns = [*self.matrix.T, *([self.offset] if self.offset.any() or not self.coefs else [])]
        design = np.empty((blocks, len(columns), width))
        for j, column in enumerate(columns):
            design[:, j] = column[source]
        weights = np.zeros(padded.shape)
        weights.flat[: len(rows.y)] = rows.weights
        return design, np.stack([rows.y[padded], rows.trials[padded], weights], axis=1)

    @cached_property
    def compiled(self) -> CompiledRows:
        """With no blocks if it ``is_tall``: ``tall_likelihood`` lays those out as it goes."""
        family, rows, response = self.family, self.rows, self.model.response
        design, outcomes = [np.zeros((0, 1, 1))] * 2 if self.is_tall else self._blocks()
        quick = family.quick_term if rows.weights.max() <= _MAX_QUICK_WEIGHT else None
        return CompiledRows(
            design,
            outcomes,
            tally(family.shape_rows(response)) if family.dispersion else np.zeros((3, 0)),
            float(family.data_term(response).sum()),
            self.coefs,
            _value_loop(family.row_term, quick or _no_quick_term).address,
            _slope_loop(family.row_term).address,
            _shape_loop(family.shape_term).address if family.dispersion else 0,
        )


def tally(rows: Rows) -> Floats:
    """The distinct (y, trials) pairs and their total weights."""
    distinct, which = np.unique(rows.y + 1j * rows.trials, return_inverse=True)
    return np.array([distinct.real, distinct.imag, np.bincount(which, rows.weights)])
