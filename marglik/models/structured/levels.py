"""A model whose effects all lie within the levels of one factor, as a sum over those levels."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from marglik.models.effects import StudentEffects
from marglik.models.random_terms import Grouping, RandomTerm
from marglik.models.structured.fields import Series
from marglik.models.structured.formula_latent import FormulaLatent
from marglik.models.structured.terms import Effects
from marglik.models.traced_joint import TracedJoint
from marglik.numerics.arrays import Integers
from marglik.numerics.tracing import functions


def is_awkward(effects: Effects) -> bool:
    """Whether their conditional density can be far from normal, with normal errors too."""
    return bool(effects.term.role) or isinstance(effects.term.distribution, StudentEffects)


@dataclass(frozen=True, eq=False)
class Levels:
    """h = c(θ) + Σᵢ hᵢ(θ, uᵢ).

    Attributes
    ----------
    first
        The coordinate of each level's leading effect, which is an awkward one if any can be.
    others, owners
        The ascending coordinates of the other effects, and the level of each.
    is_flat
        Whether every level has just one of each term's effects.
    weighted
        Σᵢ wᵢhᵢ, of a point followed by w. Its gradient in w holds each hᵢ.
    """

    first: Integers
    others: Integers
    owners: Integers
    is_flat: bool
    weighted: TracedJoint

    @classmethod
    def of(cls, latent: FormulaLatent) -> Self | None:
        """None unless the model is such a sum."""
        terms = sorted(latent.effects, key=lambda e: (not is_awkward(e), len(e.term.grouping)))
        model, outcome = latent.model, latent.outcome
        if not terms or terms[0].term.field or not outcome.splits():
            return None
        lead = terms[0].term.grouping
        if not all(_lies_within(term, lead) for term in model.terms):
            return None
        point = functions.point(latent.size + len(lead))
        weights, given = point[latent.size :], latent.given(latent.unpacked(point)[0])
        values, owners, parts = given.values, np.full(latent.size, -1), list[Any]()
        for effects in terms:
            own, field, u = _levels_of(effects.term, lead), effects.term.field, values[effects.u]
            owners[latent.spans[effects.u]] = np.tile(own, effects.width)
            if isinstance(field, Series):
                parts.append(field.weighted_kernel(u[0], values[effects.rho], weights[own]))
            else:
                parts += [(kernel * weights[own]).sum() for kernel in effects.kernels(values, u)]
        total = sum(parts, outcome.weighted_log_density(given, weights[lead.codes]))
        first = latent.places([terms[0].u])[: len(lead)]
        others = np.setdiff1d(np.flatnonzero(owners >= 0), first)
        is_flat = all(len(effects.term.grouping) == len(lead) for effects in terms)
        return cls(first, others, owners[others], is_flat, TracedJoint(total, point.size))


def _levels_of(term: RandomTerm, lead: Grouping) -> Integers:
    levels = np.zeros(len(term.grouping), np.int64)
    levels[term.grouping.codes] = lead.codes
    return levels


def _lies_within(term: RandomTerm, lead: Grouping) -> bool:
    if isinstance(term.field, Series):
        earlier, later = _levels_of(term, lead)[np.array(term.field.links[:2])]
        return term.grouping.within(lead) and bool((earlier == later).all())
    return term.field is None and term.grouping.within(lead)
