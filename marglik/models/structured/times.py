"""The cells (series, time) of an ``ar1()`` term, as a field."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from marglik.errors import InputError
from marglik.models.coding import Coding, match
from marglik.models.random_terms import RandomTerm
from marglik.models.structured.fields import Series
from marglik.numerics.arrays import Floats, Integers


@dataclass(frozen=True, eq=False)
class Clock:
    """Reads labels as times: numbers, dates in days, or places among ordered ``levels``."""

    name: str
    unit: float = 1.0
    levels: pd.Index | None = None

    def __call__(self, labels: Any) -> Floats:
        index = pd.Index(labels).infer_objects()
        if self.levels is not None:
            times = pd.Series(match(index, self.levels), dtype=float).replace(-1, np.nan)
        elif index.inferred_type in ("datetime64", "datetime", "date"):
            days = pd.to_datetime(index, utc=True) - pd.Timestamp(0, tz="UTC")
            times = pd.Series(days / pd.Timedelta(days=1))
        else:
            times = pd.Series(pd.to_numeric(index.astype(object), errors="coerce"), dtype=float)
        if (bad := ~np.isfinite(times.to_numpy())).any():
            raise InputError(
                f"The time {self.name} has the value {index[int(bad.argmax())]!r}. Give it as "
                "numbers, dates, or an ordered categorical column."
            )
        return np.asarray(times, float) / self.unit


@dataclass(frozen=True, eq=False)
class Cells(Series):
    """Series whose entries are a grouping's levels; its last key is the time."""

    clock: Clock = Clock("")

    def extended(self, keys: Sequence[np.ndarray], unseen: Sequence[np.ndarray]) -> Self:
        times = self.clock(unseen[-1])
        if self.step is None:
            origin = self.times[0]
            if (np.abs(times - origin - np.rint(times - origin)) > 1e-6).any():
                raise InputError(
                    f"The series runs in whole steps of {self.clock.name}, and a new row lies "
                    "between two. Round its time."
                )
            times = origin + np.rint(times - origin)
        columns = []
        for old, new in zip(keys[:-1], unseen[:-1], strict=True):
            (codes, labels), (others, names) = pd.factorize(old), pd.factorize(new)
            places = match(names, labels)
            places = np.where(places < 0, len(labels) + np.arange(len(names)), places)
            columns.append(np.concatenate([codes, places[others]]))
        times = np.concatenate([self.times, times])
        return replace(
            self, owners=_owners(columns, len(times)), times=times, known=len(self.times)
        )


def _owners(columns: Sequence[np.ndarray], count: int) -> Integers:
    owners = np.zeros(count, np.int64)
    for column in columns:
        codes, labels = pd.factorize(column)
        owners = pd.factorize(owners * len(labels) + codes)[0]
    return owners


def _are_numbers(labels: pd.Index) -> bool:
    return labels.dtype.kind in "iufM"


def with_series(term: RandomTerm, coding: Coding, notes: list[str]) -> RandomTerm:
    """The term with its field, if it is written as ``ar1()``."""
    if term.bar is None or not term.bar.is_series:
        return term
    time, (*groups, labels) = term.bar.group[-1], term.grouping.keys
    clock, column = Clock(time.label), coding.columns.get(time.plain_column or "")
    kind = None if column is None else column.dtype
    if isinstance(kind, pd.CategoricalDtype) and kind.ordered and not _are_numbers(kind.categories):
        clock = Clock(time.label, levels=kind.categories)
    times = clock(labels)
    if time.plain_column and not time.is_column and len(gaps := np.diff(np.unique(times))):
        steps = gaps / gaps.min()
        clock = replace(clock, unit=float(gaps.min()))
        times = clock(labels)
        if np.allclose(steps, np.rint(steps), 0, 1e-6):
            times = times[0] + np.rint(times - times[0])
        if steps.max() > 1 + 1e-6:
            notes.append(
                f"The levels of {time.label} are unevenly spaced, and are taken as times in steps "
                f"of {clock.unit:g}. For even spacing, give their ranks."
            )
    series = Series.of(_owners(groups, len(times)), times)
    if not len(series.links[2]) or not series.links[2].all():
        cause = "two labels for one time" if len(series.links[2]) else "only one time"
        raise InputError(f"The series of {term.group} have {cause}; correct or remove ar1().")
    return replace(term, field=Cells(series.owners, series.times, series.step, clock=clock))
