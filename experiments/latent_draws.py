"""Coverage of 95% intervals from the h-likelihood draws of one's own model.

Normal responses have mean mu + u in groups of 3, with σ = 1. The intervals are for the realised
effects u and for mu. Run with: python3 -m uv run experiments/latent_draws.py
"""

import warnings

import numpy as np
import pandas as pd
from figures import save
from matplotlib.figure import Figure

import marglik as ml

ROWS, REPLICATES = 3, 80
DESIGNS = [(5, 0.3), (5, 1.5), (20, 0.3), (20, 1.5)]
RULES = ("reml", "adjusted")


def log_density(mu, tau, sigma, u, y):
    return ml.logpdf.normal(u, 0, tau).sum() + ml.logpdf.normal(y, mu + u, sigma).sum()


def covered(groups: int, tau: float, seed: int) -> dict[tuple[str, str], float]:
    rng, found = np.random.default_rng(seed), {}
    truth = {"u": rng.normal(0, tau, groups), "mu": 0.0}
    parameters = {"mu": None, "tau": (0, None), "sigma": (0, None), "u": ml.Parameter(shape=groups)}
    y = rng.normal(truth["u"], 1, (ROWS, groups))
    model = ml.LatentModel(log_density, parameters, {"y": y}, random=["u", "mu"])
    for rule in RULES:
        draws = ml.sample(model, 400, 1, target="h-likelihood", theta=rule, seed=seed, workers=1)
        for name, value in truth.items():
            lower, upper = np.quantile(draws.posterior[name][0], [0.025, 0.975], axis=0)
            found[name, rule] = np.mean((lower < value) & (value < upper))
    return found


def main() -> None:
    warnings.simplefilter("ignore", ml.ReliabilityWarning)
    means = {
        d: pd.DataFrame(covered(*d, seed) for seed in range(REPLICATES)).mean() for d in DESIGNS
    }
    table = pd.DataFrame(means).T.rename_axis(["groups", "tau"])
    table.columns = pd.MultiIndex.from_tuples(table.columns)
    print(table[["u", "mu"]].round(3).to_string())
    figure = Figure(layout="constrained")
    axes = table["u"].plot.bar(ax=figure.subplots(), rot=0, ylabel="coverage of the effects")
    axes.axhline(0.95, color="grey", linestyle=":")
    axes.legend(loc="lower right")
    save(figure, "latent_draws")


if __name__ == "__main__":
    main()
