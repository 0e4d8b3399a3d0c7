"""Regression-scale families: y = η + σe, where e has a known law that is not normal.

Each law gives g, its log density up to a constant, with four derivatives at z = (y - η) / σ. The
compiled rows carry the law's own constant, such as its degrees of freedom, as their trials.
"""

import math
from abc import abstractmethod

import numpy as np
from numpy.random import Generator
from scipy import special

from marglik.models.families.base import Curvature, Response, Rows, softplus_curvature
from marglik.models.families.gaussian import Scaled
from marglik.numerics.arrays import Floats
from marglik.numerics.jit import inline
from marglik.numerics.vector import exp, log, softplus

type Law = tuple[float, float, float, float, float]
type Term = tuple[float, float, float]


@inline
def _standard(eta: float, y: float, log_sigma: float) -> float:
    return (y - eta) * exp(-log_sigma)


@inline
def _term(g: Law, z: float, log_sigma: float) -> Term:
    return g[0], -g[1] * exp(-log_sigma), -g[1] * z


@inline
def _curvature(g: Law, z: float, log_sigma: float) -> Curvature:
    unit = exp(-log_sigma)
    square = unit * unit
    return (
        g[2] * square,
        -g[3] * square * unit,
        g[4] * square * square,
        unit * (g[1] + z * g[2]),
        -square * (2.0 * g[2] + z * g[3]),
    )


class LocationScale(Scaled):
    """What the laws share.

    Attributes
    ----------
    constant
        What the compiled terms need to know of the law.
    log_normaliser, error_variance
        The log of the integral of exp(g), and the variance of e.
    """

    node_count = 1  # Their q needs none.
    constant = 0.0
    log_normaliser = 0.0
    error_variance: float

    @abstractmethod
    def errors(self, shape: tuple[int, ...], rng: Generator) -> Floats:
        """Draws of e."""

    @abstractmethod
    def error_tail(self, z: Floats, upper: bool) -> Floats:
        """P(e ≤ z), or P(e > z)."""

    def data_term(self, response: Response) -> Floats:
        return -self.log_normaliser * response.weights

    def rows(self, response: Response) -> Rows:
        return super().rows(response)._replace(trials=np.full(len(response.y), self.constant))

    def variance(self, eta: Floats, trials: Floats, log_dispersion: Floats) -> Floats:
        return self.error_variance * np.exp(2 * log_dispersion) + np.zeros(eta.shape)

    def draw(self, eta: Floats, trials: Floats, log_dispersion: Floats, rng: Generator) -> Floats:
        return eta + np.exp(log_dispersion) * self.errors(eta.shape, rng)

    def _tail(
        self, y: Floats, eta: Floats, trials: Floats, log_dispersion: Floats, upper: bool
    ) -> Floats:
        return self.error_tail((y - eta) * np.exp(-log_dispersion), upper)


@inline
def _student(z: float, df: float) -> Law:
    growth, size = 1.0 + z * z / df, df + 1.0
    near = 1.0 / growth  # 1 at the centre and 0 in the tails, so that nothing overflows.
    weight = near / df
    return (
        -0.5 * size * log(growth) if growth < 1e300 else -math.inf,
        -size * z * weight,
        size * weight * (1.0 - 2.0 * near),
        2.0 * size * z * weight * weight * (4.0 * near - 1.0),
        6.0 * size * weight * weight * (1.0 - 8.0 * near * (1.0 - near)),
    )


@inline
def _student_term(eta: float, y: float, df: float, log_sigma: float) -> Term:
    z = _standard(eta, y, log_sigma)
    return _term(_student(z, df), z, log_sigma)


@inline
def _student_curvature(eta: float, y: float, df: float, log_sigma: float) -> Curvature:
    z = _standard(eta, y, log_sigma)
    return _curvature(_student(z, df), z, log_sigma)


class StudentT(LocationScale):
    """Student's t on known degrees of freedom. With one, it is the Cauchy law."""

    row_term = staticmethod(_student_term)
    curvature_term = staticmethod(_student_curvature)

    def __init__(self, df: float) -> None:
        self.name, self.constant = "cauchy" if df == 1 else f"student_t({df:.15g})", df
        self.log_normaliser = 0.5 * math.log(df) + float(special.betaln(0.5, df / 2))
        self.unit_variance, self.tail_power = (df + 3) / (df + 1), df + 1
        self.error_variance = df / (df - 2) if df > 2 else math.inf

    def errors(self, shape: tuple[int, ...], rng: Generator) -> Floats:
        return rng.standard_t(self.constant, shape)

    def error_tail(self, z: Floats, upper: bool) -> Floats:
        return np.asarray(special.stdtr(self.constant, -z if upper else z))


