"""Residuals given the effects, and from simulated responses. All are scaled to unit variance."""

from functools import partial

import numpy as np
from numpy.random import Generator
from scipy import special

from marglik.likelihood.conditional import Conditional
from marglik.models.model import Model
from marglik.models.parameters import Pointwise, conditional, log_dispersions
from marglik.numerics.arrays import Floats
from marglik.prediction import kinds
from marglik.prediction.simulation import Simulator
from marglik.prediction.source import Source
from marglik.prediction.spread import Predictive, Spread
from marglik.samplers.runner import Runner


def given_effects(source: Source) -> Predictive:
    """Each row's distribution at the source's central parameters and effects."""
    model, centre = source.model, source.centre
    eta, logs = conditional(model, centre)[0], kinds.row_dispersions(model, centre)[0]
    spread = Spread(np.zeros(len(eta)))
    return Predictive(model.family, source.noise, eta, spread, model.response.trials, logs)


def response(source: Source) -> Floats:
    """The response less its mean; for counts of successes, as proportions."""
    y, trials = source.model.response[:2]
    return y / trials - source.model.family.mean(given_effects(source).eta)


def pearson(source: Source) -> Floats:
    """The response less its mean, over its standard deviation."""
    rows, model = given_effects(source), source.model
    counts = model.response.weights if model.family.weights_count else 1.0
    variance = source.noise.variance(rows.eta, rows.trials, rows.log_dispersion)
    if model.family.dispersion == "sigma":  # Errors with no variance go by their scale.
        variance = np.where(np.isinf(variance), rows.unit**2, variance)
    gap = model.response.y - rows.trials * model.family.mean(rows.eta)
    return gap * np.sqrt(counts / np.maximum(variance, 1e-300))


def deviance(source: Source) -> Floats:
    """The signed root of twice the log likelihood that each row would gain from its own eta."""
    model, eta = source.model, given_effects(source).eta
    logs, pointwise = log_dispersions(model, source.centre), Pointwise(model)
    best = _saturated(model, logs[0])
    gain = (pointwise(best[None], logs) - pointwise(eta[None], logs))[0]
    gain *= np.exp(-logs[0]) if source.is_quasi else 1.0
    return np.sign(best - eta) * np.sqrt(2 * gain.clip(0))


def _saturated(model: Model, logs: Floats) -> Floats:
    """Each row's best eta, by Newton's method; far out where the best is infinite."""
    family, (y, trials, _, _) = model.family, model.response
    eta = np.nan_to_num(family.predictor(y / trials))
    if family.continuous:
        return eta
    eta, rows = eta.clip(-40, 40), Conditional(family, model.response)
    for _ in range(30):
        terms = rows.terms(eta[rows.source], logs)
        step = rows.by_data_row(terms.score) / np.abs(rows.by_data_row(terms.weight))
        step = np.where(np.abs(eta) < 40, np.nan_to_num(step).clip(-1, 1), 0.0)
        if np.abs(step).max() < 1e-8:
            break
        eta = eta + step
    return eta


def tails_of(model: Model, rows: Predictive) -> Floats:
    """P(Y < y), P(Y ≤ y), P(Y ≥ y) and P(Y > y). Each tail keeps its own digits."""
    y = model.response.y
    below, above = rows.tail(y), rows.tail(y, upper=True)
    if model.family.continuous:
        return np.array([below, below, above, above])
    return np.array([rows.tail(y - 1), below, rows.tail(y - 1, upper=True), above])


def normal_scores(tails: Floats, rng: Generator) -> Floats:
    """The normal quantile of a uniform draw within each jump (Dunn and Smyth 1996)."""
    share = rng.random(tails.shape[1])
    below, above = (1 - share) * tails[::2] + share * tails[1::2]
    return np.sign(above - below) * special.ndtri(np.minimum(below, above).clip(1e-300, 0.5))


def simulated_tails(simulator: Simulator, runner: Runner) -> Floats:
    """The same tails by rank among simulated responses, with the observed one counted too."""
    count, task = len(simulator.order) + 1, partial(_ranks, simulator.rows.response.y)
    under, level = sum(simulator.pieces(task, runner, "Simulating"), np.zeros((2, 1)))
    return np.array([under, level + 1, count - under, count - level - 1]) / count


def _ranks(y: Floats, simulator: Simulator, rng: Generator) -> Floats:
    responses = simulator(rng)
    return np.array([(responses < y).sum(axis=0), (responses <= y).sum(axis=0)])
