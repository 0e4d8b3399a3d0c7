"""Conditional sampling of a regression-scale model, given its configuration.

Given a = (y - Xβ̂) / σ̂, the pivots (β̂ - β) / σ̂ and log(σ̂ / σ) have the density
exp(n z₂) Π f(exp(z₂)(xᵢᵀz₁ + aᵢ)). They are linear in (β, log σ), in which that density is the
likelihood itself. So the draws' quantiles are exact conditional confidence limits.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from marglik.errors import InputError
from marglik.likelihood.higher.robust import RobustSurface
from marglik.models.model import Model
from marglik.models.prior_resolution import resolve_prior
from marglik.models.priors import Flat, Priors
from marglik.models.propriety import require_proper_posterior
from marglik.models.row_likelihood import Likelihood
from marglik.numerics.arrays import Floats
from marglik.samplers.target import Target


@dataclass(frozen=True, eq=False, kw_only=True)
class HeldTarget(Target):
    """A regression whose dispersion is held, so that its points are the coefficients alone."""

    @property
    def has_dispersion(self) -> bool:
        return False

    def scale_rows(self) -> Floats:
        return np.zeros((0, len(self.origin)))


def is_plain(model: Model) -> bool:
    """Whether a ``Target`` can hold the model: no effects, and one dispersion for all rows."""
    design = model.dispersion
    varies = design is not None and (design.names or np.ptp(design.offset))
    return not (model.random or model.is_structured or varies)


def plain_posterior(model: Model) -> Target:
    """The posterior of such a model."""
    if model.dispersion is None:
        return Target.posterior(model)
    likelihood, prior = Likelihood(model), resolve_prior(model)
    require_proper_posterior(likelihood, replace(prior, dispersion=None))
    origin = np.append(np.zeros(prior.coefs), model.dispersion.offset[0])
    basis = np.eye(len(origin))[:, :-1]
    return HeldTarget(likelihood=likelihood, prior=prior, origin=origin, basis=basis)


class Conditional(NamedTuple):
    """The target, with the estimates and the configuration that it is conditional on."""

    target: Target
    coef: Floats
    sigma: float
    configuration: Floats


def conditional_target(model: object) -> Conditional:
    """The model's priors play no part."""
    if not (isinstance(model, Model) and model.family.dispersion == "sigma" and is_plain(model)):
        raise InputError(
            "Conditional sampling is for linear regression-scale models: gaussian, student_t, "
            "cauchy, logistic, extreme-value or huber errors, with no random effects, censoring "
            "or dispersion formula. For other regressions, use pivot='rstar' in a profile."
        )
    flat = model.with_priors(Priors(Flat()))
    if flat.coef_names != model.coef_names:
        raise InputError("Only a prior identifies the aliased columns; build the model without it.")
    try:
        target = plain_posterior(flat)
    except InputError as error:
        cause = str(error).partition(": ")[2].partition(". ")[0]
        raise InputError(
            f"The data have no configuration: {cause}. Use more rows or fewer terms, or hold sigma "
            "with dispersion=."
        ) from None
    surface = RobustSurface(flat)
    surface.require_maximum()
    with np.errstate(all="ignore"):
        best = surface.maxima.thetas[:1]
    (eta,), (logs,), _ = surface.predictors(best)
    sigma = float(np.exp(logs[0]))
    return Conditional(
        target, surface.coefficients(best)[0], sigma, (model.response.y - eta) / sigma
    )
