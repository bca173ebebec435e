"""States as tuples of tensors, memories as dicts of them, and their gradients."""

from collections.abc import Iterable

import torch
from torch import Tensor

State = Tensor | tuple[Tensor, ...]

Parts = tuple[Tensor, ...]
"""A state as a tuple, whatever form the model gives it."""

Memory = dict[str, Tensor]
"""What a policy or a control keeps between steps.

The entries that `init` returns keep their shapes. Beneath one called "a", entries called "a/…" may
come, go and change shape, at the price of a wait for the device.
"""

Terms = list[tuple[Tensor, Tensor]]
"""The sum Σ p·x, as pairs (p, x) in which only x is differentiated."""


def as_parts(state: State) -> Parts:
    parts = tuple(state) if isinstance(state, tuple | list) else (state,)
    if not parts or not all(isinstance(p, Tensor) and p.is_floating_point() for p in parts):
        raise TypeError("A state, like its rate, is a floating-point tensor or a tuple of them.")
    return parts


def shaped_like(y: Parts, result: State, what: str) -> Parts:
    parts = as_parts(result)
    if [part.shape for part in parts] != [part.shape for part in y]:
        expected, found = ([tuple(part.shape) for part in state] for state in (y, parts))
        raise ValueError(f"{what} has shapes {found}, but the state has {expected}.")
    return parts


def as_leaves(state: Parts) -> Parts:
    return tuple([part.detach().requires_grad_() for part in state])


def flatten(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def unflatten(vector: Tensor, like: Parts) -> Parts:
    return tuple(map(Tensor.view_as, vector.split_with_sizes([x.numel() for x in like]), like))


def numbered(parts: Parts) -> Memory:
    return {str(index): part for index, part in enumerate(parts)}


def copied(tensors: Memory) -> Memory:
    """Contiguous copies, so that a saved run and a resumed one round alike."""
    layout = torch.contiguous_format
    return {name: tensor.detach().clone(memory_format=layout) for name, tensor in tensors.items()}


def pullback(
    terms: Iterable[tuple[Tensor | None, Tensor | None]], inputs: Parts, **options: bool
) -> tuple[Tensor | None, ...]:
    """∂(Σ p·x)/∂inputs for pairs (p, x), with None for the inputs that it does not depend on.

    A p of None is 1, and an x of None is 0. The options are those of `torch.autograd.grad`.
    """
    if not (pairs := [(p, x) for p, x in terms if x is not None and x.requires_grad]):
        return (None,) * len(inputs)
    seeds, outputs = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, inputs, seeds, allow_unused=True, **options)


def gradient(
    loss: Tensor | None, inputs: Parts, terms: Terms | None = None, *, create_graph: bool = False
) -> Parts:
    """∂(loss + Σ p·x)/∂inputs, with zeros for those that it does not depend on. Keeps the graph."""
    pairs = [(None, loss), *(terms or ())]
    return or_zeros(pullback(pairs, inputs, retain_graph=True, create_graph=create_graph), inputs)


def or_zeros(slopes: Iterable[Tensor | None], like: Iterable[Tensor]) -> Parts:
    """Dense tensors, with zeros in place of None."""
    pairs = zip(slopes, like, strict=True)
    return tuple([torch.zeros_like(x) if slope is None else slope.to_dense() for slope, x in pairs])
