"""Every public call and command at some size and at ten times that: time, and memory allocated.

    python benchmarks/wide.py [WORD ...] [--rows N] [--cold]

A word picks the cases whose names contain it. With ``--cold`` each command runs as a process, first
with an empty compiler cache and then with a full one.
"""

import argparse
import contextlib
import io
import os
import resource
import subprocess
import sys
import tempfile
import tracemalloc
import warnings
from functools import cache
from pathlib import Path

import harness  # isort: skip
import numpy as np
import pandas as pd

import marglik as ml
from marglik.interface.cli import main

FOLDER = tempfile.TemporaryDirectory()
FIXED = "x + z + f"
MODELS = {
    "gaussian": (f"y ~ {FIXED}", "gaussian"),
    "logit": (f"hit ~ {FIXED}", "binomial"),
    "counts": (f"count ~ {FIXED}", "negative_binomial"),
    "slopes": (f"y ~ {FIXED} + (x | g)", "gaussian"),
    "binary groups": (f"hit ~ {FIXED} + (1 | g)", "binomial"),
    "crossed counts": (f"count ~ {FIXED} + (1 | g) + (1 | h)", "poisson"),
}
# Models of the general engine, and mass points; the third item holds further arguments.
WIDER = {
    "latent series": (f"count ~ {FIXED} + ar1(t | g)", "poisson"),
    "serial errors": (f"y ~ {FIXED}", "gaussian", {"residual_correlation": "ar1(t | g)"}),
    "heavy effects": (
        f"y ~ {FIXED} + (1 | g)",
        "gaussian",
        {"random_distribution": "student_t(4)"},
    ),
    "double": (f"y ~ {FIXED} + (1 | g)", "gaussian", {"dispersion": "~ 1 + (1 | g)"}),
    "frailty": (f"Surv(time, event) ~ {FIXED} + (1 | g)", "cox"),
    "categories": ("f ~ x + z + (1 | h)", "multinomial"),
    "censored": (f"y ~ {FIXED} + (1 | g)", "gaussian", {"censored": (-1, None)}),
    "mass points": (
        f"count ~ {FIXED} + (1 | g)",
        "poisson",
        {"random_distribution": "mass_points(3)"},
    ),
}


