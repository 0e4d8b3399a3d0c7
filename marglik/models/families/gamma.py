"""The gamma family, with variance mean² / shape. Its compiled rows hold log y."""

import numpy as np
from numpy.random import Generator
from scipy import special

from marglik.models.columns import Values
from marglik.models.families.base import Curvature, Family, Response, Rows, normal_nodes
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.gamma import stirling_rest
from marglik.numerics.jit import inline
from marglik.numerics.vector import LOG_2PI, exp


@inline
def _row_term(eta: float, y: float, trials: float, log_shape: float) -> tuple[float, float, float]:
    shape, ratio = exp(log_shape), exp(y - eta)
    value = shape * (y - eta + (1.0 - ratio))
    return value, shape * (ratio - 1.0), value


@inline
def _curvature_term(eta: float, y: float, trials: float, log_shape: float) -> Curvature:
    shape = exp(log_shape)
    bend = shape * exp(y - eta)
    return -bend, bend, -bend, bend - shape, -bend


@inline
def _shape_term(y: float, trials: float, log_shape: float) -> tuple[float, float]:
    """shape (log shape - 1) - log Γ(shape) + ½ log 2π."""
    shape = exp(log_shape)
    rest, slope = stirling_rest(shape)
    return 0.5 * log_shape - rest, 0.5 - shape * slope


class Gamma(Family):
    name, link, dispersion, continuous = "gamma", "log", "shape", True
    node_count = 24
    row_term = staticmethod(_row_term)
    curvature_term = staticmethod(_curvature_term)
    shape_term = staticmethod(_shape_term)

    def read(self, label: str, values: Values, weights: Floats, rows: Integers) -> Response:
        y = self._numbers(label, values)
        self._require(label, y, y > 0, rows, "positive values")
        return Response(y, np.ones(len(y)), weights)

    def data_term(self, response: Response) -> Floats:
        return -response.weights * (np.log(response.y) + 0.5 * LOG_2PI)

    def rough_predictor(self, response: Response) -> Floats:
        return np.log(response.y)

    def rows(self, response: Response) -> Rows:
        return super().rows(response)._replace(y=np.log(response.y))

    def variance(self, eta: Floats, trials: Floats, log_dispersion: Floats) -> Floats:
        return np.exp(2 * eta - log_dispersion)

    def nodes(self, eta: Floats, trials: Floats, log_dispersion: Floats) -> tuple[Floats, Floats]:
        scores, chances = normal_nodes(self.node_count)
        logs, which = np.unique(log_dispersion, return_inverse=True)
        shape, tail = np.exp(logs), special.ndtr(-np.abs(scores))
        unit = np.where(
            scores < 0, special.gammaincinv(shape, tail), special.gammainccinv(shape, tail)
        )
        return np.maximum(unit[:, which] * np.exp(eta - log_dispersion), 1e-300), chances

    def draw(self, eta: Floats, trials: Floats, log_dispersion: Floats, rng: Generator) -> Floats:
        unit = rng.standard_gamma(np.exp(log_dispersion), eta.shape)
        return np.maximum(unit * np.exp(eta - log_dispersion), 1e-300)  # Tiny shapes underflow.

    def _tail(
        self, y: Floats, eta: Floats, trials: Floats, log_dispersion: Floats, upper: bool
    ) -> Floats:
        ratio = special.gammaincc if upper else special.gammainc
        return ratio(np.exp(log_dispersion), y * np.exp(log_dispersion - eta))
