"""exp(h) of any joint density as a target: no priors, and the variances held or weighted flat."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import log_expit

from marglik.errors import EstimationError, InputError, unknown
from marglik.likelihood.fixing import adjustment_power
from marglik.likelihood.joint.estimate import calculating, estimate_joint, warped
from marglik.likelihood.joint.search import Summit
from marglik.models.latent import Latent
from marglik.models.own_latent import LatentModel
from marglik.models.separation import separating_names
from marglik.models.structured.formula_latent import FormulaLatent
from marglik.numerics.arrays import Flags, Floats
from marglik.samplers.latent.frames import EDGE, Frames, Outer, Weighted
from marglik.samplers.latent.given import at_values, entry_places, held_entries, named_places
from marglik.samplers.latent.integral import Integral
from marglik.samplers.latent.plateaus import Plateau, plateaus
from marglik.samplers.latent.target import LatentTarget, Prior
from marglik.samplers.mixed.h_likelihood import RULES

# A plateau this far under the maximum is out of any chain's reach.
_DEEP = 25.0
# With this much information in the log of each variance, a maximum is surely one.
_SHARP = 10.0
# The adjustment is weakened as for three, two and one spare levels.
_POWERS = (*map(adjustment_power, (3, 2, 1)), 0.2)
_POSTERIOR = "Sample the posterior, which proper priors make proper."


class HTarget(NamedTuple):
    """The target, and what was done to get it; ``fixed`` has what is held, by entry."""

    target: LatentTarget
    rule: str
    description: str
    fixed: Mapping[str, float]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Lift:
    """The log of the variances' product: ``slopes`` on logs, and a logit's Jacobian on shares."""

    slopes: Floats
    shares: Floats

    def __call__(self, coordinates: Floats) -> Floats:
        return (
            coordinates @ self.slopes
            + (log_expit(coordinates) + log_expit(-coordinates)) @ self.shares
        )

    def times(self, powers: Any) -> Self:
        return type(self)(powers * self.slopes, powers * self.shares)


@dataclass(frozen=True, eq=False)
class _Roles:
    """What each parameter is that a model, with its coefficients random, has left."""

    model: Latent

    @cached_property
    def outer(self) -> Outer:
        return Outer(self.model)

    @cached_property
    def fitted(self) -> Summit:
        return Weighted(self.model).summit()

    @cached_property
    def _is_share(self) -> Flags:
        return np.isfinite(self.outer.layout.upper - self.outer.layout.lower)

    @cached_property
    def _plateaus(self) -> list[list[Plateau]]:
        """In a user's model, a deep one of a mean's parameter does not count."""
        found, is_own = [], isinstance(self.model, LatentModel)
        can_be_variance = warped(self.model) | bool(self.model.random)
        for j, is_share in zip(self.outer.places, self._is_share, strict=True):
            is_asked = can_be_variance[j] and not is_share
            ends = plateaus(Weighted(self.model), self.fitted.state, j) if is_asked else []
            found.append([p for p in ends if not is_own or p.of_effects or p.depth < _DEEP])
        return found

    @cached_property
    def variances(self) -> Flags:
        """Those that the default holds. A user's bounded share has flat weight, and is sampled."""
        levels_off = np.array([bool(ends) for ends in self._plateaus], bool)
        return levels_off | (self._is_share & (not isinstance(self.model, LatentModel)))

    @property
    def notes(self) -> tuple[str, ...]:
        """Of a user's parameters that are held, though they do not seem to be variances."""
        pairs = zip(self.outer.layout.names, self._plateaus, strict=True)
        return tuple(
            f"The likelihood levels off along {name}, so that is held too, and no interval allows "
            "for its error. The posterior would."
            for name, ends in (pairs if isinstance(self.model, LatentModel) else ())
            if ends and not any(end.of_effects for end in ends)
        )

    @cached_property
    def coefficients(self) -> Flags:
        """Those of a user's model that look like coefficients, and were not declared random."""
        is_free = ~(self.variances | warped(self.model)[self.outer.places])
        return is_free & isinstance(self.model, LatentModel)

    @cached_property
    def lift(self) -> Lift:
        slopes = [
            -ends[0].side * ends[0].rate if len(ends) == 1 else 0.0 for ends in self._plateaus
        ]
        shares = [max(p.rate for p in ends) if len(ends) == 2 else 0.0 for ends in self._plateaus]
        return Lift(np.array(slopes), np.array(shares) + self._is_share)

    def lifted(self, power: float) -> Summit | None:
        """The maximum of the restricted likelihood times a power of the variances, if any."""
        point, places = self.fitted.state.point.copy(), self.outer.places
        for j, ends, is_share in zip(places, self._plateaus, self._is_share, strict=True):
            if is_share or len(ends) == 2:
                point[j] = np.clip(point[j], -3, 3)
            elif ends and ends[0].side * (point[j] - ends[0].foot) > 0:
                point[j] = ends[0].foot
        lift, start = self.lift.times(power * self.variances), point[places]
        tilt = np.zeros(len(places))
        with suppress(EstimationError, np.linalg.LinAlgError):
            for _ in range(60):
                criterion = Weighted(self.model, replace(lift, slopes=lift.slopes + tilt))
                summit = criterion.summit(point)
                point = summit.state.point
                ran = np.abs(point[places] - start)[self.variances].max(initial=0)
                if not summit.converged or ran > EDGE - 4:
                    return None
                before, tilt = tilt, self._restriction(summit)
                if np.abs(tilt - before).max(initial=0) < 1e-4:
                    return summit
        return None

    def is_bounded(self, summit: Summit, power: float) -> bool:
        """Whether the criterion falls away beyond that maximum, so a greater power has one."""
        is_sharp = (summit.information.diagonal()[self.variances] > _SHARP).all()
        return bool(is_sharp) or self.lifted(power + 0.1) is not None

    def _restriction(self, summit: Summit) -> Floats:
        """The slope that integrating undeclared coefficients adds (Cox and Reid 1987)."""
        places, tilt = self.outer.places, np.zeros(len(self.variances))
        search = Weighted(self.model).search(places[self.coefficients])
        guess = summit.information[np.ix_(self.coefficients, self.coefficients)]
        for k in np.flatnonzero(~self.coefficients & self.coefficients.any()):
            for side in (-1, 1):
                step = 0.05 * side * np.eye(1, self.model.size, places[k])[0]
                state = search.criterion(summit.state.point + step)
                information = search.information(state, search.scales(state), guess)
                tilt[k] -= 5 * side * np.linalg.slogdet(information).logabsdet
        return np.where(np.isfinite(tilt), tilt, 0.0)


