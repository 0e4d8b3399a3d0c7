"""A model that the user writes as Python functions of named parameters."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, log_expit, logit

from marglik.errors import InputError, unknown
from marglik.models.user_function import UserFunction
from marglik.numerics.arrays import Flags, Floats

MAX_PARAMETERS = 200


@dataclass(frozen=True)
class Parameter:
    """A real parameter, or an array of them, between bounds.

    ``start`` is a value at which the density is positive; it is needed only if none is found.
    """

    lower: ArrayLike | None = None
    upper: ArrayLike | None = None
    shape: int | tuple[int, ...] = ()
    start: ArrayLike | None = None


type Declaration = Parameter | tuple[float | None, float | None] | None


class Layout:
    """Named parameters laid end to end in one vector, with each entry's name and bounds."""

    def __init__(self, parameters: Mapping[str, Declaration], most: int = MAX_PARAMETERS) -> None:
        if not isinstance(parameters, Mapping):
            raise InputError("parameters must be a dict, such as {'sigma': ml.Parameter(lower=0)}.")
        self.shapes: dict[str, tuple[int, ...]] = {}
        parts = [np.zeros((3, 0))]
        for name, given in parameters.items():
            self.shapes[name], limits = _declared(name, given, most)
            parts.append(limits)
        self.lower, self.upper, self.start = np.hstack(parts)
        if len(self.lower) > most:
            raise InputError(
                f"The model has {len(self.lower):,} parameters; the limit is {most:,}. "
                "Integrate some out, or write random effects in a formula."
            )

    @cached_property
    def owners(self) -> tuple[str, ...]:
        """The parameter that each entry belongs to."""
        return tuple(n for n, shape in self.shapes.items() for _ in range(math.prod(shape)))

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The name of each entry, such as ``b[0]``."""
        return tuple(entry for each in self.shapes.items() for entry in entry_names(*each))

    def split(self, values: Floats) -> dict[str, Floats]:
        """Each parameter's part of the vectors along the last axis."""
        parts = np.split(values, np.cumsum([math.prod(s) for s in self.shapes.values()]), axis=-1)
        return {
            name: np.ascontiguousarray(part).reshape(*values.shape[:-1], *shape)
            for (name, shape), part in zip(self.shapes.items(), parts, strict=False)
        }

    def narrowed(self, inequalities: Floats) -> Self:
        """With the bounds that rows (a, c) set by a · values + c > 0, each on a single entry."""
        other = copy.copy(self)
        other.lower, other.upper = self.lower.copy(), self.upper.copy()
        for row in inequalities:
            for j in np.flatnonzero(row[:-1]):
                limits, pick = (other.lower, max) if row[j] > 0 else (other.upper, min)
                limits[j] = pick(limits[j], -row[-1] / row[j])
        return other

    def find(self, name: str) -> list[int]:
        """The positions of an entry, such as ``b[0]``, or of a whole array."""
        plain = "".join(name.replace("`", "").split())
        for labels in (self.names, self.owners):
            if found := [j for j, label in enumerate(labels) if label == plain]:
                return found
        raise unknown("parameter", name, dict.fromkeys(self.owners + self.names))


def entry_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """The names of an array's entries, in their flat order."""
    return [f"{name}[{','.join(map(str, at))}]" if at else name for at in np.ndindex(shape)]


def _declared(name: str, given: Declaration, most: int) -> tuple[tuple[int, ...], Floats]:
    if not isinstance(name, str) or name in ("chain", "draw"):
        raise InputError(f"{name!r} cannot name a parameter; use text, but not chain or draw.")
    try:
        own = given if isinstance(given, Parameter) else Parameter(*(given or ()))
        shape = np.broadcast_to(0.0, own.shape).shape
        if math.prod(shape) > most + 1000 * MAX_PARAMETERS:
            raise ValueError(f"its shape is far past the limit of {most:,} entries")
        pairs = (own.lower, -np.inf), (own.upper, np.inf), (own.start, np.nan)
        limits = [
            np.broadcast_to(np.asarray(d if v is None else v, float), shape) for v, d in pairs
        ]
    except (TypeError, ValueError) as error:
        raise InputError(
            f"Cannot read the parameter {name}: {error}. Write ml.Parameter(lower, upper, shape)."
        ) from None
    lower, upper, start = flat = np.array(limits).reshape(3, -1)
    if not (lower < upper).all() or ((start <= lower) | (start >= upper)).any():
        raise InputError(f"{name} needs lower < upper, and any start between them.")
    return shape, flat


