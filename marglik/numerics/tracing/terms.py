"""From a traced sum to its terms: one small graph each, applied to many rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from marglik.errors import InputError
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.tracing.arrays import Traced
from marglik.numerics.tracing.graph import Graph, Node

MAX_LEAVES = 100
MAX_NODES = 20_000
_TOO_TANGLED = (
    f"One term of the density joins more than {MAX_LEAVES} quantities or {MAX_NODES:,} operations, "
    "as a function of a long sum or a long recursion does. Write the density as a sum of terms "
    "that each involve a few; make the states of a recursion its random effects."
)

# An array at some flat positions, and whether it multiplies or divides.
type Factor = tuple[Traced, Integers, str]
type Opaque = tuple[Callable[[Floats], tuple[float, Floats]], Traced, float]


@dataclass(frozen=True, eq=False)
class Links:
    """Rows of a sparse matrix: row i has ``counts[i]`` entries, in turn."""

    counts: Integers
    targets: Integers
    factors: Floats

    @property
    def owners(self) -> Integers:
        """The row of each entry."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def matrix(self, width: int) -> Any:
        """As SciPy holds it."""
        ends = np.concatenate([[0], np.cumsum(self.counts)])
        return sparse.csr_array((self.factors, self.targets, ends), (len(self.counts), width))


def rows_of(matrix: Any, rows: Integers) -> Links:
    """Some rows of a compressed sparse matrix."""
    starts = matrix.indptr[rows]
    counts = matrix.indptr[rows + 1] - starts
    at = runs(starts, counts)
    return Links(counts, matrix.indices[at], matrix.data[at])


def runs(starts: Integers, counts: Integers) -> Integers:
    """The ranges of these starts and lengths, end to end."""
    ends = np.cumsum(counts)
    return np.arange(ends[-1] if len(ends) else 0) + np.repeat(starts - ends + counts, counts)


def stacked(parts: Sequence[Links]) -> Links:
    """One block of rows after another."""
    empty = Links(np.zeros(0, int), np.zeros(0, int), np.zeros(0))
    fields = zip(*((p.counts, p.targets, p.factors) for p in (empty, *parts)), strict=True)
    return Links(*map(np.concatenate, fields))


@dataclass(frozen=True, eq=False)
class Term:
    """A graph of constant columns and of leaves, which are linear in the point.

    A leaf that is the same in every row has only one.
    """

    nodes: tuple[Node, ...]
    root: int
    columns: Floats
    leaves: tuple[Links, ...]


class _Lowering:
    """The graph of a traced array's entries at some positions."""

    def __init__(self, positions: Integers) -> None:
        self.graph, self.count = Graph(), len(positions)
        self.columns: list[Floats] = []
        self.leaves: list[tuple[Any, Integers]] = []
        self._done: dict[tuple[int, bytes], int] = {}

    def column(self, values: Floats) -> int:
        self.columns.append(values)
        return self.graph.node("column", (), len(self.columns) - 1)

    def __call__(self, array: Traced, at: Integers) -> int:
        if array.operation == "take":
            array, at = array.parts[0], array.detail[at]
        if (key := (id(array), at.tobytes())) not in self._done:
            self._done[key] = self._lowered(array, at)
        if len(self.leaves) > MAX_LEAVES or len(self.graph.nodes) > MAX_NODES:
            raise InputError(_TOO_TANGLED)
        return self._done[key]

    def _lowered(self, array: Traced, at: Integers) -> int:
        graph, operation = self.graph, array.operation
        if operation == "constant":
            return self.column(array.detail[at])
        # Merging scalars, as a Python loop makes them, would take longer than it saves.
        if array.linear and (array.size > 1 or operation in ("point", "map")):
            matrix, offset = array.affine
            self.leaves.append((matrix, at))
            leaf = graph.node("leaf", (), len(self.leaves) - 1)
            return graph("add", leaf, self.column(offset[at])) if offset.any() else leaf
        if operation == "map":
            return graph.total(self._written_out(array, at))
        if operation == "opaque":
            raise InputError("A log determinant may only be added to the density.")
        parts = tuple(self(part, at) for part in array.parts)
        if operation == "literal_power":
            return graph("power", parts[0], graph.number(array.detail))
        if operation == "routine":
            return graph.routine(array.detail, parts, (0, 0))
        return graph(operation, *parts)

    def _written_out(self, array: Traced, at: Integers) -> Iterator[int]:
        """The kth addend of every row, for each k; rows that have fewer get a factor of zero."""
        starts = array.detail.indptr[at]
        counts = array.detail.indptr[at + 1] - starts
        for k in range(counts.max(initial=0)):
            entries = np.minimum(
                starts + np.minimum(k, np.maximum(counts - 1, 0)), array.detail.nnz - 1
            )
            factor = self.column(np.where(k < counts, array.detail.data[entries], 0.0))
            yield self.graph("scale", factor, self(array.parts[0], array.detail.indices[entries]))


