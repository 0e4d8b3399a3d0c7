"""Statements about the correlation parameter of an AR(1) series or a neighbour graph."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from marglik.bayesfactor.statements import Statements
from marglik.errors import InputError
from marglik.models.model import Model


class Stated(NamedTuple):
    """By name: the values that some are held at, and the ranges (as the engine has them)."""

    held: Mapping[str, float]
    ranges: Mapping[str, tuple[float, float]]


def spellings(model: Model) -> dict[str, int]:
    """Each way to write one, with its place among them; a short one if it is unambiguous."""
    found: dict[str, set[int]] = {}
    for j, name in enumerate(model.fields):
        for spelling in (name, name.replace(" ", "_", 1), name.partition(" ")[0], "rho"):
            found.setdefault(spelling, set()).add(j)
    return {
        spelling: min(places)
        for spelling, places in found.items()
        if len(places) == 1 and spelling not in model.coef_names
    }


def parted(model: Model, text: Statements) -> tuple[Statements, Stated]:
    """What a hypothesis says of the coefficients, and of these parameters, which follow them."""
    fields, size = model.fields, len(model.coef_names)
    held: dict[str, float] = {}
    ranges: dict[str, tuple[float, float]] = {}
    is_own = [rows[:, size:-1].any(axis=1) for rows in text[:2]]
    is_negated = text.outside and bool(is_own[1].any())
    for is_equality, rows, own in zip((True, False), text[:2], is_own, strict=True):
        for row in -rows[own] if is_negated else rows[own]:
            (involved,) = np.nonzero(row[:-1])
            name, value = list(fields)[involved[-1] - size], 0.0 - row[-1] / row[involved[-1]]
            if len(involved) > 1 or (is_negated and len(text.inequalities) > 1):
                raise InputError(f"Compare {name} with a number, as in '{name} = 0' or '> 0'.")
            if is_equality and held.setdefault(name, value) != value:
                raise InputError(f"The equalities give {name} two values.")
            if not is_equality:
                (low, high), end = (
                    ranges.get(name, (-math.inf, math.inf)),
                    fields[name].unshown(value),
                )
                ranges[name] = (
                    (max(low, end), high) if row[involved[0]] > 0 else (low, min(high, end))
                )
    columns = [*range(size), -1]
    equalities, inequalities = (
        r[~own][:, columns] for r, own in zip(text[:2], is_own, strict=True)
    )
    rest = text._replace(equalities=equalities, inequalities=inequalities)
    return rest._replace(outside=text.outside and not is_negated), Stated(held, ranges)
