"""Reading the user's files: libraries give the cells, and this finds the table among them."""

import csv
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from marglik.errors import InputError, unknown
from marglik.interface.cells import interpret, is_number
from marglik.models.columns import plain_name

_TOTAL = re.compile(r"(grand )?(totals?|sum)\W*", re.IGNORECASE)
_WORKBOOKS, _PARQUET = (".xlsx", ".xlsm", ".xls", ".ods"), (".parquet", ".pq")
# The rows in which the separator and the names are looked for.
_HEAD = 200


def read_table(
    path: str | PathLike[str],
    *,
    sep: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    skip: int | None = None,
) -> pd.DataFrame:
    """Read a delimited text file, a workbook (xlsx, xls, ods) or a Parquet file.

    Empty cells, ``NA`` and ``NaN`` are missing; any other text, such as ``None``, is a value.
    Codes such as ``007`` stay text.

    Parameters
    ----------
    sep
        The separator; by default a comma, semicolon, tab or bar, as the file shows.
    decimal
        The decimal mark, ``"."`` or ``","``; by default as the file's numbers show.
    encoding
        The text encoding; by default UTF-8, UTF-16 or Windows-1252, as the file shows.
    sheet
        The name of a workbook's sheet; by default the first that holds a table.
    skip
        The number of rows above the columns' names; by default a title is passed over.
    """
    suffix = Path(path).suffix.lower()
    given = {"sep": sep, "encoding": encoding, "decimal": decimal, "skip": skip, "sheet": sheet}
    _check_options(given, suffix)
    try:
        content = Path(path).expanduser().read_bytes()
        if suffix in _PARQUET:
            table = pd.read_parquet(io.BytesIO(content), engine="pyarrow")
            return _with_named_index(table).copy()  # Arrow's buffers are read-only.
        if suffix in _WORKBOOKS:
            names, cells = _sheet_cells(content, sheet, skip)
        else:
            names, cells, sep = _text_cells(_decoded(content, encoding), sep, skip)
        table = interpret(_without_blanks(names, cells), decimal, sep in (None, ","))
    except (OSError, ValueError, LookupError, csv.Error) as error:
        cause = getattr(error, "strerror", None) or str(error).rpartition("C error: ")[2]
        cause = re.sub(
            r"Expected \d+ fields in (line \d+).*", r"\1 has more fields than names", cause
        )
        cause = re.sub(r"EOF inside string", "a quotation mark is never closed,", cause)
        raise InputError(f"Cannot read {path}: {cause.strip().rstrip('.')}.") from None
    if _ends_in_totals(table):
        raise InputError(f"The last row of {path} holds totals, not data; delete it.")
    return table


def _check_options(given: dict[str, Any], suffix: str) -> None:
    unused = (
        given if suffix in _PARQUET else ["sep", "encoding"] if suffix in _WORKBOOKS else ["sheet"]
    )
    for name in unused:
        if given[name] is not None:
            raise InputError(f"{name} does not apply to a {suffix or 'text'} file; leave it out.")
    if given["decimal"] not in (None, ".", ","):
        raise unknown("decimal mark", given["decimal"], ".,")
    if given["skip"] is not None and not (isinstance(given["skip"], int) and given["skip"] >= 0):
        raise InputError(f"skip must be a number of rows, 0 or more, not {given['skip']!r}.")


def _with_named_index(table: pd.DataFrame) -> pd.DataFrame:
    """A column that pandas saved as its index is in the file, and a formula may name it."""
    named = [name for name in table.index.names if name is not None and name not in table]
    return table.reset_index(named)


def _decoded(content: bytes, encoding: str | None) -> str:
    from chardet import detect

    known = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]
    encoding = (
        encoding or detect(content, max_bytes=len(content) + 1, include_encodings=known)["encoding"]
    )
    with suppress(UnicodeError):
        if encoding and "\0" not in (text := content.decode(encoding)):
            return text.removeprefix("\ufeff")
    raise InputError(
        "it is not text in a known encoding. Save it as CSV in UTF-8, or give its encoding, such "
        "as 'cp1251'. Unpack a zip or gz file; name a workbook .xlsx, and a Parquet file .parquet"
    )


