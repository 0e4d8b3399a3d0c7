"""Where the general engine's search stopped, and the estimate made again from that."""

from typing import Any

from marglik.likelihood.joint.estimate import JointEstimate, calculating, criterion_of, warped
from marglik.likelihood.joint.search import Search, Summit
from marglik.models.latent import Latent


def summit_of(estimate: JointEstimate) -> dict[str, Any]:
    """It is in the engine's coordinates, which a later version is free to change."""
    return {"point": estimate.state.point, "information": estimate.summit.information}


def restored_joint(
    model: Latent, integration: str, summit: dict[str, Any], converged: bool
) -> JointEstimate:
    """The estimate at that summit; ``ValueError`` if it cannot be this model's."""
    with calculating(model):
        criterion = criterion_of(model, integration)
        point, information = summit["point"], summit["information"]
        if (point.shape, information.shape) != ((model.size,), (len(criterion.outer),) * 2):
            raise ValueError("The summit has other coordinates.")
        search = Search(criterion, criterion.outer, warped(model))
        return JointEstimate(model, search, Summit(criterion(point), information, converged))
