"""The design matrix, coded and named as R does it, and the geometry of its columns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, product
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.linalg import lapack

from marglik.errors import InputError, unknown
from marglik.models.columns import Values, as_factor
from marglik.models.expressions import Expression
from marglik.models.formula import INTERCEPT, Term, term_label
from marglik.numerics.arrays import Flags, Floats, Integers
from marglik.numerics.scattered import Scattered
from marglik.numerics.tall import Tall, is_tall

MAX_COLUMNS = 5_000
MAX_CELLS = 1_000_000_000
_QR_ROWS = 8192
# So few columns are worth storing however long; and means within so many spreads lose no digits.
_FEW_COLUMNS, _FAR = 6, 100.0
_MANY_CELLS = 2**23

# The name, values and (for a factor) level of one column of a variable.
type Part = tuple[str, np.ndarray, int | None]


def code_terms(
    terms: Sequence[Term], values: Mapping[Expression, Values], rows: int, borrow: bool = False
) -> tuple[Floats, list[str], list[str]]:
    """The matrix of ``terms`` with treatment contrasts, and each column's name and term.

    If it may ``borrow``, a very large one reads the variables that are read-only where they lie.
    """
    plans = _plans(terms, values)
    widths = [math.prod(map(len, plan)) for plan in plans]
    if sum(widths) > MAX_COLUMNS or sum(widths) * rows > MAX_CELLS:
        raise InputError(
            f"The design would have {rows:,} rows and {sum(widths):,} columns, {max(widths):,} of "
            f"them from {term_label(terms[int(np.argmax(widths))])}; the limits are "
            f"{MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells. Is an identifier used as a factor?"
        )
    choices = [chosen[::-1] for plan in plans for chosen in product(*reversed(plan))]
    names = [":".join(name for name, _, _ in chosen) or INTERCEPT for chosen in choices]
    matrix: Any
    if borrow and is_tall(rows) and len(names) > _FEW_COLUMNS and rows * len(names) >= _MANY_CELLS:
        columns = (_lent(chosen) or [_product(chosen, np.ones(rows))] for chosen in choices)
        matrix = Tall(Scattered(chain(*columns), rows), np.eye(len(names)))
    else:
        matrix = np.ones((rows, len(names)), order="F")
        for column, chosen in zip(matrix.T, choices, strict=True):
            _product(chosen, column)
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InputError(f"Two coefficients would be named {twice!r}; rename a column or level.")
    owners = [term_label(t) for t, width in zip(terms, widths, strict=True) for _ in range(width)]
    return matrix, names, owners


def _product(factors: Sequence[Part], out: Floats) -> Floats:
    for _, column, level in factors:
        out *= column if level is None else column == level
    return out


def _lent(factors: Sequence[Part]) -> list[Floats]:
    """The one factor, if it is numbers that nobody can change."""
    is_one = len(factors) == 1 and factors[0][2] is None
    return [column for _, column, _ in factors if is_one and not column.flags.writeable]


def count_columns(terms: Sequence[Term], values: Mapping[Expression, Values]) -> int:
    """The width of the matrix of ``terms``, without making it."""
    return sum(math.prod(map(len, plan)) for plan in _plans(terms, values))


def _plans(terms: Sequence[Term], values: Mapping[Expression, Values]) -> list[list[list[Part]]]:
    return [
        [_parts(variable, values[variable], full) for variable, full in coding]
        for coding in _codings(terms, values)
    ]


def is_factor(values: Values) -> bool:
    """Whether a variable is coded by its levels."""
    return isinstance(values, pd.Categorical) or (values.dtype == bool and values.ndim == 1)


def _codings(
    terms: Sequence[Term], values: Mapping[Expression, Values]
) -> list[list[tuple[Expression, bool]]]:
    """For each variable of each term, whether a factor keeps all its levels.

    It loses one if an earlier term already spans the rest of its own term.
    """
    has_level = () in terms
    codings = []
    for index, term in enumerate(terms):
        coding = []
        for variable in term:
            rest = set(term) - {variable}
            if not is_factor(values[variable]):
                full = True
            elif rest:
                full = not any(
                    rest <= earlier and all(is_factor(values[v]) for v in earlier - rest)
                    for earlier in map(set, terms[:index])
                )
            else:
                full, has_level = not has_level, True
            coding.append((variable, full))
        codings.append(coding)
    return codings


def _parts(variable: Expression, values: Values, full: bool) -> list[Part]:
    """Name, values and (for a factor) level of each column that one variable gives."""
    if is_factor(values):
        factor = as_factor(values)
        if len(factor.categories) < 2:
            raise InputError(
                f"{variable.label} has only the level {factor.categories[0]!r} in the rows used; "
                "remove it from the formula."
            )
        levels = list(enumerate(factor.categories.tolist()))[0 if full else 1 :]
        return [(f"{variable.label}{level}", factor.codes, code) for code, level in levels]
    columns = np.asarray(values).reshape(len(values), -1).T
    if len(columns) == 1:
        return [(variable.label, columns[0], None)]
    return [(f"{variable.label}{i + 1}", column, None) for i, column in enumerate(columns)]


def _upper_factor(matrix: Floats) -> Floats:
    """The R of the QR decomposition of a matrix that is no wider than it is tall."""
    count = matrix.shape[1]
    if count == 0:
        return np.zeros((0, 0))
    order = np.arange(count)
    return lapack.dgeqrf(matrix, 64 * count)[0][:count] * (order[:, None] <= order)


def triangular_root(matrix: Floats, weights: Floats, shift: Floats | float = 0.0) -> Floats:
    """A square R with RᵀR = (X - shift)ᵀ W (X - shift), by QR over blocks of rows."""
    root = np.zeros((matrix.shape[1],) * 2)
    for start in range(0, len(matrix), _QR_ROWS):
        block = slice(start, start + _QR_ROWS)
        scaled = (matrix[block] - shift) * np.sqrt(weights[block, None])
        root = _upper_factor(np.concatenate([root, scaled]))
    return root


def label_parts(label: str) -> list[str]:
    """A term's variables, whatever their order, spaces and backticks."""
    return sorted("".join(label.replace("`", "").split()).split(":"))


