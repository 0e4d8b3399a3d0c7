"""Predictions from a set of draws: each draw's value, summarised over blocks of rows."""

from functools import partial

import numpy as np
from numpy.random import Generator
from scipy import special

from marglik.models.model import Model
from marglik.models.parameters import Parameters, fixed_part
from marglik.numerics.arrays import Floats
from marglik.prediction import kinds
from marglik.prediction.request import Request
from marglik.prediction.source import Source
from marglik.samplers.runner import Runner

_CELLS = 2**19
_BATCHES = 32
_LEAST_SIMULATIONS = 4000


def predict_from_draws(
    source: Source, rows: Model, request: Request, runner: Runner
) -> dict[str, Floats]:
    """The mean of the draws with its ``mcse``; and ``se``, ``lower`` and ``upper`` if asked for."""
    count, length = len(source.parameters.coef), len(rows.rows)
    request.kind.check_size(length, count)
    size = max(_CELLS // max(count, _LEAST_SIMULATIONS), 1)
    blocks = [rows.take(slice(start, start + size)) for start in range(0, length, size)]
    task = partial(_block, source.parameters, _varied(source, request), request)
    generators = [runner.generator() for _ in blocks]
    parts = []
    for part in runner.map(task, blocks, generators, work=30.0 * count * length):
        parts.append(part)
        runner.report("Predicting", len(parts), len(blocks))
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def mean_error(values: Floats) -> Floats:
    """The Monte Carlo error of the mean of each column of consecutive draws, by batch means."""
    batches = min(_BATCHES, len(values))
    if batches < 2:
        return np.full(values.shape[1], np.nan)
    means = values[: len(values) // batches * batches].reshape(batches, -1, values.shape[1])
    return means.mean(axis=1).std(axis=0, ddof=1) / np.sqrt(batches)


def _varied(source: Source, request: Request) -> Parameters | None:
    """The draws with what is not counted held at its centre; None if that is nothing."""
    fixed, random, variances = (n in request.counted for n in ("fixed", "random", "variances"))
    if (fixed and random and variances) or not request.counted:
        return None
    drawn = source.parameters
    held = source.centre.take(np.zeros(len(drawn.coef), int))
    spread = drawn if variances else held
    coef, effects = (drawn if fixed else held).coef, (drawn if random else held).effects
    return Parameters(coef, spread.dispersion, effects, spread.roots)


def _block(
    drawn: Parameters, varied: Parameters | None, request: Request, rows: Model, rng: Generator
) -> dict[str, Floats]:
    with np.errstate(all="ignore"):
        link = request.kind(rows, drawn)
        values = request.shown(rows, link)
        estimate, error = {"estimate": values.mean(axis=0)}, {"mcse": mean_error(values)}
        if not request.counted:
            return estimate | error
        if varied is not None:
            link = request.kind(rows, varied)
        values = _outcomes(varied or drawn, link, request, rows, rng)
        return estimate | summarised(values, request, rows) | error


def summarised(values: Floats, request: Request, rows: Model) -> dict[str, Floats]:
    """``se``, ``lower`` and ``upper`` of each column of simulated values."""
    method = "inverted_cdf" if request.has_noise and not rows.family.continuous else "linear"
    tails = [(1 - request.level) / 2, (1 + request.level) / 2]
    lower, upper = np.quantile(values, tails, axis=0, method=method)  # type: ignore[call-overload]
    return {"se": values.std(axis=0), "lower": lower, "upper": upper}


def _outcomes(
    parameters: Parameters, link: Floats, request: Request, rows: Model, rng: Generator
) -> Floats:
    """Draws of what the interval is for, with new effects and the noise if they count."""
    everything = request.has_noise and request.kind.of_new_group
    if everything:
        link = fixed_part(rows, parameters)
    repeats = -(-_LEAST_SIMULATIONS // len(link))
    if "random" in request.counted and (everything or request.kind.name == "conditional"):
        unknown = kinds.unknown_effects(rows, parameters, everything, request.has_noise)
        if unknown.total.any():
            # Evenly spaced quantiles, in random order, leave less noise than independent draws.
            count = repeats * len(link)
            scores = special.ndtri((rng.permutation(count) + 0.5) / count)
            link = link + unknown.at(scores.reshape(repeats, -1, 1))
    if not request.has_noise:
        return request.shown(rows, link.reshape(-1, link.shape[-1]))
    link, trials = np.broadcast_to(link, (repeats, *link.shape[-2:])), rows.response.trials
    y = rows.family.draw(link, trials, kinds.row_dispersions(rows, parameters), rng)
    return y.reshape(-1, y.shape[-1]) / (1.0 if request.scale == "count" else trials)
