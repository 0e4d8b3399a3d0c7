import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from marglik.models.effects import DISTRIBUTIONS
from marglik.models.families import FAMILIES as PLAIN
from marglik.models.families import find_family
from tests.error_laws import LAWS

FAMILIES = [*PLAIN, find_family("student_t(3)", None)]


def reference(family, eta, trials, log_dispersion):
    mean, shape = float(family.mean(np.array(eta))), np.exp(log_dispersion)
    if family.name in LAWS:
        return LAWS[family.name](mean, shape)
    return {
        "gaussian": lambda: stats.norm(mean, shape),
        "binomial": lambda: stats.binom(trials, mean),
        "poisson": lambda: stats.poisson(mean),
        "negative_binomial": lambda: stats.nbinom(shape, shape / (shape + mean)),
        "gamma": lambda: stats.gamma(shape, scale=mean / shape),
        "betabinomial": lambda: stats.betabinom(trials, shape * mean, shape * (1 - mean)),
    }[family.name]()


@pytest.mark.parametrize("family", FAMILIES, ids=repr)
@given(eta=st.floats(-4, 2), trials=st.integers(1, 300), log_dispersion=st.floats(-2, 5))
def test_tails_and_variances_are_scipys(family, eta, trials, log_dispersion):
    law = reference(family, eta, trials, log_dispersion)
    y = np.array([0.3, 2.0, 9.0] if family.continuous else [-1, 0, 3, trials - 1, trials], float)
    at = [np.full(len(y), value, float) for value in (eta, trials, log_dispersion)]
    assert family.tail(y, *at) == pytest.approx(law.cdf(y), rel=1e-8, abs=1e-11)
    assert family.tail(y, *at, upper=True) == pytest.approx(law.sf(y), rel=1e-8, abs=1e-11)
    assert family.variance(*at) == pytest.approx(np.nan_to_num(law.var(), nan=np.inf), rel=1e-8)
    assert family.predictor(family.mean(at[0])) == pytest.approx(eta, abs=1e-9)
    change = (family.mean(at[0] + 1e-5) - family.mean(at[0] - 1e-5)) / 2e-5
    assert family.mean_slope(at[0]) == pytest.approx(change, rel=1e-6)


@pytest.mark.parametrize("family", FAMILIES, ids=repr)
def test_draws_follow_the_distribution(family):
    at = [np.full(20_000, value) for value in (0.4, 9.0, 0.7)]
    y, law = family.draw(*at, np.random.default_rng(1)), reference(family, 0.4, 9, 0.7)
    cuts = law.ppf([0.1, 0.5, 0.9])
    assert (y[:, None] <= cuts).mean(axis=0) == pytest.approx(law.cdf(cuts), abs=4 * 0.5 / 141)


def test_conjugate_quantiles_and_moments():
    scores, scale = np.linspace(-9, 9, 721), np.array(0.8)
    gamma, beta = stats.gamma(1 / 0.64, scale=0.64), stats.beta(2 / 0.64, 2 / 0.64)
    shares, middle = stats.norm.pdf(scores) * 0.025, slice(200, -200)
    for name, back in (
        ("gamma", lambda v: gamma.cdf(np.exp(v))),
        ("beta", lambda v: beta.cdf(1 / (1 + np.exp(-v)))),
    ):
        v = DISTRIBUTIONS[name].from_normal(scores, scale)
        assert back(v[middle]) == pytest.approx(stats.norm.cdf(scores[middle]), rel=1e-8)
        moments = (shares @ v, shares @ (v - shares @ v) ** 2)
        assert DISTRIBUTIONS[name].moments(scale) == pytest.approx(moments, abs=1e-8)
