"""A `Program` as one native pass over strided arrays of float32 or float64, in SIMD lanes.

Each input and each result is a row: an array with three axes, of which the last is run in lanes.
Rows that are short, or not contiguous along that axis, go through a buffer.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial

import numpy as np

from optcontrol.backends.llvm import ir
from optcontrol.backends.llvm.emitter import Counter, Emitter, Integers
from optcontrol.backends.llvm.host import Facts, NativeCode, address_of, register_width
from optcontrol.backends.llvm.ir import BYTE, DOUBLE, POINTER
from optcontrol.backends.llvm.operations import LLVMOperations
from optcontrol.backends.llvm.values import Index, Scalar
from optcontrol.graph.nodes import Node, number
from optcontrol.graph.program import Program

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_void_p)
_AXES = 3


def bind(
    program: Program,
    sources: Sequence[np.ndarray],
    targets: Sequence[np.ndarray],
    registers: int = 1,
) -> Callable[[], float]:
    """A call that fills the targets from what the sources then hold, without the GIL.

    The first axis of each array runs over inputs or outputs. The others, at most three, broadcast
    to those of the targets. If the program has one output more than the targets have rows, the call
    returns its greatest value over the points, or 0 if that is more, or NaN if any is NaN.

    Some points are computed twice, so no target may overlap a source. Working on two SIMD
    `registers` at once hides the latency of a long program.
    """
    dtype, shape = targets[0].dtype, (*(1,) * _AXES, *targets[0].shape[1:])[-_AXES:]
    rows, shared, contiguous = [], [], True
    for array in (*sources, *targets):
        strides = [0] * (1 + _AXES - array.ndim)
        for axis in range(1 - array.ndim, 0):
            if array.dtype != dtype or array.shape[axis] not in (1, shape[axis]):
                raise ValueError(f"Expected {dtype} arrays that broadcast to {shape}.")
            strides.append(array.strides[axis] if array.shape[axis] > 1 else 0)
        is_shared = array.ndim == 1 or array.shape[-1] < shape[-1]
        contiguous &= is_shared or strides[-1] == dtype.itemsize
        first, step = array.ctypes.data, array.strides[0]
        rows += [(first + k * step, *strides) for k in range(len(array))]
        shared += [is_shared] * len(array)
    count = sum(map(len, sources))
    kernel = _kernel(program.outputs, tuple(shared[:count]), len(rows) - count, dtype, registers)
    direct = shape[-1] if contiguous and shape[-1] >= kernel.lanes else 0
    frame = np.array([(*shape, direct), *rows], np.int64)
    call = partial(kernel.run, address_of(frame))
    vars(call)["owners"] = kernel, frame, sources, targets
    return call


def update(
    program: Program, groups: Iterable[Sequence[np.ndarray]], numbers: Sequence[float]
) -> None:
    """In each group of flat arrays, overwrite the first ones with the program's outputs.

    Its inputs are the group's arrays, which are contiguous and alike, and then the numbers.
    """
    _run_on_groups(program, groups, numbers, program.size)


def largest(
    program: Program, groups: Iterable[Sequence[np.ndarray]], numbers: Sequence[float]
) -> float:
    """The greatest value of the one output, or 0 if that is more, or NaN if any is NaN."""
    values = _run_on_groups(program, groups, numbers, 0)
    return math.nan if any(map(math.isnan, values)) else max(values, default=0.0)


def _run_on_groups(
    program: Program, groups: Iterable[Sequence[np.ndarray]], numbers: Sequence[float], results: int
) -> list[float]:
    calls: dict[np.dtype, Callable[[Sequence[np.ndarray]], float]] = {}
    values = []
    for arrays in groups:
        if (dtype := arrays[0].dtype) not in calls:
            calls[dtype] = _on_group(program, len(arrays), np.array(numbers, dtype), results)
        values.append(calls[dtype](arrays))
    return values


def _on_group(
    program: Program, count: int, numbers: np.ndarray, results: int
) -> Callable[[Sequence[np.ndarray]], float]:
    shared = (False,) * count + (True,) * len(numbers)
    kernel = _kernel(program.outputs, shared, results, numbers.dtype, registers=2)
    frame = np.zeros((1 + len(shared) + results, 1 + _AXES), np.int64)
    sources, targets = frame[1 : 1 + count, 0], frame[1 + len(shared) :, 0]
    frame[1:, -1] = step = numbers.itemsize
    fixed, first = frame[1 + count : 1 + len(shared)], address_of(numbers)
    fixed[:, 0], fixed[:, -1] = np.arange(first, first + step * len(numbers), step), 0
    run = partial(kernel.run, address_of(frame))
    vars(run)["owners"] = kernel, frame, numbers

    def call(arrays: Sequence[np.ndarray]) -> float:
        size, addresses = arrays[0].size, list(map(address_of, arrays))
        frame[0] = 1, 1, size, size - size % kernel.lanes
        sources[:], targets[:] = addresses, addresses[:results]
        return run()

    return call


class _Kernel:
    """`run` takes a table of integers with four columns.

    Its first line holds the shape, and how many points along the last axis need no buffer. Each
    other line holds a row's address and its strides in bytes.
    """

    def __init__(
        self,
        outputs: tuple[Node, ...],
        shared: tuple[bool, ...],
        targets: int,
        dtype: np.dtype,
        registers: int,
    ) -> None:
        self._program, self._shared = Program(list(map(number, outputs))), shared
        self._rows, self._single = len(shared) + targets, dtype == np.float32
        self.lanes = registers * register_width() * (1 + self._single)
        self._code = NativeCode(
            repr(("ufunc", self._program, shared, targets, dtype, registers)), self._write
        )
        self.run = _SIGNATURE(self._code.address("ufunc"))

    def _write(self) -> tuple[Emitter, Facts]:
        emitter = Emitter(self.lanes, self._single)
        with emitter.function("ufunc", DOUBLE, [POINTER]) as function:
            _Writer(emitter, function.args[0], self._program, self._shared, self._rows).write()
        return emitter, {}


class _Writer:
    """Writes the body of a kernel."""

    def __init__(
        self, emitter: Emitter, frame: ir.Value, program: Program, shared: Sequence[bool], rows: int
    ) -> None:
        self._emitter, self._frame, self._program = emitter, frame, program
        self._shared, self._rows = shared, rows
        self._starts, self._buffers = (emitter.allocate(POINTER, rows) for _ in range(2))
        """For each row, where its present line begins, and its buffer."""
        self._greatest = emitter.allocate(emitter.real)

    def write(self) -> None:
        emitter, builder, entry = self._emitter, self._emitter.builder, self._entry
        memory = emitter.allocate(emitter.real, self._rows)
        for row in emitter.loop(0, self._rows):
            own = emitter.offset(memory, row * emitter.lanes, emitter.element)
            builder.store(own, emitter.offset(self._buffers, row, POINTER))
        builder.store(emitter.scalar(0.0).ir, self._greatest)
        for i in emitter.loop(0, entry(0, 0)):
            for j in emitter.loop(0, entry(0, 1)):
                for row in emitter.loop(0, self._rows):
                    start = entry(row + 1, 0) + i * entry(row + 1, 1) + j * entry(row + 1, 2)
                    builder.store(
                        builder.inttoptr(start.ir, POINTER),
                        emitter.offset(self._starts, row, POINTER),
                    )
                self._run(self._starts, entry(0, 3))
                self._run_buffered(entry(0, 3), entry(0, 2))
        result = emitter.scalar(0.0)
        if self._program.size > self._rows - len(self._shared):
            for lane in range(emitter.lanes):
                own = emitter.offset(self._greatest, lane, emitter.element)
                result = _greater(emitter, result, self._in_every_lane(own))
        value = emitter.lane(result.ir, 0)
        builder.ret(value if emitter.element is DOUBLE else builder.fpext(value, DOUBLE))

    def _entry(self, line: Index | int, column: int) -> Index:
        return Integers(self._emitter, self._frame)[line * (1 + _AXES) + column]

    def _pointer(self, table: ir.Value, row: Index | int) -> ir.Value:
        return self._emitter.builder.load(self._emitter.offset(table, row, POINTER), POINTER)

    def _in_every_lane(self, pointer: ir.Value) -> Scalar:
        emitter = self._emitter
        return Scalar(emitter, emitter.splat(emitter.builder.load(pointer, emitter.element)))

    def _run_buffered(self, start: Index, stop: Index) -> None:
        """Idle lanes repeat the last point."""
        emitter, builder, done = self._emitter, self._emitter.builder, Counter(self._emitter, start)
        with emitter.repeat(lambda: done.get() < stop):
            first, last = done.get(), stop - 1
            points = [last + emitter.lesser(first + k - last, 0) for k in range(emitter.lanes)]

            def places(row: Index) -> list[ir.Value]:
                line, step = self._pointer(self._starts, row), self._entry(row + 1, 3)
                return [emitter.offset(line, point * step, BYTE) for point in points]

            for row in emitter.loop(0, len(self._shared)):
                values = [builder.load(x, emitter.element) for x in places(row)]
                gathered = emitter.gather(values.__getitem__)
                builder.store(gathered.ir, self._pointer(self._buffers, row))
            self._run(self._buffers, emitter.lanes)
            for row in emitter.loop(len(self._shared), self._rows):
                results = builder.load(self._pointer(self._buffers, row), emitter.real)
                for lane, place in enumerate(places(row)):
                    builder.store(emitter.lane(results, lane), place)
            done.set(first + emitter.lanes)

    def _run(self, starts: ir.Value, count: Index | int) -> None:
        arguments = [starts, self._emitter.integer(count), self._greatest]
        self._emitter.subroutine("line", self._line, arguments, inline=False)

    def _line(self, starts: ir.Value, size: ir.Value, greatest: ir.Value) -> None:
        """Each group of lanes is read before it is written. The last steps back to end the line."""
        emitter, builder = self._emitter, self._emitter.builder
        count, done = Index(emitter, size), Counter(emitter, 0)
        with emitter.repeat(lambda: done.get() < count):
            last = count - emitter.lanes
            first = last + emitter.lesser(done.get() - last, 0)

            def place(row: int) -> ir.Value:
                return emitter.offset(self._pointer(starts, row), first, emitter.element)

            def load(row: int) -> Scalar:
                if self._shared[row]:
                    return self._in_every_lane(self._pointer(starts, row))
                return Scalar(emitter, builder.load(place(row), emitter.real, align=4))

            inputs = list(map(load, range(len(self._shared))))
            outputs = map(
                emitter.scalar, self._program(LLVMOperations(emitter, POINTER("null")), inputs)
            )
            for row, value in enumerate(outputs, len(self._shared)):
                if row < self._rows:
                    builder.store(value.ir, place(row), align=4)
                else:
                    earlier = Scalar(emitter, builder.load(greatest, emitter.real))
                    builder.store(_greater(emitter, earlier, value).ir, greatest)
            done.set(done.get() + emitter.lanes)


def _greater(emitter: Emitter, a: Scalar, b: Scalar) -> Scalar:
    """NaN if either is."""
    result: Scalar = emitter.where((a < b) | (b != b), b, a)
    return result


_kernel = lru_cache(maxsize=64)(_Kernel)
