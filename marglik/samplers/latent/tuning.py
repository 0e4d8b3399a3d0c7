"""Warming up the transport kernel: from Laplace's marginal, then from its own draws."""

import math
from dataclasses import replace

import numpy as np

from marglik.numerics.arrays import Floats
from marglik.samplers.adaptation import adapt
from marglik.samplers.chains import pieces
from marglik.samplers.latent.kernel import Orbit, Transport
from marglik.samplers.latent.target import LatentTarget
from marglik.samplers.proposal import Proposal
from marglik.samplers.runner import Runner

_WINDOW, _WANTED_ACCEPTANCE, _LEAST_STEP = 20, 0.82, 0.01
# Independent proposals that are accepted less often than this are refitted; or get help.
_REFIT, _GUIDE = 0.6, 0.2
# About how many of the effects are watched for slow mixing.
_WATCHED = 400
_MAX_SWEEPS, _NODES = 6, (25, 41, 65, 101, 161)
_INDEPENDENT, _GUIDED = "parameters_acceptance_rate", "guided_acceptance_rate"
_EFFECTS = "acceptance_rate"


class _Trial:
    """One chain that runs on while its kernel changes."""

    def __init__(self, kernel: Transport, point: Floats, runner: Runner) -> None:
        self.kernel, self.point, self.runner = kernel, point, runner
        size, inner = kernel.target.dimension, kernel.target.frames.laplace.inner
        self._watched = np.append(np.arange(size), size + inner[:: 1 + len(inner) // _WATCHED])
        self.rates: dict[str, float] = {}

    def run(self, count: int) -> Floats:
        """The parameters and some effects at each draw."""
        seen, stats = [], []
        for _, _, steps in pieces(self.kernel, self.point[None], count, 0, self.runner):
            seen.append(steps.points[:, self._watched])
            stats.append(steps.stats)
            self.point = steps.points[-1].copy()
        self.rates = {k: float(np.concatenate([s[k] for s in stats]).mean()) for k in stats[0]}
        return np.vstack(seen)

    def tune_steps(self, windows: int) -> Floats:
        """The parameters at each draw."""
        seen = []
        for window in range(windows):
            seen.append(self.run(_WINDOW)[:, : self.kernel.target.dimension])
            gain = 2 / (1 + window / 4)
            orbit = _stepped(self.kernel.orbit, gain * (self.rates[_EFFECTS] - _WANTED_ACCEPTANCE))
            if not self.kernel.nodes or self.kernel.nodes == _NODES[-1]:
                self.kernel = replace(self.kernel, orbit=orbit)
            if guided := self.kernel.guided:
                # Its force is not exact, so no step is short enough to be always accepted.
                guided = _stepped(guided, gain * (self.rates[_GUIDED] - 0.55))
                self.kernel = replace(self.kernel, guided=Orbit(max(guided.step, 0.15)))
        return np.vstack(seen)


def _stepped(orbit: Orbit, change: float) -> Orbit:
    return Orbit(float(np.clip(orbit.step * math.exp(change), _LEAST_STEP, 2.0)))


def _lag_one(draws: Floats) -> Floats:
    gaps = draws - draws.mean(axis=0)
    squares = (gaps**2).sum(axis=0)
    return np.where(np.ptp(draws, axis=0) > 0, (gaps[1:] * gaps[:-1]).sum(axis=0) / squares, 1.0)


def _refitted(proposal: Proposal, draws: Floats, *, reshape: bool) -> tuple[Proposal, float]:
    """Moved to the draws, by as much as their noise allows; and how far, in standard deviations."""
    standard = np.linalg.solve(proposal.factor, (draws - proposal.mean).T).T
    lagged = np.clip(_lag_one(standard), 0.0, 0.9)
    worth = len(draws) * (1 - lagged) / (1 + lagged)
    shift = standard.mean(axis=0)
    shift *= np.maximum(1 - np.sum(1 / worth) / (shift @ shift + 1e-300), 0)
    stretch = np.eye(len(shift))
    if reshape:
        trust = worth.mean() / (worth.mean() + 5 * len(shift))
        scatter = np.atleast_2d(np.cov(standard.T))
        sizes, turn = np.linalg.eigh(trust * 1.1 * scatter + (1 - trust) * stretch)
        stretch = turn * np.sqrt(np.maximum(sizes, 0.4)) @ turn.T
    change = proposal.factor @ stretch @ np.linalg.inv(proposal.factor)
    means = proposal.mean + proposal.factor @ shift + (proposal.means - proposal.mean) @ change.T
    roots = change @ proposal.factors
    moved = replace(proposal, means=means, factors=np.linalg.cholesky(roots @ roots.mT))
    return moved, float(np.linalg.norm(shift))


def _follow_the_draws(trial: _Trial) -> Floats:
    """With many effects, Laplace's error can put the posterior many deviations from its guess."""
    for _ in range(30):
        draws = trial.tune_steps(3)[_WINDOW:]
        proposal, distance = _refitted(trial.kernel.proposal, draws, reshape=False)
        trial.kernel = replace(trial.kernel, proposal=proposal)
        if distance < 0.7:
            break
    return draws


def _with_grids(trial: _Trial) -> None:
    """With the fewest nodes at which wholly new effects are mostly accepted."""
    for nodes in _NODES:
        trial.kernel = replace(trial.kernel, nodes=nodes, orbit=Orbit(2.0))
        trial.run(_WINDOW)
        if trial.rates[_EFFECTS] > 0.6:
            return
    trial.tune_steps(6)


def _with_guide(trial: _Trial, draws: Floats) -> None:
    """The exact force has mean zero, so Laplace's mean force is its error."""
    kernel = replace(trial.kernel, tilt=0.0)
    standard = np.linalg.solve(kernel.proposal.factor, (draws - kernel.proposal.mean).T).T
    forces = np.array([kernel.force(each)[1] for each in standard[:: 1 + len(draws) // 60]])
    tilt = 0.0 if kernel.target.frames.is_exact else -np.nan_to_num(np.median(forces, axis=0))
    trial.kernel = replace(kernel, guided=kernel.guided or Orbit(0.6), tilt=tilt)


def tune(target: LatentTarget, chains: int, runner: Runner) -> tuple[Transport, Floats]:
    """The tuned kernel, and a start for each chain."""
    pilot, size = adapt(target, runner), target.dimension
    assert isinstance(pilot.target, LatentTarget)
    kernel, rng = Transport(pilot.target, pilot.proposal), runner.generator()
    with np.errstate(all="ignore"):
        trial = _Trial(kernel, kernel.start(np.zeros(size), rng), runner)
        trial.tune_steps(1 if target.frames.is_exact else 4)
        draws = trial.run(4 * _WINDOW)[:, :size]
        is_hard = trial.kernel.orbit.steps > 2 or trial.rates.get(_INDEPENDENT, 1.0) < _REFIT
        if is_hard and target.frames.are_independent and not target.frames.is_exact:
            _with_grids(trial)
            draws = trial.run(4 * _WINDOW)[:, :size]
        elif trial.rates[_EFFECTS] < _WANTED_ACCEPTANCE - 0.1:  # Steps come in whole numbers.
            trial.kernel = replace(trial.kernel, orbit=trial.kernel.orbit.finer())
        if size and trial.rates[_INDEPENDENT] < _REFIT:
            for _ in range(0 if target.frames.is_exact else 2):
                _follow_the_draws(trial)
                draws = trial.run(10 * _WINDOW)[:, :size]
                if trial.rates[_INDEPENDENT] > _REFIT:
                    break
                refitted = _refitted(trial.kernel.proposal, draws, reshape=True)[0]
                trial.kernel = replace(trial.kernel, proposal=refitted)
            for _ in range(2 * (trial.rates[_INDEPENDENT] < _GUIDE)):
                _with_guide(trial, draws)
                draws = trial.tune_steps(6)
        seen, starts = [], []
        for _ in range(chains):
            seen.append(trial.run(math.ceil(8 * _WINDOW / chains)))
            starts.append(trial.point)
        lagged = _lag_one(np.vstack(seen))
    slowest = max(lagged[:size].max(initial=0.0), float(np.quantile(lagged[size:], 0.9)))
    # Enough for a draw to be worth about a third of an independent one.
    sweeps = round(math.log(0.45) / math.log(np.clip(slowest, 0.01, 0.99)))
    return replace(trial.kernel, sweeps=int(np.clip(sweeps, 1, _MAX_SWEEPS))), np.array(starts)
