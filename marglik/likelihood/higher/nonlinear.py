"""A nonlinear regression as a surface, on the general engine's traced derivatives."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special

from marglik.likelihood.higher.ascent import Summits, ascend, is_definite
from marglik.likelihood.higher.path import HigherPath
from marglik.likelihood.higher.surface import Derivatives, Predictors, Surface
from marglik.likelihood.joint.estimate import JointEstimate, warped
from marglik.likelihood.profile import FARTHEST_LOG
from marglik.models.custom import bounded, unbounded
from marglik.models.families import Gaussian, Response
from marglik.models.nonlinear import NonlinearModel
from marglik.models.traced_joint import TracedJoint
from marglik.numerics.arrays import Flags, Floats
from marglik.numerics.tracing import functions
from marglik.numerics.tracing.arrays import traced
from marglik.numerics.tracing.programs import Program, second_derivatives
from marglik.numerics.tracing.terms import Links, entries_of

# A log or logit that has moved this far has run to its bound.
_EDGE = 12.0


class RowFunction:
    """A traced column with its dense Jacobian, at a batch of points."""

    def __init__(self, column: Any, size: int) -> None:
        self._program, self._count = Program(term := entries_of(traced(column))), len(column)
        self._loadings = np.zeros((len(term.leaves), size, len(column)))
        for loading, leaf in zip(self._loadings, term.leaves, strict=True):
            own = np.zeros((size, len(leaf.counts)))
            np.add.at(own, (leaf.targets, leaf.owners), leaf.factors)
            loading[:] = own

    def __call__(self, points: Floats) -> tuple[Floats, Floats]:
        """(batch, row), and (batch, parameter, row)."""
        table = np.empty((len(points), 1 + len(self._loadings), self._count))
        self._program.add("rows", np.array(points), entries=table.reshape(len(points), -1))
        return table[:, 0].copy(), np.einsum("bli,lki->bki", table[:, 1:], self._loadings)


def traced_values(model: NonlinearModel) -> dict[str, Any]:
    """The parameters, as functions of the engine's point."""
    return model.unpacked(functions.point(model.size))[0]


class NonlinearSurface(Surface):
    """θ is the engine's point, and ``estimate`` its value at the maximum."""

    def __init__(self, model: NonlinearModel, estimate: Floats) -> None:
        ones = np.ones(len(model.y))
        super().__init__(Gaussian(), Response(model.y, ones, ones))
        self.model, self.size, self.constant, self._estimate = model, model.size, 0.0, estimate
        mean, variance = model.moments(traced_values(model))
        self._mean, self._logs = (RowFunction(f, self.size) for f in (mean, 0.5 * np.log(variance)))
        joint = model.joint
        assert isinstance(joint, TracedJoint)
        self._joint, self._programs = joint, []
        for program in joint.programs:
            pairs, _, products = second_derivatives(program.term, np.ones(self.size, bool))
            cells = [Links(n, i * self.size + j, factors) for n, i, j, factors in products]
            self._programs.append(Program(program.term, pairs, cells))

    def predictors(self, thetas: Floats) -> Predictors:
        (eta, first), (logs, second) = self._mean(thetas), self._logs(thetas)
        return Predictors(eta, logs, [(slice(None), first), (slice(None), second)])

    def derivatives(self, thetas: Floats) -> Derivatives:
        value, gradient, cells = self._joint.summed("expand", self._programs, thetas, self.size**2)
        half = cells.reshape(-1, self.size, self.size)  # Of two mirrored cells, one is filled.
        return Derivatives(value, gradient, (half + half.mT) * (0.5 * np.eye(self.size) - 1))

    def reach(self, thetas: Floats) -> Floats:
        return np.tile(self._reach, (len(thetas), 1))

    def on_edge(self, thetas: Floats, free: Floats) -> Flags:
        movable = warped(self.model) & (np.abs(free).max(axis=1, initial=0.0) > 1e-9)
        return (np.abs(thetas - self._estimate)[:, movable] > _EDGE).any(axis=1)

    @cached_property
    def _reach(self) -> Floats:
        sizes, axes = np.linalg.eigh(
            self.expected_information(self._estimate) * self._units * self._units[:, None]
        )
        errors = self._units * np.sqrt(axes**2 @ (1 / sizes.clip(1e-12)))
        return np.where(warped(self.model), np.minimum(3 * errors, 1.5), 3 * errors)

    @cached_property
    def _units(self) -> Floats:
        return (self.expected_information(self._estimate).diagonal() + 1e-300) ** -0.5

    def expected_information(self, theta: Floats) -> Floats:
        """Fisher's."""
        at = self.predictors(theta[None])
        middle = np.zeros((2, 2, *at.eta.shape))
        middle[0, 0], middle[1, 1] = np.exp(-2 * at.logs), 2.0
        return self.cross(at, middle, at)[0]

    @cached_property
    def top(self) -> Summits:
        """The maximum, to the digits that r* needs."""
        return ascend(self, self._estimate[None], np.eye(self.size))


def with_exact_information(estimate: JointEstimate, surface: NonlinearSurface) -> JointEstimate:
    """An ML fit whose differenced Hessian is replaced: along a curved ridge, that is far off."""
    state, top = estimate.state, surface.top
    if not estimate.summit.converged or estimate.on_boundary.any():
        return estimate
    information = surface.expected_information(state.point)
    if is_definite(information) and top.converged[0]:  # Otherwise the fit says that it is singular.
        state, information = estimate.criterion(top.thetas[0]), top.information[0]
    return replace(estimate, summit=replace(estimate.summit, state=state, information=information))


class NonlinearPath(HigherPath):
    """The working scale is the engine's: a bounded parameter's log or logit."""

    def __init__(self, surface: NonlinearSurface, name: str) -> None:
        layout, at = surface.model.layout, surface.model.spans[name]
        super().__init__(name, surface, surface.top, np.eye(surface.size)[at.start])
        self.place = at.start
        self._ends = layout.lower[at], layout.upper[at]
        self._is_warped = bool(np.isfinite(self._ends).any())

    @property
    def farthest(self) -> float:
        return FARTHEST_LOG if self._is_warped else super().farthest

    def to_natural(self, working: float) -> float:
        return (
            float(bounded(np.array([working]), *self._ends)[0][0]) if self._is_warped else working
        )

    def to_working(self, natural: float) -> float:
        return float(unbounded(np.array([natural]), *self._ends)[0]) if self._is_warped else natural


def influence(surface: NonlinearSurface, theta: Floats) -> dict[str, Floats]:
    """Each row's diagnostics at the maximum; ``NonlinearFit.influence`` defines them."""
    at, information = (
        surface.predictors(theta[None]),
        surface.derivatives(theta[None]).information[0],
    )
    sd, (mean, logs) = np.exp(at.logs[0]), (jacobian[0] for _, jacobian in at.jacobians)
    residual = (surface.response.y - at.eta[0]) / sd
    units = np.abs(information.diagonal()) ** -0.5
    mean, logs = units[:, None] * mean / sd, units[:, None] * logs
    observed = np.linalg.pinv(information * units * units[:, None], 1e-13)
    basis = np.linalg.qr(mean[surface.model.places(surface.model.coefficients)].T).Q
    leverage = (basis**2).sum(axis=1)
    studentized = residual / np.sqrt(np.where(leverage < 1 - 1e-10, 1 - leverage, math.nan))
    # A row's score is J u, and its expected information J Jᵀ; leaving it out is a rank-two update.
    rows = np.stack([mean.T, math.sqrt(2) * logs.T], axis=2)
    u = np.column_stack([residual, (residual**2 - 1) / math.sqrt(2)])[:, :, None]
    hat = rows.mT @ np.linalg.pinv(mean @ mean.T + 2 * logs @ logs.T, 1e-13) @ rows
    steps = np.linalg.pinv(np.eye(2) - hat) @ u
    return {
        "fitted": at.eta[0],
        "residual": residual,
        "studentized": studentized,
        "leverage": leverage,
        "generalized_leverage": (mean * (observed @ (mean + 2 * residual * logs))).sum(axis=0),
        "cook": studentized**2 * leverage / (1 - leverage) / max(basis.shape[1], 1),
        "displacement": (steps.mT @ hat @ steps)[:, 0, 0],
    }


def pair_profile(first: NonlinearPath, other: int, values: Floats, others: Floats) -> Floats:
    """The signed root's size over a grid of two coordinates, as (value, other); NaN if unknown."""
    surface, top = first.surface, first.stations.top
    held = [first.place, other]
    trace = first.sample(values).found.thetas
    given = first.stations.axes[:, 1:] @ first.stations.axes[other, 1:]
    starts = trace[:, None] + (others - trace[:, [other]])[:, :, None] * (given / given[other])
    basis = np.delete(np.eye(surface.size), held, axis=1)
    found = ascend(surface, starts.reshape(-1, surface.size), basis)
    drops = np.where(found.converged, top.value[0] - found.value, math.nan)
    return np.sqrt(2 * drops.clip(0)).reshape(len(values), -1)


def region_size(level: float) -> float:
    """The root of the likelihood ratio on the edge of a region for two parameters."""
    return math.sqrt(special.chdtri(2, 1 - level))
