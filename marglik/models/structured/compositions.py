"""Multinomial and Dirichlet-multinomial models on the general engine.

The design and the random terms are made long: a row for each row and category but the first, and
a column such as ``b:x`` for each category and column. One predictor then holds all the log odds.
"""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.random import Generator

from marglik.errors import InputError
from marglik.models.design import MAX_CELLS, Design
from marglik.models.families import Logit, Response
from marglik.models.families.betabinomial import BetaBinomial
from marglik.models.families.multinomial import Multinomial
from marglik.models.formula import Formula
from marglik.models.frame import Frame
from marglik.models.model import Model
from marglik.models.prior_resolution import LATENT_VARIANCES, LEVEL_SD
from marglik.models.random_terms import MAX_EFFECTS_A_ROW, RandomTerm
from marglik.models.structured.formula_latent import FormulaLatent
from marglik.models.structured.outcome import Given
from marglik.models.structured.whole import WholeOutcome
from marglik.numerics.arrays import Floats


class Composition(WholeOutcome):
    """``short`` is the model as it was before it was made long; it codes new rows."""

    short: Model
    family: Multinomial

    def __init__(self, formula: Formula) -> None:
        self.formula = formula

    @property
    def width(self) -> int:
        """The number of log odds in a row."""
        return len(self.family.categories) - 1

    def reshape(self, model: Model, frame: Frame) -> None:
        if model.effect_spreads or any(term.distribution.link for term in model.random):
            raise InputError(
                f"The {model.family.name} family takes neither beta effects nor random_dispersion."
            )
        assert isinstance(model.family, Multinomial)
        response = self.formula.response
        values = frame.values[response]
        self.family = model.family = model.family.naming(response.label, values)
        for name, total in zip(self.family.categories, model.response.y.sum(axis=0), strict=True):
            if not total:
                raise InputError(f"Every count of {name} is 0; leave it out of {response.label}.")
        columns = self.width * sum(len(term.names) for term in model.random)
        if columns > MAX_EFFECTS_A_ROW or np.size(model.design.matrix) * self.width**2 > MAX_CELLS:
            raise InputError(
                f"{self.width + 1} categories are too many for this formula: the limits are "
                f"{MAX_EFFECTS_A_ROW} random columns and {MAX_CELLS:,} cells. Pool some."
            )
        self.short = copy.copy(model)
        model.design = self._long_design(model.design)
        model.random = tuple(part for term in model.random for part in self._long_terms(term))

    def _long_design(self, design: Design) -> Design:
        eye, others = np.eye(self.width), self.family.categories[1:]
        matrix = np.einsum("ij,kl->iklj", np.asarray(design.matrix), eye)
        names = tuple(f"{category}:{name}" for category in others for name in design.names)
        return Design(
            matrix.reshape(len(matrix) * self.width, len(names)),
            np.repeat(design.offset, self.width),
            names,
            design.terms * self.width,
            np.zeros(len(names)),
            np.kron(eye, design.moments).astype(float),
        )

    def _long_terms(self, term: RandomTerm) -> list[RandomTerm]:
        """``|`` correlates the categories' effects too; ``||`` does not."""
        design = self._long_design(term.design)
        grouping = replace(term.grouping, codes=np.repeat(term.grouping.codes, self.width))
        is_joint = term.bar is not None and term.bar.correlated and not term.is_structured
        parts = [design] if is_joint else [design.select([j]) for j in range(len(design.names))]
        return [replace(term, grouping=grouping, design=part) for part in parts]

    def lengthened(self, rows: Model, model: Model) -> Model:
        """New rows of ``short`` with the long columns of ``model``, which may have lost some."""

        def like(design: Design, own: Design) -> Design:
            return design.select([design.names.index(name) for name in own.names])

        other, design = copy.copy(rows), self._long_design(rows.design)
        pinned = np.array([model.coding.pinned.get(name, 0.0) for name in design.names])
        other.design = replace(
            like(design, model.design), offset=design.offset + design.matrix @ pinned
        )
        terms = {
            (part.grouping.name, name): part
            for term in rows.random
            for part in self._long_terms(term)
            for name in part.names
        }
        found = [terms[own.grouping.name, own.names[0]] for own in model.random]
        pairs = zip(found, model.random, strict=True)
        other.random = tuple(replace(t, design=like(t.design, own.design)) for t, own in pairs)
        return other

    def rough(self, model: Model, index: int) -> Floats:
        totals = model.response.weights @ model.response.y + 0.5
        return np.tile(np.log(totals[1:] / totals[0]), len(model.rows))

    def log_density(self, given: Given) -> Any:
        return self._rows(given).sum()

    def splits(self) -> bool:
        return True

    def weighted_log_density(self, given: Given, weights: Any) -> Any:
        return (self._rows(given) * weights[:: self.width]).sum()

    def _rows(self, given: Given) -> Any:
        response, eta = given.rows.response, given.etas[0].reshape(-1, self.width)
        terms = self.family.log_likelihood(response, eta, given.log_dispersion)
        return terms * response.weights

    def draw(self, given: Given, rng: Generator, latent: FormulaLatent | None) -> Floats:
        eta = given.etas[0].reshape(-1, self.width).clip(-600, 600)
        return self.family.counts(eta, given.rows.response.trials, given.log_dispersion, rng)

    def shares(self, model: Model) -> Floats:
        return np.repeat(super().shares(model), self.width)

    def twin(self, twin: Model) -> Model:
        """Its moments are those of the log odds of all pairs of categories.

        Default priors on the coefficients then do not depend on which category is first, and
        for two categories are the binomial ones. The level counts less, so that its prior is wide.
        """
        short, width = self.short.design, self.width
        pairs = np.linalg.cholesky(2 * (np.eye(width) - 1 / (width + 1))).T
        full = self._long_design(short).names
        level, constant = short.mean, short.constant_direction()
        if constant is not None:
            held = {name for name, c in zip(full, np.tile(constant, width), strict=True) if c}
            is_shared = any(held & set(a.names) and set(a.names) - held for a in twin.assignments)
            level = level * LATENT_VARIANCES["logit"] ** 0.5 / LEVEL_SD
            level = level if is_shared else level * (constant != 0)
        spread: Any = np.kron(pairs, np.vstack([level, short.spread]))
        twin.design = replace(twin.design, spread=spread[:, list(map(full.index, twin.coef_names))])
        twin.family = Logit() if self.family.dispersion is None else BetaBinomial()
        trials, weights = (np.repeat(own, width) for own in twin.response[1:3])
        twin.response = Response(twin.response.y[:, 1:].ravel(), trials, weights / width)
        return twin
