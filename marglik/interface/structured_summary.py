"""The printed summary of a ``StructuredFit``."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import special

from marglik.interface import fit_summary
from marglik.interface.report import Section
from marglik.likelihood.joint.estimate import JointEstimate, calculating
from marglik.models.effects import OnGraph
from marglik.models.random_terms import RandomTerm
from marglik.models.structured.fields import Series
from marglik.models.structured.formula_latent import FormulaLatent

if TYPE_CHECKING:
    from marglik.interface.structured_fit import StructuredFit

_RULES = {"exact": "", "laplace": " (Laplace)", "laplace2": " (second-order Laplace)"}
# A ratio of 1,000 between two levels' standard deviations.
_WIDEST_LOG_SD = 7.0
_FEW_TRIALS = 2


def sections(fit: "StructuredFit") -> list[Section]:
    """The parts of the summary."""
    model = fit.model
    heading = {"Formula": model.formula, "Family": str(model.family)}
    for title, key in (("Dispersion", "dispersion"), ("Errors", "residual_correlation")):
        heading |= {title: str(given)} if (given := model.arguments.get(key)) else {}
    rule = _RULES.get(str(fit.integration), f" (adaptive quadrature, {fit.integration} nodes)")
    heading |= {"Fit by": f"{fit.method.upper()}{rule}", "Rows": f"{len(model.rows):,}"}
    if groups := dict.fromkeys(_group(term) for term in model.terms if term.role != "residual"):
        heading["Groups"] = "; ".join(groups)
    values = {"logLik": fit.loglik, "-2 logLik": -2 * fit.loglik, "AIC": fit.aic, "BIC": fit.bic}
    criteria = pd.DataFrame({name: f"{value:.2f}" for name, value in values.items()}, index=[""])
    shown = [*fit.coef.index, *["sigma", "dispersion sigma"]]
    others = [
        n for n in fit.parameters.index if n not in shown and not n.startswith(("sd ", "corr "))
    ]
    rest = fit.parameters.loc[others].map(fit_summary.number).rename_axis("Structure")
    notes = [*fit.notes, *(f"Warning: {warning}" for warning in fit.warnings)]
    return [
        heading,
        criteria,
        fit_summary.random_table(fit),
        fit_summary.fixed_table(fit),
        rest.set_axis(["Estimate", "Std. Error"], axis=1),
        "\n".join(notes),
    ]


def notes(latent: FormulaLatent, estimate: JointEstimate) -> list[str]:
    """What must be known to read a structure's parameters."""
    model, values = latent.model, latent.values_at(estimate.state.point)
    found = [
        f"Time is continuous: {name} is for one unit of it, and at the median gap, "
        f"{field.step:.4g}, the correlation is {values[name]:.3f}{_error(estimate, name)}."
        for name, field in model.fields.items()
        if isinstance(field, Series) and field.step and name in latent.spans
    ]
    found += [
        f"The sd of {effects.group} runs off as {effects.rho} nears that bound, and means nothing "
        "alone. The fitted values are not affected."
        for effects in latent.effects
        if effects.rho in latent.spans and estimate.on_ridge[latent.spans[effects.rho]].any()
    ]
    found += [
        f"Boundary fit: the variance of {group} is in effect zero in some levels, so the slopes "
        f"of {spread.role} run off."
        for predictor in latent.predictors
        for group, spread in predictor.spreads.items()
        if np.ptp(spread.fixed(values, model)) > _WIDEST_LOG_SD
    ]
    found += [
        f"Laplace's method understates the sd of {term.group}, whose levels have so few trials. "
        "Draws are exact."
        for term in model.random
        if term.field and model.family.bounded and model.outcome is None
        if model.response.trials @ model.response.weights <= _FEW_TRIALS * len(term.grouping)
    ]
    return found


def _error(estimate: JointEstimate, name: str) -> str:
    """That at the median gap. The error for one unit shrinks with rho, however little is known."""
    with calculating(estimate.model):
        (at,), spread = estimate.model.places([name]), estimate.spread
    if spread is None or estimate.on_boundary[at]:
        return ""
    rho = special.expit(estimate.state.point[at])
    return f", with a standard error of {rho * (1 - rho) * np.linalg.norm(spread[:, at]):.3f}"


def _group(term: RandomTerm) -> str:
    law, kind = term.distribution, ""
    if term.field is not None and not isinstance(law, OnGraph):
        kind = (term.field.parameter or "known").removesuffix("_rho")
    elif law.name != "normal":
        kind = law.name + ", whose Std.Dev. is the scale," * law.name.startswith("student")
    text = f"{term.grouping.name}, {len(term.grouping):,}"
    return f"{text} ({kind.rstrip(',')})" if kind else text
