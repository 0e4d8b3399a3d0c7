"""An array that records what NumPy code does to it."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from scipy import sparse

from marglik.errors import InputError
from marglik.numerics.arrays import Floats, Integers

# Scalar sums of more parts than this are treated as sums over rows.
_LONG_SUM = 8

#: NumPy's functions on traced arrays, by name; ``functions`` fills it in.
RULES: dict[str, Callable[..., Any]] = {}


class Traced(NDArrayOperatorsMixin):
    """The result of an operation on other traced arrays.

    Every change of shape is a ``take`` of flat positions, and every sum or product with a constant
    matrix is a ``map`` by a sparse one. Other operations act entry by entry on equal shapes.

    Attributes
    ----------
    linear
        Whether it is an affine function of the point.
    addends
        Roughly how many expressions one entry adds up.
    """

    def __init__(
        self, operation: str, parts: Sequence["Traced"], shape: tuple[int, ...], detail: Any = None
    ) -> None:
        self.operation, self.parts, self.shape, self.detail = operation, tuple(parts), shape, detail
        self.size, self.ndim = math.prod(shape), len(shape)
        fixed = [part.operation == "constant" for part in parts]
        scaled = (operation == "multiply" and any(fixed)) or (operation == "divide" and fixed[1])
        keeps = operation in ("point", "constant", "take", "map", "add", "subtract", "negative")
        self.linear: bool = (keeps or scaled) and all(part.linear for part in parts)
        counts = [part.addends for part in parts]
        is_sum = operation in ("add", "subtract") and self.size == 1
        self.addends: float = sum(counts) if is_sum else max(counts, default=1)
        if operation == "opaque" or (operation == "map" and not self.linear):
            self.addends = math.inf

    @property
    def is_long(self) -> bool:
        """Whether it holds a sum that is better split into terms than written out."""
        return self.addends > _LONG_SUM

    @cached_property
    def affine(self) -> tuple[Any, Floats]:
        """The sparse matrix (None for a constant) and the offset of a linear array."""
        if self.operation == "point":
            return sparse.eye_array(self.size, format="csr"), np.zeros(self.size)
        if self.operation == "constant":
            return None, self.detail
        (matrix, offset), (other, more) = self.parts[0].affine, self.parts[-1].affine
        if self.operation == "take":
            return matrix[self.detail], offset[self.detail]
        if self.operation == "map":
            return self.detail @ matrix, self.detail @ offset
        if self.operation == "negative":
            return -matrix, -offset
        if self.operation in ("add", "subtract"):
            if self.operation == "subtract":
                other, more = None if other is None else -other, -more
            return reduce(np.add, (m for m in (matrix, other) if m is not None)), offset + more
        if matrix is None:
            matrix, offset, more = other, more, offset
        more = more if self.operation == "multiply" else 1 / more
        values = matrix.data * np.repeat(more, np.diff(matrix.indptr))
        scaled = sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)
        return scaled, np.where(offset == 0, 0.0, offset * more)

    @cached_property
    def positions(self) -> Integers:
        """The flat position of each entry."""
        return np.arange(self.size).reshape(self.shape)

    def taken(self, positions: Any) -> "Traced":
        """The entries at an array of flat positions."""
        flat, shape = np.ravel(positions), np.shape(positions)
        if self.operation == "constant":
            return Traced("constant", (), shape, self.detail[flat])
        if self.operation == "take":
            return Traced("take", self.parts, shape, self.detail[flat])
        return Traced("take", (self,), shape, flat)

    def mapped(self, matrix: Any, shape: tuple[int, ...]) -> "Traced":
        """The product of a constant matrix and the flat entries."""
        return Traced("map", (self,), shape, _compressed(matrix))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if options.pop("out", inputs)[0] is not inputs[0]:  # x += y makes a new array.
            raise InputError("out= cannot be traced; assign the result to a name.")
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _rule(name)(*inputs, **options)

    def __array_function__(self, function: Any, _: Any, inputs: Any, options: Any) -> Any:
        return _rule(function.__name__)(*inputs, **options)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        """Wrapped as one object, on which SciPy's sparse matrices leave products to us."""
        wrapped = np.empty((), object)
        wrapped[()] = self
        return wrapped

    def __getitem__(self, key: Any) -> "Traced":
        if any(isinstance(k, Traced) for k in (key if isinstance(key, tuple) else (key,))):
            raise InputError("An index cannot depend on the parameters; use np.where.")
        return self.taken(self.positions[key])

    def __getattr__(self, name: str) -> Any:
        if name in ("sum", "mean", "cumsum", "dot", "ravel", "repeat", "squeeze", "clip", "copy"):
            return lambda *inputs, **options: RULES[name](self, *inputs, **options)
        if name == "T":
            return self.taken(self.positions.T)
        raise AttributeError(name)

    def reshape(self, *shape: Any) -> "Traced":
        return self.taken(self.positions.reshape(*shape))

    def __len__(self) -> int:
        return len(self.positions)

    def __iter__(self) -> Iterator["Traced"]:
        return map(self.taken, self.positions)

    def __bool__(self) -> bool:
        raise InputError(
            "An if, min or max depends on the parameters. Use np.where; and marglik.logpdf in "
            "place of scipy.stats."
        )

    def __float__(self) -> float:
        raise InputError(
            "A parameter cannot be passed to the math module or stored in an array. Use NumPy's "
            "functions, and build arrays with np.stack or np.concatenate."
        )


def _compressed(matrix: Any) -> Any:
    """SciPy takes longer to check a small matrix than to use it."""
    is_ready = isinstance(matrix, sparse.csr_array) and matrix.dtype == float
    return matrix if is_ready else sparse.csr_array(matrix, dtype=float)


def _rule(name: str) -> Callable[..., Any]:
    if name not in RULES:
        raise InputError(
            f"{name} cannot be differentiated here. Write it with: {', '.join(sorted(RULES))}."
        )
    return RULES[name]


def traced(value: Any) -> Traced:
    """The value itself, or else a constant."""
    if isinstance(value, Traced):
        return value
    array = np.asarray(value, dtype=float)
    return Traced("constant", (), array.shape, array.ravel())


def entrywise(operation: str, *inputs: Any, detail: Any = None) -> Traced:
    """An operation on arrays that broadcast."""
    parts = [traced(value) for value in inputs]
    shapes = {part.shape for part in parts}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    alike = [p if p.shape == shape else p.taken(np.broadcast_to(p.positions, shape)) for p in parts]
    return Traced(operation, alike, shape, detail)
