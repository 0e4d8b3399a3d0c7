"""A model's h-likelihood, with the allowance for overdispersion that was asked for."""

from marglik.errors import InputError
from marglik.likelihood.conditional import ExtendedQuasi
from marglik.likelihood.hlikelihood import HLikelihood
from marglik.models.model import Model


def h_likelihood_of(model: Model, overdispersion: str | None, solver: str) -> HLikelihood:
    """The options are those of ``fit``."""
    if overdispersion is None:
        return HLikelihood(model, solver=solver)
    family, response = model.family, model.response
    if family.saturated_term(response) is None:
        raise InputError(
            f"overdispersion is for the binomial and poisson families; {family.name} has a "
            "dispersion of its own."
        )
    if family.name == "binomial" and response.trials.max() < 2:
        raise InputError("A response of single trials cannot show overdispersion; leave it out.")
    if overdispersion == "observation":
        return HLikelihood(model.with_observation_effect(), solver=solver)
    return HLikelihood(model, ExtendedQuasi(family, response), solver)
