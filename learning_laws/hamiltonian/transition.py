"""What a costate policy is shown of one step."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from learning_laws.hamiltonian.dynamics import Dynamics, Parts

Memory = dict[str, Tensor]
"""What a policy or a control keeps between steps. Its names and shapes never change."""


@dataclass(frozen=True)
class Transition:
    """One step of ẏ = f(y, w, z), from `start` to `end`, with its autograd graph.

    States are tuples of tensors here, even if the model's state is one tensor.
    """

    dynamics: Dynamics
    z: Any
    target: Any
    dt: float
    start: Parts
    end: Parts
    rate: Parts
    """f at `start`."""
    loss_gradient: Parts
    """∂ℓ/∂y, or zeros if the sample has no loss."""

    def pullback(self, costate: Parts) -> Parts:
        """f_yᵀp at `start`, so that ∂H/∂y = `loss_gradient` + `pullback(p)`."""
        differentiable = any(part.requires_grad for part in costate)
        with torch.enable_grad():
            return gradient(pairing(costate, self.rate), self.start, create_graph=differentiable)


def pairing(costate: Parts, rate: Parts) -> Tensor:
    """p·f."""
    return torch.stack([(p * f).sum() for p, f in zip(costate, rate, strict=True)]).sum()


def gradient(value: Tensor | None, inputs: Parts, *, create_graph: bool = False) -> Parts:
    """∂value/∂inputs, with zeros for the inputs that it does not depend on. Keeps the graph."""
    if value is None or not value.requires_grad:
        return tuple(torch.zeros_like(part) for part in inputs)
    return torch.autograd.grad(
        value, inputs, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )
