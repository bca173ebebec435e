"""The segments of a span between its breakpoints, as the loop goes through them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from optcontrol.backends.operations import Operations, Scalar, Table
from optcontrol.integrate.state import LoopSettings, Plan, Progress
from optcontrol.integrate.stepsize.controller import TIME_ROUNDING
from optcontrol.steppers.field import Context
from optcontrol.systems.dynamics import SignalTerms


class Segment(NamedTuple):
    low: Scalar
    high: Scalar
    end: Scalar
    terms: SignalTerms = ()
    due: Sequence[Scalar] = ()
    """For each event at given times, the time of entry if that is one of them."""


class Timeline:
    def __init__(self, ops: Operations, plan: Plan, settings: LoopSettings, table: Table) -> None:
        t0, t1 = self._t0, _ = settings.t0, settings.t1
        self._ops, self._table = ops, table if plan.has_segments else None
        self.direction = ops.where(t1 < t0, -1.0, 1.0)
        self.span = Segment(ops.minimum(t0, t1), ops.maximum(t0, t1), t1)
        self.timed = [k for k, kind in enumerate(plan.events) if kind.timed]
        self.open = plan.has_segments
        """Whether the field is kept a hair inside a segment: from a jump, or a 0/0, at its end."""

    def __getitem__(self, index: Scalar) -> Segment:
        if self._table is None:
            return self.span
        ops, (low, high, *rest) = self._ops, self._table.read(index)
        low, high = ops.maximum(low, self.span.low), ops.minimum(high, self.span.high)
        end, count = ops.where(self.direction > 0, high, low), len(rest) - len(self.timed)
        return Segment(low, high, end, rest[:count], rest[count:])

    def enter(self, context: Context, segment: Segment, h: Scalar) -> None:
        """Prepare the field for a step of length h."""
        if self.open:
            hair = 1e-13 * abs(h) + 1e-100 * (self.span.high - self.span.low)
            context.earliest = segment.low + (TIME_ROUNDING * abs(segment.low) + hair)
            context.latest = segment.high - (TIME_ROUNDING * abs(segment.high) + hair)
            context.terms = segment.terms

    def last_terms(self, progress: Progress) -> SignalTerms:
        """The pieces of the signals in the step that ended here."""
        index, t = progress.segment, progress.t
        if not (segment := self[index]).terms:
            return ()
        entering = ((t == segment.low) | (t == segment.high)) & (t != segment.end)
        return self[
            self._ops.where(entering & (t != self._t0), index - self.direction, index)
        ].terms
