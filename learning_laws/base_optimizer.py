"""What torch's users expect of any optimiser: schedulers, autocast, compilation and checkpoints."""

import cmath
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

import optcontrol as oc

Group = dict[str, Any]
Closure = Callable[[], Any]
Record = dict[str, Any]
"""What a saved state says of the optimiser that wrote it, in the types of JSON."""

_MOMENTUM_OPTIONS = ("momentum", "dampening", "nesterov", "betas")


class BaseOptimizer(torch.optim.Optimizer, ABC):
    """A subclass gives `_initial_state` and `_update`, and leaves `step` as it is.

    Every group has `lr`, `weight_decay` and `maximize`, which `_gradient` applies as SGD does. Its
    `momentum` is there for `OneCycleLR` and `CyclicLR` to write to, and has no effect. Its `record`
    holds the format and version of a saved state, since `torch.distributed.checkpoint` keeps
    nothing but the groups and the parameters' own state.

    Args:
        defaults: The subclass's options for a group, with `lr` and `weight_decay`.
        check_finite: Raise, and change nothing, if a gradient is not finite.
    """

    _FORMAT: ClassVar[str]
    _VERSION: ClassVar[int]

    def __init__(self, params: ParamsT, defaults: Group, check_finite: bool = True) -> None:
        self.check_finite = check_finite
        self._uncompiled_step = _uncompiled_step()
        common = {"weight_decay": 0.0, "maximize": False, "momentum": 0.0, "record": ""}
        super().__init__(params, common | defaults)

    @abstractmethod
    def _initial_state(self, parameter: Tensor) -> dict[str, Tensor]:
        """New tensors. A loaded state must have their shapes, and takes their dtypes."""

    @abstractmethod
    def _update(self, closure: Closure | None) -> None:
        """Step from the present gradients, which are finite. Autograd and autocast are off.

        The closure has been called once, and may be called again. If this raises, it has changed
        nothing.
        """

    def _state(self, parameter: Tensor) -> dict[str, Tensor]:
        if not self.state.get(parameter):
            self.state[parameter] = self._initial_state(parameter)
        return self.state[parameter]

    @staticmethod
    def _gradient(parameter: Tensor, group: Group) -> Tensor:
        """±grad + weight_decay · parameter, dense. It may be `grad` itself, so do not change it."""
        assert parameter.grad is not None
        gradient = parameter.grad.to_dense()
        gradient = -gradient if group["maximize"] else gradient
        decay = float(group["weight_decay"])
        return gradient.add(parameter, alpha=decay) if decay else gradient

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters, with options of their own."""
        unused = isinstance(param_group, dict) and "record" not in param_group
        if unused and (names := [x for x in _MOMENTUM_OPTIONS if param_group.get(x)]):
            raise ValueError(f"{self._FORMAT} has no option {names[0]}, so it would be ignored.")
        super().add_param_group(param_group)
        try:
            self._check_group(param_group)
        except BaseException:
            self.param_groups.pop()
            raise

    def _check_group(self, group: Group) -> None:
        """Raise if the group, which is now the last, cannot be trained. It is then removed."""
        for name in ("lr", "weight_decay"):
            if not math.isfinite(group[name]):
                raise ValueError(f"{name} must be finite, not {group[name]}.")
            if group[name] < 0:
                raise ValueError(f"{name} must not be negative, but is {group[name]}.")
        for parameter in group["params"]:
            if parameter.layout != torch.strided and parameter.requires_grad:
                raise ValueError(
                    f"{self._FORMAT} moves every entry of a parameter, so {self._name(parameter)} "
                    f"must be dense, not {parameter.layout}. Make it so with to_dense(); its "
                    "gradient may be sparse."
                )

    def step(self, closure: Closure | None = None) -> Any:
        """Take one step, and return the closure's loss at its start, if there is a closure.

        Parameters whose `grad` is None stand still, and keep their state.

        Raises:
            optcontrol.SolverError: If a gradient is not finite. Nothing has then changed.
        """
        return self._uncompiled_step(self, closure)

    def _step(self, closure: Closure | None) -> Any:
        casts = {x: torch.get_autocast_dtype(x) for x in _devices() if torch.is_autocast_enabled(x)}
        evaluate = None if closure is None else partial(self._evaluate, closure, casts)
        loss = None if evaluate is None else evaluate()
        if closure is None and self._asked_for_state():
            self._complete_state()
            return None
        with torch.no_grad(), _autocast(casts, enabled=False):
            if self.check_finite:
                self._check_gradients()
            self._update(evaluate)
        return loss

    def _evaluate(self, closure: Closure, casts: dict[str, torch.dtype]) -> Any:
        """Call the closure as the caller of `step` would."""
        with torch.enable_grad(), _autocast(casts, enabled=True):
            return closure()

    def _asked_for_state(self) -> bool:
        """A first step with no rate and no gradient is how torch's checkpoints ask for a state."""
        if self.state or any(group["lr"] for group in self.param_groups):
            return False
        gradients = [p.grad for p in self._parameters() if p.grad is not None]
        return all(x.is_meta or not stored_entries(x).any() for x in gradients)

    def _check_gradients(self) -> None:
        gradients = {p: stored_entries(p.grad) for p in self._parameters() if p.grad is not None}
        if all_finite(list(gradients.values())):
            return
        culprit = next(p for p, gradient in gradients.items() if not all_finite([gradient]))
        raise oc.SolverError(
            f"The gradient of {self._name(culprit)} is not finite, so no step was taken: the "
            "weights and the optimiser's state are as they were. Check the batch and the loss, or "
            "lower lr if the loss has been growing."
        )

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _name(self, parameter: Tensor) -> str:
        """For messages: the name that it was given, or else its place among all the parameters."""
        index = [id(p) for p in self._parameters()].index(id(parameter))
        names = [name for group in self.param_groups for name in group.get("param_names", ())]
        return f"parameter {names[index] if names else index} of shape {tuple(parameter.shape)}"

    def _complete_state(self) -> None:
        for parameter in self._parameters():
            if parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter):
                self._state(parameter)

    def state_dict(self) -> StateDict:
        """The state of every trainable parameter, and the groups, in types `torch.load` accepts."""
        self._complete_state()
        record = json.dumps({"format": self._FORMAT, "version": self._VERSION} | self._record())
        for group in self.param_groups:
            group["record"] = record
        return super().state_dict()

    def _record(self) -> Record:
        """What `_check_record` needs to tell whether a saved state suits an optimiser."""
        return {}

    def _check_record(self, record: Record) -> None:
        """Raise if a state with this record was saved by an optimiser that steps otherwise."""

    def _upgraded(self, state_dict: StateDict) -> StateDict:
        """A state of an earlier version, in the present one."""
        return state_dict

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Resume from a copy of a saved state. One that does not fit is refused as a whole."""
        states: dict[Tensor, dict[str, Tensor]] = {}

        # Torch would round each tensor to its parameter's dtype, so they pass around it.
        def withhold(_: torch.optim.Optimizer, given: StateDict) -> StateDict:
            upgraded = self._upgraded(given)
            states.update(self._read(upgraded))
            return upgraded | {"state": {}}

        with (
            self.register_load_state_dict_pre_hook(withhold),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), True),
        ):
            super().load_state_dict(state_dict)

    def _read(self, state_dict: StateDict) -> dict[Tensor, dict[str, Tensor]]:
        groups = state_dict.get("param_groups") or [{}]
        record = json.loads(groups[0].get("record") or "{}")
        if record.get("format") != self._FORMAT:
            raise ValueError(f"This state was not saved by a {self._FORMAT}.")
        if record["version"] != self._VERSION:
            raise ValueError(
                f"This state has version {record['version']}, and this release reads up to "
                f"version {self._VERSION}."
            )
        self._check_record(record)
        keys = [key for group in groups for key in group["params"]]
        pairs = zip(keys, self._parameters(), strict=False)  # torch checks the counts
        saved = state_dict["state"]
        return {p: self._copied(saved[key], p) for key, p in pairs if saved.get(key)}

    @torch.no_grad()
    def _copied(self, saved: dict[str, Tensor], parameter: Tensor) -> dict[str, Tensor]:
        state = self._initial_state(parameter)
        own, found = ({key: tuple(x.shape) for key, x in s.items()} for s in (state, saved))
        if own != found:
            raise ValueError(f"{self._name(parameter)} needs {own}, but was saved with {found}.")
        return {key: x.copy_(saved[key]) for key, x in state.items()}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"check_finite": self.check_finite}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._uncompiled_step = _uncompiled_step()


def all_finite(tensors: Sequence[Tensor]) -> bool:
    """Whether every entry is, in one pass over them and one wait for an accelerator.

    Values that cannot be read pass: those on the `meta` device, or in a CUDA graph's capture.
    """
    total: complex = 0.0
    remote = []
    for x in tensors:
        if x.is_cpu and type(x) is Tensor:
            total += x.sum().item()
        elif not (x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing())):
            remote.append(x)
    for kind in dict.fromkeys(getattr(x, "device_mesh", None) for x in remote):
        alike = [x for x in remote if getattr(x, "device_mesh", None) == kind]
        total += _read(torch.nn.utils.get_total_norm(alike))
    # A sum of finite entries can overflow.
    return cmath.isfinite(total) or all(_read(x.isfinite().all()) for x in tensors if not x.is_meta)


def _read(scalar: Tensor) -> float:
    """A distributed tensor is gathered first, so that every process decides alike."""
    return (scalar.full_tensor() if hasattr(scalar, "full_tensor") else scalar).item()


def stored_entries(gradient: Tensor) -> Tensor:
    """A dense tensor itself, or the values of a sparse one."""
    if gradient.layout == torch.strided:
        return gradient
    return (gradient.coalesce() if gradient.is_sparse else gradient).values()


@cache
def _uncompiled_step() -> Callable[[BaseOptimizer, Closure | None], Any]:
    """`torch.compile` runs this as it is. Making it imports the compiler, so it is made late."""
    return torch.compiler.disable(lambda optimizer, closure: optimizer._step(closure))


@cache
def _devices() -> tuple[str, ...]:
    accelerator = torch.accelerator.current_accelerator()
    return ("cpu",) if accelerator is None else ("cpu", accelerator.type)


@contextmanager
def _autocast(casts: dict[str, torch.dtype], enabled: bool) -> Iterator[None]:
    """Autocast keeps its copies of the weights until it ends, so they are dropped as those move."""
    with ExitStack() as stack:
        for device, dtype in casts.items():
            stack.enter_context(torch.autocast(device, dtype, enabled))
            torch.clear_autocast_cache()
        yield
