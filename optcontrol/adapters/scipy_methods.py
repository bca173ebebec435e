"""scipy's solvers, which choose their own steps. The loop records those and scans for events."""

from __future__ import annotations

import math
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from scipy import integrate

from optcontrol._core.types import Span
from optcontrol.adapters.filters import filtered
from optcontrol.adapters.rows import refuse_gradient, split
from optcontrol.backends.eager import DenseMatrix
from optcontrol.backends.operations import Mask, Scalar
from optcontrol.integrate.eager import EagerDriver
from optcontrol.integrate.loop import Loop
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.run import Run, Show
from optcontrol.integrate.state import (
    RUNNING,
    STEP_FAILED,
    STEP_TOO_SMALL,
    TOO_MANY_STEPS,
    Carry,
    HostSettings,
    Progress,
)
from optcontrol.integrate.stepsize.controller import TIME_ROUNDING
from optcontrol.linalg.krylov import DENSE_LIMIT
from optcontrol.steppers.base import Step
from optcontrol.steppers.path import Path, chebyshev_fit
from optcontrol.systems.layout import FLOAT64

if TYPE_CHECKING:
    from scipy.sparse import sparray

# The degree of the polynomial that stands for each one's interpolant.
METHODS = {"RK23": 3, "RK45": 4, "DOP853": 7, "Radau": 3, "BDF": 5, "LSODA": 8}
_IMPLICIT = ("Radau", "BDF", "LSODA")
_LEAST_RTOL = 100 * FLOAT64.epsilon
_NO_ATOL = 1e-100  # stands for 0: scipy squares the slope divided by it


@dataclass(frozen=True)
class _Method:
    name: str
    has_jacobian: bool
    tightening: float
    """The factor on the tolerances that keeps scipy's mean error from hiding a row's."""


