"""Each row's log likelihood and two derivatives in η and the log dispersion s, for batches."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from marglik.likelihood.conditional import for_family
from marglik.models.families import Family, Response
from marglik.numerics.arrays import Floats, Integers

# The layers of what a call gives: the value, the slopes in η and s, then the second derivatives.
VALUE, SLOPES = 0, slice(1, 3)
BENDS = np.array([[3, 4], [4, 5]])
# Families give no second derivative in s. A central difference of this step is good to 1e-10.
_STEP = 1e-5


@cache
def _loop(family: Family) -> Callable[..., None]:
    row_term, curvature_term, shape_term = family.row_term, family.curvature_term, family.shape_term
    dispersed = family.dispersion is not None

    def slopes(
        eta: Floats, logs: Floats, source: Integers, rows: Floats, shapes: Floats, out: Any
    ) -> None:
        bends = len(out) > 3
        for b in range(len(eta)):
            for j, i in enumerate(source):
                at, y, trials, s, weight = eta[b, i], rows[0, j], rows[1, j], logs[b, i], rows[2, j]
                value, score, rate = row_term(at, y, trials, s)
                out[0, b, i] += weight * value
                out[1, b, i] += weight * score
                out[2, b, i] += weight * rate
                if bends:
                    higher = curvature_term(at, y, trials, s)
                    out[3, b, i] += weight * higher[0]
                    out[4, b, i] += weight * higher[3]
                if bends and dispersed:
                    change = row_term(at, y, trials, s + _STEP)[2]
                    change -= row_term(at, y, trials, s - _STEP)[2]
                    out[5, b, i] += weight * change / (2 * _STEP)
            for i in range(shapes.shape[1] if dispersed else 0):
                y, trials, s, weight = shapes[0, i], shapes[1, i], logs[b, i], shapes[2, i]
                value, rate = shape_term(y, trials, s)
                out[0, b, i] += weight * value
                out[2, b, i] += weight * rate
                if bends:
                    change = shape_term(y, trials, s + _STEP)[1]
                    change -= shape_term(y, trials, s - _STEP)[1]
                    out[5, b, i] += weight * change / (2 * _STEP)

    return for_family(slopes, family)


class RowSlopes:
    """A response's rows, less the terms that no parameter enters."""

    def __init__(self, family: Family, response: Response) -> None:
        source, *rows = family.rows(response)
        shapes = family.shape_rows(response)[1:]
        self._family, self._data = family, (np.array(source), np.array(rows), np.array(shapes))

    def __call__(self, eta: Floats, logs: Floats, bends: bool = True) -> Floats:
        """(layer, batch, row), from η and s as (batch, row)."""
        out = np.zeros((6 if bends else 3, *eta.shape))
        _loop(self._family)(eta, logs, *self._data, out)
        return out
