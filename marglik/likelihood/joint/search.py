"""Maximise a Laplace criterion: Newton's steps from differenced gradients, with BFGS between."""

import math
from dataclasses import dataclass, replace

import numpy as np

from marglik.likelihood.joint.laplace import TIGHT, Laplace, State, outer_axes, rounding_of
from marglik.likelihood.optimise import CONVERGED, newton_step, secant_update
from marglik.numerics.arrays import Flags, Floats, Integers

# The longest step in a log or logit. Longer ones land on plateaus, where no gradient leads back.
_LONGEST_WARPED = 1.5
# That in another coordinate's errors. With more, its curvature would round a flat one's away.
_LONGEST = 3e4
# A warped coordinate with less information than this has run to its bound; it is left there once
# its slope is spent.
_FLAT, _SPENT = 1e-4, 1e-6
# The drift misses the peak by the square of a step, which central differences cancel.
_DIFFERENCED = 1e-9
# Nanoseconds, by counts, up to which a new Hessian at every step costs less than it saves.
_CHEAP = 1e5
# Such a share of a step leads nowhere, as beside a pole of Laplace's approximation.
_CRAWL = 1e-8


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

    def at(
        self, state: State, step: Floats, drift: Floats | None = None, tolerance: float = TIGHT
    ) -> State | None:
        """The criterion one step away, if it is finite there; the peak is sought from its drift."""
        point = state.point.copy() if drift is None else state.point + drift
        point[self.free] = state.point[self.free] + step
        try:
            found = self.criterion(point, tolerance)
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
            longest = np.abs(axes[:, self.warped]).max(axis=1, initial=0, keepdims=True)
            axes /= np.maximum(longest / 2e-3, 1)
        directions = np.zeros((len(axes), len(state.point)))
        directions[:, self.free] = axes
        is_quadratic = self.criterion.block is None or self.criterion.block.quadratic
        drifts = directions if is_quadratic else self.criterion.drift(state, directions)
        changes = np.zeros(axes.shape)
        for k, (axis, drift) in enumerate(zip(axes, drifts, strict=True)):
            for attempt in range(6):
                ahead = self.at(state, axis, drift, _DIFFERENCED)
                is_central = guess is not None or not ahead
                behind = self.at(state, -axis, -drift, _DIFFERENCED) if is_central else None
                change = (behind or state).gradient - (ahead or state).gradient
                changes[k] = change[self.free] / max((ahead is not None) + (behind is not None), 1)
                is_whole = ahead and (behind or not is_central)
                # Where the criterion levels off, a small share of an error is a long way.
                if attempt == 5 or (is_whole and abs(changes[k] @ axis) < 1e-3):
                    break
                axis /= 30
                drift /= 30
        turned, back = changes @ axes.T, np.linalg.inv(axes)
        return back @ (turned + turned.T) @ back.T / 2

    def climb(
        self,
        state: State,
        information: Floats | None = None,
        tolerance: float = CONVERGED,
        most_steps: int = 500,
    ) -> Summit:
        """Climb until the gain that is promised is below ``tolerance``."""
        scales, radius, age = self.scales(state), 30.0, int(information is not None)
        information = self.information(state, scales) if information is None else information
        is_cheap = self.criterion.block is None and self.criterion.joint.cost < _CHEAP
        lifetime = 0 if is_cheap else max(6, len(self.free))
        for _ in range(most_steps):
            gradient = state.gradient[self.free]
            step = self._step(state, information, radius * scales)
            promise, rounding = float(gradient @ step), rounding_of(state.value)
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
        share, block = 1.0, self.criterion.block
        drift = np.zeros((1, len(state.point)))
        if block is not None and not block.quadratic and slope < 10:
            drift[0, self.free] = step
            drift = self.criterion.drift(state, drift)
        for _ in range(25):
            trial = self.at(state, share * step, share * drift[0])
            gain = -math.inf if trial is None else trial.value - state.value
            if gain > 1e-3 * share * slope - rounding - self.criterion.slack:
                return trial, share
            share *= max(0.5 * share * slope / (share * slope - gain), 0.15)
            if share * slope < rounding or share < _CRAWL:
                break
        return None, share

    def settle(self, state: State) -> Summit:
        """Climb to a point that an accurate Hessian confirms to be no saddle and no plateau."""
        summit = self.climb(state)
        for attempt in range(10):
            if attempt > 1 and not summit.converged:
                break
            state, scales = summit.state, self.scales(summit.state)
            information = self.information(state, scales, summit.information)
            if higher := self._higher_nearby(state, information, scales):
                summit = self.climb(higher)
            elif (summit := self.climb(state, information, 10 * CONVERGED)).state is state:
                step = self._step(state, information, 1e3 * scales)
                last = self.at(state, step) if step.any() and summit.converged else None
                least = state.value - rounding_of(state.value) - self.criterion.slack
                is_better = last is not None and last.value > least
                return Summit(last if last and is_better else state, information, summit.converged)
        return replace(summit, converged=False)

    def flat(self, information: Floats) -> Flags:
        """The warped coordinates that the criterion no longer depends on."""
        return self.warped & (np.abs(information.diagonal()) < _FLAT)

    def outward(self, state: State, information: Floats) -> Floats:
        """The side (±1) on which each coordinate's slope dies away; 0 if it has none to show."""
        slopes = state.gradient[self.free]
        return np.sign(slopes * information.diagonal()) * (np.abs(slopes) > 1e-12)

    def _step(self, state: State, information: Floats, reach: Floats) -> Floats:
        """Nearer to a bound there is nothing to gain, and 1 / variance would swamp all else."""
        gradient, step = state.gradient[self.free], np.zeros(len(reach))
        moving = ~(self.flat(information) & (np.abs(gradient) < _SPENT))
        bends = np.abs(information.diagonal()).clip(1e-200)
        reach = np.minimum(reach, _LONGEST / np.sqrt(bends) + 10 * np.abs(gradient) / bends)
        reach = np.where(self.warped, _LONGEST_WARPED, reach)[moving]
        step[moving] = newton_step(information[np.ix_(moving, moving)], gradient[moving], reach)
        return step

    def _higher_nearby(self, state: State, information: Floats, scales: Floats) -> State | None:
        """Look along each plateau, away from its bound, and both ways from a saddle."""
        flat, outward = self.flat(information), self.outward(state, information)
        ways = [
            2 * side * axis
            for axis, out in zip(np.eye(len(flat))[flat], outward[flat], strict=True)
            for side in (1, -1)
            if side != out
        ]
        sizes, turn = np.linalg.eigh(information * (kept := scales * ~flat) * kept[:, None])
        ways += [side * axis for axis in (turn.T * scales)[sizes < -1e-6] for side in (1, -1)]
        higher = state.value + 1e-5 + 100 * rounding_of(state.value) + self.criterion.slack
        for step in ways:
            near: State | None = state
            for _ in range(20):
                if near is None or (near := self.at(near, step)) is None:
                    break
                if near.value > higher:
                    return near
                if near.value < state.value - 0.5:
                    break
        return None
