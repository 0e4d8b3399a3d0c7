"""The NumPy and ``scipy.special`` functions that traced arrays know."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import numpy as np
from scipy import sparse, special

from marglik.errors import InputError
from marglik.numerics.arrays import Floats
from marglik.numerics.tracing.arrays import RULES, Traced, entrywise, traced

_LONGEST_CUMSUM = 5000


def point(size: int) -> Traced:
    """The vector that everything else is a function of."""
    return Traced("point", (), (size,))


def opaque(function: Callable[[Floats], tuple[float, Floats]], arguments: Any) -> Any:
    """The value of a function of a short vector, which gives its own gradient too.

    It may only be added to the result, times a constant, and may not depend on random effects.
    """
    if not isinstance(arguments, Traced):
        return function(np.asarray(arguments, float))[0]
    return Traced("opaque", (arguments,), (), function)


def _sum(x: Traced, axis: Any = None, keepdims: bool = False) -> Traced:
    if x.size == 1 and axis is None and not keepdims:
        return x.reshape(())
    kept = np.zeros(x.shape, bool).sum(axis=axis, keepdims=True).shape
    sums = np.broadcast_to(np.arange(math.prod(kept)).reshape(kept), x.shape).ravel()
    ends = np.arange(math.prod(kept) + 1) * (x.size // max(math.prod(kept), 1))
    order = np.argsort(sums, kind="stable")
    matrix = sparse.csr_array((np.ones(x.size), order, ends), (len(ends) - 1, x.size))
    return x.mapped(matrix, kept if keepdims else np.empty(kept).squeeze(axis).shape)


def _mean(x: Traced, axis: Any = None, keepdims: bool = False) -> Any:
    total = _sum(x, axis, keepdims)
    return total * (total.size / x.size)


def _cumsum(x: Traced, axis: int | None = None) -> Traced:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis % x.ndim)
    if (length := x.shape[axis]) > _LONGEST_CUMSUM:
        raise InputError(
            f"cumsum is limited to {_LONGEST_CUMSUM:,} steps. Make the states the parameters, and "
            "give np.diff of them its density: that takes linear time."
        )
    return x.mapped(_along(np.tri(length), x.shape, axis), x.shape)


def _along(matrix: Any, shape: tuple[int, ...], axis: int) -> Any:
    """The matrix that applies ``matrix`` along one axis of a flattened array."""
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    matrix = matrix if after == 1 else sparse.kron(matrix, sparse.eye_array(after), "csr")
    return matrix if before == 1 else sparse.kron(sparse.eye_array(before), matrix, "csr")


def _matmul(left: Any, right: Any) -> Any:
    left, right = (
        x if sparse.issparse(x) or isinstance(x, Traced) else np.asarray(x, float)
        for x in (left, right)
    )
    if not (0 < left.ndim < 3 and 0 < right.ndim < 3) or left.shape[-1] != right.shape[0]:
        raise InputError(f"Cannot multiply matrices of shapes {left.shape} and {right.shape}.")
    shape = left.shape[:-1] + right.shape[1:]
    if not isinstance(left, Traced):
        return right.mapped(_along(left.reshape(-1, right.shape[0]), right.shape, 0), shape)
    if not isinstance(right, Traced):
        matrix = right.reshape(left.shape[-1], -1).T
        return left.mapped(_along(matrix, left.shape, left.ndim - 1), shape)
    return _sum((left[..., None] if right.ndim == 2 else left) * right, left.ndim - 1)


def _joined(join: Callable[..., Any], pieces: Sequence[Any], *more: Any, **options: Any) -> Any:
    parts = [traced(piece) for piece in pieces]
    starts = list(accumulate((part.size for part in parts), initial=0))
    order = join([p.positions + at for p, at in zip(parts, starts, strict=False)], *more, **options)
    placed = []
    for part, at in zip(parts, starts, strict=False):
        matrix = sparse.eye_array(starts[-1], part.size, k=-at, format="csr")
        is_constant = part.operation == "constant"
        placed.append(matrix @ part.detail if is_constant else part.mapped(matrix, (starts[-1],)))
    while len(placed) > 1:  # In pairs, so that the depth stays small.
        placed = [reduce(np.add, placed[i : i + 2]) for i in range(0, len(placed), 2)]
    return placed[0].taken(order)


def _diff(x: Traced, n: int = 1, axis: int = -1) -> Any:
    for _ in range(n):
        steps = np.arange(x.shape[axis])
        x = np.take(x, steps[1:], axis) - np.take(x, steps[:-1], axis)
    return x


def _power(base: Any, exponent: Any) -> Traced:
    if isinstance(exponent, Traced) or np.ndim(exponent):
        return entrywise("power", base, exponent)
    return entrywise("literal_power", base, detail=float(exponent))


def _logaddexp(a: Any, b: Any) -> Any:
    if not isinstance(b, Traced):
        a, b = b, a
    if not isinstance(a, Traced) and not np.any(a):
        return entrywise("softplus", a + b if np.ndim(a) else b)
    return np.where(a < b, b + entrywise("softplus", a - b), a + entrywise("softplus", b - a))


def _clip(x: Any, low: Any = None, high: Any = None) -> Any:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def _log_sum(x: Any, axis: int = 0) -> Any:
    return reduce(np.logaddexp, np.moveaxis(x, axis, 0))


def _moved(function: Callable[..., Any], x: Traced, *more: Any, **options: Any) -> Traced:
    return x.taken(function(x.positions, *more, **options))


_ENTRYWISE = (
    "add subtract multiply divide negative exp log log1p expm1 sqrt absolute sign sin cos tanh "
    "arctan less less_equal where expit log_ndtr gammaln psi"
)
_MOVES = "reshape ravel transpose take repeat tile roll flip squeeze expand_dims moveaxis diagonal"
_JOINS = "concatenate stack hstack vstack column_stack"
RULES |= {name: partial(entrywise, name) for name in _ENTRYWISE.split()}
RULES |= {name: partial(_moved, getattr(np, name)) for name in [*_MOVES.split(), "broadcast_to"]}
RULES |= {name: partial(_joined, getattr(np, name)) for name in _JOINS.split()}
RULES |= {
    "sum": _sum,
    "mean": _mean,
    "cumsum": _cumsum,
    "diff": _diff,
    "matmul": _matmul,
    "dot": lambda a, b: _matmul(a, b) if np.ndim(a) and np.ndim(b) else a * b,
    "outer": lambda a, b: np.ravel(a)[:, None] * np.ravel(b),
    "append": lambda a, b: np.concatenate([np.ravel(a), np.ravel(b)]),
    "power": _power,
    "logaddexp": _logaddexp,
    "logaddexp.reduce": _log_sum,
    "shape": lambda x: x.shape,
    "size": lambda x: x.size,
    "ndim": lambda x: x.ndim,
    "copy": lambda x: x,
    "positive": lambda x: x,
    "zeros_like": lambda x: np.zeros(x.shape),
    "ones_like": lambda x: np.ones(x.shape),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "hypot": lambda a, b: np.sqrt(a * a + b * b),
    "greater": lambda a, b: np.less(b, a),
    "greater_equal": lambda a, b: np.less_equal(b, a),
    "bitwise_and": lambda a, b: a * b,
    "bitwise_or": lambda a, b: a + b - a * b,
    "invert": lambda x: 1 - x,
    "maximum": lambda a, b: np.where(a < b, b, a),
    "minimum": lambda a, b: np.where(a < b, a, b),
    "clip": _clip,
    "log2": lambda x: np.log(x) / math.log(2),
    "log10": lambda x: np.log(x) / math.log(10),
    "tan": lambda x: np.sin(x) / np.cos(x),
    "sinh": lambda x: (np.expm1(x) - np.expm1(-x)) / 2,
    "cosh": lambda x: (np.exp(x) + np.exp(-x)) / 2,
    "arctanh": lambda x: (np.log1p(x) - np.log1p(-x)) / 2,
    "logit": lambda x: np.log(x) - np.log1p(-x),
    "log_expit": lambda x: -entrywise("softplus", -x),
    "ndtr": lambda x: np.exp(special.log_ndtr(x)),
    "erf": lambda x: 2 * special.ndtr(x * math.sqrt(2)) - 1,
    "betaln": lambda a, b: special.gammaln(a) + special.gammaln(b) - special.gammaln(a + b),
    "xlogy": lambda a, b: entrywise("scale", a, np.log(b)),
    "xlog1py": lambda a, b: entrywise("scale", a, np.log1p(b)),
}
