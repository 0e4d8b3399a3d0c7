"""Regression-scale families, and held dispersions, against SciPy's densities and quadrature."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import marglik as ml
from marglik.models.families import find_family
from tests.error_laws import LAWS

X = np.linspace(-1.0, 2.0, 12)


def responses(family, seed=1, count=12):
    return find_family(family, None).errors((count,), np.random.default_rng(seed))


@pytest.mark.parametrize("family", LAWS)
def test_fits_and_predictions_in_any_units(family):
    y = 1 + 0.5 * X + responses(family)

    def loss(theta):
        return -LAWS[family](theta[0] + theta[1] * X, np.exp(theta[2])).logpdf(y).sum()

    best = optimize.minimize(loss, [1, 0.5, 0], jac="3-point")
    for unit in (1e-8, 1e9):
        fit = ml.fit(ml.Model("y ~ x", {"y": unit * y, "x": X}, family))
        assert [*fit.coef / unit, np.log(fit.sigma / unit)] == pytest.approx(best.x, abs=1e-4)
        assert fit.loglik + len(y) * np.log(unit) == pytest.approx(-best.fun, abs=1e-7)
        held = ml.fit(ml.Model("y ~ x", {"y": unit * y, "x": X}, family, dispersion=unit))
        new = held.predict({"x": [0.5]}, interval="prediction", uncertainty="noise").iloc[0] / unit
        limits = LAWS[family](new["estimate"], 1).cdf([new["lower"], new["upper"]])
        assert limits == pytest.approx([0.025, 0.975])
    scores = (fit.simulate(300, seed=1) - fit.fitted.to_numpy()) / fit.sigma
    assert (scores < 1).mean() == pytest.approx(LAWS[family](0, 1).cdf(1), abs=0.03)


@pytest.mark.parametrize("family", ["cauchy", "logistic"])
def test_prediction_intervals_cover(family):
    law, tails = LAWS[family](0, 1), []
    for seed in range(60):
        fit = ml.fit(ml.Model("y ~ x", {"y": responses(family, seed), "x": X}, family))
        new = fit.predict(interval="prediction")
        tails.append(np.mean(law.cdf(new["lower"]) + law.sf(new["upper"])))
    assert np.mean(tails) == pytest.approx(0.05, abs=0.015)


def test_the_highest_of_several_maxima_is_found():
    """Least squares lies on the hill of the smaller cluster, which has the leverage."""
    x = np.append(np.linspace(0, 1, 9), [5, 5.2, 5.4, 5.6])
    y = np.where(x < 2, 2 * x, -3.0) + 0.1 * responses("logistic", count=13)
    fit = ml.fit(ml.Model("y ~ x", {"y": y, "x": x}, "cauchy"))

    def loss(theta):
        return -stats.cauchy(theta[0] + theta[1] * x, np.exp(theta[2])).logpdf(y).sum()

    near, far = (optimize.minimize(loss, start) for start in ([0, 2, -2], [1, -0.7, 0]))
    assert abs(near.x[1] - far.x[1]) > 1
    assert fit.loglik == pytest.approx(-min(near.fun, far.fun), abs=1e-6)


def test_two_high_maxima_are_reported():
    model = ml.Model("y ~ 1", {"y": [-9.0, -10, 10, 11.5]}, "cauchy", dispersion=1)
    with pytest.warns(ml.ReliabilityWarning, match="second maximum"):
        ml.fit(model).profile("(Intercept)").interval(0.95, "rstar")


@pytest.mark.parametrize("family", ["student_t(3)", "cauchy", "huber(1.345)"])
def test_a_mixed_fit_maximises_the_integrated_likelihood(family):
    group, rng = np.arange(48) // 4, np.random.default_rng(2)
    y = 5 + 2 * rng.standard_normal(12)[group] + responses(family, count=48)
    nodes = np.linspace(-7, 7, 561)

    def loss(theta):
        rows = LAWS[family](theta[0] + theta[1] * nodes, np.exp(theta[2])).logpdf(y[:, None])
        groups = rows.reshape(12, 4, -1).sum(axis=1) + stats.norm.logpdf(nodes) + np.log(0.025)
        return -special.logsumexp(groups, axis=1).sum()

    fit = ml.fit(ml.Model("y ~ 1 + (1 | g)", {"y": y, "g": group}, family), integration=127)
    found = [fit.coef.iloc[0], fit.random_sd["g"].iloc[0], np.log(fit.sigma)]
    best = optimize.minimize(loss, found)
    assert found == pytest.approx(best.x, abs=5e-3)
    assert fit.loglik == pytest.approx(-best.fun, abs=2e-3)


def assert_near(draws, weights, values):
    """The draws' mean is within four errors of that of the values."""
    error = draws.std() / np.sqrt(ml.samplers.diagnostics.mixing(draws).ess)
    assert draws.mean() == pytest.approx(np.sum(weights * values) / weights.sum(), abs=4 * error)


