"""What backpropagation through the steps needs, beyond the steps themselves."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from optcontrol.backends.operations import Scalar, Vector, leaves, map_tree
from optcontrol.integrate.field import Field
from optcontrol.integrate.moving_times import MovingTimes
from optcontrol.integrate.problem import Problem
from optcontrol.steppers.base import Step, Stepper, Wrapper

_NEGLIGIBLE = 1e-6  # a perturbation that has decayed by this much no longer limits the steps


def differentiable_stepper(problem: Problem) -> Callable[[Stepper], Stepper] | None:
    """The wrappers that this problem needs, if any gradient flows through it at all."""
    model, plan = problem.model, problem.plan
    if not (plan.check and (plan.adaptive or model.layout.batch)):
        return None
    if not (model.y0.requires_grad or MovingTimes(problem).slope_at_start().requires_grad):
        return None

    def wrap(stepper: Stepper) -> Stepper:
        stepper = _Quarantined(stepper) if model.layout.batch else stepper
        return _Shadowed(stepper) if plan.adaptive else stepper

    return wrap


@dataclass(frozen=True)
class _Quarantined(Wrapper):
    """Repeats a step without the rows in which it was not finite.

    Rejecting them is not enough: their zero gradients would meet a NaN on the way back.
    """

    def resume(self, f: Field, t: Scalar, y: Vector, dt: Scalar, memory: Any) -> Step:
        step = self.inner.resume(f, t, y, dt, memory)
        sound = f.ops.finite(step.y)
        for leaf in leaves(step.memory):
            if isinstance(leaf, torch.Tensor):
                sound = sound & f.ops.finite(leaf)
        if sound.all():
            return step
        step = self.inner.resume(f, t, y, f.ops.like_state(f.ops.where(sound, dt, 0.0)), memory)
        return step._replace(success=step.success & sound)


class _Shadow(NamedTuple):
    offset: Vector
    memory: Any
    amplitude: Scalar
    """How much of the first offset would be left without rescaling, up to 1."""


@dataclass(frozen=True)
class _Shadowed(Wrapper):
    """Follows a slightly perturbed trajectory too, and keeps the steps short enough for it.

    The gradient is that of the steps taken. At an equilibrium the state has no error however long
    they are, so without this they would grow far beyond what its derivatives allow.
    """

    def start(self, f: Field, t: Scalar, y: Vector) -> Any:
        with torch.no_grad():
            uneven = torch.arange(1, y.shape[-1] + 1, device=y.device) * math.pi % 1
            direction = f.ops.where(y < 0, -1.0, 1.0) * (0.5 + 0.5 * uneven)
            offset = f.ops.like_state(direction * f.scale(y, y) * self._distance(f))
            shadow = _Shadow(offset, self.inner.start(f, t, y + offset), 1.0)
        return self.inner.start(f, t, y), shadow

    def _distance(self, f: Field) -> Scalar:
        """The size of the offset, in units of the tolerance."""
        return f.ops.epsilon ** (1 / 3) / f.context.rtol

    def resume(self, f: Field, t: Scalar, y: Vector, dt: Scalar, memory: Any) -> Step:
        ops, (own, shadow) = f.ops, memory
        step = self.inner.resume(f, t, y, dt, own)
        if step.error is None:
            return step
        with torch.no_grad():
            twin = self.inner.resume(f, t, y + shadow.offset, dt, shadow.memory)
            error, scale, distance = step.local_error(), f.scale(y, step.y), self._distance(f)
            tolerance = ops.clip(100 * f.context.rtol, 30 * ops.epsilon ** (2 / 3), 1e-3)
            tolerance = tolerance * ops.maximum(1.0, _NEGLIGIBLE / shadow.amplitude)
            before, after = (ops.largest(x / scale) for x in (shadow.offset, twin.y - step.y))
            excess = ops.largest((twin.local_error() - error) / scale) / (
                tolerance * ops.maximum(before, distance)
            )
            usable = (excess < math.inf) & (after > 0) & (after < math.inf)
            error = ops.maximum(abs(error), scale * ops.where(usable, excess, 0.0))
            rescale = ops.like_state(distance / ops.where(usable, after, 1.0))

            def rescaled(twin: Any, own: Any) -> Any:
                return own + rescale * (twin - own) if isinstance(own, torch.Tensor) else own

            followed = _Shadow(
                rescale * (twin.y - step.y),
                map_tree(rescaled, twin.memory, step.memory),
                ops.clip(shadow.amplitude * after / distance, 1e-30, 1.0),
            )
            lost = _Shadow(ops.zeros_like(y), map_tree(_detached, step.memory), 1e-30)
            shadow = ops.select(usable, followed, lost)
        return step._replace(error=error, memory=(step.memory, shadow))


def _detached(x: Any) -> Any:
    return x.detach() if isinstance(x, torch.Tensor) else x