class _ScipyLoop(Loop):
    """Its memory is an `OdeSolver`, or nothing at the start of a segment."""

    def __init__(self, method: _Method, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.method = method

    def _jacobian(self, t: float, y: np.ndarray) -> np.ndarray | sparray:
        context, rtol = self.context, cast(float, self.context.rtol)
        jacobian: Any = self.f.dynamics.jacobian(self.f.confine(t), y, context.terms, rtol)
        if isinstance(jacobian, DenseMatrix):
            return np.nan_to_num(jacobian.entries, posinf=0, neginf=0)
        return jacobian.matrix.toarray() if self.method.name == "LSODA" else jacobian.matrix

    def _solver(self, progress: Progress, end: Scalar) -> integrate.OdeSolver:
        method, settings = self.method, cast(HostSettings, self.settings)
        # scipy's atol cannot grow with the state, so one at rest does not scale it down.
        atol = np.asarray(self.context.atol if np.asarray(self.context.y0).any() else settings.atol)
        atol = np.where(atol > FLOAT64.tiny, atol, _NO_ATOL)
        rtol = settings.rtol if settings.rtols is None else settings.rtols
        options: dict[str, Any] = {"jac": self._jacobian} if method.has_jacobian else {}
        if progress.dt and not progress.steps:
            options["first_step"] = self.ops.minimum(progress.dt, abs(end - progress.t))
        if self.plan.has_min_step:
            options["min_step"] = settings.min_step
        return getattr(integrate, method.name)(
            lambda t, y: self.f(float(t), y),
            progress.t,
            progress.y.copy(),
            end,
            max_step=settings.dt,
            rtol=np.maximum(method.tightening * rtol, _LEAST_RTOL),
            atol=method.tightening * atol,
            **options,
        )

    def start(self, progress: Progress) -> Carry:
        """Keep `dt` as it was given: scipy estimates its own first step."""
        started, memory, _ = super().start(progress)
        return Carry(started._replace(dt=progress.dt), memory)

    def _attempt(self, carry: Carry, active: Mask) -> Carry:
        (before, solver, _), segment = carry, self.timeline[carry.progress.segment]
        t, y, end = before.t, before.y, segment.end
        if abs(end - t) <= 4 * TIME_ROUNDING * abs(end):  # too short for LSODA to start on
            step = Step(y, interpolant=lambda: [0 * y])
            return self._take(carry, step, end, True)
        jacobians, factorizations = (solver.njev, solver.nlu) if solver else (0, 0)
        if not solver:
            self.timeline.enter(self.context, segment, end - t)
            solver = self._solver(before, end)
        status = _advance(solver)
        before = before._replace(
            evaluations=before.evaluations + self.context.calls.take(),
            jacobians=before.jacobians + float(solver.njev - jacobians),
            factorizations=before.factorizations + float(solver.nlu - factorizations),
        )
        if status != RUNNING:
            return Carry(before._replace(status=status), ())
        if before.steps + 1 >= self.settings.max_steps:
            before = before._replace(status=TOO_MANY_STEPS)
        t_new = end if solver.status == "finished" else float(solver.t)

        def interpolant() -> list[np.ndarray]:
            nodes, to_powers = chebyshev_fit(METHODS[self.method.name])
            samples = solver.dense_output()(t + (t_new - t) * np.array(nodes))
            return list(np.array(to_powers) @ (samples.T - y))

        step = Step(solver.y.copy(), interpolant=interpolant, memory=solver)
        return self._take(Carry(before, solver), step, t_new, t_new == end)

    def _take(self, carry: Carry, step: Step, t_new: Scalar, lands: Mask) -> Carry:
        t, y = carry.progress.t, carry.progress.y
        path = Path(
            self.ops, True, t, y, t_new - t, t_new, step.y, step, lambda _: step, self.f.scale
        )
        return self._accept(carry, path.with_hull() if self._needs_hull else path, lands, None)


def _advance(solver: integrate.OdeSolver) -> float:
    """Take a step, and return the status."""
    try:
        message = solver.step()
    except ValueError as error:
        if "must not contain infs or NaNs" not in str(error):  # from scipy's linear algebra
            raise
        return STEP_FAILED
    if message == solver.TOO_SMALL_STEP or solver.t == solver.t_old:
        return STEP_TOO_SMALL
    return RUNNING if solver.status != "failed" and np.isfinite(solver.y).all() else STEP_FAILED


def _method(name: str, problem: Problem) -> _Method:
    """scipy differences the field itself only where that is all there is, or too large to store."""
    model, given = problem.model, problem.options.jacobian
    layout, size = model.layout, model.y0.shape[-1]
    closed_form = callable(given) or not model.calls_python
    has_jacobian = closed_form or (layout.ops is not FLOAT64 and size <= DENSE_LIMIT)
    rows = max(math.prod(shape[:-1]) for shape in layout.shapes)
    return _Method(name, has_jacobian and name in _IMPLICIT, 1 if name == "LSODA" else rows**-0.5)


def run(name: str, problem: Problem, t_span: Span, show: Show) -> Run:
    model, options = problem.model, problem.options
    if options.dt is not None:
        raise ValueError(f"scipy:{name} chooses its own steps and cannot take dt=; give max_step=.")
    if options.min_step is not None and name != "LSODA":
        raise ValueError(f"scipy:{name} cannot take min_step=; of scipy's methods only LSODA does.")
    if any(kind.resets for kind in problem.plan.events):
        raise ValueError(
            f"scipy:{name} cannot take a reset. Use a method such as 'dop853' or 'radau5'."
        )
    if problem.settings.rtol < _LEAST_RTOL:
        raise ValueError(f"scipy:{name} cannot take an rtol below {_LEAST_RTOL:.3g}.")
    refuse_gradient(problem, model.y0, *t_span, options.t_eval)
    method = _method(name, problem)
    runs: list[Run] = []
    reached = np.full(model.layout.rows, problem.settings.t0)

    def report(t: np.ndarray) -> None:
        if show:
            reached[len(runs)] = t[0]
            show(reached)

    # LSODA's failures become a status. It keeps global state too, so threads must take turns.
    with filtered("ignore", "lsoda: ") if name == "LSODA" else nullcontext():
        for row in split(problem):
            # Euler's stepper has no memory and takes no step: it only fills the loop's slot.
            row = row._replace(options=options._replace(method="euler"))
            runs.append(EagerDriver(row, make_loop=partial(_ScipyLoop, method)).run(report))
    return Run.join(runs, np).map_states(model.layout.ops.array)
