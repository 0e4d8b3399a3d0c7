"""Which of the user's priors covers which columns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from marglik.errors import InputError, unknown
from marglik.models.design import Design, label_parts
from marglik.models.families import Family
from marglik.models.formula import INTERCEPT
from marglik.models.priors import (
    LKJ,
    Cauchy,
    CoefficientPrior,
    MultivariateNormal,
    Normal,
    Priors,
    ScalePrior,
    StudentT,
)
from marglik.models.random_terms import RandomTerm


class Assignment(NamedTuple):
    """A prior (None for the default) and the names of the coefficients that it covers."""

    prior: CoefficientPrior | None
    names: tuple[str, ...]

    @property
    def identifies_aliased(self) -> bool:
        """Whether the prior is proper on columns that the data cannot tell apart."""
        return isinstance(self.prior, Normal | MultivariateNormal | StudentT | Cauchy)

    def keeping(self, kept: tuple[str, ...]) -> "Assignment":
        """The same specification for a model with fewer coefficients."""
        at = [i for i, name in enumerate(self.names) if name in kept]
        prior = self.prior
        if prior is not None and at:
            vectors = {k: v for k, v in vars(prior).items() if isinstance(v, np.ndarray)}
            prior = replace(prior, **{k: v[np.ix_(*[at] * v.ndim)] for k, v in vectors.items()})
        return Assignment(prior, tuple(self.names[i] for i in at))


def assign_priors(priors: Priors, design: Design, family: Family) -> tuple[Assignment, ...]:
    """Share out the columns among the priors, and check that these suit the model."""
    if not isinstance(priors, Priors):
        raise InputError(f"priors must be a Priors object, such as Priors(coef={priors!r}).")
    for key, needed in (("sigma", "sigma"), ("sigma2", "sigma"), ("shape", "shape")):
        if getattr(priors, key) is not None and family.dispersion != needed:
            raise InputError(f"The {family.name} family has no {key}; remove that prior.")
    if isinstance(priors.coef, Mapping):
        assignments = [
            Assignment(prior, tuple(design.names[j] for j in design.find(key)))
            for key, prior in priors.coef.items()
        ]
        covered = [name for assignment in assignments for name in assignment.names]
        if twice := [name for name in covered if covered.count(name) > 1]:
            raise InputError(f"{twice[0]!r} is given two priors; keep one.")
        assignments.append(Assignment(None, tuple(n for n in design.names if n not in covered)))
    else:
        assignments = [Assignment(priors.coef, design.names)]
    for prior, names in assignments:
        for key, value in vars(prior).items() if prior else ():
            shape = (len(names),) * (2 if key == "cov" else 1)
            if isinstance(value, np.ndarray) and value.shape != shape:
                raise InputError(
                    f"{type(prior).__name__}: {key} has shape {value.shape}, but it covers "
                    f"{len(names)} coefficients: {', '.join(names)}."
                )
        if getattr(prior, "scaled", False) and family.dispersion != "sigma":
            raise InputError(f"The {family.name} family has no sigma; remove scaled=True.")
    return tuple(assignments)


class EffectPriors(NamedTuple):
    """The user's priors for random effects; whatever is absent gets its default.

    Attributes
    ----------
    scales
        By group and term: ``"sd"`` or ``"variance"``, and the prior for it.
    correlations
        By group.
    """

    scales: Mapping[tuple[str, str], tuple[str, ScalePrior]]
    correlations: Mapping[str, LKJ]


def assign_effect_priors(
    priors: Priors, terms: Sequence[RandomTerm], family: Family, dispersion: Design | None
) -> EffectPriors:
    """Share out the random effects among the priors. The most specific key wins."""
    if priors.dispersion is not None and dispersion is None:
        raise InputError("The model has no dispersion formula; remove that prior.")
    groups = dict.fromkeys(t.group if t.role != "residual" else t.role for t in terms)
    terms = [term for term in terms if term.role != "residual"]
    # One prior for all is in the response's units, so it leaves out effects on a variance.
    effects = [(term.group, name) for term in terms for name in term.names if not term.role]
    claims: dict[tuple[str, str], list[tuple[int, str, ScalePrior]]] = {}
    for kind in ("sd", "variance"):
        for key, prior in _by_key(getattr(priors, kind)):
            if getattr(prior, "scaled", False) and family.dispersion != "sigma":
                raise InputError(f"The {family.name} family has no sigma; remove scaled=True.")
            rank, covered = (0, effects) if key is None else find_effects(key, terms)
            for effect in covered:
                claims.setdefault(effect, []).append((rank, kind, prior))
    scales = {}
    for (group, name), rivals in claims.items():
        best, *others = sorted(rivals, key=lambda claim: -claim[0])
        if others and others[0][0] == best[0]:
            raise InputError(f"'{name} | {group}' is given two priors; keep one.")
        scales[group, name] = best[1:]
    correlations: dict[str, LKJ] = {}
    for key, prior in _by_key(priors.corr):
        if key is not None and key not in groups:
            raise unknown("grouping factor", key, groups)
        correlations |= dict.fromkeys(groups if key is None else [key], prior)
    return EffectPriors(scales, correlations)


def _by_key(given: Any) -> list[tuple[str | None, Any]]:
    if isinstance(given, Mapping):
        return list(given.items())
    return [] if given is None else [(None, given)]


def find_effects(key: str, terms: Sequence[RandomTerm]) -> tuple[int, list[tuple[str, str]]]:
    """How specific ``"x"``, ``"g"`` or ``"x | g"`` is, and the groups and columns that it names."""

    def matching(group: str | None, column: str | None) -> list[tuple[str, str]]:
        column = INTERCEPT if column in ("1", "Intercept") else column
        return [
            (term.group, name)
            for term in terms
            for name, owner in zip(term.names, term.design.terms, strict=True)
            if (group is None or label_parts(group) == label_parts(term.group))
            and (column is None or label_parts(column) in (label_parts(name), label_parts(owner)))
        ]

    key = str(key).strip()
    column, _, group = (part.strip() for part in key.rpartition("|"))
    for rank, parts in ((3, (group, column)), (2, (key, None)), (1, (None, key))):
        if found := matching(*parts):
            return rank, found
    known = [term.group for term in terms]
    known += [f"{name} | {term.group}" for term in terms for name in term.names]
    raise unknown("random effect", key, dict.fromkeys(known))
