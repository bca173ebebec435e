"""`MPC`: a controller that solves a problem again at each sample."""

from __future__ import annotations

import math
import time
import warnings
from numbers import Integral

import numpy as np

from optcontrol._core.arrays import as_dict, as_float
from optcontrol._core.errors import SolverError
from optcontrol._core.naming import unknown
from optcontrol._core.options import checks_options
from optcontrol.control.mpc.jumps import Jumps
from optcontrol.control.mpc.results import ClosedLoop, MPCStats, Plan
from optcontrol.control.mpc.simulation import Plant, closed_loop
from optcontrol.control.mpc.sqp.accuracy import Accuracy
from optcontrol.control.mpc.sqp.guess import first_guess, shifted
from optcontrol.control.mpc.sqp.solver import SQP, Iterate, Limits
from optcontrol.control.mpc.terms import Labelled, RateBounds, Terms, Weights, numbers
from optcontrol.control.mpc.transcription.horizon import Horizon, sample_times
from optcontrol.control.mpc.transcription.model import Model
from optcontrol.control.mpc.transcription.program import NonlinearProgram
from optcontrol.control.problem import ControlProblem
from optcontrol.control.statement import Values
from optcontrol.control.terms.tables import has_tables, outside_at
from optcontrol.systems.signals import Params, Signal

_MOST_INTERVALS = 10_000
_MOST_ITERATIONS = 300
_ON_FAILURE = ("raise", "fallback")
_CAUSES = "The cost may be unbounded below, or it may jump with a state or a control."


