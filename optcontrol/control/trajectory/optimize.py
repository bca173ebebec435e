"""`optimize`."""

from __future__ import annotations

import math
import time
from contextlib import nullcontext
from functools import partial
from numbers import Real

import numpy as np

from optcontrol._core.errors import SolverError
from optcontrol._core.free import Free
from optcontrol._core.meshes import times_within
from optcontrol._core.naming import unknown
from optcontrol._core.options import checks_options
from optcontrol._core.progress import iteration_counter
from optcontrol.control.phases import Phases
from optcontrol.control.problem import ControlProblem
from optcontrol.control.statement import Initial
from optcontrol.control.terms.tables import has_tables, outside_tables
from optcontrol.control.trajectory.collocation.solver import Collocation
from optcontrol.control.trajectory.first_paths import GivenGuess, first_paths
from optcontrol.control.trajectory.leg import Leg
from optcontrol.control.trajectory.multistart import (
    Instances,
    Paths,
    Searcher,
    choose_final_modes,
    resolve_brief_constraints,
    restart_unmoved,
)
from optcontrol.control.trajectory.optimum import Optimum
from optcontrol.control.trajectory.path import Budget, Candidate, Outcome, Path
from optcontrol.control.trajectory.posing.instance import Instance
from optcontrol.control.trajectory.posing.standard_form import ParamsOrFree, Posed
from optcontrol.steppers.base import Stepper

_CHOICES = {"transcription": ("auto", "shooting", "collocation"), "on_failure": ("raise", "status")}


