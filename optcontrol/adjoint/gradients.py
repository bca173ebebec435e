"""Solving under autograd: which way the derivatives take, and those by the times."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor

from optcontrol._core.types import Span
from optcontrol.adjoint.checkpoints import run_checkpointed
from optcontrol.adjoint.failed_rows import without_failed_rows
from optcontrol.adjoint.following import run_on_torch
from optcontrol.adjoint.moving_times import MovingTimes
from optcontrol.adjoint.sensitivities import MOST_EQUATIONS, run_with_sensitivities
from optcontrol.integrate.dispatch import choose_backend, run_on, why_eager
from optcontrol.integrate.eager import EagerDriver
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.posing.symbolic import SymbolicModel
from optcontrol.integrate.run import Run, Show


def _needs_gradient(x: object) -> TypeGuard[Tensor]:
    return isinstance(x, torch.Tensor) and x.requires_grad


def run_with_gradients(problem: Problem, t_span: Span, show: Show) -> Run:
    t0, t1 = (end if _needs_gradient(end) else None for end in t_span)
    t_eval = problem.options.t_eval if _needs_gradient(problem.options.t_eval) else None
    if t0 is None and t1 is None and t_eval is None and not problem.plan.events:
        return _run(problem, show)

    def drive(problem: Problem) -> Run:
        times = MovingTimes(problem)
        if t0 is not None:
            problem = problem._replace(model=replace(problem.model, y0=times.start(t0)))  # type: ignore[type-var]
        with np.errstate(all="ignore"):
            run, dense = _run(problem, show), problem.plan.dense
            if run.slid and not dense and (t1 is not None or t_eval is not None or run.events):
                run = _run(problem._replace(plan=problem.plan._replace(dense=True)), show)
            run = times.finish(run, t1, t_eval)
            return run if dense else run._replace(pieces=None)

    return without_failed_rows(problem, drive)


def _run(problem: Problem, show: Show) -> Run:
    model, backend, options = problem.model, choose_backend(problem), problem.options
    reason = None
    if isinstance(model, SymbolicModel):
        parameters = [x for x in model.equations.parameters if _needs_gradient(model.values[x])]
        if not model.calls_python and not parameters and not model.y0.requires_grad:
            return run_on(backend, problem, show)
        if backend == "numpy":
            raise ValueError("backend='numpy' cannot give gradients; use 'llvm' or 'torch'.")
        size = model.y0.shape[-1]
        equations = size * (len(parameters) + size * model.y0.requires_grad)
        compiles = backend == "llvm" and (options.backend == "llvm" or equations <= MOST_EQUATIONS)
        if compiles and not (reason := why_eager(backend, problem)):
            return run_with_sensitivities(problem, parameters, show)

    def drive(driver: EagerDriver) -> Run:
        checkpointed = options.gradient == "checkpoint"
        run = run_checkpointed(driver, show) if checkpointed else driver.run(show)
        return run._replace(eager_reason=reason) if reason else run

    return without_failed_rows(problem, partial(run_on_torch, drive))
