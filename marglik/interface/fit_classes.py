"""Which result a formula model of the general engine gets."""

from marglik.interface.incomplete_fit import IncompleteFit
from marglik.interface.structured_fit import StructuredFit
from marglik.interface.whole_fits import CoxFit, MultinomialFit
from marglik.models.families.multinomial import Multinomial
from marglik.models.model import Model
from marglik.models.structured.incomplete import Incomplete


def fit_class(model: Model) -> type[StructuredFit]:
    """The class that fits it, and that a saved fit of it is loaded as."""
    if isinstance(model.outcome, Incomplete):
        return IncompleteFit
    if isinstance(model.family, Multinomial):
        return MultinomialFit
    return CoxFit if model.family.name == "cox" else StructuredFit
