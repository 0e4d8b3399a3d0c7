"""R expressions such as ``log(x + 1)``, evaluated by walking their tree: nothing is executed."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, cast

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from marglik.errors import InputError, unknown
from marglik.models.columns import Values, as_factor
from marglik.numerics.tracing.arrays import Traced

type Functions = Mapping[str, Callable[..., Any]]

MAX_BASIS_COLUMNS = 200
MAX_DEPTH = 200
_WORD = re.compile(
    r"""(?P<text>"[^"]*"|'[^']*')|`(?P<quoted>[^`]+)`"""
    r"|(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)L?|(?P<name>(?:[^\W\d]|\.)[\w.]*)"
    r"|(?P<operator>!=|%%|&&?|\|\|?|[!^#])"
)
# Python's and, or and not bind as R's &, | and ! do. Its own ^ would be XOR.
_SPELLING = {"^": "**", "%%": "%", "!": " not ", "!=": "!=", "#": "?"}
_SPELLING |= {"&": " and ", "&&": " and ", "|": " or ", "||": " or "}
_FIRST_WORD = ast.parse("w0", mode="eval").body
_FIRST_WORD_DUMP = ast.dump(_FIRST_WORD)
_CONSTANTS = {"TRUE": True, "FALSE": False, "pi": np.pi}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul,
    ast.Div: operator.truediv, ast.Pow: operator.pow, ast.Mod: operator.mod,
    ast.USub: operator.neg, ast.UAdd: operator.pos,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: operator.eq, ast.NotEq: operator.ne,
    ast.And: np.logical_and, ast.Or: np.logical_or, ast.Not: np.logical_not,
}  # fmt: skip


def _numbers(values: Any) -> Any:
    if isinstance(values, pd.Categorical | str):
        raise TypeError("it needs numbers, and was given text")
    return values if isinstance(values, Traced) else np.asarray(values, dtype=float)


def _as_numeric(values: Any) -> Any:
    """A factor gives the numbers that its labels spell, where R would give their ranks."""
    if isinstance(values, pd.Categorical):
        return np.asarray(values.categories.astype(object), dtype=float)[values.codes]
    return _numbers(values)


def _numeric(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: function(_numbers(x))


def _basis(name: str) -> Callable[..., Any]:
    """One of formulaic's bases as a matrix; the second argument is its size, as in R."""

    def build(x: Any, *size: Any, _state: dict[str, Any], **options: Any) -> Any:
        if np.ndim(x) != 1:
            raise ValueError(f"{name}() takes one column")
        options |= dict(zip(["degree" if name == "poly" else "df"], size, strict=bool(size)))
        for key in {"df", "degree"} & set(options):
            if not 1 <= options[key] <= MAX_BASIS_COLUMNS or options[key] % 1:
                raise ValueError(f"{key} must be a whole number from 1 to {MAX_BASIS_COLUMNS}")
            options[key] = int(options[key])
        if name == "cr":
            options["constraints"] = "center"  # Or the basis would span the intercept.
        if name == "bs" and _state:
            options.setdefault("extrapolation", "extend")  # As R does past the training range.
        if (
            name == "poly"
            and not _state
            and options.get("degree", 1) >= len(np.unique(_numbers(x)))
        ):
            raise ValueError("the degree must be below the number of distinct values")
        basis = TRANSFORMS[name](_numbers(x), _state=_state, **options)
        _state["learned"] = True
        basis = getattr(basis, "__wrapped__", basis)
        return np.column_stack(list(basis.values())) if isinstance(basis, dict) else basis

    return build


def _relevel(values: Values, ref: Any, _state: dict[str, Any]) -> Values:
    if np.ndim(values) != 1 or np.ndim(ref):
        raise ValueError("relevel() takes one column and one of its levels")
    factor = as_factor(values)
    first = str(as_factor(np.array([ref]))[0])
    if first not in factor.categories:
        if _state:  # New rows take the training levels, and need not hold this one.
            return factor
        raise unknown("level", first, factor.categories)
    _state["learned"] = True
    return factor.reorder_categories([first, *factor.categories.drop(first)])


def _ifelse(condition: Any, yes: Any, no: Any) -> Any:
    chosen = np.where(condition, yes, no)
    return chosen if chosen.dtype.kind in "fb" else pd.Categorical(chosen)


def _surv(time: Any, time2: Any = None, event: Any = None) -> Any:
    """(time, status), or (start, stop, status); with no status, every time is an event's."""
    given = [_numbers(column) for column in (time, time2, event) if column is not None]
    return np.column_stack(given if len(given) > 1 else [*given, np.ones(len(given[0]))])


def _strata(first: Any, *others: Any) -> Values:
    labels = (np.asarray(as_factor(column).astype(str), object) for column in (first, *others))
    return pd.Categorical(reduce(lambda a, b: a + ", " + b, labels)) if others else as_factor(first)


_ELEMENTWISE = "log2 log10 log1p exp expm1 sqrt abs sin cos tan floor sign"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _numeric(getattr(np, name)) for name in _ELEMENTWISE.split()},
    **{name: _numeric(getattr(np, name)) for name in ("mean", "median", "min", "max")},
    **{name: _basis(name) for name in ("poly", "bs", "cr")},
    "log": lambda x, base=math.e: np.log(_numbers(x)) / np.log(base),
    "sd": _numeric(lambda x: x.std(ddof=1) if x.size > 1 else math.nan),
    "center": lambda x, _state: _numbers(x) - _state.setdefault("mean", _numbers(x).mean()),
    "scale": lambda x, **options: TRANSFORMS["scale"](_numbers(x), **options),
    "I": lambda x: x,
    "as.numeric": _as_numeric,
    "factor": as_factor,
    "as.factor": as_factor,
    "C": as_factor,
    "relevel": _relevel,
    "Surv": _surv,
    "strata": _strata,
    "ifelse": _ifelse,
    "pmin": lambda x, y: np.minimum(_numbers(x), _numbers(y)),
    "pmax": lambda x, y: np.maximum(_numbers(x), _numbers(y)),
    "c": lambda *values: _numbers(values),
    "cbind": lambda *columns: np.column_stack([_numbers(column) for column in columns]),
}
# These keep what they learn from the training rows in ``_state``.
_STATEFUL = ("poly", "bs", "cr", "center", "scale", "relevel")


