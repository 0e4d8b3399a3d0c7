"""A model whose effects all belong to the levels of one factor, as a sum over those levels."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from marglik.models.effects import StudentEffects
from marglik.models.joint import Joint
from marglik.models.structured.formula_latent import FormulaLatent
from marglik.models.structured.outcome import Outcome
from marglik.models.structured.terms import Effects
from marglik.models.traced_family import row_log_densities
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
    places
        The coordinates of the effects, as (effect, level), an awkward one first.
    weighted
        Σᵢ wᵢhᵢ, of a point followed by w. Its gradient in w holds each hᵢ.
    """

    places: Integers
    weighted: Joint

    @classmethod
    def of(cls, latent: FormulaLatent) -> Self | None:
        """None unless the model is such a sum."""
        terms = sorted(latent.effects, key=lambda effects: not is_awkward(effects))
        if not terms or type(latent.outcome) is not Outcome:
            return None
        lead = terms[0].term.grouping
        count, first, places = len(lead), np.unique(lead.codes, return_index=True)[1], []
        point = functions.point(latent.size + count)
        weights, values = point[latent.size :], latent.unpacked(point)[0]
        parts: list[Any] = []
        for effects in terms:
            grouping = effects.term.grouping
            if effects.term.field or len(grouping) != count or not lead.within(grouping):
                return None
            order = grouping.codes[first]
            places.append(latent.places([effects.u]).reshape(-1, count)[:, order])
            parts += [
                (k[order] * weights).sum() for k in effects.kernels(values, values[effects.u])
            ]
        given, model = latent.given(values), latent.model
        rows = row_log_densities(model.family, model.response, given.etas[0], given.log_dispersion)
        total = sum(parts, (rows * weights[lead.codes]).sum())
        return cls(np.vstack(places), TracedJoint(total, latent.size + count))
