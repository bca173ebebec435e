"""Ending a row that chatters across a jump in a Python function, before it uses up its steps."""

from __future__ import annotations

from collections.abc import Sequence

from optcontrol.backends.operations import ZERO, Mask, Scalar, Vector
from optcontrol.integrate.events import EventFunction
from optcontrol.integrate.state import RUNNING, TOO_MANY_STEPS, LoopSettings, Plan, Progress
from optcontrol.steppers.field import Field

_INTERVAL = 100.0  # attempts between two checks
_CHECKS = 8.0  # in a row that must find it chattering
_NEAR = 100.0  # step lengths within which the jump lies, from either side
_HALVINGS = 24.0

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
            count = (before.chatter + 1) * ops.when(slow, lambda: self._stuck(before, reach), ZERO)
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
                far = ops.minimum(abs(reach), size / (ops.largest(rate) + 1e-300))
                still, _ = self._opposed(later, ahead, rate, direction * far)
                for g in self._terminal:
                    still = ops.where(g(t, y, terms) * g(later, ahead, terms) > 0, still, 0.0)
                return still

            return ops.when(ops.largest(moved) < size, there, ZERO)

        return ops.when(found > 0, lasts, ZERO)

    def _opposed(self, t: Scalar, y: Vector, slope: Vector, h: Scalar) -> tuple[Scalar, Vector]:
        """1 if an Euler step h crosses a jump whose far side leads back; and the slope there."""
        f, ops = self._f, self._f.ops
        scale, h = f.scale(y, y), ops.like_state(h)
        beyond = y + h * slope
        other = f(t, beyond)

        def apart(a: Vector, b: Vector) -> Scalar:
            return ops.largest((a - b) / scale)

        def halve(bracket: _Bracket, _: Mask) -> _Bracket:
            count, a, slope_a, b, slope_b = bracket
            middle = (a + b) / 2
            rate = f(t, middle)
            first = apart(rate, slope_a) > apart(rate, slope_b)
            ends = ops.select(first, (a, slope_a, middle, rate), (middle, rate, b, slope_b))
            return count + 1, *ends

        def jumps(bracket: _Bracket) -> Mask:
            return apart(bracket[2], bracket[4]) > apart(slope, other) / 2

        start: _Bracket = 0.0, y, slope, beyond, other
        end = ops.while_loop(lambda x: (x[0] < _HALVINGS) & jumps(x), halve, start)
        _, _, inside, edge, outside = end

        def returns() -> Scalar:
            back = f(t, edge + 1e-3 * h * outside)
            return ops.where(apart(back, inside) < apart(back, outside), 1.0, 0.0)

        return ops.when(jumps(end), returns, ZERO), outside
