"""Finding the events in a step, and where the first that ends or resets a row cuts it short."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce
from operator import or_

from optcontrol.backends.operations import Mask, Scalar, Sink, Vector
from optcontrol.integrate.events.event import EventFunction
from optcontrol.integrate.events.resets import Outcome, Resets
from optcontrol.integrate.state import EVENT, ZENO, EventKind, Progress
from optcontrol.linalg.zeros import NO_ROOT, Scan, Window
from optcontrol.nonsmooth.functions import GraphFunction, may_hide_zeros, may_vanish
from optcontrol.steppers.field import Field
from optcontrol.steppers.path import Path
from optcontrol.systems.dynamics import SignalTerms

_TOGETHER = 1e-12  # of a step: events that are this close happen at once
_CROWDED = 8.0  # zeros in one step
_LONGEST_CASCADE = 1000.0  # rounds of resets that set off others
_Cascade = tuple[Scalar, Vector, Outcome]


class EventSearch:
    def __init__(
        self,
        f: Field,
        functions: Sequence[EventFunction],
        kinds: Sequence[EventKind],
        resets: Resets,
        sink: Sink,
        t0: Scalar,
    ) -> None:
        self._f, self._functions, self._resets = f, functions, resets
        self._sink, self._t0 = sink, t0
        self._kinds = {k: kind for k, kind in enumerate(kinds) if not kind.timed}
        if math.prod(kind.terminal or 1 for kind in kinds) > 2**52:
            raise ValueError("The product of the events' terminal counts must be below 2⁵².")

    def __bool__(self) -> bool:
        return bool(self._kinds)

    def _value(self, k: int, t: Scalar, y: Vector, terms: SignalTerms) -> Scalar:
        """For a reset with a direction, zero is on the side from which it comes."""
        value, kind = self._f.ops.measure(self._functions[k](t, y, terms)), self._kinds[k]
        return value - kind.direction * 1e-300 if kind.resets else value

    def __call__(self, path: Path, progress: Progress, last_terms: SignalTerms) -> Outcome:
        """Signs at the start are taken with the last step's signals, so none changes unseen."""
        ops, terms = self._f.ops, self._f.context.terms
        firsts = {k: self._value(k, path.t, path.y, last_terms) for k in self._kinds}
        graphs = {k: g for k in firsts if isinstance(g := self._functions[k], GraphFunction)}
        rows = dict.fromkeys(firsts, path.rows)
        for k, g in graphs.items():
            jumped = bool(terms) and firsts[k] * self._value(k, path.t, path.y, terms) <= 0
            rows[k] = path.rows & (g.holds(may_vanish, path.hull, terms) | jumped)

        def search() -> Outcome:
            return self._search(path.with_polynomial(), progress, firsts, rows)

        clear = self._resets.outcome(path.t_new, path.y_new, progress.occurrences)
        return ops.when(reduce(or_, rows.values()), search, clear)

    def _search(
        self, path: Path, progress: Progress, firsts: dict[int, Scalar], rows: dict[int, Mask]
    ) -> Outcome:
        ops, kinds, terms = self._f.ops, self._kinds, self._f.context.terms
        setting_off = path.t == self._t0
        rounding = 1e-12 + 16 * 2.0**-52 * abs(self._t0) / (abs(path.h) + 1e-300)

        def value(k: int, share: Scalar) -> Scalar:
            return self._value(k, *path.point(share), terms)

        def scan(k: int, wanted: Scalar = 1.0, limit: Scalar | None = None) -> Window:
            """To the zero that is `wanted`, or recording each up to a `limit`."""
            kind, g = kinds[k], self._functions[k]
            counts_start = kind.at_start or (kind.resets and kind.direction)
            search = Scan(
                ops,
                partial(value, k),
                kind.direction,
                -1.0 if counts_start else ops.where(setting_off, rounding, -1.0),
                1.0 if limit is None else limit,
                None if limit is None else partial(record, k),
                wanted,
                partial(may_hide, g) if isinstance(g, GraphFunction) else None,
                path.resolution(),
            )
            return search.run(
                rows[k], firsts[k], kind.at_start and setting_off & (progress.steps == 0)
            )

        def may_hide(g: GraphFunction, start: Scalar, end: Scalar) -> Mask:
            return g.holds(may_hide_zeros, path.window(start, end), terms, ops.zeros_like(path.y))

        def record(k: int, rows: Mask, share: Scalar) -> None:
            def write() -> tuple[()]:
                t, y = path.point(ops.where(rows, share, 0.0))
                self._sink.write(rows, [float(k), t], [y])
                return ()

            ops.when(rows, write, ())

        places = self._places()
        left = {k: self._left(k, progress.occurrences / place) for k, place in places.items()}
        stoppers = {k: kind for k, kind in kinds.items() if kind.terminal or kind.resets}
        roots = {
            k: scan(k, wanted=1.0 if x.resets else left.get(k, 1.0)).root
            for k, x in stoppers.items()
        }
        stop = reduce(ops.minimum, roots.values(), NO_ROOT)
        together = _TOGETHER + 2 * path.resolution()
        happens = {k: (root <= 1) & (root <= stop + together) for k, root in roots.items()}
        for k, root in roots.items():
            stop = ops.where(happens[k], ops.maximum(stop, root), stop)
        occurrences = progress.occurrences
        crowded: Mask = False
        for k, kind in kinds.items():
            if kind.terminal == 1 or kind.resets:
                record(k, happens[k], roots[k])
                count = ops.where(happens[k], 1.0, 0.0)
            else:
                limit = ops.minimum(stop + together, 1.0)
                count = scan(k, limit=limit).zeros
                crowded |= isinstance(self._functions[k], GraphFunction) and count > _CROWDED
            if k in places:
                occurrences = occurrences + places[k] * count
        last = {
            k: happens[k] & (left.get(k, 1.0) == 1) if x.resets else happens[k]
            for k, x in stoppers.items()
            if x.terminal
        }
        ended = reduce(or_, last.values(), False)

        def cut() -> Outcome:
            share = ops.minimum(stop, 1.0)
            t, reached = path.point(share)
            end = whole._replace(t=t, reached=reached, y=reached, share=share)
            end = end._replace(ended=ops.where(ended, EVENT, 0.0))
            for k in (k for k, kind in stoppers.items() if kind.resets):
                reset = partial(self._resets.at_zero, k, path, partial(value, k), share)
                end = ops.when(happens[k], partial(reset, happens[k], end), end)
            return self._after_jump(end.reset > 0, reached, end) if self._resets else end

        whole = self._resets.outcome(path.t_new, path.y_new, occurrences)
        whole = whole._replace(crowded=ops.where(crowded, 1.0, 0.0))
        return ops.when(stop <= 1, cut, whole)

    def at_given_times(self, due: dict[int, Mask], progress: Progress) -> Outcome:
        """What the events with these indices do, in the rows in which each is due."""
        ops, t, y = self._f.ops, progress.t, progress.y
        end = self._resets.outcome(t, y, progress.occurrences)
        for k, rows in due.items():
            end = ops.when(rows, partial(self._happen, k, rows, end), end)
        return self._after_jump(end.reset > 0, y, end)

    def _happen(self, k: int, rows: Mask, end: Outcome) -> Outcome:
        """At once, in a row that stands at the time of the event."""
        ops, kind = self._f.ops, self._kinds.get(k)
        self._sink.write(rows, [float(k), end.t], [end.y])
        if kind and kind.terminal:
            place = self._places().get(k, 0.0)
            last = self._left(k, end.occurrences / place) == 1 if place else True
            end = end._replace(
                occurrences=end.occurrences + place, ended=ops.where(last, EVENT, 0.0)
            )
        return self._resets.apply(k, end)

    def _after_jump(self, rows: Mask, before: Vector, end: Outcome) -> Outcome:
        """An event with a direction happens too where resets take the state across its zero."""
        ops, terms = self._f.ops, self._f.context.terms
        directions = {k: kind.direction for k, kind in self._kinds.items() if kind.direction}

        def once(carry: _Cascade, rows: Mask) -> _Cascade:
            count, before, end = carry
            t, y = end.t, end.y
            for k, direction in directions.items():
                was, now = (direction * self._value(k, t, x, terms) > 0 for x in (before, y))
                due = rows & now & ops.invert(was) & (end.ended == 0)
                end = ops.when(due, partial(self._happen, k, due, end), end)
            endless = (count >= _LONGEST_CASCADE) & (end.ended == 0)
            end = end._replace(ended=ops.where(endless, ZENO, end.ended))
            return ops.select(rows, (count + 1, y, end), carry)

        def moved(carry: _Cascade) -> Mask:
            _, before, end = carry
            return rows & (end.ended == 0) & (ops.largest(end.y - before) > 0)

        start: _Cascade = 0.0, before, end
        return ops.while_loop(moved, once, start)[2] if directions and self._resets else end

    def _places(self) -> dict[int, float]:
        """The events with a count are the digits of one mixed-radix number."""
        places, place = {}, 1.0
        for k, kind in self._kinds.items():
            if kind.terminal > 1:
                places[k], place = place, place * kind.terminal
        return places

    def _left(self, k: int, shifted: Scalar) -> Scalar:
        """How many more times it must happen to end the row."""
        floor, count = self._f.ops.floor, self._kinds[k].terminal
        return count - (floor(shifted) - count * floor(floor(shifted) / count))
