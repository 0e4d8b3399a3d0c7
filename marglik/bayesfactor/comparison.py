"""The two sides of a test as targets, and how each lies in the model that holds them both."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from marglik.bayesfactor.estimate import Estimate
from marglik.bayesfactor.hypotheses import Restriction
from marglik.bayesfactor.sampled import Sampled
from marglik.models.region import Region
from marglik.numerics.arrays import Floats
from marglik.samplers.constrained import Constrained, Union
from marglik.samplers.density import Density, whole_space


class Nesting(NamedTuple):
    """A smaller target within a larger one, whose parameters less ``origin`` are p.

    The smaller has ``tested @ p`` = 0, and its own parameters are ``shared @ p``. That is exact
    if there is a ``restriction``; otherwise it only says which parameters correspond.
    """

    origin: Floats
    tested: Floats
    shared: Floats
    restriction: Restriction | None = None


class Bounds(NamedTuple):
    """A side's inequalities.

    Attributes
    ----------
    regions
        Disjoint pieces.
    log_share, error
        Their log prior probability at rows of parameters, and the error of that.
    """

    regions: tuple[Region, ...]
    log_share: Callable[[Floats], Floats]
    error: Estimate


def whitened(sampled: Sampled) -> Density:
    """A target in plain parameters, about its mean and in units of its covariance."""
    return sampled.target.plain().moved(sampled.pilot.proposal.mean, sampled.pilot.proposal.factor)


@dataclass(frozen=True, eq=False)
class Side:
    """One hypothesis.

    Attributes
    ----------
    free
        Its posterior under its equalities alone.
    nesting
        How that lies in the full model; None if it is the full model, or there is none.
    error
        The error of the constants in its density.
    linear
        Gives ``free`` whitened, in parameters on which the bounds are linear.
    """

    label: str
    priors: Mapping[str, str]
    free: Sampled
    nesting: Nesting | None = None
    bounds: Bounds | None = None
    error: Estimate = field(default_factory=lambda: Estimate(0.0))
    linear: Callable[[Sampled], Density] = whitened

    @cached_property
    def sampled(self) -> Sampled:
        """Its posterior, whose integral is its evidence."""
        if self.bounds is None:
            return self.free
        (regions, log_share, _), base = self.bounds, self.linear(self.free)
        pieces = tuple(Constrained.of(base, region, log_share) for region in regions)
        return Sampled(Union(pieces=pieces, **whole_space(base.dimension)), self.free.runner)

    @property
    def total_error(self) -> Estimate:
        return self.error + self.bounds.error if self.bounds else self.error

    def steps(self, full: Sampled) -> list[tuple[Sampled, Sampled, Nesting]]:
        """From the full model down to this side: each larger target, smaller one and nesting."""
        found = [(full, self.free, self.nesting)] if self.nesting else []
        if isinstance(union := self.sampled.raw, Union):
            raw = union.pieces[0]
            # Both are whitened about the same point; the scales of their parameters may differ.
            own = np.linalg.norm(whitened(self.free).basis, axis=1)
            shared = np.linalg.inv(raw.base.basis) * np.linalg.norm(raw.base.basis, axis=1) / own
            found.append((self.free, self.sampled, Nesting(0 * own, shared[:0], shared)))
        return found


class Quantity(NamedTuple):
    """Something that a hypothesis is about, as plots show it.

    Attributes
    ----------
    marks
        The values at which the hypotheses fix or bound it.
    values, prior
        From rows of the full model's parameters: its value at each; and, given a grid too, its
        prior density there.
    """

    name: str
    marks: tuple[float, ...]
    values: Callable[[Floats], Floats]
    prior: Callable[[Floats, Floats], Floats]
    least: float = -np.inf


@dataclass(frozen=True, eq=False)
class Comparison:
    """A null hypothesis against its alternative.

    Attributes
    ----------
    full
        The posterior in which both are nested, if there is one.
    rescaled
        The same comparison with the scale of the tested prior multiplied, on the same parameters.
    scaled
        The parameters that this prior covers.
    pseudo_posteriors
        Savage-Dickey's, by the smaller target, so that a longer run need not warm up again.
    """

    null: Side
    alternative: Side
    full: Sampled | None
    rescaled: Callable[[float], "Comparison"]
    scaled: tuple[str, ...] = ()
    quantities: tuple[Quantity, ...] = ()
    notes: tuple[str, ...] = ()
    pseudo_posteriors: dict[Sampled, Sampled | None] = field(default_factory=dict, init=False)

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.null, self.alternative
