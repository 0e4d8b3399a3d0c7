"""The regression-scale laws as SciPy has them, by the family's name."""

from functools import partial

import numpy as np
from scipy import integrate, stats

K = 1.345


def _kernel(z):
    return np.exp(-np.where(np.abs(z) <= K, z**2 / 2, K * np.abs(z) - K**2 / 2))


def _integral(f, low, high):
    edges = np.clip([-np.inf, -K, K, np.inf], low, high)
    return sum(integrate.quad(f, *edges[j : j + 2], epsabs=1e-13)[0] for j in range(3))


_MASS = _integral(_kernel, -np.inf, np.inf)


class _Huber(stats.rv_continuous):
    """From its density alone, by quadrature."""

    def _pdf(self, z):
        return _kernel(z) / _MASS

    def _cdf(self, z):
        tail = np.vectorize(lambda end: _integral(self._pdf, min(end, 60), 60))(np.abs(z))
        return np.where(z < 0, tail, 1 - tail)

    def _stats(self):
        return 0.0, _integral(lambda z: z**2 * self._pdf(z), -np.inf, np.inf), None, None


LAWS = {
    "student_t(3)": partial(stats.t, 3),
    "cauchy": stats.cauchy,
    "logistic": stats.logistic,
    "extreme_value": stats.gumbel_r,
    "log_weibull": stats.gumbel_l,
    f"huber({K})": _Huber(),
}
