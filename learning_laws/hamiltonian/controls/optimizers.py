"""A law or a torch optimiser as the weight control."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from learning_laws.base_optimizer import stored_entries
from learning_laws.hamiltonian.controls.controlled import (
    ControlledWeights,
    Modules,
    VectorWeights,
)
from learning_laws.hamiltonian.controls.cost_to_come import CostToCome
from learning_laws.hamiltonian.controls.weights import WeightControl
from learning_laws.hamiltonian.guard import Proposal
from learning_laws.hamiltonian.model.inspection import named_parameters
from learning_laws.hamiltonian.model.parts import Parts
from learning_laws.hamiltonian.model.transition import Window
from learning_laws.hamiltonian.model.trees import Tree, map_leaves, snapshot
from learning_laws.laws.law import Law
from learning_laws.optim.optimizer import LawOptimizer

Weights = WeightControl | CostToCome | Law | Optimizer | Callable[..., Optimizer]
Scheduler = LRScheduler | Callable[[Optimizer], LRScheduler]


def controlled_by(
    weights: Weights, name: str, modules: Modules, scheduler: Scheduler | None = None
) -> ControlledWeights:
    """The modules' parameters under whatever the user gave as `weights`."""
    if (optimizer := _optimizer(weights, modules)) is not None:
        return OptimizedWeights(name, modules, optimizer, scheduler)
    if scheduler is not None:
        raise TypeError("A scheduler needs a law or a torch optimiser as the weight control.")
    return VectorWeights(name, modules, weights)


def _optimizer(weights: object, modules: Modules) -> Optimizer | None:
    parameters = list(named_parameters(modules).values())
    if isinstance(weights, Law):
        return LawOptimizer(parameters, weights)
    if isinstance(weights, Optimizer):
        return weights
    if not callable(weights) or hasattr(weights, "init"):
        return None
    whole = next(iter(modules.values())) if len(modules) == 1 else nn.ModuleDict(modules)
    takes_model = next(iter(inspect.signature(weights).parameters), None) in ("model", "module")
    optimizer = weights(whole if takes_model else parameters)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"weights made a {type(optimizer).__name__}, and not a torch optimiser.")
    return optimizer


