"""A fit's calls that draw parameters, or simulate and refit."""

import math
import warnings
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from marglik.checks import residuals
from marglik.checks.laplace import score_test
from marglik.errors import EstimationError, InputError, ReliabilityWarning, unknown, warn_of
from marglik.interface.checking import Checking
from marglik.interface.fit_bases import warned
from marglik.interface.parameter_samples import Bootstrap, ParameterDraws, ParameterSample
from marglik.interface.predicting import Chosen, simulation_plan
from marglik.interface.simulated_tests import BootstrapTest, LaplaceCheck
from marglik.likelihood import estimation
from marglik.likelihood.estimation import Estimate
from marglik.likelihood.infinite import separation_message
from marglik.likelihood.integration import describe, is_exact
from marglik.likelihood.refitting import fixed_rule
from marglik.likelihood.uncertainty import Uncertainty
from marglik.models.columns import is_reordered
from marglik.models.model import Model
from marglik.numerics.arrays import Floats
from marglik.prediction.bootstrap import Replicates, replicate, simulator_of, tally
from marglik.prediction.parameter_draws import Proposal
from marglik.prediction.simulation import check_size
from marglik.prediction.source import Source
from marglik.samplers.diagnostics import heavy_tail, pareto_k, relative_weights
from marglik.samplers.runner import Runner, whole_number

_DRAWS = {"normal": "normal approximation", "profile": "profile density"}
_LEAST_ESS = 100
_MANY_FAILURES = 0.05


