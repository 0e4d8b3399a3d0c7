"""The four kinds of prediction, on the link scale, for a batch of parameters: (batch, row)."""

from collections.abc import Iterator

import numpy as np

from marglik.errors import InputError
from marglik.models.model import Model
from marglik.models.parameters import Parameters, conditional, fixed_part, log_dispersions
from marglik.numerics.arrays import Floats, Integers
from marglik.prediction.spread import Spread, averaged

KINDS = ("conditional", "population", "marginal", "observed")
MAX_OBSERVED_CELLS = 5_000_000_000
_CELLS = 2**20


def row_dispersions(rows: Model, parameters: Parameters) -> Floats:
    """The log dispersion of one response in each row."""
    logs = log_dispersions(rows, parameters)
    return logs if rows.family.weights_count else logs - 0.5 * np.log(rows.response.weights)


def unknown_effects(
    rows: Model, parameters: Parameters, everything: bool, as_noise: bool = True
) -> Spread:
    """The sum of the effects of new levels, or of ``everything``.

    An effect for each observation is part of the response's noise, and counts only ``as_noise``.
    """
    variance, conjugate = np.zeros((len(parameters.coef), len(rows.rows))), []
    for term, root in zip(rows.random, parameters.roots, strict=True):
        is_new = everything | (term.grouping.codes >= len(term.grouping))
        if not is_new.any() or (term.bar is None and not as_noise):
            continue
        if term.distribution.link:
            conjugate.append((term.distribution, np.abs(root[:, 0]) * is_new))
        else:
            variance += np.square(term.design.matrix @ root).sum(axis=2) * is_new
    return Spread(variance, tuple(conjugate))


class Kind:
    """One of ``KINDS`` for a model.

    Attributes
    ----------
    levels
        For ``"observed"``: each term's level in each combination of groups that the data have.
    """

    def __init__(self, name: str, model: Model) -> None:
        self.name = name if model.terms else "population"
        self.levels: Integers = np.zeros((0, 1), np.int64)
        if self.name == "observed" and model.random:
            self.levels = np.unique([term.grouping.codes for term in model.random], axis=1)
        has_slopes = any(term.design.spread.any() for term in model.random)
        #: Whether each group has the same share in the average of every row.
        self.is_uniform = model.family.link == "identity" or (
            model.family.link == "log" and not has_slopes
        )

    @property
    def of_new_group(self) -> bool:
        """Whether a future response would come from a group of which nothing is known."""
        return self.name in ("marginal", "observed")

    def check_size(self, rows: int, batch: int) -> None:
        """Refuse an average that would take too long."""
        cells = rows * batch * self.levels.shape[1]
        if self.name == "observed" and not self.is_uniform and cells > MAX_OBSERVED_CELLS:
            raise InputError(
                f"Averaging these rows over {self.levels.shape[1]:,} groups takes {cells:,} terms; "
                f"the limit is {MAX_OBSERVED_CELLS:,}. Use kind='marginal', or fewer rows."
            )

    def __call__(self, rows: Model, parameters: Parameters) -> Floats:
        if self.name == "conditional":
            return conditional(rows, parameters)
        eta = fixed_part(rows, parameters)
        if self.name == "marginal":
            return averaged(rows.family, eta, unknown_effects(rows, parameters, True))
        if self.name == "observed" and self.is_uniform:
            effects = self.effects(parameters)
            if rows.family.link == "identity":
                return eta + effects.mean(axis=2) @ slopes(rows).T
            return eta + np.log(np.exp(slopes(rows)[0] @ effects).mean(axis=1))[:, None]
        if self.name == "observed":
            for at, each in self.by_group(rows, parameters, eta):
                found = rows.family.predictor(rows.family.mean(each).mean(axis=2))
                eta[:, at] = np.where(np.isfinite(found), found, each.min(axis=2))
        return eta

    def effects(self, parameters: Parameters) -> Floats:
        """(batch, column, combination of groups)."""
        pairs = zip(parameters.effects, self.levels, strict=True)
        return np.concatenate([effects[:, levels].mT for effects, levels in pairs], axis=1)

    def by_group(
        self, rows: Model, parameters: Parameters, eta: Floats
    ) -> Iterator[tuple[slice, Floats]]:
        """Blocks of rows, each with its predictor in every group: (batch, row, combination)."""
        effects, columns = self.effects(parameters), slopes(rows)
        size = max(_CELLS // (len(eta) * effects.shape[2]), 1)
        for start in range(0, len(columns), size):
            at = slice(start, start + size)
            yield at, eta[:, at, None] + columns[at] @ effects


def slopes(rows: Model) -> Floats:
    """(row, column): what the effects of all terms multiply."""
    return np.hstack([term.design.matrix for term in rows.random])
