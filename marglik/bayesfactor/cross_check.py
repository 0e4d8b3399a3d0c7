"""Which estimators run and for how long, which one answers, and whether they agree."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from marglik.bayesfactor import quadrature
from marglik.bayesfactor.bridge import bridge
from marglik.bayesfactor.chib import chib
from marglik.bayesfactor.chib_jeliazkov import chib_jeliazkov
from marglik.bayesfactor.comparison import Comparison
from marglik.bayesfactor.estimate import Estimate, pooled
from marglik.bayesfactor.gelfand_dey import gelfand_dey
from marglik.bayesfactor.harmonic_mean import harmonic_mean
from marglik.bayesfactor.importance import importance, importance_evidence
from marglik.bayesfactor.sampled import CHAINS, Sampled
from marglik.bayesfactor.savage_dickey import savage_dickey
from marglik.bayesfactor.verdinelli_wasserman import verdinelli_wasserman
from marglik.errors import EstimationError, InputError, unknown
from marglik.samplers import collapsed, gibbs
from marglik.samplers.runner import whole_number
from marglik.samplers.target import Target

EVIDENCE_METHODS: dict[str, Callable[[Sampled, int], Estimate]] = {
    "chib": chib,
    "chib-jeliazkov": chib_jeliazkov,
    "harmonic-mean": harmonic_mean,
    "gelfand-dey": gelfand_dey,
    "bridge": bridge,
    "importance": importance_evidence,
    "quadrature": quadrature.quadrature,
}
# These estimate the ratio itself; the others give it as a difference of two log evidences.
_RATIO_METHODS: dict[str, Callable[[Comparison, int], Estimate]] = {
    "savage-dickey": savage_dickey,
    "verdinelli-wasserman": verdinelli_wasserman,
    "importance": importance,
}
#: The Monte Carlo estimators.
METHODS = ("savage-dickey", "verdinelli-wasserman", *list(EVIDENCE_METHODS)[:-1])

ANSWER_TOLERANCE, _RATIO_TOLERANCE = 0.001, 0.02
# Outside plain regressions, an error that is not worth more than a few seconds to lower.
_GOOD_ENOUGH = 0.008
_DISAGREEMENT = 4.0
# Nanoseconds, by counts, for one run's evaluations: at first; at most as a check; as the answer.
_FIRST_WORK, _CHECK_WORK, _ANSWER_WORK = 1e8, 2e9, 2e10
# The same for all the runs that a tolerance asks for; and for a point that is dear.
_TOLERANCE_WORK, _DEAR_POINT = 6e11, 1e6
# Evaluations for each draw of a chain, over all chains and both models.
_EVALUATIONS = {"importance": 48, "savage-dickey": 24, "verdinelli-wasserman": 24}
_MAX_STORED_VALUES = 50_000_000
# A Gibbs sweep that costs more evaluations than this (many trials a row) is no default check.
_DEAR_SWEEP = 100


class Verdict(NamedTuple):
    """Every estimate that was made, the method that answers, and what to warn of."""

    estimates: Mapping[str, Estimate]
    method: str
    warnings: tuple[str, ...]
    notes: tuple[str, ...]


def cross_check(
    subject: Comparison | Sampled,
    method: str,
    draws: int | None,
    tolerance: float | None,
    *,
    goal: float = ANSWER_TOLERANCE,
    error: float = 0.0,
) -> Verdict:
    """Estimate a comparison's log B01, or one target's log evidence.

    ``goal`` is the error that the answer aims at, with no promise, if there is no tolerance.
    ``error`` is one that every estimate has besides its own.
    """
    is_test = isinstance(subject, Comparison)
    known = ("auto", *((*METHODS, "quadrature") if is_test else EVIDENCE_METHODS))
    if method not in known:
        raise unknown("method", method, known)
    require_tolerance(tolerance)
    session = _Session(subject, draws, goal, alone=method != "auto")
    session.error += Estimate(0.0, error)
    session.is_thrifty = tolerance is None and not isinstance(session.target, Target)
    if method == "auto":
        return session.run_all(tolerance)
    notes: tuple[str, ...] = ()
    if method == "chib" and (reason := gibbs.obstacle(session.target)):
        method, notes = "chib-jeliazkov", (f"Chib-Jeliazkov stands in for Chib: {reason}.",)
    work = _ANSWER_WORK if tolerance or method == "importance" else 2 * _CHECK_WORK
    goal = tolerance or session.default_tolerance(method)
    estimate = session.run(method, math.inf if method == "quadrature" else goal, work)
    if estimate.doubt:
        warning = f"The {method} estimate is unreliable: {estimate.doubt}. Use method='auto'."
        return Verdict(session.estimates, method, (warning,), notes)
    return Verdict(session.estimates, method, session.draw_on(method, tolerance), notes)


def require_tolerance(tolerance: object) -> None:
    """Check the option."""
    is_number = isinstance(tolerance, int | float | np.number) and not isinstance(tolerance, bool)
    if tolerance is not None and not (is_number and tolerance > 0):  # type: ignore[operator]
        raise InputError(f"tolerance must be a positive number, not {tolerance!r}.")


def first_draws(cost: float, share: int) -> int:
    """The draws of each chain in a first run, which may take this many shares of work."""
    least = 250 if cost < _DEAR_POINT else 125
    return int(np.clip(share * _FIRST_WORK / (CHAINS * cost), least, 1000 * share))


class _Session:
    def __init__(
        self, subject: Comparison | Sampled, draws: int | None, goal: float, *, alone: bool
    ) -> None:
        self.subject, self.goal = subject, goal
        self.error = Estimate(0.0)
        if isinstance(subject, Comparison):
            self.all_sampled = [side.sampled for side in subject.sides]
            self.error = subject.null.total_error + subject.alternative.total_error
        else:
            self.all_sampled = [subject]
        raws = [sampled.raw for sampled in self.all_sampled]
        self.target, self.cost = raws[-1], max(raw.cost for raw in raws)
        self.error += Estimate(0.0, max(raw.rounding for raw in raws))
        self.most = _MAX_STORED_VALUES // (CHAINS * (max(raw.dimension for raw in raws) + 8))
        self.fixed, self.alone = draws is not None, alone
        self.is_thrifty = False
        draws = self._affordable(self.cost) if draws is None else draws
        self.draws = whole_number("draws", draws, 100)
        if self.draws > self.most:
            raise InputError(f"draws can be at most {self.most:,} for this model; ask for fewer.")
        self.estimates: dict[str, Estimate] = {}
        self._last: dict[str, tuple[Estimate, int]] = {}

    def _affordable(self, cost: float) -> int:
        return first_draws(cost, 5 if self.alone else 1)

    def _work(self, method: str, draws: int) -> float:
        return _EVALUATIONS.get(method, 16) * self.cost * draws

    def default_tolerance(self, method: str) -> float:
        """A number of draws that the user gave is kept to, unless a tolerance comes with it."""
        goals = {"savage-dickey": _RATIO_TOLERANCE, "importance": self.goal}
        return math.inf if self.fixed else goals.get(method, math.inf)

    def run(self, method: str, tolerance: float = math.inf, work: float = 0.0) -> Estimate:
        """Run one estimator, then afresh with more draws until it meets the tolerance."""
        most, draws = min(int(work / self._work(method, 1)), self.most), self.draws
        if method == "chib" and not (self.fixed or self.alone):
            draws = self._affordable(self.cost * gibbs.sweep_cost(self.target))
        estimate = self._once(method, draws)
        # There is no gain in an error far below that of the constants.
        aim = math.sqrt(max(tolerance**2 - self.error.mcse**2, self.error.mcse**2 / 9))
        # More draws seldom mend an estimate that has failed its diagnostics three times.
        failures = int(not estimate.reliable)
        while 2 * draws <= most and failures < 3 and tolerance < math.inf:
            if estimate.reliable and estimate.mcse <= aim:
                break
            if self.is_thrifty and estimate.reliable and estimate.mcse < _GOOD_ENOUGH:
                most = min(most, int(2 * _CHECK_WORK / self._work(method, 1)))
                if 2 * draws > most:
                    break
            wanted = min(max(1.5 * (estimate.mcse / aim) ** 2, 4), 16 if estimate.reliable else 4)
            draws = min(int(draws * wanted), most)
            estimate = self._once(method, draws)
            failures += not estimate.reliable
        self._last[method], self.estimates[method] = (estimate, draws), estimate + self.error
        return self.estimates[method]

    def draw_on(self, method: str, tolerance: float | None) -> tuple[str, ...]:
        """Pool more runs until the tolerance is met; or say why it cannot be."""
        first, draws = self._last[method]
        floor = (self.estimates[method] if method == "quadrature" else self.error).mcse
        runs, most = [first], _TOLERANCE_WORK / self._work(method, draws)
        while tolerance and (mcse := self.estimates[method].mcse) > tolerance:
            short = f"The error {mcse:.2g} is above the tolerance {tolerance:g}"
            if floor >= tolerance:
                cause = "rounding and the constants of the priors leave"
                return (f"{short}: {cause} {floor:.2g} however many draws are made.",)
            needed = len(runs) * (mcse**2 - floor**2) / (tolerance**2 - floor**2)
            if needed > most:
                return (
                    f"{short}: that needs about {needed / len(runs):.2g} times the draws made, "
                    "which is past the limit on work. Ask for less, or average several seeds.",
                )
            for sampled in self.all_sampled:
                sampled.forget()
            runs.append(self._once(method, draws))
            self.estimates[method] = pooled(runs) + self.error
        return ()

    def _once(self, method: str, draws: int) -> Estimate:
        subject = self.subject
        if isinstance(subject, Sampled):
            return _evidence(subject, method, draws)
        if method in _RATIO_METHODS:
            return _RATIO_METHODS[method](subject, draws)
        null, alternative = (_evidence(side.sampled, method, draws) for side in subject.sides)
        return null - alternative

    def run_all(self, tolerance: float | None) -> Verdict:
        """Savage-Dickey and its checks; the most precise reliable estimate answers."""
        is_nested = isinstance(self.subject, Comparison) and self.subject.full is not None
        if is_nested:
            self.run("savage-dickey", self.default_tolerance("savage-dickey"), _CHECK_WORK)
        is_cheap = (
            gibbs.is_worth_trying(self.target) and gibbs.sweep_cost(self.target) < _DEAR_SWEEP
        )
        if not (is_cheap and self.run("chib").reliable):
            self.run("chib-jeliazkov")
        if self.target.has_prior:
            self.run("harmonic-mean")
        self.run("gelfand-dey")
        if not is_nested:
            self.run("bridge")
        goal = tolerance or self.default_tolerance("importance")
        if all(quadrature.applies(s.raw) or collapsed.suits(s.raw) for s in self.all_sampled):
            self.run("importance")
            self.run("quadrature")
        elif not self.run("importance", goal, _ANSWER_WORK).reliable:
            self.run("bridge", goal, _CHECK_WORK)
        if not any(estimate.reliable for estimate in self.estimates.values()):
            doubts = "; ".join(
                f"{name} {e.value:.2f} ({e.doubt})" for name, e in self.estimates.items()
            )
            raise EstimationError(
                f"No estimate passed its diagnostics: {doubts}. Ask for more draws, or use priors "
                "that are less diffuse or have lighter tails."
            )
        method = min(
            self.estimates, key=lambda m: (not self.estimates[m].reliable, self.estimates[m].mcse)
        )
        shortfall = self.draw_on(method, tolerance)
        reliable = {name: e for name, e in self.estimates.items() if e.reliable}
        return Verdict(self.estimates, method, (*_disagreements(reliable), *shortfall), ())


def _evidence(sampled: Sampled, method: str, draws: int) -> Estimate:
    if sampled.raw.dimension == 0:
        return Estimate(float(sampled.raw.log_density(np.zeros((1, 0)))[0]))
    if (
        method == "quadrature"
        and not quadrature.applies(raw := sampled.raw)
        and collapsed.suits(raw)
    ):
        return Estimate(collapsed.Collapsed.of(raw).log_evidence, collapsed.EVIDENCE_ERROR)
    return EVIDENCE_METHODS[method](sampled, draws)


def _disagreements(reliable: Mapping[str, Estimate]) -> list[str]:
    gaps = {(a, b): reliable[a] - reliable[b] for a, b in itertools.combinations(reliable, 2)}
    return [
        f"The {a} and {b} estimates both pass their diagnostics, yet differ by "
        f"{abs(gap.value):.2g} ({abs(gap.value) / gap.mcse:.1f} errors). Ask for more draws."
        for (a, b), gap in gaps.items()
        if abs(gap.value) > _DISAGREEMENT * gap.mcse
    ]
