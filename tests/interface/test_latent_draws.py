"""``sample`` on the general engine, against closed forms and the row-by-row engine."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import marglik as ml
from marglik import logpdf
from marglik.samplers.diagnostics import mixing
from tests.latent_cases import binomial_model, functions, truth
from tests.support import table

pytestmark = pytest.mark.filterwarnings("ignore::marglik.ReliabilityWarning")
POSITIVE = (0, None)


def assert_mean(series, expected, other_error=0.0):
    series = np.asarray(series, float)
    error = series.std() / mixing(series).ess ** 0.5
    assert abs(series.mean() - expected) < 4 * np.hypot(error, other_error)


def fixed(tree):
    return json.loads(tree.attrs["fixed"])


def h_draws(model, draws=50, **options):
    return ml.sample(model, draws, 2, target="h-likelihood", seed=1, workers=1, **options)


def one_way(name, form="centred", random=("u",)):
    data = table(name)
    g, y = pd.factorize(data["batch"])[0], data["yield"].to_numpy(float)
    rows = lambda mean, sigma: logpdf.normal(y, mean, sigma).sum()  # noqa: E731
    densities = {
        "centred": lambda mu, a, sigma, u: logpdf.normal(u, mu, a).sum() + rows(u[g], sigma),
        "log": lambda mu, a, sigma, u: logpdf.normal(u).sum() + rows(mu + np.exp(a) * u[g], sigma),
        "precision": lambda mu, a, sigma, u: (
            logpdf.normal(u, 0, a**-0.5).sum() + rows(mu + u[g], sigma)
        ),
    }
    parameters = {"mu": None, "a": None if form == "log" else POSITIVE, "sigma": POSITIVE}
    parameters["u"] = ml.Parameter(shape=6)
    return ml.LatentModel(densities[form], parameters, random=random)


@pytest.fixture(scope="module")
def sleep():
    return table("sleepstudy")


@pytest.fixture(scope="module")
def serial(sleep):
    formula = "reaction ~ days + (1 | subject)"
    model = ml.Model(formula, sleep, residual_correlation="ar1(days | subject)")
    return model, ml.sample(model, 300, 2, seed=1, workers=1, effects=2)


def test_the_posterior_matches_quadrature():
    tree = ml.sample(binomial_model(), 700, seed=1)
    own = tree.posterior
    values = functions(own["mu"], own["tau"], own["u"][..., 1])
    for series, expected in zip(values, truth()[1], strict=True):
        assert_mean(series, expected)
    assert tree.attrs["diagnosis"].startswith("R-hat and effective sample sizes are good")


@pytest.mark.parametrize(
    ("options", "quantiles"),
    [
        ({"target": "h-likelihood"}, [2.7393218, 77.123633, 466.78228]),
        ({"target": "h-likelihood", "theta": "plug-in-ml"}, [2.7364331, 74.917658, 398.70639]),
        ({}, [2.9886378, 84.358293, 516.76824]),
    ],
)
def test_a_future_exponential_has_its_exact_quantiles(options, quantiles):
    """Lee and Nelder (2009), rejoinder, section 5.3: the pivot, the plug-in, and flat in λ."""
    hours = table("small/aircondit")["hours"].to_numpy(float)
    model = ml.LatentModel(
        lambda mean, u: logpdf.gamma(hours, 1, 1 / mean).sum() + logpdf.gamma(u, 1, 1 / mean),
        {"mean": POSITIVE, "u": POSITIVE},
        random="u",
        log_prior=lambda: 0.0,
    )
    draws = ml.sample(model, 800, seed=1, workers=1, **options).posterior["u"]
    for chance, quantile in zip((0.025, 0.5, 0.975), quantiles, strict=True):
        assert_mean(draws < quantile, chance)


@pytest.mark.parametrize("name", ["dyestuff", "dyestuff2"])
@pytest.mark.parametrize(
    ("form", "random"), [("centred", "u"), ("log", "u"), ("precision", ("u", "mu"))]
)
def test_the_adjusted_variance_is_the_same_however_it_is_written(name, form, random):
    """The second data set has a REML variance of zero."""
    rows = fixed(h_draws(ml.Model("yield ~ (1 | batch)", table(name)), theta="adjusted-reml"))
    own = fixed(h_draws(one_way(name, form, random), theta="adjusted-reml"))
    sd = {"centred": own["a"], "log": np.exp(own["a"]), "precision": abs(own["a"]) ** -0.5}[form]
    assert [sd, own["sigma"]] == pytest.approx(list(rows.values()), rel=2e-3)


@pytest.mark.parametrize("groups", [2, 3, 4])
def test_the_adjustment_is_weakened_for_few_groups_as_in_a_formula(groups):
    y = np.random.default_rng(0).normal(size=(3, groups)) + np.arange(groups)
    own = ml.LatentModel(
        lambda mu, tau, s, u: logpdf.normal(u, mu, tau).sum() + logpdf.normal(y, u, s).sum(),
        {"mu": None, "tau": POSITIVE, "s": POSITIVE, "u": ml.Parameter(shape=groups)},
        random="u",
    )
    formula = ml.Model("y ~ (1 | g)", {"y": y.ravel(), "g": np.tile(range(groups), 3)})
    ours, theirs = (list(fixed(h_draws(m, theta="adjusted-reml")).values()) for m in (own, formula))
    assert ours == pytest.approx(theirs, rel=0.02)


def test_the_default_holds_only_the_variance_of_the_effects():
    tree = h_draws(one_way("dyestuff2", "log"))
    assert list(fixed(tree)) == ["a"]
    assert list(tree.posterior.data_vars) == ["mu", "sigma", "u"]
    assert tree.posterior["u"].std() > 0.5


def test_given_values_give_the_normal_law_of_hendersons_equations():
    y = table("dyestuff")["yield"].to_numpy(float)
    tree = h_draws(one_way("dyestuff"), 600, theta={"a": 40.0, "sigma": 50.0})
    assert fixed(tree) == {"a": 40.0, "sigma": 50.0}
    assert_mean(tree.posterior["mu"], y.mean())
    assert_mean((tree.posterior["mu"] - y.mean()) ** 2, (40**2 + 50**2 / 5) / 6)


def test_a_known_identity_covariance_gives_the_row_by_row_posterior():
    data = table("cbpp")
    formula = "cbind(incidence, size - incidence) ~ period + (1 | herd)"
    identity = (np.eye(15), sorted(set(data["herd"])))
    general, rows = (
        ml.sample(ml.Model(formula, data, "binomial", **own), 600, seed=1, log_likelihood=True)
        for own in ({"covariance": identity}, {})
    )
    assert general.attrs["method"] == "transport"
    for group, name in [*(("posterior", n) for n in rows.posterior), ("log_likelihood", None)]:
        ours, theirs = (
            np.reshape(t[group][name or next(iter(t[group].data_vars))].values, (4, 600, -1))
            for t in (general, rows)
        )
        for j in range(min(ours.shape[2], 4)):
            other = theirs[..., j].copy()
            assert_mean(ours[..., j], other.mean(), other.std() / mixing(other).ess ** 0.5)


def test_a_model_without_effects_has_its_conjugate_posterior():
    y = np.array([4.1, 5.3, 2.2, 6.0, 4.8, 3.9, 5.1]) * 1e6
    model = ml.LatentModel(
        lambda mu, sigma: logpdf.normal(y, mu, sigma).sum(),
        {"mu": None, "sigma": POSITIVE},
        report=lambda mu, sigma: {"ratio": mu / sigma},
    )
    own = h_draws(model, 4000).posterior
    upper = y.mean() + stats.t.ppf(0.95, 6) * y.std(ddof=1) / 7**0.5
    assert_mean(own["mu"] < upper, 0.95)
    assert np.allclose(own["ratio"], own["mu"] / own["sigma"])


def test_structured_draws_predict_and_simulate(serial, sleep):
    model, tree = serial
    assert list(tree.posterior.data_vars) == ["coef", "sigma", "sd_subject", "ar1_rho_residual"]
    draws, row = ml.Draws(model, tree), sleep.iloc[[7]]
    coef = tree.posterior["coef"].values[:, ::2]
    effect = tree["effects"]["ranef_subject"].sel(subject=308).values[..., 0]
    expected = (coef @ [1, 7] + effect).mean()
    assert draws.predict(row)["estimate"].item() == pytest.approx(expected)
    errors = draws.simulate(300, conditional=True, seed=1) - draws.predict()["estimate"].values
    errors = errors.reshape(-1, 10)
    assert np.corrcoef(errors[:, 3], errors[:, 4])[0, 1] > 0.5


def test_draws_of_a_model_with_the_same_formula_are_refused(serial, sleep):
    for options in ({}, {"random_distribution": "student_t"}):
        with pytest.raises(ml.InputError, match="not draws of that model"):
            ml.Draws(ml.Model(serial[0].formula, sleep, **options), serial[1])


def test_a_fits_parameters_can_be_held(serial):
    estimates = ml.fit(serial[0]).parameters["estimate"]
    given = estimates.iloc[2:].to_dict() | {"sd subject (Intercept)": 20.0}
    assert fixed(h_draws(serial[0], theta=given)) == pytest.approx(given)
    assert fixed(h_draws(serial[0], theta="plug-in")) == pytest.approx(
        estimates.to_dict(), abs=0.01
    )


def test_a_seed_gives_the_same_draws_anywhere_and_after_a_checkpoint(tmp_path):
    model, file = one_way("dyestuff"), tmp_path / "run"
    with ThreadPoolExecutor(2) as pool:
        options = [{"workers": 1, "checkpoint": file}] * 2 + [{"executor": pool}]
        runs = [ml.sample(model, 200, target="h-likelihood", seed=3, **own) for own in options]
    assert all(run.posterior["u"].equals(runs[0].posterior["u"]) for run in runs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a prior"),
        ({"target": "h-likelihood", "method": "gibbs"}, "one method"),
        ({"target": "h-likelihood", "log_likelihood": True}, "no sum over rows"),
        ({"target": "h-likelihood", "theta": {"sigma": 3}}, "needs a value for a"),
        ({"target": "h-likelihood", "theta": {"a": -3}}, "cannot have"),
        ({"target": "h-likelihood", "theta": {"b": 3}}, "parameter"),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(ml.InputError, match=message):
        ml.sample(one_way("dyestuff"), **options)


def test_targets_without_a_finite_integral_are_refused():
    x = np.arange(8.0) - 3.5
    separated = ml.LatentModel(
        lambda b: logpdf.binomial(1.0 * (x > 0), 1, b * x).sum(), {"b": None}
    )
    with pytest.raises(ml.InputError, match="no finite integral"):
        h_draws(separated)
    flat = one_way("dyestuff2")
    improper = ml.LatentModel(
        flat.functions["log_density"].function,
        {"mu": None, "a": POSITIVE, "sigma": POSITIVE, "u": ml.Parameter(shape=6)},
        random="u",
        log_prior=lambda a, sigma: -np.log(a * sigma),
    )
    with pytest.raises(ml.InputError, match="improper"):
        ml.sample(improper)
