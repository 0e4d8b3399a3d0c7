"""Laplace's score on data simulated from the model. An exact likelihood's has mean 0."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy import special

from marglik.errors import EstimationError
from marglik.likelihood.adjusted import AdjustedProfile
from marglik.likelihood.batch import Batch, suits_batches
from marglik.likelihood.hlikelihood import HLikelihood
from marglik.likelihood.joint.estimate import JointEstimate, criterion_of
from marglik.models.latent import Latent
from marglik.models.model import Model
from marglik.numerics.arrays import Floats
from marglik.prediction.bootstrap import estimate_of
from marglik.prediction.simulation import Simulator
from marglik.prediction.source import Source
from marglik.samplers.runner import Runner

_CELLS = 20_000


@dataclass(frozen=True, eq=False)
class ScoreTest:
    """Hotelling's test of a zero mean score, and what the mean implies for each named parameter.

    ``columns`` has the mean ``score`` and the one-step ``bias``, each with its Monte Carlo error,
    and the ``se`` that the score's variance gives an estimate.
    """

    p_value: float
    failed: int
    columns: dict[str, Floats]


def score_test(source: Source, simulator: Simulator, runner: Runner) -> ScoreTest:
    """The test at a fit's estimates. A variance of zero, and a shape that has run off, are held."""
    found = estimate_of(source)
    h, at = HLikelihood(simulator.rows), found.final.parameters
    task = (
        partial(_in_batch, Batch(h), at) if suits_batches(h) else partial(_one_by_one, h.model, at)
    )
    size = max(_CELLS // len(h.model.rows), 1)
    gradients = np.concatenate(list(simulator.pieces(task, runner, "Scoring", size, 200.0)))
    basis = found.maximum.freedom.chart(h, at).basis
    scores = gradients @ basis
    if not h.conditional.quadratic:
        live = np.ma.masked_invalid(scores).std(axis=0).filled(1.0) > 1e-4
        basis, scores = basis[:, live], scores[:, live]

    def rates(scales: Floats) -> Floats:
        steps = 1e-5 * scales[:, None] * basis.T
        above, below = (source.naming.values(h.to_user(at + side * steps)) for side in (1, -1))
        slopes = np.nan_to_num((above - below) / (2e-5 * scales[:, None]))
        lengths = np.linalg.norm(slopes * scales[:, None], axis=0)
        return slopes * ~((np.abs(above[0]) == 1) & (lengths < 1e-6))  # A correlation at its end.

    return _zero_mean(scores, rates)


def joint_score_test(
    found: JointEstimate,
    simulated: Callable[[Generator], Latent],
    jacobian: Any,
    count: int,
    runner: Runner,
) -> ScoreTest:
    """The same on the general engine, for the quantities that have this Jacobian."""
    free = found.search.free[~found.on_boundary[found.search.free]]
    task = partial(_joint_score, simulated, found.state.point)
    streams, scores = [runner.generator() for _ in range(count)], []
    for score in runner.map(task, streams, work=count * 30 * found.model.joint.cost):
        scores.append(score[free])
        runner.report("Scoring", len(scores), count)
    return _zero_mean(np.array(scores), lambda _: jacobian[:, free].toarray().T)


def _joint_score(simulated: Callable[[Generator], Latent], at: Floats, rng: Generator) -> Floats:
    with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
        return criterion_of(simulated(rng))(at).gradient
    return at * np.nan


def _zero_mean(gradients: Floats, rates_at: Callable[[Floats], Floats]) -> ScoreTest:
    """``rates_at`` gives the named parameters' derivatives, from each coordinate's rough error."""
    scores = gradients[np.isfinite(gradients).all(axis=1)]
    count, size = scores.shape
    if count < size + 10:
        raise EstimationError(
            f"Only {count} simulations gave a score, too few for {size} parameters. Ask for more "
            "simulations."
        )
    mean, covariance = scores.mean(axis=0), np.atleast_2d(np.cov(scores.T))
    scales = covariance.diagonal() ** -0.5
    inverse = (
        np.linalg.pinv(covariance * scales * scales[:, None], 1e-10) * scales * scales[:, None]
    )
    rank = round(np.trace(inverse @ covariance))
    ratio = count * mean @ inverse @ mean * (count - rank) / (rank * (count - 1))
    rates = rates_at(scales)
    lengths = np.linalg.norm(rates * scales[:, None], axis=0)
    held = lengths < 1e-200
    lengths[held] = np.inf
    named = scores * scales @ np.linalg.pinv(rates * scales[:, None] / lengths).T / lengths
    # The inverse covariance is estimated too, so each simulation's influence has both parts.
    solved = (scores - mean) @ inverse
    influence = solved * (1 - solved @ mean)[:, None] @ rates
    columns = {
        "score": named.mean(axis=0),
        "score_mcse": named.std(axis=0, ddof=1) / count**0.5,
        "bias": mean @ inverse @ rates,
        "bias_mcse": influence.std(axis=0, ddof=1) / count**0.5,
        "se": np.sqrt(np.einsum("jn,jk,kn->n", rates, inverse, rates)),
    }
    columns = {name: np.where(held, np.nan, column) for name, column in columns.items()}
    p_value = float(special.fdtrc(rank, count - rank, ratio))
    return ScoreTest(p_value, len(gradients) - count, columns)


def _in_batch(batch: Batch, at: Floats, simulator: Simulator, rng: Generator) -> Floats:
    y = simulator(rng)
    with np.errstate(all="ignore"):
        points = batch(batch.responses(y), np.tile(at, (len(y), 1)))
    lost = np.isnan(points.value)
    points.gradient[lost] = _gradients(batch.h.model, at, y[lost])
    return points.gradient


def _one_by_one(model: Model, at: Floats, simulator: Simulator, rng: Generator) -> Floats:
    return _gradients(model, at, simulator(rng))


def _gradients(model: Model, at: Floats, responses: Floats) -> Floats:
    gradients = np.full((len(responses), len(at)), np.nan)
    for gradient, y in zip(gradients, responses, strict=True):
        with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
            gradient[:] = AdjustedProfile(HLikelihood(model.with_response(y)))(at, None).gradient
    return gradients
