"""The pivots against a slow and obvious Skovgaard, exact answers, and their own invariances."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

import marglik as ml
from marglik.interface.cli import main
from marglik.likelihood.higher.regression import common_step
from marglik.models.families import find_family
from tests import densities
from tests.error_laws import LAWS
from tests.small.cases import profile_of

X = np.linspace(-1, 1.5, 14)
TRIALS = 6


def slopes(f, at, step=1e-4):
    return np.array([(f(at + s) - f(at - s)) / (2 * step) for s in step * np.eye(len(at))])


def distribution(family, link, eta, dispersion, trials):
    if family != "betabinomial":
        return densities.distribution(family, link, eta, dispersion, trials)
    return stats.betabinom(
        trials, dispersion * special.expit(eta), dispersion * special.expit(-eta)
    )


def simulated(family, link, seed=3, mean=0.4):
    law = distribution(family, link, mean + 0.6 * X, 1.5, trials=TRIALS)
    y = law.rvs(random_state=np.random.default_rng(seed)).astype(float)
    response = f"cbind(y, {TRIALS} - y)" if find_family(family, link).bounded else "y"
    return f"{response} ~ x", pd.DataFrame({"y": y, "x": X})


@pytest.mark.parametrize(
    ("family", "link", "mean"),
    [
        ("binomial", "probit", 0.4),
        ("binomial", "cloglog", 0.0),
        ("negative_binomial", "log", 1.5),
        ("negative_binomial", "log", 4.5),
        ("betabinomial", "logit", 0.4),
        ("gamma", "log", 0.4),
        ("gaussian", "identity", 0.4),
    ],
)
def test_rstar_is_skovgaards(family, link, mean):
    """SciPy's densities, differenced, with covariances summed over the whole sample space."""
    formula, data = simulated(family, link, mean=mean)
    spread = "~ x" if family == "gaussian" else None
    fit = ml.fit(ml.Model(formula, data, family, link, dispersion=spread), "ml")
    hat, y = np.array([*fit.coef[::-1], *fit.dispersion_coef]), data["y"].to_numpy()

    def law(theta):
        logs = np.polyval(theta[:1:-1], X) if len(theta) > 2 else 0.0
        return distribution(family, link, theta[1] + theta[0] * X, np.exp(logs), trials=TRIALS)

    def rows(theta, y):
        return (law(theta).logpdf if fit.model.family.continuous else law(theta).logpmf)(y)

    def information(theta):
        return -slopes(lambda at: slopes(lambda t: rows(t, y).sum(), at), theta)

    if fit.model.family.continuous:
        scores = np.linspace(-7, 7, 141)[:, None]
        nodes, chances = law(hat).ppf(stats.norm.cdf(scores)), 0.1 * stats.norm.pdf(scores)
    else:
        nodes = np.arange(law(hat).isf(1e-12).max() + 1)[:, None]
        chances = law(hat).pmf(nodes)
    score = slopes(lambda t: rows(t, nodes), hat)
    value = hat[0] - 1.8 * fit.se["x"]
    rest = optimize.minimize(
        lambda t: -rows(np.append(value, t), y).sum(), hat[1:], jac="3-point"
    ).x
    tilde = np.append(value, rest)
    cross = np.einsum("ajk,bjk->ab", score * chances, slopes(lambda t: rows(t, nodes), tilde))
    cross[:, 0] = (score * chances * (rows(hat, nodes) - rows(tilde, nodes))).sum(axis=(1, 2))
    expected, det = np.einsum("ajk,bjk->ab", score * chances, score), np.linalg.det
    q = (
        det(cross)
        / det(expected)
        * np.sqrt(det(information(hat)) / det(information(tilde)[1:, 1:]))
    )
    r = np.sqrt(2 * (rows(hat, y) - rows(tilde, y)).sum())
    profile = fit.profile("x")
    assert profile.statistic(value) == pytest.approx(r, abs=1e-6)
    # Large counts are summed over a thinned range.
    tolerance = 1e-3 if mean > 4 else 1e-4
    assert profile.statistic(value, "rstar") == pytest.approx(r + np.log(q / r) / r, abs=tolerance)


