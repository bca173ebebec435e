"""One optcontrol step of ẏ = f(y), for a tuple state of which f has the linear part L."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

import optcontrol as oc
from learning_laws.hamiltonian.model.parts import Parts

Block = float | Tensor | oc.Diagonal
"""L for one part of a state: a number, a matrix for the last axis, or a diagonal."""

Linear = tuple[Block, ...]

_ONE_STAGE = ("euler", "imex_euler", "exponential_euler")


def advance(
    field: Callable[[Parts], Parts],
    linear: Linear,
    y: Parts,
    dt: float,
    method: str | oc.Stepper,
    rate: Parts | None = None,
) -> Parts:
    """The state after dt. `rate` is f(y) if that is known, which saves the first stage a call."""
    if method in _ONE_STAGE and all(isinstance(block, int | float) for block in linear):
        terms = zip(y, rate or field(y), linear, strict=True)
        return tuple(torch.add(x, f, alpha=gain(method, block, dt)) for x, f, block in terms)
    unused = [] if rate is None or oc.get_stepper(method).traits.implicit else [rate]

    def remainder(t: Tensor, stage: Parts) -> Parts:
        whole = unused.pop() if unused else field(stage)
        return tuple(map(torch.sub, whole, map(apply, linear, stage)))

    return oc.step(oc.Semilinear(linear, remainder), 0.0, y, dt, method=method, check=False)


@lru_cache(maxsize=1024)
def gain(method: str, linear: float, dt: float) -> float:
    """The Γ with which a one-stage method is y ← y + Γ f(y): its step from 0 under a unit force."""
    system = oc.Semilinear(linear, lambda t, y: 1.0)
    return float(oc.step(system, 0.0, 0.0, dt, method=method, check=False))


def apply(block: Block, y: Tensor) -> Tensor:
    """Ly."""
    if isinstance(block, Tensor):
        return y @ block.T
    return y * (block.values if isinstance(block, oc.Diagonal) else block)


def adjoint(linear: Linear, scale: float = 1.0, shift: float = 0.0) -> Linear:
    """scale Lᵀ + shift I."""

    def one(block: Block) -> Block:
        if isinstance(block, Tensor):
            identity = torch.eye(len(block), dtype=block.dtype, device=block.device)
            return scale * block.T + shift * identity
        if isinstance(block, oc.Diagonal):
            return oc.Diagonal(scale * block.values + shift)
        return scale * block + shift

    return tuple(map(one, linear))
