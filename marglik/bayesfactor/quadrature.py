"""The evidence of a Gaussian regression under a JZS or conjugate prior, with no draws.

Given the mixing variable w of its one Student-t block, if it has one, the coefficients and σ
integrate out in closed form. The integral over log w is by the trapezoid rule.
"""

import math
from functools import cached_property

import numpy as np
from scipy.linalg import solve_triangular

from marglik.bayesfactor.estimate import Estimate
from marglik.bayesfactor.sampled import Sampled
from marglik.errors import InputError
from marglik.numerics.arrays import Floats
from marglik.numerics.vector import LOG_2PI
from marglik.samplers.density import Density
from marglik.samplers.proposal import log_sum_exp
from marglik.samplers.target import Target

_MAX_DF = 100


def applies(target: Density) -> bool:
    """Whether every proper block is scaled by σ, at most one is not normal, and σ is conjugate."""
    if not isinstance(target, Target) or not target.likelihood.family.is_normal:
        return False
    blocks, sigma = target.prior.blocks, target.prior.compiled.dispersion
    heavy = [block.df for block in blocks if block.df < math.inf]
    is_conjugate = sigma.power in (0, -2) and not (sigma.tail or sigma.curvature)
    is_simple = len(heavy) <= 1 and sum(heavy) <= _MAX_DF
    return is_conjugate and is_simple and all(block.scaled for block in blocks)


def quadrature(sampled: Sampled, draws: int) -> Estimate:
    """The log evidence."""
    if not (isinstance(sampled.raw, Target) and applies(sampled.raw)):
        raise InputError(
            "Quadrature is for Gaussian regressions with a JZS, g or conjugate prior, and for "
            "equalities. Use method='auto'."
        )
    return Conjugate(sampled.raw).evidence


class Conjugate:
    """The posterior in coordinates (v, u), where the prior of u is Normal(0, σ² / w)."""

    def __init__(self, target: Target) -> None:
        prior, likelihood = target.prior, target.likelihood
        self.sigma, size = prior.compiled.dispersion, prior.coefs
        blocks = sorted(prior.blocks, key=lambda block: -block.df)
        self.df = blocks[-1].df if blocks else math.inf
        flat, mixed = len(prior.flat), len(blocks[-1].center) if self.df < math.inf else 0
        sizes = np.linalg.norm(likelihood.matrix, axis=0) + 1e-300
        along = np.linalg.pinv(prior.flat_directions * sizes[:, None])
        square = np.vstack([along, *(block.root / sizes for block in blocks)])
        self.back = np.linalg.inv(square) / sizes[:, None]
        self.origin = self.back @ np.concatenate([np.zeros(flat), *(b.center for b in blocks)])
        data = np.column_stack(
            [likelihood.matrix @ self.back, likelihood.rows.y - likelihood.matrix @ self.origin]
        )
        normal = np.eye(size + 1)[flat : size - mixed]
        self.root = np.linalg.qr(np.vstack([data, normal]), mode="r")
        self.first = first = size - mixed
        left, self.sizes, self.axes = np.linalg.svd(self.root[first:size, first:size])
        self.pulls = left.T @ self.root[first:size, size]
        #: The density of log σ is proportional to σ^-power exp(-squares / 2σ²).
        self.power = len(likelihood.model.rows) - flat - self.sigma.slope
        self.squares = self.root[size, size] ** 2
        self.squares += 2 * math.exp(2 * self.sigma.knee) if self.sigma.power else 0.0
        self.constant = (
            likelihood.family.data_term(likelihood.model.response).sum()
            + prior.log_jacobian
            + np.linalg.slogdet(self.back).logabsdet
            - np.log(np.abs(self.root.diagonal()[:first])).sum()
            + 0.5 * flat * LOG_2PI
            + self.sigma.constant
            + math.lgamma(self.power / 2)
            - math.log(2)
        )
        self.cancelled = float(np.linalg.norm(likelihood.rows.y)) * self.power

    @cached_property
    def _nodes(self) -> tuple[Floats, Floats, Floats]:
        """At each node: w, the sum of squares, and the log term."""
        logs, log_weights, half = np.zeros(1), np.zeros(1), self.df / 2
        if len(self.sizes):
            # Far enough down for the least precise direction, and for the largest effect.
            ratio = self.squares / (self.pulls @ self.pulls + self.squares) / self.power
            least = math.log(max(min(self.sizes.max() ** 2 * ratio, 1.0), 1e-100))
            step = 0.35 / math.sqrt(half + len(self.sizes) / 2 + 0.5)
            logs = np.arange(math.log(10 + (40 + self.power) / half), least - 5 - 30 / half, -step)
            log_weights = half * (logs - np.exp(logs) + math.log(half)) - math.lgamma(half)
            log_weights += math.log(step)
        w = np.exp(logs)[:, None]
        shares = w / (self.sizes**2 + w)
        squares = self.squares + shares @ self.pulls**2
        terms = 0.5 * np.log(shares).sum(axis=1) - 0.5 * self.power * np.log(squares / 2)
        return w, squares, terms + log_weights

    @cached_property
    def evidence(self) -> Estimate:
        """Its error is what rounding may leave, which is more than the rule's."""
        _, squares, terms = self._nodes
        error = 1e-14 * self.cancelled / math.sqrt(squares[terms.argmax()])
        return Estimate(float(self.constant + log_sum_exp(terms)), error)

    def moments(self) -> tuple[Floats, Floats]:
        """Each coefficient's posterior mean and variance."""
        (w, squares, terms), first, size = self._nodes, self.first, len(self.origin)
        shares = np.exp(terms - log_sum_exp(terms))
        noise = shares * squares / (self.power - 2) if self.power > 2 else np.full(len(w), math.inf)
        own = solve_triangular(self.root[:first, :first], self.back[:, :first].T, trans="T").T
        loadings = (self.back[:, first:] - own @ self.root[:first, first:size]) @ self.axes.T
        means = self.sizes * self.pulls / (self.sizes**2 + w) @ loadings.T
        mean = shares @ means
        variance = shares @ (means - mean) ** 2 + noise.sum() * (own**2).sum(axis=1)
        variance += (loadings**2 + 1e-300) @ (noise @ (1 / (self.sizes**2 + w)))
        return self.origin + own @ self.root[:first, size] + mean, variance
