"""Reaching into a user's torch code: the tensors that it reads, and its random numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def map_tensors(function: Callable[[Tensor], Any], x: Any) -> Any:
    if isinstance(x, Tensor):
        return function(x)
    if type(x) in (tuple, list):
        return type(x)([map_tensors(function, item) for item in x])
    return {k: map_tensors(function, v) for k, v in x.items()} if type(x) is dict else x


class Replacing(TorchFunctionMode):
    """Gives torch's functions other tensors in place of those with the given ids."""

    def __init__(self, by_id: Mapping[int, Tensor]) -> None:
        super().__init__()
        self.by_id = by_id

    def replace(self, x: Any) -> Any:
        return self.by_id.get(id(x), x)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*map_tensors(self.replace, args), **map_tensors(self.replace, kwargs or {}))


class RandomState:
    """Where torch's generators for the CPU and for a device stand now."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._host = device, torch.get_rng_state()
        self._own = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def outdated(self) -> bool:
        """Whether any numbers have been drawn since."""
        now = RandomState(self._device)
        pairs = (self._host, now._host), (self._own, now._own)
        return not all(a is None or b is None or torch.equal(a, b) for a, b in pairs)

    def restore(self) -> None:
        torch.set_rng_state(self._host)
        if self._own is not None:
            torch.cuda.set_rng_state(self._own, self._device)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Draw the same numbers again, and leave the generators as they were found."""
        found = RandomState(self._device)
        self.restore()
        try:
            yield
        finally:
            found.restore()
