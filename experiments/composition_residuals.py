"""Dirichlet-multinomial counts, fitted with and without their overdispersion.

There are 20 groups of 5 rows, each of 30 trials in 3 categories, with a shape of 15. One-step
residuals should pass a test of normality only under the right family, where Pearson's are
correlated. Run with: python3 -m uv run experiments/composition_residuals.py
"""

import warnings

import numpy as np
import pandas as pd
from figures import save
from matplotlib.figure import Figure
from scipy import special, stats

import marglik as ml

GROUPS, ROWS, TRIALS, SHAPE, SLOPE, REPEATS = 20, 5, 30, 15.0, 0.6, 100
FAMILIES = ("dirichlet_multinomial", "multinomial")


def simulated(rng: np.random.Generator) -> dict[str, np.ndarray]:
    g, x = np.repeat(np.arange(GROUPS), ROWS), rng.standard_normal(GROUPS * ROWS)
    eta = [0, 0.3, -0.3] + np.outer(x, [0, SLOPE, -0.4]) + rng.normal(0, 0.5, (GROUPS, 3))[g]
    shares = rng.gamma(SHAPE * special.softmax(eta, axis=1))
    counts = rng.multinomial(TRIALS, shares / shares.sum(axis=1, keepdims=True))
    return {"g": g, "x": x} | dict(zip("abc", counts.T, strict=True))


def summary(fit: ml.MultinomialFit, seed: int) -> tuple[dict[str, object], np.ndarray]:
    table = fit.residuals("osa", seed=seed)
    scores = table.stack().dropna().to_numpy()
    own = {
        "family": fit.model.family.name,
        "slope": fit.coef["b:x"],
        "coverage": abs(fit.coef["b:x"] - SLOPE) < 1.96 * fit.se["b:x"],
        "shape": fit.dispersion,
        "osa sd": scores.std(),
        "osa rejects": stats.kstest(scores, "norm").pvalue < 0.05,
        "osa corr": table["a"].corr(table["b"]),
        "pearson corr": fit.residuals("pearson").corr().loc["a", "b"],
    }
    return own, scores


def main() -> None:
    warnings.simplefilter("ignore", ml.ReliabilityWarning)
    rng, found, figure = np.random.default_rng(1), [], Figure((8, 4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for repeat in range(REPEATS):
        data = simulated(rng)
        for family, axes in zip(FAMILIES, panels, strict=True):
            own, scores = summary(
                ml.fit(ml.Model("cbind(a, b, c) ~ x + (1 | g)", data, family)), repeat
            )
            found.append(own)
            if not repeat:
                axes.plot(*stats.probplot(scores, fit=False), ".")
                axes.axline((0, 0), slope=1, color="grey", linestyle=":")
                axes.set(title=family, xlabel="normal quantile")
    panels[0].set_ylabel("one-step residual")
    print(pd.DataFrame(found).groupby("family").mean().round(3).to_string(na_rep=""))
    save(figure, "composition_residuals")


if __name__ == "__main__":
    main()
