"""The fit of a model with missing or censored responses, and what it says about them."""

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self, cast

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy import special

from marglik.errors import InputError
from marglik.interface.fit_profile import normal_quantile
from marglik.interface.fit_summary import number
from marglik.interface.report import Section, jsonable
from marglik.interface.structured_fit import StructuredFit
from marglik.interface.unobserved import MissingSensitivity, PredictiveLikelihood
from marglik.likelihood.estimation import Settings
from marglik.likelihood.joint.estimate import JointEstimate, calculating
from marglik.likelihood.joint.profile import JointPath
from marglik.likelihood.structured import estimate_structured
from marglik.models.latent import Latent, Values
from marglik.models.model import Model
from marglik.models.structured.formula_latent import FormulaLatent
from marglik.models.structured.incomplete import UNSEEN, Incomplete
from marglik.numerics.arrays import Flags, Floats, Integers
from marglik.numerics.threads import spans
from marglik.prediction.imputation import Cells, Mixture, of_both, of_predictor

_ROWS_AT_ONCE, _ROWS_PRINTED = 2000, 10


@dataclass(frozen=True, repr=False, eq=False)
class IncompleteFit(StructuredFit):
    """It reads as a ``Fit``, and imputes."""

    @classmethod
    def of(cls, model: Model, settings: Settings) -> Self:
        fitted = cls.as_fitted(model, settings.integration)
        return cls(model, estimate_structured(fitted, settings))

    @staticmethod
    def as_fitted(model: Model, integration: str | int) -> Model:
        """Incomplete rows are integrated exactly, unless Laplace's method is asked for by name."""
        unseen = np.any(_outcome(model).kinds(model), axis=0)
        if integration in ("laplace", "laplace2") and model.family.continuous and unseen.any():
            return _changed(model, explicit=_flags(model, unseen))
        return model

    @property
    def bic(self) -> float:
        """-2 loglik + n_parameters × log(rows that are not missing)."""
        count = (~_outcome(self.model).kinds(self.model)[0]).sum()
        return self.n_parameters * math.log(count) - 2 * self.loglik

    def impute(self, level: float = 0.95) -> pd.DataFrame:
        """For each missing or censored response: its ``kind``, ``estimate``, ``se`` and limits.

        The estimate is the mean given what is known of it; or the median, if errors have no mean.
        ``se`` allows for the error of the predictor, and the limits for that of the dispersion too.
        """
        return self._imputed(
            np.flatnonzero(np.any(_outcome(self.model).kinds(self.model), axis=0)), level
        )

    def predictive_likelihood(self, row: Any) -> PredictiveLikelihood:
        """That of the missing or censored response with this row label, such as a future one.

        It is the profile of the restricted likelihood in that unobservable, normalised.
        """
        model, outcome = self.model, _outcome(self.model)
        chosen = np.asarray(model.row_labels == row) & np.any(outcome.kinds(model), axis=0)
        if chosen.sum() != 1:
            raise InputError(f"{row!r} is not the label of one of the rows that impute() lists.")
        if not model.family.continuous:
            raise InputError("The predictive likelihood is for continuous responses; use impute().")
        found = estimate_structured(
            _changed(model, explicit=_flags(model, chosen)), Settings("reml")
        )
        return PredictiveLikelihood(JointPath(found, f"{model.response_name}[{row}]", (UNSEEN, 0)))

    def missing_sensitivity(
        self, odds: Iterable[float] | None = None, level: float = 0.95
    ) -> MissingSensitivity:
        """The ML estimates at each value of ``missing_odds``; the data cannot choose among them.

        By default the log odds run from -2 to 2 for each standard deviation of the response.
        """
        model, size = self.model, normal_quantile(level)
        absent, *censored = _outcome(model).kinds(model)
        if not absent.any() or np.any(censored):
            raise InputError(
                "The curve needs missing='impute', missing responses and no censoring."
            )
        usual = np.linspace(-2, 2, 9) / (model.response.y[~absent].std() or 1.0)
        tables = {}
        for value in map(float, usual if odds is None else odds):
            other = self.of(_changed(model, odds=value), Settings("ml"))
            table = other.parameters.loc[
                [n for n in other.parameters.index if n != "missing logit"]
            ]
            table = table.where(np.full(table.shape, other.converged))
            reach = size * table["se"]
            tables[value] = table.assign(
                lower=table["estimate"] - reach, upper=table["estimate"] + reach
            )
        return MissingSensitivity(pd.concat(tables, names=["missing_odds", "parameter"]), level)

    def redone(self, settings: Settings) -> Self:
        keeps_tails = settings.integration == "laplace" and not self._is_explicit
        return super().redone(replace(settings, integration=1) if keeps_tails else settings)

    def residuals(self, kind: str = "pearson") -> "pd.Series[float]":
        """As in ``StructuredFit``, and NaN for a response that is missing or censored."""
        return super().residuals(kind).mask(np.any(_outcome(self.model).kinds(self.model), axis=0))

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {
            "imputed": jsonable(self.impute().reset_index().to_dict("records"))
        }

    def sections(self) -> list[Section]:
        unseen = np.flatnonzero(np.any(_outcome(self.model).kinds(self.model), axis=0))
        table = self._imputed(unseen[:_ROWS_PRINTED], 0.95)
        cells = (
            table.iloc[:, 1:]
            .map(number)
            .set_axis(["Estimate", "Std. Error", "2.5%", "97.5%"], axis=1)
        )
        title = f"First {_ROWS_PRINTED} imputed" if len(unseen) > _ROWS_PRINTED else "Imputed"
        *parts, notes = super().sections()
        return [*parts, pd.concat([table[["kind"]], cells], axis=1).rename_axis(title), notes]

    def _imputed(self, at: Integers, level: float) -> pd.DataFrame:
        model, outcome = self.model, _outcome(self.model)
        tail, family = special.ndtr(-normal_quantile(level)), model.family
        values = self._latent.values_at(self.estimate.state.point)
        tilt = partial(_chance_missing, model, values) if outcome.odds else None
        ranges, parts = outcome.ranges(model)[:, at], [np.zeros((4, 0))]
        with calculating(self._latent):
            own, wide = (_moments(found, at) for found in (self.estimate, self._restricted))
            for rows in spans(len(at), _ROWS_AT_ONCE):
                eta, logs = own[:2, rows]
                cells = Cells(
                    family, model.response.trials[at[rows]], ranges[:, rows], eta, logs, tilt
                )
                point, se = Mixture(eta[None], logs[None], np.ones(1)), eta * math.nan
                has_mean = family.tail_power > 2
                estimate = cells.moments(point)[0] if has_mean else cells.quantiles(point, [0.5])[0]
                if family.tail_power > 3:
                    se = np.sqrt(cells.moments(of_predictor(*own[:3, rows]))[1])
                limits = cells.quantiles(of_both(*wide[:, rows]), [tail, 1 - tail])
                parts.append(np.array([estimate, se, *limits]))
        kinds = np.array(["missing", "left", "right"])[np.argmax(outcome.kinds(model), axis=0)[at]]
        columns = dict(zip(["estimate", "se", "lower", "upper"], np.hstack(parts), strict=True))
        return pd.DataFrame({"kind": kinds} | columns, model.row_labels[at].rename("row"))

    def _degrees_of_freedom(self, contrasts: Floats) -> Floats:
        if _outcome(self.model).is_normal(self.model):
            return super()._degrees_of_freedom(contrasts)
        return np.full(len(contrasts), math.inf)

    @cached_property
    def _restricted(self) -> JointEstimate:
        """The fit that limits rest on: ML's dispersion is too small for them."""
        if self.method == "reml" or not self.model.family.continuous or self.warnings:
            return self.estimate
        return estimate_structured(self.model, Settings("reml"))

    @property
    def _settings(self) -> Settings:
        if isinstance(self.integration, int):
            return super()._settings
        rule: Any = self.integration.replace("exact", "laplace")
        is_named = self._is_explicit or rule != "laplace"
        return replace(super()._settings, integration=rule if is_named else "auto")

    @property
    def _is_explicit(self) -> bool:
        return _outcome(self._latent.model).explicit is not None

    def _simulator(self) -> Callable[[Generator], Latent]:
        outcome = _outcome(self._latent.model)
        if (
            outcome.odds
            or outcome.explicit is not None
            or (outcome.limits != outcome.limits[:, :1]).any()
        ):
            raise InputError(
                "The check must censor new data as these were, so it needs "
                "censored=(lower, upper), no missing_odds, and integration='auto'."
            )
        return super()._simulator()


