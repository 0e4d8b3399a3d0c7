"""Which terms are updated together, and the layout of each such block.

A block is a chain of nested grouping factors, with any others that are small enough to go in the
dense part beside the coefficients. So no block costs much more than a pass over the rows.
"""

from typing import NamedTuple

import numpy as np

from marglik.models.random_terms import Grouping
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.jit import lean
from marglik.numerics.nested_cholesky import Forest, locate
from marglik.numerics.tall import row_blocks
from marglik.samplers.mixed.density import Block
from marglik.samplers.mixed.rows import MixedRows
from marglik.samplers.mixed.target import MixedTarget

# Nanoseconds of factorising that any block may take, beside a multiple of the rows' cost.
_ALWAYS_AFFORDABLE = 2e4


class Group(NamedTuple):
    """A grouping factor and its terms, whose columns and effects are consecutive."""

    grouping: Grouping
    terms: list[int]
    width: int
    first: int

    @property
    def positions(self) -> Integers:
        """As (column, level)."""
        return self.first + np.arange(self.width * len(self.grouping)).reshape(self.width, -1)


class Plan(NamedTuple):
    """A block's groups: the nested ones, deepest first, and the dense ones."""

    chain: list[Group]
    dense: list[Group]
    coefs: int

    @property
    def cost(self) -> float:
        """Rough nanoseconds for one factorisation."""
        width = self.coefs + sum(group.width * len(group.grouping) for group in self.dense)
        cost = 500 + 0.05 * width**3 + 3.0 * width**2
        for group in reversed(self.chain):
            width += group.width
            cost += group.width * (len(group.grouping) + 40) * (6 + 0.5 * width + 0.07 * width**2)
        return cost


def groups_of(target: MixedTarget) -> list[Group]:
    """The grouping factors, those with most levels first."""
    found: dict[str, list[int]] = {}
    for t, term in enumerate(target.model.random):
        found.setdefault(term.grouping.name, []).append(t)
    table, terms = target.terms, target.model.random
    return [
        Group(terms[own[0]].grouping, own, int(table[own, 0].sum()), int(table[own[0], 4]))
        for own in found.values()
    ]


def plan_blocks(target: MixedTarget, budget: float | None = None) -> list[Plan]:
    """Blocks that cover every term between them; ``budget`` bounds each one's dense part."""
    groups, coefs = groups_of(target), target.basis.shape[1]
    if budget is None:
        budget = _ALWAYS_AFFORDABLE + (4.0 if target.exact else 0.7) * target.row_cost
    plans: list[Plan] = []
    left = set(range(len(groups)))
    while left:
        chain = [min(left)]
        for g in range(len(groups)):
            pairs = (sorted((g, other)) for other in chain)
            if g not in chain and all(
                groups[a].grouping.within(groups[b].grouping) for a, b in pairs
            ):
                chain.append(g)
        plan = bare = Plan([groups[g] for g in sorted(chain)], [], coefs)
        left -= set(chain)
        for g in sorted(set(range(len(groups))) - set(chain), reverse=True):
            larger = plan._replace(dense=[groups[g], *plan.dense])
            if larger.cost - bare.cost <= budget:
                plan, left = larger, left - {g}
        plans.append(plan)
    return plans or [Plan([], [], coefs)]


def lay_out(plan: Plan, size: int) -> Block:
    """A block of a vector of ``size`` unknowns, as yet with no stand-in."""
    parts = [group.positions.ravel() for group in plan.dense]
    dense = np.concatenate([*parts, np.arange(size - plan.coefs, size)])
    diagonal, stride, column = np.zeros((3, size), np.int64)
    tiers, above = [], [np.zeros(0, np.int64)]
    start = upper_start = 0
    upper = total = sum(group.width for group in plan.chain)
    for depth, group in enumerate(plan.chain):
        own, count, at = group.width, len(group.grouping), group.positions
        columns = np.arange(own)[:, None]
        width, column[at] = upper + len(dense), total - upper + columns
        upper -= own
        diagonal[at], stride[at] = start + columns * (width + 1) * count + np.arange(count), count
        tiers.append((own, upper, count, group.first, start, upper_start))
        for ancestor in plan.chain[depth + 1 :]:
            parent = np.empty(count, np.int64)
            parent[group.grouping.codes] = ancestor.grouping.codes
            above.append(ancestor.positions[:, parent].ravel())
        start, upper_start = start + own * width * count, upper_start + upper * count
    order = np.arange(len(dense))
    diagonal[dense], stride[dense] = start + order * (len(dense) + 1), len(dense)
    column[dense] = total + order
    table = np.array(tiers, np.int64).reshape(-1, 6)
    forest = Forest(table, np.concatenate(above).astype(np.uint32), dense, diagonal, stride, column)
    terms = np.array([t for group in plan.chain + plan.dense for t in group.terms], np.int64)
    positions = np.concatenate([*(group.positions.ravel() for group in plan.chain), dense])
    gram, coef_law = np.zeros(start + len(dense) ** 2), np.zeros((plan.coefs + 1, plan.coefs))
    return Block(forest, terms, positions, gram, coef_law)


def with_stand_in(target: MixedTarget, block: Block, weights: Floats, coef_law: Floats) -> Block:
    """The block whose stand-in has these weights for the rows, and this law for β."""
    rows, gram = target.compiled.rows, np.zeros(len(block.gram))
    columns = [
        k for width, _, first in target.terms[block.terms, :3] for k in range(first, first + width)
    ]
    _add_effects(rows, block.forest, np.array(columns, np.int64), weights, gram)
    dense, coefs = len(block.forest.dense), len(rows.x)
    corner = gram[len(gram) - dense**2 :].reshape(dense, dense)[dense - coefs :, dense - coefs :]
    for at in row_blocks(len(weights), coefs):
        corner += (rows.x[:, at] * weights[at]) @ rows.x[:, at].T
    return block._replace(gram=gram, coef_law=coef_law)


@lean
def _add_effects(
    rows: MixedRows, forest: Forest, columns: Integers, weights: Floats, gram: Floats
) -> None:
    first_coef = len(forest.diagonal) - len(rows.x)
    for a in range(len(columns)):
        z, index = rows.z[columns[a]], rows.places[columns[a]]
        for b in columns[a:]:
            for i in range(len(weights)):
                gram[locate(forest, index[i], rows.places[b, i])] += (
                    weights[i] * z[i] * rows.z[b, i]
                )
        for j in range(len(rows.x)):
            for i in range(len(weights)):
                gram[locate(forest, index[i], first_coef + j)] += weights[i] * z[i] * rows.x[j, i]
