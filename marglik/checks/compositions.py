"""One-step residuals of counts in categories (Trijoulet et al. 2023).

Each count is judged given the earlier rows and the earlier categories of its own row, as binomial
or beta-binomial. The effects are carried along as a normal vector, whose mean and covariance are
matched after each count by quasi-random importance sampling in the row's own predictors.
"""

from typing import Any

import numpy as np
from scipy import sparse, special

from marglik.errors import InputError
from marglik.models.families import Response
from marglik.models.families.multinomial import Multinomial
from marglik.numerics.arrays import Floats
from marglik.numerics.normal_points import normal_points
from marglik.samplers.runner import Runner

MAX_JOINED = 3000


def count_tails(family: Multinomial, y: Floats, eta: Floats, log_shape: Any, k: int) -> Floats:
    """The four tails of ``residuals.tails_of`` for category k, given its row's earlier ones."""
    law, logit, log_own = family.split(eta, log_shape, k)
    count, left = y[..., k], y[..., k:].sum(axis=-1)
    ways = ((1, False), (0, False), (1, True), (0, True))
    return np.array([law.tail(count - less, logit, left, log_own, upper) for less, upper in ways])


def one_step_tails(
    family: Multinomial,
    y: Floats,
    eta: Floats,
    log_shapes: Floats,
    loadings: Any,
    runner: Runner,
) -> Floats:
    """Those tails as (tail, row, category), with standard normal effects integrated out.

    ``loadings`` is sparse, with a row for each entry of ``eta``, and a column for each effect.
    """
    from scipy.sparse.csgraph import connected_components

    (count, width), loadings = eta.shape, sparse.csr_array(loadings)
    rows = sparse.csr_array(abs(loadings).reshape(count, -1)).tocoo()
    links = rows.row, count + rows.col % max(loadings.shape[1], 1)
    graph = sparse.coo_array((rows.data, links), (count + loadings.shape[1],) * 2)
    parts = connected_components(graph, directed=False)[1][:count]
    if (
        largest := np.bincount(parts[links[0]][np.unique(links[1], True)[1]], minlength=1).max()
    ) > MAX_JOINED:
        raise InputError(
            f"{largest:,} effects are joined by their rows, and one-step residuals can carry "
            f"{MAX_JOINED:,}. Use kind='quantile'."
        )
    tails, order = np.empty((4, count, width)), np.argsort(parts, kind="stable")
    done = 0
    for members in np.split(order, np.flatnonzero(np.diff(parts[order])) + 1):
        own = loadings[(members[:, None] * width + np.arange(width)).ravel()]
        own = own[:, np.unique(own.indices)]
        mean, covariance = np.zeros(own.shape[1]), np.eye(own.shape[1])
        for j, i in enumerate(members):
            design = own[j * width : (j + 1) * width]
            across = design @ covariance
            sizes, turn = np.linalg.eigh(design @ across.T)
            is_kept = sizes > 1e-12 * max(sizes[-1], 1e-4)
            roots, turn = np.sqrt(sizes[is_kept]), turn[:, is_kept]
            centre, gain = eta[i] + design @ mean, (turn / roots).T @ across
            tails[:, i], shift, left = _through_row(
                family, y[i], centre, (turn * roots).T, log_shapes[i]
            )
            mean = mean + shift @ gain
            covariance -= gain.T @ (np.eye(len(roots)) - left) @ gain
            runner.report("Filtering", done := done + 1, count)
    return tails


def _through_row(
    family: Multinomial, y: Floats, centre: Floats, root: Floats, log_shape: float
) -> tuple[Floats, Floats, Floats]:
    """One row's tails, where eta is ``centre + z @ root``; then z's mean and covariance."""
    size, width = root.shape
    points, weights = normal_points(size)
    mean, spread, tails = np.zeros(size), np.eye(size), np.empty((4, width))
    z, chances, standard = points, weights, 0.5 * (points**2).sum(axis=1)
    for k in range(width):
        tails[:, k] = count_tails(family, y, centre + z @ root, log_shape, k) @ chances
        pooled = np.append(y[: k + 1], y[k + 1 :].sum())[None]
        so_far = Response(pooled, pooled.sum(axis=1), np.ones(1))
        for _ in range(50 if size else 0):
            z = mean + points @ spread
            logs = np.column_stack([np.zeros(len(z)), centre + z @ root])
            eta = np.column_stack(
                [logs[:, 1 : k + 1], np.logaddexp.reduce(logs[:, k + 1 :], axis=1)]
            )
            gains = family.log_likelihood(so_far, eta, log_shape) - 0.5 * (z**2).sum(axis=1)
            gains, power = gains + standard, 1.0
            # A step that would leave few points goes only part of the way.
            while (chances := special.softmax(np.log(weights) + power * gains)) @ chances > (
                5 * weights @ weights
            ):
                power /= 2
            mean = chances @ z
            spread = np.linalg.cholesky(((z - mean).T * chances) @ (z - mean)).T
            if power == 1:
                break
    return tails, mean, spread.T @ spread