@checks_options
def optimize(
    problem: ControlProblem | Phases,
    *,
    params: ParamsOrFree | None = None,
    initial: Initial = None,
    t_span: tuple[float, float | Free] | None = None,
    guess: GivenGuess = None,
    transcription: str = "auto",
    method: str | Stepper = "auto",
    rtol: float = 1e-7,
    max_iterations: int = 5000,
    time_limit: float | None = None,
    progress: bool = False,
    on_failure: str = "raise",
) -> Optimum:
    """Find a local minimum of a control problem, and check it to second order.

    Collocation takes any problem. It uses four Radau points an interval and an interior-point
    method, compiles nothing, and scales the problem and refines the mesh by itself. The times at
    which a control switches, or the path crosses a jump, are among its unknowns. Convex kinks of a
    cost, such as `abs(u)` or a norm, are solved exactly. If ℋ is not convex in the control, its
    other local minima are searched too, and the control jumps where two are equally low.

    Shooting applies Newton's method to Hamilton's equations, for quadratic and angle controls. It
    takes about a second to compile, and pays in a long series of solves at a tight tolerance.

    Without a guess, the states run straight from their initial to their final values, and the
    controls are zero or in the middle of their bounds. If that start fails, others are tried.

    Long contact with a non-convex path constraint is slow. So is a thrust vector whose norm is the
    cost: state it as a throttle and an angle. But an angle is ill-determined while the path rests
    at its target, so there give the vector's components and a constraint on its norm.

    Args:
        params: A number or a `Signal` for each parameter, or `Free` for one to optimise.
        initial, t_span: In place of the problem's own. `initial` is a dict or an array.
        guess: An earlier `Optimum`, or a dict that gives any state or control as a number, evenly
            spaced samples, an expression in the time or a function of it. The time's entry is the
            final time. `Phases` take a list of such dicts or results too.
        transcription: "collocation" is for any problem, and "shooting" for smooth and saturated
            controls while no state constraint is active and no jump with the state is crossed.
            "auto" collocates, but tries shooting first if a `method` is named or the guess was
            found by shooting.
        method: The integrator for shooting: a name from `methods()`, or a `Stepper`.
        rtol: The error aimed at in the cost and the states, relative to their size. A state's size
            is its greatest, or that of its moves if it stays far from zero. Up to ten times `rtol`
            is accepted where a finer mesh no longer helps.
        max_iterations: Over all meshes and starts.
        time_limit: In seconds. When it runs out, the best iterate comes back as "not_converged",
            without an error. It keeps the controls' bounds, and serves as a guess. The clock is
            read between iterations; for a controller with a deadline, use `MPC`.
        progress: Show the iterations, with the cost and the violation of the constraints.
        on_failure: "status" returns the last iterate, with its `status`, instead of raising.

    Raises:
        SolverError: If the problem is infeasible, unbounded or unconverged, with the likely cause.

    >>> x, v, u = sp.symbols("x v u")
    >>> problem = oc.ControlProblem(
    ...     {x: v, v: u}, [u], u**2 / 2, initial={x: 0, v: 0}, final={x: 1, v: 0}, t_span=(0, 1)
    ... )
    >>> round(oc.optimize(problem).cost, 6)
    6.0
    """
    if not isinstance(problem, ControlProblem | Phases):
        raise TypeError(
            f"optimize takes an oc.ControlProblem or oc.Phases, not {type(problem).__name__}."
        )
    for name, value in (("transcription", transcription), ("on_failure", on_failure)):
        if value not in _CHOICES[name]:
            raise ValueError(unknown(name, value, _CHOICES[name]))
    if not 1e-11 <= rtol <= 0.1:
        raise ValueError(f"rtol must be between 1e-11 and 0.1, not {rtol}.")
    if not (max_iterations >= 1 and max_iterations % 1 == 0):
        raise ValueError(f"max_iterations must be a positive whole number, not {max_iterations}.")
    if not (time_limit is None or (isinstance(time_limit, Real) and time_limit > 0)):
        raise ValueError(f"time_limit must be a positive number of seconds, not {time_limit!r}.")
    budget = Budget(int(max_iterations), time.monotonic() + (time_limit or math.inf))
    posed = Posed.of(problem, params, initial, t_span)
    starts = first_paths(posed, guess)

    def collocate(instances: Instances, starts: Paths) -> Candidate:
        return Collocation(instances, starts, rtol, budget).solve()

    search: Searcher = collocate
    shot_before = isinstance(guess, Optimum) and guess.transcription == "shooting"
    if transcription == "shooting" or (
        transcription == "auto" and (method != "auto" or shot_before)
    ):
        from optcontrol.control.trajectory.shooting.search import by_shooting

        search = by_shooting(collocate, posed, method, rtol, budget, transcription == "shooting")
    search = partial(resolve_brief_constraints, search, tolerance=rtol, budget=budget)
    if transcription != "shooting":
        search = partial(choose_final_modes, search, tolerance=rtol, budget=budget)
    with iteration_counter() if progress else nullcontext() as budget.report:
        found = restart_unmoved(search, posed.instances, starts, rtol, budget)

    outcome, message = found.outcome, found.cause or "A local minimum, checked to second order."
    if outcome in (Outcome.OPTIMAL, Outcome.NOT_CONVERGED):
        for cause in filter(None, map(_outside_tables, posed.instances, found.paths)):
            outcome, message = Outcome.NOT_CONVERGED, f"On the path found, {cause}"
    if outcome is Outcome.ITERATION_LIMIT and budget.expired:
        outcome, on_failure = Outcome.NOT_CONVERGED, "status"
        message = f"The time limit of {time_limit:g} s ran out. {found.cause}"
    elif outcome is Outcome.ITERATION_LIMIT:
        message = (
            f"The budget of {max_iterations} iterations ran out. Raise max_iterations=, or take "
            f"this iterate with on_failure='status'. {found.cause}"
        )
    if outcome is not Outcome.OPTIMAL and on_failure == "raise":
        raise SolverError(message.strip())
    legs = tuple(map(Leg, posed.stated.phases, posed.instances, found.paths, found.costs))
    return Optimum(
        found.cost,
        found.residuals,
        outcome,
        message.strip(),
        found.transcription,
        budget.spent,
        posed,
        legs,
        range(len(legs)),
    )


def _outside_tables(instance: Instance, path: Path) -> str | None:
    if not has_tables(instance.problem):
        return None
    check = partial(outside_tables, instance.problem, instance.values)
    t = times_within(path.edges, np.linspace(0, 1, 5)).ravel()
    rows = path(t)[: len(instance.lower)]
    return check(t, [*rows]) or check(t[-1], [*rows[:, -1]], at_end=True)
