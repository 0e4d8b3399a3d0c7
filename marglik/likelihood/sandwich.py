"""Covariances of the coefficients that do not trust the model's variances."""

import numpy as np

from marglik.errors import InputError
from marglik.likelihood.adjusted import leverages
from marglik.likelihood.hlikelihood import HLikelihood
from marglik.likelihood.uncertainty import Uncertainty, level_covariances
from marglik.numerics.arrays import Floats, Integers

_NO_RESIDUAL = 1e-10


def _repeats(h: HLikelihood) -> Floats:
    """How many observations each data row stands for."""
    return h.model.family.shape_rows(h.model.response).weights


def h_likelihood_sandwich(uncertainty: Uncertainty) -> Floats:
    """I⁻¹ {Σ tⱼtⱼᵀ sⱼ² / (1 - qⱼ)} I⁻¹ over the rows and the effects, with leverages qⱼ.

    The effects of one level of a correlated term enter as one block, since no single square root
    of their covariance is the right one to split them by.
    """
    h, mode = uncertainty.h, uncertainty.estimate.final.mode
    curvature, conditional = mode.curvature, h.conditional
    fitted, rest = curvature.fitted, curvature.residuals(h.x, curvature.fitted)
    inverse, repeats = curvature.factor.selected_inverse(), _repeats(h)
    leverage = conditional.by_data_row(leverages(mode, inverse, whole=True)[1] * mode.rows.weight)
    divisors = repeats * np.maximum(1 - leverage / repeats, _NO_RESIDUAL)
    squares = conditional.by_data_row(mode.rows.score) ** 2 / divisors
    shared = (squares / conditional.by_data_row(np.ones(conditional.count)))[conditional.source]
    meat = (rest * shared) @ rest.T
    for t, at in enumerate(h.structure.effects):
        blocks = level_covariances(mode, t, inverse)[1]
        shape = blocks.shape[:2]
        sizes, axes = np.linalg.eigh(blocks * mode.density.weight[at].reshape(*shape, 1))
        scores = np.einsum("lkm,lk->lm", axes, mode.density.score[at].reshape(shape))
        scores = np.einsum(
            "lkm,lm->lk", axes, scores / np.sqrt(np.maximum(1 - sizes, _NO_RESIDUAL))
        )
        pulls = np.einsum("clk,lk->cl", fitted[:, at].reshape(len(fitted), *shape), scores)
        meat += pulls @ pulls.T
    bread = h.coef_back @ curvature.coef_covariance
    return bread @ meat @ bread.T


def marginal_sandwich(uncertainty: Uncertainty) -> Floats:
    """The scatter of the marginal scores of the G independent clusters, times G / (G - 1)."""
    h, final = uncertainty.h, uncertainty.estimate.final
    pull, clusters = final.evaluation.pull, _clusters(h)
    count, of_rows = int(clusters.max()) + 1, clusters[h.conditional.source]
    repeats = np.ones(count) if h.terms else _repeats(h)
    if repeats.sum() < 2:
        raise InputError(
            "The marginal sandwich needs independent clusters, and crossed effects tie all rows "
            "together. Use the 'h-likelihood' sandwich."
        )
    scores = np.zeros((h.size, count))
    for j, column in enumerate(h.x):
        scores[j] = np.bincount(of_rows, column * pull.eta, count)
    if final.criterion.joint:
        influence = final.mode.curvature.coef_covariance @ scores[h.coef]
    else:
        for j, (row, column) in enumerate(zip(h.cell_rows, h.cell_columns, strict=True)):
            scores[h.roots.start + j] = np.bincount(of_rows, h.z[row] * pull.entries[column], count)
        if pull.dispersion is not None:
            scores[h.spread] = [np.bincount(clusters, d * pull.dispersion, count) for d in h.d]
        for t in h.conjugate:
            owners = np.empty(len(h.terms[t].grouping), np.int64)
            owners[h.terms[t].grouping.codes] = clusters
            scores[h.blocks[t]] += np.bincount(owners, pull.scale[h.structure.effects[t]], count)
        influence = uncertainty.covariance[h.coef] @ scores
    influence -= influence.sum(axis=1, keepdims=True) * repeats / repeats.sum()
    influence = h.coef_back @ influence
    return (influence / repeats) @ influence.T * repeats.sum() / (repeats.sum() - 1)


def _clusters(h: HLikelihood) -> Integers:
    """For each data row, its set of rows that are linked by shared effects."""
    if not h.terms:
        return np.arange(h.conditional.data_rows)
    if h.structure.nested:
        return h.terms[-1].grouping.codes
    from scipy.sparse import coo_array, csgraph

    index, size = h.structure.index, h.structure.size
    links = (index[1:].ravel(), index[:-1].ravel())
    graph = coo_array((np.ones(len(links[0])), links), shape=(size, size))
    clusters = np.empty(h.conditional.data_rows, np.int64)
    _, of_effects = csgraph.connected_components(graph, directed=False)
    clusters[h.conditional.source] = of_effects[index[0]]
    return clusters
