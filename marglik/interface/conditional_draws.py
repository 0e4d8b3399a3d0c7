"""What conditional sampling adds to draws, and the exact intervals that they give."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from marglik.errors import InputError
from marglik.interface.fit_profile import normal_quantile
from marglik.numerics.arrays import Floats
from marglik.samplers.conditional import Conditional
from marglik.samplers.diagnostics import mixing_by_coordinate

if TYPE_CHECKING:
    import xarray as xr


def add_pivots(tree: "xr.DataTree", found: Conditional) -> None:
    """The group ``pivots``: (β̂ - β) / σ̂, log(σ̂ / σ), and the configuration."""
    import xarray as xr

    posterior, (row,) = tree["posterior"].to_dataset(), tree["observed_data"].dims
    pivots: dict[str, Any] = {"configuration": ((row,), found.configuration)}
    if "coef" in posterior:
        pivots["z_coef"] = (
            posterior["coef"].dims,
            (found.coef - posterior["coef"].data) / found.sigma,
        )
    if "sigma" in posterior:
        pivots["z_sigma"] = (posterior["sigma"].dims, np.log(found.sigma / posterior["sigma"].data))
    coords = {**posterior.coords, **tree["observed_data"].coords}
    tree["pivots"] = xr.DataTree(xr.Dataset(pivots, coords))


def conditional_intervals(draws: "xr.DataTree", level: float = 0.95) -> pd.DataFrame:
    """Exact conditional intervals, from what ``sample(model, target="conditional")`` returns.

    Returns
    -------
    pandas.DataFrame
        For each coefficient and σ: ``lower`` and ``upper``; for a coefficient, the two-sided
        ``p_value`` of 0; and the Monte Carlo error of each, as ``mcse_lower`` and so on.

    Examples
    --------
    >>> import marglik as ml
    >>> model = ml.Model("y ~ 1", {"y": [1.32]}, "cauchy", dispersion=1)
    >>> draws = ml.sample(model, 10_000, target="conditional", seed=1)
    >>> round(float(ml.conditional_intervals(draws)["p_value"].iloc[0]), 1)
    0.4
    """
    normal_quantile(level)
    if getattr(draws, "attrs", {}).get("target") != "conditional":
        raise InputError("Pass what sample(model, target='conditional') returned.")
    posterior, rows = draws["posterior"], {}
    if "coef" in posterior:
        for j, name in enumerate(posterior["term"].to_numpy().tolist()):
            rows[name] = _summary(posterior["coef"].data[:, :, j], level)
    if "sigma" in posterior:
        own = _summary(posterior["sigma"].data, level)
        own[2::3] = np.nan  # A scale has no test of 0.
        rows["dispersion sigma" if "sigma" in rows else "sigma"] = own
    columns = ["lower", "upper", "p_value"]
    return pd.DataFrame.from_dict(rows, "index", columns=columns + [f"mcse_{c}" for c in columns])


def _summary(values: Floats, level: float) -> Floats:
    """Of (chain, draw) values. A quantile's error is that of its chance, carried back."""
    chances = np.array([(1 - level) / 2, (1 + level) / 2])
    limits = np.quantile(values, chances)
    below = (values[:, :, None] <= np.append(limits, 0.0)).astype(float)
    # Half a draw on each side, so that a tail that no draw reached is not called impossible.
    shares = (below.sum(axis=(0, 1)) + 0.5) / (values.size + 1)
    varies = np.ptp(below, axis=(0, 1)) > 0
    sizes = np.full(3, float(values.size))
    if varies.any():
        sizes[varies] = [each.ess for each in mixing_by_coordinate(below[:, :, varies])]
    errors = np.sqrt(shares * (1 - shares) / sizes)
    ends = np.quantile(values, np.nan_to_num(chances + [[-2], [2]] * errors[:2]).clip(0, 1))
    p_value = 2 * min(shares[2], 1 - shares[2])
    return np.array([*limits, p_value, *(ends[1] - ends[0]) / 4, 2 * errors[2]])
