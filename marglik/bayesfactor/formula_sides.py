"""The comparison that hypotheses on a formula's model make, or that two such models do."""

from collections.abc import Sequence, Set
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from marglik.bayesfactor import hypotheses
from marglik.bayesfactor.comparison import Comparison, Nesting, Quantity, Side
from marglik.bayesfactor.correlations import Stated, parted
from marglik.bayesfactor.hypotheses import Effect, Restriction, effects_of
from marglik.bayesfactor.prior_share import formula_bounds, union
from marglik.bayesfactor.quantities import (
    coefficient_quantities,
    structured_quantities,
    variance_quantities,
)
from marglik.bayesfactor.sampled import Sampled
from marglik.bayesfactor.specified import Specified, require_same_data, require_same_improper_parts
from marglik.bayesfactor.statements import solved, spelled_out
from marglik.bayesfactor.structured import FormulaTarget, Structured, require_same_gaps, specify
from marglik.errors import InputError
from marglik.models.model import Model
from marglik.models.region import Region
from marglik.numerics.arrays import Floats
from marglik.samplers.marginal.target import MarginalTarget
from marglik.samplers.runner import Runner
from marglik.samplers.target import Target

type Posterior = Target | MarginalTarget | FormulaTarget


class _Claim(NamedTuple):
    """A side before anything is sampled; ``restriction`` places it in the full model."""

    label: str
    specified: Specified
    restriction: Restriction | None = None
    regions: tuple[Region, ...] = ()


class _Tested(NamedTuple):
    """Rows (a, c) for each a · coef + c that is fixed or bounded; and what the sides differ in."""

    rows: Floats
    names: Set[str]
    effects: Set[Effect]
    correlations: Sequence[Stated] = ()


def of_text(model: Model, null: str, alternative: str | None, runner: Runner) -> Comparison:
    """Two hypotheses on one model; with no alternative, the model itself is that."""
    design, size = model.design, len(model.coef_names)
    read = [parted(model, hypotheses.read(model, text)) for text in spelled_out(null, alternative)]
    texts, stated = [text for text, _ in read], [own for _, own in read]
    absent = [hypotheses.named_effects(model, text.absent) for text in texts]
    for text, own in zip(texts, absent, strict=True):
        if own & hypotheses.named_effects(model, text.present):
            raise InputError(f"{text.label!r} says that a variance both is and is not 0.")
    differ = absent[0] != absent[1] or stated[0] != stated[1]
    solutions, pieces, rows = solved(texts, differ_otherwise=differ)
    regions = [tuple(filter(None, map(Region.of, own))) for own in pieces]
    constant, center = design.constant_direction(), np.zeros(size)
    level_tested = constant is not None and bool(
        (np.abs(rows[:, :-1] @ constant) > 1e-9 * np.abs(rows[:, :-1]) @ np.abs(constant)).any()
    )
    if len(rows):
        anchors = next(own for text in texts for own in text[:2] if len(own))
        center = hypotheses.center_of(design, np.unique(anchors, axis=0))
    full = specify(model, level_tested=level_tested, null_value=center)
    if any(regions) and isinstance(full, Structured) and len(full.latent.means) > 1:
        raise InputError("Each category has its own coefficient, so only equalities can be tested.")
    claims = []
    for (text, (held, ranges)), solution, gone, region in zip(
        read, solutions, absent, regions, strict=True
    ):
        claims.append(_Claim(text.label, full, None, region))
        if len(solution.tested) or gone or held or ranges:
            smaller = hypotheses.restricted(model, solution, gone, held)
            own_center = center[solution.kept]
            inner = specify(smaller, ranges, level_tested=level_tested, null_value=own_center)
            claims[-1] = _Claim(text.label, inner, Restriction.of(solution), region)
    names = {name for name, column in zip(design.names, rows.T, strict=False) if column.any()}
    return _compared(claims, full, _Tested(rows, names, absent[0] ^ absent[1], stated), runner)


