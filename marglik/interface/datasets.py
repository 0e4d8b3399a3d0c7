"""The small data sets that come with marglik; ``data/SOURCES.md`` credits them."""

from pathlib import Path

import pandas as pd

from marglik.errors import unknown

_FOLDER = Path(__file__).parent / "data"


def names() -> list[str]:
    """The names that ``load`` takes."""
    return sorted(path.stem for path in _FOLDER.glob("*.csv"))


def load(name: str) -> pd.DataFrame:
    """A bundled data set.

    Examples
    --------
    >>> load("pima_te").shape
    (332, 8)
    """
    if name not in names():
        raise unknown("data set", name, names())
    return pd.read_csv(_FOLDER / f"{name}.csv")
