"""Which responses of a table are missing or censored."""

import math
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from marglik.errors import InputError, unknown
from marglik.models.columns import Table
from marglik.models.expressions import Expression
from marglik.numerics.arrays import Flags, Floats

if TYPE_CHECKING:
    from marglik.models.model import Model

_SIDES = {"left": -1, "-1": -1, "none": 0, "0": 0, "false": 0, "right": 1, "1": 1, "true": 1}


class _Filled(Table):
    """A table with one column replaced."""

    def __init__(self, table: Table, name: str, column: pd.Series) -> None:
        vars(self).update(vars(table))
        self._replaced = {name: column}

    def __getitem__(self, name: str) -> pd.Series:
        return self._replaced[name] if name in self._replaced else super().__getitem__(name)


class Gaps:
    """A model's arguments about them, checked.

    Attributes
    ----------
    filled
        The table with a stand-in for each missing response that is kept; no result reads it.
    """

    table: Table
    filled: Table
    censored: Any
    odds: float
    imputes: bool
    absent: Flags

    def __init__(
        self, table: Table, response: Expression, censored: Any, missing: str, odds: float
    ) -> None:
        if missing not in ("drop", "impute"):
            raise unknown("way with missing responses,", missing, ("drop", "impute"))
        if isinstance(odds, bool) or not isinstance(odds, Real) or not math.isfinite(odds):
            raise InputError(f"missing_odds must be a number, not {odds!r}.")
        if odds and (missing == "drop" or censored is not None):
            raise InputError("missing_odds needs missing='impute', and no censoring.")
        self.table = self.filled = table
        self.censored, self.odds, self.imputes = censored, float(odds), missing == "impute"
        self.absent = np.zeros(len(table), bool)
        if self.imputes:
            if len(names := list(response.columns(table.names))) != 1:
                raise InputError(f"To impute {response.label}, make it one column of the data.")
            column = table[names[0]]
            self.absent = np.asarray(column.isna())
            if self.absent.any() and not self.absent.all():
                middle = column[~self.absent].sort_values().iloc[(~self.absent).sum() // 2]
                self.filled = _Filled(table, names[0], column.fillna(middle))

    def attach(self, model: "Model") -> None:
        """Give the model its outcome, if any response may be incomplete."""
        if self.censored is None and not self.imputes:
            return
        from marglik.models.structured.incomplete import Incomplete

        if model.outcome is not None or any(t.role == "residual" for t in model.side_terms):
            raise InputError(
                "censored and missing='impute' are for rows that are independent given the "
                "effects, with one response each. For a series, use the latent term ar1(time | g)."
            )
        limits = np.tile([[-math.inf], [math.inf]], len(self.table))
        if isinstance(self.censored, str):
            sides, column = self._sides(model), {self.censored: self.table[self.censored].copy()}
            model.coding = replace(model.coding, columns={**model.coding.columns, **column})
            for limit, side in zip(limits, (-1, 1), strict=True):
                limit[model.rows[sides == side]] = model.response.y[sides == side]
        elif self.censored is not None:
            limits[:] = _limits(self.censored)[:, None]
        model.outcome = outcome = Incomplete(self.absent, limits, self.odds)
        model.notes += outcome.checked(model)

    def _sides(self, model: "Model") -> Floats:
        given = self.table[self.censored].iloc[model.rows]
        words = given.astype(str).str.strip().str.lower().str.removesuffix(".0")
        sides = np.where(self.absent[model.rows], 0.0, words.map(_SIDES).to_numpy(float))
        if (bad := np.isnan(sides)).any():
            first = bad.argmax()
            raise InputError(
                f"{self.censored} is {given.iloc[first]} in row {model.rows[first] + 1}. "
                "It must say how each response is censored: left, none or right (or -1, 0 or 1)."
            )
        return sides


def _limits(given: Any) -> Floats:
    try:
        lower, upper = given
        limits = np.array(
            [-math.inf if lower is None else lower, math.inf if upper is None else upper], float
        )
        if limits[0] < limits[1]:
            return limits
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"censored must be a column's name, or (lower, upper) such as (0, None); not {given!r}."
    )
