"""The Laplace fit of a latent model, and the errors of anything that it estimates."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from scipy.linalg import null_space

from marglik.errors import EstimationError, InputError, unknown
from marglik.likelihood.joint.frailty import frailty_criterion
from marglik.likelihood.joint.laplace import Laplace, SecondOrder, State
from marglik.likelihood.joint.search import Search, Summit
from marglik.models.joint import Factor
from marglik.models.latent import Latent
from marglik.models.structured.survival import SurvivalLatent
from marglik.numerics.arrays import Flags, Floats
from marglik.numerics.native import single_threaded_blas

CRITERIA = {"laplace": Laplace, "laplace2": SecondOrder}
_THREADED = 5000
# A logit beyond the first has run off if its profile has less information than the second.
_FAR_LOGIT, _RIDGE = 8.0, 1e-2

# What an error takes as known: all that is not integrated; those but for the coefficients; or
# nothing (Kass and Steffey 1989).
type Known = Literal["parameters", "dispersions", "nothing"]


@dataclass(frozen=True, eq=False)
class JointEstimate:
    """The maximum of a criterion, in the engine's coordinates."""

    model: Latent
    search: Search
    summit: Summit

    @property
    def state(self) -> State:
        return self.summit.state

    @property
    def criterion(self) -> Laplace:
        return self.search.criterion

    @property
    def integration(self) -> str:
        """``"exact"``, ``"laplace"`` or ``"laplace2"``."""
        named = "laplace2" if isinstance(self.criterion, SecondOrder) else "laplace"
        return "exact" if self.criterion.is_exact else named

    @cached_property
    def on_boundary(self) -> Flags:
        """For every coordinate, whether it has run to a bound."""
        flags = np.zeros(self.model.size, bool)
        flags[self.search.free] = self.search.flat(self.summit.information)
        return flags | self.on_ridge

    @cached_property
    def on_ridge(self) -> Flags:
        """The logits that reach a bound only as others move with them, as a rho can with its sd."""
        layout, free, information = self.model.layout, self.search.free, self.summit.information
        is_far = np.isfinite(layout.upper - layout.lower) & (np.abs(self.state.point) > _FAR_LOGIT)
        flags, moving = np.zeros(self.model.size, bool), ~self.search.flat(information)
        for j in np.flatnonzero(is_far[free] & moving):
            moving[j] = False
            units = np.abs(information.diagonal()[moving]).clip(1e-300) ** -0.5
            others = information[np.ix_(moving, moving)] * units * units[:, None]
            ties = information[j, moving] * units
            left = information[j, j] - ties @ np.linalg.lstsq(others, ties, 1e-6)[0]
            flags[free[j]] = left < _RIDGE
            moving[j] = not flags[free[j]]
        return flags

    def nearest_bound(self, coordinate: int) -> float:
        """The bound that a coordinate on the boundary has run to, which may be infinite."""
        layout, search = self.model.layout, self.search
        (side,) = search.outward(self.state, self.summit.information)[search.free == coordinate]
        moved = self.state.point[coordinate] - self.model.point_of(layout.start)[coordinate]
        side = moved if abs(moved) > 6 else side  # So far out, the slope may be only rounding.
        is_upper = (side or self.state.point[coordinate]) > 0
        return float((layout.upper if is_upper else layout.lower)[coordinate])

    @cached_property
    def spread(self) -> Floats | None:
        """Rows S over all coordinates, the peak's movement included, with SᵀS their covariance.

        Those on a boundary count as known. It is None unless the maximum is a proper one.
        """
        return self._spread(~self.on_boundary[self.search.free])

    @cached_property
    def coefficient_spread(self) -> Floats | None:
        """The same with only the coefficients estimated."""
        return self._spread(np.isin(self.search.free, self.model.places(self.model.coefficients)))

    @cached_property
    def runaway(self) -> Floats:
        """Orthonormal rows along which the likelihood only levels off, as under separation.

        There a hundredth of a standard error is so far that h collapses on one side.
        """
        model, point, criterion = self.model, self.state.point, self.criterion
        at = np.concatenate([criterion.outer, criterion.profiled, model.places(model.coefficients)])
        at = np.unique(at[~warped(model)[at]])
        units = 1.0 * (np.arange(model.size) == at[:, None])
        hessian = np.nan_to_num(model.joint.bend(point, units)[:, at], posinf=0.0, neginf=0.0)
        sizes, turn = np.linalg.eigh(-hessian)
        sizes = np.maximum(np.abs(sizes), 1e-16 * np.abs(sizes).max(initial=0.0) + 1e-200)
        steps = 0.01 * (ways := turn.T @ units) / np.sqrt(sizes)[:, None]
        here, *sides = (
            model.joint.log_density(x) for x in (point[None], point + steps, point - steps)
        )
        falls = ~(np.array(sides) > here - 1.0)
        outward = np.where(falls[0] != falls[1], 1.0 - 2 * falls[0], np.sign(ways @ point))
        return (ways * outward[:, None])[falls.any(axis=0)]

    def runs_off(self, jacobian: Any) -> Floats:
        """For quantities with this Jacobian, the side (±1) to which each runs off, or else 0."""
        pulls = jacobian @ self.runaway.T
        lengths = np.sqrt(jacobian.power(2).sum(axis=1))
        return np.copysign(np.linalg.norm(pulls, axis=1) > 1e-4 * lengths, pulls.sum(axis=1))

    def _spread(self, moving: Flags) -> Floats | None:
        free = self.search.free[moving]
        axes = (
            null_space(self.runaway[:, free]) if self.runaway[:, free].any() else np.eye(len(free))
        )
        information = axes.T @ self.summit.information[np.ix_(moving, moving)] @ axes
        if not (information.diagonal() > 0).all():
            return None
        units = information.diagonal() ** -0.5
        sizes, turn = np.linalg.eigh(information * units * units[:, None])
        if sizes.min(initial=1.0) < 1e-11:
            return None
        rows = np.zeros((len(sizes), self.model.size))
        rows[:, free] = (turn / np.sqrt(sizes)).T * units @ axes.T
        return self.criterion.drift(self.state, rows)

    @cached_property
    def quantities(self) -> dict[str, tuple[Floats, Any]]:
        """Each parameter and reported quantity, with the sparse Jacobian of its flat entries."""
        return self.model.linearised(self.state.point)

    def variances(self, jacobian: Any, known: Known = "nothing") -> Floats:
        """Those of the errors of quantities with this Jacobian, by the delta method."""
        factor, inner, moved = self._parts(jacobian, known)
        return (moved**2).sum(axis=1) + (0.0 if factor is None else factor.variances(inner))

    def covariance(self, jacobian: Any, known: Known = "nothing") -> Floats:
        """The whole matrix, for a few quantities."""
        factor, inner, moved = self._parts(jacobian, known)
        return moved @ moved.T + (
            0.0 if factor is None else inner @ factor.solve(inner.toarray()).T
        )

    def _parts(self, jacobian: Any, known: Known) -> tuple[Factor | None, Any, Floats]:
        criterion, factor, count = self.criterion, self.state.factor, jacobian.shape[0]
        if known == "parameters":
            if len(criterion.profiled):
                block = criterion.effects
                factor = block.expand(self.state.point).factor(0.0) if block else None
            return factor, jacobian[:, criterion.integrated], np.zeros((count, 0))
        spread = self.spread if known == "nothing" else self.coefficient_spread
        moved = np.full((count, 1), math.nan) if spread is None else jacobian @ spread.T
        if len(self.runaway):
            moved = np.column_stack([moved, np.where(self.runs_off(jacobian), math.nan, 0.0)])
        return factor, jacobian[:, criterion.inner], moved


