"""Evidences on the general engine, against quadrature and the row-by-row engine."""

import numpy as np
import pytest
from scipy import integrate, special, stats

import marglik as ml
from marglik import logpdf
from marglik.samplers.latent.grids import Gridded
from marglik.samplers.latent.integral import Rule, log_weights
from marglik.samplers.latent.target import LatentTarget
from tests.latent_cases import binomial_model, group_terms, truth
from tests.support import assert_right, table

QUICK = {"seed": 1, "workers": 1, "draws": 150}


@pytest.mark.parametrize(
    "rule", [Rule(bend=0.35), Rule(nodes=9), Rule(steps=12, bend=0.2), Rule(steps=12, turns=2)]
)
def test_each_rule_is_unbiased_where_laplace_is_not(rule):
    frame = LatentTarget.of_latent(binomial_model()).frames(np.array([0.5, np.log(4.0)]))
    exact = np.log(group_terms(0.5, 4.0)).sum()
    assert abs(frame.height + frame.log_volume - exact) > 0.1
    with np.errstate(all="ignore"):
        logs = log_weights(Gridded.of(frame, rule.nodes), rule, 60_000, np.random.default_rng(1))
    pairs = np.exp(logs - exact).reshape(2, -1).mean(axis=0)
    assert abs(pairs.mean() - 1) < 4 * pairs.std() / len(pairs) ** 0.5 < 0.05


def test_a_zero_variance_of_ones_own_model():
    mu = np.linspace(-6, 6, 241)
    null = np.trapezoid(group_terms(mu, 0 * mu).prod(axis=-1) * stats.norm.pdf(mu), mu)
    result = ml.bayes_factor(binomial_model(), "tau = 0", method="importance", **QUICK)
    assert_right(result, np.log(null) - truth()[0], 1e-3)


def test_a_null_that_leaves_no_parameter():
    """Bayarri's example, in which y has the density θ / (θ + y)²."""
    density = lambda rate, u: logpdf.gamma(u, 1.0, rate) + logpdf.gamma(2.0, 1.0, u)  # noqa: E731
    parameters = {"rate": (0, None), "u": (0, None)}
    model = ml.LatentModel(density, parameters, random="u", log_prior=lambda rate: -rate)
    whole = integrate.quad(lambda rate: np.exp(-rate) * rate / (rate + 2) ** 2, 0, np.inf)[0]
    assert_right(
        ml.bayes_factor(model, "rate = 1", method="savage-dickey", **QUICK),
        np.log(1 / 9 / whole),
        0.0,
    )
    lone = ml.LatentModel(lambda u: density(1.0, u), {"u": (0, None)}, random="u")
    assert_right(ml.evidence(lone, seed=1), np.log(1 / 9), 0.0, "log_evidence")


def test_the_reported_error_covers_with_a_noisy_likelihood():
    counts, effects = np.array([0.0, 7.0]), np.linspace(-9, 9, 181)

    def log_density(mu, x):
        states = logpdf.normal(x[0], mu) + logpdf.normal(x[1], 0.8 * x[0])
        return states + logpdf.poisson(counts, x).sum()

    parameters = {"mu": None, "x": ml.Parameter(shape=2)}
    prior = lambda mu: -0.5 * (mu**2 + np.log(2 * np.pi))  # noqa: E731
    model = ml.LatentModel(log_density, parameters, random="x", log_prior=prior)
    first, second = stats.poisson.pmf(counts[:, None], np.exp(effects))
    carried = stats.norm.pdf(effects, 0.8 * effects[:, None]) @ second
    exact = np.log(0.01 * (stats.norm.pdf(effects, 0, 2**0.5) * first) @ carried)
    runs = [
        ml.evidence(model, method="importance", draws=100, seed=s, workers=1) for s in range(16)
    ]
    scores = np.array([(run.log_evidence - exact) / run.mcse for run in runs])
    assert np.sum(np.abs(scores) > 1.96) <= 3
    assert 0.4 < np.sqrt(np.mean(scores**2)) < 1.5


