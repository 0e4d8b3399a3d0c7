"""The best mixture of each number of points, each grown from the one before.

A mixture's likelihood has many maxima. So each size is climbed from several starts: a new point
where the groups pull hardest for one (Lindsay 1983), and each old point split in two.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax, logsumexp

from marglik.likelihood.joint.laplace import rounding_of
from marglik.likelihood.mass_points.mixture import Mixture, Points
from marglik.likelihood.optimise import newton_step
from marglik.numerics.arrays import Floats

MAX_POINTS = 30
#: A further point must add this much to the log likelihood.
LEAST_GAIN = 1e-3
_CANDIDATES, _NEW_STARTS, _SPLITS, _CELLS = 128, 3, 4, 2**21
_ROUGH, _TIGHT, _MAX_STEPS = 1e-4, 1e-10, 500


class Climbed(NamedTuple):
    """Where a search ended."""

    points: Points
    loglik: float
    converged: bool


def climb(mixture: Mixture, points: Points, tolerance: float = _TIGHT) -> Climbed:
    """Newton's method, within a reach that grows while whole steps gain."""
    value, reach = mixture.loglik(points), np.ones(len(points.flat))
    for _ in range(_MAX_STEPS):
        gradient, information = mixture.slopes(points)
        if not np.isfinite(information).all():
            break
        step = newton_step(information, gradient, reach)
        promise, rounding = float(step @ gradient), rounding_of(value)
        if promise < max(tolerance, rounding):
            return Climbed(points, value, True)
        for share in 0.3 ** np.arange(30):
            trial = points.at(points.flat + share * step)
            if (gain := mixture.loglik(trial) - value) > 0.01 * share * promise:
                break
        else:
            return Climbed(points, value, promise < max(1e-6, 1e3 * rounding))
        points, value = trial, value + gain
        reach = np.clip(reach * (1.5 if share == 1 else max(share, 0.1)), 1e-6, 3.0)
    return Climbed(points, value, False)


def _one_point(mixture: Mixture) -> Points:
    """By least squares on a rough predictor."""
    both, family = np.hstack([mixture.x, mixture.z]), mixture.model.family
    found = both.T @ mixture.rough / (len(both) * mixture.unit**2)
    variance = float(np.mean((mixture.rough - both @ found) ** 2)) or mixture.unit**2
    level = 0.5 * math.log(variance * family.weight_unit(mixture.model.response))
    logs = (level if family.dispersion == "sigma" else 0.0) - mixture.log_offset
    slopes, place = np.split(found, [mixture.x.shape[1]])
    return Points(slopes, mixture.d.T @ logs / len(both), place[None], np.zeros(1))


def _with_point(points: Points, place: Floats, share: float) -> Points:
    logits = np.append(log_softmax(points.logits) + math.log1p(-share), math.log(share))
    return points._replace(places=np.vstack([points.places, place]), logits=logits)


def _starts(mixture: Mixture, points: Points) -> Iterator[Points]:
    """With one more point."""
    own, (logs, chances) = mixture.own_places(points), mixture.mixed(points)
    # The groups that fit worst, and an even spread of the others.
    order, ranks = np.argsort(own[:, 0]), np.linspace(0, len(own) - 1, _CANDIDATES).astype(int)
    gaps = np.linalg.norm(own[:, None] - points.places, axis=2).min(axis=1)
    places = own[np.union1d(order[ranks], np.argsort(-gaps)[: _CANDIDATES // 8])]
    batches = np.array_split(places, min(1 + len(places) * len(mixture.z) // _CELLS, len(places)))
    ratios = np.hstack([mixture.at_places(points._replace(places=each)) for each in batches])
    ratios -= logs[:, None]
    shares = np.geomspace(0.1 / len(own), 0.5, 8)
    gains = np.array([np.logaddexp(np.log1p(-s), np.log(s) + ratios).sum(axis=0) for s in shares])
    best, roots = gains.max(axis=0), np.exp(0.5 * (ratios - logsumexp(ratios, axis=0)))
    for _ in range(_NEW_STARTS):
        if np.isfinite(best[at := int(best.argmax())]):
            yield _with_point(points, places[at], shares[gains[:, at].argmax()])
            best[roots[:, at] @ roots > 0.9] = -np.inf  # These would draw the same groups.
    splits = []
    for k, weights in enumerate(chances.T):
        gaps = own - points.places[k]
        sizes, axes = np.linalg.eigh((gaps.T * weights) @ gaps / (weights.sum() + 1e-300))
        for size, axis in zip(sizes[-2:], axes.T[-2:], strict=True):
            step = 0.5 * math.sqrt(max(size, 0.0)) * axis
            places = np.vstack([points.places, points.places[k] + step])
            logits = np.append(points.logits, points.logits[k])
            places[k], logits[[k, -1]] = places[k] - step, logits[k] - math.log(2)
            splits.append(points._replace(places=places, logits=logits))
    yield from sorted(splits, key=lambda each: -mixture.loglik(each))[:_SPLITS]


def _without_each(mixture: Mixture, points: Points) -> Iterator[Points]:
    """With one point fewer: those whose loss costs least."""
    fewer = [
        points._replace(places=np.delete(points.places, k, 0), logits=np.delete(points.logits, k))
        for k in range(len(points.logits))
    ]
    yield from sorted(fewer, key=lambda each: -mixture.loglik(each))[:_SPLITS]


def _best(mixture: Mixture, starts: Iterator[Points]) -> Climbed:
    found = [climb(mixture, start, _ROUGH) for start in starts]
    return climb(mixture, max(found, key=lambda each: np.fmax(each.loglik, -np.inf)).points)


def path(mixture: Mixture, most: int) -> list[Climbed]:
    """The maxima with 1, 2, ... points, up to ``most`` or until another gains nothing."""
    found = [climb(mixture, _one_point(mixture))]
    while len(found) <= most:
        larger = _best(mixture, _starts(mixture, found[-1].points))
        if not larger.loglik > found[-1].loglik + LEAST_GAIN:
            break
        # A larger mixture can show that the one before stopped at a lesser maximum.
        if len(found) > 1:
            smaller = _best(mixture, _without_each(mixture, larger.points))
            if smaller.loglik > found[-1].loglik + LEAST_GAIN:
                found[-1] = smaller
                if larger.loglik < smaller.loglik + LEAST_GAIN:
                    continue
        found.append(larger)
    return found[:most]
