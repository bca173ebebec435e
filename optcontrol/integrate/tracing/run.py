"""Running a problem that has Python functions on the compiled kernel, or saying why not."""

from __future__ import annotations

import math

import numpy as np

from optcontrol._core.errors import TracingError
from optcontrol._core.types import Floats
from optcontrol.graph.from_callable.lifting import explained
from optcontrol.graph.from_callable.recording import FAULT
from optcontrol.graph.from_callable.trace import tracing
from optcontrol.graph.nodes import Table
from optcontrol.integrate.native.compiled import run_compiled
from optcontrol.integrate.native.randomness import why_not_repeatable
from optcontrol.integrate.posing.models import Compiled, Model, PythonFunctions, Variable
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.posing.variables import Variables
from optcontrol.integrate.run import Run, Show
from optcontrol.integrate.specialized import SpecializedDriver
from optcontrol.integrate.state import TOO_MANY_STEPS
from optcontrol.integrate.tracing.calls import Calls, Varied
from optcontrol.integrate.tracing.comparison import compare_ends
from optcontrol.integrate.tracing.costs import EAGER_STEPS
from optcontrol.integrate.tracing.equations import Traces, traced
from optcontrol.steppers.registry import get_stepper, is_built_in


class Trace:
    """A problem's Python functions as equations. Any `variables` become parameters of those.

    Raises:
        TracingError: Before any side effect, if the compiled code would not do as Python does.
    """

    def __init__(self, problem: Problem, variables: Variables | None = None) -> None:
        model, method = problem.model, problem.options.method
        if not (
            isinstance(method, str) or is_built_in(method) or problem.options.backend == "llvm"
        ):
            raise TracingError(f"{type(method).__name__} is a stepper of the user's own")
        self.symbolic = written = model.compiled()
        python = model.python_functions()
        values: list[Floats] = []
        self.places: dict[Variable, int] = {}
        """The index of each variable among the parameters."""
        for name, (shape, by_row) in variables.keywords.items() if variables else ():
            assert variables is not None
            varied = Varied(python.params[name], len(values), by_row)
            python = python._replace(params={**python.params, name: varied})
            for variable in (Variable(name, k) for k in range(math.prod(shape))):
                self.places[variable] = len(values)
                values.append(variables.values(model, variable))
        traces, self._recording = tracing(lambda: _traces(model, python, written, len(values)))
        semilinear = method != "auto" and get_stepper(method).traits.semilinear  # never eager
        if traces.feedback and semilinear:
            raise TracingError("a semilinear method keeps a Python Feedback out of its linear part")
        self._found, self._data = found, data = traced(traces), self._recording.data()
        if reason := why_not_repeatable(problem, found.equations):
            raise TracingError(reason)
        self._own = [
            *values,
            *(data[found.parameter_places] if len(found.parameter_places) else ()),
        ]
        parameters = [*(written.parameters if written else ()), *self._own]
        check = None if problem.options.backend == "llvm" or semilinear else found.costs.check
        self.compiled = Compiled(found.equations, parameters, data, check)

    @property
    def whole(self) -> bool:
        """Whether every path through the functions could be followed."""
        return self._recording.first_error is None

    @property
    def compiles_slowly(self) -> bool:
        return self._found.costs.compiles_slowly

    def verify(self, problem: Problem, run: Run) -> None:
        """Raise `TracingError` unless Python would have done as the compiled run did."""
        if self._data[FAULT]:
            if self._recording.first_error:
                raise TracingError(explained(self._recording.first_error))
            raise TracingError(
                "on the way it would raise, as Python's arithmetic does, or change y"
            )
        with np.errstate(all="ignore"):
            compare_ends(problem, run, self._found, self._data, self._own)


def run_traced(problem: Problem, show: Show) -> Run:
    """A compiled run's states are in float64.

    Raises:
        TracingError: Before any side effect, if the compiled code would not do as Python does.
    """
    trace = Trace(problem)
    may_wait = trace.compiled.check and trace.compiles_slowly and trace.whole
    if may_wait and (short := _if_short(problem)):
        return short
    try:
        run = run_compiled(problem, trace.compiled, show)
    except ValueError as error:
        raise TracingError(str(error)) from error
    trace.verify(problem, run)
    return run


def _if_short(problem: Problem) -> Run | None:
    """The eager run, if that is over before compiling would be."""
    if problem.model.layout.batch:
        return None
    settings = problem.settings._replace(max_steps=min(problem.settings.max_steps, EAGER_STEPS))
    run = SpecializedDriver(problem._replace(settings=settings)).run(None)
    if TOO_MANY_STEPS in run.status and problem.settings.max_steps > EAGER_STEPS:
        return None
    return run._replace(eager_reason="it is too long to compile for so few steps")


def _traces(
    model: Model, python: PythonFunctions, written: Compiled | None, variables: int
) -> Traces:
    size = model.y0.shape[-1]
    calls = Calls(model.layout, size)
    rates = calls.rates(python.field, python.params) if python.field else ()
    feedback = tuple((index, calls.scalar(law)) for index, law in python.feedback)
    events = tuple(event and calls.scalar(event) for event in python.events)
    resets = tuple(tuple(calls.rates(reset, {})) if reset else () for reset in python.resets)
    jacobian = None
    if python.jacobian:
        rows, columns, (entries,) = calls.jacobian(python.jacobian, python.params)
        jacobian = Table(rows), Table(columns), entries
    symbolic = written and written.equations
    return Traces(
        model.layout.rows,
        size,
        tuple(rates),
        feedback,
        events,
        resets,
        jacobian,
        symbolic,
        variables,
        model.mass_matrix,
    )
