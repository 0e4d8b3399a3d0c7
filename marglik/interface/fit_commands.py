"""The command ``marglik fit``."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from cyclopts import Parameter

from marglik.errors import InputError, ReliabilityWarning
from marglik.interface import fitting
from marglik.interface.fit_comparison import anova
from marglik.interface.fit_profile import normal_quantile
from marglik.interface.fit_results import Fit
from marglik.interface.fit_summary import number
from marglik.interface.options import (
    AsJson,
    FileOptions,
    Flag,
    ModelOptions,
    Repeated,
    require_new_output,
    to_json,
)
from marglik.interface.report import Section, as_text
from marglik.interface.saving.files import save
from marglik.interface.small_sample_options import HigherOrder, Nonlinear


@Parameter(name="*", group="Further results")
@dataclass(frozen=True, kw_only=True)
class Extras:
    """What to add to the summary.

    Parameters
    ----------
    profile
        A parameter to give a profile interval, as in "sd g (Intercept)", or "all". May be repeated.
    effects
        List the random effects with their intervals.
    level
        The level of those intervals.
    sandwich
        Robust standard errors: marginal or h-likelihood. May be repeated.
    wald
        A term whose coefficients are tested together. May be repeated.
    """

    profile: Repeated = None
    effects: Flag = False
    level: float = 0.95
    sandwich: Repeated = None
    wald: Repeated = None

    def tables(self, result: Fit, small: HigherOrder) -> dict[str, pd.DataFrame]:
        """The tables that were asked for, by their keys in the JSON."""
        tables = {}
        if self.profile:
            everything = self.profile == ["all"] and "all" not in result.coef.index
            names = None if everything else self.profile
            corrected = small.continuity and (small.pivot != "r" or not small.higher_order)
            tables["profile"] = result.confint(names, self.level, small.pivot, continuity=corrected)
        if self.sandwich:
            errors = {kind: np.sqrt(np.diag(result.sandwich(kind))) for kind in self.sandwich}
            tables["sandwich_se"] = pd.DataFrame(errors, result.coef.index)
        if self.wald:
            tables["wald"] = pd.DataFrame({term: result.wald(term) for term in self.wald}).T
        return tables


_FILE, _MODEL, _EXTRAS = FileOptions(), ModelOptions(), Extras()
_SMALL, _NONLINEAR = HigherOrder(), Nonlinear()
_TITLES = {
    "profile": "Profile interval (ML)",
    "sandwich_se": "Sandwich errors",
    "wald": "Wald test",
    "influence": "Row",
}


def fit(
    data: str,
    formula: str,
    /,
    *,
    method: str | None = None,
    integration: str = "auto",
    overdispersion: str | None = None,
    coef_from: str = "joint",
    solver: str = "auto",
    null: str | None = None,
    output: Path | None = None,
    as_json: AsJson = False,
    model: ModelOptions = _MODEL,
    extras: Extras = _EXTRAS,
    small: HigherOrder = _SMALL,
    nonlinear: Nonlinear = _NONLINEAR,
    file: FileOptions = _FILE,
) -> str:
    """Fit a model, with or without random effects, by h-likelihood.

    Parameters
    ----------
    data
        A CSV file, or a bundled data set such as sleepstudy.
    formula
        The model, as in "y ~ x + (x | g)".
    method
        ml or reml. The default is reml for the gaussian family, and ml for the others.
    integration
        auto, laplace, laplace2, or a number of quadrature nodes.
    overdispersion
        For binomial and poisson counts: observation, quasi or eql.
    solver
        For crossed grouping factors: auto, cholesky or iterative.
    coef_from
        Under reml: joint (the mode of h) or marginal (Lee and Nelder's).
    null
        The formula of a smaller model, to test against by likelihood ratio.
    output
        A new netCDF file for the fit, which marglik show and marglik predict read.
    as_json
        Print JSON, keyed as the Python result's attributes are named.
    """
    normal_quantile(extras.level)
    require_new_output(output)
    small.check(bool(extras.profile), bool(nonlinear.start))
    if nonlinear.start and (null or extras.effects or extras.sandwich or extras.wald):
        raise InputError("With --start there is no --null, --effects, --sandwich or --wald.")
    table = file.read(data)
    choices: dict[str, Any] = {"overdispersion": overdispersion, "coef_from": coef_from}
    choices["solver"] = solver
    choices["integration"] = int(integration) if integration.isdecimal() else integration
    full: Any = nonlinear.build(formula, table, model) or model.build(formula, table)
    result, comparison = fitting.fit(full, method, **choices), None
    if output is not None:
        save(result, output)
    if null is not None:
        smaller = model.build_null(null, table, full)
        comparison = anova(fitting.fit(smaller, method, **choices), result)
    with warnings.catch_warnings(record=True, action="always", category=ReliabilityWarning) as seen:
        tables, test = extras.tables(result, small), (small.at, extras.level)
        tables |= {"influence": result.influence()} if nonlinear.influence else {}
        profiles: dict[str, Any] = {
            p.name: (p.to_dict if as_json else p.sections)(*test, continuity=small.continuity)
            for p in small.profiles(result, extras.level)
        }
    doubts = list(dict.fromkeys(str(warning.message) for warning in seen))
    groups = result.random_effects if extras.effects else {}
    effects = {group: result.effect_intervals(group, extras.level) for group in groups}
    if as_json:
        shown = result.to_dict() | tables | {"warnings": [*result.warnings, *doubts]}
        shown |= {"higher_order": profiles} if profiles else {}
        if comparison is not None:
            shown["anova"] = comparison.to_dict()
        if extras.effects:
            shown["effects"] = {g: t.reset_index().to_dict("records") for g, t in effects.items()}
        return to_json(shown)
    sections: list[Section] = result.sections()
    titles = _TITLES | ({"profile": f"Interval by {small.pivot}"} if small.pivot != "r" else {})
    sections += [table.map(number).rename_axis(titles[key]) for key, table in tables.items()]
    sections += [section for own in profiles.values() for section in own]
    for group, listed in effects.items():
        sections.append(listed.map(number).reset_index("term").rename_axis(group))
    sections += comparison.sections() if comparison else []
    return as_text([*sections, "\n".join(f"Warning: {doubt}" for doubt in doubts)])
