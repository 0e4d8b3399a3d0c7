"""Random-effect terms: which rows share an effect, and the columns that the effects multiply."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from marglik.errors import InputError, unknown
from marglik.models.columns import Levels
from marglik.models.design import Design, code_terms, count_columns
from marglik.models.effects import DISTRIBUTIONS, Distribution
from marglik.models.families import Family, Gaussian
from marglik.models.formula import INTERCEPT, Bar, term_label
from marglik.models.frame import Frame
from marglik.numerics.arrays import Floats, Integers

MAX_EFFECTS_A_ROW = 40


@dataclass(frozen=True, eq=False)
class Grouping:
    """The combinations of one or more columns' values that occur, in sorted order.

    Attributes
    ----------
    codes
        The level of each row.
    keys
        For each column, its value at each level.
    """

    name: str
    codes: Integers
    keys: tuple[np.ndarray, ...]

    @classmethod
    def crossing(cls, name: str, columns: Sequence[Levels]) -> "Grouping":
        """The grouping by all of ``columns`` at once."""
        codes, keys = columns[0].codes, [columns[0].values]
        for column in columns[1:]:
            width = len(column.values)
            cells, codes = np.unique(codes * width + column.codes, return_inverse=True)
            keys = [key[cells // width] for key in keys] + [column.values[cells % width]]
        return cls(name, codes, tuple(keys))

    def __len__(self) -> int:
        return len(self.keys[0])

    @cached_property
    def labels(self) -> pd.Index:
        """The levels as results show them: the values, or for an interaction ``a:b``."""
        if len(self.keys) == 1:
            return pd.Index(self.keys[0], name=self.name)
        cells = list(zip(*(key.tolist() for key in self.keys), strict=True))
        labels = [":".join(map(str, cell)) for cell in cells]
        if len(set(labels)) < len(labels):
            labels = [":".join(map(repr, cell)) for cell in cells]
        return pd.Index(labels, name=self.name)

    def within(self, other: "Grouping") -> bool:
        """Whether each of its levels lies inside one level of ``other``."""
        parent = np.empty(len(self), np.int64)
        parent[self.codes] = other.codes
        return bool((parent[self.codes] == other.codes).all())


@dataclass(frozen=True, eq=False)
class RandomTerm:
    """One vector of correlated effects for each level; ``(x || g)`` gives a term a column."""

    grouping: Grouping
    design: Design
    distribution: Distribution = DISTRIBUTIONS["normal"]
    #: Where the formula has it; None for the effect of each observation that a fit can add.
    bar: Bar | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """The columns that the effects multiply."""
        return self.design.names


def intercept_design(rows: int) -> Design:
    """The design of ``~ 1``."""
    names = (INTERCEPT,)
    ones, zeros = np.broadcast_to(1.0, (rows, 1)), np.broadcast_to(0.0, rows)
    return Design(ones, zeros, names, names, np.ones(1), np.zeros((1, 1)))


def build_random_terms(
    bars: Sequence[Bar],
    frame: Frame,
    sizes: Floats,
    family: Family,
    distributions: str | Mapping[str, str],
) -> tuple[tuple[RandomTerm, ...], tuple[str, ...]]:
    """The terms of a formula's bars, those with most levels first, and notes for the user."""
    groupings: dict[frozenset[object], Grouping] = {}
    terms: list[RandomTerm] = []
    notes: list[str] = []
    for bar in bars:
        key = frozenset(variable.identity for variable in bar.group)
        if key not in groupings:
            columns = [frame.groups[variable] for variable in bar.group]
            groupings[key] = Grouping.crossing(term_label(bar.group), columns)
        grouping = groupings[key]
        if bar.terms == ((),):
            design = intercept_design(len(sizes))
        else:
            _require_few_effects(count_columns(bar.terms, frame.values))
            coded = code_terms(bar.terms, frame.values, len(sizes))
            design = Design.measure(coded, np.zeros(len(sizes)), sizes)
            design = design.without_aliased(f" from the effects of {grouping.name}", notes)
        if not design.names:
            raise InputError(f"The term for {grouping.name} has no effect; write (1 | ...).")
        count = len(design.names)
        parts = [design] if bar.correlated else [design.select([j]) for j in range(count)]
        law = _distribution(distributions, grouping, design, family)
        terms += [RandomTerm(grouping, part, law, bar) for part in parts]
    names = [grouping.name for grouping in groupings.values()]
    for name in distributions if isinstance(distributions, Mapping) else ():
        if name not in names:
            raise unknown("grouping factor", name, names)
    if not terms and distributions not in ("normal", {}):
        raise InputError("random_distribution needs a random effect, such as (1 | g).")
    _check(terms, family)
    terms.sort(key=lambda term: (-len(term.grouping), names.index(term.grouping.name)))
    return tuple(terms), tuple(notes)


def _distribution(
    chosen: str | Mapping[str, str], grouping: Grouping, design: Design, family: Family
) -> Distribution:
    name = chosen.get(grouping.name, "normal") if isinstance(chosen, Mapping) else chosen
    if not isinstance(name, str) or name not in DISTRIBUTIONS:
        raise unknown("random_distribution", name, DISTRIBUTIONS)
    law = DISTRIBUTIONS[name]
    if law.link is not None and (law.link != family.link or design.names != (INTERCEPT,)):
        raise InputError(
            f"{name.capitalize()} effects need the {law.link} link and the form "
            f"(1 | {grouping.name}). Make them normal, or give a distribution for each group."
        )
    return law


def _require_few_effects(count: int) -> None:
    if count > MAX_EFFECTS_A_ROW:
        raise InputError(
            f"The random terms have {count:,} columns; the limit is {MAX_EFFECTS_A_ROW}. "
            "For a factor f with many levels, write (1 | g) + (1 | g:f) in place of (f | g)."
        )


def _check(terms: Sequence[RandomTerm], family: Family) -> None:
    effects = Counter((term.grouping.name, name) for term in terms for name in term.names)
    _require_few_effects(effects.total())
    for (group, name), count in effects.items():
        if count > 1:
            raise InputError(
                f"{name} varies by {group} in {count} terms, whose variances cannot be told apart. "
                f"Keep it in one; (0 + x | {group}) is a slope with no intercept."
            )
    for term in terms:
        grouping = term.grouping
        if len(grouping) < 2:
            raise InputError(
                f"{grouping.name} has one level in the rows used, so it has no variance to "
                "estimate. Remove its term."
            )
        each_row = len(grouping) == len(grouping.codes)
        if each_row and isinstance(family, Gaussian) and INTERCEPT in term.names:
            raise InputError(
                f"{grouping.name} has a level for every row, so its variance cannot be told from "
                "the residual variance. Remove its term."
            )
