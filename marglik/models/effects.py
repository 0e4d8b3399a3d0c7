"""Distributions of random effects, on the scale where they add to the linear predictor.

An effect is v = scale × u. The density of u is g(v) / scale² + c(scale) - ½ log 2π, Jacobian
included, with g(v) = -v²/2 + O(v³). So u is standard normal as the scale goes to 0, and a zero
variance is an ordinary point for every distribution.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy import special

from marglik.errors import InputError, unknown
from marglik.models import conjugate
from marglik.numerics.arrays import Floats
from marglik.numerics.gamma import stirling_rest
from marglik.numerics.jit import jit

# Below this scale the difference from the normal is smaller than the rounding in g(v) / scale³.
NEARLY_NORMAL = 1e-5
_NORMAL_QUANTILES = 1e-3


@jit
def stirling_rests(shapes: Floats, out: Floats) -> Floats:
    """Fill the two rows of ``out`` with the error of Stirling's formula and its derivative."""
    for i in range(len(shapes)):
        out[0, i], out[1, i] = stirling_rest(shapes[i])
    return out


class Density(NamedTuple):
    """log f(u) + ½ log 2π and its derivatives in u (the weight is minus the second).

    The last three are the derivatives of the value, score and weight in the scale.
    """

    value: Floats
    score: Floats
    weight: Floats
    third: Floats
    fourth: Floats
    value_rate: Floats
    score_rate: Floats
    weight_rate: Floats


def normal_density(u: Floats) -> Density:
    """The standard normal."""
    zeros = np.zeros(u.shape)
    return Density(-0.5 * u * u, -u, zeros + 1.0, zeros, zeros, zeros, zeros, zeros)


class Distribution:
    """The normal distribution, and the base of the conjugate ones."""

    name: str = "normal"
    #: The link on whose scale the distribution is conjugate.
    link: ClassVar[str | None] = None

    def density(self, u: Floats, scale: float) -> Density:
        """The log density of standardised effects."""
        return normal_density(u)

    def sd(self, scale: float) -> float:
        """The standard deviation that results report."""
        return float(self.sds(np.array(abs(scale))))

    def sds(self, scales: Floats) -> Floats:
        """The same for an array of positive scales."""
        return scales

    def scale(self, sd: float) -> float:
        """The inverse of ``sd``."""
        return sd

    def from_normal(self, score: Floats, scales: Floats) -> Floats:
        """The quantile of v at a standard normal ``score``."""
        return score * scales

    def moments(self, scales: Floats) -> tuple[Floats, Floats]:
        """The mean and variance of v."""
        return np.zeros(scales.shape), scales**2


class Conjugate(Distribution):
    """A distribution given by its kernel g and its constant c."""

    #: The distribution's shape parameter times scale².
    shape_factor: ClassVar[float]
    #: g(v) and its first four derivatives.
    kernel: Callable[[Floats], tuple[Floats, Floats, Floats, Floats, Floats]]
    #: c and its derivative, from the shape.
    constant: Callable[[float], tuple[float, float]]

    def shape(self, scale: float) -> float:
        """The shape parameter of the gamma or beta distribution."""
        return self.shape_factor / scale**2 if scale else math.inf

    def _shapes(self, scales: Floats) -> Floats:
        return self.shape_factor / np.maximum(scales, _NORMAL_QUANTILES) ** 2

    def from_normal(self, score: Floats, scales: Floats) -> Floats:
        own = self._quantile(score, self._shapes(scales))
        return np.where(scales > _NORMAL_QUANTILES, own, score * scales)

    def _quantile(self, score: Floats, shapes: Floats) -> Floats:
        raise NotImplementedError

    def density(self, u: Floats, scale: float) -> Density:
        if abs(scale) < NEARLY_NORMAL:
            return normal_density(u)
        g, g1, g2, g3, g4 = self.kernel(scale * u)
        shape = self.shape(scale)
        constant, slope = self.constant(shape)
        value, score = g / scale**2, g1 / scale
        value_rate = (u * score - 2 * value - 2 * shape * slope) / scale
        score_rate = (u * g2 - score) / scale
        return Density(
            value + constant, score, -g2, scale * g3, scale**2 * g4, value_rate, score_rate, -u * g3
        )


