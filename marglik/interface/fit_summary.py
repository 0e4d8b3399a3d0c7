"""The printed summary of a fit, laid out as lme4 lays out its own."""

import math
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from marglik.interface.report import Section, warning_lines
from marglik.likelihood.charts import principal_axes
from marglik.likelihood.estimation import Estimate

if TYPE_CHECKING:
    from marglik.interface.fit_results import Fit
    from marglik.interface.structured_fit import StructuredFit

_RULES = {"exact": "", "laplace": " (Laplace)", "laplace2": " (second-order Laplace)"}
_OVERDISPERSION = {
    "observation": "; an effect for each observation",
    "quasi": "; quasi-likelihood",
    "eql": "; extended quasi-likelihood",
}
_LIMITS = {"negative_binomial": "Poisson", "betabinomial": "binomial"}


def number(value: float, digits: int = 5) -> str:
    """A number for a table; a blank where there is none."""
    if not math.isfinite(value):
        return "" if math.isnan(value) else f"{value:+}"
    value = float(f"{value:.11g}")  # Or the last bit would decide which way a tie is rounded.
    return "0" if value == 0 else f"{value:#.{digits}g}".rstrip(".")


def probability(value: float) -> str:
    """A p-value for a table."""
    return "<2e-16" if value < 2e-16 else number(value, 3)


def boundary_notes(estimate: Estimate) -> list[str]:
    """A note for each term whose covariance is singular."""
    notes = []
    for t, term in enumerate(estimate.h.terms):
        sizes = principal_axes(estimate.h.root(estimate.final.parameters, t))[1]
        rank, effects = np.count_nonzero(sizes), f"{', '.join(term.names)} by {term.grouping.name}"
        if not rank:
            notes.append(f"Boundary fit: the variance of {effects} is estimated as zero.")
        elif rank < len(sizes):
            notes.append(f"Boundary fit: the covariance of {effects} has rank {rank}.")
    return notes


def dispersion_notes(estimate: Estimate) -> list[str]:
    """A note if a shape has run off to the family's limit."""
    limit = _LIMITS.get(estimate.h.model.family.name)
    infinite = estimate.final.mode.log_dispersion > math.log(1e8)
    if limit is None or not infinite.any():
        return []
    where = "" if infinite.all() else f" in {infinite.sum():,} rows"
    return [f"The shape is in effect infinite{where}: the data vary no more than {limit} counts."]


def sections(fit: "Fit", identified: bool) -> list[Section]:
    """The parts of the summary."""
    notes = [*fit.notes, *warning_lines(fit.warnings)]
    if not identified:
        notes.append("The data cannot tell some variance parameters apart; others fit as well.")
    return [
        _heading(fit),
        _criteria(fit),
        random_table(fit),
        fixed_table(fit),
        *_spread(fit),
        "\n".join(notes),
    ]


def _heading(fit: "Fit") -> dict[str, str]:
    model, h, settings = fit.model, fit.estimate.h, fit.estimate.settings
    rule = _RULES.get(str(fit.integration), f" (adaptive quadrature, {fit.integration} nodes)")
    source = "; coefficients from p_v(h)" if fit.estimate.final is not fit.estimate.maximum else ""
    groups = {
        term.grouping.name: f"{term.grouping.name}, {len(term.grouping):,}"
        + (f" ({term.distribution.name} effects)" if term.distribution.link else "")
        for term in h.terms
    }
    heading = {
        "Formula": model.formula,
        "Family": f"{model.family}{_OVERDISPERSION.get(str(settings.overdispersion), '')}",
        "Fit by": f"{fit.method.upper()}{rule}{source}",
        "Rows": f"{len(model.rows):,}",
    }
    return heading | ({"Groups": "; ".join(groups.values())} if groups else {})


def _criteria(fit: "Fit") -> Section:
    if math.isnan(fit.loglik):
        return ""
    values = {"logLik": fit.loglik, "-2 logLik": -2 * fit.loglik, "AIC": fit.aic, "BIC": fit.bic}
    if fit.estimate.h.terms:
        values |= {"cAIC": fit.caic, "effective df": fit.effective_df}
    return pd.DataFrame({name: f"{value:.2f}" for name, value in values.items()}, index=[""])


def random_table(fit: "Fit | StructuredFit") -> Section:
    """The variances and correlations of the effects, and the residual variance."""
    labels, rows = [], []
    for group, sds in fit.random_sd.items():
        correlations = fit.random_corr[group].to_numpy()
        for j, (name, sd) in enumerate(sds.items()):
            shown = " ".join(f"{c:5.2f}" if c and c == c else " " * 5 for c in correlations[j, :j])
            labels.append("" if j else group)
            rows.append([name, number(sd**2), number(sd), shown.rstrip()])
    if fit.model.family.is_normal and not math.isnan(fit.sigma):
        labels.append("Residual")
        rows.append(["", number(fit.sigma**2), number(fit.sigma), ""])
    index = pd.Index(labels, name="Random effects")
    table = pd.DataFrame(rows, index, ["Name", "Variance", "Std.Dev.", "Corr"])
    return table if any(table["Corr"]) else table.drop(columns="Corr")


def fixed_table(fit: "Fit | StructuredFit") -> Section:
    """The coefficients and their tests."""
    table = fit.coef_table
    letter = "t" if np.isfinite(table["df"]).any() else "z"
    cells = {"Estimate": table["estimate"].map(number), "Std. Error": table["se"].map(number)}
    if letter == "t":
        cells["df"] = table["df"].map("{:.1f}".format)
    cells[f"{letter} value"] = table["statistic"].map(lambda t: f"{t:.3f}" if t == t else "")
    cells[f"Pr(>|{letter}|)"] = table["p_value"].map(probability)
    return pd.DataFrame(cells).rename_axis("Fixed effects")


def _spread(fit: "Fit") -> list[Section]:
    h = fit.estimate.h
    if fit.model.dispersion is not None and not len(h.d) and not math.isnan(fit.dispersion):
        return [{"Held": f"{fit.model.family.dispersion} = {fit.dispersion:g}"}]
    if not len(h.d) or (h.conditional.quadratic and fit.model.dispersion is None):
        return []
    table = (
        fit.parameters.iloc[-len(h.d) :].map(number).set_axis(["Estimate", "Std. Error"], axis=1)
    )
    if fit.model.dispersion is None:
        return [table.rename_axis("Dispersion")]
    return [table.set_axis(pd.Index(h.dispersion.names, name=f"log({h.conditional.dispersion})"))]
