"""What marglik raises and warns."""

import difflib
import warnings
from collections.abc import Iterable


class InputError(ValueError):
    """The data, formula, prior or option cannot be used; the message says why and what to do."""


class ReliabilityWarning(UserWarning):
    """A Monte Carlo result failed its own diagnostics."""


class EstimationError(RuntimeError):
    """No Monte Carlo estimate passed its own diagnostics, so there is no answer to give."""


def warn_of(doubts: Iterable[str]) -> None:
    """Issue each as a ``ReliabilityWarning``, at the user's line that made the public call."""
    for doubt in doubts:
        warnings.warn(doubt, ReliabilityWarning, stacklevel=3)


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not among ``known``, with the nearest one suggested."""
    names = list(known)
    by_case = {candidate.casefold().strip(): candidate for candidate in names}
    close = difflib.get_close_matches(str(name).casefold(), by_case, n=1)
    hint = f" Did you mean {by_case[close[0]]!r}?" if close else ""
    listed = ", ".join(map(repr, names[:12])) + (", ..." if len(names) > 12 else "")
    return InputError(f"Unknown {kind} {name!r}.{hint} Choose from: {listed or 'none'}.")