class MPC:
    """Model-predictive control: `mpc(now, y)` plans from the state y and gives the first control.

    Everything is derived and compiled here, once. The horizon is as long as the problem's span and
    moves with `now`, and the control is held over each `dt`. Constraints hold at those samples,
    and final conditions at the last. The measured state may break one that involves no control. The
    integrator is RK4, or Radau IIA for a stiff model.

    A `Signal` is read ahead over the horizon, and keeps its last value past its record. The
    integrator stops at its knots, but may miss a pulse that is a formula of the time and is briefer
    than a quarter of `dt`. `abs` and `sp.Max` in a cost are solved exactly; if they involve no
    control, they are summed by the trapezoidal rule. A plan that rests on a kink of the dynamics,
    as of a linear `Table`, takes 10 to 50 iterations.

    Args:
        problem: The `ControlProblem` that is solved at each sample.
        params: The parameters' first values. A step may replace any of them.
        soft: Weights that turn constraints into costs, of weight × ∫ violation dt. Keys are states,
            for their bounds, or constraints as the problem has them. One number softens all that
            involve a state. Once its weight exceeds its multiplier, a soft constraint is kept
            exactly wherever it can be.
        rate_cost: w, or {control: w}, adds w ∫ (du/dt)² dt, from the control last applied on.
            The first is free, unless that step is given `applied`.
        rate_bounds: {control: (lower, upper)} limits du/dt, the change at a sample over `dt`.
        tolerance: A step iterates until the plan's error is estimated to be this small, relative to
            how far each variable moves. By default that is one iteration while little changes.
        rtol: The relative error allowed to the integrator in one interval, and to a constraint.
        max_iterations, deadline: A step returns what it has after so many iterations, or before so
            many seconds, and `stats.status` says so. It always makes one iteration. Without
            `max_iterations`, a step fails if 300 do not converge.
        on_failure: A step that finds no feasible plan, or whose plan reads a `Table` outside its
            axes, will "raise" a `SolverError`, or "fallback" on the last plan, with a warning,
            until that plan runs out.

    >>> x, u = sp.symbols("x u")
    >>> problem = oc.ControlProblem({x: u}, [u], x**2 + u**2, t_span=(0, 2), bounds={u: (-1, 1)})
    >>> oc.MPC(problem, dt=0.1)(0.0, {x: 3.0})
    array([-1.])
    """

    plan: Plan | None
    """The last that was found."""
    stats: MPCStats | None
    """Of the last step."""

    @checks_options
    def __init__(
        self,
        problem: ControlProblem,
        dt: float,
        *,
        params: Params | None = None,
        soft: Weights = None,
        rate_cost: Weights = None,
        rate_bounds: RateBounds = None,
        tolerance: float = 1e-3,
        rtol: float = 1e-4,
        max_iterations: int | None = None,
        deadline: float | None = None,
        on_failure: str = "raise",
    ) -> None:
        self._terms = Terms(problem, soft, rate_cost, rate_bounds)
        self.problem, self.dt = problem, _positive(dt, "dt")
        horizon = self._terms.horizon
        if not 1 - 1e-9 <= horizon / self.dt <= _MOST_INTERVALS:
            raise ValueError(
                f"The problem's span of {horizon:g} is the horizon, and must be from 1 to "
                f"{_MOST_INTERVALS:,} times dt={self.dt:g}."
            )
        if on_failure not in _ON_FAILURE:
            raise ValueError(unknown("on_failure", on_failure, _ON_FAILURE))
        if not (
            max_iterations is None or (isinstance(max_iterations, Integral) and max_iterations > 0)
        ):
            raise ValueError(
                f"max_iterations must be a whole number, at least 1, not {max_iterations}."
            )
        self._tolerances = _positive(tolerance, "tolerance"), _positive(rtol, "rtol")
        self._deadline = math.inf if deadline is None else _positive(deadline, "deadline")
        self._max_iterations, self._on_failure = max_iterations, on_failure
        self._offsets = sample_times(0.0, horizon, self.dt)
        self._jumps = Jumps(problem, horizon)
        self._compile()
        self._keys = problem.keys(problem.parameters, "parameter")
        self._given = self._keys.spread(as_dict(params, "params"))
        self._values: Values | None = None
        if not self._terms.bounds_vary:
            self._read_bounds({})
        if {*self._given, *self._terms.unused} == set(problem.parameters):
            self._updated(None)
        self.reset()

    def _compile(self) -> None:
        self._model = Model(self.problem, self._terms, np.diff(self._offsets))
        self._quadratic = self._model.quadratic_program()
        self._has_tables = has_tables(self.problem)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_model": None, "_quadratic": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._compile()

    def reset(self) -> None:
        """Forget the plan and the control last applied. The parameters keep their values."""
        self.plan = self.stats = None
        self._iterate: Iterate | None = None
        self._applied: np.ndarray | None = None

    def __call__(
        self, now: float, y: Labelled, params: Params | None = None, applied: Labelled | None = None
    ) -> np.ndarray:
        """The controls to hold from the time `now`, at which the state is `y`.

        `params` replace those given before. `applied` is the control that was really applied last,
        if that is not what the last step returned.
        """
        began, problem = time.perf_counter(), self.problem
        if not math.isfinite(now := as_float(now, "The time")):
            raise ValueError(f"The time must be finite, not {now}.")
        state = numbers(y, problem.states, "state")
        previous = self._applied
        if applied is not None:
            previous = numbers(applied, problem.controls, "control")
        values = self._updated(params)
        for value in values.values():
            if isinstance(value, Signal) and now < value.times[0]:
                value.check_covers(np.array(now))
        horizon = Horizon(now, self._offsets, [*values.values()])
        limits = Limits(
            *self._tolerances, self._max_iterations or _MOST_ITERATIONS, began + self._deadline
        )
        with np.errstate(all="ignore"):
            program = NonlinearProgram(self._model, horizon, previous, self._box)
            solver, status, iterations = self._solve(program, state, previous, limits)
        message = self._failure(solver, status, now) or self._outside_tables(solver, now)
        method = solver.point.method
        violation = float(solver.point.violations.max())
        status = "failed" if message and status != "infeasible" else status
        seconds = time.perf_counter() - began
        self.stats = MPCStats(
            status,
            iterations,
            seconds,
            violation,
            method.name,
            method.steps,
            solver.accuracy.error,
            message,
        )
        if message:
            self._applied = self._fall_back(now, message, program)
        else:
            self._iterate, m = solver.iterate, len(problem.controls)
            path = self._iterate.path.T.copy()
            self.plan = Plan(
                horizon.times, path[:, m:], path[:-1, :m], solver.point.cost, problem, values
            )
            self._applied = path[0, :m].copy()
            self._warn(solver.accuracy, limits.rtol)
        return self._applied.copy()

    def simulate(
        self,
        plant: Plant | None = None,
        t_span: tuple[float, float] | None = None,
        y0: Labelled | None = None,
        *,
        params: Params | None = None,
    ) -> ClosedLoop:
        """Reset the controller, and run it in a loop with a plant, which `solve` integrates.

        The plant is an `ODE` with the controls among its parameters, a function `f(t, y, u, …)`
        or a `StateSpace` as the problem would take it, or by default the problem's dynamics. An
        `ODE` may have further states, and it or a function further parameters. `t_span` and `y0`
        default to the problem's span and `initial`. The plant may jump. A function that cannot be
        traced gets u as an array, and no parameters.
        """
        self.reset()
        return closed_loop(self, self._updated, self._terms, plant, t_span, y0, params)

    def _updated(self, params: Params | None) -> Values:
        if params is not None or self._values is None:
            given = self._given | self._keys.spread(as_dict(params, "params"))
            values = self.problem.values(dict.fromkeys(self._terms.unused, 0.0) | given)
            if self._terms.bounds_vary:
                self._read_bounds(values)
            if self._values is None:
                self._jumps.refuse(values)
            self._given, self._values = given, values
        return self._values

    def _read_bounds(self, values: Values) -> None:
        self._box = np.roll(self.problem.box(values), len(self.problem.controls), axis=1)

    def _solve(
        self,
        program: NonlinearProgram,
        state: np.ndarray,
        previous: np.ndarray | None,
        limits: Limits,
    ) -> tuple[SQP, str, int]:
        """From the last plan if that reaches to now, and afresh if it does not or if that fails."""
        spent, now = 0, program.horizon.times[0]
        if self.plan and self._iterate and self.plan.t[0] <= now < self.plan.t[-1]:
            guess = shifted(self._iterate, self.plan.t, program, state)
            solver = SQP(program, self._quadratic, guess, limits)
            status, spent = solver.run(), solver.iterations
            if not self._failure(solver, status, 0) or time.perf_counter() > limits.deadline:
                return solver, status, spent
        solver = SQP(program, self._quadratic, first_guess(program, state, previous), limits)
        return solver, solver.run(), spent + solver.iterations

    def _failure(self, solver: SQP, status: str, now: float) -> str:
        """What went wrong, if anything. At a limit that the user set, any iterate will do."""
        if status == "infeasible":
            what = f"no feasible plan was found. {solver.diagnosis()}"
        elif status == "failed":
            what = f"the solver failed. {solver.diagnosis() or _CAUSES}"
        elif status == "iteration_limit" and self._max_iterations is None:
            what = (
                f"the solver did not converge in {_MOST_ITERATIONS} iterations. "
                f"{solver.diagnosis() or _CAUSES} With max_iterations=, an unfinished plan is used."
            )
        else:
            return ""
        return f"At t = {now:g} {what}"

    def _outside_tables(self, solver: SQP, now: float) -> str:
        problem, m = self.problem, len(self.problem.controls)
        if not self._has_tables:
            return ""
        width = m + len(problem.states)
        rows = solver.point.inputs[np.r_[m:width, :m, width : width + 1 + len(problem.parameters)]]
        cause = outside_at(problem, [*rows]) or outside_at(problem, [*rows[:, -1]], at_end=True)
        return f"In the plan of t = {now:g} {cause}" if cause else ""

    def _fall_back(self, now: float, message: str, program: NonlinearProgram) -> np.ndarray:
        if self._on_failure == "raise":
            raise SolverError(message, now)
        plan, now = self.plan, now + program.horizon.margin
        if plan is None or not plan.t[0] <= now < plan.t[-1]:
            raise SolverError(f"{message} No earlier plan reaches this time, to fall back on.", now)
        warnings.warn(
            f"{message} The control comes from the plan of t = {plan.t[0]:g}.", RuntimeWarning, 4
        )
        control, m = plan.u[plan.t.searchsorted(now, "right") - 1], plan.u.shape[1]
        return np.clip(control, program.lower[:m, 0], program.upper[:m, 0])

    def _warn(self, accuracy: Accuracy, rtol: float) -> None:
        if accuracy.error > rtol:
            name = (*self._model.state_names, "the cost")[accuracy.worst]
            message = (
                f"No integrator predicts {name} to rtol={rtol:g}. See mpc.stats.error, and "
                "shorten dt or smooth the model."
            )
            warnings.warn(message, RuntimeWarning, 3)

    def __repr__(self) -> str:
        return f"<MPC of {len(self._offsets) - 1} intervals of {self.dt:g}>"


def _positive(value: float, name: str) -> float:
    if not 0 < (number := as_float(value, name)) < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}.")
    return number
