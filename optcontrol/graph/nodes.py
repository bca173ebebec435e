"""The expression graph: immutable nodes, of which equal ones are the same object.

A node is a vector of `size` real numbers or truth values, and a scalar if its size is 1. Most apply
a row of the table of operations elementwise, with scalars broadcast. The others are:

    constant   one number                       input   a stretch of the formula's arguments
    table      fixed numbers                    data    a stretch of numbers that all rows share
    take       x[indices]                       concat  vectors end to end
    sum        the sums of consecutive segments of x

Only numbers are taken, joined or summed; `number` and `truth` convert.
"""

from __future__ import annotations

import hashlib
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from typing import TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from optcontrol.graph.memory import count_bytes, remembered

STRUCTURAL = frozenset({"constant", "input", "table", "data", "take", "concat", "sum"})
_BOOLEAN = frozenset({"lt", "le", "eq", "ne", "and", "or", "xor", "not"})
_LONGEST_PRODUCT = 64  # higher powers go to pow()


class TooLargeError(ValueError):
    """A formula, or something derived from it, has more entries than are worth compiling."""


class Table:
    """Integers or floats that are part of a graph's structure. Equal ones are the same object."""

    __slots__ = ("__weakref__", "_name", "is_range", "values")
    values: np.ndarray
    is_range: bool
    """Whether they are consecutive integers."""

    def __new__(cls, values: np.typing.ArrayLike, dtype: type = np.int64) -> Table:
        content = np.asarray(values, dtype).tobytes()
        table = _TABLES.get((dtype, content))
        if table is None:
            count_bytes(len(content))
            table = object.__new__(cls)
            table.values = np.frombuffer(content, dtype)
            table.is_range = dtype is np.int64 and bool((np.diff(table.values) == 1).all())
            table = _TABLES.setdefault((dtype, content), table)
        return table

    @property
    def name(self) -> str:
        """It is the same in every process, and `NAMED_TABLES` finds the table by it."""
        if not hasattr(self, "_name"):
            name = f"numbers.{self.values.dtype}.{hashlib.sha256(self.values.data).hexdigest()}"
            NAMED_TABLES[name] = self
            self._name = name
        return self._name

    def __len__(self) -> int:
        return len(self.values)

    def __reduce__(self) -> tuple[type, tuple[np.ndarray, type]]:
        return Table, (self.values, np.int64 if self.values.dtype.kind == "i" else np.float64)


Operand: TypeAlias = "Node | float"
Detail: TypeAlias = Table | int | float | None


def _operator(op: str) -> Callable[[Node, Operand], Node]:
    return lambda self, other: apply(op, self, as_node(other))


def _reflected(op: str) -> Callable[[Node, Operand], Node]:
    return lambda self, other: apply(op, as_node(other), self)


class Node:
    """Made by the functions of this module, and by arithmetic. `==` is identity."""

    __slots__ = ("__weakref__", "args", "boolean", "detail", "op", "size")
    op: str
    args: tuple[Node, ...]
    size: int
    boolean: bool
    detail: Detail
    """A constant's value, the start of a stretch, or a table of numbers, indices or offsets."""

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __lt__, __gt__ = _operator("lt"), _reflected("lt")
    __le__, __ge__ = _operator("le"), _reflected("le")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __abs__(self) -> Node:
        return apply("abs", self)

    def __invert__(self) -> Node:
        return apply("not", self)

    def __pow__(self, exponent: Operand) -> Node:
        return power(self, as_node(exponent))

    @property
    def value(self) -> float | None:
        """The number, if it is a constant."""
        return (
            self.detail if self.op == "constant" and isinstance(self.detail, float | bool) else None
        )

    @property
    def start(self) -> int:
        assert isinstance(self.detail, int)
        return self.detail

    @property
    def table(self) -> np.ndarray:
        assert isinstance(self.detail, Table)
        return self.detail.values

    def __repr__(self) -> str:
        return f"<{self.op} of size {self.size}>" if self.value is None else f"<{self.value}>"