@contextmanager
def calculating(model: Latent) -> Iterator[None]:
    """The setting for work on a joint density. Trial steps may overflow, and are then rejected."""
    threads = nullcontext() if model.size > _THREADED else single_threaded_blas()
    with threads, np.errstate(all="ignore"):
        yield


def warped(model: Latent) -> Flags:
    """The coordinates that are logs or logits."""
    return np.isfinite(model.layout.lower) | np.isfinite(model.layout.upper)


def outer_search(model: Latent, criterion: Laplace) -> Search:
    """The search over all of the criterion's outer coordinates."""
    return Search(criterion, criterion.outer, warped(model))


def criterion_of(model: Latent, integration: str = "laplace") -> Laplace:
    """The model's adjusted profile."""
    if (kind := CRITERIA.get("laplace" if integration == "auto" else integration)) is None:
        raise unknown("integration for this model,", integration, ["auto", *CRITERIA])
    own = frailty_criterion(model, integration) if isinstance(model, SurvivalLatent) else None
    return own or kind(model.joint, model.places(model.random), model.places(model.profiled))


def estimate_joint(
    model: Latent, integration: str = "laplace", start: Floats | None = None
) -> JointEstimate:
    """Fit a model, from its parameters' own starts or from a point."""
    with calculating(model):
        criterion = criterion_of(model, integration)
        if isinstance(criterion, SecondOrder) and start is None:
            start = estimate_joint(model, "laplace").state.point
        search = outer_search(model, criterion)
        summit = search.settle(first_state(model, criterion, start))
    if isinstance(criterion, SecondOrder) and not summit.converged:
        raise EstimationError("The second-order criterion diverges. Use integration='laplace'.")
    return JointEstimate(model, search, summit)


def first_state(model: Latent, criterion: Laplace, start: Floats | None) -> State:
    """At the start, or else at ever more scattered points."""
    middle = model.point_of(model.layout.start) if start is None else start
    rng, any_finite = np.random.default_rng(0), False
    for scatter in (0.0, *np.geomspace(0.1, 10, 30)):
        point = middle + scatter * rng.standard_normal(len(middle)) if scatter else middle
        if not math.isfinite(model.joint.log_density(point[None])[0]):
            continue
        any_finite = True
        try:
            state = criterion(point)
        except np.linalg.LinAlgError:
            continue
        if math.isfinite(state.value + state.gradient[criterion.outer].sum()):
            return state
    if not any_finite:
        raise InputError(
            "The log density is not finite at any point that was tried. Check the data for missing "
            "values, and the bounds; or give each parameter a start."
        )
    raise EstimationError(
        "The joint density has no smooth maximum in the random effects. Check that each has a "
        "density or is pinned down by the data, and that a positive one is declared so."
    )
