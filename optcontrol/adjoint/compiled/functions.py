"""The field and the events of compiled equations as functions of tensors, for `MovingTimes`.

Each call is one operation of autograd, which runs natively in both directions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from optcontrol._core.autograd import is_batched
from optcontrol.adjoint.compiled.inputs import Inputs
from optcontrol.adjoint.moving_times import Functions
from optcontrol.backends.eager import EagerOperations
from optcontrol.backends.llvm.function import NativeFunction
from optcontrol.backends.operations import Operations
from optcontrol.graph.memory import remembered
from optcontrol.graph.nodes import concat
from optcontrol.graph.program import Program
from optcontrol.graph.reverse import pullback
from optcontrol.nonsmooth.functions import GraphScalar, slices
from optcontrol.systems.dynamics import GraphDynamics
from optcontrol.systems.layout import Layout


def native_functions(layout: Layout, inputs: Inputs) -> Functions:
    equations, given, data, _ = inputs.compiled
    ops, parameters = layout.ops, np.empty((layout.rows, equations.parameters))
    if layout.batch:
        for k, value in enumerate(given):
            parameters[:, k] = value
    else:
        parameters[0] = given
    values = inputs.values(layout.rows, ops.precise)
    columns = torch.tensor(inputs.columns, dtype=torch.long, device=values.device)
    native = cast(Operations, _NativeOperations(ops, data))
    dynamics = GraphDynamics(
        native, equations, [ops.precise(parameters).index_copy(1, columns, values)]
    )
    return dynamics, [GraphScalar(dynamics, (g,)) for g in equations.events]


class _NativeOperations:
    """As much of a back end as runs programs. A row that fails gives 0, and spoils no other."""

    def __init__(self, ops: EagerOperations, data: np.ndarray | None) -> None:
        self.ops, self.data = ops, data

    def vector(self, program: Program, y: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        rows = len(y) if y.ndim > 1 else 1
        columns = (x.reshape(rows, -1) for x in map(self.ops.precise, (*inputs, y)) if x.numel())
        values: Tensor = _Evaluate.apply(torch.cat([*columns], 1), program, self)
        return values

    def scalars(self, program: Program, y: Tensor, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.vector(program, y, inputs).split(1, 1)

    def run(self, program: Program, points: Tensor) -> Tensor:
        data = None if self.data is None else self.data.copy()  # a fault would mark it
        values = _compiled(program, points.shape[1])(points.numpy(force=True).T, data).T
        return self.ops.precise(np.where(np.isfinite(values), values, 0.0))


@remembered(64)
def _compiled(program: Program, inputs: int) -> NativeFunction:
    return NativeFunction(program, inputs, lanes=1)


@remembered(64)
def _transposed(program: Program, inputs: int) -> Program:
    every = range(inputs)
    (gradient,) = pullback(program.outputs, slices(program.outputs, inputs), every, varying=every)
    return Program([concat(gradient)])


class _Evaluate(torch.autograd.Function):
    """From (rows, inputs) to (rows, outputs)."""

    @staticmethod
    def forward(ctx: Any, points: Tensor, program: Program, native: _NativeOperations) -> Tensor:
        ctx.save_for_backward(points)
        ctx.program, ctx.native = program, native
        ctx.set_materialize_grads(False)
        return native.run(program, points)

    @staticmethod
    def backward(ctx: Any, weights: Tensor | None) -> tuple[Tensor | None, None, None]:
        if weights is None:
            return None, None, None
        (points,), program = ctx.saved_tensors, ctx.program
        transposed = _transposed(program, points.shape[1])

        def pulled_back(weights: Tensor) -> Tensor:
            both = torch.cat([points, weights.expand(len(points), -1)], 1)
            gradient: Tensor = _Evaluate.apply(both, transposed, ctx.native)
            return gradient

        if not is_batched(weights):
            return pulled_back(weights), None, None
        jacobian = torch.stack([*map(pulled_back, torch.eye(program.size).to(points))], 1)
        return (weights[..., None] * jacobian).sum(1), None, None
