"""``sample``: draws as a DataTree that ArviZ reads."""

import json
import os
import warnings
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from marglik.bayesfactor.subjects import latent_of, require_any_model
from marglik.errors import InputError, ReliabilityWarning, unknown
from marglik.interface.conditional_draws import add_pivots
from marglik.interface.custom_draws import CustomDraws
from marglik.interface.draws import Store, scalars
from marglik.interface.latent_draws import LatentDraws
from marglik.interface.report import VERSION
from marglik.models.custom import CustomModel
from marglik.models.latent import Latent
from marglik.models.model import Model
from marglik.models.parameters import Parameters
from marglik.numerics.arrays import Floats
from marglik.samplers import selection
from marglik.samplers.chains import Steps
from marglik.samplers.checkpoint import Checkpoint, digest
from marglik.samplers.conditional import conditional_target, is_plain, plain_posterior
from marglik.samplers.course import Course
from marglik.samplers.diagnostics import MAX_RHAT, MIN_ESS, mixing_by_coordinate
from marglik.samplers.mixed import tuning
from marglik.samplers.mixed.h_likelihood import h_target
from marglik.samplers.mixed.target import MixedTarget
from marglik.samplers.runner import Runner, whole_number
from marglik.samplers.target import Target

if TYPE_CHECKING:
    import xarray as xr

TARGETS = ("posterior", "h-likelihood", "conditional")
# Among thousands of effects some pass the usual limit by chance.
_MAX_EFFECT_RHAT = 1.1


