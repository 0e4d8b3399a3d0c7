"""The command ``marglik predict``."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from cyclopts import Parameter

from marglik.errors import InputError
from marglik.interface import fitting, sampling
from marglik.interface.fit_profile import normal_quantile
from marglik.interface.fit_results import Fit
from marglik.interface.fit_summary import number, probability
from marglik.interface.mass_point_fit import MassPointFit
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
from marglik.interface.report import Section, as_text
from marglik.interface.sampled import Draws
from marglik.interface.saving.files import load
from marglik.interface.scheduler import connected
from marglik.interface.structured_fit import StructuredFit
from marglik.models.model import Model


@Parameter(name="*", group="Estimation")
@dataclass(frozen=True, kw_only=True)
class Estimation:
    """Where the parameters come from.

    Parameters
    ----------
    method
        ml or reml, to predict from a fit; posterior or h-likelihood, to predict from draws. The
        default is that of marglik fit.
    integration
        For a fit: auto, laplace, laplace2, or a number of quadrature nodes.
    overdispersion
        For a fit to binomial or poisson counts: observation, quasi or eql.
    draws
        The draws kept in each of four chains.
    seed
        Makes a run from draws repeatable.
    workers
        The number of threads; by default one a core.
    scheduler
        The address of a Dask scheduler, whose workers then do the work.
    """

    method: str | None = None
    integration: str = "auto"
    overdispersion: str | None = None
    draws: int = 1000
    seed: int | None = None
    workers: int | None = None
    scheduler: str | None = None

    def run(self, model: Model, has_priors: bool) -> Fit | Draws:
        """The fit or the draws."""
        if has_priors and self.method != "posterior":
            raise InputError("Only the posterior uses priors; add --method posterior.")
        if self.method not in sampling.TARGETS:
            if self.scheduler is not None:
                raise InputError("--scheduler is for --method posterior or h-likelihood.")
            rule = int(self.integration) if self.integration.isdecimal() else self.integration
            return fitting.fit(
                model, self.method, integration=rule, overdispersion=self.overdispersion
            )
        if self.overdispersion or self.integration != "auto":
            raise InputError("--integration and --overdispersion are for --method ml or reml.")
        with connected(self.scheduler) as executor:
            run: dict[str, Any] = {"seed": self.seed, "workers": self.workers, "executor": executor}
            tree = sampling.sample(model, self.draws, target=self.method, **run)
        return Draws(model, tree)


def _notes(source: Fit | StructuredFit | Draws) -> list[str]:
    """What the user should know about the fit or the draws."""
    if not isinstance(source, Draws):
        return [*source.notes, *(f"Warning: {warning}" for warning in source.warnings)]
    attrs = source.tree.attrs
    return [attrs["notes"], f"Seed {attrs['seed']}. {attrs['diagnosis']}"]


@Parameter(name="*", group="Marginal means")
@dataclass(frozen=True, kw_only=True)
class Means:
    """Marginal means, in place of predictions for rows.

    Parameters
    ----------
    means
        A column at whose levels to give means. May be repeated.
    means_weights
        How the other factors' levels count: equal or population.
    at
        Values of a column, as in "days=0,5,9". May be repeated.
    contrasts
        Also give all pairwise differences.
    """

    means: Repeated = None
    means_weights: str = "equal"
    at: Repeated = None
    contrasts: Flag = False


_FILE, _MODEL, _PRIORS = FileOptions(), ModelOptions(), PriorOptions()
_ESTIMATION, _MEANS = Estimation(), Means()


def predict(
    data: str,
    formula: str | None = None,
    new: str | None = None,
    *,
    kind: str = "conditional",
    scale: str = "response",
    interval: str = "confidence",
    level: float = 0.95,
    uncertainty: Repeated = None,
    new_groups: Flag = False,
    trials: str | None = None,
    times: str | None = None,
    output: Path | None = None,
    as_json: AsJson = False,
    means: Means = _MEANS,
    estimation: Estimation = _ESTIMATION,
    model: ModelOptions = _MODEL,
    priors: PriorOptions = _PRIORS,
    file: FileOptions = _FILE,
) -> str:
    """Fit or sample a model, and predict new rows or give marginal means.

    Parameters
    ----------
    data
        A data file, or a bundled data set such as sleepstudy. Or a saved fit or draws (.nc).
    formula
        The model, as in "y ~ x + (x | g)". After a saved file, leave it out.
    new
        A file of rows to predict; by default the data's own.
    kind
        conditional, population, marginal or observed.
    scale
        response, link, or count (the probability times the trials).
    interval
        confidence, prediction or none.
    level
        The level of the intervals.
    uncertainty
        What they count: fixed, random, variances or noise. May be repeated.
    new_groups
        Take a level that the model has not seen as a new group.
    trials
        The new rows' trials, as a column's name or a number.
    times
        For the cox family: times at which to give the survival curves, as in "30,90,365".
    output
        A new CSV file for the table.
    as_json
        Print JSON, with a list of "predictions", or of "means" and "contrasts".
    """
    normal_quantile(level)
    require_new_output(output)
    if is_saved := data.lower().endswith(".nc"):
        if (formula and new) or (estimation, model, priors) != (_ESTIMATION, _MODEL, _PRIORS):
            raise InputError("A saved file has its model and estimates; give only NEW after it.")
        new = new or formula
    elif formula is None:
        raise InputError('Give a formula after the data, as in "y ~ x + (1 | g)".')
    if means.means and (
        new or interval != "confidence" or kind not in ("conditional", "population")
    ):
        raise InputError(
            "--means gives population-level means; leave out NEW, --kind and --interval."
        )
    if not means.means and means != _MEANS:
        raise InputError("--at, --contrasts and --means-weights need --means COLUMN.")
    rows = None if new is None else file.read(new)
    if is_saved:
        if not isinstance(source := load(data), Fit | StructuredFit | MassPointFit | Draws):
            raise InputError(
                f"{data} holds a {type(source).__name__}, and this command needs the fit or the "
                "draws of a formula model. In Python, marglik.load opens it."
            )
    else:
        built = model.build(str(formula), file.read(data), priors=priors.build())
        source = estimation.run(built, priors != _PRIORS)
    formula, columns, notes = source.model.formula, source.model.coding.columns, _notes(source)
    if means.means:
        given = by_key(means.at, "=", "--at", "days=0,5,9") or {}
        if not isinstance(given, dict):
            raise InputError("Give --at a column and its values, as in 'days=0,5,9'.")
        at = {name: [value.strip() for value in text.split(",")] for name, text in given.items()}
        found = source.marginal_means(
            means.means, means.means_weights, at=at, scale=scale, level=level
        )
        results = {"means": found.table} | (
            {"contrasts": found.contrasts()} if means.contrasts else {}
        )
        tables = {key: each.reset_index(allow_duplicates=True) for key, each in results.items()}
        notes.append(str(found.sections()[-1]))
    else:
        predicted = source.predict(
            rows,
            kind,
            scale=scale,
            interval=interval,
            level=level,
            uncertainty=uncertainty,
            new_groups=new_groups,
            trials=int(trials) if trials and trials.isdecimal() else trials,
            times=None if times is None else times.split(","),
            seed=int(source.tree.attrs["seed"]) if isinstance(source, Draws) else None,
            workers=estimation.workers,
        )
        rows = pd.DataFrame(dict(columns)) if rows is None else rows
        read = [name for name in rows if name in columns]
        own = rows[read].convert_dtypes()
        if predicted.index.nlevels > 1:  # A line for each time or category.
            predicted = predicted.reset_index(-1)
            own = own.loc[predicted.index]
        tables, results = (
            {"predictions": pd.concat([own, predicted], axis=1).reset_index(drop=True)},
            {"predictions": predicted},
        )
        notes += predicted.attrs["notes"]
    notes = list(filter(None, notes))
    tables = {key: _apart(each, len(results[key].columns)) for key, each in tables.items()}
    if output is not None:
        _write(output, next(iter(tables.values())))
        notes.append(f"Wrote {len(tables.pop(next(iter(tables)))):,} rows to {output}.")
    if as_json:
        records = {
            key: each.astype(object).where(each.notna(), None).to_dict("records")
            for key, each in tables.items()
        }
        return to_json(
            {"formula": formula, "scale": scale, "level": level, **records, "notes": notes}
        )
    sections = [_shown(each, len(results[key].columns)) for key, each in tables.items()]
    return as_text([*sections, "\n".join(notes)])


def _apart(table: pd.DataFrame, results: int) -> pd.DataFrame:
    """The table with a user's column renamed if it has the name of one of the last ``results``."""
    own, taken = list(table.columns[:-results]), list(table.columns[-results:])
    return table.set_axis([f"{n} (data)" if n in taken else n for n in own] + taken, axis=1)


def _shown(table: pd.DataFrame, results: int) -> Section:
    cells = {
        name: column.astype(object).fillna("").map(str)
        for name, column in table.iloc[:, :-results].items()
    }
    for name, column in table.iloc[:, -results:].items():
        if name in ("category", "time"):
            cells[name] = column.map(str if name == "category" else "{:.10g}".format)
        elif name != "df" or not (column == float("inf")).any():
            cells[name] = column.map(probability if str(name).startswith("p_") else number)
    return pd.DataFrame(cells).set_axis(pd.RangeIndex(1, len(table) + 1))


def _write(path: Path, table: pd.DataFrame) -> None:
    """A CSV file in which no text of the user's starts a spreadsheet's formula."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    texts = table.select_dtypes(exclude=["number", "bool"])
    safe = table.copy()
    safe[texts.columns] = texts.map(inert)
    safe.rename(columns=inert).to_csv(path, index=False, mode="x")
