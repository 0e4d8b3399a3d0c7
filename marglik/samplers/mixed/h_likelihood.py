"""exp(h) as a target: no priors, and the variance parameters held fixed or given flat weight."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from marglik.errors import EstimationError, InputError, unknown
from marglik.likelihood.estimation import Estimate, Method, Settings, estimate
from marglik.likelihood.fixing import Pivot, adjusted_maximum, adjustment_power, within_groups
from marglik.likelihood.infinite import effects_separate
from marglik.likelihood.mode import Mode
from marglik.models.model import Model
from marglik.models.naming import Naming
from marglik.models.parameters import Parameters
from marglik.models.priors import Flat, Jeffreys, LogScaleDensity, Priors
from marglik.models.propriety import one_sided, spare_levels, too_few_levels
from marglik.models.separation import separating_names
from marglik.models.theta import NORMAL
from marglik.numerics.arrays import Floats
from marglik.samplers.mixed.target import MixedTarget

RULES = {
    "adjusted": "variances at the maximum of the restricted likelihood times their determinant",
    "adjusted-reml": "dispersions at the maximum of the restricted likelihood times the variances",
    "reml": "dispersions at their REML estimates",
    "plug-in": "all parameters at their REML estimates",
    "plug-in-ml": "all parameters at their ML estimates",
    "flat-variance": "variances sampled, with flat weight",
    "flat-sd": "standard deviations sampled, with flat weight",
}
# With fewer, fixed variances covered one-sided groups' means as seldom as 91 times in 100.
_FEW_LEVELS = 8
_POSTERIOR = "Sample the posterior, which its priors make proper."


class Held(NamedTuple):
    """In the user's terms: a root of each covariance, and the log dispersion's coefficients."""

    roots: list[Floats]
    dispersion: Floats


@dataclass(frozen=True, eq=False)
class HTarget:
    """The target, and what was done to get it.

    Attributes
    ----------
    fixed
        What is held, by the names of ``Fit.parameters``.
    pivot, center
        If σ is drawn by its pivot: that, and the mode about which y then stretches.
    """

    target: MixedTarget
    rule: str
    description: str
    fixed: Mapping[str, float]
    notes: tuple[str, ...] = ()
    pivot: Pivot | None = None
    center: Floats = field(default_factory=lambda: np.zeros(0))

    def finish(self, points: Floats, rng: Generator) -> Floats:
        """Draws of the h-likelihood, from those of the target."""
        if self.pivot is None:
            return points
        ratios = np.sqrt(self.pivot.squares / rng.chisquare(self.pivot.df, len(points)))
        stretched, size = points.copy(), len(self.center)
        stretched[:, :size] = self.center + ratios[:, None] * (points[:, :size] - self.center)
        stretched[:, -1] += np.log(ratios)
        return stretched


def h_target(model: Model, theta: Any) -> HTarget:
    """The h-likelihood under a named rule, or at the user's values."""
    model = model.with_priors(Priors(Flat()))
    if not isinstance(theta, str):
        return _at_given_values(model, theta)
    if theta not in RULES:
        raise unknown("theta", theta, RULES)
    require_no_separation(model)
    if theta.startswith("flat"):
        return _sampled(model, theta)
    if theta.startswith("adjusted"):
        return _adjusted(model, theta)
    mode = _fitted(model, "ml" if theta == "plug-in-ml" else "reml").final.mode
    held, coef = _held_at(mode), {}
    if theta != "reml":
        values = mode.curvature.h.coef_back @ mode.parameters[mode.curvature.h.coef]
        coef = dict(zip(model.coef_names, values.tolist(), strict=True))
    target = _holding(model, held, coef)
    return HTarget(target, theta, RULES[theta], coef | _named(model, held))


def require_no_separation(model: Model) -> None:
    """Refuse data under which flat weight on the coefficients has no finite integral."""
    if names := separating_names(model, np.eye(len(model.coef_names))):
        raise InputError(
            f"The h-likelihood has no finite integral: the data are separated along "
            f"{', '.join(names)}. Drop or merge that term. Or: {_POSTERIOR}"
        )