def of_models(model: Model, null: Model, runner: Runner) -> Comparison:
    """Two models of one response, nested either way or not at all."""
    require_same_data(model, null)
    require_same_gaps(model, null)
    effects = set(effects_of(model)) ^ set(effects_of(null))
    for large, small in ((model, null), (null, model)):
        if restriction := hypotheses.nest(large, small):
            constants = [each.design.constant_direction() is not None for each in (large, small)]
            full = specify(large)
            if constants == [True, False] and full.prior.flat:  # Else it is as in ``evidence``.
                full = specify(large, level_tested=True, null_value=restriction.origin)
            inner = specify(small)
            extra = len(restriction.tested) + len(full.others) - len(inner.others)
            if extra > 0 and set(inner.others) <= set(full.others):
                claims = [_Claim(small.formula, inner, restriction), _Claim(large.formula, full)]
                rows = restriction.tested
                involved = np.abs(rows) > 1e-9 * np.abs(rows).max(axis=1, keepdims=True, initial=0)
                names = set(np.array(large.coef_names)[involved.any(axis=0)].tolist())
                rows = np.column_stack([rows * involved, -rows @ restriction.origin])
                claims = claims if large is model else claims[::-1]
                return _compared(claims, full, _Tested(rows, names, effects), runner)
    claims = [_Claim(each.formula, specify(each)) for each in (null, model)]
    names = set(model.coef_names) ^ set(null.coef_names)
    return _compared(claims, None, _Tested(np.zeros((0, 0)), names, effects), runner)


def _compared(
    claims: list[_Claim], full: Specified | None, tested: _Tested, runner: Runner
) -> Comparison:
    require_same_improper_parts(claims[1].specified, claims[0].specified)
    everything = dict.fromkeys([*([full] if full else []), *(claim.specified for claim in claims)])
    posteriors: dict[Specified, Posterior] = {own: own.posterior(runner) for own in everything}
    quantities: tuple[Quantity, ...] = ()
    raw = posteriors[full] if full else None
    if isinstance(raw, FormulaTarget):
        quantities = structured_quantities(raw, tested.rows, tested.effects, tested.correlations)
    elif full and raw:
        quantities = coefficient_quantities(raw, full.model.coef_names, tested.rows)
        quantities += variance_quantities(raw, tested.effects)

    covers = [block.covers for own in everything for block in own.prior.blocks]
    covered = {name for names in covers if names & tested.names for name in names}
    scaled = {name: None for own in everything for name in own.model.coef_names if name in covered}
    scaled |= dict.fromkeys("sd({1} | {0})".format(*effect) for effect in sorted(tested.effects))
    tested = tested._replace(names=covered)

    def at_scale(factor: float) -> Comparison:
        if factor != 1 and not scaled:
            raise InputError("The models have the same terms, so no prior is the tested one.")
        raws = {key: _widened(raw, tested, factor) for key, raw in posteriors.items()}
        sampled = {key: Sampled(raw, runner) for key, raw in raws.items()}
        null, alternative = (
            Side(
                label,
                own.description,
                sampled[own],
                _nesting(full, own, restriction) if full and restriction else None,
                union([formula_bounds(r, sampled[own], raws[own]) for r in regions])
                if regions
                else None,
            )
            for label, own, restriction, regions in claims
        )
        whole = sampled[full] if full else None
        return Comparison(null, alternative, whole, at_scale, tuple(scaled), quantities)

    return at_scale(1.0)


def _widened(raw: Posterior, tested: _Tested, factor: float) -> Posterior:
    if factor == 1:
        return raw
    if isinstance(raw, FormulaTarget):
        return raw.widened(tested.names, tested.effects, factor)
    raw = replace(raw, prior=raw.prior.widened(tested.names, factor))
    return raw.widened(tested.effects, factor) if isinstance(raw, MarginalTarget) else raw


def _nesting(large: Specified, small: Specified, restriction: Restriction) -> Nesting:
    keys, unit = large.others, np.eye(len(large.others))
    kept = [keys.index(key) for key in small.others]
    origin = np.append(restriction.origin, np.zeros(len(keys)))
    tested = block_diag(restriction.tested, np.delete(unit, kept, axis=0))
    shared = block_diag(restriction.nuisance, unit[kept])
    # A flat tested parameter, which both sides fix, has no pseudo-prior.
    is_regression = large.mixed is None and not isinstance(large, Structured)
    is_exact = is_regression and len(large.prior.flat) == len(small.prior.flat)
    return Nesting(origin, tested, shared, restriction if is_exact else None)
