"""``compare``: posterior probabilities of several models, or of all subsets of one's terms."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from marglik.bayesfactor.averaging import ModelSpace
from marglik.bayesfactor.cross_check import Verdict, cross_check, require_tolerance
from marglik.bayesfactor.custom_checks import UNCHECKED
from marglik.bayesfactor.estimate import Estimate
from marglik.bayesfactor.sampled import Sampled
from marglik.bayesfactor.specified import require_same_improper_parts
from marglik.bayesfactor.structured import specify
from marglik.bayesfactor.subjects import (
    AnyModel,
    comparable_subjects,
    require_any_model,
    subject_of,
)
from marglik.bayesfactor.subsets import Summary, subsets, summarise
from marglik.errors import InputError
from marglik.interface.bayes_factors import recorded
from marglik.interface.bayes_plots import panels
from marglik.interface.bayes_results import Recorded, prior_lines
from marglik.interface.report import Section, from_log
from marglik.models.formula import INTERCEPT
from marglik.models.model import Model
from marglik.numerics.arrays import Flags
from marglik.samplers.density import Density
from marglik.samplers.runner import Runner

_SUBSET_TOLERANCE, _MOST_SHOWN = 0.005, 12


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ModelComparison(Recorded):
    """Several models of one response.

    Attributes
    ----------
    table
        By model, the most probable first: ``log_evidence`` and its ``mcse``; ``log_bf`` against the
        first; ``prior``; and ``probability``, with ``probability_mcse``.
    inclusion
        For subsets, by term: ``prior``, ``probability``, ``probability_mcse``; and ``log_bf``, the
        log of the posterior over the prior odds that it is in the model, with its ``mcse``.
    coef
        For subsets, by coefficient: the model-averaged ``mean``, ``sd`` and the mean's ``mcse``.
        A coefficient is 0 in the models that lack it.
    kept
        For subsets, the terms that every model has besides those that name it.
    """

    kept: tuple[str, ...] = ()
    coef: pd.DataFrame | None = None
    inclusion: pd.DataFrame | None = None
    table: pd.DataFrame

    def plot(self) -> Any:
        """The leading models' probabilities, and the terms'; returns the matplotlib figure."""
        tables = {"model": self.table.head(_MOST_SHOWN), "inclusion": self.inclusion}
        shown = {kind: table for kind, table in tables.items() if table is not None}
        figure, axes = panels(len(shown))
        for ax, (kind, table) in zip(axes, shown.items(), strict=True):
            heights, arms = np.arange(len(table)), 1.96 * table["probability_mcse"]
            ax.barh(heights, table["probability"], xerr=arms, label="posterior")
            ax.plot(table["prior"], heights, "|", color="C1", markersize=12, mew=2, label="prior")
            ax.set_yticks(heights, map(str, table.index), parse_math=False, size="small")
            ax.set(ylim=(len(table) - 0.5, -0.5), xlabel=f"{kind} probability")
        axes[0].legend(loc="lower right")
        return figure

    def sections(self) -> list[Section]:
        table, more = self.table.head(_MOST_SHOWN), len(self.table) - _MOST_SHOWN
        models = {
            "probability": _with_errors(table, "probability", "probability_mcse"),
            "BF to first": [from_log(value, 4) for value in table["log_bf"]],
            "log evidence": _with_errors(table, "log_evidence", "mcse"),
        }
        heading = {
            "Full model": self._model_line(),
            "In every model": ", ".join(self.kept) or "nothing",
        }
        sections: list[Section] = [
            heading if self.inclusion is not None else "",
            pd.DataFrame(models, table.index),
            f"{more:,} more are in .table, or in the JSON." if more > 0 else "",
        ]
        if (terms := self.inclusion) is not None and self.coef is not None:
            cells = {
                "prior": [f"{value:.3f}" for value in terms["prior"]],
                "posterior": _with_errors(terms, "probability", "probability_mcse"),
                "inclusion BF": [from_log(value, 4) for value in terms["log_bf"]],
                "its log": _with_errors(terms, "log_bf", "mcse"),
            }
            averaged = self.coef.map("{:#.4g}".format).assign(
                mcse=self.coef["mcse"].map("{:.2g}".format)
            )
            sections += [pd.DataFrame(cells, terms.index), averaged.rename_axis("model-averaged")]
        return [*sections, prior_lines({"Priors": self.priors}), self._footer()]


def _with_errors(table: pd.DataFrame, column: str, errors: str) -> list[str]:
    return [f"{a:.4f} ± {b:.4f}" for a, b in zip(table[column], table[errors], strict=True)]


def compare(
    models: Mapping[str, AnyModel] | Sequence[AnyModel] | Model,
    *,
    prior: str | Mapping[str, float] = "uniform",
    keep: str | Sequence[str] = (),
    tolerance: float | None = None,
    seed: int | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    progress: bool = True,
) -> ModelComparison:
    """Posterior model probabilities.

    Parameters
    ----------
    models
        Models of the same rows and response, by name. Or one ``Model``, which stands for every
        subset of its fixed terms in which each interaction has its margins.
    prior
        ``"uniform"``; or weights by name; or for subsets ``"size"``, under which every number of
        terms is equally likely.
    keep
        For subsets, the terms that every model has. The intercept and random terms always stay.
    tolerance
        The error of each log evidence; by default about 0.001, and for subsets 0.005.
    seed, workers, executor, progress
        As for ``sample``.

    Examples
    --------
    >>> import marglik as ml
    >>> model = ml.Model("rating ~ complaints + learning + raises", ml.datasets.load("attitude"))
    >>> ml.compare(model, seed=1).table.index[0]
    'complaints'
    """
    require_tolerance(tolerance)
    with Runner(seed, workers, executor, progress) as runner:
        if isinstance(models, Model):
            held = [keep] if isinstance(keep, str) else list(keep)
            return _all_subsets(models, prior, held, tolerance or _SUBSET_TOLERANCE, runner)
        if keep:
            raise InputError("keep is for the subsets of one Model; remove it, or pass one model.")
        return _listed(_by_name(models), prior, tolerance, runner)


def _by_name(models: object) -> dict[str, AnyModel]:
    listed = list(models.values()) if isinstance(models, Mapping) else models
    if not isinstance(listed, list | tuple) or len(listed) < 2:
        raise InputError(
            "compare needs a dict of two or more models, or one Model for its subsets."
        )
    for model in listed:
        require_any_model(model)
    own = [model.formula if isinstance(model, Model) else model.label for model in listed]
    names = [str(name) for name in models] if isinstance(models, Mapping) else own
    if len(set(names)) < len(names):
        raise InputError("Two models have the same name; pass a dict that names each.")
    return dict(zip(names, listed, strict=True))


def _log_priors(prior: Any, names: list[str], sizes: list[int] | None = None) -> Any:
    weights: list[Any] = []
    if isinstance(prior, Mapping) and set(map(str, prior)) == set(names):
        weights = list(map({str(name): value for name, value in prior.items()}.get, names))
    elif isinstance(prior, str) and prior == "uniform":
        weights = [1.0] * len(names)
    elif isinstance(prior, str) and prior == "size" and sizes:
        counts = Counter(sizes)
        weights = [1 / counts[size] for size in sizes]
    if not (
        weights
        and all(isinstance(w, int | float | np.number) and 0 < w < math.inf for w in weights)
    ):
        raise InputError(
            "prior must be 'uniform', or 'size' for subsets, or a dict with a positive weight for "
            f"each of: {', '.join(names[:_MOST_SHOWN])}{', ...' * (len(names) > _MOST_SHOWN)}."
        )
    return np.log(weights) - math.log(sum(weights))


def _tabled(
    names: list[str], log_priors: Any, found: list[Estimate]
) -> tuple[ModelSpace, pd.DataFrame]:
    values, errors = np.array([(estimate.value, estimate.mcse) for estimate in found]).T
    space = ModelSpace(log_priors, values, errors)
    order = np.argsort(-(log_priors + values), kind="stable")
    columns = {"log_evidence": values, "mcse": errors, "log_bf": values - values[order[0]]}
    columns |= {"prior": np.exp(log_priors), "probability": space.shares()[0]}
    columns |= {"probability_mcse": space.probability_errors()}
    return space, pd.DataFrame(columns, pd.Index(names, name="model")).iloc[order]


def _checked(raws: list[Density], tolerance: float | None, which: int, runner: Runner) -> Verdict:
    return cross_check(Sampled(raws[which], runner), "auto", None, tolerance)


def _smaller(model: Model, columns: Flags) -> Model:
    return model.pinned(dict.fromkeys(np.flatnonzero(~columns).tolist(), 0.0))


def _summary(model: Model, tolerance: float, columns: Flags, runner: Runner) -> Summary:
    sampled = subject_of(_smaller(model, columns), runner).sampled
    return summarise(sampled, int(columns.sum()), tolerance)


def _listed(
    models: dict[str, AnyModel], prior: Any, tolerance: float | None, runner: Runner
) -> ModelComparison:
    log_priors, subjects = (
        _log_priors(prior, list(models)),
        comparable_subjects(list(models.values()), runner),
    )
    found, warnings = [], []
    priors: dict[str, str] = {}
    task = partial(_checked, [subject.sampled.raw for subject in subjects], tolerance)
    verdicts = runner.each(task, range(len(subjects)))
    for name, subject, verdict in zip(models, subjects, verdicts, strict=True):
        found.append(verdict.estimates[verdict.method])
        warnings += [f"In {name}: {warning}" for warning in verdict.warnings]
        priors |= {f"{name}: {key}": text for key, text in subject.priors.items()}
    notes = [UNCHECKED] * any(not isinstance(model, Model) for model in models.values())
    record = recorded(next(iter(models.values())), priors, runner, notes, warnings)
    return ModelComparison(table=_tabled(list(models), log_priors, found)[1], **record)


def _all_subsets(
    model: Model, prior: Any, keep: list[str], tolerance: float, runner: Runner
) -> ModelComparison:
    terms, choices = subsets(model, keep)
    names = [" + ".join(choice) or "(none)" for choice in choices]
    log_priors = _log_priors(prior, names, [len(choice) for choice in choices])
    inside = np.array(
        [[t in choice or t not in terms for t in model.design.terms] for choice in choices]
    )
    full = specify(model)
    require_same_improper_parts(full, specify(_smaller(model, inside[0])))
    found, warnings, moments = [], [], np.zeros((4, *inside.shape))
    summaries = runner.each(partial(_summary, model, tolerance), inside)
    for m, (name, columns, summary) in enumerate(zip(names, inside, summaries, strict=True)):
        found.append(summary.evidence)
        moments[:, m, columns] = summary[1:5]
        warnings += [f"In {name}: {warning}" for warning in summary.warnings]
        runner.report("Comparing models", m + 1, len(names))
    space, table = _tabled(names, log_priors, found)
    rows = [space.inclusion(inside[:, model.design.terms.index(term)]) for term in terms]
    headings = ["prior", "probability", "probability_mcse", "log_bf", "mcse"]
    coefs = pd.Index(model.coef_names, name="coefficient")
    kept = [term for term in dict.fromkeys(model.design.terms) if term not in terms]
    notes = [
        f"{', '.join(kept)} carries the overall level, so it is in every model. To test it, write "
        "the formula with an intercept."
    ] * (bool(kept) and not keep and INTERCEPT not in kept)
    return ModelComparison(
        kept=(*kept, *dict.fromkeys(f"effects of {term.grouping.name}" for term in model.random)),
        table=table,
        inclusion=pd.DataFrame(rows, pd.Index(terms, name="term"), headings),
        coef=pd.DataFrame(space.average(*moments).T, coefs, ["mean", "sd", "mcse"]),
        **recorded(model, full.description, runner, notes, warnings),
    )
