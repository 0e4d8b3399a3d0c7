"""Predictions and simulations from a formula model on the general engine."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy import sparse, special

from marglik.errors import InputError
from marglik.likelihood.joint.estimate import JointEstimate, calculating
from marglik.likelihood.joint.laplace import State
from marglik.likelihood.structured import conditional_variances, inner_variances, satterthwaite
from marglik.models.effects import StudentEffects
from marglik.models.latent import Values
from marglik.models.model import Model
from marglik.models.random_terms import RandomTerm
from marglik.models.structured.choosing import with_chosen
from marglik.models.structured.formula_latent import FormulaLatent
from marglik.models.structured.outcome import Given
from marglik.models.structured.predictor import Standard
from marglik.models.structured.terms import Effects
from marglik.numerics.arrays import Floats
from marglik.numerics.threads import spans
from marglik.numerics.tracing import functions
from marglik.numerics.tracing.arrays import traced
from marglik.numerics.tracing.programs import Program
from marglik.numerics.tracing.terms import entries_of
from marglik.prediction.from_draws import mean_error, summarised
from marglik.prediction.request import Request
from marglik.prediction.simulation import spread_over
from marglik.prediction.spread import Predictive, Spread, averaged
from marglik.samplers.runner import Runner

_CELLS = 2**22
# Simulations for one row's interval, from a fit and from draws; and for a mean over effects.
_OF_FIT, _OF_DRAWS, _OF_MEAN = 40_000, 4_000, 2_000


@dataclass(frozen=True, eq=False)
class LatentSource:
    """A model with rows of the engine's ``points``: one for a fit, chain after chain for draws."""

    latent: FormulaLatent
    points: Floats
    uncertainty: JointEstimate | None = None
    #: False for draws that were stored without their effects.
    has_effects: bool = True
    #: From a fit: the standard errors and degrees of freedom of combinations of coefficients.
    errors: Callable[[Floats], tuple[Floats, Floats]] | None = None

    @property
    def coef(self) -> Floats:
        """(point, coefficient)."""
        if "coef" not in self.latent.spans:
            return self.points[:, :0]
        return self.points[:, self.latent.spans["coef"]] @ self.latent.bases["coef"].T

    @property
    def model(self) -> Model:
        return self.latent.model

    def require_effects(self) -> None:
        if not self.has_effects:
            raise InputError("This needs the random effects' draws; sample with effects=True.")

    def predict(self, rows: Model, request: Request, runner: Runner) -> dict[str, Floats]:
        """The columns of ``predict``."""
        job = _Job(self.latent, request)
        job.check(self)
        with calculating(self.latent):
            if self.uncertainty is not None:
                return _FromFit(job, self.uncertainty).columns(rows, runner.generator())
            size = max(2 * _CELLS // max(len(self.points), _OF_DRAWS), 1)
            blocks = [rows.take(part) for part in spans(len(rows.rows), size)]
            task = partial(job.of_draws, self.points)
            generators = [runner.generator() for _ in blocks]
            work = len(self.points) * (2e5 * len(blocks) + 30.0 * len(rows.rows))
            return _stacked(list(runner.map(task, blocks, generators, work=work)))

    def simulate(self, rows: Model, count: int, chosen: Any, held: bool, runner: Runner) -> Floats:
        """(simulation, row), spread over the points, but for the parameters that are ``chosen``."""
        if held:
            self.require_effects()
        order = spread_over(len(self.points), count, runner.generator())
        parts = spans(len(order), max(2**18 // max(len(rows.rows), 1000), 1))
        task = partial(_simulated, self.latent, rows, chosen, held)
        most = len(self.points)  # A fit's one point is not repeated.
        jobs = [(self.points[order[part] if most > 1 else [0]], len(order[part])) for part in parts]
        work = len(order) * (1e5 + 30.0 * len(rows.rows))
        return np.vstack(
            list(runner.map(task, jobs, [runner.generator() for _ in parts], work=work))
        )


def _simulated(
    latent: FormulaLatent,
    rows: Model,
    chosen: Any,
    held: bool,
    job: tuple[Floats, int],
    rng: Generator,
) -> Floats:
    points, count = job
    values = [with_chosen(latent, point, chosen, held) for point in points]
    return np.array(
        [latent.simulated(values[i % len(values)], rng, rows, held) for i in range(count)]
    )


def has_new_levels(terms: Iterable[RandomTerm]) -> bool:
    """Whether any row is in a level that the data do not have."""
    return any((term.grouping.codes >= len(term.grouping)).any() for term in terms)


def _program(values: Any, count: int) -> Program:
    """Of a traced quantity, with an entry for each of ``count`` rows."""
    return Program(entries_of(traced(values + np.zeros(count))))


def _stacked(parts: list[dict[str, Floats]]) -> dict[str, Floats]:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _scattered(count: int, rng: Generator) -> Standard:
    """Gives (simulation, row): each row by itself has the law of its effects, new ones included."""

    def standard(effects: Effects, values: Values, term: RandomTerm) -> list[Any]:
        left, found = np.sqrt(effects.unknown(values, term)), []
        for mean in effects.expected(values, term):
            # Evenly spaced quantiles, in random order, leave less noise than independent draws.
            scores = special.ndtri((rng.permutation(count) + rng.uniform(0.0, 1.0, count)) / count)
            found.append(mean + left * effects.quantiles(values, scores[:, None]))
        return found

    return standard


@dataclass(frozen=True, eq=False)
class _Job:
    """What a request asks, at one set of values."""

    latent: FormulaLatent
    request: Request

    @property
    def is_mixture(self) -> bool:
        """Whether new effects of the mean have heavy tails, by their law or a random scale."""
        mean = self.latent.means[0]
        is_student = any(isinstance(e.term.distribution, StudentEffects) for e in mean.effects)
        return is_student or any(spread.effects for spread in mean.spreads.values())

    @property
    def averages(self) -> bool:
        """Whether the estimate is a mean over effects that is not the population's line."""
        return self.request.kind.name == "marginal" and self.latent.model.family.link != "identity"

    @property
    def has_new_effects(self) -> bool:
        """Whether the interval allows for the effects that the data do not show."""
        name, request = self.request.kind.name, self.request
        is_of_one = name == "conditional" or (name == "marginal" and request.has_noise)
        return is_of_one and "random" in request.counted

    def check(self, source: LatentSource) -> None:
        if self.request.kind.name == "observed":
            raise InputError("kind='observed' is for independent effects; use kind='marginal'.")
        if self.averages and self.is_mixture and source.model.family.link == "log":
            raise InputError(
                "With the log link, the mean over heavy-tailed effects is infinite. Use "
                "kind='population', which is their median."
            )
        is_partial = (
            self.request.counted and not {"fixed", "random", "variances"} <= self.request.counted
        )
        if is_partial and source.uncertainty is None:
            raise InputError("These draws count every uncertainty; leave that option out.")

    def given(self, values: Values, rows: Model, standard: Standard = Effects.expected) -> Given:
        """The mean and dispersion of a response, with what its series carries over if it is new."""
        latent, request = self.latent, self.request
        values, mean = {**values, **latent.model.held}, latent.means[0]
        if request.kind.name == "population":
            eta = mean.fixed(values, rows)
        else:
            eta = mean(values, rows, standard if self.has_new_effects else Effects.expected)
        if not request.has_noise:
            return Given(rows, values, [eta], 0.0)
        logs = latent.log_dispersion(values, rows, standard)
        return latent.outcome.future(Given(rows, values, [eta], logs), latent)

    def spread(self, values: Values, rows: Model) -> Spread:
        """The mean's effects that are unknown, unless it ``is_mixture``."""
        mean, variance, conjugate = self.latent.means[0], np.zeros(len(rows.rows)), []
        values = {**values, **self.latent.model.held}
        for effects, term in zip(mean.effects, rows.random, strict=True):
            left = effects.unknown(values, term)
            if term.distribution.link:
                conjugate.append((term.distribution, values[effects.sds] * left))
                continue
            scale = mean.scale(values, rows, term.group, Effects.expected)
            loadings = effects.loadings(values, term.design.matrix)
            variance += sum(map(np.square, loadings)) * left * (1 if scale is None else scale**2)
        return Spread(variance, tuple(conjugate))

    def marginal(self, values: Values, rows: Model) -> Floats:
        """The link of the mean over all effects."""
        mean, family = self.latent.means[0], rows.family
        if not self.is_mixture:
            return averaged(family, mean.fixed(values, rows), self.spread(values, rows))
        values, parts = {**values, **self.latent.model.held}, []
        for part in spans(len(rows.rows), _CELLS // _OF_MEAN):
            etas = mean(values, rows.take(part), _scattered(_OF_MEAN, np.random.default_rng(0)))
            parts.append(family.predictor(family.mean(etas).mean(axis=0)))
        return np.concatenate(parts)

    def outcomes(self, given: Given, eta: Floats, logs: Any, rng: Generator) -> Floats:
        """What the interval is for, from (simulation, row) of the predictors."""
        rows, request = given.rows, self.request
        if not request.has_noise:
            return request.shown(rows, eta)
        eta = eta if rows.family.link == "identity" else eta.clip(-600, 600)
        y = rows.family.draw(eta, rows.response.trials, np.clip(logs, -600, 600), rng)
        return y / (1.0 if request.scale == "count" else rows.response.trials)

    def of_draws(self, points: Floats, rows: Model, rng: Generator) -> dict[str, Floats]:
        request, repeats = self.request, -(-_OF_DRAWS // len(points))
        links, standard = np.zeros((len(points), len(rows.rows))), _scattered(repeats, rng)
        drawn = np.zeros((len(points), repeats * bool(request.counted), len(rows.rows)))
        is_settled = not (
            request.has_noise or (self.has_new_effects and has_new_levels(rows.terms))
        )
        for i, values in enumerate(map(self.latent.values_at, points)):
            links[i] = (
                self.marginal(values, rows) if self.averages else self.given(values, rows).etas[0]
            )
            if is_settled:
                drawn[i] = request.shown(rows, links[i])
            elif request.counted:
                given = self.given(values, rows, standard)
                eta = np.broadcast_to(given.etas[0], drawn.shape[1:])
                drawn[i] = self.outcomes(given, eta, given.row_dispersions, rng)
        shown = request.shown(rows, links)
        errors = summarised(drawn.reshape(-1, len(rows.rows)), request, rows) if drawn.size else {}
        return {"estimate": shown.mean(axis=0)} | errors | {"mcse": mean_error(shown)}


@dataclass(frozen=True, eq=False)
class _FromFit:
    job: _Job
    estimate: JointEstimate

    def columns(self, rows: Model, rng: Generator) -> dict[str, Floats]:
        job, request, point = self.job, self.job.request, self.estimate.state.point
        values = job.latent.values_at(point)
        centre = job.given(values, rows).etas[0] + np.zeros(len(rows.rows))
        link = job.marginal(values, rows) if job.averages else centre
        estimate = {"estimate": request.shown(rows, link)}
        if not request.counted:
            return estimate
        if job.averages and not request.has_noise:
            variance = self._variance(self._marginal_slopes(rows))
            return estimate | self._normal(rows, values, link, variance, np.inf)
        given = job.given(job.latent.unpacked(functions.point(job.latent.size))[0], rows)
        program = _program(given.etas[0], len(link))
        variance = self._variance(program.jacobian(point)[1])
        has_random_noise = request.has_noise and bool(job.latent.dispersion.effects)
        if has_random_noise or (
            job.is_mixture and job.has_new_effects and has_new_levels(rows.terms)
        ):
            logs = _program(given.log_dispersion, len(link))
            errors = np.sqrt([variance, self._variance(logs.jacobian(point)[1])])
            blocks = spans(len(link), _CELLS // _OF_FIT)
            parts = [self._drawn(rows.take(at), values, errors[:, at], rng) for at in blocks]
            return estimate | _stacked(parts)

        def total(state: State) -> Floats:
            own = inner_variances(self.estimate, state, program.jacobian(state.point)[1])
            future = self._future(rows, job.latent.values_at(state.point), centre, own)
            return future.spread.total + (future.link_variance(centre) if request.has_noise else 0)

        df = satterthwaite(self.estimate, total, len(link))
        return estimate | self._normal(rows, values, centre, variance, df)

    def _variance(self, jacobian: Any) -> Floats:
        """That of the error in what has this Jacobian, from the uncertainties that count."""
        estimate, counted, latent = self.estimate, self.job.request.counted, self.job.latent
        if "random" not in counted:
            kept = np.ones(latent.size)
            kept[latent.places({effects.u for effects in latent.effects})] = 0.0
            jacobian = jacobian @ sparse.diags_array(kept)
        usual = estimate.variances(jacobian, "dispersions")
        own = usual if "fixed" in counted else conditional_variances(estimate, jacobian)
        if "variances" in counted and estimate.spread is not None:
            own = own + np.maximum(estimate.variances(jacobian, "nothing") - usual, 0.0)
        return own

    def _marginal_slopes(self, rows: Model) -> Any:
        """By differences, in the coordinates that are no effects."""
        job, latent, point = self.job, self.job.latent, self.estimate.state.point
        moving = latent.places(latent.spans.keys() - {effects.u for effects in latent.effects})
        slopes = np.zeros((len(rows.rows), len(moving)))
        for k, at in enumerate(moving):
            step = 1e-5 * (np.arange(len(point)) == at)
            ahead, behind = (job.marginal(latent.values_at(point + s), rows) for s in (step, -step))
            slopes[:, k] = (ahead - behind) / 2e-5
        return sparse.csr_array(slopes) @ sparse.eye_array(len(point), format="csr")[moving]

    def _future(self, rows: Model, values: Values, link: Floats, variance: Floats) -> Predictive:
        job, spread = self.job, Spread(variance)
        if job.has_new_effects and not job.is_mixture:
            spread = job.spread(values, rows).plus(variance)
        logs = job.given(values, rows).row_dispersions
        return Predictive(rows.family, rows.family, link, spread, rows.response.trials, logs)

    def _normal(
        self, rows: Model, values: Values, link: Floats, variance: Floats, df: Any
    ) -> dict[str, Floats]:
        is_lost = np.isnan(variance)  # As under separation.
        request = self.job.request
        future = self._future(rows, values, link, np.nan_to_num(variance))
        found = request.limits(future, rows, np.broadcast_to(df, len(link)), rows.family.is_normal)
        return {name: np.where(is_lost, np.nan, column) for name, column in found.items()}

    def _drawn(
        self, rows: Model, values: Values, errors: Floats, rng: Generator
    ) -> dict[str, Floats]:
        """By simulation, with these errors in the predictor and the log dispersion."""
        given = self.job.given(values, rows, _scattered(_OF_FIT, rng))
        shifts = errors[:, None] * rng.standard_normal((2, _OF_FIT, 1))
        eta, logs = given.etas[0] + shifts[0], given.row_dispersions + shifts[1]
        return summarised(self.job.outcomes(given, eta, logs, rng), self.job.request, rows)
