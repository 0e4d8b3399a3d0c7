"""Student-t effects and random variances: what they gain, and why they need quadrature.

Run with: python3 -m uv run experiments/relaxed_distributions.py
"""

import warnings

import numpy as np
import pandas as pd
from figures import save

import marglik as ml

REPLICATES, GROUPS, ROWS = 50, 80, 4
FORMULA = "y ~ z + (1 | g)"
# For each truth: the model's options, its own parameter, and that parameter's value.
TRUTHS = {
    "Student-t effects": ({"random_distribution": "student_t"}, "df g", 3.0),
    "random variances": ({"dispersion": "~ (1 | g)"}, "sd dispersion g (Intercept)", 0.6),
}


def replicate(truth, rng):
    options, name, value = TRUTHS[truth]
    g, is_heavy = np.repeat(np.arange(GROUPS), ROWS), "random_distribution" in options
    effects = 0.6 * (rng.standard_t(value, GROUPS) if is_heavy else rng.normal(size=GROUPS))
    scales = np.exp(value * rng.normal(size=GROUPS) * (not is_heavy))
    data = pd.DataFrame({"g": g, "z": rng.normal(size=GROUPS)[g]})
    data["y"] = effects[g] + scales[g] * rng.normal(size=len(g))
    model = ml.Model(FORMULA, data, **options)
    for method, fit in (
        ("normal model", ml.fit(ml.Model(FORMULA, data))),
        ("Laplace", ml.fit(model, integration="laplace")),
        ("quadrature (default)", ml.fit(model)),
    ):
        found = fit.random_effects["g"].to_numpy()[:, 0]
        yield {
            "truth": truth,
            "fit": method,
            "own parameter": fit.parameters["estimate"].get(name, np.nan),
            "slope": fit.coef["z"],
            "covered": fit.coef_table.loc["z", "p_value"] > 0.05,
            "effects": ((found - effects) ** 2).mean(),
        }


def main():
    from matplotlib.figure import Figure

    warnings.simplefilter("ignore", ml.ReliabilityWarning)
    rng = np.random.default_rng(1)
    rows = (row for truth in TRUTHS for _ in range(REPLICATES) for row in replicate(truth, rng))
    table = pd.DataFrame(rows)
    summary = {
        "median own parameter": ("own parameter", "median"),
        "slope's sd": ("slope", "std"),
        "95% coverage": ("covered", "mean"),
        "effects' squared error": ("effects", "mean"),
    }
    print(table.groupby(["truth", "fit"], sort=False).agg(**summary).round(3).to_string())
    figure = Figure((9, 3.2), layout="constrained")
    for axes, (truth, (_, name, value)) in zip(figure.subplots(1, 2), TRUTHS.items(), strict=True):
        own = table[table.truth == truth].dropna()
        for method, part in own.groupby("fit", sort=False):
            axes.ecdf(part["own parameter"].clip(upper=4 * value), label=method)
        axes.axvline(value, color="0.5", linestyle=":", label="truth")
        axes.set(title=truth, xlabel=name, ylabel="share of estimates below")
    axes.legend(frameon=False)
    save(figure, "relaxed_distributions")


if __name__ == "__main__":
    main()
