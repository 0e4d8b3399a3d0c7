"""``anova``: likelihood-ratio tests and information criteria for fits of the same data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import pandas as pd

from marglik.errors import InputError
from marglik.interface.fit_results import Fit
from marglik.interface.fit_summary import probability
from marglik.interface.nonlinear_comparison import comparable_curves, curve_within
from marglik.interface.nonlinear_fit import NonlinearFit
from marglik.interface.report import Report, Section, jsonable
from marglik.interface.structured_comparison import comparable_fits
from marglik.interface.structured_fit import StructuredFit
from marglik.likelihood.comparison import comparable, nesting, tail_probability
from marglik.likelihood.structured_nesting import Within, within
from marglik.models.model import Model
from marglik.models.nonlinear import NonlinearModel


@dataclass(frozen=True, repr=False, eq=False)
class Anova(Report):
    """Fits in order of size, each tested against the one before.

    Attributes
    ----------
    table
        By position in the call: ``formula``, ``n_parameters``, ``loglik``, ``aic``, ``bic``,
        ``caic``, ``statistic``, ``df`` and ``p_value``. A test is NaN if the models are not nested.
    method
        The criterion that was compared, ``"ml"`` or ``"reml"``.
    notes
        Any refitting, and any test that is not a plain chi-square.
    """

    table: pd.DataFrame
    method: str
    notes: tuple[str, ...]

    @property
    def statistic(self) -> float:
        """Twice the gain in log likelihood of the largest model."""
        return float(self.table["statistic"].iloc[-1])

    @property
    def p_value(self) -> float:
        """The p-value of that statistic."""
        return float(self.table["p_value"].iloc[-1])

    def to_dict(self) -> dict[str, Any]:
        """Every attribute by its name, as JSON can hold it."""
        return jsonable(vars(self) | {"statistic": self.statistic, "p_value": self.p_value})

    def sections(self) -> list[Section]:
        def column(name: str, form: str) -> list[str]:
            return ["" if math.isnan(value) else format(value, form) for value in self.table[name]]

        criteria = {"logLik": "loglik", "AIC": "aic", "BIC": "bic", "cAIC": "caic"}
        cells = {"npar": column("n_parameters", "d")}
        cells |= {label: column(name, ".2f") for label, name in criteria.items()}
        cells = {label: own for label, own in cells.items() if label != "cAIC" or any(own)}
        cells |= {"Chisq": column("statistic", ".3f"), "Df": column("df", ".0f")}
        cells["p"] = [probability(value) for value in self.table["p_value"]]
        index = pd.Index(self.table.index, name=self.method.upper())
        formulas = {f"Model {number}": text for number, text in self.table["formula"].items()}
        return [formulas, pd.DataFrame(cells, index), "\n".join(self.notes)]


def anova(*fits: Fit | StructuredFit | NonlinearFit) -> Anova:
    """Compare fits of the same rows by likelihood ratio, AIC, BIC and conditional AIC.

    REML fits with different fixed effects are redone by ML, and fits with different integration
    rules by a common one; the notes say so. A test of a zero variance allows for the boundary.

    Raises
    ------
    InputError
        If the fits differ in their rows or their response.

    Examples
    --------
    >>> import marglik as ml
    >>> data = ml.datasets.load("sleepstudy")
    >>> small, large = (ml.fit(ml.Model(f"reaction ~ days + ({effects} | subject)", data))
    ...                 for effects in ("1", "days"))
    >>> round(ml.anova(small, large).statistic, 2)
    42.84
    """
    if len(fits) < 2:
        raise InputError(
            "anova needs two or more results of fit; for one term, use fit.wald(term)."
        )
    for fit in fits:
        if not isinstance(fit, Fit | StructuredFit | NonlinearFit):
            raise InputError(
                f"anova needs results of fit for formula or nonlinear models, not a "
                f"{type(fit).__name__}. Other fits compare by their loglik and aic."
            )
    alike: Sequence[Any]
    if len(plain := [fit for fit in fits if isinstance(fit, Fit)]) == len(fits):
        models = [fit.model for fit in plain]
        estimates, notes = comparable(models, [fit.estimate for fit in plain])
        alike = list(map(Fit, models, estimates))
    elif len(others := [fit for fit in fits if not isinstance(fit, NonlinearFit)]) == len(fits):
        alike, notes = comparable_fits(others)
    else:
        alike, notes = comparable_curves(fits)
    ordered = dict(sorted(enumerate(alike, 1), key=lambda item: item[1].n_parameters))
    notes += [f"Model {number}: {text}" for number, fit in ordered.items() for text in fit.warnings]
    names = ("n_parameters", "loglik", "aic", "bic", "caic")
    rows = [
        {"formula": _described(fit.model)} | {name: getattr(fit, name, math.nan) for name in names}
        for fit in ordered.values()
    ]
    for row, ((before, smaller), (number, larger)) in zip(
        rows[1:], pairwise(ordered.items()), strict=True
    ):
        row |= _test(smaller, larger, f"Model {number} against {before}", notes)
    columns = ["formula", *names, "statistic", "df", "p_value"]
    table = pd.DataFrame(rows, pd.Index(list(ordered)), columns)
    return Anova(table, alike[0].method, tuple(notes))


def _described(model: Model | NonlinearModel) -> str:
    """The formula, with the options that give it a structure."""
    if isinstance(model, NonlinearModel):
        return f"{model.formula}, variance {model.variance}"
    given = model.arguments if model.is_structured else {}
    names = ("residual_correlation", "random_distribution", "dispersion", "random_dispersion")
    options = [f"{n}={given[n]!r}" for n in names if given.get(n) not in (None, "normal")]
    matrices = [n for n in ("neighbours", "covariance", "precision") if given.get(n) is not None]
    return ", ".join([model.formula, *options, *matrices])


def _within(smaller: Any, larger: Any) -> Within | None:
    if isinstance(larger, NonlinearFit):
        return curve_within(smaller, larger)
    return within(smaller.model, larger.model)


def _test(smaller: Any, larger: Any, label: str, notes: list[str]) -> dict[str, float]:
    df = larger.n_parameters - smaller.n_parameters
    if isinstance(larger, Fit):
        nested, zeros = nesting(smaller.estimate.h, larger.estimate.h)
    elif nested := (found := _within(smaller, larger)) is not None:
        assert found is not None
        zeros = found.at_boundary
        if found.loses_parameter:
            notes.append(
                f"{label}: a parameter has no meaning under the null, so p is only a guide."
            )
    if not nested or not df:
        notes.append(f"{label}: neither model is a special case of the other; compare their AIC.")
        return {}
    if zeros:
        bound = ", which with several variances at zero overstates p" if zeros > 1 else ""
        notes.append(
            f"{label}: the null is on the boundary, so p is from an equal mixture of chi-square "
            f"on {df - 1} and {df} df{bound}."
        )
    statistic = max(2 * (larger.loglik - smaller.loglik), 0.0)
    return {"statistic": statistic, "df": df, "p_value": tail_probability(statistic, df, zeros > 0)}
