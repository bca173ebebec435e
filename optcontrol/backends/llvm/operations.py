"""The operations interface, implemented by emitting LLVM IR."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from optcontrol.backends.llvm import ir
from optcontrol.backends.llvm.elementary import elementary
from optcontrol.backends.llvm.emitter import Array, Emitter
from optcontrol.backends.llvm.linear.matrices import SparseMatrix, constant_product
from optcontrol.backends.llvm.programs import Subroutines
from optcontrol.backends.llvm.values import Integer, Mask, Number, Scalar, larger_magnitude
from optcontrol.backends.llvm.variables import Variable, branched
from optcontrol.backends.llvm.vectors import (
    UNROLL_LIMIT,
    Elementwise,
    Looped,
    Operand,
    Unrolled,
    Vector,
    components,
)
from optcontrol.backends.operations import (
    BlockSolver,
    Lasting,
    Mass,
    Numbers,
    Operations,
    Pattern,
    Tree,
)
from optcontrol.graph.program import Program


class _Tally:
    def __init__(self, emitter: Emitter) -> None:
        self._count = Array.allocate(emitter, 1)
        self._count[0] = 0.0

    def add(self, count: Any = 1.0) -> None:
        self._count[0] += count

    def take(self) -> Scalar:
        count, self._count[0] = self._count[0], 0.0
        return count


class LLVMOperations(Operations):
    """Traces whatever is computed with it into the function that the emitter is writing."""

    epsilon, tiny = 2.0**-52, 1e-290

    def __init__(self, emitter: Emitter, data: ir.Value, linear_solver: str = "auto") -> None:
        """`data` points to the numbers that all rows share."""
        self.emitter, self._data, self._linear_solver = emitter, data, linear_solver
        self._subroutines: dict[tuple[Program, tuple[int, ...]], Subroutines] = {}
        self._prologue = emitter.builder.block

    def _map(self, function: Elementwise, *operands: Operand) -> Operand:
        vector = next((x for x in operands if isinstance(x, Vector)), None)
        return function(*operands) if vector is None else vector.map(function, *operands)

    def apply(self, name: str, *arguments: Number | Vector) -> Operand:
        return self._map(partial(elementary, self.emitter, name), *arguments)

    def where(self, mask: Mask | Vector | bool, a: Operand, b: Operand) -> Operand:
        return self._map(self.emitter.where, mask, a, b)

    def zeros_like(self, y: Vector) -> Vector:
        return y.map(lambda: 0.0)

    def ramp(self, like: Vector) -> Vector:
        return Vector.of(self.emitter, like.size, lambda i: self.emitter.scalar(i + 1))

    def sparse_product(self, matrix: Mass, y: Vector) -> Vector:
        return constant_product(matrix, y)

    def head(self, y: Vector, size: int) -> Vector:
        return Vector.of(self.emitter, size, lambda i: y.component(i, {}))

    def largest(self, y: Vector) -> Scalar:
        return abs(y).reduce(larger_magnitude)

    def least(self, y: Vector) -> Scalar:
        emitter = self.emitter

        def lesser(a: Scalar, b: Scalar) -> Scalar:
            # Without these flags the loop would not run in SIMD lanes.
            return Scalar(emitter, emitter.intrinsic("minnum", a.ir, b.ir, flags="nnan nsz"))

        return self.where(y == y, y, math.inf).reduce(lesser, math.inf)  # type: ignore[union-attr]

    def dot(self, a: Vector, b: Vector) -> Scalar:
        return (a * b).reduce(operator.add)

    def combine(
        self,
        weights: Sequence[Number],
        vectors: Sequence[Vector],
        scale: Number = 1.0,
        base: Vector | None = None,
    ) -> Numbers:
        """The last vector is the newest, so only one multiply-add is left to wait for it."""
        if base is None or len(weights) < 2:
            return super().combine(weights, vectors, scale, base)
        earlier = super().combine(weights[:-1], vectors, scale, base)
        return earlier + (scale * weights[-1]) * vectors[len(weights) - 1]

    def while_loop(
        self,
        condition: Callable[[Tree], Mask | bool],
        body: Callable[[Tree, Mask | bool], Tree],
        carry: Tree,
    ) -> Tree:
        emitter = self.emitter
        variable = Variable(emitter, carry).store(carry)
        current = active = None

        def test() -> Mask:
            nonlocal current, active
            current = variable.load()
            active = emitter.mask(condition(current))
            return active

        with emitter.repeat(test):
            variable.store(body(current, True if emitter.lanes == 1 else active))  # type: ignore[arg-type]
        return variable.load()

    def when(self, mask: Mask | bool, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
        if isinstance(mask, bool):
            return compute() if mask else otherwise
        rows = self.emitter.lanes == 1 or mask
        return branched(
            self.emitter, mask, lambda: self.select(rows, compute(), otherwise), otherwise
        )

    def evaluated(self, *vectors: Vector) -> list[Vector]:
        if not isinstance(vectors[0], Looped):
            return list(vectors)
        return list(Variable(self.emitter, vectors).store(vectors).load())

    def cached(self, compute: Callable[[Number], Tree]) -> Callable[[Number], Tree]:
        """The result must live in memory, as matrices and their factors do."""

        def call(argument: Number) -> Tree:
            last = Array.allocate(self.emitter, 1)
            with self.emitter.builder.at(self._prologue):
                last[0] = math.nan
            with self.emitter.branch(last[0] != argument):
                last[0] = argument
                return compute(argument)

        return call

    def lasting(self, example: Tree) -> Lasting[Tree]:
        emitter = self.emitter
        return Variable(emitter, example, lambda size: (Array(emitter, emitter.reserve(size)), 0))

    def by_parts(
        self, solve: BlockSolver, vectors: Sequence[Vector], firsts: Sequence[Vector]
    ) -> list[Vector]:
        size, whole = firsts[0].size, vectors[0].size
        given, results = [x.in_memory() for x in vectors], [x.allocate() for x in vectors]

        def put(parts: Sequence[Any], start: Integer) -> None:
            for i, values in components(parts):
                for result, value in zip(results, values, strict=True):
                    result[start + i] = value

        put(firsts, 0)
        count = whole // size
        for k in self.emitter.each(1, count, whole <= UNROLL_LIMIT):
            put(solve([Vector.read(x, size, k * size) for x in given]), k * size)  # type: ignore[arg-type]
        return [Vector.read(result, whole) for result in results]

    def tally(self) -> _Tally:
        return _Tally(self.emitter)

    def _run(
        self,
        program: Program,
        y: Vector,
        inputs: Sequence[Scalar | Vector | float],
        out: Array,
    ) -> None:
        """Each vector among the inputs is one array, and so is each run of scalars."""
        vectors: list[Vector] = []
        for is_vector, run in groupby([*inputs, y], lambda x: isinstance(x, Vector)):
            items: list[Any] = list(run)
            vectors += items if is_vector else [Unrolled(self.emitter, items)]
        sizes = tuple(vector.size for vector in vectors)
        if (program, sizes) not in self._subroutines:
            self._subroutines[program, sizes] = Subroutines(self, self.emitter, program, sizes)
        arrays = [vector.in_memory() for vector in vectors]
        self._subroutines[program, sizes](arrays, self._data, out, isinstance(y, Unrolled))

    def scalars(
        self, program: Program, y: Vector, inputs: Sequence[Number | Vector]
    ) -> list[Number]:
        out = Array.allocate(self.emitter, program.size)
        self._run(program, y, inputs, out)
        return [out[i] if value is None else value for i, value in enumerate(program.constants)]

    def vector(self, program: Program, y: Vector, inputs: Sequence[Number | Vector]) -> Vector:
        if program.size <= UNROLL_LIMIT:
            return Unrolled(self.emitter, self.scalars(program, y, inputs))
        out = Array.allocate(self.emitter, program.size, on_stack=False)
        self._run(program, y, inputs, out)
        return Looped.owning(out, program.size)

    def matrix(
        self, program: Program, pattern: Pattern, y: Vector, inputs: Sequence[Number | Vector]
    ) -> SparseMatrix:
        matrix = self.stored_matrix(program, pattern, y, lasting=False)
        matrix.form(y, inputs)
        return matrix

    def stored_matrix(
        self, program: Program, pattern: Pattern, y: Vector, lasting: bool = True
    ) -> SparseMatrix:
        compute = partial(self._run, program)
        return SparseMatrix(self.emitter, y.size, pattern, compute, self._linear_solver, lasting)
