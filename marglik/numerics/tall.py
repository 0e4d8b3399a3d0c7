"""A linear map of a large design's columns that is never stored, since the design fills memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from scipy.linalg import block_diag

from marglik.numerics.arrays import Floats
from marglik.numerics.scattered import Scattered
from marglik.numerics.threads import shared, spans

#: From this many rows on, a design is not copied, and its rows are shared among threads.
MANY_ROWS = 2**17
_BLOCK_CELLS = 2**16


def is_tall(rows: int) -> bool:
    return rows >= MANY_ROWS


def row_blocks(rows: int, columns: int) -> list[slice]:
    """Blocks of rows that fit the cache."""
    return spans(rows, max(_BLOCK_CELLS // max(columns, 1), 1024))


def beside(matrix: Any, column: Floats) -> Any:
    """A matrix with one more column."""
    if not isinstance(matrix, Tall) or matrix.center is not None:
        return np.column_stack([matrix, column])
    stored = Scattered([*matrix.stored.arrays, column], len(column))
    return Tall(stored, block_diag(matrix.transform, 1.0))


def _is_plain(factor: object) -> bool:
    return type(factor) is np.ndarray and factor.ndim in (1, 2)


@dataclass(frozen=True, eq=False)
class Tall(NDArrayOperatorsMixin):
    """``stored @ transform``, or if ``flipped`` its transpose; it stands in for that array.

    Products and slices work on blocks of rows. Any other use forms the array for the moment.
    If there is a ``center``, it is taken off first, which keeps the digits of a far origin.
    """

    stored: Scattered
    transform: Floats
    center: Floats | None = None
    flipped: bool = False

    ndim, dtype = 2, np.dtype(float)

    @classmethod
    def of(cls, matrix: Any, transform: Floats, center: Floats | None = None) -> Any:
        """``matrix @ transform``, where the matrix may be such a product itself."""
        if not isinstance(matrix, Tall):
            return cls(Scattered(matrix.T, len(matrix)), transform, center)
        if center is not None:
            center = np.linalg.lstsq(matrix.transform.T, center)[0]
        return cls(matrix.stored, matrix.transform @ transform, center)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.stored.shape[0], self.transform.shape[1])[:: -1 if self.flipped else 1]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def T(self) -> Self:
        return replace(self, flipped=not self.flipped)

    @cached_property
    def level(self) -> Floats:
        """The row that the center maps to; found once, so that its rounding never varies."""
        center = np.zeros(len(self.transform)) if self.center is None else self.center
        return center @ self.transform

    def _centred(self, rows: slice) -> Floats:
        block = self.stored.block(rows)
        return block if self.center is None else np.subtract(block, self.center[:, None], out=block)

    def _times(self, right: Floats) -> Floats:
        """The unflipped array times ``right``; transposed."""
        out = np.empty((*right.shape[1:], self.stored.shape[0]))
        left = (self.transform @ right).T

        def fill(rows: slice) -> None:
            out[..., rows] = left @ self._centred(rows)

        shared(fill, row_blocks(*self.stored.shape))
        if self.center is not None:
            out += np.asarray(self.level @ right)[..., None]
        return out

    def block(self, rows: slice) -> Floats:
        """These rows of the unflipped array, each one contiguous."""
        found = self._centred(rows).T @ self.transform
        return found if self.center is None else np.add(found, self.level, out=found)

    def _summed(self, left: Floats) -> Floats:
        """``left @`` the unflipped array."""
        blocks = row_blocks(*self.stored.shape)
        parts = shared(lambda rows: left[..., rows] @ self._centred(rows).T, blocks)
        total = np.sum(parts, axis=0) @ self.transform
        return total if self.center is None else total + left.sum(axis=-1)[..., None] * self.level

    def __matmul__(self, other: Any) -> Floats:
        if not _is_plain(other) or len(other) != self.shape[1]:
            return np.asarray(self) @ other
        return (self._summed(other.T) if self.flipped else self._times(other)).T

    dot = __matmul__

    def __getitem__(self, key: Any) -> Floats:
        key = key if isinstance(key, tuple) else (key, slice(None))
        if len(key) != 2 or any(k is None or k is ... or np.ndim(k) > 1 for k in key):
            return np.asarray(self)[key]
        rows, columns = key[::-1] if self.flipped else key
        if np.ndim(rows) and np.ndim(columns):  # Pairs of entries.
            return np.asarray(self)[key]
        right = np.eye(self.transform.shape[1])[:, columns]
        used = np.flatnonzero(np.atleast_2d((self.transform @ right).T).any(axis=0))
        used = used if len(used) else np.zeros(1, int)
        arrays = [np.atleast_1d(self.stored.arrays[j][rows]) for j in used]
        center = None if self.center is None else self.center[used]
        found = Tall(Scattered(arrays, len(arrays[0])), self.transform[used], center)._times(right)
        if not isinstance(rows, slice) and np.ndim(rows) == 0:
            return found[..., 0]
        return found if self.flipped else found.T

    def __iter__(self) -> Iterator[Floats]:
        return (self[j] for j in range(len(self)))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Floats:
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc is np.matmul and not options and inputs[1] is self and _is_plain(inputs[0]):
            return (self.T @ inputs[0].T).T
        formed = (np.asarray(item) if isinstance(item, Tall) else item for item in inputs)
        return getattr(ufunc, method)(*formed, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)
