"""One kernel that runs any graph over chunks of rows, so that no model needs compiling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from marglik.numerics import vector
from marglik.numerics.arrays import Floats, Integers
from marglik.numerics.gamma import stirling_rest, trigamma
from marglik.numerics.jit import inline, lean
from marglik.numerics.native import call
from marglik.numerics.sparsity import Positions
from marglik.numerics.tracing.graph import Graph

CHUNK = 256

# Kinds of instruction: inputs, outputs, a routine, then arithmetic by its number of arguments.
_NAMES = (
    "number column leaf given total slope entry store call "
    "add subtract multiply scale divide power less less_equal where "
    "negative exp log expit softplus log_ndtr mills sqrt absolute sign log1p expm1 sin cos tanh "
    "arctan gammaln psi psi1 psi2"
)
_CODES = {name: code for code, name in enumerate(_NAMES.split())}
_NUMBER, _COLUMN, _LEAF, _GIVEN, _TOTAL, _SLOPE, _ENTRY, _STORE, _CALL = range(9)
_ADD, _SUBTRACT, _MULTIPLY, _SCALE, _DIVIDE, _POWER, _LESS, _LESS_EQUAL, _WHERE = range(9, 18)
_NEGATIVE, _EXP, _LOG, _EXPIT, _SOFTPLUS, _LOG_NDTR, _MILLS, _SQRT, _ABSOLUTE = range(18, 27)
_SIGN, _LOG1P, _EXPM1, _SIN, _COS, _TANH, _ARCTAN, _GAMMALN, _PSI, _PSI1, _PSI2 = range(27, 38)

# What to do with a node (total, slope, entry or store), the node, and the slot that it goes to.
type Output = tuple[str, int, int]


@dataclass(frozen=True, eq=False)
class Tape:
    """Rows of (kind, whether all rows are alike, result, four arguments, detail)."""

    code: Integers
    numbers: Floats
    registers: int


def assemble(graph: Graph, outputs: Sequence[Output], alike: frozenset[tuple[str, int]]) -> Tape:
    """The tape of these outputs; ``alike`` names the columns and slots that have a single row."""
    nodes = graph.nodes
    last_use = {place: place for _, place, _ in outputs}
    for place in range(max(last_use, default=-1), -1, -1):
        for argument in nodes[place][1] if place in last_use else ():
            last_use[argument] = max(last_use.get(argument, 0), place)
    written: dict[int, list[Output]] = {}
    for output in outputs:
        written.setdefault(output[1], []).append(output)
    code, numbers, count = [], [0.0], 0
    free: list[int] = []
    held: dict[int, int] = {}
    same: dict[int, bool] = {}
    for place in sorted(last_use):
        operation, arguments, detail = nodes[place]
        same[place] = all(same[a] for a in arguments) and operation != "call"
        if operation == "pick":
            held[place] = held[arguments[0]] + detail
        elif operation == "call":  # Its rows of results lie side by side, and are never reused.
            held[place], count, detail = count, count + len(detail.orders), detail.address
        else:
            held[place], count = (free.pop(), count) if free else (count, count + 1)
        if operation == "number":
            numbers.append(detail)
            detail = len(numbers) - 1
        elif not arguments:
            same[place] = ("column" if operation == "column" else "slot", detail) in alike
        if operation != "pick":
            sources = [*(held[a] for a in arguments), 0, 0, 0, 0][:4]
            code.append([_CODES[operation], same[place], held[place], *sources, detail or 0])
        for kind, _, slot in written.get(place, ()):
            single = kind == "total" or (kind != "store" and ("slot", slot) in alike)
            code.append([_CODES[kind], single, held[place], 0, 0, 0, 0, slot])
        done = {p for p in (*arguments, place) if last_use[p] == place}
        free += [held[p] for p in sorted(done) if nodes[p][0] not in ("call", "pick")]
    return Tape(np.array(code, np.int64).reshape(-1, 8), np.array(numbers), count)


@lean
def run(
    code: Integers,
    numbers: Floats,
    columns: Floats,
    first_link: Integers,
    links: Integers,
    targets: Positions,
    factors: Floats,
    points: Floats,
    given: Floats,
    totals: Floats,
    slopes: Floats,
    entries: Floats,
    work: Floats,
) -> None:
    """Run a tape at each row of ``points``, and add to the same row of the outputs.

    A slot is a block of rows of the sparse matrix (links, targets, factors), from its
    ``first_link``. Inputs are its products with the point or with ``given``, and outputs go back
    through its transpose.
    """
    rows = columns.shape[1]
    for p in range(len(points)):
        for begin in range(0, rows, CHUNK):
            count = min(CHUNK, rows - begin)
            for line in range(len(code)):
                kind, single, detail = code[line, 0], code[line, 1], code[line, 7]
                out, n = work[code[line, 2]], 1 if single else count
                a, b, c = work[code[line, 3]], work[code[line, 4]], work[code[line, 5]]
                if kind >= _NEGATIVE:
                    _unary(kind, n, a, out)
                elif kind >= _ADD:
                    _binary(kind, n, a, b, c, out)
                elif kind == _CALL:
                    call(detail, (n, a, b, c, work[code[line, 6]], out))
                elif kind == _NUMBER:
                    out[0] = numbers[detail]
                elif kind == _COLUMN:
                    column = columns[detail, begin:]
                    for i in range(n):
                        out[i] = column[i]
                elif kind <= _GIVEN:
                    source = points[p] if kind == _LEAF else given[p]
                    ends = links[first_link[detail] + (0 if single else begin) :]
                    for i in range(n):
                        value = 0.0
                        for k in range(np.uint64(ends[i]), np.uint64(ends[i + 1])):
                            value += factors[k] * source[targets[k]]
                        out[i] = value
                elif kind == _STORE:
                    for i in range(count):
                        entries[p, detail * rows + begin + i] = out[i]
                    continue
                else:
                    total = 0.0
                    for i in range(count if single else 0):
                        total += out[i]
                    if kind == _TOTAL:
                        totals[p] += total
                        continue
                    sink = slopes[p] if kind == _SLOPE else entries[p]
                    ends = links[first_link[detail] + (0 if single else begin) :]
                    for i in range(n):
                        value = total if single else out[i]
                        for k in range(np.uint64(ends[i]), np.uint64(ends[i + 1])):
                            sink[targets[k]] += factors[k] * value
                    continue
                value = out[0]
                for i in range(count if single else 0):
                    out[i] = value


@inline
def _binary(kind: int, n: int, a: Floats, b: Floats, c: Floats, out: Floats) -> None:
    if kind == _SCALE:
        for i in range(n):
            out[i] = 0.0 if (a[i] == 0.0) | (b[i] == 0.0) else a[i] * b[i]
    elif kind == _ADD:
        for i in range(n):
            out[i] = a[i] + b[i]
    elif kind == _SUBTRACT:
        for i in range(n):
            out[i] = a[i] - b[i]
    elif kind == _MULTIPLY:
        for i in range(n):
            out[i] = a[i] * b[i]
    elif kind == _DIVIDE:
        for i in range(n):
            out[i] = a[i] / b[i]
    elif kind == _POWER:
        for i in range(n):
            out[i] = a[i] ** b[i]
    elif kind == _WHERE:
        for i in range(n):
            out[i] = b[i] if a[i] != 0.0 else c[i]
    else:
        for i in range(n):
            out[i] = (a[i] < b[i]) | ((kind == _LESS_EQUAL) & (a[i] == b[i]))


@inline
def _unary(kind: int, n: int, a: Floats, out: Floats) -> None:
    if kind == _NEGATIVE:
        for i in range(n):
            out[i] = -a[i]
    elif kind == _EXP:
        for i in range(n):
            out[i] = 0.0 if a[i] < -708.0 else vector.exp(a[i])
    elif kind == _LOG:
        for i in range(n):
            out[i] = vector.log(a[i])
        for i in range(n):
            if not 1e-300 < a[i] < math.inf:
                out[i] = np.log(a[i])
    elif kind <= _SOFTPLUS:
        for i in range(n):
            value, slope = vector.softplus(a[i])
            out[i] = 0.0 if a[i] < -708.0 else (slope if kind == _EXPIT else value)
    elif kind <= _MILLS:
        for i in range(n):
            value, slope = vector.log_normal_cdf(a[i])
            out[i] = 0.0 if a[i] > 38.0 else (slope if kind == _MILLS else value)
    elif kind == _SQRT:
        for i in range(n):
            out[i] = np.sqrt(a[i])
    else:
        for i in range(n):
            out[i] = _rare(kind, a[i])


@lean
def _rare(kind: int, x: float) -> float:
    if kind <= _SIGN:
        return abs(x) if kind == _ABSOLUTE else np.sign(x)
    if kind <= _EXPM1:
        return math.log1p(x) if kind == _LOG1P else math.expm1(x)
    if kind <= _COS:
        return math.sin(x) if kind == _SIN else math.cos(x)
    if kind <= _ARCTAN:
        return math.tanh(x) if kind == _TANH else math.atan(x)
    if not x > 0.0:
        return math.nan
    if kind <= _PSI:
        return math.lgamma(x) if kind == _GAMMALN else math.log(x) - 0.5 / x + stirling_rest(x)[1]
    if x < 1e-100:  # Numba's negative powers raise where they overflow.
        return math.inf if kind == _PSI1 else -math.inf
    return trigamma(x)[0] if kind == _PSI1 else trigamma(x)[1]
