"""Student-t effects, on a scale where they are all but normal.

The engine's coordinate is z, and the effect is t with z² = (df - ½) log(1 + t² / df). The change of
variables is exact. It leaves z a log-concave density within z⁴ / (48 (df - ½)²) of the normal's, so
samplers and quadrature rules meet no heavy tail.
"""

import math
from typing import Any

import numpy as np

from marglik.models.effects import stirling_rests
from marglik.numerics.arrays import Floats
from marglik.numerics.tracing.functions import opaque
from marglik.numerics.vector import LOG_2PI


def _log_growth(x: Any) -> Any:
    """log(expm1(x) / x), for x ≥ 0."""
    is_small, square = x < 0.1, x * x
    series = x / 2 + square * (1 / 24 - square * (1 / 2880 - square / 181440))
    safe = np.where(is_small, 1.0, x)
    return np.where(is_small, series, safe + np.log(-np.expm1(-safe) / safe))


def stretched(z: Any, df: Any) -> Any:
    """t from z."""
    return z * np.sqrt(df / (df - 0.5)) * np.exp(0.5 * _log_growth(z * z / (df - 0.5)))


def _constant(given: Floats) -> tuple[float, Floats]:
    """By Stirling's series, which keeps its digits however large df is."""
    df = float(given[0])
    upper, lower = stirling_rests(np.array([df + 1, df]) / 2, np.empty((2, 2))).T
    value = df * math.log1p(1 / df) - 1 - LOG_2PI - math.log1p(-0.5 / df)
    slope = math.log1p(1 / df) - 1 / (df + 1) - 0.5 / (df * (df - 0.5)) + upper[1] - lower[1]
    return value / 2 + upper[0] - lower[0], np.array([slope / 2])


def log_constant(df: Any) -> Any:
    """What ``kernel`` lacks of the log density."""
    return opaque(_constant, np.stack([df]))


def kernel(z: Any, df: Any) -> Any:
    """The log density of each z, less that constant."""
    x = z * z / (df - 0.5)
    return -0.5 * ((df - 1) * x + _log_growth(x))
