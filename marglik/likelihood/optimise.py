"""Maximise a criterion: average-information steps while far away, BFGS to finish."""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from marglik.likelihood.charts import Objective, Point
from marglik.likelihood.mode import TIGHT, Mode
from marglik.numerics.arrays import Floats
from marglik.numerics.jit import jit

# Twice the gain in log likelihood that is left, or the squared distance in standard errors.
CONVERGED = 1e-9
_LOOSE = 0.03


class Ascent(NamedTuple):
    """Where a search stopped, and its estimate of minus the Hessian there."""

    point: Point
    information: Floats
    converged: bool


def newton_step(information: Floats, gradient: Floats, reach: Floats) -> Floats:
    """Newton's step, made to climb where the curvature is wrong and to stay within ``reach``."""
    if not len(gradient):
        return gradient
    curvatures, axes, _ = lapack.dsyevd(information * reach * reach[:, None])
    slopes = (gradient * reach).dot(axes)
    divisors = np.maximum(np.abs(curvatures), np.abs(slopes) + 1e-10)
    return reach * axes.dot(slopes / divisors)


def maximise(
    objective: Objective,
    x: Floats,
    near: Mode | None,
    information: Floats | None = None,
    *,
    tolerance: float = CONVERGED,
    cheap_steps: int = 25,
    most_steps: int = 100,
) -> Ascent:
    """Climb from x, with the mode ``near`` and perhaps ``information`` from close by.

    After ``cheap_steps``, or when a step fails, the Hessian is found by differences.
    """
    h = objective.criterion.h
    exact = h.conditional.quadratic
    inner = TIGHT if exact or information is not None else _LOOSE
    point = objective.at(x, near, inner)
    if information is None:
        information = objective.information(point)
    observed, reach = False, objective.reach(point)
    for count in range(most_steps):
        step = newton_step(information, point.gradient, reach)
        promise = float(point.gradient.dot(step))
        if promise < tolerance and inner <= 1e3 * tolerance:
            return Ascent(point, information, True)
        # The mode need only be as accurate as this step can tell.
        wanted = min(3e-3 * math.sqrt(promise / (1 + h.structure.size)), _LOOSE)
        wanted = TIGHT if exact else max(wanted, TIGHT)
        found = None if promise < tolerance else _line_search(objective, point, step, wanted)
        if found is None and inner > TIGHT:
            point, inner = objective.at(point.x, point.evaluation.mode), TIGHT
            continue
        if found is None and observed:
            return Ascent(point, information, promise < 1e-6)
        if found is None or count >= cheap_steps:
            point, inner, observed = found or point, TIGHT if found is None else wanted, True
            information, reach = objective.observed_information(point), objective.reach(point)
            continue
        moved, change = found.x - point.x, point.gradient - found.gradient
        point, inner, observed = found, wanted, False
        distance = max(map(abs, (moved / reach).tolist()))
        if distance > 0.1 or moved.dot(change) <= 0:
            information, reach = objective.information(point), objective.reach(point)
        if distance < 0.3:
            information = secant_update(information.copy(), moved, change, information.dot(moved))
    return Ascent(point, information, False)


def _line_search(objective: Objective, point: Point, step: Floats, inner: float) -> Point | None:
    rounding = point.evaluation.rounding
    slope, share = float(point.gradient.dot(step)), 1.0
    for _ in range(12):
        try:
            trial = objective.at(point.x + share * step, point.evaluation.mode, inner)
            gain = trial.value - point.value
        except np.linalg.LinAlgError:
            gain = math.nan
        if not math.isfinite(gain) or not math.isfinite(trial.gradient.dot(step)):
            share /= 4
        elif gain > 1e-3 * share * slope - rounding:
            return trial
        else:
            share *= max(0.5 * share * slope / (share * slope - gain), 0.1)
            if share * slope < rounding:
                break
    return None


@jit
def secant_update(information: Floats, moved: Floats, change: Floats, predicted: Floats) -> Floats:
    """BFGS, in place: make the ``predicted`` change of the gradient the one that was seen."""
    seen = expected = 0.0
    for j in range(len(moved)):
        seen += moved[j] * change[j]
        expected += moved[j] * predicted[j]
    if seen > 0.0 and expected > 0.0:
        for j in range(len(moved)):
            for k in range(len(moved)):
                information[j, k] += change[j] * change[k] / seen
                information[j, k] -= predicted[j] * predicted[k] / expected
    return information
