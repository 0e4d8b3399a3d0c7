"""One-step residuals of counts in categories (Trijoulet et al. 2023).

Each count is judged given the earlier rows and the earlier categories of its own row, as binomial
or beta-binomial. A few effects are integrated by quasi-random importance sampling. Where many are
joined, that is done in each row's own predictors, and they are carried along as a normal vector.
"""

from typing import Any

import numpy as np
from scipy import sparse, special

from marglik.errors import InputError
from marglik.models.families import Response
from marglik.models.families.multinomial import Multinomial
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.normal_points import normal_points
from marglik.samplers.runner import Runner

MAX_JOINED = 3000
_FEW = 6
# Points are placed anew when their weights leave this many times fewer effective ones.
_THINNER = 2.5


def count_tails(family: Multinomial, y: Floats, eta: Floats, log_shape: Any, k: int) -> Floats:
    """The four tails of ``residuals.tails_of`` for category k, given its row's earlier ones."""
    law, logit, log_own = family.split(eta, log_shape, k)
    count, left = y[..., k], y[..., k:].sum(axis=-1)
    ways = ((1, False), (0, False), (1, True), (0, True))
    return np.array([law.tail(count - less, logit, left, log_own, upper) for less, upper in ways])


def one_step_tails(
    family: Multinomial, y: Floats, eta: Floats, log_shapes: Floats, loadings: Any, runner: Runner
) -> Floats:
    """Those tails as (tail, row, category), with standard normal effects integrated out.

    ``loadings`` is sparse, with a row for each entry of ``eta``, and a column for each effect.
    """
    (count, width), loadings, done = eta.shape, sparse.csr_array(loadings), 0
    tails = np.empty((4, count, width))
    for rows in _joined_rows(loadings, count):
        own = loadings[(rows[:, None] * width + np.arange(width)).ravel()]
        own = own[:, np.unique(own.indices)]
        if (size := own.shape[1]) > MAX_JOINED:
            raise InputError(
                f"{size:,} effects are joined by their rows, and one-step residuals can carry "
                f"{MAX_JOINED:,}. Use kind='quantile'."
            )
        if size <= _FEW:
            root = own.toarray().T.reshape(size, len(rows), width)
            tails[:, rows] = _through(family, y[rows], eta[rows], root, log_shapes[rows])[0]
            runner.report("Filtering", done := done + len(rows), count)
            continue
        mean, covariance = np.zeros(size), np.eye(size)
        for j, i in enumerate(rows[:, None]):
            design = own[j * width : (j + 1) * width]
            across = design @ covariance
            sizes, turn = np.linalg.eigh(design @ across.T)
            is_kept = sizes > 1e-12 * max(sizes[-1], 1e-4)
            roots, turn = np.sqrt(sizes[is_kept]), turn[:, is_kept]
            centre, root = eta[i] + design @ mean, (turn * roots).T[:, None]
            tails[:, i], shift, left = _through(family, y[i], centre, root, log_shapes[i])
            gain = (turn / roots).T @ across
            mean = mean + shift @ gain
            covariance -= gain.T @ (np.eye(len(roots)) - left) @ gain
            runner.report("Filtering", done := done + 1, count)
    return tails


def _joined_rows(loadings: Any, count: int) -> list[Integers]:
    """The sets of rows, each in its order, that share no effect with one another."""
    from scipy.sparse.csgraph import connected_components

    entries, columns = loadings.tocoo().coords
    links = entries // (loadings.shape[0] // count), count + columns
    graph = sparse.coo_array((np.ones(len(entries)), links), (count + loadings.shape[1],) * 2)
    parts = connected_components(graph, directed=False)[1][:count]
    order = np.argsort(parts, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(parts[order])) + 1)


def _through(
    family: Multinomial, y: Floats, centre: Floats, root: Floats, log_shapes: Floats
) -> tuple[Floats, Floats, Floats]:
    """The tails of rows whose eta is ``centre + z @ root``; then z's mean and covariance."""
    points, weights = normal_points(len(root))
    standard, tails = 0.5 * (points**2).sum(axis=1), np.empty((4, *centre.shape))

    def gain(z: Floats, rows: slice, k: int) -> Floats:
        """The log likelihood of these rows' counts up to category k."""
        eta = centre[rows] + np.tensordot(z, root[:, rows], 1)
        later = np.logaddexp.reduce(eta[..., k:], axis=-1, keepdims=True)
        pooled = np.column_stack([y[rows, : k + 1], y[rows, k + 1 :].sum(axis=1)])
        counts = Response(pooled, pooled.sum(axis=1), np.ones(len(pooled)))
        eta = np.concatenate([eta[..., :k], later], axis=-1)
        return np.asarray(family.log_likelihood(counts, eta, log_shapes[rows]).sum(axis=1))

    def moments(z: Floats, chances: Floats) -> tuple[Floats, Floats]:
        mean = chances @ z
        return mean, ((z - mean).T * chances) @ (z - mean)

    z, chances, before, last = points, weights, np.zeros(len(points)), centre.shape[1] - 1
    for i, k in np.ndindex(centre.shape):
        eta = centre[i] + z @ root[:, i]
        tails[:, i, k] = count_tails(family, y[i], eta, log_shapes[i], k) @ chances
        for _ in range(60):
            gains, power = before + gain(z, slice(i, i + 1), k), 1.0
            # A step that would leave few points goes only part of the way.
            while (chances := special.softmax(np.log(weights) + power * gains)) @ chances > (
                _THINNER * weights @ weights
            ):
                power /= 2
            if power == 1:
                break
            mean, covariance = moments(z, chances)
            z = mean + points @ np.linalg.cholesky(covariance).T
            before = standard - 0.5 * (z**2).sum(axis=1) + gain(z, slice(i), last)
        before = gains if k == last else before
    return tails, *moments(z, chances)
