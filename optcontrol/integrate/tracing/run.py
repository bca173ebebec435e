"""Running a problem that has Python functions on the compiled kernel, or saying why not."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from optcontrol._core.errors import TracingError
from optcontrol.graph.from_callable.lifting import explained
from optcontrol.graph.from_callable.recording import FAULT
from optcontrol.graph.from_callable.trace import tracing
from optcontrol.graph.nodes import Table
from optcontrol.integrate.native.compiled import run_compiled
from optcontrol.integrate.native.identity import is_built_in
from optcontrol.integrate.posing.models import Compiled, Model
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.run import Run, Show
from optcontrol.integrate.tracing.calls import Calls
from optcontrol.integrate.tracing.equations import Traced, Traces, traced

_AGREEMENT = 2.0**22  # rounding units of the largest value, by which the two may differ
_NUDGE = 2.0**12  # rounding units of the time and the state


def run_traced(problem: Problem, show: Show) -> Run:
    """The run's states are in float64.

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
    try:
        run = run_compiled(problem, Compiled(found.equations, parameters, data), show)
    except ValueError as error:
        raise TracingError(str(error)) from error
    if data[FAULT]:
        if recording.first_error:
            raise TracingError(explained(recording.first_error))
        raise TracingError("Python's own arithmetic or a table's range would raise on the way")
    with np.errstate(all="ignore"):
        _compare_ends(problem, run, found, data, by_row)
    return run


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
    points = np.empty((1 + size + len(by_row), 2, rows))
    points[0, 0], points[0, 1] = problem.settings.t0, run.t
    points[1 : 1 + size, 0], points[1 : 1 + size, 1] = model.y0.reshape(rows, size).T, run.y.T
    for k, column in enumerate(by_row, 1 + size):
        points[k] = column
    compiled = found.probe(points, data)
    call = _plain_calls(model)
    expected = call(points)
    error, largest = abs(compiled - expected), abs(expected).max()
    if error.max() <= _AGREEMENT * ops.epsilon * largest < np.inf:
        return
    # A sum may cancel, or the end lie on a switch. Then the function itself varies as much nearby.
    allowed = _AGREEMENT * ops.epsilon * np.nan_to_num(abs(expected), posinf=0).max()
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (2, *points.shape))
    for nudge in _NUDGE * ops.epsilon * np.concatenate([signs, -signs]):
        nearby = points + nudge * np.where(points, points, 1.0)
        nearby[0] = nearby[0].clip(points[0].min(0), points[0].max(0))
        allowed = np.fmax(allowed, 2 * abs(call(nearby) - expected))
    alike = (
        (error <= allowed)
        | (compiled == expected)
        | ~(np.isfinite(compiled) | np.isfinite(expected))
    )
    if not alike.all():
        raise TracingError("its compiled form gave other values than a plain call")


def _plain_calls(model: Model) -> Callable[[np.ndarray], np.ndarray]:
    """From (inputs, 2, rows) to the functions' (values, 2, rows)."""
    layout, shape, functions = model.layout, model.y0.shape, model.python_values()

    def call(points: np.ndarray) -> np.ndarray:
        results = []
        for point in (points[:, 0], points[:, 1]):
            t = point[0, :, None] if layout.batch else point.item(0)
            y = layout.ops.array(point[1 : 1 + shape[-1]].T).reshape(shape)
            try:
                values = [np.asarray(function(t, y, ())) for function in functions]
            except Exception as error:
                raise TracingError(f"it raises {error!r}") from error
            if layout.batch:
                values = [np.broadcast_to(x, (shape[0], x.shape[-1])).T for x in values]
            results.append(np.concatenate([x.reshape(-1, layout.rows) for x in values]))
        return np.stack(results, 1)

    return call
