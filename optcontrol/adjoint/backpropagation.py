"""What backpropagation through the steps needs, beyond the steps themselves."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch

from optcontrol.backends.eager import EagerOperations
from optcontrol.backends.operations import Mask, Scalar, Vector, leaves
from optcontrol.integrate.posing.problem import Problem
from optcontrol.steppers.base import Memory, Step, Stepper, Wrapper
from optcontrol.steppers.field import Field

_NEGLIGIBLE = 1e-6  # a perturbation that has decayed by this much no longer limits the steps
_LONGEST_REST = 16.0


def differentiable_stepper(problem: Problem, stepper: Stepper, smooth: bool) -> Stepper:
    """With what a gradient needs. Noise or jumps within a step would drown a perturbation."""
    plan = problem.plan
    stepper = _KeepsNoJacobian(stepper) if stepper.traits.implicit else stepper
    stepper = _SkipsNonFinite(stepper) if plan.check and problem.model.layout.batch else stepper
    return _ControlsPerturbation(stepper, plan.scale_atol) if plan.adaptive and smooth else stepper


@dataclass(frozen=True)
class _KeepsNoJacobian(Wrapper):
    """So that a step depends only on its arguments, and is the same when it is taken again."""

    def resume(self, f: Field, t: Scalar, y: Vector, dt: Scalar, memory: Memory) -> Step:
        f.jacobian.discard()
        return self.inner.resume(f, t, y, dt, memory)


@dataclass(frozen=True)
class _SkipsNonFinite(Wrapper):
    """Repeats a step without the rows in which it was not finite.

    Rejecting them is not enough: their zero gradients would meet a NaN on the way back.
    """

    def resume(self, f: Field, t: Scalar, y: Vector, dt: Scalar, memory: Memory) -> Step:
        step = self.inner.resume(f, t, y, dt, memory)
        sound = f.ops.finite(step.y)
        for leaf in leaves(step.memory):
            if isinstance(leaf, torch.Tensor):
                sound = sound & f.ops.finite(leaf)
        if not cast(EagerOperations, f.ops).any(f.ops.invert(sound)):
            return step
        step = self.inner.resume(f, t, y, f.ops.like_state(f.ops.where(sound, dt, 0.0)), memory)
        return step._replace(success=step.success & sound)


class _Perturbation(NamedTuple):
    direction: Vector
    """Its largest component is 1."""
    amplitude: Scalar = 1.0
    """How much is left of the first perturbation, up to 1."""
    rest: Scalar = _LONGEST_REST
    """How many steps it may go unfollowed. None, if it had a larger error than the state."""


@dataclass(frozen=True)
class _ControlsPerturbation(Wrapper):
    """Follows a small perturbation of the state too, and keeps the steps short enough for it.

    The gradient is that of the steps taken. At an equilibrium the state has no error however long
    they are, so without this they would grow far beyond what its derivatives allow. One more call
    of the field shows if the perturbation changes little in a step. If it does not, and now and
    then anyway, the step is repeated from the perturbed state and the difference is controlled.

    Its mean error over the components is held to the tolerance. At a loose one the worst component
    may have more, or the most sensitive of many samples would set the steps of a whole minibatch.
    """

    scale_atol: bool

    def start(self, f: Field, t: Scalar, y: Any) -> tuple[Memory, _Perturbation]:
        uneven = 0.5 + torch.arange(1, y.shape[-1] + 1, device=y.device) * math.pi % 0.5
        direction = f.ops.like_state(f.ops.where(y < 0, -1.0, 1.0) * uneven)
        return self.inner.start(f, t, y), _Perturbation(_normalized(f, direction)[0])

    def slope(self, f: Field, t: Scalar, y: Vector, memory: Any) -> Vector:
        return self.inner.slope(f, t, y, memory[0])

    def resume(
        self, f: Field, t: Scalar, y: Vector, dt: Scalar, memory: tuple[Memory, _Perturbation]
    ) -> Step:
        ops, rtol = cast(EagerOperations, f.ops), cast(float, f.context.rtol)
        own, before = memory
        step = self.inner.resume(f, t, y, dt, own)
        if step.error is None:
            return step
        tolerance = max(rtol, min(1000 * rtol, 1e-3), 30 * ops.epsilon ** (2 / 3))
        worst = max(tolerance, min(100 * rtol, 0.3))
        with torch.no_grad():
            size = ops.largest(abs(y) + f.context.atol / rtol)
            if self.scale_atol:  # at rest it is so small that rounding would hide the perturbation
                size = ops.where(ops.largest(y) > 0, size, 0.01)
            size = ops.like_state(ops.epsilon ** (1 / 3) * size)
            slope = self.inner.slope(f, t, y, own)

            def change_of(direction: Vector) -> Vector:
                return (f(t, y + size * direction) - slope) * (dt / size)

            error, change = step.local_error(), change_of(before.direction)
            if ops.any((before.rest <= 0) | self._is_large(f, change, before, tolerance, worst)):
                start, scale = y + size * before.direction, f.scale(y, step.y)
                twin = self.inner.resume(f, t, start, dt, self.inner.start(f, t, start))
                unit = size * ops.maximum(1.0, _NEGLIGIBLE / before.amplitude)
                missed = (twin.local_error() - error) / unit
                mean = _norm_ratio(f, missed, before.direction, 2)
                mean = mean if worst > tolerance else 0.0
                excess = ops.maximum(mean / tolerance, ops.largest(missed) / worst)
                limiting = (excess > ops.largest(error / scale)) & (excess < math.inf)
                error = ops.where(limiting, scale * excess, error)
                direction, length = _normalized(f, twin.y - step.y)
                amplitude = ops.clip(before.amplitude * length / size, 1e-30, 1.0)
                after = _Perturbation(direction, amplitude, ops.where(limiting, 0.0, _LONGEST_REST))
                after = ops.select((length > 0) & (length < math.inf), after, before)
            else:
                after = before._replace(rest=before.rest - 1)

        @torch.no_grad()
        def stiffness() -> Scalar:
            """Short steps may be the perturbation's doing, with the state itself quite smooth."""
            assert step.stiffness is not None
            if not ops.any(after.rest <= 0):
                return step.stiffness()
            fastest = ops.finite_or_zero(_normalized(f, change)[0])
            decay = -ops.dot(fastest, change_of(fastest)) / (ops.dot(fastest, fastest) + 1e-300)
            return ops.maximum(step.stiffness(), decay)

        watched = step.stiffness and stiffness
        return step._replace(error=error, memory=(step.memory, after), stiffness=watched)

    def _is_large(
        self, f: Field, change: Vector, before: _Perturbation, tolerance: float, worst: float
    ) -> Mask:
        """Whether a step that changes it by z, and so errs by about zᵖ/p!, could err too much."""
        power = self.traits.order + 1
        little, most = ((x * math.factorial(power)) ** (1 / power) for x in (tolerance, worst))
        largest = f.ops.largest(change)
        if worst == tolerance:
            return largest > min(little, 1.5)
        mean = _norm_ratio(f, change, before.direction, power)
        return (mean > min(little, 1.5)) | (largest > min(most, power / 2))


def _norm_ratio(f: Field, a: Any, b: Any, order: int) -> Scalar:
    """‖a‖/‖b‖ in each row."""
    ratio = torch.linalg.vector_norm(a, order, -1) / torch.linalg.vector_norm(b, order, -1)
    return cast(EagerOperations, f.ops).measure(ratio[..., None])


def _normalized(f: Field, vector: Vector) -> tuple[Vector, Scalar]:
    length = f.ops.largest(vector)
    return vector / f.ops.like_state(length), length
