"""The normal family. A row of weight w has variance σ² / w."""

import numpy as np
from numpy.random import Generator
from scipy import special

from marglik.models.columns import Values
from marglik.models.families.base import Curvature, Family, Response, Rows, normal_nodes
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.jit import inline
from marglik.numerics.vector import LOG_2PI, exp


@inline
def _row_term(eta: float, y: float, trials: float, log_sigma: float) -> tuple[float, float, float]:
    score = (y - eta) * exp(-2.0 * log_sigma)
    return -0.5 * score * (y - eta), score, score * (y - eta)


@inline
def _curvature_term(eta: float, y: float, trials: float, log_sigma: float) -> Curvature:
    precision = exp(-2.0 * log_sigma)
    return -precision, 0.0, 0.0, -2.0 * (y - eta) * precision, 2.0 * precision


@inline
def _shape_term(y: float, trials: float, log_sigma: float) -> tuple[float, float]:
    return -log_sigma, -1.0


class Scaled(Family):
    """What the families of η + σ × error share."""

    link, dispersion, continuous = "identity", "sigma", True
    shape_term = staticmethod(_shape_term)

    def read(self, label: str, values: Values, weights: Floats, rows: Integers) -> Response:
        return Response(self._numbers(label, values), np.ones(len(rows)), weights)

    def rough_predictor(self, response: Response) -> Floats:
        return response.y


class Gaussian(Scaled):
    name, is_normal, weights_count = "gaussian", True, False
    node_count = 3
    row_term = staticmethod(_row_term)
    curvature_term = staticmethod(_curvature_term)

    def data_term(self, response: Response) -> Floats:
        return 0.5 * (np.log(response.weights) - LOG_2PI)

    def shape_rows(self, response: Response) -> Rows:
        return super().shape_rows(response)._replace(weights=np.ones(len(response.y)))

    def sample_size(self, response: Response) -> float:
        return float(len(response.y))

    def variance(self, eta: Floats, trials: Floats, log_dispersion: Floats) -> Floats:
        return np.exp(2 * log_dispersion) + np.zeros(eta.shape)

    def nodes(self, eta: Floats, trials: Floats, log_dispersion: Floats) -> tuple[Floats, Floats]:
        scores, chances = normal_nodes(self.node_count)
        return eta + np.exp(log_dispersion) * scores, chances

    def draw(self, eta: Floats, trials: Floats, log_dispersion: Floats, rng: Generator) -> Floats:
        return eta + np.exp(log_dispersion) * rng.standard_normal(eta.shape)

    def _tail(
        self, y: Floats, eta: Floats, trials: Floats, log_dispersion: Floats, upper: bool
    ) -> Floats:
        return special.ndtr((eta - y if upper else y - eta) * np.exp(-log_dispersion))
