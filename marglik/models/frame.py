"""The model frame: every variable of a model, evaluated on the rows that have no missing value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from marglik.errors import InputError
from marglik.models.columns import (
    Levels,
    Table,
    Values,
    check_text,
    lookalikes,
    read_column,
    read_levels,
)
from marglik.models.expressions import Expression, Functions
from marglik.numerics.arrays import Floats, Integers


@dataclass(frozen=True)
class Frame:
    """Variables and extras (weights, an offset) on the kept ``rows``, as positions in the table."""

    values: Mapping[Expression, Values]
    extras: Mapping[str, Floats]
    rows: Integers
    notes: tuple[str, ...]
    groups: Mapping[Expression, Levels]

    def numbers(self, variable: Expression) -> Floats:
        """A variable that must be one column of numbers."""
        return _one_numeric_column(variable.label, self.values[variable])


def build_frame(
    table: Table,
    variables: Sequence[Expression],
    extras: Mapping[str, object],
    functions: Functions,
    groups: Sequence[Expression] = (),
) -> Frame:
    """Evaluate ``variables`` and ``extras``; an extra is a column's name or one number a row."""
    groups_by = {group: group.plain_column for group in groups}
    for name in [*groups_by.values(), *(v.plain_column for v in variables if not v.is_column)]:
        if name is not None:
            table.require_labels(name)
    computed = [group for group, name in groups_by.items() if name is None]
    needed = [name for v in [*variables, *computed] for name in v.columns(table.names)]
    raw = {
        name: table[name] for name in dict.fromkeys([*needed, *filter(None, groups_by.values())])
    }
    given = {
        role: _extra(table, role, extra) for role, extra in extras.items() if extra is not None
    }
    rows, notes = _usable_rows(len(table), raw, given)

    def kept(column: pd.Series) -> pd.Series:
        return column if len(rows) == len(table) else column.iloc[rows]

    def read(name: str, column: pd.Series) -> Values:
        values = read_column(name, kept(column))
        _check_finite(name, values, rows)
        return values

    columns = {name: read(name, raw[name]) for name in dict.fromkeys(needed)}
    values = {}
    for variable in [*variables, *computed]:
        for name in variable.columns(table.names):
            column = columns[name]
            is_text = not isinstance(raw[name].dtype, pd.CategoricalDtype)
            is_told = any(call in variable.label for call in ("factor(", "as.numeric("))
            if isinstance(column, pd.Categorical) and is_text and not is_told:
                is_from_file = table.is_text_of_file(name) and variable.is_column
                check_text(name, column, raw[name], is_from_file)
        value = variable.evaluate(columns, functions)
        if value.ndim not in (1, 2) or len(value) != len(rows):
            raise InputError(f"{variable.label} must give one value for each row of the data.")
        _check_finite(variable.label, value, rows)
        values[variable] = value
    numbers = {}
    for role, extra in given.items():
        if isinstance(value := read(role, extra), pd.Categorical):
            check_text(role, value, extra, False)
        numbers[role] = _one_numeric_column(role, value)
    if "weights" in numbers and (negative := numbers["weights"] < 0).any():
        row = rows[negative.argmax()] + 1
        raise InputError(f"The weight in row {row} is negative; weights must be 0 or more.")
    levels = {
        group: read_levels(group.label, values[group] if name is None else kept(raw[name]))
        for group, name in groups_by.items()
    }
    for group, (_, labels) in levels.items():
        is_text = group.is_column and labels.dtype == object
        if is_text and (alike := lookalikes(group.label, map(str, labels))):
            notes += (f"{alike} They count as different groups.",)
    return Frame(values, numbers, rows, notes, levels)


def _extra(table: Table, role: str, extra: object) -> pd.Series:
    if isinstance(extra, str):
        return table[extra]
    table.require_order(role, extra)
    array = np.asarray(extra)
    if array.shape != (len(table),):
        raise InputError(f"{role} must be a column's name, or {len(table)} numbers, one a row.")
    return pd.Series(array)


def _usable_rows(
    count: int, raw: Mapping[str, pd.Series], given: Mapping[str, pd.Series]
) -> tuple[Integers, tuple[str, ...]]:
    dropped = np.zeros(count, bool)
    causes = []
    for name, column in [*raw.items(), *given.items()]:
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iub":
            continue
        if (missing := np.asarray(pd.isna(column.array))).any():
            dropped |= missing
            causes.append(f"{name} is missing in {missing.sum()}")
    if "weights" in given and (zero := given["weights"].isin([0]).to_numpy()).any():
        dropped |= zero
        causes.append(f"the weight is 0 in {zero.sum()}")
    if dropped.all():
        raise InputError(f"No usable row is left of {count}: {', '.join(causes)}.")
    if not causes:
        return np.arange(count), ()
    note = f"Dropped {dropped.sum()} of {count} rows: {', '.join(causes)}."
    return np.flatnonzero(~dropped), (note,)


def _one_numeric_column(name: str, values: Values) -> Floats:
    if isinstance(values, pd.Categorical) or values.ndim != 1:
        raise InputError(f"{name} must be one column of numbers.")
    return np.asarray(values, dtype=float)


def _check_finite(name: str, values: Values, rows: Integers) -> None:
    if isinstance(values, pd.Categorical) or (finite := np.abs(values) < 1e150).all():
        return
    where = tuple(np.argwhere(~finite)[0])
    raise InputError(
        f"{name} is {values[where]} in row {rows[where[0]] + 1}; values must be finite (and below "
        "1e150 in size). Correct or remove that row."
    )
