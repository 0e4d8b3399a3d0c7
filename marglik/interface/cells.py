"""What the text in a file's columns means: numbers with either decimal mark, logicals or labels."""

import re

import pandas as pd

from marglik.models.columns import AS_TEXT, RESPELLED

_MISSING = ["", "NA", "NaN", "nan"]
_OTHER_MARK = {".": ",", ",": "."}
_SPACERS = " '’\u00a0\u202f"
# A leading zero would be lost in a number, as would the last digits of a long identifier.
_PADDED, _LONG = r"0\d+", r"\d{16,}"


def interpret(cells: pd.DataFrame, decimal: str | None, points_expected: bool) -> pd.DataFrame:
    """Columns of text as what they hold. What could be read in two ways stays text.

    ``attrs`` tells a model of those columns, since only a formula shows how one is meant.
    """
    texts = [column.mask(column.isin(_MISSING)) for _, column in cells.items()]
    marks = [_possible_marks(column.dropna()) for column in texts]
    own = decimal or ("," if "," in marks and "." not in marks else ".")
    is_shown = own in marks or points_expected
    columns, as_text, respelled = [], [], {}
    for name, text, possible in zip(cells.columns, texts, marks, strict=True):
        is_open = not decimal and len(possible) > 1 and _may_be_thousands(text, own, is_shown)
        column = _numbers(text, own) if own in possible and not is_open else None
        if column is None:
            column = _logicals_or_labels(text)
            as_text += [name] * isinstance(column.dtype, pd.StringDtype)
        elif pair := _respelled(text, column):
            respelled[name] = tuple(spelling.replace(own, ".") for spelling in pair)
        columns.append(column)
    table = pd.concat(columns, axis=1).copy()  # Arrow's buffers are read-only.
    table.attrs = {
        key: found for key, found in {AS_TEXT: as_text, RESPELLED: respelled}.items() if found
    }
    return table


def is_number(cell: str) -> bool:
    """Whether a cell is a number with either decimal mark."""
    return any(re.fullmatch(_pattern(mark), cell) for mark in _OTHER_MARK)


def _pattern(mark: str) -> str:
    grouped = f"[1-9][0-9]{{0,2}}(?:[{_OTHER_MARK[mark]}{_SPACERS}][0-9]{{3}})+"
    digits = f"(?:(?:[0-9]+|{grouped})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
    return f"[-+−]?(?:{digits}(?:[eE][-+]?[0-9]+)?|[iI]nf(?:inity)?)"


def _possible_marks(text: pd.Series) -> str:
    """The decimal marks under which every cell is a number: both for 12, and for 1,234."""
    parts = text.head(100), text  # The first cells rule most columns out.
    return "".join(m for m in ".," if all(p.str.fullmatch(_pattern(m)).all() for p in parts))


def _may_be_thousands(text: pd.Series, mark: str, is_shown: bool) -> bool:
    """Whether cells such as 1,234, which suit both marks, leave real doubt."""
    if text.str.contains(_OTHER_MARK[mark], regex=False).any():
        return True
    # Beside 950, and with nothing else in the file to go by, 1.234 may well be 1234.
    has_mark = text.str.contains(mark, regex=False).any()
    return bool(has_mark and not is_shown and text.str.fullmatch(r"\d{3}").any())


def _numbers(text: pd.Series, mark: str) -> pd.Series | None:
    """The numbers that the cells spell; nothing if that would lose a part of a code."""
    is_whole = text.dropna().str.fullmatch(r"[-+]?\d+").all()
    if is_whole and text.str.fullmatch(_PADDED).any():
        return None
    plain = text.str.replace(f"^[+]|[{_OTHER_MARK[mark]}{_SPACERS}]", "", regex=True)
    plain = plain.str.replace(mark, ".").str.replace("−", "-")
    if is_whole and text.notna().all():
        try:
            return plain.astype("int64[pyarrow]").astype("int64")
        except ValueError:
            return None
    if is_whole and text.str.fullmatch(_LONG).any():
        return None
    return plain.astype("float64[pyarrow]").astype("float64")


def _logicals_or_labels(text: pd.Series) -> pd.Series:
    truth = {spell(str(v)): v for v in (True, False) for spell in (str, str.upper, str.lower)}
    is_logical = text.dropna().isin(list(truth)).all()
    return text.map(truth) if is_logical else text.str.normalize("NFC")


def _respelled(text: pd.Series, numbers: pd.Series) -> list[str]:
    """Two spellings of one number, such as 1.1 and 1.10, in a column that could be labels."""
    if not (numbers % 1 > 0).any() or numbers.nunique() > len(numbers) / 2:
        return []
    distinct = numbers[~text.duplicated()].dropna()
    twice = distinct[distinct.duplicated()]
    return text[distinct.index[distinct == twice.iloc[0]][:2]].tolist() if len(twice) else []
