"""Reaching into a user's torch code: the tensors that it reads, and its random numbers."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from types import TracebackType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class _EagerStance:
    """The compiler has one stance for all threads, so the last to leave puts it back."""

    def __init__(self) -> None:
        self._lock, self._users, self._stack = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._stack.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stack.close()


_EAGER = _EagerStance()


def uncompiled(mode: TorchFunctionMode, function: Callable[..., Tensor], *args: Tensor) -> Tensor:
    """Call a function under a mode, past any `torch.compile`, which would compile the mode too."""
    if "torch._dynamo" in sys.modules:  # without it nothing is compiled, and it is slow to import
        return _eager_call()(mode, function, args)
    with mode:
        return function(*args)


@cache
def _eager_call() -> Callable[..., Tensor]:
    def call(
        mode: TorchFunctionMode, function: Callable[..., Tensor], args: Sequence[Tensor]
    ) -> Tensor:
        with _EAGER, mode:
            return function(*args)

    return torch.compiler.disable(call)


def map_tensors(function: Callable[[Tensor], object], x: Any) -> Any:
    """Apply a function to each tensor in nested tuples, lists and dicts."""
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

    def replace(self, x: Tensor) -> Tensor:
        return self.by_id.get(id(x), x)

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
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
        with keeping_draws(self._device):
            self.restore()
            yield


@contextmanager
def keeping_draws(device: torch.device) -> Iterator[RandomState]:
    """Put back any random numbers that are drawn."""
    found = RandomState(device)
    try:
        yield found
    finally:
        if found.outdated():
            found.restore()
