"""The likelihood of a latent model's parameters, with the effects integrated out without bias.

Where h is quadratic in the effects, Laplace's value is exact. Otherwise particles start from the
standard normal of a frame and follow Hamilton's equations while the rest of h is slowly switched
on; the work that this does is their weight (Jarzynski 1997). With no steps that is importance
sampling, which is all that independent effects need, on their grids. The noise is a hash of the
parameters, so a chain that returns finds the same value.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.random import SFC64, Generator

from marglik.errors import EstimationError
from marglik.numerics.arrays import Floats
from marglik.samplers.latent.frames import Frame, Frames
from marglik.samplers.latent.grids import Gridded
from marglik.samplers.proposal import log_sum_exp

#: Nanoseconds, by counts, that one estimate may take.
MAX_COST = 1e8
_PATHS = ((8, 1), (12, 1), (24, 1), (16, 4), (32, 4), (24, 16))
_BENDS = (0.1, 0.2, 0.35, 0.5)
_NODES = (25, 49, 97, 193)
# The variance of the log estimate: the one that is wanted, and the most that can be worked with.
_WANTED_NOISE, _MOST_NOISE = 0.03, 1.0
_TRIALS, _TRIAL_PARTICLES, _BATCH = 12, 32, 2**20
_GREATEST_FORCE = 30.0


class Rule(NamedTuple):
    """Particles, in antithetic pairs; none gives Laplace's value.

    Attributes
    ----------
    steps, turns
        The steps in one period of the normal motion, and the periods. Over a whole one, the work of
        h's odd terms cancels; new momenta at each let that of the even terms die away.
    bend
        z is sinh(bend × x) / bend of a normal x, which reaches tails that are not normal.
    nodes
        If not 0, the frame is on a grid of this many.
    noise
        The variance of the log estimate in trials.
    """

    particles: int = 0
    steps: int = 0
    turns: int = 1
    bend: float = 0.0
    nodes: int = 0
    noise: float = 0.0


def log_weights(frame: Frame, rule: Rule, count: int, rng: Generator) -> Floats:
    """Logs of ``count`` unbiased estimates of the integral over the effects."""

    def paired() -> Floats:
        half = rng.standard_normal((count // 2, len(frame.inner)))
        return np.vstack([half, -half])

    def bent(x: Floats) -> tuple[Floats, Floats, Floats]:
        """z, its slope, and what they add to the log weight."""
        if not rule.bend:
            return x, np.ones(1), np.zeros(1)
        z, slope = np.sinh(rule.bend * x) / rule.bend, np.cosh(rule.bend * x)
        return z, slope, (np.log(slope) + 0.5 * (x - z) * (x + z)).sum(axis=1)

    def force(x: Floats) -> Floats:
        z, slope, _ = bent(x)
        found = frame.slopes(z)[1]
        found = (found - z) * slope + rule.bend**2 * z / slope + x if rule.bend else found
        return np.clip(np.nan_to_num(found), -_GREATEST_FORCE, _GREATEST_FORCE)

    x, work, angle = paired(), np.zeros(count), 2 * math.pi / max(rule.steps, 1)
    cosine, sine, pull = math.cos(angle), math.sin(angle), np.zeros(1)
    for turn in range(rule.turns if rule.steps else 0):
        momentum = paired()
        for step in range(rule.steps + 1):
            if step:
                x, momentum = cosine * x + sine * momentum, cosine * momentum - sine * x
                pull = force(x)
            share = (turn + step / rule.steps) / rule.turns
            kick = (angle if 0 < step < rule.steps else 0.5 * angle) * share * pull
            work += (kick * (momentum + 0.5 * kick)).sum(axis=1)
            momentum = momentum + kick
    z, _, extra = bent(x)
    return np.fmax(frame.log_weights(z) + extra - work, -1e300)


@dataclass(frozen=True, eq=False)
class Integral:
    """A function of the parameters by name, as a user's log likelihood is."""

    frames: Frames
    rule: Rule = Rule()  # noqa: RUF009
    #: Its value, if it will only be asked for at one point.
    known: float | None = None

    @property
    def cost(self) -> float:
        """Rough nanoseconds for one evaluation."""
        if not self.frames.model.random:
            return self.frames.model.joint.cost / 4
        fixed = self.frames.cost + self.frames.grid_cost(self.rule.nodes)
        return fixed + self.rule.particles * self._particle_cost(self.rule)

    def _particle_cost(self, rule: Rule) -> float:
        model = self.frames.model
        return (0.25 + 0.5 * rule.steps * rule.turns) * (model.joint.cost + 100.0 * model.size)

    def __call__(self, values: Mapping[str, Floats], count: int) -> Floats:
        if self.known is not None:
            return np.full(count, self.known)
        coordinates = self.frames.coordinates(self.frames.outer.joined(values, count))
        if not self.frames.model.random:
            return self.frames.model.joint.log_density(coordinates)
        return np.array([self._at(each) for each in coordinates])

    def _at(self, coordinates: Floats) -> float:
        frames, particles = self.frames, self.rule.particles
        if not particles:
            frame = frames(coordinates, 1e-5)
            return frame.height + frame.log_volume
        # In single precision, so that the last bit of a matrix product cannot change the noise.
        gaps = (coordinates - frames.center[frames.outer.places]).astype(np.float32)
        rng = Generator(SFC64([particles, *gaps.view(np.uint32).tolist()]))
        found = self._weights(frames(coordinates), self.rule, particles, rng)
        return float(log_sum_exp(found)) - math.log(len(found))

    def _weights(self, frame: Frame, rule: Rule, count: int, rng: Generator) -> Floats:
        """Of antithetic pairs."""
        frame = Gridded.of(frame, rule.nodes)
        size, found = 2 * max(1, _BATCH // len(frame.point)), []
        for done in range(0, count, size):
            pairs = log_weights(frame, rule, min(size, count - done), rng).reshape(2, -1)
            found.append(np.logaddexp(*pairs) - math.log(2))
        return np.concatenate(found)

    def tuned(self) -> Self:
        """With the cheapest rule whose noise is small, over the bulk of the parameters."""
        frames, rng = self.frames, Generator(SFC64(0))
        if frames.is_exact:
            return self
        steps = 1.5 * rng.standard_normal((_TRIALS // 2, len(frames.spread))) @ frames.spread.T
        near = frames.outer.entries(frames.center[frames.outer.places] + np.vstack([steps, -steps]))
        trials = [frames(each) for each in frames.coordinates(near[0])]

        def tried(rule: Rule) -> Rule:
            """With the variance of one pair; a few wild trials would otherwise decide it."""
            common = Generator(SFC64(1))
            logs = np.array([self._weights(f, rule, _TRIAL_PARTICLES, common) for f in trials])
            variances = np.minimum(np.nan_to_num(logs.var(axis=1, ddof=1), nan=1e6), 1e6)
            return rule._replace(noise=float(np.sort(variances)[_TRIALS // 3 : -1].mean()))

        def price(rule: Rule) -> float:
            """Of an estimate with the noise that is wanted."""
            pairs = max(math.expm1(min(rule.noise, 500.0)) / _WANTED_NOISE, 1.0)
            return 2 * pairs * self._particle_cost(rule)

        best = tried(Rule())
        for nodes in _NODES if frames.are_independent else ():
            if not best.nodes or (
                best.noise > 2 * _WANTED_NOISE and frames.grid_cost(nodes) < MAX_COST
            ):
                best = tried(Rule(nodes=nodes))
        # Tails that are too light do not show in a short trial, so few effects always get a bend.
        for bend in () if best.nodes else _BENDS:
            bent = tried(Rule(bend=bend))
            if bent.noise > max(best.noise, 0.02):
                break
            best = bent
        for count, turns in () if best.nodes else _PATHS:
            rule = best._replace(steps=count, turns=turns)
            if (
                2 * self._particle_cost(rule) > min(price(best), MAX_COST)
                or price(best) < frames.cost
            ):
                break
            best = min(best, tried(rule), key=price)
        variance, each = math.expm1(min(best.noise, 500.0)), 2 * self._particle_cost(best)
        pairs = max(min(variance / _WANTED_NOISE, MAX_COST / each), frames.cost / each / 2, 1)
        if variance / pairs > _MOST_NOISE:
            raise EstimationError(
                f"The {len(trials[0].inner):,} effects are too many, or too far from normal, to "
                "integrate out thousands of times. Compare fits, or use a part of the data."
            )
        return replace(self, rule=best._replace(particles=2 * int(pairs), noise=variance / pairs))
