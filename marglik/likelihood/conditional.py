"""The conditional log likelihood log f(y | v), row by row, with its derivatives."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from marglik.errors import InputError
from marglik.models.families import Family, Gaussian, Response, Rows
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.jit import jit

type Loop = Callable[[Floats, Floats, Floats, Floats, Floats, Floats], None]


class RowTerms(NamedTuple):
    """Each row's weighted term and its derivatives in eta; the weight is minus the second.

    The rates are derivatives in the log dispersion, and mean nothing in a family that has none.
    """

    value: Floats
    score: Floats
    weight: Floats
    third: Floats
    fourth: Floats
    value_rate: Floats
    score_rate: Floats
    weight_rate: Floats


class Conditional:
    """The family's compiled rows for one response.

    Attributes
    ----------
    source
        Indexes an array over data rows to give one over compiled rows.
    dispersion
        The name of the dispersion parameter, if there is one.
    quadratic
        Whether the log likelihood is quadratic in eta, so that Laplace's method is exact.
    """

    def __init__(self, family: Family, response: Response) -> None:
        self.family, self.response = family, response
        self.dispersion = family.dispersion
        self.quadratic = isinstance(family, Gaussian)
        self.data_rows = len(response.y)
        self.rows = rows = _with_every_row(family.rows(response), response)
        self.count = len(rows.source)
        self.source: Integers | slice = slice(None) if self.count == self.data_rows else rows.source
        self.constant = float(family.data_term(response).sum())
        self._data = [np.ascontiguousarray(column) for column in rows[1:]]
        self._shape_rows = family.shape_rows(response)[1:] if family.dispersion else None

    def terms(self, eta: Floats, log_dispersion: Floats) -> RowTerms:
        """Everything about each row; ``log_dispersion`` is given for each data row."""
        out = np.empty((8 if self.family.dispersion else 5, self.count))
        y, trials, weights = self._data
        full_loop(self.family)(eta, self._by_row(log_dispersion), y, trials, weights, out)
        return RowTerms(*out) if self.family.dispersion else RowTerms(*out, *out[:3])

    @property
    def has_erratic_curvature(self) -> bool:
        """Whether a row's curvature can jump or be negative.

        Laplace's determinant would then jump too, or vanish and give the criterion a false peak.
        """
        return self.family.has_many_modes or self.family.is_kinked

    def with_expected_curvature(self, rows: RowTerms, log_dispersion: Floats) -> RowTerms:
        """Regression-scale rows, with Fisher's information in place of their own curvature."""
        weight = self.rows.weights * np.exp(-2 * log_dispersion) / self.family.unit_variance
        flat = np.zeros(self.count)
        return rows._replace(weight=weight, third=flat, fourth=flat, weight_rate=-2 * weight)

    def at_nodes(self, eta: Floats, log_dispersion: Floats, rows: slice) -> Floats:
        """The value, score and value rate of some ``rows``, at each row of ``eta``."""
        out = np.empty((3, *eta.shape))
        y, trials, weights = (column[rows] for column in self._data)
        chosen = self._by_row(log_dispersion, rows)
        _node_loop(self.family)(eta, chosen, y, trials, weights, out)
        return out

    def shape_terms(self, log_dispersion: Floats) -> tuple[float, Floats]:
        """The sum of the terms free of eta, and each data row's derivative in log dispersion."""
        if self._shape_rows is None:
            return self.constant, log_dispersion
        y, trials, weights = self._shape_rows
        out = np.empty((2, self.data_rows))
        value = shape_loop(self.family)(log_dispersion, y, trials, weights, out)
        return self.constant + value, out[1]

    def by_data_row(self, values: Floats) -> Floats:
        """Add up what the compiled rows of each data row contribute."""
        if isinstance(self.source, slice):
            return values
        return np.bincount(self.source, values, self.data_rows).astype(float, copy=False)

    def _by_row(self, log_dispersion: Floats, rows: slice = slice(None)) -> Floats:
        if self.dispersion is None:
            return self._data[0][rows]  # Never read.
        return log_dispersion[rows if isinstance(self.source, slice) else self.source[rows]]


