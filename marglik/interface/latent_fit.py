"""The result of ``fit`` on the general engine."""

import math
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator

from marglik.checks.laplace import joint_score_test
from marglik.errors import InputError, unknown
from marglik.interface.fit_bases import Profiled, warned
from marglik.interface.fit_profile import Profile, normal_quantile
from marglik.interface.fit_summary import number
from marglik.interface.report import VERSION, Section, jsonable, warning_lines
from marglik.interface.simulated_tests import LaplaceCheck
from marglik.likelihood.joint.estimate import JointEstimate, Known, calculating, estimate_joint
from marglik.likelihood.joint.profile import JointPath
from marglik.models.custom import bounded, entry_names
from marglik.models.latent import Latent, Values
from marglik.models.own_latent import LatentModel
from marglik.numerics.arrays import Floats
from marglik.numerics.tracing.terms import rows_of, stacked
from marglik.samplers.runner import Runner, whole_number

_RULES = {"exact": "exact", "laplace": "Laplace", "laplace2": "second-order Laplace"}
_MOST_SHOWN = 12


@dataclass(frozen=True, repr=False, eq=False)
class LatentFit(Profiled):
    """The maximum of a model's likelihood, with its random parameters integrated out.

    Attributes
    ----------
    model
        The model that was fitted.
    estimate
        The fit in the engine's own coordinates.
    """

    model: Any
    estimate: JointEstimate
    version: str = VERSION

    @property
    def integration(self) -> str:
        """``"exact"``, ``"laplace"`` or ``"laplace2"``."""
        return self.estimate.integration

    @property
    def converged(self) -> bool:
        """Whether the search ended at a maximum."""
        return self.estimate.summit.converged

    @property
    def loglik(self) -> float:
        """The maximised criterion, with every constant."""
        return self.estimate.state.value

    @property
    def n_parameters(self) -> int:
        """The number of entries in ``parameters``."""
        return len(self._entries)

    @cached_property
    def values(self) -> Mapping[str, Any]:
        """The estimate of every parameter, random or not, and of every reported quantity."""
        with calculating(self._latent):
            return {name: value[()] for name, (value, _) in self.estimate.quantities.items()}

    @cached_property
    def parameters(self) -> pd.DataFrame:
        """The ``estimate`` and ``se`` of each entry that is not random, as ``profile`` names it."""
        values = [np.ravel(self.values[name])[j] for name, j in self._entries.values()]
        columns = {"estimate": values, "se": np.sqrt(np.diag(self.covariance_matrix))}
        table = pd.DataFrame(columns, self.covariance_matrix.index, dtype=float)
        for name, bound in (self._bounds_reached | self._infinite).items():
            table.loc[name] = bound, math.nan
        return table

    @cached_property
    def covariance_matrix(self) -> pd.DataFrame:
        """The covariance of ``parameters``."""
        names = pd.Index(list(self._entries))
        with calculating(self._latent):
            return pd.DataFrame(self.estimate.covariance(self._jacobian), names, names)

    def table(self, name: str, level: float = 0.95) -> pd.DataFrame:
        """Each entry of a parameter, random or not, or of a reported quantity.

        ``se`` allows for estimating the parameters, and ``conditional_sd`` takes them as known.
        ``lower`` and ``upper`` are Wald's limits, formed on a bounded parameter's log or logit.
        """
        if name not in self.values:
            raise unknown("parameter or reported quantity", name, self.values)
        latent, size, value = self._latent, normal_quantile(level), self.values[name]
        se, within = self._errors(name, "nothing"), self._errors(name, "parameters")
        sides = size * np.array([[-1.0], [1.0]])
        ends = np.ravel(value) + sides * se
        if name in latent.spans and name not in latent.bases:
            at = latent.spans[name]
            point, limits = (
                self.estimate.state.point[at],
                (latent.layout.lower[at], latent.layout.upper[at]),
            )
            ends = bounded(point + sides * se / np.exp(bounded(point, *limits)[1]), *limits)[0]
        columns = {"estimate": np.ravel(value), "se": se, "conditional_sd": within}
        return pd.DataFrame(columns | {"lower": ends[0], "upper": ends[1]}, self._index(name))

    def profile(self, name: str) -> Profile:
        """The profile likelihood of one of ``parameters``, of an effect such as ``u[3]``, or of a
        reported function of the parameters."""
        entries = self._entries
        if name not in entries and (array := str(name).partition("[")[0]) in self.values:
            names = entry_names(array, np.shape(self.values[array]))
            entries = {entry: (array, j) for j, entry in enumerate(names)}
        if name not in entries:
            raise unknown("parameter", name, entries)
        return Profile(JointPath(self.estimate, name, entries[name], self._range(name)))

    @property
    def on_boundary(self) -> bool:
        """Whether a parameter has run to a bound."""
        return bool(self.estimate.on_boundary.any())

    @property
    def notes(self) -> tuple[str, ...]:
        """What is special about the estimates."""
        return tuple(
            f"Boundary fit: {name} is estimated as {bound:g}."
            for name, bound in self._bounds_reached.items()
        )

    @property
    def warnings(self) -> tuple[str, ...]:
        """Why some estimates cannot be used as they stand."""
        if self._infinite:
            return (
                f"The likelihood keeps rising along {', '.join(self._infinite)}, as under "
                "separation, so there is no finite estimate. Pool levels or simplify the model; or "
                "use sample or bayes_factor, whose priors keep it finite.",
            )
        if not self.converged:
            return ("The search stopped short of a maximum; give starts, or simplify the model.",)
        with calculating(self._latent):
            if self.estimate.spread is None:
                return ("The data cannot tell some parameters apart, so they have no errors.",)
        return ()

    def check_laplace(
        self,
        simulations: int = 1000,
        *,
        seed: int | None = None,
        workers: int | None = None,
        executor: Executor | None = None,
    ) -> LaplaceCheck:
        """Test Laplace's approximation on data simulated at the estimates.

        An exact likelihood's score has mean zero there, and the mean that Laplace's has gives each
        parameter's bias to first order.
        """
        count, simulated = whole_number("simulations", simulations, 20), self._simulator()
        with Runner(seed, workers, executor) as runner:
            test = joint_score_test(self.estimate, simulated, self._jacobian, count, runner)
        table = self.parameters[["estimate"]].assign(se=test.columns["se"]).assign(**test.columns)
        failures = {"The effects had no mode": test.failed} if test.failed else {}
        exact = ("Laplace's method is exact for this model.",) * (self.integration == "exact")
        return LaplaceCheck(table, test.p_value, count, failures, exact, runner.seed)

    @warned
    def refit(self, data: Any) -> "LatentFit":
        """The fit of the model with some data replaced, as by a dict that its simulator returns."""
        model = self.model.with_data(data)
        return LatentFit(model, self._estimated(model))

    def to_dict(self) -> dict[str, Any]:
        """The estimates and summaries by their names, as JSON can hold them."""
        names = (
            "integration converged loglik aic n_parameters parameters on_boundary notes warnings"
        )
        return jsonable({name: getattr(self, name) for name in [*names.split(), "version"]})

    def sections(self) -> list[Section]:
        latent, sizes = self._latent, {name: np.size(value) for name, value in self.values.items()}
        heading = {
            "Model": latent.label,
            "Random": ", ".join(f"{name} ({sizes[name]:,})" for name in latent.random) or "none",
            "logLik": f"{self.loglik:.2f} ({_RULES[self.integration]})",
            "AIC": f"{self.aic:.2f}",
        }
        tables = [self.parameters.rename_axis("Parameters")]
        for title, names in (("Random", latent.random), ("Reported", sizes.keys() - latent.spans)):
            if short := [n for n in sizes if n in names and 0 < sizes[n] <= _MOST_SHOWN]:
                parts = [
                    self.table(n).set_axis(entry_names(n, np.shape(self.values[n]))) for n in short
                ]
                tables.append(pd.concat(parts)[["estimate", "se"]].rename_axis(title))
        cells = [t.map(number).set_axis(["Estimate", "Std. Error"], axis=1) for t in tables]
        notes = [*self.notes, *warning_lines(self.warnings)]
        return [heading, *cells, "\n".join(notes)]

    @property
    def _profiled_names(self) -> list[str]:
        return list(self._entries)

    @property
    def _latent(self) -> Latent:
        return self.estimate.model

    @cached_property
    def _entries(self) -> dict[str, tuple[str, int]]:
        """The rows of ``parameters``: each is a flat position in a parameter or reported array."""
        latent = self._latent
        return {
            entry: (name, j)
            for name, shape in latent.layout.shapes.items()
            if name not in latent.random or name in latent.coefficients
            for j, entry in enumerate(entry_names(name, shape))
        }

    @cached_property
    def _jacobian(self) -> Any:
        found = self.estimate.quantities
        rows = [rows_of(found[name][1], np.array([j])) for name, j in self._entries.values()]
        return stacked(rows).matrix(self._latent.size)

    @cached_property
    def _bounds_reached(self) -> dict[str, float]:
        latent, found = self._latent, {}
        for entry, (name, j) in self._entries.items():
            if (
                name in latent.spans
                and self.estimate.on_boundary[at := latent.spans[name].start + j]
            ):
                found[entry] = self.estimate.nearest_bound(at)
        return found

    @cached_property
    def _infinite(self) -> dict[str, float]:
        with calculating(self._latent):
            sides = (
                self.estimate.runs_off(self._jacobian)
                if len(self.estimate.runaway)
                else np.zeros(0)
            )
        return {
            name: side * math.inf for name, side in zip(self._entries, sides, strict=False) if side
        }

    def _range(self, entry: str) -> tuple[float, float] | None:
        """The range of a quantity, where it is not simply that of one bounded parameter."""
        return None

    def _errors(self, name: str, known: Known) -> Floats:
        with calculating(self._latent):
            jacobian = self.estimate.quantities[name][1]
            errors = np.sqrt(self.estimate.variances(jacobian, known))
        # What moves with a parameter on its bound has no Wald error.
        pulled = abs(jacobian) @ self.estimate.on_boundary.astype(float)
        return np.where((pulled > 0.1 * errors) & (known == "nothing"), math.nan, errors)

    def _index(self, name: str) -> pd.Index:
        shape = np.shape(self.values[name])
        axes = self._latent.axes(name) or {f"{name}_{k}": range(n) for k, n in enumerate(shape)}
        if len(axes) > 1:
            return pd.MultiIndex.from_product(list(axes.values()), names=list(axes))
        return pd.Index(next(iter(axes.values()), [name]))

    def _estimated(self, latent: Latent) -> JointEstimate:
        """The same fit of a model that differs in its data."""
        rule = "auto" if self.integration == "exact" else self.integration
        return estimate_joint(latent, rule, self.estimate.state.point)

    def _simulator(self) -> Callable[[Generator], Latent]:
        """What gives the model of new data, drawn with new effects."""
        if not isinstance(self.model, LatentModel):
            raise InputError("This model has no simulator, so its Laplace fit cannot be checked.")
        return partial(_simulated, self.model, {n: self.values[n] for n in self._latent.spans})


def _simulated(model: LatentModel, values: Values, rng: Generator) -> Latent:
    return model.with_data(model.simulated(values, rng))
