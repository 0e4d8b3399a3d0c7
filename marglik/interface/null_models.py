"""What another formula inherits from a full model: its options and priors, for the parts it has."""

from collections.abc import Callable
from typing import Any

from marglik.errors import InputError
from marglik.models.model import Model
from marglik.models.priors import Priors
from marglik.models.random_terms import RandomTerm, spread_role

# The options of ``Model`` that may be for one grouping factor, at their defaults.
_BY_GROUP: dict[str, Any] = {"random_distribution": "normal"} | dict.fromkeys(
    ("random_dispersion", "neighbours", "covariance", "precision")
)


def shared_options(full: Model, build: Callable[..., Model]) -> dict[str, Any]:
    """Those options, for the grouping factors of the model that ``build(**options)`` makes."""
    terms, kept = build(**_BY_GROUP).random, {}
    for name in _BY_GROUP:
        given = full.arguments[name]
        groups = [t.group for t in full.random if _takes(t, name, full)]
        whole = given if isinstance(given, dict) else dict.fromkeys(groups, given)
        shared = {t.group for t in terms if name == "random_dispersion" or t.field is None}
        kept[name] = {g: v for g, v in whole.items() if g in shared and v is not None}
    return kept


def _takes(term: RandomTerm, option: str, model: Model) -> bool:
    """Whether an option that names no grouping factor went to this term."""
    if option == "random_dispersion":
        return spread_role(term.group) in model.effect_spreads
    is_series = term.bar is not None and term.bar.is_series
    return not is_series and (option == "random_distribution" or term.field is not None)


def shared_priors(given: Priors, model: Model, full: Model) -> Priors:
    """The priors, less those for what only the full model has."""

    def suits(name: str, prior: Any, some: Model) -> bool:
        try:
            some.with_priors(Priors(**{name: prior}))
        except InputError:
            return False
        return True

    def stays(name: str, prior: Any) -> bool:
        return suits(name, prior, model) or not suits(name, prior, full)

    kept: dict[str, Any] = {}
    for name, prior in vars(given).items():
        if isinstance(prior, dict):
            kept[name] = {key: own for key, own in prior.items() if stays(name, {key: own})}
        elif name == "coef" or stays(name, prior):
            kept[name] = prior
    return Priors(**kept)
