"""A family's log likelihood at traced predictors, from the same compiled terms as everywhere."""

import ctypes
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba import types
from scipy import sparse, special

from marglik.models import logpdf
from marglik.models.families import Family, Response
from marglik.models.parameters import Pointwise
from marglik.numerics.arrays import Floats
from marglik.numerics.jit import by_address
from marglik.numerics.tracing.arrays import entrywise
from marglik.numerics.tracing.graph import Routine
from marglik.numerics.tracing.tape import CHUNK

_ROUTINE = types.float64(types.intp, *[types.CPointer(types.float64)] * 5)
_STEP = 0.025
# A tail below this is about to underflow.
_LEAST_LOG = -650.0


def family_log_density(
    family: Family, response: Response, eta: Any, log_dispersion: Any = 0.0
) -> Any:
    """The traced sum over rows; ``log_dispersion`` is one number, or one for each row."""
    return row_log_densities(family, response, eta, log_dispersion).sum()


def row_log_densities(family: Family, response: Response, eta: Any, log_dispersion: Any) -> Any:
    """Each row's part of that sum."""
    if family.is_normal:  # In the open, so that the engine sees that it is quadratic.
        return logpdf.normal(response.y, eta, np.exp(log_dispersion) / np.sqrt(response.weights))
    count, rows = len(response.y), family.rows(response)
    spread = np.broadcast_to(log_dispersion, count)
    given = eta[rows.source], spread[rows.source], rows.y, rows.trials
    routine = _row_routine(family.row_term, family.curvature_term)[1]
    terms = entrywise("routine", *given, detail=routine) * rows.weights
    if not np.array_equal(rows.source, own := np.arange(len(rows.source))) or len(own) != count:
        terms = sparse.csr_array((np.ones(len(own)), (rows.source, own)), (count, len(own))) @ terms
    if family.dispersion is not None:
        _, y, trials, weights = family.shape_rows(response)
        routine = _shape_routine(family.shape_term)[1]
        terms += entrywise("routine", 0.0, spread, y, trials, detail=routine) * weights
    return terms + family.data_term(response)


def log_tail(
    family: Family, upper: bool, y: Floats, trials: Floats, eta: Any, log_dispersion: Any
) -> Any:
    """The traced log of ``family.tail`` in each row."""
    if family.is_normal:
        return special.log_ndtr((eta - y if upper else y - eta) * np.exp(-log_dispersion))
    routine = _tail_routine(family, family.name, upper)[1]
    return entrywise("routine", eta, log_dispersion, y, trials, detail=routine)


@cache
def _tail_routine(family: Family, _name: str, upper: bool) -> tuple[Any, Routine]:
    """SciPy's tails have no derivatives, so these are differences on a grid of high order."""
    along, across = np.arange(-3.0, 4.0), np.arange(-2.0, 3.0) if family.dispersion else np.zeros(1)
    orders = tuple((i, j) for i in range(4) for j in range(min(4 - i, len(across))))
    first, second = (
        np.linalg.inv(np.vander(grid, increasing=True))
        * special.factorial(np.arange(len(grid)))[:, None]
        for grid in (along, across)
    )
    stencils = np.array([np.outer(first[i], second[j] / _STEP**j) for i, j in orders])

    def fill(count: int, *pointers: Any) -> float:
        eta, logs, y, trials = (np.ctypeslib.as_array(p, (count,)) for p in pointers[:4])
        out = np.ctypeslib.as_array(pointers[4], (len(orders), CHUNK))[:, :count]
        with np.errstate(all="ignore"):
            step = _STEP * np.minimum(
                link_scale(family, eta, trials, logs), np.inf if family.link == "identity" else 1.0
            )
            grid = np.broadcast_arrays(
                y, eta + step * along[:, None, None], trials, logs + _STEP * across[:, None]
            )
            values = np.log(family.tail(grid[0], grid[1], grid[2], grid[3], upper))
            if not family.continuous and (far := (values < _LEAST_LOG).any(axis=(0, 1))).any():
                values[..., far] = _far_log_tail(family, upper, *(own[..., far] for own in grid))
            out[:] = np.tensordot(stencils, values, 2) / step ** np.array(orders)[:, :1]
        return 0.0

    pointers = [ctypes.POINTER(ctypes.c_double)] * 5
    callback = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_ssize_t, *pointers)(fill)
    return callback, Routine(int(ctypes.cast(callback, ctypes.c_void_p).value or 0), orders)


def _far_log_tail(
    family: Family, upper: bool, y: Floats, eta: Floats, trials: Floats, log_dispersion: Floats
) -> Floats:
    """Where a count's tail underflows, its terms fall as a geometric series, to about 0.001."""
    first, most = y + upper, trials if family.bounded else np.inf
    second = first + (1 if upper else -1)
    logs = []
    for count in (first, second):
        response = Response(count.clip(0, most).ravel(), trials.ravel(), np.ones(y.size))
        rows: Any = SimpleNamespace(family=family, response=response, rows=response.y)
        given = (np.array(own).reshape(1, -1).copy() for own in (eta, log_dispersion))
        logs.append(Pointwise(rows)(*given).reshape(y.shape))
    head, after = logs
    has_more = (second >= 0) & (second <= most)
    return np.asarray(head - np.log1p(-np.exp(after - head) * has_more))


def link_scale(family: Family, eta: Any, trials: Floats, log_dispersion: Any) -> Any:
    """The spread of one response on the predictor's scale; traced too, if it is continuous."""
    if family.dispersion == "sigma":
        return np.exp(log_dispersion)
    if family.continuous:
        return np.exp(-0.5 * log_dispersion)
    return np.sqrt(family.variance(eta, trials, log_dispersion)) / (trials * family.mean_slope(eta))


@cache
def _row_routine(row_term: Any, curvature_term: Any) -> tuple[Any, Routine]:
    def loop(n: int, eta: Any, log_dispersion: Any, y: Any, trials: Any, out: Any) -> float:
        for i in range(n):
            low = row_term(eta[i], y[i], trials[i], log_dispersion[i])
            high = curvature_term(eta[i], y[i], trials[i], log_dispersion[i])
            out[i], out[CHUNK + i], out[2 * CHUNK + i] = low
            out[3 * CHUNK + i], out[4 * CHUNK + i], out[5 * CHUNK + i] = high[:3]
            out[6 * CHUNK + i], out[7 * CHUNK + i] = high[3:]
        return 0.0

    orders = (0, 0), (1, 0), (0, 1), (2, 0), (3, 0), (4, 0), (1, 1), (2, 1)
    compiled = by_address(_ROUTINE, loop)
    return compiled, Routine(compiled.address, orders)


@cache
def _shape_routine(shape_term: Any) -> tuple[Any, Routine]:
    def loop(n: int, _: Any, log_dispersion: Any, y: Any, trials: Any, out: Any) -> float:
        for i in range(n):
            out[i], out[CHUNK + i] = shape_term(y[i], trials[i], log_dispersion[i])
        return 0.0

    compiled = by_address(_ROUTINE, loop)
    return compiled, Routine(compiled.address, ((0, 0), (0, 1)))
