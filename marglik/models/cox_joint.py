"""Cox's partial likelihood of a linear predictor, plus a traced density of its effects.

With the baseline profiled out, minus the Hessian is A - UᵀU. A is as sparse as a Poisson model's,
and U has a row for each step: the mean of the design over its risk set.
"""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import blas

from marglik.errors import InputError
from marglik.models.joint import Block, Expansion, Joint
from marglik.models.risk_sets import Hazards, RiskSets
from marglik.models.traced_joint import TracedJoint
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.downdated import DenseFactor, DowndatedFactor
from marglik.numerics.sparse_symmetric import Symmetric, SymmetricFactor

#: Past this many multiplications in UᵀU, a midpoint rule over the event times stands in for it.
EXACT_WORK = 1e8
_MISFIT = 0.05
_MOST_CELLS = 200_000_000


class CoxJoint(Joint):
    """``matrix @ point + offset`` is the predictor."""

    def __init__(
        self,
        sets: RiskSets,
        matrix: Any,
        offset: Floats,
        effects: TracedJoint,
    ) -> None:
        self.sets, self.effects = sets, effects
        self.size, self.offset = effects.size, offset[:, None] - offset.mean()
        self.cost = effects.cost + 3e4 + 20.0 * len(offset) + 2.0 * matrix.nnz
        matrix = sparse.csr_array(matrix)
        is_full = np.bincount(matrix.indices, minlength=self.size) > len(offset) / 4
        #: The coordinates that enter most rows, their centred columns, and the other columns.
        self.full = np.flatnonzero(is_full)
        self.dense = matrix[:, self.full].toarray()
        self.dense -= self.dense.mean(axis=0)
        self.thin = matrix.copy()
        self.thin.data[is_full[matrix.indices]] = 0.0
        self.thin.eliminate_zeros()
        self.by_column, self._thin_by_column = matrix.T, self.thin.T
        self._blocks: dict[bytes, CoxBlock] = {}
        self._last: tuple[bytes, Hazards] | None = None

    def moved(self, directions: Floats) -> Floats:
        """The change in the predictor, a column for each row given."""
        return self.dense @ directions.T[self.full] + self.thin @ directions.T

    def pulled(self, slopes: Floats) -> Floats:
        """The transpose of ``moved``."""
        out = self._thin_by_column @ slopes
        out[self.full] = self.dense.T @ slopes
        return out.T

    def hazards(self, point: Floats) -> Hazards:
        """The terms at one point; a criterion asks for those of its peak several times."""
        if (last := self._last) is None or last[0] != point.tobytes():
            last = point.tobytes(), Hazards(self.sets, self.moved(point[None]) + self.offset)
            self._last = last
        return last[1]

    def log_density(self, points: Floats) -> Floats:
        found = Hazards(self.sets, self.moved(points) + self.offset)
        return found.value + self.effects.log_density(points)

    def slopes(self, points: Floats) -> tuple[Floats, Floats]:
        found = Hazards(self.sets, self.moved(points) + self.offset)
        values, gradients = self.effects.slopes(points)
        return found.value + values, self.scores(found) + gradients

    def scores(self, found: Hazards) -> Floats:
        """The gradients of the partial likelihood."""
        return self.pulled(self.sets.events[:, None] - found.expected)

    def bend(self, point: Floats, directions: Floats, order: int = 1) -> Floats:
        if order != 1:
            raise NotImplementedError("Higher derivatives take the baseline as known: held_bends.")
        bent = self.hazards(point).bent(self.moved(directions))
        return self.effects.bend(point, directions) - self.pulled(bent)

    def held_bends(self, point: Floats, intercepts: Integers) -> list[Floats]:
        """Derivatives 2 to 4 of h in each of one term's intercepts, at a fixed baseline."""
        ones, expected = np.zeros((1, self.size)), self.hazards(point).expected[:, 0]
        ones[0, intercepts] = 1.0
        own = (self.by_column @ expected)[intercepts]
        return [self.effects.bend(point, ones, k)[0, intercepts] - own for k in (1, 2, 3)]

    def block(self, chosen: Integers) -> "CoxBlock":
        if (key := chosen.tobytes()) not in self._blocks:
            self._blocks = dict([*self._blocks.items()][-3:]) | {key: CoxBlock(self, chosen)}
        return self._blocks[key]


