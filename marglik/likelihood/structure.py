"""The random-effect design, never formed: each row has one entry for each column of each term.

Arrays over rows have the rows last: ``entries[k, i]`` multiplies effect ``index[k, i]``.
"""

import copy
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Self

import numpy as np

from marglik.errors import InputError
from marglik.models.random_terms import RandomTerm
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.iterative import IterativeFactor, Solver
from marglik.numerics.jit import jit
from marglik.numerics.schur import Layout, unfilled
from marglik.numerics.sparse_cholesky import SparseCholesky
from marglik.numerics.sparsity import Pattern, Positions, analyse, pair_slots
from marglik.numerics.tall import Tall
from marglik.numerics.threads import shared

MAX_CROSSED_EFFECTS = 15_000
# A dense block of this order takes a few seconds at each step of a search.
_AFFORDABLE = 4_000


class Structure:
    """Which effects each row touches, and the algebra of AᵀWA + Q for any entries A.

    Attributes
    ----------
    columns, effects
        Each term's place among the entries of a row, and among all effects (level by level).
    nested
        Whether each grouping lies within the next, so that the effects form trees.
    iterative
        What stands in for the Cholesky factor, if ``solver`` or the size of that calls for it.
    """

    def __init__(
        self,
        terms: Sequence[RandomTerm],
        source: Integers | slice,
        count: int,
        all_sparse: bool = False,
        solver: str = "cholesky",
    ) -> None:
        widths = [len(term.names) for term in terms]
        sizes = [len(term.grouping) * len(term.names) for term in terms]
        self.columns, self.effects = _slices(widths), _slices(sizes)
        self.width, self.size = sum(widths), sum(sizes)
        self.index = self.positions([term.grouping.codes[source] for term in terms], count)
        groupings = [term.grouping for term in terms]
        self.nested = all(a is b or a.within(b) for a, b in pairwise(groupings))
        leading = sum(size for size, g in zip(sizes, groupings, strict=True) if g is groupings[0])
        self.pattern = analyse(
            self.index, self.size, self.size if self.nested or all_sparse else leading
        )
        self.iterative: Solver | None = None
        self.could_be_exact = self.pattern.dense <= MAX_CROSSED_EFFECTS
        is_large = solver == "auto" and self.pattern.dense > _AFFORDABLE
        if not self.nested and (is_large or solver == "iterative"):
            self.pattern = unfilled(self.index, self.size)
            tail = [
                (len(t.grouping), len(t.names)) for t in terms if t.grouping is not groupings[0]
            ]
            self.iterative = Solver(Layout(self.pattern, tail))
        if self.pattern.dense > MAX_CROSSED_EFFECTS:
            raise InputError(
                f"Beside {groupings[0].name}, {self.pattern.dense:,} effects are crossed with one "
                f"another; the limit for an exact factor is {MAX_CROSSED_EFFECTS:,}. Drop a term "
                "or merge levels."
            )
        self.slots = pair_slots(self.pattern, self.index)

    def side_by_side(self, count: int) -> Self:
        """So many independent copies of a structure that is all sparse, one after another."""
        start, rows, _, _ = self.pattern

        def repeated(places: Positions, step: int) -> Positions:
            shifts = np.arange(count, dtype=np.uint32)[:, None] * np.uint32(step)
            shape = (*places.shape[:-1], count * places.shape[-1])
            return (places[..., None, :] + shifts).reshape(shape)

        other, starts = copy.copy(self), repeated(start[:-1], len(rows))  # type: ignore[arg-type]
        other.size, other.index = count * self.size, repeated(self.index, self.size)
        other.slots = repeated(self.slots, len(rows)) if self.width > 1 else other.index
        ends = np.append(starts, count * len(rows))
        other.pattern = Pattern(ends, repeated(rows, self.size), 0, ends[:-1])
        return other

    def positions(self, levels: Sequence[Integers] | Integers, count: int = 0) -> Positions:
        """The ``index`` of rows that have these levels of each term."""
        index = np.empty((self.width, count or len(levels[0])), np.uint32)
        for codes, columns, effects in zip(levels, self.columns, self.effects, strict=True):
            width = columns.stop - columns.start
            index[columns] = (
                np.arange(effects.start, effects.start + width)[:, None] + codes * width
            )
        return index

    def slot(self, k: int, m: int) -> Positions:
        """For each row, where the matrix holds the pair of its effects k and m."""
        k, m = min(k, m), max(k, m)
        return self.slots[k * self.width - k * (k + 1) // 2 + m]

    def level_blocks(self, term: int, matrix: Floats) -> Floats:
        """The diagonal blocks (level, column, column) of a matrix stored on the pattern."""
        columns, effects = self.columns[term], self.effects[term]
        span = range(columns.start, columns.stop)
        sample = np.empty((effects.stop - effects.start) // len(span), np.int64)
        sample[(self.index[columns.start] - effects.start) // len(span)] = np.arange(
            self.index.shape[1]
        )
        blocks = [[matrix[self.slot(k, m)[sample]] for m in span] for k in span]
        return np.array(blocks).transpose(2, 0, 1)

    def times(self, entries: Floats, effects: Floats) -> Floats:
        """A times each row of ``effects``."""
        product = np.zeros((len(effects), entries.shape[1]))
        _gather(self.index, entries, effects, product)
        return product

    def transposed_times(self, entries: Floats, values: Floats) -> Floats:
        """Aᵀ times each row of ``values``."""
        product = np.zeros((len(values), self.size))
        if isinstance(values, Tall):
            # The map is applied to the stored columns' totals, so no whitened row is formed.
            def total(j: int) -> Floats:
                column = values.stored.arrays[j]
                column = column if values.center is None else column - values.center[j]
                return self.transposed_times(entries, column[None])[0]

            product = values.transform.T @ shared(total, range(len(values.transform)))
            if values.center is not None:
                ones = self.transposed_times(entries, np.ones((1, entries.shape[1])))
                product += values.level[:, None] * ones
        else:
            scatter(self.index, entries, values, product)
        return product

    def subtract_times(self, entries: Floats, by_effect: Floats, rows: slice, out: Floats) -> None:
        """From ``out``, take these rows of A times each column of ``by_effect``."""
        _subtract(self.index, entries, by_effect, rows.start, out)

    def factor(
        self, entries: Floats, weights: Floats, precision: Floats
    ) -> SparseCholesky | IterativeFactor:
        """The factor of AᵀWA + Q, for diagonal W and Q."""
        values = np.zeros(self.pattern.entries)
        values[self.pattern.diagonal] = precision
        _assemble(self.slots, entries, weights, values)
        if self.iterative:
            return IterativeFactor(self.iterative, values)
        return SparseCholesky(self.pattern, values)

    def spread(self, entries: Floats, matrix: Floats) -> tuple[Floats, Floats]:
        """G aᵢ at the effects of row i, and aᵢᵀG aᵢ, for a symmetric G stored on the pattern."""
        product, forms = np.zeros(entries.shape), np.zeros(entries.shape[1])
        _spread(self.slots, entries, matrix, product, forms)
        return product, forms

    def add_products(self, rows: Floats, effects: Floats, out: Floats) -> None:
        """Add to each entry of ``out`` its row's value times its effect's."""
        _add_products(self.index, rows, effects, out)


def _slices(sizes: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


@jit
def _gather(index: Positions, entries: Floats, effects: Floats, out: Floats) -> None:
    for c in range(len(effects)):
        for k in range(len(index)):
            for i in range(index.shape[1]):
                out[c, i] += entries[k, i] * effects[c, index[k, i]]


@jit
def _subtract(
    index: Positions, entries: Floats, by_effect: Floats, first: int, out: Floats
) -> None:
    for k in range(len(index)):
        places, own = index[k, first:], entries[k, first:]
        for i in range(len(out)):
            row, effects = out[i], by_effect[places[i]]
            for c in range(len(row)):
                row[c] -= own[i] * effects[c]


@jit
def scatter(index: Positions, entries: Floats, values: Floats, out: Floats) -> None:
    """Add ``entries[k, i] * values[c, i]`` to ``out[c, index[k, i]]``."""
    for c in range(len(values)):
        for k in range(len(index)):
            for i in range(index.shape[1]):
                out[c, index[k, i]] += entries[k, i] * values[c, i]


@jit
def _assemble(slots: Positions, entries: Floats, weights: Floats, values: Floats) -> None:
    pair = 0
    for k in range(len(entries)):
        for m in range(k, len(entries)):
            for i in range(len(weights)):
                values[slots[pair, i]] += weights[i] * entries[k, i] * entries[m, i]
            pair += 1


@jit
def _spread(slots: Positions, entries: Floats, matrix: Floats, out: Floats, forms: Floats) -> None:
    pair = 0
    for k in range(len(entries)):
        for m in range(k, len(entries)):
            for i in range(entries.shape[1]):
                value = matrix[slots[pair, i]]
                out[k, i] += value * entries[m, i]
                if m != k:
                    out[m, i] += value * entries[k, i]
            pair += 1
        for i in range(len(forms)):
            forms[i] += out[k, i] * entries[k, i]


@jit
def _add_products(index: Positions, rows: Floats, effects: Floats, out: Floats) -> None:
    for k in range(len(index)):
        for i in range(len(rows)):
            out[k, i] += rows[i] * effects[index[k, i]]
