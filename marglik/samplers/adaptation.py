"""Fitting the proposal to a target by importance-weighted pilot runs."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.random import Generator

from marglik.numerics.arrays import Floats
from marglik.samplers.density import Density
from marglik.samplers.diagnostics import efficiency, heavy_tail, relative_weights
from marglik.samplers.modes import Mode, find_modes, mode_of_slice, rough_mode
from marglik.samplers.proposal import Proposal, log_sum_exp
from marglik.samplers.runner import Runner
from marglik.samplers.target import Target

_LIGHT_GUARD, _HEAVY_GUARD = 0.02, 0.08
_GOOD_EFFICIENCY = 0.8
_MAX_MIXTURE_DIMENSION = 32
_MAX_COMPONENTS = 16
# A log scale with a smaller posterior standard deviation is as good as normal.
_SHARP_SCALE = 0.05
# Nanoseconds, by counts, for the search of tails by differences; and for growing a mixture.
_TAIL_WORK, _MIXTURE_WORK = 3e8, 5e9
# Nanoseconds, by counts, above which one evaluation is dear.
_DEAR = 1e5
# Tails are sought along at most this many scale parameters.
_MAX_SCALES = 12


@dataclass(frozen=True, eq=False)
class Pilot:
    """A proposal, and a trial of it on a target whose main mode is at 0 with unit curvature."""

    target: Density
    proposal: Proposal
    points: Floats
    log_weights: Floats
    modes: int

    @cached_property
    def efficiency(self) -> float:
        return efficiency(self.log_weights)

    @cached_property
    def trouble(self) -> str:
        return heavy_tail(self.log_weights)

    def resample(self, count: int, rng: Generator) -> Floats:
        """Points that are roughly draws from the target."""
        weights = relative_weights(self.log_weights)
        return rng.choice(self.points, count, p=weights / weights.sum())

    def again(self, proposal: Proposal, size: int, runner: Runner) -> "Pilot":
        """A fresh trial, of this or another proposal."""
        points = proposal.draw(size // 2, runner.generator(), mirrored=True)
        log_weights = runner.log_density(self.target, points, "Warming up")
        log_weights -= proposal.log_density(points)
        return replace(self, proposal=proposal, points=points, log_weights=log_weights)


def adapt(
    target: Density, runner: Runner, *, thorough: bool = True, known: Mode | None = None
) -> Pilot:
    """Whiten a target and fit a proposal to it; one normal only, unless ``thorough``.

    ``known`` has its mean and a root of its covariance, if there are draws of it already.
    """
    if target.dimension == 0:
        proposal = Proposal(np.ones(1), np.zeros((1, 0)), np.zeros((1, 0, 0)), _LIGHT_GUARD)
        return Pilot(target, proposal, np.zeros((1, 0)), np.zeros(1), modes=1)
    modes = [known] if known else find_modes(target)
    top = modes[0]
    means = np.linalg.solve(top.factor, np.array([mode.point - top.point for mode in modes]).T).T
    factors = np.linalg.solve(top.factor, np.array([mode.factor for mode in modes]))
    shares = np.maximum(np.exp([mode.log_mass - top.log_mass for mode in modes]), 0.05)
    factors = np.linalg.cholesky(factors @ factors.mT)
    proposal = Proposal(shares / shares.sum(), means, factors, _LIGHT_GUARD)
    untried = Pilot(target.moved(top.point, top.factor), proposal, means, shares, len(modes))
    size = min(384 + 16 * target.dimension, 4096)
    pilot = untried.again(proposal, size, runner)
    if len(modes) == 1 and not known:
        pilot = _match_moments(pilot, runner)
    if not thorough:
        return pilot
    # A dear target has few rounds in which to find its tails, so it starts from them.
    is_dear = target.cost > _DEAR and not isinstance(target, Target)
    if is_dear and (wider := _with_tails(pilot)) is not pilot.proposal:
        pilot = pilot.again(wider, 2 * size, runner)
    wanting = pilot.efficiency < _GOOD_EFFICIENCY or pilot.trouble or len(modes) > 1
    if wanting and target.dimension <= _MAX_MIXTURE_DIMENSION:
        pilot = _grow_mixture(pilot, runner)
    return pilot if is_dear else replace(pilot, proposal=_with_tails(pilot))


def _with_tails(pilot: Pilot) -> Proposal:
    """Add normals where a scale parameter's marginal, by Laplace's method, outlasts a normal's.

    A pilot misses such tails: the funnel of a large σ, or the plateau of a large shape.
    """
    target, proposal = pilot.target, pilot.proposal
    rows = target.scale_rows() @ target.basis
    search = 30 * len(rows) * target.dimension * target.gradient_cost * target.cost
    at_slice = mode_of_slice if isinstance(target, Target) or search < _TAIL_WORK else rough_mode
    shares, means, factors = list(proposal.shares), list(proposal.means), list(proposal.factors)
    for row in rows[:_MAX_SCALES]:
        if np.linalg.norm(row @ proposal.factor) < _SHARP_SCALE:
            continue
        unit = row / np.linalg.norm(row)
        center, sd = unit @ proposal.mean, float(np.linalg.norm(unit @ proposal.factor))
        others = np.linalg.qr(unit[:, None], mode="complete").Q[:, 1:]
        middle = at_slice(target, center * unit, others)
        for reach in (-8.0, -4.5, -2.7, 2.7, 4.5, 8.0, 14.0):
            foot = (center + reach * sd) * unit
            if middle is None or (mode := at_slice(target, foot, others)) is None:
                continue
            height = mode.log_mass - middle.log_mass
            if height > max(0.5 - reach**2 / 2, -14.0):
                width = abs(reach) / 3
                shares.append(np.clip(2 * width * np.exp(min(height, 0.0)), 0.004, 0.2))
                means.append(foot + others @ mode.point)
                root = np.column_stack([1.05 * others @ mode.factor, width * sd * unit])
                upper = np.linalg.qr(root.T, mode="r")
                factors.append(upper.T * np.sign(np.diag(upper)))
    if len(shares) == len(proposal.shares):
        return proposal
    return Proposal(
        np.array(shares) / sum(shares), np.array(means), np.array(factors), proposal.guard
    )


def _tempered(log_weights: Floats, least_efficiency: float) -> Floats:
    """Weights that sum to 1, flattened until enough of them count."""
    finite = np.maximum(log_weights, log_weights.max() - 1e4)
    while efficiency(finite) < least_efficiency:
        finite = 0.8 * finite
    return relative_weights(finite) / len(finite)


def _match_moments(pilot: Pilot, runner: Runner) -> Pilot:
    """Move one normal to the target's mean and covariance, for as long as that pays."""
    if pilot.efficiency > _GOOD_EFFICIENCY and not pilot.trouble:
        # So small a step needs no new trial: the old weights only understate its worth.
        return replace(pilot, proposal=_matched(pilot))
    size = len(pilot.points)
    for _ in range(5):
        before, pilot = pilot.efficiency, pilot.again(_matched(pilot), size, runner)
        if pilot.efficiency > 0.9:
            break
        if pilot.efficiency < 1.1 * before and size > 4 * len(pilot.proposal.mean) ** 2:
            break
        size = min(2 * size, 8192)
    return pilot


