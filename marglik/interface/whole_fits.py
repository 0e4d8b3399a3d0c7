"""The results of ``fit`` for the Cox and multinomial families."""

import math
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
import pandas as pd
from scipy import sparse, special

from marglik.checks import compositions
from marglik.checks.residuals import normal_scores
from marglik.errors import EstimationError, InputError, unknown
from marglik.interface.structured_fit import StructuredFit
from marglik.likelihood.estimation import Settings
from marglik.likelihood.joint.estimate import calculating, estimate_joint
from marglik.models.baseline import Baseline
from marglik.models.families.multinomial import Multinomial
from marglik.models.latent import Values
from marglik.models.model import Model
from marglik.models.structured.survival import SurvivalLatent
from marglik.numerics.arrays import Floats
from marglik.samplers.runner import Runner


@dataclass(frozen=True, repr=False, eq=False)
class WholeFit(StructuredFit):
    """What the two have in common."""

    @property
    def _values(self) -> Values:
        return self._latent.values_at(self.estimate.state.point)


@dataclass(frozen=True, repr=False, eq=False)
class CoxFit(WholeFit):
    """A proportional hazards fit. ``loglik`` is on the scale of Cox's partial likelihood.

    Examples
    --------
    >>> import marglik as ml
    >>> formula = "Surv(time, status) ~ age + female + (1 | id)"
    >>> fit = ml.fit(ml.Model(formula, ml.datasets.load("kidney"), "cox"))
    >>> fit.coef.round(3).to_dict(), round(fit.loglik, 2)
    ({'age': 0.005, 'female': -1.333}, -182.31)
    """

    @classmethod
    def of(cls, model: Model, settings: Settings) -> Self:
        try:
            fit = super().of(model, settings)
            if not fit.converged:  # The criterion shifts if its event times are made finer midway.
                start, rule = fit.estimate.state.point, str(settings.integration)
                fit = cls(model, estimate_joint(fit._latent, rule, start))
            return fit
        except EstimationError as error:
            if "second-order" in str(error):
                raise
            raise EstimationError(
                "The partial likelihood has no maximum: a term orders the events perfectly, or is "
                "the same for all who are at risk together. Remove it."
            ) from None

    @property
    def events(self) -> float:
        """The number of events."""
        return float(self.model.response.weights @ self.model.response.y[:, 2])

    @property
    def bic(self) -> float:
        """-2 loglik + n_parameters × log(events) (Volinsky and Raftery 2000)."""
        return self.n_parameters * math.log(self.events) - 2 * self.loglik

    @cached_property
    def covariance(self) -> pd.DataFrame:
        """The covariance of ``coef``, with the frailties' variances taken as known."""
        with calculating(self._latent):
            matrix = self.estimate.covariance(self._jacobian[: len(self.coef)], "dispersions")
        return pd.DataFrame(matrix, self.coef.index, self.coef.index)

    @cached_property
    def baseline_hazard(self) -> pd.DataFrame:
        """At each event time, the ``cumulative_hazard`` of a row whose predictor is 0."""
        latent = cast(SurvivalLatent, self._latent)
        baseline, outcome = latent.baseline(self._values, averaged=True), latent.outcome
        index: pd.Index = pd.Index(baseline.sets.times, name="time")
        if outcome.variables:
            strata = outcome.levels[baseline.sets.strata].rename("stratum")
            index = pd.MultiIndex.from_arrays([strata, index])
        with np.errstate(over="ignore"):
            levels = np.exp(np.log(baseline.levels[:-1]) - baseline.shift)
        return pd.DataFrame({"cumulative_hazard": levels}, index)

    def residuals(self, kind: str = "martingale") -> "pd.Series[float]":
        """Given the frailties: ``"martingale"``, ``"deviance"`` or ``"cox-snell"``."""
        (_, _, status), weights = self.model.response.y.T, self.model.response.weights
        expected = self._baseline.hazards.expected[:, 0] / weights
        gap = status - expected
        deviance = np.sign(gap) * np.sqrt(-2 * (gap + special.xlogy(status, expected)).clip(max=0))
        found = {"martingale": gap, "deviance": deviance, "cox-snell": expected}
        if not isinstance(kind, str) or kind not in found:
            raise unknown("kind of residual for the cox family,", kind, found)
        return pd.Series(found[kind], self.model.row_labels, name=kind)

    def _simulator(self) -> Any:
        if self.model.random and self.integration == "exact":
            raise InputError("This gamma frailty is integrated exactly, with nothing to check.")
        return super()._simulator()

    def sections(self) -> list[Any]:
        heading, *others = cast(list[Any], super().sections())
        return [heading | {"Rows": f"{heading['Rows']}, with {self.events:,g} events"}, *others]

    @cached_property
    def _baseline(self) -> Baseline:
        return cast(SurvivalLatent, self._latent).baseline(self._values)


