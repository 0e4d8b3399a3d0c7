"""A fit repeated for many responses: in one batch where that can be done, and else one by one."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from marglik.errors import EstimationError, InputError
from marglik.likelihood.adjusted import AdjustedProfile, average_information
from marglik.likelihood.batch import Batch, Points, Responses, suits_batches
from marglik.likelihood.charts import Freedom, reach_of
from marglik.likelihood.estimation import Estimate, Settings, computing, estimate
from marglik.likelihood.hlikelihood import HLikelihood
from marglik.likelihood.infinite import effects_separate
from marglik.likelihood.integration import describe, is_exact
from marglik.likelihood.search import SMALL, Maximum, off_boundary
from marglik.likelihood.start import is_collinear, starting_parameters
from marglik.models.model import Model
from marglik.numerics.arrays import Flags, Floats

# Twice the gain in log likelihood that is left: a distance of 0.0003 standard errors.
_CONVERGED = 1e-7
_MOST_ROUNDS = 60
# A variance of an estimate that has grown by this factor belongs to one that is running off.
_RUNNING_OFF = 1e3
# Past this log shape the likelihood is too flat for a search to start.
_FLAT_SHAPE = 5.0
_CELLS = 20_000

type Statistic = Callable[[Estimate], Floats]


@dataclass(frozen=True, eq=False)
class Refits:
    """Estimates in the engine's coordinates, and their log likelihoods; NaN for a failure.

    Attributes
    ----------
    limits, failures, statistics
        By response: the coefficients that are infinite, why there is no estimate, and what a
        statistic gave.
    """

    parameters: Floats
    loglik: Floats
    limits: dict[int, dict[str, float]]
    failures: dict[int, str]
    statistics: dict[int, Floats]


def fixed_rule(found: Estimate) -> Settings:
    """The settings that repeat a fit's own criterion on ``found.h.model``."""
    settings, rule = found.settings, describe(found.maximum.criterion)
    if settings.overdispersion == "observation":
        settings = replace(settings, overdispersion=None)
    return settings if rule == "exact" else replace(settings, integration=rule)  # type: ignore[arg-type]


