"""The layout of draws in a DataTree: storing parameters there, and reading them back."""

from collections.abc import Iterator, Mapping
from itertools import combinations, product
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from marglik.errors import InputError
from marglik.models.model import Model
from marglik.models.naming import Naming, correlations_of, deviations_of
from marglik.models.parameters import Parameters, Pointwise, predictors
from marglik.numerics.arrays import Floats

if TYPE_CHECKING:
    import xarray as xr

MAX_STORED_VALUES = 500_000_000
MAX_CHAINS = 1024
_AXES = ("chain", "draw")
_RESERVED = (*_AXES, "term", "coef", "sigma", "shape", "row", "parameter", "fixed")


def plain(name: str) -> str:
    """A slash would start a new group in a netCDF file."""
    return name.replace("/", "÷")


def terms_by_group(model: Model) -> dict[str, list[int]]:
    """Each grouping factor, as variables name it, with its terms."""
    groups: dict[str, list[int]] = {}
    for t, term in enumerate(model.random):
        groups.setdefault(plain(term.grouping.name), []).append(t)
    return groups


class Variable(NamedTuple):
    """A stored array's own axes with their labels, and what messages call each entry."""

    axes: dict[str, Any]
    names: list[str]


def layout(model: Model) -> dict[str, Variable]:
    """Every variable that a model's draws can have."""
    found = {"coef": Variable({"term": list(model.coef_names)}, list(model.coef_names))}
    naming = Naming(model)

    def named(spans: list[slice], terms: list[int]) -> list[str]:
        return [name for t in terms for name in naming.names[spans[t]]]

    for group, terms in terms_by_group(model).items():
        own = [model.random[t] for t in terms]
        names = [name for term in own for name in term.names]
        pairs = [",".join(pair) for term in own for pair in combinations(term.names, 2)]
        columns = {f"{group}_term": names}
        found[f"sd_{group}"] = Variable(columns, named(naming.sds, terms))
        found[f"corr_{group}"] = Variable(
            {f"{group}_pair": pairs}, named(naming.correlations, terms)
        )
        levels = {
            f"{group}_level" if group in _RESERVED else group: own[0].grouping.labels.to_numpy()
        }
        found[f"ranef_{group}"] = Variable(levels | columns, [])
    if model.dispersion is not None:
        axes = {"dispersion_term": list(model.dispersion.names)}
        found["dispersion"] = Variable(axes, naming.names[naming.spread])
    elif own_name := model.family.dispersion:
        found[own_name] = Variable({}, naming.names[naming.spread])
    return {name: v for name, v in found.items() if all(map(len, v.axes.values()))}


def _values(model: Model, name: str, parameters: Parameters) -> Floats:
    kind, _, group = name.partition("_")
    if not group:
        arrays = {"coef": parameters.coef, "dispersion": parameters.dispersion}
        return arrays[name] if name in arrays else np.exp(parameters.dispersion[:, 0])
    parts = []
    for t in terms_by_group(model)[group]:
        root = parameters.roots[t]
        if kind == "ranef":
            parts.append(parameters.effects[t])
        elif kind == "sd":
            parts.append(deviations_of(model.random[t], root))
        else:
            parts.append(correlations_of(root))
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)


def require_storable(chains: int, count: int, mends: list[str]) -> None:
    """Refuse a run that would store too much, at ``count`` numbers a chain."""
    if chains > MAX_CHAINS or chains * count > MAX_STORED_VALUES:
        raise InputError(
            f"This would store {chains * count:,} numbers in {chains:,} chains; the limits are "
            f"{MAX_STORED_VALUES:,} and {MAX_CHAINS:,}. Ask for {', or '.join(mends)}."
        )


