"""Compiled gradients: solve for ∂y/∂(y0, parameters) beside y, and hand that to autograd."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import sympy as sp
import torch
from torch import Tensor

from optcontrol._core.arrays import to_host
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.posing.symbolic import SymbolicModel
from optcontrol.integrate.run import Run, Show
from optcontrol.systems.layout import FLOAT64

MOST_EQUATIONS = 2000
"""With more sensitivities than this, backpropagation is cheaper than compiling them."""


def run_with_sensitivities(problem: Problem, parameters: Sequence[sp.Symbol], show: Show) -> Run:
    """The sensitivities are states like any other, so the error control covers them."""
    model = problem.model
    assert isinstance(model, SymbolicModel)
    layout, size, by_state = model.layout, model.y0.shape[-1], model.y0.requires_grad
    y0 = model.y0.reshape(-1, size)
    columns = [model.column(symbol).reshape(-1, 1).expand(len(y0), 1) for symbol in parameters]
    inputs = torch.cat([y0, *columns] if by_state else columns, -1)
    count = inputs.shape[-1]

    seeds = np.eye(count, size) * by_state
    start = np.hstack([to_host(y0), np.broadcast_to(seeds.ravel(), (len(y0), seeds.size))])
    widened = replace(
        model,
        layout=replace(layout, ops=FLOAT64, shapes=(start.shape[-1:],)),
        y0=start,
    )
    # A derivative by a large parameter is small, and so must its tolerance be.
    magnitudes = np.ones(1 + count)
    values = to_host(inputs[:, size * by_state :])
    magnitudes[1 + size * by_state :] = np.nanmax(abs(values), 0, initial=1)
    atol = np.broadcast_to(problem.settings.atol, size) / magnitudes[:, None]
    settings = problem.settings._replace(atol=np.maximum(atol.ravel(), FLOAT64.tiny))
    if settings.rtols is not None:
        settings = settings._replace(rtols=np.tile(settings.rtols, 1 + count))
    compiled, place = model.compiled(), {x: k for k, x in enumerate(model.equations.parameters)}
    equations = compiled.equations.with_tangents(
        (None,) * (size * by_state) + tuple(map(place.__getitem__, parameters))
    )
    problem = problem._replace(model=widened, settings=settings)
    from optcontrol.integrate.native.compiled import run_compiled

    run = run_compiled(problem, compiled._replace(equations=equations), show)

    def attach(states: np.ndarray, rows: np.ndarray) -> Tensor:
        parts = layout.ops.array(states).reshape(*states.shape[:-1], 1 + count, size)
        return _Sensitive.apply(inputs[rows], parts[..., 0, :], parts[..., 1:, :].nan_to_num(0))

    return run.map_states(attach, with_rows=True)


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