class Refitter:
    """Fits ``model`` to other responses, each from the parameters ``start``.

    Attributes
    ----------
    size, cost
        How many responses to take at a time, and rough nanoseconds for each row of one.
    """

    def __init__(self, model: Model, settings: Settings, start: Floats) -> None:
        self.model, self.settings, self._batch = model, settings, None
        self.size, self.cost = max(_CELLS // len(model.rows) // 10, 1), 2e4
        self._length = len(start)
        if settings.overdispersion is not None:
            return
        h, restricted = HLikelihood(model), settings.method == "reml"
        is_laplace = is_exact(h) or settings.integration in ("laplace", 1)
        has_one_stage = is_exact(h) or not restricted or settings.coef_from == "joint"
        if not (suits_batches(h) and is_laplace and has_one_stage and len(h.x)) or is_collinear(h):
            return
        joint = restricted or h.conditional.quadratic
        with computing(h):
            self._start = off_boundary(h, start, 0.2)
            if not model.family.continuous and h.log_dispersion(start).max(initial=0) > _FLAT_SHAPE:
                self._start[h.spread] = starting_parameters(h)[h.spread]
            freedom = Freedom(np.eye(len(h.x))[:, : 0 if joint else None])
            self._basis = basis = freedom.chart(h, self._start).basis
            if not basis.size:
                return
            evaluation = AdjustedProfile(h, joint, restricted)(self._start, None)
            evaluation = replace(evaluation, gradient=np.zeros(h.size))
            self._reach = np.sqrt(reach_of(h, self._start) ** 2 @ basis**2)
            information = basis.T @ average_information(h, evaluation) @ basis
            sizes, axes = np.linalg.eigh(information * self._reach * self._reach[:, None])
            axes *= self._reach[:, None]
            self._inverse = axes / np.maximum(np.abs(sizes), 0.5) @ axes.T
        self._batch = Batch(h, joint, restricted)
        self.size, self.cost = int(np.clip(_CELLS // self._batch.rows, 4, 1000)), 500.0

    def __call__(self, y: Floats, statistic: Statistic | None = None) -> Refits:
        """Refit to each row of ``y``."""
        refits = Refits(
            np.full((len(y), self._length), np.nan), np.full(len(y), np.nan), {}, {}, {}
        )
        if self._batch is not None:
            with np.errstate(all="ignore"):
                points, settled = self._maxima(self._batch, self._batch.responses(y))
            refits.parameters[settled] = points.parameters[settled]
            refits.loglik[settled] = points.value[settled]
        for i in np.flatnonzero(np.isnan(refits.loglik) | (statistic is not None)).tolist():
            try:
                found = self._estimate(y[i], refits.parameters[i])
                if statistic is not None:
                    refits.statistics[i] = statistic(found)
            except (InputError, EstimationError) as error:
                refits.failures[i] = str(error)
                refits.parameters[i] = refits.loglik[i] = np.nan
                continue
            refits.parameters[i] = found.final.parameters
            refits.loglik[i] = found.maximum.evaluation.value
            if found.limits:
                refits.limits[i] = found.limits
        return refits

    def _estimate(self, y: Floats, known: Floats) -> Estimate:
        model = self.model.with_response(y)
        if self._batch is not None and not np.isnan(known).any():
            h = HLikelihood(model)
            criterion = AdjustedProfile(h, self._batch.joint, self._batch.restricted)
            with computing(h):
                maximum = Maximum(
                    criterion, Freedom(np.eye(len(h.x))), criterion(known, None), True
                )
            return Estimate(self.settings, maximum, maximum, {}, ())
        found = estimate(model, self.settings)
        if effects_separate(found.h, found.final.mode):
            raise EstimationError("The random effects' variances ran off.")
        if not (found.maximum.converged and found.final.converged):
            raise EstimationError("The search stopped short of a maximum.")
        return found

    def _maxima(self, batch: Batch, data: Responses) -> tuple[Points, Flags]:
        """The maxima, and which can be trusted. The others are left to the general search."""
        h, start = batch.h, np.tile(self._start, (len(data.y), 1))
        points, settled = self._climb(batch, data, start)
        # As in a single fit, a maximum on the boundary can hide one inside.
        if len(at := np.flatnonzero(_snap(batch, data, points) & settled)):
            start[:, h.roots] *= 3
            other, converged = self._climb(batch, data.take(at), start[at], stretch=4.0)
            better = converged & (other.value > points.value[at] + 1e-6)
            _snap(batch, data.take(at), other)
            points.put(at[better], other.take(better))
        if not h.conditional.quadratic:
            settled &= np.abs(points.parameters[:, h.roots]).max(axis=1, initial=0.0) < 8
        return points, settled

    def _climb(
        self, batch: Batch, data: Responses, start: Floats, stretch: float = 1.0
    ) -> tuple[Points, Flags]:
        """BFGS in step: each round tries one point for every data set that is still moving."""
        points, basis = batch(data, start), self._basis
        is_root = np.abs(basis[batch.h.roots]).any(axis=0)
        scales = np.where(is_root, stretch, 1.0)  # The criterion is flatter at larger variances.
        inverse = np.tile(self._inverse * scales * scales[:, None], (len(start), 1, 1))
        share, converged = np.ones(len(start)), np.zeros(len(start), bool)
        at = np.flatnonzero(np.isfinite(points.value))
        for _ in range(_MOST_ROUNDS):
            gradient = points.gradient[at] @ basis
            step = np.einsum("sjk,sk->sj", inverse[at], gradient)
            converged[at] = np.einsum("sj,sj->s", step, gradient) < _CONVERGED
            moving = ~converged[at] & (share[at] > 1e-3)
            at, gradient, step = at[moving], gradient[moving], step[moving]
            if not len(at):
                break
            step *= (share[at] / np.maximum(np.abs(step / self._reach).max(axis=1), 1.0))[:, None]
            trial = batch(data.take(at), points.parameters[at] + step @ basis.T, points.u[at])
            slope, gain = np.einsum("sj,sj->s", step, gradient), trial.value - points.value[at]
            accepted = gain > 1e-3 * slope - 1e-13 * np.abs(trial.value)
            shrink = np.fmax(0.5 * slope / (slope - gain), 0.1)
            share[at] = np.where(accepted, 1.0, share[at] * shrink)
            inverse[at] = _secant(inverse[at], step, gradient - trial.gradient @ basis, accepted)
            points.put(at[accepted], trial.take(accepted))
        growth = np.einsum("sjj->sj", inverse) / self._inverse.diagonal()
        return points, converged & (growth[:, ~is_root] < _RUNNING_OFF).all(axis=1)


def _secant(inverse: Floats, step: Floats, change: Floats, usable: Flags) -> Floats:
    """BFGS for the inverse. Where the criterion curves upwards, the next step is longer."""
    change = np.where(usable[:, None], change, 0.0)
    seen = np.einsum("sj,sj->s", step, change)
    rate = 1 / np.where(seen > 0, seen, np.inf)[:, None]
    pulled = np.einsum("sjk,sk->sj", inverse, change)
    size = 0.5 * (1 + rate * np.einsum("sj,sj->s", pulled, change)[:, None])
    half = (rate * step)[:, :, None] * (size * step - pulled)[:, None]
    return (inverse + half + half.mT) * np.where(seen < 0, 2.0, 1.0)[:, None, None]


def _snap(batch: Batch, data: Responses, points: Points) -> Flags:
    """Set to zero each small principal variance that the criterion does not miss; say where."""
    h, snapped = batch.h, np.zeros(len(points.value), bool)
    finite = np.nan_to_num(points.parameters)
    small = SMALL * h.unit(np.median(finite, axis=0))
    for block, back in zip(h.blocks, h.effect_back, strict=True):
        left, sizes, right = np.linalg.svd(finite[:, block].reshape(-1, *back.shape))
        at = np.arange(len(sizes))
        for axis in reversed(range(len(back))):
            if not len(at := at[sizes[at, axis] < small]):
                break
            sizes[at, axis], trial = 0.0, points.parameters[at]
            trial[:, block] = (left[at] * sizes[at, None] @ right[at]).reshape(len(at), -1)
            zeroed = batch(data.take(at), trial, points.u[at])
            kept = zeroed.value > points.value[at] - _CONVERGED
            at = at[kept]
            points.put(at, zeroed.take(kept))
            snapped[at] = True
    return snapped
