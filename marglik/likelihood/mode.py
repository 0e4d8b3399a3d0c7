"""The maximum of h over the effects, or over effects and coefficients, and the curvature there."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import blas, lapack

from marglik.likelihood.conditional import RowTerms
from marglik.likelihood.hlikelihood import HLikelihood, combine
from marglik.models.effects import Density
from marglik.numerics.arrays import Floats
from marglik.numerics.tall import Tall, is_tall, row_blocks
from marglik.numerics.threads import shared

TIGHT = 1e-8
_BLOCK_ROWS = 4096
_MOST_STEPS = 150
_LONGEST_STEP = 6.0


class Curvature:
    """I(β, u) = -∂²h/∂(β, u)², factored with the effects first.

    Attributes
    ----------
    factor
        The factor of the effects' block H = AᵀWA + Q.
    """

    def __init__(self, h: HLikelihood, entries: Floats, weights: Floats, precision: Floats) -> None:
        self.h, self.entries, self.weights, self.precision = h, entries, weights, precision
        self.factor = h.structure.factor(entries, weights, precision)

    def regress(self, columns: Floats) -> Floats:
        """The coefficients B = H⁻¹AᵀWV of each of ``columns`` V on the effects."""
        weighted = self.entries * self.weights
        return self.factor.solve(self.h.structure.transposed_times(weighted, columns))

    def residuals(self, columns: Floats, fitted: Floats) -> Floats:
        """V - AB."""
        rest = self.h.structure.times(self.entries, fitted)
        return np.subtract(columns, rest, out=rest)

    def on_residuals[T](self, work: Callable[[slice, Floats], T], fitted: Floats) -> list[T]:
        """``work`` on the rows and residuals of each block of the fixed design."""
        x = self.h.x
        if not isinstance(x, Tall):
            return [work(slice(None), self.residuals(x, fitted))]
        by_effect = np.ascontiguousarray(fitted.T)

        def block(rows: slice) -> T:
            rest = x.block(rows)
            self.h.structure.subtract_times(self.entries, by_effect, rows, rest)
            return work(rows, rest.T)

        return shared(block, row_blocks(*x.stored.shape))

    def residual_squares(self, columns: Floats, fitted: Floats) -> Floats:
        """VᵀWV - BᵀHB, as a sum of squares: the difference cancels when variances are large."""
        squares = np.dot(fitted * self.precision, fitted.T)
        if isinstance(columns, Tall):
            parts = self.on_residuals(
                lambda rows, rest: (rest * self.weights[rows]) @ rest.T, fitted
            )
            return squares + np.sum(parts, axis=0)
        rest = self.residuals(columns, fitted)
        for start in range(0, rest.shape[1], _BLOCK_ROWS):
            block = rest[:, start : start + _BLOCK_ROWS]
            squares += (block * self.weights[start : start + _BLOCK_ROWS]).dot(block.T)
        return squares

    @cached_property
    def fitted(self) -> Floats:
        """B for the fixed design."""
        return self.regress(self.h.x)

    @cached_property
    def coef_information(self) -> Floats:
        """S, the information about β that is left when the effects are estimated."""
        return self.residual_squares(self.h.x, self.fitted)

    @cached_property
    def coef_factor(self) -> Floats:
        """The upper Cholesky factor of S."""
        information = self.coef_information
        root, failed = lapack.dpotrf(information)
        if failed:
            # Under separation a direction has no information left; a trace of it does no harm.
            ridge = 1e-13 * information.trace() * np.eye(len(information))
            root = np.linalg.cholesky(information + ridge).T
        return root

    @cached_property
    def coef_covariance(self) -> Floats:
        """S⁻¹, which is the β block of the whole inverse."""
        inverse = lapack.dtrtri(self.coef_factor)[0] if len(self.h.x) else self.coef_factor
        return inverse.dot(inverse.T)

    def coef_log_determinant(self) -> float:
        """log det(S / 2π), for the user's columns."""
        pivots = self.coef_factor.diagonal() / self.h.coef_back.diagonal()
        return 2 * float(np.log(pivots).sum()) - len(pivots) * math.log(2 * math.pi)

    def solve(self, for_effects: Floats, for_coef: Floats | None) -> tuple[Floats, Floats]:
        """I⁻¹ times a vector; with no ``for_coef``, β is held fixed."""
        effects = self.factor.solve(for_effects[None])[0]
        if for_coef is None:
            return effects, np.zeros(len(self.h.x))
        coef = self.coef_covariance.dot(for_coef - self.fitted.dot(for_effects))
        return effects - coef.dot(self.fitted), coef

    def predictor(self, effects: Floats, coef: Floats | None) -> Floats:
        """Au + Xβ."""
        eta = self.h.structure.times(self.entries, effects[None])[0]
        if coef is not None:
            eta += combine(coef, self.h.x)
        return eta


