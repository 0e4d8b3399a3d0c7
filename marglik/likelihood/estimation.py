"""From a model and the user's choices to the maximum of the right criterion."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Literal

import numpy as np

from marglik.errors import EstimationError, InputError, unknown
from marglik.likelihood.adjusted import leverages
from marglik.likelihood.charts import Freedom
from marglik.likelihood.corrections import DivergenceError
from marglik.likelihood.hlikelihood import HLikelihood, spans
from marglik.likelihood.infinite import find_separation
from marglik.likelihood.integration import (
    Integration,
    check_integration,
    is_exact,
    laplace_criterion,
    marginal_of,
    refine,
)
from marglik.likelihood.mode import TIGHT, Mode, find_mode
from marglik.likelihood.overdispersion import h_likelihood_of
from marglik.likelihood.search import Maximum, search
from marglik.likelihood.start import further_starts, no_variation, starting_parameters
from marglik.likelihood.structure import MAX_CROSSED_EFFECTS
from marglik.models.model import Model
from marglik.numerics.arrays import Floats
from marglik.numerics.iterative import IterativeFactor, StalledError
from marglik.numerics.native import single_threaded_blas
from marglik.numerics.tall import is_tall
from marglik.numerics.threads import some_team

type Method = Literal["ml", "reml"]
type Overdispersion = Literal["observation", "quasi", "eql"]
type CoefSource = Literal["joint", "marginal"]

_THREADED = 500
# An error in the log likelihood that no likelihood-ratio test would notice.
_SMALL_ERROR = 0.1


@dataclass(frozen=True)
class Settings:
    """The choices that ``marglik.fit`` documents."""

    method: Method
    integration: Integration = "auto"
    overdispersion: Overdispersion | None = None
    coef_from: CoefSource = "joint"
    solver: Literal["auto", "cholesky", "iterative"] = "auto"

    def __post_init__(self) -> None:
        for name, known in (
            ("method", ("ml", "reml")),
            ("overdispersion", (None, "observation", "quasi", "eql")),
            ("coef_from", ("joint", "marginal")),
            ("solver", ("auto", "cholesky", "iterative")),
        ):
            if getattr(self, name) not in known:
                raise unknown(name, getattr(self, name), filter(None, known))
        nodes = self.integration
        is_count = isinstance(nodes, Integral) and not isinstance(nodes, bool) and int(nodes) > 0
        if not is_count and nodes not in ("auto", "laplace", "laplace2"):
            raise InputError(
                "integration must be 'auto', 'laplace', 'laplace2' or a number of nodes, 1 or "
                f"more, not {nodes!r}."
            )
        if is_count:  # A NumPy integer is no int, and the rules are told apart by their type.
            object.__setattr__(self, "integration", int(nodes))


def default_method(model: Model) -> Method:
    """REML for Gaussian models with no censoring, ML otherwise."""
    is_normal = model.family.is_normal if model.outcome is None else model.outcome.is_normal(model)
    return "reml" if is_normal else "ml"


@dataclass(frozen=True, eq=False)
class Estimate:
    """A fitted model, in the engine's coordinates.

    Attributes
    ----------
    maximum
        The maximum of the criterion, which gives the log likelihood and the variances.
    final
        The same; or, for Lee and Nelder's REML, the maximum of p_v(h) in β at those variances.
    limits
        The coefficients that have no finite estimate.
    """

    settings: Settings
    maximum: Maximum
    final: Maximum
    limits: dict[str, float]
    notes: tuple[str, ...]

    @property
    def h(self) -> HLikelihood:
        return self.maximum.h

    @property
    def loglik_error(self) -> float:
        """The Monte Carlo error of the criterion, which only the iterative solver has."""
        return _loglik_error(self.maximum)


def _loglik_error(found: Maximum) -> float:
    factor = found.mode.curvature.factor
    return 0.5 * factor.error if isinstance(factor, IterativeFactor) else 0.0


@contextmanager
def computing(h: HLikelihood) -> Iterator[None]:
    """The setting for all work on a likelihood.

    Trial steps may overflow, and line searches reject them. BLAS threads pay only on a large
    dense block.
    """
    threads = nullcontext() if h.structure.pattern.dense > _THREADED else single_threaded_blas()
    try:
        with (
            threads,
            some_team() if is_tall(h.conditional.count) else nullcontext(),
            np.errstate(all="ignore"),
        ):
            yield
    except StalledError as error:
        raise EstimationError(
            "The iterative solver does not converge: the crossed factors are only weakly linked, "
            f"and vary far more than the residuals. Use solver='cholesky' (up to "
            f"{MAX_CROSSED_EFFECTS:,} crossed effects), or fit the separate parts of the data."
        ) from error
    except (np.linalg.LinAlgError, DivergenceError) as error:
        raise EstimationError(
            "The likelihood cannot be evaluated near its maximum. Look for extreme responses, "
            "offsets or weights; or simplify the random terms, which in small samples can predict "
            "responses perfectly."
        ) from error


def estimate(model: Model, settings: Settings) -> Estimate:
    """Fit a model. By default, the exact factor takes over where iterations do badly."""
    h = h_likelihood_of(model, settings.overdispersion, settings.solver)
    if h.structure.iterative and settings.solver == "auto" and h.structure.could_be_exact:
        with suppress(EstimationError):
            found = _checked_estimate(h, settings)
            if found.maximum.converged and found.loglik_error < _SMALL_ERROR:
                return found
        settings = replace(settings, solver="cholesky")
        h = h_likelihood_of(model, settings.overdispersion, settings.solver)
    return _checked_estimate(h, settings)


def _checked_estimate(h: HLikelihood, settings: Settings) -> Estimate:
    check_integration(h, settings.integration)
    with computing(h):
        if settings.method == "reml":
            _check_room_for_variances(h)
        return _estimate(h, settings)


def _estimate(h: HLikelihood, settings: Settings) -> Estimate:
    restricted, quasi = settings.method == "reml", settings.overdispersion == "quasi"
    limits: dict[str, float] = {}
    notes: list[str] = []
    # The first fit gets no name, so that its arrays are freed once it is improved on.
    found = refine(_first_order(h, settings, limits), settings.integration, restricted, notes)
    if quasi:
        found = _pearson_dispersion(found)
    _check_variation(h, found)
    if h.structure.iterative:
        notes.append(
            "The crossed effects were solved iteratively; the log likelihood has a Monte Carlo "
            f"error of {_loglik_error(found):.2g}."
        )
    final = found
    if settings.coef_from == "marginal" and found.criterion.joint and not is_exact(h):
        only_coef = found.freedom._replace(roots=False, spread=False)
        final = search(marginal_of(found.criterion), only_coef, found.parameters, found.mode)
    return Estimate(settings, found, final, limits, tuple(notes))


def _first_order(h: HLikelihood, settings: Settings, limits: dict[str, float]) -> Maximum:
    """The maximum of the adjusted profile; coefficients that run off are put in ``limits``."""
    restricted, quasi = settings.method == "reml", settings.overdispersion == "quasi"
    start, near = starting_parameters(h), None
    freedom = Freedom(np.eye(len(h.x)), spread=not quasi)
    if not h.conditional.quadratic:
        near = find_mode(h, start, None, joint=True, tolerance=0.03 if h.terms else TIGHT)
        separation = find_separation(h, near, restricted)
        start, freedom = near.parameters, freedom._replace(coef=separation.estimable)
        limits |= separation.limits
        near = near.as_start()
    criterion = laplace_criterion(h, restricted, bool(limits))
    found = search(criterion, freedom, start, near)
    for other_start in further_starts(h, start, found.parameters):
        with suppress(np.linalg.LinAlgError):
            other = search(criterion, freedom, other_start, found.mode)
            if other.converged and other.evaluation.value > found.evaluation.value + 1e-6:
                found = other
    return _pearson_dispersion(found) if quasi else found


def _check_room_for_variances(h: HLikelihood) -> None:
    """Refuse effects that the fixed part spans: the restricted likelihood is flat in them."""
    sizes = h.model.response.weights * h.model.response.trials
    for term in h.terms:
        if len(term.grouping) > len(h.x):
            continue
        group, generic = term.grouping.name, np.sin((1.0 + term.grouping.codes) ** 2)
        for name, column in zip(term.names, term.design.matrix.T, strict=True):
            if spans(h.model.design, (generic * column)[None], sizes):
                raise InputError(
                    f"The fixed effects already give each level of {group} its own {name}, so "
                    "REML has nothing left to estimate that variance from. Keep it in the fixed "
                    "part or in the random part, not in both."
                )


def _check_variation(h: HLikelihood, found: Maximum) -> None:
    """Refuse a fit whose residuals, or some rows' variances, have shrunk to rounding error."""
    if not (h.model.family.continuous and len(h.d)):
        return
    rough = h.model.family.rough_predictor(h.model.response)
    floor = 1e-13 * np.abs(rough).max()
    if np.abs(rough - found.mode.eta).max() <= floor:
        raise no_variation(h)
    weights = found.mode.rows.weight
    if h.model.dispersion is not None and weights.max() * floor**2 > 1:
        raise InputError(
            f"The dispersion formula lets the variance of row {h.model.rows[weights.argmax()] + 1} "
            "shrink to zero, so the likelihood has no maximum. Merge the levels in which "
            f"{h.model.response_name} does not vary, or drop that term of the dispersion."
        )


