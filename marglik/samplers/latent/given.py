"""A latent model's parameters by the names of its results, and the point that gives them values."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from marglik.errors import InputError, unknown
from marglik.likelihood.joint.estimate import warped
from marglik.models.custom import entry_names
from marglik.models.latent import Latent
from marglik.models.structured.formula_latent import FormulaLatent
from marglik.numerics.arrays import Floats, Integers
from marglik.samplers.latent.frames import EDGE

#: A parameter or reported quantity, and a flat position in it.
type Place = tuple[str, int]


def entry_places(model: Latent) -> dict[str, Place]:
    """Those of the rows of a fit's ``parameters``."""
    if isinstance(model, FormulaLatent):
        return model.parameter_places
    return {
        entry: (name, j)
        for name, shape in model.layout.shapes.items()
        if name not in model.random
        for j, entry in enumerate(entry_names(name, shape))
    }


def _linearised(model: Latent, point: Floats, places: list[Place]) -> tuple[Floats, list[Any]]:
    found = model.linearised(point)
    values = np.array([found[name][0].flat[j] for name, j in places])
    return values, [found[name][1][[j]] for name, j in places]


def held_entries(model: Latent, point: Floats, held: Integers) -> dict[str, float]:
    """The value of each parameter that depends on these coordinates alone."""
    places = entry_places(model)
    values, slopes = _linearised(model, point, list(places.values()))
    rows = zip(places, values.tolist(), slopes, strict=True)
    return {entry: value for entry, value, row in rows if np.isin(row.indices, held).all()}


def named_places(model: Latent, theta: Mapping[Any, Any]) -> dict[Place, float]:
    """Values by entry, from those of entries or whole arrays."""
    places, found = entry_places(model), {}
    for key, value in theta.items():
        names = [entry for entry in places if entry.startswith((f"{key} ", f"{key}["))]
        if key not in places and not names:
            raise unknown("parameter", key, places)
        names = [key] if key in places else names
        try:
            numbers = np.broadcast_to(np.ravel(np.asarray(value, float)), len(names))
        except (TypeError, ValueError):
            raise InputError(f"theta gives {key} the value {value!r}; it needs numbers.") from None
        for name, number in zip(names, numbers.tolist(), strict=True):
            # A fit gives NaN for a correlation beside a variance of zero.
            found[places[name]] = 0.0 if name.startswith("corr ") and np.isnan(number) else number
    return found


def at_values(
    model: Latent, start: Floats, given: Mapping[Place, float]
) -> tuple[Floats, Integers]:
    """By Newton's method: a point with these values, and the coordinates that they depend on."""
    point, places, wanted = start.copy(), list(given), np.array(list(given.values()))
    is_warped = warped(model)
    is_capped = is_warped & np.isfinite(model.layout.upper)
    point[is_capped] = point[is_capped].clip(-3, 3)
    values, slopes = _linearised(model, point, places)
    held = np.unique(np.concatenate([np.arange(0), *(row.indices for row in slopes)]))
    if not given:
        return point, held
    sizes = np.where(wanted, np.abs(wanted), np.abs(values))
    reach = np.where(is_warped[held], 1, np.inf)
    # A value on its bound is approached until it is as near as rounding allows.
    for _ in range(100 if np.isfinite(wanted).all() else 0):
        if (np.abs(values - wanted) <= np.where(wanted, 1e-9, np.exp(-EDGE)) * sizes).all():
            return point, held
        matrix = np.vstack([row[:, held].toarray() for row in slopes])
        rates = np.linalg.norm(matrix, axis=1) + 1e-300
        gaps = np.where(np.abs(values - wanted) > 1e-10 * sizes, wanted - values, 0.0)
        step = np.linalg.lstsq(matrix / rates[:, None], gaps / rates)[0]
        point[held] += np.clip(step, -reach, reach)
        values, slopes = _linearised(model, point, places)
    worst = np.nan_to_num(np.abs(values - wanted) / sizes, nan=np.inf).argmax()
    name = next(entry for entry, place in entry_places(model).items() if place == places[worst])
    raise InputError(f"theta gives {name} the value {wanted[worst]:g}, which it cannot have.")
