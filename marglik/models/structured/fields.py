"""How standardised effects are correlated across levels: in time, on a graph, or as given."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from numpy.random import Generator
from scipy import sparse

from marglik.models import logpdf
from marglik.models.custom import Parameter
from marglik.numerics.arrays import Flags, Floats, Integers
from marglik.numerics.vector import LOG_2PI

_DENSE_SPECTRUM = 300
# Any nearer to a singular precision, rounding swamps the likelihood.
_EDGE = 1 - 1e-8
# Time runs in steps, and may alternate, if this share of the gaps is one step.
_SINGLE_STEPS = 0.1


class Field(ABC):
    """A normal vector of mean zero. ``rho`` and ``u`` may be plain or traced."""

    #: The name of its parameter in results.
    parameter: ClassVar[str | None] = None

    @property
    def declaration(self) -> Parameter:
        """The bounds and start of that parameter."""
        return Parameter()

    def shown(self, rho: Any) -> Any:
        """The parameter as results give it."""
        return rho

    def unshown(self, rho: float) -> float:
        """The inverse of ``shown``."""
        return rho

    def extended(self, keys: Sequence[np.ndarray], unseen: Sequence[np.ndarray]) -> Self:
        """With the ``unseen`` levels after those of ``keys``, if it can have more."""
        return self

    @abstractmethod
    def log_density(self, u: Any, rho: Any) -> Any: ...

    @abstractmethod
    def draw(self, rho: float, rng: Generator) -> Floats: ...

    @abstractmethod
    def variances(self, rho: float) -> Floats: ...


def _apart(times: Floats, others: Floats) -> Floats:
    """Their distances, whole if they are so but for rounding."""
    gaps = np.abs(times - others)
    return np.where(np.abs(gaps - np.rint(gaps)) < 1e-9 * gaps, np.rint(gaps), gaps)


@dataclass(frozen=True, eq=False)
class Series(Field):
    """Stationary AR(1) series of variance 1, whose entries may come in any order.

    Attributes
    ----------
    owners, times
        Each entry's series and time.
    step
        In continuous time, the gap at which the correlation is ``rho``; None in whole steps.
    known
        How many of the entries the data have, if the last are new.
    """

    parameter = "ar1_rho"
    owners: Integers
    times: Floats
    step: float | None = None
    known: int | None = None

    @classmethod
    def of(cls, owners: Integers, times: Floats) -> Self:
        """In whole steps if the gaps are mostly small whole numbers."""
        whole = cls(owners, times)
        gaps = whole.links[2]
        if not len(gaps) or (not (gaps % 1).any() and (gaps == 1).mean() >= _SINGLE_STEPS):
            return whole
        return cls(owners, times, float(np.median(gaps)))

    @cached_property
    def order(self) -> Integers:
        return np.lexsort([self.times, self.owners])

    @cached_property
    def links(self) -> tuple[Integers, Integers, Floats]:
        """Each pair of successive entries, and the time between them."""
        joined = np.flatnonzero(np.diff(self.owners[self.order]) == 0)
        earlier, later = self.order[joined], self.order[joined + 1]
        return earlier, later, _apart(self.times[later], self.times[earlier])

    @property
    def declaration(self) -> Parameter:
        if self.step is None:
            return Parameter(-_EDGE, _EDGE, start=0.5 ** (1 / np.median(self.links[2])))
        return Parameter(0.0, _EDGE, start=0.5)

    def shown(self, rho: Any) -> Any:
        return rho if self.step is None else rho ** (1 / self.step)

    def unshown(self, rho: float) -> float:
        return rho if self.step is None or rho < 0 else rho**self.step

    def correlation(self, rho: Any, gaps: Floats) -> Any:
        """That of entries so far apart."""
        steps = gaps / (self.step or 1.0)
        if (steps == 1).all():
            return rho
        size = np.exp(0.5 * steps * np.log(rho * rho + 1e-300))
        if self.step is not None:
            return size
        return np.where(steps == 1, rho, np.where(steps % 2 == 1, np.sign(rho) * size, size))

    def log_density(self, u: Any, rho: Any) -> Any:
        return self.weighted_kernel(u, rho) - 0.5 * len(self.times) * LOG_2PI

    def weighted_kernel(self, u: Any, rho: Any, weights: Any = None) -> Any:
        """The log density less its constant; each entry's part may be multiplied by a weight."""
        earlier, later, gaps = self.links
        first = np.flatnonzero(np.bincount(later, minlength=len(self.times)) == 0)
        carried = self.correlation(rho, gaps)
        rest = 1 - carried * carried
        starts = np.square(u[first])
        steps = np.square(u[later] - carried * u[earlier]) / rest + np.log(rest)
        if weights is not None:
            starts, steps = starts * weights[first], steps * weights[later]
        return -0.5 * (starts.sum() + steps.sum())

    def draw(self, rho: float, rng: Generator) -> Floats:
        from scipy.linalg import solve_banded

        _, later, gaps = self.links
        carried, out = np.zeros((2, len(self.times)))
        carried[later] = self.correlation(rho, gaps)
        carried = carried[self.order]
        shocks = np.sqrt(1 - carried**2) * rng.standard_normal(len(out))
        bands = np.array([np.ones(len(out)), np.roll(-carried, -1)])
        out[self.order] = solve_banded((1, 0), bands, shocks, check_finite=False)
        return out

    def variances(self, rho: float) -> Floats:
        return np.ones(len(self.times))

    @cached_property
    def _nearest(self) -> list[tuple[Integers, Floats, Flags]]:
        """On each side of each entry: the next known one, the gap, and whether it has one."""
        count, order, known, sides = len(self.times), self.order, self.known or 0, []
        for way in (order, order[::-1]):
            last = np.maximum.accumulate(np.where(way < known, np.arange(count), -1))
            near = np.zeros(count, int)
            near[way] = np.where(last < 0, -1, way[last])
            is_tied = (near >= 0) & (self.owners[near] == self.owners) & (near != np.arange(count))
            gaps = np.where(is_tied, _apart(self.times, self.times[near]), self.step or 1.0)
            sides.append((near.clip(0), gaps, is_tied))
        return sides

    def bridged(self, u: Any, rho: Any, at: Integers) -> tuple[Any, Any]:
        """The mean and variance of the entries ``at``, given ``u`` at the known ones."""
        (before, a), (after, b) = (
            (u[near[at]], self.correlation(rho, gaps[at]) * is_tied[at])
            for near, gaps, is_tied in self._nearest
        )
        is_known, joint = at < (self.known or 0), 1 - np.square(a * b)
        mean = (a * (1 - b * b) * before + b * (1 - a * a) * after) / joint
        return mean + is_known * before, (1 - a * a) * (1 - b * b) / joint * ~is_known


