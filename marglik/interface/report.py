"""How results print: one list of sections gives both the text and the HTML."""

import html
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

VERSION = version("marglik")

# A paragraph; labelled lines; or a table of formatted cells, whose index is its first column.
type Section = str | Mapping[str, str] | pd.DataFrame


class Report(ABC):
    """A result that prints as its sections."""

    @abstractmethod
    def sections(self) -> list[Section]:
        """What to print, in order; empty sections are left out."""

    def __repr__(self) -> str:
        return as_text(self.sections())

    def _repr_html_(self) -> str:
        return "\n".join(_html(section) for section in self.sections() if len(section))


def as_text(sections: list[Section]) -> str:
    """The sections for a terminal."""
    return "\n\n".join(_text(section) for section in sections if len(section))


def warning_lines(doubts: Iterable[str]) -> list[str]:
    """A result's warnings as it prints them, after its notes."""
    return [f"Warning: {doubt}" for doubt in doubts]


def _text(section: Section) -> str:
    if isinstance(section, str):
        return section
    if isinstance(section, pd.DataFrame):
        header = [str(section.index.name or ""), *map(str, section.columns)]
        rows = [header, *([str(cell) for cell in row] for row in section.itertuples())]
    else:
        rows = [
            ["" if number else label, line]
            for label, text in section.items()
            for number, line in enumerate(text.split("\n"))
        ]
    columns = []
    for position, cells in enumerate(zip(*rows, strict=True)):
        numeric = position > 0 and all(cell[:1] in "0123456789-+<>" for cell in cells[1:])
        justify = str.rjust if numeric and isinstance(section, pd.DataFrame) else str.ljust
        width = max(map(len, cells))
        columns.append([justify(cell, width) for cell in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def _html(section: Section) -> str:
    if isinstance(section, str):
        return f"<p>{_escaped(section)}</p>"
    if isinstance(section, pd.DataFrame):
        # The title goes in the corner, as in the text; as the index's name it would take a row.
        title, labels = str(section.index.name or ""), list(map(str, section.index))
        return section.set_axis(labels).rename_axis(columns=title).to_html(border=0)
    cell = '<{0} style="text-align: left">{1}</{0}>'.format
    rows = (cell("th", _escaped(k)) + cell("td", _escaped(v)) for k, v in section.items())
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def _escaped(text: str) -> str:
    return html.escape(text).replace("\n", "<br>")


def from_log(log_value: float, digits: int = 5) -> str:
    """exp(log_value) in decimal, even where no double could hold it."""
    if abs(log_value) < 11 or not math.isfinite(log_value):
        return f"{math.exp(log_value):#.{digits}g}".rstrip(".")
    exponent, fraction = divmod(log_value / math.log(10), 1)
    mantissa, carry = f"{10**fraction:.{digits - 1}e}".split("e")
    return f"{mantissa}e{int(exponent) + int(carry)}"


def jsonable(value: Any) -> Any:
    """The value as JSON can hold it. A table is keyed by its index; infinity and NaN are null."""
    if isinstance(value, pd.DataFrame):
        value = value.to_dict("index")
    elif isinstance(value, pd.Series):
        value = value.to_dict()
    elif isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