class Resampling(Checking):
    """The part of ``Fit`` that measures its uncertainty by Monte Carlo."""

    model: Model
    estimate: Estimate

    @abstractmethod
    def __init__(self, model: Model, estimate: Estimate) -> None: ...

    @property
    @abstractmethod
    def warnings(self) -> tuple[str, ...]: ...

    @property
    @abstractmethod
    def _by_ml(self) -> Self: ...

    @warned
    def refit(self, y: ArrayLike) -> Self:
        """The same fit to another response, given as in ``Model.with_response``."""
        model = self.model.with_response(y)
        return type(self)(model, estimation.estimate(model, self.estimate.settings))

    def bootstrap(
        self,
        replicates: int = 1000,
        statistic: Callable[[Self], Any] | None = None,
        *,
        conditional: bool = False,
        parameters: Chosen = None,
        seed: int | None = None,
        workers: int | None = None,
        executor: Executor | None = None,
    ) -> Bootstrap:
        """Simulate from the fit and refit, under the integration rule that it used.

        Parameters
        ----------
        statistic
            A function from a fit to a number, an array, a Series or a dict of numbers. By default,
            all of ``parameters``, which is much the fastest.
        conditional, parameters
            As in ``simulate``. With the result of ``draw_parameters``, each replicate is simulated
            from a draw of its own.

        Warns
        -----
        ReliabilityWarning
            If over 5% of the replicates fail.
        """
        source, count = self._source, whole_number("replicates", replicates, 2)
        self._require_finite()
        if statistic is not None and not callable(statistic):
            raise InputError("statistic must be a function of a fit, such as lambda fit: fit.coef.")
        estimate = self._estimates if statistic is None else _labelled(statistic(self))
        read = statistic and partial(_read, type(self), statistic, estimate.index)
        with Runner(seed, workers, executor) as runner:
            plan = simulation_plan(source, parameters, conditional, count, runner)
            (found,) = replicate(simulator_of(source, *plan), [source], runner, read)
        values = found.values if statistic is None else statistic_table(found, len(estimate))
        usable = ~np.isin(np.arange(count), list(found.failures))
        method = "bootstrap" + " with the effects held" * conditional
        if parameters is not None:
            is_sample = isinstance(parameters, ParameterSample)
            method += " on parameter draws" if is_sample else " at chosen parameters"
        return Bootstrap(
            table=pd.DataFrame(values, columns=estimate.index),
            estimate=estimate,
            weights=usable / max(int(usable.sum()), 1),
            method=method,
            failures=checked_failures(found.failures, count),
            seed=runner.seed,
        )

    def draw_parameters(
        self,
        draws: int = 4000,
        method: str = "normal",
        *,
        reweight: bool = False,
        seed: int | None = None,
        workers: int | None = None,
        executor: Executor | None = None,
    ) -> ParameterDraws:
        """Draw all the parameters, the variance parameters included.

        Parameters
        ----------
        method
            ``"normal"`` follows the curvature at the estimates, and ``"profile"`` each parameter's
            profile likelihood (of the ML fit). Their quantiles are those intervals' limits.
        reweight
            Whether to weight the draws to the marginal likelihood itself, taken as a density of the
            coefficients, standard deviations, correlations and log dispersion.

        Warns
        -----
        ReliabilityWarning
            If the weights have a heavy tail, or are worth under 100 draws.
        """
        if not isinstance(method, str) or method not in _DRAWS:
            raise unknown("method", method, _DRAWS)
        count = whole_number("draws", draws, 100 if reweight else 2)
        self._require_finite()
        fit = self._by_ml if method == "profile" else self
        source, shape = fit._source, math.nan
        if reweight and self.estimate.settings.overdispersion == "quasi":
            raise InputError("A quasi-likelihood fit has no likelihood to reweight to; use 'eql'.")
        check_size(count, 10 * len(source.naming.names))
        assert source.uncertainty is not None
        with Runner(seed, workers, executor) as runner:
            proposal = Proposal(source.uncertainty, method == "profile")
            log_weights, doubts = np.zeros(count), proposal.doubts
            if reweight:
                values, log_weights = proposal.weighted(source, count, runner)
                shape, doubts = _diagnose(log_weights, method, doubts)
            else:
                values = proposal.draw(count, runner.generator())
        warn_of(doubts)
        if not (possible := source.naming.consistent(values)).all():
            values[~possible] = source.naming.values(source.naming.parameters(values[~possible]))
        return ParameterDraws(
            table=pd.DataFrame(values, columns=source.naming.names),
            estimate=fit._estimates,
            weights=relative_weights(log_weights) / count,
            method=_DRAWS[method] + ", reweighted" * reweight,
            pareto_k=shape,
            warnings=tuple(doubts),
            seed=runner.seed,
        )

    def check_laplace(
        self,
        simulations: int = 1000,
        refit: bool = False,
        *,
        seed: int | None = None,
        workers: int | None = None,
        executor: Executor | None = None,
    ) -> LaplaceCheck:
        """Test Laplace's approximation on data simulated at the estimates.

        An exact likelihood's score has mean zero there, and the mean that Laplace's has gives each
        parameter's bias to first order. ``refit`` also fits as many data sets by Laplace's method,
        and reports the whole bias, in which that of any small sample is included.
        """
        source, count = self._source, whole_number("simulations", simulations, 20)
        self._require_finite()
        if source.is_quasi:
            raise InputError("A quasi-likelihood fit has no likelihood to check; fit without it.")
        table, failures = self._estimates.to_frame("estimate"), {}
        with Runner(seed, workers, executor) as runner:
            simulator = simulator_of(source, *simulation_plan(source, None, False, count, runner))
            test = score_test(source, simulator, runner)
            table = table.assign(se=test.columns["se"]).assign(**test.columns)
            if refit:
                laplace = replace(fixed_rule(self.estimate), integration="laplace")
                (found,) = replicate(simulator, [source], runner, settings=laplace)
                finite = pd.DataFrame(found.values, columns=table.index).replace(
                    [-np.inf, np.inf], np.nan
                )
                table["refit_bias"] = finite.mean() - table["estimate"]
                table["refit_mcse"], failures = (
                    finite.sem(),
                    checked_failures(found.failures, count),
                )
        failures |= {"The effects had no mode": test.failed} if test.failed else {}
        notes = []
        if is_exact(self.estimate.h):
            notes.append("Laplace's method is exact for this model.")
        elif (rule := describe(self.estimate.maximum.criterion)) not in ("laplace", 1):
            notes.append(
                f"This is about Laplace's method; the fit itself used integration={rule!r}."
            )
        return LaplaceCheck(table, test.p_value, count, failures, tuple(notes), runner.seed)

    def check_overdispersion(
        self,
        simulations: int = 1000,
        *,
        seed: int | None = None,
        workers: int | None = None,
        executor: Executor | None = None,
    ) -> BootstrapTest:
        """Test whether counts vary more than the model allows.

        Pearson's statistic is set against its values in refits to simulated data, since with small
        counts or with random effects it is far from χ².
        """
        source, count = self._source, whole_number("simulations", simulations, 20)
        family, trials = self.model.family, self.model.response.trials
        if family.continuous or source.is_quasi:
            raise InputError(
                "This fit estimates its own dispersion, so it cannot be overdispersed. Look at "
                "plot_residuals() instead."
            )
        if family.bounded and trials.max() < 2:
            raise InputError("A response of single trials cannot show overdispersion.")
        with Runner(seed, workers, executor) as runner:
            simulator = simulator_of(source, *simulation_plan(source, None, False, count, runner))
            (found,) = replicate(simulator, [source], runner, _pearson)
        observed, simulated = _pearson(self.estimate)[0], statistic_table(found, 1)[:, 0]
        failures = checked_failures(found.failures, count)
        note = (
            f"The statistic is {observed / np.nanmean(simulated):.3g} times what the model gives."
        )
        return BootstrapTest(
            "Pearson's statistic", observed, simulated, failures, (note,), runner.seed
        )

    @property
    def _estimates(self) -> "pd.Series[float]":
        source = self._source
        return pd.Series(source.naming.values(source.parameters)[0], source.naming.names)

    def _require_finite(self) -> None:
        if limits := self.estimate.limits:
            raise InputError(
                f"{separation_message(limits)} Nothing can be drawn around it: use its profile "
                "interval, or sample the posterior."
            )


