"""A user's function of named parameters, called on a batch: compiled if it can be."""

import inspect
import math
import threading
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import Any
from uuid import UUID, uuid4

import numba
import numpy as np
from numba import types
from numba.extending import overload

from marglik.errors import InputError, unknown
from marglik.numerics.arrays import Floats

# Rough nanoseconds for a call, before its data.
_COMPILED_CALL, _PYTHON_CALL = 500.0, 5e4
# One thread at a time: a function that Python runs may keep state, as PyMC's do.
_IN_PYTHON = threading.RLock()


def _row(columns: tuple[Any, ...], i: int) -> tuple[Any, ...]:
    """Entry i of each array; a constant stands alone in a tuple."""
    return tuple(column[0 if isinstance(column, tuple) else i] for column in columns)


@overload(_row, strict=False)
def _compiled_row(columns: Any, i: Any) -> Any:
    if len(columns) == 0:
        return lambda columns, i: ()
    if isinstance(columns[0], types.BaseTuple):
        return lambda columns, i: columns[0] + _row(columns[1:], i)
    return lambda columns, i: (columns[0][i],) + _row(columns[1:], i)  # noqa: RUF005


@lru_cache(maxsize=64)
def _batched(function: Callable[..., float], token: UUID) -> Any:
    """The compiled loop over a batch.

    Numba freezes the globals that a function reads, so each model has its own, by its token.
    """
    options = {"error_model": "numpy", "nogil": True, "boundscheck": True}
    inner = numba.njit(**options)(getattr(function, "py_func", function))  # type: ignore[call-overload]

    def loop(columns: tuple[Any, ...], out: Floats) -> None:
        for i in range(len(out)):
            out[i] = inner(*_row(columns, i))

    return numba.njit(nogil=True)(loop)


def protected(value: Any) -> Any:
    """A column as an array, and any array as a copy that the function cannot change."""
    is_column = hasattr(value, "to_numpy") and not hasattr(value, "columns")
    if not (is_column or isinstance(value, list | np.ndarray)):
        return value
    array = np.array(value)
    array.setflags(write=False)
    return array


class UserFunction:
    """Calls ``function`` with the parameters and data that its signature names.

    With ``takes_dict`` it is called instead with one dict of all the parameters, by Python.
    """

    def __init__(
        self,
        role: str,
        function: Callable[..., float],
        parameters: Collection[str],
        data: Mapping[str, Any],
        *,
        takes_dict: bool = False,
    ) -> None:
        if not callable(function):
            raise InputError(f"{role} must be a function, not {type(function).__name__}.")
        self.role, self.function, self.takes_dict = role, function, takes_dict
        own = getattr(function, "__name__", role)
        self.name = own if own.isidentifier() else role
        self.arguments = list(parameters)
        self._constants: dict[str, Any] = {}
        if not takes_dict:
            self.arguments = self._read_signature(parameters, data)
        self._loop: Any = None
        self._tried, self._token = takes_dict, uuid4()

    def _read_signature(self, parameters: Collection[str], data: Mapping[str, Any]) -> list[str]:
        signature = inspect.signature(self.function).parameters
        for name, argument in signature.items():
            if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
                raise InputError(f"{self.role} must name its arguments; remove *{name}.")
            if name in data:
                self._constants[name] = protected(data[name])
            elif name not in parameters and argument.default is argument.empty:
                raise unknown(f"argument of {self.role},", name, [*parameters, *data])
            elif name not in parameters:
                self._constants[name] = argument.default
        return list(signature)

    def __getstate__(self) -> dict[str, Any]:
        """Another process compiles for itself, once for all the copies that it is sent."""
        return vars(self) | {"_loop": None, "_tried": not self.compiled}

    @property
    def compiled(self) -> bool:
        """Whether Numba runs it; known after the first call."""
        return self._loop is not None

    @property
    def cost(self) -> float:
        """Rough nanoseconds for one call."""
        size = sum(getattr(value, "size", 1) for value in self._constants.values())
        return (_COMPILED_CALL if self.compiled else _PYTHON_CALL) + 5.0 * size

    def __call__(self, values: Mapping[str, Floats], count: int) -> Floats:
        """Its value at each of ``count`` points, whose parameters lie along the first axes."""
        columns = tuple(
            (self._constants[name],) if name in self._constants else values[name]
            for name in self.arguments
        )
        out = np.empty(count)
        with _IN_PYTHON:
            if not self._tried and count:
                self._loop, self._tried = self._compile(columns), True
            for i in range(0 if self.compiled else count):
                out[i] = self._interpreted(_row(columns, i))
        if self._loop is not None:
            self._loop(columns, out)
        return out

    def _compile(self, columns: tuple[Any, ...]) -> Any:
        self._interpreted(_row(columns, 0))  # Python explains a fault better than Numba does.
        try:
            with warnings.catch_warnings(action="ignore"):
                loop = _batched(self.function, self._token)
                loop(columns, np.empty(0))
        except Exception:  # Numba refuses in many ways, and all mean the same.
            return None
        return loop

    def _interpreted(self, row: tuple[Any, ...]) -> float:
        named = dict(zip(self.arguments, row, strict=True))
        try:
            value = self.function(named) if self.takes_dict else self.function(**named)
        except (OverflowError, ZeroDivisionError, np.linalg.LinAlgError):
            return math.nan  # Far out in the tails, where compiled code would give the same.
        except ValueError as error:
            if "math domain" in str(error) or "expected a" in str(error):
                return math.nan
            raise
        if value is None or np.size(value) != 1:
            shown = "nothing" if value is None else f"an array of shape {np.shape(value)}"
            raise InputError(f"{self.role} returned {shown}; it must return one number, the sum.")
        return float(np.asarray(value).reshape(()))
