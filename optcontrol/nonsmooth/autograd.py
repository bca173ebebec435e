"""The saltation term under torch's autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from optcontrol.backends.torch_operations import TorchOperations


class Autograd:
    """The `Tangents` in which a δ is x − x.detach()."""

    def __init__(self, ops: TorchOperations) -> None:
        self._ops = ops

    def variation(self, g: Any, at: tuple[Any, ...], marks: Any = None) -> Tensor:
        value = self._ops.precise(g(*at))
        if marks is not None:
            value = torch.where(marks > 0, value, 0.0).sum(-1, keepdim=True)
        return FirstOrder.apply(value)

    def no_delay(self, y: Any) -> float:
        return 0.0

    def speed(self, g: Any, at: tuple[Any, ...], slope: Any) -> Any:
        ops, (t, y, terms) = self._ops, at
        ahead = ops.precise(torch.zeros_like(y[..., :1])).requires_grad_()
        later = g(t + ahead, y.detach() + slope.detach() * ops.like_state(ahead), terms)
        if not getattr(later, "requires_grad", False):
            raise ValueError("An event's gradient needs a function that autograd can follow.")
        return ops.measure(torch.autograd.grad(later.sum(), ahead, materialize_grads=True)[0])

    def moved(self, y: Any, slope: Any, delay: Any) -> Any:
        return y + slope.detach() * self._ops.like_state(delay)

    def reset(self, function: Any, at: tuple[Any, ...], delay: Any) -> Tensor:
        t, y, terms = at
        return function(t + delay, y, terms)


class FirstOrder(torch.autograd.Function):
    """Zero, with the first derivative of its argument."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return torch.zeros_like(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "Only first derivatives pass a jump or a reset; leave out create_graph, which "
                "torch.func's grad and jacrev also set."
            )
        return gradient

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent
