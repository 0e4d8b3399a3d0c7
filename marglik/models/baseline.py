"""The baseline hazard of a Cox model, and times drawn from it."""

import numpy as np
from numpy.random import Generator

from marglik.models.families import Response
from marglik.models.risk_sets import Hazards, RiskSets
from marglik.numerics.arrays import Floats, Integers


class Baseline:
    """A step function in each stratum, for a row whose predictor is ``shift``.

    Given the predictors, a flat prior on each jump's log makes it gamma; ``rng`` draws it so.

    Attributes
    ----------
    levels
        The cumulative hazard at each event time, and then a 0 for any time before the first.
    ends
        Each stratum's last time of follow-up.
    """

    def __init__(
        self, hazards: Hazards, strata: Integers, stops: Floats, rng: Generator | None
    ) -> None:
        self.hazards, self.sets, self.shift = hazards, hazards.sets, float(hazards.shift[0])
        jumps = hazards.jumps
        if rng is not None:
            jumps = rng.standard_gamma(self.sets.counts)[:, None] / hazards.totals
        self.levels = self.running(jumps)
        self.ends = np.full(strata.max() + 1, -np.inf)
        np.maximum.at(self.ends, strata, stops)

    def running(self, steps: Floats) -> Floats:
        """The running totals of one column, laid out as ``levels`` is."""
        return np.append(self.sets.exposure(steps)[: len(self.sets.times), 0], 0.0)

    def places(self, strata: Integers, times: Floats) -> Integers:
        """Where ``levels`` has the value at these strata and times, which broadcast."""
        sets, distinct = self.sets, np.unique(self.sets.times)
        own, wanted = (
            s * (len(distinct) + 1) + distinct.searchsorted(t, "right")
            for s, t in ((sets.strata, sets.times), (strata, times))
        )
        last = own.searchsorted(wanted, "right") - 1
        return np.where(sets.strata[last] == strata, last, -1)

    def slopes(self, places: Integers) -> Floats:
        """The gradient of the log of each of those levels in the rows' predictors, as columns."""
        sets, hazards = self.sets, self.hazards
        time = sets.time[:, None]
        counted = (time <= places) & (sets.strata[time] == sets.strata[places])
        rates = sets.spread(counted * (hazards.jumps / hazards.totals))
        return -hazards.risks * rates / np.where(places < 0, 1.0, self.levels[places])

    def failure_times(self, eta: Floats, strata: Integers, after: Floats, rng: Generator) -> Floats:
        """Draws, infinite past the last event. The hazard is constant between events: none tie."""
        doses, sets = rng.standard_exponential(len(eta)) * np.exp(self.shift - eta), self.sets
        found, order = np.full(len(eta), np.inf), np.argsort(strata, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(strata[order])) + 1):
            own = slice(*sets.strata.searchsorted(strata[rows[0]] + np.arange(2)))
            if len(times := sets.times[own]):
                origin = 0.0 if times[0] > 0 else times[0] - np.ptp(times) / len(times) - 1e-9
                times, levels = np.append(origin, times), np.append(0.0, self.levels[own])
                reached = np.interp(after[rows], times, levels) + doses[rows]
                found[rows] = np.interp(reached, levels, times, right=np.inf)
        return np.maximum(found, after + 1e-9 * np.abs(np.nan_to_num(after, neginf=0.0)))


def censoring_times(response: Response, after: Floats, rng: Generator) -> Floats:
    """Draws from Kaplan and Meier's estimate of the censoring, each at or past its ``after``."""
    start, stop, status = response.y.T
    if status.all():
        return np.full(len(after), np.inf)
    sets = RiskSets.of(start, stop, 1 - status, response.weights, np.zeros(len(stop), int), False)
    shares = sets.counts / sets.sums(sets.weights[:, None])[:, 0]
    levels = np.append(0.0, -np.log1p(-shares.clip(max=1 - 1e-15)).cumsum())
    reached = levels[sets.times.searchsorted(after)] + rng.standard_exponential(len(after))
    return np.append(sets.times, np.inf)[levels.searchsorted(reached) - 1]
