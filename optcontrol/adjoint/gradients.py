"""Solving under autograd: which way the derivatives take, and those by the times."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from optcontrol._core.autograd import in_reverse_mode
from optcontrol._core.errors import TracingError
from optcontrol._core.types import Span
from optcontrol.adjoint.checkpoints import run_checkpointed
from optcontrol.adjoint.compiled.costs import Work, adjoint_is_cheaper
from optcontrol.adjoint.compiled.inputs import Inputs, moving_arrays, needs_gradient, on_host
from optcontrol.adjoint.event_times import with_moving_events
from optcontrol.adjoint.failed_rows import without_failed_rows
from optcontrol.adjoint.forward import MOST_EQUATIONS, run_forward
from optcontrol.adjoint.moving_times import Functions, MovingTimes
from optcontrol.adjoint.on_torch import run_on_torch
from optcontrol.integrate.dispatch import choose_backend, run_on, why_eager
from optcontrol.integrate.eager import EagerDriver
from optcontrol.integrate.output.dense import DenseOutput
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.posing.symbolic import SymbolicModel
from optcontrol.integrate.run import Run, Show

_TYPICAL_STEPS = 100.0  # of a row, as far as can be told before it is solved


def run_with_gradients(problem: Problem, t_span: Span, show: Show, traced: bool) -> Run:
    """The model's Python functions, if it has any, are `traced` or else run on tensors."""
    given = *t_span, problem.options.t_eval
    times = _Times(*(x if needs_gradient(x) else None for x in given))
    by_state = needs_gradient(problem.model.y0) or times.t0 is not None
    if not traced:
        return _run_untraced(problem, times, by_state, show)
    try:
        return _run_compiled(problem, Inputs.of(problem), times, by_state, show)
    except TracingError as error:
        if problem.model.on_numpy or problem.options.backend == "llvm":
            raise TracingError(
                "A function of numpy arrays has gradients only if it can be compiled, and this one "
                f"cannot: {error}. Or write it in torch, and give y0 as a tensor."
            ) from None
        return _run_on_torch(problem, times, show)._replace(eager_reason=str(error))


class _Times(NamedTuple):
    """The ends of the span and the output times, where they need a gradient."""

    t0: Tensor | None
    t1: Tensor | None
    t_eval: Tensor | None

    def move(self, problem: Problem) -> bool:
        """Whether any time does. That of an event moves with whatever it depends on."""
        return bool(problem.plan.events) or any(x is not None for x in self)

    def run(
        self,
        solve: Callable[[Problem], Run],
        functions: Callable[[], Functions],
        problem: Problem,
    ) -> Run:
        if not self.move(problem):
            return solve(problem)
        times, t1, t_eval = MovingTimes(problem, functions()), self.t1, self.t_eval
        if self.t0 is not None:
            problem = problem._replace(model=replace(problem.model, y0=times.start(self.t0)))  # type: ignore[type-var]
        with np.errstate(all="ignore"):
            run, dense = solve(problem), problem.plan.dense
            unlike_field = run.slid or problem.model.mass_matrix
            if unlike_field and not dense and (t1 is not None or t_eval is not None or run.events):
                run = solve(problem._replace(plan=problem.plan._replace(dense=True)))
            run = times.finish(run, t1, t_eval)
            run = with_moving_events(times, run) if run.events else run
            return run if dense else run._replace(pieces=None)

    def run_on_tensors(self, solve: Callable[[Problem], Run], problem: Problem) -> Run:
        """With the model's own functions, which evaluate every row on torch."""
        return without_failed_rows(problem, lambda x: self.run(solve, x.model.eager, x))


def _run_untraced(problem: Problem, times: _Times, by_state: bool, show: Show) -> Run:
    model, backend, options = problem.model, choose_backend(problem), problem.options
    if not isinstance(model, SymbolicModel):
        return _run_on_torch(problem, times, show)
    arrays = moving_arrays(model.values)
    if not (model.calls_python or arrays or by_state):
        plain = partial(run_on, backend, show=show)
        return times.run_on_tensors(plain, problem) if times.move(problem) else plain(problem)
    if backend == "numpy":
        raise ValueError("backend='numpy' cannot give gradients; use 'llvm' or 'torch'.")
    asked = options.gradient in ("adjoint", "forward") and options.backend == "auto"
    reason = None
    if (backend == "llvm" or asked) and not (reason := why_eager("llvm", problem)):
        count = sum(len(x.symbols) for x in arrays)
        few = not _too_many_for_forward(model.y0.shape[-1], count, by_state)
        tensors = model.y0, *(x.values for x in arrays)
        adjoint = _may_choose_adjoint(problem) and all(map(in_reverse_mode, tensors))
        if asked or few or adjoint or model.mass_matrix or options.backend == "llvm":
            return _run_compiled(problem, Inputs.of(problem), times, by_state, show)
    return _run_on_torch(problem, times, show)._replace(eager_reason=reason)


