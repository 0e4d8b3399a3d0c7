"""What a family must say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from numbers import Real
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy import special

from marglik.errors import InputError
from marglik.models.columns import Values
from marglik.numerics.arrays import Flags, Floats, Integers
from marglik.numerics.jit import inline
from marglik.numerics.vector import exp_of_negative

# Derivatives of a row's term: the 2nd, 3rd and 4th in eta, then those of the 1st and 2nd in log
# dispersion.
type Curvature = tuple[float, float, float, float, float]


class Response(NamedTuple):
    """The outcome of each row; ``trials`` is 1 but for binomial counts."""

    y: Floats
    trials: Floats
    weights: Floats
    note: str = ""


class Rows(NamedTuple):
    """Rows as a family's compiled terms take them, each with the data row that it comes from."""

    source: Integers
    y: Floats
    trials: Floats
    weights: Floats


@inline
def _no_shape_term(y: float, trials: float, log_dispersion: float) -> tuple[float, float]:
    return 0.0, 0.0


@inline
def softplus_curvature(x: float) -> tuple[float, float, float]:
    """The second, third and fourth derivatives of log(1 + exp(x))."""
    small = exp_of_negative(-abs(x))
    larger = 1.0 / (1.0 + small)
    second = small * larger * larger
    gap = (1.0 - small) * larger
    return second, second * (-gap if x > 0.0 else gap), second * (1.0 - 6.0 * second)


