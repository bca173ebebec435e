"""Running a stepper, under autograd if that is recording. Importing this does not load torch."""

from __future__ import annotations

import numpy as np

from optcontrol._core.types import Span
from optcontrol.integrate.dispatch import choose_backend, run_on
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.run import Run, Show


def _is_traced(problem: Problem) -> bool:
    """Whether a model on tensors has Python functions that are to be traced on numpy arrays."""
    model, options = problem.model, problem.options
    asked = options.gradient in ("adjoint", "forward") and options.backend in ("auto", "llvm")
    return model.on_numpy or (asked and model.layout.ops.xp is not np and model.calls_python)


def run_stepper(problem: Problem, t_span: Span, show: Show) -> Run:
    """`t_span` is as the user gave it, with any gradient that it needs."""
    if (traced := _is_traced(problem)) or problem.model.layout.ops.recording:
        from optcontrol.adjoint.gradients import run_with_gradients

        return run_with_gradients(problem, t_span, show, traced)
    backend = choose_backend(problem)
    if backend == "torch" and problem.model.calls_python and problem.plan.locates:
        from optcontrol.adjoint.on_torch import run_on_torch

        return run_on_torch(lambda driver: driver.run(show), problem)
    return run_on(backend, problem, show)
