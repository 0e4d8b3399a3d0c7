"""A fit's predictions, with errors from the curvature of h. No matrix has rows on both sides.

For a row with columns x, and entries a in the standardised effects, Henderson's equations give the
error aᵀH⁻¹a + rᵀCr, where r = x - Ba and C is the covariance of the coefficients.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from marglik.likelihood.estimation import computing, residual_df
from marglik.likelihood.mode import Mode
from marglik.likelihood.uncertainty import Uncertainty, parameters_at
from marglik.models.model import Model
from marglik.models.parameters import Parameters, fixed_part
from marglik.numerics.arrays import Flags, Floats
from marglik.prediction import kinds
from marglik.prediction.request import Request
from marglik.prediction.source import Source
from marglik.prediction.spread import Predictive, Spread, averaged

# Derivatives in the variance parameters are differences over this many standard errors.
_STEP = 1e-4


def predict_from_fit(source: Source, rows: Model, request: Request) -> dict[str, Floats]:
    """``estimate``, and unless no error is counted ``se``, ``lower`` and ``upper``."""
    assert source.uncertainty is not None
    request.kind.check_size(len(rows.rows), 1 + 4 * bool(request.counted))
    with computing(source.uncertainty.h):
        link = request.kind(rows, source.parameters)[0]
        runs_off, limit = infinite_rows(source.uncertainty, rows.design.matrix)
        columns = {"estimate": request.shown(rows, np.where(runs_off, limit, link))}
        if request.counted:
            errors = _errors(source, rows, request)
            columns |= {name: np.where(runs_off, np.nan, each) for name, each in errors.items()}
    return columns


def _errors(source: Source, rows: Model, request: Request) -> dict[str, Floats]:
    """``se``, ``lower`` and ``upper``."""

    def errors(at: Source) -> dict[str, Floats]:
        assert at.uncertainty is not None
        return _Errors(at, at.uncertainty, rows, request).columns()

    if request.has_noise or request.kind.name == "observed":
        return errors(source)
    of_groups = request.kind.name == "conditional" and "random" in request.counted
    return with_adjusted_limits(source, errors, of_groups)


def with_adjusted_limits(
    source: Source, compute: Callable[[Source], dict[str, Floats]], of_groups: bool
) -> dict[str, Floats]:
    """A fit's columns for some means, with limits that take in those at the adjusted variances.

    A variance estimated too low shrinks a group's mean too far and its error too, and no multiple
    of that error mends it. For other means of a Gaussian model, Student's t is enough.
    """
    assert source.uncertainty is not None
    columns, is_exact = compute(source), source.uncertainty.h.conditional.quadratic
    if (is_exact and not of_groups) or source.adjusted is None:
        return columns
    other = compute(source.adjusted)
    return columns | {
        "lower": np.fmin(columns["lower"], other["lower"]),
        "upper": np.fmax(columns["upper"], other["upper"]),
    }


def infinite_rows(uncertainty: Uncertainty, matrix: Floats) -> tuple[Flags, Floats]:
    """The rows that a separated coefficient moves, and their limits: ±∞, or NaN if unknown.

    The limit is known for a row that moves as some row of the data does.
    """
    estimate, h = uncertainty.estimate, uncertainty.h
    limits = np.full(len(matrix), np.nan)
    if not estimate.limits:
        return np.zeros(len(matrix), bool), limits
    free = estimate.maximum.freedom.coef
    loose = np.eye(len(free)) - free @ free.T

    def directions(whitened: Floats) -> Floats:
        part = whitened @ loose
        lengths = np.linalg.norm(part, axis=1, keepdims=True)
        return part / np.where(lengths > 1e-6, lengths, np.inf)

    own = directions(np.asarray(replace(h.model.design, matrix=matrix).mapped(h.coef_back)).T)
    for seen in np.unique(directions(h.x.T).round(9), axis=0)[:200]:
        alike = own @ seen
        sign = np.sign(seen @ estimate.final.parameters[h.coef]) or np.nan
        limits = np.where(np.abs(alike) > 1 - 1e-7, np.sign(alike) * sign * np.inf, limits)
    return own.any(axis=1), limits


@dataclass(frozen=True)
class _Errors:
    source: Source
    uncertainty: Uncertainty
    rows: Model
    request: Request

    @property
    def kind(self) -> kinds.Kind:
        """A response from a new group is centred on the population's line."""
        if self.request.has_noise and self.request.kind.of_new_group:
            return kinds.Kind("population", self.rows)
        return self.request.kind

    def columns(self) -> dict[str, Floats]:
        request, rows, h = self.request, self.rows, self.uncertainty.h
        parameters, counted = self.source.parameters, request.counted
        link = self.kind(rows, parameters)[0]
        covariance = self.uncertainty.covariance[h.coef, h.coef]
        if "variances" in counted:
            covariance = self.uncertainty.coef_given
        variance = self._estimation(self.uncertainty.estimate.final.mode, parameters, covariance)
        moved, df = self._through_variances(link, variance)
        bias = self._scale_bias() if request.has_noise else 1.0
        future = self._future(parameters, link, (variance + moved) * bias)
        future = replace(future, log_dispersion=future.log_dispersion + 0.5 * np.log(bias))
        return request.limits(future, rows, df, h.conditional.quadratic)

    def _scale_bias(self) -> float:
        """How much too small σ² is in the regression-scale families, whose default is ML."""
        h, family = self.uncertainty.h, self.rows.family
        is_biased = self.uncertainty.estimate.settings.method == "ml" and len(h.d)
        if not is_biased or family.dispersion != "sigma" or family.is_normal:
            return 1.0
        count = family.sample_size(h.model.response)
        return count / max(count - len(h.x), 1.0)

    def _future(self, parameters: Parameters, link: Floats, variance: Floats) -> Predictive:
        """The response, with the error in its linear predictor and the effects that are unknown."""
        request, rows, spread = self.request, self.rows, Spread(variance)
        everything = request.has_noise and request.kind.of_new_group
        if "random" in request.counted and (everything or request.kind.name == "conditional"):
            unknown = kinds.unknown_effects(rows, parameters, everything, request.has_noise)
            spread = unknown.take(0).plus(variance)
        logs = kinds.row_dispersions(rows, parameters)[0]
        return Predictive(rows.family, self.source.noise, link, spread, rows.response.trials, logs)

    def _through_variances(self, link: Floats, variance: Floats) -> tuple[Floats, Floats]:
        """The variance that estimating θ adds, if it counts; and Satterthwaite's df."""
        request, h, kind = self.request, self.uncertainty.h, self.kind
        moved, squares = np.zeros((2, len(link)))
        if self.source.is_quasi and not h.terms:
            return moved, moved + residual_df(self.uncertainty.estimate.final.mode)
        is_exact, counts = h.conditional.quadratic, "variances" in request.counted
        has_unknown = self._future(self.source.parameters, link, moved).spread.total.any()
        if not (is_exact or counts or has_unknown or request.has_noise):
            return moved, moved + np.inf

        def read(mode: Mode) -> tuple[Floats, Floats]:
            parameters, own = parameters_at(mode), variance
            if is_exact:
                own = self._estimation(mode, parameters, mode.curvature.coef_covariance)
            future = self._future(parameters, link, own)
            total = future.spread.total + (future.link_variance(link) if request.has_noise else 0)
            return kind(self.rows, parameters)[0] if counts else link, total

        readings = map(read, self.uncertainty.neighbours(_STEP))
        centre, total = next(readings)
        for value, other in readings:
            moved += ((value - centre) / _STEP) ** 2
            squares += ((other / total - 1) / _STEP) ** 2
        # Near a zero variance the formula falls towards 0, though the groups still inform it.
        least = min((len(term.grouping) - 1 for term in h.terms), default=1)
        floor = least if kind.name in ("conditional", "observed") else 1
        return moved, np.where(squares > 1e-7, np.maximum(2 / squares, floor), np.inf)

    def _estimation(self, mode: Mode, parameters: Parameters, covariance: Floats) -> Floats:
        """The variance of the error in the link, from the coefficients and the known effects."""
        rows, h, counted, kind = self.rows, self.uncertainty.h, self.request.counted, self.kind
        x, variance = np.asarray(rows.design.mapped(h.coef_back)).T, np.zeros(1)
        if kind.name == "marginal" and rows.family.bounded:
            eta = fixed_part(rows, parameters)
            spread = kinds.unknown_effects(rows, parameters, True)
            above, below = (averaged(rows.family, eta + step, spread) for step in (1e-4, -1e-4))
            x *= (above - below).T / 2e-4
        elif kind.name == "conditional" and "random" in counted:
            variance = self._of_own_effects(mode, parameters, x)
        elif kind.name == "observed":
            variance = self._of_all_effects(mode, parameters, x) * ("random" in counted)
        return variance + ("fixed" in counted) * np.einsum("ij,ij->i", x @ covariance, x)

    def _entries(self, parameters: Parameters) -> Floats:
        pairs = zip(self.rows.random, parameters.roots, strict=True)
        return np.hstack([term.design.matrix @ root[0] for term, root in pairs])

    def _of_own_effects(self, mode: Mode, parameters: Parameters, x: Floats) -> Floats:
        """aᵀH⁻¹a; and x becomes r."""
        structure, curvature = self.uncertainty.h.structure, mode.curvature
        codes = np.array([term.grouping.codes for term in self.rows.random])
        levels = np.array([len(term.grouping) for term in self.rows.random])[:, None]
        index = structure.positions(np.minimum(codes, levels - 1))
        entries = np.ascontiguousarray(self._entries(parameters).T)
        for columns, is_known in zip(structure.columns, codes < levels, strict=True):
            entries[columns] *= is_known
        for places, entry in zip(index, entries, strict=True):
            x -= (curvature.fitted.take(places, axis=1) * entry).T
        return curvature.factor.inverse_forms(index, entries)

    def _of_all_effects(self, mode: Mode, parameters: Parameters, x: Floats) -> Floats:
        """The same for the average over the observed groups, where a has an entry for each."""
        from scipy.sparse import csr_array

        rows, kind, family, curvature = self.rows, self.kind, self.rows.family, mode.curvature
        structure, entries = self.uncertainty.h.structure, self._entries(parameters)
        count, counts = kind.levels.shape[1], "random" in self.request.counted
        members = [
            csr_array((np.ones(count), (np.arange(count), places)), (count, structure.size))
            for places in structure.positions(kind.levels)
        ]
        if kind.is_uniform:
            shares = family.mean_slope(kinds.slopes(rows)[0] @ kind.effects(parameters)[0])
            basis = np.array([shares / shares.sum() @ member for member in members])
            x -= counts * entries @ (basis @ curvature.fitted.T)
            return np.einsum(
                "ij,ij->i", entries @ (curvature.factor.solve(basis) @ basis.T), entries
            )
        variance = np.empty(len(x))
        for at, (each,) in kind.by_group(rows, parameters, fixed_part(rows, parameters)):
            link = family.predictor(family.mean(each).mean(axis=1, keepdims=True))
            shares = family.mean_slope(each) / (count * family.mean_slope(link))
            a = np.ascontiguousarray(
                sum(entries[at, [k]] * (shares @ m) for k, m in enumerate(members))
            )
            x[at] = x[at] * shares.sum(axis=1, keepdims=True) - counts * a @ curvature.fitted.T
            variance[at] = np.einsum("ij,ij->i", curvature.factor.solve(a), a)
        return variance
