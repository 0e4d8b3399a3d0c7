"""Who is at risk at each event, and sums over those sets in time linear in the rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from marglik.numerics.arrays import Flags, Floats, Integers
from marglik.numerics.jit import jit

_MOST_STEPS = 10_000_000
# The fewest steps that thinning keeps: in all, and for each unit of cumulative hazard.
_FEWEST, _PER_HAZARD = 48, 12
# Rounds of EM, and the gamma frailties' shape, in the guess that it goes by.
_ROUNDS, _WEAK_SHAPE = 10, 0.2


@dataclass(frozen=True, eq=False)
class RiskSets:
    """The matrix R, steps by rows, of each row's share in each denominator.

    The distinct event times are numbered through the strata. Breslow's method takes one step at
    each; Efron's takes one for each tied event, and discounts the rows that fail at that time.

    Attributes
    ----------
    enter, leave, fails
        A row is at risk at the times from ``enter`` up to ``leave``, and may fail at the last.
    weights, events
        What a row counts for in a set, and as an event.
    times, strata
        Those of each event time.
    time, discount, counts
        Each step's event time, its discount, and the events that it stands for.
    """

    enter: Integers
    leave: Integers
    fails: Flags
    weights: Floats
    events: Floats
    times: Floats
    strata: Integers
    time: Integers
    discount: Floats
    counts: Floats

    @classmethod
    def of(
        cls,
        start: Floats,
        stop: Floats,
        status: Floats,
        weights: Floats,
        strata: Integers,
        efron: bool,
    ) -> Self:
        """The sets of rows at risk in (start, stop]."""
        fails, events = status > 0, status * weights
        distinct = np.unique(stop[fails])
        width = len(distinct) + 1
        first, last = (strata * width + distinct.searchsorted(t, "right") for t in (start, stop))
        keys, which = np.unique(last[fails], return_inverse=True)
        totals, tied = np.bincount(which, events[fails]), np.ones(len(keys), int)
        if efron:  # A row of whole weight counts as that many tied rows.
            is_whole = not (events % 1).any() and totals.sum() < _MOST_STEPS
            tied = totals.astype(int) if is_whole else np.bincount(which)
        time = np.repeat(np.arange(len(keys)), tied)
        discount = (np.arange(len(time)) - (tied.cumsum() - tied)[time]) / tied[time]
        enter, leave = (keys.searchsorted(key, "right") for key in (first, last))
        times = distinct[keys % width - 1]
        rows = enter, leave, fails, weights, events
        return cls(*rows, times, keys // width, time, discount, (totals / tied)[time])

    def thinned(self, most: int, members: Any) -> "RiskSets":
        """About ``most`` of the steps, each counted for its neighbours too: a midpoint rule.

        A set changes fastest when it is small, so the steps lie closest there. There are more of
        them where the sets turn over many times, as with strata or late entry. ``members``
        is sparse, and marks the rows that share each effect.
        """
        if len(self.time) <= most:
            return self
        rough = self._rough(members)
        hazard = (rough.jumps * self.sums(rough.risks**2 / self.weights[:, None]) / rough.totals)[
            :, 0
        ]
        if len(self.time) <= (most := int(max(most, _FEWEST, _PER_HAZARD * hazard.sum()))):
            return self
        needs = np.cbrt(self.counts * hazard**2)
        for _ in range(5):
            needs = np.minimum(needs * most / needs.sum(), 1.0)
        opens = np.diff(np.floor(needs.cumsum() - 1e-9), prepend=-2) > 0
        starts = np.flatnonzero(opens | (np.diff(self.strata[self.time], prepend=-1) > 0))
        passed, counts = self.counts.cumsum(), np.add.reduceat(self.counts, starts)
        steps = passed.searchsorted((passed - self.counts)[starts] + counts / 2)
        kept, time = np.unique(self.time[steps], return_inverse=True)
        return replace(
            self,
            enter=kept.searchsorted(self.enter),
            leave=kept.searchsorted(self.leave),
            fails=self.fails & np.isin(self.leave - 1, kept),
            times=self.times[kept],
            strata=self.strata[kept],
            time=time,
            discount=self.discount[steps],
            counts=counts,
        )

    def _rough(self, members: Any) -> "Hazards":
        """With a guess at strong frailties, under which a few rows can outweigh a large set."""
        events, logs = members.T @ self.events, np.zeros(members.shape[1])
        for _ in range(_ROUNDS):
            found = Hazards(self, members @ logs[:, None])
            expected = members.T @ found.expected[:, 0] + _WEAK_SHAPE * np.exp(logs)
            logs += np.log((events + _WEAK_SHAPE) / expected) / np.diff(members.indptr).max()
        return found

    @cached_property
    def opens(self) -> Flags:
        """Whether each time is the first of its stratum."""
        return np.diff(self.strata, prepend=-1) > 0

    @cached_property
    def changes(self) -> Any:
        """What each row adds to the set at each time, going backwards; then the discounted rows."""
        count, is_in = len(self.times), self.leave > self.enter
        late = is_in & ~np.append(self.opens, True)[self.enter]
        tied = self.fails & self.discount.any()
        places = np.column_stack([self.enter - 1, self.leave - 1, count + self.leave - 1])
        has = np.column_stack([late, is_in, tied])
        signs = np.broadcast_to([-1.0, 1.0, 1.0], has.shape)[has]
        ends = np.append(0, has.sum(axis=1).cumsum())
        return sparse.csc_array((signs, places[has], ends), (count * (1 + tied.any()), len(has)))

    @cached_property
    def _changes_by_row(self) -> Any:
        return self.changes.T

    def sums(self, values: Floats) -> Floats:
        """R times a matrix."""
        return self.accumulated(self.changes @ values)

    def spread(self, values: Floats) -> Floats:
        """Rᵀ times a matrix."""
        return self._changes_by_row @ self.exposure(values)

    def accumulated(self, changes: Floats) -> Floats:
        """The sum at each step, from ``changes`` times the rows' values, which it overwrites."""
        out = np.empty((len(self.time), changes.shape[1]))
        _accumulate(self.opens, self.time, self.discount, changes, out)
        return out

    def exposure(self, values: Floats) -> Floats:
        """The transpose of ``accumulated``; it begins with the running totals at each time."""
        out = np.zeros((self.changes.shape[0], values.shape[1]))
        _expose(self.opens, self.time, self.discount, np.ascontiguousarray(values), out)
        return out