@cache
def table(rows):
    """Unbalanced groups of about 20 and 100 rows, and a covariate on a large scale."""
    rng = np.random.default_rng(rows)
    g, h = ((rows // size * rng.random(rows) ** 1.5).astype(int) for size in (20, 100))
    x, z, f = rng.normal(size=rows), rng.lognormal(8, 1, rows), rng.choice(list("abc"), rows)
    u = rng.normal(size=(3, rows))
    eta = (0.4 + 0.3 * u[0, g]) * x + 0.3 * (f == "b") + 0.6 * u[1, g] + 0.3 * u[2, h]
    responses = {"y": eta + rng.normal(size=rows), "count": rng.poisson(np.exp(eta))}
    responses["hit"] = 1 * (eta > rng.logistic(size=rows))
    responses |= {"time": rng.exponential(np.exp(-eta)), "event": rng.binomial(1, 0.7, rows)}
    t = pd.Series(g).groupby(g).cumcount()
    return pd.DataFrame({"x": x, "z": z, "f": f, "g": g, "h": h, "t": t, **responses})


@cache
def csv(rows):
    table(rows).to_csv(path := Path(FOLDER.name, f"{rows}.csv"), index=False)
    return str(path)


def build(name, rows):
    formula, family, options = (*(MODELS | WIDER)[name], {})[:3]
    return ml.Model(formula, table(rows), family, **options)


def smaller(fit):
    formula = fit.model.formula.replace(" + z", "")
    return ml.fit(ml.Model(formula, table(len(fit.model.rows)), fit.model.family.name), "ml")


def saved(result):
    with tempfile.TemporaryDirectory() as folder:
        ml.save(result, Path(folder, "result.nc"))
        return ml.load(Path(folder, "result.nc"))


model, fit = cache(build), cache(lambda name, rows: ml.fit(model(name, rows), "ml"))
draws = cache(lambda name, rows: ml.Draws(m := model(name, rows), ml.sample(m, 250, seed=1)))
PLAIN, MIXED = list(MODELS)[:3], list(MODELS)[3:]
# Each call, what it starts from, and the models that it is tried on.
CALLS = {
    "read_table": (lambda _, rows: csv(rows), ml.read_table, PLAIN[:1]),
    "Model": (lambda *both: both, lambda both: build(*both), MIXED[:1]),
    "fit and summary": (model, lambda m: repr(ml.fit(m)), MODELS),
    "sample": (model, lambda m: ml.sample(m, 250, seed=1), MODELS),
    "sample h-likelihood": (model, lambda m: ml.sample(m, 250, target="h-likelihood"), MIXED),
    "bayes_factor": (model, lambda m: ml.bayes_factor(m, "z = 0", seed=1), PLAIN + MIXED[:2]),
    "evidence": (model, lambda m: ml.evidence(m, seed=1), PLAIN[:2]),
    "compare": (model, lambda m: ml.compare(m, seed=1), PLAIN[:2]),
    "sensitivity": (model, lambda m: ml.sensitivity(m, "z = 0", seed=1), PLAIN[:2]),
    "prior_predictive": (model, lambda m: ml.prior_predictive(m, 100, seed=1), PLAIN[1:2]),
    "effect_intervals": (model, lambda m: ml.effect_intervals(m, seed=1), MIXED[:1]),
    "confint": (fit, lambda f: ml.fit(f.model, "ml").confint(), ["logit", *MIXED]),
    "r*": (fit, lambda f: ml.fit(f.model).profile("x").interval(pivot="rstar"), PLAIN[1:]),
    "anova": (fit, lambda f: ml.anova(smaller(f), f), MIXED[:2]),
    "bootstrap_lrt": (fit, lambda f: ml.bootstrap_lrt(smaller(f), f, 20, seed=1), MIXED[:1]),
    "predict": (fit, lambda f: f.predict(interval="prediction"), MODELS),
    "predict marginal": (fit, lambda f: f.predict(kind="marginal"), MIXED),
    "marginal_means": (fit, lambda f: f.marginal_means("f").contrasts(), MIXED),
    "sandwich": (fit, lambda f: f.sandwich(), MIXED[:2]),
    "simulate": (fit, lambda f: f.simulate(100, seed=1), MIXED),
    "bootstrap": (fit, lambda f: f.bootstrap(20, seed=1), MIXED),
    "residuals": (fit, lambda f: f.residuals("osa", seed=1), MIXED[:2]),
    "check_laplace": (fit, lambda f: f.check_laplace(50, seed=1), MIXED[1:]),
    "save and load": (fit, saved, MIXED[:1]),
    "Draws.predict": (draws, lambda d: d.predict(), ["logit", "slopes"]),
    "dic": (draws, lambda d: ml.dic(d.model, d.tree), MIXED[:2]),
    "wider fit": (model, lambda m: repr(ml.fit(m)), WIDER),
    "wider predict": (fit, lambda f: f.predict(), WIDER),
    "wider simulate": (fit, lambda f: f.simulate(20, seed=1), WIDER),
    "wider sample": (model, lambda m: ml.sample(m, 100, chains=2, seed=1), list(WIDER)[:-1]),
    "wider impute": (fit, lambda f: f.impute(), ["censored"]),
}
COMMANDS = {
    "fit slopes": ["fit", MODELS["slopes"][0]],
    "predict binary groups": ["predict", MODELS["binary groups"][0], "--family", "binomial"],
    "predict --json": ["predict", MODELS["slopes"][0], "--json"],
    "sample --effects": ["sample", MODELS["slopes"][0], "--effects", "--draws", "250"],
    "sample logit": ["sample", MODELS["logit"][0], "--family", "binomial"],
    "sample slopes": ["sample", MODELS["slopes"][0]],
    "bf logit": ["bf", MODELS["logit"][0], "--family", "binomial", "--null", "z = 0"],
    "bf slopes": ["bf", MODELS["slopes"][0], "--null", "z = 0"],
}


def cases():
    for call, (prepare, run, names) in CALLS.items():
        for name in names:
            yield f"{call}, {name}", lambda rows, p=prepare, n=name: p(n, rows), run
    for name, (command, *rest) in COMMANDS.items():
        yield f"marglik {name}", lambda rows, c=command, r=rest: [c, csv(rows), *r], main


def measured(run, given):
    """CPU seconds, and the megabytes that a run before it allocated at its peak."""
    with contextlib.redirect_stdout(io.StringIO()):
        tracemalloc.start()
        run(given)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return harness.timed(run, given)[1], peak / 1e6


def cold(rows):
    harness.print_header("Command", "First run, s", "Later, s")
    for name, (command, *rest) in COMMANDS.items():
        if "--" in name:  # It compiles what another does.
            continue
        spent = [sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])]
        with tempfile.TemporaryDirectory() as empty:
            for _ in range(2):
                line = [sys.executable, "-m", "marglik", command, csv(rows), *rest]
                environment = os.environ | {"NUMBA_CACHE_DIR": empty}
                subprocess.run(line, env=environment, check=True, stdout=subprocess.DEVNULL)
                spent.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]))
        harness.print_row(name, *(f"{seconds:.1f}" for seconds in np.diff(spent)))


def warm(words, rows):
    harness.print_header("Case", f"{rows:,} rows, s", "Ten times, s", "Ratio", "MB", "Ratio")
    for name, prepare, run in cases():
        if not words or any(word in name for word in words):
            with contextlib.redirect_stdout(io.StringIO()):
                run(prepare(rows))
            try:
                (t, m), (big_t, big_m) = (measured(run, prepare(n)) for n in (rows, 10 * rows))
            except (ml.InputError, ml.EstimationError) as error:
                tracemalloc.stop()
                harness.print_row(name, error)
                continue
            times = f"{t:.3f}", f"{big_t:.3f}", f"{big_t / t:.1f}"
            harness.print_row(name, *times, f"{big_m:.0f}", f"{big_m / m:.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("words", nargs="*")
    parser.add_argument("--rows", type=int, default=3000)
    parser.add_argument("--cold", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore", ml.ReliabilityWarning)
    cold(options.rows) if options.cold else warm(options.words, options.rows)