def _matched(pilot: Pilot) -> Proposal:
    """One step of moment matching.

    The proposal's own moments are known, so only the weights' departure from it is estimated.
    Each part of the step is then shrunk by its noise, which otherwise swamps it in many dimensions.
    """
    proposal, dimension = pilot.proposal, pilot.proposal.dimension
    standard = np.linalg.solve(proposal.factor, (pilot.points - proposal.mean).T).T
    terms = proposal.log_terms(pilot.points)
    own = np.exp(terms[0] - log_sum_exp(terms))
    excess = _tempered(pilot.log_weights, 0.15) - own / own.sum()
    squares = np.einsum("ij,ij->i", standard, standard)

    def shrunk(step: Floats, sizes: Floats) -> Floats:
        return step * max(0.0, 1 - excess**2 @ sizes / (np.sum(step**2) + 1e-300))

    shift = shrunk(excess @ standard, squares)
    change = (standard.T * excess) @ standard - np.outer(shift, shift)
    swell = np.trace(change) / dimension * np.eye(dimension)
    change = shrunk(change - swell, 2 * squares**2) + swell
    variances, axes = np.linalg.eigh(np.eye(dimension) + change)
    root = proposal.factor @ (axes * np.sqrt(np.clip(variances, 0.25, 16)))
    mean = proposal.mean + proposal.factor @ shift
    return replace(proposal, means=mean[None], factors=np.linalg.cholesky(root @ root.T)[None])


def _grow_mixture(pilot: Pilot, runner: Runner) -> Pilot:
    """Add normals where the weights are high, and refit all by weighted EM, while that pays."""
    size = 2048 + 256 * pilot.proposal.dimension
    guarded = replace(pilot.proposal, guard=_HEAVY_GUARD)
    best = latest = pilot.again(guarded, size, runner)
    rng, stalled = runner.generator(), 0
    for _ in range(int(np.clip(_MIXTURE_WORK / (size * pilot.target.cost), 2, 10))):
        if stalled == 2 + bool(best.trouble) or (best.efficiency > 0.75 and not best.trouble):
            break
        latest = latest.again(_refitted(latest, rng), size, runner)
        stalled = 0 if latest.efficiency > 1.08 * best.efficiency else stalled + 1
        best = max(best, latest, key=lambda p: p.efficiency * (0.5 if p.trouble else 1.0))
    return best


def _refitted(pilot: Pilot, rng: Generator) -> Proposal:
    proposal, points, dimension = pilot.proposal, pilot.points, pilot.proposal.dimension
    weights = _tempered(pilot.log_weights, 0.05)
    effective = 1 / (weights @ weights)
    count = len(proposal.shares)
    if (extra := min(count + 1, _MAX_COMPONENTS - count, 4)) > 0:
        centers = rng.choice(points, extra, p=weights**2 * effective)
        parents = proposal.log_terms(centers)[:-1].argmax(axis=0)
        shares = np.append(proposal.shares, np.full(extra, 0.3 / extra))
        factors = np.concatenate([proposal.factors, proposal.factors[parents]])
        means = np.vstack([proposal.means, centers])
        proposal = Proposal(shares / shares.sum(), means, factors, proposal.guard)
    # Each component is drawn towards its start as if by this many points, so that none collapses.
    anchor = 2.0 * (dimension + 2) / effective
    starts = proposal.factors @ proposal.factors.mT
    for _ in range(6):
        terms = proposal.log_terms(points)[:-1]
        belonging = np.exp(terms - log_sum_exp(terms)) * weights
        masses = belonging.sum(axis=1) + 1e-300
        means = belonging @ points / masses[:, None]
        covariances = np.empty_like(starts)
        for k, mean in enumerate(means):
            gaps = points - mean
            scatter = (gaps.T * belonging[k]) @ gaps
            covariances[k] = (scatter + anchor * starts[k]) / (masses[k] + anchor)
        shares = masses + 0.05 / len(masses)
        factors = np.linalg.cholesky(covariances)
        proposal = Proposal(shares / shares.sum(), means, factors, proposal.guard)
    # Tails that are a little too wide cost little; ones that are too narrow cost a lot.
    return replace(proposal, factors=proposal.factors * (1 + 0.15 / np.sqrt(dimension + 1)))
