"""Calls from kernels to compiled code elsewhere: our own loops by address, and BLAS threads."""

import threading
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from threadpoolctl import ThreadpoolController


def _call_typer(_context: Any, address: Any, arguments: Any) -> Any:
    """``call(address, (a, b, ...))`` returns a float; arrays go as pointers to their data."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        passed = []
        for index, kind in enumerate(arguments):
            value = builder.extract_value(values[1], index)
            if isinstance(kind, types.Array):
                value = context.make_array(kind)(context, builder, value).data
            passed.append(value)
        function = ir.FunctionType(ir.DoubleType(), [value.type for value in passed])
        return builder.call(builder.inttoptr(values[0], function.as_pointer()), passed)

    return types.float64(address, arguments), generate


call: Any = intrinsic(_call_typer)


@cache
def _thread_pools() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  # Loads the BLAS that kernels call, so that it is found.

    return ThreadpoolController()


class _BlasLimit:
    """The limit is the whole process's, so it is lifted only when the last thread has left."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit = _thread_pools().limit(limits=1, user_api="blas")
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.restore_original_limits()


_BLAS_LIMIT = _BlasLimit()


def single_threaded_blas() -> AbstractContextManager[object]:
    """Keep BLAS to one thread: ours are the parallel ones, and its sums vary with its count."""
    return _BLAS_LIMIT
