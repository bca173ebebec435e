"""Which derivatives a tensor carries."""

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual


def differentiated(x: Tensor) -> bool:
    """Whether it carries a derivative, in reverse or in forward mode."""
    return x.requires_grad or unpack_dual(x).tangent is not None


def in_reverse_mode(x: Tensor) -> bool:
    """Whether it carries no tangent, and is not inside a transform of `torch.func`."""
    detached = x.detach()
    return unpack_dual(x).tangent is None and torch.func.debug_unwrap(detached) is detached


def is_batched(x: Tensor) -> bool:
    """Whether it stands for several tensors, as the cotangents of a vectorised Jacobian do."""
    try:
        x.data_ptr()
    except RuntimeError:
        return True
    return False


def require_reverse_mode(x: Tensor) -> None:
    """For a value that is about to leave torch, and whose derivative only autograd can restore."""
    if not in_reverse_mode(x):
        raise RuntimeError(
            "Forward-mode derivatives and torch.func transforms do not pass through compiled code, "
            "times or events. Use backward(), or torch.autograd.functional.jacobian(f, x, "
            "vectorize=True), which solves only once."
        )
