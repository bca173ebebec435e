"""Calling a user's loss with the arguments that it asks for."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

_EXTRAS = ("z", "rate")


class RunningLoss:
    """ℓ(prediction, target), which also gets the input `z` and ẏ as `rate` if it names them.

    A loss with no target parameter is unsupervised. One that requires a target has no value on a
    sample without one.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        signature = inspect.signature(
            function.forward if isinstance(function, nn.Module) else function
        )
        _, *others = signature.parameters.values()
        self._extras = [parameter.name for parameter in others if parameter.name in _EXTRAS]
        self.sees_rate = "rate" in self._extras
        self._target = next((p for p in others if p.name not in _EXTRAS), None)
        self._target_is_next = bool(others) and others[0] is self._target

    def __call__(self, prediction: Any, target: Any, z: Any, rate: Any) -> Tensor | None:
        offered = {"z": z, "rate": rate}
        positional, named = [prediction], {name: offered[name] for name in self._extras}
        if self._target is None:
            if target is not None:
                raise TypeError("A target was given, but the loss has no parameter for it.")
        elif target is None:
            if self._target.default is inspect.Parameter.empty:
                return None
        elif self._target_is_next and self._target.kind is not inspect.Parameter.KEYWORD_ONLY:
            positional.append(target)
        else:
            named[self._target.name] = target

        loss = self._function(*positional, **named)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
            raise ValueError(f"The loss must return a tensor with one element, not {found}.")
        return loss.reshape(())
