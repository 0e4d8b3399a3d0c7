"""The values at which θ is held for intervals of the effects, sampled or not."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import special

from marglik.errors import EstimationError
from marglik.likelihood.adjusted import AdjustedProfile, Criterion, Evaluation, corrected
from marglik.likelihood.charts import principal_axes
from marglik.likelihood.corrections import Restricted
from marglik.likelihood.estimation import Estimate, computing, effective_df
from marglik.likelihood.hlikelihood import HLikelihood
from marglik.likelihood.integration import VISIBLE_BIAS
from marglik.likelihood.mode import TIGHT, Mode, find_mode
from marglik.likelihood.search import Maximum, search
from marglik.models.propriety import spare_levels
from marglik.numerics.arrays import Floats

# Standard deviations, in units of the residual's, under which effects are as good as unshrunk; and
# at which, outside Gaussian models, they have run off.
_UNSHRUNK, _RUN_OFF = 1e4, 50.0


@dataclass(frozen=True)
class Lifted:
    """A criterion plus a multiple of each term's log det ΛΛᵀ (Li and Lahiri 2010)."""

    criterion: Criterion
    powers: Sequence[float]

    @property
    def h(self) -> HLikelihood:
        return self.criterion.h

    @property
    def joint(self) -> bool:
        return self.criterion.joint

    def __call__(
        self, parameters: Floats, near: Mode | None, tolerance: float = TIGHT
    ) -> Evaluation:
        h, value, gradient = self.h, 0.0, np.zeros(len(parameters))
        for term, power in enumerate(self.powers):
            root = h.root(parameters, term)
            value += 2 * power * np.linalg.slogdet(root).logabsdet
            gradient[h.blocks[term]] = 2 * power * np.linalg.pinv(root).T.ravel()
        return corrected(self.criterion(parameters, near, tolerance), value, gradient)


def adjustment_power(spare: int) -> float:
    """The power of det Σ, when so many levels beyond the coefficients' needs inform it.

    Well-observed effects give the estimate Σv² / (spare - 2 power), so under three levels a power
    of 1 has no maximum. There it is the one that makes a normal 95% interval Student's.
    """
    if spare > 2:
        return 1.0
    return float(spare / 2 * (1 - (special.ndtri(0.975) / special.stdtrit(spare, 0.975)) ** 2))


def adjusted_maximum(restricted: Estimate, powers: Sequence[float]) -> Mode | None:
    """The maximum of the restricted likelihood times det(Σ)^power; None if it runs off."""
    h, found = restricted.h, restricted.maximum
    with computing(h):
        start = found.parameters.copy()
        for term in range(len(h.terms)):
            left, sizes, right = np.linalg.svd(h.root(start, term))
            least = h.unit(start) * h.conditional.count**-0.25
            h.root(start, term)[:] = left * np.hypot(sizes, least) @ right
        lifted = Lifted(found.criterion, powers)
        found = search(lifted, found.freedom, start, found.mode)
    largest = np.abs(found.parameters[h.roots]).max(initial=0.0)
    ran_off = largest > _RUN_OFF and h.conditional.dispersion != "sigma"
    return found.mode if found.converged and not ran_off else None


def at_adjusted_variances(estimate: Estimate) -> Estimate | None:
    """The fit with its covariances held at the adjusted maximum, under its own integration rule.

    None if that is too near the estimates to matter, or does not exist.
    """
    h, found = estimate.h, estimate.maximum
    if _is_well_determined(found):
        return None
    criterion = found.criterion
    if estimate.settings.method == "ml" and not estimate.limits:
        is_laplace = isinstance(criterion, AdjustedProfile)
        criterion = AdjustedProfile(h, True, True) if is_laplace else Restricted(criterion)
    spare = (spare_levels(h.model, term, np.eye(len(h.x))) for term in h.terms)
    powers = [adjustment_power(max(levels, 1)) for levels in spare]
    restricted = replace(estimate, maximum=replace(found, criterion=criterion))
    with suppress(EstimationError), computing(h):
        if (mode := adjusted_maximum(restricted, powers)) is not None:
            freedom = found.freedom._replace(roots=False)
            held = Maximum(criterion, freedom, criterion(mode.parameters, mode), True)
            return replace(estimate, maximum=held, final=held)
    return None


def _is_well_determined(found: Maximum) -> bool:
    """Whether the adjustment would move the variances by too few standard errors to be seen."""
    h, tilt = found.h, np.zeros(found.h.size)
    for term in range(len(h.terms)):
        left, sizes, right = principal_axes(h.root(found.parameters, term))
        if not sizes.all():
            return False
        h.root(tilt, term)[:] = 2 * left / sizes @ right
    return not h.terms or found.distance(tilt) < VISIBLE_BIAS


class Pivot(NamedTuple):
    """σ² over its fitted value is ``squares`` over a χ² on ``df`` degrees of freedom."""

    squares: float
    df: float


def within_groups(mode: Mode) -> Pivot:
    """A Gaussian model's residuals when its effects are not shrunk, and so are free of Σ."""
    h, parameters = mode.curvature.h, mode.parameters.copy()
    parameters[h.roots] = _UNSHRUNK * h.unit(parameters) * (h.cell_rows == h.cell_columns)
    with computing(h):
        unshrunk = find_mode(h, parameters, None, joint=True)
        df = h.conditional.count - effective_df(unshrunk)
    return Pivot(-2 * float(unshrunk.rows.value.sum()), df)
