"""A problem as single rows of float64 on the host, for solvers that know nothing else."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from optcontrol._core.arrays import to_host
from optcontrol.backends.eager import DenseMatrix
from optcontrol.backends.operations import Jacobian, Scalar, Vector
from optcontrol.integrate.events.event import EventFunction, ResetFunction
from optcontrol.integrate.posing.models import Model
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.posing.schedule import Segments
from optcontrol.integrate.posing.symbolic import SymbolicModel
from optcontrol.systems.dynamics import Dynamics, SignalTerms
from optcontrol.systems.layout import FLOAT64, Layout

_MOST_ROWS_OF_A_CALLABLE = 10_000  # each row calls it on the whole batch


def refuse_gradient(problem: Problem, *values: object) -> None:
    if problem.model.layout.ops.recording and any(
        getattr(value, "requires_grad", False) for value in values
    ):
        raise ValueError(
            f"{problem.options.method} gives no gradients, but an input, the field or an event "
            "requires one. Use a method such as 'dopri5' or 'radau5', or torch.no_grad()."
        )


@dataclass
class _Row(Model, Dynamics):
    """One row of a model that calls Python, which sees the other rows resting at their start."""

    problem: Problem
    row: int
    layout: Layout
    y0: np.ndarray

    def __post_init__(self) -> None:
        self.ops = FLOAT64
        self._dynamics, self._events = self.problem.model.eager()
        self.jacobian_calls = self._dynamics.jacobian_calls

    def eager(self) -> tuple[Dynamics, list[EventFunction]]:
        return self, [partial(self._call, event) for event in self._events]

    def resets(self, dynamics: Dynamics) -> list[ResetFunction | None]:
        return []

    def _arguments(
        self, t: Scalar, y: Vector, terms: SignalTerms
    ) -> tuple[Scalar, Vector, SignalTerms]:
        model = self.problem.model
        ops, rows = model.layout.ops, model.layout.rows
        if not model.layout.batch:
            return t, ops.array(y), terms
        times, states = np.full(rows, self.problem.settings.t0), 1 * model.y0
        times[self.row], states[self.row] = t, ops.array(y)
        return ops.precise(times[:, None]), states, terms

    def _call(self, function: Callable[..., Any], *arguments: Any) -> np.ndarray:
        value = function(*self._arguments(*arguments))
        refuse_gradient(self.problem, value)
        return to_host(value[self.row % len(value)] if np.ndim(value) == 2 else value)

    def rate(self, t: Scalar, y: Vector, terms: SignalTerms) -> Vector:
        return self._call(self._dynamics.rate, t, y, terms)

    def jacobian(self, t: Scalar, y: Vector, terms: SignalTerms, rtol: float) -> Jacobian:
        jacobian = self._dynamics.jacobian(*self._arguments(t, y, terms), rtol)
        if not isinstance(jacobian, DenseMatrix):
            return jacobian
        entries = jacobian.entries.reshape(-1, len(self.y0), len(self.y0))
        return DenseMatrix(FLOAT64, to_host(entries[self.row % len(entries)]))


def _models(problem: Problem) -> Iterator[Model]:
    model = problem.model
    starts = to_host(model.y0).reshape(model.layout.rows, -1)
    layout = Layout(FLOAT64, (), (starts.shape[1:],))
    if isinstance(model, SymbolicModel) and not model.calls_python:
        refuse_gradient(problem, *model.values.values())
        columns = {
            x: np.broadcast_to(model.by_row(x), len(starts)) for x in model.equations.parameters
        }
        for row, y0 in enumerate(starts):
            values = {x: float(column[row]) for x, column in columns.items()}
            yield replace(model, layout=layout, y0=y0, values=values)
    elif model.layout.ops is FLOAT64 and not model.layout.batch:
        yield model
    elif len(starts) > _MOST_ROWS_OF_A_CALLABLE:
        raise ValueError(
            f"{problem.options.method} takes at most {_MOST_ROWS_OF_A_CALLABLE} independent rows "
            f"of a Python callable, not {len(starts)}. Use a method such as 'dopri5' or 'radau5'."
        )
    else:
        yield from (_Row(problem, row, layout, y0) for row, y0 in enumerate(starts))


def split(problem: Problem) -> Iterator[Problem]:
    settings, segments = problem.settings, problem.segments
    t0, t1 = (np.broadcast_to(t, problem.model.layout.rows) for t in settings[:2])
    for row, model in enumerate(_models(problem)):
        yield problem._replace(
            model=model,
            settings=settings._replace(t0=float(t0[row]), t1=float(t1[row])),
            segments=segments and Segments(segments.table[row % len(segments.table), None]),
        )
