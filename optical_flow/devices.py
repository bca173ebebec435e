"""Choosing a device, seeding it, and replaying work on it."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch
from torch import Tensor

_WARM_UP_CALLS = 3

Result = TypeVar("Result")


def usable(device: str | torch.device) -> torch.device:
    """The device, or a ValueError. "auto" is CUDA if there is one."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError) as error:  # torch raises each of these
        reason = str(error).splitlines()[0].split(". ")[0]
        raise ValueError(f"The device '{device}' cannot be used: {reason}") from error


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).major >= 8
    features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw the CPU's random numbers from `seed`, and leave the caller's sequence as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


class Replay(Generic[Result]):
    """A function of one CUDA tensor that, after a few calls, runs as a CUDA graph.

    The function must not read the device, and must keep its state in place. Each call overwrites
    the last one's result.
    """

    def __init__(self, function: Callable[[Tensor], Result], like: Tensor) -> None:
        self._function, self._argument, self._calls = function, torch.empty_like(like), 0
        self._stream = torch.cuda.Stream(like.device)
        self._graph = torch.cuda.CUDAGraph()

    def __call__(self, argument: Tensor) -> Result:
        self._argument.copy_(argument)
        self._calls += 1
        with torch.cuda.device(argument.device):
            if self._calls <= _WARM_UP_CALLS:
                torch.cuda.synchronize()
                with torch.cuda.stream(self._stream):
                    self._result = self._function(self._argument)
                torch.cuda.synchronize()
                return self._result
            if self._calls == _WARM_UP_CALLS + 1:
                gc.collect()  # destroying another graph during the capture would spoil it
                with torch.cuda.graph(self._graph, stream=self._stream):
                    self._result = self._function(self._argument)
            self._graph.replay()
        return self._result
