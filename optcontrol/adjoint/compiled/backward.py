"""Integrating the adjoint equations back along a tape, one stretch at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from optcontrol._core.errors import SolverError, Status
from optcontrol._core.types import Floats
from optcontrol.adjoint.compiled.equations import Adjoint
from optcontrol.adjoint.compiled.stops import END, Impulses, Span, anchors, schedule
from optcontrol.integrate.native.compiled import run_compiled
from optcontrol.integrate.posing.models import Compiled
from optcontrol.integrate.posing.options import Options
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.run import Run, Show, Stretch
from optcontrol.integrate.state import EventKind, Plan, Settings
from optcontrol.integrate.tape import COLUMN
from optcontrol.steppers.explicit import ExplicitRungeKutta
from optcontrol.steppers.registry import STEPPERS
from optcontrol.systems.layout import FLOAT64, flat_layout

_RESET = EventKind(0, 0, at_start=False, resets=True, timed=True)
_PLAN = Plan(True, has_segments=True, events=(_RESET,), locates=False, adjoint=True)
_ABSOLUTE = 0.01  # atol over rtol, as in a solve's defaults, for a state whose size is 1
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
        impulses = back.through(stretch, impulses)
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
        self.problem, self.compiled, self.columns, self.run = problem, compiled, columns, run
        self.adjoint = Adjoint.of(compiled.equations, columns, problem.plan.locates, run.slid)
        (rows, size), settings = run.y.shape, problem.settings
        self.gradient = np.zeros((rows, size + len(columns)))
        self.costate = self.gradient[:, :size]
        self._directions = np.where(settings.t1 < settings.t0, -1.0, np.ones(rows))
        self._steepest, self._loss = np.zeros((2, rows))
        weights = abs(impulses.vectors)
        np.maximum.at(self._steepest, impulses.rows, weights.max(1))
        np.maximum.at(self._loss, impulses.rows, (weights * abs(impulses.states)).max(1))

    def through(self, stretch: Stretch, impulses: Impulses) -> Impulses:
        """Go back to the start of a stretch, and return the impulses that lie before it."""
        records, adjoint = stretch.records(), self.adjoint
        if len(self.gradient) > 1:
            records = records[records[:, COLUMN.row].argsort(kind="stable")]
        directions = self._directions[records[:, COLUMN.row].astype(int)]
        at, whole = anchors(records, directions, impulses), Span(records, directions, 0)
        spans = [*whole.resolved(adjoint.first_state, adjoint.sizes[0], self.problem.settings.rtol)]
        for span in reversed(spans):
            here = (at >= span.offset) & (at < span.offset + len(span.rows))
            self._pass(
                stretch, span, at[here] - span.offset, impulses.t[here], impulses.vectors[here]
            )
        return impulses.chosen(at < 0)

    def _pass(
        self, stretch: Stretch, span: Span, at: np.ndarray, t: np.ndarray, vectors: np.ndarray
    ) -> None:
        """The λ that a row brings along is one more impulse, after its last record."""
        adjoint, size = self.adjoint, self.adjoint.sizes[0]
        tau = span.distances(at, t)
        if len(lasts := span.lasts[self.costate[span.rows[span.lasts]].any(1)]):
            at, tau = np.append(at, lasts), np.append(tau, span.ends[lasts])
            vectors = np.concatenate([vectors, self.costate[span.rows[lasts]]])
        if not len(at):
            return
        data = np.zeros(1) if self.compiled.data is None else self.compiled.data
        modes = slice(adjoint.first_mode, adjoint.first_state)
        rows, starts, segments, data = schedule(span, modes, at, tau, vectors, data)

        problem, single = self.problem, len(rows) == 1
        parameters = self.compiled.parameters
        if problem.model.layout.batch:
            parameters = [x[rows[0] if single else rows] if np.ndim(x) else x for x in parameters]  # type: ignore[index]
        atol = self._atol(span, rows, parameters)
        layout = flat_layout(FLOAT64, () if single else (len(rows),), atol.shape[1])
        model = replace(problem.model, layout=layout, y0=np.zeros((*layout.batch, atol.shape[1])))  # type: ignore[type-var]
        start, rtol = starts.item() if single else starts, problem.settings.rtol
        if (method := self._method(stretch)) == "radau5":
            # Nearly all its steps follow transients, where its estimate is two orders too wary.
            # This is RADAU5's own rule (Hairer and Wanner, Solving ODEs II, section IV.8).
            looser = max(0.1 * rtol ** (-1 / 3), 1.0)
            rtol, atol = looser * rtol, looser * atol
        settings = Settings(start, END, np.inf, 0.0, _MOST_STEPS, rtol, atol[0] if single else atol)
        given = problem.options
        options = Options(method, threads=given.threads, lanes=given.lanes)
        plan = _PLAN
        if isinstance(given.linear_solver, str):  # the user's own is not for the transpose
            plan = plan._replace(linear_solver=problem.plan.linear_solver)
            options = options._replace(linear_solver=given.linear_solver)
        run = run_compiled(
            Problem(model, plan, settings, segments, None, options),
            Compiled(adjoint.equations(span.records.shape[1]), parameters, data),
            None,
        )
        self.costate[rows] = run.y[:, :size]
        self.gradient[rows, size:] += run.y[:, size : size + len(self.columns)]
        for k in np.flatnonzero(run.status).tolist():
            self._fail(int(rows[k]), Status(int(run.status[k])), span, run.t[k])

    def _fail(self, row: int, status: Status, span: Span, tau: float) -> None:
        """A row that had failed already gives nothing, and a loss that is not finite gives NaN."""
        had_failed = self.run.status[row] < 0
        self.gradient[row] = 0.0 if had_failed else np.nan
        if had_failed or self.problem.options.on_failure != "raise":
            return
        if np.isfinite(self._steepest[row]):
            first = span.rows.searchsorted(row)
            t = span.records[first, COLUMN.t] + span.directions[first] * tau
            raise SolverError(
                f"The adjoint failed on its way back, at t = {t:g} in row {row} ({status.name}). "
                "The derivative is infinite there, or too large for float64.",
                t,
                row,
                status,
            )

    def _method(self, stretch: Stretch) -> str:
        """The forward method if that is an explicit pair or BDF. Others may not suit an adjoint."""
        stepper = STEPPERS.get(stretch.method)
        pair = isinstance(stepper, ExplicitRungeKutta) and stepper.tableau.b_error
        if stretch.method == "bdf" or (pair and self.problem.options.method == stretch.method):
            return stretch.method
        return "radau5" if stretch.implicit else "auto"

    def _atol(self, span: Span, rows: np.ndarray, parameters: Sequence[Floats]) -> np.ndarray:
        """(rows, states), in proportion to the loss.

        An error δλ matters as much as δλ · y does beside the loss's size, the largest |y ∂L/∂y|.
        An error δμ matters as δμ · p does, and no parameter is taken to be smaller than 1.
        """
        first, (size, count, *_) = self.adjoint.first_state, self.adjoint.sizes
        firsts, settings = span.firsts[span.lasts], self.problem.settings
        peaks = np.maximum.reduceat(abs(span.records[:, first : first + size]), firsts)
        peaks = peaks[span.rows[firsts].searchsorted(rows)]
        steepest, loss = self._steepest[rows, None], self._loss[rows, None]
        loss = np.maximum(loss, FLOAT64.epsilon * steepest * peaks.max(1, keepdims=True))
        loss = np.where(loss > 0, loss, steepest)
        atol = np.empty((len(rows), sum(self.adjoint.sizes)))
        atol[:] = loss
        atol[:, :size] = loss / np.maximum(peaks, loss / steepest)
        values = [parameters[k] for k in self.columns]
        if len(rows) > 1:
            values = [*np.broadcast_arrays(rows, *values)[1:]]
        atol[:, size : size + count] /= np.maximum(abs(np.array(values)), 1.0).T
        rtol, share = settings.rtol, _ABSOLUTE * settings.rtol
        if self.problem.options.atol is not None:  # as loose as that is for the state
            share = (settings.atol / peaks).min(1, keepdims=True).clip(share, rtol)
        return np.maximum(share * atol, FLOAT64.tiny)
