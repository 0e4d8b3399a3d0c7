"""Searches over a nonlinear model's parameters: for better starts, and for another model's fit."""

import numpy as np
from scipy import optimize

from marglik.likelihood.higher.nonlinear import NonlinearSurface
from marglik.likelihood.higher.surface import CELLS
from marglik.likelihood.joint.estimate import warped
from marglik.likelihood.structured_nesting import Within
from marglik.models.custom import unbounded
from marglik.numerics.arrays import Floats

_MOST_TRIED, _CLIMBED = 4000, 8
# In standard deviations, over all rows: two fits this close are the same distribution.
_SAME = 1e-4


def other_starts(surface: NonlinearSurface) -> Floats:
    """The likeliest of many points made from the data's own sizes; the same at every call.

    A curve's parameters are mostly levels, ranges, places or rates of its columns, or powers.
    """
    model, rng = surface.model, np.random.default_rng(0)
    sizes = [0.5, 1.0, 2.0, -1.0]
    for column in model.numeric_columns:
        spreads = np.array([np.ptp(column), column.std(), column.std() / 3])
        sizes += [*np.quantile(column, [0, 0.25, 0.5, 0.75, 1]), *spreads, *-spreads]
        sizes += [*1 / spreads, *-1 / spreads]
    count = int(np.clip(CELLS // (len(model.y) * model.size), _CLIMBED, _MOST_TRIED))
    given = model.point_of(model.layout.start)
    drawn = unbounded(
        rng.choice(sizes, (count, model.size)), model.layout.lower, model.layout.upper
    )
    moves = np.isin(np.arange(model.size), model.places(model.coefficients))
    points = np.where(moves & np.isfinite(drawn) & (rng.random(drawn.shape) < 0.9), drawn, given)
    at = surface.predictors(points)
    log_scales = 0.5 * np.log(np.mean(((model.y - at.eta) * np.exp(-at.logs)) ** 2, axis=1))
    if model.has_sigma:
        points[:, model.spans["sigma"].start] += log_scales
    misfits, order = np.unique(log_scales + at.logs.mean(axis=1), return_index=True)
    return points[order[np.isfinite(misfits)][:_CLIMBED]]


def imitation(larger: NonlinearSurface, mean: Floats, sd: Floats, starts: Floats) -> Within | None:
    """Where a model gives each row this mean and standard deviation; None if it nowhere does."""

    def gaps(point: Floats) -> Floats:
        at = larger.predictors(point[None])
        return np.append((at.eta[0] - mean) / sd, at.logs[0] - np.log(sd))

    def slopes(point: Floats) -> Floats:
        (_, first), (_, second) = larger.predictors(point[None]).jacobians
        return np.nan_to_num(np.vstack([(first[0] / sd).T, second[0].T]), posinf=0.0, neginf=0.0)

    for start in starts:
        if not np.isfinite(gaps(start)).all():
            continue
        found = optimize.least_squares(gaps, start, slopes, x_scale="jac", xtol=1e-14, gtol=1e-14)
        if np.linalg.norm(found.fun) < _SAME:
            lengths, before = (np.linalg.norm(slopes(x), axis=0) for x in (found.x, starts[0]))
            is_idle = lengths <= _SAME * before
            on_bound = is_idle & warped(larger.model)
            ways = slopes(found.x)[:, ~is_idle] / lengths[~is_idle]
            rank = np.linalg.matrix_rank(ways, _SAME / 100)
            return Within(int(on_bound.sum()), bool(rank < (~on_bound).sum()))
    return None