@pytest.mark.parametrize("null", ["var(batch) = 0", None])
def test_an_identity_covariance_gives_the_row_by_row_answer(null):
    data = table("dyestuff")
    identity = (np.eye(6), sorted(set(data["batch"])))
    plain, general = (
        ml.Model("yield ~ (1 | batch)", data, **o) for o in ({}, {"covariance": identity})
    )
    if null:
        rows = ml.bayes_factor(plain, null, seed=1)
        assert_right(ml.bayes_factor(general, null, **QUICK), rows.log_bf01, 4 * rows.mcse)
    else:
        found = ml.compare({"plain": plain, "general": general}, seed=1, tolerance=0.02).table
        assert abs(found["log_bf"].min()) < 4 * np.linalg.norm(found["mcse"])


@pytest.fixture(scope="module")
def series():
    """A model with AR(1) errors, and its evidence given the slope's prior and rho's range."""
    rng, t = np.random.default_rng(2), np.arange(14)
    x, y = rng.normal(size=14), np.cumsum(rng.normal(size=14)) / 2
    priors = ml.Priors(coef=ml.Normal(0, 2, scaled=True), sigma2=ml.InverseGamma(3, 2))
    data = {"y": y, "x": x, "t": t, "g": 0 * t}
    model = ml.Model("y ~ 0 + x", data, residual_correlation="ar1(t | g)", priors=priors)

    def at(rho, slope=True):
        shape = rho ** np.abs(t - t[:, None]) + 4 * slope * np.outer(x, x)
        return stats.multivariate_t.pdf(y, shape=shape * 2 / 3, df=6)

    def evidence(low=-1, high=1, **options):
        return integrate.quad(lambda rho: at(rho, **options), low, high, epsabs=0)[0] / (high - low)

    return model, at, evidence, x, y


@pytest.mark.parametrize("null", ["rho = 0", "ar1_rho residual > 0.5", "x = 0", "x > 0"])
def test_nulls_with_serial_errors(series, null):
    model, at, evidence, x, y = series

    def positive(rho):
        inverse = np.linalg.inv(rho ** np.abs(np.arange(14) - np.arange(14)[:, None]))
        precision, pull = x @ inverse @ x + 0.25, x @ inverse @ y
        variance = (4 + y @ inverse @ y - pull**2 / precision) / 20
        return at(rho) * special.stdtr(20, pull / np.sqrt(precision * variance))

    exact = {
        "rho = 0": lambda: at(0.0),
        "ar1_rho residual > 0.5": lambda: evidence(0.5),
        "x = 0": lambda: evidence(slope=False),
        "x > 0": lambda: integrate.quad(positive, -1, 1, epsabs=0)[0],
    }[null]()
    result = ml.bayes_factor(model, null, seed=1)
    assert_right(result, np.log(exact / evidence()), 1e-4)
    (curves,) = result._densities.values()
    assert curves["prior"].max() == pytest.approx(0.5, rel=0.01) or "x" in null


def test_a_wider_prior_is_the_model_with_that_prior(series):
    model = series[0]
    wide = ml.Priors(coef=ml.Normal(0, 4, scaled=True), sigma2=ml.InverseGamma(3, 2))
    direct = ml.bayes_factor(model.with_priors(wide), "x = 0", seed=1)
    curve = ml.sensitivity(model, "x = 0", scales=[2], seed=1).table
    assert abs(curve["log_bf01"].item() - direct.log_bf01) < 4 * (
        curve["mcse"].item() + direct.mcse
    )


@pytest.mark.parametrize(
    ("null", "message"),
    [("rho = x", "with a number"), ("rho = 2", "between"), ("rho > 3", "no value")],
)
def test_bad_nulls_on_a_correlation(series, null, message):
    with pytest.raises(ml.InputError, match=message):
        ml.bayes_factor(series[0], null)


def test_other_refusals():
    with pytest.raises(ml.InputError, match="declared random"):
        ml.bayes_factor(binomial_model(), "u = 0")
    data = {"y": [0.0, 1.2, 0.0, 3.1, 0.4, 2.2]}
    with pytest.raises(ml.InputError, match="censored or missing"):
        ml.bayes_factor(ml.Model("y ~ 1", data, censored=(0, None)), ml.Model("y ~ 1", data))
