"""Finding the events in a step, and where the first that ends or resets a row cuts it short."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce
from operator import or_

from optcontrol.backends.operations import Mask, Scalar, Sink, Vector
from optcontrol.integrate.events.event import EventFunction
from optcontrol.integrate.events.resets import Outcome, Resets
from optcontrol.integrate.state import EventKind, Progress
from optcontrol.linalg.zeros import NO_ROOT, Scan, Window
from optcontrol.nonsmooth.functions import GraphFunction, may_hide_zeros, may_vanish
from optcontrol.steppers.field import Field
from optcontrol.steppers.path import Path
from optcontrol.systems.dynamics import SignalTerms

_TOGETHER = 1e-12  # of a step: events that are this close happen at once
_CROWDED = 8.0  # zeros in one step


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
        self._f, self._functions, self._resets, self._sink, self._t0 = (
            f,
            functions,
            resets,
            sink,
            t0,
        )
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

        clear = Outcome(path.t_new, path.y_new, path.y_new, progress.occurrences)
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
        happens = {k: (root <= 1) & (root <= stop + _TOGETHER) for k, root in roots.items()}
        for k, root in roots.items():
            stop = ops.where(happens[k], ops.maximum(stop, root), stop)
        occurrences = progress.occurrences
        crowded: Mask = False
        for k, kind in kinds.items():
            if kind.terminal == 1 or kind.resets:
                record(k, happens[k], roots[k])
                count = ops.where(happens[k], 1.0, 0.0)
            else:
                limit = ops.minimum(stop + _TOGETHER, 1.0)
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
            end = end._replace(ended=ops.where(ended, 1.0, 0.0))
            for k in (k for k, kind in stoppers.items() if kind.resets):
                reset = partial(self._resets.at_zero, k, path, partial(value, k), share)
                end = ops.when(happens[k], partial(reset, happens[k], end), end)
            return end

        whole = Outcome(path.t_new, path.y_new, path.y_new, occurrences)
        whole = whole._replace(crowded=ops.where(crowded, 1.0, 0.0))
        return ops.when(stop <= 1, cut, whole)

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
