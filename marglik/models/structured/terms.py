"""One random term on the general engine: its parameters, density, values and draws."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from marglik.models.custom import Declaration, Parameter
from marglik.models.effects import Conjugate, StudentEffects
from marglik.models.latent import Values
from marglik.models.random_terms import RandomTerm
from marglik.models.structured import student
from marglik.models.structured.fields import Known, Series
from marglik.numerics.arrays import Floats
from marglik.numerics.tracing.functions import opaque
from marglik.numerics.vector import LOG_2PI


def carried(term: RandomTerm, u: Any, rho: Any) -> tuple[Any, Any]:
    """Each row's standardised effect given those of the known levels: its mean and variance."""
    codes, known, field = term.grouping.codes, len(term.grouping), term.field
    if isinstance(field, Series) and field.known:
        return field.bridged(u, rho, codes)
    is_new = codes >= known
    return (u[codes.clip(max=known - 1)] * ~is_new if is_new.any() else u[codes]), is_new * 1.0


def correlated_draw(term: RandomTerm, u: Floats | None, rho: float, rng: Generator) -> Floats:
    """A field's value in each row, given ``u`` at its known levels unless that is None."""
    field, known = term.field, len(term.grouping)
    assert field is not None
    drawn = field.draw(rho, rng)
    return drawn[term.grouping.codes] + (
        0.0 if u is None else carried(term, u - drawn[:known], rho)[0]
    )


