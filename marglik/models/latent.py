"""A model for the general engine: named parameters, some of them random, and a joint density."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

import numpy as np

from marglik.errors import InputError, unknown
from marglik.models.custom import MAX_PARAMETERS, Declaration, Layout, bounded, unbounded
from marglik.models.joint import Joint
from marglik.models.traced_joint import TracedJoint
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.tracing import functions
from marglik.numerics.tracing.arrays import Traced, traced
from marglik.numerics.tracing.programs import Program
from marglik.numerics.tracing.terms import entries_of

MAX_EFFECTS = 20_000_000

# Each parameter's value by name: plain or traced.
type Values = Mapping[str, Any]


class Latent(ABC):
    """The engine sees one unbounded point, which holds the parameters in the order declared.

    Attributes
    ----------
    random
        The parameters that are integrated out. On the point's scale their density gains its
        Jacobian, so a positive unobservable u enters h as v = log u (Lee and Nelder 1996).
    profiled
        Parameters that are maximised together with the effects, and not integrated.
    coefficients
        The parameters that REML declares random too.
    bases
        For some unbounded vectors, a square matrix: the value is its product with the point's part.
    """

    def __init__(
        self,
        parameters: Mapping[str, Declaration],
        random: Collection[str] = (),
        *,
        profiled: Collection[str] = (),
        coefficients: Collection[str] = (),
        bases: Mapping[str, Floats] | None = None,
    ) -> None:
        self.layout = Layout(parameters, MAX_EFFECTS)
        self.random, self.profiled = self._known(random), self._known(profiled)
        self.coefficients, self.bases = self._known(coefficients), dict(bases or {})
        sizes = [math.prod(shape) for shape in self.layout.shapes.values()]
        ends = list(accumulate(sizes, initial=0))
        self.spans = dict(zip(self.layout.shapes, map(slice, ends, ends[1:]), strict=True))
        self.size = ends[-1]
        if (count := self.size - len(self.places(self.random + self.profiled))) > MAX_PARAMETERS:
            raise InputError(
                f"The model has {count:,} parameters that are not random; the limit is "
                f"{MAX_PARAMETERS}. Declare the effects random."
            )

    @property
    @abstractmethod
    def label(self) -> str:
        """The model as results name it."""

    @abstractmethod
    def log_density(self, values: Values) -> Any:
        """log f(y, v) with every constant, by NumPy code that also takes traced arrays."""

    def report(self, values: Values) -> Values:
        """Derived quantities that results show with their errors, by such code too."""
        return {}

    def log_prior(self, values: Mapping[str, Floats], count: int) -> Floats:
        """The log prior of the values that are not random, at ``count`` points along first axes."""
        raise InputError("This needs a prior: give LatentModel a function as log_prior=.")

    @property
    def prior_description(self) -> Mapping[str, str]:
        """The prior as results print it."""
        names = [name for name in self.spans if name not in self.random]
        return {", ".join(names): "log_prior"} if names else {}

    def axes(self, name: str) -> Mapping[str, Sequence[Any]] | None:
        """The labels along each named axis of a parameter or reported quantity, if it has any."""
        return None

    def _known(self, names: Collection[str]) -> tuple[str, ...]:
        for name in (given := [names] if isinstance(names, str) else list(names)):
            if name not in self.layout.shapes:
                raise unknown("parameter", name, self.layout.shapes)
        return tuple(name for name in self.layout.shapes if name in given)

    def places(self, names: Collection[str]) -> Integers:
        """The ascending coordinates of these parameters."""
        spans = (span for name, span in self.spans.items() if name in names)
        return np.concatenate([np.arange(0), *(np.arange(s.start, s.stop) for s in spans)])

    def changed(self, **attributes: Any) -> Self:
        """A copy with other attributes, which will be traced anew."""
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    def restricted(self) -> Self:
        """The model whose Laplace fit is REML."""
        others = tuple(name for name in self.profiled if name not in self.coefficients)
        return self.changed(random=self._known(self.random + self.coefficients), profiled=others)

    def __getstate__(self) -> dict[str, Any]:
        """A copy traces for itself: tapes hold addresses, which mean nothing in another process."""
        return {k: v for k, v in vars(self).items() if k not in ("joint", "_shown", "_programs")}

    def unpacked(self, point: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Each parameter's value at a point, and terms that add up to its log Jacobian."""
        values, logs, layout = {}, {}, self.layout
        for name, at in self.spans.items():
            value, logs[name] = bounded(point[at], layout.lower[at], layout.upper[at])
            if name in self.bases:
                value, logs[name] = self.bases[name] @ value, np.linalg.slogdet(self.bases[name])[1]
            values[name] = value.reshape(layout.shapes[name]) if layout.shapes[name] else value[0]
        return values, logs

    def entries(self, points: Floats) -> Floats:
        """The values, end to end, at each row of ``points``; ``layout.split`` names them."""
        values = bounded(points, self.layout.lower, self.layout.upper)[0].copy()
        for name, basis in self.bases.items():
            values[..., self.spans[name]] = points[..., self.spans[name]] @ basis.T
        return values

    def point_of(self, entries: Floats) -> Floats:
        """The inverse of ``entries`` for one point; 0 in place of NaN."""
        point = np.nan_to_num(unbounded(entries, self.layout.lower, self.layout.upper), nan=0.0)
        for name, basis in self.bases.items():
            point[self.spans[name]] = np.linalg.solve(basis, point[self.spans[name]])
        return point

    @cached_property
    def joint(self) -> Joint:
        """h, with the Jacobians of the random parameters alone."""
        values, logs = self.unpacked(functions.point(self.size))
        total = traced(self.log_density(values))
        if total.size != 1:
            raise InputError(
                f"The log density has shape {total.shape}; return its sum, one number."
            )
        return TracedJoint(sum((np.sum(logs[name]) for name in self.random), total), self.size)

    @cached_property
    def _shown(self) -> dict[str, Traced]:
        values = self.unpacked(functions.point(self.size))[0]
        return {name: traced(value) for name, value in {**values, **self.report(values)}.items()}

    @cached_property
    def _programs(self) -> dict[str, Program]:
        return {name: Program(entries_of(array)) for name, array in self._shown.items()}

    def evaluated(self, name: str, points: Floats) -> Floats:
        """A parameter or reported quantity at each row of ``points``."""
        shape, program = self._shown[name].shape, self._programs[name]
        table = np.empty((len(points), (1 + len(program.term.leaves)) * math.prod(shape)))
        program.add("rows", np.ascontiguousarray(points), entries=table)
        return table[:, : math.prod(shape)].reshape(-1, *shape)

    def linearised(self, point: Floats) -> dict[str, tuple[Floats, Any]]:
        """Each parameter and reported quantity, with the sparse Jacobian of its flat entries."""
        found = {name: program.jacobian(point) for name, program in self._programs.items()}
        return {
            n: (flat.reshape(self._shown[n].shape), slope) for n, (flat, slope) in found.items()
        }

    def jacobian(self, function: Callable[[Values], Any], point: Floats) -> tuple[Floats, Any]:
        """The same for any function of the values, with its entries flat."""
        array = traced(function(self.unpacked(functions.point(self.size))[0]))
        return Program(entries_of(array)).jacobian(point)

    def scalar(self, name: str, j: int) -> Callable[[Floats], tuple[float, Floats]]:
        """What gives the flat entry j of one of those, and its gradient, at any point."""
        program = Program(entries_of(self._shown[name].taken(j)))

        def at(point: Floats) -> tuple[float, Floats]:
            value, rates = program.rows(point)
            return float(value[0]), program.pulled_back(rates, np.ones(1), len(point))

        return at