@dataclass(frozen=True, eq=False)
class Known(Field):
    """The precision matrix is given."""

    matrix: Any

    @cached_property
    def precision(self) -> logpdf.Precision:
        return logpdf.Precision([self.matrix])

    def weights(self, rho: Any) -> list[Any]:
        """Those of the parts of ``precision``."""
        return [1.0]

    def log_density(self, u: Any, rho: Any) -> Any:
        return self.precision.logpdf(u, self.weights(rho))

    def draw(self, rho: float, rng: Generator) -> Floats:
        factor = self.precision.factor(np.array(self.weights(rho)))
        return factor.correlate(rng.standard_normal((1, self.precision.size)))[0]

    def variances(self, rho: float) -> Floats:
        factor = self.precision.factor(np.array(self.weights(rho)))
        return factor.variances(sparse.eye_array(self.precision.size))


class Autoregression(Known):
    """The conditional autoregression of precision I - rho W, for the neighbours' weights W."""

    parameter = "car_rho"

    @property
    def tie(self) -> Any:
        """The matrix that rho multiplies."""
        return self.matrix

    @cached_property
    def precision(self) -> logpdf.Precision:
        return logpdf.Precision([sparse.eye_array(self.matrix.shape[0]), self.tie])

    def weights(self, rho: Any) -> list[Any]:
        return [1.0, -rho]

    @cached_property
    def _spectrum(self) -> Floats:
        """That matrix's eigenvalues; of a large one, only the least and the greatest."""
        if (size := self.matrix.shape[0]) <= _DENSE_SPECTRUM:
            return np.linalg.eigvalsh(self.tie.toarray())
        from scipy.sparse.linalg import eigsh

        start = np.random.default_rng(0).random(size)
        return np.sort(eigsh(self.tie, 2, which="BE", v0=start, tol=1e-7)[0])

    def log_density(self, u: Any, rho: Any) -> Any:
        if self.matrix.shape[0] > _DENSE_SPECTRUM:
            return super().log_density(u, rho)
        terms = np.log1p(-rho * self._spectrum) - u * (u - rho * (self.tie @ u))
        return 0.5 * (terms.sum() - len(u) * LOG_2PI)

    @property
    def declaration(self) -> Parameter:
        least, greatest = self._spectrum[[0, -1]].tolist()
        return Parameter(_EDGE / least, _EDGE / greatest, start=0.9 / greatest)


class Leroux(Autoregression):
    """The precision is (1 - rho) I + rho (D - W), where D has each area's total weight."""

    @property
    def tie(self) -> Any:
        return self.matrix + sparse.diags_array(1 - self.matrix.sum(axis=1))

    @property
    def declaration(self) -> Parameter:
        return Parameter(0.0, _EDGE, start=0.5)
