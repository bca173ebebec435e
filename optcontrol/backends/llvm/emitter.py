"""The state of one trace: the function being written, its control flow and its memory."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any, cast, overload

import numpy as np

from optcontrol.backends.llvm import ir
from optcontrol.backends.llvm.ir import BIT, BYTE, DOUBLE, FLOAT, INT32, INTEGER, POINTER, VOID
from optcontrol.backends.llvm.values import Component, Index, Mask, Number, Scalar

_COSTS = {"fadd": 1, "fsub": 1, "fmul": 1, "fdiv": 8, "call": 2}
_GATHER_COST = 5
_SCALAR_LOOP = '!"llvm.loop.vectorize.width", i32 1'


def _mostly_gathers(body: ir.Block) -> bool:
    """Whether loads through index tables, which are slow in SIMD, outweigh the arithmetic."""
    text = "".join(body.instructions)
    arithmetic = sum(cost * text.count(f"= {name} ") for name, cost in _COSTS.items())
    return arithmetic < _GATHER_COST * text.count(f"= load {INT32},")


class Emitter:
    """Writes a module in which every scalar has `lanes` SIMD lanes, one for each trajectory."""

    workspace: ir.Value
    """A pointer to `workspace_size` float64 numbers, which the caller must provide."""

    def __init__(self, lanes: int, single: bool = False) -> None:
        """Scalars are float64, or float32 if `single`. An `Array` holds only float64."""
        self.lanes = lanes
        self.module = ir.Module()
        self.element = FLOAT if single else DOUBLE
        self.real, self.bits, self.truth = map(self._wide, (self.element, INTEGER, BIT))
        self.builder = ir.Builder()
        self.regions: list[object] = []
        """The enclosing branches and loops. A value is usable while its region is among them."""
        self.workspace_size = 0
        self.has_long_loops = False
        """Whether it has long loops in one lane, which repay the optimiser that vectorises them."""
        self._subroutines: dict[Hashable, str] = {}
        self._tables: dict[bytes, ir.Value] = {}

    def _wide(self, kind: ir.Type) -> ir.Type:
        return kind if self.lanes == 1 else ir.Type(f"<{self.lanes} x {kind}>")

    def in_double_precision(self) -> Emitter:
        """An emitter of float64 scalars that writes to the same place."""
        wide = copy(self)
        wide.element, wide.real = DOUBLE, self._wide(DOUBLE)
        return wide

    def with_lanes(self, lanes: int) -> Emitter:
        """An emitter of another width that writes to the same place."""
        other = copy(self)
        other.lanes = lanes
        other.real, other.bits, other.truth = map(other._wide, (self.element, INTEGER, BIT))
        return other

    # Values

    def constant(self, element: ir.Type, text: str) -> ir.Value:
        """The same literal in every lane."""
        return self._wide(element)(text if self.lanes == 1 else f"splat ({element} {text})")

    def scalar(self, x: Component | Index) -> Scalar:
        if isinstance(x, Scalar):
            return x
        if isinstance(x, Index):
            return Scalar(self, self.splat(self.builder.sitofp(x.ir, self.element)))
        if self.element is not DOUBLE:
            x = ctypes.c_float(float(x)).value
        return Scalar(self, self.constant(self.element, "0x" + struct.pack(">d", x).hex()))

    def mask(self, x: Mask | bool) -> Mask:
        return x if isinstance(x, Mask) else Mask(self, self.constant(BIT, str(x).lower()))

    def integer(self, x: Index | int) -> ir.Value:
        return x.ir if isinstance(x, Index) else INTEGER(x)

    def lesser(self, a: Index | int, b: int) -> Index | int:
        if isinstance(a, int):
            return min(a, b)
        return Index(self, self.builder.select(a < b, a.ir, INTEGER(b)))

    @overload
    def where(self, mask: Mask, a: Number | Index, b: Number) -> Scalar: ...

    @overload
    def where(self, mask: Mask | bool, a: Component, b: Component) -> Component: ...

    def where(self, mask: Mask | bool, a: Component | Index, b: Any) -> Component | Index:
        """Take a in the lanes where the mask holds, and b in the others."""
        if isinstance(mask, bool):
            return a if mask else b
        if isinstance(a, Mask | bool):
            return Mask(self, self.builder.select(mask.ir, self.mask(a).ir, self.mask(b).ir))
        return Scalar(self, self.builder.select(mask.ir, self.scalar(a).ir, self.scalar(b).ir))

    def splat(self, value: ir.Value) -> ir.Value:
        if self.lanes == 1:
            return value
        wide, zeros = self._wide(value.type), self._wide(INT32)("zeroinitializer")
        first = self.builder.emit(wide, f"insertelement {wide} poison, {value}, i64 0")
        return self.builder.emit(wide, f"shufflevector {first}, {wide} poison, {zeros}")

    def lane(self, value: ir.Value, lane: Index | int) -> ir.Value:
        """Of a scalar or a mask."""
        if self.lanes == 1:
            return value
        element = BIT if value.type == self.truth else self.element
        return self.builder.emit(element, f"extractelement {value}, {self.integer(lane)}")

    def gather(self, compute: Callable[[int], ir.Value]) -> Scalar:
        """Build a scalar lane by lane."""
        if self.lanes == 1:
            return Scalar(self, compute(0))
        result = self.real("poison")
        for lane in range(self.lanes):
            result = self.builder.emit(
                self.real, f"insertelement {result}, {compute(lane)}, i64 {lane}"
            )
        return Scalar(self, result)

    def any(self, mask: Mask) -> ir.Value:
        if self.lanes == 1:
            return mask.ir
        packed = ir.Type(f"i{self.lanes}")
        return self.builder.compare("icmp ne", self.builder.bitcast(mask.ir, packed), packed(0))

    # Calls

    def call_external(
        self,
        name: str,
        arguments: Sequence[ir.Value],
        result: ir.Type | None = None,
        flags: str = "",
    ) -> ir.Value:
        """Call a function of another library. By default its result is like its first argument."""
        result = result or arguments[0].type
        if name not in self.module.globals:
            kinds = ", ".join(argument.type for argument in arguments)
            self.module.globals[name] = f'declare {result} @"{name}"({kinds})'
        return self.builder.call(result, f'@"{name}"', arguments, flags)

    def intrinsic(self, name: str, *arguments: ir.Value, flags: str = "") -> ir.Value:
        width = "" if self.lanes == 1 else f"v{self.lanes}"
        real = "f64" if self.element is DOUBLE else "f32"
        element = real if arguments[0].type == self.real else "i64"
        return self.call_external(f"llvm.{name}.{width}{element}", arguments, flags=flags)

    def libm(self, name: str, *arguments: Component) -> Scalar:
        """Call the C math library, once for each lane."""
        values = [self.scalar(argument).ir for argument in arguments]
        return self.gather(lambda k: self.call_external(name, [self.lane(v, k) for v in values]))

    @contextmanager
    def function(
        self, name: str, result: ir.Type, parameters: Sequence[ir.Type], inlining: str = ""
    ) -> Iterator[ir.Function]:
        """Write a new function, and then return to the one being written.

        Only a subroutine has `inlining`, and it cannot be called from outside the module.
        """
        function = ir.Function(name, result, parameters, inlining, internal=bool(inlining))
        self.module.globals[name] = function
        outer = self.builder, self.regions
        self.builder, self.regions = function.builder, [function]
        yield function
        self.builder, self.regions = outer

    def subroutine(
        self,
        key: Hashable,
        body: Callable[..., ir.Value | None],
        arguments: Sequence[ir.Value],
        result: ir.Type = VOID,
        inline: bool = True,
    ) -> ir.Value:
        """Call a function that is traced the first time its key is seen. Pointers never alias."""
        if key not in self._subroutines:
            name = f"subroutine{len(self.module.globals)}"
            kinds = [argument.type for argument in arguments]
            inlining = "alwaysinline" if inline else "noinline"
            with self.function(name, result, kinds, inlining) as function:
                for parameter in function.args:
                    if parameter.type == POINTER and not inline:
                        parameter.add_attribute("noalias")
                value = body(*function.args)
                self.builder.ret(value) if value else self.builder.ret_void()
            self._subroutines[key] = name
        return self.builder.call(result, f"@{self._subroutines[key]}", arguments)

    # Control flow

    @contextmanager
    def branch(self, condition: Mask | ir.Value) -> Iterator[None]:
        """Run the block if the condition holds in any lane."""
        inside, after = self.builder.new_block(), self.builder.new_block()
        test = self.any(condition) if isinstance(condition, Mask) else condition
        self.builder.branch(test, inside, after)
        self.builder.block = inside
        self.regions.append(inside)
        yield
        self.regions.pop()
        if not self.builder.block.terminator:
            self.builder.jump(after)
        self.builder.block = after

    @contextmanager
    def repeat(self, condition: Callable[[], Mask | ir.Value]) -> Iterator[None]:
        """Run the block while the condition holds in any lane."""
        head = self.builder.new_block()
        self.builder.jump(head)
        self.builder.block = head
        with self.branch(condition()):
            yield
            scalar = _mostly_gathers(self.builder.block)
            self.builder.jump(head, self.module.loop_note(_SCALAR_LOOP) if scalar else "")

    def loop(self, start: Index | int, stop: Index | int, step: int = 1) -> Iterator[Index]:
        """`range` at run time: the body of a `for` over this is traced once."""
        counter = Counter(self, start)
        with self.repeat(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(index + step)

    def each(self, start: Index | int, stop: Index | int, unrolled: bool) -> Iterable[Index | int]:
        """`loop`, or else Python's own `range`, for which the ends must be known."""
        return range(cast(int, start), cast(int, stop)) if unrolled else self.loop(start, stop)

    # Memory

    def allocate(self, kind: ir.Type, count: int = 1, on_stack: bool = True) -> ir.Value:
        """Reserve memory for one place in the code. Small stack variables become registers."""
        if on_stack:
            with self.builder.at(self.builder.entry):
                return self.builder.emit(POINTER, f"alloca [{count} x {kind}]")
        self.has_long_loops |= self.lanes == 1
        return self.reserve(count)

    def reserve(self, count: int) -> ir.Value:
        """Scalars in the workspace. They start as 0, and last from one call to the next."""
        with self.builder.at(self.builder.entry):
            pointer = self.offset(self.workspace, self.workspace_size)
        self.workspace_size += -(-count * self.lanes // 8) * 8  # whole cache lines
        return pointer

    def table(self, values: np.ndarray) -> ir.Value:
        """A pointer to a constant copy of an array."""
        content = values.tobytes()
        if content not in self._tables:
            text = ir.Type(f"[{len(content)} x i8]")('c"\\' + content.hex("\\") + '"')
            self._tables[content] = self.module.constant(f"table{len(self._tables)}", text)
        return self._tables[content]

    def indices(self, values: np.ndarray) -> ir.Value:
        """A `table` of 32-bit integers. It has one more, since a table cannot be empty."""
        return self.table(np.append(values, 0).astype(np.int32))

    def lookup(self, values: np.ndarray) -> Callable[[Index | int], Index | int]:
        """The function i ↦ values[i], which needs no table if they are evenly spaced."""
        if not len(values):
            return lambda i: i
        first, step = int(values[0]), int(values[1] - values[0]) if len(values) > 1 else 0
        if (np.diff(values) == step).all():
            return lambda i: first + i * step if step else first
        table = Integers(self, self.indices(values), INT32)
        return lambda i: int(values[i]) if isinstance(i, int) else table[i]

    def shared(self, pointer: ir.Value, index: Index | int) -> Scalar:
        """A number in memory, in every lane."""
        return Scalar(self, self.splat(self.builder.load(self.offset(pointer, index), DOUBLE)))

    def offset(self, pointer: ir.Value, index: Index | int, kind: ir.Type = DOUBLE) -> ir.Value:
        if isinstance(index, int) and index == 0:
            return pointer
        return self.builder.emit(
            POINTER, f"getelementptr inbounds {kind}, {pointer}, {self.integer(index)}"
        )


class Counter:
    """A variable that holds an `Index`."""

    def __init__(self, emitter: Emitter, value: Index | int) -> None:
        self._emitter, self._pointer = emitter, emitter.allocate(INTEGER)
        self.set(value)

    def get(self) -> Index:
        return Index(self._emitter, self._emitter.builder.load(self._pointer, INTEGER))

    def set(self, value: Index | int) -> None:
        self._emitter.builder.store(self._emitter.integer(value), self._pointer)

    def add(self, change: Index | int) -> None:
        self.set(self.get() + change)


class Integers:
    """An array of integers in memory, of 64 bits unless they are of another `kind`."""

    def __init__(self, emitter: Emitter, pointer: ir.Value, kind: ir.Type = INTEGER) -> None:
        self.emitter, self.pointer, self._kind = emitter, pointer, kind

    def after(self, count: Index | int) -> Integers:
        pointer = self.emitter.offset(self.pointer, count, self._kind)
        return Integers(self.emitter, pointer, self._kind)

    def __getitem__(self, index: Index | int) -> Index:
        builder = self.emitter.builder
        entry = builder.load(self.after(index).pointer, self._kind)
        return Index(self.emitter, builder.sext(entry, INTEGER))

    def __setitem__(self, index: Index | int, value: Index | int) -> None:
        builder = self.emitter.builder
        entry = builder.trunc(self.emitter.integer(value), self._kind)
        builder.store(entry, self.after(index).pointer)


class Array:
    """Scalars in memory, `stride` float64 numbers apart."""

    def __init__(
        self, emitter: Emitter, pointer: ir.Value, stride: Index | int | None = None
    ) -> None:
        self.emitter, self.pointer = emitter, pointer
        self.stride = emitter.lanes if stride is None else stride

    @classmethod
    def allocate(
        cls, emitter: Emitter, size: int, on_stack: bool = True, lasting: bool = False
    ) -> Array:
        """One that is `lasting` outlasts the call, and so is never on the stack."""
        if on_stack and lasting:
            return cls(emitter, emitter.reserve(size))
        return cls(emitter, emitter.allocate(emitter.real, size, on_stack))

    def after(self, count: Index | int) -> Array:
        """The same memory, without its first scalars."""
        return Array(self.emitter, self._address(count), self.stride)

    def clear(self, count: Index | int) -> None:
        """Set the first scalars to 0. They must be adjacent."""
        emitter = self.emitter
        arguments = [self.pointer, BYTE(0), emitter.integer(count * (8 * emitter.lanes)), BIT(0)]
        emitter.call_external("llvm.memset.p0.i64", arguments, VOID)

    def copy(self, source: Array, count: Index | int) -> None:
        """Set the first scalars to another array's. In both they must be adjacent."""
        emitter = self.emitter
        size = emitter.integer(count * (8 * emitter.lanes))
        arguments = [self.pointer, source.pointer, size, BIT(0)]
        emitter.call_external("llvm.memcpy.p0.p0.i64", arguments, VOID)

    def _address(self, index: Index | int) -> ir.Value:
        return self.emitter.offset(self.pointer, index * self.stride)

    def __getitem__(self, index: Index | int) -> Scalar:
        emitter = self.emitter
        return Scalar(emitter, emitter.builder.load(self._address(index), emitter.real, align=8))

    def __setitem__(self, index: Index | int, value: Component | Index) -> None:
        self.emitter.builder.store(self.emitter.scalar(value).ir, self._address(index), align=8)
