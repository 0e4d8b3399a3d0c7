"""Any prior on a model's parameters in one form, and its compiled log density."""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from marglik.models.priors import LogScaleDensity
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.jit import inline, jit
from marglik.numerics.vector import LOG_2PI, exp, softplus


class Block(NamedTuple):
    """``root @ coef - center``, over σ if ``scaled``, is standard normal or multivariate t.

    ``covers`` names the coefficients of the specification that the block comes from.
    """

    root: Floats
    center: Floats
    df: float = math.inf
    scaled: bool = False
    covers: frozenset[str] = frozenset()

    @property
    def log_constant(self) -> float:
        size = len(self.center)
        if math.isinf(self.df):
            return -0.5 * size * LOG_2PI
        gammas = math.lgamma((self.df + size) / 2) - math.lgamma(self.df / 2)
        return gammas - 0.5 * size * math.log(self.df * math.pi)


class CompiledPrior(NamedTuple):
    """What ``log_prior`` reads: the blocks stacked, block b being rows edges[b]:edges[b + 1]."""

    root: Floats  # (row, parameter); the column of the log dispersion is 0
    center: Floats
    edges: Integers
    df: Floats
    scaled: Floats
    constant: float
    has_dispersion: bool
    dispersion: LogScaleDensity


@dataclass(frozen=True, eq=False)
class JointPrior:
    """Independent blocks of linear combinations of the coefficients, and the dispersion's prior.

    Attributes
    ----------
    log_jacobian
        Log determinant of the map from the coefficients to the blocks and the flat coordinates.
    dispersion
        The density of the log dispersion; None in a family without one.
    flat
        The directions in which the prior is flat, by the name of the coefficient.
    description
        Each prior as results print it, by the parameters that it covers.
    total_scale
        Whether scaled blocks go by the standard deviation of residual and random effects together.
    """

    coefs: int
    blocks: tuple[Block, ...]
    log_jacobian: float
    dispersion: LogScaleDensity | None
    flat: Mapping[str, Floats] = field(default_factory=dict)
    description: Mapping[str, str] = field(default_factory=dict)
    total_scale: bool = False

    @cached_property
    def root(self) -> Floats:
        return np.vstack([np.zeros((0, self.coefs)), *(block.root for block in self.blocks)])

    @cached_property
    def center(self) -> Floats:
        return np.concatenate([np.zeros(0), *(block.center for block in self.blocks)])

    @property
    def flat_directions(self) -> Floats:
        """The flat directions as columns."""
        return np.column_stack([np.zeros((self.coefs, 0)), *self.flat.values()])

    def of(self, matrix: Floats, origin: Floats) -> Self:
        """This density at ``matrix @ (coef - origin)``, as a function of another model's coef."""
        roots = [block.root @ matrix for block in self.blocks]
        blocks = tuple(
            block._replace(root=root, center=block.center + root @ origin)
            for block, root in zip(self.blocks, roots, strict=True)
        )
        return replace(self, coefs=len(origin), blocks=blocks, flat={})

    def on(self, origin: Floats, basis: Floats) -> Self:
        """This density at ``origin + basis @ x``, as a function of x."""
        blocks = tuple(
            block._replace(root=block.root @ basis, center=block.center - block.root @ origin)
            for block in self.blocks
        )
        return replace(self, coefs=basis.shape[1], blocks=blocks, flat={})

    def widened(self, names: Set[str], factor: float) -> Self:
        """The prior with its scale multiplied in the specifications that cover any of ``names``."""
        wider = [bool(block.covers & names) for block in self.blocks]
        blocks = tuple(
            block._replace(root=block.root / factor, center=block.center / factor) if own else block
            for block, own in zip(self.blocks, wider, strict=True)
        )
        count = sum(len(block.center) for block, own in zip(blocks, wider, strict=True) if own)
        return replace(
            self, blocks=blocks, log_jacobian=self.log_jacobian - count * math.log(factor)
        )

    def loadings(self, rows: Floats) -> tuple[Floats, list[int]]:
        """L such that ``rows @ coef`` is L @ root @ coef, and the blocks that it draws on.

        The rows must have no part along the flat directions.
        """
        square = np.vstack([self.root, np.linalg.pinv(self.flat_directions)])
        loadings = np.linalg.solve(square.T, rows.T).T[:, : len(self.root)]
        loaded = (np.abs(loadings) > 1e-9 * np.abs(loadings).max(axis=1, keepdims=True)).any(axis=0)
        edges = self.compiled.edges
        return loadings, [b for b in range(len(edges) - 1) if loaded[edges[b] : edges[b + 1]].any()]

    @cached_property
    def compiled(self) -> CompiledPrior:
        has_dispersion = self.dispersion is not None
        return CompiledPrior(
            np.hstack([self.root, np.zeros((len(self.root), int(has_dispersion)))]).copy(order="C"),
            self.center,
            np.cumsum([0, *(len(block.center) for block in self.blocks)], dtype=np.int64),
            np.array([block.df for block in self.blocks], dtype=float),
            np.array([block.scaled for block in self.blocks], dtype=float),
            float(self.log_jacobian + sum(block.log_constant for block in self.blocks)),
            has_dispersion,
            self.dispersion or LogScaleDensity(),
        )

    @property
    def scaled_entries(self) -> Floats:
        """For each row of the stacked blocks, 1 if its block is scaled and else 0."""
        return np.repeat(self.compiled.scaled, np.diff(self.compiled.edges))

    def log_density(self, parameters: Floats) -> Floats:
        """The log density at each vector along the last axis."""
        count = math.prod(parameters.shape[:-1])
        flat = np.ascontiguousarray(parameters.reshape(count, parameters.shape[-1]))
        values = np.zeros(len(flat))
        log_prior(self.compiled, flat, values, np.zeros((0, 0)))
        return values.reshape(parameters.shape[:-1])


