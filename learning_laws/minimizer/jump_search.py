"""The times at which a function jumps, from its values alone."""

import math
from collections.abc import Callable

import numpy as np

_CELLS = 509  # a prime, so that the samples do not keep step with a stream
_MOST_SPLITS = 50_000
_NOISE = 2e-5  # of the largest value, which allows for data in float32


def jump_times(function: Callable[[float], float], start: float, end: float) -> np.ndarray:
    """Halve each cell of five samples until it looks smooth, or has closed in on a jump.

    A smooth function's third differences fall far below its second. At a jump they never do.
    """
    values_at = np.vectorize(function, otypes=[float])
    size = max(abs(start), abs(end))
    resolution = 8 * np.spacing(size)
    times = np.linspace(start + resolution, end - resolution, 4 * _CELLS + 1)
    samples = np.stack([times, values_at(times)])
    noise = _NOISE * np.nan_to_num(abs(samples[1]), posinf=0).max()
    cells = samples[:, 4 * np.arange(_CELLS)[:, None] + np.arange(5)]
    splits, width = 0, (end - start) / _CELLS
    while True:
        with np.errstate(invalid="ignore"):
            second, third = (abs(np.diff(cells[1], n)).max(1) for n in (2, 3))
        cells = cells[:, third > second / 3 + noise]
        if width <= resolution or not cells.size:
            return np.unique(cells[0, :, 2].round(13 - math.floor(math.log10(size))))
        splits, width = splits + cells.shape[1], width / 2
        if splits > _MOST_SPLITS:
            raise ValueError(
                "The loss jumps too often in time to be scanned. Name the times in breakpoints=. "
                "If it draws random numbers, as dropout does, it has no minimiser."
            )
        finer = np.empty((*cells.shape[:2], 9))
        finer[..., ::2] = cells
        finer[0, :, 1::2] = (cells[0, :, :-1] + cells[0, :, 1:]) / 2
        finer[1, :, 1::2] = values_at(finer[0, :, 1::2])
        cells = np.concatenate([finer[..., :5], finer[..., 4:]], axis=1)
