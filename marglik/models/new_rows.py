"""A model's arrays for other rows: those to predict or simulate."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from marglik.errors import InputError
from marglik.models.coding import match, row_labels
from marglik.models.columns import Levels, Table, Values, lookalikes, read_levels
from marglik.models.design import Design, code_terms
from marglik.models.expressions import Expression
from marglik.models.families import Response
from marglik.models.formula import INTERCEPT, Bar, Side, Term
from marglik.models.model import Model
from marglik.models.random_terms import Grouping, RandomTerm, intercept_design
from marglik.numerics.arrays import Flags, Floats, Integers

_OF_NOISE = ("dispersion", "residual")


@dataclass(frozen=True)
class Needs:
    """Which columns a job reads, beside those of the fixed part.

    ``slopes`` are those that the effects multiply, and ``noise`` the dispersion's and the weights.
    ``offsets`` are those in the formula.
    """

    groups: bool = False
    slopes: bool = False
    noise: bool = False
    trials: bool = False
    offsets: bool = True


@dataclass(frozen=True, eq=False)
class NewRows:
    """The rows of a table that can be predicted.

    Attributes
    ----------
    model
        The model on those rows; its ``rows`` are their positions. A level that is new has a code
        past the grouping's length. Its response is a stand-in, with the right trials and weights.
    index
        The labels of all the table's rows.
    """

    model: Model
    index: pd.Index
    notes: tuple[str, ...] = ()

    def scatter(self, values: Floats) -> Floats:
        """Values along the last axis, with NaN in the place of every row left out."""
        if len(self.model.rows) == len(self.index):
            return values
        out = np.full((*values.shape[:-1], len(self.index)), np.nan)
        out[..., self.model.rows] = values
        return out


def new_rows(
    model: Model, data: Any, needs: Needs, given: Mapping[str, Any], new_groups: bool = False
) -> NewRows:
    """Code ``data``, or the model's own table, as the training rows were coded.

    ``given`` may hold the ``offset``, ``weights`` and ``trials``: a column's name, or numbers.
    That offset replaces all of the model's, in the formula or beside it.
    """
    needs = replace(needs, offsets=given.get("offset") is None)
    return Coder(model, data, needs, given).finish(new_groups)


class Coder:
    """Reads a table's columns, and leaves out the rows that have a missing value in them."""

    def __init__(self, model: Model, data: Any, needs: Needs, given: Mapping[str, Any]) -> None:
        self.model, self.needs, self.coding = model, needs, model.coding
        coding, formula = model.coding, model.coding.formula
        self.is_own = data is None
        if data is None:
            columns = {name: column.array for name, column in coding.columns.items()}
            data = pd.DataFrame(columns, coding.index, copy=False)
        self.table = Table(data)
        self.index, self.notes = row_labels(data, self.table), list[str]()
        terms = [*formula.terms, formula.offsets * needs.offsets]
        terms += [term for bar in formula.bars for term in bar.terms] * needs.slopes
        #: The formulas that the job reads: those of the noise, and those of the effects' scales.
        self.sides = {
            role: side
            for role, side in coding.sides.items()
            if (needs.noise if role in _OF_NOISE else needs.slopes)
        }
        terms += [tuple(side.variables) for side in self.sides.values()]
        variables = list(dict.fromkeys(variable for term in terms for variable in term))
        groups = [
            v for side in [formula.right, *self.sides.values()] for v in side.groups
        ] * needs.groups
        raw = {name: self._column(name) for name in coding.needs([*variables, *groups])}
        self.numbers = self._extras(given)
        usable = np.ones(len(self.table), bool)
        for column in [*raw.values(), *self.numbers.values()]:
            usable &= ~np.asarray(pd.isna(column))
        self.rows = np.flatnonzero(usable)
        self._leave_out(~usable, "a missing value")
        self.raw = {name: column.iloc[self.rows] for name, column in raw.items()}
        self.keep = np.ones(len(self.rows), bool)
        computed = [group for group in groups if group.plain_column is None]
        names = coding.needs([*variables, *computed]) if len(self.rows) else []
        self.columns = {name: coding.read(name, self.raw[name]) for name in names}
        self.values = {v: self._value(v) for v in variables} if len(self.rows) else {}

    def finish(self, new_groups: bool) -> NewRows:
        """The model on the rows that can be predicted."""
        model, coding, count = self.model, self.coding, len(self.rows)
        if not count:
            return NewRows(model.take(self.rows), self.index, tuple(self.notes))
        other = copy.copy(model)
        other.rows, other.table_rows = self.rows, len(self.table)
        other.design = self._design(coding.formula.terms, model.design, *self.fixed())
        other.dispersion = None
        if model.dispersion is not None and self.needs.noise:
            other.dispersion = self._side("dispersion", model.dispersion, model.log_held)
        spreads = model.effect_spreads.items()
        other.effect_spreads = {r: self._side(r, own) for r, own in spreads if r in self.sides}
        sides = (term for term in model.side_terms if term.role in self.sides)
        other.side_terms = tuple(self._term(term, new_groups) for term in sides)
        other.random = tuple(self._term(term, new_groups) for term in model.random)
        trials, weights = (
            self.numbers[role][self.rows] if role in self.numbers else np.ones(count)
            for role in ("trials", "weights")
        )
        other.response = Response(np.zeros(count), trials, weights)
        other = other if self.keep.all() else other.take(np.flatnonzero(self.keep))
        return NewRows(other, self.index, tuple(self.notes))

    def fixed(self) -> tuple[Floats, list[str], Floats]:
        """The fixed part with its aliased columns, their names, and the offset."""
        formula = self.coding.formula
        matrix, names = self._code(formula.terms)
        offset = self._offset(formula.offsets * self.needs.offsets)
        offset += self.numbers["offset"][self.rows] if "offset" in self.numbers else 0.0
        for name, value in self.coding.pinned.items():
            offset += value * matrix[:, names.index(name)]
        return matrix, names, offset

    def estimable(self, terms: Sequence[Term], kept: Sequence[str], matrix: Floats) -> Flags:
        """Whether each row of ``matrix`` is estimable from the ``kept`` columns of ``terms``."""
        coding = self.coding
        kept = [*kept, *(coding.pinned if terms is coding.formula.terms else ())]
        if len(kept) == matrix.shape[1]:
            return np.ones(len(matrix), bool)
        values = {variable: coding.trained_value(variable) for term in terms for variable in term}
        ones = np.ones(len(coding.rows))
        whole = Design.measure(code_terms(terms, values, len(ones)), ones, ones)
        return whole.reaches(matrix, [whole.names.index(name) for name in kept])

    def _column(self, name: str) -> pd.Series:
        if name not in self.table.names:
            is_group = name in self.coding.needs(self.coding.formula.groups)
            mend = " Or leave the groups out, with kind='population' or 'marginal'." * is_group
            has = ", ".join(map(repr, self.table.names[:12]))
            raise InputError(f"The new data have no column {name!r}, only {has}. Add it.{mend}")
        return self.table[name]

    def _leave_out(self, rows: Flags, cause: str) -> None:
        if rows.any():
            first = rows.argmax() if len(rows) == len(self.table) else self.rows[rows.argmax()]
            self.notes.append(
                f"No result for {rows.sum():,} row(s) with {cause}; the first is row {first + 1}."
            )

    def _drop(self, rows: Flags, cause: str) -> None:
        self._leave_out(rows & self.keep, cause)
        self.keep &= ~rows

    def _extras(self, given: Mapping[str, Any]) -> dict[str, Floats]:
        """The offset, trials and weights that the job needs."""
        family, own = self.model.family, self.coding.extras
        wanted = {
            "offset": own["offset"] is not None or given.get("offset") is not None,
            "weights": self.needs.noise and not family.weights_count,
            "trials": self.needs.trials and family.bounded,
        }
        numbers = {}
        for role in filter(wanted.get, wanted):
            source = given.get(role)
            if source is None and role == "trials":
                source = self._trials()
            elif source is None:
                source = self._carried(role, role)
            numbers[role] = self._numbers(role, source)
        if "trials" in numbers and self.is_own and given.get("trials") is None:
            numbers["trials"][self.model.rows] = self.model.response.trials  # A refit's may differ.
        if "weights" in numbers and self.is_own:
            numbers["weights"][numbers["weights"] == 0] = np.nan
        if (numbers.get("weights", np.ones(1)) <= 0).any():
            raise InputError(
                "The new rows' weights must be positive, since they divide a variance."
            )
        trials = numbers.get("trials", np.ones(1))
        if (trials < 0).any() or (np.abs(trials - np.rint(trials)) > 1e-7).any():
            raise InputError("The new rows' trials must be whole numbers, 0 or more.")
        return numbers | ({"trials": np.rint(trials)} if "trials" in numbers else {})

    def _carried(self, extra: str, role: str) -> Any:
        source = self.coding.extras[extra]
        if source is None:
            return 1.0
        if self.is_own or (isinstance(source, str) and source in self.table.names):
            return source
        column = f"add the column {source!r}, or " if isinstance(source, str) else ""
        raise InputError(
            f"The model has {extra}, so the new rows need their {role}: {column}give {role}= as a "
            "number, one number a row or a column's name."
        )

    def _trials(self) -> Any:
        """Each row's total of cbind(), where that does not depend on the columns not given."""
        coding, response = self.coding, self.coding.formula.response
        if np.ndim(coding.trained_value(response)) == 1:
            return (
                1.0
                if (self.model.response.trials == 1).all()
                else self._carried("weights", "trials")
            )
        names, totals = coding.needs([response]), []
        read = {n: self._numbers(n, n if n in self.table.names else np.nan) for n in names}
        for fill in (0.0, 1.0):
            fills = fill * np.sqrt(np.arange(2.0, len(names) + 2))
            filled = {n: np.nan_to_num(read[n], nan=f) for n, f in zip(names, fills, strict=True)}
            value = response.evaluate(filled, coding.functions, new_rows=True)
            totals.append(np.asarray(value).sum(axis=1))
        known = np.abs(totals[0] - totals[1]) < 1e-6
        if not known.any() and not set(names) <= set(self.table.names):
            raise InputError(
                f"The new data do not say how many trials {response.label} has. Add those columns, "
                "or give trials= as a number, one number a row or a column's name."
            )
        return np.where(known, totals[0], np.nan)

    def _numbers(self, role: str, source: Any) -> Floats:
        self.table.require_order(role, source)
        values = self._column(source) if isinstance(source, str) else source
        try:
            numbers = pd.Series(np.broadcast_to(values, len(self.table))).to_numpy(
                float, True, np.nan
            )
        except (TypeError, ValueError):
            raise InputError(
                f"{role} must be a number, {len(self.table):,} numbers or a column of numbers."
            ) from None
        if np.isinf(numbers).any():
            raise InputError(f"{role} is infinite in row {np.isinf(numbers).argmax() + 1}.")
        return np.array(numbers)

    def _value(self, variable: Expression) -> Values:
        value = self.coding.evaluate(variable, self.columns)
        if isinstance(value, pd.Categorical):
            if (bad := value.codes < 0).any() and not self.is_own:
                raise self.coding.unseen_level(variable, self.columns, int(bad.argmax()))
            self._drop(bad, f"a level of {variable.label} that no row used has")
            return value
        bad = ~(np.abs(value.reshape(len(value), -1)) < 1e150).all(axis=1)
        if bad.any() and not self.is_own:
            raise InputError(
                f"{variable.label} is not finite in row {self.rows[bad.argmax()] + 1} of the new "
                "data. Correct or empty that row."
            )
        self._drop(bad, f"no finite {variable.label}")
        return np.nan_to_num(value, posinf=0.0, neginf=0.0) if bad.any() else value

    def _code(self, terms: Sequence[Term]) -> tuple[Floats, list[str]]:
        return code_terms(terms, self.values, len(self.rows))[:2]

    def _offset(self, offsets: Sequence[Expression]) -> Floats:
        return sum((np.asarray(self.values[v], float) for v in offsets), np.zeros(len(self.rows)))

    def _design(
        self,
        terms: Sequence[Term],
        trained: Design,
        matrix: Floats,
        names: list[str],
        offset: Floats,
    ) -> Design:
        cause = "a combination of values that the data cannot estimate (an empty or aliased cell)"
        self._drop(~self.estimable(terms, trained.names, matrix), cause)
        if tuple(names) != trained.names:
            matrix = matrix[:, [names.index(name) for name in trained.names]]
        return replace(trained, matrix=matrix, offset=offset)

    def _side(self, role: str, trained: Design, shift: float = 0.0) -> Design:
        side = self.sides.get(role, Side())
        (matrix, names), offset = self._code(side.terms), self._offset(side.offsets) + shift
        if role == "dispersion":
            return self._design(side.terms, trained, matrix, names, offset)
        cause = "a combination of values that the data cannot estimate"
        self._drop(~self.estimable(side.terms, [INTERCEPT, *trained.names], matrix), cause)
        kept = [names.index(name) for name in trained.names]
        return replace(trained, matrix=matrix[:, kept], offset=offset)

    def _term(self, term: RandomTerm, new_groups: bool) -> RandomTerm:
        grouping, count = term.grouping, len(self.rows)
        codes, design = len(grouping) + np.arange(count), intercept_design(count)
        unseen: tuple[np.ndarray, ...] = ()
        if term.bar is not None and term.bar.is_series:
            design = intercept_design(count, *term.names)
        elif term.bar is not None and (self.needs.slopes or term.role):
            matrix, names = self._code(term.bar.terms)
            kept = [n for t in self.model.terms if t.bar is term.bar for n in t.names]
            self._drop(~self.estimable(term.bar.terms, kept, matrix), "an aliased random slope")
            matrix = matrix[:, [names.index(name) for name in term.names]]
            design = replace(term.design, matrix=matrix, offset=design.offset)
        if term.bar is not None and self.needs.groups:
            codes, unseen = self._levels(term, term.bar, new_groups)
        elif term.bar is None and self.is_own:  # The effect of each observation.
            places = match(self.rows + 1, grouping.keys[0])
            codes = np.where(places < 0, codes, places)
        field = term.field.extended(grouping.keys, unseen) if term.field and unseen else term.field
        return replace(term, grouping=replace(grouping, codes=codes), design=design, field=field)

    def _levels(
        self, term: RandomTerm, bar: Bar, new_groups: bool
    ) -> tuple[Integers, tuple[np.ndarray, ...]]:
        """Each row's code, and the keys of the levels that are new."""
        grouping, variables = term.grouping, bar.group
        if not bar.is_series:  # Bars for a:b and b:a share the levels of the first.
            bars = self.sides[bar.role].bars if bar.role else self.coding.formula.bars
            variables = next(b.group for b in bars if b.name == grouping.name and not b.is_series)
        new = Grouping.crossing(grouping.name, [self._group(variable) for variable in variables])
        known, wanted = [], []
        for trained, given in zip(grouping.keys, new.keys, strict=True):
            codes, distinct = pd.factorize(trained)
            labels, names = pd.factorize(given)
            known.append(codes)
            wanted.append(match(names, distinct)[labels])
        places = pd.MultiIndex.from_arrays(known).get_indexer(pd.MultiIndex.from_arrays(wanted))
        unseen = is_new = places < 0
        if bar.is_series:  # A new time is no new group.
            unseen = np.zeros(len(new), bool)
            if len(known) > 1:
                series = pd.MultiIndex.from_arrays(known[:-1])
                unseen = ~pd.MultiIndex.from_arrays(wanted[:-1]).isin(series)
        elif term.field is not None:
            if unseen.any() and not self.is_own:
                raise InputError(
                    f"The new data have {grouping.name} {new.labels[int(unseen.argmax())]}, which "
                    "is not in the model's neighbours or matrix. Add it there, and fit again."
                )
            self._drop(unseen[new.codes], f"a level of {grouping.name} that no row used has")
            return places.clip(0)[new.codes], ()
        if unseen.any() and not new_groups:
            if not self.is_own:
                first = new.labels[int(unseen.argmax())]
                raise InputError(
                    f"The new data have {grouping.name} {first}, which the model has not seen "
                    f"({unseen.sum():,} such in all). Correct it, or allow new groups with "
                    "new_groups=True (--new-groups)."
                )
            self._drop(unseen[new.codes], f"a level of {grouping.name} that no row used has")
        elif unseen.any():
            shown = [*map(str, new.labels[unseen]), *map(str, grouping.labels)]
            self.notes.append(
                f"Took {unseen.sum():,} level(s) of {grouping.name} as new, starting with "
                f"{shown[0]!r}. {lookalikes(grouping.name, shown)}".strip()
            )
        codes = np.where(is_new, len(grouping) + is_new.cumsum() - 1, places)[new.codes]
        return codes, tuple(key[is_new] for key in new.keys) if is_new.any() else ()

    def _group(self, variable: Expression) -> Levels:
        if (name := variable.plain_column) is not None:
            self.table.require_labels(name)
            return read_levels(name, self.raw[name])
        value = variable.evaluate(self.columns, self.coding.functions, new_rows=True)
        return read_levels(variable.label, value)
