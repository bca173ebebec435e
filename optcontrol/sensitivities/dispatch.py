"""Running a solve that asks for sensitivities: compiled if that can be, and else by differences."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from optcontrol._core.errors import TracingError
from optcontrol._core.types import Span
from optcontrol.graph.nodes import TooLargeError
from optcontrol.integrate.dispatch import Drive, choose_backend, why_eager
from optcontrol.integrate.output.solution import outputs
from optcontrol.integrate.posing.models import Compiled
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.posing.variables import Variables
from optcontrol.integrate.run import Run, Show
from optcontrol.integrate.tracing.run import Trace
from optcontrol.sensitivities.differences import run_with_differences
from optcontrol.sensitivities.forward import Columns, parameter_magnitudes, run_widened, widened

if TYPE_CHECKING:
    from optcontrol.integrate.posing.symbolic import SymbolicModel


def run_with_sensitivities(drive: Drive, problem: Problem, t_span: Span, show: Show) -> Run:
    """`drive` runs a problem that asks for none."""
    variables, reason = problem.variables, None
    assert variables is not None
    problem = problem._replace(variables=None)
    if may_compile(problem):
        try:
            return _run_compiled(problem, variables, show)
        except (TracingError, TooLargeError) as error:
            if problem.options.backend == "llvm":
                raise
            reason = str(error)
    run = run_with_differences(lambda posed: drive(posed, t_span, None), problem, variables)
    return run._replace(eager_reason=run.eager_reason or reason)


def may_compile(problem: Problem) -> bool:
    """Whether the options allow it. A Python function may still refuse to be traced."""
    method = problem.options.method
    if isinstance(method, str) and ":" in method:
        return False
    return choose_backend(problem) == "llvm" and not why_eager("llvm", problem)


def compiled_with(problem: Problem, variables: Variables) -> tuple[Compiled, Columns, Trace | None]:
    """The equations with the variables among their parameters, and the place of each.

    Raises:
        TracingError: If a Python function cannot be compiled.
    """
    model = problem.model
    trace = Trace(problem, variables) if model.calls_python else None
    compiled = trace.compiled if trace else model.compiled()
    assert compiled is not None
    if trace and not trace.symbolic:
        return compiled, tuple(map(trace.places.get, variables.items)), trace
    place = {x: k for k, x in enumerate(cast("SymbolicModel", model).equations.parameters)}
    return compiled, tuple(place.get(x.parameter) for x in variables.items), trace


def _run_compiled(problem: Problem, variables: Variables, show: Show) -> Run:
    model, size = problem.model, problem.model.y0.shape[-1]
    compiled, columns, trace = compiled_with(problem, variables)
    seeds = variables.seeds(model, problem.settings.t0)
    wide = widened(problem, seeds, parameter_magnitudes(compiled, columns))
    run = run_widened(wide, compiled, columns, show)
    _, states = outputs(wide, run)
    run = run.map_states(lambda x: x[..., :size].copy())
    if trace:
        trace.verify(problem, run)
    derivatives = states[..., size:].reshape(len(states), model.layout.rows, len(columns), size)
    array = model.layout.ops.array
    return run.map_states(array)._replace(sensitivities=array(derivatives))
