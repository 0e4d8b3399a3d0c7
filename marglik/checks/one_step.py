"""Each row's distribution given the rows before it, with the effects integrated out.

Under the true model its normal scores are independent and standard normal (Thygesen et al. 2017).
"""

from dataclasses import replace

import numpy as np

from marglik.checks.filtering import filtered
from marglik.checks.residuals import tails_of
from marglik.models.parameters import Pointwise, fixed_part, log_dispersions
from marglik.numerics.arrays import Floats
from marglik.prediction import kinds
from marglik.prediction.source import Source
from marglik.prediction.spread import Predictive, Spread
from marglik.samplers.runner import Runner

_NODES = 121
_NEGLIGIBLE = 45.0


def one_step_tails(source: Source, runner: Runner) -> Floats:
    """The four tails of ``residuals.tails_of``."""
    model, centre = source.model, source.centre
    eta, logs = fixed_part(model, centre)[0], kinds.row_dispersions(model, centre)[0]
    rows = Predictive(model.family, source.noise, eta, Spread(0 * eta), model.response.trials, logs)
    varying = [t for t, root in enumerate(centre.roots) if root.any()]
    if not varying:
        return tails_of(model, rows)
    shift, variance, last_mean, last_variance = filtered(source, eta, runner)
    if model.family.is_normal:
        wider = 0.5 * np.log(variance + np.exp(2 * logs))
        return tails_of(model, replace(rows, eta=eta + shift, log_dispersion=wider))
    if len(varying) == 1 and len(model.random[varying[0]].names) == 1:
        return _on_grids(source, varying[0], rows, last_mean, last_variance, runner)
    return tails_of(model, replace(rows, eta=eta + shift, spread=Spread(variance)))


def _on_grids(
    source: Source, t: int, rows: Predictive, means: Floats, variances: Floats, runner: Runner
) -> Floats:
    """With one scalar effect a row, the integrals to rounding error.

    Each level's grid is fine where its effect ends up, and coarsens outwards to cover the prior.
    """
    model, term = source.model, source.model.random[t]
    law, scale = term.distribution, np.abs(source.centre.roots[t][0, 0])
    codes, column, levels = term.grouping.codes, term.design.matrix[:, 0], len(term.grouping)
    first = sum(len(other.grouping) * len(other.names) for other in model.random[:t])
    mean, sd = law.moments(scale)[0], np.sqrt(law.moments(scale)[1])
    sign = 1.0 if law.link else np.sign(source.centre.roots[t][0, 0])
    middle = mean + sign * sd * means[first : first + levels]
    widest = rows.unit.min() / np.abs(column).max()
    unit = np.minimum(sd * np.sqrt(variances[first : first + levels]), widest)
    low = np.arcsinh(np.minimum((law.from_normal(np.array(-8.0), scale) - middle) / unit, -10))
    high = np.arcsinh(np.maximum((law.from_normal(np.array(8.0), scale) - middle) / unit, 10))
    order = np.argsort(codes, kind="stable")
    starts = np.searchsorted(codes[order], codes[order])
    pointwise, logs = Pointwise(model), log_dispersions(model, source.centre)
    temper = np.exp(-logs[0]) if source.is_quasi else 1.0
    at_middle = pointwise((rows.eta + column * middle[codes])[None], logs)[0]

    def node(share: float) -> tuple[Floats, Floats]:
        """Each row's eta, and its log weight given the earlier rows of its level."""
        stretch = low + share * (high - low)
        effect = middle + unit * np.sinh(stretch)
        eta = rows.eta + column * effect[codes]
        eta = eta if model.family.link == "identity" else eta.clip(-600, 600)
        gains = ((pointwise(eta[None], logs)[0] - at_middle) * temper).clip(-1e5, 1e5)[order]
        before, weight = np.cumsum(gains) - gains, np.empty(len(order))
        weight[order] = before - before[starts]
        prior = law.density(effect / scale, float(scale[0])).value
        return eta, weight + (prior + np.log(np.cosh(stretch)))[codes]

    shares, top = np.linspace(0, 1, _NODES).tolist(), np.full(len(codes), -np.inf)
    for share in shares:
        top = np.fmax(top, node(share)[1])
    tails, total = np.zeros((4, len(codes))), np.zeros(len(codes))
    for done, share in enumerate(shares, 1):
        eta, weight = node(share)
        at = np.flatnonzero(weight > top - _NEGLIGIBLE)
        weight = np.exp(weight[at] - top[at])
        tails[:, at] += weight * tails_of(model.take(at), replace(rows, eta=eta).take(at))
        total[at] += weight
        runner.report("Integrating", done, _NODES)
    return tails / total
