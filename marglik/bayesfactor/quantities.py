"""The quantities that a test is about, with their prior and posterior densities for plots."""

import math
from collections.abc import Sequence, Set
from functools import partial

import numpy as np

from marglik.bayesfactor.comparison import Comparison, Quantity
from marglik.bayesfactor.correlations import Stated
from marglik.bayesfactor.hypotheses import Effect, effects_of
from marglik.bayesfactor.prior_share import Combinations, scale_densities
from marglik.bayesfactor.structured import FormulaTarget
from marglik.errors import InputError
from marglik.models.priors import LogScaleDensity
from marglik.numerics.arrays import Floats
from marglik.samplers.marginal.target import MarginalTarget
from marglik.samplers.target import Target

MOST_SHOWN = 6
_DRAWS, _GRID = 4000, 201


def linear_forms(names: Sequence[str], rows: Floats) -> dict[str, tuple[Floats, list[float]]]:
    """The distinct combinations in rows (a, c), by their text, with the values that they meet."""
    found: dict[str, tuple[Floats, list[float]]] = {}
    for row in rows:
        involved = np.flatnonzero(row[:-1]).tolist()
        row = row / row[involved[0]]
        parts = [
            f"{'-+'[int(row[j] > 0)]} {'' if abs(row[j]) == 1 else f'{abs(row[j]):.4g} '}{names[j]}"
            for j in involved
        ]
        if (text := " ".join(parts)[2:]) in found or len(found) < MOST_SHOWN:
            found.setdefault(text, (row[:-1], []))[1].append(0.0 - row[-1])
    return found


def coefficient_quantities(
    raw: Target | MarginalTarget | FormulaTarget, names: Sequence[str], rows: Floats
) -> tuple[Quantity, ...]:
    """One for each combination of the coefficients."""

    def values(row: Floats, parameters: Floats) -> Floats:
        return parameters[:, : len(row)] @ row

    def prior(row: Floats, parameters: Floats, grid: Floats) -> Floats:
        try:
            return Combinations(raw.prior, row[None]).density(grid, raw.log_scale(parameters))
        except InputError:  # It is flat, and both sides fix it.
            return np.full(len(grid), math.nan)

    return tuple(
        Quantity(text, tuple(set(marks)), partial(values, row), partial(prior, row))
        for text, (row, marks) in linear_forms(names, rows).items()
    )


def variance_quantities(raw: Target | MarginalTarget, effects: Set[Effect]) -> tuple[Quantity, ...]:
    """One for each effect's standard deviation, on the column that its prior is for."""
    if isinstance(raw, Target):
        return ()

    # The variance is shown where it is the variance whose prior density is finite at 0.
    powers = np.where(raw.theta_prior.scales[:, 1] == 2, 2, 1)

    def values(column: int, parameters: Floats) -> Floats:
        return np.asarray(raw.prior_sds(parameters)[:, column] ** powers[column])

    def prior(column: int, parameters: Floats, grid: Floats) -> Floats:
        row, grid = raw.theta_prior.scales[column], np.maximum(grid, 1e-6 * grid[-1])
        log_sds = np.log(grid) / powers[column]
        levels = raw.thetas(parameters[:: 1 + len(parameters) // 32])[0][:, -1:]
        logs = scale_densities(LogScaleDensity(*row[:7]), log_sds - row[7] * levels)
        return np.exp(logs).mean(axis=0) / (powers[column] * grid)

    return tuple(
        Quantity(
            "{2}({1} | {0})".format(*effect, "var" if powers[j] == 2 else "sd"),
            (0.0,),
            partial(values, j),
            partial(prior, j),
            0.0,
        )
        for j, effect in enumerate(effects_of(raw.likelihood.target.model))
        if effect in effects
    )


def structured_quantities(
    raw: FormulaTarget, rows: Floats, effects: Set[Effect], correlations: Sequence[Stated]
) -> tuple[Quantity, ...]:
    """The same for a model on the general engine, and its correlation parameters."""
    latent, owners = raw.latent, raw.layout.owners

    def quantity(text: str, entry: int, marks: Set[float]) -> Quantity:
        def prior(parameters: Floats, grid: Floats) -> Floats:
            return raw.along_entry(entry, grid, np.median(raw.values(parameters), axis=0))

        least = raw.layout.lower[entry]
        return Quantity(text, tuple(marks), lambda p: raw.values(p)[:, entry], prior, least)

    found = list(coefficient_quantities(raw, latent.model.coef_names, rows))
    found *= len(latent.means) == 1
    for own in latent.effects:
        for j, name in enumerate(own.term.names):
            if (own.term.group, name) in effects:
                found.append(
                    quantity(f"sd({name} | {own.group})", owners.index(own.sds) + j, {0.0})
                )
    marks: dict[str, set[float]] = {}
    for held, ranges in correlations:
        for name, ends in ({name: (value,) for name, value in held.items()} | dict(ranges)).items():
            if latent.model.fields[name].shown(0.5) == 0.5:  # Else its unit of time is not ours.
                marks.setdefault(name, set()).update(filter(math.isfinite, ends))
    return (*found, *(quantity(name, owners.index(name), own) for name, own in marks.items()))


def curves(comparison: Comparison) -> dict[str, dict[str, Floats]]:
    """For each quantity: its ``marks``, and on a ``grid`` its ``prior`` and ``posterior``."""
    found = {}
    if comparison.full is None or not comparison.quantities:
        return {}
    parameters = comparison.full.raw.plain_parameters(comparison.full.typical(_DRAWS))
    for name, marks, values, prior, least in comparison.quantities[:MOST_SHOWN]:
        draws = values(parameters)
        low, first, third, high = np.quantile(draws, [0.003, 0.25, 0.75, 0.99])
        width = 0.8 * (third - first) * len(np.unique(draws)) ** -0.2 or 1.0
        bulk = np.linspace(max(low - 4 * width, least), high + 4 * width, _GRID)
        ends = min(bulk[0], *marks), max(bulk[-1], *marks)
        margin = 0.12 * (ends[1] - ends[0])
        wide = np.linspace(max(ends[0] - margin, least), ends[1] + margin, _GRID // 2)
        grid = np.unique(np.concatenate([bulk, wide, marks]))
        counts, edges = np.histogram(draws, 128, (bulk[0], bulk[-1]))
        centers = (edges[1:] + edges[:-1]) / 2
        gaps = np.array([grid[:, None] - centers, grid[:, None] + centers - 2 * least]) / width
        heights = np.exp(-0.5 * np.minimum(gaps**2, 1400)).sum(axis=0) @ counts  # Reflected.
        found[name] = {
            "marks": np.array(marks),
            "grid": grid,
            "prior": prior(parameters, grid),
            "posterior": heights / (len(draws) * width * math.sqrt(2 * math.pi)),
        }
    return found
