"""Fitting the normal stand-ins for the likelihood and for the coefficients' prior."""

from dataclasses import replace

import numpy as np

from marglik.models.theta import log_theta_prior
from marglik.numerics.arrays import Floats
from marglik.samplers.mixed.blocks import with_stand_in
from marglik.samplers.mixed.kernel import Blocked
from marglik.samplers.mixed.target import MixedTarget

# Of Fisher's information.
_LEAST_SHARE = 0.1


def with_sites(kernel: Blocked, means: Floats, points: Floats) -> Blocked:
    """Refit the stand-in to rows' mean η, score and curvature, and β's prior to some points."""
    target, sites = kernel.target, kernel.sites
    rows = target.compiled.rows
    if len(means):
        # A beta-binomial row can curve upwards, and a perfectly predicted one not at all.
        weights = np.maximum(means[2], 1e-9 * np.abs(means[2]).max())
        if (family := target.model.family).has_many_modes or family.is_kinked:
            # An outlier has no curvature either, but is near enough to a hill that has.
            weights = np.maximum(
                weights, _LEAST_SHARE * _unit_weights(target) / family.unit_variance
            )
        sites = np.array([weights, means[1] + weights * means[0]])
    elif not sites.size:
        weights = _unit_weights(target)
        sites = np.array([weights, weights * (rows.terms.outcomes[0] - rows.offset)])
    law = _coef_law(target, points)
    if sites is kernel.sites:
        blocks = [part.block._replace(coef_law=law) for part in kernel.parts]
    else:
        blocks = [with_stand_in(target, part.block, sites[0], law) for part in kernel.parts]
    parts = (part._replace(block=b) for part, b in zip(kernel.parts, blocks, strict=True))
    return replace(kernel, parts=tuple(parts), sites=sites)


def _unit_weights(target: MixedTarget) -> Floats:
    """Each row's weight over its σ², where the typical σ is 1."""
    terms = target.compiled.rows.terms
    if not len(terms.spread):
        return terms.outcomes[2]
    logs = np.append(1.0, target.theta[target.slopes]) @ terms.spread
    return terms.outcomes[2] * np.exp(-2 * logs)


def _coef_law(target: MixedTarget, points: Floats) -> Floats:
    """The normal that each block of β's prior is, given its mean mixing variable at the points."""
    prior, coef = target.coef_prior.compiled, points[:, target.effects : target.size]
    root, sizes = prior.root[:, :-1], np.diff(prior.edges)
    weights = np.ones(len(sizes))
    if prior.scaled.any() or np.isfinite(prior.df).any():
        theta, width = points[:, target.size :].mean(axis=0), len(target.compiled.rows.z)
        log_scale = log_theta_prior(target.compiled.theta, theta, np.zeros((width, width)))[1]
        precision = np.exp(-2 * log_scale * prior.scaled)
        squares = np.add.reduceat((coef @ root.T - prior.center) ** 2, prior.edges[:-1], axis=1)
        weights = precision * ((1 + sizes / prior.df) / (1 + precision * squares / prior.df)).mean(
            0
        )
    weighted = root.T * np.repeat(weights, sizes)
    return np.vstack([weighted @ root, weighted @ prior.center])