class OptimizedWeights(ControlledWeights):
    """The parameters of a torch optimiser. It moves them in place, and a failed step is undone."""

    control: Optimizer

    def __init__(
        self, name: str, modules: Modules, optimizer: Optimizer, scheduler: Scheduler | None
    ) -> None:
        super().__init__(name, modules, optimizer)
        if not set(self._held()) & set(self._named.values()):
            raise ValueError("The optimiser holds none of the model's parameters.")
        self._spares: dict[Tensor, Tensor] = {}
        self.scheduler = scheduler(optimizer) if callable(scheduler) else scheduler
        if getattr(self.scheduler, "optimizer", optimizer) is not optimizer:
            raise ValueError("The scheduler belongs to another optimiser than `weights`.")

    def _held(self) -> list[Tensor]:
        return [p for group in self.control.param_groups for p in group["params"]]

    def follow(self, modules: Modules | None = None) -> bool:
        found = super().follow(modules)
        self.parameters = tuple([p for p in self._held() if p.requires_grad])
        return found and bool(self.parameters)

    def _adopt(self, trainable: Parts, named: dict[str, Tensor]) -> None:
        """A parameter that is new, or newly trainable, joins the group of the one it replaces.

        Otherwise it joins the first group. A group of its own would be unknown to a scheduler.
        """
        if self._layout is None:  # what the optimiser was not given, the user has left out
            return
        groups, known = self.control.param_groups, {*self._trainable, *self._held()}
        names = {p: name.partition(".")[2] for name, p in named.items()}
        new = {name: p for name, p in named.items() if p.requires_grad and p not in known}
        if new:  # so that the optimiser checks them, and prepares for them
            pairs = [(names[p], p) if "param_names" in groups[0] else p for p in new.values()]
            self.control.add_param_group({"params": pairs})
            groups.pop()
        homes = {p: k for k, group in enumerate(groups) for p in group["params"]}
        gone = set(self._named.values()) - names.keys()
        members = [[p for p in group["params"] if p not in gone] for group in groups]
        for name, parameter in new.items():
            members[homes.get(self._named.get(name, parameter), 0)].append(parameter)
        for parameter in gone:
            self.control.state.pop(parameter, None)
        # In the modules' own order, as in a new optimiser that is to load this one's state.
        places = {p: k for k, p in enumerate(names)}
        for group, parameters in zip(groups, members, strict=True):
            if set(parameters) != set(group["params"]):
                group["params"][:] = sorted(parameters, key=lambda p: places.get(p, len(places)))
                if "param_names" in group:
                    group["param_names"] = [names.get(p, "") for p in group["params"]]

    def propose(
        self, window: Window, first: Tensor | None, proposal: Proposal, needed: bool = False
    ) -> None:
        assert window.cost is not None
        cost, slopes = self._evaluated(window.cost if first is None else lambda: first)
        proposal.require(self.name, (stored_entries(x) for x in slopes if x is not None))
        if not proposal.is_finite():
            return
        before, state = self._backed_up((self.parameters, list(self.control.state.values())))
        groups = [dict(group) for group in self.control.param_groups]
        proposal.on_failure.append(
            partial(
                self._restore, before, dict(zip(self.control.state, state, strict=True)), groups
            )
        )
        unused = [(cost, slopes)]

        def closure() -> Tensor:
            assert window.cost is not None
            at_start = unused and all(map(torch.equal, self.parameters, before))
            value, gradients = unused[0] if at_start else self._evaluated(window.cost)
            unused.clear()
            self._set_gradients(gradients)
            return value

        try:
            self._set_gradients(slopes)
            self.control.step(closure)  # type: ignore[arg-type]
        finally:
            self._set_gradients((None,) * len(slopes))
        states = (self.control.state.get(p, {}).values() for p in self.parameters)
        kept = [stored_entries(x) for state in states for x in state if isinstance(x, Tensor)]
        proposal.require(self.name, (*self.parameters, *kept))
        if isinstance(scheduler := self.scheduler, ReduceLROnPlateau):
            proposal.on_success.append(lambda: scheduler.step(float(cost)))
        elif scheduler is not None:
            proposal.on_success.append(scheduler.step)

    def _evaluated(self, cost: Callable[[], Tensor]) -> tuple[Tensor, tuple[Tensor | None, ...]]:
        with torch.enable_grad():
            value = cost()
            return value.detach(), self.slopes(value)

    def _set_gradients(self, slopes: tuple[Tensor | None, ...]) -> None:
        """Autograd may return views and shared tensors, which an optimiser would write to."""
        for parameter in self._held():
            parameter.grad = None
        seen = set()
        for parameter, slope in zip(self.parameters, slopes, strict=True):
            if slope is not None and not slope.is_sparse:
                if slope.stride() != parameter.stride() or slope.data_ptr() in seen:
                    slope = torch.empty_like(parameter).copy_(slope)
                seen.add(slope.data_ptr())
            parameter.grad = slope

    def _backed_up(self, tree: Tree) -> Tree:
        """A copy, in the last step's tensors: for a large model, new ones would cost the most."""
        spares, self._spares = self._spares, {}

        def copy(_: str, x: object) -> object:
            if not isinstance(x, Tensor):
                return x
            spare = spares.pop(x, None)
            if spare is None or (spare.shape, spare.dtype) != (x.shape, x.dtype):
                spare = torch.empty_like(x)
            self._spares[x] = spare.copy_(x)
            return spare

        return map_leaves(copy, tree)

    def _restore(self, weights: Parts, state: dict, groups: list[dict]) -> None:
        for parameter, value in zip(self.parameters, weights, strict=True):
            parameter.copy_(value)
        self.control.state.clear()
        self.control.state.update({key: snapshot(entry) for key, entry in state.items()})
        for group, saved in zip(self.control.param_groups, groups, strict=True):
            group.update(saved)

    def state_dict(self) -> dict[str, Any]:
        return {
            "kinds": self._kinds(),
            "shapes": [list(p.shape) for p in self._held()],
            "optimizer": self.control.state_dict(),
            "scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved["kinds"] != self._kinds():
            raise ValueError(f"The saved learner has {saved['kinds']}, not {self._kinds()}.")
        if saved["shapes"] != [list(p.shape) for p in self._held()]:
            raise ValueError("The saved learner's optimiser holds other parameters than this one.")
        self.control.load_state_dict(snapshot(saved["optimizer"]))
        if self.scheduler is not None:
            self.scheduler.load_state_dict(snapshot(saved["scheduler"]))

    def _kinds(self) -> str:
        return " and ".join(type(x).__name__ for x in (self.control, self.scheduler) if x)
