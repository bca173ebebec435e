"""What a stepper does, so that its kernel is reused only while it does the same."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from optcontrol.backends.operations import UNIT_BLOCK, Scalar, Vector
from optcontrol.backends.transcript import Transcript
from optcontrol.integrate.method_choice import Stage
from optcontrol.steppers.field import Context, Field
from optcontrol.steppers.newton import Factorizable
from optcontrol.steppers.registry import STEPPERS, is_built_in
from optcontrol.steppers.tableau import Coupling
from optcontrol.systems.dynamics import GraphDynamics
from optcontrol.systems.equations import Equations

_BUILT_IN = {id(stepper): name for name, stepper in STEPPERS.items()}


def identity(stage: Stage, equations: Equations) -> Hashable:
    """A value whose `repr` is the same in every process.

    A user's code may read anything, so it is run, and known by the transcript of one step.
    """
    own = _of_stepper(stage, equations)
    if stage.controller is None:
        return own
    ops, memory = Transcript(), stage.controller.start()
    (error,) = ops.several(1, "given")
    ops.note("adapted", (memory, stage.controller.adapt(ops, ops.stored(memory), error, 1)))
    return own, tuple(ops.lines)


def _of_stepper(stage: Stage, equations: Equations) -> Hashable:
    stepper = stage.stepper
    if name := _BUILT_IN.get(id(stepper)):
        return name
    if is_built_in(stepper):
        # A stepper's own repr leaves out its interpolation.
        return stepper, getattr(stepper, "interpolation", None)
    ops, traits = Transcript(), stepper.traits
    t, y, dt, rtol, atol, y0, earliest, latest = ops.several(8, "given")
    context = Context(rtol, atol, stage.plan.adaptive, ops.tally(), y0, earliest, latest)
    f = _Outline(GraphDynamics(ops, equations, ()), context)
    memory = ops.stored(stepper.start(f, t, y))
    if stage.plan.adaptive:
        ops.note("slope", [stepper.slope(f, t, y, memory)])
    step = stepper.resume(f, t, y, dt, memory)
    interpolant = step.interpolant and tuple(step.interpolant())
    trial = step.trial_interpolant and step.trial_interpolant()
    error = None if step.error is None else step.local_error()
    ops.note("step", (step.y, error, interpolant, trial, step.memory, step.success, step.factor))
    return traits, step.steady, tuple(ops.lines)


class _Outline(Field):
    """Leaves out of the transcript the long parts that are the same for every stepper."""

    ops: Transcript

    def confine(self, t: Scalar) -> Scalar:
        return t

    def for_newton(
        self, t: Scalar, y: Vector, h: Scalar, coupling: Coupling, slope: Vector | None = None
    ) -> Factorizable:
        return self.linearize(t, y)

    def implicit_stages(
        self,
        times: Sequence[Scalar],
        b: Vector,
        h: Scalar,
        coupling: Coupling,
        linearization: Factorizable,
        guess: Sequence[Vector] | None = None,
    ) -> Sequence[Vector]:
        """One use each of the field and of the linearization shows which they are."""
        uses = linearization.coupled(h, UNIT_BLOCK)([self(times[0], b)])
        return self.ops.several(len(times), "newton", uses, tuple(times), coupling.a, guess)
