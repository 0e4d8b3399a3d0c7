"""The scalar expression that one row of a term computes, and its derivatives."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

# An operation, the nodes that it reads, and a fixed detail such as a number or a slot.
type Node = tuple[str, tuple[int, ...], Any]

_STEP = 1e-4
_FLAT = frozenset(("sign", "less", "less_equal"))


@dataclass(frozen=True)
class Routine:
    """Compiled code for a function of (a, b, and two constants) that gives derivatives too.

    It is called as (count, a, b, first, second, out) and fills one row of ``out`` for each of
    ``orders``, which count derivatives in a and b. Those beyond are found by differences.
    """

    address: int
    orders: tuple[tuple[int, int], ...]


class Graph:
    """Nodes in the order of evaluation; equal ones are kept once."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.nodes = list(nodes)
        self._places = {node: place for place, node in enumerate(self.nodes)}
        self.zero, self.one = self.number(0.0), self.number(1.0)

    def node(self, operation: str, arguments: tuple[int, ...] = (), detail: Any = None) -> int:
        """The place of this node, which is added if it is new."""
        node = (operation, arguments, detail)
        place = self._places.setdefault(node, len(self.nodes))
        if place == len(self.nodes):
            self.nodes.append(node)
        return place

    def number(self, value: float) -> int:
        """A literal."""
        return self.node("number", (), value)

    def __call__(self, operation: str, *arguments: int) -> int:
        """The operation on these nodes, simplified."""
        a, b = arguments[0], arguments[-1]
        if operation in ("add", "multiply", "scale"):
            a, b = min(a, b), max(a, b)
            if (neutral := self.zero if operation == "add" else self.one) in (a, b):
                return a + b - neutral
            return self.zero if self.zero in (a, b) else self.node(operation, (a, b))
        if operation == "power" and self.nodes[b][0] == "number":
            match self.nodes[b][2]:
                case 0:
                    return self.one
                case 1 | 2 | 3 | 4 as whole:
                    return self("multiply", a, self("power", a, self.number(whole - 1)))
                case -1 | -2 | -3 | -4 as whole:
                    return self("divide", self.one, self("power", a, self.number(-whole)))
        if operation in ("negative", "subtract") and b == self.zero:
            return a
        return self.node(operation, arguments)

    def total(self, parts: Iterable[int]) -> int:
        """The sum of these nodes."""
        result = self.zero
        for part in parts:
            result = self("add", result, part)
        return result

    def gradient(self, root: int) -> dict[int, int]:
        """By slot, the derivatives of ``root`` in the leaves; those that vanish are left out.

        The chain rule multiplies by ``scale``, in which 0 × ∞ = 0. So neither the branch that
        ``where`` does not take nor a dose of zero in log(dose) spoils a derivative.
        """
        varies: list[bool] = []
        for operation, arguments, _ in self.nodes[: root + 1]:
            passes = operation not in _FLAT and any(varies[a] for a in arguments)
            varies.append(operation == "leaf" or passes)
        adjoints, found = {root: self.one}, {}
        for place in range(root, -1, -1):
            if not varies[place] or (adjoint := adjoints.get(place, self.zero)) == self.zero:
                continue
            operation, arguments, detail = self.nodes[place]
            if operation == "leaf":
                found[detail] = adjoint
            elif operation == "pick":  # Derivatives pass the call by.
                arguments = self.nodes[arguments[0]][1][:2]
            for position, argument in enumerate(arguments):
                if varies[argument]:
                    share = self("scale", adjoint, self._partial(place, position))
                    adjoints[argument] = self("add", adjoints.get(argument, self.zero), share)
        return found

    def routine(self, routine: Routine, arguments: tuple[int, ...], order: tuple[int, int]) -> int:
        """A routine's derivative of this order."""
        if order in routine.orders:
            call = self.node("call", arguments, routine)
            return self.node("pick", (call,), routine.orders.index(order))
        at = int(order[1] > 0)
        lower = (order[0] - 1 + at, order[1] - at)
        above, below = (
            self.routine(routine, (*arguments[:at], moved, *arguments[at + 1 :]), lower)
            for moved in self._either_side(arguments[at])
        )
        return self("divide", self("subtract", above, below), self.number(2 * _STEP))

    def _either_side(self, place: int) -> tuple[int, int]:
        return self("add", place, self.number(_STEP)), self("add", place, self.number(-_STEP))

    def _partial(self, out: int, position: int) -> int:
        """The derivative of a node in one of its arguments."""
        (operation, arguments, detail), g, one = self.nodes[out], self, self.one
        a, b = arguments[0], arguments[-1]
        match operation, position:
            case ("add", _) | ("subtract", 0):
                return one
            case ("subtract", 1) | ("negative", _):
                return g.number(-1.0)
            case ("multiply" | "scale", _):
                return arguments[1 - position]
            case ("divide", 0) | ("log", _):
                return g("divide", one, b)
            case ("divide", 1):
                return g("negative", g("scale", out, g("divide", one, b)))
            case ("power", 0):
                kind, _, exponent = self.nodes[b]
                less = g.number(exponent - 1) if kind == "number" else g("subtract", b, one)
                return g("scale", b, g("power", a, less))
            case ("power", 1):
                return g("scale", out, g("log", a))
            case ("where", _):
                return (self.zero, a, g("subtract", one, a))[position]
            case ("pick", _):
                _, given, routine = self.nodes[a]
                i, j = routine.orders[detail]
                return self.routine(routine, given, (i + 1 - position, j + position))
        return self._slope(operation, a, out)

    def _slope(self, operation: str, a: int, out: int) -> int:
        g, one = self, self.one
        match operation:
            case "exp" | "expm1":
                return g("exp", a)
            case "log1p":
                return g("divide", one, g("add", one, a))
            case "sqrt":
                return g("divide", g.number(0.5), out)
            case "absolute":
                return g("sign", a)
            case "sin":
                return g("cos", a)
            case "cos":
                return g("negative", g("sin", a))
            case "tanh":
                return g("subtract", one, g("multiply", out, out))
            case "arctan":
                return g("divide", one, g("add", one, g("multiply", a, a)))
            case "softplus":
                return g("expit", a)
            case "expit":
                return g("multiply", out, g("expit", g("negative", a)))
            case "log_ndtr":
                return g("mills", a)
            case "mills":
                return g("negative", g("scale", out, g("add", a, out)))
            case "gammaln":
                return g("psi", a)
            case "psi":
                return g("psi1", a)
            case "psi1":
                return g("psi2", a)
        assert operation == "psi2"
        above, below = (g("psi2", g("multiply", a, g.number(math.exp(s)))) for s in (_STEP, -_STEP))
        return g("divide", g("subtract", above, below), g("multiply", a, g.number(2 * _STEP)))
