"""Missing and censored responses against closed forms, SciPy's laws and quadrature.

The stored numbers are the cases of Lee and Nelder (2009), rejoinder, sections 5.1 and 5.3, found by
direct maximisation; the exact Tobit fit agrees with survival::survreg.
"""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize, special, stats

import marglik as ml
from marglik.interface.cli import main
from tests.support import DATA, table

TOBIN = "durable ~ age + quant"


@pytest.mark.parametrize(
    ("integration", "loglik", "estimates"),
    [
        ("auto", -28.940133, [15.144867, -0.12905929, -0.045541664, 5.5725398]),
        ("laplace", -31.128278, [15.475235, -0.12580443, -0.04655476, 5.4785025]),
        ("laplace2", -28.910398, [14.535713, -0.1172522, -0.044465431, 5.5040476]),
    ],
)
def test_tobins_purchases(integration, loglik, estimates):
    model = ml.Model(TOBIN, table("incomplete/tobin"), censored=(0, None))
    fit = ml.fit(model, integration=integration)
    assert fit.loglik == pytest.approx(loglik, abs=1e-6)
    assert fit.parameters["estimate"].tolist() == pytest.approx(estimates, 1e-6)
    assert fit.refit(model.response.y).loglik == pytest.approx(loglik, abs=1e-6)


def test_a_censored_exponential_is_total_time_over_events():
    hours = table("small/aircondit")["hours"]
    rows = {"hours": hours.clip(upper=95), "cut": np.where(hours > 95, " Right", "none")}
    model = ml.Model("hours ~ 1", rows, "gamma", dispersion=1, censored="cut")
    exact, laplace = ml.fit(model), ml.fit(model, integration="laplace")
    mean = hours.clip(upper=95).sum() / 7
    assert np.exp([exact.coef.item(), laplace.coef.item()]) == pytest.approx([mean] * 2)
    assert laplace.loglik - exact.loglik == pytest.approx(-0.40530733, abs=1e-7)
    assert exact.impute()["estimate"].tolist() == pytest.approx([95 + mean] * 5, 1e-6)


LAWS = {
    "student_t(3)": lambda eta, s: stats.t(3, eta, s),
    "extreme_value": lambda eta, s: stats.gumbel_r(eta, s),
    "gamma": lambda eta, s: stats.gamma(s, scale=np.exp(eta) / s),
    "negative_binomial": lambda eta, s: stats.nbinom(s, s / (s + np.exp(eta))),
}


def sample(family, rows=120):
    rng = np.random.default_rng(4)
    x = rng.normal(size=rows)
    return x, LAWS[family](1 + 0.5 * x, 2.0).rvs(random_state=rng).astype(float), rng


def is_count(family):
    return family == "negative_binomial"


def log_density(family, law, y):
    return law.logpmf(y) if is_count(family) else law.logpdf(y)


def assert_maximum(fit, loglik):
    at = fit.parameters["estimate"].to_numpy()
    assert fit.loglik == pytest.approx(loglik(at), abs=1e-6)
    slopes = optimize.approx_fprime(at, loglik, 1e-6)
    assert np.abs(slopes * fit.parameters["se"]).max() < 1e-3


@pytest.mark.parametrize("family", LAWS)
def test_rows_censored_on_both_sides_count_by_their_tails(family):
    x, y, rng = sample(family)
    weights, (left, right) = rng.integers(1, 3, len(y)), (y <= 1, y >= 4)

    def loglik(p):
        law = LAWS[family](p[0] + p[1] * x, p[2])
        tails = np.where(left, law.logcdf(1), law.logsf(4 - is_count(family)))
        return weights @ np.where(left | right, tails, log_density(family, law, y))

    fit = ml.fit(ml.Model("y ~ x", {"x": x, "y": y}, family, censored=(1, 4), weights=weights))
    assert_maximum(fit, loglik)
    row, p = np.flatnonzero(right)[0], fit.parameters["estimate"].to_numpy()
    mean = LAWS[family](p[0] + p[1] * x[row], p[2]).expect(lb=4, conditional=True)
    assert fit.impute().loc[row, "estimate"] == pytest.approx(mean, 2e-3)


