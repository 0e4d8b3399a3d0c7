"""The h-likelihood h = log f(y | v) + log f(v), in coordinates that are well scaled.

Every design is whitened, so the user's units and origins never reach the optimiser. The effects
of a level are v = Λu with u standardised, and Λ is any square root of their covariance. One vector
holds all parameters: the coefficients, each term's Λ by rows, then the dispersion coefficients.
"""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from marglik.likelihood.conditional import Conditional
from marglik.likelihood.structure import Structure
from marglik.models.design import Design
from marglik.models.effects import Conjugate, Density
from marglik.models.model import Model
from marglik.models.parameters import Parameters
from marglik.models.random_terms import intercept_design
from marglik.numerics.arrays import Floats
from marglik.numerics.tall import Tall


class Whitened(NamedTuple):
    """A design's orthonormal columns, as rows; the user's coefficients are ``back @`` theirs."""

    columns: Floats
    back: Floats


def whiten(design: Design) -> Whitened:
    """The orthonormal form of a design of full rank."""
    if len(design.names) <= 1:
        back = 1 / design.root
        return Whitened(design.matrix.T * back.diagonal()[:, None], back)
    back = lapack.dtrtri(design.root)[0]
    return Whitened(design.mapped(back), back)


def spans(design: Design, columns: Floats, weights: Floats) -> bool:
    """Whether each row of ``columns`` is a combination of the design's columns."""
    basis, shares = whiten(design).columns, weights / weights.sum()
    rest = columns - (columns * shares) @ basis.T @ basis
    return bool((rest**2 @ shares <= 1e-14 * (columns**2 @ shares)).all())


class HLikelihood:
    """A model as the likelihood methods see it.

    Attributes
    ----------
    x, z, d
        The whitened fixed, random and dispersion designs; ``d`` is over data rows.
    coef, roots, spread
        The slices of the parameter vector: coefficients, all the Λ, dispersion coefficients.
    blocks
        The slice of each term's Λ.
    """

    def __init__(
        self, model: Model, conditional: Conditional | None = None, solver: str = "auto"
    ) -> None:
        model.require_plain()
        model.require_identified()
        self.model, self.terms = model, model.random
        self.conditional = conditional or Conditional(model.family, model.response)
        source, count = self.conditional.source, self.conditional.count
        self.structure = Structure(model.random, source, count, solver=solver)
        fixed = whiten(model.design)
        self.x, self.coef_back = fixed
        if not (isinstance(fixed.columns, Tall) and isinstance(source, slice)):
            self.x = np.ascontiguousarray(fixed.columns[:, source])
        self.offset = model.design.offset[source]
        random = [whiten(term.design) for term in model.random]
        self.z = np.concatenate([np.empty((0, count)), *(r.columns[:, source] for r in random)])
        self.effect_back = [r.back for r in random]
        rows = len(model.rows)
        if model.dispersion is None:
            width = int(self.conditional.dispersion is not None)
            self.d, self.spread_back = np.ones((width, rows)), np.ones((width, width))
            self._typical_d, self._typical_offset = np.ones(width), 0.0
        else:
            columns, self.spread_back = whiten(model.dispersion)
            self.d = np.asarray(columns)
            self._typical_d = self.d.mean(axis=1)
            self._typical_offset = float(model.dispersion.offset.mean())
        self._lay_out()

    @cached_property
    def dispersion(self) -> Design:
        """The design of the log dispersion."""
        return self.model.dispersion or intercept_design(len(self.model.rows))

    def _lay_out(self) -> None:
        cells: list[tuple[int, int]] = []
        self.coef, self.blocks = slice(0, len(self.x)), []
        for columns in self.structure.columns:
            span, first = range(columns.start, columns.stop), len(self.x) + len(cells)
            cells += [(row, column) for row in span for column in span]
            self.blocks.append(slice(first, len(self.x) + len(cells)))
        #: The row and column, in the block-diagonal Λ of all terms, of each of its parameters.
        self.cell_rows, self.cell_columns = np.array(cells, int).reshape(-1, 2).T
        self.roots = slice(len(self.x), len(self.x) + len(cells))
        self.spread = slice(self.roots.stop, self.roots.stop + len(self.d))
        self.size = self.spread.stop
        #: The terms whose effects are not normal.
        self.conjugate = [
            t for t, term in enumerate(self.terms) if isinstance(term.distribution, Conjugate)
        ]
        #: The terms of each grouping factor.
        self.groups: dict[str, list[int]] = {}
        for t, term in enumerate(self.terms):
            self.groups.setdefault(term.grouping.name, []).append(t)
        self._zeros, self._ones = np.zeros(self.structure.size), np.ones(self.structure.size)

    def root(self, parameters: Floats, term: int) -> Floats:
        """One term's Λ, as a view of ``parameters``."""
        return parameters[self.blocks[term]].reshape(self.effect_back[term].shape)

    def to_user(self, vectors: Floats) -> Parameters:
        """Each row of ``vectors`` for the user's columns."""
        roots = tuple(
            back @ vectors[:, block].reshape(-1, *back.shape)
            for back, block in zip(self.effect_back, self.blocks, strict=True)
        )
        coef, spread = vectors[:, self.coef], vectors[:, self.spread]
        return Parameters(coef @ self.coef_back.T, spread @ self.spread_back.T, (), roots)

    def from_user(self, parameters: Parameters) -> Floats:
        """The inverse of ``to_user``."""
        coef, dispersion, _, roots = parameters
        parts = [np.linalg.solve(self.coef_back, coef.T).T]
        for back, root in zip(self.effect_back, roots, strict=True):
            parts.append(np.linalg.solve(back, root).reshape(len(coef), -1))
        return np.hstack([*parts, np.linalg.solve(self.spread_back, dispersion.T).T])

    def all_roots(self, parameters: Floats) -> Floats:
        """The block-diagonal matrix of every term's Λ."""
        matrix = np.zeros((self.structure.width,) * 2)
        matrix[self.cell_rows, self.cell_columns] = parameters[self.roots]
        return matrix

    def entries(self, parameters: Floats) -> Floats:
        """The entries of A = ZΛ."""
        return combine(self.all_roots(parameters).T, self.z)

    def log_dispersion(self, parameters: Floats) -> Floats:
        """The log dispersion of each data row."""
        if self.model.dispersion is None:
            return self.d[0] * parameters[-1] if len(self.d) else np.zeros(0)
        return parameters[self.spread] @ self.d + self.model.dispersion.offset

    def density(self, u: Floats, parameters: Floats) -> Density:
        """log f(u) + ½ log 2π for each effect, with derivatives."""
        zeros = self._zeros
        density = Density(-0.5 * u * u, -u, self._ones, zeros, zeros, zeros, zeros, zeros)
        if not self.conjugate:
            return density
        table = np.array(density)
        for t in self.conjugate:
            at, scale = self.structure.effects[t], parameters[self.blocks[t].start]
            table[:, at] = self.terms[t].distribution.density(u[at], scale)
        return Density(*table)

    def unit(self, parameters: Floats) -> float:
        """A typical change in the linear predictor that one row can only just show."""
        if self.conditional.dispersion != "sigma":
            return 1.0
        typical = float(parameters[self.spread] @ self._typical_d) + self._typical_offset
        return math.exp(min(typical, 700.0))


def combine(weights: Floats, rows: Floats) -> Floats:
    """``weights @ rows``, without the slow path that BLAS takes for a single row."""
    if isinstance(rows, Tall):
        return weights @ rows
    if len(rows) != 1:
        return weights.dot(rows)
    return weights * rows[0]
