"""Compiled gradients: solve for ∂y/∂(y0, parameters) beside y, and hand that to autograd."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from optcontrol.adjoint.compiled.inputs import Inputs, needs_gradient
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.run import Run, Show
from optcontrol.sensitivities.forward import parameter_magnitudes, run_widened, widened

MOST_EQUATIONS = 2000
"""With more sensitivities than this, compiling them costs more than any other route."""


def run_forward(problem: Problem, given: Inputs, show: Show) -> Run:
    model, compiled = problem.model, given.compiled
    layout, size, by_state = model.layout, model.y0.shape[-1], needs_gradient(model.y0)
    y0 = model.y0.reshape(-1, size)
    values = given.values(len(y0), layout.ops.array)
    inputs = torch.cat([y0, values], -1) if by_state else values
    count = inputs.shape[-1]

    columns = (None,) * (size * by_state) + given.columns
    wide = widened(problem, np.eye(count, size) * by_state, parameter_magnitudes(compiled, columns))
    run = run_widened(wide, compiled, columns, show)
    given.verify(problem, run._replace(y=run.y[:, :size]))

    def attach(states: np.ndarray, rows: np.ndarray) -> Tensor:
        parts = layout.ops.array(states).reshape(*states.shape[:-1], 1 + count, size)
        return _Sensitive.apply(inputs[rows], parts[..., 0, :], parts[..., 1:, :].nan_to_num(0))

    return run.map_states(attach, with_rows=True)._replace(gradient="forward" if count else None)


class _Sensitive(torch.autograd.Function):
    """y, with the derivatives (…, inputs, n) by inputs (…, inputs) that broadcast against it."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, y: Tensor, derivatives: Tensor) -> Tensor:
        ctx.derivatives, ctx.shape = derivatives, inputs.shape
        return y.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "The compiled back end gives first derivatives only. For create_graph=True and "
                "higher derivatives, solve with backend='torch'."
            )
        return (ctx.derivatives @ gradient[..., None])[..., 0].sum_to_size(ctx.shape), None, None