class Family(ABC):
    """A response distribution with its link.

    The log likelihood is split by what each part depends on, so that loops do the least work:
    the weighted sum of ``row_term`` over ``rows``, plus that of ``shape_term`` over
    ``shape_rows``, plus the sum of ``data_term``.
    """

    #: What ``find_family`` takes, with the law's constant if it has one: ``"student_t(4)"``.
    name: str
    link: ClassVar[str]
    #: The name of the positive parameter beside the coefficients, if there is one. "sigma" is a
    #: scale in the response's units, whether or not the errors are normal.
    dispersion: ClassVar[str | None] = None
    #: The inverse of one observation's information about eta, at eta = 0 and unit dispersion.
    unit_variance: float = 1.0
    #: Whether the log likelihood is quadratic in eta.
    is_normal: ClassVar[bool] = False
    #: The power of the error by which its density falls far out, if it falls that slowly.
    tail_power: float = np.inf
    #: The most nodes that ``nodes`` gives a row.
    node_count: ClassVar[int] = 160
    #: Whether the second derivative jumps.
    is_kinked: ClassVar[bool] = False
    #: Whether the response has units, which the intercept must be free to absorb.
    continuous: ClassVar[bool] = False
    #: Whether the response counts successes, and so is at most its trials.
    bounded: ClassVar[bool] = False
    #: Whether a row of weight w stands for w rows; if not, w divides its variance.
    weights_count: ClassVar[bool] = True
    #: (eta, y, trials, log dispersion) to the term and its derivatives in eta and log dispersion.
    row_term: Callable[[float, float, float, float], tuple[float, float, float]]
    #: The same arguments to the higher derivatives of that term.
    curvature_term: Callable[[float, float, float, float], Curvature]
    #: (y, trials, log dispersion) to the term and its derivative in log dispersion.
    shape_term: Callable[[float, float, float], tuple[float, float]] = staticmethod(_no_shape_term)
    #: A faster row term of (eta, y) alone, good to 1e-10; not finite where it does not apply.
    quick_term: Callable[[float, float], float] | None = None

    @abstractmethod
    def read(self, label: str, values: Values, weights: Floats, rows: Integers) -> Response:
        """Check the response; ``rows`` are its positions in the user's table, for messages."""

    @abstractmethod
    def data_term(self, response: Response) -> Floats:
        """The part of each row's log likelihood that no parameter enters."""

    @abstractmethod
    def rough_predictor(self, response: Response) -> Floats:
        """A finite guess at each row's eta, from which the search for a mode starts."""

    def mean(self, eta: Floats) -> Floats:
        """The mean of one trial, by the inverse of the link; or a regression-scale location."""
        return eta if self.link == "identity" else np.exp(eta)

    def mean_slope(self, eta: Floats) -> Floats:
        """The derivative of that mean."""
        return np.ones(np.shape(eta)) if self.link == "identity" else np.exp(eta)

    def predictor(self, mean: Floats) -> Floats:
        """The link."""
        return mean if self.link == "identity" else np.log(mean)

    @abstractmethod
    def variance(self, eta: Floats, trials: Floats, log_dispersion: Floats) -> Floats:
        """The variance of the response. Here and below, the arguments broadcast."""

    @abstractmethod
    def draw(self, eta: Floats, trials: Floats, log_dispersion: Floats, rng: Generator) -> Floats:
        """A response for each eta."""

    def tail(
        self, y: Floats, eta: Floats, trials: Floats, log_dispersion: Floats, upper: bool = False
    ) -> Floats:
        """P(Y ≤ y); or, with its own digits, the ``upper`` tail P(Y > y)."""
        if self.continuous:
            return self._tail(y, eta, trials, log_dispersion, upper)
        most = trials if self.bounded else np.inf
        inside = self._tail(np.clip(y, 0, most - 1), eta, trials, log_dispersion, upper)
        return np.where(y < 0, float(upper), np.where(y >= most, float(not upper), inside))

    @abstractmethod
    def _tail(
        self, y: Floats, eta: Floats, trials: Floats, log_dispersion: Floats, upper: bool
    ) -> Floats:
        """The same where neither tail is empty."""

    @property
    def has_many_modes(self) -> bool:
        """Whether outliers can give the likelihood several maxima."""
        return self.tail_power < np.inf

    def nodes(self, eta: Floats, trials: Floats, log_dispersion: Floats) -> tuple[Floats, Floats]:
        """Responses and their chances, as (node, row), that average products of log densities.

        Here they are every likely count; or, if those are many, fewer in the middle of the range.
        """
        mean, variance = trials * self.mean(eta), self.variance(eta, trials, log_dispersion)
        reach = 8 * np.sqrt(variance) + 5
        high = np.ceil(mean + reach + 25 * variance / np.maximum(mean, 1e-300))
        low, high = (
            np.floor(mean - reach).clip(0),
            np.minimum(high, trials if self.bounded else high),
        )
        steps = np.arange(min(self.node_count, (high - low).max() + 1))[:, None]
        skipped = (high - low - steps[-1]).clip(0) * special.betainc(3, 3, steps / steps[-1])
        y = np.minimum(low + steps + np.rint(skipped), high)
        # A count that is skipped goes to the nearer node, or half to each.
        middles = (y[1:] + y[:-1]) / 2
        below, other = (
            self.tail(edge, eta, trials, log_dispersion)
            for edge in (
                np.floor(middles),
                np.where(middles > y[:-1], np.ceil(middles) - 1, middles),
            )
        )
        return y, np.diff((below + other) / 2, axis=0, prepend=0.0, append=1.0)

    def rows(self, response: Response) -> Rows:
        """The arguments of ``row_term``."""
        return Rows(np.arange(len(response.y)), response.y, response.trials, response.weights)

    def shape_rows(self, response: Response) -> Rows:
        """The arguments of ``shape_term``, one for each data row. Equal ones are summed once."""
        zeros = np.zeros(len(response.y))
        return Rows(np.arange(len(zeros)), zeros, zeros, response.weights)

    def sample_size(self, response: Response) -> float:
        """The number of observations that the rows stand for."""
        return float(response.weights @ response.trials)

    def escape(self, rows: Rows) -> Floats:
        """The direction (±1) in which eta can run off with the row still likely; 0 for neither."""
        return np.zeros(len(rows.y))

    def log_held(self, value: object) -> float:
        """The log of a value at which the dispersion is to be held."""
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < np.inf:
            raise InputError(
                "dispersion must be a formula such as '~ sex', or a positive number at which to "
                f"hold the {self.dispersion}; not {value!r}."
            )
        return float(np.log(float(value)))

    def weight_unit(self, response: Response) -> float:
        """σ² over the variance of a typical row."""
        return 1.0 if self.weights_count else float(response.weights.mean())

    def saturated_term(self, response: Response) -> Floats | None:
        """The greatest weighted sum of ``row_term`` that each data row can reach.

        Only for families whose variance is fixed by the mean, which quasi-likelihood extends.
        """
        return None

    def __eq__(self, other: object) -> bool:
        """Equal families share their compiled loops, in any process; their names may differ."""
        return type(self) is type(other)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{self.name} ({self.link} link)"

    def _numbers(self, label: str, values: Values) -> Floats:
        if isinstance(values, pd.Categorical) or values.ndim != 1:
            kind = "text" if isinstance(values, pd.Categorical) else "several columns"
            raise InputError(
                f"The response {label} holds {kind}, but the {self.name} family needs one column "
                "of numbers. For two-level text or cbind(), choose the binomial family."
            )
        return np.asarray(values, dtype=float)

    def _require(self, label: str, y: Floats, valid: Flags, rows: Integers, need: str) -> None:
        if not valid.all():
            first = valid.argmin()
            raise InputError(
                f"The response {label} is {y[first]:g} in row {rows[first] + 1}, but the "
                f"{self.name} family needs {need}."
            )


@cache
def normal_nodes(count: int) -> tuple[Floats, Floats]:
    """Gauss and Hermite's nodes and chances for a standard normal, as columns."""
    scores, weights = np.polynomial.hermite_e.hermegauss(count)
    return scores[:, None], weights[:, None] / weights.sum()


def is_count(y: Floats) -> Flags:
    """Whether each value is a whole number, 0 or more, up to rounding."""
    return np.asarray((y > -1e-7) & (np.abs(y - np.rint(y)) < 1e-7))
