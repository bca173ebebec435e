"""The trainable parameters of some modules, and the control that moves them."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from learning_laws.hamiltonian.checks import require_rule
from learning_laws.hamiltonian.controls.cost_to_come import CostToCome
from learning_laws.hamiltonian.controls.expansion import Expansion
from learning_laws.hamiltonian.guard import Proposal
from learning_laws.hamiltonian.model.inspection import named_parameters
from learning_laws.hamiltonian.model.stepping import Parts
from learning_laws.hamiltonian.model.transition import Memory, copied, unflatten
from learning_laws.hamiltonian.model.window import Window

Modules = Mapping[str, nn.Module]


class ControlledWeights(ABC):
    """Parameters, with their control and its memory. `name` is what an error calls them."""

    def __init__(self, name: str, modules: Modules, control: Any) -> None:
        self.name, self.modules, self.control = name, modules, control
        self.parameters: Parts = ()
        self.memory: Memory = {}
        self._named: dict[str, Tensor] = {}
        self._trainable: Parts = ()
        self._layout: list[tuple] | None = None
        self.owner = "model" if name == "weights" else name
        if not self.follow():
            raise ValueError(
                f"The {self.owner} has no trainable parameters, so nothing can be learned."
            )

    def follow(self, modules: Modules | None = None) -> bool:
        """Take up the parameters that are trainable now, and say whether there are any."""
        named = named_parameters(modules or self.modules)
        if not (wanted := [p for p in named.values() if p.requires_grad]):
            return False
        trainable = tuple([p for p in wanted if not is_lazy(p)])
        layout = [(p.shape, p.dtype, p.device) for p in trainable]
        if layout != self._layout or not all(map(operator.is_, trainable, self._trainable)):
            self._adopt(trainable, named)
            self._named, self._trainable, self._layout = named, trainable, layout
        return True

    @abstractmethod
    def _adopt(self, trainable: Parts, named: dict[str, Tensor]) -> None:
        """Set `parameters`, and fit the control's memory to them."""

    @abstractmethod
    def propose(self, window: Window, first: Tensor | None, proposal: Proposal) -> Tensor | None:
        """Lower the window's cost. `first` is that cost at the present weights, if it is known.

        Returns the new weights, unless they are in the modules already.
        """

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

    def slopes(self, cost: Tensor) -> tuple[Tensor | None, ...]:
        """The gradient by each parameter, or None if the cost does not depend on it."""
        if not cost.requires_grad:
            return (None,) * len(self.parameters)
        return torch.autograd.grad(cost, self.parameters, allow_unused=True)


class VectorWeights(ControlledWeights):
    """The parameters as one vector, under a `WeightControl` or `CostToCome`."""

    def __init__(self, name: str, modules: Modules, control: Any) -> None:
        if not isinstance(control, CostToCome):
            require_rule("weights", control, "WeightVelocity(), a Law or a torch optimiser")
        super().__init__(name, modules, control)

    def _adopt(self, trainable: Parts, named: dict[str, Tensor]) -> None:
        """The control begins afresh, unless it can `carry` its memory of the weights that stay."""
        sizes = [shape.numel() for shape, *_ in self._layout or ()]
        places = dict(zip(self.parameters, torch.arange(sum(sizes)).split(sizes), strict=False))
        weights = _wide([p.detach() for p in trainable])
        memory = self.control.init(weights)
        if places and trainable and hasattr(self.control, "carry"):
            sources = [_source(places.get(p), p.numel()) for p in trainable]
            memory = self.control.carry(self.memory, memory, torch.cat(sources))
        self.parameters, self.memory = trainable, copied(memory)
        self._layers = {p: name.rpartition(".")[0] for name, p in named.items()}

    def propose(self, window: Window, first: Tensor | None, proposal: Proposal) -> Tensor:
        weights = _wide(self.parameters)
        if isinstance(self.control, CostToCome):
            expansion = Expansion(window, self.parameters, self._layers)
            moved, memory = self.control.assimilate(self.memory, weights, expansion)
        else:
            cost = window.cost
            assert cost is not None
            force = self._gradient(cost if first is None else lambda: first)
            proposal.require(self.name, (force,))

            def gradient_at(trial: Tensor) -> Tensor:
                if trial is weights:
                    return force
                with self.holding(trial):
                    return self._gradient(cost)

            moved, memory = self.control.update(self.memory, weights, gradient_at, window.duration)
        proposal.require(self.name, (moved.to(self.parameters[0].dtype),))
        proposal.write(self.parameters, unflatten(moved, self.parameters), fresh=True)
        fresh = getattr(self.control, "fresh_memory", False)
        proposal.remember(self.name, self.memory, memory, fresh=fresh)
        return moved

    def _gradient(self, cost: Callable[[], Tensor]) -> Tensor:
        with torch.enable_grad():
            slopes = zip(self.slopes(cost()), self.parameters, strict=True)
        return _wide([torch.zeros_like(p) if slope is None else slope for slope, p in slopes])


def _source(place: Tensor | None, size: int) -> Tensor:
    """Where a parameter's weights were in the last vector, or −1 for each if they are new."""
    return place if place is not None and len(place) == size else torch.full((size,), -1)


def _wide(parts: Parts | list[Tensor]) -> Tensor:
    """One vector in float32 or wider: in half precision a control's averages stall or underflow."""
    vector = torch.cat([part.to_dense().flatten() for part in parts] or [torch.zeros(0)])
    return vector.float() if vector.itemsize < 4 else vector