@dataclass(frozen=True, eq=False)
class Mode:
    """h at its maximum; ``parameters`` holds the coefficients, whether found or given.

    Attributes
    ----------
    joint
        Whether the coefficients were maximised over too.
    value
        h, without the terms that are free of eta.
    last_step
        The Newton step in the effects and coefficients that was too small to take.
    observed
        The curvature that moves the mode, where ``curvature`` and ``rows`` have the expected one.
    """

    parameters: Floats
    joint: bool
    u: Floats
    eta: Floats
    log_dispersion: Floats
    rows: RowTerms
    density: Density
    curvature: Curvature
    value: float
    last_step: tuple[Floats, Floats] | None = None
    observed: Curvature | None = None

    def as_start(self) -> "Mode":
        """Enough to start another search from; of very many rows it keeps none."""
        if not is_tall(len(self.eta)):
            return self
        gone: Any = None
        return replace(self, eta=np.zeros(0), rows=gone, curvature=gone)


def find_mode(
    h: HLikelihood, parameters: Floats, near: Mode | None, *, joint: bool, tolerance: float = TIGHT
) -> Mode:
    """Newton's method from the mode ``near``; raises ``LinAlgError`` if it finds no maximum."""
    search = _Search(h, parameters, joint)
    if near is not None and joint:
        search.parameters[h.coef] = near.parameters[h.coef]
    u = np.zeros(h.structure.size) if near is None else near.u
    if h.conditional.quadratic:
        return search.solve_exactly(u)
    if near is not None:
        try:
            if not len(near.eta):
                return search.climb(u, search.predictor(u), tolerance)
            is_own = near.curvature.h is h and near.observed is None
            if is_own and np.array_equal(search.parameters, near.parameters):
                search.entries = near.curvature.entries
                return search.climb(u, near.eta, tolerance, near.rows)
            return search.climb(*search.extrapolate(near.u, near.eta, near.rows), tolerance)
        except np.linalg.LinAlgError:
            search, u = _Search(h, parameters, joint), np.zeros(h.structure.size)
    return search.climb(u, search.predictor(u), tolerance)