def _fitted(model: Model, method: Method) -> Estimate:
    found = estimate(model, Settings(method))
    if effects_separate(found.h, found.final.mode) or not found.maximum.converged:
        raise EstimationError(
            "The variances have no finite estimate at which to hold them. Simplify the random "
            f"terms. Or: {_POSTERIOR}"
        )
    return found


def _adjusted(model: Model, rule: str) -> HTarget:
    powers, notes, shaky = [], [], ""
    for term in model.random:
        spare, group = spare_levels(model, term, np.eye(len(model.coef_names))), term.grouping.name
        if spare < 1:
            raise too_few_levels(group, spare, 1, f"Make it a fixed effect. Or: {_POSTERIOR}")
        powers.append(adjustment_power(spare))
        if spare < _FEW_LEVELS and one_sided(model, term.grouping.codes).any():
            shaky = group
    if shaky and rule == "adjusted":
        note = (
            f"Some levels of {shaky} have one-sided responses, so their intervals rest on a "
            "variance that few levels inform. It is sampled, as by theta='flat-sd', and not fixed."
        )
        with suppress(InputError):
            sampled = _sampled(model, "flat-sd")
            return replace(sampled, notes=(*sampled.notes, note))
    restricted = _fitted(model, "reml")
    mode = adjusted_maximum(restricted, powers)
    if mode is None:
        powers = [power / 2 for power in powers]
        mode = adjusted_maximum(restricted, powers)
    if mode is None:
        raise EstimationError(f"The adjusted likelihood has no maximum. {_POSTERIOR}")
    for term, power in zip(model.random, powers, strict=True):
        if power < 1:
            notes.append(
                f"So few levels of {term.grouping.name} inform its variance that the adjustment is "
                f"weakened to the power {power:.2g}."
            )
    held = _held_at(mode)
    target, fixed = _holding(model, held), _named(model, held)
    found = HTarget(target, rule, RULES[rule], fixed, tuple(dict.fromkeys(notes)))
    if rule != "adjusted" or not math.isnan(target.theta_prior.dispersion.level):
        return found
    if not target.exact:
        return _with_free_shape(found)
    pivot = within_groups(mode)
    if pivot.df < 0.99:
        note = "No degrees of freedom are left within groups, so sigma is fixed too."
        return replace(found, notes=(*found.notes, note))
    h, sigma = mode.curvature.h, math.exp(target.theta[-1])
    center = [
        mode.u[at].reshape(-1, len(root)).T
        for at, root in zip(h.structure.effects, held.roots, strict=True)
    ]
    coef = np.linalg.solve(target.basis, h.coef_back @ mode.parameters[h.coef] - target.origin)
    ratios = {f"{k} / sigma": v / sigma for k, v in fixed.items() if k.startswith("sd ")}
    return replace(
        found,
        description=f"{found.description}, as ratios to σ², which is drawn by its pivot on "
        f"{pivot.df:.4g} degrees of freedom",
        fixed=ratios | {k: v for k, v in _without_level(found).items() if not k.startswith("sd ")},
        pivot=pivot,
        center=np.concatenate([*(part.ravel() for part in center), coef]),
    )


def _without_level(found: HTarget) -> dict[str, float]:
    """What stays fixed when the dispersion's overall level varies."""
    names = _dispersion_names(found.target.model)
    moved = found.target.theta_prior.dispersion.back[:, -1] if len(names) > 1 else [1.0]
    varying = [name for name, rate in zip(names, moved, strict=True) if abs(rate) > 1e-9]
    return {name: value for name, value in found.fixed.items() if name not in varying}


