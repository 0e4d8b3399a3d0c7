"""The bias of each criterion for a frailty's sd, in 50 pairs of which a third are censored.

The true sd is 0.8 and the slope 0.5. Run with: python3 -m uv run experiments/frailty_bias.py
"""

import warnings

import numpy as np
import pandas as pd
from figures import save
from matplotlib.figure import Figure

import marglik as ml

PAIRS, SD, SLOPE, REPEATS = 50, 0.8, 0.5, 200
CRITERIA = {
    "normal": [("ml", "laplace"), ("reml", "laplace"), ("reml", "laplace2")],
    "gamma": [("ml", "auto"), ("ml", "laplace"), ("reml", "laplace"), ("reml", "laplace2")],
}


def simulated(law: str, rng: np.random.Generator) -> dict[str, np.ndarray]:
    pair, x = np.repeat(np.arange(PAIRS), 2), rng.standard_normal((2 * PAIRS, 3))
    frailty = rng.lognormal(0, SD, PAIRS) if law == "normal" else rng.gamma(SD**-2, SD**2, PAIRS)
    wait = rng.exponential(np.exp(-SLOPE * x[:, 0]) / frailty[pair])
    end = rng.exponential(2.5, 2 * PAIRS)
    times = {"time": np.minimum(wait, end), "status": wait < end, "pair": pair}
    return times | dict(zip(["x", "a", "b"], x.T, strict=True))


def estimates(law: str, rng: np.random.Generator) -> list[dict[str, object]]:
    formula, found = "Surv(time, status) ~ x + a + b + (1 | pair)", []
    model = ml.Model(formula, simulated(law, rng), "cox", random_distribution=law)
    for method, rule in CRITERIA[law]:
        fit = ml.fit(model, method, integration=rule)
        covers = abs(fit.coef["x"] - SLOPE) < 1.96 * fit.se["x"]
        own = {"sd": fit.random_sd["pair"].item(), "slope": fit.coef["x"], "coverage": covers}
        found.append({"criterion": f"{law}: {method}, {fit.integration}"} | own)
    return found


def main() -> None:
    warnings.simplefilter("ignore", ml.ReliabilityWarning)
    rng = np.random.default_rng(1)
    found = pd.DataFrame(
        [e for law in CRITERIA for _ in range(REPEATS) for e in estimates(law, rng)]
    )
    groups = found.groupby("criterion", sort=False)
    table = groups.mean().assign(sd_error=groups["sd"].sem(), at_zero=groups["sd"].agg(_at_zero))
    print(table.round(3).to_string())
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.boxplot(
        [sds for _, sds in groups["sd"]], tick_labels=table.index, orientation="horizontal"
    )
    axes.axvline(SD, color="grey", linestyle=":")
    axes.set_xlabel("estimate of the frailty's sd")
    axes.invert_yaxis()
    save(figure, "frailty_bias")


def _at_zero(sds: pd.Series) -> float:
    return (sds == 0).mean()


if __name__ == "__main__":
    main()
