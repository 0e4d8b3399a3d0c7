"""Fits made comparable, when one of them has a structure."""

from collections.abc import Sequence
from typing import Any

from marglik.errors import InputError
from marglik.interface.fit_results import Fit
from marglik.interface.structured_fit import StructuredFit
from marglik.likelihood.comparison import check_same_rows, same_fixed
from marglik.likelihood.estimation import Settings
from marglik.models.structured.whole import WholeOutcome


def comparable_fits(fits: Sequence[Fit | StructuredFit]) -> tuple[list[StructuredFit], list[str]]:
    """The fits on the general engine, by one criterion, and notes on what was refitted."""
    first, notes = fits[0].model, []
    for fit in fits:
        check_same_rows(first, fit.model)
        if isinstance(first.outcome, WholeOutcome):
            first.outcome.require_alike(fit.model.outcome)
        if isinstance(fit, Fit) and fit.estimate.settings.overdispersion:
            raise InputError("A fit with overdispersion= compares only with plain fits; drop it.")
    methods = {fit.method for fit in fits}
    is_alike = all(
        fit.model.family.link == first.family.link and same_fixed(first.design, fit.model.design)
        for fit in fits
    )
    method: Any = "reml" if methods == {"reml"} and is_alike else "ml"
    if methods != {method}:
        reason = "the methods differ" if is_alike else "the fixed effects differ"
        notes.append(f"Refitted by ML, since {reason}: REML likelihoods are then not comparable.")
    # Quadrature stands for the exact likelihood, so it gives way only to a fit that cannot have it.
    rules = [fit.integration for fit in fits if isinstance(fit, StructuredFit)]
    named = {rule for rule in rules if isinstance(rule, str)} - {"exact"}
    common: Any = max((rule for rule in rules if isinstance(rule, int)), default="laplace")
    common = (named.pop() if len(named) == 1 else "laplace") if named else common
    found = []
    for fit in fits:
        own = fit.integration
        is_kept = own in ("exact", common) or type(own) is type(common) is int
        if not is_kept:
            notes.append(
                f"Refitted with integration={common!r}, so that all share one approximation."
            )
        settings = Settings(method, "auto" if own == "exact" else common)
        if isinstance(fit, Fit):
            found.append(StructuredFit.of(fit.model, settings))
        else:
            found.append(fit if is_kept and fit.method == method else fit.redone(settings))
    return found, list(dict.fromkeys(notes))
