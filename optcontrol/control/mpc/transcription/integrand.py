"""The integrand as native code, which integrators that serve any model of its size call."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from optcontrol.backends.llvm.emitter import Array, Emitter, Integers
from optcontrol.backends.llvm.host import Facts, NativeCode, address_of, register_width
from optcontrol.backends.llvm.ir import INTEGER, POINTER, VOID, Value
from optcontrol.backends.llvm.operations import LLVMOperations
from optcontrol.backends.llvm.programs import Subroutines
from optcontrol.backends.llvm.values import Index, Scalar
from optcontrol.control.mpc.transcription.functions import TwiceDifferentiable
from optcontrol.graph.program import Program

_FUNCTIONS = ("values", "jacobian", "hessian")
_PATTERNS = ("jacobian", "hessian", "by_states")
_FRAME = (*_FUNCTIONS, *(f"{x} pattern" for x in _PATTERNS), "workspace", "inputs", "count")


def workspace(size: int) -> np.ndarray:
    """Zeros that begin on a cache line."""
    numbers = np.zeros(size + 8)
    return numbers[-address_of(numbers) % 64 // 8 :]


class NativeIntegrand:
    """Its `frame` has the addresses of the functions, their patterns and their scratch memory."""

    def __init__(self, integrand: TwiceDifferentiable, intervals: int) -> None:
        self.count, self.size, self.width = integrand.shape
        self.lanes = register_width() if intervals >= register_width() else 1
        jacobian, hessian = integrand.jacobian, integrand.hessian
        programs = integrand.program, jacobian.program, hessian.program
        key = repr(("integrand", programs, integrand.shape, self.lanes))
        self._code = NativeCode(key, partial(self._write, programs))
        self.entries = jacobian.program.size, hessian.program.size
        """How many numbers the Jacobian and the Hessian have."""
        first, second = (
            np.column_stack([np.arange(len(x.rows)), x.rows, x.columns])
            for x in (jacobian, hessian)
        )
        shifted = first - [0, 0, self.width - (self.size - 1)]
        by_states = shifted[(shifted[:, 1] < self.size - 1) & (shifted[:, 2] >= 0)]
        self._arrays = (
            *(np.append(len(x), x).astype(np.int64) for x in (first, second, by_states)),
            workspace(self._code.facts["workspace"][0]),
            workspace(self.count * self.lanes),
        )
        addresses = *map(self._code.address, _FUNCTIONS), *map(address_of, self._arrays)
        self.frame = np.array([*addresses, self.count], np.int64)

    def _write(self, programs: tuple[Program, ...]) -> tuple[Emitter, Facts]:
        emitter, data = Emitter(self.lanes), POINTER("null")
        for name, program in zip(_FUNCTIONS, programs, strict=True):
            with emitter.function(name, VOID, [*[POINTER] * 4, INTEGER]) as function:
                emitter.workspace, *pointers, stride = function.args
                *given, out = (Array(emitter, x, Index(emitter, stride)) for x in pointers)
                sizes = [self.count, self.size][: 1 + (name == "hessian")]
                compute = Subroutines(LLVMOperations(emitter, data), emitter, program, sizes)
                compute(given[: len(sizes)], data, out, small=True)
                emitter.builder.ret_void()
        emitter.has_long_loops = False  # the lanes fill the registers already
        return emitter, {"workspace": [emitter.workspace_size]}


class IntegrandCalls:
    """Writes a kernel's uses of the frame of a `NativeIntegrand`."""

    def __init__(self, emitter: Emitter, frame: Value) -> None:
        self._emitter, self._frame = emitter, Integers(emitter, frame)

    def _pointer(self, name: str) -> Value:
        return self._emitter.builder.inttoptr(self._frame[_FRAME.index(name)].ir, POINTER)

    def __call__(self, name: str, inputs: Array, out: Array, weights: Array | None = None) -> None:
        """Call "values", "jacobian" or, with weights, "hessian". The arrays share a stride."""
        pointers = (x.pointer for x in (inputs, weights or inputs, out))
        arguments = [self._pointer("workspace"), *pointers, self._emitter.integer(out.stride)]
        self._emitter.builder.call(VOID, self._pointer(name).name, arguments)

    def gathered(self, inputs: Array) -> Array:
        """A copy whose numbers are adjacent."""
        copy = Array(self._emitter, self._pointer("inputs"))
        for k in self._emitter.loop(0, self._frame[_FRAME.index("count")]):
            copy[k] = inputs[k]
        return copy

    def entries(self, name: str, values: Array) -> Iterator[tuple[Index, Index, Scalar]]:
        """Loop over the rows, columns and values of "jacobian", "hessian" or "by_states".

        The last is the square part of the Jacobian that has the states' rates by the states.
        """
        pattern = Integers(self._emitter, self._pointer(f"{name} pattern"))
        for k in self._emitter.loop(0, pattern[0]):
            yield pattern[3 * k + 2], pattern[3 * k + 3], values[pattern[3 * k + 1]]
