"""Derivatives through times: the ends of the span, and the output times.

The steps are taken at fixed times. Moving a time by δt then moves the state there by f δt, which
is added as a term whose value is zero.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from optcontrol._core.arrays import to_host
from optcontrol._core.types import Array, Floats
from optcontrol.integrate.events.event import EventFunction
from optcontrol.integrate.output.dense import DenseOutput
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.run import Run
from optcontrol.integrate.state import FINISHED
from optcontrol.systems.dynamics import Dynamics

Functions = tuple[Dynamics, list[EventFunction]]
"""The field and the events, on tensors."""


class MovingTimes:
    """Times are tensors or arrays (rows,), and states are (rows, n)."""

    def __init__(self, problem: Problem, functions: Functions | None = None) -> None:
        self.problem, self.layout = problem, problem.model.layout
        self.dynamics, self.events = functions or problem.model.eager()
        self.path: DenseOutput | None = None
        self.rows = np.arange(self.layout.rows)
        """Those of the path."""

    def arguments(
        self, t: float | Array, y: Tensor, arriving: bool
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """(t, y, terms) as the field takes them, on the side of any jump that the row is on."""
        ops, layout, segments = self.layout.ops, self.layout, self.problem.segments
        settings, terms = self.problem.settings, []
        host = np.broadcast_to(to_host(t), layout.rows)
        t = ops.precise(t).expand(layout.rows).reshape((-1, 1) if layout.batch else ())
        if segments:
            earlier = (settings.t1 < settings.t0) != arriving
            index = np.asarray(segments.entered(host, earlier), int)
            entries = segments.table[np.arange(len(segments.table)), index]
            t = t + ops.precise(np.where(earlier, -8, 8) * np.spacing(abs(host))).reshape(t.shape)
            terms = [ops.precise(column).reshape(t.shape) for column in entries.T[2:]]
        return t, y if layout.batch else y.reshape(-1), terms

    def slope(self, t: float | Array, y: Tensor, arriving: bool = True) -> Tensor:
        rate = self.dynamics.rate(*self.arguments(t, y, arriving))
        ops, host = self.layout.ops, np.broadcast_to(to_host(t), self.layout.rows)
        rate = ops.array(rate).reshape(y.shape)
        if self.path is None:
            return rate
        under_way = (host != self.path.t0[self.rows]) | bool(self.problem.model.mass_matrix)
        return torch.where(
            ops.array(under_way[:, None], torch.bool),
            ops.array(self.path.slopes(host, self.rows)).detach(),
            rate,
        )

    def slope_at_start(self) -> Tensor:
        return self.slope(self.problem.settings.t0, self.problem.model.y0, arriving=False)

    def _shift(self, t: Tensor) -> Tensor:
        """δt for each row, as a column."""
        t = self.layout.ops.precise(t)
        return (t - t.detach()).expand(self.layout.batch).reshape(-1, 1)

    def moved(self, t: Floats, y: Tensor, shift: Tensor, rows: np.ndarray) -> Tensor:
        """Move the given rows. The others are evaluated where the field is known to be finite."""
        ops, problem = self.layout.ops, self.problem
        chosen = ops.array(rows[:, None], torch.bool)
        safe = torch.where(chosen, y, problem.model.y0.detach())
        slope = self.slope(np.where(rows, t, problem.settings.t0), safe)
        return torch.where(chosen, safe + slope * ops.array(shift), y)

    def start(self, t0: Tensor) -> Tensor:
        """The state at the fixed start time, had the row set off from y0 at t0."""
        if self.problem.model.mass_matrix:
            raise ValueError(
                "With a mass matrix there is no gradient by the start time. Shift t by a parameter."
            )
        y0 = self.problem.model.y0
        return y0 - (self.slope_at_start() * self.layout.ops.array(self._shift(t0))).reshape(
            y0.shape
        )

    def finish(self, run: Run, t1: Tensor | None, t_eval: Tensor | None) -> Run:
        """Give the results their derivatives by whichever of these times is not None.

        Under sliding or a mass matrix the field is not the slope, so the run's pieces give that.
        """
        ops, problem, times = self.layout.ops, self.problem, self.problem.times
        if (run.slid or problem.model.mass_matrix) and run.pieces:
            start = problem.model.y0, problem.settings.t0
            self.path = DenseOutput.of(self.layout, run.pieces, *start, run.t, jumps=True)
        t, y, finished = ops.precise(run.t), run.y, run.status == FINISHED
        if t1 is not None:
            shift = self._shift(t1) * ops.precise(finished[:, None])
            t, y = t + shift[:, 0], self.moved(run.t, y, shift, finished)
        if times is not None and t_eval is not None:
            run = run._replace(grid=self._moved_grid(run, times, t_eval))
        return run._replace(t=t, y=y)

    def _moved_grid(self, run: Run, times: np.ndarray, t_eval: Tensor) -> Tensor:
        reached = self.layout.ops.to_numpy(run.grid.isfinite().all(-1))
        moved = zip(times, run.grid, t_eval, reached, strict=True)
        return torch.stack([self.moved(s, y, self._shift(t), rows) for s, y, t, rows in moved])
