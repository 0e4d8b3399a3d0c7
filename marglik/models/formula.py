"""An R-style formula as its response, terms, offsets and random-effect bars.

formulaic does the algebra of terms. It sees only placeholders, so it has no code to run.
"""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.algos.tokenize import tokenize
from formulaic.parser.types import ASTNode, Token

from marglik.errors import InputError
from marglik.models.expressions import Expression

MAX_FORMULA_LENGTH = 50_000
MAX_TERMS = 5_000
MAX_NESTING = 50
INTERCEPT = "(Intercept)"

# The variables that a term multiplies together; none for the intercept.
type Term = tuple[Expression, ...]


@dataclass(frozen=True)
class Bar:
    """``(terms | group)``, with one group: ``a/b`` has become two bars.

    Attributes
    ----------
    is_series
        Whether it was ``ar1(time | g)``; the time is then the last variable of ``group``.
    role
        The predictor that it adds to, if not the mean's; or ``"residual"``.
    """

    terms: tuple[Term, ...]
    group: Term
    correlated: bool
    is_series: bool = False
    role: str = ""

    @property
    def name(self) -> str:
        """The name of its effects' levels."""
        return self._named(len(self.group))

    @property
    def owner(self) -> str:
        """The name of their variance: for a series, the group without its time."""
        return self._named(max(len(self.group) - self.is_series, 1))

    def _named(self, count: int) -> str:
        labels = [variable.label for variable in self.group]
        if self.is_series:
            labels[-1] = self.group[-1].plain_column or labels[-1]
        return f"{self.role} {':'.join(labels[:count])}" if self.role else ":".join(labels[:count])


@dataclass(frozen=True)
class Side:
    """A formula without a response, such as the dispersion's."""

    terms: tuple[Term, ...] = ()
    offsets: tuple[Expression, ...] = ()
    bars: tuple[Bar, ...] = ()

    @property
    def variables(self) -> list[Expression]:
        """Every distinct variable but the grouping factors."""
        terms = [*self.terms, *(term for bar in self.bars for term in bar.terms)]
        return list(dict.fromkeys([*(v for term in terms for v in term), *self.offsets]))

    @property
    def groups(self) -> list[Expression]:
        """The variables that the random effects are grouped by."""
        return list(dict.fromkeys(variable for bar in self.bars for variable in bar.group))


@dataclass(frozen=True)
class Formula:
    """A parsed formula. Terms are in R's order: by degree, then as written."""

    response: Expression
    terms: tuple[Term, ...]
    offsets: tuple[Expression, ...]
    bars: tuple[Bar, ...] = ()

    @property
    def variables(self) -> list[Expression]:
        """Every distinct variable but the grouping factors, the response first."""
        return list(dict.fromkeys([self.response, *self.right.variables]))

    @property
    def groups(self) -> list[Expression]:
        """The variables that the random effects are grouped by."""
        return self.right.groups

    @property
    def right(self) -> Side:
        return Side(self.terms, self.offsets, self.bars)


def term_label(term: Term) -> str:
    """A term as R names it."""
    return ":".join(variable.label for variable in term) or INTERCEPT


def parse_formula(text: str, columns: list[str]) -> Formula:
    """Parse ``response ~ terms``; a dot stands for all of ``columns`` not in the response."""
    with _reading(text):
        return _parse(text, columns)


def parse_one_sided(text: str, role: str) -> Side:
    """Parse ``~ terms``, the formula of this part of a model."""
    with _reading(text):
        left, _, right = text.rpartition("~")
        tokens = list(tokenize(right))
        if left.strip() or not tokens:
            raise InputError(f"The formula {text!r} must be '~ terms', with no response.")
        fixed, bars = _lift_bars(tokens)
        return Side(*_expand(fixed, []), tuple(replace(bar, role=role) for bar in bars))


@contextmanager
def _reading(text: str) -> Iterator[None]:
    if not isinstance(text, str):
        raise InputError(f"The formula must be text such as 'y ~ x', not {type(text).__name__}.")
    if len(text) > MAX_FORMULA_LENGTH:
        raise InputError(f"The formula is over {MAX_FORMULA_LENGTH:,} characters; use '.'.")
    if max(accumulate((c in "([{") - (c in ")]}") for c in text), default=0) > MAX_NESTING:
        raise InputError(f"The formula's brackets are nested over {MAX_NESTING} deep; remove some.")
    try:
        yield
    except (FormulaicError, RecursionError) as error:
        reason = "It is nested too deeply." if isinstance(error, RecursionError) else error
        first_line = re.sub(r"`v\d+` and `v\d+`", "two terms", str(reason).splitlines()[0])
        mend = " Put backticks round a name with spaces." * ("Missing operator" in first_line)
        raise InputError(f"Cannot read the formula {text[:200]!r}: {first_line}{mend}") from None


