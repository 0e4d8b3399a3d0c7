"""A stand-in for the Cholesky factor of a crossed matrix whose dense block would be too large.

Solves are by conjugate gradients on A, the scaled Schur complement. Since tr(A - I) = 0,
log det A = tr f(A) for f(x) = log x - x + 1, which is small wherever A is near the identity. The
trace is taken exactly along the few directions where it is not, and by random signs elsewhere; each
vᵀf(A)v comes from Lanczos's method. The vectors stay fixed, so the estimate is a smooth function of
H. Its exact gradient serves as the selected inverse, and a search sees one consistent criterion.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh_tridiagonal
from scipy.special import ndtri, stdtrit

from marglik.numerics.arrays import Floats
from marglik.numerics.schur import LANES, Layout, Schur, in_lanes
from marglik.numerics.sparsity import Positions
from marglik.numerics.threads import shared, spans

_SOLVED, _MOST_STEPS = 1e-11, 2000
_LANCZOS_SOLVED, _MOST_LANCZOS_STEPS = 1e-7, 500
# The divided differences of a logarithm have no higher rank than this, to rounding.
_MOST_RANK = 48
# Probes are added until the error of log det H is this small, or there are so many.
_WANTED_ERROR, _MOST_PROBES = 0.1, 64
# Directions with an eigenvalue this far from 1 are outliers; at most so many are looked for.
_OUTLYING, _MOST_OUTLIERS = 0.3, 64
_PROBES_FOR_FORMS = 128
# Lanczos's vectors are all kept, so on a longer tail fewer go at a time.
_LONG_TAIL = 25_000


class StalledError(ArithmeticError):
    """A is too far from the identity for the iterations to converge."""


def _require_positive(values: Floats) -> None:
    if not (values > 0).all():
        raise np.linalg.LinAlgError("The matrix is not positive definite.")


def _dots(left: Floats, right: Floats) -> Floats:
    return np.einsum("ic,ic->c", left, right)


def _conjugate_gradients(schur: Schur, sides: Floats) -> Floats:
    solved, rest, direction = np.zeros(sides.shape), sides.copy(), sides
    squares = _dots(rest, rest)
    small = _SOLVED**2 * squares
    for _ in range(_MOST_STEPS):
        if not (active := ~(squares <= small)).any():
            return solved
        image = schur.times(direction)
        curvature = np.where(active, _dots(direction, image), np.inf)
        _require_positive(curvature)
        solved += squares / curvature * direction
        rest -= squares / curvature * image
        before, squares = squares, _dots(rest, rest)
        direction = rest + squares / np.where(active, before, np.inf) * direction
    raise StalledError


class _Lanczos:
    """For each column v of ``starts``: a basis V from v, with A ≈ VTVᵀ, and T's eigensystem."""

    def __init__(self, schur: Schur, starts: Floats) -> None:
        self.lengths = np.sqrt(_dots(starts, starts))
        self.basis = [starts / np.where(self.lengths > 0, self.lengths, 1.0)]
        diagonal: list[Floats] = []
        beside = [np.zeros(starts.shape[1])]
        pivot, residual = np.ones((2, starts.shape[1]))
        while residual.max() > _LANCZOS_SOLVED:
            vector = self.basis[-1]
            image = schur.times(vector)
            if diagonal:
                image -= beside[-1] * self.basis[-2]
            # A column that has ended goes on as zeros, and its part of T as the identity.
            diagonal.append(np.where(vector.any(axis=0), _dots(vector, image), 1.0))
            image -= diagonal[-1] * vector
            pivot, length = diagonal[-1] - beside[-1] ** 2 / pivot, np.sqrt(_dots(image, image))
            _require_positive(pivot)
            if len(diagonal) > _MOST_LANCZOS_STEPS:
                raise StalledError
            beside.append(np.where(length > 1e-12, length, 0.0))
            residual = residual * beside[-1] / pivot
            self.basis.append(image / np.where(length > 1e-12, length, np.inf))
        self.basis.pop()
        systems = map(eigh_tridiagonal, np.transpose(diagonal), np.array(beside)[1:-1].T)
        self.nodes, self.axes = map(np.array, zip(*systems, strict=True))
        _require_positive(self.nodes)
        self.shares = self.axes[:, 0] * self.lengths[:, None]

    @property
    def values(self) -> Floats:
        """vᵀf(A)v."""
        return (self.shares**2 * (np.log(self.nodes) - (self.nodes - 1))).sum(axis=1)

    def gradient(self) -> Iterator[tuple[Floats, Floats, Floats]]:
        """The derivative of those in A, as a sum of terms s uuᵀ: each s, u and Au."""
        own, other = self.nodes[:, :, None], self.nodes[:, None]
        ratio = np.where(own == other, 1e-20, (own - other) / other)
        slopes = np.log1p(ratio) / (ratio * other) - 1
        slopes *= self.shares[:, :, None] * self.shares[:, None]
        sketch = np.random.default_rng(0).standard_normal((slopes.shape[1], _MOST_RANK))
        span = np.linalg.qr(slopes @ sketch).Q
        sizes, turns = np.linalg.eigh(span.mT @ slopes @ span)
        order = np.argsort(-np.abs(sizes), axis=1)
        sizes = np.take_along_axis(sizes, order, 1)
        rank = (np.abs(sizes) > _LANCZOS_SOLVED).sum(axis=1).max()
        turns = span @ np.take_along_axis(turns, order[:, None, :rank], 2)
        mixes = self.axes @ np.concatenate([turns, own * turns], axis=2)
        combined = np.empty((2 * rank, *self.basis[0].shape))
        for rows in spans(combined.shape[1], 512):
            basis = np.array([vector[rows].T for vector in self.basis]).swapaxes(0, 1)
            combined[:, rows] = (mixes.mT @ basis).transpose(1, 2, 0)
        return zip(sizes.T[:rank], combined[:rank], combined[rank:], strict=True)


