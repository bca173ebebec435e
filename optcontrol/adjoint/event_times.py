"""Derivatives through the times of events, which move with whatever their functions depend on."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from optcontrol._core.autograd import require_reverse_mode
from optcontrol.adjoint.moving_times import MovingTimes
from optcontrol.integrate.posing.schedule import Segments
from optcontrol.integrate.run import Run
from optcontrol.integrate.state import EVENT
from optcontrol.nonsmooth.functions import GraphFunction
from optcontrol.nonsmooth.modes import jumps_of
from optcontrol.systems.dynamics import GraphDynamics
from optcontrol.systems.layout import flat_layout

_MOST_TOGETHER = 4096  # occurrences, each of which has a copy of its row's parameters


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


def with_moving_events(moving: MovingTimes, run: Run) -> Run:
    """An event moves by δt = −δg / (dg/dt), or with the reset that has set it off."""
    assert run.events is not None
    require_reverse_mode(run.y)
    ops, kinds = moving.layout.ops, moving.problem.plan.events
    rows, scalars, vectors = run.events
    shifts, set_off = ops.precise(np.zeros((len(rows), 1))), np.zeros(len(rows), bool)
    groups = list(_groups(moving, run))
    for group in groups:
        k, index, _, owner, slots, t, y = group
        shift, own = _event_shift(owner, k, t, y, group.chosen)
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
        states[index] = owner.moved(t, y, shift, group.chosen)[slots]
        if ends.any():
            ended = index[ends & (run.status[rows[index]] == EVENT)]
            t_final[rows[ended]] = times[ended]
            if not kinds[k].resets:  # or the loop has moved it already
                y_final[rows[ended]] = states[ended]
    events = run.events._replace(vectors=states[:, None])
    return run._replace(t=t_final, y=y_final, events=events, event_times=times)


def _groups(moving: MovingTimes, run: Run) -> Iterator[_Occurrences]:
    """Graphs take many occurrences at once, as rows. A callable takes one of each row."""
    assert run.events is not None
    rows, scalars, vectors = run.events
    functions = moving.dynamics, *moving.events
    together = all(isinstance(x, GraphDynamics | GraphFunction) for x in functions)
    together &= not moving.dynamics.calls_python
    for k, kind in enumerate(moving.problem.plan.events):
        records = np.flatnonzero((scalars[:, 0] == k) & (not kind.timed))
        records = records[rows[records].argsort(kind="stable")]
        numbers = 1 + np.arange(len(records)) - rows[records].searchsorted(rows[records])
        labels = np.arange(len(records)) // _MOST_TOGETHER if together else numbers
        for label in np.unique(labels):
            index, ends = records[labels == label], numbers[labels == label] == kind.terminal
            times = _on_rows(moving, rows[index]) if together else moving
            slots = np.arange(len(index)) if together else rows[index]
            start, count = times.problem, times.layout.rows
            t = np.broadcast_to(start.settings.t0, count).copy()
            y = start.model.y0.detach().reshape(count, -1).clone()
            t[slots], y[slots] = scalars[index, 1], vectors[index, 0]
            yield _Occurrences(k, index, ends, times, slots, t, y)


def _on_rows(moving: MovingTimes, rows: np.ndarray) -> MovingTimes:
    """That of the batch which has these of the rows, any of them many times."""
    problem, dynamics = moving.problem, cast(GraphDynamics, moving.dynamics)
    y0, segments = problem.model.y0.reshape(moving.layout.rows, -1)[rows], problem.segments
    layout = flat_layout(moving.layout.ops, (len(rows),), y0.shape[1])
    t0, t1 = (np.broadcast_to(t, moving.layout.rows)[rows] for t in problem.settings[:2])
    problem = problem._replace(
        model=replace(problem.model, layout=layout, y0=y0),  # type: ignore[type-var]
        settings=problem.settings._replace(t0=t0, t1=t1),
        segments=Segments(segments.table[rows])
        if segments and len(segments.table) > 1
        else segments,
    )
    values = [x[rows] if x.ndim else x for x in dynamics.parameters]
    dynamics = replace(dynamics, parameters=values)
    events: list[Any] = [replace(cast(GraphFunction, g), dynamics=dynamics) for g in moving.events]
    times = MovingTimes(problem, (dynamics, events))
    times.path, times.rows = moving.path, rows
    return times


def _event_shift(
    moving: MovingTimes, k: int, t: np.ndarray, y: Tensor, rows: np.ndarray
) -> tuple[Tensor, Tensor]:
    """δt, and whether g has come to zero by itmoving, or by a switch in it."""
    ops, event, settings = moving.layout.ops, moving.events[k], moving.problem.settings
    at, chosen = moving.arguments(t, y, True), ops.array(rows, torch.bool)
    jumps = jumps_of(event) if isinstance(event, GraphFunction) else []
    if not (jumps or y.requires_grad or getattr(event(*at), "requires_grad", False)):
        return ops.precise(np.zeros((len(t), 1))), chosen
    brief = np.broadcast_to((settings.t1 - settings.t0) * ops.epsilon**0.5, len(t)).copy()
    with torch.no_grad():
        slope = moving.slope(t, y)

    def of(g: Callable[..., Tensor], rows: Tensor) -> tuple[Tensor, Tensor]:
        """δt for a level of g, and whether g is at zero."""
        ahead = ops.precise(np.zeros(len(t))).requires_grad_()
        moved = y.detach() + slope * ops.array(ahead)[:, None]
        value = torch.as_tensor(g(*at)).reshape(-1)
        later = torch.as_tensor(g(*moving.arguments(ops.precise(t) + ahead, moved, True)))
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
    earlier = moving.arguments(t - brief, y - ops.array(brief)[:, None] * slope, True)
    for argument, mode in reversed(jumps):
        jumped = chosen & ~own & torch.as_tensor(mode(*at) != mode(*earlier)).reshape(-1)
        shift = torch.where(jumped, of(cast(Callable[..., Tensor], argument), jumped)[0], shift)
        own = own | jumped
    return shift[:, None], own
