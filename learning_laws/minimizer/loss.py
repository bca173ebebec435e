"""The derivatives of a torch loss, at many points of a path at once."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import sympy as sp
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.overrides import TorchFunctionMode

from learning_laws.minimizer.jump_search import NOISE, jump_times
from optcontrol.arguments import to_host

_MOST_NUMBERS = 2**21  # in the intermediate results of one batch
_REPEATS = 4
_MAGNITUDES = torch.abs, Tensor.abs, Tensor.__abs__

AtPoint = Callable[[Tensor, Tensor], Tensor]
"""A function of one time and its flat weights."""


class Loss:
    """`function(t, weights)` on numpy arrays: times (k,) and flat weights (k, size).

    The points do not interact, so one backward pass through the sum of their losses gives every
    gradient. The losses come from one call under `torch.func.vmap`, or from a call for each point
    if the function does what that cannot, such as branching on the time.
    """

    def __init__(
        self, function: Callable[..., Tensor], like: np.ndarray | Tensor, start: float
    ) -> None:
        if not callable(function) or isinstance(function, sp.Basic):
            raise TypeError(f"loss must be a torch function of (t, weights), not {function!r}.")
        self._function, self._like = function, torch.as_tensor(like)
        self.size = self._like.numel()
        self._maps, self._footprint = True, self.size
        try:
            with _Footprint() as footprint:
                self.gradients(np.array([start]), to_host(like).reshape(1, -1))
        except (RuntimeError, TypeError) as error:
            error.add_note("The loss is called as loss(t, weights), with tensors in float64.")
            raise
        self._footprint, self._near = footprint.numbers, to_host(_nudged(self._like.flatten()))
        self._require_repeatable(start)

    def _require_repeatable(self, t: float) -> None:
        values = [self.values(np.array([t]), self._near[None]).item() for _ in range(_REPEATS)]
        if max(values) - min(values) > NOISE * max(map(abs, values)):
            raise ValueError(
                "The loss gives different values for the same time and weights, so it has no "
                "minimiser. It must draw no random numbers, as dropout does."
            )

    @torch.inference_mode(False)
    @torch.enable_grad()
    def gradients(self, t: np.ndarray, q: np.ndarray) -> np.ndarray:
        """(k, size)."""
        return np.concatenate([to_host(self._slopes(*batch)) for batch in self._batches(t, q, 1)])

    @torch.inference_mode(False)
    @torch.enable_grad()
    def derivatives(self, t: np.ndarray, q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradients, and the Hessians (k, size, size)."""
        gradients, hessians = [], []
        for times, weights in self._batches(t, q, self.size):
            slopes, rows = self._slopes(times, weights, create_graph=True), None
            shape = self.size, *slopes.shape
            if slopes.requires_grad:
                units = slopes.new_ones(self.size).diag()[:, None].expand(shape)
                (rows,) = torch.autograd.grad(
                    slopes, weights, units, is_grads_batched=True, allow_unused=True
                )
            gradients.append(to_host(slopes))
            hessians.append((np.zeros(shape) if rows is None else to_host(rows)).swapaxes(0, 1))
        return np.concatenate(gradients), np.concatenate(hessians)

    def values(self, t: np.ndarray, q: np.ndarray) -> np.ndarray:
        """At times (k,) and weights (…, k, size)."""
        times = np.broadcast_to(t, q.shape[:-1])
        return self._sampled(self._value, times.ravel(), q.reshape(-1, self.size)).reshape(
            times.shape
        )

    def jumps(
        self,
        start: float,
        end: float,
        path: Callable[[np.ndarray], np.ndarray] | None = None,
        known: ArrayLike = (),
    ) -> np.ndarray:
        """When the loss jumps, or one of its comparisons changes, by default near the start."""

        def sampled(t: np.ndarray) -> np.ndarray:
            q = np.tile(self._near, (len(t), 1)) if path is None else path(t)
            return self._sampled(self._with_comparisons, t, q)

        return jump_times(sampled, start, end, known)

    def _with_comparisons(self, t: Tensor, weights: Tensor) -> Tensor:
        """The value, and a sum of the comparisons that changes whenever one of them does."""
        with _Comparisons() as comparisons:
            value = self._value(t, weights).to(weights)
        sides = (x.to(value).sum() * (2 + math.sin(k)) for k, x in enumerate(comparisons.sides))
        return torch.stack([value, sum(sides, torch.zeros_like(value))])

    @torch.no_grad()
    def _sampled(self, function: AtPoint, t: np.ndarray, q: np.ndarray) -> np.ndarray:
        results = []
        for times, weights in self._batches(t, q, 1):
            if (values := self._mapped(function, times, weights)) is None:
                values = torch.stack(list(map(function, times, weights)))
            results.append(to_host(values))
        return np.concatenate(results)

    def _batches(
        self, t: np.ndarray, q: np.ndarray, passes: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """As many points as fit in memory, when each takes this many backward passes at once."""
        size, tensor = max(1, _MOST_NUMBERS // (passes * self._footprint)), self._like.new_tensor
        for k in range(0, len(t), size):
            yield tensor(t[k : k + size]), tensor(q[k : k + size]).requires_grad_()

    def _slopes(self, times: Tensor, weights: Tensor, create_graph: bool = False) -> Tensor:
        total = self._total(times, weights)
        if not total.requires_grad:
            return torch.zeros_like(weights)  # a gap in the stream
        return torch.autograd.grad(
            total, weights, create_graph=create_graph, materialize_grads=True
        )[0]

    def _total(self, times: Tensor, weights: Tensor) -> Tensor:
        values = self._mapped(self._value, times, weights)
        if values is None or not values.requires_grad:
            values = torch.stack(list(map(self._differentiable, times, weights.unbind())))
        return values.sum()

    def _mapped(self, function: AtPoint, times: Tensor, weights: Tensor) -> Tensor | None:
        """The function at all the points in one call, or None if `vmap` cannot run it."""
        if self._maps and len(times) > 1:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    return torch.func.vmap(function)(times.clone(), weights)
            except Exception:  # a fault of the loss's own is raised again, point by point
                self._maps = False
        return None

    def _differentiable(self, t: Tensor, weights: Tensor) -> Tensor:
        value = self._value(t.clone(), weights)
        if not value.requires_grad and abs(self._value(t, _nudged(weights)) - value) > 0:
            raise ValueError(
                "The loss changes with the weights but has no gradient. Compute it in "
                "torch, without detach(), item(), numpy or no_grad()."
            )
        return value.to(weights)

    def _value(self, t: Tensor, weights: Tensor) -> Tensor:
        value = self._function(t, weights.reshape(self._like.shape))
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"shape {tuple(value.shape)}" if torch.is_tensor(value) else repr(value)
            raise TypeError(f"The loss must return a tensor with one number, not {found}.")
        return value.reshape(())


class _Footprint(TorchFunctionMode):
    """Counts the numbers that torch computes."""

    numbers = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.numbers += result.numel() if torch.is_tensor(result) else 0
        return result


class _Comparisons(TorchFunctionMode):
    """Collects the single truth values, and the sides of single numbers' magnitudes."""

    def __init__(self) -> None:
        self.sides: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        side = args[0].real < 0 if func in _MAGNITUDES else result
        if torch.is_tensor(side) and side.dtype is torch.bool and side.numel() == 1:
            self.sides.append(side)
        return result


def _nudged(weights: Tensor) -> Tensor:
    """Nearby weights that share no symmetry of the loss, as zeros would."""
    direction = weights.new_tensor(np.random.default_rng(0).uniform(0.5, 1, len(weights)))
    return weights + direction * (weights.abs().max() or 1.0) / 10
