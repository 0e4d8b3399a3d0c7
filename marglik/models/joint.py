"""What the general engine asks of a model: h on one unbounded vector, and its curvature."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from marglik.numerics.arrays import Floats, Integers


class Factor(Protocol):
    """D = RᵀR, minus the Hessian of h in a block's coordinates. Methods act on each row given."""

    def log_determinant(self) -> float: ...

    def solve(self, sides: Floats) -> Floats:
        """D⁻¹ times it."""

    def correlate(self, standard: Floats) -> Floats:
        """R⁻¹ times it, which gives standard normal rows the covariance D⁻¹."""

    def standardise(self, values: Floats) -> Floats:
        """R times it: the inverse of ``correlate``."""

    def pull_back(self, slopes: Floats) -> Floats:
        """R⁻ᵀ times it, which turns a gradient into one in the standardised coordinates."""

    def variances(self, combinations: Any) -> Floats:
        """aᵀD⁻¹a for each row a of a sparse matrix."""


@dataclass(frozen=True, eq=False)
class Expansion:
    """h at a point, with its gradient in all coordinates.

    ``factor(ridge)`` factors D with ridge × |diagonal| added, or raises ``LinAlgError``.
    """

    value: float
    gradient: Floats
    factor: Callable[[float], Factor]


class Block(ABC):
    """The curvature of h in the ascending coordinates ``chosen``.

    Attributes
    ----------
    quadratic
        Whether D is free of those coordinates, so that one Newton step finds their mode.
    independent
        Whether D is diagonal.
    """

    chosen: Integers
    quadratic: bool = False
    independent: bool = False

    @abstractmethod
    def expand(self, point: Floats) -> Expansion:
        """h to second order about a point."""

    @abstractmethod
    def determinant_slope(self, point: Floats, factor: Any) -> Floats:
        """The gradient of log det D in all coordinates, given the factor of D at that point."""


class Joint(ABC):
    """h = log f(y, v), with every constant, of ``size`` parameters and effects together."""

    size: int
    #: Rough nanoseconds for one gradient, by counts.
    cost: float

    @abstractmethod
    def log_density(self, points: Floats) -> Floats:
        """h at each row."""

    @abstractmethod
    def slopes(self, points: Floats) -> tuple[Floats, Floats]:
        """h and its gradient at each row."""

    @abstractmethod
    def bend(self, point: Floats, directions: Floats, order: int = 1) -> Floats:
        """The Hessian times each direction: the gradient of the derivative along it, of this order.

        Curvature among parameters that no block can hold may be left out.
        """

    @abstractmethod
    def block(self, chosen: Integers) -> Block:
        """The curvature in these coordinates."""
