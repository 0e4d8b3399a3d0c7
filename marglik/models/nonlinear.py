"""Nonlinear regression with normal errors, whose mean and variance are expressions."""

import ast
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from marglik.errors import InputError, unknown
from marglik.models.coding import row_labels
from marglik.models.columns import Table, Values
from marglik.models.custom import Declaration, Layout, Parameter, bounded
from marglik.models.expressions import Expression, Functions
from marglik.models.frame import Frame, build_frame
from marglik.models.latent import Latent
from marglik.models.user_function import UserFunction
from marglik.numerics.arrays import Floats
from marglik.numerics.vector import LOG_2PI

_FUNCTIONS: Functions = {
    "ifelse": np.where,
    "plogis": special.expit,
    "qlogis": special.logit,
    "pnorm": special.ndtr,
    "tanh": np.tanh,
    "atan": np.arctan,
}

# Columns by name, and their length.
type NewRows = tuple[Mapping[str, Values], int]


class Curve(Expression):
    """An expression of columns and of ``parameters``, whose values may be traced."""

    def __init__(self, text: str, parameters: Collection[str]) -> None:
        super().__init__(text)
        self._varying = {
            call.col_offset
            for call in ast.walk(self._tree)
            if isinstance(call, ast.Call)
            and any(
                isinstance(node, ast.Name) and self._word(node.id) in parameters
                for node in ast.walk(call)
            )
        }

    def at(self, known: Mapping[str, Any], functions: Functions) -> Any:
        """Calls on columns alone, as ``mean(x)``, keep what they learned from the first rows."""
        self._states = {k: v for k, v in self._states.items() if k not in self._varying}
        return self.evaluate(known, functions, new_rows=True)


