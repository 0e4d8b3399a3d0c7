"""A model's values, with some parameters set by the names that a fit gives them."""

import math
from collections.abc import Mapping
from itertools import combinations
from numbers import Real
from typing import Any

import numpy as np

from marglik.errors import InputError, unknown
from marglik.models.structured.formula_latent import FormulaLatent
from marglik.models.structured.terms import Effects
from marglik.numerics.arrays import Floats


def with_chosen(latent: FormulaLatent, point: Floats, chosen: Any, held: bool) -> dict[str, Any]:
    """The values at a point, but for those ``chosen``. The effects may be ``held``."""
    values: dict[str, Any] = latent.values_at(point)
    if chosen is None:
        return values
    if not isinstance(chosen, Mapping) or not all(isinstance(v, Real) for v in chosen.values()):
        raise InputError("For this model, parameters must be a dict of one number for each name.")
    for entry, value in chosen.items():
        if entry not in latent.parameter_places:
            raise unknown("parameter", entry, latent.parameter_places)
        name, j = latent.parameter_places[entry]
        if held and name not in ("coef", "dispersion", latent.scale):
            raise InputError(f"{entry} would move the effects that are held; drop conditional.")
        if name.startswith(("ar1_rho", "car_rho")):
            values[entry] = latent.model.holding(entry, value).held[entry]
        elif (own := name if name in values else entry) in values:
            least = latent.layout.lower[latent.spans[own].start]
            if not least < value < math.inf:
                raise InputError(f"{entry} must be finite and above {least:g}, not {value!r}.")
            values[own] = np.array(values[own], float)
            values[own].flat[j] = value
    for effects in latent.effects:
        values |= _covariance(effects, values, chosen)
    return values


def _covariance(effects: Effects, values: dict[str, Any], chosen: Any) -> dict[str, Floats]:
    """A term's own parameters, from its standard deviations and correlations."""
    term, width = effects.term, effects.width
    names = [f"sd {effects.group} {name}" for name in term.names]
    names += [f"corr {effects.group} {a},{b}" for a, b in combinations(term.names, 2)]
    if not any(name in chosen for name in names):
        return {}
    now = [*effects.deviations(values), *(effects.correlations(values) if width > 1 else ())]
    sds, pairs = np.split(np.array(list(map(chosen.get, names, now)), float), [width])
    matrix, (i, j) = np.eye(width), np.triu_indices(width, 1)
    matrix[i, j] = matrix[j, i] = pairs
    is_finite = np.isfinite(sds).all() and np.isfinite(pairs).all()
    if not is_finite or sds.min() < 0 or (turned := np.linalg.eigh(matrix))[0][0] < -1e-8:
        raise InputError(f"No covariance has those values of {'; '.join(names)}; correct them.")
    scales = np.array([term.distribution.scale(sd) for sd in sds])
    square = np.linalg.solve(effects.back, scales[:, None] * turned[1] * turned[0].clip(0) ** 0.5)
    root = np.linalg.qr(square.T, mode="r").T
    root *= np.where(root.diagonal() < 0, -1.0, 1.0)
    rests = np.sqrt(np.cumsum(root[:, ::-1] ** 2, axis=1))[:, ::-1]
    partials = (root / np.maximum(rests, 1e-300))[np.tril_indices(width, -1)]
    return {effects.sds: rests[:, 0], effects.partials: partials.clip(-1, 1)}
