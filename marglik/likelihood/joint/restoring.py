"""The general engine's estimate made again from its values, without a search."""

from collections.abc import Mapping

import numpy as np

from marglik.likelihood.joint.estimate import JointEstimate, calculating, criterion_of, warped
from marglik.likelihood.joint.search import Search, Summit
from marglik.models.latent import Latent
from marglik.numerics.arrays import Floats


def values_of(estimate: JointEstimate) -> dict[str, Floats]:
    """Every parameter, random or not, on its own scale."""
    model = estimate.model
    with calculating(model):
        found = model.layout.split(model.entries(estimate.state.point[None]))
    return {name: values[0, ...] for name, values in found.items()}


def restored_joint(
    model: Latent, integration: str, values: Mapping[str, Floats], converged: bool
) -> JointEstimate:
    """The estimate at these values; only the information about them is computed."""
    lower, upper = model.layout.lower, model.layout.upper
    entries = np.concatenate([np.zeros(0), *(np.ravel(values[name]) for name in model.spans)])
    # A value that has run to its bound may have been rounded onto it.
    entries = np.clip(entries, np.nextafter(lower, upper), np.nextafter(upper, lower))
    with calculating(model):
        criterion = criterion_of(model, "laplace" if integration == "exact" else integration)
        search, state = (
            Search(criterion, criterion.outer, warped(model)),
            criterion(model.point_of(entries)),
        )
        scales = search.scales(state)
        information = search.information(state, scales, search.information(state, scales))
    return JointEstimate(model, search, Summit(state, information, converged))
