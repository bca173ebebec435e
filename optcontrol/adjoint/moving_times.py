"""Derivatives through times: the ends of the span, the output times and the events.

The steps are taken at fixed times. Moving a time by δt then moves the state there by f δt, which
is added as a term whose value is zero.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from optcontrol._core.arrays import to_host
from optcontrol._core.autograd import require_reverse_mode
from optcontrol._core.types import Array, Floats
from optcontrol.integrate.events.event import EventFunction
from optcontrol.integrate.output.dense import DenseOutput
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.posing.schedule import Segments
from optcontrol.integrate.run import Run
from optcontrol.integrate.state import EVENT, FINISHED
from optcontrol.nonsmooth.functions import GraphFunction
from optcontrol.nonsmooth.modes import jumps_of
from optcontrol.systems.dynamics import Dynamics, GraphDynamics
from optcontrol.systems.layout import flat_layout

_MOST_TOGETHER = 4096  # occurrences, each of which has a copy of its row's parameters

Functions = tuple[Dynamics, list[EventFunction]]
"""The field and the events, on tensors."""


class _Occurrences(NamedTuple):
    """Some of one event's, each in a row of `times`. Any other row stands at its start."""

    event: int
    records: np.ndarray
    ends: np.ndarray
    """Which of them make up the event's terminal count."""
    times: MovingTimes
    slots: np.ndarray
    """The row of each."""
    t: np.ndarray
    y: Tensor

    @property
    def chosen(self) -> np.ndarray:
        return np.isin(np.arange(len(self.t)), self.slots)


