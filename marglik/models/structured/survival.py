"""Cox's model, with or without frailties, on the general engine."""

import copy
import re
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy import sparse

from marglik.errors import InputError
from marglik.models.baseline import Baseline, censoring_times
from marglik.models.cox_joint import CoxJoint
from marglik.models.design import Design, aliased_note
from marglik.models.effects import StudentEffects
from marglik.models.expressions import Expression
from marglik.models.families.cox import Cox
from marglik.models.formula import INTERCEPT, Formula
from marglik.models.frame import Frame
from marglik.models.joint import Joint
from marglik.models.latent import Values
from marglik.models.model import Model
from marglik.models.random_terms import Grouping
from marglik.models.risk_sets import Hazards, RiskSets
from marglik.models.structured.formula_latent import FormulaLatent
from marglik.models.structured.outcome import Given, Outcome
from marglik.models.structured.terms import Effects
from marglik.models.structured.whole import WholeOutcome
from marglik.models.traced_joint import TracedJoint
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.tracing import functions
from marglik.numerics.tracing.arrays import traced


class Survival(WholeOutcome):
    """``strata`` has each row's, as a code among ``levels``; ``variables`` has their term."""

    needs_linear = True
    strata: Integers
    levels: pd.Index
    #: Whether these rows are simulated from draws of the frailties, and not from their modes.
    is_drawn = False

    def __init__(self, formula: Formula, ties: str | None) -> None:
        self.family = Cox("breslow" if ties is None else str(ties).lower())
        for variable in formula.variables[1:]:
            if not variable.is_column and re.match(r"(frailty[.\w]*|cluster)\(", variable.label):
                raise InputError(f"Write {variable.label} as a random effect, such as (1 | id).")
        own = [term for term in formula.terms if len(term) == 1 and _is_strata(term[0])]
        if len(own) > 1:
            raise InputError("Write all the strata in one term, as in strata(a, b).")
        self.variables = own[0] if own else ()
        # Factors are coded as beside an intercept, whose place the baseline then takes.
        others = (term for term in formula.terms if term and term not in own)
        self.formula = replace(formula, terms=((), *others))

    def reshape(self, model: Model, frame: Frame) -> None:
        if model.effect_spreads or any(
            isinstance(term.distribution, StudentEffects) for term in model.random
        ):
            raise InputError(
                "Frailties are log-normal or gamma, of one variance: the cox family takes neither "
                "Student-t effects nor random_dispersion."
            )
        model.family, self.strata = self.family, np.zeros(len(model.rows), int)
        self.levels = pd.Index([""])
        for variable in self.variables:
            factor: Any = frame.values[variable]
            self.strata, self.levels = factor.codes.astype(int), factor.categories
        by_stratum = Grouping("", self.strata, (self.levels.to_numpy(),))
        for term in model.random:
            if INTERCEPT in term.names and by_stratum.within(term.grouping):
                raise InputError(
                    f"Each stratum lies within one level of {term.grouping.name}, so its baseline "
                    "absorbs that frailty. Remove one or the other."
                )
        design, sets = model.design, self.risk_sets(model)
        weights = sets.weights * (sets.leave > sets.enter)
        members = sparse.csr_array((weights, (self.strata, np.arange(len(weights)))))
        matrix, totals = np.asarray(design.matrix), members.sum(axis=1)[:, None]
        within = matrix - (members @ matrix / np.where(totals, totals, 1.0))[self.strata]
        coded = within, list(design.names), list(design.terms)
        # With its mean left in, a column's rounding is not taken for variation.
        measured = replace(Design.measure(coded, design.offset, weights), mean=design.mean)
        lost = [j for j in measured.aliased if j]
        if lost:
            names = [design.names[j] for j in lost]
            model.notes += (aliased_note(names).replace("earlier", "the baseline or earlier"),)
        kept = [j for j in range(1, len(design.names)) if j not in lost]
        model.design = replace(measured, matrix=matrix, mean=0 * design.mean).select(kept)
        absorbed = dict.fromkeys([INTERCEPT, *(design.names[j] for j in lost)], 0.0)
        model.coding = replace(model.coding, pinned=absorbed)

    def risk_sets(self, model: Model) -> RiskSets:
        """Those of a model's response."""
        (start, stop, status), weights = model.response.y.T, model.response.weights
        return RiskSets.of(start, stop, status, weights, self.strata, self.family.ties == "efron")

    def measured(self, design: Design) -> Design:
        """With the constant that the baseline absorbs."""
        matrix = np.column_stack([np.ones(len(design.offset)), design.matrix])
        names, terms = (INTERCEPT, *design.names), (INTERCEPT, *design.terms)
        return super().measured(replace(design, matrix=matrix, names=names, terms=terms))

    def comparable(self, model: Model) -> Model:
        other = copy.copy(model)
        other.design = self.measured(model.design)
        return other

    def require_alike(self, other: Outcome | None) -> None:
        if isinstance(other, Survival) and not (
            other.family == self.family
            and np.array_equal(pd.factorize(other.strata)[0], pd.factorize(self.strata)[0])
        ):
            raise InputError(
                "Partial likelihoods with different strata or ties are of different data, and do "
                "not compare. Give the models the same."
            )

    def latent(self, model: Model) -> "SurvivalLatent":
        return SurvivalLatent(model)

    def rough(self, model: Model, index: int) -> Floats:
        return model.design.offset

    def log_density(self, given: Given) -> Any:
        eta = given.etas[0][:, None]
        return float(Hazards(self.risk_sets(given.rows), eta).value[0])


