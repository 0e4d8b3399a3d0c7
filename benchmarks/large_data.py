"""Ten million rows by 20 columns: time, peak memory, and the gain from threads.

    python benchmarks/large_data.py [bayes_factor] [fit] [sample] [threads] [--rows N]

Each case runs in a process of its own. ``threads`` is timed by the clock, so it needs a quiet
machine.
"""

import argparse
import resource
import subprocess
import sys
import time
import warnings

import numpy as np
import pandas as pd
from scipy.special import ndtr

import marglik as ml
from marglik.numerics.threads import cores

SLOPES = [f"x{j}" for j in range(1, 20)]
FIXED = "y ~ " + " + ".join(SLOPES)


def simulated(rows, grouped=False):
    """Probit responses; a group has about 100 rows."""
    rng = np.random.default_rng(1)
    x = rng.standard_normal((len(SLOPES), rows))
    eta = np.linspace(-0.2, 0.2, len(SLOPES)) @ x - 0.3
    frame = pd.DataFrame(x.T, columns=SLOPES, copy=False)
    if grouped:
        frame["g"] = rng.integers(rows // 100, size=rows, dtype=np.int32)
        eta += 0.5 * rng.standard_normal(rows // 100)[frame["g"]]
    frame["y"] = rng.random(rows) < ndtr(eta)
    return frame


def model_of(frame):
    formula = FIXED + " + (1 | g)" * ("g" in frame)
    return ml.Model(formula, frame, "binomial", "probit")


def bayes_factor(model):
    found = ml.bayes_factor(model, "x10 = 0", seed=1)
    return f"log B01 {found.log_bf01:.6f} ± {found.mcse:.6f}"


def fit(model):
    found = ml.fit(model)
    return (
        f"sd {found.random_sd['g'].iloc[0]:.4f}; x1 {found.coef['x1']:.4f} ± {found.se['x1']:.4f}"
    )


def sample(model):
    found = ml.sample(model, 100, 2, effects=False, seed=1)
    return f"sd {float(found['posterior']['sd_g'].mean()):.4f}"


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def measure(case, rows):
    call, grouped = globals()[case], case != "bayes_factor"
    call(model_of(simulated(2000, grouped)))
    frame, design = simulated(rows, grouped), 8 * 20 * rows
    start = time.process_time()
    answer = call(model_of(frame))
    seconds, own = time.process_time() - start, peak() - frame.memory_usage().sum()
    cells = case, f"{rows:,}", f"{seconds:.0f}", f"{peak() / 1e9:.2f}", f"{peak() / design:.2f}"
    print("|", " | ".join([*cells, f"{own / design:.2f}", answer]), "|", flush=True)


def threads(rows):
    """One chain, so that only its rows can be shared."""
    model, seconds, draws = model_of(simulated(rows)), {}, []
    counts = [count for count in (1, 2, 4, 8, 16, 32) if count <= cores()]
    ml.sample(model, 10, 1, seed=1)
    for workers in counts * 3:
        start = time.perf_counter()
        draws.append(ml.sample(model, 1000, 1, seed=1, workers=workers)["posterior"]["coef"])
        seconds[workers] = min(seconds.get(workers, np.inf), time.perf_counter() - start)
    assert all(each.equals(draws[0]) for each in draws)
    for workers, taken in seconds.items():
        print(f"{workers} thread(s): {taken:.2f} s, {seconds[1] / taken:.2f} times one")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", default=["bayes_factor", "fit", "threads"])
    parser.add_argument("--rows", type=int)
    options = parser.parse_args()
    warnings.simplefilter("ignore", ml.ReliabilityWarning)
    if len(options.cases) > 1:
        print("| Case | Rows | CPU s | Peak GB | In designs | Beyond the frame | Answer |")
        for case in options.cases:
            rows = ["--rows", str(options.rows)] if options.rows else []
            subprocess.run([sys.executable, __file__, case, *rows], check=True)
    elif options.cases == ["threads"]:
        threads(options.rows or 1_000_000)
    else:
        measure(options.cases[0], options.rows or 10_000_000)
