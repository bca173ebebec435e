"""A `Program` as a native function over columns of points."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import partial

import numpy as np

from optcontrol.backends.llvm.emitter import Array, Counter, Emitter
from optcontrol.backends.llvm.host import Facts, NativeCode, address_of, register_width
from optcontrol.backends.llvm.ir import INTEGER, POINTER, VOID
from optcontrol.backends.llvm.operations import LLVMOperations
from optcontrol.backends.llvm.programs import Subroutines
from optcontrol.backends.llvm.values import Index
from optcontrol.graph.program import Program

_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, ctypes.c_int64)


class NativeFunction:
    """Evaluates a program at many points, a SIMD register's worth at a time, without the GIL.

    The argument has a row for each input, and the result a row for each number of the output.
    """

    def __init__(self, program: Program, inputs: int, lanes: int | None = None) -> None:
        self.inputs, self.outputs = inputs, program.size
        self.lanes = lanes or register_width()
        self._code = NativeCode(repr((program, inputs, self.lanes)), partial(self._write, program))
        self._run = _SIGNATURE(self._code.address("columns"))
        (self._workspace_size,) = self._code.facts["workspace"]

    def _write(self, program: Program) -> tuple[Emitter, Facts]:
        """The last group of lanes steps back to end with the row, and repeats a few points."""
        emitter = Emitter(self.lanes)
        with emitter.function("columns", VOID, [*[POINTER] * 4, INTEGER]) as function:
            source, target, data, emitter.workspace, size = function.args
            count, next_point, builder = Index(emitter, size), Counter(emitter, 0), emitter.builder
            compute = Subroutines(LLVMOperations(emitter, data), emitter, program, [self.inputs])
            with emitter.repeat(lambda: next_point.get() < count):
                point, last = next_point.get(), count - self.lanes
                first = Index(emitter, builder.select(point < last, point.ir, last.ir))
                given, results = (
                    Array(emitter, emitter.offset(x, first), count) for x in (source, target)
                )
                compute([given], data, results, small=True)
                next_point.set(point + self.lanes)
            builder.ret_void()
        emitter.has_long_loops = False  # they stride over the points, so they would not vectorise
        return emitter, {"workspace": [emitter.workspace_size]}

    def _workspace(self) -> np.ndarray | None:
        return np.empty(self._workspace_size) if self._workspace_size else None

    def __call__(self, columns: np.typing.ArrayLike, data: np.ndarray | None = None) -> np.ndarray:
        """From (inputs, …) to (outputs, …)."""
        columns = np.ascontiguousarray(columns, float)
        if len(columns) != self.inputs:
            raise ValueError(f"Expected {self.inputs} rows of inputs, not {len(columns)}.")
        results = np.empty((self.outputs, *columns.shape[1:]))
        count = columns.size // self.inputs
        if count >= self.lanes:
            arrays = columns, results, data, self._workspace()
            self._run(*map(address_of, arrays), count)
        else:
            padded = np.zeros((self.inputs, self.lanes))
            padded[:, :count] = columns.reshape(self.inputs, count)
            results[...] = self(padded, data)[:, :count].reshape(results.shape)
        return results

    def bind(self, columns: np.ndarray, results: np.ndarray) -> Callable[[], None]:
        """A call that fills `results` from what `columns` then holds, with no further checks."""
        count = columns.shape[-1]
        for array, rows in ((columns, self.inputs), (results, self.outputs)):
            if array.shape != (rows, count) or array.dtype != float or not array.flags.carray:
                raise ValueError(f"Expected a contiguous float64 array of shape {rows, count}.")
        if count < self.lanes:
            return lambda: np.copyto(results, self(columns))
        arrays = columns, results, None, self._workspace()
        call = partial(self._run, *map(address_of, arrays), count)
        vars(call)["owners"] = self, arrays
        return call
