"""Missing and censored responses: integrated exactly, or left in h as unobservables."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from marglik.errors import InputError
from marglik.models.custom import Declaration, Parameter
from marglik.models.families import Response
from marglik.models.latent import Values
from marglik.models.model import Model
from marglik.models.structured.outcome import Given, Outcome
from marglik.models.structured.predictor import Shown
from marglik.models.traced_family import link_scale, log_tail, row_log_densities
from marglik.numerics.arrays import Flags, Floats, Integers
from marglik.numerics.tracing.arrays import entrywise

UNSEEN, LEVEL = "_unobserved", "missing logit"
MAX_COUNT = 400
# The trapezoid rule in t, for errors sinh(t), is then good to 1e-8 for a smooth density.
_STEP = 0.15


@dataclass(frozen=True, eq=False)
class Incomplete(Outcome):
    """Its arrays are over the rows of the table.

    Attributes
    ----------
    absent, limits
        Whether each response is missing; and the lower and upper limits at which it is censored.
    odds
        δ in logit P(missing | y) = α + δ (y - ȳ), the selection model (Diggle and Kenward 1994).
    explicit
        The rows whose response is a random parameter, on the scale v = log |y - limit| if it is
        censored (Lee and Nelder 2009, section 5.1).
    """

    absent: Flags
    limits: Floats
    odds: float = 0.0
    explicit: Flags | None = None

    @property
    def random(self) -> tuple[str, ...]:  # type: ignore[override]
        return () if self.explicit is None else (UNSEEN,)

    def kinds(self, model: Model) -> tuple[Flags, Flags, Flags]:
        """Which of the model's rows are missing, censored on the left, and on the right."""
        absent, (lower, upper) = self.absent[model.rows], self.limits[:, model.rows]
        return absent, ~absent & (model.response.y <= lower), ~absent & (model.response.y >= upper)

    def ranges(self, model: Model) -> Floats:
        """The least and greatest value that each row's response may have had."""
        (_, left, right), (lower, upper) = self.kinds(model), self.limits[:, model.rows]
        least = -math.inf if model.family.link == "identity" else 0.0
        most = model.response.trials if model.family.bounded else math.inf
        if not model.family.continuous:
            lower, upper = np.floor(lower), np.ceil(upper)
        return np.array([np.where(right, upper, least), np.where(left, lower, most)])

    def checked(self, model: Model) -> tuple[str, ...]:
        """Refuse what leaves nothing to estimate from; returns the note that counts the rows."""
        counts = np.sum(self.kinds(model), axis=1)
        if counts.sum() == len(model.rows) and np.count_nonzero(counts[1:]) < 2:
            raise InputError(
                f"Every {model.response_name} is missing or censored; check the limits."
            )
        if self.odds and not counts[0]:
            raise InputError(f"No {model.response_name} is missing, so leave missing_odds out.")
        names = "missing", "censored on the left", "censored on the right"
        listed = ", ".join(f"{n:,} {name}" for n, name in zip(counts, names, strict=True) if n)
        return (f"Incomplete responses: {listed or 'none'}.",)

    def _unseen(self, model: Model) -> Integers:
        return np.arange(0) if self.explicit is None else np.flatnonzero(self.explicit[model.rows])

    def declared(self, model: Model) -> dict[str, Declaration]:
        declared: dict[str, Declaration] = {}
        if self.odds:
            declared[LEVEL] = Parameter(start=special.logit(self.absent[model.rows].mean()))
        if self.explicit is not None:
            (lower, upper), y = self.ranges(model)[:, (at := self._unseen(model))], model.response.y
            gap = np.minimum(y.std() or 1.0, (upper - lower) / 2)
            start = np.where(self.kinds(model)[1][at], upper - gap, np.maximum(lower + gap, y[at]))
            declared[UNSEEN] = Parameter(lower, upper, len(at), start)
        return declared

    def rough(self, model: Model, index: int) -> Floats:
        y = np.clip(model.response.y, *self.limits[:, model.rows])
        return model.family.rough_predictor(model.response._replace(y=y))

    def is_normal(self, model: Model) -> bool:
        return model.family.is_normal and not self.odds and not np.any(self.kinds(model)[1:])

    def splits(self) -> bool:
        return self.explicit is None and not self.odds

    def log_density(self, given: Given) -> Any:
        return self.weighted_log_density(given, np.ones(len(given.rows.rows)))

    def weighted_log_density(self, given: Given, weights: Any) -> Any:
        model, family, (y, trials, counts, _) = given.rows, given.rows.family, given.rows.response
        eta, logs = given.etas[0], np.broadcast_to(given.row_dispersions, len(y))
        times = counts if family.weights_count else np.ones(len(y))
        (absent, left, right), unseen = self.kinds(model), self._unseen(model)
        seen, exact = ~(absent | left | right), ~np.isin(np.arange(len(y)), unseen)
        response = Response(y[seen], trials[seen], times[seen])
        total = (row_log_densities(family, response, eta[seen], logs[seen]) * weights[seen]).sum()
        least, most = self.ranges(model)
        for at, upper, limit in (
            (left, False, most),
            (right, True, least - (not family.continuous)),
        ):
            if (at := at & exact).any():
                tails = log_tail(family, upper, limit[at], trials[at], eta[at], logs[at])
                total += (tails * times[at] * weights[at]).sum()
        if len(unseen):
            value = given.values[UNSEEN]
            t = value if family.link == "identity" else np.log(value)
            total += _of_errors(model, t - eta[unseen], logs[unseen]).sum()
            total -= 0.0 if family.link == "identity" else t.sum()
        if self.odds:
            total += times[seen] @ special.log_expit(-self.logit(model, given.values, y[seen]))
            if len(unseen):
                total += special.log_expit(self.logit(model, given.values, value)).sum()
            if (at := absent & exact).any():
                total += times[at] @ self._log_chance(given, at, eta[at], logs[at])
        return total

    def logit(self, model: Model, values: Values, y: Any) -> Any:
        """The log odds that a response of this size is missing."""
        return values[LEVEL] + self.odds * (y - model.response.y[~self.absent[model.rows]].mean())

    def _log_chance(self, given: Given, at: Flags, eta: Any, logs: Any) -> Any:
        """log P(missing) in these rows, as a sum over the responses that they may have had."""
        model, family, trials = given.rows, given.rows.family, given.rows.response.trials[at]
        # A product keeps every node's predictor from becoming a leaf of its own.
        eta, logs = entrywise("scale", eta, 1.0)[:, None], logs[:, None]
        if family.continuous:
            reach = math.asinh(4e3 if family.has_many_modes else 40.0) // _STEP
            steps, scale = (
                _STEP * np.arange(-reach, reach + 1),
                link_scale(family, eta, trials, logs),
            )
            errors = np.broadcast_to(scale * np.sinh(steps), (len(trials), len(steps)))
            y = family.mean(eta + errors)
            chances = np.exp(_of_errors(model, errors, logs)) * scale * (_STEP * np.cosh(steps))
        else:
            most = trials.max() if family.bounded else 3 * model.response.y.max() + 20
            if most > MAX_COUNT:
                raise InputError(
                    f"missing_odds would sum over counts up to {most:,.0f}; the limit is "
                    f"{MAX_COUNT}. Model such large counts as continuous."
                )
            counts = np.arange(most + 1)
            y = np.minimum(
                counts, trials[:, None] if family.bounded else np.full((len(trials), 1), most)
            )
            response = Response(y.ravel(), np.repeat(trials, len(counts)), np.ones(y.size))
            flat = (np.broadcast_to(each, y.shape).ravel() for each in (eta, logs))
            chances = np.exp(row_log_densities(family, response, *flat)).reshape(y.shape) * (
                y == counts
            )
        missed = special.expit(self.logit(model, given.values, y))
        # Counts beyond the last go missing as often as it does.
        rest = 0.0 if family.continuous or family.bounded else missed[:, -1:]
        return np.log((chances * (missed - rest)).sum(axis=1) + np.ravel(rest))

    def shown(self, model: Model, values: Values) -> dict[str, Shown]:
        found = {"missing_logit": Shown(values[LEVEL], {}, [LEVEL])} if self.odds else {}
        if self.explicit is not None:
            labels = list(model.row_labels[self._unseen(model)])
            found["unobserved"] = Shown(values[UNSEEN], {"row": labels})
        return found

    def log_prior(self, model: Model, values: Mapping[str, Floats]) -> Floats | float:
        """The chance that a typical response is missing is uniform."""
        return special.log_expit([values[LEVEL], -values[LEVEL]]).sum(axis=0) if self.odds else 0.0


def _of_errors(model: Model, errors: Any, log_dispersion: Any) -> Any:
    """The log density of a continuous response less its predictor, on the predictor's scale."""
    shape, ones = np.shape(errors), np.ones(np.size(errors))
    response = Response(model.family.mean(0 * ones), ones, ones)
    logs = np.broadcast_to(log_dispersion, shape).ravel()
    return row_log_densities(model.family, response, -np.ravel(errors), logs).reshape(shape)
