"""A regression's log likelihood with exact derivatives, for batches of parameter vectors θ.

Each row has two predictors: η, and the log s of its dispersion. Sums over rows then all have the
form Σ JᵀMJ, where J is the Jacobian of a row's predictors and M is two by two.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from marglik.likelihood.higher.rows import BENDS, SLOPES, VALUE, RowSlopes
from marglik.likelihood.hlikelihood import whiten
from marglik.models.families import Family, Response
from marglik.models.model import Model
from marglik.numerics.arrays import Flags, Floats

#: The most numbers that one batch's work arrays should hold.
CELLS = 2**21
#: Past this log shape, counts are Poisson or binomial in all but name.
INFINITE_SHAPE = math.log(1e6)


class Predictors(NamedTuple):
    """η and s as (batch, row). Each Jacobian is ([batch,] parameter, row), on a slice of θ.

    The second is left out if no parameter moves s.
    """

    eta: Floats
    logs: Floats
    jacobians: Sequence[tuple[slice, Floats]]


class Derivatives(NamedTuple):
    """The log likelihood less its constant, its gradient, and minus its Hessian."""

    value: Floats
    gradient: Floats
    information: Floats


class Surface(ABC):
    """Independent rows of one family.

    Attributes
    ----------
    size
        The length of θ.
    constant
        The part of the log likelihood that no parameter enters.
    is_curved
        Whether η is not linear in θ, or s differs between rows by more than an offset.
    """

    size: int
    is_curved = True

    def __init__(self, family: Family, response: Response) -> None:
        self.family, self.response = family, response
        self.rows = RowSlopes(family, response)
        self.constant = float(family.data_term(response).sum())

    @abstractmethod
    def predictors(self, thetas: Floats) -> Predictors:
        """At each row of ``thetas``."""

    @abstractmethod
    def reach(self, thetas: Floats) -> Floats:
        """For each entry, a change over which a quadratic is still a fair guide."""

    @abstractmethod
    def derivatives(self, thetas: Floats) -> Derivatives:
        """At each row of ``thetas``."""

    def rivals(self, free: Floats) -> Floats:
        """Values of θ from which a search along these columns may reach another maximum."""
        return np.empty((0, self.size))

    def on_edge(self, thetas: Floats, free: Floats) -> Flags:
        """Whether a search along these columns has run to the end of a parameter's range."""
        return np.zeros(len(thetas), bool)

    @property
    def runner_up(self) -> float:
        """How far below the highest maximum the next one lies."""
        return math.inf

    @property
    def batch(self) -> int:
        """How many θ to take at once."""
        return max(CELLS // ((len(self.response.y) + self.size) * (self.size + 8)), 1)

    def total(self, at: Predictors, vectors: Floats) -> Floats:
        """Σ Jᵀv, for v as (predictor, batch, row)."""
        out = np.zeros((vectors.shape[1], self.size))
        for (part, jacobian), vector in zip(at.jacobians, vectors, strict=False):
            out[:, part] += (jacobian @ vector[:, :, None])[:, :, 0]
        return out

    def cross(self, left: Predictors, middle: Floats, right: Predictors) -> Floats:
        """Σ JᵀMJ with each side's own Jacobians, for M as (predictor, predictor, batch, row)."""
        out = np.zeros((middle.shape[2], self.size, self.size))
        for a, (rows, first) in enumerate(left.jacobians):
            for b, (columns, second) in enumerate(right.jacobians):
                out[:, rows, columns] += (first * middle[a, b][:, None]) @ second.mT
        return out


class LinearSurface(Surface):
    """A formula's model. θ is the whitened coefficients of η, then those of s.

    With ``axes``, the coefficients move along those columns alone.
    """

    def __init__(self, model: Model, axes: Floats | None = None) -> None:
        super().__init__(model.family, model.response)
        self.model, (self.x, self._back) = model, whiten(model.design)
        self.x = np.ascontiguousarray(self.x if axes is None else axes.T @ self.x)
        self.d = np.ones((int(model.family.dispersion is not None), len(model.rows)))
        self.log_offset = np.zeros(len(model.rows))
        if model.dispersion is not None:
            self.d, self.log_offset = whiten(model.dispersion).columns, model.dispersion.offset
        self.size = len(self.x) + len(self.d)
        self.coef, self.spread = slice(0, len(self.x)), slice(len(self.x), self.size)
        self._jacobians = [(self.coef, self.x), (self.spread, self.d)][: 1 + bool(len(self.d))]
        self.is_curved = bool(np.ptp(self.d, axis=1).any())
        self._typical = self.d.mean(axis=1), self.log_offset.mean()

    def predictors(self, thetas: Floats) -> Predictors:
        eta = thetas[:, self.coef] @ self.x + self.model.design.offset
        return Predictors(eta, thetas[:, self.spread] @ self.d + self.log_offset, self._jacobians)

    def derivatives(self, thetas: Floats) -> Derivatives:
        at = self.predictors(thetas)
        terms = self.rows(at.eta, at.logs)
        gradient, bends = self.total(at, terms[SLOPES]), self.cross(at, terms[BENDS], at)
        return Derivatives(terms[VALUE].sum(axis=1), gradient, -bends)

    def on_edge(self, thetas: Floats, free: Floats) -> Flags:
        if self.family.continuous or np.abs(free[self.spread]).max(initial=0.0) < 1e-9:
            return super().on_edge(thetas, free)
        return (thetas[:, self.spread] @ self.d + self.log_offset).max(axis=1) > INFINITE_SHAPE

    def coefficients(self, thetas: Floats) -> Floats:
        """The user's, on a surface with no ``axes``."""
        return thetas[:, self.coef] @ self._back.T

    def reach(self, thetas: Floats) -> Floats:
        reach = np.full(thetas.shape, 1.5)
        if self.family.dispersion == "sigma":
            logs = thetas[:, self.spread] @ self._typical[0] + self._typical[1]
            reach[:, self.coef] = 3 * np.exp(logs)[:, None]
        return reach
