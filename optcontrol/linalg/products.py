"""Products with the Jacobian of a torch function and with its transpose, by autograd."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

Function = Callable[[Tensor], Tensor]


class Linearized:
    """A function's graph at one point. With `record`, its products are differentiable too."""

    def __init__(self, function: Function, y: Tensor, record: bool = False) -> None:
        self._record = record
        with torch.inference_mode(False), torch.enable_grad():
            self._x = (
                y.clone() if record and y.requires_grad else y.detach().clone().requires_grad_()
            )
            self.value = function(self._x)

    def _pull_back(self, output: Tensor, x: Tensor, v: Tensor, **options: bool) -> Tensor | None:
        options.setdefault("create_graph", self._record and torch.is_grad_enabled())
        if not output.requires_grad:
            return None
        return torch.autograd.grad(output, x, v, True, allow_unused=True, **options)[0]

    def matrix(self) -> Tensor | None:
        """All rows of a batch at once, as they do not interact. None if autograd sees nothing."""
        size, value = self.value.shape[-1], self.value
        units = torch.eye(size, dtype=value.dtype, device=value.device)
        units = units if value.ndim == 1 else units[:, None].expand(size, *value.shape)
        rows = self._pull_back(value, self._x, units, is_grads_batched=True)
        return None if rows is None else rows.movedim(0, -2)

    def transposed_product(self, v: Tensor) -> Tensor:
        product = self._pull_back(self.value, self._x, v)
        return torch.zeros_like(v) if product is None else product

    @cached_property
    def transposition(self) -> tuple[Tensor | None, Tensor]:
        """Jᵀu as a graph in u. Its own pull-back is the product with J."""
        with torch.inference_mode(False), torch.enable_grad():
            u = torch.zeros_like(self.value, requires_grad=True)
            if self._record:  # autograd searches all of the graph that is younger than its input
                u = u + 0 * self.value.nan_to_num(0)
            return self._pull_back(self.value, self._x, u, create_graph=True), u

    def product(self, v: Tensor) -> Tensor:
        transposed, u = self.transposition
        product = None if transposed is None else self._pull_back(transposed, u, v)
        return torch.zeros_like(v) if product is None else product
