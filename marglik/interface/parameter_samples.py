"""Samples that stand for a fit's uncertainty: parameter draws and bootstrap replicates."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from marglik.errors import InputError, unknown
from marglik.interface.figures import panels, plain
from marglik.interface.fit_profile import normal_quantile
from marglik.interface.fit_summary import number
from marglik.interface.report import VERSION, Report, Section, warning_lines
from marglik.numerics.arrays import Flags, Floats

_INTERVALS = ("percentile", "basic", "normal")
_MOST_PANELS = 24


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ParameterSample(Report):
    """A weighted sample of named quantities.

    Attributes
    ----------
    table
        A row for each draw or replicate.
    estimate
        The values in the fit itself.
    weights
        They sum to 1. A replicate that failed has none.
    """

    table: pd.DataFrame
    estimate: "pd.Series[float]"
    weights: Floats
    method: str
    seed: int
    version: str = VERSION

    @property
    def usable(self) -> Flags:
        """The rows that have weight and no infinite value."""
        return np.asarray((self.weights > 0) & ~np.isinf(self.table.to_numpy()).any(axis=1))

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """``estimate``; the finite values' ``mean``, with ``mcse``, and ``sd``; the interval."""
        rows = []
        for name in self.table:
            values, weights = self._column(name, finite=True)
            mean = weights @ values if len(values) else math.nan
            squares, kept = (values - mean) ** 2, 1 - weights @ weights
            spreads = (
                [weights**2 @ squares, weights @ squares] if kept > 1e-12 and len(values) else []
            )
            rows.append([mean, *(np.sqrt(np.divide(spreads, kept)) if spreads else [math.nan] * 2)])
        table = pd.DataFrame(rows, self.table.columns, ["mean", "mcse", "sd"])
        return pd.concat([self.estimate.rename("estimate"), table, self.interval(level)], axis=1)

    def interval(self, level: float = 0.95, method: str = "percentile") -> pd.DataFrame:
        """``lower`` and ``upper``: the sample's quantiles, in which infinite values count.

        ``"basic"`` reflects those about the estimate; ``"normal"`` is the estimate less its bias,
        with the sample's standard deviation.
        """
        size = normal_quantile(level)
        if method not in _INTERVALS:
            raise unknown("method", method, _INTERVALS)
        ends = np.array(
            [self._quantiles(n, [(1 - level) / 2, (1 + level) / 2]) for n in self.table]
        )
        twice = 2 * self.estimate.to_numpy()[:, None]
        if method == "basic":
            ends = twice - ends[:, ::-1]
        elif method == "normal":
            mean, sd = self.summary(level)[["mean", "sd"]].to_numpy().T[:, :, None]
            ends = twice - mean + sd * [-size, size]
        return pd.DataFrame(ends, self.table.columns, ["lower", "upper"])

    def plot(self, names: str | Iterable[str] | None = None, level: float = 0.95) -> Any:
        """Each quantity's density and interval; returns the matplotlib figure."""
        return plot_uncertainty(self, names=names, level=level)

    def _column(self, name: Any, finite: bool) -> tuple[Floats, Floats]:
        values = self.table[name].to_numpy()
        kept = (self.weights > 0) & (np.isfinite(values) if finite else ~np.isnan(values))
        return values[kept], self.weights[kept] / (self.weights[kept].sum() or 1.0)

    def _quantiles(self, name: Any, shares: list[float]) -> Floats:
        values, weights = self._column(name, finite=False)
        if not len(values):
            return np.full(len(shares), np.nan)
        return np.quantile(values, shares, weights=weights, method="inverted_cdf")

    def _summary_section(self) -> pd.DataFrame:
        summary = self.summary().rename(columns={"lower": "2.5%", "upper": "97.5%"})
        return summary.map(number).assign(mcse=[number(error, 2) for error in summary["mcse"]])


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ParameterDraws(ParameterSample):
    """Draws of every parameter, perhaps with importance weights.

    Attributes
    ----------
    pareto_k
        The shape of the weights' tail; their variance is finite below 0.5. NaN if there are none.
    warnings
        Why the draws cannot be trusted, if they cannot.
    """

    pareto_k: float
    warnings: tuple[str, ...]

    @property
    def ess(self) -> float:
        """Kish's effective sample size."""
        return float(1 / (self.weights @ self.weights))

    def sections(self) -> list[Section]:
        heading = {
            "Parameter draws": self.method,
            "Draws": f"{len(self.table):,}; seed {self.seed}",
        }
        if not math.isnan(self.pareto_k):
            heading["Weights"] = f"worth {self.ess:,.0f} draws; Pareto k {self.pareto_k:.2f}"
        return [heading, self._summary_section(), "\n".join(warning_lines(self.warnings))]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Bootstrap(ParameterSample):
    """A parametric bootstrap. A replicate that failed keeps its row, as NaN.

    Attributes
    ----------
    failures
        How many failed for each reason.
    """

    failures: Mapping[str, int]

    @property
    def failed(self) -> int:
        """The number of replicates that gave no estimate."""
        return sum(self.failures.values())

    def sections(self) -> list[Section]:
        count = f"{len(self.table):,}, of which {self.failed:,} failed; seed {self.seed}"
        notes = failure_lines(self.failures)
        for name, column in self.table.items():
            if infinite := np.isinf(column).sum():
                notes.append(
                    f"{name} is infinite in {infinite:,}, which count in its interval only."
                )
        heading = {"Method": self.method, "Replicates": count}
        return [heading, self._summary_section(), "\n".join(notes)]


