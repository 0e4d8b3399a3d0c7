"""A model as its constructor's arguments and the columns that it reads."""

from typing import Any

import numpy as np
import pandas as pd

from marglik.errors import InputError
from marglik.models.model import Model
from marglik.models.own_latent import LatentModel

_CLASSES: dict[str, Any] = {"Model": Model, "LatentModel": LatentModel}


def record_of(model: Model | LatentModel) -> dict[str, Any]:
    """What ``model_from`` takes."""
    if type(model) is LatentModel:
        arguments = model.arguments | {"data": dict(model.data)}
        return {"class": "LatentModel", "arguments": arguments, "response": None}
    if type(model) is not Model:
        raise InputError(f"Cannot save a {type(model).__name__}: a file cannot hold its code.")
    return _formula_record(model)


def _formula_record(model: Model) -> dict[str, Any]:
    """It is tried at once, so that no file is written in vain."""
    coding = model.coding
    columns = {name: column.array for name, column in coding.columns.items()}
    arguments = model.arguments | {"priors": model.priors, "functions": dict(coding.functions)}
    arguments["data"] = pd.DataFrame(columns, coding.index)
    record: dict[str, Any] = {"class": "Model", "arguments": arguments, "response": None}
    again = model_from(record)
    if np.array_equal(again.rows, model.rows) and not _same(again.response.y, model.response.y):
        record["response"] = model.response.y
        again = again.with_response(model.response.y)
    if not _same(_arrays(again), _arrays(model)):
        raise InputError(
            "Cannot save this model: its formula, data and arguments no longer give it. Make it "
            "anew with Model(...), and do not change its arrays afterwards."
        )
    return record


def model_from(record: dict[str, Any]) -> Any:
    """The model again. ``response`` is one that has replaced the data's own."""
    model = _CLASSES[record["class"]](**record["arguments"])
    return model if record["response"] is None else model.with_response(record["response"])


def _arrays(model: Model) -> list[Any]:
    designs = [model.design, model.dispersion, *(term.design for term in model.random)]
    parts = [[list(d.names), d.matrix, d.offset] for d in designs if d is not None]
    return [model.rows, list(model.response[:3]), parts, [t.grouping.codes for t in model.random]]


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, list):
        return len(first) == len(second) and all(map(_same, first, second))
    return first == second if isinstance(first, str) else np.array_equal(first, second, True)
