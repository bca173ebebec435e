"""Reading numpy arrays, torch tensors and sympy objects without importing torch or sympy."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from optcontrol._core.types import Array, ArrayLike

if TYPE_CHECKING:
    import sympy as sp
    import torch


def is_tensor(x: object) -> TypeGuard[torch.Tensor]:
    torch = sys.modules.get("torch")  # another thread may be halfway through importing it
    return torch is not None and isinstance(x, getattr(torch, "Tensor", ()))


def is_sympy(x: object) -> TypeGuard[sp.Basic]:
    return isinstance(x, getattr(sys.modules.get("sympy"), "Basic", ()))


def as_array(x: ArrayLike) -> Any:
    """A tensor if there is one anywhere in x, and otherwise a numpy array."""
    if isinstance(x, np.ndarray) or is_tensor(x):
        return x
    if "torch" in sys.modules and isinstance(x, list | tuple) and _holds_tensor(x):
        import torch

        parts = [as_array(part) for part in x]
        dtype, device = common_format([part for part in parts if is_tensor(part)])
        convert = partial(torch.tensor, dtype=dtype, device=device)
        return torch.stack([part if is_tensor(part) else convert(part.copy()) for part in parts])
    array = np.asarray(x)
    return array.astype(float) if array.dtype == object else array


def _holds_tensor(x: ArrayLike) -> bool:
    return any(map(_holds_tensor, x)) if isinstance(x, list | tuple) else is_tensor(x)


def is_complex(x: Array) -> bool:
    return x.dtype.kind == "c" if isinstance(x, np.ndarray) else x.is_complex()


def to_host(x: ArrayLike) -> np.ndarray:
    """A float64 numpy array of the values, without their gradient."""
    x = as_array(x)
    if is_tensor(x):
        from optcontrol._core.autograd import require_reverse_mode

        require_reverse_mode(x)
        x = x.detach().cpu().double()
    return np.asarray(x, float)


def rounding_slack(times: ArrayLike, low: float, high: float) -> float:
    """How far outside [low, high] the precision of these times alone could have put one."""
    return (2.0**-50 if as_array(times).itemsize == 8 else 2.0**-22) * max(abs(low), abs(high))


def common_format(tensors: Sequence[torch.Tensor]) -> tuple[torch.dtype, torch.device]:
    """The real dtype that holds all the tensors, and an accelerator if any is on one."""
    import torch

    reals = [x.dtype.to_real() for x in tensors if x.is_floating_point() or x.is_complex()]
    dtype = reduce(torch.promote_types, reals) if reals else torch.get_default_dtype()
    return dtype, next((x.device for x in tensors if x.device.type != "cpu"), tensors[0].device)
