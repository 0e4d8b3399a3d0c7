"""The comparison that hypotheses on a user's own model make, or that two such models do."""

import math
from dataclasses import replace
from functools import cache, partial
from itertools import compress

import numpy as np

from marglik.bayesfactor.comparison import Bounds, Comparison, Nesting, Quantity, Side
from marglik.bayesfactor.cross_check import cross_check
from marglik.bayesfactor.custom_checks import (
    UNCHECKED,
    Own,
    improper_entries,
    is_independent,
    posterior_of,
    refuse_improper,
    require_same_data,
    require_shared_improper_parts,
    target_of,
)
from marglik.bayesfactor.estimate import Estimate
from marglik.bayesfactor.linear import Solution, nonempty
from marglik.bayesfactor.prior_share import Constant, union
from marglik.bayesfactor.quantities import linear_forms
from marglik.bayesfactor.sampled import Sampled
from marglik.bayesfactor.statements import parse, solved, spelled_out
from marglik.errors import InputError
from marglik.models.custom import Layout
from marglik.models.latent import Latent
from marglik.models.region import Region
from marglik.numerics.arrays import Floats, Integers
from marglik.samplers.constrained import Constrained
from marglik.samplers.custom import CustomTarget
from marglik.samplers.density import Density
from marglik.samplers.runner import Runner

_WIDEST = 1e8
_OWN_NULL = (
    "Give the smaller model its own prior: pass it as null, as a CustomModel's "
    "fixing({name: value}, log_prior) makes it."
)


def _prior_slice(raw: CustomTarget, entries: Integers, values: Floats) -> CustomTarget:
    """The prior as a density of these of its parameters, the rest of the entries being held."""
    whole = CustomTarget.of(raw.layout, None, raw.own_prior)
    held = values if raw.prior_at is None else raw.prior_at.copy()
    held[raw.kept] = values[raw.kept]
    return whole.keeping(raw.kept[entries], held)


def _log_integral(sampled: Sampled) -> Estimate:
    try:
        verdict = cross_check(sampled, "importance", None, None, goal=2e-4)
    except InputError:
        raise InputError(
            "The prior has no finite integral that can be found, so the hypothesis has no prior of "
            f"its own. Make log_prior proper. Or: {_OWN_NULL}"
        ) from None
    return verdict.estimates["importance"]


def _linear(entries: Integers, sampled: Sampled) -> Density:
    """The target whitened, with these parameters on their own scale."""
    raw = target_of(sampled)
    plain = replace(raw, unwarped=np.isin(np.arange(raw.dimension), entries))
    proposal = sampled.pilot.proposal
    steps = np.vstack([proposal.factor.T, -proposal.factor.T, 0 * proposal.mean])
    near = plain.parameters_of(raw.values(sampled.target.parameters(proposal.mean + 0.1 * steps)))
    return plain.moved(near[-1], 5 * (near[: raw.dimension] - near[raw.dimension : -1]).T)


def _limits(layout: Layout, entries: Integers) -> Floats:
    """The bounds of these entries, as inequalities on all."""
    unit = np.eye(len(layout.names))[entries]
    above = np.column_stack([unit, -layout.lower[entries]])
    rows = np.vstack([above, np.column_stack([-unit, layout.upper[entries]])])
    return rows[np.isfinite(rows[:, -1])]


def _with_limits(raw: CustomTarget, rows: Floats, entries: Integers) -> Floats:
    """Inequalities on a target's parameters, after the bounds of these among them."""
    return np.vstack([_limits(raw.layout, raw.kept[entries])[:, [*raw.kept, -1]], rows])


def _inherited(layout: Layout, solution: Solution) -> Floats:
    """The bounds of entries that are tied to the kept ones, where those do not imply them."""
    tied = np.setdiff1d(np.flatnonzero(solution.basis.any(axis=1)), solution.kept)
    rows = solution.restate(_limits(layout, tied))
    ends = np.where(rows[:, :-1] > 0, layout.lower[solution.kept], layout.upper[solution.kept])
    least = (rows[:, :-1] * np.where(rows[:, :-1] == 0, 0.0, ends)).sum(axis=1) + rows[:, -1]
    return rows[least < 0]