def failure_lines(failures: Mapping[str, int]) -> list[str]:
    """What to print about replicates that failed."""
    return [f"Failed in {count:,}: {reason}." for reason, count in list(failures.items())[:5]]


def plot_uncertainty(
    *samples: ParameterSample | Mapping[str, ParameterSample],
    names: str | Iterable[str] | None = None,
    level: float = 0.95,
) -> Any:
    """Compare results of ``draw_parameters`` and ``bootstrap``, or a dict of them by label.

    Each panel has a quantity's densities, with the intervals beneath and the estimate dotted.
    Returns the matplotlib figure.
    """
    from scipy.ndimage import gaussian_filter1d

    labelled: list[tuple[str, ParameterSample]] = []
    for each in samples:
        labelled += (
            each.items() if isinstance(each, Mapping) else [(getattr(each, "method", ""), each)]
        )
    if not labelled or not all(isinstance(sample, ParameterSample) for _, sample in labelled):
        raise InputError("plot_uncertainty needs results of draw_parameters or bootstrap.")
    shared = [n for n in labelled[0][1].table if all(n in s.table for _, s in labelled)]
    chosen: list[Any] = [names] if isinstance(names, str) else list(names or shared[:_MOST_PANELS])
    for name in chosen or ["any in common"]:
        if name not in shared:
            raise unknown("quantity", name, map(str, shared))
    figure, axes = panels(len(chosen))
    intervals = [sample.interval(level) for _, sample in labelled]
    for name, ax in zip(chosen, axes, strict=True):
        ends = np.ravel(
            [sample._quantiles(name, [0.002, 0.05, 0.95, 0.998]) for _, sample in labelled]
        )
        ends = ends[np.isfinite(ends)] if np.isfinite(ends).any() else np.zeros(1)
        edges, top = np.histogram_bin_edges(ends, 200), 0.0
        for k, (label, sample) in enumerate(labelled):
            values, weights = sample._column(name, finite=True)
            masses = np.histogram(values, edges, weights=weights)[0]
            density = (
                gaussian_filter1d(masses, 35 * (weights @ weights) ** 0.25)
                if masses.any()
                else masses
            )
            density = density / (edges[1] - edges[0])
            ax.plot((edges[1:] + edges[:-1]) / 2, density, color=f"C{k}", label=plain(label))
            top = max(top, density.max())
        for k, interval in enumerate(intervals):
            limits = interval.loc[name].clip(edges[0], edges[-1])
            ax.plot(limits, [-0.05 * (k + 1) * top] * 2, color=f"C{k}", marker="|")
        ax.axvline(labelled[0][1].estimate[name], color="grey", linestyle=":")
        ax.set(xlabel=plain(name), yticks=[])
    handles = axes[0].get_lines()[: len(labelled)]
    labels = [plain(label) for label, _ in labelled]
    figure.legend(
        handles, labels, loc="outside upper center", ncols=min(len(axes), 3), frameon=False
    )
    return figure
