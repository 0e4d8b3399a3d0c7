"""Missing and censored responses as unobservables.

Maximising over them shrinks σ; the adjusted profile does not. Then the coverage of the imputations'
intervals, and a curve of sensitivity to responses that are missing not at random.
Run with: python3 -m uv run experiments/incomplete_responses.py
"""

import numpy as np
import pandas as pd
from figures import save
from scipy.special import expit

import marglik as ml

REPLICATES = 400


def replicate(kind, rows, rng):
    x = rng.normal(size=rows)
    y = x + rng.normal(size=rows)
    if kind == "missing":
        data = {"x": x, "y": np.where(np.arange(rows) % 2, np.nan, y)}
        model = ml.Model("y ~ x", data, missing="impute")
    else:
        model = ml.Model("y ~ x", {"x": x, "y": y}, censored=(np.median(y), None))
    fit = ml.fit(model)
    imputed = fit.impute()
    truth = y[imputed.index]
    # At the joint maximum an unseen response is the possible value nearest to its fitted one.
    filled = pd.Series(y)
    for _ in range(50):
        line = np.polyval(np.polyfit(x, filled, 1), x)
        filled[imputed.index] = np.minimum(line, np.inf if kind == "missing" else np.median(y))[
            imputed.index
        ]
    found = {"σ, joint maximum": (filled - line).std(ddof=0), "σ, adjusted": fit.sigma}
    covered = (imputed["lower"] <= truth) & (truth <= imputed["upper"])
    return {"half": kind, "rows": rows} | found | {"95% coverage": covered.mean()}


def main():
    rng = np.random.default_rng(2009)
    designs = [(kind, rows) for kind in ("missing", "censored") for rows in (20, 100)]
    runs = pd.DataFrame([replicate(*each, rng) for each in designs for _ in range(REPLICATES)])
    print(f"σ = 1; means of {REPLICATES} data sets")
    print(runs.groupby(["half", "rows"], sort=False).agg(["mean", "sem"]).round(3))
    x = rng.normal(size=400)
    y = x + rng.normal(size=400)
    data = {"x": x, "y": np.where(rng.random(400) < expit(y - 1), np.nan, y)}
    curve = ml.fit(ml.Model("y ~ x", data, missing="impute")).missing_sensitivity(
        np.arange(-2, 5) / 2
    )
    print(f"\nThe true odds are 1; intercept 0, slope 1, σ = 1. {curve}")
    save(curve.plot(), "incomplete_responses")


if __name__ == "__main__":
    main()
