"""The user's table, and what each of its columns means: number, logical or factor."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from marglik.errors import InputError, unknown
from marglik.numerics.arrays import Integers

# Numbers are float arrays, logicals are bool arrays, and factors are categoricals.
type Values = NDArray[Any] | pd.Categorical[Any]

# Terminal colour codes, NUL and zero-width spaces.
_UNSEEN = re.compile(r"\x1b\[[\d;]*m|[\x00\u200b\ufeff]")
_STRAIGHT = str.maketrans("‘’“”–", "''\"\"-")
# Keys in a frame's attrs: the columns whose file wrote one number in two ways, and those left text.
RESPELLED, AS_TEXT = "marglik_respelled", "marglik_as_text"
_BARE_NAME = re.compile(r"[^\W\d][\w.]*")
_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]* ?[^\d.,]{1,8}")
_NUMBER_AS_TEXT = re.compile(r"\s*[-+−]?[$€£]?[\d.,' ]*\d[\d.,]*([eE][-+]?\d+)?\s*%?\s*")


class Levels(NamedTuple):
    """A column as its distinct values, in order, and each row's place among them."""

    codes: Integers
    values: NDArray[Any]


class Table:
    """Named columns of a pandas or polars frame, or of a dict, converted when first asked for."""

    def __init__(self, data: Any) -> None:
        if isinstance(data, Mapping):
            try:
                data = pd.DataFrame(data)
            except ValueError as error:
                raise InputError(f"The data do not form a table: {error}.") from None
        if hasattr(type(data), "collect"):
            data = data.collect()
        if not hasattr(data, "columns"):
            raise InputError(
                f"data must be a pandas or polars DataFrame, not {type(data).__name__}. "
                "Read a file with marglik.read_table(path)."
            )
        if len(data) == 0:
            raise InputError("The data have no rows; give a table with at least one.")
        self._data, self._length = data, len(data)
        labels = data.columns.tolist() if isinstance(data, pd.DataFrame) else data.columns
        self._labels = {str(label): label for label in labels}
        self._counts = Counter(map(str, labels))
        self.names = list(self._labels)

    def __len__(self) -> int:
        return self._length

    def require_labels(self, name: str) -> None:
        """Refuse to take levels from a column in which reading a file has merged two."""
        if pair := getattr(self._data, "attrs", {}).get(RESPELLED, {}).get(name):
            raise InputError(
                f"Column {name!r} has both {pair[0]} and {pair[1]}, which are one number. If they "
                "are one label, write them alike; if two, put a letter before every label."
            )

    def is_text_of_file(self, name: str) -> bool:
        """Whether the column is text by a file's spelling, and not by the user's choice."""
        return name in getattr(self._data, "attrs", {}).get(AS_TEXT, ())

    def require_order(self, role: str, values: object) -> None:
        """Refuse a Series that says one thing by its positions and another by its labels."""
        if not (isinstance(values, pd.Series) and isinstance(self._data, pd.DataFrame)):
            return
        if is_reordered(values.index, self._data.index):
            raise InputError(
                f"{role} has the data's row labels in another order. Give it as a column of the "
                "data, or as an array in the order of their rows."
            )

    def __getitem__(self, name: str) -> pd.Series:
        if name not in self._labels:
            error = unknown("column", name, self.names)
            if isinstance(self._data, pd.DataFrame) and self._data.head(20).isin([name]).any(
                axis=None
            ):
                raise InputError(
                    f"{error} {name!r} stands among the values. If a title is above the names, "
                    "delete it, or set skip to the number of rows above them."
                )
            raise error
        if self._counts[name] > 1:
            raise InputError(f"{self._counts[name]} columns are named {name!r}; rename them.")
        column = self._data[self._labels[name]]
        if isinstance(column, pd.Series):
            return column
        if levels := list(getattr(column.dtype, "categories", ()) if _is_enum(column) else ()):
            return pd.Series(pd.Categorical(column.to_list(), categories=levels))
        if _is_integer_with_gaps(column):  # As floats, long identifiers would merge.
            return pd.Series(pd.array(column.to_list()))
        return pd.Series(column.to_numpy())


def is_reordered(labels: pd.Index, others: pd.Index) -> bool:
    """Whether two indexes hold the same distinct labels in different orders."""
    if len(labels) != len(others) or labels.equals(others):
        return False
    return labels.is_unique and labels.nlevels == others.nlevels and bool(labels.isin(others).all())


def _is_integer_with_gaps(column: Any) -> bool:
    return type(column.dtype).__name__ in ("Int64", "UInt64") and column.null_count() > 0


def _is_enum(column: Any) -> bool:
    return type(column.dtype).__name__ == "Enum"


