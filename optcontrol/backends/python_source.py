"""A back end that writes Python source for one trajectory in float64.

Running the loop on it once gives a function without the loop's own calls, closures and tuples.
Scalars there are Python floats and vectors are numpy arrays, as on the numpy back end.
"""

from __future__ import annotations

import array
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NoReturn, cast

import numpy as np

from optcontrol.backends.numpy_operations import NumpyOperations
from optcontrol.backends.operations import (
    Lasting,
    Mask,
    Numbers,
    Operand,
    Operations,
    Scalar,
    Tree,
    Vector,
    leaves,
    map_tree,
)

_NUMPY = NumpyOperations()


def _operator(sign: str, reflected: bool = False) -> Callable[[Local, Scalar | Mask], Local]:
    template = f"{{1}} {sign} {{0}}" if reflected else f"{{0}} {sign} {{1}}"
    arithmetic = sign in ("+", "-", "*", "/")

    def write(a: Local, b: Scalar | Mask) -> Local:
        operands = map(a.source.for_numpy, (a, b)) if arithmetic and _has_vector(a, b) else (a, b)
        return a.source.compute(template, *operands)

    return write


class Local:
    """A local variable of the function being written. Arithmetic on it writes a line."""

    __array_ufunc__ = None

    def __init__(self, source: PythonSource, name: str, is_vector: bool) -> None:
        self.source, self.name, self.is_vector = source, name, is_vector

    def __bool__(self) -> NoReturn:
        raise TypeError("Its value is not known yet: use ops.where, ops.when or ops.while_loop.")

    def __neg__(self) -> Local:
        return self.source.compute("-{}", self)

    def __abs__(self) -> Local:
        return self.source.compute("abs({})", self)

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __pow__, __rpow__ = _operator("**"), _operator("**", True)
    __and__, __rand__ = _operator("&"), _operator("&", True)
    __or__, __ror__ = _operator("|"), _operator("|", True)
    __xor__, __rxor__ = _operator("^"), _operator("^", True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_operator, ("==", "!="))  # type: ignore[assignment]
    __hash__ = object.__hash__


def _has_vector(*operands: object) -> bool:
    return any(isinstance(x, Local) and x.is_vector for x in operands)


class _Terms(list[Vector]):
    """Vectors that are also copied into the rows of a matrix, which is allocated once."""

    def __init__(self, source: PythonSource, rows: int) -> None:
        self._source, self._matrix = source, source.once("np.empty(({}, size))", rows)
        self._tables: dict[Local, tuple[array.array[float], Local, Local]] = {}

    def append(self, vector: Vector) -> None:
        self._source.line("{}[{}] = {}", self._matrix, len(self), vector)
        super().append(vector)

    def first(self, rows: int) -> Local:
        return self._source.once("{}[:{}]", self._matrix, rows)

    def scaled(self, weights: Sequence[float], scale: Local) -> Local:
        """The weights times the scale. One product scales those of every sum of these terms."""
        source = self._source
        if scale not in self._tables:
            growing = array.array("d")  # complete by the time that the function runs
            table, product = (source.once("array({})", growing) for _ in range(2))
            self._tables[scale] = growing, table, product
        growing, table, product = self._tables[scale]
        growing.extend(weights)
        source.compute("np.multiply({}, {}, {})", table, scale, product)
        return source.once("{}[{}:{}]", product, len(growing) - len(weights), len(growing))


class _Tally:
    def __init__(self, source: PythonSource) -> None:
        self._source, self._count = source, source.once("0.0")

    def add(self, count: Scalar = 1.0) -> None:
        self._source.line("{} += {}", self._count, count)

    def take(self) -> Local:
        total = self._source.assign("{}", self._count)
        self._source.line("{} = 0.0", self._count)
        return total


class _Lasting(Lasting[Tree]):
    def __init__(self, source: PythonSource, example: Tree) -> None:
        self._source, self._example = source, example
        self._variables = map_tree(lambda _: source.once("0.0"), example)

    def load(self) -> Tree:
        def copied(variable: Local, example: Scalar) -> Local:
            return self._source.assign("{}", variable, is_vector=_has_vector(example))

        return map_tree(copied, self._variables, self._example)

    def store(self, tree: Tree) -> None:
        self._source.line("{} = {}", self._variables, tree)


