"""The adjusted profile p_a(h) = h - ½ log det(D / 2π), with its exact gradient.

With a the effects it is Laplace's marginal likelihood; with the coefficients too, the restricted
likelihood (Lee and Nelder 1996). The gradient is one reverse sweep: the determinant is
differentiated by the selected inverse, and the movement of the mode by one more solve.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
from scipy.linalg import lapack

from marglik.likelihood.hlikelihood import HLikelihood, combine
from marglik.likelihood.mode import TIGHT, Mode, find_mode
from marglik.numerics.arrays import Floats


class Pull(NamedTuple):
    """A criterion's derivatives in what it is built from.

    Attributes
    ----------
    eta, entries
        In each row's offset, and in its entries of A.
    dispersion
        In the log dispersion of each data row; None if there is none.
    scale
        In the scale of each effect's own density, for conjugate effects.
    """

    eta: Floats
    entries: Floats
    dispersion: Floats | None
    scale: Floats


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A criterion and its gradient at one parameter vector."""

    value: float
    gradient: Floats
    mode: Mode
    pull: Pull

    @property
    def rounding(self) -> float:
        """The error of ``value``. With large counts it is a small difference of huge terms."""
        return 1e-14 * max(abs(self.value), abs(self.mode.value)) + 1e-12


class Criterion(Protocol):
    """A log likelihood to maximise. If ``joint``, it finds the coefficients for itself."""

    @property
    def h(self) -> HLikelihood: ...

    @property
    def joint(self) -> bool: ...

    def __call__(
        self, parameters: Floats, near: Mode | None, tolerance: float = TIGHT
    ) -> Evaluation: ...


@dataclass(frozen=True)
class AdjustedProfile:
    """p_v(h), or if ``restricted`` p_{β,v}(h).

    ``joint`` must hold for the latter. For the former it may where the determinant is free of β,
    as in Gaussian models, and then profiles β out.
    """

    h: HLikelihood
    joint: bool = False
    restricted: bool = False

    def __call__(
        self, parameters: Floats, near: Mode | None, tolerance: float = TIGHT
    ) -> Evaluation:
        h = self.h
        mode = find_mode(h, parameters, near, joint=self.joint, tolerance=tolerance)
        curvature, rows, density = mode.curvature, mode.rows, mode.density
        log_determinant = curvature.factor.log_determinant()
        if self.restricted:
            log_determinant += curvature.coef_log_determinant()
        direct = Direct(
            mode.value - 0.5 * log_determinant,
            rows.score,
            None,
            rows.value_rate,
            density.score,
            density.value_rate,
        )
        return sweep(h, mode, direct, curvature.factor.selected_inverse(), self.restricted)


class Direct(NamedTuple):
    """A criterion, and its derivatives while the mode and the factor of H stay as they are."""

    value: float
    eta: Floats
    entries: Floats | None
    dispersion: Floats
    effects: Floats
    scale: Floats


def leverages(mode: Mode, inverse: Floats, whole: bool) -> tuple[Floats, Floats, Floats]:
    """For Σ the inverse of H, or of the ``whole`` I: Σtᵢ at row i's effects, tᵢᵀΣtᵢ, diag Σ."""
    curvature = mode.curvature
    structure = curvature.h.structure
    spread, rows = structure.spread(curvature.entries, inverse)
    effects = inverse[structure.pattern.diagonal]
    if whole:
        fitted = curvature.fitted
        covariance = curvature.coef_covariance

        def add(at: slice, rest: Floats) -> None:
            solved = combine(covariance, rest)
            rows[at] += np.einsum("ci,ci->i", solved, rest)
            for k, index in enumerate(structure.index):
                spread[k, at] -= np.einsum("ci,ci->i", solved, fitted.take(index[at], axis=1))

        curvature.on_residuals(add, fitted)
        effects += np.einsum("cj,cj->j", covariance @ fitted, fitted)
    return spread, rows, effects


