"""Sharing a native loop among torch's number of threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import torch

_LEAST_SHARE = 2**19  # numbers read and written, which repay starting a thread


def in_parallel(
    loop: Callable[..., None], count: int, work: int, arguments: Sequence[float]
) -> None:
    """Call `loop(first, last, *arguments)` on spans that cover `range(count)`.

    `work` is how many numbers the whole loop reads and writes.
    """
    shares = min(count, work // _LEAST_SHARE)
    if shares < 2 or (threads := min(shares, torch.get_num_threads())) < 2:
        loop(0, count, *arguments)
        return
    with ThreadPoolExecutor(threads) as pool:
        for first, last in pairwise(count * k // threads for k in range(threads + 1)):
            pool.submit(loop, first, last, *arguments)
