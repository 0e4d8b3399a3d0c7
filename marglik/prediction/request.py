"""What to predict, and which errors to count."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special

from marglik.errors import InputError, unknown
from marglik.models.model import Model
from marglik.models.new_rows import Needs
from marglik.numerics.arrays import Floats
from marglik.prediction.kinds import KINDS, Kind
from marglik.prediction.spread import Predictive

SCALES = ("response", "link", "count")
INTERVALS = ("confidence", "prediction", "none")
UNCERTAINTIES = ("fixed", "random", "variances", "noise")


@dataclass(frozen=True)
class Request:
    """The choices that ``predict`` documents; ``counted`` is empty if no interval is wanted."""

    kind: Kind
    scale: str
    level: float
    counted: frozenset[str]

    @classmethod
    def of(
        cls,
        model: Model,
        counts_all: bool,
        kind: str,
        scale: str,
        interval: str | None,
        level: float,
        uncertainty: str | Iterable[str] | None,
    ) -> Self:
        """Check the choices, and fill in the defaults, which may count all uncertainties."""
        interval = "none" if interval is None else interval
        for name, given, known in (
            ("kind", kind, KINDS),
            ("scale", scale, SCALES),
            ("interval", interval, INTERVALS),
        ):
            if not isinstance(given, str) or given not in known:
                raise unknown(name, given, known)
        if uncertainty is None:
            has_all = counts_all or kind == "marginal"
            uncertainty = UNCERTAINTIES[: 2 + has_all]
        counted = [uncertainty] if isinstance(uncertainty, str) else list(uncertainty)
        for name in counted:
            if name not in UNCERTAINTIES:
                raise unknown("uncertainty", name, UNCERTAINTIES)
        counted = [] if interval == "none" else counted + ["noise"] * (interval == "prediction")
        if "noise" in counted and scale == "link" and model.family.link != "identity":
            raise InputError(
                "A future response has no value on the link scale. Use scale='response', or "
                "interval='confidence'."
            )
        return cls(Kind(kind, model), scale, level, frozenset(counted))

    @property
    def has_noise(self) -> bool:
        return "noise" in self.counted

    @property
    def needs(self) -> Needs:
        """The columns that the new rows must have."""
        name, noise = self.kind.name, self.has_noise
        slopes = name != "population"
        return Needs(name == "conditional", slopes, noise, noise or self.scale == "count")

    def shown(self, rows: Model, link: Floats) -> Floats:
        """Values of the link on the scale that was asked for."""
        return link if self.scale == "link" else rows.family.mean(link) * self.units(rows)

    def units(self, rows: Model) -> Floats | float:
        """The trials that a mean on this scale is for."""
        return rows.response.trials if self.scale == "count" else 1.0

    def limits(
        self, future: Predictive, rows: Model, df: Floats, is_normal: bool
    ) -> dict[str, Floats]:
        """A fit's ``se``, ``lower`` and ``upper``, with Student's t for ``df`` that are finite."""
        link, family = future.eta, rows.family
        chance = np.full(len(link), (1 - self.level) / 2)
        score = -special.stdtrit(df, chance) if np.isfinite(df).any() else -special.ndtri(chance)
        if not self.has_noise:
            slope = 1.0 if self.scale == "link" else family.mean_slope(link) * self.units(rows)
            ends = [self.shown(rows, link + future.spread.at(side * score)) for side in (-1, 1)]
            return {"se": slope * np.sqrt(future.spread.total), "lower": ends[0], "upper": ends[1]}
        if is_normal:
            se = np.sqrt(future.spread.total + future.link_variance(link))
            return {"se": se, "lower": link - score * se, "upper": link + score * se}
        # Under heavy tails Student's chance lies absurdly far out, so the interval is stretched.
        used = -special.ndtri(chance) if family.has_many_modes else score.clip(0, 6)
        ends = [future.quantile(special.ndtr(z), z) for z in (-used, used)]
        if family.has_many_modes:
            ends = [link + (end - link) * score / used for end in ends]
        trials = 1.0 if self.scale == "count" else rows.response.trials
        return {"se": future.sd() / trials, "lower": ends[0] / trials, "upper": ends[1] / trials}