class _RemaindersFirst(ast.NodeTransformer):
    """R reads ``a * b %% c`` as ``a * (b %% c)``, where Python would go from the left."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        match node:
            case ast.BinOp(op=ast.Mod(), left=ast.BinOp(op=ast.Mult() | ast.Div()) as product):
                if product.col_offset == node.col_offset:  # Or it is in brackets.
                    node.left, product.right = product.right, node
                    return product
        return node


def _depth(node: ast.AST) -> int:
    return 1 + max(map(_depth, ast.iter_child_nodes(node)), default=-1)


def _is_column(value: Any) -> bool:
    return np.ndim(value) > 0


def _on_new_rows(
    name: str, function: Callable[..., Any], state: dict[str, Any], given: dict[Any, Any]
) -> Any:
    """A user's function of new rows, refused unless it treats each row by itself."""
    trained, rows = state["value"], len(state["value"])
    if all(np.array_equal(state["given"][key], new) for key, new in given.items()):
        return trained

    def joined(old: Any, new: Any) -> Any:
        if not _is_column(old) or len(old) != rows:
            return new
        both = np.concatenate([np.asarray(old), np.asarray(new)])
        return pd.Categorical(both) if isinstance(old, pd.Categorical) else both

    both = {key: joined(state["given"][key], new) for key, new in given.items()}
    value = _apply(function, both)
    value = value if isinstance(value, pd.Categorical) else np.asarray(value)
    before, after = np.asarray(trained), np.asarray(value[:rows])
    same = np.allclose if before.dtype.kind == "f" else np.array_equal
    if before.shape != after.shape or not same(before, after):
        raise InputError(
            f"{name}() gives a row a value that depends on the other rows, so it cannot be carried "
            "to new data. Write it with fixed numbers, or with scale(), center(), mean() and sd()."
        )
    return value[rows:]


def _apply(function: Callable[..., Any], given: dict[Any, Any]) -> Any:
    """Call with arguments keyed by position or by name."""
    named = {key: value for key, value in given.items() if isinstance(key, str)}
    return function(*(value for key, value in given.items() if key not in named), **named)


