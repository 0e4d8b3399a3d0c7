"""The depot of a Dask cluster. This module alone needs ``distributed``.

Parcels go as worker plugins. The scheduler hands those to every worker, and to any that joins or
restarts later; so a task depends on no other, and Dask can simply run it again if its worker dies.
"""

import uuid
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from typing import Any

from distributed import Client, WorkerPlugin

from marglik.numerics.threads import spans
from marglik.samplers.parcels import Fetch, forget

# Dask's messages cannot hold a string of 2 GiB.
_MESSAGE_BYTES = 2**27
_ATTEMPTS = 3
_held: dict[str, bytes] = {}


class Delivery(WorkerPlugin):
    """Some bytes, which a worker holds under this name until the call ends."""

    def __init__(self, call: str, name: str, content: bytes) -> None:
        self.call, self.name, self.content = call, name, content

    def setup(self, worker: Any) -> None:
        _held[str(self.name)] = self.content

    def teardown(self, worker: Any) -> None:
        _held.pop(str(self.name), None)
        forget(self.call)


def _joined(names: list[str]) -> bytes:
    return b"".join(_held[name] for name in names)


class Cluster:
    """The depot behind a client, or behind the executor that its ``get_executor`` gave."""

    def __init__(self, given: Any, call: str) -> None:
        self._client: Any = given if isinstance(given, Client) else given._client
        self.executor: Executor = given.get_executor() if given is self._client else given
        self._call = call
        self._names: list[str] = []

    def put(self, content: bytes) -> Fetch:
        first = len(self._names)
        for part in spans(len(content), _MESSAGE_BYTES):
            self._names.append(f"marglik-{uuid.uuid4().hex}")
            self._deliver(Delivery(self._call, self._names[-1], content[part]))
        return partial(_joined, self._names[first:])

    def _deliver(self, delivery: Delivery) -> None:
        for _ in range(_ATTEMPTS - 1):
            with suppress(OSError):  # A worker died as it was being served.
                self._client.register_plugin(delivery)
                return
        self._client.register_plugin(delivery)

    def close(self) -> None:
        for name in self._names:
            # A worker that has gone holds nothing, and the results are in hand.
            with suppress(OSError, KeyError, ValueError, RuntimeError):
                self._client.unregister_worker_plugin(name)
