"""Independence Metropolis. Proposals do not depend on the chain, so they go in batches."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.random import Generator

from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.jit import jit
from marglik.samplers.adaptation import Pilot
from marglik.samplers.chains import Kernel, Steps, accepts
from marglik.samplers.density import Density
from marglik.samplers.diagnostics import relative_weights
from marglik.samplers.proposal import Proposal

_MAX_THINNING = 32


@jit
def _walk(log_weights: Floats, held: Integers, rng: Generator) -> None:
    """Fill ``held`` with the index that the chain holds after each proposal; it starts at 0."""
    current = 0
    for i in range(1, len(log_weights)):
        if accepts(log_weights[i] - log_weights[current], rng):
            current = i
        held[i - 1] = current


def held_states(log_weights: Floats, rng: Generator) -> Integers:
    """The index that a chain from the first point holds after each of the others is proposed."""
    held = np.empty(len(log_weights) - 1, np.int64)
    _walk(log_weights, held, rng)
    return held


def proposals_per_effective_draw(log_weights: Floats) -> float:
    """The autocorrelation time that weights predict: the target's mean of 2 / acceptance - 1."""
    weights = np.sort(relative_weights(log_weights)) + 1e-300
    acceptance = (np.cumsum(weights) / weights + np.arange(len(weights))[::-1]) / len(weights)
    return float(np.mean(weights * (2 / acceptance - 1)))


@dataclass(frozen=True, eq=False)
class Independence(Kernel):
    """Keeps one state in every ``thinning``, so that each draw is worth about half a free one."""

    name = "independence"
    target: Density
    proposal: Proposal
    thinning: int = 1
    warmup: int = 16

    @classmethod
    def tuned(cls, pilot: Pilot) -> Self:
        time = proposals_per_effective_draw(pilot.log_weights)
        return cls(pilot.target, pilot.proposal, int(np.clip(time - 0.8, 1, _MAX_THINNING)))

    @property
    def evaluations(self) -> float:
        return self.thinning

    def advance(self, point: Floats, count: int, rng: Generator) -> Steps:
        points = np.vstack([point, self.proposal.draw(count * self.thinning, rng)])
        values = self.target.log_density(points)
        held = held_states(values - self.proposal.log_density(points), rng)
        moved = (held == np.arange(1, len(points))).reshape(count, -1).mean(axis=1)
        kept = held[self.thinning - 1 :: self.thinning]
        return Steps(points[kept], {"lp": values[kept], "acceptance_rate": moved})
