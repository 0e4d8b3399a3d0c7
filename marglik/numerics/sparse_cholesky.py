"""H = L D Lᵀ on a fixed pattern: solves, the determinant, and the inverse where H has entries."""

import numpy as np
from scipy.linalg import blas, lapack

from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.jit import inline, jit
from marglik.numerics.sparsity import Pattern, Positions, dense_origin, find


class SparseCholesky:
    """The factor of the matrix in ``values``, which it overwrites.

    Sparse columns then hold D and, below it, the unit triangle L. The dense block holds an
    ordinary Cholesky factor. ``numpy.linalg.LinAlgError`` is raised unless H is positive definite.
    """

    def __init__(self, pattern: Pattern, values: Floats) -> None:
        self.pattern, self.values = pattern, values
        self._head = len(pattern.start) - 1
        failed = _factor(pattern.start, pattern.rows, pattern.dense, values)
        if pattern.dense and not failed:
            self._block = self._dense_block(values)
            failed = lapack.dpotrf(self._block, lower=1, clean=0, overwrite_a=1)[1]
        if failed:
            raise np.linalg.LinAlgError("The matrix is not positive definite.")

    def _dense_block(self, values: Floats) -> Floats:
        return values[len(self.pattern.rows) :].reshape(self.pattern.dense, -1).T

    def log_determinant(self) -> float:
        """log det H."""
        return float(np.add.reduce(self.log_pivots()))

    def log_pivots(self) -> Floats:
        """Each column's part of it."""
        logs = np.log(self.values[self.pattern.diagonal])
        logs[self._head :] *= 2
        return logs

    def solve(self, sides: Floats) -> Floats:
        """H⁻¹ times each row of ``sides``."""
        start, rows, dense, _ = self.pattern
        solved = sides.copy()
        _forward(start, rows, self.values, solved)
        if dense and len(sides):
            tail = solved[:, self._head :]
            tail[:] = lapack.dpotrs(self._block, tail.T, lower=1)[0].T
        _backward(start, rows, self.values, solved)
        return solved

    def root_solve(self, sides: Floats) -> Floats:
        """R⁻¹ times each row of ``sides``, for the upper triangle R with H = RᵀR."""
        start, rows, dense, _ = self.pattern
        solved = sides.copy()
        solved[:, : self._head] /= np.sqrt(self.values[start[:-1]])
        if dense and len(sides):
            tail = solved[:, self._head :]
            tail[:] = lapack.dtrtrs(self._block, tail.T, lower=1, trans=1)[0].T
        _backward(start, rows, self.values, solved)
        return solved

    def transposed_root_solve(self, sides: Floats) -> Floats:
        """R⁻ᵀ times each row."""
        start, rows, dense, _ = self.pattern
        solved = sides.copy()
        _forward(start, rows, self.values, solved)
        solved[:, : self._head] *= np.sqrt(self.values[start[:-1]])
        if dense and len(sides):
            tail = solved[:, self._head :]
            tail[:] = lapack.dtrtrs(self._block, tail.T, lower=1)[0].T
        return solved

    def root_times(self, sides: Floats) -> Floats:
        """R times each row."""
        (start, rows, dense, _), head = self.pattern, self._head
        product, unit = sides.copy(), self.values[: len(rows)].copy()
        unit[start[:-1]] = 1.0
        if head:
            sums = np.add.reduceat(sides[:, rows] * unit, start[:-1], axis=1)
            product[:, :head] = sums * np.sqrt(self.values[start[:-1]])
        if dense:
            product[:, head:] = blas.dtrmm(1.0, self._block, sides[:, head:], side=1, lower=1)
        return product

    def selected_inverse(self, seed: Floats | None = None) -> Floats:
        """The entries of H⁻¹ on the pattern, which are the derivatives of log det H.

        With ``seed``, the derivatives of another function in the sparse columns of D and L, that
        function is added to log det H (reverse-mode differentiation; Smith 1995).
        """
        start, rows, dense, _ = self.pattern
        result = np.zeros(len(self.values)) if seed is None else seed.copy()
        if dense:
            block = self._dense_block(result)
            block[:] = self._block
            lapack.dpotri(block, lower=1, overwrite_c=1)
        _reverse(start, rows, dense, self.values, result)
        return result

    def inverse_forms(self, index: Positions, entries: Floats) -> Floats:
        """aᵀH⁻¹a for each a with ``entries[:, i]`` at the ascending ``index[:, i]``.

        The pairs need not lie on the pattern, as new combinations of crossed levels do not.
        """
        start, rows, dense, diagonal = self.pattern
        out, work = np.zeros(index.shape[1]), np.zeros(len(diagonal))
        places = np.zeros((2, len(diagonal) + len(index)), np.int64)
        inverse = self.selected_inverse()
        _forms(start, rows, dense, self.values, inverse, index, entries, work, places, out)
        return out


@jit
def _factor(start: Integers, rows: Positions, dense: int, values: Floats) -> bool:
    """Eliminate the sparse columns; returns whether a pivot failed."""
    head = len(start) - 1
    for j in range(head):
        pivot, end = values[start[j]], start[j + 1]
        if not pivot > 0.0:
            return True
        for a in range(start[j] + 1, end):
            column, multiplier = rows[a], values[a] / pivot
            if column < head:
                at = start[column]
                for b in range(a, end):
                    at = find(rows, at, start[column + 1], rows[b])
                    values[at] -= multiplier * values[b]
                    at += 1
            else:
                origin = dense_origin(start, dense, column)
                for b in range(a, end):
                    values[np.uint64(origin + rows[np.uint64(b)])] -= (
                        multiplier * values[np.uint64(b)]
                    )
            values[a] = multiplier
    return False


