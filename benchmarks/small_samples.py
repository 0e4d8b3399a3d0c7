"""r* and conditional sampling, beside the stated times of R's hoa packages.

Those packages are not run here: their times are stated baselines, from another run. Each of ours
includes the fit, and the whole summary: every pivot's limits and test, the modified estimate, INF
and NP. Give the airway data as a CSV file; without it, 35 like rows are simulated.
Run with: python3 -m uv run benchmarks/small_samples.py [airway.csv]
"""

import sys
from pathlib import Path

from harness import print_header, print_row, timed

# isort: split
import numpy as np

import marglik as ml
from marglik.samplers.diagnostics import mixing

T_SAMPLE = Path(__file__).parents[1] / "tests" / "data" / "small" / "student_t3_sample.csv"
CSAMPLING = 4500 / 0.6
REPEATS = 41


def airway() -> ml.Model:
    names = ["age", "sex", "lubricant", "duration", "type"]
    if sys.argv[1:]:
        data = ml.read_table(sys.argv[1])
    else:
        rng = np.random.default_rng(1)
        data = {name: rng.integers(2, size=35) for name in [*names, "response"]}
        data |= {"age": rng.integers(20, 80, 35), "duration": rng.integers(10, 120, 35)}
    return ml.Model(f"response ~ {' + '.join(names)}", data, "binomial")


def summarise(build, names) -> None:
    fit = ml.fit(build())
    for name in names:
        profile = fit.profile(name)
        _ = profile.table(), profile.modified_estimate, profile.diagnostics


def median_seconds(function, *arguments) -> float:
    function(*arguments)
    return float(np.median([timed(function, *arguments)[1] for _ in range(REPEATS)]))


def main() -> None:
    logistic, data = airway(), ml.datasets.load("calcium")
    sample = ml.Model("y ~ 1", ml.read_table(T_SAMPLE), "student_t(3)")
    start = {"b0": 4, "b1": 0.1, "g": 1, "logs": 0}

    def calcium() -> ml.NonlinearModel:  # Made anew each time, so that its tracing counts.
        formula, variance = "cal ~ b0 * (1 - exp(-b1 * time))", "exp(logs) * (1 + time^g)"
        return ml.NonlinearModel(formula, data, start, variance)

    print_header("Task", "marglik", "Stated baseline", "Ratio")
    for task, build, names, peer, seconds in (
        ("Airway: fit and r*", lambda: logistic, ["type"], "cond", 0.04),
        ("t sample: fit and r*", lambda: sample, ["(Intercept)"], "marg", 0.025),
        ("Calcium: fit and r* of all four", calcium, list(start), "nlreg", 0.3),
    ):
        own = median_seconds(summarise, build, names)
        print_row(
            task, f"{1e3 * own:.1f} ms", f"{peer}, {1e3 * seconds:g} ms", f"{seconds / own:.1f}"
        )
    rates = []
    for seed in range(REPEATS):
        draws, seconds = timed(ml.sample, sample, 2500, target="conditional", seed=seed, workers=1)
        pivots = (draws["pivots"][name].to_numpy().reshape(4, -1) for name in ("z_coef", "z_sigma"))
        rates.append(min(mixing(z).ess for z in pivots) / seconds)
    rate, task = np.median(rates), "t sample: effective conditional draws a second"
    print_row(task, f"{rate:,.0f}", f"csampling, {CSAMPLING:,.0f}", f"{rate / CSAMPLING:.0f}")


if __name__ == "__main__":
    main()
