"""Solving a sparse nonlinear program with Uno's interior-point method."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import unopy

from optcontrol.control.trajectory.path import Outcome

if TYPE_CHECKING:
    from optcontrol.control.trajectory.collocation.program import NonlinearProgram

_DIVERGED = 1e10  # the unknowns are scaled to be near 1
_STATIONARY = 1e-7
_ACCEPTABLE = 300  # tolerances, where the last digits will not come
_NEAR, _PATIENCE = 1e-4, 40  # residuals, and iterations without progress
_RECENTRING = 1e-2  # the barrier with which a run that crawled goes on
_LENIENT = {"filter_beta": 1e4, "barrier_k_epsilon": 0.1}
_RUNNING = threading.Lock()  # runs that overlap would leave Uno's handler of Ctrl-C installed
_OUTCOMES = {
    unopy.SolutionStatus.FEASIBLE_KKT_POINT: Outcome.OPTIMAL,
    unopy.SolutionStatus.INFEASIBLE_STATIONARY_POINT: Outcome.INFEASIBLE,
    unopy.SolutionStatus.INFEASIBLE_SMALL_STEP: Outcome.INFEASIBLE,
    unopy.SolutionStatus.DIVERGING_ITERATE: Outcome.UNBOUNDED,
    unopy.SolutionStatus.UNBOUNDED_OBJECTIVE: Outcome.UNBOUNDED,
}


class RunOptions(NamedTuple):
    barrier: float
    """The first barrier parameter. A small one says that the start is near the solution."""
    tolerance: float
    iterations: int
    lenient: bool = False
    """Whether the line search takes steps that raise both the cost and the violation."""


class Iterate(NamedTuple):
    """Where Uno stopped. The Lagrangian is the objective plus multipliers times constraints."""

    x: np.ndarray
    multipliers: np.ndarray
    bound_multipliers: np.ndarray
    """(2, unknowns): of the lower bounds and of the upper ones, neither negative."""
    outcome: Outcome
    iterations: int
    stalled: bool
    """Whether it is only near a minimum, short of the tolerance."""
    lenient: bool


class _Termination:
    """Stops Uno when a callback has raised, which it would swallow, or when it is stuck."""

    def __init__(self, program: NonlinearProgram, run_options: RunOptions) -> None:
        self.raised: BaseException | None = None
        self.stranded = self.stalled = self.crawling = self.on_tip = False
        self._may_crawl = (
            bool(program.instance.problem.path_inequalities) and not run_options.lenient
        )
        self._patience = _PATIENCE * (4 if run_options.lenient else 1)
        # At the tip of a norm rounding blurs the slope, so it will do if the other errors are
        # small. The norms share the error of an objective whose size is the number of intervals.
        tips, share = program.positive.size, _ACCEPTABLE * run_options.tolerance
        self._enough = share * max(1, program.intervals / tips) if tips else 0
        self._least, self._idle = np.inf, 0

    def guard(self, callback: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*arguments: Any) -> Any:
            try:
                return callback(*arguments)
            except FloatingPointError:
                raise  # tells Uno to shorten its step
            except BaseException as error:
                self.raised = self.raised or error
                return 0.0

        return guarded

    def should_stop(self, *state: Any) -> bool:
        """Rounding can keep Uno at a minimum, or at a least violation, that it never confirms."""
        objective_weight, violation, *residuals = state[4:]
        self.stranded = objective_weight == 0 and max(residuals) < _STATIONARY < violation
        error = max(violation, *residuals) if objective_weight else np.inf
        self._least, self._idle = (
            (error, 0) if error < self._least / 2 else (self._least, self._idle + 1)
        )
        idle = objective_weight > 0 and self._idle > self._patience and violation < _NEAR
        self.stalled = idle and residuals[1] < _NEAR
        self.crawling = idle and self._may_crawl and residuals[0] > _STATIONARY
        blurred = objective_weight > 0 and self._idle > _PATIENCE / 4
        self.on_tip = blurred and max(violation, residuals[1]) < self._enough
        return any((self.stranded, self.stalled, self.crawling, self.on_tip, self.raised))


def minimize(program: NonlinearProgram, run_options: RunOptions) -> Iterate:
    """Run Uno's emulation of IPOPT from `program.start`.

    A step along a curved constraint raises both the cost and the violation, so the line search
    cuts it short (the Maratos effect). A run that crawls in that way goes on with a lenient filter.
    """
    watch = _Termination(program, run_options)
    first = _run(program, program.start, program.start_multipliers, run_options, watch)
    if not watch.crawling or first.iterations >= run_options.iterations:
        return first
    rest = RunOptions(
        _RECENTRING, run_options.tolerance, run_options.iterations - first.iterations, True
    )
    second = _run(program, first.x, first.multipliers, rest, _Termination(program, rest))
    settled = second.outcome is Outcome.OPTIMAL and not second.stalled
    best = first if first.stalled and not settled else second
    return best._replace(iterations=first.iterations + second.iterations)


def _run(
    program: NonlinearProgram,
    x: np.ndarray,
    multipliers: np.ndarray,
    run_options: RunOptions,
    watch: _Termination,
) -> Iterate:
    barrier, tolerance, max_iterations, lenient = run_options
    solver, relaxation = unopy.UnoSolver(), min(1e-8, 10 * tolerance)
    solver.set_preset("ipopt")
    options = {
        "logger": "SILENT",
        "max_iterations": max_iterations,
        "use_function_scaling": False,
        "primal_tolerance": tolerance,
        "dual_tolerance": tolerance,
        "tight_unscaled_primal_infeasibility_tolerance": 1.0,
        "tight_unscaled_complementarity_tolerance": 1.0,
        "acceptable_tolerance": _ACCEPTABLE * tolerance,
        "acceptable_iteration_threshold": 8,
        "bound_relaxation_factor": 0.0 if program.strict else relaxation,
        "filter_ubd": 10.0,  # the cost can fall without end on paths that ignore the dynamics
        "filter_fact": 2.0,
        "diverging_iterate_threshold": _DIVERGED,
        "barrier_initial_parameter": barrier,
        "barrier_default_multiplier": min(1.0, barrier**0.5 * 3),
        "barrier_push_variable_to_interior_k1": min(0.01, 10 * barrier),
        "barrier_push_variable_to_interior_k2": min(0.01, 10 * barrier),
    }
    for name, value in (options | _LENIENT if lenient else options).items():
        solver.set_option(name, value)
    solver.set_termination_callback(watch.should_stop)
    model = _model(program, watch.guard, -1.5 * relaxation * program.clearance)
    model.set_initial_primal_iterate(x.tolist())
    model.set_initial_dual_iterate(multipliers.tolist())
    with _RUNNING, np.errstate(all="ignore"):
        result = solver.optimize(model)
    if watch.raised:
        raise watch.raised
    if result.optimization_status == unopy.OptimizationStatus.USER_INTERRUPTION:
        signal.raise_signal(signal.SIGINT)  # Uno takes Ctrl-C for itself while it runs
    outcome = _OUTCOMES.get(result.solution_status, Outcome.NOT_CONVERGED)
    if watch.stranded:
        outcome = Outcome.INFEASIBLE
    elif watch.stalled or watch.on_tip:
        outcome = Outcome.OPTIMAL
    elif outcome is Outcome.NOT_CONVERGED and result.number_iterations >= max_iterations:
        outcome = Outcome.ITERATION_LIMIT
    size, rows = len(program.start), len(program.floor)
    duals = [result.lower_bound_dual_solution, result.upper_bound_dual_solution]
    return Iterate(
        np.array(result.primal_solution)[:size],
        np.array(result.constraint_dual_solution)[:rows],
        abs(np.array([np.array(dual)[:size] for dual in duals])),
        outcome,
        result.number_iterations,
        watch.stalled,
        lenient,
    )


def _model(program: NonlinearProgram, guard: Callable[..., Any], ceiling: np.ndarray) -> Any:
    def filling(compute: Callable[..., np.ndarray]) -> Callable[..., None]:
        def fill(*arguments: Any) -> None:
            arguments[-1][:] = compute(*arguments[:-1])

        return guard(fill)

    lower, upper = program.bounds.tolist()
    model = unopy.Model(
        unopy.PROBLEM_NONLINEAR, len(lower), lower, upper, unopy.ZERO_BASED_INDEXING
    )
    model.set_objective(unopy.MINIMIZE, guard(program.objective), filling(program.gradient))
    rows, columns = program.jacobian_pattern.tolist()
    count = len(program.floor)
    model.set_constraints(
        count,
        filling(program.constraints),
        (program.floor + ceiling).tolist(),
        ceiling.tolist(),
        len(rows),
        rows,
        columns,
        filling(program.jacobian),
    )
    columns, rows = np.sort(program.hessian_pattern, axis=0).tolist()
    model.set_lagrangian_hessian(
        len(rows), unopy.LOWER_TRIANGLE, rows, columns, filling(program.hessian)
    )
    model.set_lagrangian_sign_convention(unopy.MULTIPLIER_POSITIVE)
    return model
