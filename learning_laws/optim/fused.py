"""y ← M (y, g, 1) as one native loop, which reads and writes each number once.

Torch's own operations take a pass over the weights for every entry of M that is not zero.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import torch

# Weights whose new values wait in the first-level cache until the old ones have all been read.
_CHUNK = 128


def advance(matrix: np.ndarray, parameters: Sequence[Sequence[torch.Tensor]]) -> None:
    """Update each parameter's (y, g), which are contiguous CPU tensors, on torch's threads."""
    threads = torch.get_num_threads()
    rows = {
        dtype: tuple(map(tuple, matrix.astype(precision)))
        for dtype, precision in ((torch.float32, np.float32), (torch.float64, np.float64))
    }
    jobs = [
        (rows[registers[0].dtype], tuple(x.numpy(force=True).ravel() for x in registers))
        for registers in parameters
    ]

    def share(thread: int) -> None:
        for coefficients, arrays in jobs:
            start, stop = (len(arrays[0]) * k // threads for k in (thread, thread + 1))
            _loop(coefficients, tuple(x[start:stop] for x in arrays))

    with ThreadPoolExecutor(threads) as pool:
        others = pool.map(share, range(1, threads))
        share(0)
        list(others)
    # Autograd must still notice weights that changed between a forward and a backward pass.
    torch.autograd.graph.increment_version([x for *state, _ in parameters for x in state])


@numba.njit(nogil=True, fastmath={"contract"})
def _loop(rows: tuple[tuple[float, ...], ...], registers: tuple[np.ndarray, ...]) -> None:
    """Tuples have lengths known to the compiler, and with unsigned indices the loops vectorise."""
    size = len(registers[0])
    new = np.empty((len(rows), _CHUNK), registers[0].dtype)
    for first in range(0, size, _CHUNK):
        start, count = np.uint64(first), np.uint64(min(_CHUNK, size - first))
        for k in range(len(rows)):
            row = rows[k]
            for i in range(count):
                # q comes last, so that the sum is rounded to its size only once.
                total = row[-1]
                for j in range(len(registers) - 1, -1, -1):
                    total += row[j] * registers[j][start + i]
                new[k, i] = total
        for k in range(len(rows)):
            target = registers[k]
            for i in range(count):
                target[start + i] = new[k, i]
