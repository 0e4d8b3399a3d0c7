"""Gaussian regressions with about as many coefficients as rows, against dense algebra."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import marglik as ml
from marglik.samplers.collapsed import Collapsed
from marglik.samplers.target import Target


def regression(rows, columns, unit=1.0, scaled=False):
    """A model, and at each of a grid of σ: its log mass, and the first coefficient's moments."""
    rng = np.random.default_rng(rows)
    x, weights = rng.normal(size=(rows, columns)), rng.uniform(0.5, 2, rows)
    x[:, 1] *= 1e3
    y = unit * (2 * x[:, 0] + rng.normal(size=rows))
    prior = ml.Normal(0, 2, scaled=True) if scaled else ml.Normal(0, unit)
    model = ml.Model(
        "y ~ 0 + .",
        pd.DataFrame(x).add_prefix("x").assign(y=y, w=weights),
        priors=ml.Priors(prior, sigma=ml.HalfNormal(2 * unit)),
        weights="w",
    )
    sigmas, found = unit * (np.arange(1500) + 0.5) / 125, []
    for sigma in sigmas:
        variance = (2 * sigma if scaled else unit) ** 2
        covariance = variance * x @ x.T + np.diag(sigma**2 / weights)
        solved = np.linalg.solve(covariance, np.column_stack([y, x[:, 0]]))
        mass = -0.5 * (y @ solved[:, 0] + np.linalg.slogdet(2 * np.pi * covariance)[1])
        mean, explained = variance * x[:, 0] @ solved
        found.append((mass, mean, variance * (1 - explained)))
    mass, mean, variance = np.transpose(found)
    return model, sigmas, mass + stats.halfnorm.logpdf(sigmas, scale=2 * unit), mean, variance


@pytest.mark.parametrize(
    ("rows", "columns", "unit", "scaled"),
    [(20, 45, 1.0, False), (20, 45, 1e-7, False), (30, 25, 1e6, False), (12, 30, 1.0, True)],
)
def test_draws_have_the_exact_law(rows, columns, unit, scaled):
    model, sigmas, masses, means, variances = regression(rows, columns, unit, scaled)
    shares = np.exp(masses - masses.max())
    shares /= shares.sum()
    tree = ml.sample(model, seed=1)
    assert "integrated out" in tree.attrs["reason"]
    sigma = tree["posterior"]["sigma"].to_numpy().ravel()
    coef = tree["posterior"]["coef"][..., 0].to_numpy().ravel()
    levels = np.interp(sigma, sigmas, shares.cumsum() - shares / 2)
    assert stats.kstest(levels, "uniform").pvalue > 0.001
    levels = stats.norm.cdf(coef[:, None], means, variances**0.5) @ shares
    assert stats.kstest(levels, "uniform").pvalue > 0.001


def test_the_metropolis_step_corrects_coarse_cells(monkeypatch):
    monkeypatch.setattr("marglik.samplers.collapsed._CELLS", 32)
    model, sigmas, masses, _, _ = regression(20, 45)
    kernel, rng = Collapsed.of(Target.posterior(model)), np.random.default_rng(1)
    shares = np.exp(masses - masses.max())

    def p_value(points):
        levels = np.interp(np.exp(points[:, -1]), sigmas, shares.cumsum() - shares / 2)
        return stats.kstest(levels / shares.sum(), "uniform").pvalue

    proposals = kernel.starts(4000, rng)
    assert p_value(proposals) < 0.001 < p_value(kernel.advance(proposals[0], 80_000, rng)[0][::20])


@pytest.mark.parametrize("scaled", [False, True])
def test_the_evidence_is_by_quadrature(scaled):
    model, sigmas, masses, _, _ = regression(12, 20, 30.0, scaled)
    found = ml.evidence(model, seed=1)
    assert found.method == "quadrature"
    truth = np.logaddexp.reduce(masses) + np.log(sigmas[1] - sigmas[0])
    assert abs(found.log_evidence - truth) < 3 * found.mcse < 1e-5
