"""Keeping the rows that cannot even start out of the others' gradients.

Every row is evaluated at every step, and a zero gradient times such a row's NaN would be NaN in
whatever the rows share. So a finite row takes its place, over a span of no length.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from optcontrol._core.types import Array
from optcontrol.adjoint.moving_times import MovingTimes
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.posing.symbolic import SymbolicModel
from optcontrol.integrate.run import Run
from optcontrol.integrate.state import NOT_FINITE_AT_START


def without_failed_rows(problem: Problem, drive: Callable[[Problem], Run]) -> Run:
    """Run `drive` with each row that is not finite at the start replaced, then mark it failed."""
    model, settings = problem.model, problem.settings
    if problem.options.on_failure == "raise" or model.layout.rows < 2:
        return drive(problem)
    ops = model.layout.ops
    with torch.no_grad():
        finite = ops.finite(model.y0) & ops.finite(MovingTimes(problem).slope_at_start())
    sound = ops.array(finite, torch.bool)
    kept = ops.to_numpy(sound).ravel()
    if kept.all() or not kept.any():
        return drive(problem)
    run = drive(_replaced(problem, kept))

    t0, y0 = np.broadcast_to(settings.t0, kept.shape), model.y0.detach()
    t = torch.where(sound[:, 0], ops.precise(run.t), ops.precise(t0))
    grid = run.grid
    if grid is not None and problem.times is not None:
        at_start = ops.array(problem.times[:, None, None] == t0[:, None], torch.bool)
        grid = torch.where(sound, grid, torch.where(at_start, y0, torch.nan))
    status = np.where(kept, run.status, NOT_FINITE_AT_START)
    return run._replace(t=t, y=torch.where(sound, run.y, y0), grid=grid, status=status)


def _replaced(problem: Problem, kept: np.ndarray) -> Problem:
    """The rows that are not kept take the start and the parameters of the first that is."""
    model, settings, layout = problem.model, problem.settings, problem.model.layout
    source = np.where(kept, np.arange(len(kept)), kept.argmax())

    def by_source(value: float | Array) -> float | Array:
        if not getattr(value, "ndim", 0):
            return value
        return layout.ops.precise(value).expand(layout.batch).ravel()[source].reshape(layout.batch)

    changes = {"y0": model.y0[source]}
    if isinstance(model, SymbolicModel):
        changes["values"] = {symbol: by_source(value) for symbol, value in model.values.items()}
    t0 = np.broadcast_to(settings.t0, kept.shape)[source]
    settings = settings._replace(t0=t0, t1=np.where(kept, settings.t1, t0))
    return problem._replace(model=replace(model, **changes), settings=settings)  # type: ignore[type-var]
