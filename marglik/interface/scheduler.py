"""The option ``--scheduler``."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from marglik.errors import InputError

_PATIENCE_SECONDS = 10


@contextmanager
def connected(address: str | None) -> Iterator[Any]:
    """A client of the Dask scheduler at this address, to pass as ``executor``; or None."""
    if address is None:
        yield None
        return
    try:
        import distributed
    except ImportError:
        raise InputError("--scheduler needs Dask; install marglik[dask].") from None
    mend = "Give the address that `dask scheduler` prints, as in tcp://HOST:8786."
    if not address.strip():  # Dask would start a cluster of its own.
        raise InputError(f"--scheduler is empty. {mend}")
    client: Any = distributed.Client
    try:
        client = client(address, timeout=_PATIENCE_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach a scheduler at {address!r} ({error}). {mend}") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=6 * _PATIENCE_SECONDS)
        except TimeoutError:
            raise InputError(
                f"The scheduler has no workers; start some with `dask worker {address}`."
            ) from None
        yield client
