"""``dic``: the deviance information criterion from draws."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from marglik.interface.draws import stored_parameters
from marglik.models.model import Model
from marglik.models.parameters import Parameters, Pointwise, predictors
from marglik.numerics.arrays import Floats
from marglik.samplers.diagnostics import mixing
from marglik.samplers.target import require_model

if TYPE_CHECKING:
    import xarray as xr

_NUDGE = 1e-3


def dic(model: Model, draws: "xr.DataTree") -> "pd.Series[float]":
    """The DIC of a model's draws, from either target.

    The deviance d is -2 log f(y | β, v), so it scores predictions for the groups that were seen.
    Its plug-in is at the mean of the coefficients, the effects and the log dispersion.

    Returns
    -------
    pandas.Series
        ``mean_deviance``; ``p_d``, which is that less the plug-in; ``dic``, their sum; and
        ``mcse``, the Monte Carlo standard error of ``dic``.
    """
    require_model(model)
    model.require_plain()
    parameters, pointwise = stored_parameters(model, draws), Pointwise(model)
    coef, dispersion, effects, _ = parameters
    means = [each.mean(axis=0, keepdims=True) for each in (coef, dispersion, *effects)]
    center = predictors(model, Parameters(means[0], means[1], tuple(means[2:])))
    plug_in, count = -2 * pointwise(*center).sum(), len(coef)
    deviances, tilts = np.empty(count), np.empty(count)

    def deviance(at: list[Floats], share: float) -> Floats:
        moved = (middle + share * (own - middle) for middle, own in zip(center, at, strict=True))
        return np.asarray(-2 * pointwise(*moved).sum(axis=1))

    for start in range(0, count, pointwise.batch):
        batch = slice(start, start + pointwise.batch)
        at = list(predictors(model, parameters.take(batch)))
        # Each draw also moves the plug-in, by the deviance's slope towards it.
        deviances[batch], tilts[batch] = (
            deviance(at, 1.0),
            (deviance(at, _NUDGE) - plug_in) / _NUDGE,
        )
    influence = (2 * deviances - tilts).reshape(draws["posterior"].sizes["chain"], -1)
    mean, error = deviances.mean(), influence.std() / mixing(influence).ess ** 0.5
    figures = {"dic": 2 * mean - plug_in, "p_d": mean - plug_in, "mean_deviance": mean}
    return pd.Series(figures | {"mcse": error})