@pytest.mark.parametrize("family", LAWS)
def test_rstar_is_near_the_exact_conditional_answer(family):
    """The exact tail is the share of the likelihood, flat in (μ, log σ), beyond the limit."""
    y = 3 + 2 * find_family(family, None).errors((12,), np.random.default_rng(5))
    fit = ml.fit(ml.Model("y ~ 1", {"y": y}, family))
    mu = fit.coef.iloc[0] + fit.se.iloc[0] * np.linspace(-15, 15, 601)
    logs = np.log(fit.sigma) + np.linspace(-3, 3, 301)
    z = (y - mu[:, None, None]) / np.exp(logs)[:, None]
    with np.errstate(all="ignore"):
        mass = np.exp(LAWS[family](0, 1).logpdf(z).sum(axis=2) - len(y) * logs - fit.loglik)
    for name, grid, axis, scale in (("(Intercept)", mu, 1, np.array), ("sigma", logs, 0, np.log)):
        margin = mass.sum(axis=axis) / mass.sum()
        tails = {
            pivot: np.interp(
                scale(fit.profile(name).interval(0.9, pivot)), grid, margin.cumsum() - margin / 2
            )
            for pivot in ("r", "rstar")
        }
        errors = {pivot: np.abs(found - [0.05, 0.95]).sum() for pivot, found in tails.items()}
        assert errors["rstar"] < min(0.015, errors["r"] / 2)


@pytest.mark.parametrize("name", ["urine_urea", "t3_log_scale", "nuclear_pt"])
def test_smooth_through_the_estimate(name):
    profile = profile_of(name)[1]
    values = profile.estimate + profile.se * np.linspace(-0.3, 0.3, 61)
    assert np.abs(np.diff(profile.statistic(values, "rstar"), 3)).max() < 3e-6
    beside = profile.estimate + profile.se * np.array([-1e-6, -1e-9, 0, 1e-12, 1e-5])
    for pivot in ("rstar", "lugannani-rice"):
        assert np.ptp(profile.statistic(beside, pivot)) < 2e-5


@settings(max_examples=20)
@given(
    family=st.sampled_from(["poisson", "gamma", "gaussian", "logistic", "student_t(3)"]),
    seed=st.integers(0, 50),
    level=st.sampled_from([0.02, 0.5, 0.9, 0.999]),
    unit=st.sampled_from([1e-7, 1.0, 1e8]),
)
def test_limits_invert_the_tests_in_any_units(family, seed, level, unit):
    has_sigma = find_family(family, None).dispersion == "sigma"
    formula, data = simulated(
        *(("gaussian", "identity") if has_sigma else (family, "log")), seed, 1.5
    )
    profile = ml.fit(ml.Model(formula, data, family)).profile("x")
    moved = data.assign(x=(data["x"] + 1e4) / unit, y=data["y"] * (unit + 0.0) ** has_sigma)
    other = ml.fit(ml.Model(formula, moved, family)).profile("x")
    for pivot in ("r", "rstar", "modified-wald"):
        limits = np.array(profile.interval(level, pivot))
        assert [profile.pvalue(limit, pivot) for limit in limits] == pytest.approx(
            [1 - level] * 2, rel=1e-4
        )
        rescaled = np.array(other.interval(level, pivot)) / unit ** (1 + has_sigma)
        assert rescaled == pytest.approx(limits, abs=1e-4 * profile.se)


@pytest.mark.parametrize("family", ["binomial", "negative_binomial", "student_t(3)"])
def test_a_weight_counts_a_row_that_many_times(family):
    formula, data = simulated(
        *(("binomial", "logit") if family == "binomial" else ("negative_binomial", "log")), mean=1.5
    )
    data["w"] = np.resize([1, 2, 1], len(data))
    weighted = ml.fit(ml.Model(formula, data, family, weights="w")).profile("x").table()
    repeated = ml.fit(ml.Model(formula, data.loc[data.index.repeat(data["w"])], family))
    pd.testing.assert_frame_equal(weighted, repeated.profile("x").table(), rtol=1e-4)


def test_weighted_least_squares_has_students_intervals():
    formula, data = simulated("gaussian", "identity")
    fit = ml.fit(ml.Model(formula, data, weights=np.linspace(0.1, 5, len(X))))
    exact = stats.t(len(X) - 2, fit.coef["x"], fit.se["x"]).interval(0.95)
    for pivot in ("rstar", "rstar-frw"):
        assert fit.profile("x").interval(0.95, pivot) == pytest.approx(
            exact, abs=0.02 * fit.se["x"]
        )


