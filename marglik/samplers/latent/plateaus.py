"""Where a likelihood levels off, as it does when a variance falls to 0.

Flat weight on such a coordinate has no finite integral, so the h-likelihood must hold it.
"""

import math
from typing import NamedTuple

import numpy as np

from marglik.likelihood.joint.laplace import Laplace, State
from marglik.numerics.arrays import Floats

_STEP, _MAX_STEPS = 1.5, 20
# Slopes: one that is as good as level, and one that may be rounding.
_LEVEL, _LOST = 0.02, 1e-5


class Plateau(NamedTuple):
    """Towards ``side`` (±1) the likelihood moves with exp(-rate × side × coordinate).

    That is the variance, whether the coordinate is the log of it, of its root, or of a precision.

    Attributes
    ----------
    depth
        How far the plateau lies under the start.
    foot
        A value of the coordinate from which the likelihood visibly moves.
    of_effects
        Whether the effects vanish there as the root of that variance.
    """

    side: int
    rate: float
    depth: float
    foot: float
    of_effects: bool


def _walk(criterion: Laplace, state: State, j: int, side: int) -> list[State]:
    """Along a coordinate, until the likelihood is level or plunges."""
    found = [state]
    for _ in range(_MAX_STEPS):
        point = found[-1].point.copy()
        point[j] += side * _STEP
        try:
            here = criterion(point, 1e-12)
        except np.linalg.LinAlgError:
            break
        if not math.isfinite(here.value + here.gradient[j]):
            break
        found.append(here)
        slope, before = abs(here.gradient[j]), abs(found[-2].gradient[j])
        if slope < min(_LOST, before) or state.value - here.value > 1e4 * len(point):
            break
    return found[1:]


def plateaus(criterion: Laplace, state: State, j: int) -> list[Plateau]:
    """Those at either end of a coordinate, the others staying as they are."""
    line = [*_walk(criterion, state, j, -1)[::-1], state, *_walk(criterion, state, j, 1)]
    shown = [each for each in line if abs(each.gradient[j]) > _LOST]
    if len(shown) < 2:  # Such as a coefficient in large units.
        return []
    found = []
    for side, inward in ((-1, shown), (1, shown[::-1])):
        end, near = inward[:2]
        length = abs(end.point[j] - near.point[j])
        rate = math.log(abs(near.gradient[j] / end.gradient[j])) / length
        if abs(end.gradient[j]) < _LEVEL and rate > 0.3:
            foot = next((each for each in inward if abs(each.gradient[j]) > 0.3), state)
            sizes = [_effects_move(criterion, each, j) for each in (end, near)]
            is_root = 0.35 < np.log(sizes[1] / sizes[0]) / length / rate < 0.65
            rate = min(max(round(rate), 1), 2)
            found.append(Plateau(side, rate, state.value - end.value, foot.point[j], bool(is_root)))
    return found


def _effects_move(criterion: Laplace, state: State, j: int) -> Floats:
    """How fast their peak moves with a coordinate, in standard deviations."""
    if state.factor is None:
        return np.zeros(())
    drift = criterion.drift(state, np.eye(1, len(state.point), j))[:, criterion.inner]
    return np.asarray(np.linalg.norm(state.factor.standardise(drift)))