def _share(
    raw: CustomTarget, rows: Floats, entries: Integers, at: Floats, runner: Runner
) -> Estimate:
    """The log prior probability of some inequalities, with all but ``entries`` held at ``at``."""
    prior = Sampled(_prior_slice(raw, entries, at), runner)
    own = rows[:, [*entries, -1]]
    whole, involved = _log_integral(prior), np.flatnonzero(own[:, :-1].any(axis=0))
    inside: Density
    if (np.count_nonzero(own[:, :-1], axis=1) <= 1).all():
        spread = rows @ np.eye(len(raw.held) + 1)[[*raw.kept, -1]]
        inside = replace(target_of(prior), layout=raw.layout.narrowed(spread))
    else:
        region = Region.of(_with_limits(target_of(prior), own, involved))
        assert region is not None
        with np.errstate(all="ignore"):
            linear = _linear(involved, prior)
        if not np.abs(linear.basis).max() < _WIDEST * np.abs(at).max():
            raise InputError(
                "The prior spans so many orders of magnitude that the constraint's probability "
                "cannot be found. Use a less diffuse prior."
            )
        inside = Constrained.of(linear, region, Constant(0.0))
    return _log_integral(Sampled(inside, runner)) - whole


def _bounds(free: Sampled, rows: Floats, entries: Integers, improper: list[str]) -> Bounds:
    """One piece of a region, whose inequalities involve only these parameters."""
    raw, typical, runner = target_of(free), free.typical(16), free.runner
    region = Region.of(_with_limits(raw, rows, entries))
    assert region is not None
    refuse_improper([name for j in raw.kept[entries] if (name := raw.layout.names[j]) in improper])
    share = _share(raw, rows, entries, raw.values(typical)[0], runner)
    if not is_independent(raw, entries, typical):
        # It may yet be the same wherever the others are, as a sign is under any scale.
        others = raw.values(typical[1:3] + np.array([[2.0], [-2.0]]))
        gaps = [_share(raw, rows, entries, at, runner) - share for at in others]
        if any(abs(gap.value) > 4 * gap.mcse for gap in gaps):
            share = _share(raw, rows, np.arange(raw.dimension), others[0], runner)
    return Bounds((region,), Constant(share.value), Estimate(0.0, share.mcse, share.doubt))


def _smaller(full: Sampled, solution: Solution) -> tuple[Sampled, Estimate]:
    """The model under some equalities, with the marginal prior of what is left; and its error."""
    raw, typical, kept = target_of(full), full.typical(16), np.array(solution.kept, np.int64)
    gone, layout = np.setdiff1d(raw.kept, kept), raw.layout
    outside = (solution.origin < layout.lower) | (solution.origin > layout.upper)
    if (outside := outside & ~solution.basis.any(axis=1)).any():
        raise InputError(
            f"The hypothesis puts {layout.names[outside.argmax()]} outside its bounds."
        )
    if not is_independent(raw, gone, typical):
        raise InputError(
            f"The prior ties {', '.join(layout.names[j] for j in gone)} to other parameters, so it "
            f"does not say what their prior is under the hypothesis. {_OWN_NULL}"
        )
    values = raw.values(typical)[0]
    mass = _log_integral(Sampled(_prior_slice(raw, gone, values), full.runner))
    height = float(_prior_slice(raw, gone[:0], values).log_prior(np.zeros((1, 0)))[0])
    smaller = raw.keeping(kept, solution.origin, solution.basis)
    smaller = replace(smaller, prior_at=values, log_jacobian=mass.value - height)
    return Sampled(smaller, full.runner), Estimate(0.0, mass.mcse, mass.doubt)


def _nesting(large: Sampled, kept: list[int]) -> Nesting:
    unit = np.eye(large.raw.dimension)
    return Nesting(np.zeros(len(unit)), np.delete(unit, kept, axis=0), unit[kept])


def _find(model: Own, layout: Layout, name: str) -> list[int]:
    if isinstance(model, Latent) and (owner := name.partition("[")[0]) in model.random:
        raise InputError(
            f"{owner} is declared random, so it is integrated out and cannot be tested. Take it "
            "out of random, and give it a density in log_prior."
        )
    return layout.find(name)


