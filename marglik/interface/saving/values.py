"""Values as JSON beside two long vectors. Reading makes only plain values and listed classes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from marglik.errors import InputError
from marglik.models.expressions import Functions

type Node = Any

# The kinds of array that are stored as numbers, dates and durations among them.
_NUMERIC = "biufMm"


def public_classes() -> dict[str, type]:
    """The dataclasses that users can name. Being public, their fields are as stable as a file."""
    import marglik

    found = {name: getattr(marglik, name) for name in marglik.__all__}
    return {name: c for name, c in found.items() if isinstance(c, type) and is_dataclass(c)}


class Writer:
    """Turns values into nodes, and collects their arrays."""

    def __init__(self) -> None:
        self._parts: dict[str, list[np.ndarray]] = {"floats": [], "integers": []}
        self._classes = public_classes()

    def vectors(self) -> dict[str, np.ndarray]:
        """The arrays so far, end to end."""
        return {name: np.concatenate(parts) for name, parts in self._parts.items() if parts}

    def node(self, value: Any, name: str = "") -> Node:
        """JSON's own values stand for themselves; any other is an object with a ``type``."""
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            value = value.item()
        match value:
            case float() if not math.isfinite(value):
                return {"type": "float", "text": str(value)}
            case None | bool() | int() | float() | str():
                return value
            case list() | range() | set() | frozenset():
                return [self.node(item, name) for item in value]
            case tuple():
                return {"type": "tuple", "items": self.node(list(value), name)}
            case _ if sparse.issparse(value):
                cells = sparse.coo_array(value)
                return self._of("sparse", values=cells.data, at=cells.coords, shape=cells.shape)
            case Mapping():
                items = [[self.node(k, name), self.node(v, str(k))] for k, v in value.items()]
                return {"type": "dict", "items": items}
            case pd.DataFrame():
                columns = [column.array for _, column in value.items()]
                return self._of("table", index=value.index, names=value.columns, columns=columns)
            case pd.Series():
                return self._of("series", index=value.index, name=value.name, values=value.array)
            case pd.Index():
                return self._index(value)
            case np.ndarray() | pd.api.extensions.ExtensionArray():
                return self._array(value, name)
        if self._classes.get(kind := type(value).__name__) is type(value):
            own = {
                f.name.lstrip("_"): getattr(value, f.name)
                for f in fields(self._classes[kind])
                if f.init
            }
            return {"type": "class", "name": kind, "fields": self.named(own)}
        if callable(value):
            return {"type": "function", "name": name}
        raise InputError(f"Cannot save {name or 'this'}: a file cannot hold a {kind}.")

    def named(self, values: Mapping[str, Any]) -> dict[str, Node]:
        """A node for each value."""
        return {name: self.node(value, name) for name, value in values.items()}

    def _of(self, kind: str, **parts: Any) -> Node:
        return {"type": kind} | self.named(parts)

    def _index(self, index: pd.Index) -> Node:
        if isinstance(index, pd.RangeIndex):
            return self._of("range", limits=[index.start, index.stop, index.step], name=index.name)
        levels = [index.get_level_values(j).array for j in range(index.nlevels)]
        return self._of("index", levels=levels, names=list(index.names))

    def _array(self, array: Any, name: str) -> Node:
        if isinstance(array, pd.Categorical):
            own = {"codes": array.codes, "levels": array.categories, "ordered": array.ordered}
            return self._of("factor", **own)
        if isinstance(array.dtype, pd.DatetimeTZDtype):
            return self._of("zoned", utc=array.tz_convert(None), zone=str(array.tz))
        if type(array) is pd.arrays.NumpyExtensionArray or isinstance(array.dtype, np.dtype):
            array = np.asarray(array)
        if not isinstance(array, np.ndarray) or array.dtype.kind in "OU":
            # Text, and numbers with pandas' own missing value: each distinct one is written once.
            codes, labels = pd.factorize(array.ravel())
            labels = [self._label(label, name) for label in labels.tolist()]
            node = self._of("labels", codes=codes.reshape(array.shape))
            return node | {"labels": labels, "dtype": _label_dtype(array)}
        if array.dtype.kind not in _NUMERIC:
            raise InputError(f"Cannot save {name}: a file cannot hold {array.dtype} values.")
        vector, dtype = (
            ("floats", np.float64) if array.dtype.kind == "f" else ("integers", np.int64)
        )
        place = {"in": vector, "start": sum(map(len, self._parts[vector])), "shape": [*array.shape]}
        self._parts[vector].append(array.astype(dtype, copy=False).ravel())
        return {"type": "array", "dtype": array.dtype.name} | place

    def _label(self, label: Any, name: str) -> Node:
        if isinstance(label, date | Decimal):
            kind = "time" if isinstance(label, datetime) else type(label).__name__.lower()
            return {"type": kind, "text": str(label)}
        return self.node(label, name)


