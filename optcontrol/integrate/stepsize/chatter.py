"""Ending a row that chatters across a jump in a Python function, before it uses up its steps."""

from __future__ import annotations

from collections.abc import Sequence

from optcontrol.backends.operations import ZERO, Mask, Scalar, Vector
from optcontrol.integrate.events.event import EventFunction
from optcontrol.integrate.state import RUNNING, TOO_MANY_STEPS, LoopSettings, Plan, Progress
from optcontrol.steppers.field import Field

_INTERVAL = 100.0  # attempts between two checks
_CHECKS = 8.0  # that must find it chattering; each that does not halves the count
_NEAR = 1e4  # step lengths within which the jump lies, from either side
_HALVINGS = 16.0

_Ray = tuple[Scalar, Vector, Vector]
"""The share of the way gone, and the state and the slope there."""
_Bracket = tuple[Scalar, Vector, Vector, Vector, Vector]
"""The halvings so far, and the state and the slope at each end."""


class ChatterWatch:
    """Where both sides of a jump push toward it, every step straddles it and is tiny.

    At that pace the steps that a row has left reach only so far. It is ended if that is short of
    the span's end and of every terminal event, and it would still be chattering there.
    """

    def __init__(
        self, f: Field, settings: LoopSettings, plan: Plan, events: Sequence[EventFunction]
    ) -> None:
        self._f, self._settings = f, settings
        self._terminal = [g for g, kind in zip(events, plan.events, strict=True) if kind.terminal]

    def review(self, before: Progress, judged: Progress) -> Progress:
        """Give the progress after an attempt its count of checks, and end it if they suffice."""
        ops, settings = self._f.ops, self._settings
        attempts = before.steps + before.rejected + 1

        def check() -> tuple[Scalar, Scalar]:
            reach = before.dt * (settings.max_steps - attempts)
            slow = (reach < abs(settings.t1 - before.t)) & (judged.status == RUNNING)
            stuck = ops.when(slow, lambda: self._stuck(before, reach), ZERO) > 0
            count = ops.where(stuck, before.chatter + 1, ops.floor(before.chatter / 2))
            return count, ops.where(count >= _CHECKS, TOO_MANY_STEPS, judged.status)

        due = attempts == _INTERVAL * ops.floor(attempts / _INTERVAL)
        chatter, status = ops.when(due, check, (judged.chatter, judged.status))
        return judged._replace(chatter=chatter, status=status)

    def _stuck(self, progress: Progress, reach: Scalar) -> Scalar:
        """1 if it chatters now, and still would after the time `reach`."""
        f, ops, t, y = self._f, self._f.ops, progress.t, progress.y
        direction = ops.where(self._settings.t1 < t, -1.0, 1.0)
        near, reach = direction * _NEAR * progress.dt, direction * reach
        slope = f(t, y)
        found, other = self._opposed(t, y, slope, near)

        def lasts() -> Scalar:
            # What the two sides agree on is the motion along the jump.
            lesser = ops.where(abs(slope) < abs(other), slope, other)
            moved = ops.like_state(reach) * ops.where(slope * other > 0, lesser, 0 * slope)
            size = ops.largest(f.scale(y, y)) / self._settings.rtol
            later, ahead = t + reach, y + moved

            def there() -> Scalar:
                rate, terms = f(later, ahead), f.context.terms
                still, _ = self._opposed(later, ahead, rate, reach)
                for g in self._terminal:
                    still = ops.where(g(t, y, terms) * g(later, ahead, terms) > 0, still, 0.0)
                return still

            return ops.when(ops.largest(moved) < size, there, ZERO)

        return ops.when(found > 0, lasts, ZERO)

    def _opposed(self, t: Scalar, y: Vector, slope: Vector, h: Scalar) -> tuple[Scalar, Vector]:
        """1 if the slope leads, within the time h, across a jump whose far side leads back.

        The slope on that side is returned too. The search sets out by one tolerance, and stops
        where the slope has changed, so it does not stray from the domain of a smooth field.
        """
        f, ops = self._f, self._f.ops
        scale = f.scale(y, y)
        speed = ops.largest(slope / scale)

        def apart(a: Vector, b: Vector) -> Scalar:
            return ops.largest((a - b) / scale)

        def lengthen(ray: _Ray, active: Mask) -> _Ray:
            share = ops.minimum(4 * ray[0], 1.0)
            state = y + ops.like_state(share * h) * slope
            return ops.select(active, (share, state, f(t, state)), ray)

        first: _Ray = 0.25 / ops.maximum(abs(h) * speed, 1.0), y, slope
        share, beyond, other = ops.while_loop(
            lambda ray: (ray[0] < 1) & (apart(ray[2], slope) < 0.1 * speed), lengthen, first
        )

        def halve(bracket: _Bracket, _: Mask) -> _Bracket:
            count, a, slope_a, b, slope_b = bracket
            middle = (a + b) / 2
            rate = f(t, middle)
            first = apart(rate, slope_a) > apart(rate, slope_b)
            ends = ops.select(first, (a, slope_a, middle, rate), (middle, rate, b, slope_b))
            return count + 1, *ends

        def jumps(bracket: _Bracket) -> Mask:
            return apart(bracket[2], bracket[4]) > apart(slope, other) / 4

        start: _Bracket = 0.0, y, slope, beyond, other
        end = ops.while_loop(lambda x: (x[0] < _HALVINGS) & jumps(x), halve, start)

        def returns() -> Scalar:
            back = f(t, end[3] + ops.like_state(share * h / 16) * other)
            return ops.where(apart(back, slope) < apart(back, other), 1.0, 0.0)

        return ops.when(jumps(end), returns, ZERO), other
