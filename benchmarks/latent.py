"""Time fits of users' own joint densities beside TMB and nlme, and censored ones beside survreg.

    python3 -m uv run benchmarks/latent.py

Needs R with TMB, nlme, survival and jsonlite, and a C++ compiler. Each time is from the data to
estimates with standard errors; TMB's compilation is left out. nlme linearises the curve, and so
maximises another criterion.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from harness import PEERS, print_header, print_row, run_r, timed

sys.path.append(str(Path(__file__).parents[1] / "experiments"))
import numpy as np
import pandas as pd
from own_latent import growth_data, growth_model, state_data, state_model

import marglik as ml


def censored_data(rows):
    x, z, errors = np.random.default_rng(1).normal(size=(3, rows))
    return {"x": x, "z": z, "y": np.maximum(0.5 * x - 0.3 * z + errors, 0)}


def censored_model(data):
    return ml.Model("y ~ x + z", data, censored=(0, None))


CASES = [
    ("Growth, {:,} trees", growth_data, growth_model, (20, 2000), ["TMB", "nlme"]),
    ("State space, {:,} steps", state_data, state_model, (1000, 10_000, 100_000), ["TMB"]),
    ("Censored, {:,} rows", censored_data, censored_model, (20, 2000, 200_000), ["survreg"]),
]


def fitted(build, data):
    fit = ml.fit(build(data))
    return fit.loglik, fit.parameters


def main():
    folder = Path(tempfile.gettempdir()) / "marglik-latent"
    folder.mkdir(exist_ok=True)
    shutil.copy(PEERS / "latent.cpp", folder)
    print_header("Case", "marglik, ms", "Peers, ms", "Ratio", "logLik, less the first peer's")
    for name, simulate, build, sizes, names in CASES:
        for size in sizes:
            data, repeats = simulate(size), 5 if size <= 1000 else 1
            pd.DataFrame(data).to_csv(path := folder / "rows.csv", index=False)
            runs = [timed(fitted, build, data) for _ in range(repeats + 1)]
            ours = min(seconds for _, seconds in runs)
            peers = [
                run_r("latent.R", peer, path, folder, repeats + (peer != "TMB")) for peer in names
            ]
            times = {n: peer["seconds"] for n, peer in zip(names, peers, strict=True)}
            listed = ", ".join(f"{n} {1e3 * seconds:,.1f}" for n, seconds in times.items())
            ratio, gap = min(times.values()) / ours, runs[0][0][0] - peers[0]["loglik"]
            print_row(name.format(size), f"{1e3 * ours:,.1f}", listed, f"{ratio:.2f}", f"{gap:.0e}")


if __name__ == "__main__":
    main()
