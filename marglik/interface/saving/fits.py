"""A fit as its model, its settings and its estimates."""

import math
import warnings
from dataclasses import asdict
from typing import Any

from marglik.errors import ReliabilityWarning
from marglik.interface.fit_results import Fit
from marglik.interface.latent_fit import LatentFit
from marglik.interface.saving import models
from marglik.likelihood.estimation import Settings
from marglik.likelihood.joint.restoring import restored_joint, values_of
from marglik.likelihood.restoring import Found, found_by, restored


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
    """What ``joint_fit_from`` takes."""
    return {
        "model": models.record_of(fit.model),
        "settings": {"integration": fit.integration},
        "estimates": {"values": values_of(fit.estimate), "converged": fit.converged},
        "loglik": fit.loglik,
        "version": fit.version,
    }


def joint_fit_from(record: dict[str, Any]) -> LatentFit:
    """A fit of the general engine again, with no search."""
    model = models.model_from(record["model"])
    estimate = restored_joint(model, record["settings"]["integration"], **record["estimates"])
    return _checked(LatentFit(model, estimate, record["version"]), record["loglik"])


def _checked[F: Fit | LatentFit](fit: F, then: float) -> F:
    now = fit.loglik
    if not (math.isnan(then) or math.isclose(then, now, rel_tol=1e-8, abs_tol=1e-4)):
        warnings.warn(
            f"The log likelihood at the saved estimates is {now:.4f}, but was {then:.4f}. Pass the "
            "functions that the model had, or fit it again.",
            ReliabilityWarning,
            stacklevel=5,
        )
    return fit
