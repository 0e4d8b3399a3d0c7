"""Normalising constants that cancel from most Bayes factors, and so could be wrong unseen."""

import numpy as np
import pytest
from scipy import special, stats

import marglik as ml


@pytest.mark.parametrize(
    "prior", [ml.Normal(0, [3, 5]), {"x": ml.Normal(0, 3), "z": ml.Normal(0, 5)}], ids=str
)
def test_each_factor_of_savage_dickey_matches_its_closed_form(prior):
    """With σ all but known, the evidence under any normal prior is a normal density."""
    rng = np.random.default_rng(1)
    x, z = rng.normal(size=(2, 30))
    data = {"y": (y := 0.3 * x + z + rng.normal(size=30)), "x": x, "z": z}

    def model(terms, coef):
        priors = ml.Priors(coef, sigma=ml.LogNormal(0, 1e-4))
        return ml.Model(f"y ~ 0 + {terms}", data, priors=priors)

    def log_evidence(sd_x, sd_z):
        covariance = np.eye(30) + sd_x**2 * np.outer(x, x) + sd_z**2 * np.outer(z, z)
        return stats.multivariate_normal(cov=covariance).logpdf(y)

    large, small = model("x + z", prior), model("z", ml.Normal(0, 2))
    result = ml.bayes_factor(large, small, method="savage-dickey", seed=1)
    null, pseudo, full = log_evidence(0, 2), log_evidence(3, 2), log_evidence(3, 5)
    expected = {"log_density_ratio": null - pseudo, "log_correction": pseudo - full}
    assert result.parts == pytest.approx(expected, abs=4 * result.mcse)


def test_the_default_prior_of_a_dispersion_slope_is_a_unit_normal():
    rng = np.random.default_rng(2)
    x = rng.normal(0, 3, 25)
    y = 1 + np.exp(0.2 * x) * rng.normal(size=25)
    priors = ml.Priors(ml.Normal(0, 2))
    result = ml.evidence(
        ml.Model("y ~ 1", {"y": y, "x": x}, dispersion="~ 0 + x", priors=priors), seed=1
    )
    (means, first), (slopes, second) = (np.linspace(-4, 4, 401, retstep=True) for _ in range(2))
    sds = np.exp(slopes[:, None] * x / np.sqrt(np.mean(x**2)))
    logs = stats.norm.logpdf(y, means[:, None, None], sds).sum(axis=2)
    logs += stats.norm.logpdf(means[:, None], 0, 2) + stats.norm.logpdf(slopes)
    truth = special.logsumexp(logs) + np.log(first * second)
    assert abs(result.log_evidence - truth) < 4 * result.mcse + 1e-5