def _outcome(model: Model) -> Incomplete:
    return cast(Incomplete, model.outcome)


def _changed(model: Model, **changes: Any) -> Model:
    other = copy.copy(model)
    other.outcome = replace(_outcome(model), **changes)
    return other


def _flags(model: Model, chosen: Flags) -> Flags:
    """Over the table's rows."""
    if model.family.weights_count and (model.response.weights[chosen] != 1).any():
        raise InputError("A row of weight w stands for w unobservables; use integration='auto'.")
    return np.isin(np.arange(model.table_rows), model.rows[chosen])


def _chance_missing(model: Model, values: Values, y: Floats) -> Floats:
    return special.expit(_outcome(model).logit(model, values, y))


def _moments(found: JointEstimate, at: Integers) -> Floats:
    """These rows' predictors and log dispersions; the variances of each, and of their sum."""
    latent = cast(FormulaLatent, found.model)

    def both(values: Values) -> Any:
        given = latent.given(values)
        logs = np.broadcast_to(given.row_dispersions, len(latent.model.rows))
        return np.concatenate([given.etas[0][at], logs[at]])

    if not len(at):
        return np.zeros((5, 0))
    values, jacobian = latent.jacobian(both, found.state.point)
    first, second = jacobian[: len(at)], jacobian[len(at) :]
    variances = [found.variances(each) for each in (first, second, first + second)]
    return np.vstack([values.reshape(2, -1), *variances])
