"""Cox and multinomial fits beside survival, coxme, nnet and TMB, all at their defaults.

    python3 -m uv run benchmarks/frailty.py [FOLDER]

Each time is the median CPU time to build the model, fit it and give standard errors. The larger
sets are simulated from the fit to 100 copies of the smaller. FOLDER keeps TMB's compiled template.
"""

import sys
import tempfile
from pathlib import Path

from harness import print_header, print_row, run_r, timed  # isort: skip

import numpy as np
import pandas as pd

import marglik as ml

DATA = Path(__file__).parents[1] / "tests" / "data" / "frailty"


def hundredfold(data, formula, family, group, columns):
    """Copies with their own groups and a simulated response."""
    fit = ml.fit(ml.Model(formula, data, family))
    copies = pd.concat([data.assign(**{group: data[group] + 1000 * k}) for k in range(100)])
    copies[columns] = fit.simulate(100, seed=1).reshape(len(copies), -1)
    return copies.reset_index(drop=True)


def ours(formula, data, family, law):
    fit = ml.fit(ml.Model(formula, data, family, random_distribution=law))
    sds = [sd.iloc[0] for sd in fit.random_sd.values()]
    return fit.loglik, (sds or [np.nan])[0], fit.se


def compare(label, data, formula, family, peers, folder, law="normal"):
    ours(formula, data, family, law)
    runs = []
    while len(runs) < 15 and sum(seconds for _, seconds in runs) < 3:
        runs.append(timed(ours, formula, data, family, law))
    (loglik, sd, _), seconds = runs[0][0], np.median([seconds for _, seconds in runs])
    data.to_csv(folder / "rows.csv", index=False)
    for peer, text in peers:
        found = run_r("frailty.R", peer, folder / "rows.csv", text, folder)
        theirs, height, own = (np.nan if value == "NA" else float(value) for value in found)
        times = f"{1e3 * seconds:,.1f}", peer, f"{1e3 * theirs:,.0f}", f"{theirs / seconds:.1f}"
        gaps = f"{height - loglik:+.4f}", f"{own / sd - 1:+.1%}"
        print_row(label, f"{len(data):,}", *times, *("" if "nan" in gap else gap for gap in gaps))


def main(folder):
    names = "Model", "Rows", "marglik, ms", "Peer", "Peer, ms", "Ratio"
    print_header(*names, "Peer's log likelihood", "Peer's sd")
    kidney, rats = ml.datasets.load("kidney"), pd.read_csv(DATA / "rats_litter.csv")
    for name, data, terms, g in (
        ("kidney", kidney, "age + female", "id"),
        ("rats", rats, "rx", "litter"),
    ):
        plain = f"Surv(time, status) ~ {terms}"
        frail = f"{plain} + (1 | {g})"
        for rows in (data, hundredfold(data, frail, "cox", g, ["time", "status"])):
            compare(f"{name}, no frailty", rows, plain, "cox", [("coxph", plain)], folder)
            peers = [("coxme", frail), ("coxph", f"{plain} + frailty({g}, 'gaussian')")]
            compare(f"{name}, log-normal", rows, frail, "cox", peers, folder)
            peers = [("coxph", f"{plain} + frailty({g})")]
            compare(f"{name}, gamma", rows, frail, "cox", peers, folder, "gamma")
    counts, plain = pd.read_csv(DATA / "counts.csv"), "cbind(a, b, c) ~ x"
    mixed = f"{plain} + (1 | g)"
    for rows in (counts, hundredfold(counts, mixed, "dirichlet_multinomial", "g", list("abc"))):
        compare("multinomial", rows, plain, "multinomial", [("nnet", plain)], folder)
        for family in ("multinomial", "dirichlet_multinomial"):
            compare(f"{family}, mixed", rows, mixed, family, [("TMB", f"~{family}")], folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
