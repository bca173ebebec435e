"""What the numpy and torch back ends share: Python's own control flow, over arrays.

A vector has shape (n,), or (rows, n) for a batch. A scalar or mask is a Python number or boolean
while all rows agree on it, and has shape (rows, 1) otherwise.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from optcontrol._core.types import Array, ArrayLike
from optcontrol.backends.operations import (
    Block,
    BlockSolver,
    Mask,
    Mass,
    Numbers,
    Operand,
    Operations,
    Pattern,
    Scalar,
    Tree,
    Vector,
)
from optcontrol.graph.program import Program

if TYPE_CHECKING:
    import torch
    from numpy.typing import DTypeLike


class PythonTally:
    count: Scalar = 0.0

    def add(self, count: Scalar = 1.0) -> None:
        self.count = self.count + count

    def take(self) -> Scalar:
        count, self.count = self.count, 0.0
        return count


class EagerOperations(Operations):
    """Computes at once, in one dtype."""

    xp: ModuleType
    """The array library, for the functions that numpy and torch spell alike."""

    dtype: Any
    has_float64 = True
    """Without it, only Python's own numbers are precise enough to steer by."""

    @abstractmethod
    def array(
        self, x: Scalar | Mask | ArrayLike, dtype: DTypeLike | torch.dtype | None = None
    ) -> Any:
        """Convert to this back end's arrays, by default in the state's dtype."""

    @abstractmethod
    def to_numpy(self, x: Scalar | Mask | ArrayLike) -> np.ndarray: ...

    @abstractmethod
    def measure(self, x: Scalar | Mask | ArrayLike) -> Scalar:
        """A scalar to steer by: float64 and without a derivative."""

    @abstractmethod
    def factor(self, matrix: Array) -> Callable[[Array], Array]:
        """Prepare to solve with (..., n, n) matrices for (..., n, k) right-hand sides."""

    def shifted_solver(self, matrix: Array, h: Scalar, block: Block) -> BlockSolver | None:
        """A quicker way to `Jacobian.shifted` for this matrix and block, if there is one."""
        return None

    def stack(self, vectors: Sequence[Vector]) -> Any:
        """Put vectors end to end."""
        return vectors[0] if len(vectors) == 1 else self.xp.concatenate(list(vectors), axis=-1)

    def unstack(self, x: Array, count: int) -> list[Vector]:
        size = x.shape[-1] // count
        return [x] if count == 1 else [x[..., k * size : (k + 1) * size] for k in range(count)]

    def precise(self, x: Scalar | Mask | ArrayLike) -> Any:
        """Convert to float64, as times are, if the device has it."""
        return self.array(x, self.xp.float64)

    def where(self, mask: Mask, a: Operand, b: Scalar) -> Operand | Numbers:
        if isinstance(mask, bool):
            return a if mask else b
        if type(a) is float and type(b) is float:
            a = self.precise(a)
        return self.xp.where(mask, a, b)

    def maximum(self, a: Operand, b: Scalar) -> Operand | Numbers:
        if type(a) is float and type(b) is float:
            return b if a < b else a
        return super().maximum(a, b)

    def minimum(self, a: Operand, b: Scalar) -> Operand | Numbers:
        if type(a) is float and type(b) is float:
            return b if b < a else a
        return super().minimum(a, b)

    def clip(self, x: Operand, low: Scalar, high: Scalar) -> Operand | Numbers:
        if type(x) is float and type(low) is float and type(high) is float:
            return high if high < x or high < low else low if x < low else x
        return super().clip(x, low, high)

    def sqrt(self, x: Any) -> Operand | Numbers:
        return math.sqrt(x) if type(x) is float and x >= 0 else self.apply("sqrt", x)

    def like_state(self, x: Any) -> Any:
        return x if type(x) is float or x.dtype == self.dtype else self.array(x)

    def zeros_like(self, y: Vector) -> Vector:
        return self.xp.zeros_like(y)

    def ramp(self, like: Any) -> Vector:
        return self.xp.arange(1, like.shape[-1] + 1, dtype=like.dtype, device=like.device)

    def any(self, mask: Any) -> bool:
        return mask if isinstance(mask, bool) else bool(mask.any())

    def while_loop(
        self, condition: Callable[[Tree], Mask], body: Callable[[Tree, Mask], Tree], carry: Tree
    ) -> Tree:
        while self.any(active := condition(carry)):
            carry = body(carry, active)
        return carry

    def when(self, mask: Any, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
        if isinstance(mask, bool):
            return compute() if mask else otherwise
        if not mask.any():
            return otherwise
        if mask.all():
            return compute()
        return self.select(mask, compute(), otherwise)

    def cached(self, compute: Callable[[Scalar], Tree]) -> Callable[[Scalar], Tree]:
        last: list[Any] = []

        def call(argument: Scalar) -> Tree:
            if not last or last[0] != self.recording or self.any(last[1] != argument):
                last[:] = self.recording, argument, compute(argument)
            return last[2]

        return call

    def tally(self) -> PythonTally:
        return PythonTally()

    def scalars(self, program: Program, y: Any, inputs: Sequence[Scalar]) -> list[Scalar]:
        columns: list[Scalar] = []
        given: list[Any] = [*inputs, y]
        for x in given:
            if type(x) is float or not x.ndim:
                columns.append(self.precise(x) if type(x) is float else x)
            else:
                columns += [x[..., i : i + 1] for i in range(x.shape[-1])]
        return program(self, columns)

    def vector(self, program: Program, y: Any, inputs: Sequence[Scalar]) -> Any:
        shape = (*y.shape[:-1], 1)
        columns = [
            self.xp.broadcast_to(self.array(x), shape) for x in self.scalars(program, y, inputs)
        ]
        return self.xp.concatenate(columns, axis=-1)

    def matrix(
        self,
        program: Program,
        pattern: Pattern,
        y: Any,
        inputs: Sequence[Scalar],
    ) -> DenseMatrix:
        entries = self.xp.zeros((*y.shape, y.shape[-1]), dtype=y.dtype, device=y.device)
        if program.size:
            entries[..., *(x.tolist() for x in pattern)] = self.vector(program, y, inputs)
        return DenseMatrix(self, entries)


@dataclass(frozen=True)
class DenseMatrix:
    """Entries of shape (n, n) or (rows, n, n), acting on the last axis of an array."""

    ops: EagerOperations
    entries: Any

    def __add__(self, other: DenseMatrix) -> DenseMatrix:
        return DenseMatrix(self.ops, self.entries + other.entries)

    def __mul__(self, factor: Scalar) -> DenseMatrix:
        factor = self.ops.like_state(factor)
        return DenseMatrix(
            self.ops, self.entries * (factor if type(factor) is float else factor[..., None])
        )

    def __matmul__(self, other: DenseMatrix) -> DenseMatrix:
        return DenseMatrix(self.ops, self.entries @ other.entries)

    def _by_columns(self, function: Callable[[Array], Array], y: Any) -> Any:
        columns = y.reshape(*self.entries.shape[:-2], -1, y.shape[-1]).mT
        return function(columns).mT.reshape(y.shape)

    def __call__(self, y: Vector) -> Vector:
        return self._by_columns(lambda columns: self.entries @ columns, y)

    def full(self) -> DenseMatrix:
        return self

    def identity(self) -> DenseMatrix:
        entries = self.entries
        eye = self.ops.xp.eye(entries.shape[-1], dtype=entries.dtype, device=entries.device)
        return DenseMatrix(self.ops, eye)

    def norm(self) -> Scalar:
        return self.ops.largest(abs(self.entries).sum(-2))

    def solver(self) -> Callable[[Vector], Any]:
        factors = self.ops.factor(self.entries)
        return lambda b: self._by_columns(factors, b)

    def shifted(self, h: Scalar, block: Block, mass: Mass | None = None) -> BlockSolver:
        ops = self.ops
        if not mass and (solver := ops.shifted_solver(self.entries, h, block)):
            return solver
        rows = [ops.stack([(self * (-weight * h)).entries for weight in row]) for row in block]
        system = DenseMatrix(ops, ops.xp.concatenate(rows, axis=-2))
        own = system.identity()
        if mass:
            weights = np.zeros(self.entries.shape[-2:])
            weights[mass[:2]] = mass[2]
            own = DenseMatrix(ops, ops.array(np.kron(np.eye(len(block)), weights)))
        solve = (system + own).solver()
        return lambda vectors: ops.unstack(solve(ops.stack(vectors)), len(block))
