"""The smaller model that a hypothesis makes of a formula's, and how one model lies in another."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import qr

from marglik.bayesfactor.correlations import spellings
from marglik.bayesfactor.linear import Solution
from marglik.bayesfactor.statements import Statements, parse
from marglik.errors import InputError
from marglik.models.columns import as_factor
from marglik.models.design import Design, is_factor
from marglik.models.model import Model
from marglik.models.prior_assignment import find_effects
from marglik.models.random_terms import RandomTerm
from marglik.numerics.arrays import Floats

#: A grouping factor's name, and the name of a column whose effect varies by it.
type Effect = tuple[str, str]


@dataclass(frozen=True, eq=False)
class Restriction:
    """The smaller model is the larger at ``coef = origin + basis @ ψ``.

    The tested parameters are θ = ``tested @ (coef - origin)``, which it sets to 0, and the
    nuisance is ψ = ``nuisance @ (coef - origin)``. The map to (θ, ψ) has determinant ±1.
    """

    origin: Floats
    basis: Floats
    tested: Floats
    nuisance: Floats

    @classmethod
    def of(cls, solution: Solution) -> "Restriction":
        origin, basis, kept, tested = solution
        return cls(origin, basis, tested, np.eye(len(origin))[kept])


def read(model: Model, text: str | None) -> Statements:
    """A hypothesis on a model. A factor's level stands for its coefficient, a reference for 0.

    The parameters of its fields follow the coefficients.
    """
    design = model.design
    meanings: dict[str, list[list[int]]] = {}
    for (variable,) in (term for term in model.coding.formula.terms if len(term) == 1):
        if text and is_factor(values := model.coding.trained_value(variable)):
            for order, level in enumerate(as_factor(values).categories.tolist()):
                name = f"{variable.label}{level}"
                at = [design.names.index(name)] if name in design.names else []
                for key in (str(level), name) if at or order == 0 else ():
                    meanings.setdefault(key, []).append(at)
    levels = {level: found[0] for level, found in meanings.items() if len(found) == 1 and level}

    size, correlations = len(design.names), spellings(model)

    def find(name: str) -> list[int]:
        if name.strip("`") in correlations:
            return [size + correlations[name.strip("`")]]
        try:
            return design.find(name)
        except InputError as error:  # The notes say if it was dropped as aliased.
            if name.strip("`") in levels:
                return levels[name.strip("`")]
            hints = ["For a random effect, write var(g) = 0 or var(x | g) = 0."] * bool(
                effects_of(model)
            )
            hints += [f"For a correlation, write {name} = 0." for name in model.fields]
            raise InputError(" ".join([str(error), *hints, *model.notes])) from None

    # A level such as 1-2 or <5 is arithmetic unless it is in backticks.
    words = [level for level in levels if level[0].isalpha()]
    names = [*design.names, *design.terms, *words, *correlations]
    return parse(text, size + len(model.fields), names, find)


def effects_of(model: Model) -> list[Effect]:
    """Each column of each random term."""
    return [(term.group, name) for term in _with_variances(model) for name in term.names]


def _with_variances(model: Model) -> list[RandomTerm]:
    return [term for term in model.terms if term.role != "residual"]


def named_effects(model: Model, keys: tuple[str, ...]) -> set[Effect]:
    """The effects that keys such as ``"g"`` and ``"x | g"`` name."""
    if keys and not effects_of(model):
        raise InputError(f"The model has no random effects; add (1 | {keys[0]}) to its formula.")
    return {effect for key in keys for effect in find_effects(key, _with_variances(model))[1]}


def restricted(
    model: Model, solution: Solution, absent: set[Effect], held: Mapping[str, float] | None = None
) -> Model:
    """The model that meets some equalities, lacks some random effects and holds correlations."""
    origin, basis, kept, _ = solution
    gone = {j: origin[j] for j in range(len(origin)) if j not in kept}
    smaller, design = (model.pinned(gone) if gone else model).without_effects(absent), model.design
    if basis[list(gone)].any():
        matrix, mean, spread = design.matrix @ basis, design.mean @ basis, design.spread @ basis
        smaller.design = replace(smaller.design, matrix=matrix, mean=mean, spread=spread)
    for name, value in (held or {}).items():
        smaller = smaller.holding(name, value)
    return smaller


def center_of(design: Design, rows: Floats) -> Floats:
    """The smallest standardised coefficients that best meet a · coef + c = 0 for rows (a, c)."""
    sizes = np.linalg.norm(design.spread, axis=0)
    sizes[sizes == 0] = 1.0
    slopes = rows[:, :-1] / sizes
    norms = np.linalg.norm(slopes, axis=1, keepdims=True)
    center = np.linalg.lstsq(slopes / norms, -rows[:, -1:] / norms)[0][:, 0]
    return (
        np.where(np.abs(center) < 1e-13 * np.abs(rows[:, -1:] / norms).max(), 0.0, center) / sizes
    )


def nest(model: Model, null: Model) -> Restriction | None:
    """How the coefficients of ``null`` lie among those of ``model``, if they do."""
    design, small = model.design, null.design
    wanted = np.column_stack([small.matrix, small.offset - design.offset])
    solution = _express(design, wanted, (*small.names, "the offset"))
    if type(null.family) is not type(model.family) or solution is None:
        return None
    basis, origin = solution[:, :-1], solution[:, -1]
    size, free = basis.shape
    if free > size:
        return None
    # The coefficients that the null determines best stay with the nuisance.
    scaled = basis * np.linalg.norm(design.moments, axis=0)[:, None]
    order = qr(np.linalg.qr(scaled).Q.T, pivoting=True, mode="r")[1] if free else np.arange(size)
    square = np.hstack([np.eye(size)[:, np.sort(order[free:])], basis])
    sign, log_volume = np.linalg.slogdet(square)
    if sign == 0:
        return None
    square[:, : min(size - free, 1)] *= math.exp(-log_volume)
    inverse = np.linalg.inv(square)
    return Restriction(origin, basis, inverse[: size - free], inverse[size - free :])


def _express(design: Design, wanted: Floats, names: tuple[str, ...]) -> Floats | None:
    """The coefficients with which the design gives each wanted column, if it can."""
    solution = np.zeros((len(design.names), len(names)))
    positions = {name: j for j, name in enumerate(design.names)}
    unmatched = []
    for k, (name, column) in enumerate(zip(names, wanted.T, strict=True)):
        if name in positions and np.array_equal(design.matrix[:, positions[name]], column):
            solution[positions[name], k] = 1.0
        elif column.any():
            unmatched.append(k)
    if unmatched:
        sizes = np.linalg.norm(design.matrix, axis=0) + 1e-300
        norms = np.linalg.norm(wanted[:, unmatched], axis=0)
        found = np.linalg.lstsq(design.matrix / sizes, wanted[:, unmatched] / norms)[0]
        found[np.abs(found) < 1e-11] = 0.0
        solution[:, unmatched] = found / sizes[:, None] * norms
        misses = np.linalg.norm(design.matrix @ solution - wanted, axis=0)[unmatched] / norms
        if misses.max() > 1e-9:
            return None
    return solution
