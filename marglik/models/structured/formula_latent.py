"""A formula model as the general engine sees it."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy import sparse

from marglik.models.custom import Declaration, Parameter
from marglik.models.effects import StudentEffects
from marglik.models.joint import Joint
from marglik.models.latent import Latent, Values
from marglik.models.model import Model
from marglik.models.structured.outcome import Given, Outcome, SerialErrors
from marglik.models.structured.predictor import Predictor, Shown, Standard
from marglik.models.structured.prior import FormulaPrior
from marglik.models.structured.terms import Effects
from marglik.numerics.arrays import Floats

# Where the standard deviations of effects on a log scale start.
_LOG_SD = 0.3
_STEP = 1e-5
_LEAST_SIGMA = 2e-4


class FormulaLatent(Latent):
    """Results show what ``report`` returns, which has every parameter in the user's terms.

    Attributes
    ----------
    means, dispersion
        The predictors of the mean, and that of the log dispersion.
    predictors
        All of these, with those of the effects' scales.
    scale
        The name of the family's sigma or shape, if that is a parameter.
    """

    def __init__(self, model: Model) -> None:
        has_series = any(term.role == "residual" for term in model.side_terms)
        self.model = model
        self.outcome: Outcome = model.outcome or (SerialErrors() if has_series else Outcome())
        self.means = [Predictor(model, "", self.outcome.needs_linear)]
        self.dispersion = Predictor(model, "dispersion")
        self.predictors = [each for own in (*self.means, self.dispersion) for each in own]
        self.scale = model.family.dispersion if model.dispersion is None else None
        declared, bases = self._declared()
        self.declared = declared
        coefficients = [mean.coef for mean in self.means if mean.names]
        is_quadratic = self.outcome.is_normal(model) and all(
            not each.role and not isinstance(effects.term.distribution, StudentEffects)
            for each in self.predictors
            for effects in each.effects
        )
        super().__init__(
            {name: own for name, own in declared.items() if name not in model.held},
            [*(effects.u for effects in self.effects), *self.outcome.random],
            profiled=coefficients if is_quadratic else (),
            coefficients=coefficients,
            bases=bases,
        )

    @property
    def effects(self) -> list[Effects]:
        """The random terms of every predictor."""
        return [effects for each in self.predictors for effects in each.effects]

    @property
    def label(self) -> str:
        return self.model.formula

    def _declared(self) -> tuple[dict[str, Declaration], dict[str, Floats]]:
        """The parameters with their starts, and the coefficients' bases."""
        model, family = self.model, self.model.family
        shares, has_sigma = self.outcome.shares(model), family.dispersion == "sigma"
        bases = {each.coef: each.basis() for each in self.predictors if each.names}
        declared: dict[str, Declaration] = {}
        for index, mean in enumerate(self.means):
            rest, start = self.outcome.rough(model, index) - model.design.offset, None
            if mean.names and not model.design.aliased:
                start = _projected(model.design.matrix, bases[mean.coef], shares * rest)
                rest = rest - model.design.matrix @ start
            variance = float(shares @ rest**2) / (1 + len(mean.effects)) or 1.0
            sd = math.sqrt(variance) if family.continuous else 0.5 * family.unit_variance**0.5
            if mean.names and has_sigma:
                bases[mean.coef] = bases[mean.coef] * sd
            declared |= mean.declared(start, sd)
        level = 1 / variance if family.continuous else 2 * family.unit_variance
        level = math.sqrt(variance * family.weight_unit(model.response)) if has_sigma else level
        if self.scale:
            # A field with a level for each row can leave no noise, and h has no limit there.
            is_full = has_sigma and any(
                term.field and np.bincount(term.grouping.codes).max() == 1 for term in model.random
            )
            declared[self.scale] = Parameter(_LEAST_SIGMA * level * is_full, start=level)
        for each in self.predictors:
            start = None
            if each is self.dispersion and each.names and each.design is not None:
                logs = Outcome().shares(model) * (math.log(level) - each.design.offset)
                start = _projected(each.design.matrix, bases[each.coef], logs)
            declared |= each.declared(start, _LOG_SD) if each.role else {}
        return declared | self.outcome.declared(model), bases

    def given(
        self, values: Values, rows: Model | None = None, standard: Standard = Effects.expected
    ) -> Given:
        """The predictors in the model's own rows, or in those of ``new_rows``."""
        rows, values = rows or self.model, {**values, **self.model.held}
        logs = self.log_dispersion(values, rows, standard)
        return Given(rows, values, [mean(values, rows, standard) for mean in self.means], logs)

    def log_dispersion(self, values: Values, rows: Model, standard: Standard) -> Any:
        """One number, or one for each row."""
        return np.log(values[self.scale]) if self.scale else self.dispersion(values, rows, standard)

    def log_density(self, values: Values) -> Any:
        return self.outcome.log_density(self.given(values)) + self.effects_log_density(values)

    def effects_log_density(self, values: Values) -> Any:
        """That of every predictor's effects."""
        return sum(effects.log_density({**values, **self.model.held}) for effects in self.effects)

    @cached_property
    def joint(self) -> Joint:
        return self.outcome.joint(self, super().joint)

    def shown(self, values: Values) -> dict[str, Shown]:
        """Every variable of the results, in the order of their parameters."""
        found: dict[str, Shown] = {}
        for each in self.predictors:
            found |= each.shown(values) if each is not self.dispersion else {}
        if self.scale:
            clashes = self.scale in self.model.coef_names
            found[self.scale] = Shown(
                values[self.scale], {}, ["dispersion " * clashes + self.scale]
            )
        return found | self.dispersion.shown(values) | self.outcome.shown(self.model, values)

    def report(self, values: Values) -> Values:
        return {name: each.value for name, each in self.shown(values).items()}

    @cached_property
    def variables(self) -> dict[str, Shown]:
        """``shown`` at the start, for its labels."""
        with np.errstate(all="ignore"):
            return self.shown(self.values_at(self.point_of(self.layout.start)))

    @cached_property
    def parameter_places(self) -> dict[str, tuple[str, int]]:
        """By the names of a fit's ``parameters``: the variable, and the flat position in it."""
        return {
            entry: (name, j)
            for name, each in self.variables.items()
            for j, entry in enumerate(each.entries)
        }

    def parameter_slopes(self, point: Floats) -> Any:
        """The sparse Jacobian of those, by differences: tracing takes a third of a small fit."""
        places = list(self.parameter_places.values())
        moving = self.places(self.spans.keys() - self.random - self.bases.keys())
        points = np.tile(point, (2, len(moving), 1))
        points[:, range(len(moving)), moving] += [[_STEP], [-_STEP]]
        batch = self.layout.split(self.entries(points.reshape(-1, self.size)))
        reports = (self.report({n: v[k] for n, v in batch.items()}) for k in range(2 * len(moving)))
        ends = np.reshape(
            [[np.ravel(own[n])[j] for n, j in places] for own in reports], (2, -1, len(places))
        )
        slopes = np.zeros((len(places), self.size))
        slopes[:, moving] = (ends[0] - ends[1]).T / (2 * _STEP)
        for row, (name, j) in zip(slopes, places, strict=True):
            if name in self.bases:
                row[self.spans[name]] = self.bases[name][j]
        return sparse.csr_array(slopes)

    def own_coordinate(self, entry: str) -> int | None:
        """The one coordinate that a scalar of ``parameter_places`` is a function of, if any."""
        name = self.scale if self.parameter_places[entry][0] == self.scale else entry
        return self.spans[name].start if name in self.spans else None

    def axes(self, name: str) -> Mapping[str, Sequence[Any]] | None:
        return self.variables[name].axes if name in self.variables else None

    def values_at(self, point: Floats) -> dict[str, Floats]:
        """Each parameter's plain value."""
        return self.unpacked(point)[0]

    @cached_property
    def prior(self) -> FormulaPrior:
        """``changed(prior=FormulaPrior(latent, joints))`` sets other coefficients' priors."""
        return FormulaPrior(self)

    @property
    def prior_description(self) -> Mapping[str, str]:
        return self.prior.description

    def log_prior(self, values: Mapping[str, Floats], count: int) -> Floats:
        return self.prior(values, count) + self.outcome.log_prior(self.model, values)

    def simulated(
        self, values: Values, rng: Generator, rows: Model | None = None, held: bool = False
    ) -> Floats:
        """One response for each row, with new effects unless the known ones are ``held``."""
        with np.errstate(all="ignore"):
            given = self.given(values, rows, partial(Effects.drawn, rng=rng, held=held))
            return self.outcome.draw(given, rng, self if held else None)


def _projected(matrix: Floats, basis: Floats, weighted: Floats) -> Floats:
    """Least squares, given the basis that makes the columns orthonormal."""
    return basis @ (weighted @ (matrix @ basis))