class _Search:
    def __init__(self, h: HLikelihood, parameters: Floats, joint: bool) -> None:
        self.h, self.parameters, self.joint = h, parameters.copy(), joint
        self.entries = h.entries(parameters)
        self.log_dispersion = h.log_dispersion(parameters)

    def predictor(self, u: Floats) -> Floats:
        eta = self.h.structure.times(self.entries, u[None])[0]
        eta += self.h.offset
        eta += combine(self.parameters[self.h.coef], self.h.x)
        return eta

    def evaluate(
        self, u: Floats, eta: Floats, known: RowTerms | None = None
    ) -> tuple[RowTerms, Density, float]:
        rows = known or self.h.conditional.terms(eta, self.log_dispersion)
        density = self.h.density(u, self.parameters)
        return rows, density, float(np.add.reduce(rows.value) + np.add.reduce(density.value))

    def newton(
        self, score: Floats, weights: Floats, density: Density
    ) -> tuple[Curvature, Floats, Floats, float]:
        """The curvature, the steps in u and β, and twice the gain that they promise."""
        h = self.h
        for_effects = h.structure.transposed_times(self.entries, score[None])[0] + density.score
        for_coef = h.x.dot(score) if self.joint else None
        try:
            curvature = Curvature(h, self.entries, weights, density.weight)
            step, coef_step = curvature.solve(for_effects, for_coef)
        except np.linalg.LinAlgError:
            # A beta-binomial row can curve upwards, away from the mode.
            curvature = Curvature(h, self.entries, np.abs(weights), density.weight)
            step, coef_step = curvature.solve(for_effects, for_coef)
        gain = for_effects.dot(step) + (0.0 if for_coef is None else for_coef.dot(coef_step))
        return curvature, step, coef_step, float(gain)

    def solve_exactly(self, u: Floats) -> Mode:
        rows = self.h.conditional.terms(self.predictor(u), self.log_dispersion)
        density = self.h.density(u, self.parameters)
        curvature, step, coef_step, _ = self.newton(rows.score, rows.weight.copy(), density)
        del rows
        self.parameters[self.h.coef] += coef_step
        u = u + step
        eta = self.predictor(u)
        rows, density, value = self.evaluate(u, eta)
        return Mode(
            self.parameters,
            self.joint,
            u,
            eta,
            self.log_dispersion,
            rows,
            density,
            curvature,
            value,
        )

    def extrapolate(self, u: Floats, eta: Floats, rows: RowTerms) -> tuple[Floats, Floats]:
        """The mode of the quadratic that matches the rows where they were last evaluated."""
        score = rows.score - rows.weight * (self.predictor(u) - eta)
        _, step, coef_step, _ = self.newton(score, rows.weight, self.h.density(u, self.parameters))
        self.parameters[self.h.coef] += coef_step
        u = u + step
        return u, self.predictor(u)

    def climb(
        self, u: Floats, eta: Floats, tolerance: float, known: RowTerms | None = None
    ) -> Mode:
        rows, density, value = self.evaluate(u, eta, known)
        previous_gain, reach, unit = math.inf, _LONGEST_STEP, self.h.unit(self.parameters)
        for _ in range(_MOST_STEPS):
            if not math.isfinite(value):
                break
            curvature, step, coef_step, gain = self.newton(rows.score, rows.weight, density)
            move = curvature.predictor(step, coef_step if self.joint else None)
            longest = abs(move[blas.idamax(move)]) / unit
            # Gains stop falling quadratically at the rounding floor, and under separation.
            stalled = 0.01 * previous_gain < gain < 1e-11
            if (longest < tolerance and gain < tolerance) or stalled:
                if curvature.weights is not rows.weight:
                    break
                last = None if stalled else (step, coef_step)
                observed = None
                if self.h.terms and self.h.conditional.has_erratic_curvature:
                    rows = self.h.conditional.with_expected_curvature(rows, self.log_dispersion)
                    observed = curvature
                    curvature = Curvature(self.h, self.entries, rows.weight, density.weight)
                state = (self.log_dispersion, rows, density, curvature, value, last, observed)
                return Mode(self.parameters, self.joint, u, eta, *state)
            near_saddle = curvature.weights is not rows.weight and gain < 0.01 and longest < 0.3
            curvature = rows = None  # type: ignore[assignment]  # On long data, most of the memory.
            share, previous_gain = reach / max(longest, reach), gain
            share = max(share, 0.3 / longest) if near_saddle else share
            for _ in range(40):
                trial_u, trial_eta = u + share * step, eta + (move if share == 1 else share * move)
                rows, density, trial = self.evaluate(trial_u, trial_eta)
                if trial > value or (longest * share < 1e-3 and math.isfinite(trial)):
                    break
                share /= 2
            # Under separation by a narrow margin, far rows must move by thousands.
            reach = max(2 * share * longest, _LONGEST_STEP)
            u, eta, value = trial_u, trial_eta, trial
            self.parameters[self.h.coef] += share * coef_step
        raise np.linalg.LinAlgError("The h-likelihood has no maximum here.")