def sample(
    model: Model | CustomModel | Latent,
    draws: int = 1000,
    chains: int = 4,
    *,
    method: str = "auto",
    target: str = "posterior",
    theta: str | Mapping[str, float] | None = None,
    effects: bool | int = True,
    warmup: int | None = None,
    log_likelihood: bool = False,
    seed: int | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
) -> "xr.DataTree":
    """Draw from a model's posterior, or from its h-likelihood.

    Parameters
    ----------
    draws, chains
        The draws kept in each chain, and the number of chains.
    method
        ``"auto"``, ``"gibbs"``, ``"independence"``, ``"random-walk"`` or ``"hamiltonian"``.
        Mixed models and the h-likelihood take the first two and the last.
    target
        ``"posterior"``; or, with no priors, ``"h-likelihood"`` or ``"conditional"``. The last is
        for regression-scale models, given their configuration: see ``conditional_intervals``.
    theta
        How the h-likelihood treats the variance parameters. ``"adjusted"``, the default, fixes them
        by adjusted profiling and draws σ by its pivot. ``"adjusted-reml"`` and ``"reml"`` fix σ
        too, and ``"plug-in"`` and ``"plug-in-ml"`` the coefficients as well. ``"flat-variance"``
        and ``"flat-sd"`` sample them. A dict fixes them at its values, named as in
        ``Fit.parameters``.
    effects
        False stores no random effects. A number k stores every k-th draw of them, in the group
        ``effects``.
    warmup
        The draws that each chain discards after tuning; by default as the kernel needs.
    log_likelihood
        Whether to store each row's log likelihood at each draw, which ``az.loo`` needs.
    seed
        One seed gives the same draws at any number of workers. If left out, one is drawn and
        recorded.
    workers, executor
        The number of threads (by default one a core), or any ``concurrent.futures`` executor
        or Dask client.
    progress
        Whether a long run shows a progress bar.
    checkpoint
        A file in which the run is saved as it goes. If it exists, the run resumes from it, and ends
        with the same draws as if it had never stopped.

    Returns
    -------
    xarray.DataTree
        ``posterior["coef"]`` is (chain, draw, term); ``sigma`` or ``shape`` stands beside it,
        and for a grouping factor g, ``sd_g``, ``corr_g`` and ``ranef_g``. A ``CustomModel``
        has its own parameters instead.
        ``attrs`` has ``method``, ``reason``, ``diagnosis``, ``priors``, ``notes`` and ``seed``;
        for the h-likelihood also ``theta`` and ``fixed``.

    Warns
    -----
    ReliabilityWarning
        If R-hat is above 1.01 or the effective sample size is below 400; or if Ctrl-C cut the run
        short, when the draws so far are returned and ``attrs["interrupted"]`` is 1.

    Examples
    --------
    >>> import marglik as ml
    >>> model = ml.Model("type ~ glu", ml.datasets.load("pima_te"), "binomial", "probit")
    >>> ml.sample(model, seed=1).posterior["coef"].shape
    (4, 1000, 2)
    """
    require_any_model(model)
    if target not in TARGETS:
        raise unknown("target", target, TARGETS)
    if theta is not None and target != "h-likelihood":
        raise InputError("theta is for the h-likelihood; add target='h-likelihood', or remove it.")
    draws, chains = whole_number("draws", draws, 1), whole_number("chains", chains, 1)
    warmup = None if warmup is None else whole_number("warmup", warmup, 0)
    every = int(effects) if isinstance(effects, bool) else whole_number("effects", effects, 0)
    given = conditional_target(model) if target == "conditional" else None
    file = None
    if checkpoint is not None:
        settings = {"draws": draws, "chains": chains, "method": method, "target": target}
        settings |= {"theta": repr(theta), "effects": every, "warmup": warmup}
        settings |= {"seed": seed if seed is None else whole_number("seed", seed, 0)}
        settings |= {"log_likelihood": bool(log_likelihood), "version": VERSION}
        file = Checkpoint(checkpoint, settings | _identity(model))
        seed = file.settings["seed"]
    runner = Runner(seed, workers, executor, progress)
    if file:
        file.settings["seed"] = runner.seed
    course = Course(draws, warmup, runner, file)
    if isinstance(model, CustomModel):
        if target != "posterior" or log_likelihood:
            raise InputError("A CustomModel has only a posterior, and no rows; remove that option.")
        with runner:
            own = CustomDraws(model, chains, method, course)
            return own.tree(_recorded(own.attrs, _diagnose(own.series, {}, method), course))
    if (latent := latent_of(model)) is not None:
        with runner:
            made = LatentDraws(model, latent, chains, every, course)
            attrs = made.run(method, target, theta, log_likelihood)
            diagnosis = _diagnose(made.series, made.effect_arrays, "auto")
            return made.tree(_recorded(attrs, diagnosis, course))
    assert isinstance(model, Model)
    store = Store(model, chains, draws, every, log_likelihood)
    with runner:
        run = _Run(store, method, course)
        fixed: Mapping[str, float] = {}
        if target == "h-likelihood":
            attrs, fixed = _h_likelihood(model, "adjusted" if theta is None else theta, run)
        elif given:
            attrs = _posterior(model, given.target, run) | {"priors": {}}
        elif is_plain(model) and (model.dispersion is None or not model.family.is_normal):
            attrs = _posterior(model, plain_posterior(model), run)
        else:
            attrs = _mixed_posterior(model, run)
        diagnosis = _diagnose(dict(scalars(store.model, store.arrays)), store.arrays, method)
    about = {"formula": model.formula, "family": repr(model.family), "target": target}
    tree = store.tree(_recorded(about | {"notes": model.notes} | attrs, diagnosis, course), fixed)
    if given:
        add_pivots(tree, given)
    return tree


def _identity(model: object) -> dict[str, Any]:
    """What tells a checkpoint of another model at once, before any tuning."""
    if not isinstance(model, Model):
        return {"model": type(model).__name__}
    columns = [*model.response[:3], *model.design.matrix.T, model.design.offset]
    columns += [term.grouping.codes for term in model.random]
    return {"model": f"{model.formula}; {model.family!r}", "data": digest(columns)}


def _recorded(attrs: dict[str, Any], diagnosis: str, course: Course) -> dict[str, Any]:
    """The attributes as a netCDF file can hold them; a diagnosis is also issued as a warning."""
    runner = course.runner
    if course.kept < course.draws:
        attrs = attrs | {"interrupted": 1}
        cut = f"Interrupted after {course.kept:,} of {course.draws:,} draws a chain."
        diagnosis = f"{cut} {diagnosis}".strip()
    if diagnosis:
        warnings.warn(diagnosis, ReliabilityWarning, stacklevel=3)
    return attrs | {
        "diagnosis": diagnosis or "R-hat and effective sample sizes are good.",
        "priors": json.dumps(attrs["priors"]),
        "notes": " ".join(attrs["notes"]),
        "seed": runner.seed if runner.seed < 2**63 else str(runner.seed),
        "inference_library": "marglik",
        "inference_library_version": VERSION,
    }