@dataclass(frozen=True, repr=False, eq=False)
class MultinomialFit(WholeFit):
    """A multinomial or Dirichlet-multinomial fit. ``b:x`` is x's effect on log(b / first)."""

    @property
    def categories(self) -> tuple[str, ...]:
        """The categories, the reference first."""
        return self._family.categories

    @cached_property
    def fitted(self) -> pd.DataFrame:  # type: ignore[override]
        """The chance of each category in each row used, given the effects."""
        return self._by_row(self._family.mean(self._given[0]))

    def residuals(  # type: ignore[override]
        self,
        kind: str = "pearson",
        *,
        seed: int | None = None,
        workers: int | None = None,
        executor: Executor | None = None,
    ) -> pd.DataFrame:
        """A table of rows by categories.

        ``"response"`` and ``"pearson"`` compare each count with its mean given the effects.
        ``"quantile"`` and ``"osa"`` are randomised normal scores of each count given those to its
        left, and so are NaN for the last category, and wherever no trial is left. ``"osa"`` also
        integrates the effects out, given the earlier rows.
        """
        kinds = ("response", "pearson", "quantile", "osa")
        if not isinstance(kind, str) or kind not in kinds:
            raise unknown(f"kind of residual for the {self._family.name} family,", kind, kinds)
        (y, trials, weights, _), (eta, logs), family = (
            self.model.response,
            self._given,
            self._family,
        )
        chances, trials = family.mean(eta), np.where(trials > 0, trials, np.nan)[:, None]
        if kind == "response":
            return self._by_row(y / trials - chances)
        if kind == "pearson":
            wider = 1 + (trials - 1) / (1 + np.exp(logs[:, None])) if family.dispersion else 1.0
            variance = trials * chances * (1 - chances) * wider / weights[:, None]
            return self._by_row((y - trials * chances) / np.sqrt(variance.clip(1e-300)))
        with Runner(seed, workers, executor) as runner, calculating(self._latent):
            if kind == "osa" and self.model.terms:
                fixed, loadings = self._effects_apart()
                tails = compositions.one_step_tails(family, y, fixed, logs, loadings, runner)
            else:
                each = [
                    compositions.count_tails(family, y, eta, logs, k) for k in range(eta.shape[1])
                ]
                tails = np.stack(each, axis=-1)
            scores = normal_scores(tails.reshape(4, -1), runner.generator()).reshape(eta.shape)
        has_left = y[:, ::-1].cumsum(axis=1)[:, :0:-1] > 0
        return self._by_row(np.column_stack([np.where(has_left, scores, np.nan), np.nan * trials]))

    def _effects_apart(self) -> tuple[Floats, Any]:
        """The fixed part of the log odds, and the sparse loadings of standard normal effects."""
        model, mean, values, parts = self.model, self._latent.means[0], self._values, []
        if model.side_terms or any(term.is_structured for term in model.random):
            raise InputError(
                "One-step residuals need independent normal effects, in the mean alone. Use "
                "kind='quantile'."
            )
        for effects in mean.effects:
            grouping = effects.term.grouping
            members = sparse.eye_array(len(grouping), format="csr")[grouping.codes]
            for loading in effects.loadings(values, effects.term.design.matrix):
                parts.append(members * np.reshape(loading, (-1, 1)))
        return mean.fixed(values, model).reshape(len(model.rows), -1), sparse.hstack(parts, "csr")

    @property
    def _family(self) -> Multinomial:
        return cast(Multinomial, self.model.family)

    @cached_property
    def _given(self) -> tuple[Floats, Floats]:
        """Each row's log odds and log shape."""
        given, count = self._latent.given(self._values), len(self.model.rows)
        return given.etas[0].reshape(count, -1), np.broadcast_to(given.log_dispersion, count)

    def _by_row(self, values: Floats) -> pd.DataFrame:
        return pd.DataFrame(
            values, self.model.row_labels, pd.Index(self.categories, name="category")
        )
