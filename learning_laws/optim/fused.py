"""y ← M (y, g, 1) as one native loop, which reads and writes each number once.

Torch's own operations take a pass over the weights for every entry of M that is not zero.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import sympy as sp
import torch

import optcontrol as oc


def advance(matrix: np.ndarray, parameters: Sequence[Sequence[torch.Tensor]]) -> None:
    """Update each parameter's (y, g), which are contiguous CPU tensors, on torch's threads."""
    threads, step = torch.get_num_threads(), _affine_map(len(matrix))
    groups = [[x.numpy(force=True).ravel() for x in registers] for registers in parameters]

    def share(thread: int) -> None:
        parts = (
            [x[len(x) * thread // threads : len(x) * (thread + 1) // threads] for x in arrays]
            for arrays in groups
        )
        step.update(parts if threads > 1 else groups, matrix.ravel().tolist())

    with ThreadPoolExecutor(threads) as pool:
        others = pool.map(share, range(1, threads))
        share(0)
        list(others)
    # Autograd must still notice weights that changed between a forward and a backward pass.
    torch.autograd.graph.increment_version([x for *state, _ in parameters for x in state])


@cache
def _affine_map(order: int) -> oc.Function:
    """From y, g and the entries of M. q is added last, so a sum is rounded to its size once."""
    registers = sp.symbols(f"y:{order + 1}")
    rows = [sp.symbols(f"m{k}_:{order + 2}") for k in range(order)]
    sums = [
        sp.Add(
            *reversed([c * y for c, y in zip(row, (*registers, 1), strict=True)]), evaluate=False
        )
        for row in rows
    ]
    return oc.Function(sums, [*registers, *(c for row in rows for c in row)])
