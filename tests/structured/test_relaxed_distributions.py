"""Student-t effects and modelled variances, against quadrature and dense algebra."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

import marglik as ml
from marglik.interface.cli import main
from marglik.models.structured import student

SCORES = np.linspace(-7.5, 7.5, 1201)
LOG_WEIGHTS = stats.norm.logpdf(SCORES) + np.log(SCORES[1] - SCORES[0])
SLEEP = ml.datasets.load("sleepstudy")


def quantiles(df):
    return np.sign(SCORES) * stats.t.isf(stats.norm.sf(np.abs(SCORES)), df)


def groups(seed, count, size):
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(count), size)
    return rng, pd.DataFrame({"g": g, "x": rng.normal(size=len(g)), "z": rng.normal(size=count)[g]})


def summed(logs, data):
    """The log likelihood from each row's log density at each score."""
    by_level = logs.reshape(data.g.nunique(), -1, len(SCORES)).sum(axis=1)
    return special.logsumexp(by_level + LOG_WEIGHTS, axis=1).sum()


def assert_is_maximum(fit, loglik):
    """The value, a zero gradient, and the errors, by differences of an independent likelihood."""
    at, se = fit.parameters.estimate.to_numpy(), np.sqrt(np.diag(fit.covariance_matrix))
    top = loglik(at)
    assert fit.loglik == pytest.approx(top, abs=1e-3)
    for step in 0.05 * fit.covariance_matrix.to_numpy() / se[:, None]:
        ahead, behind = loglik(at + step) - top, loglik(at - step) - top
        assert abs(ahead - behind) / 0.1 < 0.01
        assert ahead + behind == pytest.approx(-(0.05**2), rel=0.02)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.floats(0, 7), st.floats(-6, 6))
def test_the_change_of_variables_is_exact(log_df, z):
    df, ends = np.exp(log_df), z + np.array([-1e-5, 0, 1e-5])
    low, t, high = student.stretched(ends, df)
    found = student.log_constant(df) + student.kernel(ends, df)[1]
    assert found == pytest.approx(stats.t.logpdf(t, df) + np.log((high - low) / 2e-5), abs=1e-6)


def test_student_effects_with_few_rows():
    rng, data = groups(1, 120, 3)
    data["y"] = data.x + 0.7 * rng.standard_t(3, 120)[data.g] + rng.normal(size=360)
    fit = ml.fit(ml.Model("y ~ x + (1 | g)", data, random_distribution="student_t"), "ml")

    def loglik(p):
        rest = (data.y - p[0] - p[1] * data.x).to_numpy()[:, None]
        return summed(stats.norm.logpdf(rest, p[2] * quantiles(p[3]), p[4]), data)

    assert_is_maximum(fit, loglik)
    test = ml.anova(ml.fit(ml.Model("y ~ x + (1 | g)", data), "ml"), fit)
    assert test.p_value == pytest.approx(stats.chi2.sf(test.statistic, 1) / 2, rel=1e-6, abs=0)
    with pytest.warns(ml.ReliabilityWarning, match="Laplace's method is biased"):
        assert ml.fit(fit.model, "ml", integration="laplace").loglik > fit.loglik + 1


def test_student_effects_on_the_logit_and_their_predictions():
    rng, data = groups(2, 60, 2)
    data["y"] = rng.binomial(8, special.expit(data.x + rng.standard_t(4, 60)[data.g]))
    model = ml.Model(
        "cbind(y, 8 - y) ~ x + (1 | g)", data, "binomial", random_distribution="student_t(4)"
    )
    fit = ml.fit(model)

    def chances(p, x):
        return special.expit(p[0] + p[1] * np.asarray(x)[:, None] + p[2] * quantiles(4))

    assert_is_maximum(
        fit,
        lambda p: summed(
            stats.binom.logpmf(data.y.to_numpy()[:, None], 8, chances(p, data.x)), data
        ),
    )
    expected = chances(fit.parameters.estimate.to_numpy(), [-1, 2]) @ np.exp(LOG_WEIGHTS)
    assert fit.predict({"x": [-1, 2]}, "marginal").estimate.tolist() == pytest.approx(
        expected, abs=1e-3
    )
    drawn = fit.simulate(4000, data={"x": [-1, 2], "g": [0, 1]}, trials=8, seed=1)
    assert drawn.mean(0) / 8 == pytest.approx(expected, abs=0.015)
    new = fit.predict(
        {"x": [0], "g": [-1]}, scale="link", uncertainty="random", new_groups=True, seed=1
    )
    reach = fit.random_sd["g"].item() * stats.t.ppf(0.975, 4)
    assert (new.upper - new.estimate).item() == pytest.approx(reach, rel=0.01)


