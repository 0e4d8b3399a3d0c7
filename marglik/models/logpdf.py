"""Log densities, entry by entry and with all constants, for plain or traced arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import betaln, gammaln, log_expit, xlog1py, xlogy

from marglik.errors import InputError
from marglik.numerics.arrays import Floats
from marglik.numerics.sparse_symmetric import Symmetric, SymmetricFactor
from marglik.numerics.tracing.functions import opaque
from marglik.numerics.vector import LOG_2PI


def normal(x: Any, mean: Any = 0.0, sd: Any = 1.0) -> Any:
    """The normal distribution."""
    return -0.5 * np.square((x - mean) / sd) - (np.log(sd) + 0.5 * LOG_2PI)


def student_t(x: Any, df: Any, location: Any = 0.0, scale: Any = 1.0) -> Any:
    """Student's t, shifted and scaled."""
    constant = -betaln(df / 2, 0.5) - 0.5 * np.log(df) - np.log(scale)
    return constant - (df + 1) / 2 * np.log1p(np.square((x - location) / scale) / df)


def gamma(x: Any, shape: Any, rate: Any = 1.0) -> Any:
    """The gamma distribution, of mean shape / rate."""
    return shape * np.log(rate) - gammaln(shape) + xlogy(shape - 1, x) - rate * x


def beta(x: Any, a: Any, b: Any) -> Any:
    """The beta distribution."""
    return xlogy(a - 1, x) + xlog1py(b - 1, -x) - betaln(a, b)


def poisson(count: Any, log_mean: Any) -> Any:
    """The Poisson distribution."""
    return count * log_mean - np.exp(log_mean) - gammaln(count + 1.0)


def binomial(successes: Any, trials: Any, logit: Any) -> Any:
    """The binomial distribution, by the log odds of success."""
    ways = -np.log1p(trials) - betaln(successes + 1.0, trials - successes + 1.0)
    return ways + successes * log_expit(logit) + (trials - successes) * log_expit(-logit)


class Precision:
    """The sparse precision matrix Σₖ wₖQₖ of constant symmetric matrices, for any weights."""

    def __init__(self, matrices: Sequence[Any]) -> None:
        self.matrices = [sparse.csr_array(matrix, dtype=float) for matrix in matrices]
        self.size = self.matrices[0].shape[0]
        for matrix in self.matrices:
            if (
                matrix.shape != (self.size,) * 2
                or abs(matrix - matrix.T).max() > 1e-10 * abs(matrix).max()
            ):
                raise InputError("The parts of a precision matrix must be symmetric, of one size.")
        parts = [sparse.tril(matrix, format="coo") for matrix in self.matrices]
        rows, columns = (np.concatenate([part.coords[k] for part in parts]) for k in (0, 1))
        self.layout = Symmetric(self.size, rows, columns)
        owners = np.repeat(np.arange(len(parts)), [part.nnz for part in parts])
        entries = np.concatenate([part.data for part in parts]), (owners, self.layout.slots)
        self._stored = sparse.csr_array(entries, (len(parts), self.layout.pattern.entries))
        self._last: tuple[bytes, tuple[float, Floats]] | None = None

    def factor(self, weights: Floats) -> SymmetricFactor:
        """Its factor, whose ``correlate`` draws from the field."""
        return SymmetricFactor(self.layout, self._stored.T @ weights)

    def _log_determinant(self, weights: Floats) -> tuple[float, Floats]:
        """Newton's steps in the effects ask for the same weights many times."""
        if (last := self._last) is None or last[0] != weights.tobytes():
            try:
                factor = self.factor(weights)
                found = factor.log_determinant(), self._stored @ factor.determinant_slopes()
            except np.linalg.LinAlgError:
                found = -math.inf, np.zeros(len(weights))
            last = self._last = weights.tobytes(), found
        return last[1]

    def logpdf(self, x: Any, weights: Sequence[Any]) -> Any:
        """The log density, one number, of the normal vector x of mean zero."""
        pairs = zip(weights, self.matrices, strict=True)
        squares = sum(weight * (x * (matrix @ x)).sum() for weight, matrix in pairs)
        log_determinant = opaque(self._log_determinant, np.stack(list(weights)))
        return 0.5 * (log_determinant - squares - self.size * LOG_2PI)
