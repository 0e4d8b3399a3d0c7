"""The printed summary of a ``StructuredFit``."""

from typing import TYPE_CHECKING

import pandas as pd

from marglik.interface import fit_summary
from marglik.interface.report import Section
from marglik.models.effects import OnGraph
from marglik.models.random_terms import RandomTerm

if TYPE_CHECKING:
    from marglik.interface.structured_fit import StructuredFit

_RULES = {"exact": "", "laplace": " (Laplace)", "laplace2": " (second-order Laplace)"}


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
        fit_summary._random(fit),  # type: ignore[arg-type]
        fit_summary._fixed(fit),  # type: ignore[arg-type]
        rest.set_axis(["Estimate", "Std. Error"], axis=1),
        "\n".join(notes),
    ]


def _group(term: RandomTerm) -> str:
    law, kind = term.distribution, ""
    if term.field is not None and not isinstance(law, OnGraph):
        kind = (term.field.parameter or "known").removesuffix("_rho")
    elif law.name != "normal":
        kind = law.name + ", whose Std.Dev. is the scale," * law.name.startswith("student")
    text = f"{term.grouping.name}, {len(term.grouping):,}"
    return f"{text} ({kind.rstrip(',')})" if kind else text
