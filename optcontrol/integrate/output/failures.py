"""Failure to solve, and its likely cause."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

import numpy as np

from optcontrol._core.arrays import to_host
from optcontrol._core.errors import SolverError, Status
from optcontrol.integrate.output.dae_index import diagnosis
from optcontrol.integrate.posing.models import CallableModel
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.run import Run
from optcontrol.steppers.registry import STEPPERS

if TYPE_CHECKING:
    from optcontrol.integrate.posing.symbolic import SymbolicModel

_CHATTER = (
    "the state chatters across a jump in the field. Both sides push toward the jump, so every step "
    "crosses it and is tiny, and at this pace {:.0f} steps would get nowhere. Smooth the jump, as "
    "with tanh, stop at it with a terminal event, or give dt= for fixed steps."
)


def first_failure(problem: Problem, run: Run) -> SolverError:
    failed, layout = np.flatnonzero(run.status < 0), problem.model.layout
    first = failed[0]
    t, status = float(to_host(run.t)[first]), Status(int(run.status[first]))
    state = np.array(run.y[first].tolist())
    cause = _cause(problem, run.methods[-1], status, state)
    attempts = run.steps[first] + run.rejected[first]
    if status == Status.TOO_MANY_STEPS and attempts < problem.settings.max_steps:
        cause = _CHATTER.format(problem.settings.max_steps)
    if status == Status.NOT_FINITE_AT_START and run.steps[first] and not np.isfinite(state).all():
        cause = f"a reset gave a state that is not finite.{problem.model.suspicion()}"
    if (mass := problem.model.mass_matrix) and mass.singular and np.isfinite(state).all():
        if status in (Status.STEP_FAILED, Status.STEP_TOO_SMALL):
            cause += " Or the algebraic equations lose their solution here, as at a fold."
        cause = diagnosis(problem, first, t, state) or cause
    if not isinstance(problem.model, CallableModel):
        from optcontrol.integrate.output import symbolic_causes as causes

        model = cast("SymbolicModel", problem.model)
        if status == Status.POLE and (divisor := causes.divisor(model, first, t, state)):
            cause = cause.replace("pole there", f"pole there, where it divides by {divisor}")
        cause = causes.outside_table(model, first, t, state) or cause + causes.overflow(model, t)
    if not layout.batch:
        return SolverError(f"The solve failed at t = {t:.12g}: {cause}", t, None, status)
    index = tuple(map(int, np.unravel_index(first, layout.batch)))
    row = index[0] if len(index) == 1 else index
    message = (
        f"The solve failed at t = {t:.12g} in row {row}: {cause} {len(failed)} of {layout.rows} "
        "rows failed; on_failure='status' keeps the others."
    )
    return SolverError(message, t, row, status)


def _cause(problem: Problem, name: str, status: Status, state: np.ndarray) -> str:
    method, suspicion = problem.options.method, problem.model.suspicion()
    stepper = STEPPERS.get(name) if isinstance(method, str) else method
    size = f"The largest component of the state is {abs(state).max():.3g}."
    stiff = " If the problem is stiff, use method='radau5'."
    if stepper and stepper.traits.stiff:
        stiff = ""
    if status == Status.POLE:
        return "the field has a pole there. End the span, or stop at a terminal event, before it."
    if status == Status.INCONSISTENT:
        return (
            "no values satisfy the algebraic equations with a regular Jacobian, as far as Newton's "
            "iteration can find. Check them and the differential states, or give a better guess in "
            "y0."
        )
    if status == Status.ZENO:
        return (
            "resets or switches pile up there, endlessly many in a finite time (Zeno). End the "
            "solve with a terminal event, or let a reset turn off the force that drives them. "
            "on_failure='status' keeps the solution so far."
        )
    if status == Status.NOT_FINITE_AT_START:
        if not np.isfinite(state).all():
            return "y0 is not finite."
        return (
            "the field is not finite at the start. Check y0 and the parameters, and if it is 0/0 "
            f"there, give it its limit.{suspicion}"
        )
    if status == Status.TOO_MANY_STEPS:
        return (
            f"{problem.settings.max_steps:.0f} steps did not reach the end.{stiff} A field that "
            "chatters ever faster around a point needs a terminal event near it. "
            "Otherwise raise max_steps=, with t_eval= so that not every step is kept."
        )
    if status == Status.STEP_TOO_SMALL and problem.plan.has_min_step:
        return f"a step of min_step = {problem.settings.min_step:g} missed the tolerance.{stiff}"
    if status == Status.STEP_TOO_SMALL:
        return (
            f"the step fell below what float64 can resolve. {size} The solution probably blows up "
            "here, or the field is singular; if it jumps, name the time in breakpoints=, and if "
            f"rounding is the limit, loosen rtol= and atol=.{stiff}"
        )
    newton = ", or Newton's iteration failed" if stepper and stepper.traits.implicit else ""
    if problem.plan.adaptive:
        return (
            f"however short the step, its result was not finite{newton}. {size} The solution "
            "blows up here or leaves the field's domain; a terminal event can stop it in time."
            f"{suspicion}"
        )
    return (
        f"the next step's result was not finite{newton}. {size} Either the solution blows up or "
        f"leaves the field's domain, or dt = {problem.settings.dt:g} is too long: shorten it, or "
        f"let the steps adapt.{stiff}{suspicion}"
    )