@jit
def _forward(start: Integers, rows: Positions, values: Floats, sides: Floats) -> None:
    for c in range(len(sides)):
        for j in range(len(start) - 1):
            known = sides[c, j]
            for a in range(start[j] + 1, start[j + 1]):
                sides[c, rows[a]] -= values[a] * known
            sides[c, j] = known / values[start[j]]


@jit
def _backward(start: Integers, rows: Positions, values: Floats, sides: Floats) -> None:
    for c in range(len(sides)):
        for j in range(len(start) - 2, -1, -1):
            total = sides[c, j]
            for a in range(start[j] + 1, start[j + 1]):
                total -= values[a] * sides[c, rows[a]]
            sides[c, j] = total


@jit
def _reverse(start: Integers, rows: Positions, dense: int, factor: Floats, result: Floats) -> None:
    """Takahashi's recurrence, from the last sparse column to the first."""
    head = len(start) - 1
    for j in range(head - 1, -1, -1):
        pivot, first, end = factor[start[j]], start[j] + 1, start[j + 1]
        diagonal = result[start[j]] + 1.0 / pivot
        for a in range(first, end):
            result[a] *= 0.5 / pivot
            diagonal -= result[a] * factor[a]
        for a in range(first, end):
            column, multiplier = rows[a], factor[a]
            if column < head:
                at = start[column]
                total = result[at] * multiplier
                for b in range(a + 1, end):
                    at = find(rows, at + 1, start[column + 1], rows[b])
                    total += result[at] * factor[b]
                    result[b] -= result[at] * multiplier
            else:
                origin = dense_origin(start, dense, column)
                total = result[origin + column] * multiplier
                for b in range(a + 1, end):
                    entry = result[np.uint64(origin + rows[np.uint64(b)])]
                    total += entry * factor[np.uint64(b)]
                    result[np.uint64(b)] -= entry * multiplier
            result[a] -= total
            diagonal -= result[a] * multiplier
        result[start[j]] = diagonal


@inline
def _stored(start: Integers, rows: Positions, dense: int, j: int, k: int) -> int:
    """Where the pattern has the pair of j and k; -1 if it has not."""
    j, k = min(j, k), max(j, k)
    if j >= len(start) - 1:
        return dense_origin(start, dense, j) + k
    low, high = start[j], start[j + 1]
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if rows[middle] <= k else (low, middle)
    return int(low) if rows[low] == k else -1


@jit
def _forms(
    start: Integers,
    rows: Positions,
    dense: int,
    factor: Floats,
    inverse: Floats,
    index: Positions,
    entries: Floats,
    work: Floats,
    places: Integers,
    out: Floats,
) -> None:
    head, width = len(start) - 1, len(index)
    paths, reached = places[0, :width], places[1]
    seen = places[0, width:]
    for i in range(len(out)):
        # The pairs on the pattern: within the sparse part of a, within the dense part, and across.
        own = tail = across = 0.0
        gap_within = gap_across = False
        for k in range(width):
            for m in range(k, width):
                j, n = int(np.int64(index[k, i])), int(np.int64(index[m, i]))
                product = entries[k, i] * entries[m, i] * (1.0 if k == m else 2.0)
                at = _stored(start, rows, dense, j, n)
                if product == 0.0:
                    continue
                if at < 0:
                    gap_within, gap_across = gap_within or n < head, True
                elif n < head:
                    own += product * inverse[at]
                elif j < head:
                    across += product * inverse[at]
                else:
                    tail += product * inverse[at]
        if gap_across:
            # Eliminate the sparse part along its paths, which leaves a vector in the dense block.
            count = 0
            squares = across = 0.0
            for k in range(width):
                paths[k] = index[k, i]
                if paths[k] < head:
                    work[paths[k]] = entries[k, i]
            while paths.min() < head:
                j = int(paths.min())
                known, work[j] = work[j], 0.0
                squares += known * known / factor[start[j]]
                for a in range(start[j] + 1, start[j + 1]):
                    work[rows[a]] -= factor[a] * known
                    if rows[a] >= head and seen[rows[a]] != i + 1:
                        seen[rows[a]], reached[count] = i + 1, rows[a]
                        count += 1
                for k in range(width):
                    if paths[k] == j:
                        paths[k] = rows[start[j] + 1] if start[j + 1] > start[j] + 1 else head
            for a in range(count):
                j = reached[a]
                for k in range(width):
                    if index[k, i] >= head:
                        at = _stored(start, rows, dense, j, int(np.int64(index[k, i])))
                        across += 2.0 * work[j] * entries[k, i] * inverse[at]
                for b in range(count if gap_within else 0):
                    at = _stored(start, rows, dense, j, reached[b])
                    squares += work[j] * work[reached[b]] * inverse[at]
            for a in range(count):
                work[reached[a]] = 0.0
            own = squares if gap_within else own
        out[i] = own + across + tail
