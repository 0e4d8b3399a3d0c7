"""Likelihood-ratio tests: which fits may be compared, whether they nest, and at a boundary."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from marglik.errors import InputError
from marglik.likelihood.estimation import Estimate, estimate
from marglik.likelihood.hlikelihood import HLikelihood, spans, whiten
from marglik.likelihood.integration import Integration, describe, node_ladder
from marglik.models.design import Design
from marglik.models.model import Model
from marglik.models.random_terms import Grouping
from marglik.numerics.arrays import Floats

# Each family that is another's limit as its shape grows.
LIMITS = {("poisson", "negative_binomial"), ("binomial", "betabinomial")}


class Nesting(NamedTuple):
    """Whether a model is a case of a larger one, and how many variances it puts at zero."""

    nested: bool
    at_boundary: int = 0


def parameter_count(h: HLikelihood) -> int:
    """Coefficients, variances, covariances and dispersion parameters."""
    return len(h.x) + len(h.d) + sum(len(b) * (len(b) + 1) // 2 for b in h.effect_back)


def tail_probability(statistic: float, df: int, at_boundary: bool) -> float:
    """From χ²(df); at a boundary, from its equal mixture with χ²(df - 1) (Stram and Lee 1994)."""
    if statistic < 1e-6:
        return 1.0
    upper = float(special.chdtrc(df, statistic))
    if not at_boundary:
        return upper
    return 0.5 * (upper + (float(special.chdtrc(df - 1, statistic)) if df > 1 else 0.0))


def comparable(
    models: Sequence[Model], estimates: Sequence[Estimate]
) -> tuple[list[Estimate], list[str]]:
    """The estimates, refitted where their criteria differ, and notes that say so."""
    for other in estimates:
        _check_same_data(estimates[0], other)
    notes, settings = [], [e.settings for e in estimates]
    methods = {s.method for s in settings}
    is_alike = all(
        model.family.link == models[0].family.link and same_fixed(models[0].design, model.design)
        for model in models
    )
    if "reml" in methods and (len(methods) > 1 or not is_alike):
        reason = "the methods differ" if is_alike else "the fixed effects differ"
        notes.append(f"Refitted by ML, since {reason}: REML likelihoods are then not comparable.")
        settings = [replace(s, method="ml") for s in settings]

    def refit(current: Sequence[Estimate]) -> list[Estimate]:
        return [
            old if new == old.settings else estimate(model, new)
            for model, old, new in zip(models, current, settings, strict=True)
        ]

    refitted = refit(estimates)
    rules = [describe(e.maximum.criterion) for e in refitted]
    if len({rule if isinstance(rule, str) else "nodes" for rule in rules if rule != "exact"}) > 1:
        common = _common_rule(refitted, rules)
        notes.append(f"Refitted with integration={common!r}, so that all share one approximation.")
        settings = [
            s if rule in ("exact", common) else replace(s, integration=common)
            for s, rule in zip(settings, rules, strict=True)
        ]
        refitted = refit(refitted)
    return refitted, notes


def _common_rule(estimates: Sequence[Estimate], rules: Sequence[str | int]) -> Integration:
    most = max((rule for rule in rules if isinstance(rule, int)), default=0)
    ladders = [
        node_ladder(e.h) for e, rule in zip(estimates, rules, strict=True) if rule != "exact"
    ]
    if not most or not all(ladders):
        return "laplace"
    return min(most, *(ladder[-1] for ladder in ladders))


def _check_same_data(first: Estimate, second: Estimate) -> None:
    if second.settings.overdispersion == "quasi":
        raise InputError(
            "A quasi-likelihood fit has no likelihood to compare. Use its Wald tests, or "
            "overdispersion='observation'."
        )
    if (first.settings.overdispersion == "eql") != (second.settings.overdispersion == "eql"):
        raise InputError("Extended quasi-likelihood fits compare only with one another.")
    check_same_rows(first.h.model, second.h.model)


def check_same_rows(one: Model, other: Model) -> None:
    """Refuse models whose likelihoods are of different data."""
    same = all(
        np.array_equal(a, b) for a, b in zip(one.response[:3], other.response[:3], strict=True)
    )
    # Equal responses at other positions are either the same rows of another table, or chance.
    if len(one.rows) != len(other.rows) or (
        one.table_rows == other.table_rows and not np.array_equal(one.rows, other.rows)
    ):
        raise InputError(
            f"The fits use different rows ({len(one.rows):,} and {len(other.rows):,} of them), so "
            "their likelihoods cannot be compared. Drop the rows with a missing value in any of "
            "the models' columns, and fit again."
        )
    if not same or one.family.continuous != other.family.continuous:
        raise InputError(
            "The fits differ in their rows, response or weights, or one is a density and the other "
            "a probability, so their likelihoods cannot be compared. Fit both to the same response."
        )


def same_fixed(one: Design, other: Design) -> bool:
    """Whether the columns are the same but for their order: a rescaling shifts REML's value."""
    if sorted(one.names) != sorted(other.names) or not np.array_equal(one.offset, other.offset):
        return False
    return np.array_equal(one.matrix[:, [one.names.index(n) for n in other.names]], other.matrix)


def contains(larger: Design, smaller: Design, weights: Floats) -> bool:
    """Whether one design can give every predictor that another can."""
    return spans(
        larger, np.vstack([whiten(smaller).columns, smaller.offset - larger.offset]), weights
    )


def same_partition(one: Grouping, other: Grouping) -> bool:
    """Whether they group the rows alike."""
    return len(one) == len(other) and one.within(other)


def nesting(smaller: HLikelihood, larger: HLikelihood) -> Nesting:
    """How one model of the same response lies within another."""
    one, other = smaller.model, larger.model
    weights = one.response.weights * one.response.trials
    is_same = one.family.name == other.family.name
    is_limit = (one.family.name, other.family.name) in LIMITS and len(larger.d) > 0
    if one.family.link != other.family.link or not (is_same or is_limit):
        return Nesting(False)
    if not contains(other.design, one.design, weights):
        return Nesting(False)
    has_dispersion = len(smaller.d) or one.dispersion is not None  # It may be held.
    if has_dispersion and not contains(larger.dispersion, smaller.dispersion, weights):
        return Nesting(False)
    for term in one.random:
        if not any(
            same_partition(term.grouping, wider.grouping)
            and term.distribution is wider.distribution
            and contains(wider.design, term.design, weights)
            for wider in other.random
        ):
            return Nesting(False)
    return Nesting(True, larger.structure.width - smaller.structure.width + is_limit)