def effective_df(mode: Mode) -> float:
    """p_D = tr(I⁻¹I₀), the trace of the hat matrix of coefficients and effects together."""
    _, leverage, _ = leverages(mode, mode.curvature.factor.selected_inverse(), whole=True)
    return float(leverage @ mode.rows.weight)


def residual_df(mode: Mode) -> float:
    """The rows of counts, less the effective degrees of freedom."""
    response = mode.curvature.h.model.response
    return float(response.weights @ (response.trials > 0)) - effective_df(mode)


def _pearson_dispersion(found: Maximum) -> Maximum:
    """Refit until φ is Pearson's statistic over its residual degrees of freedom."""
    h = found.h
    family, (y, trials, weights, _) = h.model.family, h.model.response
    previous = None
    for _ in range(100):
        eta = data_predictor(found.mode)
        mean = family.mean(eta)
        variance = np.maximum(family.variance(eta, trials, np.zeros(1)), 1e-300)
        left = residual_df(found.mode)
        statistic = weights @ ((y - trials * mean) ** 2 / variance)
        if left < 1e-6 or statistic < 1e-12:
            raise no_variation(h)
        current = found.parameters[h.spread.start]
        gap = math.log(statistic / left) - current
        if abs(gap) < 1e-6:
            return found
        stretch = 1.0
        if previous is not None and gap != previous[1]:
            stretch = min(max((current - previous[0]) / (previous[1] - gap), 0.5), 5.0)
        previous, start = (current, gap), found.parameters.copy()
        start[h.spread] += stretch * gap
        found = search(found.criterion, found.freedom, start, found.mode)
    return replace(found, converged=False)


def data_predictor(mode: Mode) -> Floats:
    """The linear predictor of each data row."""
    conditional = mode.curvature.h.conditional
    eta = np.empty(conditional.data_rows)
    eta[conditional.source] = mode.eta
    return eta