def _with_free_shape(found: HTarget) -> HTarget:
    """A shape has no pivot, so it is sampled; held fixed, it costs small samples their coverage.

    The weight is flat in 1 / √shape, because a count's likelihood does not vanish as that does.
    """
    target, model = found.target, found.target.model
    if np.sum(~one_sided(model, np.arange(len(model.rows)))) < len(model.coef_names) + 3:
        note = f"Too few rows show the {model.family.dispersion}, so it is fixed."
        return replace(found, notes=(*found.notes, note))
    has_sigma = model.family.dispersion == "sigma"
    level = LogScaleDensity(slope=0.0 if has_sigma else -0.5)
    compiled = target.theta_prior.compiled._replace(level=level)
    freed = replace(
        target,
        theta_prior=replace(target.theta_prior, compiled=compiled),
        # A shape's estimate may be infinite.
        theta=target.theta if has_sigma else np.append(target.theta[:-1], 0.0),
        free=np.append(target.free[:-1], True),
    )
    name, flat = ("scale", "log σ") if has_sigma else ("shape", "1 / √shape")
    description = f"{found.description}; the {name} sampled, with flat weight on {flat}"
    return replace(found, target=freed, description=description, fixed=_without_level(found))


def _sampled(model: Model, rule: str) -> HTarget:
    """Flat in β, the log dispersion, the correlations, and the variances or their roots.

    These are of standardised columns, so that a covariate's origin does not matter.
    """
    family, power = model.family, 1.0 if rule == "flat-variance" else 0.5
    shape = Jeffreys() if family.dispersion == "shape" else None
    target = MixedTarget.posterior(model.with_priors(Priors(Flat(), shape=shape)))
    compiled = target.theta_prior.compiled
    scales = np.tile([*LogScaleDensity(slope=2 * power), 0.0, 1.0], (len(compiled.scales), 1))
    compiled = compiled._replace(scales=scales, spread=compiled.spread[:0])
    target = replace(target, theta_prior=replace(target.theta_prior, compiled=compiled))
    for term in model.random:
        spare = spare_levels(model, term, np.eye(len(model.coef_names)))
        if spare < (needed := round(2 * power * len(term.names)) + 1):
            mend = "Use theta='flat-sd', or the default." if power == 1 else "Use the default."
            raise too_few_levels(term.grouping.name, spare, needed, mend)
    found = HTarget(target, rule, RULES[rule], {})
    no_integral = f"With theta={rule!r} the target has no finite integral"
    if family.continuous:
        try:
            target.require_proper()
        except InputError as error:
            cause = str(error).partition(": ")[2].partition(". ")[0]
            raise InputError(f"{no_integral}: {cause}. Use the default.") from None
        return found
    mode = adjusted_maximum(_fitted(model, "reml"), [power] * len(model.random))
    if mode is None:
        raise InputError(f"{no_integral}. {_POSTERIOR}")
    if not family.dispersion:
        return found
    held = _held_at(mode)
    values = _named(model, held)
    fixed = {name: values[name] for name in _dispersion_names(model)}
    found = replace(found, target=_with_dispersion(target, held.dispersion), fixed=fixed)
    return _with_free_shape(found) if target.free[-1] else found


def _held_at(mode: Mode) -> Held:
    h, values = mode.curvature.h, mode.parameters
    roots = [h.effect_back[t] @ h.root(values, t) for t in range(len(h.terms))]
    return Held(roots, h.spread_back @ values[h.spread])


def _with_dispersion(target: MixedTarget, coefficients: Floats) -> MixedTarget:
    theta, free, own = target.theta.copy(), target.free.copy(), slice(target.slopes.start, None)
    back, shift, _ = target.theta_prior.dispersion
    if target.model.dispersion is None:
        theta[len(theta) - len(coefficients) :] = coefficients
    else:
        theta[own][free[own]] = np.linalg.solve(back[:, free[own]], coefficients - shift)
    free[own] = False
    return replace(target, theta=theta, free=free)


