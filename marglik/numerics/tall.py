"""A linear map of a large design's columns that is never stored, since the design fills memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from marglik.numerics.arrays import Floats
from marglik.numerics.threads import shared, spans

#: From this many rows on, a design is not copied, and its rows are shared among threads.
MANY_ROWS = 2**17
_BLOCK_CELLS = 2**17


def is_tall(rows: int) -> bool:
    return rows >= MANY_ROWS


def row_blocks(rows: int, columns: int) -> list[slice]:
    """Blocks of rows that fit the cache."""
    return spans(rows, max(_BLOCK_CELLS // max(columns, 1), 1024))


@dataclass(frozen=True, eq=False)
class Tall(NDArrayOperatorsMixin):
    """``stored @ transform``, or if ``flipped`` its transpose; it stands in for that array.

    Products and slices work on blocks of rows. Any other use forms the array for the moment.
    If there is a ``center``, it is taken off first, which keeps the digits of a far origin.
    """

    stored: Floats
    transform: Floats
    center: Floats | None = None
    flipped: bool = False

    @classmethod
    def of(cls, matrix: Any, transform: Floats, center: Floats | None = None) -> Any:
        """``matrix @ transform``, where the matrix may be such a product itself."""
        if isinstance(matrix, Tall):
            if center is not None:
                center = np.linalg.lstsq(matrix.transform.T, center)[0]
            matrix, transform = matrix.stored, matrix.transform @ transform
        return cls(matrix, transform, center)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.stored), self.transform.shape[1])[:: -1 if self.flipped else 1]

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def T(self) -> Self:
        return replace(self, flipped=not self.flipped)

    @cached_property
    def level(self) -> Floats:
        """The row that the center maps to; found once, so that its rounding never varies."""
        return (0 * self.stored[0] if self.center is None else self.center) @ self.transform

    def _centred(self, stored: Floats) -> Floats:
        return stored if self.center is None else stored - self.center

    def _times(self, stored: Floats, right: Floats) -> Floats:
        """The unflipped array's rows for ``stored``, times ``right``; transposed."""
        out, left = np.empty((*right.shape[1:], len(stored))), (self.transform @ right).T

        def fill(rows: slice) -> None:
            out[..., rows] = left @ self._centred(stored[rows]).T

        shared(fill, row_blocks(*stored.shape))
        if self.center is not None:
            out += np.asarray(self.level @ right)[..., None]
        return out

    def block(self, rows: slice) -> Floats:
        """These rows of the unflipped array, each one contiguous."""
        found = self._centred(self.stored[rows]) @ self.transform
        return found if self.center is None else np.add(found, self.level, out=found)

    def _summed(self, left: Floats) -> Floats:
        """``left @`` the unflipped array."""
        parts = shared(
            lambda rows: left[..., rows] @ self._centred(self.stored[rows]),
            row_blocks(*self.stored.shape),
        )
        total = np.sum(parts, axis=0) @ self.transform
        return total if self.center is None else total + left.sum(axis=-1)[..., None] * self.level

    def __matmul__(self, other: Any) -> Floats:
        other = np.asarray(other)
        if other.ndim > 2:
            return np.asarray(self) @ other
        if self.flipped:
            return self._summed(other.T).T
        return self._times(self.stored, other).T

    dot = __matmul__

    def __getitem__(self, key: Any) -> Floats:
        key = key if isinstance(key, tuple) else (key, slice(None))
        rows, columns = key[::-1] if self.flipped else key[:2]
        is_plain = len(key) == 2 and all(k is not None and k is not ... for k in key)
        if not (is_plain and (isinstance(rows, slice) or isinstance(columns, slice))):
            return np.asarray(self)[key]
        stored = self.stored[rows]
        if stored.ndim > 2:
            return np.asarray(self)[key]
        found = self._times(np.atleast_2d(stored), np.eye(self.transform.shape[1])[:, columns])
        if stored.ndim == 1:
            return found[..., 0]
        return found if self.flipped else found.T

    def __iter__(self) -> Iterator[Floats]:
        return (self[j] for j in range(len(self)))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Floats:
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc is np.matmul and not options and inputs[1] is self and np.ndim(inputs[0]) <= 2:
            return (self.T @ np.asarray(inputs[0]).T).T
        formed = (np.asarray(item) if isinstance(item, Tall) else item for item in inputs)
        return getattr(ufunc, method)(*formed, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)