def sweep(h: HLikelihood, mode: Mode, direct: Direct, inverse: Floats, whole: bool) -> Evaluation:
    """Complete a gradient, given ``inverse``: -2 times the criterion's derivative in H."""
    rows, density, curvature = mode.rows, mode.density, mode.curvature
    spread, leverage, variance = leverages(mode, inverse, whole)
    value, eta, scale = direct.value, direct.eta, direct.scale
    entries = spread
    entries *= -rows.weight
    dispersion = direct.dispersion - 0.5 * leverage * rows.weight_rate if len(h.d) else None
    if not h.conditional.quadratic:
        # The weights move with the mode, and the mode with the parameters.
        eta = eta + 0.5 * leverage * rows.third
        del leverage
        for_effects = h.structure.transposed_times(curvature.entries, eta[None])[0]
        for_effects += direct.effects + 0.5 * variance * density.third
        for_coef = h.x @ eta if mode.joint else None
        moving = mode.observed or curvature
        adjoint, coef_adjoint = moving.solve(for_effects, for_coef)
        move = curvature.predictor(adjoint, coef_adjoint if mode.joint else None)
        h.structure.add_products(rows.score, adjoint, entries)
        if dispersion is not None:
            dispersion += move * rows.score_rate
        eta -= np.multiply(move, moving.weights, out=move)
        if h.conjugate:
            scale = scale + adjoint * density.score_rate - 0.5 * variance * density.weight_rate
        if mode.last_step is not None:
            # The determinant is not stationary at the mode, so the step not taken counts.
            value += for_effects.dot(mode.last_step[0])
            value += 0.0 if for_coef is None else for_coef @ mode.last_step[1]
    h.structure.add_products(eta, mode.u, entries)
    if direct.entries is not None:
        entries += direct.entries
    free_of_eta, rates = h.conditional.shape_terms(mode.log_dispersion)
    if dispersion is not None:
        dispersion = h.conditional.by_data_row(dispersion) + rates
    pull = Pull(eta, entries, dispersion, scale)
    return Evaluation(float(value + free_of_eta), gradient_of(h, pull), mode, pull)


def gradient_of(h: HLikelihood, pull: Pull) -> Floats:
    """The gradient in the parameters."""
    gradient = np.empty(h.size)
    gradient[h.coef] = h.x.dot(pull.eta)
    gradient[h.roots] = h.z.dot(pull.entries.T)[h.cell_rows, h.cell_columns]
    if pull.dispersion is not None:
        gradient[h.spread] = h.d.dot(pull.dispersion)
    for t in h.conjugate:
        gradient[h.blocks[t]] += pull.scale[h.structure.effects[t]].sum()
    return gradient


def corrected(evaluation: Evaluation, value: float, gradient: Floats) -> Evaluation:
    """An evaluation with a correction added."""
    return replace(
        evaluation, value=evaluation.value + value, gradient=evaluation.gradient + gradient
    )


def average_information(h: HLikelihood, evaluation: Evaluation) -> Floats:
    """A cheap likeness of minus the Hessian (Gilmour, Thompson and Cullis 1995).

    It is ½ (V̇ⱼPy)ᵀP(V̇ₖPy) for the working linear model, less the gradient in the covariance
    times the covariance's own curvature in Λ. That part is all there is at a zero variance.
    """
    mode, structure = evaluation.mode, h.structure
    rows, curvature = mode.rows, mode.curvature
    row, column = h.cell_rows, h.cell_columns
    totals = structure.transposed_times(h.z, rows.score[None])[0]
    variates = np.empty((len(row) + len(h.d) * h.conditional.quadratic, h.conditional.count))
    for variate, j, k in zip(variates, row.tolist(), column.tolist(), strict=False):
        np.multiply(h.z[j], mode.u.take(structure.index[k]), out=variate)
        variate += curvature.entries[k] * totals.take(structure.index[j])
    if h.conditional.quadratic:
        np.multiply(h.d, 2 * rows.score / rows.weight, out=variates[len(row) :])
    fitted = curvature.regress(variates)
    squares = curvature.residual_squares(variates, fitted)
    information = np.zeros((h.size, h.size))
    information[h.coef, h.coef] = curvature.coef_information
    variates = curvature.residuals(variates, fitted)
    variates *= rows.weight
    cross = h.x @ variates.T
    with suppress(np.linalg.LinAlgError):  # Far from the maximum, h may curve upwards in β.
        squares -= cross.T @ curvature.coef_covariance @ cross
    covered = slice(h.roots.start, h.roots.start + len(variates))
    information[covered, covered] = 0.5 * squares
    if evaluation.pull.dispersion is not None and not h.conditional.quadratic:
        scores = h.d * (evaluation.pull.dispersion / np.sqrt(h.conditional.response.weights))
        information[h.spread, h.spread] = scores @ scores.T
    bend = covariance_gradient(h, evaluation)
    information[h.roots, h.roots] -= bend[row[:, None], row] * (column[:, None] == column)
    return information


def covariance_gradient(h: HLikelihood, evaluation: Evaluation) -> Floats:
    """Twice the gradient in the block-diagonal covariance ΛΛᵀ, as far as Λ has rank to show it."""
    roots, slope = h.all_roots(evaluation.mode.parameters), h.all_roots(evaluation.gradient)
    if not len(roots):
        return roots
    *_, solved, singular = lapack.dgesv(roots.T, slope.T)
    if singular or not math.isfinite(solved.sum()):
        solved = slope @ np.linalg.pinv(roots)
    return 0.5 * (solved + solved.T)
