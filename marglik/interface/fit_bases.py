"""What the results of ``fit`` derive alike, whichever engine found the estimates."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property, wraps
from typing import Any, cast

import numpy as np
import pandas as pd
from scipy import special

from marglik.errors import InputError, warn_of
from marglik.interface.fit_profile import Profile
from marglik.interface.fit_tables import wald_test
from marglik.interface.report import Report, jsonable
from marglik.models.model import Model
from marglik.numerics.arrays import Floats


def warned[**P, F](fitter: Callable[P, F]) -> Callable[P, F]:
    """The same call, which also issues the ``warnings`` of the fit that it returns."""

    @wraps(fitter)
    def call(*args: P.args, **options: P.kwargs) -> F:
        result = fitter(*args, **options)
        warn_of(cast(Any, result).warnings)
        return result

    return call


class Maximised(Report):
    """The maximum of a likelihood."""

    @property
    @abstractmethod
    def loglik(self) -> float: ...

    @property
    @abstractmethod
    def n_parameters(self) -> int: ...

    @property
    def aic(self) -> float:
        """-2 loglik + 2 n_parameters. ``anova`` compares it safely between fits."""
        return 2 * (self.n_parameters - self.loglik)


class Profiled(Maximised):
    """A maximum whose parameters have profiles."""

    @abstractmethod
    def profile(self, name: str) -> Profile: ...

    @property
    @abstractmethod
    def _profiled_names(self) -> list[str]: ...

    def confint(
        self,
        names: str | Iterable[str] | None = None,
        level: float = 0.95,
        pivot: str = "r",
        *,
        continuity: bool = False,
    ) -> pd.DataFrame:
        """``lower`` and ``upper`` limits for these parameters, or for all; see ``Profile``."""
        names = self._profiled_names if names is None else names
        chosen = [names] if isinstance(names, str) else list(names)
        limits = [
            self.profile(name).interval(level, pivot, continuity=continuity) for name in chosen
        ]
        return pd.DataFrame(limits, pd.Index(chosen), ["lower", "upper"])


class FormulaFit(Maximised):
    """A maximum for a ``Model``, and what follows from its coefficients and their covariance."""

    model: Model

    @property
    @abstractmethod
    def coef(self) -> "pd.Series[float]": ...

    @property
    @abstractmethod
    def covariance(self) -> pd.DataFrame: ...

    @property
    @abstractmethod
    def dispersion(self) -> float: ...

    @property
    def bic(self) -> float:
        """-2 loglik + n_parameters × log(rows)."""
        return self.n_parameters * math.log(len(self.model.rows)) - 2 * self.loglik

    @property
    def sigma(self) -> float:
        """The residual standard deviation, or the errors' scale; NaN if there is no single one."""
        return self.dispersion if self.model.family.dispersion == "sigma" else math.nan

    @cached_property
    def se(self) -> "pd.Series[float]":
        """The standard errors of ``coef``."""
        return pd.Series(np.sqrt(np.diag(self.covariance)), self.coef.index)

    @cached_property
    def coef_table(self) -> pd.DataFrame:
        """``estimate``, ``se``, ``df``, ``statistic`` and two-sided ``p_value``, by term.

        ``df`` is Satterthwaite's in Gaussian models, and infinite where the test is a z test.
        """
        statistic, df = self.coef / self.se, self._degrees_of_freedom(np.eye(len(self.coef)))
        p_value = 2 * special.stdtr(df, -np.abs(statistic.to_numpy()))
        columns = {"estimate": self.coef, "se": self.se, "df": df, "statistic": statistic}
        return pd.DataFrame(columns | {"p_value": p_value})

    def wald(self, *terms: str) -> "pd.Series[float]":
        """The F test that all coefficients of these terms are zero.

        Returns ``statistic``, ``df``, ``denominator_df`` (as in ``coef_table``) and ``p_value``.
        """
        chosen = sorted({j for term in terms for j in self.model.design.find(term)})
        covariance = self.covariance.to_numpy()[np.ix_(chosen, chosen)]
        if not chosen or not np.isfinite(covariance).all():
            raise InputError("Name one or more terms whose estimates and errors are finite.")
        return wald_test(np.asarray(self.coef, float), chosen, covariance, self._degrees_of_freedom)

    def _degrees_of_freedom(self, contrasts: Floats) -> Floats:
        return np.full(len(contrasts), math.inf)

    def _exported(self, attributes: str) -> dict[str, Any]:
        """What was fitted, and these attributes, as JSON can hold them."""
        model = self.model
        about = {"formula": model.formula, "family": model.family.name, "link": model.family.link}
        own = {name: getattr(self, name) for name in attributes.split()}
        return jsonable(about | {"rows": len(model.rows)} | own)
