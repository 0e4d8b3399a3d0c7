"""The adjusted profile p_v(h) of any joint density, with its exact gradient."""

import math
from dataclasses import dataclass, replace

import numpy as np

from marglik.errors import InputError
from marglik.models.joint import Block, Expansion, Factor, Joint
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.vector import LOG_2PI

# Twice the gain that is left in h. The determinant is not stationary, so its error is the root.
TIGHT = 1e-16
_RIDGES = (0.0, *(4.0 ** np.arange(-6, 30)))


@dataclass(frozen=True, eq=False)
class Peak:
    """The maximum of h over a block: the whole point, h, its gradient, and the factor of D."""

    point: Floats
    value: float
    gradient: Floats
    factor: Factor


def rounding_of(value: float) -> float:
    """The rounding error of a log density of this size."""
    return 1e-13 * (1 + abs(value))


def adjoint_of(factor: Factor, chosen: Integers, gradient: Floats) -> Floats:
    """D⁻¹ times the gradient's ``chosen`` part, as a batch of one over all coordinates."""
    adjoint = np.zeros((1, len(gradient)))
    adjoint[:, chosen] = factor.solve(gradient[None, chosen])
    return adjoint


def find_peak(joint: Joint, block: Block, point: Floats, tolerance: float = TIGHT) -> Peak:
    """Newton's method from ``point``; ``LinAlgError`` if there is no maximum to be found."""
    chosen, here, before = block.chosen, block.expand(point), math.inf
    for _ in range(200):
        if not math.isfinite(here.value):
            break
        factor, ridge = _positive_factor(here)
        step = np.zeros(len(point))
        step[chosen] = factor.solve(here.gradient[None, chosen])[0]
        promise, rounding = float(step @ here.gradient), rounding_of(here.value)
        stalled = 0.1 * before < promise < 1e3 * rounding
        if not math.isfinite(promise) or (ridge and promise < rounding):
            break
        if not ridge and not block.quadratic and (promise < tolerance or stalled):
            return Peak(point, here.value, here.gradient, factor)
        if not ridge and block.quadratic:
            values, gradients = joint.slopes((point := point + step)[None])
            return Peak(point, float(values[0]), gradients[0], factor)
        trial, share, before = block.expand(point + step), 1.0, promise
        gain = trial.value - here.value
        if promise > 1e3 * rounding and not 0.1 * promise < gain < 0.6 * promise + 0.1:
            share = _best_share(joint, point, step, here.value, gain)
        point = point + share * step
        here = trial if share == 1 else block.expand(point)
    raise np.linalg.LinAlgError("The joint density has no maximum in the random effects.")


def _positive_factor(here: Expansion) -> tuple[Factor, float]:
    for ridge in _RIDGES:
        try:
            return here.factor(ridge), ridge
        except np.linalg.LinAlgError:
            continue
    raise np.linalg.LinAlgError("The curvature of the joint density is not finite.")


def _best_share(joint: Joint, point: Floats, step: Floats, value: float, gain: float) -> float:
    """Double or halve a step for as long as that gains; on an exponential Newton only crawls."""
    share, best = 1.0, gain if math.isfinite(gain) else -math.inf
    for ratio in (2.0, 0.5) if best > 0 else (0.5,):
        for _ in range(200):
            gain = joint.log_density((point + ratio * share * step)[None])[0] - value
            if best > 0 and not best < gain < math.inf:
                break
            share, best = ratio * share, gain if math.isfinite(gain) else -math.inf
        if share != 1:
            break
    if best > 0:
        return share
    raise np.linalg.LinAlgError("No step raises the joint density.")


@dataclass(frozen=True, eq=False)
class State:
    """A criterion at a point whose inner coordinates are at their peak.

    The gradient is in all coordinates, of which the inner ones mean nothing. ``factor`` is that of
    the inner block, and None if there is none.
    """

    point: Floats
    value: float
    gradient: Floats
    factor: Factor | None


