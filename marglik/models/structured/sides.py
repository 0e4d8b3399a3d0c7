"""The formulas beside a model's own, and the fields of its terms."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from marglik.errors import InputError, unknown
from marglik.models.coding import Coding
from marglik.models.design import Design, code_terms
from marglik.models.effects import OnGraph
from marglik.models.families import Family, Gaussian
from marglik.models.formula import Formula, Side, parse_one_sided
from marglik.models.frame import Frame
from marglik.models.random_terms import Grouping, RandomTerm, build_random_terms, spread_role
from marglik.numerics.arrays import Floats


def parse_sides(
    formula: Formula, family: Family, dispersion: object, of_effects: Any, residual: Any
) -> dict[str, Side]:
    """``dispersion``, ``random_dispersion`` and ``residual_correlation``, by their roles."""
    texts = {"dispersion": dispersion} if isinstance(dispersion, str) else {}
    groups = list(dict.fromkeys(bar.owner for bar in formula.bars))
    if of_effects is not None and not isinstance(of_effects, Mapping):
        if len(groups) != 1:
            raise InputError(
                f"random_dispersion must be for one grouping factor, and the formula has "
                f"{len(groups)}. Name it: {{'g': '~ x'}} (--random-dispersion 'g ~ x')."
            )
        of_effects = {groups[0]: of_effects}
    for group, text in (of_effects or {}).items():
        if group not in groups:
            raise unknown("grouping factor", group, groups)
        texts[spread_role(group)] = text
    texts |= {} if residual is None else {"residual": residual}
    sides = {role: parse_one_sided(text, role) for role, text in texts.items()}
    for side in sides.values():
        if any(v.identity == formula.response.identity for term in side.terms for v in term):
            raise InputError(f"{formula.response.label} is on both sides of the model; remove one.")
    if own := sides.get("residual"):
        if [bar.is_series for bar in own.bars] != [True] or any(own.terms) or own.offsets:
            raise InputError("Write residual_correlation as 'ar1(time | g)', or 'ar1(time)'.")
        if not isinstance(family, Gaussian):
            raise InputError(
                f"residual_correlation is for normal errors. In the {family.name} family, add "
                f"{residual} to the formula, as a latent series."
            )
    return sides


def with_fields(
    terms: tuple[RandomTerm, ...], coding: Coding, matrices: Mapping[str, Any], notes: list[str]
) -> tuple[RandomTerm, ...]:
    """The terms with their series, maps and matrices."""
    if all(matrix is None for matrix in matrices.values()) and not any(
        (term.bar and term.bar.is_series) or isinstance(term.distribution, OnGraph)
        for term in terms
    ):
        return terms
    from marglik.models.structured.matrices import with_matrices
    from marglik.models.structured.times import with_series

    return with_matrices(tuple(with_series(t, coding, notes) for t in terms), matrices, notes)


def build_sides(
    random: tuple[RandomTerm, ...], coding: Coding, frame: Frame, sizes: Floats, notes: list[str]
) -> tuple[tuple[RandomTerm, ...], dict[str, Design]]:
    """The sides' random terms, and by role the designs of the effects' scales."""
    terms: list[RandomTerm] = []
    designs = {}
    for role, side in coding.sides.items():
        own, noted = build_random_terms(side.bars, frame, sizes, None, "normal")
        notes += noted
        terms += with_fields(own, coding, {}, notes)
        if role == "residual":
            _require_single_rows(own[0].grouping, frame)
        if scaled := [term for term in random if spread_role(term.group) == role]:
            designs[role] = _spread_design(side, scaled, own, frame, notes)
    return tuple(terms), designs


def _require_single_rows(cells: Grouping, frame: Frame) -> None:
    if len(cells) < len(cells.codes):
        code = int(np.bincount(cells.codes).argmax())
        first, second = frame.rows[cells.codes == code][:2] + 1
        raise InputError(
            f"Rows {first} and {second} are both at {cells.name.removeprefix('residual ')} "
            f"{cells.labels[code]}, and serial errors need one row at a time. Add a column to the "
            "group, or put ar1() in the formula, as a latent series."
        )


def _spread_design(
    side: Side,
    scaled: list[RandomTerm],
    own: tuple[RandomTerm, ...],
    frame: Frame,
    notes: list[str],
) -> Design:
    """Without its intercept, and measured with each level counting once."""
    group = scaled[0].group
    if any(t.distribution.link or (t.field and not (t.bar and t.bar.is_series)) for t in scaled):
        raise InputError(
            f"random_dispersion is for normal, Student-t and ar1() effects, which those of {group} "
            "are not. Remove one or the other."
        )
    if () not in side.terms or side.offsets or not (any(side.terms) or own):
        raise InputError(f"The random_dispersion of {group} needs terms, an intercept, no offset.")
    coded = code_terms(side.terms, frame.values, len(frame.rows))
    columns = dict(zip(coded[1], coded[0].T, strict=True))
    for term in own:
        columns[term.grouping.name.partition(" ")[2]] = term.grouping.codes
        columns |= dict(zip(term.names, term.design.matrix.T, strict=True))
    for term in scaled:
        codes = term.grouping.codes
        first = np.unique(codes, return_index=True)[1][codes]
        for name, column in columns.items():
            if not np.allclose(column, column[first], 0, 1e-9 * np.ptp(column)):
                raise InputError(
                    f"{name} varies within a level of {term.grouping.name}, which has only one "
                    "effect. Use columns that do not; for the rows' variance, use dispersion."
                )
    design = Design.measure(coded, np.zeros(len(codes)), 1 / np.bincount(codes)[codes])
    design = design.without_aliased(f" from the random_dispersion of {group}", notes)
    return design.select(range(1, len(design.names)))