class Expression:
    """One variable of a formula: a column, or a call on columns.

    Attributes
    ----------
    label
        The variable as results name it.
    names
        The names that it reads.
    is_column
        Whether it is a bare column name.
    """

    def __init__(self, text: str, *, is_column: bool = False) -> None:
        self.label = text if is_column else " ".join(text.split())
        self.is_column = is_column
        self._words = [text] if is_column else []
        self._tree: ast.expr = _FIRST_WORD
        self.names = [text]
        # What each call learned from the training rows, by its place in the text.
        self._states: dict[int, dict[str, Any]] = {}
        self.identity: tuple[str, ...] = (_FIRST_WORD_DUMP, text)
        if not is_column:
            self._parse()

    def _parse(self) -> None:
        try:
            python = _WORD.sub(self._translate, self.label)
            self._tree = _RemaindersFirst().visit(ast.parse(python.strip(), mode="eval").body)
            is_deep = _depth(self._tree) > MAX_DEPTH
        except (SyntaxError, ValueError):
            raise self._unreadable() from None
        except (RecursionError, MemoryError):
            is_deep = True
        if is_deep:
            raise InputError(
                f"{self.label[:60]}... has operations nested over {MAX_DEPTH} deep; compute it as "
                "a column of the data."
            )
        nodes = list(ast.walk(self._tree))
        called = {node.func for node in nodes if isinstance(node, ast.Call)}
        read = [node for node in nodes if isinstance(node, ast.Name) and node not in called]
        self.names = list(dict.fromkeys(self._word(node.id) for node in read))
        self.identity = (ast.dump(self._tree), *self._words)

    @property
    def plain_column(self) -> str | None:
        """The column whose values it keeps apart, if it is that column or ``factor()`` of it."""
        match self._tree:
            case ast.Name(id=placeholder):
                return self._word(placeholder)
            case ast.Call(func=ast.Name(id=function), args=[ast.Name(id=placeholder)], keywords=[]):
                if _FUNCTIONS.get(self._word(function)) is as_factor:
                    return self._word(placeholder)
        return None

    def columns(self, available: list[str]) -> list[str]:
        """The columns that it needs; a column hides a constant of the same name."""
        return [name for name in self.names if name in available or name not in _CONSTANTS]

    def evaluate(
        self, columns: Mapping[str, Values], functions: Functions, *, new_rows: bool = False
    ) -> Values:
        """Its value in every row: a vector, a matrix or a factor.

        ``new_rows`` get the centres, scales and bases of the rows that were evaluated before.
        """
        if not new_rows:
            self._states = {}
        if self.is_column and self.label in columns:
            return columns[self.label]
        try:
            with np.errstate(all="ignore"):
                value = self._walk(self._tree, columns, {**_FUNCTIONS, **functions})
                value = getattr(value, "__wrapped__", value)
                if isinstance(value, pd.Categorical | Traced):
                    return cast(Values, value)
                array = np.asarray(value)
                if array.dtype.kind in "OU" and array.ndim == 1:
                    return pd.Categorical(array)
                return array if array.dtype == bool else np.asarray(array, dtype=float)
        except InputError:
            raise
        except (TypeError, ValueError, ArithmeticError, IndexError, NotImplementedError) as error:
            raise InputError(f"Cannot evaluate {self.label}: {error}.") from error

    def _translate(self, match: re.Match[str]) -> str:
        if match["operator"]:
            return _SPELLING[match["operator"]]
        if match["number"]:
            return f" {min(float(match['number']), 1e308)!r} "
        if match["text"]:
            return f" {match['text'][1:-1]!r} "
        self._words.append(match["quoted"] or match["name"])
        return f" w{len(self._words) - 1} "

    def _word(self, placeholder: str | None) -> str:
        if placeholder is None:
            raise self._unreadable()
        return self._words[int(placeholder[1:])]

    def _unreadable(self) -> InputError:
        return InputError(
            f"Cannot read {self.label[:200]!r} in the formula: use columns, numbers, arithmetic, "
            "comparisons and function calls, with backticks round unusual column names."
        )

    def _walk(self, node: ast.expr, columns: Mapping[str, Values], functions: Functions) -> Any:
        def value(child: ast.expr) -> Any:
            return self._walk(child, columns, functions)

        match node:
            case ast.Constant(value=str() | float() as constant):
                return constant
            case ast.Name(id=placeholder):
                name = self._word(placeholder)
                return columns[name] if name in columns else _CONSTANTS[name]
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](_numbers(value(operand)))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](_numbers(value(left)), _numbers(value(right)))
            case ast.BoolOp(op=op, values=operands):
                return reduce(_OPERATORS[type(op)], [_numbers(value(x)) for x in operands])
            case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(left), value(right))
            case ast.Call(func=ast.Name(id=placeholder), args=arguments, keywords=keywords):
                name = self._word(placeholder)
                if name not in functions:
                    raise unknown("function (pass your own in functions=)", name, functions)
                state = self._states.setdefault(node.col_offset, {})
                if "summary" in state:
                    return state["summary"]
                given: dict[Any, Any] = dict(enumerate(map(value, arguments)))
                given |= {self._word(keyword.arg): value(keyword.value) for keyword in keywords}
                return self._call(name, functions[name], given, state, columns)
        raise self._unreadable()

    def _call(
        self,
        name: str,
        function: Callable[..., Any],
        given: dict[Any, Any],
        state: dict[str, Any],
        columns: Mapping[str, Values],
    ) -> Any:
        is_users = function is not _FUNCTIONS.get(name)
        if is_users and state:
            return _on_new_rows(name, function, state, given)
        if not is_users and name in _STATEFUL:
            return _apply(function, given | {"_state": state})
        result = _apply(function, given)
        result = getattr(result, "__wrapped__", result)
        if not _is_column(result) or (is_users and len(result) not in map(len, columns.values())):
            state["summary"] = result
        elif is_users:
            state |= {"given": given, "value": result}
        return result
