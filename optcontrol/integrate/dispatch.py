"""Choosing the back end for a problem, and running it there. Only compiling loads LLVM."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from optcontrol._core.arrays import to_host
from optcontrol._core.errors import TracingError
from optcontrol._core.types import Span
from optcontrol.integrate.eager import EagerDriver
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.run import Run, Show
from optcontrol.integrate.specialized import SpecializedDriver
from optcontrol.integrate.state import STEP_FAILED
from optcontrol.systems.layout import FLOAT64, operations_for

Drive = Callable[[Problem, Span, Show], Run]
"""Runs a problem, given its span as the user wrote it and a way to show progress."""


def choose_backend(problem: Problem) -> str:
    """For Python functions, "llvm" means that they are to be traced."""
    model, backend = problem.model, problem.options.backend
    ops = model.layout.ops
    own = ops.xp.__name__
    if model.calls_python:
        if backend in ("auto", "llvm") and ops.xp is np:
            return "llvm"
        if backend not in ("auto", own):
            raise ValueError(
                f"A Python callable runs on the arrays that it is given, here {own}'s, and not on "
                f"backend={backend!r}. Only a function of numpy arrays can be compiled."
            )
        return own
    if backend == "auto":
        on_host = ops.xp is np or model.y0.device.type == "cpu"
        return "llvm" if on_host or not ops.has_float64 else own
    return backend


def why_eager(backend: str, problem: Problem) -> str | None:
    """Why a symbolic system that would be compiled is not, if its stepper stands in the way."""
    model = problem.model
    if backend != "llvm" or model.calls_python or isinstance(problem.options.method, str):
        return None
    from optcontrol.integrate.native.randomness import why_not_repeatable

    compiled = model.compiled()
    assert compiled is not None
    reason = why_not_repeatable(problem, compiled.equations)
    if reason and problem.options.backend == "llvm":
        raise TracingError(f"backend='llvm' cannot run this method: {reason}.")
    return reason


def run_on(backend: str, problem: Problem, show: Show) -> Run:
    """Run without recording gradients, moving the problem to the back end and back."""
    model = problem.model
    ops = model.layout.ops
    if backend == ops.xp.__name__:
        return SpecializedDriver(problem).run(show)
    if reason := why_eager(backend, problem):
        return EagerDriver(problem).run(show)._replace(eager_reason=reason)
    if backend != "llvm":
        import torch

        y0 = torch.from_numpy(model.y0.copy()) if backend == "torch" else ops.to_numpy(model.y0)
        run = EagerDriver(problem._replace(model=model.on(operations_for([y0])))).run(show)
    elif model.calls_python:
        traced = _traced_or_reason(problem, show)
        if isinstance(traced, str):
            return SpecializedDriver(problem).run(show)._replace(eager_reason=traced)
        run = traced
    else:
        compiled = model.compiled()
        assert compiled is not None
        from optcontrol.integrate.native.compiled import run_compiled

        precise = problem if ops is FLOAT64 else problem._replace(model=model.on(FLOAT64))
        run = run_compiled(precise, compiled, show)
    if ops is FLOAT64 and backend == "llvm":
        return run
    with np.errstate(over="ignore"):
        run = run.map_states(ops.array)
    overflowed = (run.status >= 0) & ~np.isfinite(to_host(run.y)).all(-1)
    return run._replace(status=np.where(overflowed, STEP_FAILED, run.status))


def _traced_or_reason(problem: Problem, show: Show) -> Run | str:
    from optcontrol.integrate.tracing.run import run_traced

    try:
        return run_traced(problem, show)
    except TracingError as error:
        if problem.options.backend == "llvm":
            raise
        return str(error)
