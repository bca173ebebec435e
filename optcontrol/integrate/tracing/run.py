"""Running a problem that has Python functions on the compiled kernel, or saying why not."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from optcontrol._core.errors import TracingError
from optcontrol.graph.from_callable.lifting import explained
from optcontrol.graph.from_callable.recording import FAULT
from optcontrol.graph.from_callable.trace import tracing
from optcontrol.graph.nodes import Table
from optcontrol.integrate.events import EventFunction
from optcontrol.integrate.native.compiled import run_compiled
from optcontrol.integrate.native.identity import is_built_in
from optcontrol.integrate.posing.models import Compiled, Model
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.run import Run, Show
from optcontrol.integrate.specialized import SpecializedDriver
from optcontrol.integrate.state import TOO_MANY_STEPS
from optcontrol.integrate.tracing.calls import Calls
from optcontrol.integrate.tracing.costs import EAGER_STEPS
from optcontrol.integrate.tracing.equations import Traced, Traces, traced

_AGREEMENT = 2.0**22  # rounding units of the largest value, by which the two may differ
_NUDGE = 2.0**12  # rounding units of the time and the state


def run_traced(problem: Problem, show: Show) -> Run:
    """A compiled run's states are in float64.

    Raises:
        TracingError: Before any side effect, if the compiled code would not do as Python does.
    """
    model, method = problem.model, problem.options.method
    if not (isinstance(method, str) or is_built_in(method) or problem.options.backend == "llvm"):
        raise TracingError(f"{type(method).__name__} is a stepper of the user's own")
    written = model.compiled()
    traces, recording = tracing(lambda: _traces(model, written))
    found, data = traced(traces), recording.data()
    by_row = list(data[found.parameter_places]) if len(found.parameter_places) else []
    parameters = [*(written.parameters if written else ()), *by_row]
    check = None if problem.options.backend == "llvm" else found.costs.check
    pure = recording.first_error is None
    if check and found.costs.compiles_slowly and pure and (short := _if_short(problem)):
        return short
    try:
        run = run_compiled(problem, Compiled(found.equations, parameters, data, check), show)
    except ValueError as error:
        raise TracingError(str(error)) from error
    if data[FAULT]:
        if recording.first_error:
            raise TracingError(explained(recording.first_error))
        raise TracingError("Python's own arithmetic or a table's range would raise on the way")
    with np.errstate(all="ignore"):
        _compare_ends(problem, run, found, data, by_row)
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


def _traces(model: Model, written: Compiled | None) -> Traces:
    size = model.y0.shape[-1]
    calls, python = Calls(model.layout, size), model.python_functions()
    rates = calls.rates(python.field, python.params) if python.field else ()
    feedback = tuple((index, calls.scalar(law)) for index, law in python.feedback)
    events = tuple(event and calls.scalar(event) for event in python.events)
    jacobian = None
    if python.jacobian:
        rows, columns, (entries,) = calls.jacobian(python.jacobian, python.params)
        jacobian = Table(rows), Table(columns), entries
    symbolic = written and written.equations
    return Traces(model.layout.rows, size, tuple(rates), feedback, events, jacobian, symbolic)


def _compare_ends(
    problem: Problem, run: Run, found: Traced, data: np.ndarray, by_row: list[np.ndarray]
) -> None:
    """Hold the compiled functions against one plain call at the start and one at the end."""
    model = problem.model
    ops, rows, size = model.layout.ops, len(run.y), run.y.shape[1]
    points = np.empty((2, rows, 1 + size + len(by_row)))
    points[0, :, 0], points[1, :, 0] = problem.settings.t0, run.t
    points[0, :, 1 : 1 + size], points[1, :, 1 : 1 + size] = model.y0, run.y
    for k, column in enumerate(by_row, 1 + size):
        points[..., k] = column
    compiled = found.probe(points.reshape(2 * rows, -1).T, data).T
    if data[FAULT]:
        raise TracingError("it would raise, or cannot be traced, at the end of the solution")
    call = partial(_plain_values, model, model.python_values(), compiled.shape)
    expected = call(points)
    error, sizes = abs(compiled - expected).ravel(), abs(expected).ravel()
    if error[error.argmax()] <= _AGREEMENT * ops.epsilon * sizes[sizes.argmax()] < np.inf:
        return
    error = error.reshape(expected.shape)
    # A sum may cancel, or the end lie on a switch. Then the function itself varies as much nearby.
    allowed = _AGREEMENT * ops.epsilon * np.nan_to_num(abs(expected), posinf=0).max()
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (3, *points.shape))
    signs[0] = 1.0
    for nudge in _NUDGE * ops.epsilon * np.concatenate([signs, -signs]):
        nearby = points + nudge * np.where(points, points, 1.0)
        nearby[..., 0] = nearby[..., 0].clip(*np.sort(points[..., 0], axis=0))
        data[FAULT] = 0.0
        found.probe(nearby.reshape(2 * rows, -1).T, data)
        if not data[FAULT]:  # else a plain call might raise there, or have a side effect
            allowed = np.fmax(allowed, 2 * abs(call(nearby) - expected))
    alike = (
        (error <= allowed)
        | (compiled == expected)
        | ~(np.isfinite(compiled) | np.isfinite(expected))
    )
    if not alike.all():
        raise TracingError("its compiled form gave other values than a plain call")


def _plain_values(
    model: Model, functions: Sequence[EventFunction], shape: tuple[int, ...], points: np.ndarray
) -> np.ndarray:
    """From (2, rows, inputs) to the functions' values side by side, with the rows end to end."""
    layout, size, results = model.layout, model.y0.shape[-1], np.empty(shape)
    for k in (0, 1):
        point, column = points[k] if layout.batch else points[k, 0], 0
        t, y = (
            point[:, :1] if layout.batch else point.item(0),
            layout.ops.array(point[..., 1 : 1 + size]),
        )
        for function in functions:
            try:
                value = np.asarray(function(t, y, ()))
            except Exception as error:
                raise TracingError(f"it raises {error!r}") from error
            width = value.shape[-1] if value.ndim else 1
            results[k * layout.rows : (k + 1) * layout.rows, column : column + width] = value
            column += width
    return results
