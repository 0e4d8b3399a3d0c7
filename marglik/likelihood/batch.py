"""The adjusted profile of many small data sets at once, each with its own parameters.

A small fit spends its time in Python's calls. Side by side, the data sets form one block-diagonal
problem for the same sparse kernels, and share each call. The algebra is that of ``mode`` and
``adjusted``, for normal effects; arrays have the axes (..., data set, row or effect).
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from marglik.likelihood.conditional import full_loop, shape_loop
from marglik.likelihood.hlikelihood import HLikelihood, whiten
from marglik.likelihood.rotation import Rotation
from marglik.likelihood.structure import Structure
from marglik.models.families import Response
from marglik.numerics.arrays import Floats

# Past these sizes, measured, single fits are as fast.
_MOST_ROWS = 3000
_MOST_GAUSSIAN_CELLS = 8000
_MOST_CROSSED = 30
_MOST_STEPS = 40
_LONGEST_STEP = 4.0
_TOLERANCE = 1e-5


def suits_batches(h: HLikelihood) -> bool:
    """Whether the model is one that ``Batch`` knows, and small enough to gain by it."""
    is_plain = not h.conjugate and h.conditional.dispersion == h.model.family.dispersion
    is_plain &= h.conditional.quadratic or h.conditional.dispersion != "sigma"
    rows = len(h.model.rows)
    is_small = (
        rows <= _MOST_ROWS and h.conditional.quadratic * rows * len(h.x) <= _MOST_GAUSSIAN_CELLS
    )
    return is_plain and is_small and h.structure.pattern.dense <= _MOST_CROSSED and h.size <= 100


class _PerSet:
    def take(self, at: Any) -> Self:
        """Some of the data sets."""
        return type(self)(*(array[at] for array in vars(self).values()))


@dataclass(frozen=True, eq=False)
class Responses(_PerSet):
    """The family's compiled rows, as (data set, slot, row); a slot that is not needed weighs 0.

    ``shapes`` is (data set, y | trials | weight, row). ``leftover`` is the sum of squares that a
    rotation leaves out.
    """

    y: Floats
    trials: Floats
    weights: Floats
    shapes: Floats
    constant: Floats
    leftover: Floats


@dataclass(frozen=True, eq=False)
class Points(_PerSet):
    """Evaluations; the value is NaN where there was no mode to be found."""

    parameters: Floats
    u: Floats
    value: Floats
    gradient: Floats

    def put(self, at: Any, other: "Points") -> None:
        """Overwrite some of them."""
        for name, array in vars(self).items():
            array[at] = getattr(other, name)


class Batch:
    """``AdjustedProfile(h, joint, restricted)`` for other responses on the same design."""

    def __init__(self, h: HLikelihood, joint: bool = False, restricted: bool = False) -> None:
        self.h, self.joint, self.restricted = h, joint, restricted
        model, count = h.model, len(h.model.rows)
        self.x, self.offset = whiten(model.design).columns, model.design.offset
        self.z = np.vstack([np.empty((0, count)), *(whiten(t.design).columns for t in h.terms)])
        self.rotation, source = None, np.arange(count)
        if h.conditional.quadratic and model.dispersion is None and len(self.x) + len(self.z):
            self.rotation = rotation = Rotation(
                self.x, self.z, h.structure.index, model.response.weights
            )
            self.x, self.z, source = rotation.x, rotation.z, rotation.source
            self.offset = np.zeros(len(source))
        self.rows = len(source)
        self.structure = Structure(h.terms, source, self.rows, all_sparse=True)

    def responses(self, y: Floats) -> Responses:
        """Lay out the responses (data set, row)."""
        model, count = self.h.model, len(y)
        family, (_, trials, weights, _) = model.family, model.response
        if self.rotation is not None:
            rotated, leftover = self.rotation(y - model.design.offset)
            ones = np.ones((count, 1, self.rows))
            constant = np.full(count, self.h.conditional.constant)
            return Responses(
                rotated[:, None], ones, ones, np.zeros((count, 3, 0)), constant, leftover
            )
        stacked = Response(y.ravel(), np.tile(trials, count), np.tile(weights, count))
        source, *columns = family.rows(stacked)
        slot = np.arange(len(source)) - np.searchsorted(source, source)
        table = np.ones((3, count, slot.max() + 1, self.rows))
        table[2] = 0.0
        table[:, source // self.rows, slot, source % self.rows] = columns
        shapes = np.zeros((3, count, 0))
        if family.dispersion:
            shapes = np.reshape(family.shape_rows(stacked)[1:], (3, *y.shape))
        constant = family.data_term(stacked).reshape(y.shape).sum(axis=1)
        return Responses(
            table[0], table[1], table[2], shapes.swapaxes(0, 1), constant, np.zeros(count)
        )

    def __call__(self, data: Responses, parameters: Floats, u: Floats | None = None) -> Points:
        """Evaluate, searching for each mode from the effects ``u``."""
        u = np.zeros((len(parameters), self.structure.size)) if u is None else u
        return _Evaluation(self, data, parameters.copy()).run(u)


class _Evaluation:
    def __init__(self, batch: Batch, data: Responses, parameters: Floats) -> None:
        self.batch, self.h, self.data, self.parameters = batch, batch.h, data, parameters
        h, self.count = batch.h, len(parameters)
        self.structure = batch.structure.side_by_side(self.count)
        self.by_row, self.by_effect = (self.count, batch.rows), (self.count, batch.structure.size)
        roots = np.zeros((len(batch.z), self.count, len(batch.z)))
        roots[h.cell_columns, :, h.cell_rows] = parameters[:, h.roots].T
        self.entries = (roots @ batch.z).reshape(len(roots), math.prod(self.by_row))
        if h.model.dispersion is None:
            self.logs = np.repeat(parameters[:, h.spread].sum(axis=1), batch.rows).reshape(
                self.by_row
            )
        else:
            self.logs = parameters[:, h.spread] @ h.d + h.model.dispersion.offset
        self.lost = ~np.isfinite(parameters).all(axis=1)

    def times(self, effects: Floats) -> Floats:
        """A times (..., data set, effect)."""
        lead = effects.shape[:-2]
        flat = effects.reshape(math.prod(lead), self.structure.size)
        return self.structure.times(self.entries, flat).reshape(*lead, *self.by_row)

    def transposed_times(self, values: Floats) -> Floats:
        lead = values.shape[:-2]
        flat = values.reshape(math.prod(lead), self.entries.shape[1])
        return self.structure.transposed_times(self.entries, flat).reshape(*lead, *self.by_effect)

    def terms(self, eta: Floats) -> Floats:
        """The fields of ``RowTerms``, summed over each data row's slots."""
        family = self.h.model.family
        y, trials, weights = self.data.y, self.data.trials, self.data.weights
        slots, out = y.shape[1], np.empty((8 if family.dispersion else 5, y.size))
        given = (eta, self.logs) if slots == 1 else (np.tile(eta, slots), np.tile(self.logs, slots))
        eta, logs, y, trials, weights = (column.ravel() for column in (*given, y, trials, weights))
        full_loop(family)(eta, logs, y, trials, weights, out)
        split = out.reshape(len(out), self.count, slots, self.batch.rows)
        return sum((split[:, :, slot] for slot in range(1, slots)), split[:, :, 0])

    def curve(self, weights: Floats) -> None:
        """Factor I(β, u). Where that fails, a stand-in lets the other data sets go on."""
        x, sizes = self.batch.x, np.abs(weights).sum(axis=1)
        self.lost |= ~(sizes * np.square(self.parameters[:, self.h.roots]).sum(axis=1) < 1e13)
        if self.lost.any():
            weights = np.where(self.lost[:, None], 1.0, weights)
            self.entries.reshape(len(self.entries), *self.by_row)[:, self.lost] = 0.0
        self.bent = np.zeros(self.count, bool)
        try:
            self.factor = self.structure.factor(self.entries, weights.ravel(), np.ones(1))
        except np.linalg.LinAlgError:  # A beta-binomial row can curve upwards, away from the mode.
            self.bent, weights = (weights < 0).any(axis=1), np.abs(weights)
            self.factor = self.structure.factor(self.entries, weights.ravel(), np.ones(1))
        if self.batch.joint:
            weighted = x[:, None] * weights
            self.fitted = self.solved(self.transposed_times(weighted))
            self.rest = x[:, None] - self.times(self.fitted)
            information = ((self.rest * weights) @ x.T).swapaxes(0, 1)
            ridge = 1e-14 * np.trace(information, axis1=1, axis2=2) + 1e-300
            self.information = information + ridge[:, None, None] * np.eye(len(x))
            self.covariance = np.linalg.inv(self.information)

    def solved(self, sides: Floats) -> Floats:
        flat = sides.reshape(math.prod(sides.shape[:-2]), self.structure.size)
        return self.factor.solve(flat).reshape(sides.shape)

    def solve(self, for_rows: Floats, for_effects: Floats | float) -> tuple[Floats, ...]:
        """I⁻¹ times a gradient: the steps in u and β, the move in eta, and the gradient in u."""
        gradient = self.transposed_times(for_rows) + for_effects
        step, coef_step = self.solved(gradient), np.zeros((self.count, len(self.batch.x)))
        if not self.batch.joint:
            return step, coef_step, self.times(step), gradient
        left = for_rows @ self.batch.x.T - np.einsum("csj,sj->sc", self.fitted, gradient)
        coef_step = np.einsum("scd,sd->sc", self.covariance, left)
        step -= np.einsum("sc,csj->sj", coef_step, self.fitted)
        return step, coef_step, self.times(step) + coef_step @ self.batch.x, gradient

    def run(self, u: Floats) -> Points:
        batch, coef = self.batch, self.parameters[:, self.h.coef]
        eta = coef @ batch.x + batch.offset + self.times(u)
        rows = self.terms(eta)
        if self.h.conditional.quadratic:
            self.curve(rows[2])
            step, coef_step, move, _ = self.solve(rows[1], -u)
            coef += coef_step
            return self.finish(u + step, self.terms(eta + move), move)
        value, share = _h(rows, u), np.ones((self.count, 1))
        for _ in range(_MOST_STEPS):
            self.curve(rows[2])
            step, coef_step, move, _ = self.solve(rows[1], -u)
            longest = np.abs(move).max(axis=1) + np.abs(step).max(axis=1, initial=0.0)
            done = self.lost | ~(longest > _TOLERANCE)
            if done.all():
                break
            share[:, 0] = ~done * np.minimum(_LONGEST_STEP / longest, 1.0)
            for _ in range(12):
                trial_u, trial_eta = u + share * step, eta + share * move
                rows = self.terms(trial_eta)
                trial = _h(rows, trial_u)
                if not (worse := ~(done | (trial > value) | (longest < 1e-3))).any():
                    break
                share[worse] /= 3
            self.lost |= worse
            coef += share * coef_step
            u, eta, value = trial_u, trial_eta, trial
        self.lost |= ~done | self.bent
        return self.finish(u, rows, move)

    def finish(self, u: Floats, rows: Floats, last_move: Floats) -> Points:
        """The value and the reverse sweep."""
        batch, h, structure = self.batch, self.h, self.structure
        score, weight, third = rows[1:4]
        pivots = self.factor.values[structure.pattern.diagonal].reshape(self.by_effect)
        value = _h(rows, u) - 0.5 * np.log(pivots).sum(axis=1) + self.data.constant
        pull, leverage = structure.spread(self.entries, self.factor.selected_inverse())
        leverage = leverage.reshape(self.by_row)
        if batch.restricted:
            constant = np.log(2 * math.pi * h.coef_back.diagonal() ** 2).sum()
            value -= 0.5 * (np.linalg.slogdet(self.information)[1] - constant)
            solved = (self.covariance @ self.rest.swapaxes(0, 1)).swapaxes(0, 1)
            leverage += np.einsum("csi,csi->si", solved, self.rest)
            for column, fitted in zip(solved, self.fitted, strict=True):
                structure.add_products(-column.ravel(), fitted.ravel(), pull)
        pull *= -weight.ravel()
        for_eta, move = score, np.zeros(1)
        if not h.conditional.quadratic:
            tilt = 0.5 * leverage * third
            adjoint, _, move, _ = self.solve(tilt, 0.0)
            for_eta = score + tilt - weight * move
            structure.add_products(score.ravel(), adjoint.ravel(), pull)
            value += np.einsum("si,si->s", tilt, last_move)
        structure.add_products(for_eta.ravel(), u.ravel(), pull)
        gradient = np.empty(self.parameters.shape)
        gradient[:, h.coef] = for_eta @ batch.x.T
        by_cell = pull.reshape(len(pull), *self.by_row) @ batch.z.T
        gradient[:, h.roots] = by_cell[h.cell_columns, :, h.cell_rows].T
        if len(h.d):
            free_of_eta, rates = self.shape_terms()
            rates = rates + rows[5] - 0.5 * leverage * rows[7] + move * rows[6]
            gradient[:, h.spread] = rates @ h.d[:, : batch.rows].T
            value += free_of_eta
        value[self.lost | ~np.isfinite(gradient).all(axis=1)] = np.nan
        return Points(self.parameters, u, value, gradient)

    def shape_terms(self) -> tuple[Floats, Floats]:
        """Their sum, and each row's share of its derivative in the log dispersion."""
        if self.batch.rotation is not None:
            log_sigma, count = self.logs[:, 0], len(self.h.model.rows)
            squares = self.data.leftover * np.exp(-2 * log_sigma)
            return -0.5 * squares - count * log_sigma, (squares[:, None] - count) / self.batch.rows
        out = np.empty((2, self.logs.size))
        y, trials, weights = (column.ravel() for column in self.data.shapes.swapaxes(0, 1))
        shape_loop(self.h.model.family)(self.logs.ravel(), y, trials, weights, out)
        return out[0].reshape(self.by_row).sum(axis=1), out[1].reshape(self.by_row)


def _h(rows: Floats, u: Floats) -> Floats:
    return rows[0].sum(axis=1) - 0.5 * np.einsum("sj,sj->s", u, u)
