"""Gibbs sampling of a target: which targets allow it, and their layout for the sweeps."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.random import Generator

from marglik.errors import InputError
from marglik.models.families import Gaussian, Logit, Probit
from marglik.models.joint_prior import JointPrior, log_scale_density
from marglik.models.priors import LogScaleDensity
from marglik.numerics.arrays import Floats
from marglik.numerics.jit import jit
from marglik.samplers.chains import Kernel, Steps
from marglik.samplers.density import Density
from marglik.samplers.gibbs_sweeps import Regression, gaussian_sweeps, logit_sweeps, probit_sweeps
from marglik.samplers.target import Target

MAX_LATENTS = 20_000_000
_SWEEPS = {Probit: probit_sweeps, Logit: logit_sweeps, Gaussian: gaussian_sweeps}


def obstacle(target: Density) -> str:
    """Why the target has no Gibbs sampler; empty if it has one."""
    if not isinstance(target, Target):
        return "the target has no conjugate full conditionals"
    family, weights = target.likelihood.family, target.likelihood.rows.weights
    if type(family) not in _SWEEPS:
        return f"the {family} family has no conjugate full conditionals"
    if family.dispersion and not target.has_dispersion:
        return "sigma is held"
    if target.dimension == target.has_dispersion:
        return "the model has no coefficients"
    if (weights % 1).any():
        return "the weights are not whole numbers"
    if weights.sum() > MAX_LATENTS:
        return f"there are over {MAX_LATENTS:,} trials, and each needs a latent variable"
    return ""


def is_worth_trying(target: Density) -> bool:
    """Whether to run it unasked. On very many rows it needs a copy of them, and one thread."""
    return isinstance(target, Target) and not (target.likelihood.is_tall or obstacle(target))


def sweep_cost(target: Density) -> float:
    """The work of one sweep, in evaluations of the log density; infinite if there is none."""
    if not isinstance(target, Target) or obstacle(target):
        return math.inf
    family, weights = target.likelihood.family, target.likelihood.rows.weights
    size = target.dimension
    nanoseconds = weights.sum() * (12 + 0.3 * size)
    if isinstance(family, Logit):
        nanoseconds = 80 * weights.sum() + 0.1 * len(weights) * size**2
    if not isinstance(family, Probit):
        nanoseconds += 1500 + 0.4 * size**3
    return max(float(nanoseconds) / target.cost, 1.0)


@dataclass(frozen=True, eq=False)
class Gibbs(Kernel):
    """Sweeps in coordinates that part the coefficients from the dispersion.

    The sweeps' state is ``mixer @ point + shift``: its coefficients are 0 where the point is.
    """

    name = "gibbs"
    target: Target
    data: Regression
    mixer: Floats
    shift: Floats
    warmup: int = 100

    @classmethod
    def of(cls, target: Density) -> Self:
        """The kernel of a whitened target."""
        if (reason := obstacle(target)) or not isinstance(target, Target):
            raise InputError(f"There is no Gibbs sampler here: {reason}. Use method='auto'.")
        likelihood, rows, coefs = target.likelihood, target.likelihood.rows, target.prior.coefs
        free = target.dimension - target.has_dispersion
        origin, basis = target.origin[:coefs], target.basis[:coefs, :free]
        prior = target.prior.on(origin, basis).compiled
        design = basis.T @ likelihood.matrix.T
        offset = likelihood.matrix @ origin + likelihood.offset
        mixer, shift = np.eye(target.dimension), np.zeros(target.dimension)
        if target.has_dispersion:
            scales = np.linalg.norm(basis, axis=1, keepdims=True) + 1e-300
            mixer[:free, -1] = np.linalg.lstsq(basis / scales, target.basis[:coefs, -1:] / scales)[
                0
            ].T
            mixer[-1, -1], shift[-1] = target.basis[-1, -1], target.origin[-1]
            offset = offset - rows.y
            counts = _sigma_step(target.prior, len(likelihood.model.rows), shift[-1])
        else:
            repeats = rows.weights.astype(int) if isinstance(likelihood.family, Probit) else 1
            source, signs = np.repeat(rows.source, repeats), np.repeat(rows.y, repeats)
            design, offset, counts = design[:, source] * signs, offset[source] * signs, rows.weights
        design = np.ascontiguousarray(design)
        data = Regression(design, offset, np.array(counts), design @ design.T, prior)
        return cls(target, data, mixer, shift)

    @property
    def evaluations(self) -> float:
        return sweep_cost(self.target)

    def advance(self, point: Floats, count: int, rng: Generator) -> Steps:
        draws, ordinates = np.empty((count, len(point))), np.empty(count)
        sweeps = _SWEEPS[type(self.target.likelihood.family)]
        sweeps(self.data, self.mixer @ point + self.shift, draws, ordinates, rng)
        return Steps((draws - self.shift) @ np.linalg.inv(self.mixer).T, {"ordinate": ordinates})


@jit
def _prior_slope(density: LogScaleDensity, t: float) -> float:
    return log_scale_density(density, t)[1]


def _sigma_step(prior: JointPrior, rows: int, mode: float) -> Floats:
    """The constants of the step in log σ: an inverse-gamma law that osculates its prior."""
    density = prior.compiled.dispersion
    power = rows + sum(len(block.center) for block in prior.blocks if block.scaled)
    if density.power == -2.0:
        return np.array([power, density.slope, math.exp(2 * density.knee)])
    below, at, above = (_prior_slope(density, mode + step) for step in (-1e-3, 0.0, 1e-3))
    height = max((below - above) / 2e-3, 0.0) / 4
    return np.array([power, min(at - 2 * height, power - 0.5), height * math.exp(2 * mode)])
