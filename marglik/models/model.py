"""The model: data, likelihood and priors."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from marglik.errors import InputError, unknown
from marglik.models.coding import Coding, match
from marglik.models.columns import Table
from marglik.models.design import Design, aliased_note, code_terms
from marglik.models.expressions import Expression, Functions
from marglik.models.families import Response, find_family
from marglik.models.families.whole import WholeFamily
from marglik.models.formula import Formula, Side, Term, parse_formula
from marglik.models.frame import Frame, build_frame
from marglik.models.gaps import Gaps
from marglik.models.prior_assignment import assign_effect_priors, assign_priors
from marglik.models.priors import Priors
from marglik.models.random_terms import (
    Grouping,
    RandomTerm,
    build_random_terms,
    intercept_design,
    require_apart_from_residual,
    spread_role,
)
from marglik.models.structured.sides import build_sides, parse_sides, with_fields
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.native import single_threaded_blas

if TYPE_CHECKING:
    from marglik.models.structured.fields import Field, Series
    from marglik.models.structured.formula_latent import FormulaLatent
    from marglik.models.structured.outcome import Outcome
    from marglik.models.structured.whole import WholeOutcome


class Model:
    """A regression model from an R-style formula.

    Parameters
    ----------
    formula
        Such as ``"y ~ a * b + log(x) + offset(log(t))"``. Random effects are written as in lme4:
        ``(1 | g)``, ``(x | g)``, ``(x || g)``, ``(1 | a/b)``, ``(1 | a:b)``. ``ar1(time | g)`` is a
        latent AR(1) series in each group.
    data
        A pandas or polars frame, or a dict of columns. Rows with a missing value are dropped.
    family
        ``"gaussian"``, ``"binomial"``, ``"poisson"``, ``"negative_binomial"``, ``"gamma"`` or
        ``"betabinomial"``. For other errors than normal ones: ``"student_t(4)"`` with its degrees
        of freedom, ``"cauchy"``, ``"logistic"``, ``"extreme_value"``, ``"log_weibull"``,
        ``"huber"`` or ``"huber(k)"``.
        ``"cox"`` takes the response ``Surv(time, status)``; ``"multinomial"`` and
        ``"dirichlet_multinomial"`` take a factor or ``cbind()`` of counts.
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
        The formula may have random effects of its own.
    random_distribution
        ``"normal"``, ``"gamma"`` (for the log link), ``"beta"`` (for the logit link),
        ``"student_t"`` or ``"student_t(4)"``; ``"car"`` or ``"leroux"``, with ``neighbours``;
        ``"mass_points"`` or ``"mass_points(3)"``; or a dict of these by grouping factor.
    random_dispersion
        A formula for the log of the effects' standard deviations, in columns that are constant
        within a level; or a dict of formulas by grouping factor.
    residual_correlation
        ``"ar1(time | g)"``, for normal errors that follow an AR(1) series in each group.
    neighbours, covariance, precision
        What ties the effects of ``(1 | g)`` across its levels: a square table labelled by them, a
        table of pairs with their values, or ``(matrix, levels)``; or a dict by grouping factor.
    ties
        For the cox family: ``"breslow"`` (the default) or ``"efron"``.
    censored
        ``(lower, upper)``: a response at or beyond a limit is known only to lie there. Or a column
        that holds ``left``, ``none`` or ``right`` (or -1, 0 or 1) for each row.
    missing, missing_odds
        ``"impute"`` keeps the rows that lack only their response. The log odds that a response is
        missing rise by ``missing_odds`` for each unit of it; 0 is missing at random.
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
        random_dispersion: str | Mapping[str, str] | None = None,
        residual_correlation: str | None = None,
        neighbours: Any = None,
        covariance: Any = None,
        precision: Any = None,
        ties: str | None = None,
        censored: str | tuple[float | None, float | None] | None = None,
        missing: str = "drop",
        missing_odds: float = 0.0,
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
        whole = self._whole_outcome(parsed, ties)
        if whole is not None:  # Priors name the columns that it has yet to make.
            self.outcome, self.priors, parsed = whole, Priors(), whole.formula
        if dispersion is not None and self.family.dispersion is None:
            raise InputError(f"The {self.family.name} family has no dispersion to model or hold.")
        is_held = dispersion is not None and not isinstance(dispersion, str)
        #: The log of a held dispersion, which is the offset of a design with no columns; else 0.
        self.log_held = self.family.log_held(dispersion) if is_held else 0.0
        sides = parse_sides(
            parsed, self.family, dispersion, random_dispersion, residual_correlation
        )
        variables = [*parsed.variables, *(v for side in sides.values() for v in side.variables)]
        variables += whole.variables if whole else ()
        groups = [*parsed.groups, *(v for side in sides.values() for v in side.groups)]
        gaps = Gaps(table, parsed.response, censored, missing, missing_odds)
        frame = build_frame(gaps.filled, variables, extras, functions or {}, groups)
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
            self.design = _design(parsed.terms, parsed.offsets, given_offset, frame, sizes, True)
            self.assignments = assign_priors(self.priors, self.design, self.family)
            #: How the table became these arrays, so that new rows can be treated alike.
            self.coding = Coding.of(
                data,
                table,
                parsed,
                sides,
                frame,
                extras,
                functions or {},
                self.design,
            )
            self._drop_aliased()
            random, noted = build_random_terms(
                parsed.bars, frame, sizes, self.family, random_distribution
            )
            matrices = {"neighbours": neighbours, "covariance": covariance, "precision": precision}
            notes = list(noted)
            #: The random terms, those with most levels first.
            self.random = with_fields(random, self.coding, matrices, notes)
            require_apart_from_residual(self.random, self.family)
            #: The terms of the other formulas; and by role, the designs of the effects' scales.
            self.side_terms, self.effect_spreads = build_sides(
                self.random, self.coding, frame, sizes, notes
            )
            if dispersion is not None:
                spread = sides.get("dispersion", Side())
                design = _design(spread.terms, spread.offsets, self.log_held, frame, sizes)
                self.dispersion = design.without_aliased(" from the dispersion", notes)
            if whole is not None:
                whole.reshape(self, frame)
                self.priors = Priors() if priors is None else priors
                self.assignments = assign_priors(self.priors, self.design, self.family)
        self.notes += tuple(notes)
        self.effect_priors = assign_effect_priors(
            self.priors, self.terms, self.family, self.dispersion
        )
        gaps.attach(self)

    def _whole_outcome(self, parsed: Formula, ties: str | None) -> "WholeOutcome | None":
        if self.family.name != "cox" and (ties or parsed.response.label.startswith("Surv(")):
            raise InputError("Surv() and ties are for the cox family; choose that one.")
        if not isinstance(self.family, WholeFamily):
            return None
        from marglik.models.structured.whole import whole_outcome

        return whole_outcome(self.family, parsed, ties)

    #: The response's part on the general engine, unless rows are independent draws of the family.
    outcome: "Outcome | None" = None
    #: Parameters of the general engine that are held at values.
    held: Mapping[str, float] = {}

    @property
    def terms(self) -> tuple[RandomTerm, ...]:
        """The random terms of all its formulas."""
        return (*self.random, *self.side_terms)

    @property
    def is_structured(self) -> bool:
        """Whether it needs the general engine."""
        has_more = self.outcome or self.side_terms or self.effect_spreads
        return bool(has_more) or any(term.is_structured for term in self.random)

    @property
    def has_mass_points(self) -> bool:
        """Whether the distribution of its effects is estimated too."""
        return any(term.distribution.name == "mass_points" for term in self.random)

    @cached_property
    def latent(self) -> "FormulaLatent | None":
        """The model as the general engine sees it; None if the row-by-row engine serves."""
        return self.as_latent() if self.is_structured else None

    def as_latent(self) -> "FormulaLatent":
        """The same for any model."""
        from marglik.models.structured.formula_latent import FormulaLatent

        if self.has_mass_points:
            raise InputError(
                "Mass points are estimated by maximum likelihood and have no prior, so this model "
                "cannot be sampled or given a Bayes factor. Use fit, or 'student_t' effects."
            )
        return FormulaLatent(self) if self.outcome is None else self.outcome.latent(self)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is made to be changed, so it builds its own ``latent``."""
        return {key: value for key, value in vars(self).items() if key != "latent"}

    def require_identified(self) -> None:
        """Refuse, on behalf of a fit by likelihood, the aliased columns that a prior has kept."""
        if aliased := [self.coef_names[j] for j in self.design.aliased]:
            raise InputError(
                f"{', '.join(aliased)} is aliased, and only its prior identifies it. To fit by "
                "likelihood, build the model without that prior."
            )

    def require_plain(self) -> None:
        """Refuse, on behalf of the row-by-row engine, a structure that it would ignore."""
        if self.is_structured:
            raise InputError(
                "This call, or this method of it, needs independent rows and independent normal, "
                f"gamma or beta effects, which {self.formula!r} with its options does not have. "
                "Use fit, sample or bayes_factor with their default methods."
            )

    @property
    def residual_series(self) -> "tuple[RandomTerm, Series]":
        """The cells of ``residual_correlation``, and their field."""
        term = next(term for term in self.side_terms if term.role == "residual")
        return term, cast("Series", term.field)

    @property
    def fields(self) -> "dict[str, Field]":
        """The correlation structures that have a parameter, by its name."""
        return {
            f"{t.field.parameter} {t.role if t.role == 'residual' else t.group}": t.field
            for t in self.terms
            if t.field is not None and t.field.parameter
        }

    def holding(self, name: str, value: float) -> Self:
        """The smaller model in which a parameter such as ``"ar1_rho g"`` has this value."""
        fields = self.fields
        if name not in fields:
            raise unknown("correlation parameter", name, fields)
        own, inner = fields[name].declaration, fields[name].unshown(value)
        if not (inner == 0 or np.less(own.lower or 0, inner) & np.less(inner, own.upper or 0)):
            ends = (fields[name].shown(end) for end in (own.lower, own.upper))
            raise InputError("{} must lie between {:.6g} and {:.6g}.".format(name, *ends))
        smaller = copy.copy(self)
        smaller.held = {**self.held, name: inner}
        return smaller

    def without_effects(self, effects: Collection[tuple[str, str]]) -> Self:
        """The smaller model without these pairs (group, column), as ``find_effects`` gives them."""

        def kept(terms: Sequence[RandomTerm]) -> tuple[RandomTerm, ...]:
            own = [[j for j, n in enumerate(t.names) if (t.group, n) not in effects] for t in terms]
            pairs = zip(terms, own, strict=True)
            return tuple(replace(t, design=t.design.select(at)) for t, at in pairs if at)

        smaller = copy.copy(self)
        smaller.random = kept(self.random)
        roles = {"dispersion", "residual", *(spread_role(term.group) for term in smaller.random)}
        smaller.side_terms = kept([term for term in self.side_terms if term.role in roles])
        smaller.effect_spreads = {r: own for r, own in self.effect_spreads.items() if r in roles}
        return smaller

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
        other.effect_priors = assign_effect_priors(priors, self.terms, self.family, self.dispersion)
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
        if self.family.bounded and values.ndim == self.response.y.ndim == 1:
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

        def term(own: RandomTerm) -> RandomTerm:
            grouping = replace(own.grouping, codes=own.grouping.codes[at])
            return replace(own, grouping=grouping, design=part(own.design))

        other, (y, trials, weights, note) = copy.copy(self), self.response
        other.rows, other.design = self.rows[at], part(self.design)
        other.response = Response(y[at], trials[at], weights[at], note)
        other.dispersion = self.dispersion and part(self.dispersion)
        other.random, other.side_terms = (
            tuple(map(term, terms)) for terms in (self.random, self.side_terms)
        )
        other.effect_spreads = {role: part(own) for role, own in self.effect_spreads.items()}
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
    borrow: bool = False,
) -> Design:
    offset = np.zeros(len(sizes)) + given_offset
    for variable in offsets:
        offset += frame.numbers(variable)
    return Design.measure(code_terms(terms, frame.values, len(sizes), borrow), offset, sizes)
