"""The outcomes of the families that reshape a model: Cox's, and the multinomial ones."""

import copy
from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np

from marglik.models.design import Design
from marglik.models.expressions import Expression
from marglik.models.families import Family
from marglik.models.families.cox import Cox
from marglik.models.formula import Formula
from marglik.models.frame import Frame
from marglik.models.model import Model
from marglik.models.structured.outcome import Outcome


class WholeOutcome(Outcome, ABC):
    """``Model`` builds the usual arrays from ``formula``, and then lets ``reshape`` change them."""

    formula: Formula
    #: What it reads beside the formula's own variables.
    variables: tuple[Expression, ...] = ()

    @abstractmethod
    def reshape(self, model: Model, frame: Frame) -> None:
        """Finish a model whose priors are not yet assigned."""

    def measured(self, design: Design) -> Design:
        """A design with its columns' own moments, in place of those that priors are built from."""
        coded = np.asarray(design.matrix), list(design.names), list(design.terms)
        return Design.measure(coded, design.offset, np.ones(len(design.offset)))

    def comparable(self, model: Model) -> Model:
        """The model with designs whose spans can be compared with another's."""
        other = copy.copy(model)
        other.design = self.measured(model.design)
        other.random = tuple(replace(t, design=self.measured(t.design)) for t in model.random)
        return other

    def require_alike(self, other: Outcome | None) -> None:
        """Refuse another model's outcome, unless its likelihood is of the same data."""


def whole_outcome(family: Family, formula: Formula, ties: str | None) -> WholeOutcome:
    """That of a ``WholeFamily``."""
    from marglik.models.structured.compositions import Composition
    from marglik.models.structured.survival import Survival

    return Survival(formula, ties) if isinstance(family, Cox) else Composition(formula)
