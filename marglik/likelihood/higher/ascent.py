"""Newton's method from many starts at once. They share each call, which is most of the cost."""

import math
from typing import NamedTuple

import numpy as np

from marglik.likelihood.higher.surface import Derivatives, Surface
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.jit import inline, jit

_MOST_ROUNDS = 300
# Twice the gain that is left. r* divides the error in q by r, so the usual 1e-9 is too loose.
_TIGHT, _STALLED, _NEAR = 1e-13, 1e-9, 1e-6
_GAIN, _STRETCH, _SHARE = range(3)


class Summits(NamedTuple):
    """Where each search stopped, the derivatives there, and whether that is a maximum."""

    thetas: Floats
    value: Floats
    gradient: Floats
    information: Floats
    converged: np.ndarray

    @property
    def is_regular(self) -> bool:
        """Whether the first ended where the likelihood curves down in every direction."""
        return bool(self.converged[0]) and is_definite(self.information[0])

    def take(self, at: Integers | slice) -> "Summits":
        """Some of them."""
        return Summits._make(field[at] for field in self)


def is_definite(information: Floats) -> bool:
    """Whether it is positive definite beyond rounding, in any units."""
    if not (information.diagonal() > 0).all():
        return False
    scales = information.diagonal() ** -0.5
    return bool(np.linalg.eigvalsh(information * scales * scales[:, None])[0] > 1e-11)


def joined(parts: list[Summits]) -> Summits:
    """Several batches as one."""
    return (
        parts[0]
        if len(parts) == 1
        else Summits._make(map(np.concatenate, zip(*parts, strict=True)))
    )


def ascend(surface: Surface, starts: Floats, basis: Floats) -> Summits:
    """Climb from each row of ``starts``, along the columns of ``basis``."""
    size, basis = surface.batch, np.ascontiguousarray(basis)
    return joined(
        [_ascend(surface, starts[j : j + size], basis) for j in range(0, len(starts), size)]
    )


def _ascend(surface: Surface, starts: Floats, basis: Floats) -> Summits:
    count, size = starts.shape
    trials, active = np.array(starts, order="C"), np.arange(count)
    best = Derivatives(
        np.full(count, -math.inf), *(np.full((count, *[size] * n), math.nan) for n in (1, 2))
    )
    thetas, state = trials.copy(), np.ones((3, count))
    state[_GAIN] = math.inf
    for _ in range(_MOST_ROUNDS):
        at = trials[active]
        found = surface.derivatives(at)
        along = basis.T @ found.information @ basis
        left = _advance(active, found, along, surface.reach(at), basis, best, thetas, trials, state)
        if not len(active := active[:left]):
            break
    return Summits(thetas, *best, state[_GAIN] < _NEAR)


@inline
def _factor(matrix: Floats, ridge: float, lower: Floats) -> bool:
    """Cholesky's factor of the matrix with its diagonal swollen; False if there is none."""
    largest = 1e-300
    for j in range(len(matrix)):
        largest = max(largest, abs(matrix[j, j]))
    for j in range(len(matrix)):
        for k in range(j + 1):
            rest = matrix[j, k]
            for m in range(k):
                rest -= lower[j, m] * lower[k, m]
            if k < j:
                lower[j, k] = rest / lower[k, k]
            else:
                rest += ridge * (abs(matrix[j, j]) + 1e-6 * largest + 1e-100)
                if not rest > 0.0:
                    return False
                lower[j, j] = math.sqrt(rest)
    return True


@jit
def _newton_step(matrix: Floats, gradient: Floats, basis: Floats, step: Floats) -> float:
    """Fill ``step``, made to climb where the curvature is wrong; give twice its promised gain."""
    free = len(matrix)
    lower, solved, ridge, gain = np.empty((free, free)), np.zeros(free), 0.0, 0.0
    while not _factor(matrix, ridge, lower):
        ridge = max(4.0 * ridge, 0.05)
        if ridge > 1e30:
            return math.nan
    for j in range(free):
        for k in range(len(gradient)):
            solved[j] += gradient[k] * basis[k, j]
        for m in range(j):
            solved[j] -= lower[j, m] * solved[m]
        solved[j] /= lower[j, j]
        gain += solved[j] * solved[j]
    for k in range(len(step)):
        step[k] = 0.0
    for j in range(free - 1, -1, -1):
        for m in range(j + 1, free):
            solved[j] -= lower[m, j] * solved[m]
        solved[j] /= lower[j, j]
        for k in range(len(step)):
            step[k] += basis[k, j] * solved[j]
    return gain


@jit
def _advance(
    active: Integers,
    found: Derivatives,
    along: Floats,
    reach: Floats,
    basis: Floats,
    best: Derivatives,
    thetas: Floats,
    trials: Floats,
    state: Floats,
) -> int:
    """Accept or shorten each trial, and set the next. Those that go on lead ``active``."""
    size, left = len(basis), 0
    step = np.empty(size)
    for a in range(len(active)):
        b, value, gain = active[a], found.value[a], math.nan
        # So near the top, rounding in the value would refuse a step that is sound.
        slack = 1e-13 * abs(value) + (1e-3 if state[_GAIN, b] < _NEAR else 0.0)
        if abs(value) < math.inf and value > best.value[b] - slack:
            gain = _newton_step(along[a], found.gradient[a], basis, step)
        if gain < math.inf:
            best.value[b], longest = value, 0.0
            for j in range(size):
                thetas[b, j], best.gradient[b, j] = trials[b, j], found.gradient[a, j]
                longest = max(longest, abs(step[j]) / (reach[a, j] * state[_STRETCH, b]))
                for k in range(size):
                    best.information[b, j, k] = found.information[a, j, k]
            done = gain < _TIGHT or 0.1 * state[_GAIN, b] < gain < _STALLED
            for j in range(size):
                trials[b, j] += step[j] / max(longest, 1.0)
            state[_GAIN, b], state[_SHARE, b] = gain, 1.0
            state[_STRETCH, b] *= 2.0 if longest > 1.0 else 1.0
        else:
            for j in range(size):
                trials[b, j] = 0.7 * thetas[b, j] + 0.3 * trials[b, j]
            state[_SHARE, b], state[_STRETCH, b] = 0.3 * state[_SHARE, b], 1.0
            done = state[_SHARE, b] < 1e-9 or best.value[b] == -math.inf
        if not done:
            active[left], left = b, left + 1
    return left
