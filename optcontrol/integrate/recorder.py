"""What the loop writes down about the steps that it accepts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from optcontrol.backends.operations import Mask, Operations, Scalar, Vector
from optcontrol.integrate.state import Plan, Ports
from optcontrol.steppers.path import Path


@dataclass(frozen=True)
class Recorder:
    """Methods that take the index of the next output time return the one after what they wrote."""

    ops: Operations
    plan: Plan
    ports: Ports
    direction: Scalar
    slack: Scalar
    """An output time this close to the end of a step is that end."""

    def record_point(self, rows: Mask, t: Scalar, y: Vector, first: bool = False) -> None:
        """Add to the steps that are kept."""

        def write() -> tuple[()]:
            self.ports.steps.write(rows, [t], [y])
            return ()

        if self.plan.keep_steps or (first and self.plan.keep_start):
            self.ops.when(rows, write, ())

    def record_step(self, step: Path, output: Scalar, t: Scalar, y: Vector) -> Scalar:
        """Record the outputs in a step that ends at (t, y), which is early if it was cut short."""
        if self.plan.dense:
            step = step.with_polynomial()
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

    def _record_inside(self, step: Path, output: Scalar, t: Scalar) -> Scalar:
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
