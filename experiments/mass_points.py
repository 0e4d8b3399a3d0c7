"""Mass points beside normal effects, when the effects are not normal.

Counts have log mean 0.5 x + v in 80 groups of 4, where x is constant in a group. The effects have
mean 0 and variance 1. Run with: python3 -m uv run experiments/mass_points.py
"""

import numpy as np
import pandas as pd
from figures import save
from matplotlib.figure import Figure

import marglik as ml

GROUPS, ROWS, SLOPE, REPLICATES = 80, 4, 0.5, 40
LAWS = {
    "normal": lambda rng: rng.normal(size=GROUPS),
    "skewed": lambda rng: rng.exponential(size=GROUPS) - 1,
    "two clusters": lambda rng: rng.choice([-0.5, 2.0], GROUPS, p=[0.8, 0.2]),
}
FITS = ("normal", "mass_points(2)", "mass_points")


def replicate(law: str, seed: int) -> tuple[np.ndarray, dict[str, ml.MassPointFit]]:
    rng, g = np.random.default_rng(seed), np.repeat(np.arange(GROUPS), ROWS)
    x, effects = rng.normal(size=GROUPS), LAWS[law](rng)
    data = {"y": rng.poisson(np.exp(SLOPE * x + effects)[g]), "x": x[g], "g": g}
    models = {
        own: ml.Model("y ~ x + (1 | g)", data, "poisson", random_distribution=own) for own in FITS
    }
    return SLOPE * x + effects, {own: ml.fit(model) for own, model in models.items()}


def scores(law: str, seed: int) -> list[dict[str, object]]:
    truth, fits = replicate(law, seed)
    return [
        {
            "effects": law,
            "fit": own,
            "points": len(fit.mass_points) if own != "normal" else np.nan,
            "slope's rmse": (fit.coef["x"] - SLOPE) ** 2,
            "its se": fit.se["x"],
            "coverage": abs(fit.coef["x"] - SLOPE) < 1.96 * fit.se["x"],
            "groups' rmse": np.mean(
                (fit.predict(scale="link", interval=None)["estimate"][::ROWS].clip(-4) - truth) ** 2
            ),
        }
        for own, fit in fits.items()
    ]


def main() -> None:
    rows = [row for law in LAWS for seed in range(REPLICATES) for row in scores(law, seed)]
    table = pd.DataFrame(rows).groupby(["effects", "fit"], sort=False).mean()
    table[["slope's rmse", "groups' rmse"]] **= 0.5
    print(table.round(3).to_string(na_rep=""))
    figure = Figure(figsize=(9, 3), layout="constrained")
    for axes, law in zip(figure.subplots(1, len(LAWS), sharey=True), LAWS, strict=True):
        fit = replicate(law, 0)[1]["mass_points"]
        places = (fit.mass_points["(Intercept)"] + fit.coef["(Intercept)"]).clip(-4)
        axes.ecdf(
            np.concatenate([LAWS[law](np.random.default_rng(s)) for s in range(100)]), label="truth"
        )
        axes.ecdf(places.values, fit.mass_points["probability"].values, label="mass points")
        axes.set(title=law, xlabel="effect", xlim=(-4, 4))
    axes.legend()
    save(figure, "mass_points")


if __name__ == "__main__":
    main()
