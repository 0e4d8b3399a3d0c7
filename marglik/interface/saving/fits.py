"""A fit as its model, its settings and its estimates."""

import math
import warnings
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from marglik.errors import ReliabilityWarning
from marglik.interface import fitting
from marglik.interface.fit_classes import fit_class
from marglik.interface.fit_results import Fit
from marglik.interface.incomplete_fit import IncompleteFit
from marglik.interface.latent_fit import LatentFit
from marglik.interface.mass_point_fit import MassPointFit
from marglik.interface.nonlinear_fit import NonlinearFit
from marglik.interface.saving import models
from marglik.likelihood.estimation import Settings
from marglik.likelihood.joint.estimate import calculating
from marglik.likelihood.joint.restoring import restored_joint, summit_of
from marglik.likelihood.mass_points.estimate import MassEstimate
from marglik.likelihood.mass_points.mixture import Mixture, Points
from marglik.likelihood.mass_points.search import Climbed
from marglik.likelihood.restoring import Found, found_by, restored
from marglik.likelihood.structured import likelihood_of
from marglik.models.latent import Latent
from marglik.models.model import Model
from marglik.models.nonlinear import NonlinearModel


def record_of(fit: Fit) -> dict[str, Any]:
    """What ``fit_from`` takes."""
    return {
        "model": models.record_of(fit.model),
        "settings": asdict(fit.estimate.settings),
        "estimates": asdict(found_by(fit.estimate)),
        "loglik": fit.loglik,
        "version": fit.version,
    }


def fit_from(record: dict[str, Any]) -> Fit:
    """The fit again, with no search."""
    model = models.model_from(record["model"])
    estimate = restored(model, Settings(**record["settings"]), Found(**record["estimates"]))
    return _checked(Fit(model, estimate, record["version"]), record["loglik"])


def joint_record_of(fit: LatentFit) -> dict[str, Any]:
    """What ``joint_fit_from`` takes. ``shortcut`` is in the engine's terms, and only saves time."""
    model, method = models.record_of(fit.model), getattr(fit, "method", None)
    then, now = (_height(each, method) for each in (fit.model, models.model_from(model)))
    if not np.allclose(then, now, rtol=1e-10, equal_nan=True):
        raise models.changed()
    rule: str | int = fit.integration
    if isinstance(fit, IncompleteFit) and isinstance(rule, str):
        rule = fit._settings.integration  # Whether Laplace's method was asked for matters there.
    return {
        "model": model,
        "settings": {"method": method, "integration": rule},
        "estimates": fit.parameters,
        "converged": fit.converged,
        "shortcut": summit_of(fit.estimate),
        "loglik": fit.loglik,
        "version": fit.version,
    }


def joint_fit_from(record: dict[str, Any]) -> LatentFit:
    """A fit of the general engine again; by a search only if ``shortcut`` no longer gives it."""
    model, settings = models.model_from(record["model"]), record["settings"]
    rule = "auto" if settings["integration"] == "exact" else settings["integration"]
    kind, latent = _unfitted(model, settings["method"], rule)
    with suppress(KeyError, ValueError):
        estimate = restored_joint(latent, rule, record["shortcut"], record["converged"])
        fit = kind(model, estimate, record["version"])
        saved = record["estimates"]
        found = fit.parameters.loc[saved.index, saved.columns]
        if _agree(record["loglik"], fit.loglik) and np.allclose(found, saved, 1e-5, 1e-12, True):
            return fit
    again = fitting.fit(model, settings["method"], integration=rule)
    return _checked(replace(again, version=record["version"]), record["loglik"])


def mass_record_of(fit: MassPointFit) -> dict[str, Any]:
    """What ``mass_fit_from`` takes; here too ``shortcut`` is in the engine's terms."""
    best = [each._asdict() | {"points": each.points._asdict()} for each in fit.estimate.best]
    return {
        "model": models.record_of(fit.model),
        "estimates": {"coef": fit.coef, "mass_points": fit.mass_points},
        "shortcut": best,
        "loglik": fit.loglik,
        "version": fit.version,
    }


def mass_fit_from(record: dict[str, Any]) -> MassPointFit:
    """The fit again; by a search only if ``shortcut`` no longer gives it."""
    model = models.model_from(record["model"])
    with suppress(LookupError, TypeError, ValueError):
        best = [Climbed(**e | {"points": Points(**e["points"])}) for e in record["shortcut"]]
        mixture, chosen = Mixture(model), best[len(record["estimates"]["mass_points"]) - 1]
        if _agree(record["loglik"], mixture.loglik(chosen.points)):
            return MassPointFit(model, MassEstimate(mixture, best, chosen), record["version"])
    again = MassPointFit.of(model, Settings("ml"))
    return _checked(replace(again, version=record["version"]), record["loglik"])


def _unfitted(
    model: Any, method: str | None, rule: str | int = "auto"
) -> tuple[type[LatentFit], Latent]:
    """The class of a model's fit, and the density whose Laplace fit that is."""
    method = "ml" if isinstance(rule, int) else method  # Quadrature adjusts that for REML itself.
    if isinstance(model, Model):
        own = fit_class(model)
        fitted = IncompleteFit.as_fitted(model, rule) if own is IncompleteFit else model
        return own, likelihood_of(fitted, str(method))
    kind = NonlinearFit if isinstance(model, NonlinearModel) else LatentFit
    return kind, model.restricted() if method == "reml" else model


def _height(model: Any, method: str | None) -> float:
    """The joint density at an arbitrary point, which tells two models apart."""
    latent = _unfitted(model, method)[1]
    with calculating(latent):
        point = latent.point_of(latent.layout.start) + 0.01 * np.cos(np.arange(latent.size))
        return float(latent.joint.log_density(point[None])[0])


def _agree(then: float, now: float) -> bool:
    return math.isnan(then) or math.isclose(then, now, rel_tol=1e-8, abs_tol=1e-4)


def _checked[F: Fit | LatentFit | MassPointFit](fit: F, then: float) -> F:
    now = fit.loglik
    if not _agree(then, now):
        warnings.warn(
            f"The log likelihood is now {now:.4f}, but was {then:.4f} when it was saved. Pass the "
            "functions that the model had, or fit it again.",
            ReliabilityWarning,
            stacklevel=5,
        )
    return fit
