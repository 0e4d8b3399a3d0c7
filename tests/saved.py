"""One small result of each kind. Run as a script, it writes the fixtures that are missing.

A fixture is never written again: later versions must open it as it is.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import marglik as ml
from marglik.interface.report import jsonable

FOLDER = Path(__file__).parent / "data" / "saved"


def log_density(mu, tau, u, y):
    return ml.logpdf.normal(u, mu, tau).sum() + ml.logpdf.normal(y, u, 1.0).sum()


FUNCTIONS = {"half": lambda x: x / 2, "log_density": log_density}


def data():
    rng = np.random.default_rng(5)
    g, x = np.arange(48) % 8, rng.normal(size=48).round(2)
    y = (1 + x + rng.normal(size=8)[g] + rng.normal(size=48)).round(2)
    labels = {"g": [f"00{k}" for k in g], "f": ["é", "b", "c"] * 16}
    return {"y": y, "x": x, "count": rng.poisson(np.exp(y / 2)), "unused": y} | labels


def plain(formula="y ~ x + f"):
    return ml.Model(formula, data())


def mixed():
    priors = ml.Priors({"scale(x)": ml.Normal(0, 2)}, sd=ml.HalfNormal(1))
    return ml.Model("y ~ scale(x) + f + (x | g)", data(), priors=priors)


def counts():
    return ml.Model(
        "count ~ half(x) + (1 | g)", data(), "poisson", functions={"half": FUNCTIONS["half"]}
    )


def latent():
    parameters = {"mu": None, "tau": (0, None), "u": ml.Parameter(shape=8)}
    return ml.LatentModel(log_density, parameters, {"y": data()["y"].reshape(6, 8)}, random="u")


def related():
    labels = data()["g"][:8]
    kinship = pd.DataFrame(0.5 ** abs(np.arange(8) - np.arange(8)[:, None]), labels, labels)
    return ml.Model("y ~ x + (1 | g)", data(), covariance=kinship)


def curve():
    return ml.NonlinearModel("y ~ a + exp(b * x)", data(), {"a": 0, "b": ml.Parameter(0, 5)})


def survival():
    timed = data() | {"time": np.exp(data()["y"]).round(1), "died": np.arange(48) % 5 > 0}
    return ml.Model("Surv(time, died) ~ x + (1 | g)", timed, "cox", ties="efron")


def categories():
    return ml.Model("f ~ x", data(), "multinomial")


def incomplete():
    gaps = data() | {"y": np.where(np.arange(48) % 7, data()["y"], np.nan)}
    return ml.Model("y ~ x + (1 | g)", gaps, missing="impute")


def classes():
    return ml.Model("y ~ x + (1 | g)", data(), random_distribution="mass_points")


RESULTS = {
    "mass_point_fit": lambda: ml.fit(classes()),
    "cox_fit": lambda: ml.fit(survival()),
    "multinomial_fit": lambda: ml.fit(categories()),
    "incomplete_fit": lambda: ml.fit(incomplete()),
    "latent_fit": lambda: ml.fit(latent()),
    "structured_fit": lambda: ml.fit(related()),
    "nonlinear_fit": lambda: ml.fit(curve(), "reml"),
    "fit": lambda: ml.fit(mixed()),
    "fit_with_function": lambda: ml.fit(counts(), integration=7),
    "draws": lambda: ml.Draws(plain(), ml.sample(plain(), 500, 2, seed=1)),
    "bayes_factor": lambda: ml.bayes_factor(plain(), "f = 0", seed=1),
    "evidence": lambda: ml.evidence(plain(), seed=1),
    "comparison": lambda: ml.compare(plain(), seed=1),
    "sensitivity": lambda: ml.sensitivity(plain(), "x = 0", scales=[0.5, 1, 2], seed=1),
    "bootstrap": lambda: ml.fit(plain()).bootstrap(50, seed=1),
    "parameter_draws": lambda: ml.fit(plain()).draw_parameters(200, seed=1),
    "anova": lambda: ml.anova(ml.fit(plain("y ~ x")), ml.fit(plain())),
    "bootstrap_test": lambda: ml.bootstrap_lrt(ml.fit(plain("y ~ x")), ml.fit(plain()), 99, seed=1),
    "laplace_check": lambda: ml.fit(counts(), integration="laplace").check_laplace(30, seed=1),
}
_ATTRIBUTES = "log_bf01 log_evidence mcse estimates table p_value loglik parameters mass_points"


def numbers(result):
    """What a result says, as one list."""
    parts = [getattr(result, name) for name in _ATTRIBUTES.split() if hasattr(result, name)]
    parts = [part for part in parts if not callable(part)]
    if isinstance(result, ml.Fit | ml.Draws):
        parts.append(result.predict()[:3])
    if isinstance(tree := getattr(result, "tree", result), xr.DataTree):
        parts += [float(array.mean()) for array in tree["posterior"].data_vars.values()]
    tables = [p.select_dtypes("number").astype(float)[:8] if np.ndim(p) == 2 else p for p in parts]
    return np.concatenate([np.ravel(table) for table in tables])


if __name__ == "__main__":
    listing = FOLDER / "numbers.json"
    known = json.loads(listing.read_text()) if listing.exists() else {}
    for name in RESULTS.keys() - known.keys():
        ml.save(result := RESULTS[name](), FOLDER / f"{name}.nc")
        known[name] = jsonable(numbers(result))
    lines = (f"{json.dumps(name)}: {json.dumps(known[name])}" for name in sorted(known))
    listing.write_text("{\n" + ",\n".join(lines) + "\n}\n")
