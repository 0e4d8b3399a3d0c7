import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import marglik as ml
from marglik.interface.cli import main
from tests.small.cases import calcium

DATA = ml.datasets.load("calcium")
CURVE, START = "cal ~ b0 * (1 - exp(-b1 * time))", {"b0": 4, "b1": 0.1}


@pytest.mark.parametrize("method", ["ml", "reml"])
def test_a_linear_mean_gives_the_linear_models_answers(method):
    fit = ml.fit(ml.NonlinearModel("cal ~ a + b * log(time)", DATA, {"a": 0, "b": 0}), method)
    model = ml.Model("cal ~ log(time)", DATA)
    linear, new = ml.fit(model, method), {"time": [0.5, np.nan, 30]}
    assert (fit.loglik, fit.sigma, *fit.se) == pytest.approx(
        (linear.loglik, linear.sigma, *linear.se), rel=1e-5
    )
    for ours, theirs in (("b", "log(time)"), ("sigma", "sigma")):
        pd.testing.assert_frame_equal(
            fit.profile(ours).table().iloc[:6], linear.profile(theirs).table(), rtol=1e-5
        )
    for interval in ("confidence", "prediction"):
        exact = ml.fit(model).predict({"time": [0.5, 30]}, interval=interval)
        found = fit.predict(new, interval=interval)
        assert found.iloc[1].isna().all()
        assert found.dropna().to_numpy() == pytest.approx(exact.to_numpy(), rel=1e-4)


@settings(max_examples=8)
@given(unit=st.sampled_from([1e-6, 1.0, 1e7]), clock=st.sampled_from([1e-4, 1.0, 1e5]))
def test_rstar_is_the_same_in_any_units_and_parametrisation(unit, clock):
    plain = ml.fit(ml.NonlinearModel(CURVE, DATA, START, "sigma^2 * mu"))
    data = {"y": DATA["cal"] * unit, "t": DATA["time"] * clock}
    start = {"top": 3 * unit, "life": ml.Parameter(lower=0, start=5 * clock)}
    other = ml.fit(ml.NonlinearModel("y ~ top * (1 - 2^(-t / life))", data, start, "sigma^2 * mu"))
    for pivot in ("rstar", "rstar-frw"):
        rates = np.log(2) * clock / np.array(other.profile("life").interval(0.95, pivot))
        assert rates[::-1] == pytest.approx(plain.profile("b1").interval(0.95, pivot), rel=1e-5)


def test_a_variance_that_follows_the_mean():
    fit = ml.fit(ml.NonlinearModel(CURVE, DATA, START | {"g": 1}, "sigma^2 * mu^g"))

    def loss(theta):
        mean = theta[0] * (1 - np.exp(-theta[1] * DATA["time"]))
        return -stats.norm(mean, theta[3] * mean ** (theta[2] / 2)).logpdf(DATA["cal"]).sum()

    best = optimize.minimize(loss, [4, 0.2, 1, 0.4], method="Nelder-Mead", tol=1e-9)
    assert fit.parameters["estimate"].to_numpy() == pytest.approx(best.x, rel=1e-4)
    scores = (fit.simulate(400, seed=1) - fit.fitted.to_numpy()) / fit.fitted.to_numpy() ** (
        best.x[2] / 2
    )
    assert scores.std() == pytest.approx(best.x[3], rel=0.03)


def test_influence_is_what_refits_show():
    fit = ml.fit(calcium())
    table, y = fit.influence(), DATA["cal"].to_numpy()
    assert table["leverage"].sum() == pytest.approx(2)
    for row in (3, 20):
        nudge = 1e-3 * (np.arange(len(y)) == row)
        change = (fit.refit(y + nudge).fitted - fit.refit(y - nudge).fitted)[row] / 2e-3
        assert table["generalized_leverage"][row] == pytest.approx(change, rel=2e-3)
    losses, start = [], fit.parameters["estimate"].to_dict()
    for row in DATA.index:
        rest = ml.fit(ml.NonlinearModel(CURVE, DATA.drop(row), start, fit.model.variance))
        losses.append(2 * (fit.loglik - fit.model.log_density(rest.values)))
    assert np.corrcoef(losses, table["displacement"])[0, 1] > 0.95
    assert np.median(table["displacement"] / losses) == pytest.approx(1, abs=0.2)


def test_cooks_distance_in_a_linear_model():
    fit = ml.fit(ml.NonlinearModel("cal ~ a + b * time", DATA, {"a": 0, "b": 0}), "reml")
    line = np.polyval(np.polyfit(DATA["time"][1:], DATA["cal"][1:], 1), DATA["time"])
    exact = ((line - fit.fitted) ** 2).sum() / (2 * fit.sigma**2)
    assert fit.influence()["cook"][0] == pytest.approx(exact, rel=1e-4)