class SurvivalLatent(FormulaLatent):
    """The coefficients are at the joint mode of h, as in coxme and frailtyHL's HL(0, ·)."""

    outcome: Survival

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.profiled = self.coefficients

    @cached_property
    def joint(self) -> Joint:
        values = self.unpacked(functions.point(self.size))[0]
        matrix, offset = traced(self.given(values).etas[0]).affine
        matrix = sparse.csr_array((len(offset), self.size)) if matrix is None else matrix
        effects = TracedJoint(traced(self.effects_log_density(values)), self.size)
        return CoxJoint(self.outcome.risk_sets(self.model), matrix, offset, effects)

    def baseline(
        self, values: Values, rng: Generator | None = None, averaged: bool = False
    ) -> Baseline:
        """Breslow's estimate at these values; with ``rng``, a draw of it given the data.

        At the modes of log-normal frailties it is too high, since E exp(v) is larger than
        exp(E v). Then each risk must be ``averaged`` over its error.
        """
        joint: Any = self.joint
        eta = self.given(values).etas[0]
        hazards = Hazards(joint.sets, eta[:, None])
        normal = [effects for effects in self.effects if not effects.term.distribution.link]
        if averaged and normal:
            variances = sum(_variances(e, values, hazards.expected[:, 0]) for e in normal)
            hazards = Hazards(joint.sets, (eta + variances / 2)[:, None])
        return Baseline(hazards, self.outcome.strata, self.model.response.y[:, 1], rng)

    def simulated(
        self, values: Values, rng: Generator, rows: Model | None = None, held: bool = False
    ) -> Floats:
        """The columns of ``Surv``. New ``rows`` are followed from the start.

        The model's own keep their entries and their censoring times, which are drawn where an
        event hid them (Davison and Hinkley 1997, algorithm 3.1).
        """
        start, known, status = self.model.response.y.T
        eta = self.given(values, rows, partial(Effects.drawn, rng=rng, held=held)).etas[0]
        if rows is not None and rows.response.y.ndim == 1:
            start = known = np.full(len(eta), -np.inf)
            status = np.ones(len(eta))
        own = outcome_of(rows or self.model)
        baseline, strata = self.baseline(values, None, not own.is_drawn), own.strata
        failure = baseline.failure_times(eta, strata, start, rng)
        end = np.minimum(censoring_times(self.model.response, known, rng), baseline.ends[strata])
        end = np.where(status > 0, end, known)
        columns = [start, np.minimum(failure, end), failure <= end]
        return np.column_stack(columns[np.isinf(start).any().astype(int) :])


def outcome_of(rows: Model) -> Survival:
    """That of a Cox model, or of its new rows."""
    assert isinstance(rows.outcome, Survival)
    return rows.outcome


def _variances(effects: Effects, values: Values, expected: Floats) -> Floats:
    """That of a term's part of each row's predictor, given the data and all else."""
    codes, loadings = (
        effects.term.grouping.codes,
        effects.loadings(values, effects.term.design.matrix),
    )
    columns = np.column_stack([np.broadcast_to(own, len(codes)) for own in loadings])
    precisions = np.tile(np.eye(effects.width), (len(effects.term.grouping), 1, 1))
    np.add.at(precisions, codes, np.einsum("i,ij,ik->ijk", expected, columns, columns))
    return np.einsum("ij,ijk,ik->i", columns, np.linalg.inv(precisions)[codes], columns)


def _is_strata(variable: Expression) -> bool:
    return not variable.is_column and variable.label.startswith("strata(")
