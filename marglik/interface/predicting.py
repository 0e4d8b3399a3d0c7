"""``predict``, ``simulate`` and ``marginal_means``, which a fit and a set of draws share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from marglik.errors import InputError
from marglik.interface import whole_predicting as whole
from marglik.interface.fit_profile import normal_quantile
from marglik.interface.marginal_means import MarginalMeans
from marglik.interface.parameter_samples import ParameterSample
from marglik.models.families.whole import WholeFamily
from marglik.models.new_rows import Needs, new_rows
from marglik.models.parameters import Parameters
from marglik.numerics.arrays import Floats, Integers
from marglik.prediction.from_draws import predict_from_draws
from marglik.prediction.from_fit import predict_from_fit
from marglik.prediction.means import average_cells
from marglik.prediction.request import Request
from marglik.prediction.simulation import Simulator, check_size, spread_over
from marglik.prediction.source import Source
from marglik.samplers.runner import Runner, whole_number

if TYPE_CHECKING:
    from marglik.prediction.structured import LatentSource

type Column = str | ArrayLike | None
type Chosen = Mapping[str, Any] | pd.DataFrame | ParameterSample | None


class Predicting(ABC):
    """What can be asked of anything that has a model and values of its parameters."""

    @property
    @abstractmethod
    def _source(self) -> Source: ...

    @property
    def _latent_source(self) -> "LatentSource | None":
        """What serves in its place for a model of the general engine."""
        return None

    def predict(
        self,
        data: Any = None,
        kind: str = "conditional",
        *,
        scale: str = "response",
        interval: str | None = "confidence",
        level: float = 0.95,
        uncertainty: str | Iterable[str] | None = None,
        times: ArrayLike | None = None,
        new_groups: bool = False,
        offset: Column = None,
        trials: Column = None,
        weights: Column = None,
        seed: int | None = None,
        workers: int | None = None,
        executor: Executor | None = None,
    ) -> pd.DataFrame:
        """Predict each row of ``data``, or of the model's own table.

        Parameters
        ----------
        kind
            ``"conditional"`` on the estimated effects; ``"population"``, with the effects at 0;
            ``"marginal"`` over their distribution; or averaged over the ``"observed"`` groups.
        scale
            ``"response"``, which for counts of successes is the probability; ``"link"``; or
            ``"count"``, the probability times the trials.
        interval
            ``"confidence"`` for the mean, ``"prediction"`` for a future response, or None.
        uncertainty
            Any of ``"fixed"``, ``"random"``, ``"variances"`` and ``"noise"``. A fit counts the
            first two by default, and the third too for ``"marginal"``; draws and a
            ``StructuredFit`` count all three. A prediction interval adds the last.
        times
            For the cox family: the times to give the chance of outliving, in place of the relative
            risk. Each row then has a line for each, as a multinomial one has for each category.
        new_groups
            Whether a level that the model has not seen is a new group, and not an error.
        offset, trials, weights
            A column's name or numbers, where ``data`` does not hold them as the model's table did.
            The offset replaces the model's, including any in its formula.
        seed, workers, executor
            For draws, whose new groups and future responses are simulated.

        Returns
        -------
        pandas.DataFrame
            ``estimate``, ``se``, ``lower`` and ``upper``, and from draws ``mcse``, for every row
            in its place. Where they are NaN, ``attrs["notes"]`` says why.

        Examples
        --------
        >>> import marglik as ml
        >>> model = ml.Model("reaction ~ days + (days | subject)", ml.datasets.load("sleepstudy"))
        >>> ml.fit(model).predict({"subject": [308], "days": [5]}).round(1)
           estimate   se  lower  upper
        0     352.0  8.0  336.2  367.9
        """
        source = self._latent_source or self._source
        normal_quantile(level)
        counts_all = source.uncertainty is None or not isinstance(source, Source)
        request = Request.of(source.model, counts_all, kind, scale, interval, level, uncertainty)
        if request.kind.name in ("conditional", "observed"):
            source.require_effects()
        given = {"offset": offset, "trials": trials, "weights": weights}
        if times is not None and source.model.family.name != "cox":
            raise InputError("times is for the cox family; leave it out.")
        if not isinstance(source, Source) and isinstance(source.model.family, WholeFamily):
            with Runner(seed, workers, executor) as runner:
                return whole.predict(source, data, request, given, new_groups, times, runner)
        rows = new_rows(source.model, data, request.needs, given, new_groups)
        notes = list(rows.notes)
        with Runner(seed, workers, executor) as runner:
            if not len(rows.model.rows):
                names = ["estimate", *["se", "lower", "upper"] * bool(request.counted)]
                columns = dict.fromkeys(
                    names + ["mcse"] * (source.uncertainty is None), np.zeros(0)
                )
            elif not isinstance(source, Source):
                columns = source.predict(rows.model, request, runner)
            elif source.uncertainty is None:
                columns = predict_from_draws(source, rows.model, request, runner)
            else:
                columns = predict_from_fit(source, rows.model, request)
                if limits := source.uncertainty.estimate.limits:
                    notes.append(f"Rows that depend on {', '.join(limits)} have at most a limit.")
        table = pd.DataFrame({k: rows.scatter(v) for k, v in columns.items()}, rows.index)
        table.attrs["notes"] = notes
        return table

    def simulate(
        self,
        simulations: int = 1,
        conditional: bool = False,
        *,
        data: Any = None,
        parameters: Chosen = None,
        new_groups: bool = False,
        offset: Column = None,
        trials: Column = None,
        weights: Column = None,
        seed: int | None = None,
        workers: int | None = None,
        executor: Executor | None = None,
    ) -> Floats:
        """Responses as an array (simulation, row); a binomial one counts successes.

        Survival times and counts in categories have a last axis: that of ``Surv`` or ``cbind``.

        Parameters
        ----------
        conditional
            Whether the effects are held at their estimates (or draws). If not, each simulation
            draws its own, for old and new levels alike.
        data
            Other rows, in which one that cannot be predicted is NaN. By default, the rows used.
        parameters
            Values by the names of ``Fit.parameters``, in place of the estimates; or a table of
            them, or the result of ``draw_parameters``, over which the simulations are spread.
        new_groups, offset, trials, weights
            As in ``predict``.
        """
        source = self._latent_source or self._source
        count = whole_number("simulations", simulations, 1)
        given = {"offset": offset, "trials": trials, "weights": weights}
        if not isinstance(source, Source) and isinstance(source.model.family, WholeFamily):
            with Runner(seed, workers, executor) as runner:
                asked = count, conditional, data, parameters
                return whole.simulate(source, *asked, given, new_groups, runner)
        rows = None
        if data is not None or any(value is not None for value in given.values()):
            needs, allowed = Needs(True, True, True, True), new_groups or not conditional
            rows = new_rows(source.model, data, needs, given, allowed)
        check_size(count, len(source.model.rows) if rows is None else len(rows.index))
        with Runner(seed, workers, executor) as runner:
            model = source.model if rows is None else rows.model
            if isinstance(source, Source):
                batch, order = simulation_plan(source, parameters, conditional, count, runner)
                responses = Simulator(model, source.noise, batch, order).run(runner)
            else:
                responses = source.simulate(model, count, parameters, conditional, runner)
        if rows is None:
            return responses
        return rows.scatter(responses)[:, source.model.rows if data is None else slice(None)]

    def marginal_means(
        self,
        by: str | Iterable[str] = (),
        weights: str = "equal",
        *,
        at: Mapping[str, Any] | None = None,
        scale: str = "response",
        level: float = 0.95,
    ) -> MarginalMeans:
        """The population-level mean at each level of ``by``, averaged on the link scale.

        Parameters
        ----------
        weights
            How the other factors' levels count: ``"equal"``, or by their frequencies in the whole
            ``"population"`` of rows, which emmeans calls ``"proportional"``.
        at
            One or more values for any column. Other covariates are at their means.
        scale
            ``"response"`` or ``"link"``.
        """
        names = [by] if isinstance(by, str) else list(dict.fromkeys(by))
        weights = "population" if weights == "proportional" else weights
        source = self._latent_source or self._source
        if isinstance(source.model.family, WholeFamily):
            raise InputError("This family has no marginal means; use predict on a grid of rows.")
        cells = average_cells(source.model, names, at or {}, weights)
        return MarginalMeans.of(source, cells, weights, scale, level)


def simulation_plan(
    source: Source, chosen: Chosen, conditional: bool, count: int, runner: Runner
) -> tuple[Parameters, Integers]:
    """The parameters to simulate at, and which of them each simulation takes."""
    batch, weights, naming = source.parameters, None, source.naming
    check_size(count, 10 * len(naming.names))
    if conditional:
        source.require_effects()
    if isinstance(chosen, ParameterSample):
        usable = chosen.usable
        weights, chosen = chosen.weights[usable], chosen.table.loc[usable]
        values = naming.chosen(dict(chosen.items()), None)  # type: ignore[arg-type]
    elif chosen is not None:
        own = naming.values(batch)
        values = naming.chosen(chosen, own[0] if len(own) == 1 else own.T)  # type: ignore[arg-type]
        if not naming.consistent(values).all():
            raise InputError("No covariance has those correlations together; make them weaker.")
    if chosen is not None:
        effects = (np.broadcast_to(e, (len(values), *e.shape[1:])) for e in batch.effects)
        batch = naming.parameters(values)._replace(effects=tuple(effects))
    if source.is_quasi and (batch.dispersion < 0).any():
        raise InputError(
            "φ is below 1, and no binomial or Poisson mixture varies so little, so such data "
            "cannot be simulated. Fit without overdispersion."
        )
    batch = batch if conditional else batch._replace(effects=())
    return batch, spread_over(len(batch.coef), count, runner.generator(), weights)
