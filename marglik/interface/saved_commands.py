"""The command ``marglik show``."""

from pathlib import Path

from marglik.errors import InputError
from marglik.interface.bayes_commands import require_new_picture, write_picture
from marglik.interface.options import AsJson, Flag, to_json
from marglik.interface.sample_commands import printed
from marglik.interface.sampled import Draws
from marglik.interface.saving.files import load


def show(
    saved: Path, /, *, effects: Flag = False, plot: Path | None = None, as_json: AsJson = False
) -> str:
    """Print a saved result again.

    Parameters
    ----------
    saved
        A file that --output or marglik.save wrote.
    effects
        For draws, list the random effects too.
    plot
        A new PNG, PDF or SVG file for the result's plots.
    as_json
        Print JSON, as the command that made it does.
    """
    require_new_picture(plot)
    result = load(saved)
    if hasattr(result, "children"):
        raise InputError(f"{saved} has draws but no model; open it with arviz.from_netcdf.")
    for option, given, applies in (
        ("--effects", effects, isinstance(result, Draws)),
        ("--plot", plot, hasattr(result, "plot")),
        ("--json", as_json, isinstance(result, Draws) or hasattr(result, "to_dict")),
    ):
        if given and not applies:
            raise InputError(f"{option} does not apply to a saved {type(result).__name__}.")
    write_picture(result, plot)
    if isinstance(result, Draws):
        return printed(result.model, result.tree, effects, as_json)
    return to_json(result.to_dict()) if as_json else repr(result)