@pytest.mark.parametrize("family", ["student_t(3)", "gamma", "negative_binomial"])
def test_a_selection_model_has_the_likelihood_that_quadrature_gives(family):
    x, y, rng = sample(family, 40)
    gone, odds = rng.random(len(y)) < special.expit(0.4 * y - 2), 0.4
    centre = y[~gone].mean()

    def expected(p, function):
        law = LAWS[family](p[0] + p[1] * x[gone], p[2])

        def at(value):
            chance = special.expit(p[3] + odds * (value - centre))
            return function(value) * chance * np.exp(log_density(family, law, value))

        if is_count(family):
            return sum(map(at, range(200)))
        return integrate.quad_vec(at, law.support()[0].min(), np.inf, epsrel=1e-10)[0]

    def loglik(p):
        seen = log_density(family, LAWS[family](p[0] + p[1] * x[~gone], p[2]), y[~gone])
        seen += special.log_expit(-p[3] - odds * (y[~gone] - centre))
        return seen.sum() + np.log(expected(p, lambda _: 1)).sum()

    rows = {"x": x, "y": np.where(gone, np.nan, y)}
    fit = ml.fit(ml.Model("y ~ x", rows, family, missing="impute", missing_odds=odds))
    assert_maximum(fit, loglik)
    p = fit.parameters["estimate"].to_numpy()
    means = expected(p, lambda value: value) / expected(p, lambda _: 1)
    assert fit.impute()["estimate"].tolist() == pytest.approx(means, 2e-3)


def test_missing_prices_do_not_halve_the_variance():
    houses = table("houses")
    houses.loc[1::2, "price"] = np.nan
    model = ml.Model("price ~ floor", houses, missing="impute")
    for method, variance in (("ml", 60.423562), ("reml", 71.409664)):
        fit = ml.fit(model, method, integration="laplace")
        assert fit.sigma**2 == pytest.approx(variance, 1e-6)
        assert fit.coef.tolist() == pytest.approx([31.424839, 0.023335914], 1e-6)
    assert fit.impute().loc[1, ["estimate", "se"]].tolist() == pytest.approx(
        [50.443608, 8.9397098], 1e-5
    )


def test_imputations_and_the_predictive_likelihood_give_students_interval():
    rows = pd.DataFrame(
        {"x": np.arange(9.0), "y": [1, 3, 2, None, 6, 4, 8, 9, None]}, list("abcdefghi")
    )
    seen = rows.dropna()
    design = np.vander(seen["x"], 2)
    coef, squares = np.linalg.lstsq(design, seen["y"])[:2]
    se = np.sqrt(squares[0] / 5 * (1 + [8, 1] @ np.linalg.solve(design.T @ design, [8, 1])))
    truth = stats.t.interval(0.9, 5, coef @ [8, 1], se)
    for method in ("reml", "ml"):
        fit = ml.fit(ml.Model("y ~ x", rows, missing="impute"), method)
        assert fit.impute(0.9).loc["i", ["lower", "upper"]].tolist() == pytest.approx(
            truth, abs=0.01 * se
        )
        assert fit.predictive_likelihood("i").interval(0.9) == pytest.approx(truth, abs=1e-4 * se)


def test_a_future_exponential_gets_the_pivotal_quantiles():
    rows = {"hours": [*table("small/aircondit")["hours"], np.nan]}
    fit = ml.fit(ml.Model("hours ~ 1", rows, "gamma", dispersion=1, missing="impute"))
    future = fit.predictive_likelihood(12)
    assert future.quantile([0.025, 0.5, 0.975]) == pytest.approx(
        [2.7393218, 77.123633, 466.78228], 1e-5
    )
    curve = future.curve().query("0.01 < below < 0.99")
    assert np.allclose(curve["density"], stats.f.pdf(curve["value"], 2, 24, scale=1297 / 12), 1e-4)
    assert future.plot().axes[0].get_xlabel() == "hours[12]"


