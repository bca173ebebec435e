"""Differential equations and optimal control: write the mathematics once, and solve it anywhere."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from optcontrol._core.errors import SolverError, Status, TracingError
from optcontrol._solve import solve, step
from optcontrol.compat.scipy import solve_ivp
from optcontrol.integrate.events.event import Event
from optcontrol.integrate.output.solution import Solution, Stats
from optcontrol.linalg.solvers import Krylov, LinearSolver
from optcontrol.steppers.base import Step, Stepper, StepperWithMemory
from optcontrol.steppers.controllers import PID, Controller
from optcontrol.steppers.field import Field
from optcontrol.steppers.registry import RungeKutta, get_stepper, methods
from optcontrol.steppers.traits import Traits
from optcontrol.systems.callables import Diagonal, Semilinear
from optcontrol.systems.signals import Feedback, Signal

if TYPE_CHECKING:
    from optcontrol import calculus
    from optcontrol._core.free import Free
    from optcontrol.analysis.convergence import WorkPrecision, observed_order, work_precision
    from optcontrol.analysis.spectra import stability_limit
    from optcontrol.analysis.stability import Stability, stability
    from optcontrol.bvp.problem import Conditions
    from optcontrol.bvp.solution import BoundaryValueSolution
    from optcontrol.bvp.solve import solve_bvp
    from optcontrol.compat.torchdiffeq.calls import odeint, odeint_adjoint, odeint_event
    from optcontrol.control.hjb.solve import solve_hjb
    from optcontrol.control.hjb.value import ValueFunction
    from optcontrol.control.lqr.expansion import linearize
    from optcontrol.control.lqr.linear_quadratic import LinearQuadratic
    from optcontrol.control.lqr.riccati import Regulator, dlqr, lqr
    from optcontrol.control.mpc.controller import MPC
    from optcontrol.control.mpc.results import ClosedLoop, MPCStats, Plan
    from optcontrol.control.phases import Phases
    from optcontrol.control.problem import ControlProblem
    from optcontrol.control.sampled.descent import SampledOptimum, Sweep
    from optcontrol.control.sampled.sweep import SampledProblem
    from optcontrol.control.trajectory.optimize import optimize
    from optcontrol.control.trajectory.optimum import Optimum
    from optcontrol.control.trajectory.path import Outcome
    from optcontrol.control.trajectory.perturbation.feedback import NeighbouringFeedback
    from optcontrol.equilibria.steady_state import SteadyState, steady_state
    from optcontrol.fitting.fit import fit
    from optcontrol.fitting.posing.experiment import Experiment
    from optcontrol.fitting.result import Fit, FittedExperiment
    from optcontrol.function import Function
    from optcontrol.systems.dae import DAE
    from optcontrol.systems.hamiltonian import Hamiltonian
    from optcontrol.systems.ode import ODE
    from optcontrol.systems.tables import Table

__version__ = "0.2.0"

# These modules are slow to import, so each waits until one of its names is used.
_LAZY: dict[str, tuple[str, ...]] = {
    "optcontrol.control.lqr.linear_quadratic": ("LinearQuadratic",),
    "optcontrol.control.lqr.expansion": ("linearize",),
    "optcontrol.control.lqr.riccati": ("Regulator", "dlqr", "lqr"),
    "optcontrol.control.hjb.value": ("ValueFunction",),
    "optcontrol.control.hjb.solve": ("solve_hjb",),
    "optcontrol.analysis.convergence": ("WorkPrecision", "observed_order", "work_precision"),
    "optcontrol.analysis.stability": ("Stability", "stability"),
    "optcontrol.control.sampled.descent": ("SampledOptimum", "Sweep"),
    "optcontrol.control.sampled.sweep": ("SampledProblem",),
    "optcontrol.bvp.solution": ("BoundaryValueSolution",),
    "optcontrol.analysis.spectra": ("stability_limit",),
    "optcontrol.function": ("Function",),
    "optcontrol.systems.hamiltonian": ("Hamiltonian",),
    "optcontrol.systems.dae": ("DAE",),
    "optcontrol.systems.ode": ("ODE",),
    "optcontrol.systems.tables": ("Table",),
    "optcontrol.bvp.problem": ("Conditions",),
    "optcontrol.bvp.solve": ("solve_bvp",),
    "optcontrol.compat.torchdiffeq.calls": ("odeint", "odeint_adjoint", "odeint_event"),
    "optcontrol.control.trajectory.optimize": ("optimize",),
    "optcontrol.control.trajectory.optimum": ("Optimum",),
    "optcontrol.control.trajectory.perturbation.feedback": ("NeighbouringFeedback",),
    "optcontrol.control.trajectory.path": ("Outcome",),
    "optcontrol.control.phases": ("Phases",),
    "optcontrol.control.problem": ("ControlProblem",),
    "optcontrol.control.mpc.controller": ("MPC",),
    "optcontrol.control.mpc.results": ("ClosedLoop", "MPCStats", "Plan"),
    "optcontrol._core.free": ("Free",),
    "optcontrol.equilibria.steady_state": ("SteadyState", "steady_state"),
    "optcontrol.fitting.posing.experiment": ("Experiment",),
    "optcontrol.fitting.fit": ("fit",),
    "optcontrol.fitting.result": ("Fit", "FittedExperiment"),
}

__all__ = [
    "DAE",
    "MPC",
    "ODE",
    "PID",
    "BoundaryValueSolution",
    "ClosedLoop",
    "Conditions",
    "ControlProblem",
    "Controller",
    "Diagonal",
    "Event",
    "Experiment",
    "Feedback",
    "Field",
    "Fit",
    "FittedExperiment",
    "Free",
    "Function",
    "Hamiltonian",
    "Krylov",
    "LinearQuadratic",
    "LinearSolver",
    "MPCStats",
    "NeighbouringFeedback",
    "Optimum",
    "Outcome",
    "Phases",
    "Plan",
    "Regulator",
    "RungeKutta",
    "SampledOptimum",
    "SampledProblem",
    "Semilinear",
    "Signal",
    "Solution",
    "SolverError",
    "Stability",
    "Stats",
    "Status",
    "SteadyState",
    "Step",
    "Stepper",
    "StepperWithMemory",
    "Sweep",
    "Table",
    "TracingError",
    "Traits",
    "ValueFunction",
    "WorkPrecision",
    "calculus",
    "dlqr",
    "fit",
    "get_stepper",
    "linearize",
    "lqr",
    "methods",
    "observed_order",
    "odeint",
    "odeint_adjoint",
    "odeint_event",
    "optimize",
    "solve",
    "solve_bvp",
    "solve_hjb",
    "solve_ivp",
    "stability",
    "stability_limit",
    "steady_state",
    "step",
    "work_precision",
]


def __getattr__(name: str) -> Any:
    if name == "calculus":
        return import_module("optcontrol.calculus")
    for module, names in _LAZY.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'optcontrol' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
