"""The results of ``bayes_factor`` and ``evidence``."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from scipy.special import expit

from marglik.errors import unknown
from marglik.interface import bayes_plots as plots
from marglik.interface.report import Report, Section, from_log, jsonable, warning_lines
from marglik.numerics.arrays import Floats


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Recorded(Report):
    """What every result of a test records."""

    formula: str
    family: str
    rows: int
    priors: Mapping[str, str]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    seed: int
    version: str

    def to_dict(self) -> dict[str, Any]:
        """Every attribute by its name, as JSON can hold it."""
        derived = [name for name, item in vars(type(self)).items() if isinstance(item, property)]
        names = [*reversed([field.name for field in fields(self)]), *derived]
        return jsonable({name: getattr(self, name) for name in names if name[0] != "_"})

    def _model_line(self) -> str:
        parts = self.formula, self.family, f"{self.rows:,} rows" * bool(self.rows)
        return "; ".join(filter(None, parts))

    def _hypotheses(self, null: str, alternative: str) -> dict[str, str]:
        lines = {"Null (0)": null, "Alternative (1)": alternative or self._model_line()}
        return lines | ({"Model": self._model_line()} if alternative else {})

    def _footer(self) -> str:
        lines = [*self.notes, *warning_lines(self.warnings)]
        ending = (
            f"Errors are Monte Carlo standard errors. Seed {self.seed}; marglik {self.version}."
        )
        return "\n".join([*lines, ending])


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class _Estimated(Recorded):
    """One quantity by several estimators."""

    mcse: float
    method: str
    reliable: bool
    estimates: pd.DataFrame
    _running: Floats
    _densities: Mapping[str, Mapping[str, Floats]] = field(default_factory=dict)

    _LABEL: ClassVar[str]

    def plot(self, kind: str | None = None) -> Any:
        """Draw ``"density"``, ``"estimates"``, ``"running"``, or all; returns the figure.

        The first is the prior and a smoothed histogram of the posterior about the null.
        """
        kinds = ["density"] * bool(self._densities) + ["estimates", "running"]
        if kind is not None and kind not in kinds:
            raise unknown("plot for this result,", kind, kinds)
        kinds = [kind] if kind else kinds
        densities = self._densities if "density" in kinds else {}
        figure, axes = plots.panels(len(densities) + len(kinds) - bool(densities))
        for name, curve in densities.items():
            plots.draw_density(axes.pop(0), name, curve)
        if "estimates" in kinds:
            plots.draw_estimates(axes.pop(0), self.estimates, self.method, self._LABEL)
        if "running" in kinds:
            plots.draw_running(axes.pop(0), self.estimates, self._running, self.method, self._LABEL)
        figure.suptitle(self._answer())
        return figure

    def _answer(self) -> str:
        decimals, value = _decimals(self.mcse), self.estimates.iloc[:, 0][self.method]
        verdict = self.method if self.reliable else f"{self.method}, UNRELIABLE"
        return f"{self._LABEL} = {value:.{decimals}f} ± {self.mcse:.{decimals}f} ({verdict})"

    def _table(self) -> pd.DataFrame:
        table = self.estimates
        decimals = _decimals(
            table["mcse"].drop("quadrature", errors="ignore").min() if len(table) > 1 else self.mcse
        )
        return pd.DataFrame(
            {
                self._LABEL: [f"{value:.{decimals}f}" for value in table.iloc[:, 0]],
                "error": [f"{value:.{decimals}f}" for value in table["mcse"]],
                "reliable": [f"no: {doubt}" if doubt else "yes" for doubt in table["doubt"]],
            },
            index=table.index,
        )


def _decimals(mcse: float) -> int:
    """Enough decimals to show two digits of an error."""
    return int(np.clip(1 - math.floor(math.log10(min(mcse, 1.0))), 2, 8))


def prior_lines(by_heading: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """Each model's priors, one a line."""
    return {
        heading: "\n".join(f"{name} ~ {prior}" for name, prior in priors.items()) or "none"
        for heading, priors in by_heading.items()
    }


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class BayesFactor(_Estimated):
    """The Bayes factor of a null hypothesis over its alternative.

    Attributes
    ----------
    log_bf01, mcse
        The natural log of null over alternative, and its Monte Carlo standard error.
    method, reliable
        The estimator that gave them, and whether it passed its diagnostics.
    estimates
        Every estimate made, by method: ``log_bf01``, ``mcse``, ``reliable``, ``doubt``.
    parts
        The logs that Savage-Dickey and Verdinelli-Wasserman were built from.
    null, alternative
        The hypotheses; the second is empty if it is the whole model.
    priors, null_priors
        Each model's priors, defaults included.
    notes, warnings
        What was done to the data; and disagreements or shortfalls among the estimates.
    """

    parts: Mapping[str, float]
    null_priors: Mapping[str, str]
    alternative: str
    null: str
    log_bf01: float

    _LABEL = "log B01"

    @property
    def log_bf10(self) -> float:
        """The natural log of alternative over null."""
        return -self.log_bf01

    @property
    def bf01(self) -> float:
        """Null over alternative; 0 or infinite where a double cannot hold it."""
        return math.exp(self.log_bf01) if self.log_bf01 < 709 else math.inf

    @property
    def bf10(self) -> float:
        """Alternative over null; 0 or infinite where a double cannot hold it."""
        return math.exp(self.log_bf10) if self.log_bf10 < 709 else math.inf

    @property
    def probability_null(self) -> float:
        """The null's posterior probability, from even prior odds."""
        return float(expit(self.log_bf01))

    @property
    def probability_alternative(self) -> float:
        """The alternative's posterior probability, from even prior odds."""
        return float(expit(self.log_bf10))

    def sections(self) -> list[Section]:
        digits = min(_decimals(self.mcse), 5)
        bf01, bf10 = from_log(self.log_bf01, digits), from_log(self.log_bf10, digits)
        side, odds = ("null", bf01) if self.log_bf01 > 0 else ("alternative", bf10)
        verdict = f"the data favour the {side} by {odds} to 1"
        verdict = verdict if abs(self.log_bf01) > 2 * self.mcse else "the data favour neither"
        table = self._table()
        table.insert(0, "B01", [from_log(value, digits) for value in self.estimates["log_bf01"]])
        factors = ""
        if "log_correction" in self.parts:
            ratio, correction = (self.parts[k] for k in ("log_density_ratio", "log_correction"))
            factors = (
                f"Savage-Dickey is the pseudo-posterior density ratio, {from_log(ratio, 4)}, "
                f"times its correction, {from_log(correction, 4)}."
            )
        return [
            self._hypotheses(self.null, self.alternative),
            f"B01 = {bf01}, B10 = {bf10}: {verdict}.\n" + self._answer(),
            table,
            factors,
            prior_lines({"Priors (1)": self.priors, "Priors (0)": self.null_priors}),
            self._footer(),
        ]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Evidence(_Estimated):
    """A model's marginal likelihood.

    Attributes
    ----------
    log_evidence, mcse
        Its natural log, with every constant, and that log's Monte Carlo standard error.
    estimates
        Every estimate made, by method: ``log_evidence``, ``mcse``, ``reliable``, ``doubt``.
    """

    log_evidence: float

    _LABEL = "log evidence"

    def sections(self) -> list[Section]:
        return [
            {"Model": self._model_line()},
            self._answer(),
            self._table(),
            prior_lines({"Priors": self.priors}),
            self._footer(),
        ]
