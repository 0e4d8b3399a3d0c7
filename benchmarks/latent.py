"""Time fits of users' own joint densities beside TMB and nlme.

    python3 -m uv run benchmarks/latent.py

Needs R with TMB, nlme and jsonlite, and a C++ compiler. Each time is from the data to estimates
with standard errors; TMB's compilation is left out. nlme linearises the curve, and so maximises
another criterion.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from harness import PEERS, print_header, print_row, run_r, timed

sys.path.append(str(Path(__file__).parents[1] / "experiments"))
import pandas as pd
from own_latent import growth_data, growth_model, state_data, state_model

import marglik as ml

CASES = [
    *((f"Growth, {n:,} trees", growth_data, growth_model, n) for n in (20, 2000)),
    *((f"State space, {n:,} steps", state_data, state_model, n) for n in (1000, 10_000, 100_000)),
]


def fitted(build, data):
    fit = ml.fit(build(data))
    return fit.loglik, fit.parameters


def main():
    folder = Path(tempfile.gettempdir()) / "marglik-latent"
    folder.mkdir(exist_ok=True)
    shutil.copy(PEERS / "latent.cpp", folder)
    print_header("Case", "marglik, ms", "TMB", "nlme", "Ratio", "logLik, less TMB's")
    for name, simulate, build, size in CASES:
        data, repeats = simulate(size), 5 if size <= 1000 else 1
        pd.DataFrame(data).to_csv(path := folder / "rows.csv", index=False)
        runs = [timed(fitted, build, data) for _ in range(repeats + 1)]
        ours = min(seconds for _, seconds in runs)
        names = ["TMB", "nlme"][: 1 + ("age" in data)]
        peers = [run_r("latent.R", peer, path, folder, repeats) for peer in names]
        times = [peer["seconds"] for peer in peers]
        cells = [*(f"{1e3 * t:,.0f}" for t in (ours, *times)), ""][:3]
        print_row(
            name, *cells, f"{min(times) / ours:.1f}", f"{runs[0][0][0] - peers[0]['loglik']:.0e}"
        )


if __name__ == "__main__":
    main()
