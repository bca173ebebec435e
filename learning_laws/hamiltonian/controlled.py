"""A module's trainable parameters, as the one vector that a weight control moves."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from learning_laws.hamiltonian.checks import require_rule
from learning_laws.hamiltonian.guard import Proposal
from learning_laws.hamiltonian.model.stepping import Parts
from learning_laws.hamiltonian.model.transition import copied, flatten, unflatten
from learning_laws.hamiltonian.weights import WeightControl


class ControlledWeights:
    """Parameters, with their control and its memory. `name` is what an error calls them."""

    def __init__(self, name: str, parameters: Parts, control: WeightControl) -> None:
        require_rule("weights", control, "WeightVelocity()")
        self.name, self.parameters, self.control = name, parameters, control
        self.memory = copied(control.init(self.vector()))

    def vector(self) -> Tensor:
        with torch.no_grad():
            return _wide(self.parameters)

    def load(self, weights: Tensor) -> None:
        with torch.no_grad():
            values = unflatten(weights, self.parameters)
            for parameter, value in zip(self.parameters, values, strict=True):
                parameter.copy_(value)

    @contextmanager
    def holding(self, weights: Tensor) -> Iterator[None]:
        """Put other weights in the module for a while."""
        own = self.vector()
        try:
            self.load(weights)
            yield
        finally:
            self.load(own)

    def propose(
        self, force: Parts, reevaluate: Callable[[], Parts], dt: float, proposal: Proposal
    ) -> Tensor:
        """The control's move. `force` is the gradient here, and `reevaluate` gives it elsewhere."""
        weights = _wide(self.parameters)

        def gradient_at(trial: Tensor) -> Tensor:
            if trial is weights:
                return _wide(force)
            with self.holding(trial):
                return _wide(reevaluate())

        moved, memory = self.control.update(self.memory, weights, gradient_at, dt)
        proposal.require(self.name, (moved.to(self.parameters[0].dtype),))
        proposal.write(self.parameters, unflatten(moved, self.parameters))
        proposal.remember(self.name, self.memory, memory)
        return moved


def _wide(parts: Parts) -> Tensor:
    """One vector in float32 or wider: in half precision a control's averages stall or underflow."""
    vector = flatten(part.to_dense() for part in parts)
    return vector.float() if vector.itemsize < 4 else vector
