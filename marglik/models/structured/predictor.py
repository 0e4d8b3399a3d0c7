"""A linear predictor on the general engine: coefficients, random terms, and their variances."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from marglik.models.custom import Declaration, Parameter
from marglik.models.design import Design
from marglik.models.latent import Values
from marglik.models.model import Model
from marglik.models.random_terms import RandomTerm, spread_role
from marglik.models.structured.terms import Effects
from marglik.models.theta_prior import effect_basis
from marglik.numerics.arrays import Floats

# Gives a term's standardised effects in each row, as ``Effects.expected`` does.
type Standard = Callable[[Effects, Values, RandomTerm], list[Any]]


class Shown(NamedTuple):
    """A reported array, with the names that its entries have as parameters, if they are such."""

    value: Any
    axes: dict[str, Sequence[Any]]
    entries: Sequence[str] = ()


class Predictor:
    """The mean's predictor, the log dispersion's, or that of the log of some effects' scale.

    Attributes
    ----------
    role
        Which of the model's designs and terms it has; "" for the mean's.
    coef
        The name of its coefficients, which is not declared if it has none.
    spreads
        By group, the predictor of the log of the factor that its effects are multiplied by.
    """

    def __init__(self, model: Model, role: str = "", linear: bool = False) -> None:
        self.model, self.role = model, role
        self.design, terms = self.parts(model)
        self.coef = role or "coef"
        named = [replace(t, grouping=replace(t.grouping, name=t.group)) for t in terms]
        #: The terms under the names that their priors have.
        self.named_terms = tuple(named)
        self.effects = [
            Effects(term, effect_basis(model, twin), linear)
            for term, twin in zip(terms, named, strict=True)
        ]
        self.spreads = {
            group: Predictor(model, spread_role(group))
            for group in dict.fromkeys(term.group for term in terms)
            if spread_role(group) in model.effect_spreads
        }

    def parts(self, rows: Model) -> tuple[Design | None, tuple[RandomTerm, ...]]:
        """Its design and terms in these rows."""
        if not self.role:
            return rows.design, rows.random
        design = rows.dispersion if self.role == "dispersion" else rows.effect_spreads[self.role]
        return design, tuple(term for term in rows.side_terms if term.role == self.role)

    def __iter__(self) -> Iterator["Predictor"]:
        """Itself, and the predictors of its effects' scales."""
        yield self
        yield from self.spreads.values()

    @property
    def is_centred(self) -> bool:
        """Whether it has no intercept, and is 0 at its columns' means."""
        return self.role not in ("", "dispersion")

    @property
    def names(self) -> tuple[str, ...]:
        return () if self.design is None else self.design.names

    def basis(self) -> Floats:
        """The coefficients of orthonormal columns."""
        assert self.design is not None
        if self.is_centred:
            return np.linalg.inv(np.linalg.qr(self.design.spread, mode="r"))
        if self.design.aliased:
            sizes = np.linalg.norm(self.design.moments, axis=0)
            return np.diag(1 / np.where(sizes > 0, sizes, 1.0))
        return np.linalg.inv(self.design.root)

    def declared(self, start: Floats | None, sd: float) -> dict[str, Declaration]:
        """Its parameters, with starts for the coefficients and the standard deviations."""
        found: dict[str, Declaration] = {}
        if self.names:
            found[self.coef] = Parameter(shape=len(self.names), start=start)
        for effects in self.effects:
            found |= effects.declared(sd)
        return found

    def fixed(self, values: Values, rows: Model) -> Any:
        """The predictor without its effects."""
        design = self.parts(rows)[0]
        if design is None:
            return 0.0
        if not self.names:
            return design.offset
        matrix = design.matrix - design.mean if self.is_centred else design.matrix
        linear = matrix @ values[self.coef]
        return linear + design.offset if design.offset.any() else linear

    def scale(self, values: Values, rows: Model, group: str, standard: Standard) -> Any:
        """The factor of a group's effects in each row; None if they have no model."""
        own = self.spreads.get(group)
        return own and np.exp(own(values, rows, standard))

    def __call__(self, values: Values, rows: Model, standard: Standard = Effects.expected) -> Any:
        """Its value in each row: the model's own, or those of ``new_rows``."""
        total = self.fixed(values, rows)
        scales = {group: self.scale(values, rows, group, standard) for group in self.spreads}
        for effects, term in zip(self.effects, self.parts(rows)[1], strict=True):
            if effects.is_linear and standard is Effects.expected:
                part = effects.linear(values, term)
            else:
                part = effects.in_rows(values, term, standard(effects, values, term))
            total = total + (part * scales[term.group] if term.group in scales else part)
        return total

    def shown(self, values: Values) -> dict[str, Shown]:
        """Its variables, named as draws name them."""
        found = {}
        if self.names:
            entries = [f"{self.role} {name}".lstrip() for name in self.names]
            axis = f"{self.role}_term".lstrip("_")
            found[self.coef] = Shown(values[self.coef], {axis: self.names}, entries)
        for group, own in _by(self.effects, "group").items():
            names = [name for effects in own for name in effects.term.names]
            sds = _joined([effects.deviations(values) for effects in own], 0)
            found[f"sd_{group}"] = Shown(
                sds, {f"{group}_term": names}, [f"sd {group} {name}" for name in names]
            )
            if wide := [effects for effects in own if effects.width > 1]:
                pairs = [",".join(p) for each in wide for p in combinations(each.term.names, 2)]
                found[f"corr_{group}"] = Shown(
                    _joined([effects.correlations(values) for effects in wide], 0),
                    {f"{group}_pair": pairs},
                    [f"corr {group} {pair}" for pair in pairs],
                )
            for effects in own:
                found |= scalar(effects.df, values, lambda df: df)
                if effects.term.field is not None:
                    found |= scalar(effects.rho, values, effects.term.field.shown)
        for cells, own in _by(self.effects, "cells").items():
            names = [name for effects in own for name in effects.term.names]
            level = f"{cells}_level" if cells in RESERVED else cells
            is_whole = f"sd_{cells}" not in found or len(found[f"sd_{cells}"].entries) == len(names)
            columns = f"{cells}_{'term' if is_whole else 'effect'}"
            axes = {level: own[0].term.grouping.labels, columns: names}
            parts = [self._by_level(effects, values) for effects in own]
            found[f"ranef_{cells}"] = Shown(_joined(parts, 1), axes)  # type: ignore[arg-type]
        return found

    def _by_level(self, effects: Effects, values: Values) -> Any:
        found, group = effects.by_level(values), effects.term.group
        if group not in self.spreads:
            return found
        first = np.unique(effects.term.grouping.codes, return_index=True)[1]
        return found * self.scale(values, self.model.take(first), group, Effects.expected)[:, None]

    def twin(self) -> Model:
        """A model of the row-by-row engine that has its priors."""
        twin = copy.copy(self.model)
        twin.random = tuple(term.plain() for term in self.named_terms)
        twin.side_terms, twin.effect_spreads, twin.outcome, twin.held = (), {}, None, {}
        return twin if self.model.outcome is None else self.model.outcome.twin(twin)


RESERVED = ("chain", "draw", "term", "row", "coef", "sigma", "shape", "dispersion", "parameter")


def scalar(name: str, values: Values, shown: Callable[[Any], Any]) -> dict[str, Shown]:
    """The variable of a parameter such as ``df g``, if the model has it."""
    if name not in values:
        return {}
    return {name.replace(" ", "_", 1): Shown(shown(values[name]), {}, [name])}


def _by(effects: list[Effects], key: str) -> dict[str, list[Effects]]:
    found: dict[str, list[Effects]] = {}
    for each in effects:
        found.setdefault(getattr(each, key), []).append(each)
    return found


def _joined(parts: list[Any], axis: int) -> Any:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)
