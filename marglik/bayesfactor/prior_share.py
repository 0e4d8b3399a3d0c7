"""The prior law of linear combinations of a formula's coefficients, and a region's share of it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy.special import chdtri, ndtr, ndtri

from marglik.bayesfactor.comparison import Bounds
from marglik.bayesfactor.estimate import Estimate
from marglik.bayesfactor.importance import INFLATION, REPLICATES, sobol
from marglik.bayesfactor.sampled import Sampled
from marglik.bayesfactor.specified import PROPER
from marglik.bayesfactor.structured import FormulaTarget
from marglik.errors import InputError
from marglik.models.joint_prior import JointPrior, log_scale_density
from marglik.models.priors import LogScaleDensity
from marglik.models.region import Region
from marglik.numerics.arrays import Floats
from marglik.numerics.jit import jit
from marglik.samplers.marginal.target import MarginalTarget
from marglik.samplers.proposal import log_sum_exp
from marglik.samplers.target import Target

_TOLERANCE = 2e-4
_EXPONENTS = (8, 10, 13)


class Combinations:
    """u = ``rows @ coef``, which is normal given σ and each Student-t block's mixing variable."""

    def __init__(self, prior: JointPrior, rows: Floats) -> None:
        for name, direction in prior.flat.items():
            if (np.abs(rows @ direction) > 1e-9 * np.abs(rows) @ np.abs(direction)).any():
                raise InputError(
                    f"The constrained parameter {name} has an improper (Flat) prior, so the "
                    f"constraint has no prior probability. {PROPER}"
                )
        (loadings, used), edges = prior.loadings(rows), prior.compiled.edges
        parts = [loadings[:, edges[b] : edges[b + 1]] for b in used]
        self.mean = loadings @ prior.center
        self.covariances = np.array([part @ part.T for part in parts])
        self.df, self.scaled = prior.compiled.df[used], prior.compiled.scaled[used]

    def roots(self, uniforms: Floats, log_scale: Floats | float) -> Floats:
        """Cholesky factors of the covariance, from a uniform for each block at each point."""
        variances = np.exp(2 * np.multiply.outer(log_scale, self.scaled)) + 0 * uniforms
        for b in np.flatnonzero(np.isfinite(self.df)):
            variances[:, b] *= self.df[b] / chdtri(self.df[b], uniforms[:, b])
        covariances = np.tensordot(variances, self.covariances, 1)
        return np.linalg.cholesky(covariances * (1 + 1e-13 * np.eye(len(self.mean))))

    def density(self, grid: Floats, log_scales: Floats) -> Floats:
        """The density of a single u, averaged over these values of log σ."""
        count = 256
        uniforms = sobol(len(self.df), 8, np.random.default_rng(0))
        sds = self.roots(uniforms, np.resize(log_scales, count))[:, 0]
        heights = np.exp(-0.5 * ((grid - self.mean) / sds) ** 2) / sds
        return heights.mean(axis=0) / math.sqrt(2 * math.pi)