def h_target(model: Latent, theta: Any) -> HTarget:
    """The h-likelihood under a named rule, or at the user's values."""
    if isinstance(model, FormulaLatent) and model.model.outcome is None:
        _refuse_level(separating_names(model.model, np.eye(len(model.model.coef_names))))
    with calculating(model):
        if not isinstance(theta, str):
            return _at_given_values(model, theta)
        if theta not in RULES:
            raise unknown("theta", theta, RULES)
        if theta.startswith("plug-in"):
            found = estimate_joint(model if theta == "plug-in-ml" else model.restricted())
            return _holding(model, _converged(found.summit), True, theta, RULES[theta])
        roles = _Roles(model.restricted())
        if theta == "reml":
            point = _converged(roles.fitted)
            return _holding(roles.model, point, ~roles.coefficients, theta, RULES[theta])
        return _flat(roles, theta) if theta.startswith("flat") else _adjusted(roles, theta)


def _converged(summit: Summit) -> Floats:
    if not summit.converged:
        raise EstimationError(f"The fit has no maximum at which to hold anything. {_POSTERIOR}")
    return summit.state.point


def _adjusted(roles: _Roles, rule: str) -> HTarget:
    for power in _POWERS:
        # With two spare levels the full adjustment only levels off, and a search stops anywhere.
        if (summit := roles.lifted(power)) and (power < 1 or roles.is_bounded(summit, power)):
            break
    else:
        raise EstimationError(f"The adjusted likelihood has no maximum. {_POSTERIOR}")
    held, description = ~roles.coefficients, RULES[rule]
    if rule == "adjusted":
        held = roles.variances
        description = f"{description}; " * bool(held.any()) + "the rest sampled, with flat weight"
        description += " (on the log of a positive one)"
    weight = roles.lift.times(1.0 * ~held)
    found = _holding(roles.model, summit.state.point, held, rule, description, weight)
    note = f"So few effects inform a variance that the adjustment is weakened to {power:.2g}."
    return found._replace(notes=(note,) * (power < 1) + roles.notes)


