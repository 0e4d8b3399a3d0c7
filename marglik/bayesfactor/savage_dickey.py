"""Marin and Robert's Savage-Dickey representation: B01 = [π̃(θ₀ | x) / π₁(θ₀)] × [m̃ / m₁]."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from marglik.bayesfactor.bridge import log_ratio
from marglik.bayesfactor.comparison import Comparison, Nesting
from marglik.bayesfactor.estimate import Estimate
from marglik.bayesfactor.hypotheses import Restriction
from marglik.bayesfactor.ordinate import null_ordinate
from marglik.bayesfactor.pseudo_prior import pseudo_prior
from marglik.bayesfactor.sampled import Sampled
from marglik.errors import InputError
from marglik.numerics.arrays import Floats
from marglik.samplers.target import Target

#: The log Bayes factor of a regression whose coefficients are restricted, over the larger one.
type Ratio = Callable[[Sampled, Sampled, Nesting, int], Estimate]


def stepwise(comparison: Comparison, draws: int, ratio: Ratio) -> Estimate:
    """Log B01, from each side's ratio to the full model.

    An inequality's ratio is its posterior over its prior probability. Outside plain regressions the
    two priors' ratio stays inside the average, so there is no separate correction.
    """
    if (full := comparison.full) is None:
        raise InputError(
            "A density ratio needs one model nested in the other, and these are not. Use "
            "method='auto', 'bridge' or 'importance'."
        )
    totals = [Estimate(0.0), Estimate(0.0)]
    for index, side in enumerate(comparison.sides):
        for large, small, nesting in side.steps(full):
            large.forget()
            totals[index] += (ratio if nesting.restriction else null_ordinate)(
                large, small, nesting, draws
            )
    is_point_null = comparison.alternative.sampled is full and not comparison.null.bounds
    return replace(totals[0] - totals[1], parts=totals[0].parts if is_point_null else {})


def savage_dickey(comparison: Comparison, draws: int) -> Estimate:
    """Log B01. π₁(θ₀) cancels from the first factor, so no version of it is ever read."""
    return stepwise(comparison, draws, partial(_on_pseudo_posterior, comparison))


def _on_pseudo_posterior(
    comparison: Comparison, large: Sampled, small: Sampled, nesting: Nesting, draws: int
) -> Estimate:
    known = comparison.pseudo_posteriors
    if small not in known and nesting.restriction:
        known[small] = _pseudo_posterior(large, small, nesting.restriction)
    pseudo = known[small]
    ratio = null_ordinate(pseudo or large, small, nesting, draws)
    correction = _correction(pseudo, large, draws) if pseudo else Estimate(0.0)
    parts = {"log_density_ratio": ratio.value, "log_correction": correction.value}
    return replace(ratio + correction, parts=parts)


def regression(sampled: Sampled) -> Target:
    """The target of a model whose restriction is exact."""
    assert isinstance(sampled.raw, Target)
    return sampled.raw


def _pseudo_posterior(large: Sampled, small: Sampled, restriction: Restriction) -> Sampled | None:
    """None if it is the larger model's own posterior."""
    raw, typical = regression(large), large.typical(256)
    prior = pseudo_prior(raw.prior, regression(small).prior, restriction, typical)
    if np.abs(prior.log_density(typical) - raw.prior.log_density(typical)).max() < 1e-10:
        return None
    return Sampled(replace(raw, prior=prior), large.runner)


def _correction(pseudo: Sampled, large: Sampled, draws: int) -> Estimate:
    """Log m̃ / m₁, by a bridge: the mean over either chain alone can have infinite variance."""

    def log_prior_ratio(sampled: Sampled) -> Floats:
        parameters = sampled.target.parameters(sampled.chains(draws).points)
        return pseudo.raw.log_prior(parameters) - large.raw.log_prior(parameters)

    pseudo.forget()
    doubt = pseudo.chains(draws).doubt or large.chains(draws).doubt
    return log_ratio(log_prior_ratio(pseudo), log_prior_ratio(large), doubt)
