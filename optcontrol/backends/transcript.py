"""A back end that computes nothing, and only lists the operations that it is asked for.

Code with equal transcripts compiles to the same thing, and a transcript takes microseconds.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from optcontrol.backends.eager import PythonTally
from optcontrol.backends.llvm.operations import LLVMOperations
from optcontrol.backends.llvm.values import Traced
from optcontrol.backends.operations import Block, BlockSolver, Operations, Pattern, Tree, map_tree
from optcontrol.graph.program import Program

_BINARY = ("add", "sub", "mul", "truediv", "pow", "and", "or", "xor", "matmul")
_OTHERS = ("neg", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne")


class _Value(Traced):
    """The scalar, mask or vector that a line of a transcript gives."""

    transcript: Transcript
    line: int


def _operator(name: str) -> Callable[..., Any]:
    return lambda *operands: operands[0].transcript.note(name, operands, type(operands[0]))


for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHERS):
    setattr(_Value, f"__{_name}__", _operator(_name))


class _Matrix(_Value):
    identity = _operator("identity")

    def __call__(self, y: _Value) -> _Value:
        return self.transcript.note("product", (self, y))

    def norm(self) -> _Value:
        return self.transcript.note("norm", (self,))

    def shifted(self, h: Any, block: Block) -> BlockSolver:
        note = self.transcript.note
        factors = note("shifted", (self, h, block))
        return lambda vectors: self.transcript.several(len(block), "solve", factors, vectors)


def _spelled(x: Any) -> Hashable:
    """A value is the number of its line. A constant is text, which tells −0 from 0 and NaN."""
    if isinstance(x, _Value):
        return x.line
    if isinstance(x, float):
        return x.hex()
    if isinstance(x, (tuple, list)):
        return tuple(map(_spelled, x))
    if x is None or isinstance(x, Program):
        return x
    return str(x) if isinstance(x, int) else float(x).hex()


class Transcript(Operations):
    """Like the compiler, it goes once through the body of every branch and loop."""

    epsilon, tiny = LLVMOperations.epsilon, LLVMOperations.tiny

    def __init__(self) -> None:
        self.lines: list[Hashable] = []

    def note(self, name: str, operands: Sequence[Any] = (), kind: type[_Value] = _Value) -> Any:
        value = kind()
        value.transcript, value.line = self, len(self.lines)
        self.lines.append((name, *map(_spelled, operands)))
        return value

    def several(self, count: int, name: str, *operands: Any) -> list[Any]:
        """The results of an operation that has more than one."""
        return [self.note(name, operands), *(self.note("next") for _ in range(count - 1))]

    def stored(self, tree: Tree) -> Tree:
        """What is read back from a variable, where a constant is no longer known to be one."""
        return map_tree(
            lambda x: self.note("stored", (x,), _Matrix if isinstance(x, _Matrix) else _Value), tree
        )

    def apply(self, name: str, *arguments: Any) -> Any:
        return self.note(name, arguments)

    def where(self, mask: Any, a: Any, b: Any) -> Any:
        return (a if mask else b) if isinstance(mask, bool) else self.note("where", (mask, a, b))

    def zeros_like(self, y: Any) -> Any:
        return self.note("zeros")

    def largest(self, y: Any) -> Any:
        return self.note("largest", (y,))

    def dot(self, a: Any, b: Any) -> Any:
        return self.note("dot", (a, b))

    def combine(
        self, weights: Sequence[Any], vectors: Sequence[Any], scale: Any = 1.0, base: Any = None
    ) -> Any:
        return self.note("combine", (tuple(weights), tuple(vectors), scale, base))

    def while_loop(
        self, condition: Callable[[Tree], Any], body: Callable[[Tree, Any], Tree], carry: Tree
    ) -> Tree:
        current = self.stored(carry)
        return self.stored(body(current, self.note("while", (condition(current),))))

    def when(self, mask: Any, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
        if isinstance(mask, bool):
            return compute() if mask else otherwise
        self.note("when", (mask, otherwise))
        return self.stored(compute())

    def cached(self, compute: Callable[[Any], Tree]) -> Callable[[Any], Tree]:
        return lambda argument: compute(self.note("cached", (argument,)))

    def tally(self) -> PythonTally:
        return PythonTally()

    def scalars(self, program: Program, y: Any, inputs: Sequence[Any]) -> list[Any]:
        return self.several(program.size, "scalars", program, y, inputs)

    def vector(self, program: Program, y: Any, inputs: Sequence[Any]) -> Any:
        return self.note("vector", (program, y, *inputs))

    def matrix(self, program: Program, pattern: Pattern, y: Any, inputs: Sequence[Any]) -> Any:
        return self.note("matrix", (program, y, *inputs), _Matrix)
