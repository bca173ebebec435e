"""One gradient a step: a stepper reduced to y ← Φy + Γg, and run in place on the weights.

Every weight obeys the same small linear system, so one step of that system on its unit vectors
gives Φ and Γ. What is left to do on the weights is a short list of scalings and additions, or for
a large model on the CPU one native loop.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

import optcontrol as oc
from learning_laws.optim.fused import (
    NativeLoop,
    Pull,
    Registers,
    are_plain,
    in_memory_order,
    linear_step,
)

# Elements per CPU thread that stay in cache through all the operations of a step.
_BLOCK = 262_144
# With fewer weights, the native loop would not repay the time that it takes to compile.
_WORTH_COMPILING = 2**20
_ROUNDING = 1e-14


def transition(system: np.ndarray, stepper: oc.Stepper, dt: float) -> np.ndarray:
    """Turn the matrix that gives ẏ from (y, inputs) into the one that gives the next y."""
    order, width = system.shape
    inputs = system.T.copy()
    inputs[:order] = 0
    field = oc.Semilinear(system[:, :order], lambda t, y: inputs)
    return np.asarray(oc.step(field, 0.0, np.eye(width, order), dt, method=stepper)).T


@dataclass(frozen=True, eq=False)
class Recurrence:
    """y ← M (y, g, 1), as assignments that can be carried out in place.

    `assignments` holds (i, {j: c}), meaning register i ← Σ c · register j, in the order they run.
    Registers are numbered as the columns of M: the state, g, then the constant 1. After those come
    copies of the `saved` state registers, for values that are read after being overwritten.
    """

    matrix: np.ndarray
    assignments: tuple[tuple[int, dict[int, float]], ...]
    saved: tuple[int, ...] = ()

    @classmethod
    def from_matrix(cls, matrix: np.ndarray, dt: float) -> "Recurrence":
        """Find a short sequence of assignments for the n × (n + 2) matrix M."""
        order, width = matrix.shape
        rows = [{j: c for j, c in enumerate(row) if c} for row in matrix.tolist()]
        # An implicit Euler step moves each derivative by dt times the new value of the next.
        cascade = np.eye(order - 1, width) + dt * matrix[1:]
        if np.all(abs(matrix[:-1] - cascade) <= _ROUNDING * abs(matrix).max(axis=0)):
            lower = [(i, {i: 1.0, i + 1: dt}) for i in reversed(range(order - 1))]
            return cls(matrix, ((order - 1, rows[-1]), *lower))
        saved = tuple(j for j in range(order) if matrix[j + 1 :, j].any())
        copies = {j: width + k for k, j in enumerate(saved)}
        assignments = tuple(
            (i, {copies[j] if j < i else j: c for j, c in row.items()})
            for i, row in enumerate(rows)
        )
        return cls(matrix, assignments, saved)

    def apply(self, parameters: Iterable[Registers], pull: Pull) -> None:
        """Advance every parameter by one step."""
        others = list(map(in_memory_order, parameters))
        if sum(registers[0].numel() for registers in others) >= _WORTH_COMPILING:
            plain: list[Registers] = []
            parameters, others = others, []
            for registers in parameters:
                (plain if are_plain(registers) else others).append(registers)
            numbers = [*pull, *self.matrix.ravel().tolist()]
            NativeLoop(plain).update(linear_step(len(self.matrix)), numbers)
        self._assign(others, pull)

    def _assign(self, parameters: Iterable[Registers], pull: Pull) -> None:
        gradient, constant = len(self.matrix), len(self.matrix) + 1
        for block in _blocks(parameters):
            registers = [*map(list, zip(*block, strict=True)), []]
            registers += [[x.clone() for x in registers[j]] for j in self.saved]
            if pull.decay:
                ratio = pull.decay / pull.gain
                decayed = torch._foreach_add(registers[gradient], registers[0], alpha=ratio)
                registers[gradient] = list(decayed)
            for i, sources in self.assignments:
                if (scale := sources.get(i, 0.0)) != 1:
                    torch._foreach_mul_(registers[i], scale)
                for j, c in sources.items():
                    if j == constant:
                        torch._foreach_add_(registers[i], c)
                    elif j != i:
                        alpha = c * pull.gain if j == gradient else c
                        torch._foreach_add_(registers[i], registers[j], alpha=alpha)


def _blocks(parameters: Iterable[Registers]) -> Iterator[list[Registers]]:
    """Batch parameters by device and dtype, or on the CPU into blocks that fit in cache."""
    limit = _BLOCK * torch.get_num_threads()
    accelerated: dict[tuple[torch.device, torch.dtype], list[Registers]] = defaultdict(list)
    block: list[Registers] = []
    size = 0
    for registers in parameters:
        weight = registers[0]
        if not weight.is_cpu:
            accelerated[weight.device, weight.dtype].append(registers)
            continue
        for piece in _pieces(registers, limit):
            if block and size + piece[0].numel() > limit:
                yield block
                block, size = [], 0
            block.append(piece)
            size += piece[0].numel()
    if block:
        yield block
    yield from accelerated.values()


def _pieces(registers: Registers, limit: int) -> Iterable[Registers]:
    """Cut a large parameter across its outermost axis, into views of about `limit`."""
    weight = registers[0]
    if weight.numel() <= limit:
        return [registers]
    axis = next(a for a in range(weight.ndim) if weight.shape[a] > 1)
    rows = max(1, limit * weight.shape[axis] // weight.numel())
    return zip(*(x.split(rows, axis) for x in registers), strict=True)
