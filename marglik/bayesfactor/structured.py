"""A formula model on the general engine, as one side of a test."""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, fields, replace
from itertools import combinations
from typing import Any, Self

import numpy as np
from scipy.special import logsumexp

from marglik.bayesfactor.specified import Specified
from marglik.errors import InputError
from marglik.models.custom import bounded
from marglik.models.joint_prior import JointPrior
from marglik.models.model import Model
from marglik.models.prior_resolution import resolve_prior
from marglik.models.priors import LogScaleDensity
from marglik.models.structured.formula_latent import FormulaLatent
from marglik.models.structured.incomplete import Incomplete
from marglik.models.structured.prior import FormulaPrior
from marglik.models.structured.whole import WholeOutcome
from marglik.numerics.arrays import Floats
from marglik.samplers.latent.target import LatentTarget, Prior
from marglik.samplers.runner import Runner


@dataclass(frozen=True, eq=False, kw_only=True)
class FormulaTarget(LatentTarget):
    """Its first parameters are the coefficients, whose prior is ``prior``."""

    latent: FormulaLatent
    prior: JointPrior

    def log_scale(self, parameters: Floats) -> Floats:
        """The log of the standard deviation by which that prior may be scaled."""
        values = self.layout.split(self.values(parameters))
        return self.latent.prior.with_scale(values, len(parameters))[1]

    def widened(self, names: Set[str], effects: Set[tuple[str, str]], factor: float) -> Self:
        """With the scale of the prior multiplied for these coefficients and effects."""
        joints = [joint.widened(names, factor) for joint in self.latent.prior.joints]
        latent = self.latent.changed(
            prior=FormulaPrior(self.latent, joints).widened(effects, factor)
        )
        return replace(self, latent=latent, prior=joints[0], own_prior=Prior(latent.log_prior))

    def along_entry(self, entry: int, grid: Floats, typical: Floats) -> Floats:
        """The prior density of one entry, given these values of all the others."""
        assert self.own_prior is not None
        ends = self.layout.lower[[entry]], self.layout.upper[[entry]]
        middle = self.frames.center[self.frames.outer.places[entry]] * np.isinf(ends[1])
        nodes, logs = bounded(middle + np.linspace(-25, 25, 2001)[:, None], *ends)
        values = np.tile(typical, (len(nodes) + len(grid), 1))
        values[:, entry] = np.append(nodes, grid + 1e-9 * (grid.mean() - grid))
        with np.errstate(all="ignore"):
            heights = np.fmax(self.own_prior(self.layout.split(values), len(values)), -np.inf)
        log_mass = logsumexp(heights[: len(nodes)] + logs[:, 0]) + math.log(0.025)
        inside = (grid >= ends[0]) & (grid <= ends[1])
        return np.where(inside, np.exp(heights[len(nodes) :] - log_mass), 0.0)

    def within(self, ranges: Mapping[str, tuple[float, float]]) -> Self:
        """With some parameters of finite range kept to a part of it, and their prior rescaled."""
        target = self
        typical = self.frames.outer.entries(self.frames.center[None, self.frames.outer.places])[0]
        for name, (low, high) in ranges.items():
            entry, layout = self.layout.owners.index(name), target.layout
            low, high = max(low, layout.lower[entry]), min(high, layout.upper[entry])
            if not low < high:
                raise InputError(f"The hypothesis leaves no value that {name} can have.")
            steps = np.linspace(-18, 18, 1441)[:, None]
            nodes, logs = bounded(steps, np.array([low]), np.array([high]))
            share = 0.025 * self.along_entry(entry, nodes[:, 0], typical[0]) @ np.exp(logs[:, 0])
            unit = np.eye(len(layout.names))[entry]
            narrowed = layout.narrowed(np.array([[*unit, -low], [*-unit, high]]))
            log_jacobian = target.log_jacobian - math.log(share)
            target = replace(target, layout=narrowed, log_jacobian=log_jacobian)
        return target


@dataclass(frozen=True, eq=False)
class Structured(Specified):
    """``ranges`` keep some correlation parameters, as the engine has them, to intervals."""

    latent: FormulaLatent
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Model, **options: Any) -> Self:
        latent = model.as_latent()
        joints = [resolve_prior(mean.twin(), **options) for mean in latent.means]
        return cls(model, joints[0], None, latent.changed(prior=FormulaPrior(latent, joints)))

    def posterior(self, runner: Runner) -> FormulaTarget:  # type: ignore[override]
        raw = LatentTarget.of_latent(self.latent).unbiased()
        own = {name: getattr(raw, name) for name in (each.name for each in fields(raw))}
        return FormulaTarget(**own, latent=self.latent, prior=self.prior).within(self.ranges)

    @property
    def description(self) -> dict[str, str]:
        own = dict(self.latent.prior_description)
        return own | {name: f"{own[name]}, truncated" for name in self.ranges}

    @property
    def others(self) -> list[tuple[Any, ...]]:
        """Where the row-by-row engine has the same parameter, the key is the same."""
        latent, keys = self.latent, dict[str, list[tuple[Any, ...]]]()
        for each in latent.predictors:
            keys[each.coef] = [(each.coef, name) for name in each.names]
        for effects in latent.effects:
            group, names = effects.group, effects.term.names
            pairs = sorted(combinations(range(len(names)), 2), key=lambda pair: pair[::-1])
            keys[effects.sds] = [("sd", group, name) for name in names]
            keys[effects.partials] = [
                ("corr", group, frozenset(names[j] for j in p)) for p in pairs
            ]
        slopes = [("slope", j) for j in range(len(latent.dispersion.names) - 1)]
        keys[latent.scale or latent.dispersion.coef] = [("level",), *slopes]
        return [
            key
            for name, span in latent.spans.items()
            if name not in (*latent.random, latent.means[0].coef)
            for key in keys.get(name, [(name, j) for j in range(span.stop - span.start)])
        ]

    @property
    def improper_scales(self) -> dict[str, LogScaleDensity]:
        found, level = self.latent.prior.improper_scales(), self.prior.dispersion
        if ("level",) in self.others and self.model.priors.dispersion is None and level:
            found |= {} if level.proper else {str(self.model.family.dispersion): level}
        return found


def require_same_gaps(first: Model, second: Model) -> None:
    """A censored response has a probability and a complete one a density; they do not compare."""

    def gaps(model: Model) -> Floats:
        if not isinstance(own := model.outcome, Incomplete):
            return np.zeros((3, len(model.rows)))
        return np.array(own.kinds(model)) * [[1.0 + bool(own.odds)], [1.0], [1.0]]

    if isinstance(first.outcome, WholeOutcome):
        first.outcome.require_alike(second.outcome)
    if not np.array_equal(gaps(first), gaps(second)):
        raise InputError(
            "The models differ in which responses are censored or missing, or in whether that is "
            "modelled, so their evidences are of different data. Give both the same options."
        )


def specify(
    model: Model, ranges: Mapping[str, tuple[float, float]] | None = None, **options: Any
) -> Specified:
    """A model with its priors resolved, on the engine that it needs."""
    for name in ranges or ():
        if model.latent is None or name not in model.latent.spans:
            raise InputError(f"The hypothesis bounds {name}, and yet removes it; say only one.")
    if not model.is_structured:
        return Specified.of(model, **options)
    return replace(Structured.of(model, **options), ranges=ranges or {})
