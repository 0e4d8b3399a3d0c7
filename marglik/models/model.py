"""The model: data, likelihood and priors."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from marglik.errors import InputError
from marglik.models.coding import Coding, match
from marglik.models.columns import Table
from marglik.models.design import Design, aliased_note, code_terms
from marglik.models.expressions import Expression, Functions
from marglik.models.families import Response, find_family
from marglik.models.formula import Term, parse_formula, parse_one_sided
from marglik.models.frame import Frame, build_frame
from marglik.models.prior_assignment import assign_effect_priors, assign_priors
from marglik.models.priors import Priors
from marglik.models.random_terms import Grouping, RandomTerm, build_random_terms, intercept_design
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.native import single_threaded_blas


class Model:
    """A regression model from an R-style formula.

    Parameters
    ----------
    formula
        Such as ``"y ~ a * b + log(x) + offset(log(t))"``. Random effects are written as in lme4:
        ``(1 | g)``, ``(x | g)``, ``(x || g)``, ``(1 | a/b)``, ``(1 | a:b)``.
    data
        A pandas or polars frame, or a dict of columns. Rows with a missing value are dropped.
    family
        ``"gaussian"``, ``"binomial"``, ``"poisson"``, ``"negative_binomial"``, ``"gamma"`` or
        ``"betabinomial"``. For other errors than normal ones: ``"student_t(4)"`` with its degrees
        of freedom, ``"cauchy"``, ``"logistic"``, ``"extreme_value"``, ``"log_weibull"``,
        ``"huber"`` or ``"huber(k)"``.
    link
        For the binomial family ``"logit"`` (the default), ``"probit"`` or ``"cloglog"``.
    priors
        Whatever this leaves out gets its default.
    weights
        A column's name, or one number a row. Gaussian weights divide the variance; in other
        families a row counts that many times.
    offset
        A column's name, or one number a row, added to the linear predictor.
    dispersion
        A formula such as ``"~ sex"`` for the log of the residual standard deviation (or, in the
        families that have one, of the shape). A number holds that scale or shape at a known value.
    random_distribution
        ``"normal"``, ``"gamma"`` (for the log link) or ``"beta"`` (for the logit link); or a dict
        of these by grouping factor.
    functions
        Further functions that the formula may call, by name.

    Examples
    --------
    >>> import marglik as ml
    >>> ml.Model("type ~ glu + log(ped)", ml.datasets.load("pima_te"), "binomial").coef_names
    ('(Intercept)', 'glu', 'log(ped)')
    """

    def __init__(
        self,
        formula: str,
        data: Any,
        family: str = "gaussian",
        link: str | None = None,
        *,
        priors: Priors | None = None,
        weights: str | ArrayLike | None = None,
        offset: str | ArrayLike | None = None,
        dispersion: str | float | None = None,
        random_distribution: str | Mapping[str, str] = "normal",
        functions: Functions | None = None,
    ) -> None:
        #: The arguments but for the data and functions; a saved file makes the model from them.
        self.arguments = {
            k: v for k, v in locals().items() if k not in ("self", "data", "functions")
        }
        self.formula = formula
        self.family = find_family(family, link)
        self.priors = Priors() if priors is None else priors
        table = Table(data)
        extras = {"weights": weights, "offset": offset}
        used_elsewhere = [extra for extra in extras.values() if isinstance(extra, str)]
        parsed = parse_formula(formula, [n for n in table.names if n not in used_elsewhere])
        if dispersion is not None and self.family.dispersion is None:
            raise InputError(f"The {self.family.name} family has no dispersion to model or hold.")
        is_held = dispersion is not None and not isinstance(dispersion, str)
        #: The log of a held dispersion, which is the offset of a design with no columns; else 0.
        self.log_held = self.family.log_held(dispersion) if is_held else 0.0
        spread, spread_offsets = (
            parse_one_sided(dispersion) if isinstance(dispersion, str) else ((), ())
        )
        variables = [*parsed.variables, *(v for term in spread for v in term), *spread_offsets]
        if any(v.identity == parsed.response.identity for term in spread for v in term):
            raise InputError(f"{parsed.response.label} is on both sides of the model; remove one.")
        frame = build_frame(table, variables, extras, functions or {}, parsed.groups)
        #: The positions, in the table, of the rows that are used.
        self.rows = frame.rows
        self.table_rows = len(table)
        self.response_name = parsed.response.label
        self.response = self.family.read(
            self.response_name,
            frame.values[parsed.response].copy(),
            np.array(frame.extras.get("weights", np.ones(len(self.rows)))),
            self.rows,
        )
        #: What was done to the data that the user should know.
        self.notes = tuple(filter(None, (*frame.notes, self.response.note)))
        sizes = self.response.weights * self.response.trials
        #: The design of the log dispersion, if a formula was given for it.
        self.dispersion: Design | None = None
        with single_threaded_blas():
            given_offset = frame.extras.get("offset", 0.0)
            self.design = _design(parsed.terms, parsed.offsets, given_offset, frame, sizes)
            self.assignments = assign_priors(self.priors, self.design, self.family)
            #: How the table became these arrays, so that new rows can be treated alike.
            self.coding = Coding.of(
                data,
                table,
                parsed,
                (spread, spread_offsets),
                frame,
                extras,
                functions or {},
                self.design,
            )
            self._drop_aliased()
            random, noted = build_random_terms(
                parsed.bars, frame, sizes, self.family, random_distribution
            )
            #: The random terms, those with most levels first.
            self.random, notes = random, list(noted)
            if dispersion is not None:
                design = _design(spread, spread_offsets, self.log_held, frame, sizes)
                self.dispersion = design.without_aliased(" from the dispersion", notes)
        self.notes += tuple(notes)
        self.effect_priors = assign_effect_priors(self.priors, random, self.family, self.dispersion)

    @property
    def coef_names(self) -> tuple[str, ...]:
        """The coefficients, named as R names them."""
        return self.design.names

    def pinned(self, values: Mapping[int, float]) -> Self:
        """The smaller model in which the coefficients at these positions have these values."""
        smaller = copy.copy(self)
        smaller._keep([j for j in range(len(self.coef_names)) if j not in values])
        shift = self.design.matrix[:, list(values)] @ np.array(list(values.values()))
        smaller.design = replace(smaller.design, offset=self.design.offset + shift)
        named = {self.coef_names[j]: value for j, value in values.items()}
        smaller.coding = replace(self.coding, pinned={**self.coding.pinned, **named})
        return smaller

    def with_priors(self, priors: Priors) -> Self:
        """The same likelihood with other priors."""
        other = copy.copy(self)
        other.priors, other.assignments = priors, assign_priors(priors, self.design, self.family)
        other._drop_aliased()
        other.effect_priors = assign_effect_priors(
            priors, self.random, self.family, self.dispersion
        )
        return other

    def with_observation_effect(self) -> Self:
        """The model with a normal random intercept, named ``observation``, for each row."""
        count = len(self.rows)
        for term in self.random:
            if len(term.grouping) == count or term.grouping.name == "observation":
                raise InputError(f"{term.grouping.name} already is an observation-level effect.")
        grouping = Grouping("observation", np.arange(count), (self.rows + 1,))
        larger = copy.copy(self)
        larger.random = (RandomTerm(grouping, intercept_design(count)), *self.random)
        return larger

    @property
    def row_labels(self) -> pd.Index:
        """The labels of the rows used: those of a pandas frame's index, or else their positions."""
        return self.coding.index[self.rows]

    def with_response(self, y: ArrayLike) -> Self:
        """The same model of another response, such as a row of what ``simulate`` returns.

        ``y`` has a value for each row used, or for each row of the table. A binomial one counts
        the successes in each row's trials. It may also be proportions, the original response's two
        labels, or two columns, of successes and failures.
        """
        trained = self.coding.columns.get(self.response_name)
        try:
            if trained is not None and np.asarray(y).dtype.kind in "OU":
                labels = self.coding.trained(self.response_name)
                if isinstance(labels, pd.Categorical):
                    codes = match(np.asarray(y), labels.categories)
                    y = np.where(codes < 0, np.nan, codes)
            values = np.array(y, dtype=float)
        except (TypeError, ValueError):
            raise InputError("The new response must be numbers, one a row.") from None
        if values.ndim not in (1, 2) or len(values) not in (len(self.rows), self.table_rows):
            raise InputError(
                f"The new response has shape {values.shape}, but the model uses {len(self.rows):,} "
                "rows. Give one value for each, as one row of simulate() does."
            )
        values = values if len(values) == len(self.rows) else values[self.rows]
        if (bad := ~np.isfinite(values.reshape(len(values), -1)).all(axis=1)).any():
            row = self.rows[bad.argmax()] + 1
            raise InputError(f"The new response has no usable value in row {row}; give it one.")
        if self.family.bounded and values.ndim == 1:
            if (values % 1).any() and values.max() <= 1:
                values = values * self.response.trials
            values = np.column_stack([values, self.response.trials - values])
        other = copy.copy(self)
        name, weights = self.response_name, self.response.weights
        other.response = self.family.read(name, values, weights, self.rows)
        return other

    def take(self, at: Integers | slice) -> Self:
        """These rows, with every level and column kept and the columns' moments as they were."""

        def part(design: Design) -> Design:
            return replace(design, matrix=design.matrix[at], offset=design.offset[at])

        other, (y, trials, weights, note) = copy.copy(self), self.response
        other.rows, other.design = self.rows[at], part(self.design)
        other.response = Response(y[at], trials[at], weights[at], note)
        other.dispersion = self.dispersion and part(self.dispersion)
        other.random = tuple(
            replace(
                t, grouping=replace(t.grouping, codes=t.grouping.codes[at]), design=part(t.design)
            )
            for t in self.random
        )
        return other

    def _keep(self, columns: list[int]) -> None:
        self.design = self.design.select(columns)
        self.assignments = tuple(a.keeping(self.design.names) for a in self.assignments)

    def _drop_aliased(self) -> None:
        """Drop the aliased columns, but for those that a proper prior of the user's identifies."""
        names = self.design.names
        if not self.design.aliased:
            return
        held = {name for a in self.assignments if a.identifies_aliased for name in a.names}
        loose = [j for j, name in enumerate(names) if name not in held]
        if dropped := [loose[j] for j in self.design.select(loose).aliased]:
            self.notes += (aliased_note([names[j] for j in dropped]),)
            self._keep([j for j in range(len(names)) if j not in dropped])

    def __repr__(self) -> str:
        summary = f"Model({self.formula!r}, {self.family}, {len(self.rows)} rows)"
        return "\n".join([summary, *self.notes])


def _design(
    terms: Sequence[Term],
    offsets: Sequence[Expression],
    given_offset: Floats | float,
    frame: Frame,
    sizes: Floats,
) -> Design:
    offset = np.zeros(len(sizes)) + given_offset
    for variable in offsets:
        offset += frame.numbers(variable)
    return Design.measure(code_terms(terms, frame.values, len(sizes)), offset, sizes)
