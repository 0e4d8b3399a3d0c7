"""Whether one formula model lies within another, when either has a structure."""

from typing import NamedTuple

import numpy as np

from marglik.likelihood.comparison import LIMITS, contains, same_partition
from marglik.models.design import Design
from marglik.models.effects import StudentEffects
from marglik.models.model import Model
from marglik.models.random_terms import RandomTerm, intercept_design
from marglik.models.structured.fields import Known, Series
from marglik.models.structured.whole import WholeOutcome
from marglik.numerics.arrays import Floats


class Within(NamedTuple):
    """How many parameters the smaller model puts on a bound, and if it leaves one undefined."""

    at_boundary: int
    loses_parameter: bool


def within(one: Model, other: Model) -> Within | None:
    """None unless the first is a case of the second."""
    if isinstance(one.outcome, WholeOutcome) and isinstance(other.outcome, WholeOutcome):
        one, other = one.outcome.comparable(one), other.outcome.comparable(other)
    names = one.family.name, other.family.name
    is_limit = names in LIMITS or names == ("multinomial", "dirichlet_multinomial")
    is_limit &= other.dispersion is None or bool(other.dispersion.names)  # A held shape has none.
    if one.family.link != other.family.link or not (
        one.family.name == other.family.name or is_limit
    ):
        return None
    weights = (
        np.ones(len(one.design.matrix))
        if one.outcome
        else one.response.weights * one.response.trials
    )
    if type(one.outcome) is not type(other.outcome) or not contains(
        other.design, one.design, weights
    ):
        return None
    if one.family.dispersion and (one.dispersion or other.dispersion):
        constant = intercept_design(len(one.rows))
        own = one.response.weights * one.response.trials
        if not contains(other.dispersion or constant, one.dispersion or constant, own):
            return None
    if not all(_has_columns(other.effect_spreads.get(r), d) for r, d in one.effect_spreads.items()):
        return None
    bounds, used = int(is_limit), {id(term): 0 for term in other.terms}
    for term in one.terms:
        costs = {id(wider): _cost(term, wider, weights) for wider in other.terms}
        found = [(cost, key) for key, cost in costs.items() if cost is not None]
        if not found:
            return None
        bounds, key = bounds + min(found)[0], min(found)[1]
        used[key] += len(term.names)
    lost = False
    for term in other.terms:
        if term.role == "residual":
            bounds += not used[id(term)] and _stops_at_zero(term)
            continue
        bounds += len(term.names) - used[id(term)]
        has_own = (term.field and term.field.parameter) or _has_free_df(term)
        lost |= not used[id(term)] and bool(
            has_own or f"log_sd({term.group})" in other.effect_spreads
        )
    return Within(bounds, lost)


def _has_columns(larger: Design | None, smaller: Design) -> bool:
    return larger is not None and set(smaller.names) <= set(larger.names)


def _has_free_df(term: RandomTerm) -> bool:
    return isinstance(term.distribution, StudentEffects) and term.distribution.df is None


def _stops_at_zero(term: RandomTerm) -> bool:
    return term.field is not None and term.field.declaration.lower == 0


def _cost(term: RandomTerm, wider: RandomTerm, weights: Floats) -> int | None:
    """The bounds that make the wider term into this one; None if nothing does."""
    if term.role != wider.role or not contains(wider.design, term.design, weights):
        return None
    is_plain = term.field is None and term.distribution.name == "normal"
    if isinstance(field := wider.field, Series):
        owners = field.owners[wider.grouping.codes]
        pairs = len(np.unique(owners * len(term.grouping) + term.grouping.codes))
        if is_plain and pairs == len(term.grouping) == owners.max() + 1:
            return 1  # rho is 1.
    if not same_partition(term.grouping, wider.grouping) and not _same_areas(term, wider):
        return None
    if is_plain and field is not None:
        return int(_stops_at_zero(wider)) if field.parameter else None
    if _has_free_df(wider) and (is_plain or isinstance(term.distribution, StudentEffects)):
        return int(is_plain)
    if field is None or term.field is None:
        return (
            0 if field is term.field and term.distribution.name == wider.distribution.name else None
        )
    return 0 if _same_field(term, wider) else None


def _same_areas(term: RandomTerm, wider: RandomTerm) -> bool:
    """A map may have levels that no row has."""
    return isinstance(wider.field, Known) and np.array_equal(
        term.grouping.codes, wider.grouping.codes
    )


def _same_field(term: RandomTerm, wider: RandomTerm) -> bool:
    one, other = term.field, wider.field
    if isinstance(one, Series) and isinstance(other, Series):
        return all(map(np.array_equal, one.links, other.links))
    if isinstance(one, Known) and isinstance(other, Known) and type(one) is type(other):
        return one.matrix.shape == other.matrix.shape and not (one.matrix != other.matrix).nnz
    return False
