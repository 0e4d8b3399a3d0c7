"""Random-effect terms: which rows share an effect, and the columns that the effects multiply."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from marglik.errors import InputError, unknown
from marglik.models.columns import Levels
from marglik.models.design import Design, code_terms, count_columns
from marglik.models.effects import DISTRIBUTIONS, Distribution, StudentEffects, find_distribution
from marglik.models.families import Family, Gaussian
from marglik.models.formula import INTERCEPT, Bar
from marglik.models.frame import Frame
from marglik.numerics.arrays import Floats, Integers

if TYPE_CHECKING:
    from marglik.models.structured.fields import Field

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
    #: How the levels' effects are correlated, if they are.
    field: "Field | None" = None

    @property
    def group(self) -> str:
        """The name that its variance goes by."""
        return self.bar.owner if self.bar and self.bar.is_series else self.grouping.name

    @property
    def role(self) -> str:
        """The predictor that it adds to, if not the mean's; or ``"residual"``."""
        return self.bar.role if self.bar else ""

    @property
    def is_structured(self) -> bool:
        """Whether only the general engine can fit it."""
        return self.field is not None or self.distribution.name not in DISTRIBUTIONS

    def plain(self) -> "RandomTerm":
        """With independent normal effects in place of such a structure."""
        normal = DISTRIBUTIONS["normal"]
        return replace(self, field=None, distribution=normal) if self.is_structured else self

    @property
    def names(self) -> tuple[str, ...]:
        """The columns that the effects multiply."""
        return self.design.names


def spread_role(group: str) -> str:
    """The role of the predictor of the log of a group's standard deviations."""
    return f"log_sd({group})"


def intercept_design(rows: int, name: str = INTERCEPT) -> Design:
    """The design of ``~ 1``."""
    names = (name,)
    ones, zeros = np.broadcast_to(1.0, (rows, 1)), np.broadcast_to(0.0, rows)
    return Design(ones, zeros, names, names, np.ones(1), np.zeros((1, 1)))


def build_random_terms(
    bars: Sequence[Bar],
    frame: Frame,
    sizes: Floats,
    family: Family | None,
    distributions: str | Mapping[str, str],
) -> tuple[tuple[RandomTerm, ...], tuple[str, ...]]:
    """The terms of a formula's bars, those with most levels first, and notes for the user.

    ``family`` is None unless they are the mean's.
    """
    groupings: dict[object, Grouping] = {}
    terms: list[RandomTerm] = []
    notes: list[str] = []
    for bar in bars:
        key = bar.name if bar.is_series else frozenset(variable.identity for variable in bar.group)
        if key not in groupings:
            columns = [frame.groups[variable] for variable in bar.group]
            groupings[key] = Grouping.crossing(bar.name, columns)
        grouping = groupings[key]
        if bar.is_series:
            terms.append(RandomTerm(grouping, intercept_design(len(sizes), "ar1"), bar=bar))
            continue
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
        if isinstance(law, StudentEffects) and len(parts) < count:
            raise InputError(
                f"Student-t effects must be uncorrelated: write (... || {grouping.name})."
            )
        terms += [RandomTerm(grouping, part, law, bar) for part in parts]
    names = [grouping.name for grouping in groupings.values()]
    free = list(dict.fromkeys(t.grouping.name for t in terms if t.bar and not t.bar.is_series))
    for name in distributions if isinstance(distributions, Mapping) else ():
        if name not in free:
            raise unknown("grouping factor", name, free)
    if not free and distributions not in ("normal", {}):
        raise InputError("random_distribution needs a random effect, such as (1 | g).")
    _check(terms)
    terms.sort(key=lambda term: (-len(term.grouping), names.index(term.grouping.name)))
    return tuple(terms), tuple(notes)


def _distribution(
    chosen: str | Mapping[str, str], grouping: Grouping, design: Design, family: Family | None
) -> Distribution:
    name = chosen.get(grouping.name, "normal") if isinstance(chosen, Mapping) else chosen
    law, link = find_distribution(name), family and family.link
    if law.link is not None and (law.link != link or design.names != (INTERCEPT,)):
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


def _check(terms: Sequence[RandomTerm]) -> None:
    effects = Counter((term.group, name) for term in terms for name in term.names)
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


def require_apart_from_residual(terms: Sequence[RandomTerm], family: Family) -> None:
    """Refuse independent intercepts, one for each row, beside normal errors."""
    for term in terms if isinstance(family, Gaussian) else ():
        grouping = term.grouping
        if len(grouping) == len(grouping.codes) and INTERCEPT in term.names and not term.field:
            raise InputError(
                f"{grouping.name} has a level for every row, so its variance cannot be told from "
                "the residual variance. Remove its term."
            )
