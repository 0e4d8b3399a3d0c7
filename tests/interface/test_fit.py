"""What users see of a fit: its summary, comparisons, profiles and the command line."""

import dataclasses
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import marglik as ml
from marglik.interface.cli import main
from tests.mixed import COUNTS, DATA, REFERENCES, case_fit, case_model, pairs, table

SLOPES = "reaction ~ days + (days | subject)"


def sleep(right, method=None, **options):
    return ml.fit(ml.Model(f"reaction ~ {right}", table("sleepstudy"), **options), method)


def test_summary_reads_like_lme4():
    fit = sleep("days + (days | subject)")
    lines = [line.split() for line in repr(fit).splitlines()]
    assert ["Fit", "by", "REML"] in lines
    assert ["days", "35.072", "5.9221", "0.07"] in lines
    assert ["days", "10.467", "1.5458", "17.0", "6.771", "3.26e-06"] in lines
    assert "<td>1743.63</td>" in fit._repr_html_()
    assert (fit.aic, fit.bic) == pytest.approx((1755.628, 1774.786), abs=1e-3)


def test_a_fit_is_frozen_and_pickles():
    fit = case_fit("cbpp_agq25")
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.coef = None
    copy = pickle.loads(pickle.dumps(fit))
    assert copy.confint().to_numpy() == pytest.approx(fit.confint().to_numpy())


def test_variances_that_cannot_be_told_apart_are_noted():
    data = table("sleepstudy").assign(twin=lambda d: -d["subject"])
    fit = ml.fit(ml.Model("reaction ~ days + (1 | subject) + (1 | twin)", data))
    single = sleep("days + (1 | subject)")
    assert "cannot tell" in repr(fit)
    assert list(fit.parameters["se"].isna()) == [False, False, True, True, False]
    assert "cannot tell" not in repr(single)
    assert fit.coef_table.to_numpy() == pytest.approx(single.coef_table.to_numpy(), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("cbpp_laplace", {"method": "mle"}, "Did you mean 'ml'"),
        ("cbpp_laplace", {"integration": 0}, "number of nodes"),
        ("cbpp_laplace", {"integration": 2.5}, "number of nodes"),
        ("cbpp_laplace", {"integration": 10**6}, "too large"),
        ("cbpp_laplace", {"coef_from": "mode"}, "coef_from"),
        ("dyestuff_reml", {"overdispersion": "quasi"}, "of its own"),
        ("binary_pairs_agq25", {"overdispersion": "observation"}, "single trials"),
        ("cbpp_observation_effect", {"overdispersion": "observation"}, "already"),
    ],
)
def test_bad_options(name, options, message):
    with pytest.raises(ml.InputError, match=message):
        ml.fit(case_model(name), **options)


def test_crossed_effects_refuse_quadrature_and_sizes_past_the_limits():
    rng = np.random.default_rng(0)
    data = {name: rng.integers(30_000, size=300_000) for name in "ab"}
    data["y"] = rng.poisson(2, 300_000)
    small = pd.DataFrame(data)[:20_000] % 50
    with pytest.raises(ml.InputError, match="these are crossed"):
        ml.fit(ml.Model("y ~ (1|a) + (1|b)", small, "poisson"), integration=9)
    with pytest.raises(ml.InputError, match="pairs of rows"):
        ml.fit(ml.Model("y ~ (1|a) + (1|b)", small, "poisson"), integration="laplace2")
    with pytest.raises(ml.InputError, match="crossed with one another"):
        ml.fit(ml.Model("y ~ (1|a) + (1|b)", data, "poisson"), solver="cholesky")


def test_fits_of_different_rows_are_not_compared():
    data = table("s03_missing")

    def fits(rows):
        return [ml.fit(ml.Model(f"y ~ {x} + (1|g)", rows), "ml") for x in "1ab"]

    null, a, b = fits(data)
    assert "Dropped 6 of 50 rows: a is missing in 6" in repr(a)
    for pair in ((null, a), (a, b)):
        with pytest.raises(ml.InputError, match="different rows"):
            ml.anova(*pair)
    test = ml.anova(a, fits(data.dropna(subset="a"))[0])
    assert list(test.table["loglik"]) == pytest.approx([-97.56764, -96.63361], abs=1e-4)
    assert (test.statistic, test.p_value) == pytest.approx((1.868, 0.172), abs=1e-3)
    rivals = ml.anova(*fits(data.dropna())[1:])
    assert list(rivals.table["loglik"]) == pytest.approx([-85.00133, -85.11889], abs=1e-4)
    assert np.isnan(rivals.p_value)