class Store:
    """Arrays for a run's draws, refused at once if they would be too large.

    Effects are kept at every ``every``-th draw, or not at all if that is 0.
    """

    def __init__(
        self, model: Model, chains: int, draws: int, every: int, log_likelihood: bool
    ) -> None:
        self.model, self.every, self.grid = model, every, (chains, draws)
        self.layout = {k: v for k, v in layout(model).items() if every or not _is_effect(k)}
        self._shapes = {
            name: (-(-draws // every) if _is_effect(name) else draws, *map(len, axes.values()))
            for name, (axes, _) in self.layout.items()
        }
        count = sum(int(np.prod(shape, dtype=object)) for shape in self._shapes.values())
        count += draws * (2 + (len(model.rows) if log_likelihood else 0))
        mends = ["fewer draws or chains", *["no pointwise log likelihood"] * log_likelihood]
        mends += ["effects=10 to keep every tenth draw of the effects"] * bool(model.random)
        require_storable(chains, count, mends)
        self._pointwise = Pointwise(model) if log_likelihood else None
        self.log_likelihood = np.empty((chains, draws, len(model.rows) * log_likelihood))
        self.arrays: dict[str, Floats] = {}
        self.stats: dict[str, Floats] = {}

    def begin(self, model: Model, kinds: set[str] | None = None) -> None:
        """Make room for these kinds of variable; the model may have lost coefficients."""
        self.model, current = model, layout(model)
        self.layout = {
            name: current[name]
            for name in self.layout
            if name in current and (kinds is None or name.partition("_")[0] in kinds)
        }
        for name, (axes, _) in self.layout.items():
            length = self._shapes[name][0]
            self.arrays[name] = np.empty((self.grid[0], length, *map(len, axes.values())))

    def add(
        self, chain: int, first: int, parameters: Parameters, stats: Mapping[str, Floats]
    ) -> None:
        """Store consecutive draws of a chain."""
        count = len(parameters.coef)
        for name, array in self.arrays.items():
            every = self.every if _is_effect(name) else 1
            values = _values(self.model, name, parameters)[-first % every :: every]
            array[chain, -(-first // every) :][: len(values)] = values
        for name, values in stats.items():
            if name not in self.stats:
                self.stats[name] = np.empty(self.grid)
            self.stats[name][chain, first : first + count] = values
        if pointwise := self._pointwise:
            out = self.log_likelihood[chain, first : first + count]
            for start in range(0, count, pointwise.batch):
                at = slice(start, start + pointwise.batch)
                out[at] = pointwise(*predictors(self.model, parameters.take(at)))

    def _first(self, draws: int) -> dict[str, Floats]:
        ends = {True: -(-draws // max(self.every, 1)), False: draws}
        return {name: array[:, : ends[_is_effect(name)]] for name, array in self.arrays.items()}

    def first(self, draws: int) -> dict[str, Floats]:
        """Views of each array's first draws; a statistic's name starts with a colon."""
        views = {f"array {j}": view for j, view in enumerate(self._first(draws).values())}
        views |= {f":{name}": values[:, :draws] for name, values in self.stats.items()}
        return views | {"log_likelihood": self.log_likelihood[:, :draws]}

    def shorten(self, draws: int) -> None:
        """Keep only the first draws."""
        self.arrays, self.grid = self._first(draws), (self.grid[0], draws)
        self.stats = {name: values[:, :draws] for name, values in self.stats.items()}
        self.log_likelihood = self.log_likelihood[:, :draws]

    def tree(self, attrs: dict[str, Any], fixed: Mapping[str, float]) -> "xr.DataTree":
        """The draws as ArviZ reads them."""
        import xarray as xr

        chains, draws = self.grid
        grid = xr.Coordinates({"chain": np.arange(chains), "draw": np.arange(draws)})
        kept: dict[str, dict[str, Any]] = {"posterior": {}, "effects": {}}
        for name, (axes, _) in self.layout.items():
            group = "effects" if _is_effect(name) and self.every > 1 else "posterior"
            kept[group] |= {name: ((*_AXES, *axes), self.arrays[name]), **axes}
        groups = {"posterior": xr.Dataset(kept["posterior"], grid, attrs)}
        if kept["effects"]:
            thinned = {"chain": np.arange(chains), "draw": np.arange(0, draws, self.every)}
            groups["effects"] = xr.Dataset(kept["effects"], thinned)
        if self.stats:
            groups["sample_stats"] = xr.Dataset(
                {k: (_AXES, v) for k, v in self.stats.items()}, grid
            )
        groups |= row_groups(self.model, self.log_likelihood if self._pointwise else None)
        return tree_of(groups | constant_group(fixed), attrs)


def row_groups(model: Model, log_likelihood: Floats | None) -> "dict[str, xr.Dataset]":
    """The observed response, and its log likelihood as (chain, draw, row) if that is given."""
    import xarray as xr

    response, y = plain(model.response_name), model.response.y
    row = "row" if response != "row" else "row_index"
    response = f"{response}_" if response in _AXES else response
    rows, axes = {row: model.rows}, (row, "column")[: y.ndim]
    groups = {"observed_data": xr.Dataset({response: (axes, y.copy())}, rows)}
    if log_likelihood is not None:
        grid = dict(zip(_AXES, map(np.arange, log_likelihood.shape), strict=False))
        values = {response: ((*_AXES, row), log_likelihood)}
        groups["log_likelihood"] = xr.Dataset(values, grid | rows)
    return groups


def constant_group(fixed: Mapping[str, float]) -> "dict[str, xr.Dataset]":
    """The parameters that are held, if any are."""
    import xarray as xr

    held = {"fixed": (("parameter",), np.array(list(fixed.values())))}
    return {"constant_data": xr.Dataset(held, {"parameter": list(fixed)})} if fixed else {}


def tree_of(groups: "Mapping[str, xr.Dataset]", attrs: dict[str, Any]) -> "xr.DataTree":
    """A tree of these groups."""
    import xarray as xr

    tree = xr.DataTree()  # Given to the constructor, children would be copied.
    tree.children = {name: xr.DataTree(group) for name, group in groups.items()}
    tree.attrs = attrs
    return tree


def _is_effect(name: str) -> bool:
    return name.startswith("ranef_")


def scalars(model: Model, posterior: Any) -> Iterator[tuple[str, Floats]]:
    """Each (chain, draw) series but the effects', named as in ``Fit.parameters``."""
    for name, (_, labels) in layout(model).items():
        if name in posterior and labels:
            array = posterior[name]
            if name == "coef" and hasattr(array, "coords"):
                labels = array["term"].to_numpy().tolist()
            yield from zip(
                labels, np.moveaxis(np.atleast_3d(np.asarray(array)), -1, 0), strict=True
            )


def _group_of_effects(tree: "xr.DataTree") -> Any:
    return tree["effects" if "effects" in tree.children else "posterior"]


def draws_with_effects(tree: "xr.DataTree") -> Any:
    """The labels of the draws that thinning of the effects has left."""
    return _group_of_effects(tree)["draw"].to_numpy()


def named_values(model: Model, tree: "xr.DataTree") -> dict[Any, Any]:
    """Each parameter's fixed value; or its values at those draws, chain after chain."""
    posterior = tree["posterior"].to_dataset().sel(draw=draws_with_effects(tree))
    values: dict[Any, Any] = {}
    if "constant_data" in tree.children:
        values |= tree["constant_data"]["fixed"].to_series().to_dict()
    return values | {name: series.ravel() for name, series in scalars(model, posterior)}


def effect_arrays(model: Model, tree: "xr.DataTree") -> dict[str, Floats]:
    """Each grouping factor's stored effects, as (chain, draw, level, term)."""
    source, arrays = _group_of_effects(tree), {}
    for group, terms in terms_by_group(model).items():
        if f"ranef_{group}" not in source:
            raise InputError(f"The effects of {group} were not stored; sample with effects=True.")
        arrays[model.random[terms[0]].grouping.name] = source[f"ranef_{group}"].to_numpy()
    return arrays


def effect_series(model: Model, tree: "xr.DataTree") -> Iterator[tuple[str, Floats]]:
    """Each effect's (chain, draw) series, named by its group, level and term."""
    for group, array in effect_arrays(model, tree).items():
        levels, names = layout(model)[f"ranef_{plain(group)}"].axes.values()
        for (i, level), (j, name) in product(enumerate(levels), enumerate(names)):
            yield f"{group}[{level}] {name}", array[:, :, i, j]


def require_draws_of(model: Model, tree: "xr.DataTree") -> None:
    """Refuse the draws of another model, or of other data."""
    own = {"formula": model.formula, "family": repr(model.family)}
    if not hasattr(tree, "children") or any(tree.attrs.get(k) != v for k, v in own.items()):
        raise InputError("These are not draws of that model; pass what sample(model) returned.")
    (observed,) = tree["observed_data"].data_vars.values()
    if not np.array_equal(observed, model.response.y, equal_nan=True):
        raise InputError("These draws are for other data; pass what sample(model) returned.")


def stored_parameters(model: Model, tree: "xr.DataTree") -> Parameters:
    """The coefficients, dispersion and effects at each draw that has effects, chain after chain."""
    require_draws_of(model, tree)
    values, effects = named_values(model, tree), []
    count = tree["posterior"].sizes["chain"] * len(draws_with_effects(tree))
    arrays = effect_arrays(model, tree).values()
    for array, terms in zip(arrays, terms_by_group(model).values(), strict=True):
        ends = np.cumsum([len(model.random[t].names) for t in terms])
        effects += np.split(array.reshape(count, *array.shape[2:]), ends[:-1], axis=2)

    def columns(variable: str | None) -> Floats:
        names = layout(model).get(variable or "", Variable({}, [])).names
        return np.array([np.broadcast_to(values[n], count) for n in names]).reshape(-1, count).T

    if model.dispersion is None:
        return Parameters(columns("coef"), np.log(columns(model.family.dispersion)), tuple(effects))
    return Parameters(columns("coef"), columns("dispersion"), tuple(effects))
