"""A target with the draws that estimators share, each made when it is first needed."""

from functools import cached_property
from typing import NamedTuple

from marglik.bayesfactor.estimate import chain_doubt
from marglik.numerics.arrays import Floats
from marglik.samplers import collapsed
from marglik.samplers.adaptation import Pilot, adapt
from marglik.samplers.density import Density
from marglik.samplers.runner import Runner
from marglik.samplers.selection import Sampler, choose

CHAINS = 4


class Draws(NamedTuple):
    """Chains in the whitened target's coordinates, and why they may mislead (empty if not)."""

    points: Floats
    log_density: Floats
    doubt: str


class Sampled:
    """One target of a Bayes factor. ``draws`` always counts the draws of each chain."""

    def __init__(self, raw: Density, runner: Runner) -> None:
        self.raw, self.runner = raw, runner
        self._chains: dict[int, Draws] = {}
        self._weights: dict[int, Floats] = {}
        self._latest: Floats | None = None

    def forget(self) -> None:
        """Make the next estimates independent of those so far."""
        self._chains, self._weights = {}, {}

    def typical(self, count: int) -> Floats:
        """Parameters that are roughly draws, from what has been run already."""
        if self._latest is None:
            return self.target.parameters(self.pilot.resample(count, self.runner.generator()))
        points = self._latest.reshape(-1, self.raw.dimension)
        return self.target.parameters(points[:: -(-len(points) // count)])

    @cached_property
    def pilot(self) -> Pilot:
        if collapsed.suits(self.raw):  # Its joint mode may lie at the bottom of a funnel.
            known = collapsed.Collapsed.of(self.raw).moments(self.runner.generator())
            return adapt(self.raw, self.runner, known=known)
        return adapt(self.raw, self.runner)

    @property
    def target(self) -> Density:
        """The target, whitened about its main mode."""
        return self.pilot.target

    @cached_property
    def sampler(self) -> Sampler:
        return choose(self.pilot, self.runner)

    def fresh(self, draws: int) -> Draws:
        """Chains that are independent of all others."""
        points, stats = self.sampler.run(draws, CHAINS, self.runner)
        values = stats["lp"] if "lp" in stats else self.runner.log_density(self.target, points)
        self._latest = points
        return Draws(points, values, chain_doubt(points))

    def chains(self, draws: int) -> Draws:
        """The chains that estimators share."""
        if draws not in self._chains:
            self._chains = {draws: self.fresh(draws)}
        return self._chains[draws]

    def chain_weights(self, draws: int) -> Floats:
        """Log of target over proposal, at the shared chains."""
        chains = self.chains(draws)
        return chains.log_density - self.pilot.proposal.log_density(chains.points)

    def proposal_weights(self, draws: int) -> Floats:
        """Log of target over proposal, at as many independent proposals."""
        if draws not in self._weights:
            proposal = self.pilot.proposal
            points = proposal.draw(CHAINS * draws, self.runner.generator())
            values = self.runner.log_density(self.target, points)
            self._weights = {draws: values - proposal.log_density(points)}
        return self._weights[draws]
