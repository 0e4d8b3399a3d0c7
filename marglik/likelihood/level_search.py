"""Fitting by quadrature in each level: how many nodes to take, and REML's adjustment."""

from dataclasses import replace

import numpy as np

from marglik.errors import InputError
from marglik.likelihood.integration import VISIBLE_BIAS
from marglik.likelihood.joint.estimate import (
    JointEstimate,
    calculating,
    criterion_of,
    first_state,
    outer_search,
    warped,
)
from marglik.likelihood.joint.search import Search, Summit
from marglik.likelihood.levels import CLOSE, MAX_LEVEL_POINTS, FlatQuadrature, LevelQuadrature
from marglik.likelihood.nested_levels import NestedQuadrature
from marglik.models.effects import StudentEffects
from marglik.models.structured.formula_latent import FormulaLatent
from marglik.models.structured.levels import Levels, is_awkward
from marglik.numerics.arrays import Floats
from marglik.numerics.vector import LOG_2PI

LADDER = (21, 31, 45, 67, 101, 151, 227)
# Rows times nodes.
MAX_WORK = 30_000_000
# The change from a coarser rule beyond which the finest one that there is gets a warning.
_FAR = 0.01
# Third derivatives are differences over this many standard errors.
_STEP = 0.2
# Laplace's fit can run to a bound that the likelihood does not favour, so starts keep this near.
_NEAR = 1.5
# It can also run into a pole, so it gets only so many steps.
_ROUGH_STEPS = 20
_ENOUGH_ROWS, _ENOUGH_TRIALS = 30, 50
_MOST_OTHERS = 3


def estimate_by_levels(
    latent: FormulaLatent, restricted: FormulaLatent, nodes: int | None
) -> JointEstimate | None:
    """ML; or REML, if the second model integrates the coefficients. None if it cannot be done."""
    with calculating(latent):
        levels = Levels.of(latent)
        rules = [] if levels is None else _affordable(latent, levels, nodes)
        if not rules and nodes is None:
            return None
        if not rules or (nodes or LADDER[0]) < 5:
            raise InputError(
                "Quadrature here needs 5 or more nodes, effects that all lie within the levels of "
                f"one grouping factor, and at most {MAX_WORK:,} rows times nodes; it is not for "
                "the cox family or missing_odds. Use integration='auto' or 'laplace'."
            )
        rough = criterion_of(restricted)
        climber, first = outer_search(latent, rough), first_state(restricted, rough, None)
        point = climber.climb(first, tolerance=1e-3, most_steps=_ROUGH_STEPS).state.point
        own = latent.point_of(latent.layout.start)
        point = np.where(warped(latent), point.clip(own - _NEAR, own + _NEAR), point)
        while True:
            rules = _enough(rules, point)
            search = outer_search(latent, rules[0])
            summit = search.settle(rules[0](point))
            if restricted.random != latent.random:
                search, summit = _restricted(latent, search, summit)
            if len(_enough(rules, point := summit.state.point)) == len(rules):
                return JointEstimate(latent, search, summit)


def is_visibly_biased(found: JointEstimate) -> bool:
    """Whether quadrature would move Laplace's ML fit of small independent levels."""
    latent = found.model
    assert isinstance(latent, FormulaLatent)
    terms, (_, trials, *_) = latent.model.terms, latent.model.response
    if found.criterion.is_exact or not terms or any(t.field or t.distribution.link for t in terms):
        return False
    if trials.sum() >= _ENOUGH_TRIALS * len(terms[0].grouping):
        return False
    with calculating(latent):
        levels = Levels.of(latent)
        rules = [] if levels is None else _affordable(latent, levels, LADDER[0])
        if not rules or not isinstance(rules[0], FlatQuadrature) or found.spread is None:
            return False
        spread, pull = found.spread[:, rules[0].outer], rules[0](found.state.point).gradient
        step = spread @ pull[rules[0].outer] @ spread
        return bool((np.abs(step) > VISIBLE_BIAS * np.linalg.norm(spread, axis=0)).any())


