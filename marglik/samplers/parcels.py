"""Tasks for other processes, packed so that what they have in common is sent once.

A task is pickled as a tree of parcels, each with a token. A small parcel travels inside its
parent. A large one goes to a depot, where workers find it. A worker keeps what it has unpacked
until the call ends, and so also lays out a model's rows and compiles its functions only once.
"""

import io
import pickle
import tempfile
import threading
import uuid
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import cloudpickle
import numpy as np

from marglik.models.model import Model
from marglik.numerics.native import single_threaded_blas

_LARGE_BYTES = 8192
# A process pool cannot be told that a call has ended, so its workers keep only the latest few.
_CALLS_KEPT = 2
_unpacked: OrderedDict[str, dict[int, Any]] = OrderedDict()
_unpacking = threading.RLock()

type Fetch = Callable[[], bytes]


class Depot(Protocol):
    """Takes bytes, and gives a function that returns them in any worker."""

    executor: Executor

    def put(self, content: bytes) -> Fetch: ...

    def close(self) -> None: ...


class Folder:
    """The depot of processes on this machine: a private temporary folder."""

    def __init__(self, executor: Executor) -> None:
        self.executor, self._folder = executor, tempfile.TemporaryDirectory(prefix="marglik-")

    def put(self, content: bytes) -> Fetch:
        path = Path(self._folder.name, uuid.uuid4().hex)
        path.write_bytes(content)
        return path.read_bytes

    def close(self) -> None:
        self._folder.cleanup()


class Parcel(NamedTuple):
    """An object of one call: its pickle, or the way to that. Calling it calls the object."""

    call: str
    token: int
    content: bytes | Fetch

    def __call__(self, *arguments: Any) -> Any:
        with single_threaded_blas():
            return self.unpacked()(*arguments)

    def unpacked(self) -> Any:
        with _unpacking:
            known = _unpacked.setdefault(self.call, {})
            _unpacked.move_to_end(self.call)
            while len(_unpacked) > _CALLS_KEPT:
                _unpacked.popitem(last=False)
            if self.token not in known:
                content = self.content if isinstance(self.content, bytes) else self.content()
                known[self.token] = _Unpickler(io.BytesIO(content)).load()
            return known[self.token]


def forget(call: str) -> None:
    """Free what this worker holds of a call."""
    with _unpacking:
        _unpacked.pop(call, None)


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, pid: Any) -> Any:
        return Parcel(*pid).unpacked()


def _is_lasting(item: object) -> bool:
    """Whether many tasks may share it: data, or an object of ours that rebuilds its caches."""
    if type(item) is np.ndarray:
        return item.nbytes >= _LARGE_BYTES
    state = getattr(type(item), "__getstate__", None)
    return isinstance(item, Model) or getattr(state, "__module__", "").startswith("marglik.")


class Courier(ExitStack):
    """Packs the tasks of one call, during which nothing that it has packed may change."""

    def __init__(self, depot: Callable[[str], Depot]) -> None:
        super().__init__()
        self._call = uuid.uuid4().hex
        self._depot = depot(self._call)
        self.executor = self._depot.executor
        self.callback(self._depot.close)
        # The objects are held too, so that no other takes their id.
        self._packed: dict[int, tuple[object, Parcel]] = {}

    def pack(self, root: object) -> Parcel:
        """The parcel of an object; whatever of it was packed before is not sent again."""
        if id(root) not in self._packed:
            courier, buffer = self, io.BytesIO()

            class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
                def persistent_id(self, item: object) -> Any:
                    is_own = item is not root and _is_lasting(item)
                    return tuple(courier.pack(item)) if is_own else None

            Pickler(buffer).dump(root)
            content = buffer.getvalue()
            way = self._depot.put(content) if len(content) >= _LARGE_BYTES else content
            self._packed[id(root)] = root, Parcel(self._call, id(root), way)
        return self._packed[id(root)][1]
