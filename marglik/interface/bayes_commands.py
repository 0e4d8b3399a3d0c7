"""The command ``marglik bf``."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from marglik.errors import InputError
from marglik.interface.bayes_factors import bayes_factor
from marglik.interface.comparing import compare
from marglik.interface.options import (
    AsJson,
    FileOptions,
    Flag,
    ModelOptions,
    PriorOptions,
    Repeated,
    require_new_output,
    to_json,
)
from marglik.interface.saving.files import save
from marglik.interface.scheduler import connected
from marglik.interface.sensitivity import sensitivity as over_scales

_FILE, _MODEL, _PRIORS = FileOptions(), ModelOptions(), PriorOptions()
_PICTURES = (".png", ".pdf", ".svg")
Text = Annotated[str | None, Parameter(allow_leading_hyphen=True)]


def bf(
    data: str,
    formula: str,
    /,
    *,
    null: Text = None,
    alternative: Text = None,
    null_prior: Repeated = None,
    null_family: str | None = None,
    null_link: str | None = None,
    sensitivity: Flag = False,
    scales: str | None = None,
    versus: Repeated = None,
    subsets: Flag = False,
    keep: Repeated = None,
    model_prior: str = "uniform",
    method: str = "auto",
    draws: int | None = None,
    tolerance: float | None = None,
    plot: Path | None = None,
    output: Path | None = None,
    seed: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    as_json: AsJson = False,
    model: ModelOptions = _MODEL,
    priors: PriorOptions = _PRIORS,
    file: FileOptions = _FILE,
) -> str:
    """Test a hypothesis with a Bayes factor, or compare several models.

    Parameters
    ----------
    data
        A CSV file, or a bundled data set such as pima_te.
    formula
        The model, as in "y ~ a + b".
    null
        As in "b = 0", "a = b", "a < b < c" or "var(g) = 0"; or the formula of another model.
    alternative
        As in "b > 0"; by default the whole model.
    null_prior
        Like --prior, for a null that is given as a formula and has a prior of its own.
    null_family
        Likewise for --family.
    null_link
        Likewise for --link.
    sensitivity
        Give the Bayes factor over multiples of the tested prior's scale.
    scales
        Those multiples, as in "0.5,1,2"; by default from 1/8 to 8.
    versus
        In place of --null, the formula of a rival model; repeat it for more.
    subsets
        In place of --null, compare all subsets of the terms.
    keep
        A term that every subset has; repeat it for more.
    model_prior
        uniform; or size, under which every number of terms is equally likely.
    method
        auto, savage-dickey, verdinelli-wasserman, chib, chib-jeliazkov, harmonic-mean,
        gelfand-dey, bridge, importance or quadrature.
    draws
        The draws in each of four chains.
    tolerance
        Draw on until the error of log B01 is below this.
    plot
        A new PNG, PDF or SVG file for the result's plots.
    output
        A new netCDF file for the result, which marglik show reads.
    seed
        Makes the run repeatable.
    workers
        The number of threads; by default one a core.
    scheduler
        The address of a Dask scheduler, whose workers then do the work.
    as_json
        Print JSON, keyed as the Python result's attributes are named.
    """
    is_formula, is_curve = "~" in (null or ""), sensitivity or scales is not None
    if (null is not None) + bool(versus) + subsets != 1:
        raise InputError("Give one of --null (as in --null 'x = 0'), --versus and --subsets.")
    for options, given, met, need in (
        (
            "--null-prior, --null-family or --null-link",
            null_prior or null_family or null_link,
            is_formula,
            "the null as a formula, as in --null 'y ~ a'",
        ),
        ("--alternative or --sensitivity", alternative or is_curve, null, "--null"),
        ("--keep or --model-prior", keep or model_prior != "uniform", subsets, "--subsets"),
        (
            "--method or --draws",
            method != "auto" or draws,
            null and not is_curve,
            "--null, without --sensitivity",
        ),
    ):
        if given and not met:
            raise InputError(f"{options} needs {need}.")
    require_new_picture(plot)
    require_new_output(output)
    table = file.read(data)
    full = model.build(formula, table, priors=priors.build())
    run: dict[str, Any] = {"seed": seed, "workers": workers} | (
        {} if tolerance is None else {"tolerance": tolerance}
    )
    hypothesis: Any = null
    if null and is_formula:
        own = replace(priors, prior=null_prior or priors.prior)
        link = null_link or (None if null_family else model.link)
        likelihood = replace(model, family=null_family or model.family, link=link)
        hypothesis = likelihood.build_null(null, table, full, own)
    result: Any
    with connected(scheduler) as run["executor"]:
        if null is None:
            rivals = [model.build_null(text, table, full, priors) for text in versus or ()]
            result = compare(
                [full, *rivals] if rivals else full, prior=model_prior, keep=keep or (), **run
            )
        elif is_curve:
            multiples = None if scales is None else scales.replace(",", " ").split()
            result = over_scales(full, hypothesis, alternative, scales=multiples, **run)
        else:
            result = bayes_factor(full, hypothesis, alternative, method=method, draws=draws, **run)
    if output is not None:
        save(result, output)
    write_picture(result, plot)
    return to_json(result.to_dict()) if as_json else repr(result)


def require_new_picture(plot: Path | None) -> None:
    """Refuse, before any work, a picture that would be overwritten or could not be made."""
    if plot and (plot.exists() or not plot.parent.is_dir() or plot.suffix.lower() not in _PICTURES):
        raise InputError(
            f"Cannot write {plot}: --plot needs a new PNG, PDF or SVG file in a folder that exists."
        )


def write_picture(result: Any, plot: Path | None) -> None:
    """Draw a result's plots into that file, if one is named."""
    if plot:
        import matplotlib

        matplotlib.use("Agg")
        result.plot().savefig(plot, dpi=150)
