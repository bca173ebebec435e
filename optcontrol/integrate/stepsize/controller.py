"""Choosing the steps: on a fixed grid, or to meet a tolerance."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from optcontrol.backends.operations import Mask, Operations, Scalar, Vector
from optcontrol.integrate.state import (
    NOT_FINITE_AT_START,
    RUNNING,
    STEP_FAILED,
    STEP_TOO_SMALL,
    LoopSettings,
    Progress,
)
from optcontrol.integrate.stepsize.quiet import QuietWatch
from optcontrol.steppers.base import Step
from optcontrol.steppers.field import Field

TIME_ROUNDING = 4 * 2.0**-52

_SAFETY, _MOST_SHRINKING, _MOST_GROWTH = 0.9, 0.2, 10.0
_STEADY = 0.95, 1.2
_EXPONENT_BITS = 5
_REACH = 1.01  # a step is stretched by this much to land
_MANY = 100.0  # steps, of which a short last one is no waste
# Steps too short to move the time follow a transient smoothly, and each adds 1 to the strain, or
# less while they grow. At a singularity they are rejected, or go on shrinking far below the time's
# rounding, or longer ones relapse to them, and that adds much more.
_MOST_STRAIN, _GROWING, _REJECTION, _RELAPSE = 10_000.0, 0.01, 100.0, 3000.0
_UNSTRAINED: tuple[Scalar, Scalar] = RUNNING, 0.0


class Attempt(NamedTuple):
    """A step to try. `lands` where it reaches the end of its segment."""

    h: Scalar
    t_new: Scalar
    lands: Mask


class Verdict(NamedTuple):
    accepted: Mask
    status: Scalar
    dt: Scalar
    ideal: Scalar = 0.0
    strain: Scalar = 0.0


@dataclass(frozen=True)
class FixedSteps:
    """Steps between the times t₀ + k dt, which breakpoints split and do not shift."""

    f: Field
    settings: LoopSettings
    direction: Scalar

    def start(
        self, progress: Progress, end: Scalar, slope_at_start: Callable[[], Vector]
    ) -> Progress:
        return progress

    def slack(self) -> Scalar:
        """Times closer than this differ only by rounding."""
        return TIME_ROUNDING * self.f.ops.maximum(abs(self.settings.t0), abs(self.settings.t1))

    def _next_on_grid(self, progress: Progress) -> Scalar:
        return self.settings.t0 + (progress.dt + 1) * (self.direction * self.settings.dt)

    def propose(self, progress: Progress, end: Scalar) -> Attempt:
        ops, whole = self.f.ops, self.direction * self.settings.dt
        on_grid, slack = self._next_on_grid(progress), self.slack()
        lands = self.direction * (end - on_grid) <= slack
        t_new = ops.where(lands, end, on_grid)
        h = t_new - progress.t
        return Attempt(ops.where(abs(h - whole) <= slack, whole, h), t_new, lands)

    def judge(self, progress: Progress, attempt: Attempt, step: Step, sound: Mask) -> Verdict:
        ops = self.f.ops
        reached = self.direction * (self._next_on_grid(progress) - attempt.t_new) <= self.slack()
        count = ops.where(reached, progress.dt + 1, progress.dt)
        return Verdict(sound, ops.where(sound, RUNNING, STEP_FAILED), count)

    def after_cut(self, progress: Progress, t: Scalar, h: Scalar) -> Progress:
        """For a step of length h from this progress, which was cut short at t."""
        counted = self.settings.t0 + progress.dt * (self.direction * self.settings.dt)
        short = self.direction * (counted - t) > self.slack()
        return progress._replace(dt=self.f.ops.where(short, progress.dt - 1, progress.dt))


@dataclass(frozen=True)
class AdaptiveSteps:
    """Keeps the worst component's local error within atol + rtol |y|.

    The next step is the one that would have been ideal, and shorter still if the ideal step is
    shrinking: Gustafsson's predictive controller (ACM TOMS 20, 1994).

    A step shorter than the rounding of the time moves only the state, so that a stiff transient
    can pass however late it comes.
    """

    f: Field
    settings: LoopSettings
    direction: Scalar
    error_order: int
    watch: QuietWatch | None
    fewest_steps: bool = False
    """Keep few steps: begin with a full one, and share the span evenly so that none is a scrap."""

    def slack(self) -> Scalar:
        return 0.0

    def _growth(self, error: Scalar) -> Scalar:
        return 1 / _root(self.f.ops, error, self.error_order + 1)

    def _even(self, dt: Scalar, t: Scalar) -> Scalar:
        """The length of as many equal steps from t to the end as steps of dt would be."""
        ops, left = self.f.ops, abs(self.settings.t1 - t)
        count = -ops.floor(-ops.clip(left / (_REACH * dt + 1e-300), 1.0, _MANY))
        return ops.where((count > 1) & (count < _MANY), ops.minimum(left / count, dt), dt)

    def start(
        self, progress: Progress, end: Scalar, slope_at_start: Callable[[], Vector]
    ) -> Progress:
        """The first step as given, or from two slopes (Hairer, Nørsett and Wanner, II.4)."""
        f, ops, t, y = self.f, self.f.ops, progress.t, progress.y
        scale, slope = f.scale(y, y), slope_at_start()
        size, speed = ops.largest(y / scale), ops.largest(slope / scale)
        shortest = 16 * TIME_ROUNDING * abs(t) + 1e-290
        probe = ops.where((size > 1e-5) & (speed > 1e-5), 0.01 * size / (speed + 1e-300), 1e-6)
        probe = ops.maximum(ops.minimum(probe, abs(end - t)), shortest)
        h = self.direction * probe
        bend = ops.largest((f(t + h, y + ops.like_state(h) * slope) - slope) / scale) / probe
        pace = ops.clip(ops.maximum(speed, bend), 1e-15, 1e290)
        dt = ops.maximum(ops.minimum(100 * probe, self._growth(100 * pace)), shortest)
        if self.fewest_steps:  # aim at the tolerance, and not at a hundredth of it
            dt = self._even(trusted_growth(self.error_order) * dt, t)
        dt = self.watch.at_start(speed, dt) if self.watch else dt
        given = (progress.dt > 0) & (progress.evaluations == 0)
        dt = ops.maximum(ops.where(given, progress.dt, dt), self.settings.min_step)
        status = ops.where(ops.finite(y) & ops.finite(slope), RUNNING, NOT_FINITE_AT_START)
        return progress._replace(dt=dt, ideal=0.0, strain=0.0, status=status)

    def propose(self, progress: Progress, end: Scalar) -> Attempt:
        ops, t, longest = self.f.ops, progress.t, self.settings.dt
        reach = ops.minimum(_REACH * progress.dt, longest + 1e-9 * longest)
        lands = abs(end - t) <= reach
        t_new = ops.where(lands, end, t + self.direction * ops.minimum(progress.dt, longest))

        def instant() -> tuple[Scalar, Scalar]:
            return ops.select(lands, (end - t, end), (self.direction * progress.dt, t))

        brief = progress.dt <= TIME_ROUNDING * abs(t)
        return Attempt(*ops.when(brief, instant, (t_new - t, t_new)), lands)

    def judge(self, progress: Progress, attempt: Attempt, step: Step, sound: Mask) -> Verdict:
        ops, length = self.f.ops, abs(attempt.h)
        if step.error is None:
            raise ValueError(
                "This method has no error estimate of its own. Give dt= for fixed steps, or "
                "rtol= to choose them by step doubling."
            )
        error = ops.largest(step.local_error() / self.f.scale(progress.y, step.y))
        sound = sound & (error < math.inf)
        accepted = sound & (error <= 1)
        growth = self._growth(ops.where(sound, ops.maximum(error, 1e-30), 1e30))
        ideal = length * growth
        trend = ops.where(
            accepted & (ideal < progress.ideal), ideal / (progress.ideal + 1e-300), 1.0
        )
        factor = ops.clip(_SAFETY * growth * trend, _MOST_SHRINKING, _MOST_GROWTH)
        if step.steady:
            near = accepted & (factor > _STEADY[0]) & (factor < _STEADY[1])
            factor = ops.where(near, 1.0, factor)
        if step.factor is not None:
            own = ops.where(accepted, step.factor, ops.minimum(step.factor, _SAFETY))
            factor = ops.where(sound & (own > 0), own, _MOST_SHRINKING)
        dt = length * factor
        if self.fewest_steps:
            dt = self._even(dt, ops.where(accepted, attempt.t_new, progress.t))
        # A step cut short by a breakpoint, or with next to no error, says little about the next.
        dt = ops.where(accepted & attempt.lands, ops.maximum(dt, progress.dt), dt)
        trusted = ops.minimum(ideal, length * trusted_growth(self.error_order))
        ideal = ops.where(accepted, ops.where(attempt.lands, 0.0, trusted), progress.ideal)
        rounding = TIME_ROUNDING * abs(progress.t) + 1e-300

        def strained() -> tuple[Scalar, Scalar]:
            """Tell a transient from a singularity, where steps are too short to move the time."""
            rejection = ops.where(progress.dt > rounding, _RELAPSE, _REJECTION)
            rejection = ops.where(progress.ideal > 0, rejection, 1.0)  # still seeking a first step
            shrinking = ops.where(dt <= TIME_ROUNDING * rounding, _REJECTION, 1.0)
            held = (dt == length) & (_SAFETY * growth > 1)  # to keep a stepper's factors
            acceptance = ops.where((dt > length) | held, _GROWING, shrinking)
            added = progress.strain + ops.where(accepted, acceptance, rejection)
            kept = ops.where(dt > 1000 * rounding, 0.0, progress.strain)
            strain = ops.where(dt <= rounding, added, kept)
            stuck = (strain > _MOST_STRAIN) | (dt <= 1e-300)
            return ops.where(stuck, ops.where(sound, STEP_TOO_SMALL, STEP_FAILED), RUNNING), strain

        status, strain = ops.when((dt <= rounding) | (progress.strain > 0), strained, _UNSTRAINED)
        return Verdict(accepted, status, dt, ideal, strain)

    def after_cut(self, progress: Progress, t: Scalar, h: Scalar) -> Progress:
        """Steps far longer than the time between cuts would place those less precisely."""
        ops = self.f.ops
        useful = ops.maximum(3 * abs(t - progress.t), 0.5 * abs(h) + 1e-11 * abs(t))
        return progress._replace(dt=ops.minimum(progress.dt, useful), ideal=0.0)


def trusted_growth(error_order: int) -> float:
    """The most that a small error is believed to say about how long a step could have been."""
    return 100 ** (1 / (error_order + 1))


def _root(ops: Operations, x: Scalar, degree: int) -> Scalar:
    """Nearly x^(1/degree)."""
    return ops.dyadic_power(x, max(2**_EXPONENT_BITS // degree, 1) / 2**_EXPONENT_BITS)
