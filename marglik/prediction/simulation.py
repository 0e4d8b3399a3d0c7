"""Responses drawn from a model at given parameters, with its effects held or drawn afresh."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.random import Generator

from marglik.errors import InputError
from marglik.models.families import Response
from marglik.models.families.overdispersed import Noise
from marglik.models.model import Model
from marglik.models.parameters import Parameters, conditional
from marglik.models.random_terms import RandomTerm
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.threads import spans
from marglik.prediction import kinds
from marglik.samplers.runner import Runner

MAX_SIMULATED_VALUES = 500_000_000
MAX_REPEATED_ROWS = 20_000_000
_CELLS = 2**18


@dataclass(frozen=True, eq=False)
class Simulator:
    """Simulation i is at the parameters ``order[i]``. They have effects only if those are held."""

    rows: Model
    noise: Noise
    parameters: Parameters
    order: Integers

    def __call__(self, rng: Generator) -> Floats:
        """(simulation, row)."""
        rows, parameters = self.rows, self.parameters.take(self.order)
        effects = []
        for t, term in enumerate(rows.random):
            held = parameters.effects[t : t + 1]
            first = len(term.grouping) if held else 0
            levels = max(int(term.grouping.codes.max(initial=0)) + 1 - first, 0)
            drawn = draw_effects(term, parameters.roots[t], levels, rng)
            effects.append(np.concatenate([*held, drawn], axis=1))
        with np.errstate(all="ignore"):
            eta = conditional(rows, parameters._replace(effects=tuple(effects)))
            if rows.family.link != "identity":
                eta = eta.clip(-600, 600)
            logs = kinds.row_dispersions(rows, parameters).clip(-600, 600)
            return self.noise.draw(eta, rows.response.trials, logs, rng)

    def pieces[T](
        self,
        task: Callable[["Simulator", Generator], T],
        runner: Runner,
        stage: str,
        size: int | None = None,
        cost: float = 30.0,
    ) -> Iterator[T]:
        """Run a task on each piece of ``size`` simulations, at ``cost`` nanoseconds a value."""
        count, length = len(self.order), len(self.rows.rows)
        size = size or max(_CELLS // max(length, 1), 1)
        parts = spans(count, size)
        generators = [runner.generator() for _ in parts]
        results = runner.map(
            partial(self._on_part, task), parts, generators, work=cost * count * length
        )
        for done, result in enumerate(results, 1):
            runner.report(stage, done, len(parts))
            yield result

    def _on_part[T](
        self, task: Callable[["Simulator", Generator], T], part: slice, rng: Generator
    ) -> T:
        order = self.order[part]
        if len(self.parameters.coef) == 1:
            return task(replace(self, order=order), rng)
        own = replace(self, parameters=self.parameters.take(order), order=np.arange(len(order)))
        return task(own, rng)

    def run(self, runner: Runner) -> Floats:
        """All the simulations."""
        out, done = np.empty((len(self.order), len(self.rows.rows))), 0
        for piece in self.pieces(Simulator.__call__, runner, "Simulating"):
            out[done : done + len(piece)], done = piece, done + len(piece)
        return out


def check_size(simulations: int, rows: int) -> None:
    """Refuse more simulated values than can be stored."""
    if simulations * rows > MAX_SIMULATED_VALUES:
        raise InputError(
            f"{simulations:,} simulations are too many to store; for this model the limit is "
            f"{MAX_SIMULATED_VALUES // rows:,}. Ask for fewer at a time, each with its own seed."
        )


def draw_effects(term: RandomTerm, roots: Floats, levels: int, rng: Generator) -> Floats:
    """(batch, level, column)."""
    scores = rng.standard_normal((len(roots), levels, roots.shape[1]))
    if term.distribution.link:
        return term.distribution.from_normal(scores, np.abs(roots))
    return scores * roots if roots.shape[1] == 1 else scores @ roots.mT


def spread_over(
    available: int, count: int, rng: Generator, weights: Floats | None = None
) -> Integers:
    """Which of a batch of parameters each simulation takes: all as evenly as can be."""
    if available == 1:
        return np.zeros(count, np.int64)
    if available == count and weights is None:
        return np.arange(count)
    edges = np.cumsum(np.ones(available) if weights is None else weights)
    places = (np.arange(count) + rng.random()) * edges[-1] / count
    return rng.permutation(np.searchsorted(edges[:-1], places, side="right"))


def unweighted(model: Model) -> Model:
    """The same likelihood with a row for each observation that the weights count.

    A data set simulated with one draw for a row of weight w would hold w copies of that draw.
    """
    y, trials, weights, note = model.response
    if not model.family.weights_count or (weights == 1).all():
        return model
    counts = np.rint(weights)
    if (np.abs(weights - counts) > 1e-7).any():
        raise InputError(
            f"In the {model.family.name} family a weight counts a row that many times, so weights "
            "that are not whole numbers describe no data that could be simulated. Use sandwich() "
            "for errors, or a dispersion formula or an offset in place of the weights."
        )
    if model.family.bounded and trials.max() == 1:  # Single trials add up without loss.
        pooled = copy.copy(model)
        pooled.response = Response(y * counts, trials * counts, np.ones(len(y)), note)
        return pooled
    if counts.sum() > MAX_REPEATED_ROWS:
        raise InputError(
            f"The weights stand for {counts.sum():,.0f} rows, and the limit for simulating them is "
            f"{MAX_REPEATED_ROWS:,}. At that size, use the standard errors."
        )
    repeated = model.take(np.repeat(np.arange(len(y)), counts.astype(np.int64)))
    repeated.response = repeated.response._replace(weights=np.ones(len(repeated.rows)))
    return repeated
