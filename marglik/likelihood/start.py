"""Where the search starts."""

import math

import numpy as np
from scipy.linalg import lapack

from marglik.errors import InputError
from marglik.likelihood.charts import principal_axes
from marglik.likelihood.higher.robust import RobustSurface
from marglik.likelihood.hlikelihood import HLikelihood, combine
from marglik.models.formula import INTERCEPT
from marglik.numerics.arrays import Floats
from marglik.numerics.jit import jit
from marglik.numerics.sparsity import Positions

_ROUNDING = 1e-13
_COLLINEAR = 3.0
_SMALL_SAMPLE = 10_000


def starting_parameters(h: HLikelihood) -> Floats:
    """Least squares on a rough predictor, and for continuous responses moment estimates."""
    model, parameters = h.model, np.zeros(h.size)
    family, response, source = model.family, model.response, h.conditional.source
    sizes = response.weights * response.trials
    shares = sizes / sizes.sum()
    rough = family.rough_predictor(response) - model.design.offset
    rows_each = h.conditional.by_data_row(np.ones(h.conditional.count))
    parameters[h.coef] = h.x @ (rough * shares / rows_each)[source]
    roots = np.eye(h.structure.width) * (0.5 * math.sqrt(family.unit_variance))
    log_dispersion = 0.0 if family.dispersion is None else math.log(2 * family.unit_variance)
    if family.continuous:
        residual = rough - combine(parameters[h.coef], h.x)
        if shares @ residual**2 <= _ROUNDING**2 * (shares @ rough**2):
            if len(h.d):
                raise no_variation(h)
            parameters[h.roots] = h.unit(parameters) * roots[h.cell_rows, h.cell_columns]
            return parameters
        roots, variance = _moments(h, residual, shares)
        if family.dispersion == "sigma":
            log_dispersion = 0.5 * math.log(variance * family.weight_unit(response))
        else:
            log_dispersion = -math.log(variance)
    parameters[h.roots] = roots[h.cell_rows, h.cell_columns]
    offset = 0.0 if model.dispersion is None else model.dispersion.offset
    parameters[h.spread] = h.d @ (shares * (log_dispersion - offset))
    if family.dispersion == "sigma" and not family.is_normal:
        _resist_outliers(h, parameters, shares)
    return parameters


def _resist_outliers(h: HLikelihood, parameters: Floats, shares: Floats) -> None:
    """Start at the highest maximum without the effects, and take moments of clipped residuals."""
    surface = RobustSurface(h.model)
    surface.require_maximum()
    best = surface.maxima.thetas[:1]
    parameters[h.coef], parameters[h.spread] = best[0, surface.coef], best[0, surface.spread]
    if h.terms:
        (eta,), (logs,), _ = surface.predictors(best)
        residual = np.clip(h.model.response.y - eta, -3 * np.exp(logs), 3 * np.exp(logs))
        whole = shares @ residual**2
        roots, variance = _moments(h, residual, shares)
        parameters[h.roots] = roots[h.cell_rows, h.cell_columns]
        parameters[h.spread] += h.d @ shares * 0.5 * math.log(variance / whole)


def further_starts(h: HLikelihood, first: Floats, found: Floats) -> list[Floats]:
    """Other starts, where the maximum ``found`` from ``first`` may be only a local one.

    Uncorrelated effects of nearly collinear columns, as in ``(year || g)``, have a second mode
    where both are huge and nearly cancel; in ``(0 + year | g)`` they cancel the fixed intercept.
    In small samples a maximum on the boundary can hide one inside.
    """
    inflation = _inflation(h)
    scalings = []
    if inflation.max(initial=1.0) > _COLLINEAR:
        scalings += [np.where(inflation > 1, share * inflation, 1) for share in (1, 0.1)]
    is_small = h.conditional.count * h.structure.width <= _SMALL_SAMPLE
    if is_small and any(principal_axes(h.root(found, t))[1][-1] == 0 for t in range(len(h.terms))):
        scalings.append(np.full(len(inflation), 3.0))
    starts = [found.copy() for _ in scalings]
    for start, scaling in zip(starts, scalings, strict=True):
        sds = np.linalg.norm([h.all_roots(first), h.all_roots(found)], axis=2).max(axis=0)
        start[h.roots] = np.diag(scaling * sds)[h.cell_rows, h.cell_columns]
    return starts


