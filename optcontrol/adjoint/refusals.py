"""Results that come after a jump of the field: they can be read, but not differentiated."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from optcontrol._core.types import ArrayLike
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.run import Run


def jump_in_state(t: float, where: str = "the state crosses a surface") -> str:
    return (
        f"The gradient is not available: the field jumps at t = {t:.6g}, where {where}. Smooth "
        "the jump, or make each side a system of its own: end the first with a terminal event, "
        "and solve the second on from it."
    )


def jump_in_time(t: float) -> str:
    return (
        f"The gradient is not available: the field jumps at t = {t:.6g}, and a tensor that "
        "requires grad sets the time of a jump there. Make each side a system of its own, and "
        "solve up to the jump and on from it, with that time in t_span."
    )


class Refusal(NamedTuple):
    since: float
    """The start of the step that holds the jump."""
    reason: str


def refusing(
    run: Run, problem: Problem, refusals: Mapping[int, Refusal], sources: Sequence[Tensor]
) -> Run:
    """The same run, given the refusals by row. A source may have had no part in the graph."""
    if not refusals:
        return run
    every, since = np.arange(len(run.y)), np.full(len(run.y), np.nan)
    since[list(refusals)] = [refusal.since for refusal in refusals.values()]
    direction = np.broadcast_to(np.sign(problem.settings.t1 - problem.settings.t0), since.shape)

    def guarded(states: Tensor, t: np.ndarray, rows: np.ndarray) -> Tensor:
        late = direction[rows] * (t - since[rows]) > 0

        def check(used: ArrayLike) -> None:
            for row in np.broadcast_to(rows, late.shape)[late & used]:
                raise ValueError(refusals[row].reason)

        return _Guarded.apply(check, late.ndim, states, *sources) if late.any() else states

    changes: dict[str, Any] = {"y": guarded(run.y, run.t, every)}
    if run.grid is not None and problem.times is not None:
        changes["grid"] = guarded(run.grid, problem.times[:, None], every)
    for name, columns in ("path", [0]), ("events", [1]), ("pieces", [0, 1]):  # a piece's t + dt
        if records := getattr(run, name):
            t = records.scalars[:, columns].sum(1)
            changes[name] = records._replace(vectors=guarded(records.vectors, t, records.rows))
    return run._replace(**changes)


class _Guarded(torch.autograd.Function):
    """The identity, which tells `check` where in its leading axes a derivative is asked for."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        check: Callable[[ArrayLike], None], axes: int, states: Tensor, *_: Tensor
    ) -> Tensor:
        return states.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.check, ctx.axes, ctx.sources = *inputs[:2], len(inputs) - 3

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        try:
            used: ArrayLike = (gradient != 0).flatten(ctx.axes).any(-1).tolist()
        except RuntimeError:  # a batch of gradients under vmap cannot be read
            used = True
        ctx.check(gradient.requires_grad or used)  # zeros that are differentiated stand for any
        return None, None, gradient, *[None] * ctx.sources

    @staticmethod
    def jvp(ctx: Any, *_: Tensor | None) -> None:
        ctx.check(True)
