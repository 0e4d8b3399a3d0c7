"""A target's modes and its curvature there, from which every sampler starts."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from scipy.linalg import block_diag

from marglik.errors import InputError
from marglik.likelihood.higher.robust import RobustSurface
from marglik.numerics.arrays import Floats
from marglik.samplers.density import DIFFERENCE, Density
from marglik.samplers.target import Target

_MAX_STEPS, _MAX_DIFFERENCED_STEPS = 300, 80
# A second mode is kept if its Laplace mass is within this many log units of the largest.
_NEGLIGIBLE = 14.0


class Surface(Protocol):
    """A log density to climb, at each row of some points."""

    def log_density(self, points: Floats) -> Floats: ...

    def along(self, points: Floats, axes: Floats) -> tuple[Floats, Floats]: ...


class Mode(NamedTuple):
    """A local maximum, where the inverse of minus the Hessian is ``factor @ factor.T``."""

    point: Floats
    factor: Floats
    log_density: float

    @property
    def log_mass(self) -> float:
        return self.log_density + float(np.linalg.slogdet(self.factor).logabsdet)

    def distance(self, point: Floats) -> float:
        """In standard deviations."""
        return float(np.linalg.norm(np.linalg.solve(self.factor, point - self.point)))


def find_modes(target: Density) -> list[Mode]:
    """The modes that matter, the heaviest first; its factor is upper triangular."""
    modes = _regression_modes(target) if isinstance(target, Target) else _from_starts(target.smooth)
    if not modes:
        raise InputError(f"The posterior has no mode that can be found: {target.no_mode}")
    modes.sort(key=lambda mode: -mode.log_mass)
    top = modes[0]
    upper = np.linalg.qr(top.factor[::-1].T, mode="r").T[::-1, ::-1]
    others = [mode for mode in modes[1:] if mode.log_mass > top.log_mass - _NEGLIGIBLE]
    return [top._replace(factor=upper * np.sign(np.diag(upper))), *others]


def _from_starts(target: Density) -> list[Mode]:
    modes: list[Mode] = []
    for start in (starts := target.starts()):
        if found := climb(target, *start, modes, DIFFERENCE, _MAX_DIFFERENCED_STEPS):
            modes.append(found)
    if not modes and target.starts_near_mode:
        return [Mode(*starts[0], 0.0)]
    return modes


def _regression_modes(target: Target) -> list[Mode]:
    """A prior that conflicts with the data can add a mode, if it has heavy tails or the dispersion
    can grow to explain the conflict. So the search starts from the data, then from the prior.
    """
    blocks = target.prior.blocks
    heavy = any(block.df < math.inf for block in blocks)
    can_conflict = heavy or (target.has_dispersion and bool(blocks))
    first = climb(target, *_start(target, prior_weight=1e-6 if can_conflict else 1.0))
    if first is None and target.has_dispersion:
        first = _marginal_center(target)
    modes, starts = [first] if first else [], _starts_among_outliers(target)
    if first and can_conflict:
        starts += [_start(target, prior_weight=1e6), *_starts_in_spikes(target, first)]
    for start in starts:
        if found := climb(target, *start, known=modes):
            modes.append(found)
    return modes


def _starts_among_outliers(target: Target) -> list[tuple[Floats, Floats]]:
    """Heavy-tailed errors can give the likelihood itself several maxima."""
    model = target.likelihood.model
    if not model.family.has_many_modes or model.design.aliased or not model.coef_names:
        return []
    surface, coefs, starts = RobustSurface(model), target.prior.coefs, []
    with np.errstate(all="ignore"):
        found = surface.maxima
    thetas = found.thetas[found.converged]
    metric = block_diag(model.design.root, 1.0) * math.sqrt(model.response.weights.sum())
    for coef, logs in zip(
        surface.coefficients(thetas), surface.predictors(thetas).logs, strict=True
    ):
        root = metric * np.append(np.full(coefs, math.exp(-logs[0])), 1.0)[:, None]
        turn, upper = np.linalg.qr(root @ target.basis)
        factor = np.linalg.inv(upper)
        starts.append((factor @ turn.T @ root @ (np.append(coef, logs[0]) - target.origin), factor))
    return starts


def mode_of_slice(target: Density, center: Floats, axes: Floats) -> Mode | None:
    """The mode in z of a whitened target at ``center + axes @ z``."""
    free, held = axes.shape[1], target.smooth.sliced(center, axes)
    if free == 0:
        return Mode(np.zeros(0), np.eye(0), held.log_density(np.zeros((1, 0)))[0])
    if isinstance(target, Target):
        return climb(held, np.zeros(free), np.eye(free))
    return climb(held, np.zeros(free), np.eye(free), (), DIFFERENCE, _MAX_DIFFERENCED_STEPS // 4)


def rough_mode(target: Density, center: Floats, axes: Floats) -> Mode | None:
    """The same by a few steps along the gradient, with the curvature taken to be as at 0."""
    held, unit = target.smooth.sliced(center, axes), np.eye(axes.shape[1])
    point = np.zeros(len(unit))
    for _ in range(3 if len(unit) else 0):
        (value,), (gradient,) = held.along(point[None], unit)
        if not np.isfinite(gradient).all():
            return None
        point += _search_line(held, point, gradient, value) * gradient
    return Mode(point, unit, held.log_density(point[None])[0])


def _marginal_center(target: Target) -> Mode | None:
    """A stand-in for a mode, at the mean of the log dispersion's Laplace marginal.

    With as many coefficients as rows, the joint density grows without bound as σ falls to 0.
    """
    point, factor = _start(target, prior_weight=1e6)
    factor[-1, -1] = 1.0
    moved = target.moved(point, factor)
    unit, grid = np.eye(len(point)), np.arange(-10, 3, 0.25)
    slices = {t: found for t in grid if (found := mode_of_slice(moved, t * unit[-1], unit[:, :-1]))}
    if not slices:
        return None
    grid, masses = np.array(list(slices)), np.array([found.log_mass for found in slices.values()])
    weights = np.exp(masses - masses.max())
    if max(weights[0], weights[-1]) > 0.1:
        return None
    mean = np.average(grid, weights=weights)
    sd = math.sqrt(np.average((grid - mean) ** 2, weights=weights) + 0.01)
    t = grid[np.abs(grid - mean).argmin()]
    center = point + factor @ np.append(slices[t].point, t)
    height = slices[t].log_density - moved.log_jacobian + target.log_jacobian
    return Mode(center, factor @ block_diag(slices[t].factor, sd), height)


def _start(target: Target, prior_weight: float) -> tuple[Floats, Floats]:
    """Penalised least squares on a rough predictor: a point, and a first guess at its factor."""
    likelihood, prior = target.likelihood, target.prior
    design, response, family = likelihood.model.design, likelihood.model.response, likelihood.family
    free = target.dimension - target.has_dispersion
    origin, basis = target.origin[: prior.coefs], target.basis[: prior.coefs, :free]
    sizes = response.weights * response.trials
    wanted = family.rough_predictor(response) - design.offset - design.matrix @ origin
    data_root = math.sqrt(sizes.sum()) * design.moments @ basis
    pull = (sizes * wanted) @ design.matrix @ basis
    scaled = prior.scaled_entries
    has_sigma = family.dispersion == "sigma"

    def solve(sd: float, weight: float) -> tuple[Floats, Floats]:
        scales = math.sqrt(weight) / sd**scaled
        root, center = scales[:, None] * prior.root, scales * (prior.center - prior.root @ origin)
        factor = np.linalg.inv(np.linalg.qr(np.vstack([data_root / sd, root @ basis]), mode="r"))
        return factor @ (factor.T @ (pull / sd**2 + center @ root @ basis)), factor

    def spread(residuals: Floats) -> float:
        return math.sqrt(sizes @ residuals**2 / len(sizes)) or 1.0

    sd = spread(wanted) if has_sigma else math.sqrt(family.unit_variance)
    point, factor = solve(sd, prior_weight)
    if has_sigma:
        sd = max(spread(wanted - design.matrix @ (basis @ point)), 1e-10 * sd)
    if has_sigma or prior_weight != 1.0:
        factor = solve(sd, 1.0)[1]
    if not target.has_dispersion:
        return point, factor
    whole = np.eye(target.dimension) / math.sqrt(len(sizes))
    whole[:free, :free] = factor
    return np.append(point, math.log(sd) if has_sigma else 0.0), whole


def _starts_in_spikes(target: Target, mode: Mode) -> list[tuple[Floats, Floats]]:
    """For each heavy-tailed block in its tail, the nearest point at its centre, if that is high."""
    coefs = target.prior.coefs
    parameters = target.parameters(mode.point)
    starts = []
    for block in target.prior.blocks:
        gap = block.root @ parameters[:coefs] - block.center
        scale = math.exp(parameters[-1]) if block.scaled else 1.0
        if block.df == math.inf or np.linalg.norm(gap) < 2 * scale:
            continue
        reach = block.root @ target.basis[:coefs] @ mode.factor
        point = mode.point - mode.factor @ np.linalg.lstsq(reach, gap)[0]
        if target.log_density(point[None])[0] > mode.log_density - _NEGLIGIBLE:
            stiffer = np.linalg.qr(np.vstack([np.eye(len(point)), reach / scale]), mode="r")
            starts.append((point, mode.factor @ np.linalg.inv(stiffer)))
    return starts


def climb(
    target: Surface,
    point: Floats,
    factor: Floats,
    known: Sequence[Mode] = (),
    difference: float = 1e-4,
    steps: int = _MAX_STEPS,
) -> Mode | None:
    """Newton's method, in coordinates that each step whitens, so that units cannot matter.

    None if it fails, or reaches a mode that is known.
    """
    offsets = np.vstack([np.zeros(len(point)), difference * np.eye(len(point))])
    for _ in range(steps):
        if any(mode.distance(point) < 0.5 for mode in known):
            break
        values, gradients = target.along(point + offsets @ factor.T, factor)
        if not (np.isfinite(values).all() and np.isfinite(gradients).all()):
            break
        change = (gradients[0] - gradients[1:]) / difference
        curvatures, axes = np.linalg.eigh(change + change.T)
        curvatures = np.maximum(np.abs(curvatures) / 2, 0.01)
        rescale = axes / np.sqrt(curvatures)
        factor, step = factor @ rescale, gradients[0] @ rescale
        settled = bool(np.abs(np.log(curvatures)).max() < 1.0)
        if settled and step @ step < 1e-3:
            return Mode(point + factor @ step, factor, values[0])
        gain = _search_line(target, point, factor @ step, values[0])
        if settled and not gain:  # Rounding error has the last word.
            return Mode(point, factor, values[0])
        point = point + gain * factor @ step
    return None


def _search_line(target: Surface, point: Floats, step: Floats, value: float) -> float:
    """The best of some multiples of ``step``; 0 if none climbs."""
    for multiples in ([0.5, 1.0, 2.0], 0.25 ** np.arange(1, 20)):
        values = target.log_density(point + np.outer(multiples, step))
        if values.max() > value:
            return float(multiples[values.argmax()])
    return 0.0
