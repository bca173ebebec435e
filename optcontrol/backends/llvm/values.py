"""Traced values: arithmetic on them emits instructions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeAlias

from optcontrol.backends.llvm import ir

if TYPE_CHECKING:
    import numpy as np

Number: TypeAlias = "Scalar | float"
"""A traced number, or one that is known while tracing."""
Component: TypeAlias = "Scalar | Mask | float"
"""A number or a truth value, traced or known."""
Integer: TypeAlias = "Index | int"

_UFUNCS: dict[str, Callable[[float, Traced], Traced | float]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


class Emits(Protocol):
    """What a traced value needs from the emitter of its trace."""

    builder: ir.Builder
    real: ir.Type
    bits: ir.Type
    truth: ir.Type

    def constant(self, element: ir.Type, text: str) -> ir.Value: ...

    def where(self, mask: Mask, a: Number, b: Number) -> Scalar: ...

    def scalar(self, x: Component | Index) -> Scalar: ...

    def mask(self, x: Mask | bool) -> Mask: ...

    def integer(self, x: Index | int) -> ir.Value: ...

    def intrinsic(self, name: str, *arguments: ir.Value) -> ir.Value: ...

    def libm(self, name: str, *arguments: Number) -> Scalar: ...


def _refuse(action: str, remedy: str) -> Callable[..., NoReturn]:
    def method(*_: object, **__: object) -> NoReturn:
        raise TypeError(
            f"A stepper cannot {action}: it is traced once and compiled, so its values are not "
            f"known yet. Use {remedy}."
        )

    return method


class Traced:
    """A value that exists only when the compiled code runs."""

    __bool__ = _refuse("branch on a traced value", "f.ops.where(condition, a, b)")
    __float__ = _refuse("turn a traced value into a number", "f.ops, as in f.ops.sqrt(x)")
    __array__ = __array_function__ = _refuse(
        "call numpy on a traced value", "f.ops, as in f.ops.sqrt(x) or f.ops.largest(y)"
    )
    __getitem__ = __len__ = _refuse("index a state", "whole states, f and f.ops")

    def __array_ufunc__(
        self, ufunc: np.ufunc, _: str, *operands: Any, **__: object
    ) -> Traced | float:
        """Let numpy's numbers act as Python's do, so that coefficients may come from arrays."""
        first = operands[0]
        if ufunc.__name__ in _UFUNCS and getattr(first, "shape", None) == ():
            return _UFUNCS[ufunc.__name__](float(first), operands[1])
        return self.__array__()


def _is(x: Number, number: float) -> bool:
    return not isinstance(x, Traced) and x == number


def _operand(x: Traced | Index | float) -> bool:
    """Whether a scalar can deal with x itself, or must leave the operation to a vector."""
    return isinstance(x, Scalar) or not isinstance(x, Traced)


def _arithmetic(
    instruction: str, neutral: float, reflected: bool = False
) -> Callable[[Scalar, Number], Scalar]:
    """An operator of scalars. It emits nothing for a neutral operand, and x · 0 is the float 0."""

    def method(self: Scalar, other: Number) -> Any:
        if not _operand(other):
            return NotImplemented
        if _is(other, neutral) and not reflected:
            return self
        if instruction == "fmul" and _is(other, 0):
            return 0.0
        a, b = self.ir, self.emitter.scalar(other).ir
        emit = getattr(self.emitter.builder, instruction)
        return Scalar(self.emitter, emit(*((b, a) if reflected else (a, b)), flags="contract"))

    return method


def _comparison(predicate: str) -> Callable[[Scalar, Number | Index], Mask]:
    def method(self: Scalar, other: Number | Index) -> Mask:
        if not _operand(other):
            return NotImplemented
        emitter, right = self.emitter, self.emitter.scalar(other).ir
        return Mask(
            emitter, emitter.builder.compare(f"fcmp {predicate}", self.ir, right, emitter.truth)
        )

    return method


class Scalar(Traced):
    """One float64 in each lane."""

    def __init__(self, emitter: Emits, value: ir.Value) -> None:
        self.emitter, self.ir = emitter, value

    __add__ = __radd__ = _arithmetic("fadd", 0)
    __mul__ = __rmul__ = _arithmetic("fmul", 1)
    __sub__, __rsub__ = _arithmetic("fsub", 0), _arithmetic("fsub", 0, reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", 1), _arithmetic("fdiv", 1, reflected=True)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("olt", "ole", "ogt", "oge"))
    __eq__, __ne__ = _comparison("oeq"), _comparison("une")  # type: ignore[assignment]

    def __neg__(self) -> Scalar:
        return Scalar(self.emitter, self.emitter.builder.emit(self.ir.type, f"fneg {self.ir}"))

    def __abs__(self) -> Scalar:
        return Scalar(self.emitter, self.emitter.intrinsic("fabs", self.ir))

    def __pow__(self, exponent: Number) -> Any:
        if isinstance(exponent, int) and 0 <= exponent <= 16:
            return self * self ** (exponent - 1) if exponent else 1.0
        return self.emitter.libm("pow", self, exponent)

    def __rpow__(self, base: float) -> Scalar:
        return self.emitter.libm("pow", base, self)


def larger_magnitude(a: Scalar, b: Scalar) -> Scalar:
    """Magnitudes order as their bit patterns do, with NaN above infinity."""
    emitter = a.emitter
    patterns = [emitter.builder.bitcast(x.ir, emitter.bits) for x in (a, b)]
    pattern = emitter.intrinsic("smax", *patterns)
    return Scalar(emitter, emitter.builder.bitcast(pattern, emitter.real))


def _logic(instruction: str, neutral: bool) -> Callable[[Mask, Mask | bool], Mask]:
    def method(self: Mask, other: Mask | bool) -> Mask:
        if other is neutral:
            return self
        if not isinstance(other, Mask | bool):
            return NotImplemented
        emit = getattr(self.emitter.builder, instruction)
        return Mask(self.emitter, emit(self.ir, self.emitter.mask(other).ir))

    return method


class Mask(Traced):
    """One truth value in each lane."""

    def __init__(self, emitter: Emits, value: ir.Value) -> None:
        self.emitter, self.ir = emitter, value

    __and__ = __rand__ = _logic("and_", True)
    __or__ = __ror__ = _logic("or_", False)
    __xor__ = __rxor__ = _logic("xor", False)

    def __invert__(self) -> Mask:
        return self ^ True


def _integer_arithmetic(
    instruction: str, reflected: bool = False
) -> Callable[[Index, Integer], Index]:
    neutral = None if reflected else int(instruction == "mul")

    def method(self: Index, other: Index | int) -> Index:
        if isinstance(other, int) and other == neutral:
            return self
        a, b = self.ir, self.emitter.integer(other)
        emit = getattr(self.emitter.builder, instruction)
        return Index(self.emitter, emit(*((b, a) if reflected else (a, b)), flags="nsw"))

    return method


class Index:
    """An integer that all lanes share: a loop counter, a size or an offset."""

    def __init__(self, emitter: Emits, value: ir.Value) -> None:
        self.emitter, self.ir = emitter, value

    __add__ = __radd__ = _integer_arithmetic("add")
    __mul__ = __rmul__ = _integer_arithmetic("mul")
    __sub__, __rsub__ = _integer_arithmetic("sub"), _integer_arithmetic("sub", reflected=True)

    def __lt__(self, other: Index | int) -> ir.Value:
        return self.emitter.builder.compare("icmp slt", self.ir, self.emitter.integer(other))
