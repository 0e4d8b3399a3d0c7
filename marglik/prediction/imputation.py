"""What a missing or censored response may have been: its law on a grid of cells."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from marglik.models.families import Family
from marglik.models.families.base import normal_nodes
from marglik.models.traced_family import link_scale
from marglik.numerics.arrays import Floats

_CELLS = 128


@dataclass(frozen=True, eq=False)
class Mixture:
    """Equally shaped (component, row) predictors and log dispersions, with each one's share."""

    eta: Floats
    log_dispersion: Floats
    shares: Floats


def of_predictor(eta: Floats, logs: Floats, variance: Floats) -> Mixture:
    """Over the normal error of the predictor."""
    scores, shares = normal_nodes(9)
    return Mixture(eta + scores * np.sqrt(variance), logs + 0 * scores, shares[:, 0])


def of_both(eta: Floats, logs: Floats, of_eta: Floats, of_logs: Floats, of_sum: Floats) -> Mixture:
    """Over that of the log dispersion too, given the variances of each and of their sum.

    The dispersion varies as a scale does with its chi-square, which gives a normal model's t law.
    """
    (scores, shares), (outer, chances) = normal_nodes(9), normal_nodes(7)
    of_logs = np.maximum(of_logs, 1e-12)
    slope = np.where(of_logs > 1e-12, (of_sum - of_eta - of_logs) / (2 * of_logs), 0.0)
    df = np.maximum(0.5 / of_logs, 1.0)
    stretch = np.sqrt(df / special.chdtri(df, special.ndtr(outer)))[:, None]
    rest = np.sqrt(np.maximum(of_eta - slope**2 * of_logs, 0.0))
    etas, shape = eta + slope * np.log(stretch) + stretch * rest * scores, (-1, len(eta))
    spread = np.broadcast_to(logs + np.log(stretch), etas.shape)
    return Mixture(etas.reshape(shape), spread.reshape(shape), (chances * shares.T).ravel())


class Cells:
    """For some rows, cells that widen away from where the response is likeliest.

    ``ranges`` has each row's least and greatest value, and ``tilt`` gives the chance that a
    response of some size would have gone missing.
    """

    def __init__(
        self,
        family: Family,
        trials: Floats,
        ranges: Floats,
        eta: Floats,
        log_dispersion: Floats,
        tilt: Callable[[Floats], Floats] | None = None,
    ) -> None:
        self.family, self.trials, self.tilt = family, trials, tilt
        if family.continuous:
            middle, ends = eta, family.predictor(ranges)
            scale = link_scale(family, eta, trials, log_dispersion)
        else:
            middle, ends = trials * family.mean(eta), ranges + np.array([[-0.5], [0.5]])
            scale = 1 + np.sqrt(family.variance(eta, trials, log_dispersion))
        start = np.clip(middle, *ends)
        reach = scale * (1e4 if family.has_many_modes else 60.0)
        self.is_upper, unit = start > middle, scale / (1 + np.abs(start - middle) / scale)
        first, last = np.arcsinh(np.clip(ends - start, -reach, reach) / unit)
        steps = np.linspace(0, 1, 2 * _CELLS + 1)[:, None]
        grid = start + unit * np.sinh(first + (last - first) * steps)
        #: The edges of the cells; and for a continuous response, their middles in between.
        self.grid = family.mean(grid) if family.continuous else np.floor(grid[::2] + 1e-9)

    def _masses(self, mixture: Mixture, edges: Floats, values: Floats) -> Floats:
        total = np.zeros(values.shape)
        for eta, logs, share in zip(
            mixture.eta, mixture.log_dispersion, mixture.shares, strict=True
        ):
            masses = np.zeros(values.shape)
            for upper in (False, True):
                at = self.is_upper == upper
                given = np.broadcast_arrays(edges[:, at], eta[at], self.trials[at], logs[at])
                tails = self.family.tail(given[0], given[1], given[2], given[3], upper)
                masses[:, at] = np.abs(np.diff(tails, axis=0))
            masses *= self.tilt(values) if self.tilt else 1.0
            total += share * masses / np.maximum(masses.sum(axis=0), 1e-300)
        return total / total.sum(axis=0)

    def _cells(self, stride: int = 1) -> tuple[Floats, Floats]:
        if self.family.continuous:
            return self.grid[:: 2 * stride], self.grid[stride :: 2 * stride]
        return self.grid, (self.grid[:-1] + 1 + self.grid[1:]) / 2

    def moments(self, mixture: Mixture) -> tuple[Floats, Floats]:
        """The mean and variance; two widths of cell cancel the midpoint rule's error."""
        found = []
        for stride in (1, 2) if self.family.continuous else (1,):
            edges, values = self._cells(stride)
            masses = self._masses(mixture, edges, values)
            mean = (masses * values).sum(axis=0)
            found.append(np.array([mean, (masses * (values - mean) ** 2).sum(axis=0)]))
        mean, variance = (4 * found[0] - found[-1]) / 3
        return mean, variance

    def quantiles(self, mixture: Mixture, chances: list[float]) -> Floats:
        """(chance, row). Within a cell the normal score is taken as linear, or else the chance."""
        edges, values = self._cells()
        below = np.cumsum(np.vstack([0 * edges[0], self._masses(mixture, edges, values)]), axis=0)
        rows, out = np.arange(edges.shape[1]), []
        for chance in chances:
            at = np.clip((below < chance).sum(axis=0), 1, _CELLS) + np.array([[-1], [0]])
            (low, high), ends = edges[at, rows], below[at, rows]
            share = (chance - ends[0]) / (ends[1] - ends[0])
            if not self.family.continuous:
                out.append(low + np.maximum(np.ceil(share * (high - low)), 1))
                continue
            scores, is_near_end = special.ndtri(ends), (at[0] < 8) | (at[0] >= _CELLS - 8)
            curved = (special.ndtri(chance) - scores[0]) / (scores[1] - scores[0])
            out.append(low + (high - low) * np.where(is_near_end | ~(curved > 0), share, curved))
        return np.array(out)
