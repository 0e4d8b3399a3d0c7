"""A user's neighbours, covariance or precision, as a field on a grouping factor's levels."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.linalg import cho_factor, cho_solve

from marglik.errors import InputError, unknown
from marglik.models.coding import match
from marglik.models.random_terms import Grouping, RandomTerm
from marglik.models.structured.fields import Autoregression, Field, Known, Leroux
from marglik.numerics.arrays import Integers
from marglik.numerics.sparse_symmetric import MAX_DENSE

_GRAPHS = {"car": Autoregression, "leroux": Leroux}
_FORMS = (
    "Give a square table with the levels as its labels, a table of pairs (level, level, value), or "
    "(matrix, levels)."
)


def with_matrices(
    terms: tuple[RandomTerm, ...], given: Mapping[str, Any], notes: list[str]
) -> tuple[RandomTerm, ...]:
    """The terms with the ``neighbours``, ``covariance`` and ``precision`` that are for them."""
    plain = {term.group: term for term in terms if term.field is None}
    spatial = [group for group, term in plain.items() if term.distribution.name in _GRAPHS]
    chosen: dict[str, tuple[Grouping, Field]] = {}
    for kind, matrices in given.items():
        if matrices is not None and not isinstance(matrices, Mapping):
            groups = spatial if kind == "neighbours" and spatial else list(plain)
            if len(groups) != 1:
                raise InputError(
                    f"{kind} must be for one grouping factor, as in (1 | g), and the formula has "
                    f"{len(groups)}. Name it: {kind}={{'g': ...}} (--{kind} g=FILE)."
                )
            matrices = {groups[0]: matrices}
        for group, matrix in (matrices or {}).items():
            if group not in plain:
                raise unknown("grouping factor", group, plain)
            law = plain[group].distribution.name
            if group in chosen or law not in ("normal", *(_GRAPHS if kind == "neighbours" else ())):
                other = "another matrix" if group in chosen else f"{law} effects"
                raise InputError(f"{group} cannot have both {kind} and {other}; remove one.")
            chosen[group] = _field(kind, law, matrix, plain[group].grouping, notes)
    if lacking := [group for group in spatial if group not in chosen]:
        raise InputError(
            f"The effects of {lacking[0]} need a map: give neighbours= (--neighbours FILE) a table "
            "of the pairs of levels that touch."
        )
    return tuple(
        replace(term, grouping=chosen[term.group][0], field=chosen[term.group][1])
        if term.field is None and term.group in chosen
        else term
        for term in terms
    )


def _field(
    kind: str, law: str, given: Any, grouping: Grouping, notes: list[str]
) -> tuple[Grouping, Field]:
    """The levels are the data's, then those that only the matrix has."""
    what = f"The {kind} of {grouping.name}"
    matrix, labels = _labelled(given, grouping, what, kind == "neighbours")
    if len(grouping.keys) > 1:
        raise InputError(f"{what} needs one column to group by; make one of {grouping.name}.")
    places = match(grouping.labels, labels)
    if len(lost := grouping.labels[places < 0]):
        if kind != "neighbours" or 2 * len(lost) > len(grouping):
            raise InputError(
                f"{what} lacks {len(lost):,} of the data's levels, starting with {lost[0]!r}; its "
                f"own start with {labels[0]!r}. Make the labels agree."
            )
        notes.append(
            f"{len(lost):,} level(s) of {grouping.name} have no neighbours, starting with "
            f"{str(lost[0])!r}."
        )
        places[places < 0] = len(labels) + np.arange(len(lost))
        matrix = sparse.block_diag([matrix, sparse.csr_array((len(lost),) * 2)], format="csr")
    others = np.setdiff1d(np.arange(len(labels)), places)
    order = np.concatenate([places, others])
    matrix = sparse.csr_array(matrix[order][:, order])
    if len(others):
        keys = grouping.labels.append(labels[others]).to_numpy()
        grouping = replace(grouping, keys=(keys,))
        notes.append(f"{len(others):,} level(s) of {grouping.name} are only in its {kind}.")
    if kind == "neighbours":
        if matrix.diagonal().any() or (matrix.data < 0).any() or not matrix.data.any():
            raise InputError(f"{what} must join different levels, with positive weights.")
        return grouping, _GRAPHS.get(law, Autoregression)(matrix)
    try:
        field = Known(matrix if kind == "precision" else _inverse(matrix, what))
        if (field.variances(0.0) * field.matrix.diagonal()).max() > 1e10:
            raise np.linalg.LinAlgError
    except np.linalg.LinAlgError:
        raise InputError(
            f"{what} is not positive definite. If it is only singular, add a small number, such "
            "as 1e-6 of its size, to the diagonal."
        ) from None
    return grouping, field