@pytest.mark.parametrize("family", ["cauchy", "extreme_value"])
def test_posterior_and_bayes_factor_by_quadrature(family):
    y, priors = 0.8 + responses(family, count=7), ml.Priors(ml.Normal(0, 2), sigma=ml.Gamma(4, 4))
    mu, logs = np.linspace(-8, 8, 801)[:, None], np.linspace(-4, 3, 351)
    with np.errstate(over="ignore"):
        rows = LAWS[family](mu[..., None], np.exp(logs)[:, None]).logpdf(y).sum(axis=2)
    given = np.exp(rows + stats.gamma(4, scale=0.25).logpdf(np.exp(logs)) + logs)
    joint = given * stats.norm(0, 2).pdf(mu) * 0.02
    model = ml.Model("y ~ 1", {"y": y}, family, priors=priors)
    posterior = ml.sample(model, 3000, seed=1).posterior
    assert_near(posterior["coef"].to_numpy()[..., 0], joint, mu)
    assert_near(posterior["sigma"].to_numpy(), joint, np.exp(logs))
    result = ml.bayes_factor(model, "(Intercept) = 0", seed=1)
    truth = np.log(given[400].sum() / joint.sum())
    assert result.log_bf01 == pytest.approx(truth, abs=4 * result.mcse + 1e-6)


def test_error_laws_are_compared_under_the_invariant_prior():
    y = np.append(responses("logistic", count=9), 14.0)
    mu, logs = np.linspace(-25, 25, 1001)[:, None, None], np.linspace(-3, 5, 201)[:, None]
    masses = [
        np.exp(law(mu, np.exp(logs)).logpdf(y).sum(axis=2)).sum()
        for law in (stats.norm, stats.cauchy)
    ]
    normal, heavy = (ml.Model("y ~ 1", {"y": y}, family) for family in ("gaussian", "cauchy"))
    result = ml.bayes_factor(heavy, normal, seed=1)
    assert result.log_bf01 == pytest.approx(
        np.log(masses[0] / masses[1]), abs=4 * result.mcse + 1e-5
    )


def test_each_mode_of_a_posterior_gets_its_share():
    y, mu = np.array([-20, -19, 15, 50, 53.0]), np.linspace(-100, 100, 8001)
    model = ml.Model("y ~ 1", {"y": y}, "cauchy", dispersion=1)
    weights = stats.cauchy(mu[:, None]).pdf(y).prod(axis=1)
    draws = ml.sample(model, 4000, seed=1).posterior["coef"].to_numpy()[..., 0]
    for edge in (0, 30):
        assert_near(1.0 * (draws < edge), weights, mu < edge)


