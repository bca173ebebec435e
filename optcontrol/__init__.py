"""Differential equations and optimal control: write the mathematics once, and solve it anywhere."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from optcontrol.integrate.errors import SolverError
from optcontrol.integrate.events import Event
from optcontrol.integrate.field import Field
from optcontrol.integrate.solution import Solution, Stats
from optcontrol.integrate.solve import solve, step
from optcontrol.integrate.state import Status
from optcontrol.steppers.base import Step, Stepper, StepperWithMemory, Traits
from optcontrol.steppers.registry import RungeKutta, get_stepper, methods
from optcontrol.systems.callables import Diagonal, Semilinear
from optcontrol.systems.hamiltonian import Hamiltonian
from optcontrol.systems.ode import ODE
from optcontrol.systems.signals import Feedback, Signal

if TYPE_CHECKING:
    from optcontrol.analysis.convergence import WorkPrecision, observed_order, work_precision
    from optcontrol.analysis.stability import Stability, stability
    from optcontrol.compat.calls import odeint, odeint_adjoint, odeint_event
    from optcontrol.control.bvp.solution import BoundaryValueSolution
    from optcontrol.control.bvp.solve import solve_bvp
    from optcontrol.control.descent import SampledOptimum, Sweep
    from optcontrol.control.expansion import linearize
    from optcontrol.control.hjb.solve import solve_hjb
    from optcontrol.control.hjb.value import ValueFunction
    from optcontrol.control.linear_quadratic import LinearQuadratic
    from optcontrol.control.optimize import optimize
    from optcontrol.control.optimum import Optimum
    from optcontrol.control.path import Outcome
    from optcontrol.control.problem import ControlProblem
    from optcontrol.control.riccati import Regulator, lqr
    from optcontrol.control.spans import Free
    from optcontrol.control.sweep import SampledProblem

# These modules are slow to import, so each waits until one of its names is used.
_LAZY: dict[str, tuple[str, ...]] = {
    "optcontrol.control.linear_quadratic": ("LinearQuadratic",),
    "optcontrol.control.expansion": ("linearize",),
    "optcontrol.control.riccati": ("Regulator", "lqr"),
    "optcontrol.control.hjb.value": ("ValueFunction",),
    "optcontrol.control.hjb.solve": ("solve_hjb",),
    "optcontrol.analysis.convergence": ("WorkPrecision", "observed_order", "work_precision"),
    "optcontrol.analysis.stability": ("Stability", "stability"),
    "optcontrol.control.descent": ("SampledOptimum", "Sweep"),
    "optcontrol.control.sweep": ("SampledProblem",),
    "optcontrol.control.bvp.solution": ("BoundaryValueSolution",),
    "optcontrol.control.bvp.solve": ("solve_bvp",),
    "optcontrol.compat.calls": ("odeint", "odeint_adjoint", "odeint_event"),
    "optcontrol.control.optimize": ("optimize",),
    "optcontrol.control.optimum": ("Optimum",),
    "optcontrol.control.path": ("Outcome",),
    "optcontrol.control.problem": ("ControlProblem",),
    "optcontrol.control.spans": ("Free",),
}

__all__ = [
    "ODE",
    "BoundaryValueSolution",
    "ControlProblem",
    "Diagonal",
    "Event",
    "Feedback",
    "Field",
    "Free",
    "Hamiltonian",
    "LinearQuadratic",
    "Optimum",
    "Outcome",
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
    "Step",
    "Stepper",
    "StepperWithMemory",
    "Sweep",
    "Traits",
    "ValueFunction",
    "WorkPrecision",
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
    "stability",
    "step",
    "work_precision",
]


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'optcontrol' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
