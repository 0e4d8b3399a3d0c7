"""How often 95% intervals from the Wald pivot, r and r* miss the truth in small samples.

Run with: python3 -m uv run experiments/rstar_coverage.py [replicates]
"""

import sys
import warnings

import numpy as np
import pandas as pd
from figures import save
from matplotlib.figure import Figure

import marglik as ml

PIVOTS = ("wald", "r", "rstar")
_FIVE = "x + z1 + z2 + z3 + z4"
#: Each case's formula, rows, family and link, and the parameter.
CASES = {
    "logistic, 35 rows, 6 coefficients": (f"y ~ {_FIVE}", 35, "binomial", "logit", "x"),
    "probit, 35 rows, 6 coefficients": (f"y ~ {_FIVE}", 35, "binomial", "probit", "x"),
    "Student t(3) slope, 10 rows": ("y ~ x + z1", 10, "student_t(3)", None, "x"),
    "Huber slope, 10 rows": ("y ~ x + z1", 10, "huber", None, "x"),
    "extreme-value scale, 10 rows": ("y ~ x + z1", 10, "extreme_value", None, "sigma"),
    "gamma shape, 10 rows": ("y ~ x + z1", 10, "gamma", None, "shape"),
}


def regression(case: tuple, replicates: int):
    """The fits of simulated responses, the parameter, and its true value."""
    formula, rows, family, link, name = case
    columns = np.random.default_rng(2007).standard_normal((5, rows))
    data = pd.DataFrame(dict(zip(["x", "z1", "z2", "z3", "z4"], columns, strict=True)))
    truth = {"(Intercept)": 0.0, "x": 0.5} | {z: 0.2 for z in data if z != "x" and z in formula}
    truth |= {"binomial": {}, "gamma": {"shape": 2.0}}.get(family, {"sigma": 1.0})
    responses = ml.Study(formula, data, truth, family, link).simulate(replicates, seed=1)
    models = (ml.Model(formula, data.assign(y=y), family, link) for y in responses)
    return map(ml.fit, models), name, truth[name]


def calcium(replicates: int):
    start, variance = {"b0": 4, "b1": 0.1, "g": 1, "logs": 0}, "exp(logs) * (1 + time^g)"
    data = ml.datasets.load("calcium")
    fit = ml.fit(ml.NonlinearModel("cal ~ b0 * (1 - exp(-b1 * time))", data, start, variance))
    return map(fit.refit, fit.simulate(replicates, seed=1)), "b1", fit.coef["b1"]


def misses(fits, name: str, truth: float) -> pd.Series:
    """The shares of intervals that lie above and below the truth. An undefined one covers."""
    profiles = (fit.profile(name) for fit in fits)
    pivots = pd.DataFrame(
        [{p: profile.statistic(truth, p) for p in PIVOTS} for profile in profiles]
    )
    return pd.concat(
        {"above": (pivots > 1.96).mean(), "below": (pivots < -1.96).mean()}
    ).swaplevel()


def main(replicates: int = 4000) -> None:
    warnings.simplefilter("ignore", ml.ReliabilityWarning)  # Under separation r stands in for r*.
    runs = {label: regression(case, replicates) for label, case in CASES.items()}
    runs["calcium's rate, 27 rows"] = calcium(replicates)
    table = 100 * pd.DataFrame({label: misses(*run) for label, run in runs.items()}).T[list(PIVOTS)]
    error = 100 * (0.025 * 0.975 / replicates) ** 0.5
    print(f"Misses in % of {replicates:,} data sets; each should be 2.5 ± {error:.2f}")
    print(table.round(1).to_string())
    figure = Figure((9, 4), layout="constrained")
    for axes, side in zip(
        figure.subplots(1, 2, sharey=True, sharex=True), ("above", "below"), strict=True
    ):
        for pivot, marker in zip(PIVOTS, "s^o", strict=True):
            axes.plot(table[pivot, side], table.index, marker, label=pivot)
        axes.axvspan(2.5 - 2 * error, 2.5 + 2 * error, color="0.85", zorder=0)
        axes.set(xlabel=f"intervals {side} the truth, %")
    axes.legend()
    save(figure, "rstar_coverage")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
