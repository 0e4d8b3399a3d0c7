"""The four examples of Brazzale (2006), "Applied Asymptotics in R".

The airway data (Collett 1998; `airway` in the R package cond) may not be distributed. Give a CSV
file of them, with response, age, sex, lubricant, duration and type as numbers, or that example is
left out. Run with: python3 -m uv run experiments/brazzale.py [airway.csv]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from figures import save
from matplotlib.figure import Figure
from scipy import stats

import marglik as ml

T_SAMPLE = Path(__file__).parents[1] / "tests" / "data" / "small" / "student_t3_sample.csv"
PIVOTS = ("wald", "score", "r", "rstar")


def cauchy() -> None:
    """One observation, whose significance function is known exactly."""
    model = ml.Model("y ~ 1", {"y": [1.32]}, "cauchy", dispersion=1)
    profile, values = ml.fit(model).profile("(Intercept)"), np.linspace(-4, 6, 201)
    curves = pd.DataFrame({pivot: profile.significance(values, pivot) for pivot in PIVOTS}, values)
    curves["exact"] = stats.cauchy.cdf(1.32 - values)
    print(f"Cauchy, y = 1.32: significance\n{curves.iloc[:161:40].round(4)}")
    figure = Figure(layout="constrained")
    curves.plot(ax=figure.subplots(), xlabel="θ", ylabel="significance", style={"exact": "k--"})
    save(figure, "brazzale_cauchy")


def t_sample() -> None:
    """Fifteen draws of Student's t on 3 degrees of freedom."""
    model = ml.Model("y ~ 1", ml.read_table(T_SAMPLE), "student_t(3)")
    profile = ml.fit(model).profile("(Intercept)")
    draws = ml.sample(model, 100_000, target="conditional", seed=2006)
    print(f"\nThe t sample. Published p-values: Wald 0.282, r 0.306, r* 0.354\n{profile}")
    print(f"\nBy conditional sampling\n{ml.conditional_intervals(draws).round(4)}")
    figure = profile.plot(kind="all")
    values = np.linspace(*profile.interval(0.999), 25)
    exact = (draws.posterior["coef"].to_numpy().reshape(-1, 1) > values).mean(axis=0)
    figure.axes[2].plot(values, exact, "k.", label="conditional sampling")
    figure.axes[2].legend(frameon=False, fontsize="small")
    save(figure, "brazzale_t_sample")


def airway(path: str) -> None:
    """Sore throats of 35 patients, by the type of airway device."""
    formula = "response ~ age + sex + lubricant + duration + type"
    profile = ml.fit(ml.Model(formula, ml.read_table(path), "binomial")).profile("type")
    published = {
        "wald": (-3.486, 0.2271),
        "modified-wald": (-3.053, 0.2655),
        "r": (-3.682, 0.1542),
        "rstar": (-3.130, 0.2558),
        "rstar, corrected": (-3.592, 0.5649),
    }
    theirs = pd.DataFrame(published, ["published lower", "published upper"]).T
    print(f"\nAirway\n{profile.table(continuity=True).join(theirs).round(4).to_string()}")
    print("INF {:.4f}, NP {:.4f}; published 0.0586, 0.5143".format(*profile.diagnostics))
    save(profile.plot(kind="all"), "brazzale_airway")


def calcium() -> None:
    """The uptake of calcium by cells, with a variance that grows with time."""
    start, variance = {"b0": 4, "b1": 0.1, "g": 1, "logs": 0}, "exp(logs) * (1 + time^g)"
    data = ml.datasets.load("calcium")
    fit = ml.fit(ml.NonlinearModel("cal ~ b0 * (1 - exp(-b1 * time))", data, start, variance))
    limits = {pivot: fit.confint(pivot=pivot) for pivot in ("wald", "r", "rstar", "rstar-frw")}
    print(f"\nCalcium\n{fit}\n\n{pd.concat(limits, axis=1).round(4).to_string()}")
    save(fit.plot_profiles(), "brazzale_calcium")
    save(fit.plot_influence(), "brazzale_calcium_influence")


if __name__ == "__main__":
    cauchy()
    t_sample()
    if sys.argv[1:]:
        airway(sys.argv[1])
    else:
        print("\nAirway is left out: give its CSV file as the argument.")
    calcium()
