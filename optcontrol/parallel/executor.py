"""Solving the chunks of a batch on a `concurrent.futures.Executor`."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import Executor, Future, as_completed
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from optcontrol._core.arrays import to_host
from optcontrol._core.cores import available_cores
from optcontrol._core.types import Span
from optcontrol.integrate.dispatch import Drive, choose_backend
from optcontrol.integrate.native.compiled import default_lanes
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.posing.symbolic import SymbolicModel
from optcontrol.integrate.run import Run, Show
from optcontrol.parallel.chunks import split
from optcontrol.parallel.independence import Independence

_COMPILED_CHUNKS = 64


def run_on_executor(drive: Drive, problem: Problem, t_span: Span, show: Show) -> Run:
    """The problem has been posed as a whole, so each row gets the steps that it would get here."""
    model, options, executor = problem.model, problem.options, problem.options.executor
    if not isinstance(executor, Executor):
        raise TypeError(
            f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}. "
            "For a Dask client, pass client.get_executor()."
        )
    ops = model.layout.ops
    if ops.recording:
        given = model.values.values() if isinstance(model, SymbolicModel) else ()
        _refuse_gradient([model.y0, *t_span, options.t_eval, *given])
    chunks = _chunks(problem)
    doubtful = len(chunks) > 1 and model.calls_python
    independence = Independence(problem, _chunks) if doubtful else None
    reached = np.full(model.layout.rows, problem.settings.t0)
    futures: dict[Future[Run], slice] = {}
    try:
        for rows, chunk in chunks:
            futures[executor.submit(_Task(drive, chunk, ops.recording))] = rows
        for future in as_completed(futures):
            reached[futures[future]] = future.result().t
            if show:
                show(reached)
    finally:
        for future in futures:
            future.cancel()
    run = Run.join([future.result() for future in futures], ops.xp)
    if independence:
        independence.check(run)
    return run


def _chunks(problem: Problem) -> list[tuple[slice, Problem]]:
    """Many chunks balance the load, but each one that is not compiled pays for Python's steps.

    Compiled rows keep their SIMD width and their neighbours, and so their rounding.
    """
    model, options = problem.model, problem.options
    count, lanes = max(2, available_cores()), options.lanes
    external = isinstance(options.method, str) and ":" in options.method
    if not external and choose_backend(problem) == "llvm":
        count = count if model.calls_python else max(count, _COMPILED_CHUNKS)
        lanes = lanes or default_lanes(model.layout.rows, model.y0.shape[-1])
    group = 1 if model.calls_python else lanes or 1
    own = options._replace(executor=None, threads=options.threads or 1, lanes=lanes)
    return list(split(problem._replace(options=own), options.chunks or count, group))


@dataclass(frozen=True, eq=False)
class _Task:
    """One callable with no arguments, since Dask looks for tasks of its own inside tuples."""

    drive: Drive
    problem: Problem
    recording: bool
    """Whether the caller has autograd on, which a worker does not inherit."""

    def __call__(self) -> Run:
        ops, settings = self.problem.model.layout.ops, self.problem.settings
        with nullcontext() if ops.xp is np else ops.xp.set_grad_enabled(self.recording):
            run = self.drive(self.problem, (settings.t0, settings.t1), None)
        if self.recording:
            _refuse_gradient([run.t, run.y, run.grid, run.event_times])
        return run._replace(t=to_host(run.t), event_times=None)


def _refuse_gradient(values: Iterable[object]) -> None:
    if any(getattr(value, "requires_grad", False) for value in values):
        raise ValueError(
            "Gradients do not pass through an executor, but an input, the field or an event "
            "requires one. Leave executor= out, or solve under torch.no_grad()."
        )
