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
    from optcontrol.compat.calls import odeint, odeint_adjoint, odeint_event
    from optcontrol.control.problem import ControlProblem, Free

# These modules are slow to import, so each waits until one of its names is used.
_LAZY: dict[str, tuple[str, ...]] = {
    "optcontrol.compat.calls": ("odeint", "odeint_adjoint", "odeint_event"),
    "optcontrol.control.problem": ("ControlProblem", "Free"),
}

__all__ = [
    "ODE",
    "ControlProblem",
    "Diagonal",
    "Event",
    "Feedback",
    "Field",
    "Free",
    "Hamiltonian",
    "RungeKutta",
    "Semilinear",
    "Signal",
    "Solution",
    "SolverError",
    "Stats",
    "Status",
    "Step",
    "Stepper",
    "StepperWithMemory",
    "Traits",
    "get_stepper",
    "methods",
    "odeint",
    "odeint_adjoint",
    "odeint_event",
    "solve",
    "step",
]


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'optcontrol' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
