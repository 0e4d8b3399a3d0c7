"""One set of threads for a call, shared by its tasks and by the blocks of rows within a task.

Rows are cut by their count alone and sums are taken in order, so no result depends on the threads.
"""

import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any

_here = threading.local()


def cores() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Team(ThreadPoolExecutor):
    """Threads on which ``shared`` spreads work: their own, or that of a thread that leads them."""

    def __init__(self, size: int) -> None:
        super().__init__(size, initializer=self._join)
        self.size = size

    def _join(self) -> None:
        _here.team = self

    @contextmanager
    def led(self) -> Iterator[None]:
        """Serve the calling thread, and then disband."""
        before, _here.team = getattr(_here, "team", None), self
        try:
            yield
        finally:
            _here.team = before
            self.shutdown(cancel_futures=True)


@contextmanager
def some_team() -> Iterator[None]:
    """The calling thread's team; if it has none, a thread for each core."""
    if getattr(_here, "team", None):
        yield
    else:
        with Team(cores()).led():
            yield


def shared[A, T](work: Callable[[A], T], parts: Sequence[A]) -> list[T]:
    """``work`` on each part, by the caller and by those of its team who are idle.

    The caller never waits for a thread to come free, so tasks on the team may call this too.
    """
    team: Team | None = getattr(_here, "team", None)
    if team is None or team.size == 1 or len(parts) == 1:
        return [work(part) for part in parts]
    results: list[Any] = [None] * len(parts)
    tickets, stopped = itertools.count(), threading.Event()

    def take_turns() -> None:
        while (turn := next(tickets)) < len(parts) and not stopped.is_set():
            results[turn] = work(parts[turn])

    helpers = [
        team.submit(copy_context().run, take_turns) for _ in range(min(team.size, len(parts)) - 1)
    ]
    try:
        take_turns()
    except BaseException:
        stopped.set()
        raise
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return results


def spans(count: int, size: int) -> list[slice]:
    """``range(count)`` in pieces of ``size``."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
