"""The result of ``fit`` for a model whose effects take a few values."""

import copy
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from marglik.errors import EstimationError, InputError, unknown
from marglik.interface import fit_tables
from marglik.interface.fit_bases import FormulaFit, warned
from marglik.interface.fit_profile import normal_quantile
from marglik.interface.fit_results import Fit
from marglik.interface.fit_summary import number
from marglik.interface.predicting import Predicting
from marglik.interface.report import VERSION, Section, warning_lines
from marglik.likelihood.estimation import Settings, estimate
from marglik.likelihood.mass_points.estimate import (
    MassEstimate,
    Named,
    bic,
    estimate_mass_points,
    parameter_count,
)
from marglik.likelihood.mass_points.search import MAX_POINTS
from marglik.models.model import Model
from marglik.models.separation import separating_names
from marglik.numerics.arrays import Floats
from marglik.prediction.mass_points import MassSource, normal_limits

_EXPORTED = (
    "method converged loglik aic bic n_parameters coef se coef_table sigma dispersion "
    "dispersion_coef random_sd mass_points by_size notes warnings version"
)
# A coefficient whose error moves the predictor by more than this has run off.
_LOOSE = 30.0


@dataclass(frozen=True, repr=False, eq=False)
class MassPointFit(FormulaFit, Predicting):
    """The maximum likelihood fit of the coefficients together with the effects' distribution.

    If the number of points was given, errors take it as true. If it was chosen, they are widened
    to allow for effects that are continuous.

    Examples
    --------
    >>> import marglik as ml
    >>> data, law = ml.datasets.load("sleepstudy"), "mass_points(3)"
    >>> fit = ml.fit(ml.Model("reaction ~ days + (1 | subject)", data, random_distribution=law))
    >>> fit.mass_points["probability"].round(2).tolist()
    [0.17, 0.67, 0.17]
    """

    model: Model
    estimate: MassEstimate
    version: str = VERSION
    method = "ml"

    @classmethod
    def of(cls, model: Model, settings: Settings) -> Self:
        """Fit a model."""
        if settings != Settings("ml"):
            raise InputError(
                "Mass points are fitted by exact maximum likelihood; drop the options."
            )
        return cls(model, estimate_mass_points(model))

    @property
    def converged(self) -> bool:
        """Whether the search ended at a maximum."""
        return self.estimate.chosen.converged

    @property
    def loglik(self) -> float:
        """With every constant."""
        return self.estimate.chosen.loglik

    @property
    def n_parameters(self) -> int:
        """The coefficients, the dispersion, and the points with their probabilities."""
        return parameter_count(self.estimate.points)

    @property
    def bic(self) -> float:
        """-2 loglik + n_parameters × log(groups)."""
        return bic(self.estimate.mixture, self.estimate.chosen)

    @cached_property
    def coef(self) -> "pd.Series[float]":
        """The fixed effects by term; they include the mean of the effects."""
        return fit_tables.by_name(self._named.coef, self.model.coef_names)

    @cached_property
    def covariance(self) -> pd.DataFrame:
        """The covariance of ``coef``."""
        changes = self._uncertainty.changes(lambda named: named.coef)
        return pd.DataFrame(changes.T @ changes, self.coef.index, self.coef.index)

    @cached_property
    def coef_table(self) -> pd.DataFrame:
        """``estimate``, ``se``, ``statistic`` and two-sided normal ``p_value``, by term."""
        return super().coef_table.drop(columns="df")

    @cached_property
    def dispersion_coef(self) -> "pd.Series[float]":
        """The coefficients of the log of the family's sigma or shape, by term."""
        values, design = self._named.dispersion, self.model.dispersion
        return fit_tables.by_name(values, design.names if design else ["(Intercept)"] * len(values))

    @property
    def dispersion(self) -> float:
        """The family's sigma or shape; NaN if there is no single one."""
        if self.model.dispersion is None and len(self._named.dispersion):
            return math.exp(self._named.dispersion[0])
        is_held = self.model.dispersion is not None and "dispersion" not in self.model.coding.sides
        return math.exp(self.model.log_held) if is_held else math.nan

    @cached_property
    def mass_points(self) -> pd.DataFrame:
        """Each point's effects and ``probability``; and their errors, as ``se <name>``."""

        def table(named: Named) -> Floats:
            return np.column_stack([named.effects, named.shares])

        names, values, errors = self._term.names, table(self._named), self.estimate.errors(table)
        errors[self.estimate.ran_off, :-1] = math.nan
        if len(names) == 1:
            values[self.estimate.ran_off, 0] *= math.inf
        columns = [f"{prefix}{name}" for prefix in ("", "se ") for name in (*names, "probability")]
        return pd.DataFrame(np.hstack([values, errors]), self._numbers, columns)

    @cached_property
    def memberships(self) -> pd.DataFrame:
        """Each level's probability of each point, given its data."""
        return pd.DataFrame(self.estimate.chances, self._term.grouping.labels, self._numbers)

    @cached_property
    def by_size(self) -> pd.DataFrame:
        """``loglik``, ``aic`` and ``bic`` of the best fit with each number of points."""
        mixture, best = self.estimate.mixture, self.estimate.best
        rows = [
            (b.loglik, 2 * (parameter_count(b.points) - b.loglik), bic(mixture, b)) for b in best
        ]
        return pd.DataFrame(
            rows, pd.RangeIndex(1, len(best) + 1, name="points"), ["loglik", "aic", "bic"]
        )

    @cached_property
    def random_sd(self) -> Mapping[str, "pd.Series[float]"]:
        """For the grouping factor, the standard deviation of its finite points by term."""
        sds = self._moments((self._named.shares * ~self.estimate.ran_off)[None])[1][0]
        return {self._term.group: fit_tables.by_name(sds, self._term.names)}

    @cached_property
    def random_effects(self) -> Mapping[str, pd.DataFrame]:
        """Each level's mean effect given its data, by level and term."""
        means, term = self._moments(self.estimate.chances)[0], self._term
        return {term.group: pd.DataFrame(means, term.grouping.labels, list(term.names))}

    def effect_intervals(self, group: str, level: float = 0.95) -> pd.DataFrame:
        """By level and term: those means, with errors that count the points' own."""
        if group != self._term.group:
            raise unknown("grouping factor", group, [self._term.group])
        normal_quantile(level)
        chances, errors = self.estimate.chances, self.estimate.errors(lambda named: named.effects)
        (means, sds), shape = self._moments(chances), (len(errors), -1)
        parts = np.broadcast_arrays(
            self._named.effects[:, None], errors[:, None], chances.T[:, :, None]
        )
        effects, own, weights = (part.reshape(shape) for part in parts)
        lower, upper = normal_limits(effects, own, weights, level)
        columns = {"estimate": means, "se": np.sqrt(sds**2 + chances @ errors**2)}
        columns |= {"lower": lower, "upper": upper}
        axes = [self._term.grouping.labels, self._term.names]
        index = pd.MultiIndex.from_product(axes, names=["level", "term"])
        return pd.DataFrame({name: values.ravel() for name, values in columns.items()}, index)

    @warned
    def refit(self, y: ArrayLike) -> Self:
        """The same fit to another response, given as in ``Model.with_response``."""
        return self.of(self.model.with_response(y), Settings("ml"))

    @property
    def notes(self) -> tuple[str, ...]:
        """What was done to the data, and what is special about the estimates."""
        law, size, found = self._term.distribution, len(self._numbers), list(self.model.notes)
        if law.count and size < law.count:
            found.append(f"The likelihood is greatest with {size} point(s), so there are no more.")
        if not law.count and size == MAX_POINTS:
            found.append(f"The search stopped at {size} points, which is the limit.")
        if self.estimate.ran_off.any():
            found.append(
                f"Point(s) {', '.join(map(str, self._numbers[self.estimate.ran_off]))} lie at "
                "infinity, as for groups whose responses are all alike. The coefficients and "
                "random_sd are those of the other points."
            )
        wider = self._widened.errors(lambda named: named.coef)
        if len(loose := self.coef.index[wider > 1.5 * self._own_se]):
            names = ", ".join(loose)
            found.append(
                f"The errors of {names} hold only if there are just {size} point(s). Leave out the "
                "number for errors that allow for continuous effects."
                if law.count
                else f"The errors of {names} are widened to allow for continuous effects."
            )
        if len(self.estimate.axes[1]) and not self._separated:
            found.append("Other points fit as well, so what depends on the choice has no error.")
        return tuple(found)

    @property
    def warnings(self) -> tuple[str, ...]:
        """Why some estimates cannot be used as they stand."""
        found = ["The search stopped short of a maximum; use fewer points."] * (not self.converged)
        if self._separated:
            found.append(f"The data are separated, so {', '.join(self._separated)} is infinite.")
        elif self.estimate.ran_off.all() or (self._own_se * self._sizes > _LOOSE).any():
            found.append("The points separate the data, so some coefficients ran off; use fewer.")
        return tuple(found)

    def to_dict(self) -> dict[str, Any]:
        """The estimates and summaries by their names, as JSON can hold them."""
        return self._exported(_EXPORTED)

    def sections(self) -> list[Section]:
        model, term = self.model, self._term
        heading = {"Formula": model.formula, "Family": str(model.family)}
        heading |= {"Fit by": f"ML, with {len(self._numbers)} mass point(s)"}
        heading |= {
            "Rows": f"{len(model.rows):,}",
            "Groups": f"{term.group}, {len(term.grouping):,}",
        }
        if not math.isnan(self.dispersion):
            heading[str(model.family.dispersion).capitalize()] = number(self.dispersion)
        tables = [
            self.by_size.map("{:.2f}".format).set_axis(["logLik", "AIC", "BIC"], axis=1),
            self.mass_points.map(number),
            self.coef_table.map(number).rename_axis("Fixed effects"),
        ]
        tables[2].columns = pd.Index(["Estimate", "Std. Error", "z", "p"])
        if model.dispersion is not None and model.dispersion.names:
            tables.append(
                self.dispersion_coef.map(number).to_frame("Estimate").rename_axis("Dispersion")
            )
        return [
            heading,
            *tables,
            "\n".join([*self.notes, *warning_lines(self.warnings)]),
        ]

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InputError("A fit with mass points has Wald errors, predict and simulate; not this.")

    profile = confint = sandwich = wald = influence = bootstrap = residuals = _refuse
    _source = property(_refuse)

    @property
    def _latent_source(self) -> Any:
        return MassSource(self._uncertainty)

    @cached_property
    def _own_se(self) -> Floats:
        return self.estimate.errors(lambda named: named.coef)

    @cached_property
    def _widened(self) -> MassEstimate:
        """By the fit with normal effects, if that has errors."""
        twin = copy.copy(self.model)
        twin.random = (self._term.plain(),)
        with suppress(InputError, EstimationError, np.linalg.LinAlgError):
            normal = Fit(twin, estimate(twin, Settings("ml")))
            if len(self.coef) and np.isfinite(covariance := normal.covariance.to_numpy()).all():
                return self.estimate.widened(np.asarray(normal.coef, float), covariance)
        return self.estimate

    @property
    def _uncertainty(self) -> MassEstimate:
        return self.estimate if self._term.distribution.count else self._widened

    @cached_property
    def _named(self) -> Named:
        return self.estimate.named(self.estimate.points)

    @property
    def _term(self) -> Any:
        return self.estimate.mixture.term

    @property
    def _numbers(self) -> pd.Index:
        return pd.RangeIndex(1, len(self.estimate.points.logits) + 1, name="point")

    @property
    def _sizes(self) -> Floats:
        """How far each coefficient moves η, in its rough spread."""
        return self.model.design.matrix.std(axis=0) / self.estimate.mixture.unit

    @cached_property
    def _separated(self) -> list[str]:
        return separating_names(self.model, np.eye(len(self.model.coef_names)))

    def _moments(self, weights: Floats) -> tuple[Floats, Floats]:
        """The mean and standard deviation of the effects under each row of weights."""
        effects, weights = (
            self._named.effects,
            weights / (weights.sum(axis=1, keepdims=True) + 1e-300),
        )
        means = weights @ effects
        return means, np.sqrt(np.einsum("gk,gkj->gj", weights, (effects - means[:, None]) ** 2))
