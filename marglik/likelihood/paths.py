"""What a profile needs of any likelihood, and the search for where a pivot reaches a size."""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import special

from marglik.numerics.arrays import Floats

#: A limit this many first steps away is infinite.
FARTHEST = 1e7
ONLY_LOCAL = "the likelihood rises above the fit's maximum, which is only a local one"
NOT_CONVERGED = "a constrained fit did not converge"
_NOT_LOCATED = "a limit could not be located, so the interval is too wide on that side"

# Yields working values; is sent the size reached at each, NaN if undefined, and its rate of growth.
type Search = Generator[float, tuple[float, float], float]


class Height(Protocol):
    """A constrained maximum of the log likelihood, and the profile's slope there."""

    @property
    def loglik(self) -> float: ...

    @property
    def slope(self) -> float: ...


class Pivot(NamedTuple):
    """A pivot by name. A continuity ``correction`` of 1 lowers it, and one of -1 raises it."""

    name: str
    correction: int = 0


class Path(ABC):
    """The profile log likelihood of one parameter, on a working scale.

    A subclass sets the attributes and gives ``at`` and ``se``; that is all that ``Profile`` needs.
    Every pivot is about standard normal, and falls as the working value rises.

    Attributes
    ----------
    centre, loglik
        The estimate, and the maximum.
    runs_off
        ±∞ if that is the estimate, as under separation; NaN if the data cannot tell it.
    doubt
        What has gone wrong so far, if anything.
    first_order
        Why there are no higher-order pivots; empty if there are.
    is_irregular
        Whether that is because of these data, and not of the model; r then stands in for them.
    """

    name: str
    centre: float
    loglik: float
    bounds = (-math.inf, math.inf)
    runs_off: float | None = None
    doubt = ""
    pivots: tuple[str, ...] = ("wald", "r")
    first_order = "they are for regressions without random effects"
    is_irregular = False

    @abstractmethod
    def at(self, value: float) -> Height:
        """The constrained maximum at a working value; raises ``LinAlgError`` if there is none."""

    @property
    @abstractmethod
    def se(self) -> float:
        """The standard error on the working scale; NaN if there is none."""

    @property
    def first_step(self) -> float:
        """A rough standard error, which must be finite."""
        return self.se

    @property
    def farthest(self) -> float:
        """The distance at which a limit counts as infinite."""
        return FARTHEST * self.first_step

    @property
    def has_correction(self) -> bool:
        """Whether an irregular path has the pivots with a continuity correction all the same."""
        return False

    def to_natural(self, working: float) -> float:
        """The value that users see; it rises with the working value."""
        return working

    def to_working(self, natural: float) -> float:
        """The inverse of ``to_natural``; NaN outside the parameter's range."""
        return natural

    def computing(self) -> AbstractContextManager[Any]:
        """The setting for all work on the likelihood."""
        return nullcontext()

    def chance(self, root: float, value: float) -> float:
        """The two-sided p-value of a signed root at a working value."""
        return float(2 * special.ndtr(-abs(root)))

    def root(self, height: Height) -> float:
        """The size of the signed root r."""
        return math.sqrt(2 * max(self.loglik - height.loglik, 0.0))

    def columns(self, values: Floats, pivots: Sequence[Pivot]) -> list[Floats]:
        """Each pivot at these working values."""

        def signed(value: float) -> float:
            return math.copysign(self.root(self.at(value)), self.centre - value)

        return [
            (self.centre - values) / self.se
            if pivot.name == "wald"
            else np.array([signed(value) for value in values.tolist()])
            for pivot in pivots
        ]

    def limits(self, wanted: Sequence[tuple[Pivot, float]]) -> list[float]:
        """The working value at which each pivot takes its given value."""
        return [
            self.wald_limit(target)
            if pivot.name == "wald"
            else self.limit(abs(target), -1 if target > 0 else 1)
            for pivot, target in wanted
        ]

    def wald_limit(self, target: float) -> float:
        """Where the Wald pivot takes this value."""
        return float(np.clip(self.centre - target * self.se, *self.bounds))

    def limit(self, size: float, side: int) -> float:
        """The working value on one ``side`` (±1) of the estimate where |r| reaches ``size``."""
        if self.runs_off == side * math.inf:
            return side * math.inf
        search = self.search(size, side, size * self.first_step)
        value = next(search)
        while True:
            try:
                height = self.at(value)
                reached = self.root(height)
                rate = -side * height.slope / reached if reached else 0.0
            except np.linalg.LinAlgError:
                reached = rate = math.nan
            try:
                value = search.send((reached, rate))
            except StopIteration as finished:
                return float(finished.value)

    def search(
        self, size: float, side: int, first: float, tolerance: float = 4e-3, peaks: bool = False
    ) -> Search:
        """Newton's method within a bracket, from the distance ``first``.

        A pivot that ``peaks`` never grows again once it has begun to fall.
        """
        bound, farthest = self.bounds[side > 0], self.farthest
        room = abs(bound - self.centre)
        inside, outside, undefined = 0.0, math.inf, math.inf
        distance = min(first, room, farthest)
        for _ in range(100):
            reached, rate = yield bound if distance == room else self.centre + side * distance
            if math.isnan(reached):
                if distance - inside < 0.01 * distance:
                    break
                undefined, distance = distance, (inside + distance) / 2
                continue
            proposal = distance + (size - reached) / rate if 0 < rate < math.inf else math.nan
            if abs(reached - size) < tolerance and abs(proposal - distance) < 0.02 * distance:
                return self.centre + side * min(proposal, room)
            if reached > size:
                outside = distance
            elif distance >= min(room, farthest) or (peaks and rate <= 0 and outside == math.inf):
                return bound
            else:
                inside = distance
            if outside == math.inf:
                most = min(3 * distance, room, farthest, undefined)
                distance = proposal if proposal < most else most
            elif outside - inside < 1e-7 * outside:
                return self.centre + side * outside
            else:
                distance = proposal if inside < proposal < outside else (inside + outside) / 2
        self.doubt = self.doubt or _NOT_LOCATED
        return bound if outside == math.inf else self.centre + side * outside
