"""Batches of a model's parameters in the user's terms, and each row's log likelihood at them."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from marglik.models.families import Rows
from marglik.models.model import Model
from marglik.numerics.arrays import Floats
from marglik.numerics.jit import jit


class Parameters(NamedTuple):
    """Every array has the batch as its first axis.

    Attributes
    ----------
    dispersion
        The coefficients of the log dispersion: none, the log of sigma or shape, or a formula's.
    effects, roots
        For each random term: its (level, column) effects, and a square root of their covariance.
        For conjugate effects that is their scale.
    """

    coef: Floats
    dispersion: Floats
    effects: tuple[Floats, ...] = ()
    roots: tuple[Floats, ...] = ()

    def take(self, at: Any) -> "Parameters":
        """Part of the batch."""
        effects, roots = (tuple(each[at] for each in part) for part in self[2:])
        return Parameters(self.coef[at], self.dispersion[at], effects, roots)


def fixed_part(rows: Model, parameters: Parameters) -> Floats:
    """η without the effects, as (batch, row)."""
    return parameters.coef @ rows.design.matrix.T + rows.design.offset


def conditional(rows: Model, parameters: Parameters) -> Floats:
    """With each row's effects; those of a new level are 0."""
    eta = fixed_part(rows, parameters)
    for term, effects in zip(rows.random, parameters.effects, strict=True):
        codes = term.grouping.codes
        for j, column in enumerate(term.design.matrix.T):
            known = column * (codes < effects.shape[1])
            # Not take, which would first copy every level's effects.
            eta = eta + effects[:, codes.clip(0, effects.shape[1] - 1), j] * known
    return eta


def predictors(model: Model, parameters: Parameters) -> tuple[Floats, Floats]:
    """η and the log dispersion, each as (batch, row)."""
    return conditional(model, parameters), log_dispersions(model, parameters)


def log_dispersions(model: Model, parameters: Parameters) -> Floats:
    """The log dispersion, as (batch, row); 0 in a family that has none."""
    if model.dispersion is None:
        return np.repeat(parameters.dispersion.sum(axis=1, keepdims=True), len(model.rows), 1)
    return parameters.dispersion @ model.dispersion.matrix.T + model.dispersion.offset


@cache
def _pointwise_loop(row_term: Any, shape_term: Any) -> Any:
    def loop(eta: Floats, log_dispersion: Floats, rows: Rows, shapes: Rows, out: Floats) -> None:
        for point in range(len(out)):
            dispersion = log_dispersion[point]
            for i, row in enumerate(rows.source):
                term = row_term(eta[point, row], rows.y[i], rows.trials[i], dispersion[row])[0]
                out[point, row] += rows.weights[i] * term
            for i, row in enumerate(shapes.source):
                term = shape_term(shapes.y[i], shapes.trials[i], dispersion[row])[0]
                out[point, row] += shapes.weights[i] * term

    return jit(loop)


class Pointwise:
    """Each data row's log likelihood given the effects, with every constant."""

    def __init__(self, model: Model) -> None:
        family, response = model.family, model.response
        self._loop = _pointwise_loop(family.row_term, family.shape_term)
        self._rows, self._shapes = (
            Rows._make(map(np.array, part))  # Numba compiles anew for each memory layout.
            for part in (family.rows(response), family.shape_rows(response))
        )
        self._constants = family.data_term(response)
        #: The number of parameter vectors whose rows fit the cache together.
        self.batch = max(1, 2**17 // len(model.rows))

    def __call__(self, eta: Floats, log_dispersion: Floats) -> Floats:
        out = np.tile(self._constants, (len(eta), 1))
        self._loop(eta, log_dispersion, self._rows, self._shapes, out)
        return out
