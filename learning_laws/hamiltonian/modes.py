"""Torch's mixed precision and compilation, where they would spoil the rules that learn."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch

from learning_laws.hamiltonian.model.dynamics import Dynamics


def eagerly() -> AbstractContextManager:
    """Suspend `torch.compile`, whose graphs can be differentiated only once."""
    if "torch._dynamo" not in sys.modules or torch.compiler.is_compiling():
        return nullcontext()  # importing the compiler takes a second
    return torch.compiler.set_stance("force_eager")


def is_autocasting(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


@contextmanager
def autocast_only_in(dynamics: Dynamics, device: torch.device, enabled: bool) -> Iterator[None]:
    """Suspend the caller's `torch.autocast`, and let `dynamics` resume it around its own calls.

    Autocast would go on using the copies that it has made of weights that have since moved. So it
    keeps none meanwhile, and the caller's are dropped.
    """
    kind = device.type
    if enabled:
        dtype = torch.get_autocast_dtype(kind)
        dynamics.autocast = partial(torch.autocast, kind, dtype, cache_enabled=False)
    try:
        with torch.autocast(kind, enabled=False, cache_enabled=False):
            yield
    finally:
        dynamics.autocast = nullcontext
        torch.clear_autocast_cache()