def test_different_responses_and_quasi_likelihoods_are_not_compared():
    logged = ml.fit(ml.Model("log(reaction) ~ days", table("sleepstudy")))
    with pytest.raises(ml.InputError, match="same response"):
        ml.anova(sleep("1"), logged)
    quasi = ml.fit(case_model("cbpp_laplace"), overdispersion="quasi")
    with pytest.raises(ml.InputError, match="no likelihood"):
        ml.anova(quasi, case_fit("cbpp_laplace"))


@pytest.mark.parametrize("fixed", ["1", "I(days / 7)"])
def test_reml_fits_with_different_fixed_effects_are_openly_refitted(fixed):
    test = ml.anova(sleep(f"{fixed} + (1 | subject)"), case_fit("sleepstudy_reml"))
    assert test.method == "ml"
    assert "Refitted by ML" in repr(test)
    assert test.table["loglik"].iloc[-1] == pytest.approx(-875.96967223)


@pytest.mark.parametrize(
    ("smaller", "larger", "mixture"),
    [
        ("", "+ (1|subject)", (0, 1)),
        ("+ (1|subject)", "+ (days||subject)", (0, 1)),
        ("+ (1|subject)", "+ (days|subject)", (1, 2)),
        ("+ (days||subject)", "+ (days|subject)", (1, 1)),
        ("+ (1|subject)", "+ (0 + days|subject) + (1|days)", None),
    ],
)
def test_likelihood_ratios_know_the_boundary(smaller, larger, mixture):
    small, large = sleep(f"days {smaller}"), sleep(f"days {larger}")
    test, statistic = ml.anova(large, small), 2 * (large.loglik - small.loglik)
    expected = np.mean([df and stats.chi2.sf(statistic, df) for df in mixture or [np.nan]])
    assert test.method == "reml"
    assert test.p_value == pytest.approx(expected, rel=1e-9, abs=0, nan_ok=True)


def test_overdispersion_is_a_boundary_too():
    plain, wide = (ml.fit(ml.Model(COUNTS, table("cbpp"), f)) for f in ("binomial", "betabinomial"))
    test = ml.anova(plain, wide)
    assert test.p_value == pytest.approx(stats.chi2.sf(test.statistic, 1) / 2)


def test_fits_are_compared_under_one_integration_rule():
    data = pairs([68, 48, 16, 68])
    small = ml.fit(ml.Model("y ~ (1 | pair)", data, "binomial"), integration="laplace")
    test = ml.anova(small, ml.fit(ml.Model("y ~ x + (1 | pair)", data, "binomial")))
    assert "integration=" in test.notes[0]
    assert test.table["loglik"].iloc[0] == pytest.approx(ml.fit(small.model).loglik, abs=1e-3)


def test_profiles_of_a_normal_sample_have_closed_forms():
    y = table("dyestuff")["yield"].to_numpy()
    fit, n = ml.fit(ml.Model("y ~ 1", {"y": y})), len(y)
    cut = stats.chi2.ppf(0.9, 1)
    half = y.std() * np.expm1(cut / n) ** 0.5
    assert fit.profile("(Intercept)").interval(0.9) == pytest.approx(
        y.mean() + np.array([-half, half])
    )
    ratios = [
        optimize.brentq(lambda r: n * (r**-2 - 1 + 2 * np.log(r)) - cut, *ends)
        for ends in ((0.1, 1), (1, 9))
    ]
    profile = fit.profile("sigma")
    assert profile.interval(0.9) == pytest.approx(y.std() * np.array(ratios), rel=1e-5)
    assert profile.pvalue(y.std() * ratios[1]) == pytest.approx(0.1, rel=1e-5)
    wald = y.std() * np.exp(np.array([-1, 1]) * (cut / (2 * n)) ** 0.5)
    assert profile.interval(0.9, "wald") == pytest.approx(wald, rel=1e-5)


def test_profile_tests_agree_with_refitting():
    full = case_fit("sleepstudy_ml")
    for name, smaller in (
        ("days", "(days | subject)"),
        ("sd subject days", "days + (1 | subject)"),
        ("corr subject (Intercept),days", "days + (days || subject)"),
    ):
        expected = ml.anova(sleep(smaller, "ml"), full).p_value
        assert full.profile(name).pvalue(0) == pytest.approx(expected, rel=1e-4)
    varying = sleep("days + (1 | subject)", "ml", dispersion="~ days")
    expected = ml.anova(sleep("days + (1 | subject)", "ml"), varying).p_value
    assert varying.profile("dispersion days").pvalue(0) == pytest.approx(expected, rel=1e-4)


