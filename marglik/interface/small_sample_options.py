"""The options of ``marglik fit`` for higher-order inference and for nonlinear regression."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pandas as pd
from cyclopts import Parameter

from marglik.errors import InputError
from marglik.interface.bayes_commands import require_new_picture, write_picture
from marglik.interface.fit_profile import Profile
from marglik.interface.nonlinear_fit import NonlinearFit
from marglik.interface.options import Flag, ModelOptions, Repeated, by_key
from marglik.models import custom
from marglik.models.nonlinear import NonlinearModel


@Parameter(name="*", group="Small samples")
@dataclass(frozen=True, kw_only=True)
class HigherOrder:
    """r* and its relatives, for a model without random effects.

    Parameters
    ----------
    higher_order
        A parameter to give every pivot's interval and test, or "all". May be repeated.
    at
        The value that those test; by default 0.
    pivot
        The pivot of --profile: r, rstar, wald, score, lugannani-rice, modified-wald or rstar-frw.
    continuity
        Correct r* for the discreteness of a logistic or log-linear model.
    plot
        A new PNG, PDF or SVG file for the plots of one --higher-order parameter; or else, of a
        nonlinear regression's profiles and contours.
    """

    higher_order: Repeated = None
    at: float | None = None
    pivot: str = "r"
    continuity: Flag = False
    plot: Path | None = None

    def check(self, has_profile: bool, is_nonlinear: bool) -> None:
        """Refuse, before any work, an option that would do nothing."""
        require_new_picture(self.plot)
        is_single = len(self.higher_order or ()) == 1 and self.higher_order != ["all"]
        for is_given, is_used, message in (
            (self.at is not None, self.higher_order, "--at needs --higher-order"),
            (self.pivot != "r", has_profile, "--pivot needs --profile"),
            (
                self.continuity,
                self.higher_order or has_profile,
                "--continuity needs --higher-order",
            ),
            (self.plot, is_single or is_nonlinear, "--plot needs one --higher-order parameter"),
        ):
            if is_given and not is_used:
                raise InputError(f"{message}; add that, or leave it out.")

    def profiles(self, result: Any, level: float) -> list[Profile]:
        """Those that were asked for; the plot is drawn too."""
        names, known = self.higher_order or [], result.parameters.index if self.higher_order else ()
        names = list(known) if names == ["all"] and "all" not in known else names
        profiles = [result.profile(name) for name in names]
        for profile in profiles:
            if "rstar" not in profile.pivots:  # This refuses, or warns that r stands in.
                profile.interval(level, "rstar", continuity=self.continuity)
        if self.plot and len(profiles) == 1:
            write_picture(
                SimpleNamespace(plot=partial(profiles[0].plot, level, kind="all")), self.plot
            )
        elif self.plot and isinstance(result, NonlinearFit):
            draw = partial(result.plot_profiles, names or None, level)
            write_picture(SimpleNamespace(plot=draw), self.plot)
        return profiles


@Parameter(name="*", group="Nonlinear regression")
@dataclass(frozen=True, kw_only=True)
class Nonlinear:
    """With --start, the formula's right side is the mean, as in "y ~ a * exp(-b * x)".

    Parameters
    ----------
    start
        A parameter's starting value, as in "b=0.1"; or with its bounds, "b=0.1,0,inf". Repeat it.
    variance
        The variance of a response, as in "sigma^2 * mu^g".
    influence
        List each row's leverage and influence.
    """

    start: Repeated = None
    variance: str | None = None
    influence: Flag = False

    def build(
        self, formula: str, table: pd.DataFrame, others: ModelOptions
    ) -> NonlinearModel | None:
        """None if there is no --start."""
        if not self.start:
            if self.variance is not None or self.influence:
                raise InputError("--variance and --influence need a nonlinear mean; add --start.")
            return None
        if others != ModelOptions():
            raise InputError("With --start the errors are normal; model them with --variance.")
        given, start = by_key(self.start, "=", "--start", "b=0.1"), {}
        for name, text in given.items() if isinstance(given, dict) else [("", given)]:
            try:
                value, *bounds = map(float, text.split(","))
                lower, upper = bounds or (None, None)
            except ValueError:
                name = ""
            if not name:
                raise InputError(f"Write --start as b=0.1 or b=0.1,0,inf; {text!r} is neither.")
            start[name] = custom.Parameter(lower, upper, start=value)
        return NonlinearModel(formula, table, start, self.variance or "sigma^2")
