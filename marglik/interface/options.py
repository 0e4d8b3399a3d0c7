"""Options that several commands share, and how a command's result is printed."""

import ast
import json
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
from cyclopts import Parameter

from marglik.errors import InputError, unknown
from marglik.interface import datasets
from marglik.interface.null_models import shared_options, shared_priors
from marglik.interface.report import jsonable
from marglik.interface.tables import read_table
from marglik.models import priors
from marglik.models.model import Model

AsJson = Annotated[bool, Parameter(name="--json", negative="")]
Flag = Annotated[bool, Parameter(negative="")]
Repeated = Annotated[list[str] | None, Parameter(negative="")]


@Parameter(name="*", group="Data file")
@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """How to read the data.

    Parameters
    ----------
    sep
        The separator, if it is not a comma, semicolon, tab or bar.
    decimal
        The decimal mark, if the file's numbers do not show it.
    encoding
        The text encoding, if it is not UTF-8, UTF-16 or Windows-1252.
    sheet
        The sheet of a workbook, if not the first.
    skip
        The number of rows above the columns' names, if they are not found.
    """

    sep: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    skip: int | None = None

    def read(self, data: str) -> pd.DataFrame:
        """A file, or else the bundled data set of that name."""
        if Path(data).is_file() or Path(data).suffix or Path(data).name != data:
            return read_table(data, **vars(self))
        if data not in datasets.names():
            raise unknown("file or bundled data set", data, datasets.names())
        return datasets.load(data)


@Parameter(name="*", group="Model")
@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The likelihood.

    Parameters
    ----------
    family
        gaussian, binomial, poisson, negative_binomial, gamma or betabinomial; or the errors
        "student_t(4)", cauchy, logistic, extreme_value, log_weibull, huber or "huber(k)"; or cox,
        multinomial or dirichlet_multinomial.
    link
        For the binomial family: logit (the default), probit or cloglog.
    weights
        The column of weights.
    offset
        The column of offsets; or write offset(...) in the formula.
    dispersion
        A formula for the log of the residual standard deviation or shape, as in "~ sex"; or a
        number at which to hold it.
    ties
        For the cox family: breslow (the default) or efron.
    random_distribution
        normal, gamma, beta, student_t, "student_t(4)", car, leroux, mass_points or
        "mass_points(3)". Or for one grouping factor, as in "g=gamma"; repeat for others.
    random_dispersion
        A formula for the log of the effects' standard deviations, as in "~ sex" or "g ~ sex".
    residual_correlation
        "ar1(time | g)", for normal errors that follow an AR(1) series in each group.
    neighbours
        A file of the pairs of levels that touch. Or for one grouping factor, as in "g=FILE".
    covariance
        Likewise, the effects' covariance: a labelled square table, or pairs with their values.
    precision
        Likewise, its inverse.
    censored
        Limits at which the response is censored, as in "0:" or "0:100"; or a column that holds
        left, none or right.
    missing
        drop, or impute, the rows that lack only their response.
    missing_odds
        The rise in the log odds of being missing, for each unit of the response.
    """

    family: str = "gaussian"
    link: str | None = None
    weights: str | None = None
    offset: str | None = None
    dispersion: str | None = None
    random_distribution: Repeated = None
    random_dispersion: Repeated = None
    residual_correlation: str | None = None
    neighbours: Repeated = None
    covariance: Repeated = None
    precision: Repeated = None
    ties: str | None = None
    censored: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    missing: str = "drop"
    missing_odds: float = 0.0

    def build(self, formula: str, table: pd.DataFrame, **more: Any) -> Model:
        if self.censored is not None and self.censored not in table.columns:
            with suppress(ValueError):
                limits = tuple(float(end) if end else None for end in self.censored.split(":"))
                more = {"censored": limits} | more
        options: dict[str, Any] = vars(self) | self._by_group | more
        with suppress(TypeError, ValueError):
            options["dispersion"] = float(options["dispersion"])
        return Model(formula, table, **options)

    @property
    def _by_group(self) -> dict[str, Any]:
        """The options that may be for one grouping factor, as ``Model`` takes them."""
        texts = [text.replace("(df=", "(") for text in self.random_distribution or ()]
        found: dict[str, Any] = {
            "random_distribution": by_key(texts, "=", "--random-distribution", "g=gamma")
            or "normal",
            "random_dispersion": by_key(self.random_dispersion, "~", "--random-dispersion", "g ~ x")
            or None,
        }
        matrices = ("neighbours", "covariance", "precision")
        return found | {name: _tables(getattr(self, name) or [], f"--{name}") for name in matrices}

    def build_null(
        self, formula: str, table: pd.DataFrame, full: Model, given: "PriorOptions | None" = None
    ) -> Model:
        """Another model, with the full one's distributions and priors for the parts that it has."""
        kept = shared_options(full, partial(self.build, formula, table))
        own = given and shared_priors(given.build(), self.build(formula, table, **kept), full)
        return self.build(formula, table, **kept, priors=own)


