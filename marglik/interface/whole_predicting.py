"""``predict`` and ``simulate`` for the Cox and multinomial families."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pandas as pd

from marglik.errors import InputError
from marglik.likelihood.joint.estimate import calculating
from marglik.models.formula import Side
from marglik.models.model import Model
from marglik.models.new_rows import Coder, Needs, NewRows, new_rows
from marglik.models.structured.compositions import Composition
from marglik.models.structured.survival import Survival, SurvivalLatent
from marglik.numerics.arrays import Floats
from marglik.prediction.compositions import Chances
from marglik.prediction.request import Request
from marglik.prediction.simulation import MAX_SIMULATED_VALUES, check_size
from marglik.prediction.structured import LatentSource
from marglik.prediction.survival import Curves, Risks
from marglik.prediction.whole import Outlook
from marglik.samplers.runner import Runner


def _coded(
    model: Model, data: Any, needs: Needs, given: Mapping[str, Any], new_groups: bool
) -> NewRows:
    """``new_rows``, made long; or for a job that has ``noise``, with their strata."""
    outcome = model.outcome
    if isinstance(outcome, Composition):
        rows = new_rows(outcome.short, data, needs, given, new_groups)
        return replace(rows, model=outcome.lengthened(rows.model, model))
    assert isinstance(outcome, Survival)
    model, variables = copy.copy(model), outcome.variables * needs.noise
    model.coding = replace(model.coding, sides={"residual": Side((variables,))})
    coder = Coder(model, data, replace(needs, offsets=given.get("offset") is None), given)
    rows, outcome = coder.finish(new_groups), copy.copy(outcome)
    rows.model.outcome, outcome.strata = outcome, np.zeros(len(rows.model.rows), int)
    for variable in variables * bool(len(outcome.strata)):
        outcome.strata = cast(Any, coder.values[variable]).codes[coder.keep].astype(int)
    return rows


def predict(
    source: LatentSource,
    data: Any,
    request: Request,
    given: Mapping[str, Any],
    new_groups: bool,
    times: Any,
    runner: Runner,
) -> pd.DataFrame:
    """One line for each row; or for each row and time, or row and category."""
    model, latent = source.model, source.latent
    _check(model, request)
    needs = replace(request.needs, noise=times is not None)
    rows = _coded(model, data, needs, given, new_groups)
    job: Outlook = Risks(latent, rows.model, request)
    columns: pd.Index | None = None
    notes = list(rows.notes)
    if isinstance(model.outcome, Composition):
        job = Chances(latent, rows.model, request)
        columns = pd.Index(model.outcome.family.categories, name="category")
    elif times is not None:
        assert isinstance(latent, SurvivalLatent)
        job = Curves(latent, rows.model, request, _times(times))
        columns = pd.Index(job.times, name="time")
    shape = len(rows.index), 1 if columns is None else len(columns)
    if len(source.points) * shape[0] * shape[1] > MAX_SIMULATED_VALUES // 4:
        raise InputError("That is too much to predict at once; ask for fewer rows or times.")
    with calculating(latent):
        if not len(rows.model.rows):
            names = ["estimate", *["se", "lower", "upper"] * bool(request.counted)]
            found = dict.fromkeys(names, np.zeros((0, shape[1])))
        elif source.uncertainty is None:
            found = job.from_draws(source.points, runner.generator())
        else:
            found = job.from_fit(source.uncertainty)
    if times is not None and np.isnan(found["estimate"]).any():
        notes.append("A curve has no value past the last time of follow-up in its stratum.")
    index = rows.index
    if columns is not None:
        outer = [index.get_level_values(k).repeat(shape[1]) for k in range(index.nlevels)]
        index = pd.MultiIndex.from_arrays([*outer, columns[np.tile(range(shape[1]), shape[0])]])
    table = pd.DataFrame({k: rows.scatter(v.T).T.ravel() for k, v in found.items()}, index)
    table.attrs["notes"] = notes
    return table


def _check(model: Model, request: Request) -> None:
    name = model.family.name
    if request.kind.name == "observed":
        raise InputError(f"The {name} family has no kind='observed'; use kind='marginal'.")
    if request.has_noise:
        mend = "give times= for survival curves" if name == "cox" else "use simulate"
        raise InputError(f"The {name} family has no prediction interval; {mend}.")
    if request.counted and len(request.counted) < 3:
        raise InputError(f"The {name} family counts every uncertainty; leave that option out.")
    if request.scale == "count" and name == "cox":
        raise InputError("The cox family has no scale='count'; use 'response' or 'link'.")


def _marked(rows: Model, source: LatentSource) -> Model:
    if isinstance(rows.outcome, Survival) and source.uncertainty is None:
        outcome = copy.copy(rows.outcome)
        rows = copy.copy(rows)
        rows.outcome, outcome.is_drawn = outcome, True
    return rows


def _times(given: Any) -> Floats:
    try:
        times = np.atleast_1d(np.asarray(given, float))
    except (TypeError, ValueError):
        times = np.zeros(0)
    if times.ndim != 1 or not len(times) or not np.isfinite(times).all():
        raise InputError("times must be one or more finite numbers, such as [30, 90, 365].")
    return times


def simulate(
    source: LatentSource,
    count: int,
    conditional: bool,
    data: Any,
    parameters: Any,
    given: Mapping[str, Any],
    new_groups: bool,
    runner: Runner,
) -> Floats:
    """(simulation, row, column), where the columns are those of ``Surv``, or the categories."""
    model, width = source.model, source.model.response.y.shape[1]
    if data is None and all(value is None for value in given.values()):
        check_size(count, len(model.rows) * width)
        return source.simulate(_marked(model, source), count, parameters, conditional, runner)
    rows = _coded(model, data, Needs(True, True, True, True), given, new_groups or not conditional)
    if not len(rows.model.rows):
        raise InputError(f"No row can be simulated. {' '.join(rows.notes)}")
    check_size(count, len(rows.index) * width)
    drawn = source.simulate(_marked(rows.model, source), count, parameters, conditional, runner)
    return rows.scatter(drawn.swapaxes(1, 2)).swapaxes(1, 2)[:, model.rows if data is None else ...]
