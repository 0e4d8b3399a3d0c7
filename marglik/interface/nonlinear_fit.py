"""The result of ``fit`` for a nonlinear regression."""

import math
from collections.abc import Iterable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse, special

from marglik.errors import InputError, unknown
from marglik.interface import nonlinear_plots
from marglik.interface.fit_bases import warned
from marglik.interface.fit_profile import Profile, normal_quantile
from marglik.interface.fit_summary import number
from marglik.interface.latent_fit import LatentFit
from marglik.interface.report import Section, jsonable, warning_lines
from marglik.likelihood.higher import nonlinear
from marglik.likelihood.higher.curves import other_starts
from marglik.likelihood.higher.nonlinear import NonlinearPath, NonlinearSurface
from marglik.likelihood.joint.estimate import calculating, estimate_joint
from marglik.models.nonlinear import NonlinearModel
from marglik.numerics.arrays import Floats
from marglik.prediction.simulation import check_size
from marglik.samplers.runner import Runner, whole_number

_INTERVALS = (None, "confidence", "prediction")
_RESIDUALS = ("response", "pearson", "studentized")
# A curve that leaves this share of the response's variance may be on the wrong hill. It gives way
# to a maximum whose log likelihood is clearly higher.
_WEAK, _CLEARLY_HIGHER = 0.3, 2.0


