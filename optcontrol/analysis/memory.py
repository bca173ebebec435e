"""What a step does to the state and the memory together, once the start-up is over."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import count

import numpy as np
import sympy as sp
from sympy.polys.matrices import DomainMatrix

from optcontrol.analysis.tracing import (
    FUNCTIONS,
    Linear,
    ModelEquation,
    Nonlinear,
    NoStabilityFunction,
    Terms,
    at_probe,
    refuse_nonlinear,
    steps,
)
from optcontrol.backends.operations import leaves, map_tree
from optcontrol.steppers.base import Memory, Stepper
from optcontrol.steppers.bdf import BDF
from optcontrol.steppers.registry import is_built_in

_START_UP = 64  # steps, after which a method is taken to have reached its regular formula
_LONGEST_CYCLE = 8  # of steps that differ, as when a history is kept in a ring
_EXPLICIT_SHARE = 0.25


def _with_vectors(memory: Memory, vectors: Iterator[Linear]) -> Memory:
    return map_tree(lambda leaf: next(vectors) if isinstance(leaf, Linear) else leaf, memory)


def _vectors(memory: Memory) -> list[Linear]:
    return [leaf for leaf in leaves(memory) if isinstance(leaf, Linear)]


def _numbers(memory: Memory) -> list[object]:
    return [leaf if isinstance(leaf, int | float) else type(leaf) for leaf in leaves(memory)]


def _close(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and abs(a - b).max() <= 1e-10 * abs(b).max()


@dataclass(frozen=True)
class Recurrence:
    """Equal steps on a linear equation. Counters, times and step lengths in the memory are known
    numbers, and its vectors are unknowns beside the state."""

    stepper: Stepper
    equation: ModelEquation

    @cached_property
    def _memories(self) -> list[Memory]:
        """The memory before each step, on the solution y = 0."""
        f, dt = self.equation.field(Linear(), 2 * _START_UP), self.equation.dt
        memories = [self.stepper.start(f, 0.0, Linear())]
        for k in range(_START_UP + 2 * _LONGEST_CYCLE):
            memories.append(self.stepper.resume(f, k * dt, Linear(), dt, memories[-1]).memory)
            if not leaves(memories[-1]):
                return []
        for leaf in leaves(memories[-1]):
            if not isinstance(leaf, Nonlinear | int | float | np.generic | None):
                raise NoStabilityFunction(
                    "A method's memory must be nested tuples of scalars and vectors, but this one "
                    f"holds a {type(leaf).__name__}."
                )
        return memories

    def _matrix(self, k: int) -> list[list[Terms]]:
        """Of step k, on the components of the state and then of each vector in the memory."""
        memory, size, dt = self._memories[k], len(self.equation.pattern), self.equation.dt
        columns = []
        for j in range(size * (1 + len(_vectors(memory)))):
            unit = Linear([((j % size, sp.S.Zero), FUNCTIONS.one)])
            vectors = (unit if i == j // size else Linear() for i in count())
            f, y = self.equation.field(unit, 2 * _START_UP), next(vectors)
            step = self.stepper.resume(f, k * dt, y, dt, _with_vectors(memory, vectors))
            if not isinstance(step.y, Linear):
                refuse_nonlinear()
            columns.append([x for v in _vectors((step.y, step.memory)) for x in v.entries(size)])
        return [list(row) for row in zip(*columns, strict=True)]

    @cached_property
    def _cycle(self) -> list[np.ndarray]:
        """The matrices at the probe of the steps that repeat: usually one."""
        numbers = [_numbers(memory) for memory in self._memories[_START_UP:]]
        watched = 2 if all(x == numbers[0] for x in numbers) else 2 * _LONGEST_CYCLE
        matrices = [at_probe(self._matrix(_START_UP + k)) for k in range(watched)]
        for period in range(1, watched // 2 + 1):
            if all(map(_close, matrices[period:], matrices)):
                return matrices[:period]
        raise NoStabilityFunction(
            f"This method has no amplification matrix: after {_START_UP} equal steps of y′ = λy, "
            "its formula still changes from one step to the next."
        )

    def is_one_step(self) -> bool:
        """Whether later steps do to y what the first does, whatever was in the memory."""
        if is_built_in(self.stepper):
            return self.stepper is not BDF
        if not self._memories:
            return True
        first, size = at_probe(steps(self.stepper, self.equation, 1)), len(self.equation.pattern)
        states = np.eye(self._cycle[0].shape[1])
        for matrix in self._cycle * (len(states) // size - 1):
            states = matrix @ states  # what only saves work is flushed out by now
        for matrix in self._cycle:
            before, states = states, matrix @ states
            if not _close(states[:size], first @ before[:size]):
                return False
        return True

    def amplification(self) -> tuple[DomainMatrix, int]:
        """The matrix in terms of z, and the number of steps that it stands for."""
        period = len(self._cycle)
        general = replace(self, equation=ModelEquation.in_z(self.equation.pattern))
        matrices = [general._matrix(_START_UP + k) for k in range(period)]
        exponential = any(set(terms) - {0} for m in matrices for row in m for terms in row)
        if exponential or len(self.equation.pattern) > 1:
            raise NoStabilityFunction(
                "The stability of a multistep method is not analysed if it is also a splitting or "
                "an exponential one."
            )
        exact = [[[x.get(0, FUNCTIONS.zero) for x in row] for row in m] for m in matrices]
        factors = [DomainMatrix(m, (len(m), len(m[0])), FUNCTIONS) for m in exact]
        product = reduce(lambda earlier, later: later * earlier, factors)
        # A memory may hold slopes or increments, so the unit of time changes all but the roots.
        found = at_probe([[{sp.S.Zero: r} for r in row] for row in product.to_list()])
        expected = reduce(lambda earlier, later: later @ earlier, self._cycle)
        if not np.allclose(np.poly(found), np.poly(expected), rtol=1e-8, atol=1e-8):
            raise NoStabilityFunction(
                "This method has no amplification matrix: on y′ = λy its step uses t or dt alone."
            )
        return product, period


def is_multistep(stepper: Stepper) -> bool:
    """Whether what the method remembers changes its steps, and does not just save work."""
    equation = ModelEquation.at_probe(stepper)
    shares = (0.0, _EXPLICIT_SHARE) if stepper.traits.semilinear else (0.0,)
    return not all(Recurrence(stepper, replace(equation, explicit=x)).is_one_step() for x in shares)