def _affordable(latent: FormulaLatent, levels: Levels, nodes: int | None) -> list[LevelQuadrature]:
    is_flat = levels.is_flat and len(levels.others) <= _MOST_OTHERS * len(levels.first)
    rules = (
        (FlatQuadrature if is_flat else NestedQuadrature)(latent, levels, count)
        for count in ([nodes] if nodes else LADDER)
    )
    most = min(MAX_WORK / len(latent.model.rows), MAX_LEVEL_POINTS)
    return [rule for rule in rules if rule.points <= most]


def _enough(rules: list[LevelQuadrature], point: Floats) -> list[LevelQuadrature]:
    """The rules from the first that agrees with the next."""
    value = rules[0](point).value
    for k, finer in enumerate(rules[1:]):
        if abs(value - (value := finer(point).value)) < CLOSE:
            return rules[k:]
    return rules[-1:]


def _restricted(latent: FormulaLatent, search: Search, summit: Summit) -> tuple[Search, Summit]:
    """Tilt the likelihood by the adjustment's slope, until the maximum stays put."""
    for _ in range(40):
        before, search = summit.state.point, _tilted(latent, search, summit)
        summit = search.settle(search.criterion(before))
        move = (summit.state.point - before)[search.free]
        if abs(move @ summit.information @ move) < 1e-4 or not summit.converged:
            return search, summit
    return search, replace(summit, converged=False)


def _tilted(latent: FormulaLatent, search: Search, summit: Summit) -> Search:
    """With -½ log det(I / 2π) of the coefficients, and its gradient along their profile."""
    rule, state, information = search.criterion, summit.state, summit.information
    assert isinstance(rule, LevelQuadrature)
    is_coef = np.isin(search.free, latent.places(latent.coefficients))
    sizes, axes = np.linalg.eigh(own := information[np.ix_(is_coef, is_coef)])
    steps = np.zeros((len(sizes), latent.size))
    steps[:, search.free[is_coef]] = _STEP * (axes / np.sqrt(np.abs(sizes))).T
    slope = np.zeros(latent.size)
    for step in rule.drift(state, steps):
        both = rule(state.point + step).gradient + rule(state.point - step).gradient
        slope[search.free] += (both / 2 - state.gradient)[search.free] / _STEP**2
    pulled = np.linalg.solve(own, slope[search.free[is_coef]]) @ information[is_coef]
    slope[search.free] -= pulled
    volume = sum(np.linalg.slogdet(latent.bases[name])[1] for name in latent.coefficients)
    value = volume + 0.5 * float(len(sizes) * LOG_2PI - np.log(np.abs(sizes)).sum())
    return Search(rule.tilted(state.point, value, slope), search.free, warped(latent))


def _unsettled(latent: FormulaLatent, rule: LevelQuadrature, estimate: JointEstimate) -> float:
    """How far the finest rule that can be afforded is from a coarser one; 0 for any other."""
    if rule.nodes < max((r.nodes for r in _affordable(latent, rule.levels, None)), default=0):
        return 0.0
    coarser, point = type(rule)(latent, rule.levels, 2 * rule.nodes // 3), estimate.state.point
    return abs(rule.integrate(point).value - coarser.integrate(point).value)


def integration_doubts(estimate: JointEstimate) -> list[str]:
    """A warning if there were too few nodes, or none for such effects with few rows a level."""
    latent, rule = estimate.model, estimate.criterion
    assert isinstance(latent, FormulaLatent)
    if isinstance(rule, LevelQuadrature) and (change := _unsettled(latent, rule, estimate)) > _FAR:
        return [
            f"The quadrature has not settled: the log likelihood at {rule.nodes} nodes is "
            f"{change:.2g} from that at a third fewer. Sample the model, which is exact."
        ]
    if isinstance(rule, FlatQuadrature):
        return []
    done = rule.levels.first[0] if isinstance(rule, LevelQuadrature) else -1
    for effects in filter(is_awkward, latent.effects):
        is_thin = np.median(np.bincount(effects.term.grouping.codes)) < _ENOUGH_ROWS
        is_of_scale = effects.term.role.startswith("log_sd")
        if latent.spans[effects.u].start != done and (is_of_scale or is_thin):
            kind = (
                "Student-t effects"
                if isinstance(effects.term.distribution, StudentEffects)
                else "effects on a variance"
            )
            return [
                f"Laplace's method is biased for {kind} such as those of {effects.group}, and "
                "no quadrature was used for them. Sample the model, or try check_laplace()."
            ]
    return []
