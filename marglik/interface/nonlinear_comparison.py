"""Nonlinear fits made comparable, and whether one is a case of another."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from marglik.errors import InputError
from marglik.interface.nonlinear_fit import NonlinearFit
from marglik.likelihood.higher.curves import imitation
from marglik.likelihood.joint.estimate import calculating
from marglik.likelihood.structured_nesting import Within


def comparable_curves(fits: Sequence[Any]) -> tuple[list[NonlinearFit], list[str]]:
    """The fits by ML, and a note if any was redone."""
    if not all(isinstance(fit, NonlinearFit) for fit in fits):
        raise InputError(
            "A nonlinear fit compares only with others of its kind. Write a linear model as a "
            "NonlinearModel too, as in 'y ~ a + b * x'."
        )
    if not all(np.array_equal(fit.model.y, fits[0].model.y) for fit in fits):
        raise InputError(
            "The fits differ in their rows or their response, so their likelihoods cannot be "
            "compared. Drop the rows with a missing value in any of the models' columns."
        )
    is_redone = any(fit.method == "reml" for fit in fits)
    note = "Refitted by ML, since REML depends on how a nonlinear mean is written."
    return [fit._by_ml for fit in fits], [note] * is_redone


def curve_within(smaller: NonlinearFit, larger: NonlinearFit) -> Within | None:
    """Expressions do not show nesting, so the larger model is asked to repeat the smaller's fit."""
    model, own = larger.model, larger.estimate.state.point
    shared = np.array([smaller.values.get(name, larger.values[name]) for name in model.spans])
    with calculating(model):
        starts = np.array([own, model.point_of(shared), model.point_of(model.layout.start)])
        found = imitation(larger._surface, *smaller._moments, starts)
    if found is not None and larger.loglik < smaller.loglik - 1e-3:
        raise InputError(
            f"The fit of {model.formula!r} is at a local maximum, below that of a model that it "
            "contains. Start it from the smaller model's estimates."
        )
    return found
