"""A back end that computes nothing, and only lists the operations that it is asked for.

Code with equal transcripts compiles to the same thing, and a transcript takes microseconds.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias, cast

from optcontrol.backends.eager import PythonTally
from optcontrol.backends.llvm.operations import LLVMOperations
from optcontrol.backends.llvm.values import Traced
from optcontrol.backends.operations import (
    Block,
    BlockSolver,
    Lasting,
    Mask,
    Mass,
    Operations,
    Pattern,
    Scalar,
    Tree,
    Vector,
    map_tree,
)
from optcontrol.graph.program import Program

Argument: TypeAlias = "Scalar | Mask | _Value | Program | Sequence[Argument] | None"


def _operator(name: str) -> Callable[..., _Value]:
    return lambda *operands: operands[0].transcript.note(name, operands, type(operands[0]))


class _Value(Traced):
    """The scalar, mask or vector that a line of a transcript gives."""

    transcript: Transcript
    line: int

    __add__, __radd__ = _operator("add"), _operator("radd")
    __sub__, __rsub__ = _operator("sub"), _operator("rsub")
    __mul__, __rmul__ = _operator("mul"), _operator("rmul")
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("rtruediv")
    __pow__, __rpow__ = _operator("pow"), _operator("rpow")
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("rmatmul")
    __and__, __rand__ = _operator("and"), _operator("rand")
    __or__, __ror__ = _operator("or"), _operator("ror")
    __xor__, __rxor__ = _operator("xor"), _operator("rxor")
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("invert")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __hash__ = object.__hash__


class _Matrix(_Value):
    identity, full = _operator("identity"), _operator("full")

    def __call__(self, y: Vector) -> _Value:
        return self.transcript.note("product", (self, y))

    def norm(self) -> _Value:
        return self.transcript.note("norm", (self,))

    def shifted(self, h: Scalar, block: Block, mass: Mass | None = None) -> BlockSolver:
        note = self.transcript.note
        factors = note("shifted", (self, h, block))
        return lambda vectors: self.transcript.several(len(block), "solve", factors, vectors)


class _Lasting(Lasting[Tree]):
    def __init__(self, transcript: Transcript, example: Tree) -> None:
        self._transcript, self._example = transcript, example
        self._place = transcript.note("lasting")

    def load(self) -> Tree:
        return map_tree(lambda _: self._transcript.note("load", (self._place,)), self._example)

    def store(self, tree: Tree) -> None:
        self._transcript.note("store", (self._place, cast(Argument, tree)))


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

    def note(
        self, name: str, operands: Sequence[Argument] = (), kind: type[_Value] = _Value
    ) -> _Value:
        """Add a line for an operation, and return the value that stands for its result."""
        value = kind()
        value.transcript, value.line = self, len(self.lines)
        self.lines.append((name, *map(_spelled, operands)))
        return value

    def several(self, count: int, name: str, *operands: Argument) -> list[Vector]:
        """The results of an operation that has more than one."""
        return [self.note(name, operands), *(self.note("next") for _ in range(count - 1))]

    def stored(self, tree: Tree) -> Tree:
        """What is read back from a variable, where a constant is no longer known to be one."""
        return map_tree(
            lambda x: self.note("stored", (x,), _Matrix if isinstance(x, _Matrix) else _Value), tree
        )

    def apply(self, name: str, *arguments: Scalar) -> _Value:
        return self.note(name, arguments)

    def where(self, mask: Mask, a: Scalar, b: Scalar) -> Any:
        return (a if mask else b) if isinstance(mask, bool) else self.note("where", (mask, a, b))

    def zeros_like(self, y: Vector) -> _Value:
        return self.note("zeros")

    def ramp(self, like: Vector) -> _Value:
        return self.note("ramp")

    def sparse_product(self, matrix: Mass, y: Vector) -> _Value:
        return self.note("mass", (y,))

    def largest(self, y: Vector) -> _Value:
        return self.note("largest", (y,))

    def dot(self, a: Vector, b: Vector) -> _Value:
        return self.note("dot", (a, b))

    def combine(
        self,
        weights: Sequence[Scalar],
        vectors: Sequence[Vector],
        scale: Scalar = 1.0,
        base: Vector | None = None,
    ) -> _Value:
        return self.note("combine", (tuple(weights), tuple(vectors), scale, base))

    def while_loop(
        self, condition: Callable[[Tree], Mask], body: Callable[[Tree, Mask], Tree], carry: Tree
    ) -> Tree:
        current = self.stored(carry)
        return self.stored(body(current, self.note("while", (condition(current),))))

    def when(self, mask: Mask, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
        if isinstance(mask, bool):
            return compute() if mask else otherwise
        self.note("when", (mask, cast(Argument, otherwise)))
        return self.stored(compute())

    def cached(self, compute: Callable[[Scalar], Tree]) -> Callable[[Scalar], Tree]:
        return lambda argument: compute(self.note("cached", (argument,)))

    def lasting(self, example: Tree) -> Lasting[Tree]:
        return _Lasting(self, example)

    def tally(self) -> PythonTally:
        return PythonTally()

    def scalars(self, program: Program, y: Vector, inputs: Sequence[Scalar]) -> list[Scalar]:
        return [*self.several(program.size, "scalars", program, y, inputs)]

    def vector(self, program: Program, y: Vector, inputs: Sequence[Scalar]) -> _Value:
        return self.note("vector", (program, y, *inputs))

    def matrix(
        self, program: Program, pattern: Pattern, y: Vector, inputs: Sequence[Scalar]
    ) -> Any:
        return self.note("matrix", (program, y, *inputs), _Matrix)
