"""Choose how the effects are integrated out, and carry Laplace's fit on to that."""

from contextlib import suppress
from itertools import pairwise
from typing import Literal

import numpy as np

from marglik.errors import EstimationError, InputError
from marglik.likelihood.adjusted import AdjustedProfile, Criterion
from marglik.likelihood.corrections import (
    MAX_CROSSED_ROWS,
    DivergenceError,
    PoissonGamma,
    Restricted,
    SecondOrder,
    has_closed_form,
)
from marglik.likelihood.hlikelihood import HLikelihood
from marglik.likelihood.infinite import effects_separate
from marglik.likelihood.quadrature import MAX_NODES, Quadrature, affordable
from marglik.likelihood.search import Maximum, search

type Integration = Literal["auto", "laplace", "laplace2"] | int

# A bias of this many standard errors takes a 95% interval's coverage to 94.5%.
VISIBLE_BIAS = 0.2
_AUTOMATIC_POINTS = 17_000
_AUTOMATIC_CELLS = 100_000_000
_DIVERGED = 4.0
_HUGE_SD = 10.0
# From this many nodes on, effects that separate the responses are no artefact of the rule.
_TRUSTED_NODES = 31


def is_exact(h: HLikelihood) -> bool:
    """Whether Laplace's method makes no error."""
    return h.conditional.quadratic or not h.terms


def laplace_criterion(h: HLikelihood, restricted: bool, is_separated: bool) -> AdjustedProfile:
    """The first-order criterion. An exact one finds β for itself, unless some of β runs off."""
    return AdjustedProfile(h, restricted or (is_exact(h) and not is_separated), restricted)


def check_integration(h: HLikelihood, integration: Integration) -> None:
    """Refuse, before any fitting, a rule that the model's structure or size rules out."""
    if is_exact(h) or integration in ("auto", "laplace", 1):
        return
    if integration == "laplace2":
        if not h.structure.nested and max(h.conditional.count, h.structure.size) > MAX_CROSSED_ROWS:
            raise InputError(
                "With crossed effects the second-order term sums over all pairs of rows; the limit "
                f"is {MAX_CROSSED_ROWS:,} rows or effects. Use integration='laplace'."
            )
    elif not h.structure.nested:
        raise InputError(
            "Quadrature needs one grouping factor, or nested ones, and these are crossed. Use "
            "integration='laplace' or 'laplace2'."
        )
    elif not affordable(h, int(integration)):
        raise InputError(
            f"{integration} nodes for each of {h.structure.width} effect(s) a row is too large a "
            f"grid for these data (and the most is {MAX_NODES}). Use fewer, or integration='auto'."
        )


def marginal_of(criterion: Criterion) -> Criterion:
    """The marginal likelihood, with β among its arguments, that goes with a criterion."""
    if isinstance(criterion, Restricted):
        return criterion.marginal
    return AdjustedProfile(criterion.h) if isinstance(criterion, AdjustedProfile) else criterion


def describe(criterion: Criterion) -> str | int:
    """``"exact"``, ``"laplace"``, ``"laplace2"`` or the number of nodes."""
    marginal = marginal_of(criterion)
    if is_exact(marginal.h) or isinstance(marginal, PoissonGamma):
        return "exact"
    if isinstance(marginal, Quadrature):
        return marginal.nodes
    return "laplace2" if isinstance(marginal, SecondOrder) else "laplace"


