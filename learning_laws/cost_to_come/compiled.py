"""Recording inside `torch.compile`, by two operators that the compiler treats as opaque.

A tensor's hook would break the graph at every layer. Here a layer's output passes through `_tap`,
whose derivative hands the layer's input to its listener.
"""

from itertools import count
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch
from torch import Tensor


class Listener(Protocol):
    def before_call(self) -> None: ...

    def on_backward(self, given: Tensor, learned: bool, output: Tensor, slope: Tensor) -> None: ...


_LISTENERS: WeakValueDictionary[int, Listener] = WeakValueDictionary()
_KEYS = count()
_TAGS = (torch.Tag.cudagraph_unsafe,)


def register(listener: Listener) -> Tensor:
    """The listener's key. As a tensor it is data, so that like layers share their compiled code."""
    _LISTENERS[key := next(_KEYS)] = listener
    return torch.tensor(key, device="cpu")


def tapped(key: Tensor, given: object, output: object) -> object:
    """A module's output, or several, with the same values."""
    if type(output) is tuple and output:
        return tapped(key, given, output[0]), *output[1:]
    if isinstance(given, Tensor) and isinstance(output, Tensor) and output.requires_grad:
        return _tap(key, given.detach(), given.requires_grad and not given.is_leaf, output)
    return output


@torch.library.custom_op("learning_laws::tap", mutates_args=(), tags=_TAGS)
def _tap(key: Tensor, given: Tensor, learned: bool, output: Tensor) -> Tensor:
    if listener := _LISTENERS.get(int(key)):
        listener.before_call()
    return output.clone()


@torch.library.custom_op("learning_laws::tap_backward", mutates_args=(), tags=_TAGS)
def _tap_backward(
    key: Tensor, given: Tensor, learned: bool, output: Tensor, slope: Tensor
) -> Tensor:
    if listener := _LISTENERS.get(int(key)):
        listener.on_backward(given, learned, output, slope)
    return slope.clone()


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, bool, Tensor], output: Tensor) -> None:
    key, given, ctx.learned, values = inputs
    ctx.save_for_backward(key, given, values)


def _backward(ctx: Any, slope: Tensor) -> tuple[None, None, None, Tensor]:
    key, given, values = ctx.saved_tensors
    return None, None, None, _tap_backward(key, given, ctx.learned, values, slope)


_tap.register_fake(lambda key, given, learned, output: torch.empty_like(output))
_tap_backward.register_fake(lambda key, given, learned, output, slope: torch.empty_like(slope))
_tap.register_autograd(_backward, setup_context=_save)
