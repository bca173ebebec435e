"""The zeros of a scalar function on [0, 1], for every row at once."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from optcontrol.backends.operations import ZERO, Mask, Operations, Scalar

PROBE = (3 - math.sqrt(5)) / 2
"""Where a window is sampled: off centre, so that no symmetry hides a wiggle."""
RESOLUTION = 2.0**-50
NO_ROOT: Scalar = math.inf

_WIDEST, _FIRST, _NARROW = 2.0**-2, 2.0**-8, 2.0**-12
_MOST_LOOKS = 4096.0  # after which no window is below _NARROW, so that noise cannot stall a scan
MOST_ZEROS = int(_MOST_LOOKS + 1 / _NARROW) + 1


class Window(NamedTuple):
    start: Scalar
    value: Scalar
    width: Scalar
    looks: Scalar = 0.0
    zeros: Scalar = 0.0
    """The zeros found so far."""
    root: Scalar = NO_ROOT
    """The zero that is looked for, once it is found. The function has crossed there."""


class _Bracket(NamedTuple):
    before: Scalar
    after: Scalar
    value_before: Scalar
    value_after: Scalar
    moved: Scalar
    """How many times in a row the same end has moved: positive for `after`."""


@dataclass(frozen=True)
class Scan:
    """The zeros of g in (earliest, limit], in windows narrowed until g is nearly straight in each.

    So crossings that are close together, and a bare graze through zero, are found too. Unless it
    is `bounded`, windows start narrow and widen only while g stays straight, so that they do not
    alias an oscillation.
    """

    ops: Operations
    g: Callable[[Scalar], Scalar]
    direction: int
    earliest: Scalar = -1.0
    limit: Scalar = 1.0
    found: Callable[[Mask, Scalar], None] | None = None
    """Takes each zero. Without it, the scan stops at the one whose number is `wanted`."""
    wanted: Scalar = 1.0
    bounded: Callable[[Scalar, Scalar], Mask] | None = None
    """Whether zeros could hide from the samples between two places, as bounds on g show."""
    resolution: Scalar = RESOLUTION
    partly: bool = False
    """The bounds cover only a part of g."""

    def _count(self, window: Window, rows: Mask, root: Scalar) -> tuple[Scalar, Scalar]:
        """The window's `zeros` and `root` after a zero in these rows."""
        if self.found:
            self.found(rows, root)
        where = self.ops.where
        count = where(rows, window.zeros + 1, window.zeros)
        return count, where(rows & (count == self.wanted), root, window.root)

    def _leave_zero(self, window: Window, rows: Mask) -> Window:
        """Count the zero at the start of these rows, unless g leaves it in the wrong direction."""
        ops = self.ops

        def departure() -> Scalar:
            near = self.g(_FIRST)
            return ops.where(near == 0, self.g(1.0), near)

        if self.direction:
            rows = rows & (self.direction * ops.when(rows, departure, ZERO) >= 0)
        return Window(*window[:4], *self._count(window, rows, 0.0))

    def run(self, rows: Mask, first: Scalar, from_zero: Mask = False) -> Window:
        """`first` is g(0). If that is zero, it counts in the rows `from_zero`."""
        ops, trusted = self.ops, self.bounded and not self.partly
        widest = 2 * _WIDEST if trusted else _WIDEST

        def look(window: Window, active: Mask) -> Window:
            start, a, width, looks, *_ = window
            end = ops.minimum(start + width, 1.0)
            middle, b = self.g(start + PROBE * (end - start)), self.g(end)
            bend = abs(middle - (a + PROBE * (b - a)))
            room = ops.maximum(0.4 * abs(b - a), ops.minimum(abs(a), abs(b)))
            rising, falling = (a < 0) & (b >= 0), (a > 0) & (b <= 0)
            doubtful = (bend > 0.25 * room) & ops.invert((rising | falling) & (width <= _NARROW))
            if self.bounded:
                doubtful = doubtful | self.bounded(start, end)
            least = ops.where(looks < _MOST_LOOKS, self.resolution, _NARROW)
            resolved = ops.invert(doubtful) | (width <= least)
            wanted = {1: rising, -1: falling, 0: rising | falling}[self.direction]
            crossed = active & resolved & wanted
            bracket = _Bracket(start, end, a, b, 0.0)
            root = ops.when(crossed, lambda: self._refine(bracket, crossed), NO_ROOT)
            counts = crossed & (root > self.earliest) & (root <= self.limit)
            zeros = self._count(window, counts, root)
            growth = ops.where(bend > room / 64, ops.where(bend > room / 16, 1.0, 1.5), 3.0)
            onward = Window(end, b, ops.clip(growth * width, least, widest), looks + 1, *zeros)
            narrower = window._replace(width=ops.maximum(0.5 * width, least), looks=looks + 1)
            return ops.select(active, ops.select(resolved, onward, narrower), window)

        def unfinished(window: Window) -> Mask:
            return rows & (window.start < self.limit) & (bool(self.found) | (window.root > 1))

        window = Window(0.0, first, widest if trusted else _FIRST)
        if from_zero is not False:
            window = self._leave_zero(window, from_zero & (first == 0))
        return ops.while_loop(unfinished, look, window)

    def _refine(self, bracket: _Bracket, rows: Mask) -> Scalar:
        """False position with the Illinois rule, and bisection if one end keeps moving."""
        ops = self.ops

        def narrow(bracket: _Bracket, active: Mask) -> _Bracket:
            before, after, a, b, moved = bracket
            share = ops.where(abs(moved) < 3, abs(a) / (abs(a) + abs(b)), 0.5)
            share = ops.where(share < 1, share, 0.5)
            margin = 0.25 * self.resolution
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
                rows
                & (bracket.after - bracket.before > self.resolution)
                & (bracket.value_after != 0)
            )

        return ops.while_loop(wide, narrow, bracket).after