class CoxBlock(Block):
    """A is a list of entries: the effects' own, those between thin columns, and the dense ones'.

    Once its thinned steps prove too few, it hands its work to a ``finer`` block for good.
    """

    def __init__(self, joint: CoxJoint, chosen: Integers, fewest: int = 0) -> None:
        self.finer: CoxBlock | None = None
        self.joint, self.chosen, self.traced = joint, chosen, joint.effects.block(chosen)
        size, is_chosen = len(chosen), np.isin(joint.full, chosen)
        self.full, self.dense = (
            chosen.searchsorted(joint.full[is_chosen]),
            joint.dense[:, is_chosen],
        )
        self.thin = joint.thin[:, chosen].sorted_indices()
        most = max(EXACT_WORK / size**2, (EXACT_WORK / size) ** 0.5)
        most = most if most >= len(joint.sets.time) else most / 2
        self.sets = (
            joint.sets.thinned(max(int(most), fewest), self.thin != 0)
            if self.thin.nnz
            else joint.sets
        )
        if len(self.sets.time) * size > _MOST_CELLS:
            raise InputError(
                f"{size:,} coefficients and effects are too many for {len(self.sets.time):,} risk "
                "sets in separate strata. Use fewer strata, or a random effect in their place."
            )
        self._slots, first = np.unique(self.traced.layout.slots, return_index=True)
        self._thin_by_column, self._means = self.thin.T, _by_row(self.sets.changes.T, self.thin)
        products = _by_row(self.thin, self.thin)
        places, products.indices = np.unique(products.indices, return_inverse=True)
        self._pairs = sparse.csr_array(
            (products.data, products.indices, products.indptr), (products.shape[0], len(places))
        )
        self._pairs_by_column, self._means_by_column = self._pairs.T, self._means.T
        ends = np.divmod(places, size)
        border = np.repeat(np.arange(size), len(self.full)), np.tile(self.full, size)
        parts = [[end[first] for end in self.traced.links], ends, border]
        one, other = (np.concatenate([part[side] for part in parts]) for side in (0, 1))
        self.rows, self.columns = np.minimum(one, other), np.maximum(one, other)
        self._cuts = len(first), len(first) + len(places)
        # An entry off the diagonal that is listed with its mirror counts half each time.
        is_twice = one != other
        is_twice[: len(first)] = False
        is_twice[self._cuts[1] :] &= np.isin(border[0], self.full)
        self._shares = np.where(is_twice, 0.5, 1.0)
        self.is_dense = size <= max(1.5 * len(self.sets.time), 120)
        self.layout = None if self.is_dense else Symmetric(size, self.rows, self.columns)

    def expand(self, point: Floats) -> Expansion:
        found, (value, gradient, own) = self.joint.hazards(point), self.traced.entries(point)
        gradient = gradient + self.joint.scores(found)[0]
        factor = partial(self._factor, point, found, own[self._slots])
        return Expansion(float(found.value[0]) + value, gradient, factor)

    def _mean_design(self, found: Hazards) -> tuple[Floats, Floats]:
        """U, and its rows' divisors."""
        sets, size = self.sets, len(self.chosen)
        totals = found.totals if sets is self.joint.sets else sets.sums(found.risks)
        changes = (self._means_by_column @ found.risks[:, 0]).reshape(-1, size)
        changes[:, self.full] = sets.changes @ (found.risks * self.dense)
        scales = np.sqrt(sets.counts)[:, None] / totals
        sums = sets.accumulated(changes)
        sums *= scales
        return sums, scales

    def _factor(self, point: Floats, found: Hazards, own: Floats, ridge: float) -> Any:
        if self.finer is not None:
            return self.finer._factor(point, found, own, ridge)
        steps, size = 4 * len(self.sets.time), len(self.chosen)
        if ridge or self.sets is self.joint.sets or steps * size > _MOST_CELLS // 4:
            return self._own_factor(point, found, own, ridge)
        # h is concave, so an indefinite stand-in is wrong. Its weak spot is the frailties' level.
        with suppress(np.linalg.LinAlgError):
            factor, level = self._own_factor(point, found, own, ridge), np.ones((1, size))
            level[:, self.full] = 0.0
            pull = self._times(point, level)
            if (
                not abs((factor.rough_solve(pull) * pull).sum() / (level * pull).sum() - 1)
                > _MISFIT
            ):
                return factor
        self.finer = CoxBlock(self.joint, self.chosen, steps)
        return self.finer._factor(point, found, own, ridge)

    def _own_factor(self, point: Floats, found: Hazards, own: Floats, ridge: float) -> Any:
        size, weighted = len(self.chosen), found.expected * self.dense
        border = self._thin_by_column @ weighted
        border[self.full] = self.dense.T @ weighted
        pairs = self._pairs_by_column @ found.expected[:, 0]
        entries = np.concatenate([own, pairs, border.ravel()]) * self._shares
        if ridge:
            entries += ridge * np.abs(entries) * (self.rows == self.columns)
        lost = self._mean_design(found)[0]
        if self.layout is None:
            whole = np.bincount(self.columns * size + self.rows, entries, size**2).reshape(size, -1)
            return DenseFactor(blas.dsyrk(-1.0, lost.T, 1.0, whole.T, overwrite_c=1))
        values = np.bincount(self.layout.slots, entries, self.layout.pattern.entries)
        exact = None if ridge or self.sets is self.joint.sets else partial(self._times, point)
        return DowndatedFactor(SymmetricFactor(self.layout, values), lost, exact)

    def _times(self, point: Floats, vectors: Floats) -> Floats:
        directions = np.zeros((len(vectors), len(point)))
        directions[:, self.chosen] = vectors
        return -self.joint.bend(point, directions)[:, self.chosen]

    def determinant_slope(self, point: Floats, factor: Any) -> Floats:
        """tr(D⁻¹ dA) - 2 tr(D⁻¹ Uᵀ dU), in reverse."""
        if self.finer is not None:  # The factor may be from before that.
            return self.finer.determinant_slope(point, self.expand(point).factor(0.0))
        found, sets, size = self.joint.hazards(point), self.sets, len(self.chosen)
        lost, scales = self._mean_design(found)
        twice = 2.0 - (self.rows == self.columns)
        if self.layout is None:
            solved, rates = factor.solve(lost), twice * factor.inverse_at(self.rows, self.columns)
        else:
            solved, rates = (
                factor.solve_lost(),
                factor.whole.determinant_slopes()[self.layout.slots],
            )
            rates += twice * self._products(factor.whole.solve(lost), solved)
        own, pairs, border = np.split(rates * self._shares, self._cuts)
        border = border.reshape(size, -1)
        across = self.thin @ border + self.dense @ border[self.full]
        leverages = self._pairs @ pairs + (across * self.dense).sum(axis=1)
        centres = (
            np.einsum("ij,ij->i", solved, lost)[:, None] * scales / sets.counts[:, None] ** 0.5
        )
        solved *= scales
        pulls = (self._means @ sets.exposure(solved).ravel())[:, None] - sets.spread(centres)
        pulls += (sets.spread(solved[:, self.full]) * self.dense).sum(axis=1, keepdims=True)
        slopes = found.bent(leverages[:, None]) - 2 * found.risks * pulls
        weights = np.zeros(self.traced.layout.pattern.entries)
        weights[self._slots] = own
        return self.joint.pulled(slopes)[0] + self.traced.entry_slope(point, weights)

    def _products(self, left: Floats, right: Floats) -> Floats:
        """The listed entries of leftᵀ right."""
        rows, columns = self.rows[: self._cuts[1]], self.columns[: self._cuts[1]]
        out, off = np.einsum("ij,ij->j", left, right)[rows], rows != columns
        out[off] = sum(a[rows[off]] * b[columns[off]] for a, b in zip(left, right, strict=True))
        return np.append(out, left.T @ right[:, self.full])


def _by_row(left: Any, right: Any) -> Any:
    """The Kronecker product of each row of one compressed matrix with that of another."""
    widths, counts = np.diff(right.indptr), np.diff(left.indptr) * np.diff(right.indptr)
    ends, row = np.append(0, counts.cumsum()), np.repeat(np.arange(len(counts)), counts)
    i, j = np.divmod(np.arange(ends[-1]) - ends[row], widths[row])
    i, j = i + left.indptr[row], j + right.indptr[row]
    places = left.indices[i].astype(np.int64) * right.shape[1] + right.indices[j]
    shape = len(counts), left.shape[1] * right.shape[1]
    return sparse.csr_array((left.data[i] * right.data[j], places, ends), shape)
