"""Predictions and simulations from a fit with mass points."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from marglik.errors import InputError
from marglik.likelihood.mass_points.estimate import MassEstimate, Named
from marglik.models.families.base import normal_nodes
from marglik.models.model import Model
from marglik.models.parameters import Parameters
from marglik.numerics.arrays import Floats
from marglik.numerics.threads import spans
from marglik.prediction.kinds import row_dispersions
from marglik.prediction.request import Request
from marglik.samplers.runner import Runner

_CELLS, _NODES = 2**20, 7


def quantiles(
    cdf: Callable[[Floats], Floats], chance: float, middle: Floats, unit: Floats
) -> Floats:
    """The least x at which each entry's distribution function reaches a chance."""
    low, high = np.full((2, len(middle)), [[-40.0], [40.0]])
    for _ in range(60):
        is_below = cdf(middle + unit * np.sinh(at := (low + high) / 2)) < chance
        low, high = np.where(is_below, at, low), np.where(is_below, high, at)
    return middle + unit * np.sinh(high)


def normal_limits(means: Floats, sds: Floats, chances: Floats, level: float) -> list[Floats]:
    """The central interval of each mixture of normals, with components along the first axis."""

    def below(x: Floats) -> Floats:
        return (chances * special.ndtr((x - means) / (sds + 1e-300))).sum(axis=0)

    middle = (chances * means).sum(axis=0)
    unit = np.sqrt((chances * (sds**2 + (means - middle) ** 2)).sum(axis=0))
    return [quantiles(below, (1 + side * level) / 2, middle, unit) for side in (-1, 1)]


def _predictors(rows: Model, named: Named) -> Floats:
    """η as (point, row)."""
    fixed = rows.design.matrix @ named.coef + rows.design.offset
    return fixed + named.effects @ rows.random[0].design.matrix.T


def _dispersions(rows: Model, named: Named) -> Floats:
    return row_dispersions(rows, Parameters(named.coef[None], named.dispersion[None]))[0]


@dataclass(frozen=True, eq=False)
class MassSource:
    """What ``predict`` and ``simulate`` ask of a fit."""

    uncertainty: MassEstimate

    @property
    def model(self) -> Model:
        return self.uncertainty.mixture.model

    def require_effects(self) -> None:
        """A fit always has them."""

    def _chances(self, named: Named, is_conditional: bool) -> Floats:
        """Of each point for each group, and lastly for a new one."""
        known = self.uncertainty.chances
        return np.vstack([known if is_conditional else named.shares + 0 * known, named.shares])

    def predict(self, rows: Model, request: Request, runner: Runner) -> dict[str, Floats]:
        """The columns of ``predict``."""
        blocks = spans(len(rows.rows), max(_CELLS // len(self.uncertainty.points.flat) ** 2, 64))
        with np.errstate(all="ignore"):
            parts = [self._columns(rows.take(block), request) for block in blocks]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _columns(self, rows: Model, request: Request) -> dict[str, Floats]:
        estimate, kind, family = self.uncertainty, request.kind.name, rows.family
        named, count = estimate.named(estimate.points), len(rows.rows)

        def etas(named: Named) -> Floats:
            if kind == "population":
                return (rows.design.matrix @ named.coef + rows.design.offset)[None]
            return _predictors(rows, named)

        def weights(named: Named) -> Floats:
            if kind != "conditional":
                return np.ones((1, count)) if kind == "population" else named.shares[:, None]
            chances = self._chances(named, True)
            return chances[rows.random[0].grouping.codes.clip(max=len(chances) - 1)].T

        def average(named: Named) -> Floats:
            return family.predictor((weights(named) * family.mean(etas(named))).sum(axis=0))

        eta, chances, link = etas(named), weights(named), average(named)
        if kind == "conditional" and request.scale == "link":
            link = (chances * eta).sum(axis=0)
        found = {"estimate": request.shown(rows, link)}
        if not request.counted:
            return found
        is_spread = "random" in request.counted and (kind == "conditional" or request.has_noise)
        if not is_spread:
            eta, chances = link[None], np.ones((1, count))
        errors = estimate.errors(etas if is_spread else average) * ("fixed" in request.counted)
        return found | self._limits(rows, request, eta, chances, errors + 0 * eta)

    def _limits(
        self, rows: Model, request: Request, eta: Floats, chances: Floats, errors: Floats
    ) -> dict[str, Floats]:
        """Of a mixture of normals in η, with a response's noise on top if that counts."""
        family, trials, (scores, masses) = rows.family, rows.response.trials, normal_nodes(_NODES)
        nodes = (eta + scores[:, None] * errors).reshape(-1, eta.shape[1])
        masses = (masses[:, None] * chances + 0 * eta).reshape(nodes.shape)
        tails = (1 - request.level) / 2, (1 + request.level) / 2

        def variance(values: Floats) -> Floats:
            return (masses * (values - (masses * values).sum(axis=0)) ** 2).sum(axis=0)

        if not request.has_noise:
            ends = np.array(normal_limits(eta, errors, chances, request.level))
            lower, upper = request.shown(rows, ends)
            return {
                "se": np.sqrt(variance(request.shown(rows, nodes))),
                "lower": lower,
                "upper": upper,
            }
        logs = _dispersions(rows, self.uncertainty.named(self.uncertainty.points))

        def reached(y: Floats) -> Floats:
            y = y if family.continuous else np.floor(y)
            return (masses * family.tail(y, nodes, trials, logs)).sum(axis=0)

        means = trials * family.mean(nodes)
        se = np.sqrt(variance(means) + (masses * family.variance(nodes, trials, logs)).sum(axis=0))
        unit = np.where(np.isfinite(se) & (se > 0), se, np.exp(logs))
        ends = np.array([quantiles(reached, p, (masses * means).sum(axis=0), unit) for p in tails])
        lower, upper = ends if family.continuous else np.floor(ends)
        per = 1.0 if request.scale == "count" else trials
        return {"se": se / per, "lower": lower / per, "upper": upper / per}

    def simulate(self, rows: Model, count: int, chosen: Any, held: bool, runner: Runner) -> Floats:
        """(simulation, row). Each group draws its point; given its data, if it is ``held``."""
        if chosen is not None:
            raise InputError("A fit with mass points simulates at its estimates; drop parameters=.")
        named, rng = self.uncertainty.named(self.uncertainty.points), runner.generator()
        levels, codes = np.unique(rows.random[0].grouping.codes, return_inverse=True)
        ends = self._chances(named, held).cumsum(axis=1)[:, :-1]
        ends = ends[levels.clip(max=len(ends) - 1)]
        eta, logs, found = _predictors(rows, named), _dispersions(rows, named), []
        for part in spans(count, max(_CELLS // len(codes), 1)):
            points = (rng.random((part.stop - part.start, len(ends), 1)) > ends).sum(axis=2)
            own = np.take_along_axis(eta, points[:, codes], axis=0)
            found.append(rows.family.draw(own, rows.response.trials, logs, rng))
        return np.vstack(found)
