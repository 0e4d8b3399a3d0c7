"""Fitting a formula model on the general engine."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from marglik.errors import EstimationError, InputError
from marglik.likelihood.estimation import Settings
from marglik.likelihood.joint.estimate import (
    JointEstimate,
    calculating,
    criterion_of,
    estimate_joint,
)
from marglik.likelihood.joint.laplace import State
from marglik.likelihood.level_search import estimate_by_levels, is_visibly_biased
from marglik.models.model import Model
from marglik.models.priors import Priors
from marglik.models.structured.formula_latent import FormulaLatent
from marglik.models.structured.levels import is_awkward
from marglik.numerics.arrays import Floats

# Derivatives in the variance parameters are differences over this many standard errors.
STEP = 1e-4
# The standard error of the logit of a weakly determined rho, and the further starts that it gets.
_WEAK, _RHO_STARTS = 0.5, (-1.5, 0.5, 4.0)


def likelihood_of(model: Model, method: str) -> FormulaLatent:
    """The model whose Laplace fit is this criterion, in coordinates that no prior has chosen."""
    model.require_identified()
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
    _require_variation(model)
    latent, rule = likelihood_of(model, settings.method), settings.integration
    is_wanted = any(map(is_awkward, latent.effects)) if rule == "auto" else isinstance(rule, int)
    if not is_wanted or rule == 1:
        plain = _highest(latent, "laplace" if rule == 1 else str(rule))
        with suppress(np.linalg.LinAlgError):
            if (rule, settings.method) == ("auto", "ml") and is_visibly_biased(plain):
                finer = estimate_by_levels(latent, latent, None)
                return finer if finer and finer.summit.converged else plain
        return plain
    nodes = rule if isinstance(rule, int) else None
    try:
        found = estimate_by_levels(likelihood_of(model, "ml"), latent, nodes)
    except np.linalg.LinAlgError as error:
        raise EstimationError(f"Quadrature failed. {error} Simplify the model.") from error
    return found or _highest(latent, "laplace")


def _require_variation(model: Model) -> None:
    is_held = model.dispersion is not None and not model.dispersion.names
    if model.outcome or not model.family.continuous or is_held:
        return
    y, basis = model.family.rough_predictor(model.response), np.linalg.qr(model.design.matrix).Q
    rest = y - model.design.offset
    if np.linalg.norm(rest - basis @ (rest @ basis)) <= 1e-13 * np.linalg.norm(y):
        raise InputError(
            f"The fixed effects fit {model.response_name} exactly, so the likelihood has no "
            "maximum. Remove terms, or check that the response varies."
        )


def _highest(latent: FormulaLatent, rule: str) -> JointEstimate:
    """A series can have maxima at both signs of rho, and near 1; a weak one gets more starts."""
    rhos = latent.places([name for name in latent.spans if name.startswith(("ar1_rho", "car_rho"))])
    series = latent.places([name for name in latent.spans if name.startswith("ar1_rho")])
    if not len(rhos):
        return estimate_joint(latent, rule)
    start = latent.point_of(latent.layout.start)
    with calculating(latent), suppress(np.linalg.LinAlgError):
        criterion = criterion_of(latent)
        for at in rhos[latent.layout.lower[rhos] == -1]:
            mirrored = start * np.where(np.arange(len(start)) == at, -1, 1)
            start = max(start, mirrored, key=lambda point: criterion(point).value)
    best = estimate_joint(latent, rule, start if rule != "laplace2" else None)
    with calculating(latent):
        spread, is_flat = best.spread, best.on_boundary.any() or not best.summit.converged
    for at in rhos:
        is_series = at in series
        if is_flat or spread is None or (is_series and np.linalg.norm(spread[:, at]) > _WEAK):
            for logit in _RHO_STARTS:
                with suppress(EstimationError):
                    other = estimate_joint(
                        latent, rule, np.where(np.arange(len(start)) == at, logit, start)
                    )
                    best = other if other.state.value > best.state.value + 1e-6 else best
    return best if best.summit.converged else _within_rounding(best)


def _within_rounding(found: JointEstimate) -> JointEstimate:
    """Beside a bound, rounding can stall a search that has next to nothing left to gain."""
    moving, summit = ~found.on_boundary[found.search.free], found.summit
    sizes, axes = np.linalg.eigh(summit.information[np.ix_(moving, moving)])
    slopes = summit.state.gradient[found.search.free[moving]] @ axes
    is_done = not moving.all() and (sizes > 0).all() and slopes**2 @ (1 / sizes) < 1e-4
    return replace(found, summit=replace(summit, converged=bool(is_done)))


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