class Laplace:
    """h, maximised over ``integrated`` and ``profiled``, less ½ log det(D / 2π) of the first.

    Attributes
    ----------
    inner, outer
        The coordinates of that maximum, and the others.
    slack
        How far the value may stray from what the gradient implies. A search accepts such a loss.
    """

    slack = 0.0

    def __init__(self, joint: Joint, integrated: Integers, profiled: Integers) -> None:
        self.joint, self.integrated, self.profiled = joint, integrated, profiled
        is_inner = np.zeros(joint.size, bool)
        is_inner[integrated] = is_inner[profiled] = True
        self.inner, self.outer = np.flatnonzero(is_inner), np.flatnonzero(~is_inner)
        self.block = joint.block(self.inner) if len(self.inner) else None
        self.effects = joint.block(integrated) if len(integrated) else None

    @property
    def is_exact(self) -> bool:
        """Whether h is quadratic in what is integrated."""
        return self.effects is None or self.effects.quadratic

    def __call__(self, point: Floats, tolerance: float = TIGHT) -> State:
        """The criterion at the outer part of ``point``; the rest is where the search begins."""
        if self.block is None:
            values, gradients = self.joint.slopes(point[None])
            return State(point, float(values[0]), gradients[0], None)
        peak = find_peak(self.joint, self.block, point, tolerance)
        point, value, gradient = peak.point, peak.value, peak.gradient
        if self.effects is not None:
            factor = self.effects.expand(point).factor(0.0) if len(self.profiled) else peak.factor
            value += 0.5 * (len(self.integrated) * LOG_2PI - factor.log_determinant())
            gradient = gradient - 0.5 * self.effects.determinant_slope(point, factor)
        if not self.block.quadratic:
            # The peak moves with the parameters, and the step that was not taken counts too.
            adjoint = adjoint_of(peak.factor, self.inner, gradient)
            value += float(adjoint[0] @ peak.gradient)
            gradient = gradient + self.joint.bend(point, adjoint)[0]
        return State(point, value, gradient, peak.factor)

    def drift(self, state: State, directions: Floats) -> Floats:
        """Each direction of the outer coordinates, with the peak's movement filled in."""
        moved = directions.copy()
        if state.factor is not None and len(directions):
            pulls = self.joint.bend(state.point, directions)[:, self.inner]
            moved[:, self.inner] = state.factor.solve(pulls)
        return moved


class SecondOrder(Laplace):
    """With Σ h₄/(8D²) + 5h₃²/(24D³) added, for independent scalar effects."""

    def __init__(self, joint: Joint, integrated: Integers, profiled: Integers) -> None:
        super().__init__(joint, integrated, profiled)
        if self.effects is not None and not self.effects.independent:
            raise InputError(
                "The second-order term needs effects that are independent given the data and the "
                "parameters. Use integration='laplace'."
            )

    def correction(self, point: Floats) -> float:
        """The term at a peak. With a diagonal D, one direction gives every effect's derivatives."""
        ones = np.zeros((1, len(point)))
        ones[0, self.integrated] = 1.0
        return self.term(*(self.joint.bend(point, ones, k)[0, self.integrated] for k in (1, 2, 3)))

    @staticmethod
    def term(h2: Floats, h3: Floats, h4: Floats) -> float:
        """The term, from each effect's derivatives."""
        return float((h4 / (8 * h2**2) - 5 * h3**2 / (24 * h2**3)).sum())

    def __call__(self, point: Floats, tolerance: float = TIGHT) -> State:
        state = super().__call__(point, tolerance)
        axes = outer_axes(self, state)
        gradient, steps = state.gradient.copy(), 1e-4 * self.drift(state, axes)
        for j, step in zip(self.outer, steps, strict=True):
            change = self.correction(state.point + step) - self.correction(state.point - step)
            gradient[j] += change / (2 * step[j])
        return replace(state, value=state.value + self.correction(state.point), gradient=gradient)


def outer_axes(criterion: Laplace, state: State) -> Floats:
    """For each outer coordinate, a step over which h bends by about 1, unless that is far."""
    outer = criterion.outer
    axes = np.zeros((len(outer), len(state.point)))
    axes[np.arange(len(outer)), outer] = 1.0
    bends = np.abs(criterion.joint.bend(state.point, axes)[np.arange(len(outer)), outer])
    fallback = 1 + np.abs(state.point[outer])
    return axes * np.where((bends > 0) & (bends < math.inf), bends**-0.5, fallback)[:, None]