def of_text(model: Own, null: str, alternative: str | None, runner: Runner) -> Comparison:
    """Two hypotheses on one model; with no alternative, the model itself is that."""
    full = Sampled(posterior_of(model), runner)
    layout = target_of(full).layout
    size, names = len(layout.names), [*layout.names, *layout.owners]
    find = partial(_find, model, layout)
    texts = [parse(text, size, names, find) for text in spelled_out(null, alternative)]
    if any(text.absent or text.present for text in texts):
        raise InputError("var() is for formulas; name the parameter itself, as in 'tau = 0'.")
    solutions, pieces, rows = solved(texts)
    improper, sides = improper_entries(full), []
    for text, solution, own in zip(texts, solutions, pieces, strict=True):
        side = Side(text.label, model.prior_description, full)
        if len(inherited := _inherited(layout, solution)):
            own = [np.vstack([rows, inherited]) for rows in own] or [inherited]
        limits = solution.restate(_limits(layout, np.array(solution.kept, np.int64)))
        own = nonempty(own, limits)
        if len(solution.tested):
            gone = [name for j, name in enumerate(layout.names) if j not in solution.kept]
            refuse_improper([name for name in gone if name in improper])
            free, error = _smaller(full, solution)
            priors = {", ".join(layout.names[j] for j in solution.kept): "their marginal prior"}
            nesting = _nesting(full, solution.kept)
            side = Side(text.label, priors if solution.kept else {}, free, nesting, error=error)
        if own:
            entries = np.flatnonzero(np.vstack(own)[:, :-1].any(axis=0))
            bounds = union([_bounds(side.free, rows, entries, improper) for rows in own])
            side = replace(side, bounds=bounds, linear=partial(_linear, entries))
        sides.append(side)
    quantities = _quantities(full, rows)
    origin, basis, kept, _ = solutions[0]
    is_tested = ~np.isin(np.arange(size), kept)
    scaled = tuple(compress(layout.names, is_tested))

    @cache
    def center() -> Floats:
        """What the tested prior is stretched about: its mode, or the bound that the null is on."""
        at = target_of(full).values(full.typical(1))[0]
        prior = Sampled(_prior_slice(target_of(full), np.flatnonzero(is_tested), at), runner)
        mode = target_of(prior).values(prior.target.origin[None])[0]
        return np.where(np.isinf(layout.lower) & np.isinf(layout.upper), mode, origin)

    def at_scale(factor: float) -> Comparison:
        if factor == 1:
            return Comparison(sides[0], sides[1], full, at_scale, scaled, quantities)
        limits = np.array([layout.lower, layout.upper])[:, is_tested]
        is_open = (np.isinf(limits) | (limits == origin[is_tested])).all()
        if alternative is not None or pieces[0] or basis[is_tested].any() or not is_open:
            raise InputError(
                "Your own model's prior can be rescaled only about a point null, and where no "
                "bound moves with it. Call bayes_factor for each prior instead."
            )
        raw = replace(target_of(full), stretch=np.where(is_tested, factor, 1.0), about=center())
        wider = Sampled(raw, runner)
        return Comparison(sides[0], replace(sides[1], free=wider), wider, at_scale)

    return at_scale(1.0)


def _quantities(full: Sampled, rows: Floats) -> tuple[Quantity, ...]:
    raw = target_of(full)

    def values(row: Floats, parameters: Floats) -> Floats:
        return raw.values(parameters) @ row

    def prior(row: Floats, parameters: Floats, grid: Floats) -> Floats:
        """That of a single entry, given typical values of the others."""
        if len(entries := np.flatnonzero(row)) > 1:
            return np.full(len(grid), math.nan)
        own = _prior_slice(raw, entries, np.median(raw.values(parameters), axis=0))
        middle, spread = np.median(parameters[:, entries]), parameters[:, entries].std()
        nodes = middle + spread * np.sinh(np.linspace(-16, 16, 401))
        logs = own.log_density(nodes[:, None])
        log_mass = logs.max() + np.log(np.trapezoid(np.exp(logs - logs.max()), nodes))
        nudged = grid + 1e-9 * (grid.mean() - grid)
        plain = replace(own, unwarped=np.ones(1, bool))
        return np.exp(plain.log_density(nudged[:, None]) - log_mass)

    found = []
    for text, (row, marks) in linear_forms(raw.layout.names, rows).items():
        least = raw.layout.lower[row.argmax()] if np.count_nonzero(row) == 1 else -math.inf
        found.append(
            Quantity(text, tuple(set(marks)), partial(values, row), partial(prior, row), least)
        )
    return tuple(found)


def of_models(model: Own, null: Own, runner: Runner) -> Comparison:
    """Two models of the same data. One is nested if its parameters are among the other's."""
    require_same_data(model, null)
    sides = [
        Side(each.label, each.prior_description, Sampled(posterior_of(each), runner))
        for each in (null, model)
    ]
    require_shared_improper_parts([side.free for side in sides])
    names, full = [target_of(side.free).layout.names for side in sides], None
    for small, large in ((0, 1), (1, 0)):
        if set(names[small]) < set(names[large]):
            full, kept = sides[large].free, [names[large].index(name) for name in names[small]]
            sides[small] = replace(sides[small], nesting=_nesting(full, kept))
    return Comparison(sides[0], sides[1], full, _no_scale, notes=(UNCHECKED,))


def _no_scale(factor: float) -> Comparison:
    raise InputError(
        "Your own model's prior can be rescaled only about a point null, given as text."
    )
