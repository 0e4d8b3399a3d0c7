"""An exact sampler for any joint density, in the coordinates of its frames.

The parameters move with z held, which carries the effects along with their conditional mean and
spread: there is no funnel, and the move is nearly one on the marginal posterior. Then z moves by
Hamilton's equations, whose normal part is an exact rotation.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from marglik.numerics.arrays import Floats
from marglik.samplers.chains import Mover, Steps, accepts
from marglik.samplers.latent.grids import Gridded
from marglik.samplers.latent.target import LatentTarget
from marglik.samplers.proposal import Proposal

_QUARTER_TURN, _MAX_STEPS = 1.7, 128
# This share of orbits takes shorter steps, which reach where h bends more than is usual.
_CAUTIOUS_SHARE, _CAUTION = 0.1, 3


class Orbit(NamedTuple):
    """About a quarter turn, in steps of at most ``step``."""

    step: float = 0.9

    @property
    def steps(self) -> int:
        return min(math.ceil(_QUARTER_TURN / self.step), _MAX_STEPS)

    def finer(self) -> "Orbit":
        """With more steps."""
        return Orbit(_QUARTER_TURN / (1.25 * self.steps + 0.25))

    def follow(
        self, x: Floats, slopes: Callable[[Floats], tuple[Any, Floats]], rng: Generator
    ) -> tuple[Floats, Any, float]:
        """The end, what ``slopes`` gave beside the force there, and the work that the force did."""
        angle, caution = rng.random(2)
        steps = self.steps * (_CAUTION if caution < _CAUTIOUS_SHARE else 1)
        angle = min(_QUARTER_TURN, self.step * self.steps) * (0.7 + 0.6 * angle) / steps
        cosine, sine = math.cos(angle), math.sin(angle)
        momentum, work = rng.standard_normal(x.shape), 0.0
        for step in range(steps + 1):
            if step:
                x, momentum = cosine * x + sine * momentum, cosine * momentum - sine * x
            value, force = slopes(x)
            kick = (angle if 0 < step < steps else 0.5 * angle) * force
            work += float(np.vdot(kick, momentum + 0.5 * kick))
            if not math.isfinite(work):
                break
            momentum = momentum + kick
        return x, value, work


def _chance(gain: float) -> float:
    return math.exp(min(gain, 0.0)) if gain > -math.inf else 0.0


class _Chain:
    """A point of the target, its log prior and frame, z, and the log weight of z."""

    def __init__(self, target: LatentTarget, nodes: int, point: Floats, rng: Generator) -> None:
        self.target, self.nodes, self.rng, self.x = target, nodes, rng, point[: target.dimension]
        (self.prior,), (coordinates,) = self.prepared(self.x[None])
        self.frame = Gridded.of(target.frames(coordinates), nodes)
        self.z = self.frame.standard(point[None, target.frames.laplace.inner + len(self.x)])
        self.weight = float(self.frame.log_weights(self.z)[0])

    def prepared(self, points: Floats) -> tuple[Floats, Floats]:
        target = self.target
        return target.log_prior(target.parameters(points)), target.coordinates(points)

    def try_parameters(self, x: Floats, prior: float, coordinates: Floats, gain: float) -> float:
        """Metropolis's step; ``gain`` is the proposal's part of it. Returns its chance."""
        if not prior + gain > -math.inf:
            return 0.0
        frame = Gridded.of(self.target.frames(coordinates), self.nodes)
        weight = float(frame.log_weights(self.z)[0])
        gain += prior + weight - self.prior - self.weight
        if accepts(gain, self.rng):
            self.x, self.prior, self.frame, self.weight = x, prior, frame, weight
        return _chance(gain)

    def move_effects(self, orbit: Orbit) -> float:
        if self.nodes or self.target.frames.is_exact:  # So little force is left that none is used.
            angle = min(orbit.step, math.pi / 2) if self.nodes else math.pi / 2
            z = math.cos(angle) * self.z + math.sin(angle) * self.rng.standard_normal(self.z.shape)
            weight, work = self.frame.log_weights(z), 0.0
        else:
            z, weight, work = orbit.follow(self.z, self.frame.slopes, self.rng)
        if accepts(gain := float(weight[0]) - self.weight - work, self.rng):
            self.z, self.weight = z, float(weight[0])
        return _chance(gain)


@dataclass(frozen=True, eq=False)
class Transport(Mover):
    """Its point is the target's, followed by the model's whole point.

    Attributes
    ----------
    proposal
        Of independent moves of the parameters.
    guided, tilt
        If those are seldom accepted: an orbit of the parameters too, about the proposal's mean. Its
        force is Laplace's plus ``tilt``, and only its end is judged, by the exact density.
    nodes
        If not 0, the frames are on grids of this many.
    sweeps
        The rounds of all moves in one draw.
    """

    name = "transport"
    target: LatentTarget
    proposal: Proposal
    orbit: Orbit = Orbit()  # noqa: RUF009
    guided: Orbit | None = None
    tilt: Floats | float = 0.0
    nodes: int = 0
    sweeps: int = 1
    warmup: int = 25

    @property
    def evaluations(self) -> float:
        frames = self.target.frames
        of_frames = bool(self.target.dimension) + (3 * self.guided.steps + 4 if self.guided else 0)
        of_effects = 1 if frames.is_exact or self.nodes else self.orbit.steps + 1
        of_effects += bool(of_frames) * int(frames.grid_cost(self.nodes) / self._gradient_work)
        return self.sweeps * (of_frames * frames.cost / self._gradient_work + of_effects)

    @cached_property
    def _gradient_work(self) -> float:
        return 3e4 + self.target.frames.model.joint.cost

    @property
    def work(self) -> float:
        return self.evaluations * self._gradient_work

    @property
    def description(self) -> str:
        """The moves, in words."""
        moves = ["independent proposals of the parameters"] * bool(self.target.dimension)
        moves += [f"an orbit of them in {self.guided.steps} step(s)"] if self.guided else []
        own = (
            f"proposals from {self.nodes}-node grids"
            if self.nodes
            else f"an orbit in {self.orbit.steps} step(s)"
        )
        moves += ["exact draws" if self.target.frames.is_exact else own]
        return f"{self.sweeps} sweep(s) a draw: {', '.join(moves)} of the standardised effects"

    def start(self, x: Floats, rng: Generator) -> Floats:
        """A point with these parameters, and effects near their peak."""
        frame = self.target.frames(self.target.coordinates(x[None])[0])
        noise = rng.standard_normal(len(frame.inner))
        trials = np.outer([1.0, 0.5, 0.0], noise)
        # From far down a steep wall, no orbit would ever be accepted.
        is_safe = (
            frame.log_weights(trials) - frame.height - frame.log_volume > -0.1 * len(noise) - 3
        )
        return np.append(x, frame.points(trials[[*is_safe[:2], True].index(True)][None]))

    def force(self, standard: Floats) -> tuple[None, Floats]:
        """On the parameters, in the proposal's standard coordinates, beyond a normal's."""
        mean, factor = self.proposal.mean, self.proposal.factor
        slopes = self.target.along((mean + factor @ standard)[None], factor)[1][0]
        return None, slopes + standard + self.tilt

    def _guide(self, chain: _Chain, orbit: Orbit) -> float:
        mean, factor = self.proposal.mean, self.proposal.factor
        before = np.linalg.solve(factor, chain.x - mean)
        after, _, work = orbit.follow(before, self.force, chain.rng)
        if not math.isfinite(work):
            return 0.0
        (prior,), (coordinates,) = chain.prepared((x := mean + factor @ after)[None])
        gain = 0.5 * float(after @ after - before @ before) - work
        return chain.try_parameters(x, prior, coordinates, gain)

    def advance(self, point: Floats, count: int, rng: Generator) -> Steps:
        with np.errstate(all="ignore"):  # A move that overflows is rejected.
            return self._advance(
                _Chain(self.target, self.nodes, point, rng), np.empty((count, len(point)))
            )

    def _advance(self, chain: _Chain, points: Floats) -> Steps:
        size, count = self.target.dimension, len(points)
        chances, values = np.zeros((3, count, self.sweeps)), np.empty(count)
        if size:
            proposed = self.proposal.draw(count * self.sweeps, chain.rng)
            priors, coordinates = chain.prepared(proposed)
            *heights, height = self.proposal.log_density(np.vstack([proposed, chain.x]))
        for k, (i, sweep) in enumerate(np.ndindex(count, self.sweeps)):
            if size:
                x, gain = proposed[k], height - heights[k]
                chances[0, i, sweep] = chain.try_parameters(x, priors[k], coordinates[k], gain)
                height = heights[k] if chain.x is x else height
            if self.guided:
                chances[1, i, sweep] = self._guide(chain, self.guided)
                height = self.proposal.log_density(chain.x)
            chances[2, i, sweep] = chain.move_effects(self.orbit)
            if sweep == self.sweeps - 1:
                points[i, :size], points[i, size:] = chain.x, chain.frame.points(chain.z)[0]
                values[i] = chain.prior
        values += self.target.frames.model.joint.log_density(points[:, size:])
        names = "parameters_acceptance_rate", "guided_acceptance_rate", "acceptance_rate"
        rates = zip(names, chances.mean(axis=2), (size, self.guided, True), strict=True)
        return Steps(points, {"lp": values} | {name: own for name, own, used in rates if used})
