"""Whether a control jumps from one local minimum of the Hamiltonian to another.

The time of such a jump moves with the state, which an expansion about each minimum does not show.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from optcontrol.control.lqr.surfaces import bisected

_CELLS = 64
_ALONG = np.linspace(0, 1, 17)


def first_control_jump(
    expand: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    point: Callable[[float], np.ndarray],
    controls: slice,
    timed: np.ndarray,
) -> float | None:
    """Its time, but for the `timed` ones, which the problem sets. They include the span's ends.

    `expand` takes points as columns, and gives all their coefficients in rows, and their R.
    """

    def is_concave_between(before: np.ndarray, after: np.ndarray) -> bool:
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
            if not is_concave_between(first, last):
                continue
            before, after = (
                point(float(t)) for t in bisected(side(first, last), first[0], last[0])
            )
            entries = expand(np.column_stack([before, after]))[0]
            alike = np.ptp(entries, axis=0).max() <= 1e-6 * abs(entries).max()  # as a full turn is
            if is_concave_between(before, before if alike else after):
                return before[0]
    return None
