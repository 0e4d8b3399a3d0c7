"""``bayes_factor`` and ``evidence``."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
import pandas as pd

from marglik.bayesfactor.cross_check import Verdict, cross_check
from marglik.bayesfactor.quantities import curves
from marglik.bayesfactor.specified import Specified
from marglik.bayesfactor.structured import specify
from marglik.bayesfactor.subjects import (
    AnyModel,
    comparison_of,
    described,
    require_any_model,
    subject_of,
)
from marglik.bayesfactor.supplied import Supplied
from marglik.errors import InputError, ReliabilityWarning, unknown
from marglik.interface.bayes_results import BayesFactor, Evidence
from marglik.interface.report import VERSION
from marglik.interface.sampling import TARGETS
from marglik.models.custom import CustomModel
from marglik.models.latent import Latent
from marglik.models.model import Model
from marglik.samplers.runner import Runner


def bayes_factor(
    model: AnyModel,
    null: str | AnyModel,
    alternative: str | None = None,
    *,
    method: str = "auto",
    draws: int | None = None,
    tolerance: float | None = None,
    seed: int | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> BayesFactor:
    """The Bayes factor of a null hypothesis over a model, or over another hypothesis on it.

    Parameters
    ----------
    null
        Text such as ``"x = 0"``, ``"a = b"``, ``"a < b < c"`` or ``"var(g) = 0"``. Under an
        equality the prior is the model's specification applied to the smaller model; an inequality
        truncates the prior. Or another model with its own prior, nested or not.
    alternative
        Text of the same kind, such as ``"x > 0"``; by default the whole model.
    method
        ``"auto"`` runs Savage-Dickey and its checks, and answers with the most precise reliable
        estimate. Or one of ``"savage-dickey"``, ``"verdinelli-wasserman"``, ``"chib"``,
        ``"chib-jeliazkov"``, ``"harmonic-mean"``, ``"gelfand-dey"``, ``"bridge"`` and
        ``"importance"``; or, for a Gaussian regression with a JZS or conjugate prior,
        ``"quadrature"``.
    draws
        The draws in each of four chains; by default chosen from the model's size and the error.
    tolerance
        Draw on until the error of ``log_bf01`` is below this, or warn why it cannot be.
    seed, workers, executor, progress
        As for ``sample``.

    Raises
    ------
    InputError
        If a tested parameter's prior is improper, or two models are of different data.
    EstimationError
        If, under ``"auto"``, no estimate passes its diagnostics.

    Examples
    --------
    >>> import marglik as ml
    >>> model = ml.Model("type ~ 0 + glu + bp + ped", ml.datasets.load("pima_te"), "binomial",
    ...                  "probit", priors=ml.Priors(coef=ml.GPrior()))
    >>> round(ml.bayes_factor(model, "ped = 0", seed=1).bf01, 2)
    3.11
    """
    _refuse_h_likelihood(model)
    with Runner(seed, workers, executor, progress) as runner:
        comparison = comparison_of(model, null, alternative, runner)
        verdict = cross_check(comparison, method, draws, tolerance)
        densities = {} if method == "quadrature" else curves(comparison)
    notes = (*comparison.notes, *verdict.notes)
    return BayesFactor(
        null=label_of(model, null),
        alternative=comparison.alternative.label if alternative else "",
        null_priors=dict(comparison.null.priors),
        parts={k: v for estimate in verdict.estimates.values() for k, v in estimate.parts.items()},
        _densities=densities,
        **recorded(model, comparison.alternative.priors, runner, notes, verdict.warnings),
        **_answer(verdict, "log_bf01"),
    )


def evidence(
    model: Any,
    log_density: Callable[..., float] | None = None,
    *,
    bounds: Mapping[str, tuple[Any, Any]] | None = None,
    var_names: Sequence[str] | None = None,
    target: str = "posterior",
    method: str = "auto",
    draws: int | None = None,
    tolerance: float | None = None,
    seed: int | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> Evidence:
    """A model's marginal likelihood, with every constant.

    The options are those of ``bayes_factor``, less its two density-ratio methods. A flat intercept
    counts as density 1 and an improper prior on the dispersion as written, with a note; any other
    flat coefficient is refused.

    Parameters
    ----------
    model
        A model of any kind; or draws made elsewhere, as an ArviZ object.
    log_density
        With draws: the log of likelihood times prior, as a density of the variables as they are
        stored. It takes them by name, or as one dict.
    bounds
        ``(lower, upper)`` by variable. Without them, 0 and 1 are bounds if no draw crosses them.
    var_names
        The free variables, if the function takes a dict and the draws hold others too.
    """
    _refuse_h_likelihood(model, target)
    notes: list[str] = []
    with Runner(seed, workers, executor, progress) as runner:
        if hasattr(model, "posterior") or hasattr(model, "data_vars"):
            if method == "harmonic-mean":
                raise InputError(
                    "The harmonic mean needs the likelihood alone; use another method."
                )
            arrays = _arrays(model, var_names)
            supplied = Supplied(arrays, log_density, bounds or {}, runner)  # type: ignore[arg-type]
            verdict = cross_check(
                supplied, method, draws, tolerance, error=supplied.require_own_draws()
            )
            priors: Mapping[str, str] = {"all variables": "within log_density"}
        else:
            if log_density is not None and not isinstance(model, Model | CustomModel | Latent):
                raise InputError("Pass the draws as an ArviZ object, as az.from_dict makes one.")
            require_any_model(model)
            if not (log_density is None and bounds is None and var_names is None):
                raise InputError("log_density, bounds and var_names are for draws; remove them.")
            sampled, priors, improper = subject_of(model, runner, _without_flat_slopes)
            verdict = cross_check(sampled, method, draws, tolerance)
            notes += [
                f"The prior of {' and '.join(improper)} is improper: compare this evidence only "
                "with that of a model with the same improper prior."
            ] * bool(improper)
    record = recorded(model, priors, runner, (*verdict.notes, *notes), verdict.warnings)
    return Evidence(**record, **_answer(verdict, "log_evidence"))


def _arrays(draws: Any, var_names: Sequence[str] | None) -> dict[str, Any]:
    posterior = getattr(draws, "posterior", draws)
    names = [str(name) for name in posterior.data_vars]
    asked = [var_names] if isinstance(var_names, str) else var_names or names
    for name in asked:
        if name not in names:
            raise unknown("variable", name, names)
        if not {"chain", "draw"} <= set(posterior[name].dims):
            raise InputError(f"{name} has no chain and draw axes; pass an ArviZ object of draws.")
    if not asked:
        raise InputError("The draws have no posterior variables; pass an ArviZ object that has.")
    arrays = {n: posterior[n].transpose("chain", "draw", ...).to_numpy() for n in asked}
    return {n: a.astype(float) if a.dtype.kind == "f" else a for n, a in arrays.items()}


def _without_flat_slopes(model: Model) -> Specified:
    """The model with its priors resolved; only its overall level may have a flat one."""
    design, specified = model.design, specify(model)
    if slopes := [
        name
        for name, v in specified.prior.flat.items()
        if abs(design.spread @ v).max() > 1e-9 * abs(design.mean @ v)
    ]:
        raise InputError(
            f"{', '.join(slopes)} has an improper (Flat) prior, so the evidence is not "
            "defined. Give it a proper prior, or the default."
        )
    return specified


def _refuse_h_likelihood(subject: object, target: str = "posterior") -> None:
    if target not in TARGETS:
        raise unknown("target", target, TARGETS)
    if "h-likelihood" in (target, getattr(subject, "attrs", {}).get("target")):
        raise InputError(
            "The h-likelihood has no evidence: it has no prior, its coefficients are flat, and its "
            "variances are fixed from the data or flat, so its integral has an arbitrary constant. "
            "Pass the Model for its posterior's evidence, or compare by dic() or anova()."
        )


def label_of(model: AnyModel, null: str | AnyModel) -> str:
    """A null as results name it."""
    if not isinstance(null, Model):
        return " ".join(null.split()) if isinstance(null, str) else null.label
    same = isinstance(model, Model) and repr(model.family) == repr(null.family)
    return null.formula if same else f"{null.formula}; {null.family}"


def recorded(
    model: object,
    priors: Mapping[str, str],
    runner: Runner,
    notes: Sequence[str],
    doubts: Sequence[str],
) -> dict[str, Any]:
    """The fields that every result has; the doubts are also issued as warnings."""
    for doubt in doubts:
        warnings.warn(doubt, ReliabilityWarning, stacklevel=3)
    formula, family, own = (
        described(model)
        if isinstance(model, Model | CustomModel | Latent)
        else ("draws made elsewhere", "", ())
    )
    return {
        "formula": formula,
        "family": family,
        "rows": len(model.rows) if isinstance(model, Model) else 0,
        "priors": dict(priors),
        "notes": (*own, *notes),
        "warnings": tuple(doubts),
        "seed": runner.seed,
        "version": VERSION,
    }


def _answer(verdict: Verdict, quantity: str) -> dict[str, Any]:
    answer = verdict.estimates[verdict.method]
    rows = [(e.value, e.mcse, e.reliable, e.doubt) for e in verdict.estimates.values()]
    index = pd.Index(list(verdict.estimates), name="method")
    return {
        quantity: answer.value,
        "mcse": answer.mcse,
        "method": verdict.method,
        "reliable": answer.reliable,
        "estimates": pd.DataFrame(rows, index, [quantity, "mcse", "reliable", "doubt"]),
        "_running": np.array([e.value + e.path for e in verdict.estimates.values()]),
    }