_FROM_TEXT: dict[str, Callable[[str], Any]] = {"float": float, "decimal": Decimal}
_FROM_TEXT |= {"date": date.fromisoformat, "time": pd.Timestamp}
# For text, None lets pandas choose as it does for any list of strings.
_LABEL_DTYPES = {"text": None, "integer": "Int64", "unsigned": "UInt64"}
_LABEL_DTYPES |= {"number": "Float64", "logical": "boolean"}


def _label_dtype(array: Any) -> str:
    if isinstance(array, np.ndarray):
        return "object"
    by_kind = {"i": "integer", "u": "unsigned", "f": "number", "b": "logical"}
    is_text = pd.api.types.is_string_dtype(array.dtype)
    return "text" if is_text else by_kind.get(array.dtype.kind, "object")


class Reader:
    """The inverse of ``Writer``. A function of the user's is looked up in ``functions``."""

    def __init__(self, vectors: Mapping[str, np.ndarray], functions: Functions) -> None:
        self._vectors, self._functions, self._classes = vectors, functions, public_classes()

    def named(self, nodes: Mapping[str, Node]) -> dict[str, Any]:
        """The value of each node."""
        return {name: self.value(node) for name, node in nodes.items()}

    def value(self, node: Node) -> Any:
        """What a node stands for."""
        if isinstance(node, list):
            return [self.value(item) for item in node]
        if not isinstance(node, dict):
            return node
        if node["type"] == "class":
            kind, given = self._classes[node["name"]], self.named(node["fields"])
            names = {field.name.lstrip("_"): field.name for field in fields(kind)}
            return kind(**{names[name]: value for name, value in given.items()})
        match self.named(node):
            case {"type": kind, "text": text}:
                return _FROM_TEXT[kind](text)
            case {"type": "tuple", "items": items}:
                return tuple(items)
            case {"type": "dict", "items": items}:
                return dict(items)
            case {"type": "array", "dtype": dtype, "in": vector, "start": start, "shape": shape}:
                if np.dtype(dtype).kind in _NUMERIC:
                    flat = self._vectors[vector][start : start + math.prod(shape)]
                    return flat.astype(dtype).reshape(shape)
            case {"type": "sparse", "values": values, "at": at, "shape": shape}:
                return sparse.coo_array((values, at), shape).tocsr()
            case {"type": "labels", "codes": codes, "labels": labels, "dtype": dtype}:
                cells = np.fromiter([*labels, None], object)[codes]
                return (
                    cells
                    if dtype == "object"
                    else pd.Series(cells, dtype=_LABEL_DTYPES[dtype]).array
                )
            case {"type": "factor", "codes": codes, "levels": levels, "ordered": ordered}:
                return pd.Categorical.from_codes(codes, levels, ordered)
            case {"type": "zoned", "utc": utc, "zone": zone}:
                return pd.DatetimeIndex(utc, tz="UTC").tz_convert(zone).array
            case {"type": "range", "limits": limits, "name": name}:
                return pd.RangeIndex.from_range(range(*limits), name=name)
            case {"type": "index", "levels": [level], "names": [name]}:
                return pd.Index(level, name=name, tupleize_cols=False)
            case {"type": "index", "levels": levels, "names": names}:
                return pd.MultiIndex.from_arrays(levels, names=names)
            case {"type": "series", "index": index, "name": name, "values": values}:
                return pd.Series(values, index, name=name)
            case {"type": "table", "index": index, "names": names, "columns": columns}:
                return pd.DataFrame(dict(enumerate(columns)), index).set_axis(names, axis=1)
            case {"type": "function", "name": name}:
                if name not in self._functions:
                    raise InputError(
                        f"The model needs your function {name}, and a file holds no code. Give it "
                        f"again: load(path, functions={{{name!r}: ...}})."
                    )
                return self._functions[name]
        raise ValueError(f"it has a value of the unknown type {node['type']!r}")
