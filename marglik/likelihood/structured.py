"""Fitting a formula model on the general engine."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from marglik.errors import InputError
from marglik.likelihood.estimation import Settings
from marglik.likelihood.joint.estimate import JointEstimate, estimate_joint
from marglik.likelihood.joint.laplace import State
from marglik.likelihood.level_search import estimate_by_levels
from marglik.models.model import Model
from marglik.models.priors import Priors
from marglik.models.structured.formula_latent import FormulaLatent
from marglik.models.structured.levels import is_awkward
from marglik.numerics.arrays import Floats

# Derivatives in the variance parameters are differences over this many standard errors.
STEP = 1e-4


def likelihood_of(model: Model, method: str) -> FormulaLatent:
    """The model whose Laplace fit is this criterion, in coordinates that no prior has chosen."""
    if aliased := [model.coef_names[j] for j in model.design.aliased]:
        raise InputError(
            f"{', '.join(aliased)} is aliased, and only its prior identifies it. To fit by "
            "likelihood, build the model without that prior."
        )
    has_priors = model.effect_priors.scales or model.effect_priors.correlations
    latent = (model.with_priors(Priors()) if has_priors else model).as_latent()
    return latent.restricted() if method == "reml" else latent


def estimate_structured(model: Model, settings: Settings) -> JointEstimate:
    """The maximum of the criterion that the settings name."""
    if settings.overdispersion is not None or settings.coef_from != "joint":
        raise InputError(
            "overdispersion and coef_from are for independent normal, gamma or beta effects. Here, "
            "use the negative_binomial or betabinomial family, or add (1 | row) to the formula."
        )
    latent, rule = likelihood_of(model, settings.method), settings.integration
    is_wanted = any(map(is_awkward, latent.effects)) if rule == "auto" else isinstance(rule, int)
    if not is_wanted or rule == 1:
        return estimate_joint(latent, "laplace" if rule == 1 else str(rule))
    found = estimate_by_levels(
        likelihood_of(model, "ml"), latent, rule if isinstance(rule, int) else None
    )
    return found or estimate_joint(latent)


def conditional_variances(estimate: JointEstimate, jacobian: Any) -> Floats:
    """Those of quantities when only the effects are unknown, under REML too."""
    latent = estimate.model
    effects = latent.places(set(latent.random) - set(latent.coefficients))
    if not len(effects):
        return np.zeros(jacobian.shape[0])
    factor = latent.joint.block(effects).expand(estimate.state.point).factor(0.0)
    return factor.variances(jacobian[:, effects])


def inner_variances(estimate: JointEstimate, state: State, jacobian: Any) -> Floats:
    """Those of quantities at a state, from what is found at its peak: effects and coefficients."""
    assert state.factor is not None
    return state.factor.variances(sparse.csr_array(jacobian)[:, estimate.criterion.inner])


def satterthwaite(
    estimate: JointEstimate, variances: Callable[[State], Floats], count: int
) -> Floats:
    """The df of these variances; infinite unless a sigma's coefficients are found at the peak."""
    latent, state = estimate.model, estimate.state
    assert isinstance(latent, FormulaLatent)
    is_inner = set(latent.coefficients) <= {*latent.random, *latent.profiled}
    spread = estimate.spread if is_inner and latent.model.family.dispersion == "sigma" else None
    if spread is None or state.factor is None:
        return np.full(count, np.inf)
    own, squares = variances(state), np.zeros(count)
    for direction in spread:
        moved = estimate.criterion(state.point + STEP * direction)
        squares += ((variances(moved) / own - 1) / STEP) ** 2
    return np.where(squares > 1e-7, np.maximum(2 / squares, 1.0), np.inf)
