"""Constrained maxima of a surface, a batch at a time, each started from the nearest known."""

import numpy as np
from scipy.linalg import lapack

from marglik.likelihood.higher.ascent import Summits, ascend, joined
from marglik.likelihood.higher.surface import Surface
from marglik.numerics.arrays import Floats

# Within this many standard errors of a known maximum, no other is looked for.
_SAME_HILL = 0.05
_MOST_KEPT = 400


class Stations:
    """Along ψ = ``weights @ θ``, at t standard errors above its estimate.

    Attributes
    ----------
    top
        The maximum, as a batch of one.
    axes
        θ = θ̂ + ``axes @`` (t, λ). In these coordinates the information at θ̂ is the identity.
    """

    def __init__(self, surface: Surface, top: Summits, weights: Floats) -> None:
        self.surface, self.top, self.estimate = surface, top, top.thetas[0]
        scales = top.information[0].diagonal() ** -0.5
        lower = np.linalg.cholesky(top.information[0] * scales * scales[:, None])
        root = scales[:, None] * lapack.dtrtri(lower, lower=1)[0].T
        along = weights @ root
        self.se = float(np.sqrt(along @ along))
        mirror = along / self.se
        sign = 1.0 if mirror[0] > 0 else -1.0
        mirror[0] += sign
        self.axes = sign * (np.outer(root @ mirror, mirror / abs(mirror[0])) - root)
        self._weights, self._others = weights, self.axes[:, 1:]
        self._t, self._thetas, self._drifts = np.zeros(1), top.thetas, self.axes[:, :1].T
        rivals = surface.rivals(self._others)
        self._rivals = rivals - np.outer(
            (rivals - self.estimate) @ weights / self.se, self.axes[:, 0]
        )

    def at(self, t: Floats) -> Summits:
        """The constrained maxima, with their derivatives in (t, λ)."""
        for _ in range(40):  # Far values are reached in strides, to stay on the same ridge.
            low, high = self._t.min(), self._t.max()
            bounded = t.clip(3 * low - 4, 3 * high + 4)
            strides = np.unique(bounded[bounded != t])
            if not len(strides) or not self._solve(strides).converged.all():
                break
        return self._solve(t)

    def _solve(self, t: Floats) -> Summits:
        gaps = t[:, None] - self._t
        near = np.abs(gaps).argmin(axis=1)
        gap = (t - self._t[near])[:, None]
        starts = self._thetas[near] + gap * self._drifts[near]
        found = ascend(self.surface, starts, self._others)
        if not found.converged.all():  # The drift may have overshot, as a log scale's does.
            plain = self._thetas[near] + gap * (
                self._weights * self.se / (self._weights @ self._weights)
            )
            found = _best(joined([found, ascend(self.surface, plain, self._others)]), len(t))
        if len(self._rivals) and np.abs(gap).max() > _SAME_HILL:
            starts = self._rivals[:, None] + t[:, None] * self.axes[:, 0]
            others = ascend(self.surface, starts.reshape(-1, len(self.axes)), self._others)
            found = _best(joined([found, others]), len(t))
        information = self.axes.T @ found.information @ self.axes
        found = found._replace(gradient=found.gradient @ self.axes, information=information)
        self._keep(t[found.converged], found.thetas[found.converged], information[found.converged])
        return found

    def _keep(self, t: Floats, thetas: Floats, information: Floats) -> None:
        try:
            rates = np.linalg.solve(information[:, 1:, 1:], information[:, 1:, :1])[:, :, 0]
        except np.linalg.LinAlgError:
            rates = np.zeros((len(t), len(self.axes) - 1))
        drifts = self.axes[:, 0] - rates @ self._others.T
        self._t, self._thetas, self._drifts = (
            np.concatenate([old[:1], old[1:][-_MOST_KEPT:], new])
            for old, new in ((self._t, t), (self._thetas, thetas), (self._drifts, drifts))
        )


def _best(found: Summits, count: int) -> Summits:
    """The highest of each value's searches, which lie ``count`` apart; the first, in a tie."""
    values = (found.value - 1e-6 * ~found.converged).reshape(-1, count)
    values[0] += 1e-9
    return found.take(values.argmax(axis=0) * count + np.arange(count))
