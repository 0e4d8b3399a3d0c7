"""The maxima of a regression-scale likelihood. Under Student's t, outliers can make several."""

import math
from functools import cached_property

import numpy as np

from marglik.errors import InputError
from marglik.likelihood.higher.ascent import Summits, ascend
from marglik.likelihood.higher.rows import VALUE
from marglik.likelihood.higher.surface import LinearSurface
from marglik.models.exact_fits import elemental_fits
from marglik.numerics.arrays import Floats

_CLIMBED, _RIVALS = 16, 8
# With more rows a parameter than this, holding one makes no new maximum.
_FEW_ROWS = 100
# Multiplications, by counts, for one step of all the searches.
_WORK = 2e7


class RobustSurface(LinearSurface):
    """Least squares may start on the wrong hill, so searches also start from elemental fits."""

    @cached_property
    def _wanted(self) -> Floats:
        return self.response.y - self.model.design.offset

    @cached_property
    def _elemental(self) -> tuple[Floats, Floats]:
        return elemental_fits(self.x.T, self._wanted)

    def _with_scales(self, coef: Floats, scales: Floats) -> Floats:
        shares = self.response.weights / self.response.weights.sum()
        logs = np.log(scales + 1e-300)[:, None] - self.log_offset
        return np.hstack([coef, logs * shares @ self.d.T])

    @cached_property
    def _starts(self) -> Floats:
        """Least squares, then the most likely elemental fits."""
        shares = self.response.weights / self.response.weights.sum()
        coef = self.x @ (shares * self._wanted)
        rest = np.abs(self._wanted - coef @ self.x)
        # The wall of the extreme-value law must not overflow.
        scale = max(math.sqrt(shares @ rest**2), rest.max() / 20)
        first = self._with_scales(coef[None], np.array([scale]))
        if not self.family.has_many_modes or self._is_unimodal:
            return first
        fits, sizes = self._elemental
        count = int(np.clip(_WORK / (len(rest) * (self.size**2 + 30)), 1, _CLIMBED))
        chosen, ordered = [], np.sort(sizes)
        # A maximum at a small σ hugs a few rows, and a search from a large one passes it by.
        for share in (0.1, 0.5)[not len(self.d) :]:
            rank = min(len(self.x) + int(share * (len(rest) - len(self.x))), len(rest) - 1)
            starts = self._with_scales(fits, share * 2 * ordered[:, rank] + 1e-9 * scale)
            at = self.predictors(starts)
            values = self.rows(at.eta, at.logs, bends=False)[VALUE].sum(axis=1)
            chosen.append(starts[np.unique(-values, return_index=True)[1][:count]])
        return np.vstack([first, *chosen[::-1]])

    @cached_property
    def _is_unimodal(self) -> bool:
        """So is one sample's, on a degree of freedom or more, without ties."""
        is_plain = len(self.x) == 1 and self.model.dispersion is None and not np.ptp(self.x)
        is_untied = len(np.unique(self._wanted)) == len(self._wanted) > 2
        return (
            is_plain
            and is_untied
            and self.family.tail_power >= 2
            and not np.ptp(self.response.weights)
        )

    def require_maximum(self) -> None:
        """Refuse data on which the likelihood does not fall as σ goes to 0."""
        if not (self.family.has_many_modes and len(self.d)) or self._is_unimodal:
            return
        weights, model = self.response.weights, self.model
        exact = ((self._elemental[1] == 0) @ weights).max()
        if (weights.sum() - exact) * self.family.tail_power <= weights.sum():
            raise InputError(
                f"The model can fit {exact:g} of the {weights.sum():g} values of "
                f"{model.response_name} exactly. With {self.family.name} errors the likelihood "
                "then does not fall as sigma goes to 0. Use fewer terms or more degrees of "
                "freedom, or hold sigma with dispersion=."
            )

    @cached_property
    def maxima(self) -> Summits:
        """The distinct local maxima, the highest first."""
        found = ascend(self, self._starts, np.eye(self.size))
        order = np.argsort(1e9 * ~found.converged - found.value, kind="stable")
        kept = [order[0]]
        for j in order[1:]:
            gaps = found.thetas[kept] - found.thetas[j]
            if found.converged[j] and (gaps @ found.information[j] * gaps).sum(axis=1).min() > 1e-4:
                kept.append(j)
        return found.take(np.array(kept))

    @property
    def runner_up(self) -> float:
        values = np.zeros(0) if self._is_unimodal else self.maxima.value
        return values[0] - values[1] if len(values) > 1 else math.inf

    def rivals(self, free: Floats) -> Floats:
        least = 1e-9 * np.abs(self.reach(self._starts[:1])).min()
        if np.abs(free[self.coef]).max(initial=0.0) < least:
            return super().rivals(free)  # With the coefficients held there is one maximum.
        is_small = len(self._wanted) <= _FEW_ROWS * self.size
        if self._is_unimodal and is_small:  # At a small sigma, each cluster of rows has its own.
            places = np.quantile(self._wanted, np.linspace(0.1, 0.9, 5)) / self.x[0, 0]
            return np.column_stack([places, np.full(5, self.maxima.thetas[0, 1])])
        return np.vstack([self.maxima.thetas[1:4], self._starts[: is_small * _RIVALS]])[:_RIVALS]
