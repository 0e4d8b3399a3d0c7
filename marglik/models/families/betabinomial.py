"""The beta-binomial family: each row's probability is Beta(mean × shape, (1 - mean) × shape).

A compiled row holds a data row's successes (y = 1) or failures (y = -1), with their count as its
trials. Its term is log Γ(a + count) - log Γ(a) - count log(shape), for a = P(y) × shape.
"""

import math

import numpy as np
from numpy.random import Generator

from marglik.errors import InputError
from marglik.models.columns import Values
from marglik.models.families.base import Curvature, Family, Response, Rows, softplus_curvature
from marglik.models.families.binomial import Binomial
from marglik.models.families.negative_binomial import LARGEST_LOG_SHAPE, log_rising
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.jit import inline, jit
from marglik.numerics.vector import exp, softplus

_SMALLEST_LOG = -600.0
_SUMMED_DIRECTLY = 24


@inline
def _row_term(eta: float, y: float, trials: float, log_shape: float) -> tuple[float, float, float]:
    surprise, miss = softplus(-y * eta)
    value, slope = log_rising(trials, 0.0, max(log_shape - surprise, _SMALLEST_LOG))
    return value - trials * surprise, (slope + trials) * y * miss, slope


@inline
def _power_sum(a: float, count: float, power: int) -> float:
    """The sum of (a / (a + k))^power over k below ``count``; a long one by Euler–Maclaurin."""
    total = 0.0
    for k in range(int(min(count, _SUMMED_DIRECTLY))):
        total += (a / (a + k)) ** power
    if count <= _SUMMED_DIRECTLY:
        return total
    low = a + _SUMMED_DIRECTLY
    growth = math.log1p((count - _SUMMED_DIRECTLY) / low)
    total -= low * (a / low) ** power * math.expm1((1 - power) * growth) / (power - 1)
    for end, sign in ((low, 1.0), (a + count, -1.0)):
        third = (power + 1) * (power + 2) / (60.0 * end * end)
        third *= 1.0 - (power + 3) * (power + 4) / (42.0 * end * end)
        total += sign * (a / end) ** power * (0.5 + power / (12.0 * end) * (1.0 - third))
    return total


@inline
def _curvature_term(eta: float, y: float, trials: float, log_shape: float) -> Curvature:
    # The chain rule through f(s) = log Γ(exp(s) + count) - log Γ(exp(s)), s = log shape + g(eta).
    surprise, miss = softplus(-y * eta)
    second, third, fourth = softplus_curvature(-y * eta)
    g1, g2, g3, g4 = y * miss, -second, y * third, -fourth
    s = max(log_shape - surprise, _SMALLEST_LOG)
    f1 = log_rising(trials, 0.0, s)[1] + trials
    a = exp(s)
    p2, p3, p4 = _power_sum(a, trials, 2), _power_sum(a, trials, 3), _power_sum(a, trials, 4)
    f2, f3, f4 = f1 - p2, f1 - 3.0 * p2 + 2.0 * p3, f1 - 7.0 * p2 + 12.0 * p3 - 6.0 * p4
    return (
        f2 * g1**2 + f1 * g2,
        f3 * g1**3 + 3.0 * f2 * g1 * g2 + f1 * g3,
        f4 * g1**4 + 6.0 * f3 * g1**2 * g2 + f2 * (3.0 * g2**2 + 4.0 * g1 * g3) + f1 * g4,
        f2 * g1,
        f3 * g1**2 + f2 * g2,
    )


@inline
def _shape_term(y: float, trials: float, log_shape: float) -> tuple[float, float]:
    value, slope = log_rising(trials, 0.0, log_shape)
    return -value, -slope


@jit
def _first_masses(count: Floats, trials: Floats, a: Floats, b: Floats, out: Floats) -> None:
    """The probability of fewer than ``count`` successes, each mass from the one before."""
    for i in range(len(out)):
        n = trials[i]
        log_unit = math.nan
        if count[i] > 0.0:
            whole = a[i] + b[i]
            log_unit = n * math.log(b[i] / whole) + log_rising(n, 0.0, math.log(b[i]))[0]
            log_unit -= log_rising(n, 0.0, math.log(whole))[0]
        mass, total = 1.0, 0.0
        for k in range(int(count[i])):
            if mass > 1e100:
                log_unit, total, mass = log_unit + math.log(mass), total / mass, 1.0
            total += mass
            mass *= (n - k) * (a[i] + k) / ((k + 1.0) * (b[i] + (n - k - 1.0)))
        out[i] = min(total * math.exp(log_unit), 1.0)


class BetaBinomial(Binomial):
    name, link, dispersion, unit_variance = "betabinomial", "logit", "shape", 4.0
    node_count = Family.node_count
    row_term = staticmethod(_row_term)
    curvature_term = staticmethod(_curvature_term)
    shape_term = staticmethod(_shape_term)

    def read(self, label: str, values: Values, weights: Floats, rows: Integers) -> Response:
        response = super().read(label, values, weights, rows)
        if response.trials.max() < 2:
            raise InputError(
                f"The response {label} has one trial a row, which cannot show overdispersion. "
                "Give cbind(successes, failures), or choose the binomial family."
            )
        return response

    def rows(self, response: Response) -> Rows:
        source, sign, _, _ = super().rows(response)
        counts = np.where(sign > 0, response.y[source], (response.trials - response.y)[source])
        return Rows(source, sign, counts, response.weights[source])

    def shape_rows(self, response: Response) -> Rows:
        return super().shape_rows(response)._replace(trials=response.trials)

    def nodes(self, eta: Floats, trials: Floats, log_dispersion: Floats) -> tuple[Floats, Floats]:
        return Family.nodes(self, eta, trials, log_dispersion)

    def saturated_term(self, response: Response) -> None:
        return None

    def variance(self, eta: Floats, trials: Floats, log_dispersion: Floats) -> Floats:
        inflation = 1 + (trials - 1) / (1 + np.exp(np.minimum(log_dispersion, LARGEST_LOG_SHAPE)))
        return super().variance(eta, trials, log_dispersion) * inflation

    def draw(self, eta: Floats, trials: Floats, log_dispersion: Floats, rng: Generator) -> Floats:
        chance = rng.beta(*self._shapes(eta, log_dispersion))
        return rng.binomial(trials.astype(np.int64), chance).astype(float)

    def _tail(
        self, y: Floats, eta: Floats, trials: Floats, log_dispersion: Floats, upper: bool
    ) -> Floats:
        a, b = self._shapes(eta, log_dispersion)
        arguments = (trials - y, trials, b, a) if upper else (y + 1, trials, a, b)
        out = np.empty(np.broadcast(*arguments).shape)
        count, size, a, b = (np.broadcast_to(x, out.shape).astype(float).ravel() for x in arguments)
        _first_masses(count, size, a, b, out.reshape(-1))
        return out

    def _shapes(self, eta: Floats, log_dispersion: Floats) -> tuple[Floats, Floats]:
        shape = np.exp(np.minimum(log_dispersion, LARGEST_LOG_SHAPE))
        return np.maximum(shape * self.mean(eta), 1e-100), np.maximum(
            shape * self.miss(eta), 1e-100
        )
