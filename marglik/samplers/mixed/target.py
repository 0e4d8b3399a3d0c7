"""A mixed model's target: its likelihood and priors, with some parameters perhaps held fixed."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from marglik.likelihood.higher.robust import RobustSurface
from marglik.models.joint_prior import JointPrior
from marglik.models.model import Model
from marglik.models.parameters import Parameters
from marglik.models.prior_resolution import resolve_prior
from marglik.models.priors import LogScaleDensity
from marglik.models.propriety import require_proper_mixed_posterior
from marglik.models.row_likelihood import tally
from marglik.models.theta import CompiledTheta, fill_roots
from marglik.models.theta_prior import ThetaPrior, resolve_theta_prior
from marglik.numerics.arrays import Flags, Floats, Integers
from marglik.numerics.jit import jit
from marglik.samplers.mixed.density import Problem
from marglik.samplers.mixed.rows import MixedRows, Terms, row_loop, shape_loop


class Start(NamedTuple):
    """Penalised least squares on a rough predictor, about which the coefficients are whitened."""

    origin: Floats
    basis: Floats
    sd: float


@dataclass(frozen=True, eq=False)
class MixedTarget:
    """A density of the point (y, θ), where y is the effects and then the coefficients.

    Attributes
    ----------
    origin, basis
        The user's coefficients are ``origin + basis @`` those in y.
    theta, free
        A value of θ, and which of its coordinates vary.
    """

    model: Model
    prior: JointPrior
    theta_prior: ThetaPrior
    origin: Floats
    basis: Floats
    theta: Floats
    free: Flags

    @classmethod
    def posterior(cls, model: Model, prior: JointPrior | None = None) -> Self:
        """A model's posterior, with θ at a rough guess."""
        prior = prior or resolve_prior(model)
        theta_prior, start = resolve_theta_prior(model, prior), _least_squares(model, prior)
        level, free = theta_prior.dispersion.level, np.ones(theta_prior.size, bool)
        free[-1] = math.isnan(level)
        if free[-1]:
            sigma = 0.7 * start.sd * math.sqrt(model.family.weight_unit(model.response))
            level = math.log(sigma) if model.family.dispersion == "sigma" else 0.0
        theta = theta_prior.guess(0.5 * start.sd, level)
        return cls(model, prior, theta_prior, start.origin, start.basis, theta, free)

    def __getstate__(self) -> dict[str, Any]:
        """Addresses mean nothing in another process."""
        return {key: value for key, value in vars(self).items() if key != "compiled"}

    def require_proper(self) -> None:
        """Raise InputError, naming the parameter, if the target has no finite integral."""
        prior = self.prior if self.free[-1] else replace(self.prior, dispersion=None)
        require_proper_mixed_posterior(self.model, prior, self.theta_prior)

    def with_knees(self, theta: Floats) -> Self:
        """The same target in coordinates that suit this value of θ."""
        theta_prior, theta = self.theta_prior.with_knees(theta, self.free)
        moved = replace(self, theta_prior=theta_prior, theta=theta)
        vars(moved)["compiled"] = self.compiled._replace(theta=theta_prior.compiled)
        return moved

    @property
    def terms(self) -> Integers:
        return self.theta_prior.compiled.terms

    @cached_property
    def effects(self) -> int:
        return int(self.terms[:, 0] @ self.terms[:, 3])

    @property
    def size(self) -> int:
        """The length of y."""
        return self.effects + self.basis.shape[1]

    @property
    def slopes(self) -> slice:
        """The dispersion's slopes in θ."""
        return slice(len(self.theta) - self.theta_prior.dispersion.back.shape[1], -1)

    @property
    def exact(self) -> bool:
        """Whether the rows' weights are known up to one scale, so that effects integrate out."""
        return self.model.family.is_normal and not self.free[self.slopes].any()

    @property
    def row_cost(self) -> float:
        """Rough nanoseconds for the likelihood and its gradient."""
        rows = self.compiled.rows
        return len(rows.offset) * (4.0 + 0.25 * len(rows.x) + 2.0 * len(rows.z))

    @cached_property
    def coef_prior(self) -> JointPrior:
        """The prior of the coefficients in y; the dispersion's part is θ's."""
        return replace(self.prior.on(self.origin, self.basis), dispersion=LogScaleDensity())

    @cached_property
    def compiled(self) -> Problem:
        model, family, design = self.model, self.model.family, self.model.design
        rows, shapes = family.rows(model.response), family.shape_rows(model.response)
        source, count = rows.source, len(rows.source)
        columns = [np.empty((0, count))]
        index = np.empty((int(self.terms[:, 0].sum()), count), np.uint32)
        for term, back, (width, _, column, levels, first, _) in zip(
            model.random, self.theta_prior.backs, self.terms, strict=True
        ):
            columns.append(_at(term.design.mapped(back), source))
            starts = first + levels * np.arange(width)[:, None]
            index[column : column + width] = starts + term.grouping.codes[source]
        spread = self._spread()
        shape_rows = np.array(shapes[1:]) if len(spread) else tally(shapes)
        mixed_rows = MixedRows(
            _at(design.mapped(self.basis), source),
            _copy(np.concatenate(columns)),
            index,
            (design.offset + design.matrix @ self.origin)[source],
            Terms(_copy(rows[1:]), _copy(spread[:, source]), row_loop(family.row_term).address),
            Terms(
                _copy(shape_rows),
                _copy(spread),
                shape_loop(family.shape_term).address if family.dispersion else 0,
            ),
        )
        power = -2.0 if family.dispersion == "sigma" else float(family.continuous)
        theta, coef = self.theta_prior.compiled, self.coef_prior.compiled
        return Problem(mixed_rows, theta, coef, power, self.exact, family.dispersion is not None)

    def _spread(self) -> Floats:
        design = self.model.dispersion
        if design is None:
            return np.zeros((0, len(self.model.rows)))
        slopes = design.mapped(self.theta_prior.dispersion.back[:, :-1])
        return np.vstack([design.offset - design.offset.mean(), slopes])

    def coef(self, points: Floats) -> Floats:
        """The user's coefficients at each point along the last axis."""
        return points[..., self.effects : self.size] @ self.basis.T + self.origin

    def parameters(self, points: Floats) -> Parameters:
        """The user's parameters at each row of ``points``."""
        terms, thetas = range(len(self.terms)), points[:, self.size :]
        back, shift, _ = self.theta_prior.dispersion
        dispersion = thetas[:, self.slopes.start :] @ back.T + shift
        if self.model.dispersion is None:
            dispersion = thetas[:, thetas.shape[1] - bool(self.model.family.dispersion) :]
        effects = tuple(self._term_effects(points, t) for t in terms)
        roots = tuple(self._roots(thetas, t) for t in terms)
        return Parameters(self.coef(points), dispersion, effects, roots)

    def _term_effects(self, points: Floats, term: int) -> Floats:
        width, _, _, levels, first, _ = self.terms[term]
        own = points[:, first : first + width * levels].reshape(-1, width, levels)
        back = self.theta_prior.backs[term]
        return (own * back[0, 0] if width == 1 else back @ own).mT

    def _roots(self, thetas: Floats, term: int) -> Floats:
        row = self.terms[term : term + 1].copy()
        row[0, 2], width = 0, row[0, 0]
        roots = np.zeros((len(thetas), width, width))
        fill_each_root(self.theta_prior.compiled._replace(terms=row), _copy(thetas), roots)
        return self.theta_prior.backs[term] @ roots


