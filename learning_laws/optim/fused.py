"""A step with one gradient as a formula, run in a native loop that touches each number once.

Torch's own operations take a pass over the weights for every product in the formula.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple, TypeVar

import numpy as np
import sympy as sp
import torch

import optcontrol as oc

Registers = Sequence[torch.Tensor]
"""One parameter's tensors, all of its shape: q, q̇, …, q⁽ⁿ⁻¹⁾ and the gradient g."""

Arrays = Sequence[Sequence[np.ndarray]]
"""The registers of several parameters, flat, in the tensors' own memory."""

Result = TypeVar("Result")

_LEAST_SHARE = 2**17  # weights for a thread; fewer would not repay starting it


class Pull(NamedTuple):
    """V_q = gain · g + decay · q, where g is the gradient of the model's loss."""

    gain: float
    decay: float


class Formula(NamedTuple):
    """The next state, in the `registers` and the `numbers`: a `Pull`, then the entries of M."""

    state: list[sp.Expr]
    slope: sp.Expr
    registers: Sequence[sp.Symbol]
    numbers: Sequence[sp.Symbol]


def step_formula(order: int, remainder: Callable[..., sp.Expr] | None = None) -> Formula:
    """y ← M (y, V_q, 1), or M (y, V_q, 1, remainder(*y, V_q)).

    q is added last, so that a sum is rounded to its size once.
    """
    *state, gradient = registers = sp.symbols(f"y:{order + 1}", real=True)
    gain, decay = sp.symbols("gain decay", real=True)
    slope = gain * gradient + decay * state[0]
    inputs = [*state, slope, 1, *([remainder(*state, slope)] if remainder else [])]
    rows = [sp.symbols(f"m{k}_:{len(inputs)}", real=True) for k in range(order)]
    sums = [
        sp.Add(*reversed([c * x for c, x in zip(row, inputs, strict=True)]), evaluate=False)
        for row in rows
    ]
    return Formula(sums, slope, registers, [gain, decay, *(c for row in rows for c in row)])


@cache
def linear_step(order: int) -> oc.Function:
    formula = step_formula(order)
    return oc.Function(formula.state, [*formula.registers, *formula.numbers])


def in_memory_order(registers: Registers) -> Registers:
    """Views whose axes are ordered as the weight lies in memory, as under `channels_last`."""
    weight = registers[0]
    if weight.is_contiguous():
        return registers
    axes = sorted(range(weight.ndim), key=weight.stride, reverse=True)
    return [x.permute(axes) for x in registers]


def are_plain(registers: Registers) -> bool:
    """Whether they are ordinary runs of one length and one kind of float, in the CPU's memory."""
    dtype, shape = registers[0].dtype, registers[0].shape
    return dtype in (torch.float32, torch.float64) and all(
        type(x) in (torch.Tensor, torch.nn.Parameter)
        and x.is_cpu
        and x.dtype == dtype
        and x.shape == shape
        and x.is_contiguous()
        for x in registers
    )


class NativeLoop:
    """Runs formulas over the registers of plain parameters, on torch's threads."""

    def __init__(self, parameters: Sequence[Registers]) -> None:
        self._written = [x for *state, _ in parameters for x in state]
        groups = [[x.numpy(force=True).ravel() for x in registers] for registers in parameters]
        size = sum(len(arrays[0]) for arrays in groups)
        count = min(torch.get_num_threads(), size // _LEAST_SHARE)
        self._shares = [_share(groups, k, count) for k in range(count)] if count > 1 else [groups]

    def update(self, step: oc.Function, numbers: Sequence[float]) -> None:
        self._on_threads(lambda share: step.update(share, numbers))
        # Autograd must still notice weights that changed between a forward and a backward pass.
        torch.autograd.graph.increment_version(self._written)

    def is_below(self, limit: float, size: oc.Function, numbers: Sequence[float]) -> bool:
        """Whether the formula is, at every weight. NaN is not."""
        return all(self._on_threads(lambda share: size.largest(share, numbers) < limit))

    def _on_threads(self, work: Callable[[Arrays], Result]) -> list[Result]:
        own, *others = self._shares
        if not others:
            return [work(own)]
        with ThreadPoolExecutor(len(others)) as pool:
            results = pool.map(work, others)
            return [work(own), *results]


def _share(groups: Arrays, k: int, count: int) -> Arrays:
    return [[x[len(x) * k // count : len(x) * (k + 1) // count] for x in xs] for xs in groups]
