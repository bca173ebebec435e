"""The torch back end: eager and differentiable, on any device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optcontrol._core.arrays import widest_float
from optcontrol._core.types import ArrayLike
from optcontrol.backends.eager import EagerOperations
from optcontrol.backends.numpy_operations import special
from optcontrol.backends.operations import Mask, Mass, Scalar, Tree, Vector, is_zero
from optcontrol.graph.derivatives import derivative
from optcontrol.graph.nodes import apply, inputs
from optcontrol.graph.program import Program
from optcontrol.graph.table import OPERATIONS


class _Special(torch.autograd.Function):
    """A function of `scipy.special`, computed on the host, with the slopes that its row gives."""

    @staticmethod
    def forward(ops: TorchOperations, name: str, *arguments: torch.Tensor) -> torch.Tensor:
        like = max(arguments, key=lambda x: x.ndim)
        result = special(name, *(x.cpu().double().numpy(force=True) for x in arguments))
        return torch.as_tensor(result, dtype=like.dtype, device=like.device)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.ops, ctx.name, *arguments = inputs
        ctx.save_for_backward(*arguments)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        arguments, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        result = apply(ctx.name, *inputs(len(arguments)))

        def by(k: int) -> torch.Tensor:
            (slope,) = Program(derivative([result], k))(ctx.ops, arguments)
            return (gradient * slope).sum_to_size(arguments[k].shape).to(arguments[k])

        return None, None, *(by(k) if needed else None for k, needed in enumerate(wanted))


class TorchOperations(EagerOperations):
    xp = torch

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.epsilon = torch.finfo(dtype).eps
        self.tiny = torch.finfo(dtype).tiny / self.epsilon
        self._widest = widest_float(device)
        self.has_float64 = self._widest == torch.float64

    @property
    def recording(self) -> bool:
        return torch.is_grad_enabled()

    def unrecorded(self) -> torch.no_grad:
        return torch.no_grad()

    def measure(self, x: float | Tensor) -> Scalar:
        if isinstance(x, float):
            return x
        return x.item() if x.numel() == 1 else x.detach().to(self._widest)

    def precise(self, x: ArrayLike) -> Tensor:
        return self.array(x, self._widest)

    def array(self, x: ArrayLike, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        if isinstance(x, torch.Tensor):
            return x.to(self.device, dtype)
        if isinstance(x, float):  # filled on the device, without a copy from the host
            return torch.full((), x, dtype=dtype, device=self.device)
        return torch.tensor(np.asarray(x, order="C"), dtype=dtype, device=self.device)

    def to_numpy(self, x: ArrayLike) -> np.ndarray:
        return x.numpy(force=True) if isinstance(x, torch.Tensor) else np.asarray(x)

    def apply(self, name: str, *arguments: float | Tensor) -> float | Tensor:
        tensors: list[Any] = [
            x if isinstance(x, torch.Tensor) else torch.tensor(x, dtype=torch.float64, device="cpu")
            for x in arguments
        ]
        function = self._function(name)
        if not any(isinstance(x, torch.Tensor) for x in arguments):
            return float(function(*tensors))
        if name == "sqrt":  # so that |x| x has slope 0 at the origin, and not ∞ · 0
            tensors = [self.gate(tensors[0] != 0, tensors[0])]
        if name == "exp" and tensors[0].requires_grad:  # and a steep sigmoid where it overflows
            tensors = [self.gate(tensors[0].detach().exp().isfinite(), tensors[0])]
        return function(*tensors)

    def _function(self, name: str) -> Callable[..., torch.Tensor]:
        if name in OPERATIONS and OPERATIONS[name].special:
            return partial(_Special.apply, self, name)
        function: Callable[..., torch.Tensor] = getattr(torch, "round" if name == "rint" else name)
        return function

    def gate(self, mask: Mask, x: Tensor) -> Vector:
        return self.where(mask, x, x.detach()) if x.requires_grad else x

    def _per_row(self, values: torch.Tensor) -> Scalar:
        return float(values) if values.ndim == 0 else values.to(self._widest)[:, None]

    def largest(self, y: Tensor) -> Scalar:
        return self._per_row(y.detach().abs().amax(-1))

    def least(self, y: Tensor) -> Scalar:
        return self._per_row(y.detach().amin(-1))

    def dot(self, a: Tensor, b: Tensor) -> Scalar:
        return self._per_row(torch.linalg.vecdot(a.detach(), b.detach()))

    def sparse_product(self, matrix: Mass, y: Tensor) -> Vector:
        rows, columns = (self.array(x, torch.int64) for x in matrix[:2])
        return torch.zeros_like(y).index_add(-1, rows, self.array(matrix[2]) * y[..., columns])

    def largest_each(self, *vectors: Tensor) -> list[Scalar]:
        return self._each_per_row([y.detach().abs().amax(-1) for y in vectors])

    def dot_each(self, *pairs: tuple[Tensor, Tensor]) -> list[Scalar]:
        return self._each_per_row([torch.linalg.vecdot(a.detach(), b.detach()) for a, b in pairs])

    def _each_per_row(self, values: list[Tensor]) -> list[Scalar]:
        return [*map(self._per_row, values)] if values[0].ndim else torch.stack(values).tolist()

    def when(self, mask: Mask | Tensor, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
        """One count tells whether the mask holds in no row or in all."""
        if not isinstance(mask, Tensor):
            return super().when(mask, compute, otherwise)
        if not (count := int(mask.count_nonzero())):
            return otherwise
        return compute() if count == mask.numel() else self.select(mask, compute(), otherwise)

    def combine(
        self,
        weights: Sequence[Any],
        vectors: Sequence[Tensor],
        scale: float | Tensor = 1.0,
        base: Tensor | None = None,
    ) -> Vector:
        """Take one fused kernel a term, and add the base last so that it is rounded once."""
        terms = [(w, v) for w, v in zip(weights, vectors, strict=False) if not is_zero(w)]
        if not terms or not all(isinstance(weight, float) for weight, _ in terms):
            return super().combine(weights, vectors, scale, base)
        first, total = terms.pop(max(range(len(terms)), key=lambda k: abs(terms[k][0])))
        for weight, vector in terms:
            total = torch.add(total, vector, alpha=weight / first)
        if base is None:
            return total * (first * scale)
        if isinstance(scale, float):
            return torch.add(base, total, alpha=first * scale)
        return torch.addcmul(base, total, scale, value=first)

    def factor(self, matrix: Tensor) -> Callable[[Tensor], Tensor]:
        factors, pivots, _ = torch.linalg.lu_factor_ex(matrix)
        return lambda columns: torch.linalg.lu_solve(factors, pivots, columns)