class Hazards:
    """The partial likelihood at each column of predictors.

    Attributes
    ----------
    risks, totals
        Each row's weighted risk, relative to exp(``shift``), and each step's sum of those.
    """

    def __init__(self, sets: RiskSets, eta: Floats) -> None:
        self.sets, self.shift = sets, eta.max(axis=0)
        eta = eta - self.shift
        self.risks = np.exp(eta) * sets.weights[:, None]
        self.totals = self.sets.sums(self.risks)
        self.value = sets.events @ eta - self.sets.counts @ np.log(self.totals)
        self.value[~(self.totals.min(axis=0) > 1e-150)] = -np.inf

    @cached_property
    def jumps(self) -> Floats:
        """The baseline hazard at each step."""
        return self.sets.counts[:, None] / self.totals

    @cached_property
    def expected(self) -> Floats:
        """Each row's cumulative hazard."""
        return self.risks * self.sets.spread(self.jumps)

    def bent(self, moves: Floats) -> Floats:
        """Minus the Hessian in one column of predictors, times each column of ``moves``."""
        means = self.sets.sums(self.risks * moves) / self.totals
        return self.expected * moves - self.risks * self.sets.spread(self.jumps * means)


@jit
def _accumulate(
    opens: Flags, time: Integers, discount: Floats, changes: Floats, out: Floats
) -> None:
    count, width = len(opens), out.shape[1]
    for k in range(count - 1, 0, -1):
        if not opens[k]:
            for j in range(width):
                changes[k - 1, j] += changes[k, j]
    for step, k in enumerate(time):
        for j in range(width):
            out[step, j] = changes[k, j]
        if discount[step]:
            for j in range(width):
                out[step, j] -= discount[step] * changes[count + k, j]


@jit
def _expose(opens: Flags, time: Integers, discount: Floats, values: Floats, out: Floats) -> None:
    count, width = len(opens), out.shape[1]
    for step, k in enumerate(time):
        for j in range(width):
            out[k, j] += values[step, j]
        if discount[step]:
            for j in range(width):
                out[count + k, j] -= discount[step] * values[step, j]
    for k in range(1, count):
        if not opens[k]:
            for j in range(width):
                out[k, j] += out[k - 1, j]