_TABLES: WeakValueDictionary[Hashable, Table] = WeakValueDictionary()
NAMED_TABLES: WeakValueDictionary[str, Table] = WeakValueDictionary()
_NODES: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()
_remembered = remembered(2**13)


def _node(op: str, args: tuple[Node, ...], size: int, detail: Detail = None) -> Node:
    key = op, args, size, repr(detail) if op == "constant" else detail
    if (node := _NODES.get(key)) is None:
        node = Node()
        node.op, node.args, node.size, node.detail = op, args, size, detail
        node.boolean = op in _BOOLEAN or isinstance(detail, bool)
        node = _NODES.setdefault(key, node)
    return node


# Leaves


def constant(value: float) -> Node:
    value = value if isinstance(value, bool) else float(value)
    return _node("constant", (), 1, value)


ZERO, ONE, NAN, TRUE, FALSE = map(constant, (0.0, 1.0, math.nan, True, False))


def as_node(x: Operand) -> Node:
    return x if isinstance(x, Node) else constant(x)


def constants(values: np.ndarray) -> Node:
    """A vector of fixed numbers."""
    if (values == values[0]).all():
        return broadcast(constant(values[0]), len(values))
    table = Table(values, np.float64)
    return _node("table", (), len(table), table)


@_remembered
def stretch(op: str, start: int, size: int = 1) -> Node:
    """Consecutive numbers of the "input" or the "data"."""
    return _node(op, (), size, start)


def inputs(count: int, start: int = 0) -> list[Node]:
    """Scalars for consecutive arguments of a formula."""
    return [stretch("input", start + k) for k in range(count)]


# Elementwise operations

