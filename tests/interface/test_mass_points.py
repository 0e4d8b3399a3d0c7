"""Nonparametric maximum likelihood, against flexmix and likelihoods written with SciPy."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

import marglik as ml
from marglik.interface.cli import main
from tests.support import DATA, table

FLEXMIX = json.loads((DATA / "mass_points.json").read_text())
HERDS = "cbind(incidence, size - incidence) ~ period + (1 | herd)"
DENSITIES = {
    "gaussian": lambda y, eta, log: stats.norm.logpdf(y, eta, np.exp(log)),
    "poisson": lambda y, eta, log: stats.poisson.logpmf(y, np.exp(eta)),
    "gamma": lambda y, eta, log: stats.gamma.logpdf(y, np.exp(log), scale=np.exp(eta - log)),
}


def fitted(formula, data, family="gaussian", law="mass_points", **options):
    return ml.fit(ml.Model(formula, data, family, random_distribution=law, **options))


def simulated(family, groups=40, seed=1):
    rng = np.random.default_rng(seed)
    g = np.repeat(np.arange(groups), rng.integers(1, 6, groups))
    x = rng.normal(size=len(g))
    eta = 1 + 0.5 * x + rng.choice([-0.6, 1.4], groups, p=[0.7, 0.3])[g]
    y = {"gaussian": rng.normal(eta, 0.5), "poisson": rng.poisson(np.exp(eta))}
    return pd.DataFrame({"g": g, "x": x, "y": y.get(family, rng.gamma(4, np.exp(eta) / 4))})


def by_group(data, family, fixed, points, log=0.0):
    """Each group's log likelihood at each point."""
    terms = DENSITIES[family](data["y"].values[:, None], fixed.values[:, None] + points, log)
    return np.add.reduceat(terms, np.flatnonzero(np.diff(data["g"], prepend=-1)))


@pytest.mark.parametrize(
    ("name", "formula", "family"),
    [("cbpp", HERDS, "binomial"), ("epil", "y ~ lbase + trt + v4 + (1 | subject)", "poisson")],
)
def test_flexmix_finds_the_same_maximum(name, formula, family):
    shares = FLEXMIX[name]["probability"]
    fit = fitted(formula, table(name), family, f"mass_points({len(shares)})")
    assert fit.loglik == pytest.approx(FLEXMIX[name]["loglik"], abs=1e-5)
    assert sorted(fit.mass_points["probability"]) == pytest.approx(shares, abs=1e-4)


@pytest.mark.parametrize("family", DENSITIES)
def test_estimates_and_errors_are_those_of_a_likelihood_written_out(family):
    data = simulated(family)
    fit, size = fitted("y ~ x + (1 | g)", data, family, "mass_points(2)"), 4 + (family != "poisson")

    def loss(p):
        points = np.array([p[2], -p[2] * p[3] / (1 - p[3])])
        logs = by_group(data, family, p[0] + p[1] * data["x"], points, p[-1])
        return -special.logsumexp(logs, axis=1, b=[p[3], 1 - p[3]]).sum()

    first = fit.mass_points.iloc[0]
    ours = np.array([*fit.coef, *first.iloc[:2], np.log(fit.dispersion)])[:size]
    assert -loss(ours) == pytest.approx(fit.loglik, abs=1e-8)
    assert optimize.minimize(loss, ours, method="Nelder-Mead").fun > -fit.loglik - 1e-7
    steps = 1e-4 * np.eye(size)
    bends = [
        [sum(a * b * loss(ours + a * s + b * t) for a in (1, -1) for b in (1, -1)) for s in steps]
        for t in steps
    ]
    errors = np.sqrt(np.diag(np.linalg.inv(np.array(bends) / 4e-8)))
    assert [*fit.se, *first.iloc[2:]] == pytest.approx(errors[:4], rel=1e-3)


