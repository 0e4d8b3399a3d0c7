"""What is unknown in a linear predictor, and the response's distribution averaged over it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np

from marglik.models.effects import Distribution
from marglik.models.families import Family
from marglik.models.families.overdispersed import Noise
from marglik.numerics.arrays import Floats, Integers

_REACH = 8.0
_SMOOTH_NODES, _STRETCHED_NODES = 11, 61
_BLOCK_ROWS = 4096
_hermite = cache(np.polynomial.hermite_e.hermegauss)


@dataclass(frozen=True, eq=False)
class Spread:
    """A sum of independent terms: a normal one of this ``variance``, and conjugate effects.

    Each conjugate effect comes with its scale, which is 0 in the rows that do not have it.
    """

    variance: Floats
    conjugate: tuple[tuple[Distribution, Floats], ...] = ()

    @property
    def total(self) -> Floats:
        """The variance of the sum."""
        return sum((law.moments(scales)[1] for law, scales in self.conjugate), self.variance)

    def at(self, score: Floats | float) -> Floats:
        """The quantile at a standard normal score.

        It is exact for one term. For a sum, each departure from the normal is weighted by its share
        of the variance, which gives the right skewness (as in Cornish and Fisher's expansion).
        """
        total = self.total
        value = np.sqrt(total) * score
        for law, scales in self.conjugate:
            mean, variance = law.moments(scales)
            bend = law.from_normal(np.asarray(score), scales) - mean - np.sqrt(variance) * score
            value = value + mean + bend * variance / np.maximum(total, 1e-300)
        return value

    def plus(self, variance: Floats) -> Self:
        """With one more normal term."""
        return replace(self, variance=self.variance + variance)

    def take(self, at: Any) -> "Spread":
        return Spread(self.variance[at], tuple((law, s[at]) for law, s in self.conjugate))

    def nodes(self) -> Iterator[tuple[float, Floats]]:
        """Weights and values of a trapezoid rule that averages an inverse link to about 1e-7."""
        largest = min(float(np.sqrt(self.total.max(initial=0.0))), 100.0)
        reach = _REACH + min(largest, 3.0) - 1
        scores = np.linspace(-reach, reach, 2 * int(reach * max(largest / 0.6, 1.4)) + 1)
        weights = np.exp(-0.5 * scores**2)
        return zip(weights / weights.sum(), map(self.at, scores), strict=True)


def averaged(family: Family, eta: Floats, spread: Spread) -> Floats:
    """The link of the mean response, when ``spread`` is added to eta."""
    if family.link == "identity":
        return eta
    if family.link == "log":  # Gamma effects have mean 1.
        return eta + 0.5 * spread.variance
    mean = sum(weight * family.mean(eta + value) for weight, value in spread.nodes())
    found = family.predictor(np.asarray(mean))
    return np.where(np.isfinite(found), found, eta)


@dataclass(frozen=True, eq=False)
class Predictive:
    """Each row's response, when its linear predictor is ``eta`` plus ``spread``.

    Gaussian weights are folded into ``log_dispersion``.
    """

    family: Family
    noise: Noise
    eta: Floats
    spread: Spread
    trials: Floats
    log_dispersion: Floats

    def take(self, at: Any) -> "Predictive":
        parts = (self.eta[at], self.spread.take(at), self.trials[at], self.log_dispersion[at])
        return Predictive(self.family, self.noise, *parts)

    @property
    def unit(self) -> Floats:
        """Each row's σ, in the families that have one; otherwise 1."""
        has_sigma = self.family.dispersion == "sigma"
        return np.exp(self.log_dispersion) if has_sigma else np.ones(len(self.eta))

    def link_variance(self, eta: Floats) -> Floats:
        """The response's own variance at eta, carried to the link scale; or else σ²."""
        if self.family.dispersion == "sigma":
            return self.unit**2
        slope = self.trials * self.family.mean_slope(eta)
        return self.noise.variance(eta, self.trials, self.log_dispersion) / slope**2

    def sd(self) -> Floats:
        """The standard deviation of the response."""
        if self.family.link == "identity":
            own = self.noise.variance(self.eta, self.trials, self.log_dispersion)
            return np.sqrt(own + self.spread.total)
        if self.family.link == "log":  # The weight of exp(2 eta) lies far out in the tail.
            normal, mean = (
                self.spread.variance,
                np.exp(averaged(self.family, self.eta, self.spread)),
            )
            growth = np.exp(normal) * np.prod([1 + s**2 for _, s in self.spread.conjugate], axis=0)
            # These variances are quadratics in the mean, so two points average them exactly.
            top = self.noise.variance(np.log(mean * growth), self.trials, self.log_dispersion)
            return np.sqrt(top / growth + mean**2 * (growth - 1))
        centre, (first, second) = self.family.mean(self.eta), np.zeros((2, len(self.eta)))
        for weight, value in self.spread.nodes():
            gap = self.trials * (self.family.mean(self.eta + value) - centre)
            own = self.noise.variance(self.eta + value, self.trials, self.log_dispersion)
            first, second = first + weight * gap, second + weight * (own + gap**2)
        return np.sqrt(second - first**2)

    def tail(self, y: Floats, upper: bool = False) -> Floats:
        """P(Y ≤ y), or P(Y > y)."""
        family, sd = self.family, np.sqrt(self.spread.total)
        level = y if family.continuous else (y.clip(0) + 0.5) / (self.trials + family.bounded)
        centre = family.predictor(level)
        width = np.fmin(np.sqrt(self.link_variance(centre)), self.unit)
        out, smooth = np.empty(len(y)), sd < 0.4 * width
        for rows, is_smooth in ((np.flatnonzero(smooth), True), (np.flatnonzero(~smooth), False)):
            for start in range(0, len(rows), _BLOCK_ROWS):
                part = self.take(at := rows[start : start + _BLOCK_ROWS])
                if not is_smooth:
                    scores, weights = part._stretched(centre[at], width[at])
                else:
                    rule = _hermite(_SMOOTH_NODES if sd[at].any() else 1)
                    scores, weights = np.array(rule)[:, :, None]
                eta = part.eta + part.spread.at(scores)
                tails = self.noise.tail(y[at], eta, part.trials, part.log_dispersion, upper)
                out[at] = (weights * tails).sum(axis=0) / weights.sum(axis=0)
        return out

    def _stretched(self, centre: Floats, width: Floats) -> tuple[Floats, Floats]:
        """Nodes that crowd where the conditional tail falls from 1 to 0, by a sinh substitution."""
        middle, slope = np.zeros(len(centre)), np.sqrt(self.spread.total)
        for _ in range(6 if self.spread.conjugate else 1):
            value = self.spread.at(middle)
            slope = np.maximum((self.spread.at(middle + 1e-4) - value) / 1e-4, 1e-8 * self.unit)
            middle = np.clip(middle + (centre - self.eta - value) / slope, -_REACH, _REACH)
        unit = np.minimum(width / slope, 1.0)
        low, high = (np.arcsinh((end - middle) / unit) for end in (-_REACH - 1, _REACH + 1))
        t = np.linspace(low, high, _STRETCHED_NODES)
        scores = middle + unit * np.sinh(t)
        return scores, np.cosh(t) * np.exp(-0.5 * scores**2)

    def quantile(self, chance: Floats, score: Floats) -> Floats:
        """The least y with P(Y ≤ y) ≥ ``chance``, whose normal score is ``score``."""
        total = self.spread.total + np.fmin(self.link_variance(self.eta), self.unit**2)
        guess = self.eta + score * np.sqrt(total)
        guess = guess if self.family.link == "identity" else np.minimum(guess, 600.0)
        if self.family.continuous:
            return self._root(chance, guess)
        point = np.floor(self.trials * self.family.mean(guess))
        low, high = np.full(len(point), -1.0), np.where(self.family.bounded, self.trials, np.inf)
        step = np.ceil(0.02 * np.sqrt(total) * self.trials * self.family.mean_slope(guess)).clip(1)
        while len(at := np.flatnonzero((high - low > 1 + 1e-7 * low.clip(0)) & (low < 1e280))):
            y = np.clip(point[at], low[at] + 1, high[at] - 1)
            enough = ~(self.take(at).tail(y) < chance[at])
            high[at], low[at] = np.where(enough, y, high[at]), np.where(enough, low[at], y)
            # Gallop from the guess until the quantile is bracketed closely; then bisect.
            stride = np.minimum(step[at], np.floor((high[at] - low[at]) / 2))
            point[at] = np.where(enough, y - stride, y + stride)
            step[at] *= 3
        return high

    def _root(self, chance: Floats, guess: Floats) -> Floats:
        from scipy.optimize import elementwise

        def gap(steps: Floats, at: Integers) -> Floats:
            return self.take(at).tail(self.family.mean(guess[at] + steps * unit[at])) - chance[at]

        rows, unit, step = (np.arange(len(guess)),), self.unit, np.full(len(guess), 0.1)
        bracket = elementwise.bracket_root(gap, -step, step, args=rows).bracket
        found = elementwise.find_root(gap, bracket, args=rows, tolerances={"xatol": 1e-7})
        return self.family.mean(guess + found.x * unit)