class _Run(NamedTuple):
    store: Store
    method: str
    course: Course

    def require_something(self) -> None:
        if not self.store.arrays:
            raise InputError("There is nothing to sample and store; add a term, or fix less.")


def _posterior(model: Model, posterior: Target, run: _Run) -> dict[str, Any]:
    store, method, course = run
    runner = course.runner
    store.begin(model)
    run.require_something()
    kernel, starts, reason = selection.prepared(posterior, method, store.grid[0], runner)
    coefs = len(model.coef_names)

    def add(chain: int, first: int, steps: Steps) -> None:
        points, stats = steps
        stats.pop("ordinate", None)
        if "lp" in stats:
            stats["lp"] = stats["lp"] - kernel.target.log_jacobian
        values = kernel.target.parameters(points)
        store.add(chain, first, Parameters(values[:, :coefs], values[:, coefs:]), stats)

    course.run(kernel, starts, store, add)
    return {"method": kernel.name, "reason": reason, "priors": posterior.prior.description}


def _mixed_posterior(model: Model, run: _Run) -> dict[str, Any]:
    target = MixedTarget.posterior(model)
    target.require_proper()
    run.store.begin(model)
    priors = {**target.prior.description, **target.theta_prior.description}
    return _blocked(target, run, lambda points, _: points) | {"priors": priors}


def _h_likelihood(
    model: Model, theta: Any, run: _Run
) -> tuple[dict[str, Any], Mapping[str, float]]:
    found = h_target(model, theta)
    target, kinds = found.target, {"coef", "ranef"}
    if target.free[: target.slopes.start].any():
        kinds |= {"sd", "corr"}
    if found.pivot or target.free[target.slopes.start :].any():
        kinds |= {"sigma", "shape", "dispersion"}
    run.store.begin(target.model, kinds)
    attrs = _blocked(target, run, found.finish) | {"priors": {}, "theta": found.rule}
    attrs |= {"theta_description": found.description, "fixed": json.dumps(found.fixed)}
    return attrs | {"notes": (*target.model.notes, *found.notes)}, found.fixed


def _blocked(target: MixedTarget, run: _Run, finish: Any) -> dict[str, Any]:
    store, method, course = run
    run.require_something()
    chains, rng = store.grid[0], course.runner.generator()
    kernel, trial = tuning.tune(target, method, course.runner)
    starts = trial[np.linspace(len(trial) - 1, 0, chains, endpoint=False).astype(int)]

    def add(chain: int, first: int, steps: Steps) -> None:
        store.add(chain, first, kernel.target.parameters(finish(steps.points, rng)), steps.stats)

    course.run(kernel, starts, store, add, [rng])
    return {"method": kernel.method, "reason": kernel.description}


def _diagnose(series: Mapping[str, Floats], arrays: Mapping[str, Floats], method: str) -> str:
    """What is wrong with the chains, in plain words; empty if nothing is."""
    names, faults = list(series), []
    if series:
        results = mixing_by_coordinate(np.stack(list(series.values()), axis=-1))
        ess, rhat = np.array(results, dtype=float).T
        if rhat.max() > MAX_RHAT:
            faults.append(
                f"The chains disagree about {names[rhat.argmax()]} (R-hat {rhat.max():.3f}; it "
                f"should be below {MAX_RHAT})."
            )
        if ess.min() < MIN_ESS:
            faults.append(
                f"The draws of {names[ess.argmin()]} are worth only {ess.min():.0f} independent "
                f"ones (ESS should be {MIN_ESS} or more)."
            )
    for name, array in arrays.items():
        if name.startswith("ranef_") and (worst := _largest_rhat(array)) > _MAX_EFFECT_RHAT:
            faults.append(f"The chains disagree about an effect of {name[6:]} (R-hat {worst:.2f}).")
    mend = "Ask for more draws" + ("." if method == "auto" else ", or use method='auto'.")
    return " ".join([*faults, mend]) if faults else ""


def _largest_rhat(array: Any) -> float:
    """Of (chain, draw, ...) values, without splitting or ranking them."""
    if len(array) < 2 or array.shape[1] < 100:
        return 1.0
    within = np.mean([chain.var(axis=0) for chain in array], axis=0)
    between = array.mean(axis=1).var(axis=0, ddof=1)
    return float(np.sqrt(1 + between / (within + 1e-300)).max())