def _tables(texts: list[str], option: str) -> Any:
    """The one file of an option, or its files by grouping factor."""
    if len(texts) == 1 and Path(texts[0]).is_file():
        return read_table(texts[0])
    if isinstance(paths := by_key(texts, "=", option, "g=FILE"), dict):
        return {group: read_table(path) for group, path in paths.items()}
    return read_table(paths) if paths else None


@Parameter(name="*", group="Priors", negative_iterable="")
@dataclass(frozen=True, kw_only=True)
class PriorOptions:
    """Priors, written as in Python.

    Parameters
    ----------
    prior
        For all coefficients, as in "Normal(0, 10)" or "GPrior()". Or for one term, as in
        "x ~ Cauchy(0, 2.5)"; repeat the option for others.
    sigma_prior
        For the residual standard deviation, as in "HalfNormal(5)".
    sigma2_prior
        For the residual variance, as in "InverseGamma(2, 1)".
    shape_prior
        For the shape of the negative binomial, gamma or beta-binomial family.
    sd_prior
        For the random effects' standard deviations, as in "HalfNormal(2)". Or for some, as in
        "g ~ HalfNormal(2)" or "x | g ~ HalfNormal(2)"; repeat the option for others.
    variance_prior
        The same for their variances.
    corr_prior
        For their correlations, as in "LKJ(2)" or "g ~ LKJ(2)".
    dispersion_prior
        For the coefficients of the dispersion formula, as in "Normal(0, 2)".
    """

    prior: list[str] | None = None
    sigma_prior: str | None = None
    sigma2_prior: str | None = None
    shape_prior: str | None = None
    sd_prior: list[str] | None = None
    variance_prior: list[str] | None = None
    corr_prior: list[str] | None = None
    dispersion_prior: str | None = None

    def build(self) -> priors.Priors:
        chosen: dict[str, Any] = {}
        for name, texts in vars(self).items():
            option = f"--{name.replace('_', '-')}"
            given = (
                texts if isinstance(texts, str) else by_key(texts, "~", option, "x ~ Prior(...)")
            )
            if isinstance(given, dict):
                chosen[name] = {key: parse_prior(text) for key, text in given.items()}
            elif given:
                chosen[name] = parse_prior(given)
        coef = chosen.pop("prior", None)
        return priors.Priors(coef, **{k.removesuffix("_prior"): v for k, v in chosen.items()})


def by_key(texts: list[str] | None, sign: str, option: str, example: str) -> str | dict[str, str]:
    """A repeated option's one value for all, or its values by what stands before the sign."""
    pairs = [text.rpartition(sign)[::2] for text in texts or [""]]
    values = {key.strip(): value.strip() for key, value in pairs}
    if len(values) < len(pairs) or ("" in values and len(values) > 1):
        raise InputError(f"Give {option} once for all, or once for each, as in '{example}'.")
    return values.get("", values)


def parse_prior(text: str) -> Any:
    """The prior that text such as ``Normal(0, 10)`` names. Only its literals are read."""
    kinds: set[type] = {
        *priors.CoefficientPrior.__subclasses__(),
        *priors.ScalePrior.__subclasses__(),
    }
    kinds.add(priors.LKJ)
    known = {kind.__name__.lower(): kind for kind in kinds}
    name, bracket, rest = text.strip().partition("(")
    if "=" in name:
        raise InputError(f"Write the prior of one term as {text.replace('=', ' ~ ', 1)!r}.")
    if name.strip().lower() not in known:
        raise unknown("prior", name, sorted(kind.__name__ for kind in kinds))
    try:
        call = ast.parse(f"f({rest}" if bracket else "f()", mode="eval").body
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
            raise SyntaxError
        arguments = [ast.literal_eval(argument) for argument in call.args]
        keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise InputError(
            f"Cannot read the prior {text!r}; write it like 'Normal(0, 10)'."
        ) from None
    try:
        return known[name.strip().lower()](*arguments, **keywords)
    except TypeError as error:
        raise InputError(
            f"Cannot use the prior {text!r}: {str(error).partition('() ')[2]}."
        ) from None


def require_new_output(path: Path | None) -> None:
    """Refuse, before any work, a file that would be overwritten or could not be made."""
    if path is not None and (path.exists() or not path.parent.is_dir()):
        cause = "it exists already" if path.exists() else "its folder does not exist"
        raise InputError(f"Cannot write {path}: {cause}. Choose another --output.")


def to_json(result: Any) -> str:
    """A result's dict as strictly valid JSON."""
    return json.dumps(jsonable(result), indent=2, allow_nan=False)
