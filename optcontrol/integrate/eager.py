"""Running a problem on numpy or torch."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from optcontrol.backends.eager import EagerOperations, PythonTally
from optcontrol.backends.operations import Mask, Scalar, Vector
from optcontrol.integrate.events.event import EventFunction
from optcontrol.integrate.loop import Loop
from optcontrol.integrate.method_choice import Stage, methods_used, sliding_if_needed, stages
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.run import Records, Run, Show
from optcontrol.integrate.state import (
    HAND_OVER,
    RUNNING,
    SCALARS,
    Carry,
    LoopSettings,
    Plan,
    Ports,
    Progress,
    Settings,
)
from optcontrol.nonsmooth.crossings import Switches
from optcontrol.steppers.base import Stepper
from optcontrol.systems.dynamics import Dynamics

_STEPS_BETWEEN_PAUSES = 20

Wrap = Callable[[Stepper], Stepper]
Follow = Callable[[Dynamics, Plan], Switches]


class _Table:
    def __init__(self, ops: EagerOperations, table: np.ndarray) -> None:
        self._ops, self._host, self._device = ops, table, None

    def read(self, index: Scalar) -> list[Scalar]:
        ops = self._ops
        if isinstance(index, float) and len(self._host) == 1:
            return self._host[0, int(index)].tolist()
        if self._device is None:
            self._device = ops.precise(self._host)
        rows = ops.array(np.arange(len(self._host)), ops.xp.int64)
        entries = self._device[rows, ops.array(index, ops.xp.int64).reshape(-1)]
        return [entries[:, k : k + 1] for k in range(entries.shape[1])]


class Log:
    """Keeps what is written as it is, and joins it into arrays at the end."""

    def __init__(self, ops: EagerOperations) -> None:
        self._ops = ops
        self.writes: list[tuple[Mask, Sequence[Scalar], Sequence[Any]]] = []
        self.vector_count = 0

    def write(self, mask: Mask, scalars: Sequence[Scalar], vectors: Sequence[Vector]) -> None:
        self.writes.append((mask, scalars, vectors))
        self.vector_count += len(vectors)

    def records(self) -> Records | None:
        ops, xp = self._ops, self._ops.xp
        if not self.writes:
            return None
        if self.writes[0][2][0].ndim == 1:  # one trajectory
            width = max(len(vectors) for _, _, vectors in self.writes)
            padded = [
                x for *_, v in self.writes for x in (*v, *(0 * v[0] for _ in range(width - len(v))))
            ]
            states = np.array(padded) if xp is np else xp.stack(padded)
            scalars = np.array([scalars for _, scalars, _ in self.writes])
            return Records(
                np.zeros(len(scalars), int), scalars, states.reshape(len(scalars), width, -1)
            )
        parts = []
        for mask, numbers, vectors in self.writes:
            shape = (len(vectors[0]), 1)
            rows = np.flatnonzero(np.broadcast_to(ops.to_numpy(mask), shape))
            columns = np.hstack([np.broadcast_to(ops.to_numpy(x), shape) for x in numbers])
            parts.append(Records(rows, columns[rows], xp.stack(list(vectors), 1)[rows]))
        return Records.join(parts, xp)


@dataclass(frozen=True)
class EagerDriver:
    """`wrap` adds to each stepper what recording gradients needs, and `follow` finds switches."""

    problem: Problem
    wrap: Wrap | None = None
    follow: Follow | None = None
    make_loop: Callable[..., Loop] = field(default=Loop, kw_only=True)
    _jacobian_calls: list[PythonTally] = field(default_factory=list, init=False)

    @property
    def ops(self) -> EagerOperations:
        return self.problem.model.layout.ops

    def _scalar(self, x: Scalar) -> Scalar:
        return x if isinstance(x, float) else self.ops.precise(x).reshape(-1, 1)

    def initial_progress(self) -> Progress:
        if self.problem.model.layout.batch and not self.ops.has_float64:
            raise ValueError(
                "Each row of a batch keeps its own time in float64, which this device lacks. "
                "Solve the batch on the CPU, or as one state, without batch_dims."
            )
        first: Sequence[Any] = self.problem.initial_progress()
        scalars = map(self._scalar, first[:SCALARS])
        y0 = self.problem.model.y0
        sizes = tuple(self.ops.zeros_like(y0) for _ in range(self.problem.plan.sizes))
        return Progress._make([*scalars, y0, sizes])

    def ports(self) -> Ports:
        ops, problem = self.ops, self.problem
        segments = _Table(ops, problem.segments.table if problem.segments else np.empty(0))
        times = _Table(ops, problem.time_table() if problem.plan.has_times else np.empty(0))
        return Ports(segments, times, Log(ops), Log(ops), Log(ops), Log(ops))

    def functions(self) -> tuple[Dynamics, list[EventFunction]]:
        """The field and the event functions for a stage."""
        dynamics, events = self.problem.model.eager()
        options = self.problem.options
        dynamics.jacobians.configure(options.linear_solver, options.jac_sparsity)
        self._jacobian_calls.append(dynamics.jacobian_calls)
        return dynamics, events

    def loop(self, stage: Stage, ports: Ports) -> Loop:
        ops, model = self.ops, self.problem.model
        *scalars, atol, rtols = self.problem.settings
        tolerances = (ops.array(x) if isinstance(x, np.ndarray) else x for x in (atol, rtols))
        settings: LoopSettings = Settings._make([*map(self._scalar, scalars), *tolerances])
        dynamics, events = self.functions()
        stepper = stage.equipped()
        stepper = self.wrap(stepper) if self.wrap else stepper
        plan, resets = stage.plan, model.resets(dynamics)
        switches = self.follow(dynamics, plan) if self.follow else None
        return self.make_loop(
            dynamics, events, stepper, plan, settings, ports, model.y0, resets, switches
        )

    def run(self, show: Show) -> Run:
        def drive(problem: Problem) -> Run:
            driver = replace(self, problem=problem)
            return driver.collect(*driver.integrate(show))

        return sliding_if_needed(drive, self.problem)

    def integrate(self, show: Show) -> tuple[Progress, Any, tuple[str, ...]]:
        ops, ports, progress, names = self.ops, self.ports(), self.initial_progress(), []
        with np.errstate(all="ignore"):  # a trial step may overflow; the loop sees to that
            for stage in stages(self.problem):
                progress = self.run_stage(stage, ports, progress, show)
                names.append(stage.name)
                if not (stage.plan.watch_stiffness and ops.any(progress.status == HAND_OVER)):
                    break
        return progress, ports, methods_used(self.problem, names)

    def run_stage(self, stage: Stage, ports: Ports, progress: Progress, show: Show) -> Progress:
        loop = self.loop(stage, ports)
        carry = self.start(loop, progress)
        while self.ops.any(carry.progress.status == RUNNING):
            carry = advance(loop, carry, _STEPS_BETWEEN_PAUSES)
            self.report(carry.progress, show)
        return carry.progress

    def start(self, loop: Loop, progress: Progress) -> Carry:
        status = self.ops.where(progress.status == HAND_OVER, RUNNING, progress.status)
        return loop.start(progress._replace(status=status))

    def report(self, progress: Progress, show: Show) -> None:
        if show:
            show(self.ops.to_numpy(progress.t).ravel())

    def collect(self, progress: Progress, ports: Any, names: tuple[str, ...]) -> Run:
        ops, rows, times = self.ops, self.problem.model.layout.rows, self.problem.times
        t, status, *counts = (
            np.full(rows, x) if isinstance(x, float) else np.resize(ops.to_numpy(x), rows)
            for x in progress[:7]
        )
        y, grid = progress.y.reshape(rows, -1), None
        if times is not None and self.problem.plan.has_times:
            grid = ops.xp.full((len(times), *y.shape), np.nan, dtype=y.dtype, device=y.device)
            if written := ports.grid.records():
                grid[written.scalars[:, 0].astype(int), written.rows] = written.vectors[:, 0]
        logs = (log.records() for log in (ports.steps, ports.events, ports.pieces))
        fields: list[Any] = [t, y, status, *counts, names, ops.xp.__name__, grid, *logs]
        run = Run(*fields)
        calls = np.full(rows, sum(tally.count for tally in self._jacobian_calls), int)
        return run._replace(evaluations=run.evaluations + calls, jacobian_evaluations=calls)


def advance(loop: Loop, carry: Carry, steps: int) -> Carry:
    """Attempt up to `steps` steps."""
    count = itertools.count()
    return loop.advance(carry, lambda: next(count) < steps)