def test_double_model_of_normal_errors():
    rng, data = groups(3, 60, 5)
    noise = np.exp(0.3 * data.x + 0.6 * rng.normal(size=60)[data.g]) * rng.normal(size=300)
    data["y"] = rng.normal(size=60)[data.g] + noise
    fit = ml.fit(ml.Model("y ~ (1 | g)", data, dispersion="~ x + (1 | g)"), "ml")

    def loglik(p):
        w = np.exp(-2 * (p[2] + p[3] * data.x.to_numpy()[:, None] + p[4] * SCORES)).reshape(
            60, 5, -1
        )
        r = (data.y.to_numpy() - p[0]).reshape(60, 5, 1)
        total = 1 + p[1] ** 2 * w.sum(1)
        form = (w * r**2).sum(1) - p[1] ** 2 * (w * r).sum(1) ** 2 / total
        logs = 0.5 * (np.log(w / (2 * np.pi)).sum(1) - np.log(total) - form)
        return special.logsumexp(logs + LOG_WEIGHTS, axis=1).sum()

    assert_is_maximum(fit, loglik)
    p = fit.parameters.estimate.to_numpy()
    variance = p[1] ** 2 + np.exp(2 * (p[2] + p[4] ** 2))
    new = {"x": [0.0], "g": [-1]}
    found = fit.predict(new, interval="prediction", uncertainty="random", new_groups=True, seed=1)
    assert found.se.item() ** 2 == pytest.approx(variance, rel=0.06)
    assert fit.simulate(
        1000, data={"x": np.zeros(40), "g": range(40)}, seed=1
    ).var() == pytest.approx(variance, rel=0.06)


def test_double_model_of_counts():
    rng, data = groups(4, 25, 12)
    shape, mean = (
        np.exp(1 + rng.normal(size=25))[data.g],
        np.exp(2.5 + 0.5 * rng.normal(size=25))[data.g],
    )
    data["y"] = rng.poisson(rng.gamma(shape, mean / shape))
    fit = ml.fit(ml.Model("y ~ (1 | g)", data, "negative_binomial", dispersion="~ (1 | g)"))
    p, z = fit.parameters.estimate.to_numpy(), np.linspace(-5.5, 5.5, 89)
    mean, shape = np.exp(p[0] + p[1] * z)[:, None], np.exp(p[2] + p[3] * z)
    logs = stats.nbinom.logpmf(
        data.y.to_numpy().reshape(25, 12, 1, 1), shape, shape / (shape + mean)
    )
    weights = stats.norm.logpdf(z) + np.log(z[1] - z[0])
    expected = special.logsumexp(logs.sum(1) + weights + weights[:, None], axis=(1, 2)).sum()
    assert fit.loglik == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("response", ["reaction", "I(reaction + 500 * subject)"])
def test_reml_by_quadrature_is_exact_in_the_normal_limit(response):
    formula = f"{response} ~ days + (1 | subject)"
    plain = ml.fit(ml.Model(formula, SLEEP))
    fit = ml.fit(ml.Model(formula, SLEEP, random_distribution="student_t(999999)"))
    assert (fit.method, isinstance(fit.integration, int)) == ("reml", True)
    assert fit.loglik == pytest.approx(plain.loglik, abs=1e-3)
    assert fit.parameters.estimate.tolist() == pytest.approx(
        plain.parameters.estimate.tolist(), rel=1e-3
    )
    pd.testing.assert_frame_equal(
        fit.coef_table.iloc[:, :4], plain.coef_table.iloc[:, :4], rtol=2e-3
    )


def test_a_model_for_the_effects_variance():
    rng, data = groups(5, 80, 4)
    data["y"] = (np.exp(0.6 * data.z) * rng.normal(size=80)[data.g]) + rng.normal(size=320)
    fit = ml.fit(ml.Model("y ~ (1 | g)", data, random_dispersion="~ z"), "ml")
    centre, y = data.z.mean(), data.y.to_numpy().reshape(80, 4)

    def loglik(p):
        total = p[3] ** 2 + 4 * (p[1] * np.exp(p[2] * (data.z.to_numpy()[::4] - centre))) ** 2
        within = ((y - y.mean(1, keepdims=True)) ** 2).sum() / p[3] ** 2 + 480 * np.log(p[3])
        return -0.5 * (
            within
            + (4 * (y.mean(1) - p[0]) ** 2 / total + np.log(total)).sum()
            + 320 * np.log(2 * np.pi)
        )

    assert_is_maximum(fit, loglik)
    p = fit.parameters.estimate.to_numpy()
    assert -optimize.minimize(lambda q: -loglik(q), [0, 1, 0, 1.0]).fun < fit.loglik + 1e-6
    new = fit.predict({"g": [-1], "z": [2.0]}, uncertainty="random", new_groups=True)
    assert new.se.item() == pytest.approx(p[1] * np.exp(p[2] * (2 - centre)))
    effects = fit.random_effects["g"]["(Intercept)"].to_numpy()
    assert fit.fitted.to_numpy() == pytest.approx(p[0] + effects[data.g])


