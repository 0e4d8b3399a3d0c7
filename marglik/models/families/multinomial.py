"""Counts in several categories, by their log odds against the first."""

import re
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy import special

from marglik.errors import InputError, unknown
from marglik.models.columns import Values, as_factor
from marglik.models.families.base import Family, Response, is_count
from marglik.models.families.betabinomial import BetaBinomial
from marglik.models.families.binomial import Logit
from marglik.models.families.whole import WholeFamily
from marglik.numerics.arrays import Floats, Integers

MAX_CATEGORIES = 50


@dataclass(frozen=True, repr=False)
class Multinomial(WholeFamily):
    """``Response.y`` has a column for each category. In ``eta`` the last axis lacks the first."""

    categories: tuple[str, ...] = ()
    #: Whether the response was text, for which a new one gives positions among the categories.
    is_text: bool = False
    name = "multinomial"
    link = "logit"
    unit_variance = 4.0
    bounded = True

    def naming(self, label: str, values: Values) -> Self:
        """The family with the categories of a factor, or of ``cbind``: its columns' names."""
        parts = [text.strip(" `") for text in label.removeprefix("cbind(")[:-1].split(",")]
        if values.ndim == 1:
            if not isinstance(values, pd.Categorical) and (values % 1).any():
                raise InputError(
                    f"The response {label} holds fractions, but the {self.name} family needs "
                    "categories, or counts as in cbind(a, b, c)."
                )
            parts = list(as_factor(values).remove_unused_categories().categories)
        elif len(set(parts)) != values.shape[1]:
            parts = [f"{k + 1}" for k in range(values.shape[1])]
        else:  # Arithmetic in a name would be read as such in a hypothesis.
            is_plain = [re.fullmatch(r"[\w.]+", p) or f"`{p}`" in label for p in parts]
            parts = [part if is_plain[k] else f"{k + 1}" for k, part in enumerate(parts)]
        if not 2 <= len(parts) <= MAX_CATEGORIES:
            raise InputError(
                f"The response {label} has {len(parts):,} categories in the rows used; the "
                f"{self.name} family needs 2 to {MAX_CATEGORIES}."
            )
        return replace(
            self, categories=tuple(map(str, parts)), is_text=isinstance(values, pd.Categorical)
        )

    def read(self, label: str, values: Values, weights: Floats, rows: Integers) -> Response:
        if not self.categories:
            return self.naming(label, values).read(label, values, weights, rows)
        if values.ndim == 1:
            factor, known = as_factor(values), pd.Index(self.categories)
            if self.is_text and not isinstance(values, pd.Categorical):
                known = pd.RangeIndex(len(known)).astype(str)
            codes = known.get_indexer(factor.categories)[factor.codes]
            if (codes < 0).any():
                raise unknown(f"category of {label},", factor[codes.argmin()], self.categories)
            values = np.eye(len(known))[codes]
        counts = np.asarray(values, float)
        if counts.shape[1] != len(self.categories):
            raise InputError(f"{label} needs a count for each of {', '.join(self.categories)}.")
        for column in counts.T:
            self._require(label, column, is_count(column), rows, "whole counts, 0 or more")
        counts = np.rint(counts)
        if not counts.any():
            raise InputError(f"Every count of {label} is 0, so there is nothing to fit.")
        return Response(counts, counts.sum(axis=1), weights)

    def log_likelihood(self, response: Response, eta: Any, log_shape: Any) -> Any:
        """Each row's, with every constant, by code that can be traced."""
        y, trials, columns = response.y, response.trials, list(np.moveaxis(eta, -1, 0))
        ways = special.gammaln(trials + 1) - special.gammaln(y + 1).sum(axis=1)
        log_total = np.log1p(sum(map(np.exp, columns[1:]), np.exp(columns[0])))
        total = sum((c * n for c, n in zip(columns, y.T[1:], strict=True)), ways)
        total = total - trials * log_total
        if self.dispersion is None:
            return total
        for column, count in zip([0.0, *columns], y.T, strict=True):
            total = total + _log_excess(count, np.exp(log_shape + column - log_total))
        return total - _log_excess(trials, np.exp(log_shape))

    def mean(self, eta: Floats) -> Floats:
        return special.softmax(_with_first(eta), axis=-1)

    def split(self, eta: Floats, log_shape: Any, k: int) -> tuple[Family, Floats, Floats]:
        """The law of category k's count given those before it: family, logit and log shape."""
        logs = _with_first(eta)
        later = np.logaddexp.reduce(logs[..., k + 1 :], axis=-1)
        left = np.logaddexp(later, logs[..., k]) - np.logaddexp.reduce(logs, axis=-1)
        law = Logit() if self.dispersion is None else BetaBinomial()
        return law, logs[..., k] - later, log_shape + left

    def counts(self, eta: Floats, trials: Floats, log_shape: Any, rng: Generator) -> Floats:
        """A draw for each row of ``eta``."""
        left, drawn = np.broadcast_to(trials, eta.shape[:-1]), []
        for k in range(eta.shape[-1]):
            law, logit, log_own = self.split(eta, log_shape, k)
            drawn.append(law.draw(logit, left, log_own, rng))
            left = left - drawn[-1]
        return np.stack([*drawn, left], axis=-1)

    def __repr__(self) -> str:
        return f"{self.name} (log odds against {self.categories[0]})"


class DirichletMultinomial(Multinomial):
    """Each row's chances are Dirichlet, with parameters that sum to the shape."""

    name = "dirichlet_multinomial"
    dispersion = "shape"

    def read(self, label: str, values: Values, weights: Floats, rows: Integers) -> Response:
        response = super().read(label, values, weights, rows)
        if response.trials.max() < 2:
            raise InputError(
                f"The response {label} has one trial a row, which cannot show overdispersion. "
                "Give counts as in cbind(a, b, c), or choose the multinomial family."
            )
        return response


def _with_first(eta: Floats) -> Floats:
    return np.concatenate([np.zeros((*eta.shape[:-1], 1)), eta], axis=-1)


def _log_excess(count: Floats, a: Any) -> Any:
    """Σ log(1 + j / a) over j < count. Stirling's series keeps the digits as a grows."""

    def rest(x: Any) -> Any:
        square = 1 / (x * x)
        return (1 / 12 - square * (1 / 360 - square / 1260)) / x

    large, a = np.maximum(a, 29.0), a + 1e-60  # Powers of it divide in the derivatives.
    series = (large + count - 0.5) * np.log1p(count / large) - count
    direct = special.gammaln(a + count) - special.gammaln(a) - count * np.log(a)
    return np.where(a > 30, series + rest(large + count) - rest(large), direct)