def test_a_correlation_beside_a_variance_that_may_be_zero_is_unbounded():
    fit = ml.fit(ml.Model("distance ~ age * sex + (age | subject)", table("orthodont")))
    limits = fit.confint()
    assert limits.loc["sd subject age", "lower"] == 0
    assert list(limits.loc["corr subject (Intercept),age"]) == [-1, 1]


def test_profile_of_a_beta_effect_inverts_its_own_scale():
    model = ml.Model(f"{COUNTS} + (1|herd)", table("cbpp"), "binomial", random_distribution="beta")
    profile = ml.fit(model).profile("sd herd (Intercept)")
    assert [profile.pvalue(limit) for limit in profile.interval()] == pytest.approx(
        [0.05] * 2, abs=1e-4
    )


def test_profile_plot_and_refusals():
    import matplotlib

    matplotlib.use("agg")
    profile = case_fit("cbpp_laplace").profile("periodp2")
    heights = profile.plot().lines[0].get_ydata()
    assert [heights[0], heights[-1]] == pytest.approx([-stats.chi2.ppf(0.999, 1) / 2] * 2, abs=1e-3)
    assert "-1.6168" in repr(profile)
    for call in (
        lambda: profile.interval(95),
        lambda: profile.interval(pivot="t"),
        lambda: case_fit("cbpp_laplace").profile("sd herd"),
        lambda: case_fit("cbpp_laplace").profile("sd herd (Intercept)").pvalue(-1),
    ):
        with pytest.raises(ml.InputError):
            call()


def run(capsys, *arguments):
    assert main(["fit", *map(str, arguments)]) == 0
    output = capsys.readouterr().out
    return json.loads(output, parse_constant=pytest.fail) if "--json" in arguments else output


def test_command_gives_every_result_as_text_and_json(capsys):
    options = "--profile all --effects --sandwich marginal --sandwich h-likelihood --wald days"
    arguments = ["sleepstudy", SLOPES, *options.split(), "--null", "reaction ~ days + (1|subject)"]
    text, found = run(capsys, *arguments), run(capsys, *arguments, "--json")
    fit = case_fit("sleepstudy_reml")
    assert text.startswith(repr(fit))
    for number in ("14.381", "13.100", "42.837", "45.853"):
        assert number in text
    assert found["coef"] == pytest.approx(fit.coef.to_dict())
    assert found["random_sd"]["subject"] == pytest.approx(fit.random_sd["subject"].to_dict())
    assert found["profile"]["sigma"] == pytest.approx(
        {"lower": 22.89826, "upper": 28.858}, abs=1e-3
    )
    assert found["effects"]["subject"][0]["se"] == pytest.approx(13.10021, abs=1e-3)
    assert found["anova"]["statistic"] == pytest.approx(42.837, abs=1e-3)
    assert found["sandwich_se"]["days"]["marginal"] == pytest.approx(fit.se["days"], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("cbpp_agq25", "--integration 25"),
        ("cbpp_reml", "--method REML --coef-from marginal"),
        ("cbpp_betabinomial", ""),
        ("cbpp_probit", "--link probit"),
        ("orthodont_dispersion", "--dispersion ~sex"),
        ("sleepstudy_weights_offset", "--weights w --offset off"),
        ("epil_poisson_gamma", "--random-distribution gamma --null y~lbase"),
        ("epil_poisson_gamma", "--random-distribution subject=gamma --null y~(1|subject)"),
    ],
)
def test_command_options(capsys, name, options):
    case = REFERENCES["fits"][name]
    data = "cbpp" if case["data"] == "cbpp.csv" else DATA / case["data"]
    found = run(
        capsys, data, case["formula"], "--family", case["family"], *options.split(), "--json"
    )
    assert found["loglik"] == pytest.approx(case["expected"]["loglik"], abs=1e-5)


def test_command_overdispersion_separation_and_errors(capsys):
    quasi = run(
        capsys, "cbpp", COUNTS, "--family", "binomial", "--overdispersion", "quasi", "--json"
    )
    assert (quasi["loglik"], quasi["dispersion"]) == (None, pytest.approx(2.1902, abs=1e-4))
    separated = [DATA.parent / "s07_separation.csv", "y ~ treated", "--family", "binomial"]
    assert "treated is infinite" in run(capsys, *separated)
    assert run(capsys, *separated, "--json")["coef"]["treated"] is None
    assert main(["fit", "sleepstudy", "reaction ~ (1 | subjct)"]) == 2
    assert "Did you mean 'subject'?" in capsys.readouterr().err