class Probes(NamedTuple):
    """Orthonormal outlying directions, then random signs with those projected out."""

    vectors: Floats
    outliers: int

    @classmethod
    def beside(cls, outlying: Floats, count: int, seed: int) -> "Probes":
        """``count`` random ones."""
        signs = np.random.default_rng(seed).choice([-1.0, 1.0], (count, len(outlying))).T
        vectors = np.hstack([outlying, signs - outlying @ (outlying.T @ signs)])
        return cls(vectors, outlying.shape[1])

    @property
    def weights(self) -> Floats:
        """Those of the terms of a trace."""
        count = self.vectors.shape[1] - self.outliers
        return np.repeat([1.0, 1 / count], [self.outliers, count])

    def error(self, values: Floats) -> float:
        """The error of that sum, widened so that ±1.96 of them cover 95%."""
        count = len(random := values[self.outliers :])
        return float(random.std(ddof=1) / count**0.5 * stdtrit(count - 1, 0.975) / ndtri(0.975))


def _outlying(schur: Schur, seed: int) -> Floats:
    """The eigenvectors of A that are far from 1, roughly, by powers of I - A."""
    rng, size = np.random.default_rng([seed, 1]), schur.layout.size
    for count in (LANES[1], LANES[2], _MOST_OUTLIERS):
        image = rng.standard_normal((size, min(count, size)))
        for _ in range(6):
            basis = np.linalg.qr(image).Q
            products = np.hstack([schur.times(part) for _, part in in_lanes(basis)])
            image = basis - products[:, : basis.shape[1]]
        axes, sizes, _ = np.linalg.svd(image, full_matrices=False)
        if sizes[-1] <= _OUTLYING:
            break
    return axes[:, sizes > _OUTLYING]


class Solver:
    """What all the factors of one model share. The first to need probes chooses them for all."""

    def __init__(self, layout: Layout, seed: int = 0) -> None:
        self.layout, self.seed = layout, seed
        self.lanes = LANES[-1] if layout.size < _LONG_TAIL else LANES[-2]
        self._probes: Probes | None = None

    def probes(self, schur: Schur) -> Probes:
        if self._probes is None:
            outlying, step = _outlying(schur, self.seed), LANES[-1]
            # Whole passes are filled, with at least three quarters of one random.
            count = 3 * step // 4 + -(outlying.shape[1] + 3 * step // 4) % step
            trial = Probes.beside(outlying, count, self.seed + 1)
            parts = in_lanes(trial.vectors[:, trial.outliers :], self.lanes)
            values = np.concatenate([_Lanczos(schur, part).values for _, part in parts])[:count]
            needed = count * (trial._replace(outliers=0).error(values) / _WANTED_ERROR) ** 2
            while count < needed and count + step <= _MOST_PROBES:
                count += step
            self._probes = Probes.beside(outlying, count, self.seed + 2)
        return self._probes


