"""The outcomes of the families that reshape a model: Cox's, and the multinomial ones."""

from abc import ABC, abstractmethod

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


def whole_outcome(family: Family, formula: Formula, ties: str | None) -> WholeOutcome:
    """That of a ``WholeFamily``."""
    from marglik.models.structured.compositions import Composition
    from marglik.models.structured.survival import Survival

    return Survival(formula, ties) if isinstance(family, Cox) else Composition(formula)