def _parse(text: str, columns: list[str]) -> Formula:
    tokens = list(tokenize(text))
    tildes = [i for i, token in enumerate(tokens) if _is_operator(token) and "~" in token.token]
    if len(tildes) != 1 or tildes[0] == 0 or text.rstrip().endswith("~"):
        raise InputError(f"The formula {text!r} must have the form 'response ~ terms'.")
    tilde, *right = tokens[tildes[0] :]
    if tildes[0] == 1:
        response = _variable(tokens[0])
    else:
        response = Expression(text[: text.index("~", tilde.source_start)])
    if sign := tilde.token.partition("~")[2]:
        right.insert(0, Token(sign, kind="operator"))
    fixed, bars = _lift_bars(right)
    grouping = {name for bar in bars for variable in bar.group for name in variable.names}
    others = [name for name in columns if name not in response.names and name not in grouping]
    formula = Formula(response, *_expand(fixed, others), bars)
    if any(v.identity == response.identity for v in formula.variables[1:] + formula.groups):
        raise InputError(f"{response.label} is on both sides of the formula; remove one.")
    return formula


def _lift_bars(tokens: list[Token]) -> tuple[list[Token], tuple[Bar, ...]]:
    """The tokens of the fixed part, and the bars that were added to it."""
    fixed: list[Token] = []
    bars: dict[object, Bar] = {}
    opened: list[int] = []
    for index, token in enumerate(tokens):
        fixed.append(token)
        found, start = _series(token), len(fixed) - 1
        if token.kind is Token.Kind.CONTEXT and token.token == "(":
            opened.append(start)
        elif token.kind is Token.Kind.CONTEXT and opened:
            inside = fixed[(start := opened.pop()) + 1 : -1]
            found = _bars(inside) if any(map(_is_bar, inside)) else None
        if found is not None:
            before = next((t.token for t in reversed(fixed[:start]) if t.token != "("), "+")
            after = next((t.token for t in tokens[index + 1 :] if t.token != ")"), "+")
            if before != "+" or after[0] not in "+-":
                raise InputError("Add a random effect with +, as in y ~ x + (1 | g).")
            for bar in found:
                terms = tuple(_identity(term) for term in bar.terms)
                bars.setdefault((terms, _identity(bar.group), bar.correlated, bar.is_series), bar)
            # With nothing before it, the bar stands for the intercept that is implied anyway.
            fixed[start:] = [] if start else [Token("1", kind="value")]
            if start and fixed[-1].token == "+":
                fixed.pop()
            elif start:
                raise InputError("Put one pair of brackets round each random effect: (1 | g).")
    return fixed, tuple(bars.values())


def _identity(term: Term) -> frozenset[object]:
    return frozenset(variable.identity for variable in term)


def _series(token: Token) -> list[Bar] | None:
    """The bars of ``ar1(time | groups)`` or ``ar1(time)``, if the token is that."""
    if token.kind is not Token.Kind.PYTHON or not token.token.startswith("ar1("):
        return None
    inside = list(tokenize(token.token[4:-1]))
    has_group = any(map(_is_bar, inside))
    bars = _bars(inside) if has_group else [Bar(_expand(inside, [])[0] if inside else (), (), True)]
    times = [variable for term in bars[0].terms for variable in term] if bars else []
    if len(times) != 1 or not bars[0].correlated:
        raise InputError("Write a series as ar1(time | group), with one variable for the time.")
    return [Bar(((),), (*bar.group, *times), True, True) for bar in bars]


def _bars(tokens: list[Token]) -> list[Bar]:
    """The bars of ``terms | groups``."""
    at, *more = (i for i, token in enumerate(tokens) if _is_bar(token))
    left, right = tokens[:at], tokens[at + 1 :]
    has_number = any(token.kind is Token.Kind.VALUE for token in right)
    if more or not left or not right or has_number or tokens[at].token not in ("|", "||"):
        raise InputError("Write a random effect as (terms | group), such as (1 + x | g).")
    terms, offsets = _expand(left, [])
    groups, group_offsets = _expand(right, [])
    if offsets or group_offsets:
        raise InputError("offset() cannot be part of a random effect; add it with +.")
    # lme4 names the inner factor of a/b as b:a.
    order = -1 if any(token.token == "/" for token in right) else 1
    correlated = tokens[at].token == "|"
    return [Bar(terms, group[::order], correlated) for group in groups[::order] if group]