def _labelled(given: Any, grouping: Grouping, what: str, is_graph: bool) -> tuple[Any, pd.Index]:
    """A sparse symmetric matrix and the labels of its rows."""
    try:
        if hasattr(given, "columns"):
            is_pandas = isinstance(given, pd.DataFrame)
            table = given if is_pandas else pd.DataFrame(given.to_dict(as_series=False))
            matrix, labels = _from_table(table, what, is_graph)
        elif isinstance(given, tuple) and len(given) == 2 and np.ndim(given[0]) == 2:
            matrix, labels = sparse.csr_array(given[0], dtype=float), pd.Index(given[1])
        elif is_graph and not sparse.issparse(given) and np.shape(given)[1:] == (2,):
            matrix, labels = _from_pairs(pd.DataFrame(given), what)
        else:
            matrix = sparse.csr_array(given, dtype=float)
            labels = _numbered(matrix.shape[0], grouping, what)
    except InputError:
        raise
    except (TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{what} cannot be read: {error}. {_FORMS}") from None
    if matrix.shape != (len(labels),) * 2 or not labels.is_unique:
        raise InputError(f"{what} must be square, with one row for each of its labels. {_FORMS}")
    if not np.isfinite(matrix.data).all():
        raise InputError(f"{what} has a missing or infinite entry; correct it.")
    if np.abs((skew := matrix - matrix.T).data).max(initial=0) > 1e-6 * np.abs(matrix.data).max(
        initial=0
    ):
        raise InputError(f"{what} is not symmetric; make it so, with no scaling of its rows.")
    return matrix - skew / 2 if skew.nnz else matrix, labels


def _numbered(size: int, grouping: Grouping, what: str) -> pd.Index:
    """A bare matrix is in the order of levels that count its rows, from 0 or from 1."""
    choices = [pd.RangeIndex(first, first + size) for first in (0, 1)]
    fitting = [labels for labels in choices if (match(grouping.labels, labels) >= 0).all()]
    if len(fitting) != 1:
        raise InputError(f"{what} does not say which row is for which level. {_FORMS}")
    return fitting[0]


def _from_table(table: pd.DataFrame, what: str, is_graph: bool) -> tuple[Any, pd.Index]:
    rows, width = table.shape
    if width == rows + 1 and _places(pd.Index(table.iloc[:, 0]), table.columns[1:]) is not None:
        table = table.set_index(table.columns[0])
    if rows == table.shape[1] and (order := _places(table.index, table.columns)) is not None:
        return sparse.csr_array(table.to_numpy(float)[:, order]), table.index
    if width == 3 or (width == 2 and is_graph):
        return _from_pairs(table, what)
    if rows == width and isinstance(table.index, pd.RangeIndex):
        return sparse.csr_array(table.to_numpy(float)), table.columns
    raise InputError(f"{what} is a table of {rows:,} rows and {width:,} columns. {_FORMS}")


def _places(labels: pd.Index, known: pd.Index) -> Integers | None:
    """Where each label is, if they are those that are known in some order."""
    places = match(labels, known)
    return places if np.array_equal(np.sort(places), np.arange(len(known))) else None


def _from_pairs(table: pd.DataFrame, what: str) -> tuple[Any, pd.Index]:
    """Each pair may be listed once, or both ways round."""
    columns = [column.to_numpy() for _, column in table.items()]
    if any(pd.isna(column).any() for column in columns):
        raise InputError(f"{what} has a missing value; correct or remove its row.")
    codes, labels = pd.factorize(np.concatenate(columns[:2]))
    low, high = np.sort(codes.reshape(2, -1), axis=0)
    values = columns[2].astype(float) if len(columns) == 3 else np.ones(len(table))
    _, first, which = np.unique(low * len(labels) + high, return_index=True, return_inverse=True)
    if (differs := ~np.isclose(values, values[first][which], 1e-6, 0.0)).any():
        pair = " and ".join(map(str, table.to_numpy(object)[differs.argmax(), :2]))
        raise InputError(f"{what} gives {pair} two values; keep one.")
    shares = values[first] * np.where(low == high, 0.5, 1.0)[first]
    half = sparse.csr_array((shares, (low[first], high[first])), (len(labels),) * 2)
    return half + half.T, pd.Index(labels)


def _inverse(covariance: Any, what: str) -> Any:
    """Block by block, without the entries that are rounding: a pedigree's inverse is sparse."""
    from scipy.sparse.csgraph import connected_components

    owners = connected_components(covariance, directed=False)[1]
    order, sizes = np.argsort(owners, kind="stable"), np.bincount(owners)
    if sizes.max() > MAX_DENSE:
        raise InputError(f"{what} links over {MAX_DENSE:,} levels; give its sparse precision.")
    ordered, blocks = covariance[order][:, order], []
    for end, size in zip(sizes.cumsum(), sizes, strict=True):
        block = ordered[end - size : end, end - size : end].toarray()
        inverse = cho_solve(cho_factor(block), np.eye(size))
        scales = np.sqrt(inverse.diagonal())
        inverse = (inverse + inverse.T) / 2
        inverse[np.abs(inverse) < 1e-13 * np.outer(scales, scales)] = 0.0
        blocks.append(sparse.coo_array(inverse))
    back = np.argsort(order)
    return sparse.csr_array(sparse.block_diag(blocks, format="csr"))[back][:, back]
