"""Positive definite matrices of any sparse pattern, reordered so that their factor stays sparse."""

import math
from typing import Any

import numpy as np
from scipy import sparse

from marglik.errors import InputError
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.sparse_cholesky import SparseCholesky
from marglik.numerics.sparsity import analyse, pair_slots

MAX_DENSE = 15_000
# Rows of a quadratic form with more entries than this are found by solving.
_WIDEST_FORM = 64


class Symmetric:
    """The layout of matrices with entries at (rows, columns), their mirrors and the diagonal.

    Attributes
    ----------
    slots, diagonal
        Where an array of ``pattern.entries`` values holds each of those entries.
    order, place
        The coordinates in the order of elimination, and the inverse of that.
    """

    def __init__(self, size: int, rows: Integers, columns: Integers) -> None:
        low, high = np.minimum(rows, columns), np.maximum(rows, columns)
        edges, which = np.unique(low.astype(np.int64) * size + high, return_inverse=True)
        ends = np.array(np.divmod(edges, max(size, 1)))
        linked = ends[:, ends[0] != ends[1]]
        self.order = _fill_reducing(size, linked)
        self.place = np.argsort(self.order)
        index = np.sort(self.place[ends], axis=0).astype(np.uint32)
        # An unlinked column costs nothing, however few follow it.
        self.pattern = analyse(index, size, 0 if linked.size else size)
        if self.pattern.dense > MAX_DENSE:
            raise InputError(
                f"{self.pattern.dense:,} random effects are all linked with one another; the limit "
                f"is {MAX_DENSE:,}. Write each in terms of a few neighbours."
            )
        self.slots = pair_slots(self.pattern, index)[1][which].astype(int)
        self.diagonal = self.pattern.diagonal[self.place]


def _fill_reducing(size: int, edges: Integers) -> Integers:
    """Minimum degree, as SuperLU finds it; coordinates that are linked with very many go last."""
    degree = np.bincount(edges.ravel(), minlength=size)
    crowded = degree > max(16, min(10 * math.sqrt(size), size / 2))
    rest = edges[:, ~crowded[edges].any(axis=0)]
    rank = np.arange(size)
    if np.bincount(rest.ravel()).max(initial=0) > 1 and np.ptp(rest, axis=0).max() > 1:
        from scipy.sparse.linalg import spilu

        links = sparse.csc_array((np.ones(rest.shape[1]), tuple(rest)), (size, size))
        dominant = links + sparse.diags_array(degree + 1.0, format="csc")
        settings = {"permc_spec": "MMD_AT_PLUS_A", "options": {"SymmetricMode": True}}
        rank = spilu(dominant, drop_tol=1.0, fill_factor=1.0, **settings).perm_c
    return np.lexsort([rank, crowded])


class SymmetricFactor:
    """H = RᵀR for the matrix in ``values``, which it overwrites. Vectors are rows.

    ``numpy.linalg.LinAlgError`` is raised unless H is positive definite.
    """

    def __init__(self, layout: Symmetric, values: Floats) -> None:
        self.layout, self._cholesky = layout, SparseCholesky(layout.pattern, values)

    def log_determinant(self) -> float:
        return self._cholesky.log_determinant()

    def log_pivots(self) -> Floats:
        """Each coordinate's part of it; those of a diagonal block add up to that block's."""
        return self._cholesky.log_pivots()[self.layout.place]

    def solve(self, sides: Floats) -> Floats:
        return self._original(self._cholesky.solve(self._ordered(sides)))

    def correlate(self, standard: Floats) -> Floats:
        return self._original(self._cholesky.root_solve(standard))

    def pull_back(self, slopes: Floats) -> Floats:
        return self._cholesky.transposed_root_solve(self._ordered(slopes))

    def standardise(self, values: Floats) -> Floats:
        return self._cholesky.root_times(self._ordered(values))

    def determinant_slopes(self) -> Floats:
        """The derivative of log det H in each stored value."""
        slopes = 2 * self._cholesky.selected_inverse()
        slopes[self.layout.diagonal] /= 2
        return slopes

    def variances(self, combinations: Any) -> Floats:
        matrix = sparse.csr_array(combinations)[:, self.layout.order].sorted_indices()
        counts, out = np.diff(matrix.indptr), np.zeros(matrix.shape[0])
        for row in np.flatnonzero(counts > _WIDEST_FORM):
            out[row] = (self._cholesky.transposed_root_solve(matrix[[row]].toarray()) ** 2).sum()
        if len(rows := np.flatnonzero((counts > 0) & (counts <= _WIDEST_FORM))):
            # A short row begins by repeating its first place, with entries of zero.
            steps = np.arange(-counts[rows].max(), 0)[:, None] + counts[rows]
            at = matrix.indptr[rows] + np.maximum(steps, 0)
            index, entries = matrix.indices[at].astype(np.uint32), matrix.data[at] * (steps >= 0)
            out[rows] = self._cholesky.inverse_forms(index, entries)
        return out

    def _ordered(self, vectors: Floats) -> Floats:
        return vectors.take(self.layout.order, axis=1)

    def _original(self, vectors: Floats) -> Floats:
        return vectors.take(self.layout.place, axis=1)
