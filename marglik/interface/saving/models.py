"""A model as its constructor's arguments and the columns that it reads."""

from typing import Any

import numpy as np
import pandas as pd

from marglik.errors import InputError
from marglik.models.model import Model
from marglik.models.nonlinear import NonlinearModel
from marglik.models.own_latent import LatentModel

_CLASSES: dict[str, Any] = {kind.__name__: kind for kind in (Model, NonlinearModel, LatentModel)}


def record_of(model: Any) -> dict[str, Any]:
    """What ``model_from`` takes. ``response`` is one that has replaced the data's own."""
    name = type(model).__name__
    if _CLASSES.get(name) is not type(model):
        raise InputError(f"Cannot save a {name}: a file cannot hold its code.")
    record: dict[str, Any] = {"class": name, "arguments": dict(model.arguments), "response": None}
    if isinstance(model, LatentModel):
        record["arguments"]["data"] = dict(model.data)
    elif isinstance(model, NonlinearModel):
        record["response"] = model.y
    else:
        _complete(record, model)
    return record


def model_from(record: dict[str, Any]) -> Any:
    """The model again."""
    model = _CLASSES[record["class"]](**record["arguments"])
    return model if record["response"] is None else model.with_response(record["response"])


def changed() -> InputError:
    """The error for a model that its record would not give again."""
    return InputError(
        "Cannot save this model: its formula, data and arguments no longer give it. Make it anew, "
        "and do not change it or its arrays afterwards."
    )


def _complete(record: dict[str, Any], model: Model) -> None:
    """Add a formula model's data, and try the record, so that no file is written in vain."""
    coding = model.coding
    data = pd.DataFrame({name: own.array for name, own in coding.columns.items()}, coding.index)
    record["arguments"] |= {
        "data": data,
        "priors": model.priors,
        "functions": dict(coding.functions),
    }
    again = model_from(record)
    if np.array_equal(again.rows, model.rows) and not _same(again.response.y, model.response.y):
        y = model.response.y
        # Survival times that have no start hold -inf for it.
        record["response"] = y[:, np.isfinite(y).all(axis=0)] if y.ndim == 2 else y
        again = again.with_response(record["response"])
    if model.held or not _same(_arrays(again), _arrays(model)):
        raise changed()


def _arrays(model: Model) -> list[Any]:
    designs = [model.design, model.dispersion, *(term.design for term in model.terms)]
    parts = [[list(d.names), d.matrix, d.offset] for d in designs if d is not None]
    return [model.rows, list(model.response[:3]), parts, [t.grouping.codes for t in model.terms]]


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, list):
        return len(first) == len(second) and all(map(_same, first, second))
    return first == second if isinstance(first, str) else np.array_equal(first, second, True)
