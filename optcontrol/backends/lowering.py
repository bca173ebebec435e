"""Sympy expressions lowered to straight-line programs over the operations interface."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import reduce
from itertools import groupby
from typing import Any

import sympy as sp

from optcontrol.backends.elementwise import Elementwise

_FUNCTIONS = {
    getattr(sp, name): name
    for name in (
        *("exp", "log", "erf", "erfc", "floor", "sin", "cos", "tan", "asin", "acos", "atan"),
        *("atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    )
} | {sp.ceiling: "ceil"}

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    sp.Lt: operator.lt,
    sp.Le: operator.le,
    sp.Gt: operator.gt,
    sp.Ge: operator.ge,
    sp.Eq: operator.eq,
    sp.Ne: operator.ne,
    sp.And: operator.and_,
    sp.Or: operator.or_,
    sp.Xor: operator.xor,
}


def _steps(x: sp.Expr, below: Any, at: Any, above: Any) -> sp.Expr:
    return sp.Piecewise((below, x < 0), (above, x > 0), (at, sp.Eq(x, 0)), evaluate=False)


_DEFINITIONS: dict[type, Callable[..., sp.Basic]] = {
    sp.Heaviside: lambda x, at=sp.S.Half: _steps(x, 0, at, 1),
    sp.sign: lambda x: _steps(x, -1, 0, 1),
    sp.sinc: lambda x: sp.Piecewise((sp.sin(x) / x, sp.Ne(x, 0)), (1, True)),
    sp.Mod: lambda a, b: a - b * sp.floor(a / b),
    sp.frac: lambda x: x - sp.floor(x),
    sp.sec: lambda x: 1 / sp.cos(x),
    sp.csc: lambda x: 1 / sp.sin(x),
    sp.cot: lambda x: sp.cos(x) / sp.sin(x),
    sp.acot: lambda x: sp.atan(1 / x),
    sp.sech: lambda x: 1 / sp.cosh(x),
    sp.csch: lambda x: 1 / sp.sinh(x),
    sp.coth: lambda x: 1 / sp.tanh(x),
    sp.re: lambda x: x,
    sp.im: lambda x: sp.S.Zero,
    sp.conjugate: lambda x: x,
    sp.UnevaluatedExpr: lambda x: x,
    sp.ITE: lambda test, yes, no: (test & yes) | (~test & no),
}

_LONGEST_PRODUCT = 64  # higher integer powers go to pow()


class FiniteOrZero(sp.Function):
    """Its argument where that is finite, and zero elsewhere."""

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return sp.S.One


def _exchanges(expressions: Sequence[sp.Basic]) -> list[list[list[sp.Basic]]]:
    """Each expression's terms, grouped by the set of expressions that they occur in.

    The net flux of a reversible reaction is then rounded alike wherever it occurs. So the rates
    keep their conservation laws, whose rounding errors a long stiff step would magnify.
    """

    def shape(term: sp.Basic) -> sp.Basic:
        return term.as_coeff_Mul()[1] if term.is_Mul else term

    sums = [x.args if x.is_Add else (x,) for x in map(sp.sympify, expressions)]
    users: dict[sp.Basic, list[int]] = {}
    for k, terms in enumerate(sums):
        for term in terms:
            users.setdefault(shape(term), []).append(k)
    kinds: dict[tuple[int, ...], int] = {}
    order = {
        x: (kinds.setdefault(tuple(k), len(kinds)), n) for n, (x, k) in enumerate(users.items())
    }
    ordered = (sorted(terms, key=lambda term: order[shape(term)]) for terms in sums)
    return [[list(g) for _, g in groupby(x, lambda term: order[shape(term)][0])] for x in ordered]


class Program:
    """Computes expressions from the values of symbols, each shared subexpression once.

    Values live in numbered slots, the inputs first. No symbol's name survives the lowering.
    """

    def __init__(self, expressions: Sequence[sp.Basic], inputs: Sequence[sp.Basic]) -> None:
        self._arity = len(inputs)
        self._slots: list[Any] = [None] * len(inputs)
        self._instructions: list[tuple[int, Callable[..., Any] | str, tuple[int, ...]]] = []
        self._inputs = {symbol: slot for slot, symbol in enumerate(inputs)}
        self._known = dict(self._inputs)
        self._branch: int | None = None
        self._outputs = [self._sum(groups) for groups in _exchanges(expressions)]

    def __len__(self) -> int:
        """The number of operations."""
        return len(self._instructions)

    @property
    def constants(self) -> list[float | None]:
        """For each output, its value if that is fixed."""
        return [self._slots[slot] for slot in self._outputs]

    def __call__(self, ops: Elementwise, inputs: Sequence[Any]) -> list[Any]:
        values = [*inputs, *self._slots[self._arity :]]
        for slot, function, arguments in self._instructions:
            run = getattr(ops, function) if isinstance(function, str) else function
            values[slot] = run(*[values[argument] for argument in arguments])
        return [values[slot] for slot in self._outputs]

    def reads(self) -> set[int]:
        """The indices of the inputs that it uses."""
        used = {slot for *_, arguments in self._instructions for slot in arguments}
        return {slot for slot in (*used, *self._outputs) if slot < self._arity}

    def pieces(self, length: int) -> Iterator[Program]:
        """Split by outputs into programs of about this length, or longer if they share much."""
        instructions = {instruction[0]: instruction for instruction in self._instructions}
        earlier: set[int] = set()
        own: set[int] = set()
        first = shared = 0
        for count, output in enumerate(self._outputs, 1):
            pending = [output]
            while pending:
                if (slot := pending.pop()) in instructions and slot not in own:
                    own.add(slot)
                    shared += slot in earlier
                    pending += instructions[slot][2]
            if len(own) + count - first >= length + 2 * shared or count == len(self._outputs):
                piece = copy(self)
                piece._instructions = [instructions[slot] for slot in sorted(own)]
                piece._outputs = self._outputs[first:count]
                yield piece
                earlier |= own
                own, first, shared = set(), count, 0

    def _constant(self, value: Any) -> int:
        self._slots.append(value)
        return len(self._slots) - 1

    def _emit(self, function: Callable[..., Any] | str, *arguments: int) -> int:
        """Add a call to an operator, or to the method of `Operations` with this name."""
        slot = self._constant(None)
        self._instructions.append((slot, function, arguments))
        return slot

    def _apply(self, name: str, *arguments: int) -> int:
        return self._emit("apply", self._constant(name), *arguments)

    def _fold(self, function: Callable[..., Any] | str, terms: Sequence[sp.Basic]) -> int:
        return reduce(lambda a, b: self._emit(function, a, b), map(self._lower, terms))

    def _sum(self, groups: Sequence[Sequence[sp.Basic]]) -> int:
        sums = [self._fold(operator.add, terms) for terms in groups]
        return reduce(lambda a, b: self._emit(operator.add, a, b), sums)

    def _lower(self, node: sp.Basic) -> int:
        if node not in self._known:
            self._known[node] = self._translate(node)
        return self._known[node]

    def _translate(self, node: sp.Basic) -> int:
        kind, arguments = type(node), node.args
        if self._branch is not None and node in self._inputs:
            return self._emit("gate", self._branch, self._inputs[node])
        if node is sp.true or node is sp.false:
            return self._constant(bool(node))
        if getattr(node, "is_number", False):
            return self._number(node)
        if kind is sp.Add:
            return self._fold(operator.add, arguments)
        if kind is sp.Mul:
            return self._product(arguments)
        if kind is sp.Pow:
            return self._power(*arguments)
        if kind is sp.Piecewise:
            return self._piecewise(arguments)
        if kind is sp.Abs:
            return self._emit(abs, self._lower(arguments[0]))
        if kind is sp.Not:
            return self._emit("invert", self._lower(arguments[0]))
        if kind in (sp.Max, sp.Min):
            constants_last = sorted(arguments, key=lambda term: term.is_number)
            return self._fold("maximum" if kind is sp.Max else "minimum", constants_last)
        if kind is FiniteOrZero:
            value = self._lower(arguments[0])
            finite = self._emit(operator.lt, self._emit(abs, value), self._lower(sp.oo))
            return self._emit("where", finite, value, self._lower(sp.S.Zero))
        if kind in _OPERATORS:
            return self._fold(_OPERATORS[kind], arguments)
        if kind in _FUNCTIONS:
            return self._apply(_FUNCTIONS[kind], *map(self._lower, arguments))
        if kind in _DEFINITIONS:
            return self._lower(_DEFINITIONS[kind](*arguments))
        if node.is_Symbol:
            raise ValueError(f"{node} has no value: it is not a state, the time or a parameter.")
        raise ValueError(
            f"Cannot evaluate {node}: {kind.__name__} is not supported. Rewrite it with "
            "elementary functions, or give the system as a callable."
        )

    def _number(self, node: sp.Expr) -> int:
        try:
            return self._constant(float(node))
        except TypeError:
            raise ValueError(
                f"{node} is not a real number. Symbolic systems are real: split a complex one "
                "into its real and imaginary parts, or give it as a callable."
            ) from None

    def _product(self, factors: Sequence[sp.Expr]) -> int:
        """Divide by what has a negative exponent, so that x/x stays exactly 1."""
        below = [f for f in factors if f.is_Pow and f.exp.is_Number and f.exp.is_negative]
        above = self._fold(operator.mul, [f for f in factors if f not in below] or [sp.S.One])
        if not below:
            return above
        divisor = self._fold(operator.mul, [sp.Pow(f.base, -f.exp) for f in below])
        return self._emit(operator.truediv, above, divisor)

    def _power(self, base: sp.Expr, exponent: sp.Expr) -> int:
        """Use products and square roots where they will do: both run in SIMD lanes."""
        power = float(exponent) if exponent.is_Number else None
        if power is None or not (2 * power).is_integer() or abs(power) > _LONGEST_PRODUCT:
            return self._apply("pow", self._lower(base), self._lower(exponent))
        value = self._lower(base)
        factors = [self._emit("sqrt", value)] if power % 1 else []
        whole = int(abs(power))
        while whole:
            if whole % 2:
                factors.append(value)
            whole //= 2
            if whole:
                value = self._emit(operator.mul, value, value)
        one = self._lower(sp.S.One)
        result = reduce(lambda a, b: self._emit(operator.mul, a, b), factors or [one])
        return self._emit(operator.truediv, one, result) if power < 0 else result

    def _piecewise(self, pieces: Sequence[tuple[sp.Expr, sp.Basic]]) -> int:
        """Evaluate every branch, with its inputs gated so that an unused NaN has no slope."""
        undecided = self._constant(True) if self._branch is None else self._branch
        branches = []
        for value, condition in pieces:
            holds = self._lower(condition)
            taken = self._emit(operator.and_, undecided, holds)
            undecided = self._emit(operator.and_, undecided, self._emit("invert", holds))
            outer = self._known, self._branch
            self._known, self._branch = {}, taken
            branches.append((holds, self._lower(value)))
            self._known, self._branch = outer
        result = self._constant(float("nan"))
        for holds, slot in reversed(branches):
            result = self._emit("where", holds, slot, result)
        return result