def test_contours_lie_where_the_likelihood_has_fallen():
    fit = ml.fit(ml.NonlinearModel(CURVE, DATA, START))
    figure = fit.plot_profiles(["b0", "b1"])
    b0, b1 = figure.axes[2].collections[0].get_paths()[1].vertices.T[:, :, None]
    squares = (
        (DATA["cal"].to_numpy() - b0 * (1 - np.exp(-b1 * DATA["time"].to_numpy()))) ** 2
    ).mean(axis=1)
    assert len(DATA) * np.log(squares / fit.sigma**2) == pytest.approx(
        stats.chi2(2).ppf(0.95), rel=0.05
    )
    assert len(fit.plot_influence().axes) == 4


def test_new_rows_keep_the_training_centre_and_labels():
    data = DATA.assign(group=np.resize(["a", "b"], len(DATA)), time=DATA["time"] - 0.45)
    formula = "cal ~ (a + d * (group == 'b')) * plogis(exp(b) * (time - mean(time)))"
    fit = ml.fit(
        ml.NonlinearModel(
            formula, data, {"a": 4, "d": 0, "b": -1, "g": 1}, "sigma^2 * (1 + time^g)"
        )
    )
    assert fit.predict(data.iloc[[4, 20]])["estimate"].to_dict() == pytest.approx(
        fit.fitted[[4, 20]].to_dict()
    )


def test_a_variance_without_a_scale_is_noted():
    fit = ml.fit(ml.NonlinearModel(CURVE, DATA, START, "1 + time"))
    assert "multiply it by sigma^2" in repr(fit)
    assert not ml.fit(calcium()).notes


@pytest.mark.parametrize(
    ("formula", "start", "variance", "message"),
    [
        (CURVE, {"b0": 4}, "sigma^2", "give each parameter a start"),
        (CURVE, START | {"c": 1}, "sigma^2", "neither the mean nor the variance"),
        (CURVE, START | {"time": 1}, "sigma^2", "both a parameter and a column"),
        (CURVE, START | {"b1": "a"}, "sigma^2", "one finite number"),
        (CURVE, START, "sigma^2 * (time - 1)", "variance is -0.55 in row 1"),
        (CURVE, START, "sigma^2 * cal", "use its mean, mu"),
        ("cal ~ log(b0 - time)", {"b0": 4}, "sigma^2", "mean is -inf in row 10"),
        ("cal ~ __import__('os') * b0", {"b0": 4}, "sigma^2", "function"),
        ("b0 * time", {"b0": 4}, "sigma^2", "Write the formula"),
        ("I(2 * time) ~ b0 * time", {"b0": 4}, "sigma^2", "shrinks to zero"),
    ],
)
def test_refusals(formula, start, variance, message):
    with pytest.raises(ml.InputError, match=message):
        ml.fit(ml.NonlinearModel(formula, DATA, start, variance))


def test_the_command_line(capsys):
    starts = [word for text in ("b0=4", "b1=0.1,0,inf", "g=1") for word in ("--start", text)]
    command = ["fit", "calcium", CURVE, *starts, "--variance", "sigma^2 * (1 + time^g)"]
    assert main([*command, "--higher-order", "all", "--influence", "--json"]) == 0
    shown, profile = json.loads(capsys.readouterr().out), ml.fit(calcium()).profile("b1")
    row = shown["higher_order"]["b1"]["table"]["rstar"]
    assert (row["lower"], row["upper"]) == pytest.approx(profile.interval(0.95, "rstar"), rel=1e-5)
    assert len(shown["influence"]) == len(DATA)
    assert main([*command, "--family", "poisson"]) != 0


def test_parameters_that_only_enter_as_a_product_get_no_errors():
    model = ml.NonlinearModel("cal ~ a * b * time", DATA, {"a": 1, "b": 1})
    with pytest.warns(ml.ReliabilityWarning, match="cannot tell some parameters apart"):
        fit = ml.fit(model)
    assert fit.se.isna().all()
    with pytest.warns(ml.ReliabilityWarning, match="cannot tell some parameters apart") as caught:
        fit.refit(y=2 * DATA["cal"])
    assert caught[0].filename == __file__
    with pytest.raises(ml.InputError, match="cannot tell"):
        ml.fit(model, "reml")