class MovingTimes:
    """Times are tensors or arrays (rows,), and states are (rows, n)."""

    def __init__(self, problem: Problem, functions: Functions | None = None) -> None:
        self._problem, self._layout = problem, problem.model.layout
        self._dynamics, self._events = functions or problem.model.eager()
        self._path: DenseOutput | None = None
        self._rows = np.arange(self._layout.rows)
        """Those of the path."""

    def _arguments(
        self, t: float | Array, y: Tensor, arriving: bool
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """(t, y, terms) as the field takes them, on the side of any jump that the row is on."""
        ops, layout, segments = self._layout.ops, self._layout, self._problem.segments
        settings, terms = self._problem.settings, []
        host = np.broadcast_to(to_host(t), layout.rows)
        t = ops.precise(t).expand(layout.rows).reshape((-1, 1) if layout.batch else ())
        if segments:
            earlier = (settings.t1 < settings.t0) != arriving
            index = np.asarray(segments.entered(host, earlier), int)
            entries = segments.table[np.arange(len(segments.table)), index]
            t = t + ops.precise(np.where(earlier, -8, 8) * np.spacing(abs(host))).reshape(t.shape)
            terms = [ops.precise(column).reshape(t.shape) for column in entries.T[2:]]
        return t, y if layout.batch else y.reshape(-1), terms

    def _slope(self, t: float | Array, y: Tensor, arriving: bool = True) -> Tensor:
        rate = self._dynamics.rate(*self._arguments(t, y, arriving))
        ops, host = self._layout.ops, np.broadcast_to(to_host(t), self._layout.rows)
        rate = ops.array(rate).reshape(y.shape)
        if self._path is None:
            return rate
        under_way = (host != self._path.t0[self._rows]) | bool(self._problem.model.mass_matrix)
        return torch.where(
            ops.array(under_way[:, None], torch.bool),
            ops.array(self._path.slopes(host, self._rows)).detach(),
            rate,
        )

    def slope_at_start(self) -> Tensor:
        return self._slope(self._problem.settings.t0, self._problem.model.y0, arriving=False)

    def _shift(self, t: Tensor) -> Tensor:
        """δt for each row, as a column."""
        t = self._layout.ops.precise(t)
        return (t - t.detach()).expand(self._layout.batch).reshape(-1, 1)

    def _moved(self, t: Floats, y: Tensor, shift: Tensor, rows: np.ndarray) -> Tensor:
        """Move the given rows. The others are evaluated where the field is known to be finite."""
        ops, problem = self._layout.ops, self._problem
        chosen = ops.array(rows[:, None], torch.bool)
        safe = torch.where(chosen, y, problem.model.y0.detach())
        slope = self._slope(np.where(rows, t, problem.settings.t0), safe)
        return torch.where(chosen, safe + slope * ops.array(shift), y)

    def start(self, t0: Tensor) -> Tensor:
        """The state at the fixed start time, had the row set off from y0 at t0."""
        if self._problem.model.mass_matrix:
            raise ValueError(
                "With a mass matrix there is no gradient by the start time. Shift t by a parameter."
            )
        y0 = self._problem.model.y0
        return y0 - (self.slope_at_start() * self._layout.ops.array(self._shift(t0))).reshape(
            y0.shape
        )

    def finish(self, run: Run, t1: Tensor | None, t_eval: Tensor | None) -> Run:
        """Give the results their derivatives by whichever of these times is not None.

        Under sliding or a mass matrix the field is not the slope, so the run's pieces give that.
        """
        ops, problem, times = self._layout.ops, self._problem, self._problem.times
        if (run.slid or problem.model.mass_matrix) and run.pieces:
            start = problem.model.y0, problem.settings.t0
            self._path = DenseOutput.of(self._layout, run.pieces, *start, run.t, jumps=True)
        t, y, finished = ops.precise(run.t), run.y, run.status == FINISHED
        if t1 is not None:
            shift = self._shift(t1) * ops.precise(finished[:, None])
            t, y = t + shift[:, 0], self._moved(run.t, y, shift, finished)
        if times is not None and t_eval is not None:
            run = run._replace(grid=self._moved_grid(run, times, t_eval))
        run = run._replace(t=t, y=y)
        return self._moved_events(run) if run.events else run

    def _moved_grid(self, run: Run, times: np.ndarray, t_eval: Tensor) -> Tensor:
        reached = self._layout.ops.to_numpy(run.grid.isfinite().all(-1))
        moved = zip(times, run.grid, t_eval, reached, strict=True)
        return torch.stack([self._moved(s, y, self._shift(t), rows) for s, y, t, rows in moved])

    def _moved_events(self, run: Run) -> Run:
        """An event moves by δt = −δg / (dg/dt), or with the reset that has set it off."""
        assert run.events is not None
        require_reverse_mode(run.y)
        ops, kinds = self._layout.ops, self._problem.plan.events
        rows, scalars, vectors = run.events
        shifts, set_off = ops.precise(np.zeros((len(rows), 1))), np.zeros(len(rows), bool)
        groups = list(self._groups(run))
        for group in groups:
            k, index, _, owner, slots, t, y = group
            shift, own = owner._event_shift(k, t, y, group.chosen)
            shifts[index], set_off[index] = shift[slots], ~ops.to_numpy(own)[slots]
        if not shifts.requires_grad:
            return run
        for before, i in itertools.pairwise(np.argsort(rows, kind="stable")):
            if set_off[i] and (rows[i], scalars[i, 1]) == (rows[before], scalars[before, 1]):
                shifts[i] = shifts[before]

        times, states = ops.precise(scalars[:, 1]) + shifts[:, 0], vectors[:, 0].clone()
        t_final, y_final = run.t.clone(), run.y.clone()
        for group in groups:
            k, index, ends, owner, slots, t, y = group
            shift = shifts.new_zeros(len(t), 1)
            shift[slots] = shifts[index]
            states[index] = owner._moved(t, y, shift, group.chosen)[slots]
            if ends.any():
                ended = index[ends & (run.status[rows[index]] == EVENT)]
                t_final[rows[ended]] = times[ended]
                if not kinds[k].resets:  # or the loop has moved it already
                    y_final[rows[ended]] = states[ended]
        events = run.events._replace(vectors=states[:, None])
        return run._replace(t=t_final, y=y_final, events=events, event_times=times)

    def _groups(self, run: Run) -> Iterator[_Occurrences]:
        """Graphs take many occurrences at once, as rows. A callable takes one of each row."""
        assert run.events is not None
        rows, scalars, vectors = run.events
        functions = self._dynamics, *self._events
        together = all(isinstance(x, GraphDynamics | GraphFunction) for x in functions)
        together &= not self._dynamics.calls_python
        for k, kind in enumerate(self._problem.plan.events):
            records = np.flatnonzero((scalars[:, 0] == k) & (not kind.timed))
            records = records[rows[records].argsort(kind="stable")]
            numbers = 1 + np.arange(len(records)) - rows[records].searchsorted(rows[records])
            labels = np.arange(len(records)) // _MOST_TOGETHER if together else numbers
            for label in np.unique(labels):
                index, ends = records[labels == label], numbers[labels == label] == kind.terminal
                times = self._on_rows(rows[index]) if together else self
                slots = np.arange(len(index)) if together else rows[index]
                start, count = times._problem, times._layout.rows
                t = np.broadcast_to(start.settings.t0, count).copy()
                y = start.model.y0.detach().reshape(count, -1).clone()
                t[slots], y[slots] = scalars[index, 1], vectors[index, 0]
                yield _Occurrences(k, index, ends, times, slots, t, y)

    def _on_rows(self, rows: np.ndarray) -> MovingTimes:
        """That of the batch which has these of the rows, any of them many times."""
        problem, dynamics = self._problem, cast(GraphDynamics, self._dynamics)
        y0, segments = problem.model.y0.reshape(self._layout.rows, -1)[rows], problem.segments
        layout = flat_layout(self._layout.ops, (len(rows),), y0.shape[1])
        t0, t1 = (np.broadcast_to(t, self._layout.rows)[rows] for t in problem.settings[:2])
        problem = problem._replace(
            model=replace(problem.model, layout=layout, y0=y0),  # type: ignore[type-var]
            settings=problem.settings._replace(t0=t0, t1=t1),
            segments=Segments(segments.table[rows])
            if segments and len(segments.table) > 1
            else segments,
        )
        values = [x[rows] if x.ndim else x for x in dynamics.parameters]
        dynamics = replace(dynamics, parameters=values)
        events: list[Any] = [
            replace(cast(GraphFunction, g), dynamics=dynamics) for g in self._events
        ]
        times = MovingTimes(problem, (dynamics, events))
        times._path, times._rows = self._path, rows
        return times

    def _event_shift(
        self, k: int, t: np.ndarray, y: Tensor, rows: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """δt, and whether g has come to zero by itself, or by a switch in it."""
        ops, event, settings = self._layout.ops, self._events[k], self._problem.settings
        at, chosen = self._arguments(t, y, True), ops.array(rows, torch.bool)
        jumps = jumps_of(event) if isinstance(event, GraphFunction) else []
        if not (jumps or y.requires_grad or getattr(event(*at), "requires_grad", False)):
            return ops.precise(np.zeros((len(t), 1))), chosen
        brief = np.broadcast_to((settings.t1 - settings.t0) * ops.epsilon**0.5, len(t)).copy()
        with torch.no_grad():
            slope = self._slope(t, y)

        def of(g: Callable[..., Tensor], rows: Tensor) -> tuple[Tensor, Tensor]:
            """δt for a level of g, and whether g is at zero."""
            ahead = ops.precise(np.zeros(len(t))).requires_grad_()
            moved = y.detach() + slope * ops.array(ahead)[:, None]
            value = torch.as_tensor(g(*at)).reshape(-1)
            later = torch.as_tensor(g(*self._arguments(ops.precise(t) + ahead, moved, True)))
            rate = torch.zeros_like(ahead)
            if later.requires_grad:
                (rate,) = torch.autograd.grad(later.sum(), ahead, materialize_grads=True)
            elif y.requires_grad and not isinstance(g, GraphFunction):
                raise ValueError("An event's gradient needs a function that autograd can follow.")
            rows = rows & (rate != 0)
            change = torch.where(rows, value - value.detach(), 0.0)
            at_zero = abs(value) <= 100 * abs(rate * ops.precise(brief))
            return -change / torch.where(rows, rate, 1.0), at_zero

        shift, own = of(cast(Callable[..., Tensor], event), chosen)
        shift = torch.where(own, shift, 0.0)
        earlier = self._arguments(t - brief, y - ops.array(brief)[:, None] * slope, True)
        for argument, mode in reversed(jumps):
            jumped = chosen & ~own & torch.as_tensor(mode(*at) != mode(*earlier)).reshape(-1)
            shift = torch.where(jumped, of(cast(Callable[..., Tensor], argument), jumped)[0], shift)
            own = own | jumped
        return shift[:, None], own
