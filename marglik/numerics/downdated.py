"""Factors of A - UᵀU, a sparse matrix less a dense one. Vectors are rows, as in ``Symmetric``.

``numpy.linalg.LinAlgError`` is raised unless the difference is positive definite.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import blas, lapack

from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.sparse_symmetric import SymmetricFactor

_CELLS = 1 << 20
_MOST_REFINEMENTS = 8


class DenseFactor:
    """D = RᵀR, from the upper triangle of a matrix in column order, which it overwrites."""

    def __init__(self, matrix: Floats) -> None:
        self.root, failed = lapack.dpotrf(matrix, overwrite_a=1)
        if failed or not np.isfinite(self.root.trace()):
            raise np.linalg.LinAlgError("The matrix is not positive definite.")

    def log_determinant(self) -> float:
        return 2 * float(np.log(self.root.diagonal()).sum())

    def solve(self, sides: Floats) -> Floats:
        return lapack.dpotrs(self.root, sides.T)[0].T if len(sides) else sides

    rough_solve = solve

    def correlate(self, standard: Floats) -> Floats:
        return blas.dtrsm(1.0, self.root, standard.T).T

    def standardise(self, values: Floats) -> Floats:
        return values @ self.root.T

    def pull_back(self, slopes: Floats) -> Floats:
        return blas.dtrsm(1.0, self.root, slopes.T, trans_a=1).T

    def variances(self, combinations: Any) -> Floats:
        return _squares(combinations, lapack.dtrtri(self.root)[0])

    def inverse_at(self, rows: Integers, columns: Integers) -> Floats:
        """Entries of the upper triangle of D⁻¹."""
        return lapack.dpotri(self.root)[0][rows, columns]


class DowndatedFactor:
    """D by Woodbury's identity, from the factor of A and a U of few rows.

    ``times`` multiplies by a matrix that D only approximates; ``solve`` then solves with that one.
    """

    def __init__(
        self, whole: SymmetricFactor, lost: Floats, times: Callable[[Floats], Floats] | None = None
    ) -> None:
        self.whole, self.lost, self.times = whole, lost, times
        self._solved = whole.solve(lost)
        self._gram = self._solved @ lost.T
        self._core = DenseFactor((np.eye(len(lost)) - self._gram).T)

    def log_determinant(self) -> float:
        return self.whole.log_determinant() + self._core.log_determinant()

    def solve(self, sides: Floats) -> Floats:
        found = self.rough_solve(sides)
        if self.times is None:
            return found
        for _ in range(_MOST_REFINEMENTS if len(sides) else 0):
            step = self.rough_solve(rest := sides - self.times(found))
            found += step
            if ((step * rest).sum(axis=1) <= 1e-6 * np.abs((found * sides).sum(axis=1))).all():
                break
        return found

    def rough_solve(self, sides: Floats) -> Floats:
        """With D itself."""
        return self.whole.solve(sides) + self._core.solve(sides @ self._solved.T) @ self._solved

    def solve_lost(self) -> Floats:
        """D⁻¹ times each row of U."""
        return self._core.solve(np.eye(len(self.lost))) @ self._solved

    def correlate(self, standard: Floats) -> Floats:
        return self.whole.correlate(self._stretched(standard))

    def pull_back(self, slopes: Floats) -> Floats:
        return self._stretched(self.whole.pull_back(slopes))

    def standardise(self, values: Floats) -> Floats:
        (axes, kept), values = self._axes, self.whole.standardise(values)
        return values - (values @ axes.T / (1 + kept)) @ axes

    def variances(self, combinations: Any) -> Floats:
        added = self._core.pull_back(self._solved.T)
        return self.whole.variances(combinations) + _squares(combinations, added)

    @cached_property
    def _axes(self) -> tuple[Floats, Floats]:
        """Where A is the identity: U in orthogonal rows, and the root of what each leaves of it."""
        shares, turn = np.linalg.eigh(self._gram)
        return turn.T @ self.whole.pull_back(self.lost), np.sqrt(1 - shares)

    def _stretched(self, vectors: Floats) -> Floats:
        axes, kept = self._axes
        return vectors + (vectors @ axes.T / (kept * (1 + kept))) @ axes


def _squares(rows: Any, matrix: Floats) -> Floats:
    """The squared length of each row of a sparse matrix times a dense one."""
    rows, matrix, step = rows.tocsr(), np.ascontiguousarray(matrix), _CELLS // matrix.shape[1] + 1
    parts = ((rows[at : at + step] @ matrix) ** 2 for at in range(0, rows.shape[0], step))
    return np.concatenate([np.zeros(0), *(part.sum(axis=1) for part in parts)])
