"""A mass for each number, for parameters whose inputs cannot be seen.

It is the root of the sum of squared gradients: AdaGrad's, and where old gradients fade, the steady
state of a scalar Riccati equation.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_STEP = 0.1
_MEMORY = 0.999


def accumulate(masses: Tensor, gradient: Tensor) -> Tensor:
    """The masses after a gradient. Where it is zero, nothing fades."""
    return torch.where(gradient == 0, masses, torch.hypot(masses * math.sqrt(_MEMORY), gradient))


def descent(gradient: Tensor, masses: Tensor) -> Tensor:
    """The step, as a fraction of the parameter's scale."""
    return (gradient / masses.clamp_min(torch.finfo(masses.dtype).tiny)).mul_(_STEP)


@dataclass
class DiagonalFilter:
    """The `masses` of a parameter's real numbers, and the `unit` of their steps."""

    masses: Tensor
    unit: Tensor

    @classmethod
    def blank(cls, parameter: Tensor) -> Self:
        values = _real(parameter.detach())
        usual = 1 / math.sqrt(max(parameter.shape[1:].numel(), 1))
        return cls(torch.zeros_like(values), values.square().mean().sqrt().clamp_min(usual))

    def step(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        """Take in a gradient, and return the descent, which is sparse if the gradient is."""
        if gradient.is_sparse and not gradient.is_complex():
            gradient = gradient.coalesce()
            places = tuple(gradient.indices())
            values = _real(gradient.values())
            self.masses[places] = masses = accumulate(self.masses[places], values)
            values = descent(values, masses) * parameter[places].abs().clamp_min(self.unit)
            return torch.sparse_coo_tensor(
                gradient.indices(), values, gradient.shape, check_invariants=False
            )
        values = _real(gradient.to_dense())
        self.masses = accumulate(self.masses, values)
        values = descent(values, self.masses).mul_(_real(parameter).abs().clamp_min(self.unit))
        return torch.view_as_complex(values) if parameter.is_complex() else values


def _real(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
