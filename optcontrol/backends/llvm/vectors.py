"""The two kinds of traced state: unrolled into registers, or looped over in memory."""

from __future__ import annotations

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from optcontrol.backends.llvm.emitter import Array, Emitter
from optcontrol.backends.llvm.values import Component, Index, Integer, Scalar, Traced

UNROLL_LIMIT = 20
"""Compile time grows faster than the state, so larger ones are looped over."""

Elementwise: TypeAlias = Callable[..., Component]
Operand: TypeAlias = "Vector | Component"
Known: TypeAlias = dict[int, Component]
"""The components computed so far at one index, by the `id` of their vector."""


def _elementwise(function: Elementwise, reflected: bool = False) -> Callable[..., Vector]:
    def method(self: Vector, *others: Operand) -> Vector:
        return self.map(function, *((*others, self) if reflected else (self, *others)))

    return method


def _quotient(a: Scalar | float, b: Scalar | float) -> Component:
    """A constant component is a Python number, which would raise where a lane gives ∞ or NaN."""
    return a * math.copysign(math.inf, b) if isinstance(b, int | float) and b == 0 else a / b


class Vector(Traced, ABC):
    """A state in each lane."""

    emitter: Emitter
    size: int

    @staticmethod
    def of(emitter: Emitter, size: int, component: Callable[[Integer], Component]) -> Vector:
        """The vector with these components, which must not change while it is in use."""
        if size <= UNROLL_LIMIT:
            return Unrolled(emitter, [component(i) for i in range(size)])
        return Looped(emitter, size, lambda i, _: component(i))

    @staticmethod
    def read(array: Array, size: int, start: int = 0) -> Vector:
        return Vector.of(array.emitter, size, lambda i: array[start + i])

    @abstractmethod
    def map(self, function: Elementwise, *operands: Operand) -> Vector:
        """Apply a function to each component of vectors like this one; scalars broadcast."""

    @abstractmethod
    def indices(self) -> Iterable[Index | int]:
        """The index of each component, for the body of a `for`."""

    @abstractmethod
    def component(self, index: Any, known: Known) -> Component:
        """One component. `known` holds what has been computed at this index."""

    def allocate(self) -> Array:
        """Reserve an array that can hold this vector."""
        return Array.allocate(self.emitter, self.size, on_stack=self.size <= UNROLL_LIMIT)

    def in_memory(self) -> Array:
        array = self.allocate()
        for i, (value,) in components([self]):
            array[i] = value
        return array

    def copy(self) -> Vector:
        """The same values, now at hand and no longer tied to the memory that they came from."""
        return Vector.read(self.in_memory(), self.size)

    def reduce(self, function: Callable[[Scalar, Scalar], Scalar], neutral: float = 0.0) -> Scalar:
        """Fold the components with a function."""
        total = Array.allocate(self.emitter, 1)
        total[0] = neutral
        for _, (value,) in components([self]):
            total[0] = function(total[0], self.emitter.scalar(value))
        return total[0]

    __add__ = __radd__ = _elementwise(operator.add)
    __mul__ = __rmul__ = _elementwise(operator.mul)
    __sub__, __rsub__ = _elementwise(operator.sub), _elementwise(operator.sub, True)
    __truediv__, __rtruediv__ = _elementwise(_quotient), _elementwise(_quotient, True)
    __neg__, __abs__ = _elementwise(operator.neg), _elementwise(operator.abs)
    __pow__, __rpow__ = _elementwise(operator.pow), _elementwise(operator.pow, True)
    __lt__, __le__ = _elementwise(operator.lt), _elementwise(operator.le)
    __gt__, __ge__ = _elementwise(operator.gt), _elementwise(operator.ge)
    __eq__, __ne__ = _elementwise(operator.eq), _elementwise(operator.ne)  # type: ignore[assignment]
    __and__ = __rand__ = _elementwise(operator.and_)
    __or__ = __ror__ = _elementwise(operator.or_)
    __xor__, __invert__ = _elementwise(operator.xor), _elementwise(lambda mask: mask ^ True)


def components(vectors: Sequence[Vector]) -> Iterator[tuple[Integer, list[Component]]]:
    """Walk several vectors in one loop. Each index is read in all before the body writes it."""
    for index in vectors[0].indices() if vectors else ():
        known: Known = {}
        yield index, [vector.component(index, known) for vector in vectors]


def _arguments(operands: Sequence[Operand], index: Integer, known: Known) -> list[Component]:
    return [x.component(index, known) if isinstance(x, Vector) else x for x in operands]


class Unrolled(Vector):
    """One scalar for each component. Those known to be constant are Python numbers."""

    def __init__(self, emitter: Emitter, scalars: Sequence[Component]) -> None:
        self.emitter, self.size, self._scalars = emitter, len(scalars), scalars

    def map(self, function: Elementwise, *operands: Operand) -> Vector:
        scalars = [function(*_arguments(operands, i, {})) for i in range(self.size)]
        return Unrolled(self.emitter, scalars)

    def indices(self) -> Iterable[int]:
        return range(self.size)

    def component(self, index: int, known: Known) -> Component:
        return self._scalars[index]


class Looped(Vector):
    """A recipe for the component at any index, so that a whole expression fuses into one loop."""

    def __init__(
        self, emitter: Emitter, size: int, recipe: Callable[[Index, Known], Component]
    ) -> None:
        self.emitter, self.size, self._recipe = emitter, size, recipe
        self._copies: dict[object, Array] = {}

    @classmethod
    def owning(cls, array: Array, size: int) -> Looped:
        """The vector that fills an array of its own, which then serves as its copy in memory."""
        vector = cls(array.emitter, size, lambda i, _: array[i])
        vector._copies[array.emitter.regions[-1]] = array
        return vector

    def _copy(self) -> Array | None:
        return next((self._copies[r] for r in self.emitter.regions if r in self._copies), None)

    def map(self, function: Elementwise, *operands: Operand) -> Vector:
        return Looped(self.emitter, self.size, lambda *at: function(*_arguments(operands, *at)))

    def indices(self) -> Iterable[Index]:
        return self.emitter.loop(0, self.size)

    def component(self, index: Index, known: Known) -> Component:
        if id(self) not in known:
            copy = self._copy()
            known[id(self)] = self._recipe(index, known) if copy is None else copy[index]
        return known[id(self)]

    def in_memory(self) -> Array:
        copy = self._copy()
        if copy is None:
            copy = self._copies[self.emitter.regions[-1]] = super().in_memory()
        return copy
