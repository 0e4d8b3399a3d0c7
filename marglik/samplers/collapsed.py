"""A Gaussian regression with normal priors, with the coefficients integrated out while σ moves.

With about as many coefficients as rows, they and σ form a funnel that joint moves cross slowly. One
rotation makes the coefficients independent given any σ, which leaves a problem in one dimension.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeGuard

import numpy as np
from numpy.random import Generator
from scipy.linalg import solve_triangular

from marglik.numerics.arrays import Floats
from marglik.numerics.vector import LOG_2PI
from marglik.samplers.chains import Kernel, Steps
from marglik.samplers.density import Density, whole_space
from marglik.samplers.independence import held_states
from marglik.samplers.modes import Mode
from marglik.samplers.proposal import log_sum_exp
from marglik.samplers.target import Target

# Past this many coefficients, the one rotation also costs less than fitting a proposal.
_MANY = 64
# The cells of log σ reach to where its log density has fallen by this much.
_CELLS, _DEPTH = 512, 20.0
#: More than the cells leave out of the evidence, or the rule gets wrong.
EVIDENCE_ERROR = 1e-6


def suits(target: Density) -> TypeGuard[Target]:
    """Whether the target allows this kernel, and has enough coefficients to need it."""
    if not (isinstance(target, Target) and target.likelihood.family.is_normal):
        return False
    prior, rows = target.prior, len(target.likelihood.model.rows)
    is_whole = target.has_dispersion and target.dimension == len(target.origin) == prior.coefs + 1
    is_normal = all(block.df == math.inf for block in prior.blocks)
    return is_whole and is_normal and prior.coefs >= min(max(rows / 2, 2), _MANY)


@dataclass(frozen=True, eq=False)
class Collapsed(Kernel):
    """Given σ, the coefficients are ``center + back @ w`` for independent normals w.

    Attributes
    ----------
    squares, pulls
        The precision and linear term of w: first the part that is divided by σ², then the rest.
    edges
        The cells of log σ, from which the proposals come.
    """

    name = "gibbs"
    target: Target
    center: Floats
    back: Floats
    squares: Floats
    pulls: Floats
    edges: Floats
    warmup: int = 4

    @classmethod
    def of(cls, target: Target) -> Self:
        """The kernel of a target that it ``suits``."""
        likelihood, prior = target.likelihood, target.prior
        scaled = prior.scaled_entries > 0
        response = likelihood.model.response
        unit = float(np.std(response.y) * np.sqrt(response.weights.mean())) or 1.0
        # A prior that is scaled by σ acts as more rows.
        rows = np.vstack([likelihood.matrix, prior.root[scaled]]) / unit
        wanted = np.append(likelihood.rows.y, prior.center[scaled]) / unit
        basis, upper = np.linalg.qr(np.vstack([rows, prior.root[~scaled]]))
        both = np.append(wanted, prior.center[~scaled])
        fitted = both @ basis
        turn = np.linalg.svd(basis[: len(rows)])[2].T
        parts = np.split(basis @ turn, [len(rows)])
        residuals = np.split(both - basis @ fitted, [len(rows)])
        squares = np.array([(part**2).sum(axis=0) for part in parts])
        pulls = np.array([rest @ part for rest, part in zip(residuals, parts, strict=True)])
        # Where the rows say nothing, what rounding has left would be divided by σ².
        squares[0], pulls[0] = np.where(squares[0] > 1e-26, [squares[0], pulls[0]], 0) * unit**2
        center, back = solve_triangular(upper, fitted), solve_triangular(upper, turn)
        edges = math.log(unit) + np.linspace(-28, 28, _CELLS + 1)
        kernel = cls(target, center, back, squares, pulls, edges)
        for _ in range(3):
            edges, heights = kernel.edges, kernel._heights
            first, last = np.flatnonzero(heights > heights.max() - _DEPTH)[[0, -1]]
            ends = edges[max(first - 1, 0)], edges[min(last + 2, _CELLS)]
            kernel = replace(kernel, edges=np.linspace(*ends, _CELLS + 1))
        return kernel

    @property
    def evaluations(self) -> float:
        return 6.0

    def _given(self, logs: Floats, noise: Floats | float) -> tuple[Floats, Floats]:
        """Points with these log σ and standardised w; and the log of w's volume."""
        scales = np.column_stack([np.exp(-2 * logs), np.ones(len(logs))])
        sds = (scales @ self.squares) ** -0.5
        coef = self.center + (scales @ self.pulls * sds + noise) * sds @ self.back.T
        return np.column_stack([coef, logs]), np.log(sds).sum(axis=1)

    @cached_property
    def _plain(self) -> Target:
        return replace(self.target, **whole_space(len(self.target.origin)))

    def _log_marginal(self, logs: Floats) -> Floats:
        means, log_volume = self._given(logs, 0.0)
        return self._plain.log_density(means) + log_volume

    @cached_property
    def _heights(self) -> Floats:
        return self._log_marginal((self.edges[1:] + self.edges[:-1]) / 2)

    @cached_property
    def _shares(self) -> Floats:
        """Each cell's probability; the floor covers any that is steep within."""
        shares = np.exp(self._heights - self._heights.max()) + 1e-6
        return shares / shares.sum()

    def _proposed(self, count: int, rng: Generator) -> Floats:
        cells = rng.choice(_CELLS, count, p=self._shares)
        return self.edges[cells] + rng.random(count) * (self.edges[1] - self.edges[0])

    def _points(self, logs: Floats, rng: Generator) -> Floats:
        parameters = self._given(logs, rng.standard_normal((len(logs), len(self.center))))[0]
        return np.linalg.solve(self.target.basis, (parameters - self.target.origin).T).T

    @property
    def log_evidence(self) -> float:
        """The log of the target's integral, by the midpoint rule over the cells."""
        volume = np.linalg.slogdet(self.back).logabsdet + 0.5 * len(self.center) * LOG_2PI
        volume -= np.linalg.slogdet(self.target.basis).logabsdet
        return float(log_sum_exp(self._heights) + np.log(self.edges[1] - self.edges[0]) + volume)

    def moments(self, rng: Generator) -> Mode:
        """The mean and an upper triangular root of the covariance, to stand in for a mode."""
        points = self.starts(1000 + 20 * len(self.center), rng)
        mean = points.mean(axis=0)
        upper = np.linalg.qr((points - mean)[:, ::-1], mode="r").T[::-1, ::-1]
        return Mode(mean, upper * np.sign(upper.diagonal()) / math.sqrt(len(points)), 0.0)

    def starts(self, count: int, rng: Generator) -> Floats:
        """Points that are nearly draws."""
        return self._points(self._proposed(count, rng), rng)

    def advance(self, point: Floats, count: int, rng: Generator) -> Steps:
        logs = np.append(self.target.parameters(point)[-1], self._proposed(count, rng))
        cells = np.clip(self.edges.searchsorted(logs) - 1, 0, _CELLS - 1)
        held = held_states(self._log_marginal(logs) - np.log(self._shares[cells]), rng)
        points = self._points(logs[held], rng)
        moved = 1.0 * (held == np.arange(1, len(logs)))
        return Steps(points, {"lp": self.target.log_density(points), "acceptance_rate": moved})
