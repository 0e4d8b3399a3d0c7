"""The command ``marglik sample``."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from marglik.errors import InputError
from marglik.interface import sampling
from marglik.interface.bayes_results import prior_lines
from marglik.interface.draws import effect_series, scalars
from marglik.interface.latent_draws import stored_series
from marglik.interface.options import (
    AsJson,
    FileOptions,
    Flag,
    ModelOptions,
    PriorOptions,
    Repeated,
    by_key,
    require_new_output,
    to_json,
)
from marglik.interface.report import as_text
from marglik.interface.sampled import Draws
from marglik.interface.saving.files import save
from marglik.interface.scheduler import connected
from marglik.models.model import Model
from marglik.numerics.arrays import Floats
from marglik.samplers.diagnostics import mixing, ranked_mixing

_FILE, _MODEL, _PRIORS = FileOptions(), ModelOptions(), PriorOptions()


def sample(
    data: str,
    formula: str,
    /,
    *,
    draws: int = 1000,
    chains: int = 4,
    method: str = "auto",
    target: str = "posterior",
    theta: Repeated = None,
    effects: Flag = False,
    store_effects: int = 1,
    warmup: int | None = None,
    output: Path | None = None,
    log_likelihood: Flag = False,
    seed: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    checkpoint: Path | None = None,
    as_json: AsJson = False,
    model: ModelOptions = _MODEL,
    priors: PriorOptions = _PRIORS,
    file: FileOptions = _FILE,
) -> str:
    """Sample a model's posterior or h-likelihood, and summarise it.

    Parameters
    ----------
    data
        A CSV file, or a bundled data set such as pima_te.
    formula
        The model, as in "y ~ a + b".
    draws
        The draws kept in each chain.
    chains
        The number of chains.
    method
        auto, gibbs, independence, random-walk or hamiltonian.
    target
        posterior, h-likelihood, or conditional (on a regression-scale model's configuration).
    theta
        For the h-likelihood: adjusted (the default), adjusted-reml, reml, plug-in, plug-in-ml,
        flat-variance or flat-sd. Or a value, as in "sigma=25"; repeat it for each parameter.
    effects
        List the random effects too.
    store_effects
        Keep every so many draws of the random effects; 0 keeps none.
    warmup
        The draws that each chain discards after tuning.
    output
        A new netCDF file for the draws, which marglik show, marglik predict and ArviZ read.
    log_likelihood
        Also store each row's log likelihood in the output, for az.loo.
    seed
        Makes the run repeatable.
    workers
        The number of threads; by default one a core.
    scheduler
        The address of a Dask scheduler, whose workers then do the work.
    checkpoint
        A file in which the run is saved as it goes; the same command resumes from it.
    as_json
        Print JSON: the draws' attributes, and the table as "summary".
    """
    require_new_output(output)
    if output and checkpoint and output.resolve() == checkpoint.resolve():
        raise InputError("--output would overwrite the checkpoint; name two files.")
    if effects and not store_effects:
        raise InputError("--effects needs some draws of them; raise --store-effects.")
    built = model.build(formula, file.read(data), priors=priors.build())
    with connected(scheduler) as executor:
        tree = sampling.sample(
            built,
            draws,
            chains,
            method=method,
            target=target,
            theta=_theta(theta),
            effects=store_effects,
            warmup=warmup,
            log_likelihood=log_likelihood,
            seed=seed,
            workers=workers,
            executor=executor,
            checkpoint=checkpoint,
        )
    if output is not None:
        save(Draws(built, tree), output)
    return printed(built, tree, effects, as_json)


def printed(built: Model, tree: Any, effects: bool, as_json: bool) -> str:
    """The summary of a model's draws."""
    chains, draws = (tree["posterior"].sizes[axis] for axis in ("chain", "draw"))
    attrs: dict[Any, Any] = dict(tree.attrs)
    attrs |= {key: json.loads(attrs[key]) for key in ("priors", "fixed") if key in attrs}
    if built.latent is not None:
        series = stored_series(built.latent, tree, effects)
    elif not (series := [*scalars(built, tree["posterior"].to_dataset())]) or effects:
        series += effect_series(built, tree)
    summary = _summarise(series)
    if as_json:
        result = attrs | {"chains": chains, "draws": draws, "summary": summary}
        return _finished(to_json(result), attrs)
    formats = {"mcse_mean": "{:.2g}", "ess_bulk": "{:.0f}", "r_hat": "{:.3f}"}
    cells = {name: summary[name].map(formats.get(str(name), "{:#.4g}").format) for name in summary}
    heading = {
        "Model": f"{attrs['formula']}; {attrs['family']}",
        "Sampler": f"{attrs['method']} ({attrs['reason']})",
        "Draws": f"{chains} chains of {draws:,}; seed {attrs['seed']}",
    }
    basis = prior_lines({"Priors": attrs["priors"]})
    if "fixed" in attrs:
        heading["Target"] = f"the h-likelihood; {attrs['theta_description']}"
        lines = [f"{name} = {value:.5g}" for name, value in attrs["fixed"].items()]
        basis = {"Fixed": "\n".join(lines) or "nothing"}
    if attrs["target"] == "conditional":
        heading["Target"], basis = "conditional on the configuration; no priors", {}
    ending = "\n".join(filter(None, [attrs["notes"], attrs["diagnosis"]]))
    return _finished(as_text([heading, pd.DataFrame(cells), basis, ending]), attrs)


def _finished(text: str, attrs: dict[str, Any]) -> str:
    """A run that was cut short is reported, and then fails as any interrupted command does."""
    if "interrupted" in attrs:
        print(text, flush=True)  # noqa: T201
        raise KeyboardInterrupt
    return text


def _summarise(series: Iterable[tuple[str, Floats]]) -> pd.DataFrame:
    """ArviZ's columns with a 95% interval, without the seconds that importing it takes."""
    rows = {}
    for name, x in series:
        error = x.std() / mixing(x).ess ** 0.5
        rows[name] = (x.mean(), x.std(), *np.quantile(x, [0.025, 0.975]), error, *ranked_mixing(x))
    columns = ["mean", "sd", "2.5%", "97.5%", "mcse_mean", "ess_bulk", "r_hat"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns)


def _theta(texts: list[str] | None) -> str | dict[str, float] | None:
    given = by_key(texts, "=", "--theta", "sigma=25")
    try:
        return {k: float(v) for k, v in given.items()} if isinstance(given, dict) else given or None
    except ValueError as error:
        raise InputError(f"--theta needs numbers, as in 'sigma=25': {error}.") from None