@inline
def log_scale_density(density: LogScaleDensity, t: float) -> tuple[float, float]:
    """A scale prior's log density at t = log(value), and its derivative."""
    past = t - density.knee
    wall = exp(density.power * past) if density.power else 0.0
    soft, share = softplus(density.bend * past)
    value = density.constant + density.slope * t - wall - density.tail * soft
    slope = density.slope - density.power * wall - density.tail * density.bend * share
    return value - density.curvature * past * past, slope - 2.0 * density.curvature * past


@jit
def log_prior(prior: CompiledPrior, parameters: Floats, values: Floats, slopes: Floats) -> None:
    """Add each point's log prior to ``values``, and its gradient to ``slopes`` if that has rows."""
    rows, size = prior.root.shape
    gap = np.empty((len(parameters), rows))
    if rows:
        np.dot(parameters, prior.root.T, gap)
    for i in range(len(parameters)):
        value, pull, log_sigma = prior.constant, 0.0, 0.0
        if prior.has_dispersion:
            log_sigma = parameters[i, size - 1]
            term, pull = log_scale_density(prior.dispersion, log_sigma)
            value += term
        for b in range(len(prior.df)):
            first, last, df, scaled = (
                prior.edges[b],
                prior.edges[b + 1],
                prior.df[b],
                prior.scaled[b],
            )
            precision = exp(-2.0 * log_sigma) if scaled else 1.0
            square = 0.0
            for row in range(first, last):
                gap[i, row] -= prior.center[row]
                square += precision * gap[i, row] * gap[i, row]
            if df == math.inf:
                value -= 0.5 * square
                weight = 1.0
            else:
                value -= 0.5 * (df + last - first) * math.log1p(square / df)
                weight = (df + last - first) / (df + square)
            value -= scaled * (last - first) * log_sigma
            pull += scaled * (weight * square - (last - first))
            if len(slopes):
                for row in range(first, last):
                    force = weight * precision * gap[i, row]
                    for j in range(size):
                        slopes[i, j] -= force * prior.root[row, j]
        values[i] += value
        if prior.has_dispersion and len(slopes):
            slopes[i, size - 1] += pull
