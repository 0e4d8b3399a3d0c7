"""Long columns that lie anywhere in memory, such as in the user's own data frame."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.jit import lean


def _pointer_typer(_context: Any, address: Any) -> Any:
    kind = types.CPointer(types.float64)

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(kind))

    return kind(address), generate


#: In a kernel, ``floats_at(address)[i]`` reads a column.
floats_at: Any = intrinsic(_pointer_typer)


@lean
def copy_rows(addresses: Integers, first: int, out: Floats) -> None:
    """Fill each row of ``out`` from a column, starting at its row ``first``."""
    for j in range(len(addresses)):
        column, own = floats_at(addresses[j] + 8 * first), out[j]
        for i in range(len(own)):
            own[i] = column[i]


class Scattered:
    """Columns of one length. Those that are contiguous floats already are not copied."""

    def __init__(self, arrays: Iterable[Floats], rows: int) -> None:
        self.arrays = [np.ascontiguousarray(array, float) for array in arrays]
        self.shape = rows, len(self.arrays)
        assert all(array.shape == (rows,) for array in self.arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        """Addresses mean nothing in a copy."""
        return Scattered, (self.arrays, self.shape[0])

    @cached_property
    def addresses(self) -> Integers:
        return np.array([array.ctypes.data for array in self.arrays], np.int64)

    def block(self, rows: slice) -> Floats:
        """A copy of these consecutive rows, by columns."""
        first, end, _ = rows.indices(self.shape[0])
        out = np.empty((self.shape[1], end - first))
        copy_rows(self.addresses, first, out)
        return out