class NonlinearModel(Latent):
    """A normal regression whose mean and variance are any smooth functions of parameters.

    Parameters
    ----------
    formula
        The response and its mean, as in R's ``nls``: ``"y ~ a * (1 - exp(-b * x))"``.
    data
        A pandas or polars frame, or a dict of columns. Rows with a missing value are dropped.
    start
        Each parameter's name, with a starting value or a ``Parameter`` that has bounds too.
    variance
        The variance of a response. It may use ``mu``, the mean, and ``sigma``, a positive scale
        that needs no start: ``"sigma^2 * mu^g"``.
    functions
        Further functions by name. Those that take parameters must be written with NumPy.
    log_prior
        A function of the parameters, for posterior draws and Bayes factors.

    Examples
    --------
    >>> import marglik as ml
    >>> data = {"x": [1, 2, 3, 4, 6, 8], "y": [3.4, 5.1, 5.9, 6.8, 7.4, 8.1]}
    >>> model = ml.NonlinearModel("y ~ top * x / (half + x)", data, {"top": 8, "half": 1})
    >>> ml.fit(model).coef.round(1).to_dict()
    {'top': 10.0, 'half': 2.0}
    """

    def __init__(
        self,
        formula: str,
        data: Any,
        start: Mapping[str, Declaration | float],
        variance: str = "sigma^2",
        *,
        functions: Functions | None = None,
        log_prior: Callable[..., float] | None = None,
    ) -> None:
        #: A saved file makes the model from these; ``data`` becomes the columns that it reads.
        self.arguments = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        table, declared = Table(data), _declared(start)
        if not (isinstance(formula, str) and isinstance(variance, str) and formula.count("~") == 1):
            raise InputError(
                "Write the formula as 'y ~ a * exp(-b * x)', and the variance as text."
            )
        self.formula, self.variance = formula, " ".join(variance.lstrip(" ~").split())
        self.functions = {**_FUNCTIONS, **(functions or {})}
        response, mean = formula.split("~")
        self._mean = Curve(mean, declared)
        self._variance = Curve(self.variance, [*declared, "sigma", "mu"])
        taken = [*declared, *table.names]
        own = [
            name for name in ("sigma", "mu") if name in self._variance.names and name not in taken
        ]
        if variance == "sigma^2" and "sigma" in table.names:
            raise InputError("sigma is a column too. Write variance='s^2', and give s a start.")
        self._response, self._has_mu = Expression(response), "mu" in own
        #: Whether the variance has the scale that needs no start.
        self.has_sigma = "sigma" in own
        self.columns = self._columns(table, [*declared], own)
        frame = self._frame(table, self.columns, self._response)
        #: The positions, in the table, of the rows that are used.
        self.rows, self.notes, self.table_rows = frame.rows, frame.notes, len(table)
        self.row_labels = row_labels(data, table)[self.rows]
        self.response_name, self.y = self._response.label, frame.numbers(self._response)
        self._data = _by_name(frame)
        read = {n: table[n].array for n in [*self._response.columns(table.names), *self.columns]}
        self.arguments["data"] = pd.DataFrame(read, row_labels(data, table), copy=True)
        if self.has_sigma:
            declared["sigma"] = Parameter(lower=0, start=1.0)
        if len(self.y) < len(declared):
            raise InputError(f"{len(self.y)} row(s) cannot determine {len(declared)} parameters.")
        scale = self._check_start(declared)
        if self.has_sigma:
            declared["sigma"] = Parameter(lower=0, start=scale)
        super().__init__(declared, coefficients=[n for n in declared if n in self._mean.names])
        self._log_prior = log_prior and UserFunction("log_prior", log_prior, list(declared), {})

    @property
    def label(self) -> str:
        return self.formula

    @property
    def numeric_columns(self) -> list[Floats]:
        """The response, and the numbers that the mean reads."""
        read = [self._data[name] for name in self._mean_columns]
        return [self.y, *(np.asarray(v, float) for v in read if not isinstance(v, pd.Categorical))]

    @property
    def _mean_columns(self) -> list[str]:
        return [name for name in self.columns if name in self._mean.columns(self.columns)]

    def _columns(self, table: Table, parameters: list[str], own: Sequence[str]) -> list[str]:
        read = [*self._mean.columns(table.names), *self._variance.columns(table.names)]
        for name in parameters:
            if name in table.names:
                raise InputError(f"{name} is both a parameter and a column; rename one.")
            if name not in self._mean.names + self._variance.names:
                raise InputError(
                    f"{name} has a start, but is in neither the mean nor the variance."
                )
            if name in self._response.names:
                raise InputError(f"The response cannot depend on the parameter {name}.")
        for name in read:
            if name not in [*table.names, *parameters, *own] or name in set(own) & set(
                self._mean.names
            ):
                what = "column or parameter (give each parameter a start)"
                raise unknown(what, name, [*table.names, *parameters])
        if self._response.plain_column in read:
            raise InputError(
                f"{self._response.label} is on both sides of the model. For a variance that grows "
                "with the response, use its mean, mu."
            )
        return [name for name in dict.fromkeys(read) if name in table.names]

    def _frame(self, table: Table, columns: list[str], *more: Expression) -> Frame:
        variables = [*more, *(Expression(name, is_column=True) for name in columns)]
        return build_frame(table, variables, {}, self.functions)

    def _check_start(self, declared: Mapping[str, Parameter]) -> float:
        """Gives the root mean square of the standardised residuals there."""
        layout = Layout(declared)
        middle = bounded(np.zeros(len(declared)), layout.lower, layout.upper)[0]
        values = dict(
            zip(declared, np.where(np.isnan(layout.start), middle, layout.start), strict=True)
        )
        mean, variance = self.moments(values)
        for what, found, valid in (("mean", mean, True), ("variance", variance, variance > 0)):
            if not (valid := valid & (np.abs(found) < 1e150)).all():
                raise InputError(
                    f"At the starting values the {what} is {found[valid.argmin()]:g} in row "
                    f"{self.rows[valid.argmin()] + 1}. Change the start or the expression, or drop "
                    "the row."
                )
        return math.sqrt(np.mean((self.y - mean) ** 2 / variance)) or 1.0

    def mean(self, values: Mapping[str, Any], data: NewRows | None = None) -> Any:
        """Each row's; or that of new ``data``, as ``read`` gives them."""
        columns, count = data or (self._data, len(self.y))
        return _each_row("mean", self._mean.at({**columns, **values}, self.functions), count)

    def moments(self, values: Mapping[str, Any], data: NewRows | None = None) -> tuple[Any, Any]:
        """The mean, and the variance too."""
        (columns, count), mean = data or (self._data, len(self.y)), self.mean(values, data)
        known = {**columns, **values} | ({"mu": mean} if self._has_mu else {})
        return mean, _each_row("variance", self._variance.at(known, self.functions), count)

    def read(self, data: Any, with_variance: bool) -> tuple[NewRows, pd.Index, Any]:
        """The complete new rows, the table's labels, and those rows' places."""
        table = Table(data)
        frame = self._frame(table, self.columns if with_variance else self._mean_columns)
        for name, new in (columns := _by_name(frame)).items():
            if isinstance(old := self._data[name], pd.Categorical):
                for level in pd.unique(np.asarray(new)).tolist():
                    if level not in old.categories:
                        raise unknown(f"level of {name}", level, map(str, old.categories))
        return (columns, len(frame.rows)), row_labels(data, table), frame.rows

    def log_density(self, values: Mapping[str, Any]) -> Any:
        mean, variance = self.moments(values)
        return -0.5 * (np.square(self.y - mean) / variance + np.log(variance) + LOG_2PI).sum()

    def log_prior(self, values: Mapping[str, Floats], count: int) -> Floats:
        if not self._log_prior:
            raise InputError("This needs a prior: give NonlinearModel a function as log_prior=.")
        return self._log_prior(values, count)

    def with_response(self, y: ArrayLike) -> Self:
        """The same model of another response, such as a row of what ``simulate`` returns."""
        try:
            values = np.array(y, float)
        except (TypeError, ValueError):
            values = np.zeros(0)
        values = values[self.rows] if values.shape == (self.table_rows,) else values
        if values.shape != self.y.shape or not np.isfinite(values).all():
            raise InputError(f"The new response must be {len(self.y):,} finite numbers, one a row.")
        return self.changed(y=values)

    def __repr__(self) -> str:
        summary = f"NonlinearModel({self.formula!r}, variance {self.variance}, {len(self.y)} rows)"
        return "\n".join([summary, *self.notes])


def _declared(start: Mapping[str, Declaration | float]) -> dict[str, Parameter]:
    if not hasattr(start, "items") or not len(start):
        raise InputError("start must be a dict of starting values, such as {'a': 1, 'b': 0.1}.")
    declared = {}
    for name, given in start.items():
        if isinstance(given, Real) and math.isfinite(given):
            given = Parameter(start=float(given))
        if not isinstance(given, Parameter) or given.shape != ():
            raise InputError(
                f"The start of {name} must be one finite number, or a Parameter such as "
                f"Parameter(lower=0, start=1); not {given!r}."
            )
        declared[name] = given
    return declared


def _by_name(frame: Frame) -> dict[str, Values]:
    return {key.label: value for key, value in frame.values.items() if key.is_column}


def _each_row(what: str, value: Any, count: int) -> Any:
    if isinstance(value, pd.Categorical | str) or np.shape(value) not in ((), (count,)):
        raise InputError(f"The {what} must give one number for each row of the data.")
    return np.broadcast_to(value, (count,))
