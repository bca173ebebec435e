"""A `Program` as a native function over columns of points."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import sympy as sp
from llvmlite import ir

from optcontrol.backends.llvm.emitter import INTEGER, POINTER, Array, Counter, Emitter
from optcontrol.backends.llvm.host import NativeCode, register_width
from optcontrol.backends.llvm.operations import LLVMOperations
from optcontrol.backends.llvm.values import Index
from optcontrol.backends.lowering import Program

_MOST_ZEROS = 50  # more than these are written by a loop, which is far quicker to compile
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


class NativeFunction:
    """Evaluates expressions at many points, a SIMD register's worth at a time, without the GIL.

    The argument has a row for each input, and the result a row for each expression.

    >>> x, y = sp.symbols("x y")
    >>> NativeFunction([x * y, 2], [x, y])([[1, 2, 3], [4, 5, 6]])
    array([[ 4., 10., 18.],
           [ 2.,  2.,  2.]])
    """

    def __init__(
        self, expressions: Sequence[sp.Basic], inputs: Sequence[sp.Basic], lanes: int | None = None
    ) -> None:
        self.inputs, self.outputs = len(inputs), len(expressions)
        self.lanes = lanes or register_width()
        emitter = Emitter(self.lanes)
        with emitter.function("columns", ir.VoidType(), [POINTER, POINTER, INTEGER]) as function:
            self._trace(emitter, Program(expressions, inputs), *function.args)
        self._code = NativeCode(emitter.module, vectorize_loops=False)
        self._run = _SIGNATURE(self._code.address("columns"))

    def _trace(
        self, emitter: Emitter, program: Program, source: ir.Value, target: ir.Value, size: ir.Value
    ) -> None:
        """The last group of lanes steps back to end with the row, and repeats a few points."""
        count, next_point, builder = Index(emitter, size), Counter(emitter, 0), emitter.builder
        with emitter.repeat(lambda: next_point.get() < count):
            point, last = next_point.get(), count - self.lanes
            first = Index(emitter, builder.select(point < last, point.ir, last.ir))
            given, results = (
                Array(emitter, emitter.offset(x, first), count) for x in (source, target)
            )
            values = program(LLVMOperations(emitter), [given[i] for i in range(self.inputs)])
            zeros = {i for i, value in enumerate(values) if isinstance(value, float) and not value}
            if len(zeros) > _MOST_ZEROS:
                for row in emitter.loop(0, self.outputs):
                    results[row] = 0.0
            for i, value in enumerate(values):
                if i not in zeros or len(zeros) <= _MOST_ZEROS:
                    results[i] = value
            next_point.set(point + self.lanes)
        builder.ret_void()

    def __call__(self, columns: np.typing.ArrayLike) -> np.ndarray:
        """From (inputs, …) to (outputs, …)."""
        columns = np.ascontiguousarray(columns, float)
        if len(columns) != self.inputs:
            raise ValueError(f"Expected {self.inputs} rows of inputs, not {len(columns)}.")
        results = np.empty((self.outputs, *columns.shape[1:]))
        count = columns.size // self.inputs
        if count >= self.lanes:
            self._run(_address(columns), _address(results), count)
        else:
            padded = np.zeros((self.inputs, self.lanes))
            padded[:, :count] = columns.reshape(self.inputs, count)
            results[...] = self(padded)[:, :count].reshape(results.shape)
        return results

    def bind(self, columns: np.ndarray, results: np.ndarray) -> Callable[[], None]:
        """A call that fills `results` from what `columns` then holds, with no further checks."""
        count = columns.shape[-1]
        for array, rows in ((columns, self.inputs), (results, self.outputs)):
            if array.shape != (rows, count) or array.dtype != float or not array.flags.carray:
                raise ValueError(f"Expected a contiguous float64 array of shape {rows, count}.")
        if count < self.lanes:
            return lambda: np.copyto(results, self(columns))
        call = partial(self._run, _address(columns), _address(results), count)
        vars(call)["owners"] = self, columns, results
        return call


def _address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]
