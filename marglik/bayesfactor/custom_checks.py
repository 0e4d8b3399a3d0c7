"""What can be checked of a user's own model from outside: its prior's propriety, and its data."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from marglik.bayesfactor.sampled import Sampled
from marglik.errors import InputError
from marglik.models.custom import CustomModel
from marglik.models.latent import Latent
from marglik.models.model import Model
from marglik.models.nonlinear import NonlinearModel
from marglik.models.own_latent import LatentModel
from marglik.numerics.arrays import Floats, Integers
from marglik.samplers.custom import CustomTarget
from marglik.samplers.latent.target import LatentTarget

#: A model that the user wrote.
type Own = CustomModel | Latent

UNCHECKED = (
    "The constants of your own model cannot be checked: each log_prior must be normalised, an "
    "improper part must be written alike in all, and the likelihoods must be of the same response."
)


def posterior_of(model: Own) -> CustomTarget:
    """That of the parameters that are not random."""
    if isinstance(model, CustomModel):
        return CustomTarget.posterior(model)
    return LatentTarget.of_latent(model).unbiased()


def target_of(sampled: Sampled) -> CustomTarget:
    """The posterior of a user's model."""
    assert isinstance(sampled.raw, CustomTarget)
    return sampled.raw


def is_independent(raw: CustomTarget, entries: Integers, typical: Floats) -> bool:
    """Whether the prior of these parameters is free of the others, at some typical rows."""
    swapped = typical.copy()
    swapped[:, entries] = typical[::-1, entries]
    own, crossed = raw.log_prior(typical), raw.log_prior(swapped)
    gaps = np.abs((own - crossed) + (own - crossed)[::-1])
    return bool((gaps < 1e-7 * (1 + np.abs(own))).all())


def improper_entries(sampled: Sampled) -> list[str]:
    """The entries along which the prior's mass does not die away, the others being typical."""
    raw, typical = target_of(sampled), sampled.typical(16)
    found = []
    with np.errstate(all="ignore"):
        for j, name in enumerate(raw.layout.names):
            ends = raw.layout.lower[j], raw.layout.upper[j]
            for sign, end in zip((-1, 1), ends, strict=True):
                logs = np.array([20.0, 25.0] if math.isfinite(end) else [60.0, 70.0])
                points, is_logged = np.tile(typical[0], (2, 1)), np.isfinite(ends).any()
                points[:, j] = sign * (logs if is_logged else np.exp(logs))
                near, far = raw.log_prior(points) + (0.0 if is_logged else logs)
                if math.isfinite(far) and far > near - 1e-6:
                    found.append(name)
        found += [raw.layout.names[j] for j in _flat_together(raw, typical)]
    return list(dict.fromkeys(found))


def _flat_together(raw: CustomTarget, typical: Floats) -> Integers:
    """The entries of the prior's flattest direction, if it is level far along it."""
    center, steps = typical[0], np.diag(typical.std(axis=0))
    single = raw.log_prior(np.vstack([center + steps, center]))
    bend = np.reshape([raw.log_prior(center + step + steps) for step in steps], steps.shape)
    bend -= single[:-1] + single[:-1, None] - single[-1]
    if not (bend.size and np.isfinite(bend).all()):
        return np.zeros(0, np.int64)
    axis = np.linalg.svd(bend).Vh[-1]
    far = raw.log_prior(center + np.outer([-1e5, 1e5], axis @ steps))
    return np.flatnonzero((np.abs(axis) > 1e-6) & (np.abs(far - single[-1]) < 1e-9).all())


def refuse_improper(names: list[str]) -> None:
    """Refuse if there are any names."""
    if names:
        raise InputError(
            f"The prior of {', '.join(names)} is improper and not shared by both hypotheses, so "
            "the Bayes factor is not defined. Give it a proper density in log_prior."
        )


def require_shared_improper_parts(posteriors: list[Sampled]) -> None:
    """Refuse a prior that is improper in one model, if another lacks it or surely has another.

    One that is tied to other parameters can be proper given them, and yet improper.
    """
    for name in sorted({name for sampled in posteriors for name in improper_entries(sampled)}):
        shapes = []
        for sampled in posteriors:
            raw, typical = target_of(sampled), sampled.typical(16)
            at = np.flatnonzero(np.equal(raw.layout.names, name))
            refuse_improper([] if len(at) else [name])
            if is_independent(raw, at, typical):
                points = np.tile(typical[0], (5, 1))
                points[:, at[0]] = np.linspace(-10, 10, 5)
                with np.errstate(all="ignore"):
                    shapes.append(np.diff(raw.log_prior(points)))
        if not all(np.allclose(shape, shapes[0], atol=1e-7) for shape in shapes):
            refuse_improper([name])


def _data_read(model: Own) -> Mapping[str, Any]:
    """By name, the data that its likelihood is known to read."""
    if isinstance(model, CustomModel | LatentModel):
        own = model.functions["log_density"] if isinstance(model, Latent) else model.log_likelihood
        return {name: model.data[name] for name in own.arguments if name in model.data}
    return {"response": model.y} if isinstance(model, NonlinearModel) else {}


def require_same_data(first: Own, second: Own) -> None:
    """What both likelihoods read under one name must be equal; of a matrix, equally long."""
    read = _data_read(first), _data_read(second)
    for name in sorted(read[0].keys() & read[1].keys()):
        ours, theirs = read[0][name], read[1][name]
        if np.shape(ours)[:1] != np.shape(theirs)[:1] or (
            np.ndim(ours) < 2 and not np.array_equal(ours, theirs)
        ):
            raise InputError(
                f"The models' data {name!r} differ. Give both the same rows and response; if it "
                "is not the response, name it differently in each."
            )


def require_response(custom: Own, model: Model) -> None:
    """A user's model must show that it is of a formula's response."""
    data = getattr(custom, "data", None) or _data_read(custom)
    if not any(np.array_equal(value, model.response.y) for value in data.values()):
        raise InputError(
            f"None of the data of {custom.label} is the response of {model.formula!r}, so they may "
            "be of different rows. Give it that response among its data."
        )
