"""Events: the times at which a function of the state changes sign."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from optcontrol._core.arrays import is_sympy
from optcontrol._core.types import ArrayLike
from optcontrol.backends.operations import ZERO, Mask, Operations, Scalar, Sink, Vector
from optcontrol.integrate.recorder import AcceptedStep
from optcontrol.integrate.state import EventKind
from optcontrol.steppers.field import Field
from optcontrol.systems.dynamics import SignalTerms

if TYPE_CHECKING:
    import sympy as sp

EventFunction: TypeAlias = Callable[[Scalar, Vector, SignalTerms], Scalar]
Found: TypeAlias = Callable[[Mask, Scalar], None]

_WIDEST, _FIRST, _NARROWEST = 2.0**-2, 2.0**-8, 2.0**-12  # windows, as fractions of the step
_PROBE = (3 - math.sqrt(5)) / 2  # off centre, so that no symmetry hides a wiggle
_NO_ROOT: Scalar = math.inf
_RESOLUTION = 2.0**-50
MOST_ROOTS_IN_A_STEP = int(1 / _NARROWEST) + 1


@dataclass(frozen=True)
class Event:
    """A zero of `condition`, a sympy expression or a callable `g(t, y)`.

    `direction` 1 takes only crossings from below as the integration goes, −1 only those from
    above, and 0 both. A relation such as `x > 1` happens when it becomes true. A terminal event
    ends its row, and `terminal=n` does so the n-th time. A zero at the very start is an event only
    with `at_start`, and then has the direction in which the condition leaves it.
    """

    condition: sp.Basic | Callable[..., ArrayLike]
    direction: int = 0
    terminal: int = False
    at_start: bool = False

    def __post_init__(self) -> None:
        if self.direction not in (-1, 0, 1):
            raise ValueError(f"An event's direction is -1, 0 or 1, not {self.direction!r}.")
        if not (
            isinstance(self.terminal, Real | np.bool_) and self.terminal >= 0 == self.terminal % 1
        ):
            raise ValueError(
                f"An event's terminal is True, False or a count, not {self.terminal!r}."
            )

    def kind(self) -> EventKind:
        """What a kernel needs to know about it, beside its condition."""
        return EventKind(self.direction, int(self.terminal), bool(self.at_start))

    @classmethod
    def of(cls, given: Event | sp.Basic | Callable[..., ArrayLike]) -> Event:
        """Accept a bare condition, and the attributes that scipy reads from a callable."""
        if not isinstance(given, Event):
            direction = getattr(given, "direction", 0)
            given = cls(given, (direction > 0) - (direction < 0), getattr(given, "terminal", False))
        condition = given.condition
        if is_sympy(condition):
            import sympy as sp

            if isinstance(condition, sp.Eq):
                return replace(given, condition=condition.lhs - condition.rhs)
            if isinstance(condition, sp.Lt | sp.Le | sp.Gt | sp.Ge):
                difference = condition.gts - condition.lts
                return replace(given, condition=difference, direction=given.direction or 1)
            if isinstance(condition, sp.Expr):
                return given
        if not callable(condition):
            raise TypeError(
                f"An event is a sympy expression or a callable g(t, y), not {condition!r}."
            )
        return given


def find_events(
    f: Field,
    functions: Sequence[EventFunction],
    kinds: Sequence[EventKind],
    step: AcceptedStep,
    t0: Scalar,
    last_terms: SignalTerms,
    sink: Sink,
    occurrences: Scalar,
) -> tuple[Mask, Scalar, Vector, Scalar]:
    """Record the events in a step.

    Return where one was terminal, the (t, y) that the step ends at, and the new `occurrences`.
    Signs at the start are taken with the signals of the last step, so none changes unseen.
    """
    ops = f.ops

    def point(fraction: Scalar) -> tuple[Scalar, Vector]:
        """The end of the step exactly, so that the next one sees the same sign there."""
        at_end = fraction >= 1
        t = ops.where(at_end, step.t_new, step.t + fraction * step.h)
        return t, ops.where(at_end, step.y_new, step.at(fraction))

    def scan(index: int, limit: Scalar, found: Found | None, wanted: Scalar = 1.0) -> _Window:
        def g(fraction: Scalar) -> Scalar:
            return functions[index](*point(fraction), f.context.terms)

        kind, first = kinds[index], functions[index](step.t, step.y, last_terms)
        rounding = 1e-12 + 16 * 2.0**-52 * abs(t0) / (abs(step.h) + 1e-300)
        earliest = -1.0 if kind.at_start else ops.where(step.t == t0, rounding, -1.0)
        search = _Scan(ops, g, kind.direction, earliest, limit, found, wanted)
        window = _Window(0.0, first, _FIRST)
        if kind.at_start:
            window = search.leave_zero(window, step.rows & (step.t == t0) & (first == 0))
        return search.run(step.rows, window)

    def record(index: int, rows: Mask, fraction: Scalar) -> None:
        def write() -> tuple[()]:
            t, y = point(ops.where(rows, fraction, 0.0))
            sink.write(rows, [float(index), t], [y])
            return ()

        ops.when(rows, write, ())

    terminal, place = {}, 1.0
    for k, (_, count, _) in enumerate(kinds):
        if count == 1:
            terminal[k] = scan(k, 1.0, None).root
        elif count:
            digits = ops.floor(occurrences / place)
            window = scan(k, 1.0, None, count - (digits - count * ops.floor(digits / count)))
            terminal[k] = window.root
            occurrences = occurrences + place * ops.where(window.root <= 1, 0.0, window.zeros)
            place *= count
    if place > 2**52:
        raise ValueError("The product of the events' terminal counts must be below 2⁵².")
    stop: Scalar = math.inf
    for first in terminal.values():
        stop = ops.minimum(stop, first)
    for k in range(len(kinds)):
        if kinds[k].terminal == 1:
            record(k, (terminal[k] <= 1) & (terminal[k] <= stop + 1e-12), terminal[k])
        else:
            scan(k, ops.minimum(stop + 1e-12, 1.0), partial(record, k))
    stopped = stop <= 1
    end = ops.when(stopped, lambda: point(ops.minimum(stop, 1.0)), (step.t_new, step.y_new))
    return stopped, *end, occurrences


class _Window(NamedTuple):
    start: Scalar
    value: Scalar
    width: Scalar
    zeros: Scalar = 0.0
    """The zeros found so far."""
    root: Scalar = math.inf
    """The zero that is looked for, once it is found."""


class _Bracket(NamedTuple):
    before: Scalar
    after: Scalar
    value_before: Scalar
    value_after: Scalar
    moved: Scalar
    """How many times in a row the same end has moved: positive for `after`."""


@dataclass(frozen=True)
class _Scan:
    """The zeros of g in (earliest, limit], in windows narrowed until g is nearly straight in each.

    So crossings that are close together, and a bare graze through zero, are found too. Windows
    start narrow and widen only while g stays straight, so that they do not alias an oscillation.
    """

    ops: Operations
    g: Callable[[Scalar], Scalar]
    direction: int
    earliest: Scalar
    limit: Scalar
    found: Found | None
    """Takes each zero. Without it, the scan stops at the one whose number is `wanted`."""
    wanted: Scalar

    def _count(self, window: _Window, rows: Mask, root: Scalar) -> tuple[Scalar, Scalar]:
        """The window's `zeros` and `root` after a zero in these rows."""
        if self.found:
            self.found(rows, root)
        where = self.ops.where
        count = where(rows, window.zeros + 1, window.zeros)
        return count, where(rows & (count == self.wanted), root, window.root)

    def leave_zero(self, window: _Window, rows: Mask) -> _Window:
        """Count the zero at the start of these rows, unless g leaves it in the wrong direction."""
        ops = self.ops

        def departure() -> Scalar:
            near = self.g(_FIRST)
            return ops.where(near == 0, self.g(1.0), near)

        if self.direction:
            rows = rows & (self.direction * ops.when(rows, departure, ZERO) >= 0)
        return _Window(*window[:3], *self._count(window, rows, 0.0))

    def run(self, rows: Mask, first: _Window) -> _Window:
        ops = self.ops

        def look(window: _Window, active: Mask) -> _Window:
            start, a, width, _, _ = window
            end = ops.minimum(start + width, 1.0)
            middle, b = self.g(start + _PROBE * (end - start)), self.g(end)
            bend = abs(middle - (a + _PROBE * (b - a)))
            room = ops.maximum(0.4 * abs(b - a), ops.minimum(abs(a), abs(b)))
            resolved = ops.invert(bend > 0.25 * room) | (width <= _NARROWEST)
            rising, falling = (a < 0) & (b >= 0), (a > 0) & (b <= 0)
            wanted = {1: rising, -1: falling, 0: rising | falling}[self.direction]
            crossed = active & resolved & wanted
            bracket = _Bracket(start, end, a, b, 0.0)
            root = ops.when(crossed, lambda: self._refine(bracket, crossed), _NO_ROOT)
            counts = crossed & (root > self.earliest) & (root <= self.limit)
            zeros = self._count(window, counts, root)
            growth = ops.where(bend > room / 64, ops.where(bend > room / 16, 1.0, 1.5), 3.0)
            onward = _Window(end, b, ops.minimum(growth * width, _WIDEST), *zeros)
            narrower = window._replace(width=ops.maximum(0.5 * width, _NARROWEST))
            return ops.select(active, ops.select(resolved, onward, narrower), window)

        def unfinished(window: _Window) -> Mask:
            return rows & (window.start < self.limit) & (bool(self.found) | (window.root > 1))

        return ops.while_loop(unfinished, look, first)

    def _refine(self, bracket: _Bracket, rows: Mask) -> Scalar:
        """False position with the Illinois rule, and bisection if one end keeps moving."""
        ops = self.ops

        def narrow(bracket: _Bracket, active: Mask) -> _Bracket:
            before, after, a, b, moved = bracket
            share = ops.where(abs(moved) < 3, abs(a) / (abs(a) + abs(b)), 0.5)
            share = ops.where(share < 1, share, 0.5)
            margin = 0.25 * _RESOLUTION
            x = ops.where(
                active,
                ops.clip(before + share * (after - before), before + margin, after - margin),
                0.0,
            )
            value = self.g(x)
            crossed = ops.select(a < 0, value >= 0, value <= 0)
            earlier = _Bracket(
                before, x, ops.where(moved > 0, 0.5 * a, a), value, ops.maximum(moved, 0.0) + 1
            )
            later = _Bracket(
                x, after, value, ops.where(moved < 0, 0.5 * b, b), ops.minimum(moved, 0.0) - 1
            )
            return ops.select(active, ops.select(crossed, earlier, later), bracket)

        def wide(bracket: _Bracket) -> Mask:
            return (
                rows & (bracket.after - bracket.before > _RESOLUTION) & (bracket.value_after != 0)
            )

        return ops.while_loop(wide, narrow, bracket).after
