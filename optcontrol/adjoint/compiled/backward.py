"""Integrating the adjoint equations back along a tape, one stretch at a time."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from optcontrol._core.errors import SolverError, Status
from optcontrol.adjoint.compiled.equations import Adjoint
from optcontrol.adjoint.compiled.stops import END, Impulses, Span, schedule
from optcontrol.adjoint.compiled.tolerance import Tolerance
from optcontrol.integrate.native.compiled import run_compiled
from optcontrol.integrate.posing.models import Compiled
from optcontrol.integrate.posing.options import Options
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.posing.schedule import Segments
from optcontrol.integrate.run import Run, Show, Stretch
from optcontrol.integrate.state import EventKind, Plan, Settings
from optcontrol.integrate.tape import COLUMN
from optcontrol.steppers.explicit import ExplicitRungeKutta
from optcontrol.steppers.registry import STEPPERS
from optcontrol.systems.layout import FLOAT64, flat_layout

_RESET = EventKind(0, 0, at_start=False, resets=True, timed=True)
_PLAN = Plan(True, has_segments=True, events=(_RESET,), locates=False, adjoint=True)
_MOST_STEPS = 1e7


def run_taped(problem: Problem, compiled: Compiled, show: Show) -> Run:
    """The forward solve, on the host. If the system has resets, its logs end in their places."""
    options, plan = problem.options, problem.plan._replace(taped=True)
    in_lanes = problem.model.layout.rows > 1 or options.lanes
    if in_lanes and Adjoint.of(compiled.equations, (), plan.locates, False).jumps:
        options = options._replace(lanes=1)
    return run_compiled(problem._replace(plan=plan, options=options), compiled, show)


@np.errstate(all="ignore")
def integrate_back(
    problem: Problem, compiled: Compiled, columns: tuple[int, ...], run: Run, impulses: Impulses
) -> np.ndarray:
    """The gradient by each row's initial state and parameters, (rows, n + columns).

    Raises:
        SolverError: If the adjoint of a row cannot be integrated, though the row itself could.
    """
    back = _Backward(problem, compiled, columns, run, impulses)
    for stretch in reversed(run.tape):
        back.through(stretch)
    return back.gradient


class _Backward:
    def __init__(
        self,
        problem: Problem,
        compiled: Compiled,
        columns: tuple[int, ...],
        run: Run,
        impulses: Impulses,
    ) -> None:
        self.problem, self.compiled, self.run = problem, compiled, run
        self.adjoint = Adjoint.of(compiled.equations, columns, problem.plan.locates, run.slid)
        (rows, size), settings = run.y.shape, problem.settings
        self.gradient = np.zeros((rows, size + len(columns)))
        self.costate = self.gradient[:, :size]
        self._impulses = impulses.chosen(impulses.rows.argsort()) if rows > 1 else impulses
        self._pending = np.ones(len(impulses.rows), bool)
        self._directions = np.ones(rows) - 2 * (settings.t1 < settings.t0)
        self._tolerance = Tolerance(problem, compiled, columns, impulses)

    def through(self, stretch: Stretch) -> None:
        """Go back to the start of a stretch."""
        records, adjoint = stretch.records(), self.adjoint
        if len(self.gradient) > 1:
            records = records[records[:, COLUMN.row].argsort(kind="stable")]
        whole = Span(records, self._directions, 0)
        first, last = self._impulses.rows.searchsorted([whole.rows[0], whole.rows[-1] + 1])
        index = first + self._pending[first:last].nonzero()[0]
        impulses = self._impulses.chosen(index)
        at = whole.anchors(impulses)
        self._pending[index] = at < 0
        spans = [*whole.resolved(adjoint.first_state, adjoint.sizes[0], self.problem.settings.rtol)]
        for span in reversed(spans):
            here = (at >= span.offset) & (at < span.offset + len(span.rows))
            self._pass(
                stretch, span, at[here] - span.offset, impulses.t[here], impulses.vectors[here]
            )

    def _pass(
        self, stretch: Stretch, span: Span, at: np.ndarray, t: np.ndarray, vectors: np.ndarray
    ) -> None:
        """The λ that a row brings along is one more impulse, after its last record."""
        adjoint, (size, count, *_) = self.adjoint, self.adjoint.sizes
        tau = span.distances(at, t)
        if len(lasts := span.lasts[self.costate[span.rows[span.lasts]].any(1)]):
            at, tau = np.concatenate([at, lasts]), np.concatenate([tau, span.ends[lasts]])
            vectors = np.concatenate([vectors, self.costate[span.rows[lasts]]])
        if not len(at):
            return
        data = np.zeros(1) if self.compiled.data is None else self.compiled.data
        modes = slice(adjoint.first_mode, adjoint.first_state)
        rows, starts, segments, data = schedule(span, modes, at, tau, vectors, data)
        parameters = self.compiled.parameters
        if self.problem.model.layout.batch:
            own = rows if len(rows) > 1 else rows[0]
            parameters = [x[own] if isinstance(x, np.ndarray) else x for x in parameters]
        peaks = span.peaks(rows, slice(adjoint.first_state, adjoint.first_state + size))
        atol = self._tolerance.absolute(rows, peaks, sum(adjoint.sizes))
        compiled = Compiled(adjoint.equations(span.records.shape[1]), parameters, data)
        run = run_compiled(self._posed(stretch, starts, segments, atol), compiled, None)
        self.costate[rows] = run.y[:, :size]
        self.gradient[rows, size:] += run.y[:, size : size + count]
        for k in run.status.nonzero()[0].tolist():
            self._fail(int(rows[k]), Status(int(run.status[k])), span, run.t[k])

    def _posed(
        self, stretch: Stretch, starts: np.ndarray, segments: Segments, atol: np.ndarray
    ) -> Problem:
        problem, given, (rows, size) = self.problem, self.problem.options, atol.shape
        layout = flat_layout(FLOAT64, (rows,) if rows > 1 else (), size)
        model = replace(problem.model, layout=layout, y0=np.zeros((*layout.batch, size)))  # type: ignore[type-var]
        method, rtol, plan = self._method(stretch), problem.settings.rtol, _PLAN
        if method == "radau5":
            # Nearly all its steps follow transients, where its estimate is two orders too wary.
            # This is RADAU5's own rule (Hairer and Wanner, Solving ODEs II, section IV.8).
            looser = max(0.1 * rtol ** (-1 / 3), 1.0)
            rtol, atol = looser * rtol, looser * atol
        start, atol = (starts, atol) if rows > 1 else (starts.item(), atol[0])
        options = Options(method, threads=given.threads, lanes=given.lanes)
        if isinstance(given.linear_solver, str):  # the user's own is not for the transpose
            plan = plan._replace(linear_solver=problem.plan.linear_solver)
            options = options._replace(linear_solver=given.linear_solver)
        settings = Settings(start, END, np.inf, 0.0, _MOST_STEPS, rtol, atol)
        return Problem(model, plan, settings, segments, None, options)

    def _method(self, stretch: Stretch) -> str:
        """The forward method if that is an explicit pair or BDF. Others may not suit an adjoint."""
        stepper = STEPPERS.get(stretch.method)
        pair = isinstance(stepper, ExplicitRungeKutta) and stepper.tableau.b_error
        if stretch.method == "bdf" or (pair and self.problem.options.method == stretch.method):
            return stretch.method
        return "radau5" if stretch.implicit else "auto"

    def _fail(self, row: int, status: Status, span: Span, tau: float) -> None:
        """A row that had failed already gives nothing, and a loss that is not finite gives NaN."""
        had_failed = self.run.status[row] < 0
        self.gradient[row] = 0.0 if had_failed else np.nan
        if had_failed or self.problem.options.on_failure != "raise":
            return
        if np.isfinite(self._tolerance.steepest[row]):
            first = span.rows.searchsorted(row)
            t = span.records[first, COLUMN.t] + span.directions[first] * tau
            raise SolverError(
                f"The adjoint failed on its way back, at t = {t:g} in row {row} ({status.name}). "
                "The derivative is infinite there, or too large for float64.",
                t,
                row,
                status,
            )