def read_column(name: str, column: pd.Series) -> Values:
    """A column without missing values as numbers, logicals or a factor of the levels it holds."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf":
        return np.asarray(column.values, dtype=float)
    if isinstance(column.dtype, pd.CategoricalDtype):
        return pd.Categorical(column).remove_unused_categories()
    kind = pd.api.types.infer_dtype(column)
    if kind == "boolean":
        return column.to_numpy(bool)
    if kind in ("integer", "floating", "mixed-integer-float", "decimal"):
        return column.to_numpy(float)
    if kind == "string":
        codes, values = read_levels(name, column)
        return pd.Categorical.from_codes(codes, pd.Index(values), validate=False)
    if kind in ("mixed", "mixed-integer"):
        return pd.Categorical(column.astype(str))
    raise InputError(
        f"Column {name!r} holds {kind} values; convert them to numbers (such as days since a "
        "start date) or to text."
    )


def read_levels(name: str, column: "pd.Series | Values") -> Levels:
    """A grouping column, keyed by its own values: long identifiers never pass through floats."""
    array: Any = column.array if isinstance(column, pd.Series) else column
    if isinstance(array, pd.Categorical):
        codes, used = read_levels(name, array.codes)
        return Levels(codes, np.asarray(array.categories)[used])
    if isinstance(array.dtype, pd.StringDtype):  # Arrow's strings need no Python objects.
        codes, labels = pd.factorize(array, sort=True)
        return Levels(codes, np.asarray(labels, object))
    array = np.asarray(array)
    if array.ndim == 1 and array.dtype.kind == "i":
        least, most = int(array.min()), int(array.max())
        if most - least < 8 * len(array):  # Counting is faster than hashing.
            shifted = array.astype(np.int64) - least
            present = np.bincount(shifted) > 0
            return Levels((present.cumsum() - 1)[shifted], present.nonzero()[0] + least)
    try:
        codes, values = pd.factorize(array)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be one column of labels to group by.") from None
    if values.dtype.kind == "f" and np.isfinite(values).all() and not (values % 1).any():
        if np.spacing(largest := np.abs(values).max()) > 1:
            raise InputError(
                f"{name} holds labels such as {largest:.0f} as floating-point numbers, which round "
                "neighbouring labels to one. Give it as text or integers; in a file, remove the "
                "rows where it is empty."
            )
        values = values.astype(np.int64)
    try:
        order = values.argsort()
    except TypeError:
        order = np.argsort([repr(value) for value in values])
    return Levels(order.argsort()[codes], values[order])


def lookalikes(name: str, levels: Iterable[str]) -> str:
    """A sentence that names two levels which are probably one, or nothing."""
    spellings: dict[str, str] = {}
    for level in levels:
        seen = normalize("NFKC", _UNSEEN.sub("", level)).translate(_STRAIGHT)
        plain = " ".join(seen.casefold().split()).removesuffix(".")
        if (first := spellings.setdefault(plain, level)) != level:
            return (
                f"Column {name!r} has levels {first!r} and {level!r}, which differ only in case, "
                "spaces, a final stop, unseen characters or the encoding of a letter."
            )
    return ""


def check_text(name: str, used: pd.Categorical, whole: pd.Series, is_from_file: bool) -> None:
    """Refuse text that was probably meant as numbers, or that spells one level in two ways.

    ``whole`` also has the dropped rows, where the word that made the column text may stand.
    """
    term = name if _BARE_NAME.fullmatch(name) else f"`{name}`"
    if alike := lookalikes(name, map(str, used.categories.tolist())):
        raise InputError(f"{alike} Make them the same, or write factor({term}) to keep them apart.")
    counts = whole.dropna().astype(str).value_counts(sort=False)
    levels, rows = counts.index.tolist(), counts.to_numpy()
    numeric = np.array([bool(_NUMBER_AS_TEXT.fullmatch(level)) for level in levels])
    if numeric @ rows <= rows.sum() / 2 and numeric.sum() <= max(3, len(levels) / 2):
        # Doses such as "5 mg" are levels, but measurements with a unit hardly repeat.
        measured = [level for level in levels if _WITH_UNIT.fullmatch(level)]
        if len(measured) <= max(5, rows.sum() / 2):
            return
        cause = f"holds numbers with a unit, such as {measured[0]!r}. Remove the unit"
    elif not numeric.all():
        word = levels[numeric.argmin()]
        row = (whole.astype(str) == word).to_numpy().argmax() + 1
        cause = f"holds numbers and the text {word!r} in row {row}. Correct or empty it"
    elif odd := [level for level in levels if not (level.isascii() and level.isdigit())]:
        example = next((level for level in odd if "," in level or "." in level), odd[0])
        cause = (
            f"holds numbers stored as text, such as {example!r}. Write them as plain numbers "
            "(for a file with decimal commas, set decimal to ','; with decimal points, to '.')"
        )
    elif is_from_file:
        example = max(levels, key=lambda level: (level[0] == "0", len(level)))
        cause = f"holds codes such as {example!r}. Write as.numeric({term}) if they are numbers"
    else:
        return
    raise InputError(f"Column {name!r} {cause}, or write factor({term}) if it is a factor.")


def plain_name(name: str) -> str:
    """A column's name as it would be typed: composed accents, and no line break or odd space."""
    return re.sub(r"\s*[\r\n\u00a0]\s*", " ", normalize("NFC", _UNSEEN.sub("", name))).strip()


def as_factor(values: Values) -> "pd.Categorical[Any]":
    """Any column as a factor, with its levels spelled as R spells them."""
    factor = values if isinstance(values, pd.Categorical) else pd.Categorical(values)
    if factor.categories.inferred_type == "string":
        return factor
    return factor.rename_categories(_spell)


def _spell(level: object) -> str:
    if isinstance(level, bool | np.bool_):
        return str(level).upper()
    if isinstance(level, float):
        return str(int(level)) if level.is_integer() else repr(float(level))
    return str(level)