@pytest.mark.parametrize("seed", range(2))
def test_no_other_distribution_fits_better(seed):
    """Lindsay's (1983) condition bounds what any further mass could gain."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"g": range(150), "y": rng.poisson(np.exp(rng.normal(1.5, 1, 150)))})
    fit, level = fitted("y ~ (1 | g)", data, "poisson"), 0.0 * data["y"]
    points = (fit.coef.item() + fit.mass_points["(Intercept)"].values).clip(-50)
    own = np.exp(by_group(data, "poisson", level, points)) @ fit.mass_points["probability"].values
    assert np.log(own).sum() == pytest.approx(fit.loglik, abs=1e-5)
    others = np.exp(by_group(data, "poisson", level, np.linspace(-8, 6, 1401)))
    assert (others / own[:, None]).mean(axis=0).max() < 1.02


@settings(max_examples=5, derandomize=True, deadline=None)
@given(st.floats(-6, 6), st.floats(-6, 6), st.floats(-1e3, 1e3))
def test_units_do_not_matter(log_y, log_x, origin):
    data, formula = simulated("gaussian", 20), "y ~ x + (x | g)"
    moved = data.assign(y=10**log_y * (data["y"] + origin), x=10**log_x * (data["x"] + origin))
    first, second = (fitted(formula, each, law="mass_points(2)") for each in (data, moved))
    assert second.loglik + len(data) * np.log(10**log_y) == pytest.approx(first.loglik, abs=1e-5)
    assert second.se["x"] * 10 ** (log_x - log_y) == pytest.approx(first.se["x"], rel=1e-3)


def test_intervals_cover():
    fits = [
        fitted("y ~ x + (1 | g)", simulated("poisson", 60, seed), "poisson", "mass_points(2)")
        for seed in range(60)
    ]
    scores = np.array([(fit.coef - [1, 0.5]) / fit.se for fit in fits])
    assert ((np.abs(scores) < 1.96).mean(axis=0) > 0.86).all()
    assert np.allclose(scores.std(axis=0), 1, atol=0.25)


def test_a_chosen_number_of_points_allows_for_continuous_effects():
    """The curvature alone covers a group-level slope about half of the time."""
    g, hits = np.arange(120) // 4, []
    for rng in map(np.random.default_rng, range(12)):
        x = rng.normal(size=30)
        y = rng.poisson(np.exp(2 + 0.5 * x + rng.normal(size=30))[g])
        fit = fitted("y ~ x + (1 | g)", {"y": y, "x": x[g], "g": g}, "poisson", "mass_points(bic)")
        hits.append(abs(fit.coef["x"] - 0.5) < 1.96 * fit.se["x"])
    assert sum(hits) >= 10
    assert "widened" in str(fit)


def test_the_number_of_points():
    data = simulated("gaussian", 200)
    assert len(fitted("y ~ x + (1 | g)", data, law="mass-points(bic)").mass_points) == 2
    fit = fitted(HERDS, table("cbpp"), "binomial", "mass_points(6)")
    assert len(fit.mass_points) == 2
    assert "greatest with 2" in str(fit)


def test_predictions_and_simulations_follow_the_mixture():
    data = simulated("poisson")
    fit = fitted("y ~ x + (1 | g)", data, "poisson", "mass_points(2)")
    new = {"x": [1.0, 1.0], "g": [3, 999]}
    means = np.exp(fit.coef.sum() + fit.mass_points["(Intercept)"].values)
    chances = np.array([fit.memberships.loc[3], fit.mass_points["probability"]])
    found = fit.predict(new, new_groups=True, interval="prediction", uncertainty="random")
    assert found["estimate"].values == pytest.approx(chances @ means)
    below = chances @ stats.poisson.cdf(np.arange(200), means[:, None])
    assert found["upper"].tolist() == (below < 0.975).sum(axis=1).tolist()
    assert found["lower"].tolist() == (below < 0.025).sum(axis=1).tolist()
    assert fit.predict(new, "marginal")["estimate"].values == pytest.approx(chances[1] @ means)
    draws = fit.simulate(20_000, True, data=new, new_groups=True, seed=1)
    assert (np.abs(draws.mean(axis=0) - chances @ means) < 4 * found["se"] / 20_000**0.5).all()
    assert draws.std(axis=0) == pytest.approx(found["se"].values, rel=0.03)


def test_groups_without_an_event_get_a_point_at_infinity():
    counts = np.append(np.zeros(60), np.random.default_rng(1).poisson(6, 90))
    fit = fitted(
        "y ~ (1 | g)", {"y": counts, "g": np.arange(150) // 3}, "poisson", "mass_points(2)"
    )
    assert fit.mass_points.iloc[0, :2].tolist() == [-np.inf, pytest.approx(0.4, abs=1e-6)]
    assert fit.coef.item() == pytest.approx(np.log(counts[60:].mean()))
    assert fit.se.item() == pytest.approx(counts.sum() ** -0.5, rel=1e-4)
    assert fit.predict({"g": [0]}, "marginal")["estimate"].item() == pytest.approx(counts.mean())


def test_binary_pairs_leave_the_intercept_open():
    fit = fitted("y ~ x + (1 | pair)", table("binary_pairs_sim"), "binomial", "mass_points(2)")
    pairs = table("binary_pairs_sim").pivot(index="pair", columns="x", values="y")
    up, down = ((pairs[1] - pairs[0]) == 1).sum(), ((pairs[1] - pairs[0]) == -1).sum()
    # Lindsay, Clogg and Grego (1991): the slope is then that of the conditional likelihood.
    assert fit.coef["x"] == pytest.approx(np.log(up / down), abs=1e-4)
    assert fit.se["x"] == pytest.approx((1 / up + 1 / down) ** 0.5, rel=1e-3)
    assert np.isnan(fit.se["(Intercept)"])


def test_the_command_line(capsys):
    common = ["cbpp", HERDS, "--family", "binomial", "--random-distribution", "mass-points"]
    assert main(["fit", *common, "--effects", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["loglik"] == pytest.approx(FLEXMIX["cbpp"]["loglik"])
    assert main(["predict", *common, "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["predictions"]) == 56
    assert main(["sample", *common]) == 2
    assert "cannot be sampled" in capsys.readouterr().err


def test_refusals():
    data = simulated("gamma").assign(h=lambda d: d.index % 3, row=lambda d: d.index)
    model = ml.Model("y ~ x + (1 | g)", data, random_distribution="mass_points")
    for call, message in [
        (lambda: ml.bayes_factor(model, "x = 0"), "cannot be sampled"),
        (lambda: ml.fit(model, "reml"), "exact maximum likelihood"),
        (lambda: fitted("y ~ (1 | g) + (1 | h)", data), "single random term"),
        (lambda: fitted("y ~ (1 | row)", data, "gamma"), "no maximum"),
        (lambda: fitted("y ~ (1 | g)", data, law="mass_points(0)"), "Write"),
    ]:
        with pytest.raises(ml.InputError, match=message):
            call()


def test_a_refit_warns_as_a_fit_does():
    rows = np.arange(60)
    data = {"y": rows % 7 < 3, "x": rows % 5 - 1.5, "g": rows // 10}
    model = ml.Model("y ~ x + (1 | g)", data, "binomial", random_distribution="mass_points(1)")
    fit = ml.fit(model)
    with pytest.warns(ml.ReliabilityWarning, match="separate"):
        fit.refit(1.0 * (data["x"] > 0))