def _expand(
    tokens: Iterable[Token], dot: list[str]
) -> tuple[tuple[Term, ...], tuple[Expression, ...]]:
    """The terms and offsets of a right-hand side."""
    variables: dict[object, tuple[int, Expression]] = {}

    def placeholder(variable: Expression) -> str:
        return f"v{variables.setdefault(variable.identity, (len(variables), variable))[0]}"

    words, every_column = [], ""
    for token in tokens:
        if token.token == "." and dot:
            everything = (placeholder(Expression(name, is_column=True)) for name in dot)
            words.append(every_column := every_column or f"({' + '.join(everything)})")
        elif token.kind in (Token.Kind.NAME, Token.Kind.PYTHON):
            words.append(placeholder(_variable(token)))
        elif _is_bar(token):
            raise InputError("Put brackets round each random effect, as in y ~ x + (1 | g).")
        elif token.token == "in":
            words.append(":")
        elif token.token.isdecimal() or not token.token.strip("+-*/:^()"):
            words.append(token.token)
        else:
            raise InputError(
                f"Unexpected {token.token!r} in the formula. Put arithmetic inside I(...), and "
                "backticks round unusual column names."
            )
    by_number = [variable for _, variable in variables.values()]
    terms, offsets = [], []
    for names in _products(" ".join(words)):
        if not all(name.startswith("v") for name in names):
            raise InputError("A number in a formula cannot scale a term; write I(2 * x).")
        factors = tuple(by_number[i] for i in sorted(int(name[1:]) for name in names))
        if not any(_is_offset(variable) for variable in factors):
            terms.append(factors)
        elif len(factors) == 1:
            offsets.append(Expression(factors[0].label.removeprefix("offset")))
            offsets[-1].label = factors[0].label
        else:
            raise InputError("offset() cannot be part of an interaction; add it with +.")
    return tuple(terms), tuple(offsets)


def _products(text: str) -> list[list[str]]:
    """The placeholders of each term, by degree."""
    # A plain sum needs no algebra, and formulaic takes a third of a small fit's time over it.
    if re.fullmatch(r"(1|v\d+)( \+ v\d+){0,200}", text):
        return [[], *([name] for name in dict.fromkeys(text.split(" + ")) if name != "1")]
    parser = DefaultFormulaParser()
    if text.count("v") > 4 * MAX_TERMS or _most_terms(parser.get_ast(text)) > MAX_TERMS:
        raise InputError(f"The formula expands to over {MAX_TERMS:,} terms; drop interactions.")
    expanded: Any = parser.get_terms(text)
    ordered = sorted(expanded.root, key=lambda term: term.degree)
    return [[factor.expr for factor in term.factors if factor.expr != "1"] for term in ordered]


def _most_terms(node: Any) -> int:
    """An upper bound on the terms of a syntax tree, found without expanding it."""
    total = 0
    while isinstance(node, ASTNode) and node.operator.symbol in ("+", "-"):
        total += sum(map(_most_terms, node.args[1:]))
        node = node.args[0]
    if not isinstance(node, ASTNode):
        return total + 1
    left, right = (_most_terms(argument) for argument in node.args)
    if node.operator.symbol in ("^", "**"):
        text = str(node.args[1])
        degree = int(text) if text.isdecimal() and len(text) < 3 else MAX_TERMS
        if degree == 0:
            raise InputError("A power of terms must be 1 or more; for arithmetic, write I(x^0).")
        # formulaic visits all left^degree products before it merges them.
        if degree * math.log(max(left, 2)) > math.log(200 * MAX_TERMS):
            return MAX_TERMS + 1
        terms = sum(math.comb(left, k + 1) for k in range(min(degree, left)))
        return total + max(terms, left**degree // 200)
    return total + left * right + (0 if node.operator.symbol == ":" else left + right)


def _variable(token: Token) -> Expression:
    return Expression(token.token, is_column=token.kind is Token.Kind.NAME)


def _is_offset(variable: Expression) -> bool:
    return not variable.is_column and variable.label.startswith("offset(")


def _is_operator(token: Token) -> bool:
    return token.kind is Token.Kind.OPERATOR


def _is_bar(token: Token) -> bool:
    return _is_operator(token) and "|" in token.token
