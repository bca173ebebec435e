"""A numpy function as native code, which takes all the points of a mesh in one call."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from optcontrol._core.errors import TracingError
from optcontrol.backends.llvm.function import NativeFunction
from optcontrol.bvp.problem import Jacobians, Rates, diagonal_blocks
from optcontrol.graph.from_callable.recording import FAULT
from optcontrol.graph.from_callable.trace import tracing
from optcontrol.graph.memory import remembered
from optcontrol.graph.nodes import Node, TooLargeError
from optcontrol.graph.program import Program
from optcontrol.integrate.posing.models import CallableModel
from optcontrol.integrate.tracing.calls import Calls
from optcontrol.systems.equations import Equations

_AGREEMENT = 1e-9  # with the plain calls, relative to the largest rate


@dataclass(frozen=True, eq=False)
class TracedField:
    """Wherever Python would raise, or a value is not finite, the plain calls are made instead."""

    equations: Equations
    data: np.ndarray
    plain_rates: Rates
    plain_jacobians: Jacobians

    @classmethod
    def of(cls, model: CallableModel, rates: Rates, jacobians: Jacobians) -> TracedField | None:
        """None if the model's function cannot be traced."""
        try:
            python = model.python_functions()
            if model.layout.ops.xp is not np or (field := python.field) is None:
                return None
            size = model.y0.shape[-1]
            nodes, recording = tracing(
                lambda: Calls(model.layout, size).rates(field, python.params)
            )
        except TracingError:
            return None
        return cls(_equations(tuple(nodes)), recording.data(), rates, jacobians)

    def rates(self, t: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Three of the points are checked against the function itself."""
        if (found := self._run(self.equations.rate, t, y)) is not None:
            some = [0, len(t) // 2, -1]
            expected = self.plain_rates(t[some], y[some])
            if abs(found[some] - expected).max() <= _AGREEMENT * abs(expected).max():
                return found
        return self.plain_rates(t, y)

    def jacobians(self, t: np.ndarray, y: np.ndarray) -> sparse.coo_array:
        if self._derivable:
            program, pattern = self.equations.jacobian
            if (entries := self._run(program, t, y)) is not None:
                return diagonal_blocks(entries, pattern, y.shape[1])
        return self.plain_jacobians(t, y)

    @cached_property
    def _derivable(self) -> bool:
        try:
            return bool(self.equations.jacobian)
        except TooLargeError:
            return False

    def _run(self, program: Program, t: np.ndarray, y: np.ndarray) -> np.ndarray | None:
        self.data[FAULT] = 0.0
        values = _compiled(program, 1 + y.shape[1])(np.vstack([t, y.T]), self.data).T
        return values if np.isfinite(values).all() and not self.data[FAULT] else None


@remembered(64)
def _equations(rates: tuple[Node, ...]) -> Equations:
    return Equations(rates)


@remembered(64)
def _compiled(program: Program, inputs: int) -> NativeFunction:
    return NativeFunction(program, inputs, lanes=1)