def aliased_note(names: Sequence[str], where: str = "") -> str:
    """The note that names dropped columns."""
    return f"Dropped{where} as aliased with earlier columns: {', '.join(names)}."


@dataclass(frozen=True, eq=False)
class Design:
    """The linear predictor ``matrix @ coef + offset``.

    Attributes
    ----------
    matrix
        An array; or, if it is very long, perhaps a ``Tall`` that stands in for it.
    names, terms
        Each column's name, and the term that it belongs to.
    mean, spread
        The columns' weighted means, and a matrix S such that SᵀS is their weighted covariance.
    """

    matrix: Floats
    offset: Floats
    names: tuple[str, ...]
    terms: tuple[str, ...]
    mean: Floats
    spread: Floats

    @classmethod
    def measure(
        cls, coded: tuple[Floats, list[str], list[str]], offset: Floats, weights: Floats
    ) -> Self:
        """The design of coded terms, whose rows count by ``weights``."""
        matrix, names, terms = coded
        shares = weights / weights.sum()
        mean = shares @ matrix
        constant = (matrix[-1] == matrix[0]) & (matrix[len(matrix) // 2] == matrix[0])
        constant[constant] = [(matrix[:, j] == matrix[0, j]).all() for j in constant.nonzero()[0]]
        mean[constant] = matrix[0, constant]
        spread = triangular_root(matrix, shares, mean)
        return cls(matrix, offset, tuple(names), tuple(terms), mean, spread)

    def select(self, columns: Sequence[int] | Integers) -> Self:
        """The design with only these columns."""
        kept = np.asarray(columns, dtype=int)
        is_most = is_tall(len(self.matrix)) and 2 * len(kept) > len(self.names)
        if is_most or (isinstance(self.matrix, Tall) and len(kept) > _FEW_COLUMNS):
            matrix = Tall.of(self.matrix, np.eye(len(self.names))[:, kept])
        else:
            matrix = self.matrix[:, kept]
        return replace(
            self,
            matrix=matrix,
            names=tuple(self.names[j] for j in kept),
            terms=tuple(self.terms[j] for j in kept),
            mean=self.mean[kept],
            spread=self.spread[:, kept],
        )

    def mapped(self, back: Floats) -> Floats:
        """``matrix @ back`` by columns; of many rows and columns, a ``Tall`` that stands in for it.

        Centring first keeps the digits of a covariate with a far origin.
        """
        if is_tall(len(self.matrix)) and back.shape[1] > _FEW_COLUMNS:
            is_far = (np.abs(self.mean) @ np.abs(back)).max() > _FAR
            return Tall.of(self.matrix, back, self.mean if is_far else None).T
        columns = back.T @ (self.matrix - self.mean).T
        columns += (self.mean @ back)[:, None]
        return columns

    def without_aliased(self, where: str, notes: list[str]) -> Self:
        """The design without its aliased columns, which are named in ``notes``."""
        if not self.aliased:
            return self
        notes.append(aliased_note([self.names[j] for j in self.aliased], where))
        return self.select([j for j in range(len(self.names)) if j not in self.aliased])

    def find(self, name: str) -> list[int]:
        """The columns of a coefficient or of a whole term, whatever its spaces and backticks."""

        for key in (str, label_parts):
            for labels in (self.names, self.terms):
                if found := [j for j, label in enumerate(labels) if key(label) == key(name)]:
                    return found
        if name == "Intercept" and INTERCEPT in self.names:
            return [self.names.index(INTERCEPT)]
        raise unknown("coefficient or term", name, dict.fromkeys(self.names + self.terms))

    @cached_property
    def moments(self) -> Floats:
        """A matrix M such that MᵀM is the weighted mean of xxᵀ: the design in p + 1 rows."""
        return np.concatenate([self.mean[None], self.spread])

    @cached_property
    def root(self) -> Floats:
        """The same as an upper triangle, with no negative entry on its diagonal."""
        root = _upper_factor(self.moments)
        return root * np.copysign(1.0, root.diagonal())[:, None]

    @cached_property
    def aliased(self) -> list[int]:
        """The columns that are linear combinations of those before them."""
        # Judged against a column's spread, so that a far origin (a date) is no aliasing.
        floor = 1e-8 * np.sqrt((self.spread**2).sum(axis=0)) + 1e-13 * np.abs(self.mean)
        if (self.root.diagonal() > floor).all():
            return []
        basis = np.zeros((len(self.moments), len(self.names)))
        aliased: list[int] = []
        for j, column in enumerate(self.moments.T):
            found = basis[:, : j - len(aliased)]
            for _ in range(2):
                column = column - found @ (column @ found)
            if (size := np.linalg.norm(column)) <= floor[j]:
                aliased.append(j)
            else:
                basis[:, j - len(aliased)] = column / size
        return aliased

    def reaches(self, matrix: Floats, kept: Sequence[int]) -> Flags:
        """Whether each row of ``matrix`` obeys the ties that bind the other columns to ``kept``.

        Only then is its predictor the same whichever aliased columns were dropped.
        """
        dropped = [j for j in range(len(self.names)) if j not in kept]
        spreads = np.linalg.norm(self.spread, axis=0)
        sizes = np.hypot(spreads, self.mean)
        sizes[sizes == 0] = 1.0
        scaled = self.moments / sizes
        ties = np.zeros((len(sizes), len(dropped)))
        ties[list(kept)] = np.linalg.lstsq(scaled[:, list(kept)], scaled[:, dropped])[0]
        ties[dropped, range(len(dropped))] = -1.0
        ties /= sizes[:, None]
        slack = (1e-6 * (spreads + np.abs(matrix - self.mean)) + 1e-10 * sizes) @ np.abs(ties)
        return np.asarray((np.abs(matrix @ ties) <= slack).all(axis=1))

    def constant_direction(self) -> Floats | None:
        """The coefficients v for which ``matrix @ v`` is 1 in every row, if there are any."""
        direction = np.zeros(len(self.names))
        constant = np.flatnonzero(~self.spread.any(axis=0) & (self.mean != 0))
        if len(constant):
            direction[constant[0]] = 1 / self.mean[constant[0]]
            return direction
        sizes = np.linalg.norm(self.moments, axis=0)
        sizes[sizes == 0] = 1.0
        ones = np.eye(len(self.moments))[0]
        direction = np.linalg.lstsq(self.moments / sizes, ones)[0]
        direction[np.abs(direction) < 1e-10] = 0.0
        found = np.linalg.norm(self.moments @ (direction / sizes) - ones) < 1e-10
        return direction / sizes if found else None