def _addends(
    total: Traced, opaque: list[Opaque]
) -> Iterator[tuple[Traced, Integers, Floats, tuple[Factor, ...]]]:
    """Arrays, positions, weights and factors whose products add up to ``total``."""
    waiting: list[Any] = [(total, np.zeros(1, int), np.ones(1), ())]
    while waiting:
        array, at, weights, factors = waiting.pop()
        operation, parts = array.operation, array.parts
        if not weights.all():
            kept = weights != 0
            at, weights = at[kept], weights[kept]
            factors = tuple((factor, where[kept], how) for factor, where, how in factors)
        if not len(at):
            continue
        if operation == "opaque" and not factors:
            opaque.append((array.detail, parts[0], float(weights.sum())))
        elif not array.is_long:
            yield array, at, weights, factors
        elif operation == "take":
            waiting.append((parts[0], array.detail[at], weights, factors))
        elif operation == "map":
            links = rows_of(array.detail, at)
            owners = links.owners
            factors = tuple((factor, where[owners], how) for factor, where, how in factors)
            waiting.append((parts[0], links.targets, weights[owners] * links.factors, factors))
        elif operation in ("add", "subtract", "negative"):
            waiting += [(part, at, weights, factors) for part in parts[:-1]]
            waiting.append((parts[-1], at, weights if operation == "add" else -weights, factors))
        elif operation in ("multiply", "divide") and (
            not parts[1].is_long or (operation == "multiply" and not parts[0].is_long)
        ):
            long, other = parts if parts[0].is_long else parts[::-1]
            if other.operation == "constant":
                weights = getattr(np, operation)(weights, other.detail[at])
            else:
                factors = (*factors, (other, at, operation))
            waiting.append((long, at, weights, factors))
        else:
            yield array, at, weights, factors


def _term(root: int, pieces: Sequence[_Lowering]) -> Term:
    """One term of pieces that have the same graph."""
    count = sum(piece.count for piece in pieces)
    columns = [np.concatenate(each) for each in zip(*(p.columns for p in pieces), strict=True)]
    leaves = []
    for each in zip(*(piece.leaves for piece in pieces), strict=True):
        matrix, at = each[0][0], np.concatenate([rows for _, rows in each])
        if any(other is not matrix for other, _ in each):
            leaves.append(stacked([rows_of(*leaf) for leaf in each]))
        else:
            leaves.append(rows_of(matrix, at[:1] if (at == at[0]).all() else at))
    table = np.array(columns).reshape(len(columns), count)
    return Term(tuple(pieces[0].graph.nodes), root, table, tuple(leaves))


def terms_of(total: Traced) -> tuple[list[Term], list[Opaque]]:
    """The terms of a traced number, and its opaque parts with their arguments and weights."""
    opaque: list[Opaque] = []
    alike: dict[tuple[int, tuple[Node, ...]], list[_Lowering]] = {}
    try:
        for array, at, weights, factors in _addends(total, opaque):
            lowering = _Lowering(at)
            root = lowering.graph("multiply", lowering(array, at), lowering.column(weights))
            for factor, where, how in factors:
                root = lowering.graph(how, root, lowering(factor, where))
            alike.setdefault((root, tuple(lowering.graph.nodes)), []).append(lowering)
    except RecursionError:
        raise InputError(_TOO_TANGLED) from None
    return [_term(root, pieces) for (root, _), pieces in alike.items()], opaque


def entries_of(array: Traced) -> Term:
    """The term whose rows are the entries of an array."""
    lowering = _Lowering(at := np.arange(array.size))
    try:
        return _term(lowering(array, at), [lowering])
    except RecursionError:
        raise InputError(_TOO_TANGLED) from None
