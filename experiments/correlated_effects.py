"""What ignoring correlation costs: a trend's error in time, and the risks on a map.

Run with: python3 -m uv run experiments/correlated_effects.py
"""

import warnings

import numpy as np
import pandas as pd
from figures import save
from scipy import stats
from scipy.spatial import Delaunay

import marglik as ml

REPLICATES = 300
RISKS = "observed ~ aff + offset(log(expected)) + (1 | district)"


def trend(rng):
    """12 subjects, seen at 70% of 20 times, whose errors have correlation 0.7 a step; no trend."""
    lags = np.abs(np.subtract.outer(range(20), range(20)))
    y = rng.multivariate_normal(np.zeros(20), 1 + 0.7**lags, 12).ravel()
    data = pd.DataFrame({"g": np.arange(240) // 20, "t": np.arange(240) % 20, "y": y})
    data = data.sample(frac=0.7, random_state=rng).sort_index()
    data["row"] = data.groupby("g").cumcount()
    for name, errors in (
        ("independent", None),
        ("AR(1) by row", "ar1(row | g)"),
        ("AR(1) by time", "ar1(t | g)"),
    ):
        fit = ml.fit(ml.Model("y ~ t + (1 | g)", data, residual_correlation=errors))
        rho = fit.structure.item() if errors else np.nan
        yield {"errors": name, "rho": rho, "5% test": fit.coef_table.loc["t", "p_value"] < 0.05}


def simulated_map(count, rng):
    """Rows, the pairs of neighbours, the places, and the true log risks."""
    places = rng.random((count, 2))
    corners = Delaunay(places).simplices + 1
    pairs = np.unique(np.sort(corners[:, [0, 1, 1, 2, 0, 2]].reshape(-1, 2)), axis=0)
    edges = pd.DataFrame(pairs, columns=["a", "b"])
    rows = pd.DataFrame({"district": np.arange(count) + 1, "aff": rng.uniform(0, 20, count)})
    rows = rows.assign(expected=rng.gamma(2, 3, count) + 0.5, observed=0)
    field = ml.Model(RISKS, rows, "poisson", neighbours=edges).random[0].field
    logs = 0.04 * (rows.aff - 10) + 0.35 * field.draw(0.98 * field.declaration.upper, rng)
    return rows.assign(observed=rng.poisson(rows.expected * np.exp(logs))), edges, places, logs


def risks(rows, edges):
    """Each area's relative risk with its 95% limits, by three methods."""
    counts = rows.observed
    raw = {
        "estimate": counts + 0.5,
        "lower": stats.gamma.ppf(0.025, counts + 0.5),
        "upper": stats.gamma.ppf(0.975, counts + 0.5),
    }
    found = {"raw ratio": pd.DataFrame(raw).div(rows.expected, axis=0)}
    for name, neighbours in (("independent", None), ("CAR", edges)):
        fit = ml.fit(ml.Model(RISKS, rows, "poisson", neighbours=neighbours))
        found[name] = fit.predict(offset=0)
    return found


def main():
    from matplotlib.figure import Figure

    warnings.simplefilter("ignore", ml.ReliabilityWarning)
    rng = np.random.default_rng(1)
    table = pd.DataFrame(row for _ in range(REPLICATES) for row in trend(rng))
    print(table.groupby("errors", sort=False).mean().round(3), end="\n\n")
    scores = []
    for _ in range(REPLICATES):
        rows, edges, places, logs = simulated_map(100, rng)
        for name, own in (found := risks(rows, edges)).items():
            low, middle, high = (np.log(own[column]) for column in ("lower", "estimate", "upper"))
            error, covered = ((middle - logs) ** 2).mean(), logs.between(low, high).mean()
            scores.append((name, error, covered, (high - low).mean()))
    names = ["effects", "squared error of log risk", "95% coverage", "width"]
    print(pd.DataFrame(scores, columns=names).groupby("effects", sort=False).mean().round(3))
    figure = Figure((12, 3), layout="constrained")
    shown = {"truth": logs} | {name: np.log(own["estimate"]) for name, own in found.items()}
    for axes, (name, values) in zip(figure.subplots(1, 4), shown.items(), strict=True):
        axes.triplot(*places.T, color="0.85", linewidth=0.5, zorder=0)
        dots = axes.scatter(*places.T, 50, values, cmap="RdBu_r", vmin=-1.5, vmax=1.5, ec="0.6")
        axes.set(title=name, xticks=[], yticks=[])
    figure.colorbar(dots, label="log relative risk")
    save(figure, "correlated_effects")


if __name__ == "__main__":
    main()
