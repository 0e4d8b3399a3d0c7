"""Separation: directions in which coefficients can grow without making the data less likely."""

import numpy as np

from marglik.models.model import Model
from marglik.numerics.arrays import Floats

_ROWS_A_ROUND = 500


def separating_names(model: Model, directions: Floats) -> list[str]:
    """The coefficients that run off along a combination of the columns of ``directions``.

    Empty if there is no such combination. It is a linear programme, solved on
    a growing set of rows: a few hundred usually settle it.
    """
    rows = model.family.rows(model.response)
    escape = model.family.escape(rows)
    if not escape.any() or directions.shape[1] == 0:
        return []
    from scipy.optimize import linprog

    basis = directions @ np.linalg.inv(np.linalg.qr(model.design.moments @ directions, mode="r"))
    matrix, count = model.design.matrix, len(escape)
    gain = np.bincount(rows.source, escape, len(matrix)) @ matrix @ basis
    active = np.arange(0, count, 1 + count // _ROWS_A_ROUND)
    while True:
        moves, signs = matrix[rows.source[active]] @ basis, escape[active, None]
        held = moves[signs[:, 0] == 0]
        limits = np.vstack([moves * signs, held, -held])
        best = linprog(-gain, -limits, np.zeros(len(limits)), bounds=(-1, 1)).x
        if best is None or np.abs(best).max() < 0.5 or gain @ best < 1e-6:
            return []
        slack = (matrix @ (basis @ best))[rows.source]
        slack *= np.where(escape == 0, -np.sign(slack), escape)
        broken = np.setdiff1d(np.flatnonzero(slack < -1e-7), active)
        if not len(broken):
            break
        active = np.union1d(active, broken[np.argsort(slack[broken])[:_ROWS_A_ROUND]])
    reach = np.abs(basis @ best) * np.linalg.norm(model.design.moments, axis=0)
    return [name for name, r in zip(model.coef_names, reach, strict=True) if r > 1e-5 * reach.max()]
