"""A file from which chains go on as if they had never stopped.

It is a NumPy archive of arrays and one JSON text, so reading it runs no code. It holds no kernel:
tuning is repeated from the seed, and a trial draw shows that it came out the same.
"""

import hashlib
import json
import os
import time
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from marglik.errors import InputError
from marglik.numerics.arrays import Floats

_FORMAT = "marglik checkpoint 1"
# A save waits for a second, and for this many times as long as the last one took.
_LEAST_SECONDS, _PATIENCE = 1.0, 20


def digest(arrays: Iterable[Any]) -> str:
    """A hash of these arrays' values."""
    found = hashlib.sha256()
    for array in arrays:
        found.update(np.ascontiguousarray(array).data)
    return found.hexdigest()


class Checkpoint:
    """The file of a run with these ``settings``; one that another run wrote is refused.

    Attributes
    ----------
    state, arrays
        What the file held at the start; empty if there was none.
    """

    def __init__(self, path: str | os.PathLike[str], settings: Mapping[str, Any]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"checkpoint must be the path of a file, not {path!r}.")
        self.path, self.settings = Path(path), dict(settings)
        self.state: dict[str, Any] = {}
        self.arrays: dict[str, Floats] = {}
        self._due = 0.0
        if self.path.exists():
            self._read()
        elif not (self.path.parent.is_dir() and os.access(self.path.parent, os.W_OK)):
            raise InputError(f"Cannot write {self.path}: its folder is missing or read-only.")

    def _read(self) -> None:
        try:
            with self.path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
                self.arrays = dict(archive)
            header = json.loads(self.arrays.pop("header").tobytes())
            settings, self.state = dict(header[_FORMAT]), dict(header["state"])
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
            raise InputError(
                f"{self.path} is not a checkpoint, or is damaged. Name another file."
            ) from None
        if self.settings["seed"] is None:
            self.settings["seed"] = settings.get("seed")
        if changed := [name for name, own in self.settings.items() if settings.get(name) != own]:
            raise self.mismatch(f"which differed in {', '.join(changed)}")

    def mismatch(self, how: str) -> InputError:
        """The error for a file that this run cannot go on from."""
        return InputError(
            f"{self.path} is the checkpoint of another run, {how}. Repeat that run's call to "
            "resume it, or name another file."
        )

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def save(self, state: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
        """Replace the file in one step, so that a kill leaves either the old one or the new."""
        start, draft = time.monotonic(), self.path.with_name(f"{self.path.name}.{os.getpid()}.part")
        header = json.dumps({_FORMAT: self.settings, "state": state}, default=np.ndarray.tolist)
        try:
            with draft.open("wb") as file:
                np.savez(file, header=np.frombuffer(header.encode(), np.uint8), **arrays)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)
        now = time.monotonic()
        self._due = now + max(_LEAST_SECONDS, _PATIENCE * (now - start))
