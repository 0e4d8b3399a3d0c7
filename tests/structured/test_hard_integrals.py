"""Fits at which Laplace's method is biased, a rule runs out of nodes, or a parameter runs off."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import marglik as ml
from marglik.errors import ReliabilityWarning
from marglik.likelihood import level_search
from marglik.likelihood.levels import LevelQuadrature

GRID = np.linspace(-8, 8, 401)
LOG_MASS = stats.norm.logpdf(GRID) + np.log(GRID[1] - GRID[0])


def pairs(count=300, sd=2.0):
    rng = np.random.default_rng(3)
    data = pd.DataFrame({"g": np.arange(2 * count) // 2, "x": rng.normal(size=2 * count)})
    data["y"] = data.x + rng.normal(0, sd, count)[data.g] + rng.logistic(0, 0.6, 2 * count)
    return data.assign(z=data.g % 2, hit=(data.y > 0).astype(int))


def integrated(rows, log_mass=LOG_MASS):
    """The log likelihood of pairs, from each row's log density on the grid."""
    return special.logsumexp(rows[::2] + rows[1::2] + log_mass, axis=1).sum()


def predictor(fit, data):
    return (fit.coef.iloc[0] + fit.coef.iloc[1] * data.x).to_numpy()[:, None]


def test_heavy_censoring_in_pairs_gets_the_exact_likelihood(tmp_path):
    data = pairs(sd=4.0)
    fit = ml.fit(ml.Model("y ~ x + (1 | g)", data, censored=(2.5, None)))
    eta, y = predictor(fit, data) + fit.random_sd["g"].iloc[0] * GRID, data[["y"]].to_numpy()
    law = stats.norm(eta, fit.sigma)
    exact = integrated(np.where(y <= 2.5, law.logcdf(2.5), law.logpdf(y)))
    assert fit.loglik == pytest.approx(exact, abs=2e-3)
    assert fit.residuals().isna().equals(data.y <= 2.5)
    ml.save(fit, tmp_path / "fit.nc")
    assert str(ml.load(tmp_path / "fit.nc")) == str(fit)


def test_binary_pairs_with_a_variance_model_get_the_exact_likelihood():
    data = pairs()
    fit = ml.fit(ml.Model("hit ~ x + (1 | g)", data, "binomial", random_dispersion="~ z"))
    sds = fit.random_sd["g"].iloc[0] * np.exp(
        fit.structure.iloc[0] * (data[["z"]].to_numpy() - 0.5)
    )
    eta, signs = predictor(fit, data) + sds * GRID, 2 * data[["hit"]].to_numpy() - 1
    assert fit.loglik == pytest.approx(integrated(special.log_expit(signs * eta)), abs=2e-3)


def test_two_categories_in_pairs_are_fitted_as_the_binomial_is():
    data = pairs().assign(kind=lambda d: np.where(d.hit, "yes", "no"))
    fit = ml.fit(ml.Model("kind ~ x + (1 | g)", data, "multinomial"))
    binomial = ml.fit(ml.Model("hit ~ x + (1 | g)", data, "binomial"), integration=61)
    assert fit.parameters.to_numpy() == pytest.approx(binomial.parameters.to_numpy(), abs=5e-3)


def test_imputing_leaves_a_heavy_tailed_fit_as_it_is():
    data = pairs(40).assign(y=lambda d: d.y.mask(d.index % 7 == 0))
    dropped, kept = (
        ml.fit(
            ml.Model("y ~ x + (1 | g)", data, random_distribution="student_t(3)", missing=way), "ml"
        )
        for way in ("drop", "impute")
    )
    assert kept.parameters.to_numpy() == pytest.approx(dropped.parameters.to_numpy(), abs=1e-3)


def test_anova_keeps_the_exact_tails_of_censored_rows():
    data = pairs(40).assign(h=lambda d: d.index % 5)
    small, large = (
        ml.Model(f"y ~ {x} + (1 | g) + (1 | h)", data, censored=(0, None)) for x in ("1", "x")
    )
    table = ml.anova(ml.fit(small, "reml"), ml.fit(large, "reml")).table
    assert list(table["loglik"]) == pytest.approx([ml.fit(m).loglik for m in (small, large)])


def noise(seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame({"g": np.arange(84) // 6, "t": np.arange(84) % 6, "y": rng.normal(size=84)})


def test_quadrature_does_not_chase_its_own_error(monkeypatch):
    calls, whole = [], LevelQuadrature.__call__
    monkeypatch.setattr(LevelQuadrature, "__call__", lambda *a: calls.append(0) or whole(*a))
    for seed in range(6):
        assert ml.fit(
            ml.Model("y ~ (1 | g)", noise(seed), random_distribution="student_t(4)")
        ).converged
        assert len(calls) < 300 * (seed + 1)


def test_a_rule_that_runs_out_of_nodes_warns(monkeypatch):
    monkeypatch.setattr(level_search, "LADDER", (5, 8))
    with pytest.warns(ReliabilityWarning, match="has not settled"):
        ml.fit(ml.Model("y ~ x + (1 | g)", pairs(60), random_distribution="student_t(3)"), "ml")


def test_a_rho_that_runs_off_with_its_sd_is_on_the_boundary():
    line, ridges = [(i, i + 1) for i in range(13)], 0
    for seed in range(8):
        fit = ml.fit(ml.Model("y ~ (1 | g)", noise(seed), neighbours=line))
        assert not fit.parameters["se"].loc["car_rho g"] < 1e-3
        assert np.isfinite(fit.se).all()
        ridges += any("runs off" in note for note in fit.notes) and fit.on_boundary
    assert ridges


def test_sigma_beside_a_full_series_has_a_lower_limit_of_zero():
    data = noise(0).assign(y=lambda d: d.groupby("g").y.cumsum())
    assert ml.fit(ml.Model("y ~ ar1(t | g)", data)).confint("sigma")["lower"].item() == 0


def test_the_error_of_rho_is_also_given_at_the_median_gap():
    data = noise(1).assign(y=lambda d: d.groupby("g").y.cumsum())
    whole, fine = (
        ml.fit(ml.Model("y ~ 1", data.assign(t=data.t * unit), residual_correlation="ar1(t | g)"))
        for unit in (1, 0.001)
    )
    rho, se = whole.parameters.loc["ar1_rho residual"]
    assert fine.notes[-1].endswith(f"{rho:.3f}, with a standard error of {se:.3f}.")


@pytest.mark.parametrize("is_upper", [True, False])
def test_censored_counts_whose_tails_underflow(is_upper):
    limit = 3000 if is_upper else 10
    y = np.append(np.random.default_rng(0).poisson(1000, 30), limit)
    limits = (None, limit) if is_upper else (limit, None)
    fit = ml.fit(ml.Model("y ~ 1", {"y": y}, "poisson", censored=limits))
    law = stats.poisson(np.exp(fit.coef.item()))
    tail = special.logsumexp(law.logpmf(np.arange(3000, 4000) if is_upper else np.arange(11)))
    assert tail < -750
    assert fit.loglik == pytest.approx(law.logpmf(y[:-1]).sum() + tail, abs=2e-3)
    assert law.mean() == pytest.approx(y.mean(), abs=0.1)
