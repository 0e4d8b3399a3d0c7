"""An estimate on the user's scale, and the estimate made again from that without a search."""

from dataclasses import dataclass

import numpy as np

from marglik.likelihood.adjusted import Criterion
from marglik.likelihood.charts import Freedom, principal_axes
from marglik.likelihood.corrections import PoissonGamma, Restricted, SecondOrder
from marglik.likelihood.estimation import Estimate, Settings, computing
from marglik.likelihood.hlikelihood import HLikelihood
from marglik.likelihood.infinite import find_separation
from marglik.likelihood.integration import describe, is_exact, laplace_criterion, marginal_of
from marglik.likelihood.mode import find_mode
from marglik.likelihood.overdispersion import h_likelihood_of
from marglik.likelihood.quadrature import Quadrature
from marglik.likelihood.search import Maximum
from marglik.models.model import Model
from marglik.models.parameters import Parameters
from marglik.models.random_terms import RandomTerm
from marglik.numerics.arrays import Floats


@dataclass(frozen=True)
class Found:
    """What a search found, by name. Saved files hold these fields, so none may change its meaning.

    Attributes
    ----------
    coef, marginal_coef
        The coefficients at the maximum; and those from p_v(h), if it is they that are reported.
    dispersion
        The coefficients of the log dispersion.
    roots, ranks
        For each random term, a matrix R with RRᵀ the covariance of its effects (for conjugate
        effects, their scale), and its rank. Unlike correlations, it keeps all digits near ±1.
    limits
        The coefficients with no finite estimate; ``coef`` has them where the search stopped.
    """

    coef: dict[str, float]
    marginal_coef: dict[str, float] | None
    dispersion: dict[str, float]
    roots: dict[str, Floats]
    ranks: dict[str, int]
    limits: dict[str, float]
    integration: str | int
    converged: bool
    notes: tuple[str, ...]


def _name(term: RandomTerm) -> str:
    return f"{' + '.join(term.names)} | {term.grouping.name}"


def found_by(estimate: Estimate) -> Found:
    """All that it takes to make the estimate again."""
    h, maximum, final = estimate.h, estimate.maximum, estimate.final
    both = h.to_user(np.array([maximum.parameters, final.parameters]))
    coef, marginal = (dict(zip(h.model.coef_names, row, strict=True)) for row in both.coef)
    sizes = [principal_axes(h.root(maximum.parameters, t))[1] for t in range(len(h.terms))]
    return Found(
        coef,
        None if final is maximum else marginal,
        dict(zip(h.dispersion.names[: len(h.d)], both.dispersion[0], strict=True)),
        {_name(term): roots[0] for term, roots in zip(h.terms, both.roots, strict=True)},
        {_name(term): int(np.count_nonzero(own)) for term, own in zip(h.terms, sizes, strict=True)},
        estimate.limits,
        describe(maximum.criterion),
        maximum.converged and final.converged,
        estimate.notes,
    )


def restored(model: Model, settings: Settings, found: Found) -> Estimate:
    """The estimate at these values; only the effects' mode is computed."""
    h = h_likelihood_of(model, settings.overdispersion, settings.solver)
    restricted = settings.method == "reml"
    freedom = Freedom(np.eye(len(h.x)), spread=settings.overdispersion != "quasi")
    with computing(h):
        vector, criterion = _vector(h, found, found.coef), _criterion(h, found, restricted)
        if found.limits:
            mode = find_mode(h, vector, None, joint=True)
            freedom = freedom._replace(coef=find_separation(h, mode, restricted).estimable)
        final = maximum = Maximum(criterion, freedom, criterion(vector, None), found.converged)
        if found.marginal_coef is not None:
            marginal = marginal_of(criterion)
            only_coef = freedom._replace(roots=False, spread=False)
            evaluation = marginal(_vector(h, found, found.marginal_coef), maximum.mode)
            final = Maximum(marginal, only_coef, evaluation, found.converged)
    return Estimate(settings, maximum, final, found.limits, found.notes)


def _vector(h: HLikelihood, found: Found, coef: dict[str, float]) -> Floats:
    given = Parameters(
        np.array([[coef[name] for name in h.model.coef_names]]),
        np.array([[found.dispersion[name] for name in h.dispersion.names[: len(h.d)]]]),
        (),
        tuple(found.roots[_name(term)][None] for term in h.terms),
    )
    vector = h.from_user(given)[0]
    for t, term in enumerate(h.terms):
        if (rank := found.ranks[_name(term)]) < len(term.names):  # Rounding would raise it.
            left, sizes, right = principal_axes(h.root(vector, t))
            h.root(vector, t)[:] = left[:, :rank] * sizes[:rank] @ right[:rank]
    return vector


def _criterion(h: HLikelihood, found: Found, restricted: bool) -> Criterion:
    if is_exact(h) or found.integration == "laplace":
        return laplace_criterion(h, restricted, bool(found.limits))
    marginal: Criterion
    if isinstance(found.integration, int):
        marginal = Quadrature(h, found.integration)
    else:
        marginal = PoissonGamma(h) if found.integration == "exact" else SecondOrder(h)
    return Restricted(marginal) if restricted else marginal