def _text_cells(
    text: str, sep: str | None, skip: int | None
) -> tuple[list[str], pd.DataFrame, str]:
    """The names, the cells below them, and the separator."""
    file = io.StringIO(text, newline=None)
    lines = list(islice(file, (skip or 0) + _HEAD))
    sep = {"\\t": "\t", "\\s+": " "}.get(sep or "", sep) or _separator(lines[skip or 0 :])
    if len(sep) != 1:
        raise InputError(f"sep must be one character, not {sep!r}")
    head = list(csv.reader(lines, delimiter=sep, skipinitialspace=True))
    above = _rows_above_names(head) if skip is None else skip
    if above >= len(head):
        return [], pd.DataFrame(), sep
    names, width = head[above], max(map(len, head)) + 1
    file.seek(0)
    options: dict[str, Any] = {"dtype": str, "na_filter": False, "skipinitialspace": True}
    cells = pd.read_csv(file, sep=sep, names=range(width), skiprows=above + 1, **options)
    beyond = cells.iloc[:, len(names) :].apply(lambda column: column.str.strip() != "")
    if names and (long := beyond.any(axis=1).to_numpy()).any():
        row = sep.join(cells.iloc[long.argmax()]).rstrip(sep)
        raise InputError(
            f"the row {row[:80]!r} has more fields than the {len(names)} names. Name every "
            "column, and put quotes round a value that holds the separator"
        )
    return names, cells.iloc[:, : len(names)], sep


def _separator(lines: list[str]) -> str:
    from clevercsv import Sniffer

    dialect = Sniffer().sniff("".join(filter(str.strip, lines))[:20_000], delimiters=",;\t|")
    return getattr(dialect, "delimiter", "") or ","


def _sheet_cells(
    content: bytes, sheet: str | None, skip: int | None
) -> tuple[list[str], pd.DataFrame]:
    from python_calamine import CalamineError

    try:
        with pd.ExcelFile(io.BytesIO(content), engine="calamine") as book:
            if sheet is not None and sheet not in book.sheet_names:
                raise unknown("sheet", sheet, map(str, book.sheet_names))
            read: Any = partial(pd.read_excel, book, header=None, dtype=str, na_filter=False)
            sheets = map(read, [sheet] if sheet else book.sheet_names)
            first = next(sheets)  # It may be a cover page.
            cells = next((s for s in chain([first], sheets) if min(s.shape) > 1), first)
    except CalamineError as error:
        raise InputError(f"it is not a sound workbook ({error})") from None
    above = _rows_above_names(cells.head(_HEAD).to_numpy().tolist()) if skip is None else skip
    return cells.iloc[above : above + 1].to_numpy().ravel().tolist(), cells.iloc[above + 1 :]


def _rows_above_names(head: Sequence[Sequence[str]]) -> int:
    """The names are the first row with a cell in each column that most rows fill."""
    filled = {i: {j for j, cell in enumerate(row) if cell.strip()} for i, row in enumerate(head)}
    filled = {i: columns for i, columns in filled.items() if columns}
    if not filled:
        return 0
    last = list(filled.values())[len(filled) // 2 :]
    usual = {j for j in set().union(*last) if 2 * sum(j in row for row in last) > len(last)}
    # R and pandas write row labels in a first column that has no name.
    first = next((i for i, columns in filled.items() if usual - {0} <= columns), min(filled))
    earlier = [i for i in filled if i < first]
    # A row of data is also full; the names then stand above it, with one of them left out.
    if earlier and any(is_number(cell.strip()) for cell in head[first]):
        fullest = max(reversed(earlier), key=lambda i: len(filled[i]))
        if len(filled[fullest]) > 1 or sum(map(is_number, head[first])) == len(filled[first]):
            return fullest
    return first


def _without_blanks(names: list[str], cells: pd.DataFrame) -> pd.DataFrame:
    """The named cells, less spaces about them, empty rows, and empty columns that have no name."""
    names = [plain_name(name) for name in names]
    if not any(names):
        raise InputError("it is empty; it needs a row of names, then the data")
    cells = pd.DataFrame({j: column.str.strip() for j, (_, column) in enumerate(cells.items())})
    filled = cells != ""
    kept = [j for j, name in enumerate(names) if name or filled[j].any()]
    rows = filled.any(axis=1)
    return cells.loc[rows, kept].set_axis([names[j] for j in kept], axis=1).reset_index(drop=True)


def _ends_in_totals(table: pd.DataFrame) -> bool:
    """Whether the last row says so, and has a column's sum; it would pass for one more level."""
    if len(table) < 3 or not any(_TOTAL.fullmatch(str(cell)) for cell in table.iloc[-1]):
        return False
    numbers = table.select_dtypes("number")
    last, sums = numbers.iloc[-1], numbers.iloc[:-1].sum()
    return bool(((last - sums).abs() < 1e-3 * sums.abs()).any())
