"""Draws of a model on the general engine, and their layout in a DataTree."""

import json
import math
from collections.abc import Iterator, Mapping
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from marglik.bayesfactor.subjects import described
from marglik.errors import InputError
from marglik.interface.draws import (
    constant_group,
    plain,
    require_draws_of,
    require_storable,
    row_groups,
    tree_of,
)
from marglik.models.custom import entry_names
from marglik.models.latent import Latent
from marglik.models.model import Model
from marglik.models.parameters import Pointwise
from marglik.models.structured.formula_latent import FormulaLatent
from marglik.models.structured.outcome import Outcome
from marglik.numerics.arrays import Floats
from marglik.samplers import selection
from marglik.samplers.chains import Steps
from marglik.samplers.course import Course
from marglik.samplers.latent import tuning
from marglik.samplers.latent.h_likelihood import h_target
from marglik.samplers.latent.kernel import Transport
from marglik.samplers.latent.target import LatentTarget

if TYPE_CHECKING:
    import xarray as xr

_AXES = ("chain", "draw")
# Random parameters and reported arrays with no more entries than this are diagnosed one by one.
_FEW = 3
# Beside a formula model's variables: the engine's point, for prediction; and the rows' likelihood.
_ENGINE, _ROWS = " engine", " rows"


class LatentDraws:
    """Chains of each parameter and reported quantity, as (chain, draw, ...).

    Attributes
    ----------
    arrays
        The effects, and reported quantities that depend on them, have every ``every``-th draw.
    """

    def __init__(
        self, given: Model | Latent, model: Latent, chains: int, every: int, course: Course
    ) -> None:
        self.given, self.model, self.every, self.course = given, model, every, course
        self.grid, self.fixed = (chains, course.draws), dict[str, float]()
        self.arrays: dict[str, Floats] = {}
        self.stats: dict[str, Floats] = {}
        self.effects: set[str] = set()
        self._pointwise: Pointwise | None = None
        self._stored = np.arange(0)

    def run(self, method: str, target: str, theta: Any, log_likelihood: bool) -> dict[str, Any]:
        """Make the draws, and return what is to be recorded of them."""
        if log_likelihood:
            if not isinstance(self.model, FormulaLatent) or type(self.model.outcome) is not Outcome:
                raise InputError(
                    "This model's likelihood is no sum over rows; drop log_likelihood."
                )
            self._pointwise = Pointwise(self.model.model)
        formula, family, notes = described(self.given)
        attrs: dict[str, Any] = {"formula": formula, "family": family, "target": target}
        attrs["notes"] = notes
        if target == "posterior":
            density = LatentTarget.of_latent(self.model)
            attrs["priors"] = self.model.prior_description
        else:
            density, rule, description, fixed, own = h_target(
                self.model, "adjusted" if theta is None else theta
            )
            self.fixed = dict(fixed)
            attrs |= {"priors": {}, "theta": rule, "theta_description": description}
            attrs |= {"fixed": json.dumps(self.fixed), "notes": (*notes, *own)}
        self._begin(density)
        draw = self._with_effects if density.frames.model.random else self._without_effects
        return attrs | draw(density, method)

    def _with_effects(self, density: LatentTarget, method: str) -> dict[str, str]:
        if method not in ("auto", Transport.name):
            raise InputError(
                f"This model's effects are sampled by one method, {Transport.name!r}; remove "
                f"method={method!r}."
            )
        kernel, starts = tuning.tune(density, self.grid[0], self.course.runner)

        def add(chain: int, first: int, steps: Steps) -> None:
            self._add(chain, first, steps.points[:, density.dimension :], steps.stats)

        self.course.run(kernel, starts, self, add)
        return {"method": kernel.name, "reason": kernel.description}

    def _without_effects(self, density: LatentTarget, method: str) -> dict[str, str]:
        runner = self.course.runner
        kernel, pilot, reason = selection.tune(density, method, runner)
        whitened = kernel.target
        assert isinstance(whitened, LatentTarget)

        def add(chain: int, first: int, steps: Steps) -> None:
            stats = steps.stats | {"lp": steps.stats["lp"] - whitened.log_jacobian}
            self._add(chain, first, whitened.coordinates(steps.points), stats)

        self.course.run(kernel, pilot.resample(self.grid[0], runner.generator()), self, add)
        return {"method": kernel.name, "reason": reason}

    def _begin(self, density: LatentTarget) -> None:
        """Make room for all that varies."""
        model, frames, (chains, draws) = self.model, density.frames, self.grid
        random, varies = np.zeros((2, model.size))
        random[model.places(set(model.random) - set(model.coefficients))] = 1.0
        varies[frames.laplace.inner] = varies[frames.outer.places[density.kept]] = 1.0
        shapes = {}
        for name, (value, slopes) in model.linearised(frames.center).items():
            if isinstance(model, FormulaLatent) and name not in model.variables:
                continue
            slopes.data[:] = 1.0
            is_effect = bool((slopes @ random).any())
            if name in _AXES:
                raise InputError(f"{name!r} cannot name a reported quantity; rename it.")
            if (slopes @ varies).any() and (self.every or not is_effect):
                self.effects |= {name} if is_effect else set()
                shapes[name] = (chains, self._kept(name, draws), *value.shape)
        if not shapes:
            raise InputError("There is nothing to sample and store; keep the effects, or fix less.")
        if isinstance(model, FormulaLatent):
            self._stored = np.flatnonzero((random == 0) | bool(self.every))
            self.effects |= {_ENGINE} if self.effects else set()
            shapes[_ENGINE] = (chains, self._kept(_ENGINE, draws), len(self._stored))
            shapes |= {_ROWS: (chains, draws, len(model.model.rows))} if self._pointwise else {}
        mends = ["fewer draws or chains"]
        mends += ["effects=10 to keep every tenth draw of the effects"] * bool(self.effects)
        require_storable(chains, sum(math.prod(shape[1:]) for shape in shapes.values()), mends)
        self.arrays = {name: np.empty(shape) for name, shape in shapes.items()}

    def _kept(self, name: str, draws: int) -> int:
        return -(-draws // self.every) if name in self.effects else draws

    def _add(self, chain: int, first: int, points: Floats, stats: Mapping[str, Floats]) -> None:
        for name, array in self.arrays.items():
            every = self.every if name in self.effects else 1
            values = self._values(name, points[-first % every :: every])
            array[chain, self._kept(name, first) :][: len(values)] = values
        for name, values in stats.items():
            if name not in self.stats:
                self.stats[name] = np.empty(self.grid)
            self.stats[name][chain, first : first + len(points)] = values

    def _values(self, name: str, points: Floats) -> Floats:
        if name == _ENGINE:
            return points[:, self._stored]
        if name != _ROWS:
            return self.model.evaluated(name, points)
        assert isinstance(self.model, FormulaLatent)
        assert self._pointwise is not None
        both = np.empty((2, len(points), len(self.model.model.rows)))
        for i, point in enumerate(points):
            given = self.model.given(self.model.values_at(point))
            both[0, i], both[1, i] = given.etas[0], given.log_dispersion
        return self._pointwise(*both)

    @property
    def _shown(self) -> dict[str, Floats]:
        return {name: array for name, array in self.arrays.items() if name not in (_ENGINE, _ROWS)}

    def first(self, draws: int) -> dict[str, Floats]:
        """Views of each array's first draws; a statistic's name starts with a colon."""
        arrays = enumerate(self.arrays.items())
        views = {f"array {j}": array[:, : self._kept(name, draws)] for j, (name, array) in arrays}
        return views | {f":{name}": values[:, :draws] for name, values in self.stats.items()}

    def shorten(self, draws: int) -> None:
        """Keep only the first draws."""
        self.arrays = {name: a[:, : self._kept(name, draws)] for name, a in self.arrays.items()}
        self.stats = {name: values[:, :draws] for name, values in self.stats.items()}
        self.grid = self.grid[0], draws

    @property
    def series(self) -> dict[str, Floats]:
        """Each entry's (chain, draw) values, but for those of many effects."""
        if isinstance(self.model, FormulaLatent):
            return dict(_parameter_series(self.model, self.arrays))
        return {
            entry: values
            for name, array in self.arrays.items()
            if name not in self.effects or (self.every == 1 and array[0, 0].size <= _FEW)
            for entry, values in zip(
                entry_names(name, array.shape[2:]),
                np.moveaxis(array.reshape(*self.grid, -1), -1, 0),
                strict=True,
            )
        }

    @property
    def effect_arrays(self) -> dict[str, Floats]:
        """The effects, under the names by which they are diagnosed."""
        named = self._shown.items()
        return {f"ranef_{n.removeprefix('ranef_')}": a for n, a in named if n in self.effects}

    def tree(self, attrs: dict[str, Any]) -> "xr.DataTree":
        """The draws as ArviZ reads them."""
        import xarray as xr

        (chains, draws), groups = self.grid, dict[str, dict[str, Any]](posterior={})
        for name, array in self._shown.items():
            every = self.every if name in self.effects else 1
            own = {f"{name}_dim_{k}": np.arange(n) for k, n in enumerate(array.shape[2:])}
            axes = {"chain": np.arange(chains), "draw": np.arange(0, draws, every)}
            axes |= {plain(k): np.asarray(at) for k, at in (self.model.axes(name) or own).items()}
            group = groups.setdefault("posterior" if every == 1 else "effects", {})
            group[plain(name)] = xr.DataArray(array, axes, list(axes))
        sets = {name: xr.Dataset(variables) for name, variables in groups.items()}
        sets["posterior"].attrs = attrs
        grid = {"chain": np.arange(chains), "draw": np.arange(draws)}
        sets["sample_stats"] = xr.Dataset({k: (_AXES, v) for k, v in self.stats.items()}, grid)
        if isinstance(self.given, Model):
            sets |= row_groups(self.given, self.arrays.get(_ROWS))
            kept = np.arange(0, draws, self.every if _ENGINE in self.effects else 1)
            points = {"point": ((*_AXES, "coordinate"), self.arrays[_ENGINE])}
            sets["engine"] = xr.Dataset(points, grid | {"draw": kept, "coordinate": self._stored})
            sets["engine"].attrs = _signature(self.model)
        return tree_of(sets | constant_group(self.fixed), attrs)


def _parameter_series(latent: FormulaLatent, arrays: Any) -> Iterator[tuple[str, Floats]]:
    for entry, (name, j) in latent.parameter_places.items():
        if (key := name if name in arrays else plain(name)) in arrays:
            array = np.asarray(arrays[key])
            yield entry, array.reshape(*array.shape[:2], -1)[:, :, j]


def stored_series(
    latent: FormulaLatent, tree: "xr.DataTree", effects: bool
) -> list[tuple[str, Floats]]:
    """Each parameter's (chain, draw) values; and each effect's, if asked or if there are none."""
    found = list(_parameter_series(latent, tree["posterior"].to_dataset()))
    source = tree["effects" if "effects" in tree.children else "posterior"]
    for name, own in latent.variables.items() if effects or not found else ():
        if name.startswith("ranef_") and plain(name) in source:
            values = source[plain(name)].to_numpy()
            for (i, level), (j, term) in product(*map(enumerate, own.axes.values())):
                found.append((f"{name[6:]}[{level}] {term}", values[:, :, i, j]))
    return found


def engine_points(model: Model, tree: "xr.DataTree") -> tuple[Floats, bool]:
    """The engine's point at each draw that has effects, chain after chain; and whether it has."""
    require_draws_of(model, tree)
    latent = model.latent
    if latent is None or getattr(tree.get("engine"), "attrs", {}) != _signature(latent):
        raise InputError("These are not draws of that model; pass what sample(model) returned.")
    stored = tree["engine"]["point"]
    points = np.zeros((stored.sizes["chain"] * stored.sizes["draw"], latent.size))
    points[:, stored["coordinate"].to_numpy()] = stored.to_numpy().reshape(len(points), -1)
    return points, stored.sizes["coordinate"] == latent.size


def _signature(latent: Latent) -> dict[str, str]:
    """What tells apart models of one formula."""
    return {"parameters": json.dumps(latent.layout.shapes)}