@dataclass(frozen=True, repr=False, eq=False)
class NonlinearFit(LatentFit):
    """A nonlinear regression fitted by ML, or by REML with the mean's parameters integrated out."""

    model: NonlinearModel

    @property
    def method(self) -> str:
        """``"ml"`` or ``"reml"``."""
        return "reml" if self._latent.random else "ml"

    @property
    def coef(self) -> "pd.Series[float]":
        """The parameters of the mean."""
        return self.parameters["estimate"][list(self.model.coefficients)].rename(None)

    @property
    def se(self) -> "pd.Series[float]":
        """Their standard errors, from the observed information."""
        return self.parameters["se"][list(self.model.coefficients)].rename(None)

    @property
    def sigma(self) -> float:
        """The errors' standard deviation; NaN if it differs between rows."""
        sd = self._moments[1]
        return float(sd[0]) if (sd == sd[0]).all() else math.nan

    @property
    def bic(self) -> float:
        """-2 loglik + n_parameters × log(rows)."""
        return self.n_parameters * math.log(len(self.model.y)) - 2 * self.loglik

    @property
    def fitted(self) -> "pd.Series[float]":
        """The mean of each row used, by its label in the table."""
        return pd.Series(self._moments[0], self.model.row_labels)

    @property
    def notes(self) -> tuple[str, ...]:
        """What was done to the data, and what is special about the estimates."""
        notes, count = [*self.model.notes, *super().notes], len(self.model.y)
        squares = float((self.residuals("pearson") ** 2).sum())
        df = max(count - len(self.coef), 1)
        if abs(squares - count) > 0.01 * count and not 1e-3 < special.chdtr(df, squares) < 1 - 1e-3:
            notes.append(
                f"The residuals' mean square is {squares / df:.3g} times the model's variance. If "
                "its overall size is not known, multiply it by sigma^2."
            )
        return tuple(notes)

    @property
    def warnings(self) -> tuple[str, ...]:
        """Why some estimates cannot be used as they stand."""
        if not self._infinite:
            return super().warnings
        return (
            f"The likelihood is flat, or keeps rising, along {', '.join(self._infinite)}: the data "
            "cannot tell some parameters apart, or one runs off. Simplify the model, or try other "
            "starts.",
        )

    def residuals(self, kind: str = "pearson") -> "pd.Series[float]":
        """``"response"``; ``"pearson"``, over the standard deviation; or ``"studentized"``."""
        if kind not in _RESIDUALS:
            raise unknown("kind of residual", kind, _RESIDUALS)
        if kind == "studentized":
            return self.influence()[kind].rename(None)
        mean, sd = self._moments
        return pd.Series(
            (self.model.y - mean) / (sd if kind == "pearson" else 1), self.model.row_labels
        )

    def influence(self) -> pd.DataFrame:
        """Each row's leverage and influence.

        Returns
        -------
        pandas.DataFrame
            ``fitted``; the standardised ``residual``, and that over √(1 - leverage) as
            ``studentized``; ``leverage``, from the weighted tangent plane of the mean;
            ``generalized_leverage``, the rate at which the ML fitted value follows its response;
            ``cook``, Cook's distance for the mean's parameters; and ``displacement``, twice the log
            likelihood that all the estimates would lose without the row, by one scoring step.
        """
        with calculating(self.model):
            columns = nonlinear.influence(self._surface, self.estimate.state.point)
            if self.method == "reml":
                by_ml = self._by_ml.influence()
                columns["generalized_leverage"] = by_ml["generalized_leverage"].to_numpy()
        return pd.DataFrame(columns, self.model.row_labels)

    def predict(
        self, data: Any = None, *, interval: str | None = "confidence", level: float = 0.95
    ) -> pd.DataFrame:
        """The mean of each row of ``data``, or of those fitted: ``estimate``, ``se`` and limits.

        The ``interval`` is for the mean (``"confidence"``), for a new response (``"prediction"``),
        or None. It is from the delta method and Student's t, and exact if the mean is linear and
        the variance known but for a factor.
        """
        model, point = self.model, self.estimate.state.point
        normal_quantile(level)
        if interval not in _INTERVALS:
            raise unknown("interval", interval, filter(None, _INTERVALS))
        is_new = interval == "prediction"
        rows, index, complete = (
            (None, model.row_labels, slice(None)) if data is None else model.read(data, is_new)
        )
        with calculating(model):
            curve = model.mean(nonlinear.traced_values(model), rows)
            mean, slopes = nonlinear.RowFunction(curve, model.size)(point[None])
            columns = {"estimate": mean[0]}
            if interval:
                variance = self.estimate.variances(sparse.csr_array(slopes[0].T))
                if is_new:
                    spread = model.moments(self.values, rows)[1]
                    variance = variance + np.where(spread >= 0, spread, math.nan)
                df = len(model.y) - len(model.coefficients) if self._has_spread else math.inf
                is_biased = self.method == "ml" and self._has_spread
                se = np.sqrt(variance * (len(model.y) / df if is_biased else 1.0))
                reach = special.stdtrit(df, (1 + level) / 2) * se
                columns |= {"se": se, "lower": mean[0] - reach, "upper": mean[0] + reach}
        table = np.full((len(index), len(columns)), math.nan)
        table[complete] = np.column_stack(list(columns.values()))
        return pd.DataFrame(table, index, list(columns))

    def simulate(
        self,
        simulations: int = 1,
        *,
        seed: int | None = None,
        workers: int | None = None,
        executor: Executor | None = None,
    ) -> Floats:
        """New responses at the estimates, as (simulation, row)."""
        count, (mean, sd) = whole_number("simulations", simulations, 1), self._moments
        check_size(count, len(mean))
        with Runner(seed, workers, executor) as runner:
            return mean + sd * runner.generator().standard_normal((count, len(mean)))

    @warned
    def refit(self, y: ArrayLike) -> "NonlinearFit":
        """The same fit to another response, such as a row of what ``simulate`` returns."""
        return _fitted(self.model.with_response(y), self.method, self.estimate.state.point)

    def profile(self, name: str) -> Profile:
        """The profile likelihood of one of ``parameters``. A REML fit is first redone by ML."""
        source = self._by_ml
        if name in self.model.spans and source._is_regular:
            with calculating(self.model):
                return Profile(NonlinearPath(source._surface, name))
        profile = LatentFit.profile(source, name)
        profile._path.first_order = "the likelihood has no regular maximum inside the bounds"
        profile._path.is_irregular = True
        return profile

    def plot_profiles(self, names: Iterable[str] | None = None, level: float = 0.95) -> Any:
        """The matrix of profile and contour plots, as a matplotlib figure.

        The diagonal has each parameter's pivots. Below it are each pair's likelihood regions of
        half this level and of this level, Wald's ellipse, and the two profile traces; above it, the
        same on the scale of r, where a regular pair has ellipses.
        """
        chosen = list(
            self.model.spans if names is None else [names] if isinstance(names, str) else names
        )
        profiles = [self.profile(name) for name in dict.fromkeys(chosen)]
        if not (profiles and self._by_ml._is_regular):
            raise InputError("This needs some parameters, and a regular maximum inside the bounds.")
        return nonlinear_plots.profile_matrix(profiles, level)

    def plot_influence(self) -> Any:
        """Residuals, leverage and influence, as a matplotlib figure."""
        return nonlinear_plots.influence_panels(self.influence(), len(self.coef))

    def to_dict(self) -> dict[str, Any]:
        about = {"formula": self.model.formula, "variance": self.model.variance}
        own = {name: getattr(self, name) for name in ("method", "coef", "se", "sigma", "bic")}
        return jsonable(about | {"rows": len(self.model.y)} | own) | super().to_dict()

    def sections(self) -> list[Section]:
        heading = {"Formula": self.model.formula, "Variance": self.model.variance}
        heading |= {"Fit by": self.method.upper(), "Rows": f"{len(self.model.y):,}"}
        values = {"logLik": self.loglik, "AIC": self.aic, "BIC": self.bic}
        criteria = pd.DataFrame({name: f"{value:.2f}" for name, value in values.items()}, [""])
        table = self.parameters.map(number).set_axis(["Estimate", "Std. Error"], axis=1)
        notes = [*self.notes, *warning_lines(self.warnings)]
        return [heading, criteria, table.rename_axis("Parameters"), "\n".join(notes)]

    @cached_property
    def _infinite(self) -> dict[str, float]:
        """Along a ridge, as in a × b, there is no side to run off to."""
        return dict.fromkeys(super()._infinite, math.nan)

    @property
    def _has_spread(self) -> bool:
        return len(self.model.coefficients) < self.model.size

    @cached_property
    def _moments(self) -> tuple[Floats, Floats]:
        values = self.model.entries(self.estimate.state.point)
        mean, variance = self.model.moments(dict(zip(self.model.spans, values, strict=True)))
        return np.array(mean, float), np.sqrt(variance)

    @cached_property
    def _surface(self) -> NonlinearSurface:
        return NonlinearSurface(self.model, self.estimate.state.point)

    @cached_property
    def _is_regular(self) -> bool:
        with calculating(self.model):
            has_errors = not self.warnings
            return has_errors and not self.on_boundary and self._surface.top.is_regular

    @cached_property
    def _refitted(self) -> "NonlinearFit":
        return _fitted(self.model, "ml", self.estimate.state.point)

    @property
    def _by_ml(self) -> "NonlinearFit":
        return self if self.method == "ml" else self._refitted


