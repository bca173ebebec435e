"""Holding traced functions against one plain call at the start of a run and one at its end."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from optcontrol._core.errors import TracingError
from optcontrol._core.types import Floats
from optcontrol.graph.from_callable.recording import FAULT
from optcontrol.integrate.posing.models import Function, Model
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.run import Run
from optcontrol.integrate.tracing.equations import Traced

_AGREEMENT = 0.6  # the share of the state's digits in which the two must agree
_NUDGE = 0.75  # the same for a point and those near it


def compare_ends(
    problem: Problem, run: Run, found: Traced, data: np.ndarray, by_row: Sequence[Floats]
) -> None:
    """Raise `TracingError` if they differ by more than rounding explains."""
    model, size = problem.model, run.y.shape[1]
    functions, epsilon = model.python_values(), model.layout.ops.epsilon
    points = np.empty((found.probe.inputs, 2, len(run.y)))
    points[0, 0], points[0, 1] = problem.settings.t0, run.t
    states = points[1 : 1 + size].T
    states[:, 0], states[:, 1] = model.y0, run.y
    for k, column in enumerate(by_row, 1 + size):
        points[k] = column
    compiled = found.probe(points, data)
    if data[FAULT]:
        raise TracingError("it would raise, or cannot be traced, at the end of the solution")
    expected = _plain_values(model, functions, points, compiled.shape)
    error, sizes = abs(compiled - expected), abs(expected)
    if error.item(error.argmax()) <= epsilon**_AGREEMENT * sizes.item(sizes.argmax()) < np.inf:
        return
    # A sum may cancel, or the end lie on a switch. Then the function itself varies as much nearby.
    allowed = epsilon**_AGREEMENT * np.nan_to_num(sizes, posinf=0).max()
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (3, *points.shape))
    signs[0] = 1.0
    for nudge in epsilon**_NUDGE * np.concatenate([signs, -signs]):
        nearby = points + nudge * np.where(points, points, 1.0)
        nearby[0] = nearby[0].clip(*np.sort(points[0], axis=0))
        data[FAULT] = 0.0
        found.probe(nearby, data)
        if not data[FAULT]:  # else a plain call might raise there, or have a side effect
            change = _plain_values(model, functions, nearby, compiled.shape) - expected
            allowed = np.fmax(allowed, 2 * abs(change))
    neither_finite = ~(np.isfinite(compiled) | np.isfinite(expected))
    if not ((error <= allowed) | neither_finite).all():
        raise TracingError("its compiled form gave other values than a plain call")


def _plain_values(
    model: Model, functions: Sequence[Function], points: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """From (inputs, 2, rows) to the values of the functions, end to end, in the same form."""
    layout, size, results = model.layout, model.y0.shape[-1], np.empty(shape)
    states = layout.ops.array(points[1 : 1 + size].T)
    for end in (0, 1):
        t = points[:1, end].T if layout.batch else points.item(end)
        y, first = states[:, end] if layout.batch else states[0, end], 0
        for function in functions:
            try:
                value = np.asarray(function(t, y))
            except Exception as error:
                raise TracingError(f"it raises {error!r}") from error
            last = first + (value.shape[-1] if value.ndim else 1)
            results.T[:, end, first:last], first = value, last
    return results
