"""Where the work runs: seeds, threads or an executor, and the progress bar.

Work is cut into short pieces by counts alone. So results do not depend on the number of workers,
and Ctrl-C is heard between pieces.
"""

import copy
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.random import SFC64, Generator, SeedSequence

from marglik.errors import InputError
from marglik.numerics.arrays import Floats
from marglik.numerics.native import single_threaded_blas
from marglik.numerics.threads import Team, cores, spans
from marglik.samplers.density import Density

if TYPE_CHECKING:
    from marglik.samplers.parcels import Courier

#: Nanoseconds, by counts, of one piece of work.
PIECE = 3e7
_WORTH_THREADS = 2e6
# A task in another process costs tens of milliseconds to send, so it takes this many pieces.
_PIECES_A_TRIP = 16
_QUIET_SECONDS = 1.5


def whole_number(name: str, value: object, least: int) -> int:
    """Check an option that counts something."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def _courier(executor: Any) -> "Courier | None":
    """What sends data once to this executor's processes, if it is of a kind that allows that."""
    dask = sys.modules.get("distributed")
    if dask and isinstance(executor, dask.Client | dask.cfexecutor.ClientExecutor):
        from marglik.samplers import cluster, parcels

        return parcels.Courier(partial(cluster.Cluster, executor))
    if isinstance(executor, ProcessPoolExecutor):
        from marglik.samplers import parcels

        return parcels.Courier(lambda _: parcels.Folder(executor))
    if executor is not None and not isinstance(executor, Executor):
        raise InputError(
            "executor must be a concurrent.futures.Executor or a Dask Client, not "
            f"{type(executor).__name__}."
        )
    return None


def _in_turn[T](task: Callable[[Any], T], items: list[Any]) -> list[T]:
    return [task(item) for item in items]


def _alone[T](task: Callable[[Any, "Runner"], T], item: Any, seeds: SeedSequence) -> T:
    with Runner(0, 1, progress=False) as runner:
        return task(item, runner._seeded(seeds))


class Runner(ExitStack):
    """The context of one call that draws."""

    def __init__(
        self,
        seed: int | None = None,
        workers: int | None = None,
        executor: Executor | None = None,
        progress: bool = True,
    ) -> None:
        super().__init__()
        if seed is None:
            seed = int(np.random.default_rng().integers(2**31))
        self.seed = whole_number("seed", seed, 0)
        self._seeds = SeedSequence(self.seed)
        self._threads = Team(cores() if workers is None else whole_number("workers", workers, 1))
        self._executor = executor
        self._courier: Courier | None = None
        is_near = executor is None or isinstance(executor, ThreadPoolExecutor)
        #: How many pieces of work one task should take.
        self.trip = 1 if is_near else _PIECES_A_TRIP
        self._show_from = time.monotonic() + (_QUIET_SECONDS if progress else np.inf)
        self._bar: Any = None
        self._parent: Runner | None = None

    def __enter__(self) -> Self:
        if courier := _courier(self._executor):
            self._courier, self._executor = self.enter_context(courier), courier.executor
        self.enter_context(single_threaded_blas())
        self.enter_context(self._threads.led())
        return self

    def generator(self) -> Generator:
        """A new stream, independent of all before it."""
        return Generator(SFC64(self._seeds.spawn(1)[0]))

    def map[T](self, task: Callable[..., T], *arguments: Iterable[Any], work: float) -> Iterator[T]:
        """Run the tasks in order, on threads if ``work``, in nanoseconds, is enough to share.

        Data belong in ``task``, which another process is sent once, and not in the arguments.
        """
        if work < _WORTH_THREADS or (self._threads.size == 1 and self._executor is None):
            return map(task, *arguments)
        sent: Any = self._courier.pack(task) if self._courier else task
        return (self._executor or self._threads).map(sent, *arguments)

    def each[A, T](self, task: Callable[[A, "Runner"], T], items: Iterable[A]) -> Iterator[T]:
        """Run whole analyses, each with streams of its own.

        An executor takes one to a worker. Without one they take turns, each on all the threads.
        """
        seeds = self._seeds.spawn(len(items := list(items)))
        if self._executor is None:
            return map(task, items, map(self._seeded, seeds))
        return self.map(partial(_alone, task), items, seeds, work=math.inf)

    def _seeded(self, seeds: SeedSequence) -> "Runner":
        other = copy.copy(self)
        other._seeds, other._parent = seeds, self
        return other

    def log_density(
        self, target: Density, points: Floats, stage: str | None = "Evaluating"
    ) -> Floats:
        """A target's log density at each point along the last axis."""
        flat = points.reshape(math.prod(points.shape[:-1]), points.shape[-1])
        size = int(np.clip(PIECE / target.cost, 48, 4096))
        pieces = [flat[span] for span in spans(len(flat), size)]
        # A dear piece is a trip by itself.
        together = int(np.clip(self.trip * PIECE / (size * target.cost), 1, self.trip))
        trips = [pieces[span] for span in spans(len(pieces), together)]
        task, values = partial(_in_turn, target.log_density), []
        for found in self.map(task, trips, work=len(flat) * target.cost):
            values += found
            if stage:
                self.report(stage, len(values), len(pieces))
        return np.concatenate(values).reshape(points.shape[:-1])

    def report(self, stage: str, done: int, total: int) -> None:
        """Update the progress bar, which appears once the call has proved long."""
        if self._parent:
            return self._parent.report(stage, done, total)
        if time.monotonic() < self._show_from:
            return
        if self._bar is None:
            from rich.console import Console
            from rich.progress import Progress

            console = Console(stderr=True)
            hidden = not (console.is_terminal or console.is_jupyter)
            self._bar = Progress(console=console, transient=True, disable=hidden)
            self._bar.add_task(stage)
            if not hidden:
                self.enter_context(self._bar)
        self._bar.update(self._bar.task_ids[0], description=stage, completed=done, total=total)
