"""The posterior of a mixed model's coefficients and θ, with the effects integrated out."""

import math
from collections.abc import Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import log_ndtr, ndtri_exp

from marglik.errors import InputError
from marglik.models.joint_prior import JointPrior
from marglik.models.priors import LogScaleDensity
from marglik.models.theta import CompiledTheta
from marglik.numerics.arrays import Flags, Floats
from marglik.numerics.vector import LOG_2PI
from marglik.samplers.density import Density, Start, whole_space
from marglik.samplers.marginal.integral import theta_priors
from marglik.samplers.marginal.likelihood import MarginalLikelihood, Values
from marglik.samplers.mixed.target import MixedTarget, fill_each_root
from marglik.samplers.runner import Runner

# A mode this many prior standard deviations out may have a rival near the prior's centre.
_CONFLICT = 3.0
# Of a prior in log sd near 0; with less, a millionth of it lies where precisions overflow.
_LEAST_SLOPE = 0.04


@dataclass(frozen=True, eq=False, kw_only=True)
class MarginalTarget(Density):
    """The parameters are the coefficients, then the free coordinates of θ.

    A coordinate with a knee is positive, and is -log Φ(-x) of its parameter x. That gives normal
    tails to a standard deviation that may be 0 and that may be very large. Unless the target is
    plain, the coefficients are sheared by θ, which undoes their funnel.
    """

    likelihood: MarginalLikelihood
    prior: JointPrior
    theta_prior: CompiledTheta
    sheared: bool = True

    starts_near_mode = True

    @classmethod
    def of(cls, mixed: MixedTarget, runner: Runner) -> Self:
        """The marginal of a mixed model's posterior."""
        mixed.require_proper()
        scales = LogScaleDensity(*mixed.theta_prior.compiled.scales[:, :7].T)
        if np.any((scales.slope > 0) & (scales.slope < _LEAST_SLOPE)):
            raise InputError(
                "A prior of the random effects puts much of its mass on variances below 1e-300. If "
                "it is meant for the precision, use InverseGamma for the variance."
            )
        likelihood = MarginalLikelihood.of(mixed, runner)
        return cls(
            likelihood=likelihood,
            prior=mixed.prior,
            theta_prior=likelihood.target.theta_prior.compiled,
            **whole_space(len(likelihood.guess.point)),
        )

    @property
    def cost(self) -> float:
        return self.likelihood.cost

    @property
    def rounding(self) -> float:
        side = self.likelihood.side  # Its last entry is a sum of squares, most of which cancels.
        level = self.likelihood.target.theta[-1]
        return 1e-8 + 1e-15 * (abs(self.likelihood.constant) + side[-1] * math.exp(-2 * level))

    @cached_property
    def smooth(self) -> Density:
        if not self.likelihood.rule.repeats:
            return self
        return replace(self, likelihood=self.likelihood.with_rule(repeats=0))

    @property
    def _bent(self) -> Flags:
        """Which parameters are those of knees."""
        knees = self.theta_prior.knees[self.likelihood.target.free]
        return np.append(np.zeros(self.prior.coefs, bool), knees > 0)

    def thetas(self, parameters: Floats) -> tuple[Floats, Floats]:
        """θ at each row of ``parameters``, and the log Jacobian."""
        mixed, bent, values = self.likelihood.target, self._bent, parameters.copy()
        values[:, bent] = -log_ndtr(-parameters[:, bent])
        thetas = np.tile(mixed.theta, (len(values), 1))
        thetas[:, mixed.free] = values[:, self.prior.coefs :]
        return thetas, (values[:, bent] - 0.5 * (parameters[:, bent] ** 2 + LOG_2PI)).sum(axis=1)

    def _of_theta(self, parameters: Floats) -> Floats:
        """The log prior of θ's parameters, and the log scale of the coefficients' prior."""
        (thetas, log_jacobian), out = self.thetas(parameters), np.empty((len(parameters), 2))
        theta_priors(self.theta_prior, thetas, np.zeros(self.theta_prior.to_standard.shape), out)
        out[:, 0] += log_jacobian
        return out

    def log_scale(self, parameters: Floats) -> Floats:
        """The log of the standard deviation by which the coefficients' prior may be scaled."""
        return self._of_theta(parameters)[:, 1]

    def prior_sds(self, parameters: Floats) -> Floats:
        """The standard deviation of each column's effects, as their priors have the columns."""
        prior, thetas = self.theta_prior, self.thetas(parameters)[0]
        roots = np.zeros((len(thetas), *prior.to_standard.shape))
        fill_each_root(prior, thetas, roots)
        return prior.to_given * np.linalg.norm(roots, axis=2)

    @cached_property
    def _coef_prior(self) -> JointPrior:
        return replace(self.prior, dispersion=LogScaleDensity())

    def _evaluated(self, parameters: Floats, *, fully: bool) -> Values:
        coef = parameters[:, : self.prior.coefs]
        if not (fully or self.sheared):
            return Values(np.zeros(0), coef, 0.0)
        likelihood = self.likelihood if fully else self.likelihood.with_rule(nodes=0)
        return likelihood(coef, self.thetas(parameters)[0], sheared=self.sheared)

    def _log_prior(self, parameters: Floats, values: Values) -> Floats:
        of_theta, log_scale = self._of_theta(parameters).T
        of_coef = self._coef_prior.log_density(np.column_stack([values.coef, log_scale]))
        return of_theta + of_coef + values.log_jacobian

    def log_prior(self, parameters: Floats) -> Floats:
        return self._log_prior(parameters, self._evaluated(parameters, fully=False))

    def log_joint(self, parameters: Floats) -> Floats:
        values = self._evaluated(parameters, fully=True)
        return values.log_likelihood + self._log_prior(parameters, values)

    def plain(self) -> Self:
        return replace(self, sheared=False)

    def plain_parameters(self, parameters: Floats) -> Floats:
        with np.errstate(all="ignore"):
            coef = self._evaluated(parameters, fully=False).coef
        return np.hstack([coef, parameters[:, self.prior.coefs :]])

    def starts(self) -> list[Start]:
        (point, factor), bent = map(np.array, self.likelihood.guess), self._bent
        values, point[bent] = point[bent], -ndtri_exp(-point[bent])
        factor[bent] *= np.exp(0.5 * (point[bent] ** 2 + LOG_2PI) - values)[:, None]
        points, prior = [point], self.prior
        gap = prior.root @ point[: prior.coefs] - prior.center
        scaled = prior.scaled_entries
        if (np.abs(gap) > _CONFLICT * np.exp(scaled * self.log_scale(point[None]))).any():
            points.append(
                point - factor @ np.linalg.lstsq(prior.root @ factor[: prior.coefs], gap)[0]
            )
        inverse = np.linalg.inv(self.basis)
        return [Start(inverse @ (each - self.origin), inverse @ factor) for each in points]

    def scale_rows(self) -> Floats:
        mixed = self.likelihood.target
        chosen = np.zeros(len(mixed.theta), bool)
        chosen[[*mixed.theta_prior.sds, -1]] = True
        return np.eye(len(self.origin))[self.prior.coefs :][chosen[mixed.free]]

    def widened(self, effects: Set[tuple[str, str]], factor: float) -> Self:
        """With the scale of the prior multiplied for these groups' and columns' effects."""
        terms, scales = self.likelihood.target.model.random, self.theta_prior.scales.copy()
        own = [(term.grouping.name, name) in effects for term in terms for name in term.names]
        for row in np.flatnonzero(own):
            scales[row, :7] = LogScaleDensity(*scales[row, :7]).shifted(math.log(factor))
        return replace(self, theta_prior=self.theta_prior._replace(scales=scales))
