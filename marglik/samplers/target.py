"""The target of a regression: a likelihood and a prior that compiled kernels call directly."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numba.extending import overload

from marglik.errors import InputError
from marglik.models.joint_prior import CompiledPrior, JointPrior, log_prior
from marglik.models.model import Model
from marglik.models.prior_resolution import resolve_prior
from marglik.models.propriety import require_proper_posterior
from marglik.models.row_likelihood import CompiledRows, Likelihood, log_likelihood
from marglik.models.tall_likelihood import add_log_likelihood
from marglik.numerics.arrays import Floats
from marglik.numerics.jit import jit
from marglik.samplers.density import Density, whole_space


class CompiledTarget(NamedTuple):
    """A target as kernels see it."""

    rows: CompiledRows
    prior: CompiledPrior
    origin: Floats
    basis: Floats
    log_jacobian: float


@jit
def _evaluate(target: CompiledTarget, points: Floats, values: Floats, gradients: Floats) -> None:
    size, dimension = target.basis.shape
    parameters, slopes = np.zeros((len(points), size)), np.zeros((len(gradients), size))
    if dimension:
        np.dot(points, target.basis.T, parameters)
    for i in range(len(points)):
        values[i] = target.log_jacobian
        for j in range(size):
            parameters[i, j] += target.origin[j]
    log_likelihood(target.rows, parameters, values, slopes)
    log_prior(target.prior, parameters, values, slopes)
    for i in range(len(points)):
        if not values[i] < math.inf:  # Overflow, far out in the tails.
            values[i] = -math.inf
    if len(gradients):
        np.dot(slopes, target.basis, gradients)


def evaluate(target: Any, points: Floats, values: Floats, gradients: Floats) -> None:
    """Fill ``values`` with each point's log density, and ``gradients`` too if it has rows.

    A compiled loop passes a compiled target; the same loop run by Python passes any density.
    """
    if len(gradients):
        values[:], gradients[:] = target.along(points, np.eye(target.dimension))
    else:
        values[:] = target.log_density(points)


@overload(evaluate, strict=False)
def _evaluate_compiled(*_: Any) -> Any:
    return lambda target, points, values, gradients: _evaluate(target, points, values, gradients)


def require_model(model: object) -> None:
    """Refuse what is not a model."""
    if not isinstance(model, Model):
        raise InputError(f"model must be a marglik.Model, not {type(model).__name__}.")


@dataclass(frozen=True, eq=False, kw_only=True)
class Target(Density):
    """A regression without random effects, whose density and gradient are compiled.

    If there is a dispersion, it depends on the last coordinate only.
    """

    likelihood: Likelihood
    prior: JointPrior

    @classmethod
    def posterior(cls, model: Model, prior: JointPrior | None = None) -> Self:
        """A model's posterior, under its own prior or another, once it is known to be proper."""
        likelihood, prior = Likelihood(model), prior or resolve_prior(model)
        require_proper_posterior(likelihood, prior)
        return cls(likelihood=likelihood, prior=prior, **whole_space(likelihood.size))

    @property
    def has_dispersion(self) -> bool:
        return self.prior.dispersion is not None

    @property
    def cost(self) -> float:
        return self.likelihood.cost

    @property
    def gradient_cost(self) -> float:
        return 4.0

    @property
    def rounding(self) -> float:
        rows = self.likelihood.compiled  # The quick terms are good to about 1e-12 each.
        return 1e-8 + 1e-12 * len(self.likelihood.rows.y) + 1e-15 * abs(rows.constant)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "compiled"}

    @cached_property
    def compiled(self) -> Any:
        """A ``CompiledTarget``; but with many rows Python runs the loops, to lead the threads."""
        if self.likelihood.is_tall:
            return replace(self)  # Not itself, for a cycle would keep the rows in memory.
        origin, basis = np.array(self.origin), np.array(self.basis, order="C")
        rows, prior = self.likelihood.compiled, self.prior.compiled
        return CompiledTarget(rows, prior, origin, basis, float(self.log_jacobian))

    def runnable(self, loop: Any) -> Any:
        return loop.py_func if self.likelihood.is_tall else loop

    def log_joint(self, parameters: Floats) -> Floats:
        whole = replace(self, log_jacobian=0.0, **whole_space(len(self.origin)))
        return whole.log_density(parameters)

    def log_prior(self, parameters: Floats) -> Floats:
        return self.prior.log_density(parameters)

    def log_scale(self, parameters: Floats) -> Floats:
        """The log of the σ by which the coefficients' prior may be scaled."""
        return parameters[:, -1]

    def scale_rows(self) -> Floats:
        return np.eye(len(self.origin))[self.prior.coefs :]

    def log_density(self, points: Floats) -> Floats:
        return self._filled(points, np.empty((0, self.dimension)))[0]

    def with_gradient(self, points: Floats) -> tuple[Floats, Floats]:
        """The log density and its gradient at each row of ``points``."""
        return self._filled(points, np.empty(points.shape))

    def _filled(self, points: Floats, gradients: Floats) -> tuple[Floats, Floats]:
        values = np.full(len(points), float(self.log_jacobian))
        if not self.likelihood.is_tall:
            _evaluate(self.compiled, np.ascontiguousarray(points), values, gradients)
            return values, gradients
        with np.errstate(all="ignore"):
            parameters = self.parameters(points)
            slopes = np.zeros(parameters[: len(gradients)].shape)
            add_log_likelihood(self.likelihood, parameters, values, slopes)
            log_prior(self.prior.compiled, parameters, values, slopes)
            return np.where(values < math.inf, values, -math.inf), slopes @ self.basis

    def along(self, points: Floats, axes: Floats) -> tuple[Floats, Floats]:
        values, gradients = self.with_gradient(points)
        with np.errstate(all="ignore"):
            return values, gradients @ axes