@pytest.mark.parametrize("codes", [(1, 0), (1, -1), (2.75, 2.5)])
def test_the_correction_tracks_fishers_test_however_the_groups_are_coded(codes):
    data = {"y": [14, 5], "x": codes}
    profile = ml.fit(ml.Model("cbind(y, 20 - y) ~ x", data, "binomial")).profile("x")
    for side in ("less", "greater"):
        exact = stats.fisher_exact([[14, 6], [5, 15]], side).pvalue
        for pivot in ("rstar", "lugannani-rice"):
            found = profile.pvalue(0, pivot, continuity=True, alternative=side)
            assert min(found, 1 - found) == pytest.approx(min(exact, 1 - exact), rel=0.05)
    assert profile.pvalue(0, "rstar", alternative="greater") < 0.6 * exact
    assert profile.pvalue(profile.estimate, "rstar", continuity=True) == 1


def test_a_lattices_step():
    assert common_step(np.array([0, 0.3, 0.5, 1.2])) == pytest.approx(0.1)
    assert common_step(np.array([0, 1, np.pi, np.e])) == 0


def test_separation_gives_one_side_and_leaves_the_other_coefficients():
    formula, data = simulated("binomial", "logit")
    perfect = pd.DataFrame({"y": [TRIALS] * 2, "x": [0.2, -0.5], "z": 1.0})
    with pytest.warns(ml.ReliabilityWarning, match="Separation"):
        fit = ml.fit(
            ml.Model(f"{formula} + z", pd.concat([data.assign(z=0.0), perfect]), "binomial")
        )
    with pytest.warns(ml.ReliabilityWarning, match="separated.*one side only"):
        lower, upper = fit.profile("z").interval(0.95, "rstar")
    assert upper == np.inf
    assert fit.profile("z").pvalue(lower) == pytest.approx(0.05, rel=1e-3)
    assert "r* is undefined: the data are separated" in repr(fit.profile("z"))
    without = ml.fit(ml.Model(formula, data, "binomial")).profile("x")
    pd.testing.assert_frame_equal(fit.profile("x").table(), without.table(), rtol=1e-5)


def test_r_stands_in_where_the_shape_is_infinite():
    data = {"y": [3, 4, 3, 5, 4, 6, 5, 6], "x": np.arange(8)}
    profile = ml.fit(ml.Model("y ~ x", data, "negative_binomial")).profile("x")
    with pytest.warns(ml.ReliabilityWarning, match="shape is in effect infinite"):
        assert profile.pvalue(0, "rstar") == profile.pvalue(0)


def test_refusals():
    formula, data = simulated("binomial", "probit")
    probit = ml.fit(ml.Model(formula, data, "binomial", "probit")).profile("x")
    quasi = ml.fit(ml.Model(formula, data, "binomial"), overdispersion="quasi").profile("x")
    mixed = ml.fit(ml.Model("y ~ x + (1 | g)", data.assign(g=np.arange(14) % 4))).profile("x")
    for call, message in (
        (lambda: probit.interval(pivot="rstar", continuity=True), "lattice"),
        (lambda: probit.interval(continuity=True), "is for pivot='rstar'"),
        (lambda: probit.interval(pivot="rstar-frw"), "needs errors with a scale"),
        (lambda: probit.interval(pivot="r*"), "rstar"),
        (lambda: probit.pvalue(alternative="above"), "greater"),
        (lambda: probit.significance("none"), "a number"),
        (lambda: quasi.pvalue(0, "rstar"), "quasi-likelihood"),
        (lambda: mixed.pvalue(0, "rstar"), "without random effects"),
        (lambda: mixed.diagnostics, "without random effects"),
    ):
        with pytest.raises(ml.InputError, match=message):
            call()


def test_the_plots_show_the_pivots():
    profile = profile_of("two_by_two")[1]
    likelihood, pivots, significance, adjustments = profile.plot(kind="all").axes
    lines = {line.get_label(): line.get_data() for line in significance.lines}
    assert lines["r*"][1] == pytest.approx(profile.significance(lines["r*"][0], "rstar"))
    assert [len(ax.get_legend().texts) for ax in (likelihood, pivots, adjustments)] == [2, 5, 2]


