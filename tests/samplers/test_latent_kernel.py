"""Each variant of the transport kernel leaves the exact posterior as it is."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from marglik.samplers.adaptation import adapt
from marglik.samplers.chains import run_chains
from marglik.samplers.diagnostics import mixing
from marglik.samplers.latent import frames
from marglik.samplers.latent.grids import Gridded
from marglik.samplers.latent.kernel import Orbit, Transport
from marglik.samplers.latent.target import LatentTarget
from marglik.samplers.proposal import Proposal
from marglik.samplers.runner import Runner
from tests.latent_cases import TRIALS, binomial_model, functions, truth

# Each is tuned badly on purpose, so that its Metropolis step has work to do.
VARIANTS = {
    "orbit": {"orbit": Orbit(1.0)},
    "grids": {"nodes": 9, "orbit": Orbit(1.0)},
    "guided": {"guided": Orbit(2.0), "tilt": 0.4},
}


@pytest.fixture(scope="module")
def target():
    return LatentTarget.of_latent(binomial_model())


def assert_posterior(target, options, draws):
    with Runner(1, 1) as runner:
        pilot = adapt(target, runner, thorough=False)
        kernel = Transport(pilot.target, pilot.proposal, **options)
        starts = np.array([kernel.start(np.zeros(2), runner.generator())] * 2)
        points = run_chains(kernel, starts, draws, runner).points
    values = functions(points[..., 2], np.exp(points[..., 3]), points[..., 5])
    for series, expected in zip(values, truth()[1], strict=True):
        assert (ess := mixing(series).ess) > 100
        assert abs(series.mean() - expected) < 4 * series.std() / ess**0.5


@pytest.mark.parametrize("variant", VARIANTS)
def test_moments_match_quadrature(target, variant):
    assert_posterior(target, VARIANTS[variant], 700 if variant == "guided" else 2000)


def test_draws_stay_exact_where_no_peak_is_found(target, monkeypatch):
    def failing(joint, block, point, tolerance, find=frames.find_peak):
        if point[0] > 0 and tolerance > 0.01:
            raise np.linalg.LinAlgError
        return find(joint, block, point, tolerance)

    monkeypatch.setattr(frames, "find_peak", failing)
    assert_posterior(target, {"orbit": Orbit(0.6)}, 2000)


def test_a_draw_from_the_joint_law_stays_one():
    """Geweke's test: the truth is a posterior draw given its data, and so is the chain's end."""
    rng, model = np.random.default_rng(1), binomial_model()
    proposal = Proposal(np.ones(1), np.full((1, 2), 0.3), np.eye(2)[None], 0.1)
    ends = {variant: [] for variant in VARIANTS}
    for _ in range(120):
        mu, tau = rng.normal(), 2 * abs(rng.normal())
        u = rng.normal(mu, tau, 4)
        hits = 1.0 * rng.binomial(TRIALS.astype(int), special.expit(u))
        target = LatentTarget.of_latent(model.with_data({"hits": hits}))
        start = np.array([mu, np.log(tau), mu, np.log(tau), *u])
        for variant, options in VARIANTS.items():
            kernel = replace(Transport(target, proposal, **options), sweeps=3)
            ends[variant].append(kernel.advance(start, 1, rng).points[0, 2:])
    for points in map(np.array, ends.values()):
        mu, tau = points[:, 0], np.exp(points[:, 1])
        assert stats.kstest(mu, "norm").pvalue > 0.001
        assert stats.kstest(tau / 2, "halfnorm").pvalue > 0.001
        assert stats.kstest(((points[:, 2:].T - mu) / tau).ravel(), "norm").pvalue > 0.001


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.floats(-4, 4), st.floats(-8, 3), st.floats(-4, 4), st.sampled_from([0, 9, 41]))
def test_a_frame_is_a_bijection(target, mu, log_tau, z, nodes):
    frame = Gridded.of(target.frames(np.array([mu, log_tau])), nodes)
    standard = np.array([[z, -z, 0.3, z / 2]])
    with np.errstate(all="ignore"):
        assert np.allclose(frame.standard(frame.points(standard)[:, 2:]), standard, atol=1e-5)
