"""A family's log likelihood at traced predictors, from the same compiled terms as everywhere."""

from functools import cache
from typing import Any

import numpy as np
from numba import types

from marglik.models import logpdf
from marglik.models.families import Family, Gaussian, Response
from marglik.numerics.jit import by_address
from marglik.numerics.tracing.arrays import entrywise
from marglik.numerics.tracing.graph import Routine
from marglik.numerics.tracing.tape import CHUNK

_ROUTINE = types.float64(types.intp, *[types.CPointer(types.float64)] * 5)


def family_log_density(
    family: Family, response: Response, eta: Any, log_dispersion: Any = 0.0
) -> Any:
    """The traced sum over rows; ``log_dispersion`` is one number, or one for each row."""
    if isinstance(family, Gaussian):  # In the open, so that the engine sees that it is quadratic.
        sd = np.exp(log_dispersion) / np.sqrt(response.weights)
        return logpdf.normal(response.y, eta, sd).sum()
    spread, rows = np.broadcast_to(log_dispersion, len(response.y)), family.rows(response)
    given = eta[rows.source], spread[rows.source], rows.y, rows.trials
    terms = entrywise(
        "routine", *given, detail=_row_routine(family.row_term, family.curvature_term)[1]
    )
    total = (terms * rows.weights).sum() + family.data_term(response).sum()
    if family.dispersion is None:
        return total
    _, y, trials, weights = family.shape_rows(response)
    shapes = entrywise(
        "routine", 0.0, spread, y, trials, detail=_shape_routine(family.shape_term)[1]
    )
    return total + (shapes * weights).sum()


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
