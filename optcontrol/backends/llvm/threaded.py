"""A `Program` as threaded code: a list of calls to compiled loops, one for each operation.

Each call works on a block of points, which hides its overhead. The loops serve every program, so a
new one costs no compiling, and runs in two or three times the time of a `NativeFunction`.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from weakref import WeakValueDictionary

import numpy as np

from optcontrol.backends.llvm.emitter import Array, Counter, Emitter, Integers
from optcontrol.backends.llvm.host import Facts, NativeCode, address_of, register_width
from optcontrol.backends.llvm.ir import INTEGER, POINTER, VOID
from optcontrol.backends.llvm.operations import LLVMOperations
from optcontrol.backends.llvm.programs import Subroutines
from optcontrol.backends.llvm.values import Index
from optcontrol.graph.nodes import Node, apply, inputs, number, truth
from optcontrol.graph.program import Program
from optcontrol.graph.rolling import unrolled
from optcontrol.graph.traversal import allocate_registers

Signature = tuple[str, tuple[bool, ...]]
"""An operation, and which of its operands are truth values."""

_COMMON = {
    (False,): "neg abs sqrt floor finite_or_zero sin cos exp",
    (False, False): "add sub mul div maximum minimum lt le eq ne",
    (True,): "not",
    (True, True): "and or",
    (True, False, False): "where",
}
_BLOCK = 64  # points
_RUN = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, ctypes.c_int64)


class ThreadedFunction:
    """Evaluates some nodes at many points, without the GIL.

    The argument has a row for each input, and the result a row for each number of the output.
    """

    def __init__(self, outputs: Sequence[Node], inputs: int) -> None:
        outputs = unrolled(outputs, math.inf)
        place = {x: _BLOCK * k for x, k in allocate_registers(outputs).items()}
        steps, read = [x for x in place if x.args], [x for x in place if x.op == "input"]
        self.inputs, self.outputs = inputs, len(outputs)
        self._constants = np.array([x.value for x in place if x.op == "constant"], float)[:, None]
        self._registers = 1 + max(place.values(), default=0) // _BLOCK
        signatures = [(x.op, tuple([y.boolean for y in x.args])) for x in steps]
        self._loops = _loops_for({*signatures})
        code = [len(read), len(steps), len(outputs)]
        code += [k for x in read for k in (x.start, place[x])]
        for node, signature in zip(steps, signatures, strict=True):
            loop = self._loops[signature].addresses[signature]
            code += [loop, place[node], *[place[x] for x in node.args]]
        self._code = np.array(code + [place[x] for x in outputs], np.int64)

    def __call__(self, columns: np.typing.ArrayLike) -> np.ndarray:
        """From (inputs, …) to (outputs, …)."""
        columns = np.ascontiguousarray(columns, float)
        results = np.empty((self.outputs, *columns.shape[1:]))
        self.bind(columns, results)()
        return results

    def bind(self, columns: np.ndarray, results: np.ndarray) -> Callable[[], None]:
        """A call that fills `results` from what `columns` then holds. Both are contiguous."""
        if len(columns) != self.inputs:
            raise ValueError(f"Expected {self.inputs} rows of inputs, not {len(columns)}.")
        registers = np.zeros((self._registers, _BLOCK))
        registers[: len(self._constants)] = self._constants
        arrays = self._code, registers, columns, results
        call = partial(_runner()[0], *map(address_of, arrays), math.prod(columns.shape[1:]))
        vars(call)["owners"] = self, arrays
        return call


class _Loops:
    """A module with a loop for each of some operations. One module loads sooner than many.

    A loop takes the places of its result and its operands, and returns how many those are.
    """

    def __init__(self, signatures: Sequence[Signature]) -> None:
        def write() -> tuple[Emitter, Facts]:
            emitter = Emitter(register_width())
            for k, signature in enumerate(signatures):
                _write_loop(emitter, f"loop{k}", *signature)
            return emitter, {}

        self._code = NativeCode(repr(("threaded", *signatures)), write)
        self.addresses = {x: self._code.address(f"loop{k}") for k, x in enumerate(signatures)}
        _LOADED.update(dict.fromkeys(signatures, self))


_LOADED: WeakValueDictionary[Signature, _Loops] = WeakValueDictionary()


def _loops_for(signatures: set[Signature]) -> dict[Signature, _Loops]:
    _common_loops()
    found = {x: loops for x in signatures if (loops := _LOADED.get(x))}
    if missing := sorted(signatures - found.keys()):
        found |= dict.fromkeys(missing, _Loops(missing))
    return found


@cache
def _common_loops() -> _Loops:
    return _Loops([(op, kinds) for kinds, ops in _COMMON.items() for op in ops.split()])


def _write_loop(emitter: Emitter, name: str, op: str, boolean: tuple[bool, ...]) -> None:
    given = zip(inputs(len(boolean)), boolean, strict=True)
    program = Program([number(apply(op, *(truth(x) if b else x for x, b in given)))])
    with emitter.function(name, INTEGER, [POINTER, POINTER, INTEGER]) as function:
        places, (registers, groups) = Integers(emitter, function.args[0]), function.args[1:]
        ops, sizes = LLVMOperations(emitter, POINTER("null")), [1] * len(boolean)
        compute = Subroutines(ops, emitter, program, sizes)
        rows = [Array(emitter, emitter.offset(registers, places[k])) for k in range(1 + len(sizes))]
        for group in emitter.loop(0, Index(emitter, groups)):
            result, *operands = (row.after(group) for row in rows)
            compute(operands, POINTER("null"), result, small=True)
        emitter.builder.ret(INTEGER(len(rows)))


@cache
def _runner() -> tuple[Callable[..., None], NativeCode]:
    code = NativeCode("threaded", _write_runner)
    return _RUN(code.address("run")), code


def _write_runner() -> tuple[Emitter, Facts]:
    """The code has three counts, and then the inputs, the calls and the outputs."""
    emitter, lanes = Emitter(1), register_width()
    with emitter.function("run", VOID, [*[POINTER] * 4, INTEGER]) as function:
        builder, code = emitter.builder, Integers(emitter, function.args[0])
        registers, columns, results = (Array(emitter, x) for x in function.args[1:4])
        count, loads = Index(emitter, function.args[4]), code.after(3)
        for first in emitter.loop(0, count, _BLOCK):
            size = emitter.lesser(count - first, _BLOCK)
            for k in emitter.loop(0, code[0]):
                row = columns.after(loads[2 * k] * count + first)
                registers.after(loads[2 * k + 1]).copy(row, size)
            groups = builder.udiv(emitter.integer(size + (lanes - 1)), INTEGER(lanes))
            position = Counter(emitter, 2 * code[0])
            for _ in emitter.loop(0, code[1]):
                call = loads.after(position.get())
                loop = builder.inttoptr(call[0].ir, POINTER)
                used = builder.call(
                    INTEGER, loop.name, [call.after(1).pointer, registers.pointer, groups]
                )
                position.add(1 + Index(emitter, used))
            stores = loads.after(position.get())
            for k in emitter.loop(0, code[2]):
                results.after(k * count + first).copy(registers.after(stores[k]), size)
        builder.ret_void()
    return emitter, {}
