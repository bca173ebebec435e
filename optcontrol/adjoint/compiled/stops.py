"""Where the way back stops on a tape: at impulses, at jumps, and where the steps change length.

Everything here is for all rows at once, on records that are sorted by row.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from optcontrol._core.types import Floats
from optcontrol.adjoint.compiled.equations import Terms
from optcontrol.integrate.posing.schedule import Segments
from optcontrol.integrate.tape import COLUMN, START, STEP

END = -1e-200
"""The τ at which every row ends. It lies past 0, so that the stops there are entered."""
_ROUNDING, _FINEST = 2.0**-52, 1e-12


class Impulses(NamedTuple):
    """The derivatives of a loss by some states of the solution."""

    rows: np.ndarray
    t: np.ndarray
    places: np.ndarray
    """On the tape. With NaN, the state is that at the time t, before any jump there."""
    vectors: np.ndarray
    states: np.ndarray

    def chosen(self, index: np.ndarray) -> Impulses:
        return Impulses(*(x[index] for x in self))


def _by_row(rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Keys that sort by row and then by value, as numpy's complex numbers do."""
    keys = np.empty(len(rows), complex)
    keys.real, keys.imag = rows, values
    return keys


class Span:
    """Consecutive records, with a time τ that is 0 at the first of each row."""

    def __init__(self, records: np.ndarray, directions: np.ndarray, offset: int) -> None:
        """`directions` are those of time in all the problem's rows."""
        self.records, self._signs, self.offset = records, directions, offset
        self.rows = rows = records[:, COLUMN.row].astype(int)
        self.firsts, self.directions = rows.searchsorted(rows), directions[rows]
        self.lasts = np.concatenate([rows[1:] != rows[:-1], [True]]).nonzero()[0]
        self.is_step = records[:, COLUMN.kind] == STEP
        t, end, self.h = records[:, COLUMN.t], records[:, COLUMN.end], abs(records[:, COLUMN.h])
        self._origins, self._before, lengths = t[self.firsts], np.zeros(len(t)), abs(end - t)
        if (still := self.is_step & (end == t)).any():  # they may be too short to move the time
            unseen = np.where(still & (self.h <= 8 * _ROUNDING * abs(t)), self.h, 0.0)
            before = unseen.cumsum() - unseen
            self._before, lengths = before - before[self.firsts], lengths + unseen
        knots = self.directions * (t - self._origins) + self._before
        # A reset may put the time back by a rounding error.
        self.knots = np.maximum.accumulate(_by_row(rows, knots)).imag
        self.ends = np.concatenate([self.knots[1:], [0.0]])
        self.ends[self.lasts] = np.maximum(knots + lengths, self.knots)[self.lasts]

    def anchors(self, impulses: Impulses) -> np.ndarray:
        """For each impulse, the record that it lies in or just after, or −1 if it is earlier."""
        records, rows, (own_rows, t, places, *_) = self.records, self.rows, impulses
        kinds = records[:, COLUMN.kind]
        times = np.where(kinds == START, -np.inf, self.directions * records[:, COLUMN.t])
        steps = (kinds <= STEP).nonzero()[0]
        wanted = _by_row(own_rows, self._signs[own_rows] * t)
        found = np.concatenate([[-1], steps])[_by_row(rows, times)[steps].searchsorted(wanted)]
        if (placed := places == places).any():
            keys = _by_row(rows, records[:, COLUMN.place])
            found = np.where(
                placed, keys.searchsorted(_by_row(own_rows, places), "right") - 1, found
            )
        return np.where(rows[found] == own_rows, found, -1)

    def peaks(self, rows: np.ndarray, columns: slice) -> np.ndarray:
        """The largest magnitudes in these columns, for these of its rows."""
        peaks = np.maximum.reduceat(abs(self.records[:, columns]), self.firsts[self.lasts])
        return peaks[self.rows[self.lasts].searchsorted(rows)]

    def resolved(self, first_state: int, size: int, rtol: float) -> Iterator[Span]:
        """In parts, so that the rounding of τ never blurs a fast transient that comes late."""
        span = self
        while len(blurred := (span.knots > _FINEST / _ROUNDING * span.h).nonzero()[0]):
            blurred = blurred[span.is_step[blurred]]
            y, change = (
                abs(span.records[blurred, k : k + size]) for k in (first_state, first_state + size)
            )
            blur = (_ROUNDING * span.knots / span.h)[blurred, None] * change
            if not len(blurred := blurred[(blur > 0.01 * rtol * (y + change)).any(1)]):
                break
            head, span = (span._part(*ends) for ends in pairwise([0, blurred[0], len(span.h)]))
            yield head
        yield span

    def _part(self, first: int, last: int) -> Span:
        return Span(self.records[first:last], self._signs, self.offset + first)

    def distances(self, anchors: np.ndarray, t: np.ndarray) -> np.ndarray:
        """The τ of these times. One past its record stands for that record's end."""
        tau = self.directions[anchors] * (t - self._origins[anchors]) + self._before[anchors]
        return np.minimum(np.maximum(tau, self.knots[anchors]), self.ends[anchors])

    def breaks(self, modes: slice) -> np.ndarray:
        """The records after which the field is another, or the steps are of another order.

        The backward steps are free between those, so they cannot pass over a narrow feature.
        """
        records, pace = self.records, np.frexp(self.h)[1] >> 1
        segments = records[:, COLUMN.segment]
        changes = (pace[1:] != pace[:-1]) | (segments[1:] != segments[:-1])
        if modes.stop > modes.start:
            changes |= (records[1:, modes] != records[:-1, modes]).any(1)
        return (changes & self.is_step[1:] & self.is_step[:-1] & (self.knots[1:] > 0)).nonzero()[0]


