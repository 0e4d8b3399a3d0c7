"""The result of ``fit`` for a formula model on the general engine."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import combinations
from typing import Any, NoReturn, Self, cast

import numpy as np
import pandas as pd
from numpy.random import Generator
from numpy.typing import ArrayLike
from scipy import sparse

from marglik.errors import InputError, unknown
from marglik.interface import fit_tables, structured_summary
from marglik.interface.fit_bases import FormulaFit, warned
from marglik.interface.fit_profile import Profile, normal_quantile
from marglik.interface.latent_fit import LatentFit
from marglik.interface.predicting import Predicting
from marglik.interface.report import Section
from marglik.likelihood.estimation import Settings
from marglik.likelihood.joint.estimate import calculating
from marglik.likelihood.joint.profile import JointPath
from marglik.likelihood.level_search import integration_doubts
from marglik.likelihood.levels import LevelQuadrature
from marglik.likelihood.structured import (
    conditional_variances,
    estimate_structured,
    inner_variances,
    satterthwaite,
)
from marglik.models.latent import Latent
from marglik.models.model import Model
from marglik.models.structured.formula_latent import FormulaLatent
from marglik.models.structured.levels import is_awkward
from marglik.models.structured.outcome import SerialErrors
from marglik.numerics.arrays import Floats
from marglik.prediction.structured import LatentSource

_EXPORTED = (
    "method integration converged loglik aic bic n_parameters coef se coef_table sigma dispersion "
    "dispersion_coef random_sd random_corr structure parameters on_boundary notes warnings version"
)


@dataclass(frozen=True, repr=False, eq=False)
class StructuredFit(LatentFit, FormulaFit, Predicting):
    """A fit with correlated or heavy-tailed effects, or random variances; it reads as a ``Fit``."""

    model: Model

    @classmethod
    def of(cls, model: Model, settings: Settings) -> Self:
        """Fit a model."""
        fit = cls(model, estimate_structured(model, settings))
        if fit.method == "reml" and not model.family.continuous and fit._infinite:
            raise InputError(
                f"The estimate of {', '.join(fit._infinite)} is infinite, and so is the restricted "
                "likelihood. Pool levels, or use method='ml'."
            )
        return fit

    @property
    def method(self) -> str:
        """``"ml"`` or ``"reml"``."""
        if isinstance(criterion := self.estimate.criterion, LevelQuadrature):
            return "ml" if criterion.tilt is None else "reml"
        return "reml" if set(self._latent.coefficients) & set(self._latent.random) else "ml"

    @property
    def integration(self) -> Any:
        """What was used: ``"exact"``, ``"laplace"``, ``"laplace2"`` or the number of nodes."""
        criterion = self.estimate.criterion
        return criterion.nodes if isinstance(criterion, LevelQuadrature) else super().integration

    @cached_property
    def coef(self) -> "pd.Series[float]":
        """The fixed effects, by term; infinite under separation."""
        names, values = self.model.coef_names, self.values.get("coef", ())
        return fit_tables.by_name(map(self._infinite.get, names, values), names)

    @cached_property
    def values(self) -> Mapping[str, Any]:
        """The estimate of every parameter, random or not, and of every reported quantity."""
        with calculating(self._latent):
            own = self._latent.values_at(self.estimate.state.point)
            return {**own, **self._latent.report(own)}

    @cached_property
    def covariance(self) -> pd.DataFrame:
        """The covariance of ``coef``, with each rho taken as known.

        With normal errors and effects, so are the variances. ``covariance_matrix`` takes none so.
        """
        count = len(self.coef)
        with calculating(self._latent):
            if self.integration == "exact" or self.estimate.spread is None:
                matrix = self.estimate.covariance(self._jacobian[:count], "dispersions")
            else:
                whole = self.covariance_matrix.to_numpy()
                is_rho = [
                    name.startswith(("ar1_rho", "car_rho")) for name, _ in self._entries.values()
                ]
                at = np.flatnonzero(is_rho & (whole.diagonal() > 0))
                tied = np.linalg.solve(whole[np.ix_(at, at)], whole[at, :count])
                matrix = whole[:count, :count] - whole[:count, at] @ tied
        return pd.DataFrame(matrix, self.coef.index, self.coef.index)

    @cached_property
    def parameters(self) -> pd.DataFrame:
        """The ``estimate`` and ``se`` of every parameter, by the name that ``profile`` takes."""
        table = super().parameters
        return table.assign(se=np.append(self.se, table["se"].to_numpy()[len(self.coef) :]))

    @property
    def dispersion(self) -> float:
        """The family's sigma or shape; NaN if there is no single one."""
        if self._latent.scale:
            return self._estimates[self._latent.variables[self._latent.scale].entries[0]]
        is_held = self.model.dispersion is not None and "dispersion" not in self.model.coding.sides
        return math.exp(self.model.log_held) if is_held else math.nan

    @cached_property
    def dispersion_coef(self) -> "pd.Series[float]":
        """The coefficients of the log of that dispersion, by term."""
        if scale := self._latent.scale:
            return fit_tables.by_name(np.log([self.values[scale]]), ["(Intercept)"])
        return fit_tables.by_name(self.values.get("dispersion", ()), self._latent.dispersion.names)

    @cached_property
    def random_sd(self) -> Mapping[str, "pd.Series[float]"]:
        """For each grouping factor, the standard deviation or scale of its effects by term."""
        return {
            name[3:]: fit_tables.by_name(map(self._estimates.get, own.entries), *own.axes.values())  # type: ignore[arg-type]
            for name, own in self._latent.variables.items()
            if name.startswith("sd_")
        }

    @cached_property
    def random_corr(self) -> Mapping[str, pd.DataFrame]:
        """For each grouping factor, the correlations between the effects of one level."""
        tables = {}
        for group, sds in self.random_sd.items():
            matrix = np.eye(len(sds))
            for i, j in combinations(range(len(sds)), 2):
                name = f"corr {group} {sds.index[i]},{sds.index[j]}"
                matrix[i, j] = matrix[j, i] = self._estimates.get(name, 0.0)
            tables[group] = pd.DataFrame(matrix, sds.index, sds.index)
        return tables

    @cached_property
    def random_effects(self) -> Mapping[str, pd.DataFrame]:
        """The estimated effects by level and term; those of ``ar1(t | g)`` are under ``g:t``."""
        return {
            name[6:]: pd.DataFrame(self.values[name], *self._labels(name))
            for name in self._latent.variables
            if name.startswith("ranef_")
        }

    @cached_property
    def structure(self) -> "pd.Series[float]":
        """The other parameters: each rho, degrees of freedom, and the slopes of a log sd."""
        usual = ("coef", "dispersion", self._latent.scale)
        names = [
            entry
            for entry, (name, _) in self._entries.items()
            if name not in usual and not name.startswith(("sd_", "corr_"))
        ]
        return fit_tables.by_name((self._estimates[name] for name in names), names)

    @cached_property
    def fitted(self) -> "pd.Series[float]":
        """The conditional mean (of one trial) of each row used, by its label in the table."""
        eta = self._latent.given(self._latent.values_at(self.estimate.state.point)).etas[0]
        return pd.Series(self.model.family.mean(eta), self.model.row_labels)

    @property
    def notes(self) -> tuple[str, ...]:
        """What was done to the data, and what is special about the estimates."""
        bounds = (note.replace("estimated as nan", "undefined") for note in super().notes)
        return (*self.model.notes, *bounds, *structured_summary.notes(self._latent, self.estimate))

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        """Why some estimates cannot be used as they stand."""
        with calculating(self._latent):
            return (*super().warnings, *integration_doubts(self.estimate))

    def profile(self, name: str) -> Profile:
        """The profile likelihood of one of ``parameters``. A REML fit is first redone by ML."""
        if name not in self._entries:
            raise unknown("parameter", name, self._entries)
        path = JointPath(self._by_ml.estimate, name, self._entries[name], self._range(name))
        if self._entries[name][0] == self._latent.scale:
            path.least = 0.0  # Beside a field, a sigma stops just short of that.
        return Profile(path)

    def effect_intervals(self, group: str, level: float = 0.95) -> pd.DataFrame:
        """A grouping factor's effects with their errors, by level and term; as in ``Fit``."""
        if group not in self.random_effects:
            raise unknown("grouping factor", group, self.random_effects)
        name, size = f"ranef_{group}", normal_quantile(level)
        estimate, se = np.ravel(self.values[name]), self._errors(name, "dispersions")
        columns = {"estimate": estimate, "se": se}
        columns |= {"lower": estimate - size * se, "upper": estimate + size * se}
        with calculating(self._latent):
            jacobian = self.estimate.quantities[name][1]
            columns["conditional_sd"] = np.sqrt(conditional_variances(self.estimate, jacobian))
        columns["total_se"] = self._errors(name, "nothing")
        return pd.DataFrame(columns, self._index(name).set_names(["level", "term"]))

    def residuals(self, kind: str = "pearson") -> "pd.Series[float]":
        """Those given the estimated effects: ``"response"`` or ``"pearson"``.

        With ``residual_correlation``, ``"normalized"`` gives the independent innovations.
        """
        latent, (y, trials, *_) = self._latent, self.model.response
        kinds = ["response", "pearson", *["normalized"] * isinstance(latent.outcome, SerialErrors)]
        if kind not in kinds:
            raise unknown("kind of residual for this model,", kind, kinds)
        given, family = latent.given(latent.values_at(self.estimate.state.point)), self.model.family
        found = y - trials * family.mean(given.etas[0])
        if kind == "pearson":
            found /= np.sqrt(family.variance(given.etas[0], trials, given.row_dispersions))
        elif isinstance(latent.outcome, SerialErrors) and kind == "normalized":
            found = latent.outcome.innovations(given)
        else:
            found /= trials
        return pd.Series(found, self.model.row_labels)

    def _unavailable(self, *_: Any, **__: Any) -> NoReturn:
        """Not available for this model."""
        raise InputError(
            "This is only for fits with independent rows and plain random effects. Here, use "
            "confint, predict, simulate with refit, or sample."
        )

    sandwich = bootstrap = draw_parameters = check_overdispersion = _unavailable

    @warned
    def refit(self, y: ArrayLike) -> Self:
        """The same fit to another response, given as in ``Model.with_response``."""
        return self.of(self.model.with_response(y), self._settings)

    def redone(self, settings: Settings) -> Self:
        """The fit of the same model by another criterion."""
        return self.of(self.model, settings)

    def to_dict(self) -> dict[str, Any]:
        """The estimates and summaries by their names, as JSON can hold them."""
        return self._exported(_EXPORTED)

    def sections(self) -> list[Section]:
        return structured_summary.sections(self)

    @property
    def _latent(self) -> FormulaLatent:
        return cast(FormulaLatent, self.estimate.model)

    @cached_property
    def _by_ml(self) -> Self:
        return (
            self
            if self.method == "ml"
            else self.of(self.model, replace(self._settings, method="ml"))
        )

    @property
    def _settings(self) -> Settings:
        rule = self.integration
        is_chosen = isinstance(rule, int) and any(map(is_awkward, self._latent.effects))
        return Settings(self.method, "auto" if is_chosen or rule == "exact" else rule)  # type: ignore[arg-type]

    @cached_property
    def _entries(self) -> dict[str, tuple[str, int]]:
        return self._latent.parameter_places

    @cached_property
    def _jacobian(self) -> Any:
        if type(self._latent) is not FormulaLatent or self.model.outcome:
            return super()._jacobian
        with calculating(self._latent):
            return self._latent.parameter_slopes(self.estimate.state.point)

    @cached_property
    def _estimates(self) -> dict[str, float]:
        found = {e: float(np.ravel(self.values[name])[j]) for e, (name, j) in self._entries.items()}
        return found | self._bounds_reached

    @cached_property
    def _bounds_reached(self) -> dict[str, float]:
        """The parameters that reach a limit as the coordinates on a boundary run on."""
        flat, point = np.flatnonzero(self.estimate.on_boundary), self.estimate.state.point.copy()
        if not len(flat):
            return {}
        latent, found = self._latent, {}
        entries = latent.entries(point)
        is_upper = point[flat] > latent.point_of(latent.layout.start)[flat]
        entries[flat] = np.where(is_upper, latent.layout.upper[flat], latent.layout.lower[flat])
        with np.errstate(all="ignore"):
            limits = latent.report({n: v[0] for n, v in latent.layout.split(entries[None]).items()})
        for entry, (name, j) in self._entries.items():
            limit, own = float(np.ravel(limits[name])[j]), latent.own_coordinate(entry)
            if name.startswith("corr_") and (math.isnan(limit) or abs(limit) > 1 - 1e-12):
                found[entry] = float(np.rint(limit))
            elif own in flat or (name.startswith("sd_") and limit == 0):
                is_low = name == latent.scale and math.isfinite(limit)
                found[entry] = 0.0 if is_low else round(limit, 7) if "rho" in name else limit
        for effects in latent.effects:  # With no variance, nothing shows a term's other parameters.
            own_sds = latent.variables[f"sd_{effects.group}"].entries
            if all(found.get(entry) == 0 for entry in own_sds):
                found |= {n: math.nan for n in (effects.rho, effects.df) if n in self._entries}
        return found

    def _labels(self, name: str) -> tuple[pd.Index, pd.Index]:
        levels, terms = self._latent.variables[name].axes.values()
        return pd.Index(levels), pd.Index(terms)

    @cached_property
    def _by_laplace(self) -> Self:
        return self.redone(replace(self._settings, method="reml", integration="laplace"))

    def _degrees_of_freedom(self, contrasts: Floats) -> Floats:
        """Where the coefficients are outer parameters, those of Laplace's REML fit serve."""
        is_outer = not {*self._latent.profiled, *self._latent.random} & {"coef"}
        if is_outer and self.model.family.is_normal and "coef" in self.values:
            return self._by_laplace._degrees_of_freedom(contrasts)
        with calculating(self._latent):
            forms = sparse.csr_array(contrasts) @ self._jacobian[: len(self.coef)]
            variances = partial(inner_variances, self.estimate, jacobian=forms)
            return satterthwaite(self.estimate, variances, len(contrasts))

    @cached_property
    def _latent_source(self) -> LatentSource:
        return LatentSource(
            self._latent, self.estimate.state.point[None], self.estimate, errors=self._errors_of
        )

    def _errors_of(self, contrasts: Floats) -> tuple[Floats, Floats]:
        variances = np.einsum("ij,ij->i", contrasts @ self.covariance.to_numpy(), contrasts)
        return np.sqrt(variances), self._degrees_of_freedom(contrasts)

    @property
    def _source(self) -> NoReturn:
        self._unavailable()

    def _range(self, entry: str) -> tuple[float, float] | None:
        kind = self._entries.get(entry, ("",))[0].partition("_")[0]
        return {"sd": (0.0, math.inf), "corr": (-1.0, 1.0)}.get(kind)

    def _simulator(self) -> Callable[[Generator], Latent]:
        values = self._latent.values_at(self.estimate.state.point)
        return partial(_simulated, self._latent, values)


def _simulated(latent: FormulaLatent, values: dict[str, Floats], rng: Generator) -> Latent:
    return latent.changed(model=latent.model.with_response(latent.simulated(values, rng)))
