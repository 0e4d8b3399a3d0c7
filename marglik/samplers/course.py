"""The long run whose draws a user gets: it outlasts Ctrl-C, and with a checkpoint a kill."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.random import SFC64, Generator

from marglik.numerics.arrays import Floats
from marglik.samplers.chains import Chains, Mover, Steps
from marglik.samplers.checkpoint import Checkpoint, digest
from marglik.samplers.runner import Runner


class Keeper(Protocol):
    """Where draws are kept. ``stats`` gets a (chain, draw) array for each name as it appears."""

    stats: dict[str, Floats]

    def first(self, draws: int) -> dict[str, Floats]:
        """Views of each array's first draws; a statistic's name starts with a colon."""

    def shorten(self, draws: int) -> None:
        """Keep only the first draws."""


@dataclass
class Course:
    """What was asked for; ``kept`` is how many draws each chain has reached."""

    draws: int
    warmup: int | None
    runner: Runner
    checkpoint: Checkpoint | None = None
    kept: int = 0

    def run(
        self,
        kernel: Mover,
        starts: Floats,
        keeper: Keeper,
        add: Callable[[int, int, Steps], None],
        streams: Sequence[Generator] = (),
    ) -> None:
        """Run a chain from each start, and ``add`` each piece, with its chain and first draw.

        ``streams`` are the generators that ``add`` draws from.
        """
        chains, file = Chains(kernel, starts, self.draws, self.warmup, self.runner), self.checkpoint
        trial = file and _trial(kernel, starts)

        def position() -> dict[str, Any]:
            states = [rng.bit_generator.state for rng in (*chains.generators, *streams)]
            kept = max(chains.done - chains.warmup, 0)
            return {"trial": trial, "done": chains.done, "kept": kept, "states": states}

        def save() -> None:
            if file and state["done"] > file.state.get("done", -1):
                file.save(state, keeper.first(state["kept"]) | {"at": points})

        if file and file.state:
            if file.state.get("trial") != trial:
                raise file.mismatch("made with other priors or functions, or on other hardware")
            self._restore(file, chains, keeper, streams)
        # One assignment takes both, so that Ctrl-C never finds them half way through a round.
        state, points = position(), chains.points.copy()
        try:
            while chains.done < chains.total:
                if file and file.is_due:
                    save()
                for piece in chains.advance():
                    add(*piece)
                state, points = position(), chains.points.copy()
        except KeyboardInterrupt:
            if not state["kept"]:
                raise
        finally:
            save()
        self.kept = state["kept"]
        keeper.shorten(self.kept)

    def _restore(
        self, file: Checkpoint, chains: Chains, keeper: Keeper, streams: Sequence[Generator]
    ) -> None:
        chains.done, chains.points = file.state["done"], file.arrays.pop("at")
        for rng, state in zip((*chains.generators, *streams), file.state["states"], strict=True):
            rng.bit_generator.state = state
        for name, values in file.arrays.items():
            if name.startswith(":"):
                keeper.stats[name[1:]] = np.empty((len(values), self.draws), values.dtype)
        for name, view in keeper.first(file.state["kept"]).items():
            view[...] = file.arrays.pop(name)


def _trial(kernel: Mover, starts: Floats) -> str:
    """A hash of two draws, which any change in the target or in the tuning would move."""
    points, stats = kernel.advance(starts[0].copy(), 2, Generator(SFC64(0)))
    return digest([starts, points, *stats.values()])
