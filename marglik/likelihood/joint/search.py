"""Maximise a Laplace criterion: Newton's steps from differenced gradients, with BFGS between."""

import math
from dataclasses import dataclass, replace

import numpy as np

from marglik.likelihood.joint.laplace import Laplace, State, outer_axes
from marglik.likelihood.optimise import CONVERGED, newton_step, secant_update
from marglik.numerics.arrays import Flags, Floats, Integers

# The longest step in a log or logit. Longer ones land on plateaus, where no gradient leads back.
_LONGEST_WARPED = 1.5
# A warped coordinate with less information than this has run to its bound.
_FLAT = 1e-4


@dataclass(frozen=True, eq=False)
class Summit:
    """Where a search stopped, with minus the Hessian in its free coordinates."""

    state: State
    information: Floats
    converged: bool


class Search:
    """Moves the ``free`` coordinates; those flagged as ``warped`` are logs or logits."""

    def __init__(self, criterion: Laplace, free: Integers, warped: Flags) -> None:
        self.criterion, self.free, self.warped = criterion, free, warped[free]

    def at(self, state: State, step: Floats, drift: Floats | None = None) -> State | None:
        """The criterion one step away, if it is finite there."""
        point = state.point.copy() if drift is None else state.point + drift
        point[self.free] = state.point[self.free] + step
        try:
            found = self.criterion(point)
        except np.linalg.LinAlgError:
            return None
        return found if math.isfinite(found.value + found.gradient[self.free].sum()) else None

    def scales(self, state: State) -> Floats:
        """A lower bound on each coordinate's standard error."""
        scales = outer_axes(self.criterion, state).sum(axis=0)[self.free]
        return np.where(self.warped, np.minimum(scales, 1.0), scales)

    def information(self, state: State, scales: Floats, guess: Floats | None = None) -> Floats:
        """By forward differences; or, given a ``guess``, by central ones on its principal axes."""
        axes = 1e-3 * np.diag(scales)
        if guess is not None:
            sizes, turn = np.linalg.eigh(guess * scales * scales[:, None])
            axes = 2e-3 * (turn / np.sqrt(np.clip(np.abs(sizes), 1e-10, 1e6))).T * scales
            axes /= np.maximum(np.abs(axes[:, self.warped]).max(axis=1, initial=0) / 2e-3, 1)[
                :, None
            ]
        directions = np.zeros((len(axes), len(state.point)))
        directions[:, self.free] = axes
        is_quadratic = self.criterion.block is None or self.criterion.block.quadratic
        drifts = directions if is_quadratic else self.criterion.drift(state, directions)
        changes = np.zeros(axes.shape)
        for k, (axis, drift) in enumerate(zip(axes, drifts, strict=True)):
            ahead = self.at(state, axis, drift)
            behind = self.at(state, -axis, -drift) if guess is not None or not ahead else None
            span = max((ahead is not None) + (behind is not None), 1)
            changes[k] = ((behind or state).gradient - (ahead or state).gradient)[self.free] / span
        turned, back = changes @ axes.T, np.linalg.inv(axes)
        return back @ (turned + turned.T) @ back.T / 2

    def climb(
        self, state: State, information: Floats | None = None, tolerance: float = CONVERGED
    ) -> Summit:
        """Climb until the gain that is promised is below ``tolerance``."""
        scales, radius, age = self.scales(state), 30.0, int(information is not None)
        information = self.information(state, scales) if information is None else information
        lifetime = 0 if self.criterion.block is None else max(6, len(self.free))
        for _ in range(500):
            reach = np.where(self.warped, _LONGEST_WARPED, radius * scales)
            gradient = state.gradient[self.free]
            step = newton_step(information, gradient, reach)
            promise, rounding = float(gradient @ step), 1e-13 * (1 + abs(state.value))
            if promise < tolerance:
                return Summit(state, information, True)
            found, share = self._line_search(state, step, promise, rounding)
            if found is None and not age:
                return Summit(state, information, promise < max(1e-6, 1e3 * rounding))
            radius *= 3.0 if share == 1 else max(share, 0.1)
            radius = min(max(radius, 1.0), 1e8)
            if found is not None:
                moved, change = share * step, gradient - found.gradient[self.free]
                state, age = found, age + 1
                if moved @ change > 0 and moved @ information @ moved > 0 and age <= lifetime:
                    information = secant_update(
                        information.copy(), moved, change, information @ moved
                    )
                    continue
            scales, age = self.scales(state), 0
            information = self.information(state, scales)
        return Summit(state, information, False)

    def _line_search(
        self, state: State, step: Floats, slope: float, rounding: float
    ) -> tuple[State | None, float]:
        share = 1.0
        for _ in range(25):
            trial = self.at(state, share * step)
            gain = -math.inf if trial is None else trial.value - state.value
            if gain > 1e-3 * share * slope - rounding:
                return trial, share
            share *= max(0.5 * share * slope / (share * slope - gain), 0.15)
            if share * slope < rounding:
                break
        return None, share

    def settle(self, state: State) -> Summit:
        """Climb to a point that an accurate Hessian confirms to be no saddle and no plateau."""
        summit = self.climb(state)
        for _ in range(10):
            state, scales = summit.state, self.scales(summit.state)
            information = self.information(state, scales, summit.information)
            higher = self._higher_nearby(state, information, scales)
            summit = (
                self.climb(higher) if higher else self.climb(state, information, 10 * CONVERGED)
            )
            if summit.state is state:
                return replace(summit, information=information)
        return replace(summit, converged=False)

    def flat(self, information: Floats) -> Flags:
        """The warped coordinates that the criterion no longer depends on."""
        return self.warped & (np.abs(information.diagonal()) < _FLAT)

    def _higher_nearby(self, state: State, information: Floats, scales: Floats) -> State | None:
        sizes, turn = np.linalg.eigh(information * scales * scales[:, None])
        ways = [*2 * np.eye(len(scales))[self.flat(information)], *(turn.T * scales)[sizes < -1e-6]]
        for step in (sign * way for way in ways for sign in (1, -1)):
            near: State | None = state
            for _ in range(20):
                if near is None or (near := self.at(near, step)) is None:
                    break
                if near.value > state.value + 1e-6 + 1e-11 * abs(state.value):
                    return near
                if near.value < state.value - 0.5:
                    break
        return None