class GammaEffects(Conjugate):
    """exp(v) is gamma with mean 1; the scale is the standard deviation of exp(v)."""

    name, link, shape_factor = "gamma", "log", conjugate.GAMMA_SHAPE
    kernel, constant = staticmethod(conjugate.gamma_kernel), staticmethod(conjugate.gamma_constant)

    def _quantile(self, score: Floats, shapes: Floats) -> Floats:
        tail = special.ndtr(-np.abs(score))
        low, high = special.gammaincinv(shapes, tail), special.gammainccinv(shapes, tail)
        return np.log(np.maximum(np.where(score < 0, low, high), 1e-300) / shapes)

    def moments(self, scales: Floats) -> tuple[Floats, Floats]:
        shapes, own = self._shapes(scales), scales > _NORMAL_QUANTILES
        mean = own * (special.digamma(shapes) - np.log(shapes))
        return mean, np.where(own, special.polygamma(1, shapes), scales**2)


class BetaEffects(Conjugate):
    """v is the logit of a Beta(shape, shape) variable; results give the standard deviation of v."""

    name, link, shape_factor = "beta", "logit", conjugate.BETA_SHAPE
    kernel, constant = staticmethod(conjugate.beta_kernel), staticmethod(conjugate.beta_constant)

    def sds(self, scales: Floats) -> Floats:
        return np.sqrt(
            2 * special.polygamma(1, self.shape_factor / np.maximum(scales**2, 1e-300))
        ) * (scales != 0)

    def scale(self, sd: float) -> float:
        from scipy.optimize import brentq

        return float(brentq(lambda scale: self.sd(scale) - sd, 0, 2 * sd)) if sd else 0.0

    def _quantile(self, score: Floats, shapes: Floats) -> Floats:
        low = special.betaincinv(shapes, shapes, special.ndtr(-np.abs(score)))
        return np.copysign(special.logit(np.maximum(low, 1e-300)), score)

    def moments(self, scales: Floats) -> tuple[Floats, Floats]:
        return np.zeros(scales.shape), self.sds(scales) ** 2


DISTRIBUTIONS = {law.name: law for law in (Distribution(), GammaEffects(), BetaEffects())}


@dataclass(frozen=True)
class OnGraph(Distribution):
    """Normal effects that follow a map of neighbours, in the way that ``name`` says."""

    name: str


@dataclass(frozen=True)
class StudentEffects(Distribution):
    """v over its scale is Student's t, whose ``df`` are estimated if None."""

    name: str
    df: Any = None

    def from_normal(self, score: Floats, scales: Floats) -> Floats:
        return np.copysign(special.stdtrit(self.df, special.ndtr(-np.abs(score))), score) * scales


@dataclass(frozen=True)
class MassPoints(Distribution):
    """A few values: ``count`` of them; or as many as the likelihood, or else BIC, asks for."""

    name: str
    count: int | None = None
    by_bic: bool = False


def _mass_points(text: str) -> MassPoints:
    given = re.fullmatch(r"mass[-_]?points?(?:\((?:k=)?(?:([1-9]\d{0,5})|(bic))\))?", text)
    if given is None:
        raise InputError(
            f"Write 'mass_points', 'mass_points(3)' or 'mass_points(bic)'; not {text!r}."
        )
    return MassPoints("mass_points", int(given[1]) if given[1] else None, bool(given[2]))


def find_distribution(name: object) -> Distribution:
    """The distribution that text such as ``gamma`` or ``student_t(4)`` names."""
    text = "".join(name.lower().split()) if isinstance(name, str) else ""
    if text in DISTRIBUTIONS:
        return DISTRIBUTIONS[text]
    if text in ("car", "leroux"):
        return OnGraph(text)
    if text.startswith("mass"):
        return _mass_points(text)
    if not text.startswith("student_t"):
        raise unknown(
            "random_distribution",
            name,
            [*DISTRIBUTIONS, "student_t", "car", "leroux", "mass_points"],
        )
    given = re.fullmatch(r"student_t(?:\((?:df=)?(\d{1,6}\.?\d*)\))?", text)
    if given is None or float(given[1] or 1) < 1:
        raise InputError(
            f"Write 'student_t' to estimate the degrees of freedom, or give 1 or more of them, as "
            f"in 'student_t(4)'; not {name!r}."
        )
    return StudentEffects(text, float(given[1]) if given[1] else None)
