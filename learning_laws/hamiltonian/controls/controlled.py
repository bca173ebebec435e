"""The trainable parameters of some modules, and the control that moves them."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from learning_laws.hamiltonian.checks import require_rule
from learning_laws.hamiltonian.controls.cost_to_come import CostToCome
from learning_laws.hamiltonian.controls.expansion import Expansion
from learning_laws.hamiltonian.controls.weights import WeightVelocity
from learning_laws.hamiltonian.guard import Proposal
from learning_laws.hamiltonian.model.inspection import named_parameters
from learning_laws.hamiltonian.model.parts import (
    Memory,
    Parts,
    copied,
    flatten,
    or_zeros,
    pullback,
    unflatten,
)
from learning_laws.hamiltonian.model.transition import Window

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
    def propose(
        self, window: Window, first: Tensor | None, proposal: Proposal, needed: bool = False
    ) -> Tensor | None:
        """Lower the window's cost. `first` is that cost at the present weights, if it is known.

        If the new weights are `needed` before the commit, they are returned or are in the modules.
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
        return pullback([(None, cost)], self.parameters)


class VectorWeights(ControlledWeights):
    """The parameters as one vector, under a `WeightControl` or `CostToCome`."""

    def __init__(self, name: str, modules: Modules, control: Any) -> None:
        if not isinstance(control, CostToCome):
            require_rule("weights", control, "WeightVelocity(), a Law or a torch optimiser")
        super().__init__(name, modules, control)

    def _adopt(self, trainable: Parts, named: dict[str, Tensor]) -> None:
        """The control begins afresh, unless it can `carry` its memory of the weights that stay."""
        if any(p.is_complex() for p in trainable):
            raise TypeError(
                f"{type(self.control).__name__} takes real weights only. For complex ones, give a "
                "torch optimiser as the weight control, such as torch.optim.Adam."
            )
        sizes = [shape.numel() for shape, *_ in self._layout or ()]
        places = dict(zip(self.parameters, torch.arange(sum(sizes)).split(sizes), strict=False))
        weights = _wide([p.detach() for p in trainable])
        memory = self.control.init(weights)
        if places and trainable and hasattr(self.control, "carry"):
            sources = [_source(places.get(p), p.numel()) for p in trainable]
            memory = self.control.carry(self.memory, memory, torch.cat(sources))
        self.parameters, self.memory = trainable, copied(memory)
        self._layers = {p: name.rpartition(".")[0] for name, p in named.items()}

    def propose(
        self, window: Window, first: Tensor | None, proposal: Proposal, needed: bool = False
    ) -> Tensor | None:
        if isinstance(self.control, CostToCome):
            expansion = Expansion(window, self.parameters, self._layers, self.holding)
            moved, memory = self.control.assimilate(self.memory, self.vector(), expansion)
        else:
            assert window.cost is not None
            forces = self._gradient(window.cost if first is None else lambda: first)
            if self._moves_in_place and proposal.wait and not needed:
                self._propose_in_place(forces, window.duration, proposal)
                return None
            moved, memory = self._updated(_wide(forces), window, proposal)
        proposal.require(self.name, (moved.to(self.parameters[0].dtype),))
        proposal.write(self.parameters, unflatten(moved, self.parameters))
        fresh = isinstance(self.control, CostToCome)
        proposal.remember(self.name, self.memory, memory, fresh=fresh)
        return moved

    def _updated(self, force: Tensor, window: Window, proposal: Proposal) -> tuple[Tensor, Memory]:
        weights = _wide(self.parameters)

        def gradient_at(trial: Tensor) -> Tensor:
            if trial is weights:
                return force
            assert window.cost is not None
            with self.holding(trial):
                return _wide(self._gradient(window.cost))

        proposal.require(self.name, (force,))
        return self.control.update(self.memory, weights, gradient_at, window.duration)

    @property
    def _moves_in_place(self) -> bool:
        """Only a `WeightVelocity` can, on weights that are as wide as its memory."""
        if type(self.control) is not WeightVelocity:
            return False
        return all(p.dtype == self.memory["costate"].dtype for p in self.parameters)

    def _propose_in_place(self, forces: list[Tensor], dt: float, proposal: Proposal) -> None:
        """This copies no weights: the move is sure to be finite if the forces' squares are."""
        weights = list(self.parameters)
        if decay := self.control.weight_decay:
            forces = [x.add(p, alpha=decay) for x, p in zip(forces, weights, strict=True)]
        squares = torch.stack([x.dot(x) for x in map(torch.flatten, forces)])
        proposal.require(self.name, (squares * (1 + self.control.rate(dt)),))
        proposal.on_success.append(partial(self.control.move, self.memory, weights, forces, dt))

    def _gradient(self, cost: Callable[[], Tensor]) -> list[Tensor]:
        with torch.enable_grad():
            return list(or_zeros(self.slopes(cost()), self.parameters))


def _source(place: Tensor | None, size: int) -> Tensor:
    """Where a parameter's weights were in the last vector, or −1 for each if they are new."""
    return place if place is not None and len(place) == size else torch.full((size,), -1)


def _wide(parts: Parts | list[Tensor]) -> Tensor:
    """One vector in float32 or wider: in half precision a control's averages stall or underflow."""
    vector = flatten(parts or [torch.zeros(0)])
    return vector.float() if vector.itemsize < 4 else vector