def test_a_mixed_posterior_and_evidence_beside_a_gross_outlier():
    """With σ held, the effects and their deviation integrate out on a grid."""
    group = np.arange(15) // 3
    y = np.array([-1, 0.5, 2, 0, 1.5])[group] + responses("cauchy", count=15)
    y[0] = 1e6
    priors = ml.Priors(ml.Normal(0, 3), sd=ml.HalfNormal(1))
    model = ml.Model("y ~ 1 + (1 | g)", {"y": y, "g": group}, "cauchy", dispersion=1, priors=priors)
    mu, sd, z = np.linspace(-6, 6, 121), np.linspace(0.025, 4.975, 100), np.linspace(-6, 6, 121)
    rows = stats.cauchy.pdf(y - (mu[:, None, None] + sd[:, None] * z)[..., None])
    groups = 0.1 * stats.norm.pdf(z) @ rows.reshape(*rows.shape[:3], 5, 3).prod(axis=4)
    joint = groups.prod(axis=2) * stats.norm(0, 3).pdf(mu)[:, None] * stats.halfnorm.pdf(sd)
    posterior = ml.sample(model, 2000, seed=1).posterior
    assert_near(posterior["coef"].to_numpy()[..., 0], joint, mu[:, None])
    assert_near(posterior["sd_g"].to_numpy()[..., 0], joint, sd)
    result = ml.evidence(model, seed=1)
    assert result.log_evidence == pytest.approx(
        np.log(joint.sum() * 0.005), abs=4 * result.mcse + 1e-4
    )


def test_a_held_sigma_has_the_closed_forms():
    y = 1 + 2 * responses("logistic")
    model = ml.Model("y ~ 1", {"y": y}, dispersion=2.5, priors=ml.Priors(ml.Normal(0, 1)))
    fit, se = ml.fit(model), 2.5 / np.sqrt(len(y))
    assert (fit.sigma, fit.n_parameters, fit.se.iloc[0]) == pytest.approx((2.5, 1, se))
    assert "sigma = 2.5" in repr(fit)
    exact = stats.norm(y.mean(), se).interval(0.95)
    assert fit.profile("(Intercept)").interval(0.95, "rstar") == pytest.approx(exact)
    assert fit.predict(pd.DataFrame(index=[0], data={"z": 1}), interval="prediction")["se"][
        0
    ] == pytest.approx(np.hypot(2.5, se))
    result = ml.bayes_factor(model, "(Intercept) = 0", seed=1)
    truth = stats.norm(0, se).logpdf(y.mean()) - stats.norm(0, np.hypot(1, se)).logpdf(y.mean())
    assert result.log_bf01 == pytest.approx(truth, abs=4 * result.mcse + 1e-6)
    conditional = ml.sample(model, 2000, target="conditional", seed=1).posterior
    assert list(conditional.data_vars) == ["coef"]
    assert float(conditional["coef"].std()) == pytest.approx(se, rel=0.04)


def test_a_held_shape_of_one_is_the_geometric_law():
    y = np.array([0, 3, 1, 7, 2.0])
    fit = ml.fit(ml.Model("y ~ 1", {"y": y}, "negative_binomial", dispersion=1))
    assert fit.loglik == pytest.approx(stats.geom(1 / (1 + y.mean())).logpmf(y + 1).sum())
    assert fit.simulate(4000, seed=1).var() == pytest.approx(y.mean() * (1 + y.mean()), rel=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "student_t"}, r"student_t\(3\)"),
        ({"family": "student_t(0)"}, "from 0.1"),
        ({"family": "huber(k)"}, "needs its k"),
        ({"dispersion": 0}, "positive number"),
        ({"dispersion": np.nan}, "positive number"),
        ({"family": "poisson", "dispersion": 1}, "no dispersion"),
    ],
)
def test_bad_models(options, message):
    with pytest.raises(ml.InputError, match=message):
        ml.Model("y ~ 1", {"y": [1, 2, 4]}, **options)


def test_too_many_ties_leave_no_maximum_and_no_posterior():
    model = ml.Model("y ~ 1", {"y": [2, 2, 2, 2, 2, 1, 4.0]}, "cauchy")
    with pytest.raises(ml.InputError, match="5 of the 7 values"):
        ml.fit(model)
    with pytest.raises(ml.InputError, match="improper"):
        ml.sample(model)
    with pytest.raises(ml.InputError, match="no configuration"):
        ml.sample(model, target="conditional")