@inline
def _logistic(z: float) -> Law:
    value, share = softplus(z)
    second, third, fourth = softplus_curvature(z)
    return z - 2.0 * value, 1.0 - 2.0 * share, -2.0 * second, -2.0 * third, -2.0 * fourth


@inline
def _logistic_term(eta: float, y: float, unused: float, log_sigma: float) -> Term:
    z = _standard(eta, y, log_sigma)
    return _term(_logistic(z), z, log_sigma)


@inline
def _logistic_curvature(eta: float, y: float, unused: float, log_sigma: float) -> Curvature:
    z = _standard(eta, y, log_sigma)
    return _curvature(_logistic(z), z, log_sigma)


class Logistic(LocationScale):
    name, unit_variance, error_variance = "logistic", 3.0, math.pi**2 / 3
    row_term = staticmethod(_logistic_term)
    curvature_term = staticmethod(_logistic_curvature)

    def errors(self, shape: tuple[int, ...], rng: Generator) -> Floats:
        return rng.logistic(size=shape)

    def error_tail(self, z: Floats, upper: bool) -> Floats:
        return np.asarray(special.expit(-z if upper else z))


@inline
def _extreme(z: float, sign: float) -> Law:
    wall = exp(-sign * z)
    return -sign * z - wall, sign * (wall - 1.0), -wall, sign * wall, -wall


@inline
def _extreme_term(eta: float, y: float, sign: float, log_sigma: float) -> Term:
    z = _standard(eta, y, log_sigma)
    return _term(_extreme(z, sign), z, log_sigma)


@inline
def _extreme_curvature(eta: float, y: float, sign: float, log_sigma: float) -> Curvature:
    z = _standard(eta, y, log_sigma)
    return _curvature(_extreme(z, sign), z, log_sigma)


class ExtremeValue(LocationScale):
    """Gumbel's law for maxima; or its mirror image, that of the log of a Weibull variable."""

    error_variance = math.pi**2 / 6
    row_term = staticmethod(_extreme_term)
    curvature_term = staticmethod(_extreme_curvature)

    def __init__(self, of_maxima: bool) -> None:
        self.name, self.constant = ("extreme_value", 1.0) if of_maxima else ("log_weibull", -1.0)

    def errors(self, shape: tuple[int, ...], rng: Generator) -> Floats:
        return self.constant * rng.gumbel(size=shape)

    def error_tail(self, z: Floats, upper: bool) -> Floats:
        wall = np.exp(np.minimum(-self.constant * z, 700.0))
        return -np.expm1(-wall) if upper == (self.constant > 0) else np.exp(-wall)


@inline
def _huber(z: float, k: float) -> Law:
    clipped = k if z > k else -k if z < -k else z
    return clipped * (0.5 * clipped - z), -clipped, -1.0 if abs(z) <= k else 0.0, 0.0, 0.0


@inline
def _huber_term(eta: float, y: float, k: float, log_sigma: float) -> Term:
    z = _standard(eta, y, log_sigma)
    return _term(_huber(z, k), z, log_sigma)


@inline
def _huber_curvature(eta: float, y: float, k: float, log_sigma: float) -> Curvature:
    z = _standard(eta, y, log_sigma)
    return _curvature(_huber(z, k), z, log_sigma)


class Huber(LocationScale):
    """Huber's least favourable law: normal within ±k, with exponential tails."""

    is_kinked = True
    row_term = staticmethod(_huber_term)
    curvature_term = staticmethod(_huber_curvature)

    def __init__(self, k: float) -> None:
        self.name, self.constant = f"huber({k:.15g})", k
        middle = math.sqrt(2 * math.pi) * math.erf(k / math.sqrt(2))
        tails = 2 * math.exp(-0.5 * k * k) / k
        self.log_normaliser, self.unit_variance = math.log(middle + tails), 1 + tails / middle
        self.error_variance = (middle + tails * (2 + 2 / k**2)) / (middle + tails)
        self._beyond = 0.5 * tails / (middle + tails)
        self._normal_share = math.sqrt(2 * math.pi) / (middle + tails)

    def errors(self, shape: tuple[int, ...], rng: Generator) -> Floats:
        k, chance = self.constant, rng.uniform(-0.5, 0.5, shape)
        tail = np.maximum(np.abs(chance), 1e-300)
        inner = special.ndtr(-k) + (tail - self._beyond).clip(0) / self._normal_share
        outer = k + np.log(np.maximum(self._beyond, tail) / tail) / k
        return np.copysign(np.where(tail < self._beyond, outer, special.ndtri(inner)), chance)

    def error_tail(self, z: Floats, upper: bool) -> Floats:
        k, size = self.constant, np.abs(z)
        inner = special.ndtr(-np.minimum(size, k)) - special.ndtr(-k)
        far = self._beyond * np.exp(-k * (size - k).clip(0)) + self._normal_share * inner
        return np.where((z > 0) == upper, far, 1 - far)
