"""The result of ``marginal_means``, and its contrasts."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from marglik.errors import InputError, unknown
from marglik.interface.fit_profile import normal_quantile
from marglik.interface.fit_summary import number
from marglik.interface.report import Report, Section
from marglik.models.coding import match
from marglik.prediction.means import AnySource, Cells, cell_means, combine_cells

MAX_CONTRASTS, MAX_COMPARED = 20_000, 5_000
_SCALES = ("response", "link")


@dataclass(frozen=True, repr=False, eq=False)
class MarginalMeans(Report):
    """Population-level means. One that the data cannot estimate is NaN.

    Attributes
    ----------
    table
        ``estimate``, ``se``, ``lower`` and ``upper``; with ``df`` from a fit, ``mcse`` from draws.
    """

    table: pd.DataFrame
    weights: str
    scale: str
    level: float
    _source: AnySource
    _cells: Cells

    @classmethod
    def of(cls, source: AnySource, cells: Cells, weights: str, scale: str, level: float) -> Self:
        normal_quantile(level)
        table = pd.DataFrame(cell_means(source, cells, _checked(scale), level), cells.labels)
        return cls(table, weights, scale, level, source, cells)

    @property
    def labels(self) -> list[str]:
        """Each mean's level, or levels joined by spaces."""
        rows = self.table.index
        return [" ".join(map(str, row)) if rows.nlevels > 1 else str(row) for row in rows]

    def contrasts(
        self,
        weights: Mapping[str, ArrayLike | Mapping[Any, float]] | None = None,
        *,
        reference: Any = None,
        scale: str | None = None,
    ) -> pd.DataFrame:
        """Differences of the means: all pairs, each against a ``reference``, or as named.

        ``weights`` gives each contrast one number a mean, as in ``{"A - rest": [1, -0.5, -0.5]}``.
        A dict or a Series of numbers goes by its labels, and the means that it leaves out get 0.
        A fit adds ``p_value`` and Holm's adjustment ``p_holm``; draws add ``p_positive``.
        """
        labels = self.labels
        if weights is None:
            if len(labels) > MAX_COMPARED:
                raise InputError(
                    f"That is over {MAX_COMPARED:,} means; give the contrasts' weights."
                )
            if reference is None and len(labels) * (len(labels) - 1) > 2 * MAX_CONTRASTS:
                raise InputError(f"That is over {MAX_CONTRASTS:,} pairs; give a reference level.")
            pairs = list(combinations(range(len(labels)), 2)) if reference is None else []
            if reference is not None:
                base = self._place(reference, "reference level")
                pairs = [(j, base) for j in range(len(labels)) if j != base]
            unit = np.eye(len(labels))
            weights = {f"{labels[j]} - {labels[k]}": unit[j] - unit[k] for j, k in pairs}
        try:
            rows = [self._in_order(row) for row in weights.values()]
            matrix = np.array(rows, float).reshape(len(weights), len(labels))
        except InputError:
            raise
        except (AttributeError, TypeError, ValueError):
            matrix = np.zeros((0, 0))
        if not matrix.size or not np.isfinite(matrix).all():
            raise InputError(
                f"Contrasts need two or more means, and weights must be a dict that gives each "
                f"contrast {len(labels)} number(s), one a mean."
            )
        columns = combine_cells(
            self._source, self._cells, matrix, _checked(scale or self.scale), self.level
        )
        return pd.DataFrame(columns, pd.Index(list(weights), name="contrast"))

    def _place(self, level: Any, role: str) -> int:
        shown = " ".join(map(str, level)) if isinstance(level, tuple) else level
        known = self.table.index if self.table.index.nlevels == 1 else self.labels
        if (place := int(match([shown], known)[0])) < 0:
            raise unknown(role, level, self.labels)
        return place

    def _in_order(self, weights: Any) -> Any:
        if not isinstance(weights, Mapping | pd.Series):
            return weights
        ordered = np.zeros(len(self.table))
        for level, weight in weights.items():
            ordered[self._place(level, "level in the contrast")] = weight
        return ordered

    def sections(self) -> list[Section]:
        cells, name = self._cells, " ".join(map(str, self.table.index.names))
        shown = self.table.map(number)
        if np.isinf(self.table.get("df", 0)).any():
            shown = shown.drop(columns="df")
        notes = [f"On the {self.scale} scale, with {100 * self.level:g}% intervals."]
        if cells.averaged:
            notes.append(f"Averaged over {', '.join(cells.averaged)}, with {self.weights} weights.")
        if cells.held:
            notes.append(f"At {', '.join(f'{k} = {v:.5g}' for k, v in cells.held.items())}.")
        if self.table["estimate"].isna().any():
            notes.append("A blank mean cannot be estimated from these data.")
        return [
            shown.set_axis(pd.Index(self.labels, name=name)),
            "\n".join(notes),
        ]


def _checked(scale: str) -> str:
    if scale not in _SCALES:
        raise unknown("scale", scale, _SCALES)
    return scale
