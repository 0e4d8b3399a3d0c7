"""Batches of parameters as columns with the names of ``Fit.parameters``, and back."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np

from marglik.errors import InputError, unknown
from marglik.models.model import Model
from marglik.models.parameters import Parameters
from marglik.models.random_terms import RandomTerm
from marglik.numerics.arrays import Flags, Floats


def _lengths(roots: Floats) -> Floats:
    return np.sqrt(np.einsum("ijk,ijk->ij", roots, roots))


def deviations_of(term: RandomTerm, roots: Floats) -> Floats:
    """(batch, column): the standard deviations of a term's effects."""
    return term.distribution.sds(_lengths(roots))


def correlations_of(roots: Floats) -> Floats:
    """(batch, pair). A correlation beside a zero variance is NaN."""
    lengths, (i, j) = _lengths(roots), np.triu_indices(roots.shape[1], 1)
    unit = roots / np.where(lengths > 0, lengths, np.nan)[:, :, None]
    return np.clip(np.vecdot(unit[:, i], unit[:, j]), -1, 1)


class Naming:
    """The order is the coefficients; each term's deviations and correlations; the dispersion.

    Attributes
    ----------
    sds, correlations
        For each random term, its columns.
    spread
        The columns of the dispersion, or of its formula's coefficients.
    """

    def __init__(self, model: Model, dispersion: str | None = None) -> None:
        self.model, names = model, list(model.coef_names)
        self.coef = slice(0, len(names))
        self.sds: list[slice] = []
        self.correlations: list[slice] = []
        for term in model.random:
            group, first = term.grouping.name, len(names)
            names += [f"sd {group} {name}" for name in term.names]
            names += [f"corr {group} {a},{b}" for a, b in combinations(term.names, 2)]
            self.sds.append(slice(first, first + len(term.names)))
            self.correlations.append(slice(first + len(term.names), len(names)))
        self.spread = slice(len(names), None)
        if model.dispersion is not None:
            names += [f"dispersion {name}" for name in model.dispersion.names]
        elif own := dispersion or model.family.dispersion:
            names.append(f"dispersion {own}" if own in model.coef_names else own)
        self.names = names

    def values(self, parameters: Parameters) -> Floats:
        """(batch, name)."""
        parts = [parameters.coef]
        for term, root in zip(self.model.random, parameters.roots, strict=True):
            parts += [deviations_of(term, root), correlations_of(root)]
        logs = parameters.dispersion
        parts.append(np.exp(np.minimum(logs, 700)) if self.model.dispersion is None else logs)
        return np.concatenate(parts, axis=1)

    def parameters(self, values: Floats) -> Parameters:
        """The inverse. Correlations that no matrix has are moved to the nearest that one has."""
        roots = []
        for t, term in enumerate(self.model.random):
            scales = values[:, self.sds[t]]
            if term.distribution.link:
                scales = np.vectorize(term.distribution.scale, [float])(scales)
            sizes, axes = np.linalg.eigh(self._matrices(values, t))
            unit = axes * np.sqrt(np.maximum(sizes, 0))[:, None]
            roots.append(unit * (scales / np.linalg.norm(unit, axis=2))[:, :, None])
        spread = values[:, self.spread]
        logs = np.log(spread) if self.model.dispersion is None else spread
        return Parameters(values[:, self.coef], logs, (), tuple(roots))

    def consistent(self, values: Floats) -> Flags:
        """Whether the correlations of each row of ``values`` form matrices."""
        terms = range(len(self.sds))
        least = [np.linalg.eigvalsh(self._matrices(values, t))[:, 0] for t in terms]
        return np.asarray(np.min([np.ones(len(values)), *least], axis=0) > -1e-8)

    def _matrices(self, values: Floats, term: int) -> Floats:
        width = self.sds[term].stop - self.sds[term].start
        matrices, (j, k) = np.tile(np.eye(width), (len(values), 1, 1)), np.triu_indices(width, 1)
        matrices[:, j, k] = matrices[:, k, j] = np.nan_to_num(values[:, self.correlations[term]])
        return matrices

    def chosen(self, given: Mapping[str, Any], others: Floats | None) -> Floats:
        """(batch, name) from the user's numbers or columns; the rest are ``others``.

        With no others, only a correlation may be left out, and is then 0.
        """
        if not hasattr(given, "items"):
            raise InputError(
                f"parameters must be a dict by name, such as {{{self.names[0]!r}: 1}}."
            )
        is_correlation = np.zeros(len(self.names), bool)
        for columns in self.correlations:
            is_correlation[columns] = True
        rest = np.where(is_correlation, 0.0, np.nan) if others is None else others
        columns_by_name: dict[str, Any] = dict(zip(self.names, rest, strict=True))
        for name, value in given.items():
            if name not in columns_by_name:
                raise unknown("parameter", name, self.names)
            columns_by_name[name] = value
        try:
            arrays = [np.atleast_1d(np.asarray(v, float)) for v in columns_by_name.values()]
            values = np.array(np.broadcast_arrays(*arrays)).T
        except (TypeError, ValueError):
            values = np.zeros(0)
        if values.ndim != 2 or not len(values):
            raise InputError("Each parameter needs a number, or a column as long as the others.")
        values[:, is_correlation] = np.nan_to_num(values[:, is_correlation], posinf=2, neginf=2)
        valid = np.isfinite(values) & ~(is_correlation & (np.abs(values) > 1))
        for columns in self.sds:
            valid[:, columns] &= values[:, columns] >= 0
        if self.model.dispersion is None:
            valid[:, self.spread] &= values[:, self.spread] > 0
        if bad := [name for name, ok in zip(self.names, valid.all(axis=0), strict=True) if not ok]:
            raise InputError(
                f"Give {'; '.join(bad)} a finite value in parameters. Standard deviations are 0 or "
                "more, correlations lie in [-1, 1], and a dispersion is positive."
            )
        return values
