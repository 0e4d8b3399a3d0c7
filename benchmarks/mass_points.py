"""Four mass points for the epilepsy counts, beside flexmix with its default of three starts.

Run with: python3 -m uv run benchmarks/mass_points.py
"""

import tempfile
from pathlib import Path

from harness import print_header, print_row, run_r, timed  # isort: skip

import numpy as np
import pandas as pd

import marglik as ml

EPIL = Path(__file__).parents[1] / "tests" / "data" / "mixed" / "epil.csv"


def fitted(data: pd.DataFrame) -> ml.MassPointFit:
    formula = "y ~ lbase + trt + v4 + (1 | subject)"
    return ml.fit(ml.Model(formula, data, "poisson", random_distribution="mass_points(4)"))


def main() -> None:
    small = pd.read_csv(EPIL)
    copies = [small.assign(subject=small["subject"] + 1000 * k) for k in range(100)]
    responses = fitted(small).simulate(100, seed=1)
    large = pd.concat(copies, ignore_index=True).assign(y=np.ravel(responses).astype(int))
    print_header("Rows", "marglik (s)", "flexmix (s)", "Ratio", "Log likelihood over flexmix's")
    for data in (small, large):
        fit, seconds = timed(fitted, data)
        with tempfile.TemporaryDirectory() as folder:
            data.to_csv(path := Path(folder) / "data.csv")
            peer = run_r("mass_points.R", path, 4, 3)
        cells = seconds, peer["seconds"], peer["seconds"] / seconds, fit.loglik - peer["loglik"]
        print_row(f"{len(data):,}", *(f"{cell:.3g}" for cell in cells))


if __name__ == "__main__":
    main()
