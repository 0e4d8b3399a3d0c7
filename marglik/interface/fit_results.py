"""The result of ``fit``: its estimates, and the inferences that are computed when asked for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from marglik.errors import InputError, unknown
from marglik.interface import fit_summary, fit_tables
from marglik.interface.fit_bases import FormulaFit, Profiled
from marglik.interface.fit_profile import Profile, normal_quantile
from marglik.interface.report import VERSION, Section
from marglik.interface.resampling import Resampling
from marglik.likelihood import estimation
from marglik.likelihood.comparison import parameter_count
from marglik.likelihood.estimation import Estimate, computing
from marglik.likelihood.higher.regression import Regression
from marglik.likelihood.infinite import effects_separate, separation_message
from marglik.likelihood.integration import describe
from marglik.likelihood.parameters import Parameter, named_parameters
from marglik.likelihood.sandwich import h_likelihood_sandwich, marginal_sandwich
from marglik.likelihood.uncertainty import Uncertainty, effects_of
from marglik.models.model import Model
from marglik.numerics.arrays import Floats
from marglik.prediction.source import Source

_SANDWICHES = {"marginal": marginal_sandwich, "h-likelihood": h_likelihood_sandwich}
_EXPORTED = (
    "method integration converged loglik aic bic n_parameters "
    "conditional_loglik effective_df caic coef se coef_table sigma dispersion dispersion_coef "
    "random_sd random_corr parameters on_boundary loglik_error notes warnings version"
)


@dataclass(frozen=True, repr=False, eq=False)
class Fit(FormulaFit, Profiled, Resampling):
    """A model fitted by h-likelihood. It prints as a summary in lme4's layout.

    Attributes
    ----------
    model
        The model that was fitted.
    estimate
        The fit in the engine's own coordinates.
    """

    model: Model
    estimate: Estimate
    version: str = VERSION

    @property
    def method(self) -> str:
        """``"ml"`` or ``"reml"``."""
        return self.estimate.settings.method

    @property
    def integration(self) -> str | int:
        """What was used: ``"exact"``, ``"laplace"``, ``"laplace2"`` or the number of nodes."""
        return describe(self.estimate.maximum.criterion)

    @property
    def converged(self) -> bool:
        """Whether the search ended at a maximum."""
        return self.estimate.maximum.converged and self.estimate.final.converged

    @property
    def loglik(self) -> float:
        """The maximised criterion, with every constant; NaN for a quasi-likelihood fit."""
        return math.nan if self._is_quasi else self.estimate.maximum.evaluation.value

    @property
    def loglik_error(self) -> float:
        """The Monte Carlo error of ``loglik``: 0 unless the solver was the iterative one."""
        return self.estimate.loglik_error

    @property
    def n_parameters(self) -> int:
        """The coefficients, variances, covariances and dispersion parameters."""
        return parameter_count(self.estimate.h)

    @cached_property
    def conditional_loglik(self) -> float:
        """log f(y | v) at the estimates."""
        mode = self.estimate.final.mode
        free_of_eta = self.estimate.h.conditional.shape_terms(mode.log_dispersion)[0]
        return math.nan if self._is_quasi else float(mode.rows.value.sum() + free_of_eta)

    @cached_property
    def effective_df(self) -> float:
        """The trace of the hat matrix of coefficients and effects together."""
        with computing(self.estimate.h):
            return estimation.effective_df(self.estimate.final.mode)

    @property
    def caic(self) -> float:
        """The conditional AIC, -2 conditional_loglik + 2 effective_df."""
        return 2 * (self.effective_df - self.conditional_loglik)

    @cached_property
    def coef(self) -> "pd.Series[float]":
        """The fixed effects, by term; infinite under separation."""
        h, names, limits = self.estimate.h, self.model.coef_names, self.estimate.limits
        values = h.coef_back @ self._values[h.coef]
        return fit_tables.by_name(map(limits.get, names, values.tolist()), names)

    @cached_property
    def covariance(self) -> pd.DataFrame:
        """The covariance of ``coef``."""
        with computing(self.estimate.h):
            return self._by_coef(self._uncertainty.coef_covariance)

    @property
    def dispersion(self) -> float:
        """The family's sigma or shape, or quasi-likelihood's φ; NaN if there is no single one."""
        logs = self.estimate.final.mode.log_dispersion
        return math.exp(logs[0]) if len(logs) and (logs == logs[0]).all() else math.nan

    @cached_property
    def dispersion_coef(self) -> "pd.Series[float]":
        """The coefficients of the log of that dispersion, by term."""
        h = self.estimate.h
        return pd.Series(h.spread_back @ self._values[h.spread], h.dispersion.names[: len(h.d)])

    @cached_property
    def random_sd(self) -> Mapping[str, "pd.Series[float]"]:
        """For each grouping factor, the standard deviation of its effects by term."""
        return fit_tables.standard_deviations(self.estimate)

    @cached_property
    def random_corr(self) -> Mapping[str, pd.DataFrame]:
        """For each grouping factor, the correlations of its effects; NaN beside a zero variance."""
        return fit_tables.correlations(self.estimate)

    @cached_property
    def random_effects(self) -> Mapping[str, pd.DataFrame]:
        """For each grouping factor, the estimated effects by level and term."""
        h, mode = self.estimate.h, self.estimate.final.mode
        return fit_tables.by_level(h, [effects_of(mode, t) for t in range(len(h.terms))])

    @cached_property
    def fitted(self) -> "pd.Series[float]":
        """The conditional mean (of one trial) of each row used, by its label in the table."""
        eta = estimation.data_predictor(self.estimate.final.mode)
        return pd.Series(self.model.family.mean(eta), self.model.row_labels)

    @cached_property
    def parameters(self) -> pd.DataFrame:
        """The ``estimate`` and ``se`` of every parameter, by the name that ``profile`` takes."""
        with computing(self.estimate.h):
            table = fit_tables.parameter_table(self._uncertainty, self._named)
        table.iloc[: len(self.coef)] = np.column_stack([self.coef, self.se])
        return table

    @property
    def on_boundary(self) -> bool:
        """Whether a variance is zero or a correlation matrix singular."""
        return bool(fit_summary.boundary_notes(self.estimate))

    @property
    def notes(self) -> tuple[str, ...]:
        """What was done to the data, and what is special about the estimates."""
        found = self.estimate
        own = (*fit_summary.boundary_notes(found), *fit_summary.dispersion_notes(found))
        return (*self.model.notes, *own, *found.notes)

    @property
    def warnings(self) -> tuple[str, ...]:
        """Why some estimates cannot be used as they stand."""
        found = [separation_message(self.estimate.limits)] if self.estimate.limits else []
        if effects_separate(self.estimate.h, self.estimate.final.mode):
            found.append(
                "Separation: the random effects predict responses perfectly, so their variances "
                "run off. Simplify the random terms."
            )
        elif not self.converged:
            found.append("The search stopped short of a maximum; simplify the model.")
        return tuple(found)

    def effect_intervals(self, group: str, level: float = 0.95) -> pd.DataFrame:
        """A grouping factor's effects with their errors, by level and term.

        ``se`` comes from the whole inverse of I(β, v), and gives ``lower`` and ``upper``.
        ``conditional_sd`` takes the coefficients as known; ``total_se`` also allows for
        estimating the variances.
        """
        if group not in self.random_sd:
            raise unknown("grouping factor", group, self.random_sd)
        size = normal_quantile(level)
        with computing(self.estimate.h):
            return fit_tables.effect_table(self._uncertainty, group, size)

    def sandwich(self, kind: str = "marginal") -> pd.DataFrame:
        """A robust covariance of ``coef``.

        ``"marginal"`` uses the scores of independent clusters. ``"h-likelihood"`` uses those of
        the rows and the effects, and so also serves crossed designs.
        """
        if kind not in _SANDWICHES:
            raise unknown("sandwich", kind, _SANDWICHES)
        with computing(self.estimate.h):
            return self._by_coef(_SANDWICHES[kind](self._uncertainty))

    def profile(self, name: str) -> Profile:
        """The profile likelihood of one of ``parameters``. A REML fit is first redone by ML."""
        if name not in self._named:
            raise unknown("parameter", name, self._named)
        if self._is_quasi and name not in self.model.coef_names and name.endswith("phi"):
            raise InputError("Pearson's φ has no profile; fit with overdispersion='eql'.")
        source = self._by_ml
        return Profile(source._paths.path(source._named[name]))

    def to_dict(self) -> dict[str, Any]:
        """The estimates and summaries by their names, as JSON can hold them."""
        return self._exported(_EXPORTED)

    def sections(self) -> list[Section]:
        with computing(self.estimate.h):
            identified = self._uncertainty.identified
        return fit_summary.sections(self, identified)

    @property
    def _values(self) -> Floats:
        return self.estimate.final.parameters

    @property
    def _profiled_names(self) -> list[str]:
        return list(self._named)[: -1 if self._is_quasi else None]

    @property
    def _is_quasi(self) -> bool:
        return self.estimate.settings.overdispersion == "quasi"

    @cached_property
    def _uncertainty(self) -> Uncertainty:
        return Uncertainty(self.estimate)

    @cached_property
    def _paths(self) -> Regression:
        return Regression(self._uncertainty)

    @cached_property
    def _source(self) -> Source:
        return Source.of_fit(self._uncertainty)

    @cached_property
    def _named(self) -> dict[str, Parameter]:
        return named_parameters(self.estimate.h)

    @cached_property
    def _refitted(self) -> "Fit":
        settings = replace(self.estimate.settings, method="ml")
        return Fit(self.model, estimation.estimate(self.model, settings))

    @property
    def _by_ml(self) -> "Fit":
        return self if self.method == "ml" else self._refitted

    def _by_coef(self, covariance: Floats) -> pd.DataFrame:
        finite = np.isfinite(self.coef.to_numpy()) & (covariance.diagonal() >= 0)
        masked = np.where(finite & finite[:, None], covariance, np.nan)
        return pd.DataFrame(masked, self.coef.index, self.coef.index)

    def _degrees_of_freedom(self, contrasts: Floats) -> Floats:
        with computing(self.estimate.h):
            return self._uncertainty.degrees_of_freedom(contrasts)
