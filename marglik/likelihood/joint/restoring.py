"""Where the general engine's search stopped, and the estimate made again from that."""

from typing import Any

from marglik.likelihood.joint.estimate import JointEstimate, calculating, criterion_of, outer_search
from marglik.likelihood.joint.laplace import Laplace
from marglik.likelihood.joint.search import Summit
from marglik.likelihood.levels import MAX_LEVEL_POINTS, FlatQuadrature, LevelQuadrature
from marglik.likelihood.nested_levels import NestedQuadrature
from marglik.models.latent import Latent
from marglik.models.structured.levels import Levels


def summit_of(estimate: JointEstimate) -> dict[str, Any]:
    """It is in the engine's coordinates, which a later version is free to change."""
    summit = {"point": estimate.state.point, "information": estimate.summit.information}
    if isinstance(rule := estimate.criterion, LevelQuadrature):
        return summit | {"is_flat": isinstance(rule, FlatQuadrature), "tilt": rule.tilt}
    return summit


def restored_joint(
    model: Latent, integration: str | int, summit: dict[str, Any], converged: bool
) -> JointEstimate:
    """The estimate at that summit; ``ValueError`` if it cannot be this model's."""
    with calculating(model):
        criterion = _criterion(model, integration, summit)
        point, information = summit["point"], summit["information"]
        if (point.shape, information.shape) != ((model.size,), (len(criterion.outer),) * 2):
            raise ValueError("The summit has other coordinates.")
        search = outer_search(model, criterion)
        return JointEstimate(model, search, Summit(criterion(point), information, converged))


def _criterion(model: Any, integration: str | int, summit: dict[str, Any]) -> Laplace:
    if isinstance(integration, str):
        return criterion_of(model, integration)
    if (levels := Levels.of(model)) is None or integration > MAX_LEVEL_POINTS:
        raise ValueError("The model has no such quadrature.")
    rule = (FlatQuadrature if summit["is_flat"] else NestedQuadrature)(model, levels, integration)
    return rule.tilted(*summit["tilt"]) if summit["tilt"] else rule
