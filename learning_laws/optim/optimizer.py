"""A law of learning as a torch optimiser."""

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import ParamsT

import optcontrol as oc
from learning_laws.arguments import stepper_for
from learning_laws.laws.law import Law
from learning_laws.laws.weight_law import WeightLaw
from learning_laws.optim.aliasing import aliasing
from learning_laws.optim.closure import step_with_closure
from learning_laws.optim.divergence import forward_instability, imex_instability
from learning_laws.optim.recurrence import Recurrence, transition

Group = dict[str, Any]

_ONE_GRADIENT_METHODS = ("imex_euler", "exponential_euler", "euler")
_STATE_VERSION = 1


class LawOptimizer(torch.optim.Optimizer):
    """Move every weight q of a model along a law, from rest. A linear law reads

        q⁽ⁿ⁾ + aₙ₋₁(t) q⁽ⁿ⁻¹⁾ + … + a₀(t) q + lr · G(t) ∂loss/∂q + c(t) = 0,

    and any other acts on each weight by itself, with lr · ∂loss/∂q for V_q.

    For q̈ + a q̇ + G V_q = 0, `imex_euler` is `SGD(momentum=μ, lr=lr·G·dt²·μ)` with μ = 1/(1 + a·dt).

    Args:
        params: Tensors or parameter groups. A group may set its own `lr`, `dt` and `t0`.
        law: A law in one coordinate, with numbers for its parameters and `V` for the loss.
        lr: A gain on the gradient. Schedulers change this, and never `dt`.
        dt: The time that one step advances. A group's clock is `group["time"]`.
        t0: The time at which the first step starts.
        method: An `optcontrol` stepper or its name. `imex_euler`, `exponential_euler` and `euler`
            take one gradient a step, and the first two read coefficients that vary in time at the
            step's end. Any other method needs a closure, which it calls at each of its stages.
        allow_unstable: Run a law even though it diverges on every loss, or its friction
            oscillates faster than the steps can follow.
    """

    def __init__(
        self,
        params: ParamsT,
        law: Law,
        lr: float = 1.0,
        dt: float = 0.1,
        t0: float = 0.0,
        method: str | oc.Stepper = "imex_euler",
        *,
        allow_unstable: bool = False,
    ) -> None:
        self.law = law
        self.stepper = stepper_for(method)
        self._weight_law = _lower(law)
        self.allow_unstable = allow_unstable
        if not allow_unstable:
            _refuse(law, forward_instability(law))
        self._recurrences: dict[float, Recurrence] = {}
        self._one_gradient = any(self.stepper == oc.get_stepper(m) for m in _ONE_GRADIENT_METHODS)
        super().__init__(params, {"lr": lr, "dt": dt, "t0": t0})

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters, at rest. During training, `t0` defaults to the first group's time."""
        if isinstance(param_group, dict):
            if any(group["time"] != group["t0"] for group in self.param_groups):
                param_group.setdefault("t0", self.param_groups[0]["time"])
            _check_group(group := self.defaults | param_group)
            if not self.allow_unstable:
                self._check_steps(float(group["t0"]), float(group["dt"]))
        super().add_param_group(param_group)
        param_group["dt"] = float(param_group["dt"])
        param_group["time"] = param_group["t0"] = float(param_group["t0"])

    def _check_steps(self, t0: float, dt: float) -> None:
        _refuse(self.law, aliasing(self._weight_law, t0, dt), "cannot be stepped")
        if self.stepper == oc.get_stepper("imex_euler"):
            _refuse(self.law, imex_instability(self._weight_law, dt))

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Advance by `dt`, and return the closure's loss at the start of the step, if there is one.

        Parameters whose `grad` is None stand still, and keep their derivatives.
        """
        if not self._one_gradient:
            if closure is None:
                raise ValueError(
                    "This method evaluates gradients of its own, so it needs step(closure), "
                    "where the closure computes the loss, calls backward() and returns it. "
                    f"Only {', '.join(_ONE_GRADIENT_METHODS)} need no closure."
                )
            self.zero_grad()
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if not self._one_gradient:
            self._step_with(closure, self.param_groups)
        elif self._weight_law.linear and self.stepper.traits.semilinear:
            self._step_in_place()
        else:
            for group in self.param_groups:
                self._step_with(None, [group])
        for group in self.param_groups:
            group["time"] += group["dt"]
        return loss

    @torch.no_grad()
    def reset_derivatives(
        self, params: Iterable[torch.Tensor] | None = None, *, clock: bool = False
    ) -> None:
        """Bring all parameters, or the given ones, to rest where they are: q̇ = q̈ = … = 0.

        At rest the natural boundary conditions of the paper's actions hold, so a reset ends one
        horizon and starts the next. With `clock`, every group's time also returns to its `t0`,
        which restarts a law whose friction fades, as that of the kernel t³ does.
        """
        own = {p for group in self.param_groups for p in group["params"]}
        chosen = own if params is None else {params} if torch.is_tensor(params) else set(params)
        if not chosen <= own:
            raise ValueError("Only parameters that this optimiser trains can be reset.")
        for parameter in chosen:
            for derivative in self.state.get(parameter, {}).values():
                derivative.zero_()
        if clock:
            for group in self.param_groups:
                group["time"] = group["t0"]

    def _step_in_place(self) -> None:
        recurrences = [self._recurrence(group["time"], group["dt"]) for group in self.param_groups]
        for group, recurrence in zip(self.param_groups, recurrences, strict=True):
            moving = (p for p in group["params"] if p.grad is not None)
            recurrence.apply(
                ([*self._state(p), p.grad.to_dense()] for p in moving), float(group["lr"])
            )

    def _recurrence(self, t: float, dt: float) -> Recurrence:
        if self._weight_law.varies or dt not in self._recurrences:
            if len(self._recurrences) > len(self.param_groups):
                self._recurrences.clear()
            matrix = transition(self._weight_law.first_order(t + dt), self.stepper, dt)
            self._recurrences[dt] = Recurrence.from_matrix(matrix, dt)
        return self._recurrences[dt]

    def _step_with(self, closure: Callable[[], Any] | None, groups: list[Group]) -> None:
        (t, dt), *others = {(group["time"], group["dt"]) for group in groups}
        if others:
            raise ValueError(
                "This method steps all parameter groups as one system, so they must share "
                "dt and t0. Use lr to give a group its own pace."
            )
        moving = [(p, g) for g in groups for p in g["params"] if p.grad is not None]
        if moving:
            states = [self._state(p) for p, _ in moving]
            lrs = [float(group["lr"]) for _, group in moving]
            step_with_closure(self._weight_law, self.stepper, states, lrs, closure, t, dt)

    def _state(self, parameter: torch.Tensor) -> list[torch.Tensor]:
        """The parameter and its time derivatives."""
        state = self.state[parameter]
        names = [f"derivative_{k}" for k in range(1, self._weight_law.order)]
        if not state:
            state.update({name: torch.zeros_like(parameter) for name in names})
        return [parameter, *(state[name] for name in names)]

    def state_dict(self) -> dict[str, Any]:
        """The derivatives, the groups and a record of the law, in types `torch.load` accepts."""
        t = self.param_groups[0]["time"] + self.param_groups[0]["dt"]
        record = {
            "version": _STATE_VERSION,
            "equation": str(self.law),
            "time": t,
            "factors": self._weight_law.first_order(t)[-1].tolist(),
            "linear": self._weight_law.linear,
        }
        return super().state_dict() | {"law": record}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from a copy of a state that was saved under the same law."""
        record = state_dict.get("law")
        if record is None:
            raise ValueError("This state was not saved by a LawOptimizer: it records no law.")
        if record["version"] != _STATE_VERSION:
            raise ValueError(
                f"This state has version {record['version']}, and this release reads version "
                f"{_STATE_VERSION}."
            )
        saved, own = record["factors"], self._weight_law.first_order(record["time"])[-1]
        if record["linear"] and self._weight_law.linear:
            same = len(saved) == len(own) and np.allclose(saved, own, rtol=1e-12, atol=0)
        else:
            same = record["equation"] == str(self.law)
        if not same:
            raise ValueError(f"This state belongs to the law {record['equation']}, not {self.law}.")
        indices = (index for group in state_dict["param_groups"] for index in group["params"])
        parameters = (p for group in self.param_groups for p in group["params"])
        for index, parameter in zip(indices, parameters, strict=False):  # torch checks the counts
            for derivative in state_dict["state"].get(index, {}).values():
                if derivative.shape != parameter.shape:
                    raise ValueError(
                        f"parameter {index} has shape {tuple(parameter.shape)}, but was saved "
                        f"with {tuple(derivative.shape)}."
                    )
        super().load_state_dict(copy.deepcopy(state_dict))

    def __getstate__(self) -> dict[str, Any]:
        own = ("law", "stepper", "allow_unstable", "_weight_law", "_recurrences", "_one_gradient")
        return super().__getstate__() | {name: getattr(self, name) for name in own}


def _lower(law: Law) -> WeightLaw:
    if not isinstance(law, Law):
        raise TypeError(f"law must be a Law, as action.law() returns, not {type(law).__name__}.")
    lowered = WeightLaw.from_law(law)
    if unknowns := lowered.unknowns():
        raise ValueError(f"The law has no value for {unknowns}; give one with law.subs.")
    return lowered


def _refuse(law: Law, reason: str | None, fault: str = "is unstable forward in time") -> None:
    if reason:
        raise ValueError(
            f"The law {law} {fault}: {reason}. To run it anyway, pass allow_unstable=True."
        )


def _check_group(group: Group) -> None:
    if shared := sorted({"law", "method"} & group.keys()):
        raise ValueError(f"A parameter group cannot set {shared[0]}; use a second optimiser.")
    for name in ("lr", "dt", "t0"):
        if not math.isfinite(group[name]):
            raise ValueError(f"{name} must be finite, not {group[name]}.")
    if group["lr"] < 0:
        raise ValueError(f"lr must not be negative, but is {group['lr']}.")
    if group["dt"] <= 0:
        raise ValueError(f"dt must be positive, not {group['dt']}.")
