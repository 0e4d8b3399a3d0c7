"""The binomial family. Its compiled rows are single outcomes, y = ±1, weighted by their count."""

import math

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy import special

from marglik.errors import InputError
from marglik.models.columns import Values
from marglik.models.families.base import (
    Curvature,
    Family,
    Response,
    Rows,
    is_count,
    softplus_curvature,
)
from marglik.numerics import vector
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.jit import inline


class Binomial(Family):
    name, bounded, node_count = "binomial", True, 2

    def read(self, label: str, values: Values, weights: Floats, rows: Integers) -> Response:
        ones = np.ones(len(rows))
        if isinstance(values, pd.Categorical):
            levels = list(values.categories)
            if len(levels) != 2:
                raise InputError(
                    f"The response {label} has {len(levels)} level(s), starting {levels[:3]}, but "
                    f"the {self.name} family needs two. Write I({label} == {levels[-1]!r})."
                )
            note = f"Success is {label} = {levels[1]!r}; failure is {levels[0]!r}."
            return Response(values.codes.astype(float), ones, weights, note)
        if values.ndim == 2 and values.shape[1] == 2:
            for column in values.T:
                need = "cbind(successes, failures) of whole numbers, 0 or more"
                self._require(label, column, is_count(column), rows, need)
            counts = np.rint(values)
            if not counts.any():
                raise InputError(f"The response {label} has no trials in any row.")
            return Response(counts[:, 0], counts.sum(axis=1), weights)
        y = self._numbers(label, values)
        if ((y == 0) | (y == 1)).all():
            return Response(y, ones, weights)
        need = "0 or 1, cbind(successes, failures), or proportions with the trials as weights"
        valid = (y <= 1) & is_count(y * weights) & is_count(weights)
        self._require(label, y, valid, rows, need)
        return Response(np.rint(y * weights), np.rint(weights), ones)

    def data_term(self, response: Response) -> Floats:
        y, trials = response.y, response.trials
        if trials.max() == 1:
            return np.zeros(len(y))
        ways = -np.log1p(trials) - special.betaln(y + 1, trials - y + 1)
        return np.asarray(response.weights * ways)

    def rough_predictor(self, response: Response) -> Floats:
        log_odds = np.log((response.y + 0.5) / (response.trials - response.y + 0.5))
        return np.asarray(log_odds * math.sqrt(self.unit_variance / 4))

    def mean(self, eta: Floats) -> Floats:
        return np.asarray(special.expit(eta))

    def miss(self, eta: Floats) -> Floats:
        """One less the mean, with its own digits."""
        return self.mean(-eta)

    def mean_slope(self, eta: Floats) -> Floats:
        return self.mean(eta) * self.miss(eta)

    def predictor(self, mean: Floats) -> Floats:
        return special.logit(mean)

    def variance(self, eta: Floats, trials: Floats, log_dispersion: Floats) -> Floats:
        return trials * self.mean(eta) * self.miss(eta)

    def nodes(self, eta: Floats, trials: Floats, log_dispersion: Floats) -> tuple[Floats, Floats]:
        """The log density is linear in y, so two with the right mean and variance serve."""
        hit, miss, root = self.mean(eta), self.miss(eta), np.sqrt(trials)
        y = np.array([(trials - root) * hit, trials - (trials - root) * miss])
        return y, np.array([miss, hit])

    def draw(self, eta: Floats, trials: Floats, log_dispersion: Floats, rng: Generator) -> Floats:
        return rng.binomial(trials.astype(np.int64), self.mean(eta)).astype(float)

    def _tail(
        self, y: Floats, eta: Floats, trials: Floats, log_dispersion: Floats, upper: bool
    ) -> Floats:
        if upper:
            return special.betainc(y + 1, trials - y, self.mean(eta))
        return special.betainc(trials - y, y + 1, self.miss(eta))

    def rows(self, response: Response) -> Rows:
        y, trials, weights, _ = response
        if (trials == 1).all():  # Long binary data share these arrays.
            return Rows(np.arange(len(y)), 2.0 * y - 1.0, trials, weights)
        counts = np.column_stack([response.trials - response.y, response.y])
        source, success = np.nonzero(counts)
        weights = counts[source, success] * response.weights[source]
        return Rows(source, 2.0 * success - 1.0, np.ones(len(source)), weights)

    def escape(self, rows: Rows) -> Floats:
        return rows.y

    def saturated_term(self, response: Response) -> Floats | None:
        y, trials = response.y, response.trials
        entropy = special.entr(y) + special.entr(trials - y) - special.entr(trials)
        return np.asarray(-response.weights * entropy)


