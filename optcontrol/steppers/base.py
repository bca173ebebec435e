"""What a stepper is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from optcontrol.backends.operations import Mask, Scalar, Vector
from optcontrol.steppers.traits import Traits

if TYPE_CHECKING:
    from optcontrol.steppers.field import Field


Memory: TypeAlias = "Scalar | tuple[Memory, ...]"
"""What a stepper keeps from one step to the next: nested tuples of scalars and vectors."""


class Step(NamedTuple):
    """The outcome of a stepper's step. What is given as a function is computed only if needed.

    >>> class Heun(oc.Stepper):
    ...     traits = oc.Traits(order=2, error_order=1)
    ...
    ...     def step(self, f, t, y, dt):
    ...         euler = y + dt * f(t, y)
    ...         new = (y + euler + dt * f(t + dt, euler)) / 2
    ...         return oc.Step(new, error=new - euler)
    >>> oc.solve(lambda t, y: -y, (0, 1), [1.0], method=Heun(), rtol=1e-4).y_final.round(3)
    array([0.368])
    """

    y: Vector
    """The new state."""
    error: Vector | Callable[[], Vector] | None = None
    """An estimate of the local error."""
    interpolant: Callable[[], Sequence[Vector]] | None = None
    """The coefficients c₁, c₂, … of y(t + θ dt) = y + c₁θ + c₂θ² + …

    Without them, an output time is reached by a shorter step.
    """
    memory: Any = ()
    """Nested tuples of vectors and scalars, for `StepperWithMemory.resume`."""
    success: Mask = True
    """Where this is false an adaptive step shrinks, and a fixed one fails."""
    stiffness: Callable[[], Scalar] | None = None
    """An estimate of dt times the fastest mode's rate of decay, or half its |λ| if that is more.

    An implicit method estimates dt |λ|, and need only be right where that is below 1.
    """
    trial_interpolant: Callable[[], tuple[Sequence[Vector], Vector]] | None = None
    """Coefficients that may be less accurate than the step, and an estimate of their error."""
    end_slopes: Callable[[], tuple[Vector, Vector]] | None = None
    """Roughly dt times the path's slope at each end. Without them the loop may take half a step."""
    factor: Scalar | None = None
    """The length of the next attempt over this one's, in place of the loop's choice."""
    steady: bool = False
    """A step of the same length is cheaper, so the next keeps it unless that costs much."""

    def local_error(self) -> Vector:
        """The error estimate, which the step must have."""
        assert self.error is not None
        return self.error() if callable(self.error) else self.error


class Stepper(ABC):
    """A one-step method. Subclass it as a frozen dataclass, with `traits` and `step`.

    `step` may use arithmetic on its arguments, and whatever the `Field` offers. That is all it
    takes to run on every back end, in batches and under autograd.

    Each solve traces one step, and compiles again if its operations or constants have changed. A
    step that draws random numbers is not compiled, so that each step has fresh ones.

    >>> class Midpoint(oc.Stepper):
    ...     traits = oc.Traits(order=2)
    ...
    ...     def step(self, f, t, y, dt):
    ...         return y + dt * f(t + dt / 2, y + dt / 2 * f(t, y))
    >>> oc.step(lambda t, y: y, 0, np.ones(1), 1, method=Midpoint())
    array([2.5])
    """

    @property
    @abstractmethod
    def traits(self) -> Traits: ...

    @abstractmethod
    def step(self, f: Field, t: Scalar, y: Vector, dt: Scalar) -> Vector | Step:
        """Advance y from t to t + dt. dt is negative going backward, and 0 in an idle row."""

    def start(self, f: Field, t: Scalar, y: Vector) -> Any:
        """The memory for a first step, and for the first after a switch or a reset."""
        return ()

    def resume(self, f: Field, t: Scalar, y: Vector, dt: Scalar, memory: Any) -> Step:
        """Take a step, given the memory that `start` or the last accepted step returned."""
        result = self.step(f, t, y, dt)
        if result is None:
            raise TypeError(f"{type(self).__name__}.step must return the new state or an oc.Step.")
        return result if isinstance(result, Step) else Step(result)

    def slope(self, f: Field, t: Scalar, y: Vector, memory: Any) -> Vector:
        """f(t, y), from the memory if that has it."""
        return f(t, y)


class StepperWithMemory(Stepper):
    """A method that reuses work from its last step. It defines `start` and `resume`.

    Its formula must allow for dt changing, as output times and the end of the span shorten a step.
    `oc.step` keeps no memory between calls.

    >>> class Trapezoid(oc.StepperWithMemory):
    ...     traits = oc.Traits(order=2)
    ...
    ...     def start(self, f, t, y):
    ...         return f(t, y)
    ...
    ...     def resume(self, f, t, y, dt, slope):
    ...         new_slope = f(t + dt, y + dt * slope)
    ...         return oc.Step(y + dt * (slope + new_slope) / 2, memory=new_slope)
    >>> oc.step(lambda t, y: y, 0, np.ones(1), 1, method=Trapezoid())
    array([2.5])
    """

    @abstractmethod
    def start(self, f: Field, t: Scalar, y: Vector) -> Any: ...

    @abstractmethod
    def resume(self, f: Field, t: Scalar, y: Vector, dt: Scalar, memory: Any) -> Step: ...

    def step(self, f: Field, t: Scalar, y: Vector, dt: Scalar) -> Step:
        return self.resume(f, t, y, dt, self.start(f, t, y))


@dataclass(frozen=True)
class Wrapper(StepperWithMemory):
    """A stepper that adds something to another one."""

    inner: Stepper

    @property
    def traits(self) -> Traits:
        return self.inner.traits

    def start(self, f: Field, t: Scalar, y: Vector) -> Memory:
        return self.inner.start(f, t, y)

    def slope(self, f: Field, t: Scalar, y: Vector, memory: Any) -> Vector:
        return self.inner.slope(f, t, y, memory)
