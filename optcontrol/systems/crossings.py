"""The times at which a function passes from one level to another, for many rows at once.

A table of times has a sorted row for each row of parameters, padded with ∞.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

Level = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Takes the indices of some rows (k,), and times (k, m) in them."""

BLOCK = 2**18
"""How many samples are taken at once, unless a single row needs more."""


class CrowdedError(ValueError):
    """A span holds more crossings than are looked for."""


def check_count(count: float, most: int) -> None:
    if not count <= most:
        raise CrowdedError(
            f"The field jumps more than {most:,} times in this span. Solve it in parts."
        )


def merged(*tables: np.ndarray) -> np.ndarray:
    """Each row's times, sorted and distinct. A table of one row counts for all, and NaN as ∞."""
    rows = max(map(len, tables))
    table = np.hstack([x if len(x) == rows else x.repeat(rows, 0) for x in tables])
    table[np.isnan(table)] = np.inf
    table.sort()
    table[:, 1:][table[:, 1:] == table[:, :-1]] = np.inf
    table.sort()
    return table[:, : np.count_nonzero((table < np.inf).any(0))]


def tabulated(rows: np.ndarray, times: np.ndarray, count: int) -> np.ndarray:
    """A table of `count` rows, from a list of times and the row of each."""
    order = np.lexsort((times, rows))
    rows, times = rows[order], times[order]
    places = np.arange(len(rows)) - np.searchsorted(rows, rows)
    table = np.full((count, places.max(initial=-1) + 1), np.inf)
    table[rows, places] = times
    return table


@lru_cache(maxsize=4)
def _uneven(count: int) -> np.ndarray:
    """Fractions of the span with no period that an oscillation could share."""
    return (np.arange(count) + np.random.default_rng(0).random(count)) / count


@dataclass(frozen=True)
class Search:
    """Samples finely enough to see a function turn; between turns it crosses a level once."""

    level: Level
    slope: Level
    """The sign of the function's slope."""
    low: np.ndarray
    high: np.ndarray
    """The ends of each row's span, as columns."""
    most: int
    touches: bool
    """Whether coming to level 0 and going back counts, which rounding spreads over many floats."""

    def __call__(self, known: np.ndarray, samples: int) -> tuple[np.ndarray, np.ndarray]:
        """The tables of crossings and of turns. The function may jump at the `known` times."""
        count, pending, found = len(known), [(np.arange(len(known)), samples)], []
        while pending:
            rows, samples = pending.pop()
            if len(rows) > 1 and len(rows) * (samples + 2 * known.shape[1]) > BLOCK:
                pending += [(half, samples) for half in np.array_split(rows, 2)]
                continue
            grid = self._grid(rows, known[rows], samples)
            slopes = self.slope(rows, grid)
            turning = np.count_nonzero(slopes[:, 1:] != slopes[:, :-1], axis=1).max()
            check_count(turning, self.most)
            if 16 * turning > samples + 32 * known.shape[1]:
                pending.append((rows, 4 * samples))
                continue
            turned, turns = self._changes(self.slope, rows, grid, slopes)
            at_turns = tabulated(turned, turns, len(rows)).clip(self.low[rows], self.high[rows])
            grid = np.sort(np.hstack([grid, at_turns]))
            crossed, times = self._changes(self.level, rows, grid, self._levels(rows, grid))
            found.append((rows[crossed], times, rows[turned], turns))
        crossed, times, turned, turns = map(np.concatenate, zip(*found, strict=True))
        return tabulated(crossed, times, count), tabulated(turned, turns, count)

    def _grid(self, rows: np.ndarray, known: np.ndarray, samples: int) -> np.ndarray:
        low, high, known = self.low[rows], self.high[rows], np.minimum(known, self.high[rows])
        uneven = _uneven(samples) if samples <= BLOCK else _uneven.__wrapped__(samples)
        inner = low + (high - low) * uneven
        hair = 1e-14 * abs(known) + 1e-300
        grid = np.hstack([low, np.zeros_like(low), high, inner, known - hair, known + hair])
        return np.sort(grid.clip(low, high))

    def _levels(self, rows: np.ndarray, grid: np.ndarray) -> np.ndarray:
        levels = self.level(rows, grid)
        if self.touches:
            return levels
        places = np.where((levels != 0) | (grid == self.high[rows]), np.arange(grid.shape[1]), 0)
        return np.take_along_axis(levels, np.maximum.accumulate(places, axis=1), 1)

    def _changes(
        self, level: Level, rows: np.ndarray, grid: np.ndarray, levels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Divide every cell whose ends differ, down to neighbouring floats.

        The result is a list of times, after the place in `rows` of each.
        """
        owners, owned, found = np.arange(len(rows)), [], []
        while True:
            cell, k = np.nonzero(levels[:, 1:] != levels[:, :-1])
            owners, left, right = owners[cell], grid[cell, k], grid[cell, k + 1]
            check_count(np.bincount(owners).max(initial=0) / 2, self.most)
            done = np.nextafter(left, np.inf) >= right
            if not self.touches:  # the zero is at 0, and not where t^p stops underflowing
                done |= (left == 0) & (levels[cell, k] == 0)
            owned.append(owners[done])
            found.append(np.where(left == 0, 0.0, right)[done])
            if done.all():
                break
            before, after = (levels[cell, k + side][~done, None] for side in (0, 1))
            owners, grid = owners[~done], _divided(left[~done], right[~done])
            inner = level(rows[owners], grid[:, 1:-1])
            if inner.shape[1] > 1:  # rounding makes a level flicker, and that is one change
                sense = np.sign(after - before)
                inner = np.clip(sense * inner, sense * before, sense * after)
                inner = sense * np.maximum.accumulate(inner, axis=1)
            levels = np.hstack([before, inner, after])
        owners, times = np.concatenate(owned), np.concatenate(found)
        order = np.lexsort((times, owners))
        owners, times = owners[order], times[order]
        apart = np.diff(times, prepend=-np.inf) > 2 * np.spacing(abs(times)) + 1e-299
        distinct = apart | (np.diff(owners, prepend=-1) > 0)
        return owners[distinct], times[distinct]


def _divided(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Cut cells, each on one side of 0, into parts that hold equally many floats.

    A call of numpy costs as much as a thousand numbers, so a few cells get many parts.
    """
    parts = min(max(1024 // len(left), 2), 128)
    first, last = (abs(end).view(np.int64)[:, None] for end in (left, right))
    ranks = first + ((last - first) * (np.arange(parts + 1) / parts)).astype(np.int64)
    ranks[:, -1:] = last
    return np.where(left < 0, -1.0, 1.0)[:, None] * ranks.view(np.float64)
