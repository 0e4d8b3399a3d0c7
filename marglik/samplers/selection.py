"""Choosing a kernel from what warm-up counts."""

from typing import NamedTuple

from marglik.errors import unknown
from marglik.numerics.arrays import Floats
from marglik.samplers import collapsed, gibbs
from marglik.samplers.adaptation import Pilot, adapt
from marglik.samplers.chains import Kernel, Steps, run_chains
from marglik.samplers.density import Density
from marglik.samplers.diagnostics import mixing_by_coordinate
from marglik.samplers.hamiltonian import Hamiltonian
from marglik.samplers.independence import Independence, proposals_per_effective_draw
from marglik.samplers.random_walk import RandomWalk
from marglik.samplers.runner import Runner
from marglik.samplers.target import Target

METHODS = ("auto", "gibbs", "independence", "random-walk", "hamiltonian")
# No rival beats an independence chain that needs at most this many proposals an effective draw.
_UNRIVALLED = 5.0
_COLLAPSED = "the coefficients are integrated out while sigma moves, then drawn exactly"


class Sampler(NamedTuple):
    """A tuned kernel, the pilot run behind it, and why it was chosen."""

    kernel: Kernel
    pilot: Pilot
    reason: str

    def run(self, draws: int, chains: int, runner: Runner, warmup: int | None = None) -> Steps:
        starts = self.pilot.resample(chains, runner.generator())
        return run_chains(self.kernel, starts, draws, runner, warmup)


def tune(target: Density, method: str, runner: Runner) -> Sampler:
    """Warm up the named kernel on a target."""
    if method not in METHODS:
        raise unknown("sampling method", method, METHODS)
    pilot = adapt(target, runner, thorough=method != "gibbs")
    kernel: Kernel
    match method:
        case "auto":
            return choose(pilot, runner)
        case "gibbs":
            kernel = gibbs.Gibbs.of(pilot.target)
        case "independence":
            kernel = Independence.tuned(pilot)
        case "random-walk":
            kernel = RandomWalk.tuned(pilot, runner)
        case _:
            kernel = Hamiltonian.tuned(pilot, runner)[0]
    return Sampler(kernel, pilot, "as asked")


def prepared(
    target: Target, method: str, chains: int, runner: Runner
) -> tuple[Kernel, Floats, str]:
    """A regression's kernel, its chains' starts, and why it was chosen."""
    if method == "auto" and collapsed.suits(target):
        exact = collapsed.Collapsed.of(target)
        return exact, exact.starts(chains, runner.generator()), _COLLAPSED
    kernel, pilot, reason = tune(target, method, runner)
    return kernel, pilot.resample(chains, runner.generator()), reason


def choose(pilot: Pilot, runner: Runner) -> Sampler:
    """The kernel with the most effective draws per evaluation, of those that can be trusted."""
    if collapsed.suits(pilot.target):
        return Sampler(collapsed.Collapsed.of(pilot.target), pilot, _COLLAPSED)
    independence = Independence.tuned(pilot)
    time = proposals_per_effective_draw(pilot.log_weights)
    if pilot.modes > 1:
        return Sampler(independence, pilot, f"only it can jump between the {pilot.modes} modes")
    if pilot.target.smooth is not pilot.target:
        return Sampler(independence, pilot, "the density is an estimate, and has no gradient")
    if time <= max(_UNRIVALLED, pilot.target.gradient_cost) and not pilot.trouble:
        reason = f"its warm-up weights predict {1 / time:.2f} effective draws per evaluation"
        return Sampler(independence, pilot, reason)
    rates: list[tuple[Kernel, float]] = [Hamiltonian.tuned(pilot, runner)]
    if gibbs.is_worth_trying(pilot.target) and 1 / gibbs.sweep_cost(pilot.target) > rates[0][1]:
        rival = Sampler(gibbs.Gibbs.of(pilot.target), pilot, "")
        points = rival.run(500, 2, runner).points
        ess = min(result.ess for result in mixing_by_coordinate(points))
        rates.append((rival.kernel, ess / (1000 * rival.kernel.evaluations)))
    # A pilot that has not met its largest weights flatters the independence chain.
    if not pilot.trouble and pilot.efficiency > 0.25:
        rates.append((independence, 0.5 / time))
    listed = ", ".join(f"{kernel.name} {rate:.2g}" for kernel, rate in rates)
    reason = f"effective draws per evaluation in warm-up were {listed}"
    if rates[-1][0] is not independence:
        reason += "; independence proposals had weights too uneven to trust"
    return Sampler(max(rates, key=lambda pair: pair[1])[0], pilot, reason)
