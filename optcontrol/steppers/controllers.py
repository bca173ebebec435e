"""Step-size controllers that a user can choose, or write."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from optcontrol.backends.operations import Operations, Scalar, Vector
from optcontrol.steppers.base import Memory, Step, Wrapper

if TYPE_CHECKING:
    from optcontrol.steppers.field import Field

_LEAST_ERROR, _MOST_ERROR = 1e-10, 1e10


@runtime_checkable
class Controller(Protocol):
    """A rule for the length of the next step. It is compiled as a stepper is, so it uses `ops`.

    A step whose error is above 1 is rejected and shortened, whatever the controller says.

    >>> class Elementary:
    ...     def start(self):
    ...         return ()
    ...
    ...     def adapt(self, ops, memory, error, order):
    ...         return ops.clip(0.8 * error ** (-1 / (order + 1)), 0.2, 5.0), memory
    >>> oc.solve(lambda t, y: -y, (0, 1), 1.0, controller=Elementary()).success
    True
    """

    def start(self) -> Any:
        """Its memory for a first step, or the first after a switch: nested tuples of floats."""

    def adapt(self, ops: Operations, memory: Any, error: Scalar, order: int) -> tuple[Scalar, Any]:
        """The next attempt's length over this one's, and the memory, kept if this one is accepted.

        `error` is in units of the tolerance, and goes as dt^(order + 1). Above 1 it is rejected.
        """


@dataclass(frozen=True)
class PID:
    """Söderlind's controller of the step size (ACM TOMS 29, 2003).

    With e the errors of the last three steps,

        dtₙ₊₁ / dtₙ = (target / eₙ)^(i/k) (eₙ₋₁ / eₙ)^(p/k) (eₙ₋₁² / (eₙ eₙ₋₂))^(d/k),

    where the error goes as dtᵏ and the target is safetyᵏ. The defaults are Gustafsson's PI rule,
    which steadies steps that stability limits. `PID(p=0, i=1)` is the elementary rule, and any
    rejected step is shortened by that.

    >>> sol = oc.solve(lambda t, y: -y, (0, 1), 1.0, controller=oc.PID(p=0.2, i=0.5))
    >>> round(float(sol.y_final), 6)
    0.367879
    """

    p: float = 0.4
    i: float = 0.3
    d: float = 0.0
    safety: float = 0.9
    """Below 1, it aims under the tolerance, so that fewer steps are rejected."""
    min_factor: float = 0.2
    """The least ratio of a step to the one before."""
    max_factor: float = 10.0
    """The greatest such ratio."""

    def __post_init__(self) -> None:
        if not (0 < self.i < math.inf and math.isfinite(self.p + self.d)):
            raise ValueError(f"The gains must be finite and i positive, but this is {self}.")
        if not (0 < self.safety <= 1 and 0 < self.min_factor < 1 < self.max_factor < math.inf):
            raise ValueError(
                f"It needs 0 < safety ≤ 1 and 0 < min_factor < 1 < max_factor, but this is {self}."
            )

    def start(self) -> tuple[Scalar, Scalar, Scalar]:
        """The last two logarithms of target / e, and 1 once there has been a step."""
        return 0.0, 0.0, 0.0

    def adapt(
        self, ops: Operations, memory: tuple[Scalar, Scalar, Scalar], error: Scalar, order: int
    ) -> tuple[Scalar, tuple[Scalar, Scalar, Scalar]]:
        now = math.log(self.safety) - ops.log(error) / (order + 1)
        last, before = ops.select(memory[2] > 0, memory[:2], (now, now))
        change = self.i * now + self.p * (now - last) + self.d * (now - 2 * last + before)
        factor = ops.exp(ops.where(error > 1, now, change))
        return ops.clip(factor, self.min_factor, self.max_factor), (now, last, 1.0)


@dataclass(frozen=True)
class Controlled(Wrapper):
    """A stepper that asks a controller for the length of the next step."""

    controller: Controller

    def start(self, f: Field, t: Scalar, y: Vector) -> tuple[Memory, Memory]:
        return self.inner.start(f, t, y), self.controller.start()

    def slope(self, f: Field, t: Scalar, y: Vector, memory: tuple[Memory, Memory]) -> Vector:
        return self.inner.slope(f, t, y, memory[0])

    def resume(
        self, f: Field, t: Scalar, y: Vector, dt: Scalar, memory: tuple[Memory, Memory]
    ) -> Step:
        ops, step = f.ops, self.inner.resume(f, t, y, dt, memory[0])
        if step.error is None or step.factor is not None:
            return step._replace(memory=(step.memory, memory[1]))
        local = step.local_error()
        error = ops.largest(local / f.scale(y, step.y))
        error = ops.where(error < _MOST_ERROR, ops.maximum(error, _LEAST_ERROR), _MOST_ERROR)
        order = self.traits.error_order or self.traits.order
        factor, kept = self.controller.adapt(ops, memory[1], error, order)
        return step._replace(error=local, factor=factor, memory=(step.memory, kept))
