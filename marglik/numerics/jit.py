"""Numba's compile options and disk cache, set in one place."""

import atexit
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
import platformdirs
from numba.extending import register_jitable

# Only the fast-math flags that keep NaN and infinity.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"contract"}}
_KERNEL: dict[str, Any] = _OPTIONS | {"cache": True, "nogil": True, "no_cfunc_wrapper": True}
_KERNEL["_nrt"] = True  # Or it would inherit the setting of a lean caller.
_SUMMING: dict[str, Any] = _OPTIONS | {"fastmath": {"contract", "reassoc", "nsz"}}
_LEAN: dict[str, Any] = _KERNEL | _SUMMING | {"_nrt": False}
_PACKAGE = Path(__file__).parent.parent
_IMPORT = re.compile(rb"from (marglik\.[\w.]+) import (\([^)]*|.*)")


@cache
def _source(module: str) -> tuple[bytes, list[str]]:
    """A module's text if kernels can depend on it, and the modules of ours that it may import."""
    stem = _PACKAGE.joinpath(*module.split(".")[1:])
    found = [path for path in (stem.with_suffix(".py"), stem / "__init__.py") if path.is_file()]
    text = found[0].read_bytes() if found else b""
    imported = []
    for package, names in _IMPORT.findall(text):
        parts = [package, *(package + b"." + n for n in re.findall(rb"\b[a-z]\w*", names))]
        imported += [part.decode() for part in parts]
    return text if b"numerics.jit" in text or b"NamedTuple" in text else b"", imported


@cache
def cache_folder(module: str) -> Path:
    """Where a module's kernels are kept: a folder named by a hash of all that it imports.

    Numba alone would keep serving a caller after its callee in another file has changed.
    """
    reached, waiting = set(), [module]
    while waiting:
        if (name := waiting.pop()) not in reached:
            reached.add(name)
            waiting += _source(name)[1]
    texts = [Path(__file__).read_bytes(), *(_source(name)[0] for name in sorted(reached))]
    root = os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("marglik")
    return _writable(root) / hashlib.sha256(b"".join(texts)).hexdigest()[:16]


@cache
def _writable(root: str) -> Path:
    """That folder, or one for this process alone: Numba would stop the import without any."""
    with suppress(OSError):
        Path(root).mkdir(parents=True, exist_ok=True)
        if os.access(root, os.W_OK):
            return Path(root)
    folder = tempfile.mkdtemp(prefix="marglik-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@contextmanager
def _our_cache(function: Callable[..., Any]) -> Iterator[None]:
    config: Any = numba.config
    previous, config.CACHE_DIR = config.CACHE_DIR, str(cache_folder(function.__module__))
    try:
        yield
    finally:
        config.CACHE_DIR = previous


def jit[F: Callable[..., Any]](function: F) -> F:
    """Compile a kernel on its first call; it releases the GIL and is cached on disk."""
    with _our_cache(function):
        return cast(F, numba.njit(**_KERNEL)(function))


def inline[F: Callable[..., Any]](function: F) -> F:
    """Mark scalar arithmetic that must merge into its caller's loop for that to vectorise."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)


def summing[F: Callable[..., Any]](function: F) -> F:
    """Mark a helper of kernels whose sums may be reordered, so that they vectorise."""
    return register_jitable(**_SUMMING)(function)


def lean[F: Callable[..., Any]](function: F) -> F:
    """Compile a summing kernel that makes no array, and so need not count references to any.

    In loops over short slices the counting takes longer than the arithmetic.
    """
    with _our_cache(function):
        return cast(F, numba.njit(**_LEAN)(function))


def by_address(signature: Any, function: Callable[..., Any]) -> Any:
    """Compile a summing loop that kernels call through its ``address``.

    Kernels then compile once for all families, and a family only when it is used.
    """
    with _our_cache(function):
        return numba.cfunc(signature, cache=True, **_SUMMING)(function)


def merged[F: Callable[..., Any]](function: F) -> F:
    """Compile a lean kernel that merges into its callers.

    A call copies every field of every array in its tuples, which can take longer than the work.
    """
    with _our_cache(function):
        return cast(F, numba.njit(forceinline=True, **_LEAN)(function))