def fit_nonlinear(
    model: NonlinearModel,
    method: str | None,
    integration: object,
    overdispersion: object,
    coef_from: object,
) -> NonlinearFit:
    """The default is ML, since REML depends on how the mean is written."""
    if (chosen := str(method or "ml").lower()) not in ("ml", "reml"):
        raise unknown("method", method, ("ml", "reml"))
    if integration not in ("auto", "laplace") or (overdispersion, coef_from) != (None, "joint"):
        raise InputError(
            "A nonlinear regression is fitted with method alone; remove the other options."
        )
    return _fitted(model, chosen, None)


def _fitted(model: NonlinearModel, method: str, start: Floats | None) -> NonlinearFit:
    """REML starts from the ML fit, where the mean's parameters have a mode to integrate about."""
    found = _climbed(model, start)
    with calculating(model):
        if start is None and (found.warnings or found.on_boundary):
            found = _best_of_other_starts(found, 1e-2)
        elif start is None and np.mean((model.y - found._moments[0]) ** 2) > _WEAK * model.y.var():
            found = _best_of_other_starts(found, _CLEARLY_HIGHER)
        if method == "ml":
            return found
        if found._infinite or found.estimate.spread is None:
            raise InputError(
                "The data cannot tell some parameters apart, so REML has no integral over them. "
                "Simplify the model, or try other starts."
            )
    return NonlinearFit(model, estimate_joint(model.restricted(), start=found.estimate.state.point))


def _climbed(model: NonlinearModel, start: Floats | None) -> NonlinearFit:
    found = NonlinearFit(model, estimate_joint(model, start=start))
    with calculating(model):
        mean, sd = found._moments
        if found._has_spread and sd.min() <= 1e-11 * np.abs(mean).max():
            raise InputError(
                f"The variance of row {model.rows[sd.argmin()] + 1} shrinks to zero, so the "
                "likelihood has no maximum. Check that the mean does not fit exactly, and "
                "simplify the variance."
            )
        surface = found._surface
        found = NonlinearFit(model, nonlinear.with_exact_information(found.estimate, surface))
    vars(found)["_surface"] = surface
    return found


def _best_of_other_starts(stuck: NonlinearFit, margin: float) -> NonlinearFit:
    """A poor start ends on a plateau or a low hill. Only a regular maximum takes its place."""
    model, best, record = stuck.model, stuck, stuck.loglik + margin
    for start in other_starts(stuck._surface):
        with suppress(InputError):
            found = _climbed(model, start)
            # Of mirror images, as ±c in c², the one with the signs of the user's start.
            flips = model.entries(found.estimate.state.point) * model.layout.start < 0
            if (score := found.loglik - 1e-4 * flips.sum()) > record and found._is_regular:
                best, record = found, score
    return best