class _Backward(Segments):
    """Each row begins in its last segment, even if that has no length."""

    def entered(self, t: Floats, backward: bool | np.ndarray) -> Floats:
        index = (self.table[..., 0] > -np.inf).sum(1) - 1.0
        return index.item() if isinstance(t, float) else index


class Schedule(NamedTuple):
    rows: np.ndarray
    """Those that have an impulse."""
    starts: np.ndarray
    segments: Segments
    data: np.ndarray


def schedule(
    span: Span, modes: slice, at: np.ndarray, tau: np.ndarray, vectors: np.ndarray, data: np.ndarray
) -> Schedule:
    """Each row's segments, from its last impulse down. The tape is appended to the system's `data`.

    Args:
        at, tau, vectors: For each impulse, its record, its τ and what it adds to λ.
    """
    records, size = span.records, vectors.shape[1]
    width, knots = records.shape[1], len(data)
    first_record = knots + len(records)
    no_impulse = first_record + records.size
    parts = data, span.knots, records.ravel(), np.zeros(size), vectors.ravel()

    jumps, breaks = (records[:, COLUMN.kind] > STEP).nonzero()[0], span.breaks(modes)
    anchor = np.concatenate([jumps, at, breaks])
    high = np.concatenate([span.knots[jumps], tau, span.knots[breaks + 1]])
    order = np.lexsort((anchor, high, span.rows[anchor]))  # ties keep jumps before impulses
    impulse = order - len(jumps)
    pushes = (impulse >= 0) & (impulse < len(at))
    rows = span.rows[anchor[order]]
    later = np.where(pushes, rows, len(rows) + rows[-1])[::-1]
    kept = np.minimum.accumulate(later)[::-1] == rows
    kept[1:] &= (impulse[1:] < len(at)) | (high[order[1:]] != high[order[:-1]])
    order, impulse, pushes, rows = order[kept], impulse[kept], pushes[kept], rows[kept]
    anchor, high = anchor[order], high[order]

    below = np.arange(-1, len(rows) - 1)
    position, start = below + 1 - rows.searchsorted(rows), span.firsts[anchor]
    lowest = position == 0
    low = np.where(lowest, END, high[below])
    first = np.where(lowest, start, np.minimum(anchor[below], anchor))
    moves = high > np.maximum(low, 0)
    terms = Terms(
        moves * span.directions[anchor],
        moves * (anchor - first + 1),
        knots + first,
        first_record + width * first,
        first_record + width * np.where(impulse < 0, anchor, start),
        no_impulse + size * pushes * (impulse + 1),
    )
    index = lowest.cumsum() - 1
    table = np.zeros((index[-1] + 1, position.max() + 1, 3 + len(terms)))
    table[..., 0] = -np.inf
    table[index, position] = np.array(
        [low, high, *terms, np.where(impulse < len(at), high, np.nan)]
    ).T
    return Schedule(rows[lowest], table[..., 1].max(1), _Backward(table), np.concatenate(parts))
