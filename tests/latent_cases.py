"""A small binomial model with skewed effects, and its posterior by quadrature."""

from functools import cache

import numpy as np
from scipy import special, stats

import marglik as ml

TRIALS, HITS = np.array([6.0, 3, 8, 2]), np.array([6.0, 0, 5, 0])


def centred(mu, tau, u, hits):
    """It has a funnel, and two groups whose effects have one steep side."""
    return ml.logpdf.normal(u, mu, tau).sum() + ml.logpdf.binomial(hits, TRIALS, u).sum()


def log_prior(mu, tau):
    return -0.5 * mu**2 - tau**2 / 8 - np.log(2 * np.pi)


def binomial_model(hits=HITS):
    parameters = {"mu": None, "tau": (0, None), "u": ml.Parameter(shape=4)}
    return ml.LatentModel(centred, parameters, {"hits": hits}, random="u", log_prior=log_prior)


def group_terms(mu, tau, power=0):
    """Each group's ∫ u^power f(y | u) f(u) du, along the last axis."""
    z = np.linspace(-7, 7, 281)
    u = (np.asarray(mu)[..., None] + np.asarray(tau)[..., None] * z)[..., None]
    chances = special.comb(TRIALS, HITS) * np.exp(HITS * u - TRIALS * np.logaddexp(0, u))
    return stats.norm.pdf(z) * 0.05 @ (u**power * chances)


@cache
def truth():
    """The log evidence, and posterior means of functions of (mu, tau, u[1])."""
    mu, tau = np.meshgrid(np.arange(-5, 5, 0.2) + 0.1, np.arange(0, 10, 0.1) + 0.05)
    terms = group_terms(mu, tau)
    joint = terms.prod(axis=-1) * stats.norm.pdf(mu) * stats.halfnorm.pdf(tau, scale=2) * 0.02
    effect, square = (group_terms(mu, tau, k)[..., 1] / terms[..., 1] for k in (1, 2))
    values = [mu, mu**2, tau, tau**2, tau < 1, effect, square, effect * tau]
    return np.log(joint.sum()), np.array([(joint * v).sum() / joint.sum() for v in values])


def functions(mu, tau, effect):
    return [mu, mu**2, tau, tau**2, 1.0 * (tau < 1), effect, effect**2, effect * tau]
