"""torchdiffeq's solvers as steppers: it takes each step, and the loop chooses their lengths.

Its own `odeint` shares one step and one mean error among all rows, and steps past the end. Here
it integrates dy/ds = dt f(t + s dt, y) from s = 0 to 1, so that each row has its own t and dt.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torchdiffeq._impl.odeint import SOLVERS
from torchdiffeq._impl.rk_common import _runge_kutta_step

from optcontrol._core.types import Span
from optcontrol.adapters.filters import filtered
from optcontrol.adjoint.dispatch import run_stepper
from optcontrol.backends.operations import Scalar, Vector
from optcontrol.integrate.posing.problem import Problem
from optcontrol.integrate.run import Run, Show
from optcontrol.steppers.base import Step, Stepper, StepperWithMemory
from optcontrol.steppers.field import Field
from optcontrol.steppers.traits import Traits

_UNCONVERGED = "Functional iteration did not converge"


class _UnitStep:
    """The field over one step, on tensors. `slopes` keeps what f returned."""

    def __init__(self, f: Field, t: Scalar, y: Vector, dt: Scalar) -> None:
        self._f, self._t, self._dt = f, t, dt
        self.ops: Any = f.ops
        self.y = y if isinstance(y, torch.Tensor) else torch.tensor(y)
        self.zero, self.one = self.y.new_zeros(()), self.y.new_ones(())
        self.slopes: list[Vector] = []

    def __call__(
        self, s: torch.Tensor, y: torch.Tensor, perturb: Enum | None = None
    ) -> torch.Tensor:
        self.slopes.append(self._f(self._t + float(s) * self._dt, self.ops.array(y)))
        return self.scaled(self.slopes[-1])

    def scaled(self, slope: Vector) -> torch.Tensor:
        return torch.as_tensor(self._dt * slope)

    def take(self, solver: Any) -> Vector:
        change, _ = solver._step_func(self, self.zero, self.one, self.one, self.y)
        return self.ops.array(self.y + change)


@dataclass(frozen=True)
class _Plain(Stepper):
    name: str
    order: int

    @property
    def traits(self) -> Traits:
        return Traits(self.order)

    def step(self, f: Field, t: Scalar, y: Vector, dt: Scalar) -> Vector:
        unit = _UnitStep(f, t, y, dt)
        return unit.take(SOLVERS[self.name](unit, unit.y, atol=0.0))


@dataclass(frozen=True)
class _Embedded(StepperWithMemory):
    """The library's quartic interpolant is used only where it has the accuracy of the steps."""

    name: str
    order: int
    interpolates: bool = False

    @property
    def traits(self) -> Traits:
        return Traits(self.order, error_order=self.order - 1)

    def start(self, f: Field, t: Scalar, y: Vector) -> tuple[Vector]:
        return (f(t, y),)

    def resume(self, f: Field, t: Scalar, y: Vector, dt: Scalar, memory: tuple[Vector]) -> Step:
        unit = _UnitStep(f, t, y, dt)
        solver = SOLVERS[self.name](unit, unit.y, rtol=0.0, atol=0.0, norm=None)
        y_new, _, error, stages = _runge_kutta_step(
            unit, unit.y, unit.scaled(memory[0]), unit.zero, unit.one, unit.one, solver.tableau
        )

        def interpolant() -> list[Vector]:
            _, *powers = solver._interp_fit(unit.y, y_new, stages, unit.one)
            return list(map(unit.ops.array, powers))

        return Step(
            unit.ops.array(y_new),
            unit.ops.array(error),
            interpolant if self.interpolates else None,
            memory=(unit.slopes[-1],),
        )


@dataclass(frozen=True)
class Adams(StepperWithMemory):
    """Its formulas hold for equal steps, so a step of another length starts afresh with rk4.

    The library's own `max_order` of 12 is unstable unless the steps are very short.
    """

    name: str
    max_order: int = 5
    max_iters: int = 50
    traits = Traits(order=4)

    def start(self, f: Field, t: Scalar, y: Vector) -> tuple[Scalar, tuple[Vector, ...]]:
        return 0.0, ()

    def resume(
        self, f: Field, t: Scalar, y: Vector, dt: Scalar, memory: tuple[Scalar, tuple[Vector, ...]]
    ) -> Step:
        unit, earlier = _UnitStep(f, t, y, dt), memory[1] if memory[0] == dt else ()
        solver = SOLVERS[self.name](
            unit,
            unit.y,
            rtol=f.ops.maximum(f.context.rtol, 10 * f.ops.epsilon),
            atol=f.context.atol,
            max_order=self.max_order,
            max_iters=self.max_iters,
        )
        solver.prev_f.extend(earlier)
        with filtered("error", _UNCONVERGED):
            try:
                return Step(unit.take(solver), memory=(dt, tuple(solver.prev_f)))
            except UserWarning as warning:
                if _UNCONVERGED not in str(warning):
                    raise
                return Step(y, memory=memory, success=False)


_STEPPERS: tuple[_Plain | _Embedded | Adams, ...] = (
    _Embedded("dopri5", 5, interpolates=True),
    _Embedded("dopri8", 8),
    _Embedded("bosh3", 3),
    _Embedded("fehlberg2", 2),
    _Embedded("adaptive_heun", 2),
    _Plain("euler", 1),
    _Plain("midpoint", 2),
    _Plain("heun2", 2),
    _Plain("heun3", 3),
    _Plain("rk4", 4),
    Adams("explicit_adams"),
    Adams("implicit_adams"),
    Adams("fixed_adams"),
)
METHODS = {stepper.name: stepper for stepper in _STEPPERS}


def run(name: str, problem: Problem, t_span: Span, show: Show) -> Run:
    stepper, layout = METHODS[name], problem.model.layout
    if isinstance(stepper, Adams) and (problem.plan.adaptive or layout.batch):
        raise ValueError(
            f"torchdiffeq:{name} remembers equal steps of one trajectory: it needs dt=, and "
            "cannot take a batch of independent rows."
        )
    options = problem.options._replace(method=stepper, backend=layout.ops.xp.__name__)
    return run_stepper(problem._replace(options=options), t_span, show)