class ExtendedQuasi(Conditional):
    """Extended quasi-likelihood: -deviance / 2φ - ½ log φ, which at φ = 1 is the likelihood."""

    def __init__(self, family: Family, response: Response) -> None:
        super().__init__(family, response)
        saturated = family.saturated_term(response)
        if saturated is None:
            raise InputError(f"The {family.name} family has a dispersion of its own.")
        self.dispersion = "phi"
        self._saturated = saturated
        self._counts = response.weights * (response.trials > 0)
        self.constant += float(saturated.sum())

    def terms(self, eta: Floats, log_dispersion: Floats) -> RowTerms:
        precision = np.exp(-self._by_row(log_dispersion))
        value, score, weight, third, fourth = (
            term * precision for term in super().terms(eta, log_dispersion)[:5]
        )
        return RowTerms(value, score, weight, third, fourth, -value, -score, -weight)

    def at_nodes(self, eta: Floats, log_dispersion: Floats, rows: slice) -> Floats:
        out = super().at_nodes(eta, log_dispersion, rows)
        out[:2] *= np.exp(-self._by_row(log_dispersion, rows))
        out[2] = -out[0]
        return out

    def shape_terms(self, log_dispersion: Floats) -> tuple[float, Floats]:
        best = self._saturated * np.exp(-log_dispersion)
        value = self.constant - best.sum() - 0.5 * self._counts @ log_dispersion
        return float(value), best - 0.5 * self._counts


def _with_every_row(rows: Rows, response: Response) -> Rows:
    """The rows, with one of no weight for each data row that has no trials."""
    empty = np.flatnonzero(response.trials == 0)
    if not len(empty):
        return rows
    at = np.searchsorted(rows.source, empty)
    y, trials = (np.insert(column, at, 1.0) for column in (rows.y, rows.trials))
    return Rows(np.insert(rows.source, at, empty), y, trials, np.insert(rows.weights, at, 0.0))


def for_family[F: Callable[..., object]](loop: F, family: Family) -> F:
    """Compile a family's loop under a name of its own, and so with cache files of its own."""
    loop.__qualname__ = f"{type(family).__name__}_{loop.__name__}"
    return jit(loop)


@cache
def full_loop(family: Family) -> Loop:
    """The loop that fills in the fields of ``RowTerms``."""
    row_term, curvature_term = family.row_term, family.curvature_term
    dispersed = family.dispersion is not None

    def terms(
        eta: Floats, log_dispersion: Floats, y: Floats, trials: Floats, weights: Floats, out: Floats
    ) -> None:
        for i in range(len(eta)):
            weight = weights[i]
            value, score, rate = row_term(eta[i], y[i], trials[i], log_dispersion[i])
            higher = curvature_term(eta[i], y[i], trials[i], log_dispersion[i])
            out[0, i], out[1, i], out[2, i] = weight * value, weight * score, -weight * higher[0]
            out[3, i], out[4, i] = weight * higher[1], weight * higher[2]
            if dispersed:
                out[5, i], out[6, i] = weight * rate, weight * higher[3]
                out[7, i] = -weight * higher[4]

    return for_family(terms, family)


@cache
def _node_loop(family: Family) -> Loop:
    row_term, dispersed = family.row_term, family.dispersion is not None

    def nodes(
        eta: Floats, log_dispersion: Floats, y: Floats, trials: Floats, weights: Floats, out: Floats
    ) -> None:
        for node in range(len(eta)):
            for i in range(len(y)):
                weight = weights[i]
                value, score, rate = row_term(eta[node, i], y[i], trials[i], log_dispersion[i])
                out[0, node, i], out[1, node, i] = weight * value, weight * score
                if dispersed:
                    out[2, node, i] = weight * rate

    return for_family(nodes, family)


@cache
def shape_loop(family: Family) -> Callable[[Floats, Floats, Floats, Floats, Floats], float]:
    """The loop that fills in each row's shape term and its rate, and returns the terms' sum."""
    shape_term = family.shape_term

    def shapes(
        log_dispersion: Floats, y: Floats, trials: Floats, weights: Floats, out: Floats
    ) -> float:
        total = lost = 0.0
        for i in range(len(y)):
            value, rate = shape_term(y[i], trials[i], log_dispersion[i])
            out[0, i], out[1, i] = weights[i] * value, weights[i] * rate
            # Kahan's sum: rounding over a million like terms would hide a search's last steps.
            term = weights[i] * value - lost
            before, total = total, total + term
            lost = (total - before) - term
        return total

    return for_family(shapes, family)