class Effects:
    """The effects are ``back`` @ L @ w, where w is standardised and L a Cholesky factor.

    Methods that take a ``term`` want this one as some rows have it.

    Attributes
    ----------
    is_linear
        Whether the random coordinates are L @ w. If not they are w, and a zero variance is regular.
    group, cells
        Its name among the standard deviations, and among the effects.
    u, sds, partials, rho, df
        The names of its parameters: the random coordinates; L's row lengths and partial
        correlations; the field's parameter; the degrees of freedom. It may lack the last three.
    """

    def __init__(self, term: RandomTerm, back: Floats, is_linear: bool) -> None:
        self.is_linear = is_linear and not isinstance(term.distribution, StudentEffects)
        self.term, self.back, self.width = term, back, len(term.names)
        self.group, self.cells = term.group, term.grouping.name
        own = f"{self.group} {term.names[0]}"
        self.u, self.sds, self.partials = (f"_{kind} {own}" for kind in ("u", "sd", "corr"))
        self.rho = f"{term.field and term.field.parameter} {self.group}"
        self.df = f"df {self.group}"

    def declared(self, sd: float) -> dict[str, Declaration]:
        """Its parameters, starting at this standard deviation."""
        law, field, pairs = self.term.distribution, self.term.field, math.comb(self.width, 2)
        found: dict[str, Declaration] = {self.sds: Parameter(0.0, None, self.width, sd)}
        if pairs:
            found[self.partials] = Parameter(-1.0, 1.0, pairs, 0.0)
        if field is not None and field.parameter:
            found[self.rho] = field.declaration
        if isinstance(law, StudentEffects) and law.df is None:
            found[self.df] = Parameter(1.0, start=6.0)
        return found | {self.u: Parameter(shape=(self.width, len(self.term.grouping)))}

    def law(self, values: Values) -> Any:
        """The distribution, with its degrees of freedom filled in."""
        law = self.term.distribution
        return (
            replace(law, df=values.get(self.df, law.df)) if isinstance(law, StudentEffects) else law
        )

    def log_density(self, values: Values) -> Any:
        """That of the random coordinates."""
        if not self.is_linear:
            return self._standard_density(values, values[self.u])
        volume = sum(np.log(row[-1]) for row in self.root(values)) * len(self.term.grouping)
        return self._standard_density(values, self.standardised(values)) - volume

    def _standard_density(self, values: Values, u: Any) -> Any:
        law, field = self.law(values), self.term.field
        if field is not None:
            return sum(field.log_density(column, values.get(self.rho)) for column in u)
        constant = -0.5 * self.width * LOG_2PI
        if isinstance(law, StudentEffects):
            constant = student.log_constant(law.df)
        elif isinstance(law, Conjugate):
            constant = opaque(partial(_conjugate_constant, law), values[self.sds])
        return sum((kernel.sum() for kernel in self.kernels(values, u)), len(u[0]) * constant)

    def kernels(self, values: Values, u: Any) -> list[Any]:
        """For each column of independent effects, each level's log density less a constant."""
        law = self.law(values)
        if isinstance(law, StudentEffects):
            return [student.kernel(u[0], law.df)]
        if isinstance(law, Conjugate):
            scale = values[self.sds][0]
            return [law.kernel(scale * u[0])[0] / (scale * scale)]
        return [-0.5 * np.square(column) for column in u]

    def root(self, values: Values) -> list[list[Any]]:
        """The rows of L, up to the diagonal."""
        rows, at = [], 0
        for i, left in enumerate(values[self.sds]):
            row = []
            for _ in range(i):
                share, at = values[self.partials][at], at + 1
                row.append(left * share)
                left = left * np.sqrt(1 - share * share)
            rows.append([*row, left])
        return rows

    def loadings(self, values: Values, columns: Floats | None = None) -> list[Any]:
        """What each w multiplies in rows with these columns, or else in each effect."""
        root, own = self.root(values), self.back if columns is None else columns @ self.back
        if self.width == 1 and (own == 1).all():
            return root[0]
        return [
            sum((own[:, j] * root[j][k] for j in range(k + 1, self.width)), own[:, k] * root[k][k])
            for k in range(self.width)
        ]

    def standardised(self, values: Values) -> list[Any]:
        """w for each known level."""
        law = self.law(values)
        if isinstance(law, StudentEffects):
            return [student.stretched(values[self.u][0], law.df)]
        if not self.is_linear:
            return list(values[self.u])
        found: list[Any] = []
        for v, row in zip(values[self.u], self.root(values), strict=True):
            found.append(sum((-a * w for a, w in zip(row, found, strict=False)), v) / row[-1])
        return found

    def linear(self, values: Values, term: RandomTerm) -> Any:
        """The term's part of the predictor, if it ``is_linear``."""
        pairs = zip((term.design.matrix @ self.back).T, values[self.u], strict=True)
        return sum(column * carried(term, v, values.get(self.rho))[0] for column, v in pairs)

    def expected(self, values: Values, term: RandomTerm) -> list[Any]:
        """w in each row; for a new level, its mean given the others."""
        return [carried(term, w, values.get(self.rho))[0] for w in self.standardised(values)]

    def unknown(self, values: Values, term: RandomTerm) -> Floats:
        """The variance of w in each row, given the known levels; on a map, the areas' mean."""
        rho = values.get(self.rho, 0.0)
        left: Floats = carried(term, values[self.u][0], rho)[1]
        if isinstance(term.field, Known) and left.any():
            return left * float(term.field.variances(rho).mean())
        return left

    def quantiles(self, values: Values, scores: Floats) -> Floats:
        """Those of an independent w, at standard normal scores."""
        scale = np.maximum(values[self.sds][:1], 1e-100)
        return np.asarray(self.law(values).from_normal(scores, scale) / scale)

    def drawn(self, values: Values, term: RandomTerm, rng: Generator, held: bool) -> list[Floats]:
        """w in each row, drawn for the new levels and, unless they are ``held``, the known ones."""
        codes, known = term.grouping.codes, len(term.grouping)
        kept = self.standardised(values) if held else [None] * self.width
        if term.field is not None:
            return [correlated_draw(term, w, values.get(self.rho, 0.0), rng) for w in kept]
        scores = rng.standard_normal((self.width, max(int(codes.max(initial=0)) + 1, known)))
        drawn = self.quantiles(values, scores)
        if held:
            drawn[:, :known] = kept
        return list(drawn[:, codes])

    def in_rows(self, values: Values, term: RandomTerm, standard: list[Any]) -> Any:
        """The term's part of the predictor, from w in each row."""
        pairs = zip(self.loadings(values, term.design.matrix), standard, strict=True)
        first, *others = (loading * w for loading, w in pairs)
        return sum(others, first)

    def by_level(self, values: Values) -> Any:
        """The effects, as (level, column)."""
        pairs = zip(self.loadings(values), self.standardised(values), strict=True)
        return sum(w[:, None] * loading for loading, w in pairs)

    def deviations(self, values: Values) -> Any:
        """The standard deviation of each column's effects, or their scale."""
        law = self.term.distribution
        if self.width > 1:
            return np.sqrt(sum(np.square(loading) for loading in self.loadings(values)))
        scale = values[self.sds] * abs(self.back[0, 0])
        return _beta_sd(law, scale) if law.name == "beta" else scale

    def correlations(self, values: Values) -> Any:
        """Those of each pair of columns, in the order of ``itertools.combinations``."""
        (i, j), sds = np.triu_indices(self.width, 1), self.deviations(values)
        return sum(each[i] * each[j] for each in self.loadings(values)) / (sds[i] * sds[j])


def _conjugate_constant(law: Conjugate, scale: Floats) -> tuple[float, Floats]:
    shape = law.shape(max(float(scale[0]), 1e-100))
    value, slope = law.constant(shape)
    return value - 0.5 * LOG_2PI, -2 * shape * slope / scale


def _beta_sd(law: Any, scale: Any) -> Any:
    """√(2 ψ′(shape)), by six steps of the recurrence and then the series."""
    shape = law.shape_factor / (scale * scale)
    far = 1 / (shape + 6)
    series = far * (1 + far / 2 + far**2 * (1 / 6 - far**2 * (1 / 30 - far**2 / 42)))
    return np.sqrt(2 * sum((1 / np.square(shape + k) for k in range(6)), series))
