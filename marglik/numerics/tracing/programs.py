"""What can be computed of a term: its sum, and derivatives up to the fourth."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from marglik.numerics.arrays import Flags, Floats, Integers
from marglik.numerics.tracing.graph import Graph, Node
from marglik.numerics.tracing.tape import CHUNK, Output, Tape, assemble, run
from marglik.numerics.tracing.terms import Links, Term, runs, stacked

type Pairs = tuple[tuple[int, int], ...]

_NONE = np.zeros((1, 0))


@lru_cache(maxsize=256)
def _curvature(nodes: tuple[Node, ...], root: int, leaves: frozenset[int]) -> tuple[Pairs, bool]:
    """The pairs of these leaves that have a second derivative, and whether all are constant."""
    graph = Graph(nodes)
    seconds = {
        (a, b): second
        for a, first in sorted(graph.gradient(root).items())
        for b, second in sorted(graph.gradient(first).items() if a in leaves else ())
        if b >= a and b in leaves
    }
    inputs = set(seconds.values())
    for place in range(len(graph.nodes) - 1, -1, -1):
        inputs.update(graph.nodes[place][1] if place in inputs else ())
    varies = any(graph.nodes[p][0] == "leaf" and graph.nodes[p][2] in leaves for p in inputs)
    return tuple(seconds), not varies


@lru_cache(maxsize=1024)
def _tape(
    nodes: tuple[Node, ...], root: int, alike: frozenset[tuple[str, int]], pairs: Pairs, job: str
) -> Tape:
    """The pairs have the slots after the leaves'."""
    graph = Graph(nodes)
    outputs: list[Output] = [("total", root, 0)]
    if job == "value":
        return assemble(graph, outputs, alike)
    first, leaves = graph.gradient(root), sum(node[0] == "leaf" for node in nodes)
    if job == "rows":
        stored = [root, *(first.get(leaf, graph.zero) for leaf in range(leaves))]
        return assemble(graph, [("store", node, row) for row, node in enumerate(stored)], alike)
    if job in ("expand", "determinant"):
        rows = {a: graph.gradient(first[a]) for a in dict(pairs)}
        seconds = {slot: rows[a][b] for slot, (a, b) in enumerate(pairs, leaves)}
        outputs += [("entry", second, slot) for slot, second in seconds.items()]
    if job == "determinant" or job.startswith("bend"):
        for _ in range(1 if job == "determinant" else int(job[-1])):
            parts = seconds if job == "determinant" else first
            weighted = (graph("scale", graph.node("given", (), s), n) for s, n in parts.items())
            first, outputs = graph.gradient(graph.total(weighted)), []
    return assemble(graph, outputs + [("slope", node, leaf) for leaf, node in first.items()], alike)


class Program:
    """A term, ready to run; ``entries`` say where the second derivatives of ``pairs`` go."""

    def __init__(self, term: Term, pairs: Pairs = (), entries: Sequence[Links] = ()) -> None:
        self.term, self.pairs = term, pairs
        slots = [*term.leaves, *entries]
        links, lengths = stacked(slots), [len(slot.counts) for slot in slots]
        self._data = (
            term.columns,
            np.cumsum([0, *lengths]),
            np.concatenate([[0], np.cumsum(links.counts)]),
            links.targets.astype(np.uint32),
            links.factors,
        )
        constant = np.flatnonzero((term.columns == term.columns[:, :1]).all(axis=1)).tolist()
        single = [("slot", slot) for slot, length in enumerate(lengths) if length == 1]
        self._alike = frozenset([*single, *(("column", j) for j in constant)])
        self._tapes: dict[str, Tape] = {}

    def add(
        self,
        job: str,
        points: Floats,
        totals: Floats = _NONE[0],
        slopes: Floats = _NONE,
        entries: Floats = _NONE,
        given: Floats = _NONE,
    ) -> None:
        """Add the term's part to each row of the outputs that the job has.

        The jobs: ``value``; ``slopes``; ``expand``, with the Hessian's entries too; ``bend1`` to
        ``bend3``, the gradient of that derivative along ``given``; ``determinant``, the gradient of
        the Hessian's entries weighted by ``given``; and ``rows``.
        """
        if (tape := self._tapes.get(job)) is None:
            term = self.term
            tape = self._tapes[job] = _tape(term.nodes, term.root, self._alike, self.pairs, job)
        work = np.empty((tape.registers, CHUNK))
        run(tape.code, tape.numbers, *self._data, points, given, totals, slopes, entries, work)

    def jacobian(self, point: Floats) -> tuple[Floats, Any]:
        """Each row's value, and the sparse matrix of its derivatives."""
        values, slopes = self.rows(point)
        which, rows, targets, factors = self._layout
        order, counts = np.argsort(rows, kind="stable"), np.bincount(rows, minlength=len(values))
        links = Links(counts, targets[order], (slopes[which, rows] * factors)[order])
        (matrix := links.matrix(len(point))).sum_duplicates()
        return values, matrix

    def pulled_back(self, slopes: Floats, weights: Floats, size: int) -> Floats:
        """The gradient of the rows' weighted sum, from the slopes that ``rows`` gives."""
        which, rows, targets, factors = self._layout
        return np.bincount(targets, slopes[which, rows] * factors * weights[rows], size)

    def rows(self, point: Floats) -> tuple[Floats, Floats]:
        """Each row's value, and its derivative in each leaf."""
        table = np.empty((1 + len(self.term.leaves), self.term.columns.shape[1]))
        self.add("rows", point[None], entries=table.reshape(1, -1))
        return table[0], table[1:]

    @cached_property
    def _layout(self) -> tuple[Integers, Integers, Integers, Floats]:
        count = self.term.columns.shape[1]
        links = stacked([_spread(leaf, count) for leaf in self.term.leaves])
        return *np.divmod(links.owners, count), links.targets, links.factors


def _spread(leaf: Links, count: int) -> Links:
    """A leaf with a row for each of the term's."""
    times = count // len(leaf.counts)
    return Links(
        np.tile(leaf.counts, times), np.tile(leaf.targets, times), np.tile(leaf.factors, times)
    )


def second_derivatives(
    term: Term, chosen: Flags
) -> tuple[Pairs, bool, list[tuple[Integers, Integers, Integers, Floats]]]:
    """The Hessian's structure in the ``chosen`` coordinates.

    Returns the pairs of leaves, whether the term is quadratic in those coordinates, and for each
    pair the count of entries in every row, with their two coordinates and factors. Of two entries
    that mirror each other one is listed.
    """
    within = {}
    for slot, leaf in enumerate(term.leaves):
        if (kept := chosen[leaf.targets]).any():
            counts = np.bincount(leaf.owners[kept], minlength=len(leaf.counts))
            within[slot] = Links(counts, leaf.targets[kept], leaf.factors[kept])
    pairs, quadratic = _curvature(term.nodes, term.root, frozenset(within))
    products = []
    for a, b in pairs:
        count = max(len(within[a].counts), len(within[b].counts))
        left, right = _spread(within[a], count), _spread(within[b], count)
        owners, ends = left.owners, np.cumsum(right.counts)
        starts = np.arange(len(owners)) if a == b else (ends - right.counts)[owners]
        partners = ends[owners] - starts
        first, second = np.repeat(np.arange(len(owners)), partners), runs(starts, partners)
        i, j = left.targets[first], right.targets[second]
        factors = left.factors[first] * right.factors[second]
        factors[(i == j) & ((a != b) | (first != second))] *= 2
        products.append((np.bincount(owners[first], minlength=count), i, j, factors))
    return pairs, quadratic, products
