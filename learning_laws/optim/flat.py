"""Many tensors as one real vector, and back."""

from collections.abc import Sequence
from functools import reduce

import torch


def flatten(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """A copy on the first tensor's device, in float32 or wider."""
    parts = [_real(tensor.detach()).reshape(-1) for tensor in tensors]
    dtype = reduce(torch.promote_types, (part.dtype for part in parts), torch.float32)
    return torch.cat([part.to(parts[0].device) for part in parts]).to(dtype)


def unflatten(vector: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
    """Overwrite the tensors."""
    targets = [_real(tensor.detach()) for tensor in tensors]
    for target, part in zip(targets, vector.split([x.numel() for x in targets]), strict=True):
        target.copy_(part.reshape(target.shape))


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