def checked_failures(failures: dict[int, str], count: int) -> dict[str, int]:
    """The failures by reason. All of them are an error, and many a warning."""
    reasons = tally(failures)
    if len(failures) == count:
        raise EstimationError(f"Every replicate failed. {next(iter(failures.values()))}")
    if len(failures) > _MANY_FAILURES * count:
        text = (
            f"{len(failures):,} of {count:,} replicates failed, most often: {next(iter(reasons))}."
        )
        warnings.warn(f"{text} The rest may not be typical.", ReliabilityWarning, stacklevel=3)
    return reasons


def statistic_table(found: Replicates, width: int) -> Floats:
    """(replicate, value)."""
    table = np.full((len(found.loglik), width), np.nan)
    table[list(found.statistics)] = list(found.statistics.values()) or np.nan
    return table


def _labelled(value: Any) -> "pd.Series[float]":
    try:
        if isinstance(value, pd.DataFrame):
            value = {f"{row} {name}": v for name, c in value.items() for row, v in c.items()}
        if isinstance(value, pd.Series | dict):
            return pd.Series(value, dtype=float).rename(index=str)
        flat = np.asarray(value, float).ravel()
    except (TypeError, ValueError):
        raise InputError(f"The statistic must give numbers, not {value!r:.80}.") from None
    return pd.Series(flat, ["statistic"] if len(flat) == 1 else list(map(str, range(len(flat)))))


def _read(kind: type, statistic: Callable[[Any], Any], labels: pd.Index, found: Estimate) -> Floats:
    """A replicate's statistic. Where it has the fit's labels in another order, they count."""
    value = statistic(kind(found.h.model, found))
    is_plain = isinstance(value, float | np.ndarray)
    if is_plain or (isinstance(value, pd.Series) and value.index.equals(labels)):
        values = np.ravel(value)
    else:
        named = _labelled(value)
        values = (named[labels] if is_reordered(named.index, labels) else named).to_numpy()
    if len(values) != len(labels):
        raise InputError(
            f"The statistic gave {len(values)} numbers, and {len(labels)} for the fit itself."
        )
    return np.asarray(values, float)


def _pearson(found: Estimate) -> Floats:
    return np.square(residuals.pearson(Source.of_fit(Uncertainty(found)))).sum(keepdims=True)


def _diagnose(log_weights: Floats, method: str, doubts: list[str]) -> tuple[float, list[str]]:
    """The weights' Pareto k, and the doubts with any about them."""
    weights = relative_weights(log_weights)
    ess = len(weights) / np.mean(weights**2)
    fault = heavy_tail(log_weights) or (f"a worth of {ess:.0f} draws" if ess < _LEAST_ESS else "")
    if fault:
        mend = (
            "method='profile'" if method == "normal" else "more draws, or sample the h-likelihood"
        )
        doubts = [*doubts, f"The importance weights have {fault}. Use {mend}."]
    return pareto_k(weights), doubts
