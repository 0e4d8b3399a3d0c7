"""Time AR(1) and CAR fits beside nlme, glmmTMB and TMB.

    python3 -m uv run benchmarks/structured.py [FOLDER]

FOLDER holds lip_cancer.csv and lip_cancer_edges.csv (Clayton and Kaldor 1987); without it, a
simulated map of that size serves. The larger data are simulated: 1,100 mares, and 5,600 areas.
Needs R with those packages and jsonlite, and a C++ compiler. Each time is from the data to
estimates with standard errors; TMB's compilation is left out.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from harness import PEERS, print_header, print_row, run_r, timed

sys.path.append(str(Path(__file__).parents[1] / "experiments"))
import numpy as np
import pandas as pd
from correlated_effects import RISKS, simulated_map

import marglik as ml

FIXED = "follicles ~ sin_t + cos_t"
SERIES = f"{FIXED} + ar1(0 + factor(visit) | mare)"
CASES = {
    "residual": ("AR(1) errors", ["nlme", "glmmTMB"]),
    "latent": ("Latent AR(1)", ["nlme", "glmmTMB"]),
    "counts": ("Latent AR(1), Poisson", ["glmmTMB"]),
    "car": ("CAR, Poisson", ["TMB"]),
}


def model_of(case, rows, edges):
    if case == "car":
        return ml.Model(RISKS, rows, "poisson", random_distribution="car", neighbours=edges)
    if case == "residual":
        return ml.Model(f"{FIXED} + (1 | mare)", rows, residual_correlation="ar1(visit | mare)")
    return ml.Model(SERIES, rows, "poisson" if case == "counts" else "gaussian")


def fitted(case, rows, edges):
    fit = ml.fit(model_of(case, rows, edges))
    return fit, fit.parameters


def tables(case, copies):
    if case == "car" and copies == 1 and len(sys.argv) > 1:
        return (pd.read_csv(Path(sys.argv[1]) / f"lip_cancer{n}.csv") for n in ("", "_edges"))
    if case == "car":
        return simulated_map(56 * copies, np.random.default_rng(1))[:2]
    rows = pd.read_csv(Path(__file__).parents[1] / "tests" / "data" / "mixed" / "ovary.csv")
    if copies == 1:
        return rows, None
    many = pd.concat([rows.assign(mare=rows.mare + 11 * k) for k in range(copies)])
    drawn = fitted(case, rows, None)[0].simulate(data=many, seed=1)[0]
    return many.assign(follicles=drawn), None


def main():
    folder = Path(tempfile.gettempdir()) / "marglik-structured"
    folder.mkdir(exist_ok=True)
    shutil.copy(PEERS / "structured.cpp", folder)
    names = ["nlme", "glmmTMB", "TMB"]
    print_header(
        "Case", "Rows", "marglik, ms", *names, "Ratio", "logLik, less theirs", "se / theirs"
    )
    for case, (title, peers) in CASES.items():
        for copies, repeats in ((1, 7), (100, 1)):
            rows, edges = tables(case, copies)
            runs = [timed(fitted, case, rows, edges) for _ in range(repeats + 1)]
            fit, ours = runs[0][0][0], min(seconds for _, seconds in runs)
            rows.to_csv(folder / "rows.csv", index=False)
            if edges is not None:
                edges.to_csv(folder / "edges.csv", index=False)
                ends = fit.model.random[0].field.declaration
                np.savetxt(folder / "ends.txt", [ends.lower, ends.upper])
            found = {peer: run_r("structured.R", case, peer, folder, repeats) for peer in peers}
            best = min(found.values(), key=lambda peer: peer["seconds"])
            times = [f"{1e3 * found[n]['seconds']:,.0f}" if n in found else "" for n in names]
            gap, errors = fit.loglik - best["loglik"], (fit.se / best["se"]).min()
            ratio = f"{best['seconds'] / ours:.1f}"
            print_row(
                title,
                f"{len(rows):,}",
                f"{1e3 * ours:,.0f}",
                *times,
                ratio,
                f"{gap:.0e}",
                f"{errors:.3f}",
            )


if __name__ == "__main__":
    main()
