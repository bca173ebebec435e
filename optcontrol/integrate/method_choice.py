"""Which steppers a solve uses: the one asked for, or those that `auto` picks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from typing import NamedTuple

from optcontrol._core.naming import unknown
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.run import Run
from optcontrol.integrate.state import SLIDES, Plan
from optcontrol.integrate.stepsize.stiffness import TIGHT
from optcontrol.steppers.base import Stepper
from optcontrol.steppers.controllers import Controlled, Controller
from optcontrol.steppers.registry import STEPPERS, get_stepper
from optcontrol.steppers.traits import Traits
from optcontrol.steppers.wrappers import Interpolating, StepDoubling
from optcontrol.systems.mass import MassMatrix

_TIGHTEST_MULTISTEP = 1e-10


class Stage(NamedTuple):
    """Every stage after the first takes the rows that the one before has handed over."""

    name: str
    stepper: Stepper
    plan: Plan
    controller: Controller | None = None

    def equipped(self) -> Stepper:
        """The stepper, with what the plan needs and it may lack."""
        stepper, plan = self.stepper, self.plan
        if plan.may_double:
            stepper = StepDoubling(stepper)
        if plan.dense or plan.taped or any(not kind.timed for kind in plan.events):
            stepper = Interpolating(stepper)
        return Controlled(stepper, self.controller) if self.controller else stepper


def stages(problem: Problem) -> Iterator[Stage]:
    """Those of `auto` alternate without end if the steps are adaptive."""
    method, plan, controller = problem.options.method, problem.plan, problem.options.controller
    mass = problem.model.mass_matrix
    if method == "auto":
        names = _automatic(problem)
        plan = plan._replace(watch_stiffness=len(names) > 1, large="bdf" in names)
        for name in cycle(names) if plan.watch_stiffness else names:
            yield Stage(name, STEPPERS[name], plan, controller)
        return
    if isinstance(method, str) and method not in STEPPERS:
        raise ValueError(unknown("method", method, ["auto", *STEPPERS]))
    stepper = get_stepper(method)
    if mass:
        _require_mass(stepper.traits, mass)
    yield Stage(
        method if isinstance(method, str) else type(stepper).__name__, stepper, plan, controller
    )


def _automatic(problem: Problem) -> tuple[str, ...]:
    """`bdf` is left out where it would keep starting afresh, or its order would be too low."""
    plan, rtol, mass = problem.plan, problem.settings.rtol, problem.model.mass_matrix
    algebraic = mass is not None and mass.singular
    if not plan.adaptive:
        return ("radau5" if algebraic else "tsit5",)
    restarts = plan.has_segments or any(kind.resets for kind in plan.events)
    tied = plan.backpropagates or plan.taped or problem.options.controller
    multistep = plan.large and rtol >= _TIGHTEST_MULTISTEP and not (restarts or tied)
    stiff = ("bdf", "radau5") if multistep else ("radau5",)
    return stiff if algebraic else ("dop853" if rtol < TIGHT else "tsit5", *stiff)


def _require_mass(traits: Traits, mass: MassMatrix) -> None:
    if traits.semilinear or traits.splitting:
        raise ValueError("A semilinear or splitting method takes no mass matrix. Use 'radau5'.")
    if mass.singular and not traits.dae:
        able = ", ".join(name for name, stepper in STEPPERS.items() if stepper.traits.dae)
        raise ValueError(f"This method cannot solve algebraic equations. Use one of {able}.")


def methods_used(problem: Problem, names: Sequence[str]) -> tuple[str, ...]:
    """One trajectory lists its steppers in order. The rows of a batch differ, so it names each."""
    return tuple(dict.fromkeys(names) if problem.model.layout.batch else names)


def sliding_if_needed(drive: Callable[[Problem], Run], problem: Problem) -> Run:
    """Run a problem, and again with Filippov's field if a row sticks to a surface."""
    run = drive(problem)
    if (run.status.item() if len(run.status) == 1 else run.status.max(initial=0)) != SLIDES:
        return run
    if problem.model.mass_matrix:
        raise ValueError(
            "Both sides of a switch push toward it, and a system with a mass matrix or algebraic "
            "equations cannot slide. Smooth the switch, as with tanh."
        )
    return drive(problem._replace(plan=problem.plan._replace(slides=True)))._replace(slid=True)