def _flat(roles: _Roles, rule: str) -> HTarget:
    power = 1.0 if rule == "flat-variance" else 0.5
    if (summit := roles.lifted(power)) is None or not roles.is_bounded(summit, power):
        mend = "Use theta='flat-sd', or the default." if power == 1 else "Use the default."
        raise InputError(f"With theta={rule!r} the target has no finite integral. {mend}")
    weight = replace(roles.lift, slopes=power * roles.lift.slopes)
    return _holding(roles.model, summit.state.point, False, rule, RULES[rule], weight)


def _of_entries(outer: Outer, weight: Lift | None, free: Flags, values: Any, count: int) -> Any:
    """A weight on the free coordinates, as a density of their values."""
    layout, entries = outer.layout, outer.joined(values, count)
    coordinates = np.where(free, outer.coordinates(entries), 0.0)
    above, below = entries - layout.lower, layout.upper - entries
    logs = sum(np.log(np.where(free & np.isfinite(gap), gap, 1.0)) for gap in (above, below))
    return (0.0 if weight is None else weight(coordinates)) - np.sum(logs, axis=1)


def _holding(
    model: Latent,
    point: Floats,
    held: Flags | bool,
    rule: str,
    description: str,
    weight: Lift | None = None,
) -> HTarget:
    outer, criterion = Outer(model), Weighted(model, weight)
    free = ~np.broadcast_to(held, len(outer.places))
    summit = criterion.summit(point, outer.places[free])
    frames = Frames.about(criterion, summit, outer.places[free])
    _require_finite_integral(criterion, summit, frames, free)
    values = outer.entries(frames.center[None, outer.places])[0][0]
    prior = Prior(partial(_of_entries, outer, weight, free))
    target = LatentTarget.of(outer.layout, Integral(frames), prior)
    fixed = held_entries(model, frames.center, outer.places[~free])
    return HTarget(target.keeping(np.flatnonzero(free), values), rule, description, fixed)


def _require_finite_integral(
    criterion: Weighted, summit: Summit, frames: Frames, free: Flags
) -> None:
    """Far out along each coefficient and each parameter that is sampled, h must have fallen."""
    model, state, places = frames.model, summit.state, frames.outer.places
    covariance, level = frames.spread @ frames.spread.T, []
    for k in np.flatnonzero(free):
        for side in (-6, 6):
            step = side * covariance[k] / np.sqrt(covariance[k, k])
            with suppress(np.linalg.LinAlgError):
                if criterion(frames.start(state.point[places] + step)).value > state.value - 0.5:
                    level.append(places[k])
    for j in np.intersect1d(model.places(model.coefficients), criterion.inner):
        assert state.factor is not None
        unit = 1.0 * (criterion.inner == j)
        step, points = state.factor.solve(unit[None])[0], np.tile(state.point, (3, 1))
        points[:, criterion.inner] += np.outer([0, -6, 6], step / np.sqrt(step @ unit))
        here, *far = model.joint.log_density(points)
        level += [j] * any(value > here - 0.5 for value in far)
    _refuse_level([model.layout.names[j] for j in level[:1]])


def _refuse_level(names: list[str]) -> None:
    if names:
        raise InputError(
            f"The h-likelihood has no finite integral: it does not die away along "
            f"{', '.join(names)}, as when data are separated. {_POSTERIOR}"
        )


def _at_given_values(model: Latent, theta: Any) -> HTarget:
    if not hasattr(theta, "items"):
        raise InputError(f"theta must be a dict of values by name, or one of: {', '.join(RULES)}.")
    given = named_places(model, theta)
    if not {name for name, _ in given} & set(model.coefficients):
        model = model.restricted()
    roles = _Roles(model)
    point, coordinates = at_values(model, roles.fitted.state.point, given)
    held, places = np.isin(roles.outer.places, coordinates), roles.outer.places
    needed = held_entries(model, point, places[roles.variances | held])
    if missing := [name for name in needed if entry_places(model)[name] not in given]:
        raise InputError(f"theta needs a value for {'; '.join(missing)} too.")
    weight = roles.lift.times(1.0 * ~held)
    found = _holding(model, point, held, "given", "parameters at the values given", weight)
    return found._replace(fixed={name: given[entry_places(model)[name]] for name in found.fixed})
