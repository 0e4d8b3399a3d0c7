"""The Schur complement S of a crossed matrix H, which is applied to vectors and never formed.

H is stored where it has entries, with no fill. Its head, the effects of one grouping factor, is
eliminated exactly, and S is what that leaves of the tail. With M the blocks of S that belong to
one level of one term, and RᵀR = M⁻¹, the matrix A = R S Rᵀ is near the identity.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import sparse

from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.jit import inline, jit, lean
from marglik.numerics.sparsity import Pattern, Positions

#: The numbers of vectors that a pass over H can take at once.
LANES = (1, 4, 16)


class Crossed(NamedTuple):
    """The layout of H. ``left`` is, for each effect of the tail, what remains of its block."""

    start: Integers
    rows: Positions
    head: int
    left: Integers


def unfilled(index: Positions, size: int) -> Pattern:
    """The pattern of H itself, when row i of the design has the ascending ``index[:, i]``."""
    pairs = (above.astype(np.int64) * size + below for above, below in combinations(index, 2))
    keys = np.sort(np.concatenate([np.arange(size) * (size + 1), *pairs]))
    keys = keys[np.append(True, keys[1:] != keys[:-1])]
    start = keys.searchsorted(np.arange(size + 1) * size)
    return Pattern(start, (keys % size).astype(np.uint32), 0, start[:-1])


class Layout:
    """Where H has entries. ``terms`` has the levels and columns of each term of the tail."""

    def __init__(self, pattern: Pattern, terms: Sequence[tuple[int, int]]) -> None:
        left = np.concatenate([np.tile(np.arange(width, 0, -1), count) for count, width in terms])
        self.size, self.head = len(left), len(pattern.diagonal) - len(left)
        self.crossed = Crossed(pattern.start, pattern.rows, self.head, left)
        #: For each term, its effects (level, column) in the tail, and where H holds their blocks.
        self.blocks: list[tuple[Integers, Integers]] = []
        first = 0
        for count, width in terms:
            at, (j, k) = (
                first + np.arange(count * width).reshape(count, -1),
                np.indices([width] * 2),
            )
            self.blocks.append(
                (at, pattern.start[self.head + at[:, np.minimum(j, k)]] + abs(j - k))
            )
            first += count * width

    def block_diagonal(self, blocks: Sequence[Floats]) -> sparse.csr_array:
        """The matrix over the tail that has these blocks for each term."""
        columns = [np.repeat(at, at.shape[1], axis=0).ravel() for at, _ in self.blocks]
        widths = np.concatenate([np.full(at.size, at.shape[1]) for at, _ in self.blocks])
        values = np.concatenate([block.ravel() for block in blocks])
        return sparse.csr_array((values, np.concatenate(columns), np.append(0, widths.cumsum())))


def in_lanes(vectors: Floats, most: int = LANES[-1]) -> Iterator[tuple[slice, Floats]]:
    """Some columns at a time, padded with zeros to a width that has a kernel."""
    for first in range(0, vectors.shape[1], most):
        part = vectors[:, first : first + most]
        padded = np.zeros((len(part), min(n for n in LANES if n >= part.shape[1])))
        padded[:, : part.shape[1]] = part
        yield slice(first, first + part.shape[1]), padded


class Schur:
    """Overwrites ``values``: the head's columns then hold D and the unit triangle L below it.

    Vectors are columns here. ``numpy.linalg.LinAlgError`` is raised if a pivot fails.
    """

    def __init__(self, layout: Layout, values: Floats) -> None:
        self.layout, self.values, crossed = layout, values, layout.crossed
        first = crossed.start[crossed.head]
        tail = values[first:].copy()
        if _eliminate(crossed, values):
            raise np.linalg.LinAlgError("The matrix is not positive definite.")
        lower = [_cholesky(values[places]) for _, places in layout.blocks]
        values[first:] = tail
        #: R, by blocks and whole.
        self.roots = [1 / own if own.shape[1] == 1 else np.linalg.inv(own) for own in lower]
        self.scaling = layout.block_diagonal(self.roots)
        pivots = np.log(values[crossed.start[: crossed.head]]).sum()
        #: log det H - log det A.
        self.log_pivots = float(pivots - 2 * np.log(self.scaling.diagonal()).sum())

    def times(self, vectors: Floats) -> Floats:
        """A times vectors, as many as one of ``LANES``."""
        out = np.zeros(vectors.shape)
        _multiplier(out.shape[1])(self.layout.crossed, self.values, self.scaling.T @ vectors, out)
        return self.scaling @ out

    def reduced(self, sides: Floats) -> tuple[Floats, Floats]:
        """Right-hand sides of H as the head's share of the solution, and right-hand sides of A."""
        sides = np.array(sides, order="C")
        _forward(self.layout.crossed, self.values, sides)
        return sides[: self.layout.head], self.scaling @ sides[self.layout.head :]

    def extended(self, vectors: Floats, head: Floats | None = None) -> Floats:
        """Solutions for A as those for H."""
        top = np.zeros((self.layout.head, vectors.shape[1])) if head is None else head
        whole = np.ascontiguousarray(np.concatenate([top, self.scaling.T @ vectors]))
        _backward(self.layout.crossed, self.values, whole)
        return whole

    def inverse_given(self, blocks: Sequence[Floats]) -> Floats:
        """H⁻¹ on the pattern, if A⁻¹ had only these blocks."""
        inverse = np.zeros(len(self.values))
        for (_, places), root, block in zip(self.layout.blocks, self.roots, blocks, strict=True):
            inverse[places] = root.mT @ block @ root
        _invert_head(self.layout.crossed, self.values, inverse)
        return inverse

    def add_squares(self, vectors: Floats, weights: Floats, inverse: Floats) -> None:
        """Add to that what a weighted sum of vvᵀ in A⁻¹ would."""
        whole = self.extended(vectors)
        _add_products(self.layout.crossed, whole * weights, whole, inverse)

    def forms(self, index: Positions, entries: Floats) -> Floats:
        """aᵀH⁻¹a if A were the identity, for ``entries[:, i]`` at the ascending ``index[:, i]``."""
        layout, out = self.layout, np.zeros(index.shape[1])
        blocks = np.zeros(len(self.values))
        for (_, places), root in zip(layout.blocks, self.roots, strict=True):
            blocks[places] = root.mT @ root
        work = np.zeros(layout.head + layout.size)
        _forms(layout.crossed, self.values, blocks, index, entries, work, out)
        return out