class _Estimate(NamedTuple):
    log_determinant: float
    error: float
    inverse: Floats


class IterativeFactor:
    """Answers as a ``SparseCholesky`` of ``values`` does, but for the ``error`` of log det H."""

    def __init__(self, solver: Solver, values: Floats) -> None:
        self.solver, self.values, self.schur = solver, values, Schur(solver.layout, values)

    def solve(self, sides: Floats) -> Floats:
        """H⁻¹ times each row of ``sides``."""
        head, reduced = self.schur.reduced(sides.T)
        return np.ascontiguousarray(self.schur.extended(self._solved(reduced), head).T)

    def _solved(self, sides: Floats) -> Floats:
        solved = np.empty(sides.shape)
        for at, part in in_lanes(sides):
            solved[:, at] = _conjugate_gradients(self.schur, part)[:, : at.stop - at.start]
        return solved

    def log_determinant(self) -> float:
        """log det H."""
        return self._estimate.log_determinant

    @property
    def error(self) -> float:
        """The Monte Carlo error of that."""
        return self._estimate.error

    def selected_inverse(self, seed: Floats | None = None) -> Floats:
        """The gradient of that, which is an unbiased estimate of H⁻¹ on the pattern."""
        assert seed is None, "Only quadrature gives one, and it needs nested effects."
        return self._estimate.inverse

    @cached_property
    def _estimate(self) -> _Estimate:
        schur, layout, probes = self.schur, self.solver.layout, self.solver.probes(self.schur)
        values, inverse = np.empty(len(probes.weights)), np.zeros(len(self.values))
        pulls = [np.zeros(places.shape) for _, places in layout.blocks]
        for at, part in in_lanes(probes.vectors, self.solver.lanes):
            lanczos = _Lanczos(schur, part)
            values[at] = lanczos.values
            for sizes, vectors, images in lanczos.gradient():
                weights = sizes * probes.weights[at]
                schur.add_squares(vectors, weights, inverse)
                for pull, (effects, _) in zip(pulls, layout.blocks, strict=True):
                    pull += np.einsum("ljc,lkc->ljk", vectors[effects] * weights, images[effects])
        # The scaling moves with S too: this is the reverse of its Cholesky factorisation.
        blocks = [np.eye(len(p[0])) - np.tril(p) - np.tril(p, -1).mT for p in pulls]
        inverse += schur.inverse_given(blocks)
        total = schur.log_pivots + float(values @ probes.weights)
        return _Estimate(total, probes.error(values), inverse)

    def inverse_forms(self, index: Positions, entries: Floats) -> Floats:
        """aᵀH⁻¹a for each a with ``entries[:, i]`` at the ascending ``index[:, i]``.

        Only what A⁻¹ - I adds is estimated.
        """
        left, right = self._excess
        forms = self.schur.forms(index, entries)
        least = 0.1 * forms

        def add(rows: slice) -> None:
            own, other = (
                np.einsum("ki,kic->ic", entries[:, rows], side[index[:, rows]])
                for side in (left, right)
            )
            forms[rows] += np.einsum("ic,ic->i", own, other)

        shared(add, spans(len(forms), 256))
        return np.maximum(forms, least)  # Noise must not leave a variance negative.

    @cached_property
    def _excess(self) -> tuple[Floats, Floats]:
        """Two matrices whose product estimates the part of H⁻¹ that comes from A⁻¹ - I."""
        vectors, outliers = self.solver.probes(self.schur)
        probes = Probes.beside(vectors[:, :outliers], _PROBES_FOR_FORMS, self.solver.seed + 3)
        excess = (self._solved(probes.vectors) - probes.vectors) * probes.weights
        return self.schur.extended(probes.vectors), self.schur.extended(excess)