@inline
def _logit_term(eta: float, y: float, trials: float, unused: float) -> tuple[float, float, float]:
    value, slope = vector.softplus(-y * eta)
    return -value, y * slope, 0.0


@inline
def _logit_curvature(eta: float, y: float, trials: float, unused: float) -> Curvature:
    second, third, fourth = softplus_curvature(-y * eta)
    return -second, y * third, -fourth, 0.0, 0.0


@inline
def _quick_logit_term(eta: float, y: float) -> float:
    return -vector.central_softplus(-y * eta)


class Logit(Binomial):
    link, unit_variance = "logit", 4.0
    row_term = staticmethod(_logit_term)
    curvature_term = staticmethod(_logit_curvature)
    quick_term = staticmethod(_quick_logit_term)


@inline
def _probit_term(eta: float, y: float, trials: float, unused: float) -> tuple[float, float, float]:
    value, slope = vector.log_normal_cdf(y * eta)
    return value, y * slope, 0.0


@inline
def _probit_curvature(eta: float, y: float, trials: float, unused: float) -> Curvature:
    x = y * eta
    _, first = vector.log_normal_cdf(x)
    second = -first * (x + first)
    third = -second * (x + 2.0 * first) - first
    fourth = -third * (x + 2.0 * first) - 2.0 * second * (1.0 + second)
    return second, y * third, fourth, 0.0, 0.0


@inline
def _quick_probit_term(eta: float, y: float) -> float:
    return vector.central_log_normal_cdf(y * eta)


class Probit(Binomial):
    link, unit_variance = "probit", math.pi / 2
    row_term = staticmethod(_probit_term)
    curvature_term = staticmethod(_probit_curvature)
    quick_term = staticmethod(_quick_probit_term)

    def mean(self, eta: Floats) -> Floats:
        return np.asarray(special.ndtr(eta))

    def mean_slope(self, eta: Floats) -> Floats:
        return np.exp(-0.5 * (eta * eta + vector.LOG_2PI))

    def predictor(self, mean: Floats) -> Floats:
        return special.ndtri(mean)


@inline
def _cloglog_term(eta: float, y: float, trials: float, unused: float) -> tuple[float, float, float]:
    # Below -700 the log probability of a success is eta; above 7 the probability is 1.
    floored = -700.0 if eta < -700.0 else eta
    hazard = vector.exp(floored)
    capped = 1000.0 if hazard > 1000.0 else hazard
    success = -vector.expm1_of_negative(-capped)
    value = vector.log(success) + (eta - floored)
    slope = capped * (1.0 - success) / success
    return (value if y > 0.0 else -hazard), (slope if y > 0.0 else -hazard), 0.0


@inline
def _cloglog_curvature(eta: float, y: float, trials: float, unused: float) -> Curvature:
    _, first, _ = _cloglog_term(eta, y, trials, unused)
    hazard = vector.exp(7.0 if eta > 7.0 else eta)
    growth = 1.0 - hazard - first  # The derivative of log(first), for a success.
    second = first * growth
    third = second * growth - first * (hazard + second)
    fourth = third * growth - 2.0 * second * (hazard + second) - first * (hazard + third)
    hit = y > 0.0
    return second if hit else first, third if hit else first, fourth if hit else first, 0.0, 0.0


class Cloglog(Binomial):
    link, unit_variance = "cloglog", math.e - 1
    row_term = staticmethod(_cloglog_term)
    curvature_term = staticmethod(_cloglog_curvature)

    def mean(self, eta: Floats) -> Floats:
        return -np.expm1(-np.exp(np.minimum(eta, 7.0)))

    def miss(self, eta: Floats) -> Floats:
        return np.exp(-np.exp(np.minimum(eta, 7.0)))

    def mean_slope(self, eta: Floats) -> Floats:
        return np.exp(np.minimum(eta, 7.0)) * self.miss(eta)

    def predictor(self, mean: Floats) -> Floats:
        return np.log(-np.log1p(-mean))
