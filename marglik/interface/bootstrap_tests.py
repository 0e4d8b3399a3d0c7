"""``bootstrap_lrt``: a likelihood-ratio test whose null distribution is simulated."""

from concurrent.futures import Executor

import numpy as np

from marglik.errors import InputError
from marglik.interface.fit_results import Fit
from marglik.interface.predicting import Chosen, simulation_plan
from marglik.interface.resampling import checked_failures
from marglik.interface.simulated_tests import BootstrapTest
from marglik.likelihood.comparison import comparable, nesting, tail_probability
from marglik.prediction.bootstrap import replicate, simulator_of
from marglik.samplers.runner import Runner, whole_number


def bootstrap_lrt(
    null: Fit,
    alternative: Fit,
    replicates: int = 1000,
    *,
    parameters: Chosen = None,
    seed: int | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
) -> BootstrapTest:
    """Test one fit against a larger one, by refitting both to data simulated from the first.

    The fits are made comparable as in ``anova``. ``parameters`` are the null's, as in ``simulate``:
    with its ``draw_parameters``, the test allows for the error in them.

    Examples
    --------
    >>> import marglik as ml
    >>> data = ml.datasets.load("sleepstudy")
    >>> null, alternative = (ml.fit(ml.Model(f"reaction ~ days + (days {bar} subject)", data))
    ...                      for bar in ("||", "|"))
    >>> ml.bootstrap_lrt(null, alternative, seed=1).p_value > 0.5
    True
    """
    if not (isinstance(null, Fit) and isinstance(alternative, Fit)):
        raise InputError(
            "bootstrap_lrt needs two results of fit, the smaller model's first. It is for plain "
            "formula models; compare nonlinear or structured fits with anova."
        )
    count, models = whole_number("replicates", replicates, 2), [null.model, alternative.model]
    estimates, notes = comparable(models, [null.estimate, alternative.estimate])
    small, large = map(Fit, models, estimates)
    nested, zeros = nesting(small.estimate.h, large.estimate.h)
    if not nested and nesting(large.estimate.h, small.estimate.h).nested:
        raise InputError("The second model lies within the first; give the null first.")
    with Runner(seed, workers, executor) as runner:
        plan = simulation_plan(small._source, parameters, False, count, runner)
        sources = [small._source, large._source]
        under, over = replicate(simulator_of(small._source, *plan), sources, runner)
    floor = 0.0 if nested else -np.inf
    statistic = max(2 * (large.loglik - small.loglik), floor)
    simulated = np.maximum(2 * (over.loglik - under.loglik), floor)
    if nested and (df := large.n_parameters - small.n_parameters):
        notes.append(
            f"In a large sample p would be {tail_probability(statistic, df, zeros > 0):.3g}."
        )
    failures = checked_failures(under.failures | over.failures, count)
    name = "Likelihood-ratio statistic"
    return BootstrapTest(name, statistic, simulated, failures, tuple(notes), runner.seed)
