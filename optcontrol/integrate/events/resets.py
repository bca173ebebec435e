"""Changing the state at an event."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from optcontrol.backends.operations import ZERO, Mask, Scalar, Vector
from optcontrol.integrate.consistency import Consistency
from optcontrol.integrate.events.event import EventFunction, ResetFunction
from optcontrol.linalg.zeros import NO_ROOT, PROBE
from optcontrol.nonsmooth.crossings import Crossings
from optcontrol.nonsmooth.functions import GraphFunction
from optcontrol.nonsmooth.modes import jumps_of
from optcontrol.nonsmooth.saltation import Function, Tangents, tangents_of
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
    """The status, if it ends the row."""
    reset: Scalar = 0.0
    piled: Scalar = 0.0
    """A reset has come again before the state could leave the surface."""
    crowded: Scalar = 0.0
    """It held so many events that the next step should be no longer."""
    delay: Any = ()
    """That of the last reset, if there are derivatives."""


class Resets:
    def __init__(
        self,
        f: Field,
        conditions: Sequence[EventFunction],
        functions: Sequence[ResetFunction | None],
        crossings: Crossings | None,
        tape: Tangents | None,
        consistent: Consistency | None,
    ) -> None:
        self._consistent = consistent or (lambda rows, t, y: (y, True))
        self._f, self._conditions, self._crossings = f, conditions, crossings
        self._functions = {k: function for k, function in enumerate(functions) if function}
        self._tangents = (tape or tangents_of(f.dynamics)) if self._functions else None

    def __bool__(self) -> bool:
        return bool(self._functions)

    def outcome(self, t: Scalar, y: Vector, occurrences: Scalar) -> Outcome:
        """That of a step in which nothing has happened yet."""
        return Outcome(
            t, y, y, occurrences, delay=self._tangents.no_delay(y) if self._tangents else ()
        )

    def apply(self, k: int, end: Outcome, afresh: bool = True) -> Outcome:
        """After event k. The time moves by the delay, and stays moved if the row ends."""
        f, tangents, t, y, delay = self._f, self._tangents, end.t, end.y, end.delay
        function, reset = self._functions.get(k), 1.0 if k in self._functions else end.reset
        if not tangents:
            y = self._consistent(True, t, function(t, y, f.context.terms))[0] if function else y
            return end._replace(y=y, reset=reset)
        y = tangents.moved(y, self._slope(t, y, afresh), delay)
        if function:
            y, _ = self._consistent(
                True, t, tangents.reset(function, (t, y, f.context.terms), delay)
            )
        y = tangents.moved(y, -self._slope(t, y, True), f.ops.where(end.ended != 0, 0.0, delay))
        return end._replace(y=y, reset=reset)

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
        ops, terms, g, t, y = self._f.ops, self._f.context.terms, self._conditions[k], end.t, end.y
        with ops.unrecorded():
            earlier, inside = self._short_of(path, value, share, past := value(share), rows)
            t_short, y_short = path.point(earlier)
            back = y_short - path.point(share)[1]
        if self._tangents:
            moves = rows & ((inside > 0) ^ (past > 0) | (past == 0))  # or a signal has jumped
            end = end._replace(
                delay=self._delay(self._tangents, g, moves, t, y, (t_short, y_short))
            )
        end = self.apply(k, end, afresh=False)

        with ops.unrecorded():
            change, most = abs(inside - past), 1e6 * ops.epsilon * ops.largest(y)
            rounding = ops.minimum(change, most)  # more is a jump of the function
            leaving, reach = self._slope(t, end.y, afresh=True), ops.epsilon**0.25 * path.h
            ahead, behind = (
                ops.measure(g(t + h, end.y + ops.like_state(h) * leaving, terms))
                for h in (reach, -reach)
            )
            goes_on = ops.where(inside > 0, behind - ahead, ahead - behind) > 4 * rounding
            flight = abs(value(PROBE * share)) + abs(value((1 - PROBE**2) * share))
            piled = (change < most) & (flight <= _STILL_ON_IT * rounding)
        end = end._replace(piled=ops.where(piled, 1.0, end.piled))
        short = end.y + ops.where(abs(end.y - y) <= 2 * abs(back), back, 0.0)
        return ops.select(
            goes_on, end, end._replace(t=t_short, reached=end.reached + back, y=short)
        )

    def _delay(
        self,
        tangents: Tangents,
        g: Function,
        rows: Mask,
        t: Scalar,
        y: Vector,
        short: tuple[Scalar, Vector],
    ) -> Scalar:
        """That of a zero of g, or of a switch that has taken g across zero since `short`."""
        ops, at = self._f.ops, (t, y, self._f.context.terms)
        arriving = self._slope(t, y, afresh=False)

        def of(function: Function) -> Scalar:
            speed = tangents.speed(function, at, arriving)
            moves = rows & (abs(speed) > 0)
            return ops.where(
                moves, -tangents.variation(function, at) / ops.where(moves, speed, 1.0), 0.0
            )

        delay = of(g)
        for argument, mode in reversed(jumps_of(g) if isinstance(g, GraphFunction) else ()):
            jumped = ops.measure(mode(*at)) != ops.measure(mode(*short, at[2]))
            delay = ops.when(rows & jumped, partial(of, argument), delay)
        return delay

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