def formula_bounds(
    region: Region, free: Sampled, raw: Target | MarginalTarget | FormulaTarget
) -> Bounds:
    """The region with its prior probability.

    That is taken given σ if it depends on σ and σ has no proper prior of its own to average over.
    """
    prior, rng = raw.prior, free.runner.generator()
    law = Combinations(prior, region.rows)
    if not law.scaled.any() or (law.scaled.all() and _is_cone(region, law.mean)):
        return _constant(region, _log_share(region, law, lambda _: 0.0, rng))
    if prior.dispersion and prior.dispersion.proper and not prior.total_scale:
        return _constant(region, _log_share(region, law, _quantiles(prior.dispersion), rng))
    from scipy.interpolate import CubicSpline

    middle = float(np.median(raw.log_scale(free.typical(256))))
    grid, state = middle + np.sinh(np.linspace(-3, 3, 25)), int(rng.integers(2**63))
    shares: list[Estimate] = []
    for value in grid:  # The same points at each σ, so that the curve is smooth.
        stream = np.random.default_rng(state)
        shares.append(_log_share(region, law, lambda _, t=value: t, stream, _EXPONENTS[:1]))  # type: ignore[misc]
    # A region away from the prior's centre has a share like exp(-1 / σ²); this is nearly linear.
    curve = CubicSpline(grid, np.log1p([-min(share.value, 0.0) for share in shares]))

    log_share = partial(_tabled_share, raw, curve)
    return Bounds((region,), log_share, Estimate(0.0, shares[len(grid) // 2].mcse + 1e-4))


def _constant(region: Region, share: Estimate) -> Bounds:
    return Bounds((region,), Constant(share.value), Estimate(0.0, share.mcse, share.doubt))


def union(pieces: list[Bounds]) -> Bounds:
    """The bounds of disjoint regions together; no piece's relative error is exceeded."""
    if len(pieces) == 1:
        return pieces[0]
    regions = tuple(region for piece in pieces for region in piece.regions)
    error = max((piece.error for piece in pieces), key=lambda error: error.mcse)
    return Bounds(regions, partial(_total_share, [piece.log_share for piece in pieces]), error)


def _total_share(shares: list[Callable[[Floats], Floats]], parameters: Floats) -> Floats:
    return np.logaddexp.reduce([share(parameters) for share in shares])


def _tabled_share(
    raw: Target | MarginalTarget | FormulaTarget, curve: Any, parameters: Floats
) -> Floats:
    return -np.expm1(curve(np.clip(raw.log_scale(parameters), curve.x[0], curve.x[-1])))


class Constant(float):
    """A log share that is the same for all parameters."""

    def __call__(self, parameters: Floats) -> Floats:
        return np.full(len(parameters), float(self))


def _is_cone(region: Region, apex: Floats) -> bool:
    """Whether every bound passes through this point, so that no scale about it matters."""
    for j, bounds in enumerate(map(np.vstack, zip(region.lower, region.upper, strict=True))):
        point = np.append(apex[:j], 1.0)
        if (np.abs(bounds @ point - apex[j]) > 1e-9 * np.abs(bounds) @ np.abs(point) + 1e-13).any():
            return False
    return True


def _log_share(
    region: Region,
    law: Combinations,
    log_scale: Callable[[Floats], Floats | float],
    rng: Generator,
    exponents: tuple[int, ...] = _EXPONENTS,
) -> Estimate:
    """By Genz's method on scrambled Sobol' points; ``log_scale`` gives log σ from a uniform."""
    count = len(region.rows)
    # A region far from the centre owes its share to rare, large scales, so those are drawn more.
    random = np.append(np.ndim(log_scale(np.full(1, 0.5))) > 0, np.isfinite(law.df))
    stretch = 1 + 1.2 * random * (not _is_cone(region, law.mean)) / max(random.sum(), 1)
    for exponent in exponents:
        uniforms = np.vstack(
            [sobol(count + len(law.df) + 1, exponent, rng) for _ in range(REPLICATES)]
        )
        noise, mixing = np.split(ndtri(uniforms), [count], axis=1)
        uniforms = np.clip(ndtr(stretch * mixing), 1e-16, 1 - 1e-16)
        roots = law.roots(uniforms[:, 1:], log_scale(uniforms[:, 0]))
        log_weights = (0.5 * mixing**2 @ (1 - stretch**2)).reshape(REPLICATES, -1).T
        log_mass = region.place(noise, law.mean, roots)[1].reshape(REPLICATES, -1).T
        means = log_sum_exp(log_mass + log_weights) - log_sum_exp(log_weights)
        value = float(log_sum_exp(means)) - math.log(REPLICATES)
        mcse = INFLATION * float(np.exp(means - value).std(ddof=1)) / math.sqrt(REPLICATES)
        if mcse < _TOLERANCE:
            break
    return Estimate(value, mcse, "" if mcse < 0.1 else "the constraint's prior share is too small")


@jit
def _log_densities(density: LogScaleDensity, grid: Floats, out: Floats) -> None:
    for i in range(len(grid)):
        out[i] = log_scale_density(density, grid[i])[0]


def scale_densities(density: LogScaleDensity, logs: Floats) -> Floats:
    """A scale prior's log density of each of these logs."""
    values = np.empty(logs.size)
    _log_densities(density, logs.ravel(), values)
    return values.reshape(logs.shape)


def _quantiles(density: LogScaleDensity) -> Callable[[Floats], Floats]:
    grid = density.knee + 0.2 * np.sinh(np.linspace(-11, 11, 40_001))
    values = scale_densities(density, (grid[1:] + grid[:-1]) / 2)
    totals = np.append(0.0, np.cumsum(np.exp(values - values.max()) * np.diff(grid)))
    return lambda uniforms: np.clip(np.interp(uniforms, totals / totals[-1], grid), -150, 150)
