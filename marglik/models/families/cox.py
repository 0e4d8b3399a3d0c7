"""Right-censored times with proportional hazards and a baseline of any shape."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from marglik.errors import InputError, unknown
from marglik.models.columns import Values
from marglik.models.families.base import Response
from marglik.models.families.whole import WholeFamily
from marglik.numerics.arrays import Floats, Integers

TIES = ("breslow", "efron")
# Times that differ by less, relative to their size, differ by rounding alone.
_SAME_TIME = 1e-11


@dataclass(frozen=True, repr=False)
class Cox(WholeFamily):
    """``Response.y`` holds each row's start (-inf if it has none), stop, and status as 0 or 1."""

    ties: str = "breslow"
    name = "cox"
    link = "log"

    def __post_init__(self) -> None:
        if self.ties not in TIES:
            raise unknown("ties", self.ties, TIES)

    def read(self, label: str, values: Values, weights: Floats, rows: Integers) -> Response:
        if isinstance(values, pd.Categorical) or values.shape[1:] not in ((2,), (3,)):
            raise InputError(
                f"The cox family needs the response Surv(time, status) or Surv(start, stop, "
                f"status), not {label}."
            )
        times, status, note = _merged(values[:, :-1]), values[:, -1], ""
        if status.max() == 2 and status.min() >= 1:
            status, note = status - 1, f"In {label}, a status of 2 is an event and 1 is censored."
        need = "a status of 1 for an event and 0 if censored; write, say, Surv(time, status == 2)"
        self._require(label, values[:, -1], (status == 0) | (status == 1), rows, need)
        start = times[:, 0] if times.shape[1] == 2 else np.full(len(rows), -np.inf)
        self._require(label, times[:, -1], times[:, -1] > start, rows, "a stop after the start")
        if not status.any():
            raise InputError(f"{label} has no event in the rows used, so there is nothing to fit.")
        y = np.column_stack([start, times[:, -1], status])
        return Response(y, np.ones(len(rows)), weights, note)

    def __repr__(self) -> str:
        return f"cox ({self.ties.capitalize()}'s ties)"


def _merged(times: Any) -> Floats:
    distinct, which = np.unique(times, return_inverse=True)
    is_new = np.diff(distinct, prepend=-np.inf) > _SAME_TIME * np.abs(distinct)
    return distinct[is_new][is_new.cumsum() - 1][which].reshape(times.shape)
