"""What the loop writes down about the steps that it accepts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from optcontrol.backends.operations import Mask, Operations, Scalar, Vector
from optcontrol.integrate.state import Plan, Ports, Progress
from optcontrol.steppers.base import Step


class AcceptedStep(NamedTuple):
    """A step from (t, y) to (t_new, y_new) in the given rows, and the states in between."""

    ops: Operations
    rows: Mask
    t: Scalar
    y: Vector
    h: Scalar
    t_new: Scalar
    y_new: Vector
    step: Step
    shorter: Callable[[Scalar], Vector]
    """Takes a shorter step from the same start."""
    scale: Callable[[Vector, Vector], Vector]
    """The error that the tolerances allow between two states."""
    polynomial: Sequence[Vector] = ()

    def with_polynomial(self) -> AcceptedStep:
        """Compute the interpolant, if the stepper has one."""
        if self.polynomial or self.step.interpolant is None:
            return self
        return self._replace(polynomial=self.step.interpolant())

    def interpolator(self) -> Callable[[Scalar, Mask], Vector]:
        """`at` for the given rows, which takes a trial interpolant where it meets the tolerance."""
        if self.step.interpolant is not None or self.step.trial_interpolant is None:
            interpolated = self.with_polynomial()
            return lambda fraction, rows: interpolated.at(fraction)
        ops, (polynomial, error) = self.ops, self.step.trial_interpolant()
        trial = self._replace(polynomial=polynomial)
        poor = ops.invert(ops.largest(error / self.scale(self.y, self.y_new)) <= 1)
        return lambda fraction, rows: ops.when(
            rows & poor, lambda: self.at(fraction), trial.at(fraction)
        )

    def at(self, fraction: Scalar) -> Vector:
        """The state at t + fraction · h, at the method's accuracy."""
        ops = self.ops
        if not self.polynomial:
            return self.shorter(ops.like_state(fraction * self.h))
        powers = [ops.like_state(fraction)]
        for _ in self.polynomial[1:]:
            powers.append(powers[-1] * powers[0])
        return ops.combine(powers, self.polynomial, base=self.y)


@dataclass(frozen=True)
class Recorder:
    """Methods that take the index of the next output time return the one after what they wrote."""

    ops: Operations
    plan: Plan
    ports: Ports
    direction: Scalar
    slack: Scalar
    """An output time this close to the end of a step is that end."""

    def record_start(self, rows: Mask, progress: Progress) -> tuple[()]:
        self.ports.steps.write(rows, [progress.t], [progress.y])
        return ()

    def record_step(self, step: AcceptedStep, output: Scalar, t: Scalar, y: Vector) -> Scalar:
        """Record a step that ends at (t, y), which is early if an event stopped it."""
        if self.plan.keep_steps:
            self.ports.steps.write(step.rows, [t], [y])
        if self.plan.dense:
            self.ports.pieces.write(step.rows, [step.t, step.h], [step.y, *step.polynomial])
        if not self.plan.has_times:
            return output

        def record() -> Scalar:
            return self.record_state(step.rows, self._record_inside(step, output, t), t, y)

        return self.ops.when(step.rows & (self._ahead(output, t) <= self.slack), record, output)

    def record_state(self, rows: Mask, output: Scalar, t: Scalar, y: Vector) -> Scalar:
        """Record y for the output times that equal t."""
        if not self.plan.has_times:
            return output
        return self._record_while(
            lambda index: rows & (self._ahead(index, t) <= self.slack), lambda *_: y, output
        )

    def _ahead(self, output: Scalar, t: Scalar) -> Scalar:
        return self.direction * (self.ports.times.read(output)[0] - t)

    def _record_inside(self, step: AcceptedStep, output: Scalar, t: Scalar) -> Scalar:
        ops = self.ops

        def inside(index: Scalar) -> Mask:
            return step.rows & (self._ahead(index, t) < -self.slack)

        def record() -> Scalar:
            at = step.interpolator()

            def state(index: Scalar, due: Mask) -> Vector:
                elapsed = self.ports.times.read(index)[0] - step.t
                return at(ops.where(due, elapsed / step.h, 0.0), due)

            return self._record_while(inside, state, output)

        return ops.when(inside(output), record, output)

    def _record_while(
        self, due: Callable[[Scalar], Mask], state: Callable[[Scalar, Mask], Vector], output: Scalar
    ) -> Scalar:
        def write(index: Scalar, rows: Mask) -> Scalar:
            self.ports.grid.write(rows, [index], [state(index, rows)])
            return self.ops.where(rows, index + 1, index)

        return self.ops.while_loop(due, write, output)
