"""Users' own joint densities against closed forms, dense algebra and the row-by-row engine."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import marglik as ml
from marglik import Parameter, logpdf
from tests.support import table

POSITIVE = (0, None)


def one_way(mu, tau, sigma, u, y, batch):
    return logpdf.normal(u, mu, tau).sum() + logpdf.normal(y, u[batch], sigma).sum()


def one_way_model(name, random="u", unit=1.0, **options):
    rows = table(name)
    data = {"y": rows["yield"] * unit, "batch": pd.factorize(rows["batch"])[0]}
    parameters = {"mu": None, "tau": POSITIVE, "sigma": POSITIVE, "u": Parameter(shape=6)}
    return ml.LatentModel(one_way, parameters, data, random=random, **options)


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_declaring_the_mean_random_gives_the_analysis_of_variance_in_any_units(unit):
    groups = table("dyestuff").groupby("batch")["yield"]
    within, between = groups.var().mean(), 5 * groups.mean().var()
    fit = ml.fit(one_way_model("dyestuff", ["u", "mu"], unit))
    assert fit.integration == "exact"
    variances = (fit.parameters["estimate"] / unit) ** 2
    assert variances.tolist() == pytest.approx([(between - within) / 5, within], 1e-6)
    assert fit.table("mu")["se"].item() / unit == pytest.approx((between / 30) ** 0.5, 1e-5)


@pytest.mark.parametrize("name", ["dyestuff", "dyestuff2"])
def test_profiles_are_those_of_the_formula_also_at_a_zero_variance(name):
    own, formula = (
        ml.fit(one_way_model(name)),
        ml.fit(ml.Model("yield ~ (1 | batch)", table(name)), "ml"),
    )
    assert own.loglik == pytest.approx(formula.loglik, abs=1e-6)
    assert own.on_boundary == formula.on_boundary == (name == "dyestuff2")
    assert np.allclose(own.parameters["estimate"], formula.parameters["estimate"], 1e-6, 0)
    assert np.allclose(own.confint(), formula.confint(), 1e-4, 0)
    truth = formula.profile("sd batch (Intercept)").pvalue(0)
    assert own.profile("tau").pvalue(0) == pytest.approx(truth, 1e-4)


def test_a_reported_quantity_has_the_delta_methods_error_and_its_own_profile():
    def report(tau, sigma):
        return {"share": tau**2 / (tau**2 + sigma**2)}

    fit = ml.fit(one_way_model("dyestuff", ["u", "mu"], report=report))
    groups = table("dyestuff").groupby("batch")["yield"]
    ratio = 5 * groups.mean().var() / groups.var().mean()
    # The two mean squares are scaled chi-squares, on 5 and 24 degrees of freedom.
    se = 5 * ratio / (ratio + 4) ** 2 * (2 / 5 + 2 / 24) ** 0.5
    assert fit.table("share").iloc[0, :2].tolist() == pytest.approx(
        [(ratio - 1) / (ratio + 4), se], 1e-4
    )
    for share in fit.profile("share").interval():
        f = ratio * (1 - share) / (1 + 4 * share)
        deviance = 29 * np.log((5 * f + 24) / 29) - 5 * np.log(f)
        assert deviance == pytest.approx(stats.chi2.ppf(0.95, 1), abs=1e-3)


def test_bayarris_example_has_its_maximum_on_the_log_scale():
    def h(theta, u):
        return logpdf.gamma(u, 1, theta) + logpdf.gamma(2.0, 1, u)

    model = ml.LatentModel(h, {"theta": POSITIVE, "u": POSITIVE}, random="u")
    first, second = ml.fit(model), ml.fit(model, integration="laplace2")
    assert first.parameters.loc["theta"].tolist() == pytest.approx([2, 8**0.5], 1e-5)
    u = first.table("u").iloc[0]
    assert [u["estimate"], u["se"] ** 2, u["conditional_sd"] ** 2] == pytest.approx(
        [0.5, 0.25, 0.125], 1e-5
    )
    marginal = np.log(2 / (2 + 2) ** 2)
    assert first.loglik - marginal == pytest.approx(-0.041340696, abs=1e-8)
    assert second.loglik - marginal == pytest.approx(0.00032597071, abs=1e-8)


def test_a_future_exponential_has_lee_and_nelders_information_and_the_pivotal_law():
    hours = table("small/aircondit")["hours"].to_numpy()

    def h(mean, u):
        return logpdf.gamma(hours, 1, 1 / mean).sum() + logpdf.gamma(u, 1, 1 / mean)

    fit = ml.fit(ml.LatentModel(h, {"mean": POSITIVE, "u": POSITIVE}, random="u"))
    u = fit.table("u").iloc[0]
    assert [fit.values["mean"], u["estimate"]] == pytest.approx([108.08333] * 2, 1e-6)
    found = fit.parameters["se"].item() ** 2, u["se"] ** 2, u["conditional_sd"] ** 2
    assert found == pytest.approx([973.50058, 12655.508, 11682.007], 1e-5)
    curve = fit.profile("u").curve(points=9)
    pivotal = stats.f.logpdf(curve["value"] / hours.mean(), 2, 24) + np.log(curve["value"])
    assert np.ptp(curve["loglik"] - pivotal) < 1e-6


def test_a_local_level_has_the_dense_likelihood_and_smoother():
    rng = np.random.default_rng(5)
    y = np.cumsum(rng.normal(size=60)) + rng.normal(0, 2, 60)

    def h(step, noise, x):
        walk = logpdf.normal(np.diff(np.append(0.0, x)), 0, step).sum()
        return walk + logpdf.normal(y, x, noise).sum()

    parameters = {"step": POSITIVE, "noise": POSITIVE, "x": Parameter(shape=60)}
    fit = ml.fit(ml.LatentModel(h, parameters, random="x"))
    walk = fit.values["step"] ** 2 * np.minimum.outer(*[np.arange(1, 61)] * 2)
    total = walk + fit.values["noise"] ** 2 * np.eye(60)
    gain = walk @ np.linalg.inv(total)
    assert fit.loglik == pytest.approx(stats.multivariate_normal.logpdf(y, cov=total), abs=1e-8)
    assert np.allclose(fit.values["x"], gain @ y)
    assert np.allclose(fit.table("x")["conditional_sd"] ** 2, (walk - gain @ walk).diagonal())


def pairs(b, sd, u, y):
    return logpdf.normal(u).sum() + logpdf.binomial(y, 1, b[:, None] + sd * u).sum()


def new_pairs(rng, b, sd, u):
    return {"y": rng.logistic(b[:, None] + sd * rng.standard_normal(len(u))) > 0}


def pairs_model(y):
    parameters = {"b": Parameter(shape=2), "sd": POSITIVE, "u": Parameter(shape=y.shape[1])}
    return ml.LatentModel(pairs, parameters, {"y": y}, random="u", simulate=new_pairs)


@pytest.mark.parametrize("integration", ["laplace", "laplace2"])
def test_binary_pairs_are_fitted_as_the_formula_fits_them(integration):
    y = new_pairs(np.random.default_rng(2), np.array([-0.5, 0.5]), 1.5, np.zeros(300))["y"]
    rows = {"y": y.ravel(), "x": np.repeat(["a", "b"], 300), "g": np.tile(np.arange(300), 2)}
    formula = ml.fit(ml.Model("y ~ 0 + x + (1 | g)", rows, "binomial"), integration=integration)
    own = ml.fit(pairs_model(y), integration=integration)
    assert own.loglik == pytest.approx(formula.loglik, abs=1e-7)
    assert np.allclose(own.parameters, formula.parameters, 1e-3, 0)


def test_the_laplace_check_finds_the_bias_in_binary_pairs_and_none_in_a_normal_model():
    y = new_pairs(np.random.default_rng(2), np.array([-0.5, 0.5]), 2.0, np.zeros(300))["y"]
    check = ml.fit(pairs_model(y)).check_laplace(100, seed=1)
    assert check.verdict == "biased"
    assert check.table.loc["sd", "bias"] < -0.2

    def simulate(rng, mu, tau, sigma, batch):
        return {"y": rng.normal(rng.normal(mu, tau, 6)[batch], sigma)}

    exact = ml.fit(one_way_model("dyestuff", simulate=simulate)).check_laplace(300, seed=1).table
    assert (exact["score"].abs() < 3.5 * exact["score_mcse"]).all()


def test_a_fit_is_repeated_on_new_data_and_after_pickling():
    fit = ml.fit(pickle.loads(pickle.dumps(ml.fit(one_way_model("dyestuff")).model)))
    doubled = fit.refit({"y": 2 * table("dyestuff")["yield"]})
    assert np.allclose(doubled.parameters, 2 * fit.parameters, 1e-5)
    assert "tau" in repr(fit)
    assert fit.to_dict()["parameters"]["mu"]["estimate"] == pytest.approx(1527.5)


def test_parameters_that_the_data_cannot_tell_apart_are_reported():
    model = ml.LatentModel(
        lambda a, b: logpdf.normal(np.arange(5.0), a + b).sum(), {"a": None, "b": None}
    )
    with pytest.warns(ml.ReliabilityWarning, match="apart"):
        assert ml.fit(model).parameters["se"].isna().all()


def test_a_refit_warns_as_a_fit_does():
    def h(level, y):
        return logpdf.poisson(y, level).sum()

    fit = ml.fit(ml.LatentModel(h, {"level": None}, {"y": np.arange(3)}))
    with pytest.warns(ml.ReliabilityWarning, match="keeps rising along level"):
        fit.refit({"y": np.zeros(3)})


def test_bad_models_are_refused_by_name():
    with pytest.raises(ml.InputError, match="Did you mean 'u'"):
        one_way_model("dyestuff", "U")
    with pytest.raises(ml.InputError, match="does not take the parameter b"):
        ml.LatentModel(lambda a: -(a**2), {"a": None, "b": None})
    with pytest.raises(ml.InputError, match="missing"):
        ml.fit(one_way_model("dyestuff", unit=np.nan))
    with pytest.raises(ml.InputError, match="simulate="):
        ml.fit(one_way_model("dyestuff")).check_laplace()
    with pytest.raises(ml.EstimationError, match="no smooth maximum"):
        ml.fit(ml.LatentModel(lambda a, u: u - a**2, {"a": None, "u": None}, random="u"))
    with pytest.raises(ml.InputError, match="h-likelihood"):
        ml.fit(one_way_model("dyestuff2")).profile("u[0]")


def test_a_separated_coefficient_is_infinite_and_the_others_keep_their_errors():
    y, is_none = np.array([3, 5, 4, 0, 0]), np.arange(5) > 2

    def h(level, gap):
        return logpdf.poisson(y, level + gap * is_none).sum()

    with pytest.warns(ml.ReliabilityWarning, match="keeps rising along gap"):
        found = ml.fit(ml.LatentModel(h, {"level": None, "gap": None})).parameters
    assert found.loc["gap", "estimate"] == -np.inf
    assert found.loc["level"].tolist() == pytest.approx([np.log(4), 12**-0.5], 1e-4)
