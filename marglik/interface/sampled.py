"""``Draws``: prediction and checks from what ``sample`` returns; and ``prior_predictive``."""

import copy
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from marglik.errors import InputError
from marglik.interface import draws as stored
from marglik.interface.checking import Checking
from marglik.interface.latent_draws import engine_points
from marglik.interface.predicting import Column
from marglik.models.model import Model
from marglik.models.naming import Naming
from marglik.prediction.prior import draw_prior
from marglik.prediction.simulation import Simulator, check_size
from marglik.prediction.source import Source
from marglik.prediction.structured import LatentSource
from marglik.samplers.runner import Runner, whole_number
from marglik.samplers.target import require_model

if TYPE_CHECKING:
    import xarray as xr


@dataclass(frozen=True, repr=False, eq=False)
class Draws(Checking):
    """A model with its draws, from either target. It predicts, simulates and checks as a fit does.

    Examples
    --------
    >>> import marglik as ml
    >>> model = ml.Model("type ~ glu", ml.datasets.load("pima_te"), "binomial", "probit")
    >>> draws = ml.Draws(model, ml.sample(model, seed=1))
    >>> draws.predict({"glu": [100, 180]})["estimate"].round(1).tolist()
    [0.2, 0.8]
    """

    model: Model
    tree: "xr.DataTree"

    def __post_init__(self) -> None:
        require_model(self.model)
        self._count  # noqa: B018  # Refuses the draws of another model at once.

    def __repr__(self) -> str:
        return f"Draws({self.model.formula!r}, {self._count:,} draws)"

    @property
    def _count(self) -> int:
        """Of the draws that have effects."""
        own = self._latent_source
        return len(self._source.parameters.coef if own is None else own.points)

    @cached_property
    def _latent_source(self) -> LatentSource | None:
        if self.model.latent is None and "engine" not in getattr(self.tree, "children", ()):
            return None
        points, has_effects = engine_points(self.model, self.tree)
        return LatentSource(self.model.latent or self.model.as_latent(), points, None, has_effects)

    @cached_property
    def _source(self) -> Source:
        model, tree = self.model, self.tree
        model.require_plain()
        groups = getattr(tree, "children", {})
        names = [
            name for g in ("posterior", "effects") if g in groups for name in tree[g].data_vars
        ]
        read = copy.copy(model)
        read.random = model.random if any(str(n).startswith("ranef_") for n in names) else ()
        parameters = stored.stored_parameters(read, tree)
        values, naming = stored.named_values(model, tree), Naming(model)
        table = np.ones((len(parameters.coef), len(naming.names)))
        for j in range(naming.coef.stop, naming.spread.start):
            if (name := naming.names[j]) in values:
                table[:, j] = values[name]
            else:  # The h-likelihood's default holds a ratio to σ, taken at the covariates' means.
                table[:, j] = values[f"{name} / sigma"] * self._typical_sigma(parameters.dispersion)
        return Source(model, parameters._replace(roots=naming.parameters(table).roots))

    def _typical_sigma(self, dispersion: Any) -> Any:
        design = self.model.dispersion
        if design is None:
            return np.exp(dispersion[:, 0])
        return np.exp(dispersion @ design.mean + design.offset.mean())

    def posterior_predictive(
        self,
        data: Any = None,
        conditional: bool = True,
        *,
        new_groups: bool = False,
        offset: Column = None,
        trials: Column = None,
        weights: Column = None,
        seed: int | None = None,
        workers: int | None = None,
        executor: Executor | None = None,
    ) -> "xr.DataTree":
        """A copy of the tree with a response for each draw, which ArviZ's ``plot_ppc_*`` read.

        They go in the group ``posterior_predictive``; for new ``data``, in ``predictions``.
        The arguments are those of ``simulate``, but by default each draw keeps its effects.
        """
        if self.model.response.y.ndim > 1:
            raise InputError(
                f"A {self.model.family.name} response has several columns, which ArviZ's checks do "
                "not read. Use simulate."
            )
        responses = self.simulate(
            self._count,
            conditional,
            data=data,
            new_groups=new_groups,
            offset=offset,
            trials=trials,
            weights=weights,
            seed=seed,
            workers=workers,
            executor=executor,
        )
        tree = self.tree.copy()
        grid = {"chain": tree["posterior"]["chain"].values, "draw": stored.draws_with_effects(tree)}
        group = "posterior_predictive" if data is None else "predictions"
        tree[group] = _responses(self.model, tree, responses, grid, is_own=data is None)
        return tree


def _responses(
    model: Model, tree: "xr.DataTree", values: Any, grid: dict[str, Any], is_own: bool = True
) -> "xr.DataTree":
    """Responses under the name and the axis that the observed ones have."""
    import xarray as xr

    ((name, observed),) = tree["observed_data"].data_vars.items()
    (axis,) = observed.dims
    rows = observed[axis].values if is_own else np.arange(values.shape[1])
    if not model.family.continuous and (values < 2**53).all():
        # ArviZ tells counts from measurements by their type.
        values = values.astype(np.int64)
        tree["observed_data"][str(name)] = observed.astype(np.int64)
    values = values.reshape(*map(len, grid.values()), -1)
    return xr.DataTree(xr.Dataset({name: ((*grid, axis), values)}, grid | {axis: rows}))


def prior_predictive(
    model: Model,
    draws: int = 1000,
    *,
    into: "xr.DataTree | None" = None,
    seed: int | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
) -> "xr.DataTree":
    """Independent draws from the priors, and a response for each.

    Returns a tree with the groups ``prior``, ``prior_predictive`` and ``observed_data``; or a copy
    of ``into``, the result of ``sample``, with those added.

    Raises
    ------
    InputError
        If a prior is improper, as the defaults for a Gaussian intercept and σ are.
    """
    require_model(model)
    model.require_plain()
    count = whole_number("draws", draws, 1)
    if into is not None and getattr(into, "attrs", {}).get("formula") != model.formula:
        raise InputError("into must be what sample returned for this model.")
    check_size(count, len(model.rows))
    store = stored.Store(model, 1, count, 1, False)
    with Runner(seed, workers, executor) as runner:
        parameters = draw_prior(model, count, runner.generator())
        responses = Simulator(model, model.family, parameters, np.arange(count)).run(runner)
    store.begin(model)
    store.add(0, 0, parameters, {})
    own = store.tree({"formula": model.formula, "seed": str(runner.seed)}, {})
    tree = own.drop_nodes("posterior") if into is None else into.copy()
    tree["prior"] = own["posterior"].copy()
    grid = {"chain": np.arange(1), "draw": np.arange(count)}
    tree["prior_predictive"] = _responses(model, tree, responses, grid)
    return tree
