"""The times at which an opaque function jumps, from its values alone: a number, or several."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

_CELLS = 409  # a prime, so that the samples do not keep step with a stream
_MOST_SPLITS = 50_000
NOISE = 2e-5  # of the largest value, which allows for data in float32


def jump_times(
    function: Callable[[np.ndarray], np.ndarray], start: float, end: float, known: ArrayLike = ()
) -> np.ndarray:
    """Halve each cell of five samples until it looks smooth, or has closed in on a jump.

    A smooth function's third differences fall far below its second. At a jump they never do. The
    cells keep clear of the `known` times. The function takes times (k,), and gives (k,) or (k, n).
    """

    def sampled(times: np.ndarray) -> np.ndarray:
        values = function(times.ravel())
        return np.concatenate([times[None], values.T.reshape(-1, *times.shape)])

    size = max(abs(start), abs(end))
    known = np.clip(np.append(known, [start, end]), start, end)
    edges = np.union1d(np.linspace(start, end, _CELLS + 1), known)
    clear = 1e-12 * size * np.isin(edges, known)
    left, right = (edges + clear)[:-1], (edges - clear)[1:]
    cells = sampled(np.linspace(left, right, 5, axis=-1)[left < right])
    splits, width, largest = 0, (end - start) / _CELLS, np.zeros((len(cells) - 1, 1))
    while True:
        sizes = np.nan_to_num(abs(cells[1:]), posinf=0).max((1, 2))
        largest = np.maximum(largest, sizes[:, None])
        with np.errstate(invalid="ignore"):
            second, third = (abs(np.diff(cells[1:], n)).max(-1) for n in (2, 3))
        cells = cells[:, (third > second / 3 + NOISE * largest).any(0)]
        if width <= 8 * np.spacing(size) or not cells.size:
            return np.unique(cells[0, :, 2].round(13 - math.floor(math.log10(size))))
        splits, width = splits + cells.shape[1], width / 2
        if splits > _MOST_SPLITS:
            raise ValueError(
                "The loss jumps too often in time to be scanned. Name the times in breakpoints=. "
                "If it draws random numbers, as dropout does, it has no minimiser."
            )
        finer = np.empty((*cells.shape[:2], 9))
        finer[..., ::2] = cells
        finer[..., 1::2] = sampled((cells[0, :, :-1] + cells[0, :, 1:]) / 2)
        cells = np.concatenate([finer[..., :5], finer[..., 4:]], axis=1)