def refine(found: Maximum, integration: Integration, restricted: bool, notes: list[str]) -> Maximum:
    """The maximum under ``integration``, from the one ``found`` under Laplace's method."""
    h = found.h
    if is_exact(h) or integration in ("laplace", 1):
        return found
    if integration == "laplace2":
        return _second_order(found, restricted)
    if integration != "auto":
        return _continue(found, Quadrature(h, int(integration)), restricted)
    if has_closed_form(h) and not restricted:
        return _continue(found, PoissonGamma(h), restricted)
    if not (ladder := node_ladder(h)):
        _note_thin_groups(found, notes)
        return found
    # Nobody expects Laplace's answers for conjugate effects or heavy tails, so those get better.
    is_usual = (restricted or not h.conjugate) and not h.model.family.has_many_modes
    if is_usual and _change(found, ladder[0])[0] < VISIBLE_BIAS:
        return found
    for nodes, finer in pairwise(ladder):
        found = _climb_ladder(found, nodes, restricted)
        if nodes >= _TRUSTED_NODES and effects_separate(h, found.mode):
            return found
        shift, gap = _change(found, finer)
        if shift < 0.002 and abs(gap) < 2e-4 + 1e-7 * abs(found.evaluation.value):
            return found
    notes.append(f"Quadrature stopped at {ladder[-1]} nodes, unchecked against a finer grid.")
    return _climb_ladder(found, ladder[-1], restricted)


def _climb_ladder(previous: Maximum, nodes: int, restricted: bool) -> Maximum:
    """The maximum with more nodes. Coarse rules have false ones where all effects are huge."""
    h = previous.h
    found = _continue(previous, Quadrature(h, nodes), restricted)
    size = np.abs(found.parameters[h.roots]).max()
    if size > _HUGE_SD and previous.freedom.coef.shape[1] == len(h.x):
        start = found.parameters.copy()
        start[: h.roots.stop] *= 0.5 * _HUGE_SD / size
        with suppress(np.linalg.LinAlgError):
            other = search(found.criterion, found.freedom, start, None)
            if other.converged and other.evaluation.value > found.evaluation.value:
                return other
    return found


def _continue(previous: Maximum, marginal: Criterion, restricted: bool) -> Maximum:
    criterion = Restricted(marginal) if restricted else marginal
    return search(criterion, previous.freedom, previous.parameters, previous.mode)


def _second_order(first: Maximum, restricted: bool) -> Maximum:
    h = first.h
    bound = _DIVERGED * (np.abs(first.parameters[h.roots]).max() + 1)
    with suppress(DivergenceError):
        found = _continue(first, SecondOrder(h, bound), restricted)
        if found.converged:
            return found
    raise EstimationError(
        "The second-order Laplace criterion diverges on these data: it keeps rising with the "
        "random effects' variance, so it has no maximum. Use integration='auto'."
    )


def node_ladder(h: HLikelihood) -> list[int]:
    """The numbers of nodes that the automatic choice may try."""
    width = h.structure.width
    most = min(_AUTOMATIC_POINTS, _AUTOMATIC_CELLS / (h.conditional.count * width**2))
    nodes, ladder = {1: 7, 2: 7, 3: 5}.get(width, 3), []
    while nodes > 3 and nodes**width > most:  # On large data a coarse grid still beats Laplace.
        nodes -= 2
    while h.structure.nested and nodes**width <= most and affordable(h, nodes):
        ladder.append(nodes)
        nodes = 2 * nodes + 1
    return ladder


def _change(found: Maximum, nodes: int) -> tuple[float, float]:
    """How far this many nodes would move the estimates, in standard errors, and the criterion."""
    marginal, own = marginal_of(found.criterion), found.evaluation
    if marginal != found.criterion:
        own = marginal(found.parameters, found.mode)
    better = Quadrature(found.h, nodes)(found.parameters, own.mode)
    local = Maximum(marginal, found.freedom, own, True)
    return local.distance(better.gradient - own.gradient), better.value - own.value


def _note_thin_groups(first: Maximum, notes: list[str]) -> None:
    h, curvature = first.h, first.mode.curvature
    pivots = curvature.factor.values[h.structure.slot(0, 0)]
    if (curvature.entries[0] ** 2 / pivots).mean() > 0.1 * h.model.family.unit_variance:
        notes.append(
            f"The data say little about each level of {h.terms[0].grouping.name}, and the "
            "model's structure or size rules out quadrature: Laplace's method may underestimate "
            "the variances."
        )
