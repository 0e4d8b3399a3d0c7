"""``Study``: a design with chosen parameters and no response yet."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from marglik.errors import EstimationError, InputError
from marglik.interface import fitting
from marglik.interface.fit_results import Fit
from marglik.interface.null_models import shared_options
from marglik.interface.parameter_samples import Bootstrap
from marglik.interface.predicting import simulation_plan
from marglik.interface.resampling import checked_failures
from marglik.likelihood.comparison import comparable, nesting, tail_probability
from marglik.likelihood.estimation import estimate
from marglik.models.columns import Table
from marglik.models.families import find_family
from marglik.models.formula import parse_formula
from marglik.models.model import Model
from marglik.models.naming import Naming
from marglik.numerics.arrays import Floats
from marglik.prediction.bootstrap import replicate
from marglik.prediction.simulation import Simulator, check_size, unweighted
from marglik.prediction.source import Source
from marglik.samplers.runner import Runner, whole_number

_PILOTS = 20


class Study:
    """A model to simulate from before there are data, as in a power study.

    Parameters
    ----------
    formula, data, family, link
        As for ``Model``, whose other options may follow. The response need not be in ``data``; for
        binomial counts write ``cbind(y, n - y)``, with ``n`` a column.
    parameters
        Values by the names of ``Fit.parameters``. A correlation that is left out is 0.

    Examples
    --------
    >>> import marglik as ml
    >>> design = {"x": [0, 1] * 30, "g": [level for level in range(30) for _ in range(2)]}
    >>> chosen = {"(Intercept)": 0, "x": 0.5, "sd g (Intercept)": 2, "sigma": 1}
    >>> ml.Study("y ~ x + (1 | g)", design, chosen).simulate(100, seed=1).shape
    (100, 60)
    """

    def __init__(
        self,
        formula: str,
        data: Any,
        parameters: Mapping[str, Any],
        family: str = "gaussian",
        link: str | None = None,
        **options: Any,
    ) -> None:
        table = Table(data)
        response = parse_formula(formula, table.names).response
        self._data = pd.DataFrame({name: table[name].array for name in table.names})
        absent = [name for name in response.columns(table.names) if name not in table.names]
        if len(absent) > 1:
            raise InputError(
                f"Write the response as cbind({absent[0]}, n - {absent[0]}), with n a column."
            )
        for name in absent or response.names[:1] * response.is_column:
            self._data[name] = 2.0 if find_family(family, link).continuous else 0.0
        for role in options.keys() & {"weights", "offset"}:
            if isinstance(options[role], pd.Series):  # The copy of the data has no row labels.
                table.require_order(role, options[role])
                options[role] = options[role].to_numpy()
        self._options: dict[str, Any] = {"family": family, "link": link, **options}
        self._model = Model(formula, self._data, **self._options)
        self._model.require_plain()
        naming = Naming(self._model)
        values = naming.chosen(parameters, None)
        if not naming.consistent(values).all():
            raise InputError("No covariance has those correlations together; make them weaker.")
        #: The chosen values, by name.
        self.parameters = pd.DataFrame(values, columns=naming.names)
        self._source = Source(self._model, naming.parameters(values))

    def __repr__(self) -> str:
        return f"Study({self._model.formula!r}, {self._model.family}, {len(self._model.rows)} rows)"

    def simulate(
        self,
        simulations: int = 1,
        *,
        seed: int | None = None,
        workers: int | None = None,
        executor: Executor | None = None,
    ) -> Floats:
        """Responses as an array (simulation, row), each with effects of its own."""
        count = whole_number("simulations", simulations, 1)
        check_size(count, len(self._model.rows))
        with Runner(seed, workers, executor) as runner:
            return self._simulator(self._model, count, runner).run(runner)

    def model(self, y: ArrayLike) -> Model:
        """The model of one response, to fit, sample or test."""
        return self._model.with_response(y)

    def estimates(
        self,
        replicates: int = 1000,
        statistic: Callable[[Fit], Any] | None = None,
        *,
        method: str | None = None,
        integration: str | int = "auto",
        seed: int | None = None,
        workers: int | None = None,
        executor: Executor | None = None,
    ) -> Bootstrap:
        """The sampling distribution of the estimates, or of a ``statistic`` as in ``bootstrap``."""
        with Runner(seed) as runner:
            (pilot,) = self._pilots([self._model], method, integration, runner)
        found = pilot.bootstrap(
            replicates,
            statistic,
            parameters=self.parameters,
            seed=runner.seed,
            workers=workers,
            executor=executor,
        )
        truth = found.estimate * np.nan if statistic else self.parameters.mean()
        return replace(found, estimate=truth, method="fits to simulated data")

    def power(
        self,
        null: str,
        replicates: int = 1000,
        *,
        alpha: float = 0.05,
        integration: str | int = "auto",
        seed: int | None = None,
        workers: int | None = None,
        executor: Executor | None = None,
    ) -> "pd.Series[float]":
        """How often ``anova``'s test, by ML, rejects the smaller formula ``null``.

        Returns ``power``, its ``mcse``, and the replicates that ``failed``, which reject nothing.
        """
        count = whole_number("replicates", replicates, 2)
        if not isinstance(alpha, float) or not 0 < alpha < 1:
            raise InputError(f"alpha must be between 0 and 1, such as 0.05, not {alpha!r}.")
        build = partial(Model, null, self._data.iloc[self._model.rows], **self._options)
        models = [build(**shared_options(self._model, build)), self._model]
        models[0].rows, models[0].table_rows = self._model.rows, self._model.table_rows
        with Runner(seed, workers, executor) as runner:
            pilots = self._pilots(models, "ml", integration, runner)
            estimates, _ = comparable([p.model for p in pilots], [p.estimate for p in pilots])
            small, large = (Fit(p.model, found) for p, found in zip(pilots, estimates, strict=True))
            nested, zeros = nesting(small.estimate.h, large.estimate.h)
            if not nested or not (df := large.n_parameters - small.n_parameters):
                raise InputError(f"{null!r} must be the study's formula with some terms left out.")
            simulator = self._simulator(large.model, count, runner)
            under, over = replicate(simulator, [small._source, large._source], runner)
        failed = sum(checked_failures(under.failures | over.failures, count).values())
        statistics = np.nan_to_num(2 * (over.loglik - under.loglik)).tolist()
        power = np.mean([tail_probability(each, df, zeros > 0) <= alpha for each in statistics])
        return pd.Series(
            {"power": power, "mcse": np.sqrt(power * (1 - power) / count), "failed": failed}
        )

    def _simulator(self, model: Model, count: int, runner: Runner) -> Simulator:
        return Simulator(
            model, model.family, *simulation_plan(self._source, None, False, count, runner)
        )

    def _pilots(
        self, models: list[Model], method: str | None, integration: str | int, runner: Runner
    ) -> list[Fit]:
        """Fits to one simulated response, from which the others start and take their rule."""
        models, problem = [unweighted(model) for model in models], ""
        for y in self._simulator(models[-1], _PILOTS, runner)(runner.generator()):
            settings = [fitting.settings_of(model, method, integration) for model in models]
            try:
                built = [model.with_response(y) for model in models]
                fits = [Fit(m, estimate(m, own)) for m, own in zip(built, settings, strict=True)]
            except (InputError, EstimationError) as error:
                problem = str(error)
                continue
            if not (problem := " ".join(text for fit in fits for text in fit.warnings)):
                return fits
        raise EstimationError(f"None of {_PILOTS} simulated data sets could be fitted. {problem}")