def test_random_effects_on_the_effects_variance():
    rng, data = groups(6, 300, 3)
    data["centre"] = data.g // 20
    scales = 2 * np.exp(0.5 * rng.normal(size=15))[data.centre]
    data["y"] = scales * rng.normal(size=300)[data.g] + rng.normal(size=900)
    fit = ml.fit(ml.Model("y ~ (1 | g)", data, random_dispersion="~ (1 | centre)"), "ml")
    y = data.y.to_numpy().reshape(15, 20, 3)

    def loglik(p):
        total = p[3] ** 2 + 3 * (p[1] * np.exp(p[2] * SCORES)) ** 2
        means = -0.5 * (3 * (y.mean(2, keepdims=True) - p[0]) ** 2 / total + np.log(total)).sum(1)
        within = 3 * y.var(2).sum() / p[3] ** 2 + 1200 * np.log(p[3]) + 900 * np.log(2 * np.pi)
        return special.logsumexp(means + LOG_WEIGHTS, axis=1).sum() - within / 2

    assert_is_maximum(fit, loglik)
    effects, p = fit.effect_intervals("log_sd(g) centre"), fit.parameters.estimate
    errors = (
        effects.estimate.to_numpy() + np.log(p.iloc[1]) - np.log(scales[::60])
    ) / effects.total_se
    assert 0.5 < np.sqrt(np.mean(errors**2)) < 1.5


@pytest.mark.parametrize("is_latent", [True, False])
def test_student_effects_beside_a_series(is_latent):
    rng, data = groups(7, 30, 6)
    data["t"], lags = np.arange(180) % 6, np.abs(np.subtract.outer(range(6), range(6)))
    errors = rng.multivariate_normal(np.zeros(6), 0.6**lags + 0.2 * is_latent * np.eye(6), 30)
    y = 2 * rng.standard_t(3, 30)[:, None] + errors
    formula, series = (
        ("y ~ (1 | g) + ar1(t | g)", None) if is_latent else ("y ~ (1 | g)", "ar1(t | g)")
    )
    options = {"random_distribution": "student_t(3)", "residual_correlation": series}
    fit = ml.fit(ml.Model(formula, data.assign(y=y.ravel()), **options), "ml")
    p = fit.parameters.estimate
    within = p["sigma"] ** 2 * fit.structure.item() ** lags
    if is_latent:
        within = p["sd g ar1"] ** 2 * fit.structure.item() ** lags + p["sigma"] ** 2 * np.eye(6)
    means = p["(Intercept)"] + p["sd g (Intercept)"] * quantiles(3)
    logs = stats.multivariate_normal(cov=within).logpdf(y[:, None] - means[:, None])
    assert fit.loglik == pytest.approx(special.logsumexp(logs + LOG_WEIGHTS, 1).sum(), abs=1e-3)


def test_the_prior_is_that_of_the_plain_model_with_its_own_parts_added():
    priors = ml.Priors(
        ml.Normal(0, 100), sigma=ml.HalfNormal(30), sd=ml.HalfNormal(20), corr=ml.LKJ(2)
    )
    model = ml.Model("reaction ~ days + ar1(days | subject)", SLEEP, priors=priors)
    latent = model.latent
    values = latent.layout.split(
        latent.entries(np.random.default_rng(1).normal(size=(3, latent.size)))
    )
    expected = (
        stats.norm.logpdf(values["coef"], 0, 100).sum(1)
        + stats.halfnorm.logpdf(values["sigma"], 0, 30)
        + stats.halfnorm.logpdf(values["_sd subject ar1"][:, 0], 0, 20)
        + stats.beta.logpdf(values["ar1_rho subject"], 2, 2, -1, 2)
    )
    assert latent.log_prior(values, 3) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ (x | g)", {"random_distribution": "student_t(4)"}, r"\|\|"),
        ("y ~ (1 | g)", {"random_distribution": "student_t(0.5)"}, "1 or more"),
        ("y ~ (1 | g)", {"random_dispersion": "~ x"}, "x varies within"),
        ("y ~ (1 | g)", {"random_dispersion": "~ 0 + z"}, "an intercept"),
        ("y ~ (1 | g)", {"random_dispersion": {"h": "~ z"}}, "grouping factor"),
        ("y ~ x", {"random_dispersion": "~ z"}, "one grouping factor"),
    ],
)
def test_refusals(formula, options, message):
    rng, data = groups(0, 6, 4)
    with pytest.raises(ml.InputError, match=message):
        ml.Model(formula, data.assign(y=rng.normal(size=24)), **options)


def test_command_line_and_saving(capsys, tmp_path):
    formula, path = "reaction ~ days + (1 | subject)", str(tmp_path / "fit.nc")
    options = {"dispersion": "~ (1 | subject)", "random_dispersion": "~ I(subject > 335)"}
    expected = ml.fit(ml.Model(formula, SLEEP, **options))
    given = [f"--{key.replace('_', '-')}={text}" for key, text in options.items()]
    assert main(["fit", "sleepstudy", formula, *given, "--output", path, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["loglik"] == pytest.approx(expected.loglik)
    pd.testing.assert_frame_equal(ml.load(path).parameters, expected.parameters, rtol=1e-2)


def test_the_number_of_nodes_may_be_a_numpy_integer():
    data = ml.datasets.load("sleepstudy")
    model = ml.Model("reaction ~ days + (1 | subject)", data, random_distribution="student_t(4)")
    assert ml.fit(model, "ml", integration=np.int64(21)).integration == 21