def _cholesky(blocks: Floats) -> Floats:
    return (
        np.sqrt(blocks) if blocks.shape[1] == 1 and blocks.min() > 0 else np.linalg.cholesky(blocks)
    )


@inline
def _partners(crossed: Crossed, a: int, end: int) -> int:
    """How many of a head column's entries, from ``a`` on, are kept in pairs with that one.

    Their pairs lie in the same order at the start of the column of ``rows[a]``.
    """
    tail = np.int64(crossed.rows[a]) - crossed.head
    return int(end - a if tail < 0 else crossed.left[tail])


@lean
def _eliminate(crossed: Crossed, values: Floats) -> bool:
    """Eliminate the head, updating only the tail's blocks; returns whether a pivot failed."""
    start, rows = crossed.start, crossed.rows
    for j in range(crossed.head):
        pivot, end = values[start[j]], start[j + 1]
        if not pivot > 0.0:
            return True
        for a in range(start[j] + 1, end):
            multiplier, at = values[a] / pivot, start[rows[a]]
            for b in range(_partners(crossed, a, end)):
                values[at + b] -= multiplier * values[a + b]
            values[a] = multiplier
    return False


@lean
def _invert_head(crossed: Crossed, values: Floats, inverse: Floats) -> None:
    """Takahashi's recursion, from the tail's blocks."""
    start, rows = crossed.start, crossed.rows
    for j in range(crossed.head - 1, -1, -1):
        end, total = start[j + 1], 1.0 / values[start[j]]
        for a in range(start[j] + 1, end):
            at = start[rows[a]]
            inverse[a] -= inverse[at] * values[a]
            for b in range(1, _partners(crossed, a, end)):
                inverse[a] -= inverse[at + b] * values[a + b]
                inverse[a + b] -= inverse[at + b] * values[a]
            total -= inverse[a] * values[a]
        inverse[start[j]] = total