class PythonSource(Operations):
    """The first argument of the function is the length of its vectors.

    A template is Python source with `{}` for each operand: a `Local`, a constant, or a sequence.
    """

    epsilon, tiny = _NUMPY.epsilon, _NUMPY.tiny

    def __init__(self) -> None:
        self._arguments = ["size"]
        self._prologue: list[str] = []
        self._body: list[str] = []
        self._globals: dict[str, Any] = {"np": np, "array": np.array, "sqrt": math.sqrt}
        self._globals |= {"inf": math.inf, "nan": math.nan, "apply": _NUMPY.apply}
        self._numbers = count()
        self._arrays: dict[str, Local] = {}
        self._known: ChainMap[str, Local] = ChainMap()
        """The expressions already computed in this block and those around it."""

    # Writing

    def _local(self, is_vector: bool = False) -> Local:
        return Local(self, f"v{next(self._numbers)}", is_vector)

    def _spelled(self, x: object) -> str:
        if isinstance(x, Local):
            return x.name
        if isinstance(x, tuple | list):
            return f"({''.join(f'{self._spelled(item)}, ' for item in x)})"
        if isinstance(x, float):
            return f"({float(x)!r})"
        if x is None or isinstance(x, int | str):
            return f"({x!r})"
        name = f"constant{next(self._numbers)}"
        self._globals[name] = x
        return name

    def _filled(self, template: str, operands: Sequence[object]) -> str:
        return template.format(*map(self._spelled, operands))

    def line(self, template: str, *operands: object) -> None:
        self._body.append(" " * len(self._known.maps) + self._filled(template, operands))

    def argument(self, is_vector: bool = False) -> Local:
        self._arguments.append((local := self._local(is_vector)).name)
        return local

    def once(self, template: str, *operands: object) -> Local:
        """The value of an expression at the start of the function."""
        local = self._local()
        self._prologue.append(f" {local.name} = {self._filled(template, operands)}")
        return local

    def assign(self, template: str, *operands: object, is_vector: bool = False) -> Local:
        local = self._local(is_vector)
        self.line(f"{local.name} = {template}", *operands)
        return local

    def unpack(self, kinds: Sequence[bool], template: str, *operands: object) -> list[Local]:
        """The items of an expression's value. `kinds` says which are vectors."""
        items = [self._local(is_vector) for is_vector in kinds]
        self.line(f"{self._spelled(items)} = {template}", *operands)
        return items

    def compute(self, template: str, *operands: object, is_vector: bool | None = None) -> Local:
        """`assign` for an expression without side effects, which is then computed only once."""
        expression = self._filled(template, operands)
        if expression not in self._known:
            is_vector = _has_vector(*operands) if is_vector is None else is_vector
            self._known[expression] = self.assign(expression, is_vector=is_vector)
        return self._known[expression]

    def for_numpy(self, x: object) -> object:
        """A float that never changes becomes an array, which numpy is quicker to take."""
        given = isinstance(x, Local) and not x.is_vector and x.name in self._arguments
        if not (given or isinstance(x, float)):
            return x
        if (name := self._spelled(x)) not in self._arrays:
            self._arrays[name] = self.once("array({})", x)
        return self._arrays[name]

    @contextmanager
    def _block(self, template: str, *operands: object) -> Iterator[None]:
        self.line(template, *operands)
        self._known = self._known.new_child()
        self.line("pass")
        yield
        self._known = self._known.parents

    def _variables(self, example: Tree) -> Tree:
        return map_tree(lambda x: self._local(_has_vector(x)), example)

    def _store(self, variables: object, values: object) -> None:
        pairs = [
            (a, b) for a, b in zip(leaves(variables), leaves(values), strict=True) if a is not b
        ]
        if {id(a) for a, _ in pairs} & {id(b) for _, b in pairs}:
            self.line("{} = {}", *zip(*pairs, strict=True))
        else:
            for pair in pairs:
                self.line("{} = {}", *pair)

    def function(self, result: object) -> Callable[..., Any]:
        """Finish with a `return` of these nested tuples, and compile."""
        self.line("return {}", result)
        lines = [f"def loop({', '.join(self._arguments)}):", *self._prologue, *self._body]
        exec(compile("\n".join(lines), "<integration loop>", "exec"), self._globals)
        return self._globals["loop"]

    # Operations

    def apply(self, name: str, *arguments: Scalar) -> Local:
        return self.compute("apply({}, *{})", name, arguments, is_vector=_has_vector(*arguments))

    def sqrt(self, x: Scalar) -> Local:
        return self.compute(
            "np.sqrt({})" if _has_vector(x) else "sqrt({0}) if {0} >= 0 else nan", x
        )

    def dyadic_power(self, x: Scalar, exponent: float) -> Local:
        return self.compute("{} ** {}", x, exponent)

    def where(self, mask: Mask, a: Operand, b: Scalar) -> Operand | Numbers:
        if isinstance(mask, bool):
            return a if mask else b
        template = "np.where({0}, {1}, {2})" if _has_vector(mask) else "{1} if {0} else {2}"
        return self.compute(template, mask, a, b)

    def maximum(self, a: Scalar, b: Scalar) -> Local:
        template = "np.maximum({}, {})" if _has_vector(a, b) else "{1} if {0} < {1} else {0}"
        return self.compute(template, a, b)

    def zeros_like(self, y: Vector) -> Local:
        return self.compute("np.zeros(size)", is_vector=True)

    def ramp(self, like: Vector) -> Local:
        return self.assign("{}", self.once("np.arange(1.0, size + 1)"), is_vector=True)

    def largest(self, y: Vector) -> Local:
        return self.compute("{0}.item({0}.argmax())", abs(y), is_vector=False)

    def dot(self, a: Vector, b: Vector) -> Local:
        return self.compute("float({}.dot({}))", a, b, is_vector=False)

    def terms(self, like: Vector, count: int) -> list[Vector]:
        return _Terms(self, count)

    def combine(
        self,
        weights: Sequence[Scalar],
        vectors: Sequence[Vector],
        scale: Scalar = 1.0,
        base: Vector | None = None,
    ) -> Vector:
        varying = any(isinstance(weight, Local) for weight in weights)
        row = self.compute("array({})", weights) if varying else np.array(weights, float)
        if isinstance(vectors, _Terms):
            if isinstance(scale, Local) and not varying:
                row = vectors.scaled(cast(Sequence[float], weights), scale)
            else:
                row = self.assign("{} * {}", row, scale)
            total = self.assign("{}.dot({})", row, vectors.first(len(weights)), is_vector=True)
        elif len(weights) > 1:
            matrix = self.compute("array({})", vectors[: len(weights)])
            total = self.assign("{}.dot({})", row, matrix, is_vector=True)
            if isinstance(scale, Local) or scale != 1:  # numpy is slow to take a Python float
                self.line("{} *= {}", total, self.compute("array({})", scale))
        else:
            return super().combine(weights, vectors, scale, base)
        if base is not None:
            self.line("{} += {}", total, base)
        return total

    def while_loop(
        self, condition: Callable[[Tree], Mask], body: Callable[[Tree, Mask], Tree], carry: Tree
    ) -> Tree:
        variables = self._variables(carry)
        self._store(variables, carry)
        with self._block("while True:"):
            self.line("if not {}: break", condition(variables))
            self._store(variables, body(variables, True))
        return variables

    def when(self, mask: Mask, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
        if isinstance(mask, bool):
            return compute() if mask else otherwise
        variables = self._variables(otherwise)
        with self._block("if {}:", mask):
            self._store(variables, compute())
        with self._block("else:"):
            self._store(variables, otherwise)
        return variables

    def lasting(self, example: Tree) -> Lasting[Tree]:
        return _Lasting(self, example)

    def tally(self) -> _Tally:
        return _Tally(self)

    def _refuse_formulas(self, *arguments: object, **named: object) -> NoReturn:
        raise TypeError("This back end calls Python functions; formulas and matrices are compiled.")

    scalars = vector = matrix = cached = _refuse_formulas
