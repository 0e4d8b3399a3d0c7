"""A joint density whose derivatives come from tracing the NumPy code that computes it."""

from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from marglik.errors import InputError
from marglik.models.joint import Block, Expansion, Joint
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.sparse_symmetric import Symmetric, SymmetricFactor
from marglik.numerics.tracing.arrays import Traced
from marglik.numerics.tracing.programs import Program, second_derivatives
from marglik.numerics.tracing.terms import Links, entries_of, terms_of


class TracedJoint(Joint):
    """The traced number ``total``, a function of a point of this size."""

    def __init__(self, total: Traced, size: int) -> None:
        terms, opaque = terms_of(total)
        self.size, self.programs = size, [Program(term) for term in terms]
        self.opaque = [(f, Program(entries_of(given)), weight) for f, given, weight in opaque]
        self.cost = 1e4 + sum(3e3 + 2.0 * len(t.nodes) * t.columns.shape[1] for t in terms)
        self._blocks: dict[bytes, TracedBlock] = {}

    def log_density(self, points: Floats) -> Floats:
        return self.summed("value", self.programs, points)[0]

    def slopes(self, points: Floats) -> tuple[Floats, Floats]:
        return self.summed("slopes", self.programs, points)[:2]

    def bend(self, point: Floats, directions: Floats, order: int = 1) -> Floats:
        points, out = np.tile(point, (len(directions), 1)), np.zeros(directions.shape)
        for program in self.programs:
            program.add(f"bend{order}", points, slopes=out, given=np.ascontiguousarray(directions))
        return out

    def block(self, chosen: Integers) -> "TracedBlock":
        if (key := chosen.tobytes()) not in self._blocks:
            self._blocks = dict([*self._blocks.items()][-3:]) | {key: TracedBlock(self, chosen)}
        return self._blocks[key]

    def summed(
        self, job: str, programs: list[Program], points: Floats, entries: int = 0
    ) -> tuple[Floats, Floats, Floats]:
        """The values, slopes and entries of the Hessian that a job gives at each point."""
        points, count = np.ascontiguousarray(points, float), len(points)
        width = 0 if job == "value" else self.size
        totals, slopes, matrix = (
            np.zeros(count),
            np.zeros((count, width)),
            np.zeros((count, entries)),
        )
        for program in programs:
            program.add(job, points, totals, slopes, matrix)
        for function, arguments, weight in self.opaque:
            for i, point in enumerate(points):
                given, rates = arguments.rows(point)
                value, gradient = function(given)
                totals[i] += weight * value
                if width:
                    slopes[i] += arguments.pulled_back(rates, weight * gradient, width)
        return totals, slopes, matrix


class TracedBlock(Block):
    """Every term's second derivatives go straight to their places in one sparse matrix."""

    def __init__(self, joint: TracedJoint, chosen: Integers) -> None:
        self.joint, self.chosen = joint, chosen
        is_chosen, rank = np.zeros(joint.size, bool), np.zeros(joint.size, int)
        is_chosen[chosen], rank[chosen] = True, np.arange(len(chosen))
        if any(is_chosen[leaf.targets].any() for _, p, _ in joint.opaque for leaf in p.term.leaves):
            raise InputError("The weights of a precision matrix cannot be declared random.")
        found = [second_derivatives(program.term, is_chosen) for program in joint.programs]
        products: list[Any] = [product for _, _, each in found for product in each]
        i, j = (np.concatenate([chosen[:0], *(p[side] for p in products)]) for side in (1, 2))
        #: The row and column of each of the layout's slots.
        self.links = rank[i], rank[j]
        self.layout = Symmetric(len(chosen), *self.links)
        self.quadratic = all(quadratic for _, quadratic, _ in found)
        self.independent = bool((i == j).all())
        slots = np.split(self.layout.slots, np.cumsum([len(p[1]) for p in products]))
        links = (Links(p[0], at, -p[3]) for p, at in zip(products, slots, strict=False))
        self.programs = [
            Program(program.term, pairs, list(islice(links, len(pairs)))) if pairs else program
            for program, (pairs, _, _) in zip(joint.programs, found, strict=True)
        ]

    def expand(self, point: Floats) -> Expansion:
        value, gradient, matrix = self.entries(point)
        return Expansion(value, gradient, partial(self._factor, matrix))

    def entries(self, point: Floats) -> tuple[float, Floats, Floats]:
        """h, its gradient, and D as the layout stores it."""
        count = self.layout.pattern.entries
        totals, slopes, matrix = self.joint.summed("expand", self.programs, point[None], count)
        return float(totals[0]), slopes[0], matrix[0]

    def _factor(self, matrix: Floats, ridge: float) -> SymmetricFactor:
        values = matrix.copy()
        if ridge:
            sizes = np.abs(values[self.layout.diagonal])
            values[self.layout.diagonal] += ridge * np.where(sizes > 0, sizes, 1.0)
        return SymmetricFactor(self.layout, values)

    def determinant_slope(self, point: Floats, factor: SymmetricFactor) -> Floats:
        return self.entry_slope(point, factor.determinant_slopes())

    def entry_slope(self, point: Floats, weights: Floats) -> Floats:
        """The gradient of a weighted sum of the stored entries of D."""
        out = np.zeros((1, len(point)))
        for program in self.programs:
            if program.pairs:
                program.add("determinant", point[None], slopes=out, given=weights[None])
        return out[0]
