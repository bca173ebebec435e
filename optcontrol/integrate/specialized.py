"""One trajectory of a numpy function, on the loop written out as a single Python function.

On a small state most of the eager driver's time goes to the loop's generality. The function
written here does the same arithmetic, and is kept for each built-in stepper and plan.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from optcontrol.backends.operations import (
    Block,
    BlockSolver,
    Jacobian,
    Mask,
    Mass,
    Scalar,
    ShiftedSolver,
    Vector,
)
from optcontrol.backends.python_source import Local, PythonSource
from optcontrol.integrate.eager import EagerDriver
from optcontrol.integrate.loop import Loop
from optcontrol.integrate.method_choice import Stage
from optcontrol.integrate.run import Show
from optcontrol.integrate.state import (
    RUNNING,
    LoopSettings,
    Plan,
    Ports,
    Progress,
    Settings,
)
from optcontrol.steppers.registry import STEPPERS
from optcontrol.systems.callable_dynamics import CallableDynamics
from optcontrol.systems.dynamics import Dynamics, SignalTerms, StoredJacobian
from optcontrol.systems.layout import FLOAT64


class SpecializedDriver(EagerDriver):
    """It leaves to `EagerDriver` whatever the written function does not cover."""

    def run_stage(self, stage: Stage, ports: Ports, progress: Progress, show: Show) -> Progress:
        model, traits = self.problem.model, stage.stepper.traits
        single = self.ops is FLOAT64 and not model.layout.batch
        plain = STEPPERS.get(stage.name) is stage.stepper and not (
            traits.splitting or traits.semilinear
        )
        resets = any(kind.resets or kind.timed for kind in stage.plan.events)
        if single and plain and not (show or resets or stage.controller):
            dynamics, events = self.functions()
            if type(dynamics) is CallableDynamics and dynamics.mass is None:
                settings = self.problem.settings
                loop = _written(stage.name, stage.plan, not isinstance(settings.atol, float))
                given = *settings, *progress._replace(status=RUNNING), *ports, *events
                return Progress(*loop(len(model.y0), dynamics, model.y0, *given))
        return super().run_stage(stage, ports, progress, show)


@lru_cache(maxsize=128)
def _written(method: str, plan: Plan, atol_by_component: bool) -> Callable[..., Any]:
    ops = PythonSource()
    dynamics, y0 = _CalledDynamics(ops, ops.argument()), ops.argument(True)
    *scalars, atol, rtols = (
        ops.argument(name == "rtols" or (name == "atol" and atol_by_component))
        for name in Settings._fields
    )
    settings: LoopSettings = Settings._make([*scalars, atol, rtols if plan.has_rtols else None])
    *numbers, y, sizes = (ops.argument(name == "y") for name in Progress._fields)
    progress = Progress._make([*numbers, y, (*ops.unpack([True] * plan.sizes, "{}", sizes),)])
    ports = Ports._make(
        _Port(ops, ops.argument(), 2 if name == "segments" else 1) for name in Ports._fields
    )
    events = [partial(ops.assign, "float({}({}, {}, {}))", ops.argument()) for _ in plan.events]
    stepper = Stage(method, STEPPERS[method], plan).equipped()
    loop = Loop(dynamics, events, stepper, plan, settings, ports, y0)
    return ops.function(loop.advance(loop.start(progress), lambda: True).progress)


class _Port:
    """Stands for a table with so many columns, or for a sink."""

    def __init__(self, ops: PythonSource, port: Local, columns: int) -> None:
        self._ops, self._port, self._columns = ops, port, columns

    def read(self, index: Scalar) -> list[Scalar]:
        return [*self._ops.unpack([False] * self._columns, "{}.read({})", self._port, index)]

    def write(self, mask: Mask, scalars: Sequence[Scalar], vectors: Sequence[Vector]) -> None:
        self._ops.line("{}.write({}, {}, {})", self._port, mask, scalars, vectors)


class _CalledDynamics(Dynamics):
    """Writes calls of the `CallableDynamics` that the function is given."""

    ops: PythonSource

    def __init__(self, ops: PythonSource, dynamics: Local) -> None:
        self.ops, self._dynamics = ops, dynamics
        self._rate = ops.once("{}.single_rate", dynamics)

    def rate(self, t: Scalar, y: Vector, terms: SignalTerms) -> Vector:
        return self.ops.assign("{}({}, {})", self._rate, t, y, is_vector=True)

    def jacobian(self, t: Scalar, y: Vector, terms: SignalTerms, rtol: float) -> Jacobian:
        call = "{}.jacobian({}, {}, (), {})"
        return _CalledJacobian(self.ops, self.ops.assign(call, self._dynamics, t, y, rtol))

    def stored_jacobian(self, y: Vector) -> StoredJacobian:
        stored = self.ops.once("{}.stored_jacobian(None)", self._dynamics)
        return _CalledStore(self.ops, stored)


class _CalledJacobian:
    def __init__(self, ops: PythonSource, jacobian: Local) -> None:
        self._ops, self._jacobian = ops, jacobian

    def shifted(self, h: Scalar, block: Block, mass: Mass | None = None) -> BlockSolver:
        solve = self._ops.assign("{}.shifted({}, {})", self._jacobian, h, block)
        return lambda vectors: self._ops.unpack([True] * len(block), "{}({})", solve, vectors)


class _CalledStore:
    def __init__(self, ops: PythonSource, stored: Local) -> None:
        self._ops, self._stored = ops, stored

    def form(
        self, t: Scalar, y: Vector, terms: SignalTerms, rtol: float, scale: Vector | None = None
    ) -> None:
        self._ops.line("{}.form({}, {}, (), {})", self._stored, t, y, rtol)

    def solver(self, block: Block) -> ShiftedSolver:
        return _CalledSolver(self._ops, self._ops.once("{}.solver({})", self._stored, block))


class _CalledSolver:
    def __init__(self, ops: PythonSource, solver: Local) -> None:
        self._ops, self._solver = ops, solver

    def setup(self, h: Scalar, rows: Mask = True) -> None:
        self._ops.line("{}.setup({})", self._solver, h)

    def solve(self, vectors: Sequence[Vector]) -> Sequence[Vector]:
        return self._ops.unpack([True] * len(vectors), "{}.solve({})", self._solver, vectors)