def is_collinear(h: HLikelihood) -> bool:
    """Whether the effects' columns are so alike that the likelihood has a second, far mode."""
    return bool(_inflation(h).max(initial=1.0) > _COLLINEAR)


def _inflation(h: HLikelihood) -> Floats:
    """For each column, its length over that of its part beyond its group's other columns.

    A slope with no intercept beside it is measured against a constant.
    """
    inflation = np.ones(h.structure.width)
    for terms in h.groups.values():
        if len(terms) > 1:
            span = slice(h.structure.columns[terms[0]].start, h.structure.columns[terms[-1]].stop)
            gram = h.z[span] @ h.z[span].T
            ridge = np.diag(1e-12 * gram.diagonal())
            inflation[span] = np.sqrt(np.linalg.inv(gram + ridge).diagonal() * gram.diagonal())
        elif INTERCEPT not in h.terms[terms[0]].names:
            first = h.structure.columns[terms[0]].start
            inflation[first] = 1 / max(h.z[first].std(), 1e-6)
    return inflation


def no_variation(h: HLikelihood) -> InputError:
    """The error for a model that fits its response exactly."""
    return InputError(
        f"The model fits {h.model.response_name} exactly, so the likelihood has no maximum. "
        "Remove terms, or check that the response varies."
    )


def _moments(h: HLikelihood, residual: Floats, shares: Floats) -> tuple[Floats, float]:
    """A block-diagonal Λ and a residual variance, from backfitted effects."""
    structure = h.structure
    effects, sds = np.zeros((3, structure.size)), np.zeros(structure.width)
    variance = _backfit(structure.index, h.z, shares, residual, effects, sds)
    roots = np.diag(sds)
    for columns, at in zip(structure.columns, structure.effects, strict=True):
        if (width := columns.stop - columns.start) > 1:
            levels = effects[0, at].reshape(-1, width)
            gram = levels.T @ levels
            gram.flat[:: width + 1] = 1.1 * gram.diagonal() + 1e-300
            factor = lapack.dpotrf(gram, lower=1)[0]
            roots[columns, columns] = factor * (sds[columns] / np.sqrt(gram.diagonal()))[:, None]
    return roots, variance


@jit
def _backfit(
    index: Positions, z: Floats, shares: Floats, residual: Floats, work: Floats, sds: Floats
) -> float:
    """Cycle one-way analyses of variance over the columns; ``work[0]`` gets the effects."""
    effects, totals, sizes = work[0], work[1], work[2]
    count, variance = len(residual), 0.0
    for i in range(count):
        variance += shares[i] * residual[i] ** 2
    for _ in range(2 if len(index) > 1 else 1):
        for k in range(len(index) - 1, -1, -1):
            for j in range(len(effects)):
                totals[j] = sizes[j] = 0.0
            total = between = levels = 0.0
            for i in range(count):
                j = index[k, i]
                residual[i] += z[k, i] * effects[j]
                total += shares[i] * residual[i] ** 2
                totals[j] += shares[i] * z[k, i] * residual[i]
                sizes[j] += shares[i] * z[k, i] ** 2
            for j in range(len(effects)):
                if sizes[j] > 0.0:
                    between += totals[j] ** 2 / sizes[j]
                    levels += 1.0
            floor = total * (1e-10 if 2 * levels <= count else 0.25)
            variance = max((total - between) * count / max(count - levels, 1.0), floor)
            variance = min(variance, total)
            share = max(between - variance * levels / count, variance * levels**0.5 / (4 * count))
            for j in range(len(effects)):
                if sizes[j] > 0.0:
                    effects[j] = totals[j] / (sizes[j] + variance / (count * share))
            for i in range(count):
                residual[i] -= z[k, i] * effects[index[k, i]]
            sds[k] = share**0.5
    return variance
