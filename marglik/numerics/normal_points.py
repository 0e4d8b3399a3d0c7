"""Rules that average a smooth function over a standard normal vector."""

from functools import cache

import numpy as np
from scipy import special

from marglik.numerics.arrays import Floats

_NODES, _POINTS = 121, 1024


@cache
def normal_points(dimension: int) -> tuple[Floats, Floats]:
    """Points as rows, and their weights: an even grid in one dimension, and otherwise Sobol's.

    Sobol's points are spread wide to reach the tails, and have the first three moments exactly.
    """
    if dimension == 0:
        return np.zeros((1, 0)), np.ones(1)
    if dimension == 1:
        grid = np.linspace(-8, 8, _NODES)
        return grid[:, None], special.softmax(-0.5 * grid**2)
    from scipy.stats import qmc

    uniform = qmc.Sobol(dimension, seed=0).random(_POINTS // 2)
    scores, wider = special.ndtri(np.concatenate([uniform, 1 - uniform])), 1 + 0.6 / dimension
    weights = special.softmax(0.5 * (1 - wider**2) * (scores**2).sum(axis=1))
    root = np.linalg.cholesky((scores.T * weights) @ scores)
    return np.linalg.solve(root, scores.T).T, weights
