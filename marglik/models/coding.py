"""What a model learned from its table, and the variables of other rows coded in the same way."""

import pickle
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from marglik.errors import InputError, unknown
from marglik.models.columns import Table, Values, as_factor, read_column
from marglik.models.design import Design, is_factor
from marglik.models.expressions import Expression, Functions
from marglik.models.formula import Formula, Side
from marglik.models.frame import Frame
from marglik.numerics.arrays import Integers
from marglik.numerics.tall import Tall, is_tall


@dataclass(frozen=True, eq=False)
class Coding:
    """A model's formulas, with the columns that they were evaluated on.

    Attributes
    ----------
    sides
        The other formulas, by their roles: the dispersion's, the residual's, and those of the
        effects' variances.
    columns, index, rows
        The columns that the model reads, their row labels, and the positions of the rows used.
    extras
        The weights and the offset: a column's name, numbers, or None.
    pinned
        Coefficients that were moved into the offset, with their values.
    """

    formula: Formula
    sides: Mapping[str, Side]
    columns: Mapping[str, pd.Series]
    index: pd.Index
    rows: Integers
    extras: Mapping[str, Any]
    functions: Functions
    pinned: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        data: Any,
        table: Table,
        formula: Formula,
        sides: Mapping[str, Side],
        frame: Frame,
        extras: Mapping[str, Any],
        functions: Functions,
        design: Design,
    ) -> Self:
        """The coding that gave ``frame``."""
        names = [n for v in [*frame.values, *frame.groups] for n in v.columns(table.names)]
        names += [extra for extra in extras.values() if isinstance(extra, str)]
        columns = {n: _own(n, table[n], design) for n in dict.fromkeys(names) if n in table.names}
        kept = {k: v if v is None or isinstance(v, str) else np.array(v) for k, v in extras.items()}
        index = row_labels(data, table)
        return cls(formula, sides, columns, index, frame.rows, kept, dict(functions))

    def __getstate__(self) -> dict[str, Any]:
        """A lambda among the functions must not keep a model from reaching another process."""
        functions = {}
        for name, function in self.functions.items():
            with suppress(pickle.PicklingError, AttributeError, TypeError):
                pickle.dumps(function)
                functions[name] = function
        return vars(self) | {"functions": functions, "_trained": {}}

    def needs(self, variables: Iterable[Expression]) -> list[str]:
        """The columns that these variables read."""
        return list(dict.fromkeys(n for v in variables for n in v.columns(list(self.columns))))

    @cached_property
    def _trained(self) -> dict[str, Values]:
        return {}

    def trained(self, name: str) -> Values:
        """A column in the rows used, as numbers, logicals or a factor."""
        if name not in self._trained:
            self._trained[name] = read_column(name, self.columns[name].iloc[self.rows])
        return self._trained[name]

    def trained_value(self, variable: Expression) -> Values:
        """A variable in the rows used."""
        columns = {name: self.trained(name) for name in self.needs([variable])}
        return variable.evaluate(columns, self.functions, new_rows=True)

    def read(self, name: str, column: pd.Series) -> Values:
        """A new column with no missing value, as the kind of thing that it was in training."""
        trained, values = self.trained(name), read_column(name, column)
        if isinstance(trained, pd.Categorical):
            if not isinstance(values, pd.Categorical):
                values = pd.Categorical(column)  # Long identifiers stay whole.
            known = match(values.categories, trained.categories)
            others = values.categories[known < 0].astype(object)
            known[known < 0] = len(trained.categories) + np.arange(len(others))
            levels = trained.categories.append(others) if len(others) else trained.categories
            return pd.Categorical.from_codes(known[values.codes], levels, trained.ordered)
        if isinstance(values, pd.Categorical):
            spelled = np.array([_read(label) for label in values.categories], object)
            numbers = pd.to_numeric(spelled, errors="coerce").astype(float)
            if np.isnan(numbers).any():
                raise InputError(
                    f"Column {name!r} held numbers when the model was built, but the new data have "
                    f"{values.categories[int(np.isnan(numbers).argmax())]!r}. Correct or empty it."
                )
            values = numbers[values.codes]
        if trained.dtype == bool and not np.isin(values, (0, 1)).all():
            raise InputError(f"Column {name!r} must be true or false, as it was in the model.")
        return values.astype(trained.dtype, copy=False)

    def evaluate(self, variable: Expression, columns: Mapping[str, Values]) -> Values:
        """A variable in new rows. A factor gets the training levels, and code -1 for others."""
        value = variable.evaluate(columns, self.functions, new_rows=True)
        if not is_factor(value):
            return value
        new, levels = as_factor(value), as_factor(self.trained_value(variable)).categories
        return pd.Categorical.from_codes(match(new.categories, levels)[new.codes], levels)

    def unseen_level(
        self, variable: Expression, columns: Mapping[str, Values], row: int
    ) -> Exception:
        """The error for a row whose level of a factor the model has not seen."""
        level = as_factor(variable.evaluate(columns, self.functions, new_rows=True))[row]
        levels = as_factor(self.trained_value(variable)).categories
        return unknown(f"level of {variable.label} in the new data,", level, levels)


def row_labels(data: Any, table: Table) -> pd.Index:
    """A pandas frame's index; otherwise the positions."""
    return data.index if isinstance(data, pd.DataFrame) else pd.RangeIndex(len(table))


def match(labels: Sequence[Any] | Any, known: Sequence[Any] | Any) -> Integers:
    """Each label's place among the ``known``, or -1. The labels 2, 2.0 and "2" are one.

    So are 7 and "007", since a file's column is read as numbers or text by what else it holds.
    """
    labels, known = pd.Index(labels), pd.Index(known)
    places = np.array(known.get_indexer(labels), np.int64)
    if labels.dtype != known.dtype or known.dtype == object:
        spelled = {_spell(label): place for place, label in enumerate(known.tolist())}
        lost = np.flatnonzero(places < 0)
        places[lost] = [spelled.get(_spell(label), -1) for label in labels[lost].tolist()]
        if len(lost := np.flatnonzero(places < 0)):
            places[lost] = _match_across_types(labels[lost].tolist(), known.tolist())
    return places


def _match_across_types(labels: list[Any], known: list[Any]) -> list[int]:
    """Each number's place as the one text that spells it, and each text's as its number."""
    places: dict[tuple[bool, object], int] = {}
    for place, label in enumerate(known):
        key = (isinstance(label, str), _read(label))
        places[key] = -1 if key in places else place
    return [places.get((not isinstance(label, str), _read(label)), -1) for label in labels]


def _read(label: object) -> object:
    """Text as the number or logical that it spells, if any."""
    if not isinstance(label, str) or "_" in label:
        return label
    for kind in (int, float):
        with suppress(ValueError):
            return kind(label)
    return {"true": True, "false": False}.get(label.lower(), label)


def _spell(label: object) -> str:
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def _own(name: str, column: pd.Series, design: Design) -> pd.Series:
    """A copy that the user cannot change; a long design serves for the columns that it holds."""
    if is_tall(len(column)) and column.dtype == float:
        arrays = Tall.of(design.matrix, np.eye(len(design.names))).stored.arrays
        if any(np.may_share_memory(array, column.to_numpy()) for array in arrays):
            # While this view lives, pandas copies the user's column before any change to it.
            return column.copy(deep=False)
        held = dict(zip(design.names, arrays, strict=True)).get(name)
        if held is not None and np.array_equal(held, column):
            return pd.Series(held, column.index, name=column.name, copy=False)
    return column.copy()