def _may_choose_adjoint(problem: Problem, exact: bool = True) -> bool:
    """Fixed steps are a map, whose `exact` derivative the adjoint of the equations is not."""
    if problem.model.mass_matrix:
        if problem.options.gradient == "adjoint":
            raise ValueError("The adjoint takes no mass matrix or DAE. Use gradient='forward'.")
        return False
    return problem.options.gradient == "auto" and (problem.plan.adaptive or not exact)


def _takes_adjoint(
    problem: Problem, inputs: Inputs, by_state: bool, steps: float, stiff: bool
) -> bool:
    """For a solve of so many steps in all its rows."""
    equations, count = inputs.compiled.equations, len(inputs.columns)
    if not (count or by_state):
        return False
    many = _too_many_for_forward(equations.size, count, by_state)
    if not _may_choose_adjoint(problem, exact=not (many and inputs.trace)):
        return problem.options.gradient == "adjoint"
    by_row = 1 if problem.times is None else len(problem.times)
    outputs = steps if problem.plan.keep_steps else problem.model.layout.rows * by_row
    return many or adjoint_is_cheaper(equations, count, by_state, Work(steps, outputs, stiff))


def _too_many_for_forward(size: int, parameters: int, by_state: bool) -> bool:
    return size * (parameters + size * by_state) > MOST_EQUATIONS


def _run_on_torch(problem: Problem, times: _Times, show: Show) -> Run:
    def drive(driver: EagerDriver) -> Run:
        bounded = problem.options.gradient in ("checkpoint", "adjoint")
        recording = problem.model.layout.ops.recording
        if bounded and recording:
            return run_checkpointed(driver, show)._replace(gradient="checkpoint")
        run = driver.run(show)
        return run._replace(gradient="backpropagation") if run.y.requires_grad else run

    return times.run_on_tensors(partial(run_on_torch, drive), problem)


def _run_compiled(
    problem: Problem, inputs: Inputs, times: _Times, by_state: bool, show: Show
) -> Run:
    """By the adjoint or by forward sensitivities, as asked or as is cheaper.

    Where the adjoint is likely to be, its forward solve is run, and shows the work to decide on.
    """
    from optcontrol.adjoint.compiled.autograd import with_adjoint
    from optcontrol.adjoint.compiled.backward import run_taped
    from optcontrol.adjoint.compiled.functions import native_functions

    takes_adjoint = partial(_takes_adjoint, problem, inputs, by_state)
    likely = takes_adjoint(problem.model.layout.rows * _TYPICAL_STEPS, False)

    def solve(problem: Problem) -> Run:
        if likely:
            host = on_host(problem)
            run = run_taped(host, inputs.compiled, show)
            if takes_adjoint(run.steps.sum(), any(x.implicit for x in run.tape)):
                inputs.verify(problem, run)
                again = None if inputs.trace else partial(_backpropagated, problem, inputs.columns)
                return with_adjoint(problem, host, inputs, run, again)
        return run_forward(problem, inputs, show)

    if likely or inputs.trace:
        return times.run(solve, partial(native_functions, problem.model.layout, inputs), problem)
    if not times.move(problem):
        return solve(problem)
    return times.run_on_tensors(lambda x: run_forward(x, Inputs.of(x), show), problem)


def _backpropagated(
    problem: Problem, columns: tuple[int, ...], y0: Tensor, parts: list[Tensor]
) -> tuple[Run, DenseOutput]:
    """A symbolic problem on torch, with this start and these values of some of its parameters."""
    model = problem.model
    assert isinstance(model, SymbolicModel)
    symbols, batch = model.equations.parameters, model.layout.batch
    values = (x.reshape(batch) if x.ndim else x for part in parts for x in part.unbind(-1))
    new = {symbols[k]: x for k, x in zip(columns, values, strict=True)}
    problem = problem._replace(
        model=replace(model, y0=y0, values={**model.values, **new}),
        plan=problem.plan._replace(dense=True),
    )
    run = without_failed_rows(problem, partial(run_on_torch, lambda driver: driver.run(None)))
    start = y0.reshape(run.y.shape), problem.settings.t0
    return run, DenseOutput.of(model.layout, run.pieces, *start, np.asarray(run.t), jumps=False)
