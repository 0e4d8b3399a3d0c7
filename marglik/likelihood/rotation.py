"""Gaussian rows, rotated within each cell so that most hold noise alone and can be summed."""

import numpy as np

from marglik.numerics.arrays import Floats
from marglik.numerics.sparsity import Positions


class Rotation:
    """A cell is the rows that share all their levels. It keeps as many as [X Z] has rank there.

    Attributes
    ----------
    x, z
        The designs of the rotated rows, whose weights are 1.
    source
        For each of them, a data row in the same cell.
    """

    def __init__(self, x: Floats, z: Floats, index: Positions, weights: Floats) -> None:
        from scipy.sparse import csr_array

        self._scales = np.sqrt(weights)
        columns = (np.vstack([x, z]) * self._scales).T
        levels = np.vstack([index, np.zeros(len(weights))])  # With no effects, one cell.
        cells = np.unique(levels, axis=1, return_inverse=True)[1].ravel()
        order, sizes = np.argsort(cells, kind="stable"), np.bincount(cells)
        starts, values, members, lengths = np.cumsum(sizes) - sizes, [], [], []
        for size in np.unique(sizes):
            rows = order[starts[sizes == size][:, None] + np.arange(size)]
            axes, scales, _ = np.linalg.svd(columns[rows], full_matrices=False)
            cell, axis = np.nonzero(scales >= 1e-11 * scales[:, :1])
            values.append(axes[cell, :, axis].ravel())
            members.append(rows[cell].ravel())
            lengths.append(np.full(len(cell), size))
        edges = np.concatenate([[0], *lengths]).cumsum()
        shape = (len(edges) - 1, len(weights))
        self._axes = csr_array((np.concatenate(values), np.concatenate(members), edges), shape)
        self.source = np.concatenate(members)[edges[:-1]]
        self.x, self.z = np.split(np.ascontiguousarray((self._axes @ columns).T), [len(x)])

    def __call__(self, y: Floats) -> tuple[Floats, Floats]:
        """Each row of ``y`` rotated, and the sum of squares that is left out."""
        scaled = np.ascontiguousarray((y * self._scales).T)
        rotated = self._axes @ scaled
        scaled -= self._axes.T @ rotated
        return np.ascontiguousarray(rotated.T), np.einsum("is,is->s", scaled, scaled)