def test_rows_missing_at_random_leave_a_mixed_fit_as_it_is():
    rows = table("sleepstudy")
    rows.loc[::7, "reaction"] = np.nan
    formula = "log(reaction) ~ days + (days | subject)"
    dropped, kept = (ml.fit(ml.Model(formula, rows, missing=way)) for way in ("drop", "impute"))
    assert kept.loglik == pytest.approx(dropped.loglik, abs=1e-6)
    assert np.allclose(kept.impute()["estimate"], dropped.predict(rows[::7])["estimate"], 1e-5)


def test_the_sensitivity_curve_passes_through_the_truth_at_the_true_odds():
    rng = np.random.default_rng(1)
    y = rng.normal(size=1500)
    rows = {"y": np.where(rng.random(len(y)) < special.expit(1.5 * y - 1), np.nan, y)}
    curve = ml.fit(ml.Model("y ~ 1", rows, missing="impute")).missing_sensitivity([0, 1.5])
    means = curve.table.xs("(Intercept)", level="parameter")
    assert means.loc[0, "estimate"] == pytest.approx(np.nanmean(rows["y"]))
    assert means.loc[0, "upper"] < -0.2
    assert means.loc[1.5, "lower"] < 0 < means.loc[1.5, "upper"]
    assert "sigma" in repr(curve)
    assert len(curve.plot().axes) >= 2


def test_censoring_with_random_effects_recovers_what_was_simulated():
    rng = np.random.default_rng(2)
    g, x = np.arange(3000) // 10, rng.normal(size=3000)
    y = np.minimum(1 + x + rng.normal(0, 0.8, 300)[g] + rng.normal(size=3000), 1.5)
    found = ml.fit(
        ml.Model("y ~ x + (1 | g)", {"y": y, "x": x, "g": g}, censored=(None, 1.5))
    ).parameters
    assert (np.abs(found["estimate"] - [1, 1, 0.8, 1]) < 3 * found["se"]).all()


def test_the_command_line_censors(capsys):
    main(["fit", str(DATA / "incomplete/tobin.csv"), TOBIN, "--censored", "0:", "--json"])
    shown = json.loads(capsys.readouterr().out)
    assert shown["loglik"] == pytest.approx(-28.940133)
    assert len(shown["imputed"]) == 13


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"censored": (5, 1)}, "lower, upper"),
        ({"censored": (99, None)}, "Every durable"),
        ({"censored": "age"}, "left, none or right"),
        ({"missing": "imput"}, "Did you mean 'impute'"),
        ({"missing_odds": 1.0}, "needs missing='impute'"),
        ({"missing": "impute", "missing_odds": 1.0}, "No durable is missing"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ml.InputError, match=message):
        ml.Model(TOBIN, table("incomplete/tobin"), **options)


def test_intervals_for_censored_responses_hold_their_level():
    rng, shares = np.random.default_rng(3), []
    for _ in range(120):
        x = rng.normal(size=30)
        y = x + rng.normal(size=30)
        found = ml.fit(ml.Model("y ~ x", {"x": x, "y": y}, censored=(-0.2, None))).impute(0.8)
        shares.append(
            ((found["lower"] < y[found.index]) & (y[found.index] < found["upper"])).mean()
        )
    assert abs(np.mean(shares) - 0.8) < 3 * stats.sem(shares)


def test_dic_does_not_take_censored_rows_as_seen():
    model = ml.Model(TOBIN, table("incomplete/tobin"), censored=(0, None))
    with pytest.raises(ml.InputError, match="independent rows"):
        ml.dic(model, ml.sample(model, seed=1))


def test_a_study_does_not_ignore_a_structure():
    chosen = {"(Intercept)": 1, "age": 0, "quant": 0, "sigma": 1}
    with pytest.raises(ml.InputError, match="independent rows"):
        ml.Study(TOBIN, table("incomplete/tobin"), chosen, censored=(0, None))