@cache
def _multiplier(lanes: int) -> Callable[[Crossed, Floats, Floats, Floats], None]:
    """The loop that adds S times vectors. With their number fixed, they fit in registers."""

    def multiply(crossed: Crossed, values: Floats, vectors: Floats, products: Floats) -> None:
        start, rows, head = crossed.start, crossed.rows, crossed.head
        x, out, total = vectors.ravel(), products.ravel(), np.empty(lanes)
        width, shift = np.uint64(lanes), np.uint64(head)
        for j in range(head):
            first, end = np.uint64(start[j] + 1), np.uint64(start[j + 1])
            while first < end and rows[first] < shift:
                first += np.uint64(1)
            for c in range(width):
                total[c] = 0.0
            for a in range(first, end):
                at, value = (rows[a] - shift) * width, values[a]
                for c in range(width):
                    total[c] += value * x[at + c]
            pivot = values[start[j]]
            for a in range(first, end):
                at, value = (rows[a] - shift) * width, values[a] * pivot
                for c in range(width):
                    out[at + c] -= value * total[c]
        for j in range(head, len(start) - 1):
            own = np.uint64(j - head) * width
            for c in range(width):
                out[own + c] += values[start[j]] * x[own + c]
            for a in range(start[j] + 1, start[j + 1]):
                at, value = (rows[a] - shift) * width, values[a]
                for c in range(width):
                    out[at + c] += value * x[own + c]
                for c in range(width):
                    out[own + c] += value * x[at + c]

    multiply.__qualname__ = f"multiply_{lanes}"
    return jit(multiply)


@lean
def _forward(crossed: Crossed, values: Floats, sides: Floats) -> None:
    start, rows = crossed.start, crossed.rows
    for j in range(crossed.head):
        own = sides[j]
        for a in range(start[j] + 1, start[j + 1]):
            other, value = sides[rows[a]], values[a]
            for c in range(len(own)):
                other[c] -= value * own[c]
        for c in range(len(own)):
            own[c] /= values[start[j]]


@lean
def _backward(crossed: Crossed, values: Floats, solved: Floats) -> None:
    start, rows = crossed.start, crossed.rows
    for j in range(crossed.head - 1, -1, -1):
        own = solved[j]
        for a in range(start[j] + 1, start[j + 1]):
            other, value = solved[rows[a]], values[a]
            for c in range(len(own)):
                own[c] -= value * other[c]


@lean
def _add_products(crossed: Crossed, left: Floats, right: Floats, out: Floats) -> None:
    start, rows = crossed.start, crossed.rows
    for j in range(len(start) - 1):
        own = left[j]
        for a in range(start[j], start[j + 1]):
            other, total = right[rows[a]], 0.0
            for c in range(len(own)):
                total += own[c] * other[c]
            out[a] += total


@inline
def _take_block(crossed: Crossed, blocks: Floats, j: np.int64, work: Floats) -> float:
    """The terms of the quadratic form that effect j starts; its place in ``work`` is cleared."""
    at, total = crossed.start[j], 0.0
    for b in range(1, crossed.left[j - crossed.head]):
        total += 2.0 * blocks[at + b] * work[j + b]
    total, work[j] = work[j] * (total + blocks[at] * work[j]), 0.0
    return float(total)


@lean
def _forms(
    crossed: Crossed,
    values: Floats,
    blocks: Floats,
    index: Positions,
    entries: Floats,
    work: Floats,
    out: Floats,
) -> None:
    start, rows, head = crossed.start, crossed.rows, crossed.head
    for i in range(len(out)):
        for k in range(len(index)):
            work[index[k, i]] = entries[k, i]
        for k in range(len(index)):
            j = np.int64(index[k, i])
            if j >= head:
                out[i] += _take_block(crossed, blocks, j, work)
                continue
            out[i] += work[j] ** 2 / values[start[j]]
            for a in range(start[j] + 1, start[j + 1]):
                work[rows[a]] -= values[a] * work[j]
            work[j] = 0.0
        # Every effect of the head's level has the same partners in the tail.
        for a in range(start[index[0, i]], start[index[0, i] + 1]):
            if rows[a] >= head:
                out[i] += _take_block(crossed, blocks, np.int64(rows[a]), work)