def test_the_command_line(capsys, tmp_path):
    formula, profile = "r ~ gravity + ph + osmo + cond + calc + urea", profile_of("urine_urea")[1]
    command = ["fit", "urine", formula, "--family", "binomial", "--higher-order", "urea"]
    more = ["--profile", "urea", "--pivot", "rstar", "--continuity", "--at", "-0.01", "--json"]
    assert main([*command, *more, "--plot", str(tmp_path / "urea.png")]) == 0
    shown = json.loads(capsys.readouterr().out)
    row = shown["higher_order"]["urea"]["table"]["rstar, corrected"]
    assert row["p_value"] == pytest.approx(profile.pvalue(-0.01, "rstar", continuity=True))
    assert shown["profile"]["urea"]["upper"] == pytest.approx(row["upper"], rel=1e-4)
    assert (tmp_path / "urea.png").stat().st_size > 10_000
    assert main(command) == 0
    assert repr(profile) in capsys.readouterr().out
    assert main([*command[:5], "--at", "1"]) != 0
    assert main(["fit", "sleepstudy", "reaction ~ (1 | subject)", "--higher-order", "sigma"]) != 0
    assert "without random effects" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:Separation")
@pytest.mark.parametrize("table", [[[0, 9], [5, 4]], [[5, 4], [0, 9]], [[6, 0], [0, 7]]])
def test_the_correction_follows_fishers_test_under_separation(table):
    hits, misses = np.transpose(table)
    model = ml.Model("cbind(a, b) ~ x", {"a": hits, "b": misses, "x": [1, 0]}, "binomial")
    profile = ml.fit(model).profile("x")
    exact = stats.contingency.odds_ratio(table).confidence_interval()
    assert np.exp(profile.interval(0.95, "rstar", continuity=True)) == pytest.approx(exact, rel=0.1)
    for side in ("less", "greater"):
        found = profile.pvalue(0, "rstar", continuity=True, alternative=side)
        assert found == pytest.approx(stats.fisher_exact(table, side).pvalue, rel=0.15)


@pytest.mark.filterwarnings("ignore:Separation")
def test_the_correction_beside_another_empty_level():
    model = ml.Model("y ~ f", {"y": [3, 0, 0], "f": list("abc")}, "poisson")
    exact = special.logit(stats.binomtest(0, 3).proportion_ci())
    found = ml.fit(model).profile("fb").interval(0.95, "rstar", continuity=True)
    assert found == pytest.approx(exact, abs=0.05)


@pytest.mark.filterwarnings("ignore:In the profile")
def test_a_limit_beyond_a_gap_in_rstar_is_found():
    rng = np.random.default_rng(6)
    x, z = rng.normal(size=(2, 12))
    rng.integers(1, 4, 12), rng.normal(size=12)
    data = {"x": x, "z": z, "y": 1 + x + rng.standard_t(4, 12)}
    profile = ml.fit(ml.Model("y ~ x + z", data, "cauchy")).profile("x")
    upper = profile.interval(0.95, "rstar")[1]
    assert np.isnan(profile.statistic(1.8, "rstar"))
    assert upper > 1.8
    assert profile.significance(upper, "rstar") == pytest.approx(0.025, rel=1e-3)


def test_anova_tests_a_held_dispersion_only_against_its_own_value():
    data = {"x": X, "y": np.round(3 + X + 2 * np.sin(7 * X))}

    def p_value(small, large):
        pairs = ("y ~ 1", *small), ("y ~ x", *large)
        return ml.anova(*(ml.fit(ml.Model(f, data, e, dispersion=s)) for f, e, s in pairs)).p_value

    gain = np.var(data["y"]) * len(X) * np.corrcoef(X, data["y"])[0, 1] ** 2
    assert p_value(("gaussian", 2), ("gaussian", 2)) == pytest.approx(stats.chi2.sf(gain / 4, 1))
    assert np.isnan(p_value(("gaussian", 1), ("gaussian", 2)))
    assert np.isnan(p_value(("poisson", None), ("negative_binomial", 2)))