@jit
def fill_each_root(prior: CompiledTheta, thetas: Floats, roots: Floats) -> None:
    """``fill_roots`` at each row of ``thetas``."""
    for i in range(len(thetas)):
        fill_roots(prior.terms, prior.knees, thetas[i], roots[i])


def _copy(values: Any) -> Floats:
    """Numba compiles anew for each memory layout."""
    return np.require(values, float, ["C", "W"])


def _at(columns: Floats, source: Integers) -> Floats:
    """These rows of some columns, with no second copy if they are all the rows."""
    is_all = np.array_equal(source, np.arange(columns.shape[1]))
    return _copy(columns if is_all else columns[:, source])


def _least_squares(model: Model, prior: JointPrior) -> Start:
    design, response, family = model.design, model.response, model.family
    sizes = response.weights * response.trials
    shares = sizes / sizes.sum()
    wanted = family.rough_predictor(response) - design.offset
    # The prior's rows weigh little; they only settle aliased columns.
    lengths = np.linalg.norm(design.moments, axis=0) + 1e-300
    ridge = prior.root / (np.linalg.norm(prior.root / lengths, axis=1, keepdims=True) + 1e-300)
    stacked = np.vstack([design.moments, ridge * (1e-3 if design.aliased else 0.0)])
    basis = np.linalg.inv(np.linalg.qr(stacked, mode="r"))
    columns = design.mapped(basis)
    solution = columns @ (shares * wanted)
    sd = math.sqrt(family.unit_variance)
    if family.has_many_modes and not design.aliased:  # One outlier can take least squares anywhere.
        surface = RobustSurface(model)
        with np.errstate(all="ignore"):
            best = surface.maxima.thetas[:1]
        typical = float(np.median(np.abs(response.y - surface.predictors(best).eta)))
        return Start(surface.coefficients(best)[0], basis, typical or 1.0)
    if family.continuous:
        sd = math.sqrt(shares @ (wanted - solution @ columns) ** 2) or 1.0
    return Start(basis @ solution, basis, sd)
