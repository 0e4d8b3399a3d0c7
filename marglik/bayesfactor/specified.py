"""A formula's model with its priors resolved, and whether two such models can be compared."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any, Self

import numpy as np

from marglik.bayesfactor.hypotheses import effects_of
from marglik.errors import InputError
from marglik.models.joint_prior import JointPrior
from marglik.models.model import Model
from marglik.models.prior_resolution import resolve_prior
from marglik.models.priors import LogScaleDensity
from marglik.numerics.arrays import Floats
from marglik.samplers.marginal.target import MarginalTarget
from marglik.samplers.mixed.target import MixedTarget
from marglik.samplers.runner import Runner
from marglik.samplers.target import Target

PROPER = (
    "Give it a proper prior, such as Normal(0, 1) in its units; or test it in bayes_factor under "
    "the default priors, which make it proper."
)


@dataclass(frozen=True, eq=False)
class Specified:
    """``mixed`` is there if the model has random effects or a dispersion formula."""

    model: Model
    prior: JointPrior
    mixed: MixedTarget | None

    @classmethod
    def of(cls, model: Model, **options: Any) -> Self:
        """The options are those of ``resolve_prior``."""
        prior = resolve_prior(model, **options)
        is_mixed = model.random or model.dispersion is not None
        return cls(model, prior, MixedTarget.posterior(model, prior) if is_mixed else None)

    def posterior(self, runner: Runner) -> Target | MarginalTarget:
        """The posterior of the coefficients, and then of the parameters that ``others`` lists."""
        if self.mixed is None:
            return Target.posterior(self.model, self.prior)
        return MarginalTarget.of(self.mixed, runner)

    @property
    def description(self) -> dict[str, str]:
        """Each prior as results print it."""
        return {
            **self.prior.description,
            **(self.mixed.theta_prior.description if self.mixed else {}),
        }

    @property
    def others(self) -> list[tuple[Any, ...]]:
        """A key for each parameter after the coefficients, by which two models' are matched."""
        if self.mixed is None:
            return [("level",)] * (self.prior.dispersion is not None)
        keys: list[tuple[Any, ...]] = []
        for term in self.model.random:
            group, names = term.grouping.name, term.names
            pairs = sorted(combinations(range(len(names)), 2), key=lambda pair: pair[::-1])
            keys += [("sd", group, name) for name in names]
            keys += [("corr", group, frozenset((names[j], names[k]))) for j, k in pairs]
        keys += [("slope", j) for j in range(len(self.mixed.theta) - len(keys) - 1)]
        return [key for key, free in zip([*keys, ("level",)], self.mixed.free, strict=True) if free]

    @property
    def improper_scales(self) -> dict[str, LogScaleDensity]:
        """The improper priors of positive parameters, by name."""
        found, model = {}, self.model
        if ("level",) in self.others and model.priors.dispersion is None and self.prior.dispersion:
            found[str(model.family.dispersion)] = self.prior.dispersion
        rows = self.mixed.theta_prior.compiled.scales if self.mixed else np.zeros((0, 9))
        for (group, name), row in zip(effects_of(model), rows, strict=True):
            found[f"sd {group} {name}"] = LogScaleDensity(*row[:7])
        return {name: density for name, density in found.items() if not density.proper}

    @property
    def improper(self) -> list[str]:
        """The parameters whose prior is improper."""
        return [*self.prior.flat, *self.improper_scales]


def require_same_data(first: Model, second: Model) -> None:
    """Evidences are densities of the response, so both models must have the very same one."""
    if not np.array_equal(first.rows, second.rows):
        raise InputError(
            f"The models {first.formula!r} and {second.formula!r} use different rows "
            f"({len(first.rows)} and {len(second.rows)}, of which "
            f"{len(np.intersect1d(first.rows, second.rows))} are common). Drop the incomplete rows "
            "from the data first, or write the null as text, such as 'x = 0'."
        )
    pairs = zip(first.response[:3], second.response[:3], strict=True)
    y, trials, weights = (np.array_equal(*pair) for pair in pairs)
    both_have_trials = all(model.family.name.endswith("binomial") for model in (first, second))
    has_counts = "negative_binomial" in (first.family.name, second.family.name)
    if not (y and weights and (trials or has_counts or not both_have_trials)):
        raise InputError(
            f"The models {first.formula!r} and {second.formula!r} have different responses or "
            "weights, so their evidences are of different data. Make them the same."
        )
    if first.family.continuous != second.family.continuous:
        raise InputError(
            f"The {first.family.name} and {second.family.name} families cannot be compared: one "
            "gives the response a density, and the other a probability. Choose two of one kind."
        )
    is_mixed = first.family.weights_count != second.family.weights_count
    if is_mixed and (first.response.weights != 1).any():
        raise InputError(
            "Weights divide a Gaussian row's variance but repeat a row in other families, so the "
            "models are of different data. Remove the weights, or keep to one family."
        )


def require_same_improper_parts(first: Specified, second: Specified) -> None:
    """An improper prior has an arbitrary constant, which cancels only if both models have it."""
    columns = [one.model.design.matrix @ one.prior.flat_directions for one in (first, second)]
    names = ""
    for one, other, (ours, theirs) in ((first, second, columns), (second, first, columns[::-1])):
        if unmatched := _outside(list(one.prior.flat), ours, theirs):
            if tested := _outside(list(one.prior.flat), ours, other.model.design.matrix):
                raise InputError(
                    f"The prior of {tested}, which is tested, is improper (flat), so the Bayes "
                    f"factor is not defined. {PROPER}"
                )
            names = names or unmatched
    families = first.model.family, second.model.family
    if first.prior.flat and not names:
        sizes = np.linalg.norm(columns[0], axis=0)
        change = np.linalg.lstsq(columns[0] / sizes, columns[1])[0] / sizes[:, None]
        if abs(np.linalg.slogdet(change).logabsdet) > 1e-6 or families[0].link != families[1].link:
            names = ", ".join(first.prior.flat)
    scales = first.improper_scales, second.improper_scales
    # The invariant prior's constant cancels between error laws too (Berger et al. 1998).
    is_invariant = all("sigma" in own and not own["sigma"].slope for own in scales)
    for name in scales[0] | scales[1]:
        is_alike = families[0].name == families[1].name or (is_invariant and name == "sigma")
        if scales[0].get(name) != scales[1].get(name) or not is_alike:
            names = name
    if names:
        raise InputError(
            f"The prior of {names} is improper and not the same in both models, so the Bayes "
            "factor is not defined. Give it a proper prior, or the same one in both."
        )


def _outside(names: list[str], columns: Floats, space: Floats) -> str:
    """The names of the columns that ``space`` does not span."""
    space = space / (np.linalg.norm(space, axis=0) + 1e-300)
    misses = np.linalg.norm(columns - space @ np.linalg.lstsq(space, columns)[0], axis=0)
    return ", ".join(np.array(names, dtype=str)[misses > 1e-7 * np.linalg.norm(columns, axis=0)])
