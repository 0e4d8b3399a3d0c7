"""What a kernel is, and running several chains of one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.random import Generator

from marglik.numerics.arrays import Floats
from marglik.numerics.jit import inline
from marglik.numerics.threads import spans
from marglik.samplers.density import Density
from marglik.samplers.runner import PIECE, Runner


class Steps(NamedTuple):
    """Points, and statistics of the steps to them by name, along leading (chain and) draw axes."""

    points: Floats
    stats: dict[str, Floats]


class Mover(ABC):
    """A Markov kernel. It is fixed once tuned, and its whole state is the point."""

    name: ClassVar[str]
    #: The draws that a chain discards by default.
    warmup: int

    @property
    @abstractmethod
    def evaluations(self) -> float:
        """The work of one draw, in evaluations of the log density."""

    @property
    @abstractmethod
    def work(self) -> float:
        """The same in rough nanoseconds, by counts."""

    @abstractmethod
    def advance(self, point: Floats, count: int, rng: Generator) -> Steps:
        """Take ``count`` draws, starting from ``point``."""


class Kernel(Mover):
    """A Markov kernel on a target."""

    target: Density

    @property
    def work(self) -> float:
        return self.evaluations * self.target.cost


@inline
def accepts(log_ratio: float, rng: Generator) -> bool:
    """The Metropolis-Hastings decision; a ratio that is NaN rejects."""
    return log_ratio > -rng.standard_exponential()


def _advance(
    kernel: Mover, point: Floats, counts: list[int], rng: Generator
) -> tuple[list[Steps], Generator]:
    found = []
    for count in counts:
        found.append(kernel.advance(point, count, rng))
        point = found[-1].points[-1].copy()
    # The generator goes back too, because another process advances only its own copy.
    return found, rng


class Chains:
    """One chain from each row of ``starts``.

    Attributes
    ----------
    done, points, generators
        The steps that every chain has taken, warm-up included; and all that the next depend on.
    """

    def __init__(
        self, kernel: Mover, starts: Floats, draws: int, warmup: int | None, runner: Runner
    ) -> None:
        self.kernel, self.runner = kernel, runner
        self.warmup = kernel.warmup if warmup is None else warmup
        self.done, self.total = 0, self.warmup + draws
        self.points = np.array(starts, order="C")
        self.generators = [runner.generator() for _ in starts]
        self._task = partial(_advance, kernel)
        self._piece = int(np.clip(PIECE / kernel.work, math.ceil(16 / kernel.evaluations), 4096))

    def advance(self) -> Iterator[tuple[int, int, Steps]]:
        """Move all chains on a little; give each kept piece with its chain and first draw."""
        piece, chains, runner = self._piece, len(self.points), self.runner
        together = np.clip(runner.trip * PIECE / (piece * self.kernel.work), 1, runner.trip)
        length = min(piece * int(together), self.total - self.done)
        counts = [span.stop - span.start for span in spans(length, piece)]
        arguments = self.points.copy(), [counts] * chains, self.generators
        results = list(runner.map(self._task, *arguments, work=chains * length * self.kernel.work))
        for turn, count in enumerate(counts):
            skipped = max(self.warmup - self.done, 0)
            for chain, (found, self.generators[chain]) in enumerate(results):
                points, stats = found[turn]
                self.points[chain] = points[-1]
                if skipped < count:
                    kept = Steps(points[skipped:], {k: v[skipped:] for k, v in stats.items()})
                    yield chain, self.done + skipped - self.warmup, kept
            self.done += count
        runner.report(f"Sampling ({self.kernel.name})", self.done, self.total)


def pieces(
    kernel: Mover, starts: Floats, draws: int, warmup: int | None, runner: Runner
) -> Iterator[tuple[int, int, Steps]]:
    """Run one chain from each row of ``starts``; give each piece with its chain and first draw."""
    chains = Chains(kernel, starts, draws, warmup, runner)
    while chains.done < chains.total:
        yield from chains.advance()


class Kept:
    """Every point of some chains, and their statistics, as (chain, draw, ...)."""

    def __init__(self, chains: int, draws: int, dimension: int) -> None:
        self.points = np.empty((chains, draws, dimension))
        self.stats: dict[str, Floats] = {}

    def add(self, chain: int, first: int, steps: Steps) -> None:
        at = slice(first, first + len(steps.points))
        self.points[chain, at] = steps.points
        for name, values in steps.stats.items():
            if name not in self.stats:
                self.stats[name] = np.empty(self.points.shape[:2], values.dtype)
            self.stats[name][chain, at] = values

    def first(self, draws: int) -> dict[str, Floats]:
        """Views of each array's first draws; a statistic's name starts with a colon."""
        stats = {f":{name}": values for name, values in self.stats.items()}
        return {name: a[:, :draws] for name, a in ({"points": self.points} | stats).items()}

    def shorten(self, draws: int) -> None:
        self.points = self.points[:, :draws]
        self.stats = {name: values[:, :draws] for name, values in self.stats.items()}


def run_chains(
    kernel: Mover, starts: Floats, draws: int, runner: Runner, warmup: int | None = None
) -> Steps:
    """Run one chain from each row of ``starts``, and keep every draw."""
    kept = Kept(len(starts), draws, starts.shape[1])
    for piece in pieces(kernel, starts, draws, warmup, runner):
        kept.add(*piece)
    return Steps(kept.points, kept.stats)
