"""What a user asked about, of whichever kind, as a comparison or as one target."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

from marglik.bayesfactor import custom_checks, custom_sides, formula_sides
from marglik.bayesfactor.comparison import Comparison
from marglik.bayesfactor.sampled import Sampled
from marglik.bayesfactor.specified import Specified, require_same_data, require_same_improper_parts
from marglik.bayesfactor.structured import require_same_gaps, specify
from marglik.errors import InputError
from marglik.models.custom import CustomModel
from marglik.models.latent import Latent
from marglik.models.model import Model
from marglik.samplers.runner import Runner

type AnyModel = Model | CustomModel | Latent

_OWN = CustomModel, Latent


def require_any_model(model: object) -> None:
    """Refuse what is not a model."""
    if not isinstance(model, (Model, *_OWN)):
        kinds = "marglik.Model, CustomModel or LatentModel"
        raise InputError(f"model must be a {kinds}, not {type(model).__name__}.")


def latent_of(model: object) -> Latent | None:
    """The model as the general engine has it; None if it runs on another."""
    return (
        model if isinstance(model, Latent) else model.latent if isinstance(model, Model) else None
    )


def described(model: Model | CustomModel | Latent) -> tuple[str, str, tuple[str, ...]]:
    """A model's formula, family and notes, as results record them."""
    if isinstance(model, Model):
        return model.formula, repr(model.family), tuple(model.notes)
    return model.label, model.how_run if isinstance(model, CustomModel) else "joint density", ()


def comparison_of(
    model: AnyModel, null: str | AnyModel, alternative: str | None, runner: Runner
) -> Comparison:
    """The test of a null, given as text or as another model."""
    require_any_model(model)
    if not isinstance(null, (str, Model, *_OWN)):
        raise InputError(
            f"null must be text, as in 'x = 0', or a Model, not {type(null).__name__}."
        )
    if alternative is not None and not (isinstance(alternative, str) and isinstance(null, str)):
        raise InputError("alternative is text, as in 'x > 0', and needs the null as text too.")
    if isinstance(model, Model) and isinstance(null, str):
        return formula_sides.of_text(model, null, alternative, runner)
    if isinstance(model, Model) and isinstance(null, Model):
        return formula_sides.of_models(model, null, runner)
    if isinstance(model, _OWN) and isinstance(null, str):
        return custom_sides.of_text(model, null, alternative, runner)
    if isinstance(model, _OWN) and isinstance(null, _OWN):
        return custom_sides.of_models(model, null, runner)
    raise InputError("To compare a Model with a model of your own, use compare().")


class Subject(NamedTuple):
    """A model's posterior, its priors as results print them, and which of those are improper."""

    sampled: Sampled
    priors: Mapping[str, str]
    improper: list[str]


def subject_of(
    model: AnyModel, runner: Runner, resolved: Callable[[Model], Specified] = specify
) -> Subject:
    """One model by itself."""
    if not isinstance(model, Model):
        sampled = Sampled(custom_checks.posterior_of(model), runner)
        improper = custom_checks.improper_entries(sampled)
        return Subject(sampled, model.prior_description, improper)
    specified = resolved(model)
    sampled = Sampled(specified.posterior(runner), runner)
    return Subject(sampled, specified.description, specified.improper)


def comparable_subjects(models: list[AnyModel], runner: Runner) -> list[Subject]:
    """Several models, once they are known to be of the same data, with the same improper parts."""
    formulas = [model for model in models if isinstance(model, Model)]
    customs = [model for model in models if not isinstance(model, Model)]
    resolved = cache(specify)
    for model in formulas[1:]:
        require_same_data(formulas[0], model)
        require_same_gaps(formulas[0], model)
        require_same_improper_parts(resolved(formulas[0]), resolved(model))
    for custom in customs:
        custom_checks.require_same_data(customs[0], custom)
        if formulas:
            custom_checks.require_response(custom, formulas[0])
    subjects = [subject_of(model, runner, resolved) for model in models]
    if customs and formulas:
        custom_checks.refuse_improper([name for subject in subjects for name in subject.improper])
    elif customs:
        custom_checks.require_shared_improper_parts([subject.sampled for subject in subjects])
    return subjects
