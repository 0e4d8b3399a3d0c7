"""Elemental fits: planes through as many rows as there are coefficients.

Under heavy-tailed errors each maximum of the likelihood lies near one, and a plane through too
many rows leaves the likelihood without a maximum.
"""

import numpy as np

from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.jit import jit

_MOST_FITS, _CELLS = 200, 2_000_000


def elemental_fits(matrix: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Some fits' coefficients, and the sizes of their residuals, which are 0 within rounding.

    The columns are orthonormal. The same data always give the same fits.
    """
    rows, size = matrix.shape
    count = int(np.clip(_CELLS // (rows + size**3), 2, min(_MOST_FITS, 40 * size + 2)))
    orders = np.random.default_rng(0).permuted(np.tile(np.arange(rows), (count, 1)), axis=1)
    chosen = np.zeros((count, size), np.int64)
    _independent_rows(np.array(matrix, order="C"), orders, chosen)
    fits = np.linalg.solve(matrix[chosen], y[chosen][:, :, None])[:, :, 0]
    sizes = np.abs(y - fits @ matrix.T)
    rounding = 1e-13 * (np.abs(y) + np.abs(fits) @ np.abs(matrix.T))
    return fits, sizes * (sizes > rounding)


@jit
def _independent_rows(matrix: Floats, orders: Integers, chosen: Integers) -> None:
    """In each order, choose the first rows that are far from the span of those before."""
    size = matrix.shape[1]
    basis = np.empty((size, size))
    for fit in range(len(orders)):
        found = 0
        for row in orders[fit]:
            if found == size:
                break
            rest, length = basis[found], 0.0
            for j in range(size):
                rest[j] = matrix[row, j]
            for k in range(found):
                along = 0.0
                for j in range(size):
                    along += rest[j] * basis[k, j]
                for j in range(size):
                    rest[j] -= along * basis[k, j]
            for j in range(size):
                length += rest[j] * rest[j]
            if length > 1e-8:
                for j in range(size):
                    rest[j] /= length**0.5
                chosen[fit, found], found = row, found + 1
