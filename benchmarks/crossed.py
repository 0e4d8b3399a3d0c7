"""500,000 rows crossed 20,000 × 10,000: fits beside GPBoost's iterative ones, and sweeps.

    python benchmarks/crossed.py [gaussian] [binomial] [sweeps]

Each package fits in a process of its own, on one thread, from the data frame to the estimates. The
referee is the exact Cholesky log likelihood at each package's estimates.
"""

import json
import resource
import subprocess
import sys
import warnings

import harness  # isort: skip
import numpy as np
import pandas as pd

import marglik as ml
from marglik.likelihood.adjusted import AdjustedProfile
from marglik.likelihood.hlikelihood import HLikelihood
from marglik.models.parameters import Parameters
from marglik.samplers.mixed import tuning
from marglik.samplers.mixed.target import MixedTarget
from marglik.samplers.runner import Runner

ROWS, FORMULA = 500_000, "y ~ x1 + x2 + (1 | a) + (1 | b)"


def simulated(family, rows=ROWS):
    rng = np.random.default_rng(1)
    a, b = rng.integers(rows // 25, size=rows), rng.integers(rows // 50, size=rows)
    x1, x2 = rng.normal(size=(2, rows))
    eta = (
        0.2 + 0.5 * x1 - 0.3 * x2 + 0.7 * rng.normal(size=rows)[a] + 0.5 * rng.normal(size=rows)[b]
    )
    y = eta + rng.normal(size=rows) if family == "gaussian" else eta > rng.logistic(size=rows)
    return pd.DataFrame({"y": 1.0 * y, "x1": x1, "x2": x2, "a": a, "b": b})


def marglik(family, frame):
    fit = ml.fit(ml.Model(FORMULA, frame, family), "ml", solver="iterative")
    sds = [fit.random_sd[group].item() for group in "ab"]
    sigma = [fit.sigma] * (family == "gaussian")
    return fit.loglik, fit.loglik_error, fit.coef.tolist(), sigma + sds


def gpboost(family, frame):
    from gpboost import GPModel

    model = GPModel(
        group_data=frame[["a", "b"]].to_numpy(),
        likelihood="bernoulli_logit" if family == "binomial" else family,
        matrix_inversion_method="iterative",
    )
    model.fit(y=frame["y"].to_numpy(), X=np.c_[np.ones(len(frame)), frame["x1"], frame["x2"]])
    coef, variances = (np.ravel(table) for table in (model.get_coef(), model.get_cov_pars()))
    return -model.get_current_neg_log_likelihood(), None, coef.tolist(), np.sqrt(variances).tolist()


def exact_loglik(model, coef, sds):
    """The mode is exact already, so only the determinant need be replaced."""
    own, exact = (HLikelihood(model, solver=solver) for solver in ("iterative", "cholesky"))
    roots = tuple(np.full((1, 1, 1), sd) for sd in sds[-2:])
    at = own.from_user(Parameters(np.array([coef]), np.log([sds[:-2]]), (), roots))[0]
    found = AdjustedProfile(own)(at, None)
    curvature = found.mode.curvature
    factor = exact.structure.factor(curvature.entries, curvature.weights, curvature.precision)
    return found.value + 0.5 * (curvature.factor.log_determinant() - factor.log_determinant())


def fit_once(package, family):
    call = {"marglik": marglik, "gpboost": gpboost}[package]
    call(family, simulated(family, 5000))
    result, seconds = harness.timed(call, family, simulated(family))
    print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, *result]))


def fits(family):
    runs = {}
    for package in ("marglik", "gpboost"):
        command = [sys.executable, __file__, "--once", package, family]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
        runs[package] = json.loads(output.splitlines()[-1])
    return runs


def compare(family, runs):
    model = ml.Model(FORMULA, simulated(family), family)
    exact = {package: exact_loglik(model, *run[4:]) for package, run in runs.items()}
    harness.print_header(family, "Seconds", "Peak GB", "Error", "Reported", "Below the best")
    for package, (seconds, memory, loglik, error, _, _) in runs.items():
        gaps = loglik - exact[package], error, max(exact.values()) - exact[package]
        gaps = ("-" if gap is None else f"{gap:.4f}" for gap in gaps)
        harness.print_row(package, f"{seconds:.1f}", f"{memory:.2f}", *gaps)


def sweeps():
    harness.print_header("Family", "Rows", "A sweep, ms", "Sweeps a draw")
    for family in ("gaussian", "binomial"):
        for rows in (ROWS // 10, ROWS, 4 * ROWS):
            target = MixedTarget.posterior(ml.Model(FORMULA, simulated(family, rows), family))
            with Runner(1, 1, progress=False) as runner:
                kernel, trial = tuning.tune(target, "auto", runner)
                kernel.advance(trial[-1], 1, runner.generator())
                seconds = harness.timed(kernel.advance, trial[-1], 40, runner.generator())[1]
            sweep = f"{seconds / 40 / kernel.thinning * 1e3:.1f}"
            harness.print_row(family, f"{rows:,}", sweep, kernel.thinning)


if __name__ == "__main__":
    warnings.simplefilter("ignore", ml.ReliabilityWarning)
    if sys.argv[1:2] == ["--once"]:
        fit_once(*sys.argv[2:])
    else:
        cases = sys.argv[1:] or ["gaussian", "binomial", "sweeps"]
        # All the fits come first: a child's peak memory starts from its parent's.
        for family, runs in {case: fits(case) for case in cases if case != "sweeps"}.items():
            compare(family, runs)
        if "sweeps" in cases:
            sweeps()
