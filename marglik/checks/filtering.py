"""The effects' distribution, carried through the rows in order as a normal one.

Each row adds a normal factor that matches the mean and variance of its own eta (assumed-density
filtering), which for Gaussian rows is Kalman's exact filter. The factor of the precision is updated
by rotations along the row's path (Gentleman 1973), so sparse structure stays sparse.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from marglik.likelihood.conditional import Conditional, for_family
from marglik.likelihood.structure import Structure
from marglik.models.families import Family
from marglik.models.parameters import log_dispersions
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.jit import inline, lean
from marglik.numerics.sparsity import Positions, dense_origin
from marglik.prediction.source import Source
from marglik.samplers.runner import PIECE, Runner

_NODES = 40


def filtered(source: Source, eta: Floats, runner: Runner) -> tuple[Floats, Floats, Floats, Floats]:
    """The mean and variance of what the effects add to each row, given the rows before it.

    Then those of each standardised effect, given all the rows; meaningful where none are joined.
    """
    model, count = source.model, len(eta)
    structure = Structure(model.random, slice(None), count)
    columns, shift = [], np.zeros(count)
    for term, (root,) in zip(model.random, source.centre.roots, strict=True):
        if term.distribution.link:
            mean, variance = term.distribution.moments(np.abs(root))
            shift, root = shift + mean[0], np.sqrt(variance)
        columns.append((term.design.matrix @ root).T)
    rows, logs = (
        Conditional(model.family, model.response).rows,
        log_dispersions(model, source.centre)[0],
    )
    weights = rows.weights * (np.exp(-logs[rows.source]) if source.is_quasi else 1.0)
    data = np.array([rows.y, rows.trials, weights, logs[rows.source], (eta + shift)[rows.source]])
    edges = np.searchsorted(rows.source, np.arange(count + 1))
    start, pattern_rows, dense, diagonal = structure.pattern
    values, entries = np.zeros(structure.pattern.entries), np.ascontiguousarray(np.vstack(columns))
    values[diagonal] = 1.0
    state, out = np.zeros((2, structure.size)), np.empty((2, count))
    size = max(int(PIECE / (1000 + dense**2)), 1)
    for first in range(0, count, size):
        layout, span = (
            (start, pattern_rows, dense, structure.index),
            (first, min(first + size, count)),
        )
        _filter(model.family)(*layout, entries, data, edges, *span, values, state, out)
        runner.report("Filtering", span[1], count)
    return shift + out[0], out[1], state[0], 1 / values[diagonal]


@inline
def _parent(start: Integers, rows: Positions, j: int, size: int) -> int:
    """The next column on a path."""
    if j >= len(start) - 1:
        return j + 1
    return int(np.int64(rows[start[j] + 1])) if start[j + 1] > start[j] + 1 else size


@lean
def _predict(
    start: Integers, rows: Positions, dense: int, j: int, values: Floats, state: Floats
) -> tuple[float, float]:
    """Turn a, in ``state[1]``, into w = L⁻¹a. Return wᵀθ and wᵀD⁻¹w; ``state[0]`` is θ = Lᵀû."""
    work, head, size = state[1], len(start) - 1, state.shape[1]
    mean = variance = 0.0
    while j < size:
        known = work[j]
        if j < head:
            pivot = values[start[j]]
            for a in range(start[j] + 1, start[j + 1]):
                work[rows[a]] -= values[a] * known
        else:
            column = values[dense_origin(start, dense, j) + j :][: size - j]
            pivot, rest = column[0], work[j:]
            for a in range(1, len(column) if known != 0.0 else 0):
                rest[a] -= column[a] * known
        mean, variance = mean + known * state[0, j], variance + known * known / pivot
        j = _parent(start, rows, j, size)
    return mean, variance


@lean
def _update(
    start: Integers,
    rows: Positions,
    dense: int,
    j: int,
    values: Floats,
    state: Floats,
    precision: float,
    pull: float,
) -> None:
    """Add a row a, in ``state[1]``, with this precision; ``pull`` is that times its response."""
    work, head, size = state[1], len(start) - 1, state.shape[1]
    while j < size:
        known, work[j] = work[j], 0.0
        at = start[j] if j < head else dense_origin(start, dense, j) + j
        before = values[at]
        values[at] = after = before + precision * known * known
        pull -= precision * known * state[0, j]
        state[0, j] += known * pull / after
        gain = precision * known / after
        precision, pull = precision * before / after, pull * before / after
        if j < head:
            for a in range(at + 1, start[j + 1]):
                work[rows[a]] -= known * values[a]
                values[a] += gain * work[rows[a]]
        elif known != 0.0:
            column, rest = values[at:][: size - j], work[j:]
            for a in range(1, len(column)):
                rest[a] -= known * column[a]
                column[a] += gain * rest[a]
        j = _parent(start, rows, j, size)


@cache
def _filter(family: Family) -> Callable[..., None]:
    row_term, curvature_term, is_exact = family.row_term, family.curvature_term, family.is_normal
    has_sigma = family.dispersion == "sigma"

    def one_step(
        start: Integers,
        rows: Positions,
        dense: int,
        index: Positions,
        entries: Floats,
        data: Floats,
        edges: Integers,
        first: int,
        last: int,
        values: Floats,
        state: Floats,
        out: Floats,
    ) -> None:
        for i in range(first, last):
            for k in range(len(index)):
                state[1, index[k, i]] = entries[k, i]
            mean, variance = _predict(start, rows, dense, int(np.int64(index[0, i])), values, state)
            out[0, i], out[1, i] = mean, variance
            j = int(np.int64(index[0, i]))
            while j < state.shape[1]:
                state[1, j], j = 0.0, _parent(start, rows, j, state.shape[1])
            if not variance > 1e-250:
                continue
            # Newton's method for the mode of the row's term times the normal density of its eta.
            mode, bend, longest, previous = mean, 0.0, 2.0, 0.0
            if has_sigma:
                longest *= max(math.sqrt(variance), math.exp(data[3, edges[i]]))
            for _ in range(200):
                slope = bend = 0.0
                for r in range(edges[i], edges[i + 1]):
                    y, trials, weight, log_dispersion = (
                        data[0, r],
                        data[1, r],
                        data[2, r],
                        data[3, r],
                    )
                    slope += weight * row_term(data[4, r] + mode, y, trials, log_dispersion)[1]
                    bend -= weight * curvature_term(data[4, r] + mode, y, trials, log_dispersion)[0]
                if is_exact:
                    break
                step = (slope - (mode - mean) / variance) / (abs(bend) + 1.0 / variance)
                longest *= 0.5 if step * previous < 0.0 else 1.0
                mode, previous = mode + min(max(step, -longest), longest), step
                if step * step * (abs(bend) + 1.0 / variance) < 1e-8:
                    break
            precision, pull = bend, slope + bend * mean
            if not is_exact:
                unit = (abs(bend) + 1.0 / variance) ** -0.5
                reach = math.asinh(4.0 * math.sqrt(variance) / unit)
                total = moment = square = at_mode = 0.0
                for node in range(2 * _NODES + 1):
                    t = reach * ((node + 1) // 2) / _NODES * (1.0 if node % 2 else -1.0)
                    move = 2.0 * unit * math.sinh(t)
                    value = -0.5 * (mode + move - mean) ** 2 / variance
                    for r in range(edges[i], edges[i + 1]):
                        eta = data[4, r] + mode + move
                        value += data[2, r] * row_term(eta, data[0, r], data[1, r], data[3, r])[0]
                    at_mode = at_mode if node else value
                    mass = math.exp(value - at_mode) * math.cosh(t) if value > -1e300 else 0.0
                    total, moment, square = (
                        total + mass,
                        moment + mass * move,
                        square + mass * move**2,
                    )
                moment /= total
                precision = 1.0 / (square / total - moment * moment) - 1.0 / variance
                pull = (mode + moment - mean) / variance + precision * (mode + moment)
            for k in range(len(index)):
                state[1, index[k, i]] = entries[k, i]
            _update(start, rows, dense, int(np.int64(index[0, i])), values, state, precision, pull)

    return for_family(one_step, family)