def bounded(points: Any, lower: Floats, upper: Floats) -> tuple[Any, Any]:
    """Values within the bounds from real numbers, plain or traced, and each one's log Jacobian."""
    values, logs = points, np.zeros(points.shape)
    has_lower, has_upper = np.isfinite(lower), np.isfinite(upper)

    def put(chosen: Flags, value: Any, log: Any) -> tuple[Any, Any]:
        if chosen.all():
            return value, log
        return np.where(chosen, value, values), np.where(chosen, log, logs)

    with np.errstate(all="ignore"):
        if (chosen := has_lower & ~has_upper).any():
            values, logs = put(chosen, lower + np.exp(points), points)
        if (chosen := has_upper & ~has_lower).any():
            values, logs = put(chosen, upper - np.exp(-points), -points)
        if (chosen := has_lower & has_upper).any():
            log = np.log(upper - lower) + log_expit(points) + log_expit(-points)
            values, logs = put(chosen, lower + (upper - lower) * expit(points), log)
    return values, logs


def unbounded(values: Floats, lower: Floats, upper: Floats) -> Floats:
    """The inverse of ``bounded``; NaN outside the bounds."""
    with np.errstate(all="ignore"):
        kinds = [np.isfinite(upper - lower), np.isfinite(lower), np.isfinite(upper)]
        share = (values - lower) / (upper - lower)
        points = [logit(share), np.log(values - lower), -np.log(upper - values)]
    return np.select([np.broadcast_to(kind, values.shape) for kind in kinds], points, values)


class CustomModel:
    """A model from its log likelihood and log prior.

    Parameters
    ----------
    log_likelihood, log_prior
        Functions that return one number, with every constant. Their arguments are named as the
        parameters and data that they need. Each is compiled if Numba can, and else run by Python.
    parameters
        By name: a ``Parameter``, or ``(lower, upper)``, or None for any real number.
    data
        Further arguments by name.

    Examples
    --------
    >>> import marglik as ml, numpy as np
    >>> def log_likelihood(p, hits, misses):
    ...     return hits * np.log(p) + misses * np.log(1 - p)
    >>> coin = ml.CustomModel(log_likelihood, lambda: 0.0, {"p": (0, 1)}, {"hits": 7, "misses": 3})
    >>> round(ml.bayes_factor(coin, "p = 0.5", seed=1).bf01, 2)
    1.29
    """

    def __init__(
        self,
        log_likelihood: Callable[..., float],
        log_prior: Callable[..., float],
        parameters: Mapping[str, Declaration],
        data: Mapping[str, Any] | None = None,
    ) -> None:
        self.layout = Layout(parameters)
        self.data = {} if data is None else dict(data)
        if both := [name for name in self.layout.shapes if name in self.data]:
            raise InputError(f"{both[0]} is both a parameter and data; rename one.")
        self.log_likelihood = UserFunction("log_likelihood", log_likelihood, parameters, self.data)
        self.log_prior = UserFunction("log_prior", log_prior, parameters, self.data)

    def fixing(self, values: Mapping[str, Any], log_prior: Callable[..., float]) -> Self:
        """The smaller model in which these parameters have these values, with its own prior."""
        layout, data = self.layout, dict(self.data)
        for name, value in values.items():
            if name not in layout.shapes:
                raise unknown("parameter", name, layout.shapes)
            data[name], at = np.full(layout.shapes[name], value, float)[()], layout.find(name)
            flat = np.ravel(data[name])
            if not ((flat >= layout.lower[at]) & (flat <= layout.upper[at])).all():
                raise InputError(f"The value {value!r} puts {name} outside its bounds.")
        limits = layout.split(np.array([layout.lower, layout.upper, layout.start]))
        kept = {
            name: Parameter(lower, upper, layout.shapes[name], start)
            for name, (lower, upper, start) in limits.items()
            if name not in values
        }
        return type(self)(self.log_likelihood.function, log_prior, kept, data)

    @property
    def label(self) -> str:
        """The model as results name it."""
        return f"{self.log_likelihood.name}({', '.join(self.layout.shapes)})"

    @property
    def prior_description(self) -> dict[str, str]:
        """The prior as results print it."""
        return {", ".join(self.layout.shapes): self.log_prior.name}

    @property
    def how_run(self) -> str:
        """Whether both functions are compiled; known once they have been called."""
        compiled = self.log_likelihood.compiled and self.log_prior.compiled
        return "compiled by Numba" if compiled else "run by Python"

    def __repr__(self) -> str:
        return f"CustomModel({self.label})"
