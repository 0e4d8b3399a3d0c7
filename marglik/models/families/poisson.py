"""The Poisson family."""

import numpy as np
from numpy.random import Generator
from scipy import special

from marglik.models.columns import Values
from marglik.models.families.base import Curvature, Family, Response, Rows, is_count, normal_nodes
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.jit import inline
from marglik.numerics.vector import exp


class Counts(Family):
    """What the families of unbounded counts share."""

    link = "log"

    def read(self, label: str, values: Values, weights: Floats, rows: Integers) -> Response:
        y = self._numbers(label, values)
        need = "whole numbers, 0 or more; for a rate, model the count with offset(log(exposure))"
        self._require(label, y, is_count(y), rows, need)
        return Response(np.abs(np.round(y)), np.ones(len(y)), weights)

    def data_term(self, response: Response) -> Floats:
        return np.asarray(-response.weights * special.gammaln(response.y + 1))

    def rough_predictor(self, response: Response) -> Floats:
        return np.log(response.y + 0.5)

    def escape(self, rows: Rows) -> Floats:
        return np.where(rows.y == 0, -1.0, 0.0)


def poisson_counts(means: Floats, rng: Generator) -> Floats:
    """Poisson draws. NumPy refuses huge means, as wide priors give; their noise is negligible."""
    return np.where(means < 1e15, rng.poisson(np.minimum(means, 1e15)), np.rint(means))


@inline
def _row_term(eta: float, y: float, trials: float, unused: float) -> tuple[float, float, float]:
    mean = exp(eta)
    return y * eta - mean, y - mean, 0.0


@inline
def _curvature_term(eta: float, y: float, trials: float, unused: float) -> Curvature:
    mean = exp(eta)
    return -mean, -mean, -mean, 0.0, 0.0


class Poisson(Counts):
    name, node_count = "poisson", 2
    row_term = staticmethod(_row_term)
    curvature_term = staticmethod(_curvature_term)

    def saturated_term(self, response: Response) -> Floats:
        return response.weights * (special.xlogy(response.y, response.y) - response.y)

    def variance(self, eta: Floats, trials: Floats, log_dispersion: Floats) -> Floats:
        return np.exp(eta)

    def nodes(self, eta: Floats, trials: Floats, log_dispersion: Floats) -> tuple[Floats, Floats]:
        """The log density is linear in y, so two with the right mean and variance serve."""
        scores, chances = normal_nodes(self.node_count)
        return np.exp(eta) + np.exp(eta / 2) * scores, chances

    def draw(self, eta: Floats, trials: Floats, log_dispersion: Floats, rng: Generator) -> Floats:
        return poisson_counts(np.exp(eta), rng)

    def _tail(
        self, y: Floats, eta: Floats, trials: Floats, log_dispersion: Floats, upper: bool
    ) -> Floats:
        return (special.gammainc if upper else special.gammaincc)(y + 1, np.exp(eta))