def test_posterior_and_evidence_of_a_linear_mean():
    def log_prior(b):
        return -0.5 * (b * b + np.log(2 * np.pi))

    model = ml.NonlinearModel("cal ~ b * sqrt(time)", DATA, {"b": 1}, "0.5", log_prior=log_prior)
    x, y = np.sqrt(DATA["time"].to_numpy()), DATA["cal"].to_numpy()
    truth = stats.multivariate_normal(cov=0.5 * np.eye(len(x)) + np.outer(x, x)).logpdf(y)
    result = ml.evidence(model, seed=1)
    assert result.log_evidence == pytest.approx(truth, abs=4 * result.mcse + 1e-6)
    draws = ml.sample(model, seed=1).posterior["b"]
    assert float(draws.mean()) == pytest.approx(x @ y / (x @ x + 0.5), abs=0.1 * float(draws.std()))


def least_squares(curve, start, x, y):
    estimates = optimize.curve_fit(curve, x, y, start, xtol=1e-13, ftol=1e-13)[0]
    return estimates, ((y - curve(x, *estimates)) ** 2).sum()


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize(
    ("mean", "curve", "truth"),
    [
        (
            "a / (1 + exp((b - x) / c))",
            lambda x, a, b, c: a / (1 + np.exp((b - x) / c)),
            (90, 2005, 3),
        ),
        (
            "a + b * exp(c * (1990 - x))",
            lambda x, a, b, c: a + b * np.exp(c * (1990 - x)),
            (1e6, 50, 0.2),
        ),
    ],
)
def test_a_start_on_a_plateau_still_reaches_the_maximum(mean, curve, truth, start):
    x = np.linspace(1990, 2020, 25)
    y = curve(x, *truth) + np.random.default_rng(1).normal(size=25)
    fit = ml.fit(ml.NonlinearModel(f"y ~ {mean}", {"x": x, "y": y}, dict.fromkeys("abc", start)))
    assert fit.coef.to_numpy() == pytest.approx(least_squares(curve, truth, x, y)[0], rel=1e-4)


@pytest.mark.parametrize("half", [-3.0, -10.0])
def test_a_start_between_two_poles_does_not_stay_there(half):
    x = np.linspace(0.5, 20, 25)
    y = 20 * x / (3 + x) + np.random.default_rng(1).normal(0, 0.5, 25)
    fit = ml.fit(ml.NonlinearModel("y ~ a * x / (b + x)", {"x": x, "y": y}, {"a": 1, "b": half}))
    best, _ = least_squares(lambda x, a, b: a * x / (b + x), (20, 3), x, y)
    assert fit.coef.to_numpy() == pytest.approx(best, rel=1e-5)


def test_anova_finds_the_nesting_of_curves_under_other_names():
    def fitted(mean, **start):
        return ml.fit(ml.NonlinearModel(f"cal ~ {mean}", DATA, start))

    small, x, y = ml.fit(ml.NonlinearModel(CURVE, DATA, START), "reml"), DATA["time"], DATA["cal"]
    _, before = least_squares(lambda x, a, b: a * (1 - np.exp(-b * x)), (4, 0.2), x, y)
    _, after = least_squares(lambda x, a, b, k: a * (1 - np.exp(-b * x**k)), (4, 0.2, 1), x, y)
    chance, weibull = stats.chi2.sf(27 * np.log(before / after), 1), "u * (1 - exp(-(time / v)^k))"
    assert ml.anova(small, fitted(weibull, u=4, v=5, k=1.2)).p_value == pytest.approx(chance, 1e-4)
    bounded = fitted(weibull, u=4, v=5, k=ml.Parameter(lower=1, start=1.2))
    assert ml.anova(small, bounded).p_value == pytest.approx(chance / 2, 1e-4)
    assert np.isnan(ml.anova(small, fitted("a + b * time + c * time^2", a=0, b=0, c=0)).p_value)
    with pytest.raises(ml.InputError, match="linear model as a NonlinearModel"):
        ml.anova(small, ml.fit(ml.Model("cal ~ time", DATA)))
    with pytest.raises(ml.InputError, match="differ in their rows"):
        ml.anova(small, ml.fit(ml.NonlinearModel(CURVE, DATA[1:], START)))


def test_new_rows_need_only_the_columns_and_levels_that_are_used():
    data = DATA.assign(w=np.arange(1, 28), g=list("abb") * 9)
    model = ml.NonlinearModel("cal ~ a + d * (g == 'b')", data, {"a": 0, "d": 0}, "sigma^2 / w")
    fit, own = ml.fit(model), data[data["g"] == "b"]
    found = fit.predict({"g": ["b"]})["estimate"]
    assert found[0] == pytest.approx(np.average(own["cal"], weights=own["w"]))
    with pytest.raises(ml.InputError, match="column 'w'"):
        fit.predict({"g": ["b"]}, interval="prediction")
    with pytest.raises(ml.InputError, match="level of g 'B'"):
        fit.predict({"g": ["B"]})