_ARITHMETIC: dict[str, Callable[..., float]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs")},
    **{op: getattr(operator, op) for op in ("lt", "le", "eq", "ne", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "div": lambda a, b: a / b if b else a * math.copysign(math.inf, b),
}


@_remembered
def apply(op: str, *args: Node) -> Node:
    """The operation with this name in the table, applied to each element."""
    size = max([x.size for x in args])
    simpler = _simplified(op, args)
    if simpler is None or (simpler.size < size and simpler.boolean):
        return _node(op, args, size)
    return broadcast(simpler, size)


def _simplified(op: str, args: tuple[Node, ...]) -> Node | None:
    """Fold constants and neutral elements. Zero times anything is zero, which keeps sparsity."""
    a, b = args[0], args[-1]
    if a.op == b.op == "constant" and op in _ARITHMETIC:
        return constant(_ARITHMETIC[op](*[x.detail for x in args]))
    if op == "add":
        return b if a is ZERO else a if b is ZERO else None
    if op == "sub":
        return -b if a is ZERO else a if b is ZERO else None
    if op == "mul":
        return ZERO if ZERO in args else b if a is ONE else a if b is ONE else None
    if op == "div":
        return a if a is ZERO or b is ONE else None
    if op == "sqrt" and a.op == "mul" and a.args[0] is a.args[1]:
        return abs(a.args[0])
    if op in ("neg", "not") and a.op == op:
        return a.args[0]
    if op in ("and", "or"):
        neutral = TRUE if op == "and" else FALSE
        fixed, other = (a, b) if a.op == "constant" else (b, a)
        return None if fixed.op != "constant" else other if fixed is neutral else fixed
    if op == "where":
        return args[1] if a is TRUE or args[1] is b else b if a is FALSE else None
    return None


def where(mask: Node, a: Operand, b: Operand) -> Node:
    a, b = as_node(a), as_node(b)
    return (mask & a) | (~mask & b) if a.boolean else apply("where", mask, a, b)


def number(x: Node) -> Node:
    """1 for true and 0 for false. A number stays as it is."""
    return apply("where", x, ONE, ZERO) if x.boolean else x


def truth(x: Node) -> Node:
    """Whether a number is not zero. A truth value stays as it is."""
    if x.op == "where" and x.args[1:] == (ONE, ZERO):
        return x.args[0]
    return x if x.boolean else apply("ne", x, ZERO)


def sign(x: Node) -> Node:
    """−1, 0 or 1, and NaN for NaN."""
    return where(x < 0, -1, where(x > 0, 1, where(apply("eq", x, ZERO), 0, NAN)))


def is_small_power(exponent: float) -> bool:
    """Whether products and a square root will do for it. Both run in SIMD lanes."""
    return abs(exponent) <= _LONGEST_PRODUCT and 2 * exponent % 1 == 0


@_remembered
def power(base: Node, exponent: Node) -> Node:
    fixed = exponent.value
    if fixed is None or not is_small_power(fixed):
        return apply("pow", base, exponent)
    result = apply("sqrt", base) if fixed % 1 else ONE
    whole = int(abs(fixed))
    while whole:
        if whole % 2:
            result = base if result is ONE else result * base
        whole //= 2
        if whole:
            base = base * base
    return broadcast(ONE / result if fixed < 0 else result, base.size)


# Structure


def broadcast(x: Node, size: int) -> Node:
    return x if x.size == size else take(x, Table(np.zeros(size)))


@_remembered
def take(x: Node, indices: Table) -> Node:
    size = len(indices.values)
    if size == 1:
        return element(x, int(indices.values[0]))
    if indices.is_range and size == x.size:
        return x
    if indices.is_range and x.op in ("input", "data"):
        return stretch(x.op, x.start + int(indices.values[0]), size)
    if x.op == "take" and x.size > 1:
        return take(x.args[0], Table(x.table[indices.values]))
    return _node("take", (x,), size, indices)


@_remembered
def element(x: Node, index: int) -> Node:
    """The scalar x[index]."""
    op = x.op
    if x.size == 1:
        return x
    if op == "input" or op == "data":
        return stretch(op, x.start + index)
    if op == "table":
        return constant(x.table[index])
    if op == "take":
        return element(x.args[0], int(x.table[index]))
    if op == "concat":
        part = int(x.table.searchsorted(index, "right")) - 1
        return element(x.args[part], index - int(x.table[part]))
    return _node("take", (x,), 1, _single(index))


@lru_cache(maxsize=4096)
def _single(index: int) -> Table:
    return Table([index])


def elements(x: Node) -> list[Node]:
    return [element(x, index) for index in range(x.size)]


def concat(parts: Iterable[Node]) -> Node:
    return _concat(*parts)


@_remembered
def _concat(*args: Node) -> Node:
    if len(args) == 1:
        return args[0]
    offsets = Table(np.cumsum([0, *(x.size for x in args)]))
    return _node("concat", args, int(offsets.values[-1]), offsets)


@_remembered
def segment_sums(x: Node, offsets: Table) -> Node:
    """Element k is the sum of x[offsets[k] : offsets[k + 1]], and 0 if that is empty."""
    first, last = offsets.values[[0, -1]]
    if first == last:
        return broadcast(ZERO, len(offsets) - 1)
    if last - first < x.size:
        x, offsets = take(x, Table(np.arange(first, last))), Table(offsets.values - first)
    if offsets.is_range:
        return x
    return _node("sum", (x,), len(offsets) - 1, offsets)


def count_true(masks: Iterable[Node]) -> Node:
    """How many elements of these truth values hold."""
    return sum((segment_sums(number(x), Table([0, x.size])) for x in masks), ZERO)


def rebuilt(op: str, args: Sequence[Node], size: int, detail: Detail) -> Node:
    """The node with these parts."""
    if op not in STRUCTURAL:
        return apply(op, *args)
    if op == "concat":
        return concat(args)
    if isinstance(detail, Table):
        if op == "table":
            return constants(detail.values)
        return take(args[0], detail) if op == "take" else segment_sums(args[0], detail)
    assert detail is not None
    return constant(detail) if op == "constant" else stretch(op, int(detail), size)
