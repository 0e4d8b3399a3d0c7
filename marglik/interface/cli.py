"""The command line: its commands, and how it fails."""

import io
import os
import sys
import warnings

from cyclopts import App, CycloptsError

from marglik.errors import EstimationError, InputError, ReliabilityWarning
from marglik.interface import (
    bayes_commands,
    fit_commands,
    predict_commands,
    sample_commands,
    saved_commands,
)
from marglik.interface.report import VERSION

app = App(
    name="marglik",
    help="Bayes factors, posterior draws and likelihood fits from a model formula.",
    version=VERSION,
    result_action="return_value",
)
app.command(bayes_commands.bf)
app.command(sample_commands.sample)
app.command(fit_commands.fit)
app.command(predict_commands.predict)
app.command(saved_commands.show)


def main(arguments: list[str] | None = None) -> int:
    """Run one command and print what it returns; bad input gets one line and exit status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal has ± and σ.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(action="ignore", category=ReliabilityWarning):
            # The printed result carries its own warnings.
            output = app(arguments, exit_on_error=False, print_error=False)
    except (InputError, EstimationError, CycloptsError, OSError) as error:
        print(f"marglik: {' '.join(str(error).splitlines())}", file=sys.stderr)  # noqa: T201
        return 1 if isinstance(error, EstimationError) else 2
    except KeyboardInterrupt:
        print("marglik: interrupted", file=sys.stderr)  # noqa: T201
        return 130
    try:
        if output is not None:
            print(output, flush=True)  # noqa: T201
    except BrokenPipeError:  # The reader, such as head, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
