"""Calling a user's loss with the arguments that it asks for."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from learning_laws.hamiltonian.model.inspection import uncompiled
from learning_laws.hamiltonian.model.trees import flat

_EXTRAS = ("z", "rate")


class Score(NamedTuple):
    """A step's prediction and loss."""

    prediction: object
    rate: object
    """ẏ, if the loss asks for it."""
    loss: Tensor | None
    loss_at: Callable[[object, object], Tensor | None]
    """The loss on this sample, of another prediction and rate."""


class RunningLoss:
    """ℓ(prediction, target), which also gets the input `z` and ẏ as `rate` if it names them.

    A loss with no target parameter is unsupervised. One that requires a target has no value on a
    sample without one.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        owner = getattr(function, "__self__", function)
        self.module = owner if isinstance(owner, nn.Module) else None
        """The module that holds the loss's own parameters."""
        others = _after_prediction(function)
        self._extras = [parameter.name for parameter in others if parameter.name in _EXTRAS]
        self.sees_rate = "rate" in self._extras
        self._target = next((p for p in others if p.name not in _EXTRAS), None)
        self._target_is_next = bool(others) and others[0] is self._target

    def __call__(
        self, prediction: object, target: object, z: object, rate: object
    ) -> Tensor | None:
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
        if torch.is_grad_enabled() and not loss.requires_grad and _has_graph(prediction) and loss:
            raise ValueError(
                "The loss has no gradient, so nothing would be learned. Compute it in torch, "
                "without detach(), item(), numpy or no_grad()."
            )
        return loss.reshape(()) if loss.ndim else loss


def _after_prediction(function: Callable[..., Tensor]) -> list[inspect.Parameter]:
    """The loss's other parameters. One that does not name them is taken to want a target."""
    target = [inspect.Parameter("target", inspect.Parameter.POSITIONAL_ONLY)]
    try:
        signature = inspect.signature(
            uncompiled(function).forward if isinstance(function, nn.Module) else function
        )
    except ValueError:  # as for torch's built-in functions
        return target
    first, *others = signature.parameters.values()
    return target if first.kind is first.VAR_POSITIONAL else others


def _has_graph(tree: object) -> bool:
    return any(isinstance(x, Tensor) and x.requires_grad for x in flat(tree))