def _holding(model: Model, held: Held, coef: Mapping[str, float] | None = None) -> MixedTarget:
    """The target with θ fixed. Normal effects become standard ones, so Σ may be singular."""
    positions = {model.coef_names.index(name): value for name, value in (coef or {}).items()}
    target = MixedTarget.posterior(model.pinned(positions) if positions else model)
    target = _with_dispersion(target, held.dispersion)
    theta, terms, backs = target.theta.copy(), target.terms.copy(), list(held.roots)
    theta[: target.slopes.start] = 0.0
    for t, (term, root) in enumerate(zip(terms, held.roots, strict=True)):
        if not root.any():
            term[5] = NORMAL
        if term[5] != NORMAL:
            theta[term[1]], backs[t] = math.log(abs(root[0, 0])), np.ones((1, 1))
    compiled = target.theta_prior.compiled._replace(terms=terms)
    theta_prior = replace(target.theta_prior, compiled=compiled, backs=tuple(backs))
    return replace(target, theta_prior=theta_prior, theta=theta, free=np.zeros(len(theta), bool))


def _dispersion_names(model: Model) -> list[str]:
    naming = Naming(model)
    return naming.names[naming.spread]


def _named(model: Model, held: Held) -> dict[str, float]:
    """A correlation beside a zero variance is given as 0."""
    naming, roots = Naming(model), tuple(root[None] for root in held.roots)
    batch = Parameters(np.zeros((1, 0)), held.dispersion[None], (), roots)
    values = np.nan_to_num(naming.values(batch)[0]).tolist()
    return dict(zip(naming.names[naming.coef.stop :], values, strict=True))


def _at_given_values(model: Model, theta: Any) -> HTarget:
    if not hasattr(theta, "items"):
        raise InputError(f"theta must be a dict of values by name, or one of: {', '.join(RULES)}.")
    needed = Naming(model).names[len(model.coef_names) :]
    given: dict[str, float] = {}
    for key, value in theta.items():
        alone = [name for name in needed if name.startswith(f"{key} ")]
        name = alone[0] if len(alone) == 1 and key not in (*needed, *model.coef_names) else key
        if name not in (*needed, *model.coef_names):
            raise unknown("parameter", key, [*needed, *model.coef_names])
        given[name] = _checked(model, name, value)
    if missing := [name for name in needed if name not in given]:
        raise InputError(f"theta needs a value for {'; '.join(missing)} too.")
    roots = []
    for term in model.random:
        group, names = term.grouping.name, term.names
        matrix = np.eye(len(names))
        for j, k in combinations(range(len(names)), 2):
            matrix[j, k] = matrix[k, j] = given[f"corr {group} {names[j]},{names[k]}"]
        sizes, axes = np.linalg.eigh(matrix)
        if sizes[0] < -1e-9:
            raise InputError(f"No effects of {group} can have those correlations; change them.")
        scales = [term.distribution.scale(given[f"sd {group} {name}"]) for name in names]
        roots.append(np.array(scales)[:, None] * axes * np.sqrt(np.maximum(sizes, 0)))
    dispersion = np.array([given[name] for name in _dispersion_names(model)])
    held = Held(roots, np.log(dispersion) if model.dispersion is None else dispersion)
    target = _holding(model, held, {k: v for k, v in given.items() if k in model.coef_names})
    require_no_separation(target.model)
    return HTarget(target, "given", "parameters at the values given", given)


def _checked(model: Model, name: str, value: Any) -> float:
    number = float(value) if isinstance(value, int | float | np.number) else math.inf
    valid, need = math.isfinite(number), "a finite number"
    if name in model.coef_names:
        pass
    elif name.startswith("corr "):  # A fit gives NaN beside a variance of zero.
        number = 0.0 if math.isnan(number) else number
        valid, need = abs(number) <= 1, "from -1 to 1"
    elif name.startswith("sd "):
        valid, need = valid and number >= 0, "0 or more"
    elif model.dispersion is None:
        valid, need = valid and number > 0, "positive"
    if not valid:
        raise InputError(f"theta gives {name} the value {value!r}; it must be {need}.")
    return number
