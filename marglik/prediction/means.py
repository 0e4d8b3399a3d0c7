"""Marginal means: the fixed part averaged over a grid of the other factors (Searle et al. 1980)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from marglik.errors import InputError, unknown
from marglik.likelihood.estimation import computing
from marglik.models.columns import as_factor
from marglik.models.design import is_factor
from marglik.models.model import Model
from marglik.models.new_rows import Coder, Needs
from marglik.numerics.arrays import Floats
from marglik.prediction.from_draws import mean_error
from marglik.prediction.from_fit import infinite_rows, with_adjusted_limits
from marglik.prediction.source import Source

if TYPE_CHECKING:
    from marglik.prediction.structured import LatentSource

type AnySource = Source | LatentSource

WEIGHTS = ("equal", "population")
MAX_GRID_ROWS = 1_000_000


@dataclass(frozen=True, eq=False)
class Cells:
    """Each mean's linear predictor, ``matrix @ coef + offset``, with aliased columns included."""

    labels: pd.Index
    matrix: Floats
    names: list[str]
    offset: Floats
    coder: Coder
    held: dict[str, float]
    averaged: list[str]


def average_cells(model: Model, by: Sequence[str], at: Mapping[str, Any], weights: str) -> Cells:
    """The cells of ``by``. Covariates are at their means, unless ``at`` gives them values."""
    coding, formula = model.coding, model.coding.formula
    variables = [*dict.fromkeys(v for term in formula.terms for v in term), *formula.offsets]
    names = coding.needs(variables)
    for name in [*by, *at]:
        if name not in names:
            raise unknown("column of the fixed part", name, names)
    if weights not in WEIGHTS:
        raise unknown("weights", weights, WEIGHTS)
    factored = coding.needs(v for v in variables if "factor(" in v.label or v.label[:2] == "C(")
    sizes = model.response.weights * model.response.trials if model.family.weights_count else None
    data = pd.DataFrame(
        {n: coding.columns[n].array[coding.rows] for n in names}, range(len(coding.rows))
    )
    values: dict[str, Any] = {}
    held = {}
    for name in names:
        trained = coding.trained(name)
        if name in at:
            values[name] = pd.unique(pd.Series(at[name]))
            if not len(values[name]) or pd.isna(values[name]).any():
                raise InputError(f"at needs one or more values of {name}, with none missing.")
        elif is_factor(trained) or name in factored:
            values[name] = data[name].to_numpy()[np.unique(as_factor(trained).codes, True)[1]]
        else:
            held[name] = float(np.average(trained, weights=sizes))
            values[name] = [held[name]]
    averaged = [n for n in names if n not in by and len(values[n]) > 1]
    counted = [n for n in averaged if n not in at] if weights == "population" else []
    parts = [pd.DataFrame({n: values[n]}) for n in dict.fromkeys([*by, *names]) if n not in counted]
    shares = np.ones(1)
    if counted:
        codes = data.groupby(counted, observed=True).ngroup().to_numpy()
        parts.append(data[counted].iloc[np.unique(codes, True)[1]])
        shares = np.bincount(codes, sizes).astype(float)
    grid = _crossed(parts)
    levels = [values[name] for name in by] or [["all"]]
    labels: Any = pd.MultiIndex.from_product(levels, names=list(by) or [""])
    given = coding.extras["offset"]
    offset = coding.columns[given].array if isinstance(given, str) else given
    if offset is not None:
        offset = np.average(np.asarray(offset[coding.rows], float), weights=sizes)
    coder = Coder(model, grid, Needs(), {"offset": offset})
    matrix, columns, offsets = coder.fixed()
    shares = np.tile(shares, len(grid) // len(labels) // len(shares))
    both = np.column_stack([matrix, offsets]).reshape(len(labels), len(shares), -1)
    means = shares / shares.sum() @ both
    index = labels if len(by) > 1 else labels.get_level_values(0)
    return Cells(index, means[:, :-1], columns, means[:, -1], coder, held, averaged)


def _crossed(parts: list[pd.DataFrame]) -> pd.DataFrame:
    """Every combination of the parts' rows, the last varying fastest."""
    sizes = [len(part) for part in parts]
    if (count := math.prod(sizes)) > MAX_GRID_ROWS:
        raise InputError(
            f"The grid of all the factors' levels has {count:,} rows; the limit is "
            f"{MAX_GRID_ROWS:,}. Use weights='population', or hold some factors with at=."
        )
    columns, repeats = dict[Any, Any](), count
    for part in parts:
        repeats //= len(part)
        places = np.arange(count) // repeats % len(part)
        columns |= {name: column.array[places] for name, column in part.items()}
    return pd.DataFrame(columns, range(count))


def cell_means(source: AnySource, cells: Cells, scale: str, level: float) -> dict[str, Floats]:
    """The means, with the limits that ``predict`` gives at the population level."""

    def means(at: AnySource) -> dict[str, Floats]:
        return combine_cells(at, cells, None, scale, level)

    if isinstance(source, Source) and source.uncertainty is not None:
        return with_adjusted_limits(source, means, False)
    return means(source)


def combine_cells(
    source: AnySource, cells: Cells, weights: Floats | None, scale: str, level: float
) -> dict[str, Floats]:
    """The means, or the contrasts ``weights @`` means, with their errors."""
    model = source.model
    is_contrast, family = weights is not None, model.family
    is_linear = scale == "link" or family.link == "identity"
    whole, offset = cells.matrix, cells.offset
    if weights is not None and is_linear:  # A contrast can be estimable where its means are not.
        whole, offset, weights = weights @ whole, weights @ offset, None
    matrix = whole[:, [cells.names.index(name) for name in model.coef_names]]
    lost = ~cells.coder.estimable(model.coding.formula.terms, model.coef_names, whole)
    if isinstance(source, Source) and source.uncertainty is not None:
        lost |= infinite_rows(source.uncertainty, matrix)[0]
    link = (source.parameters if isinstance(source, Source) else source).coef @ matrix.T + offset
    values = link if is_linear else family.mean(link)
    if weights is not None:
        values, lost = values @ weights.T, (weights != 0) @ lost
    tails = np.array([[(1 - level) / 2], [(1 + level) / 2]])
    if source.uncertainty is None:
        lower, upper = np.quantile(values, tails[:, 0], axis=0)
        columns = {"estimate": values.mean(axis=0), "se": values.std(axis=0)}
        columns |= {"lower": lower, "upper": upper, "mcse": mean_error(values)}
        columns |= {"p_positive": (values > 0).mean(axis=0)} if is_contrast else {}
        return {name: np.where(lost, np.nan, column) for name, column in columns.items()}
    slope = np.ones(len(matrix)) if is_linear else family.mean_slope(link[0])
    gradient = slope[:, None] * matrix if weights is None else weights * slope @ matrix
    with np.errstate(all="ignore"):
        se, df = _errors(source, gradient)
        reach = special.stdtrit(df, tails) * se
        ends = values + reach if is_linear or is_contrast else family.mean(link + reach / slope)
        columns = {"estimate": values[0], "se": se, "df": df, "lower": ends[0], "upper": ends[1]}
        if is_contrast:
            p_value = np.where(lost, np.nan, 2 * special.stdtr(df, -np.abs(values[0]) / se))
            columns |= {"p_value": p_value, "p_holm": _holm(p_value)}
    return {name: np.where(lost, np.nan, column) for name, column in columns.items()}


def _errors(source: AnySource, gradient: Floats) -> tuple[Floats, Floats]:
    """A fit's standard errors and degrees of freedom for these combinations of coefficients."""
    if not isinstance(source, Source):
        assert source.errors is not None
        return source.errors(gradient)
    assert source.uncertainty is not None
    with computing(source.uncertainty.h):
        se = np.sqrt(np.einsum("ij,ij->i", gradient @ source.uncertainty.coef_covariance, gradient))
        return se, source.uncertainty.degrees_of_freedom(gradient)


def _holm(p_values: Floats) -> Floats:
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    factors = np.isfinite(p_values).sum() - np.arange(len(order))
    adjusted[order] = np.maximum.accumulate(p_values[order] * factors)
    return np.minimum(adjusted, 1.0)
