"""Whether a control leaps from one well of the Hamiltonian to another.

The time of such a leap moves with the state, which an expansion within each well does not show.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import numpy as np

_BISECTIONS = 30
_CELLS = 64
_ALONG = np.linspace(0, 1, 17)


def narrowed(
    side: Callable[[np.ndarray], np.ndarray], before: np.ndarray, after: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Bisect the lines between points, which are columns, towards where their side changes."""
    first = side(before)
    for _ in range(_BISECTIONS):
        middle = (before + after) / 2
        short = side(middle) == first
        before, after = np.where(short, middle, before), np.where(short, after, middle)
    return before, after


def first_leap(
    expand: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    point: Callable[[float], np.ndarray],
    controls: slice,
    timed: np.ndarray,
) -> float | None:
    """Its time, but for the `timed` ones, which the problem sets. They include the span's ends.

    `expand` takes points as columns, and gives all their coefficients in rows, and their R.
    """

    def ridge(before: np.ndarray, after: np.ndarray) -> bool:
        weights = expand(before[:, None] + np.outer(after - before, _ALONG))[1]
        return bool((np.linalg.eigvalsh(np.nan_to_num(weights))[:, 0] < 0).any())

    def side(first: np.ndarray, last: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        middle, way = (first + last)[controls] / 2, (last - first)[controls]
        return lambda t: (point(float(t))[controls] - middle) @ way > 0

    hair = 1e-9 * (timed[-1] - timed[0]) + 256 * np.spacing(abs(timed).max())
    for start, end in zip(timed[:-1] + hair, timed[1:] - hair, strict=True):
        count = int(np.ceil(_CELLS * (end - start) / (timed[-1] - timed[0])))
        points = [*map(point, np.linspace(start, end, count + 1))]
        for first, last in pairwise(points):
            if not ridge(first, last):
                continue
            before, after = (
                point(float(t)) for t in narrowed(side(first, last), first[0], last[0])
            )
            entries = expand(np.column_stack([before, after]))[0]
            alike = np.ptp(entries, axis=0).max() <= 1e-6 * abs(entries).max()  # as a full turn is
            if ridge(before, before if alike else after):
                return before[0]
    return None
