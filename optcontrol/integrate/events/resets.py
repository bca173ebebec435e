"""Changing the state at an event."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from optcontrol.backends.operations import ZERO, Mask, Scalar, Vector
from optcontrol.integrate.events.event import EventFunction, ResetFunction
from optcontrol.linalg.zeros import NO_ROOT
from optcontrol.nonsmooth.crossings import Crossings
from optcontrol.nonsmooth.saltation import tangents_of
from optcontrol.steppers.field import Field
from optcontrol.steppers.path import Path

_STILL_ON_IT = 1e4  # of the rounding of an event's function


class Outcome(NamedTuple):
    """How a step ends. A flag is 1 or 0."""

    t: Scalar
    reached: Vector
    y: Vector
    """After any reset."""
    occurrences: Scalar
    share: Scalar = NO_ROOT
    """Of the way, if an event cuts it short."""
    ended: Scalar = 0.0
    reset: Scalar = 0.0
    piled: Scalar = 0.0
    """A reset has come again before the state could leave the surface."""
    crowded: Scalar = 0.0
    """It held so many events that the next step should be no longer."""


class Resets:
    def __init__(
        self,
        f: Field,
        conditions: Sequence[EventFunction],
        functions: Sequence[ResetFunction | None],
        crossings: Crossings | None,
    ) -> None:
        self._f, self._conditions, self._crossings = f, conditions, crossings
        self._functions = {k: function for k, function in enumerate(functions) if function}
        self._tangents = tangents_of(f.dynamics) if self._functions else None

    def __bool__(self) -> bool:
        return bool(self._functions)

    def at_time(self, k: int, t: Scalar, y: Vector, delay: Scalar | None = None) -> Vector:
        """The new state, at a time that is fixed or else moves by `delay`."""
        f, function = self._f, self._functions[k]
        if self._tangents:
            return self._tangents.reset(function, (t, y, f.context.terms), delay)
        return function(t, y, f.context.terms)

    def _slope(self, t: Scalar, y: Vector, afresh: bool) -> Vector:
        """In the step's modes, or `afresh` in those of this state."""
        f, crossings = self._f, self._crossings
        with f.ops.unrecorded():
            if not (crossings and afresh):
                return f(t, y)
            modes = tuple(crossings.switches.modes)
            crossings.restart(t, y)
            slope = f(t, y)
            crossings.use(modes)
            return slope

    def at_zero(
        self,
        k: int,
        path: Path,
        value: Callable[[Scalar], Scalar],
        share: Scalar,
        rows: Mask,
        end: Outcome,
    ) -> Outcome:
        """Reset the state at the end of a step that was cut short just past a zero.

        A row that the reset turns back is put just short of the surface, so that a ball is never
        under its floor. One that goes on stays past it, so that the event does not come again.
        """
        ops, terms, tangents = self._f.ops, self._f.context.terms, self._tangents
        g, delay, t, y = self._conditions[k], None, end.t, end.y
        if tangents:
            arriving = self._slope(t, y, afresh=False)
            speed = tangents.speed(g, (t, y, terms), arriving)
            moves = rows & (abs(speed) > 0)
            change = tangents.variation(g, (t, y, terms))
            delay = ops.where(moves, -change / ops.where(moves, speed, 1.0), 0.0)
            y = tangents.moved(y, arriving, delay)
        new = self.at_time(k, t, y, delay)
        leaving = self._slope(t, new, afresh=True)
        if tangents and delay is not None:
            new = tangents.moved(new, -leaving, ops.where(end.ended > 0, 0.0, delay))

        with ops.unrecorded():
            earlier, inside = self._short_of(path, value, share, past := value(share), rows)
            rounding = abs(inside - past)
            reach = ops.epsilon**0.25 * path.h
            ahead, behind = (
                ops.measure(g(t + h, new + ops.like_state(h) * leaving, terms))
                for h in (reach, -reach)
            )
            goes_on = ops.where(inside > 0, behind - ahead, ahead - behind) > 4 * rounding
            t_short, y_short = path.point(earlier)
            back = y_short - path.point(share)[1]
            piled = abs(value(share / 2)) <= _STILL_ON_IT * rounding
        end = end._replace(y=new, reset=1.0, piled=ops.where(piled, 1.0, end.piled))
        new = new + ops.where(new == y, back, 0.0)
        return ops.select(goes_on, end, end._replace(t=t_short, reached=end.reached + back, y=new))

    def _short_of(
        self, path: Path, value: Callable[[Scalar], Scalar], share: Scalar, past: Scalar, rows: Mask
    ) -> tuple[Scalar, Scalar]:
        """A share of the way just before a zero, and the function's value there."""
        ops = self._f.ops

        def not_yet(carry: tuple[Scalar, Scalar]) -> Mask:
            gap, there = carry
            same_side = (there == 0) | ((there > 0) & (past > 0)) | ((there < 0) & (past < 0))
            return rows & (gap < share) & same_side

        def farther(carry: tuple[Scalar, Scalar], active: Mask) -> tuple[Scalar, Scalar]:
            gap = ops.minimum(ops.maximum(4 * carry[0], path.resolution()), share)
            return ops.select(active, (gap, value(share - gap)), carry)

        gap, there = ops.while_loop(not_yet, farther, (ZERO, past))
        return share - gap, there
