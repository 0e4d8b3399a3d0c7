"""``fit``."""

from typing import Any, overload

from marglik.errors import InputError, warn_of
from marglik.interface.fit_classes import fit_class
from marglik.interface.fit_results import Fit
from marglik.interface.latent_fit import LatentFit
from marglik.interface.mass_point_fit import MassPointFit
from marglik.interface.nonlinear_fit import NonlinearFit, fit_nonlinear
from marglik.likelihood.estimation import Settings, default_method, estimate
from marglik.likelihood.joint.estimate import estimate_joint
from marglik.models.latent import Latent
from marglik.models.model import Model
from marglik.models.nonlinear import NonlinearModel


@overload
def fit(model: NonlinearModel, method: str | None = ...) -> NonlinearFit: ...
@overload
def fit(model: Latent, *, integration: str = ...) -> LatentFit: ...
@overload
def fit(
    model: Model,
    method: str | None = ...,
    *,
    integration: str | int = ...,
    overdispersion: str | None = ...,
    coef_from: str = ...,
    solver: str = ...,
) -> Any: ...
def fit(
    model: Model | Latent,
    method: str | None = None,
    *,
    integration: str | int = "auto",
    overdispersion: str | None = None,
    coef_from: str = "joint",
    solver: str = "auto",
) -> Fit | LatentFit | MassPointFit:
    """Fit a model by h-likelihood. Its priors play no part.

    Parameters
    ----------
    model
        A ``Model``, which gives a ``Fit``, or a ``StructuredFit`` if it has correlated effects,
        Student-t effects or random variances; or a ``LatentModel``, which gives a ``LatentFit``.
    method
        ``"ml"`` maximises p_v(h) and ``"reml"`` p_{β,v}(h). The default is REML for the Gaussian
        family and ML for the others.
    integration
        ``"laplace"``; ``"laplace2"``, which adds the second-order term; or a number of adaptive
        quadrature nodes for each effect, where the grouping factors are nested. ``"auto"`` uses
        quadrature where it can and where it moves the estimates by 0.2 standard errors or more.
    overdispersion
        For binomial and Poisson counts: ``"observation"`` adds a random effect for each row,
        ``"quasi"`` scales the variance by Pearson's statistic, and ``"eql"`` estimates that scale
        by extended quasi-likelihood.
    coef_from
        Under REML, ``"joint"`` reports the coefficients at the joint mode of h; ``"marginal"``
        takes them from p_v(h), as Lee and Nelder do.
    solver
        For crossed grouping factors: ``"cholesky"`` is exact, and ``"iterative"`` takes linear
        time and reports ``loglik_error``. ``"auto"`` goes by the size of the design.

    Raises
    ------
    InputError
        If the model has no maximum to find, or its structure rules out the integration.
    EstimationError
        If the second-order criterion diverges.

    Warns
    -----
    ReliabilityWarning
        If an estimate is infinite, or the search did not converge.

    Examples
    --------
    >>> import marglik as ml
    >>> model = ml.Model("reaction ~ days + (days | subject)", ml.datasets.load("sleepstudy"))
    >>> fitted = ml.fit(model)
    >>> round(fitted.loglik, 2), fitted.random_sd["subject"].round(2).to_dict()
    (-871.81, {'(Intercept)': 24.74, 'days': 5.92})
    """
    result: Fit | LatentFit | MassPointFit
    if str(solver).lower() == "iterative" and (not isinstance(model, Model) or model.is_structured):
        raise InputError("solver='iterative' is for a Model with plain crossed effects; remove it.")
    if isinstance(model, NonlinearModel):
        result = fit_nonlinear(model, method, integration, overdispersion, coef_from)
    elif isinstance(model, Latent):
        if method is not None or overdispersion is not None or coef_from != "joint":
            raise InputError(
                "A LatentModel takes only integration=. For REML, declare the fixed effects random."
            )
        result = LatentFit(model, estimate_joint(model, str(integration).lower()))
    elif not isinstance(model, Model):
        raise InputError("fit needs a Model, as in fit(Model('y ~ x + (1 | g)', data)).")
    else:
        method = method or ("ml" if model.has_mass_points else None)
        settings = settings_of(model, method, integration, overdispersion, coef_from, solver)
        if model.has_mass_points:
            result = MassPointFit.of(model, settings)
        elif model.is_structured:
            result = fit_class(model).of(model, settings)
        else:
            result = Fit(model, estimate(model, settings))
    warn_of(result.warnings)
    return result


def settings_of(model: Model, method: str | None, *others: Any) -> Settings:
    """The arguments of ``fit``, checked."""
    given: list[Any] = [method or default_method(model), *others]
    given = [item.lower() if isinstance(item, str) else item for item in given]
    return Settings(*given)
