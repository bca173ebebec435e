"""A law of learning as a torch optimiser."""

import json
import math
from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import ParamsT, StateDict

import optcontrol as oc
from learning_laws.arguments import stepper_for
from learning_laws.base_optimizer import BaseOptimizer, Closure, Group, Record
from learning_laws.laws.law import Law
from learning_laws.laws.weight_law import WeightLaw
from learning_laws.optim.aliasing import aliasing
from learning_laws.optim.closure import step_with_closure
from learning_laws.optim.divergence import (
    forward_instability,
    imex_instability,
    step_too_long,
    unstable_steps,
)
from learning_laws.optim.fused import Pull
from learning_laws.optim.nonlinear import NonlinearStep, Write
from learning_laws.optim.recurrence import Recurrence, transition

_ONE_GRADIENT_METHODS = ("imex_euler", "exponential_euler", "euler")


class LawOptimizer(BaseOptimizer):
    """Move every weight q of a model along a law, from rest.

    A linear law reads

        q⁽ⁿ⁾ + aₙ₋₁(t) q⁽ⁿ⁻¹⁾ + … + a₀(t) q + lr · G(t) ∂loss/∂q + c(t) = 0,

    and any other acts on each weight by itself, with lr · ∂loss/∂q for V_q. Hessian-driven damping
    β V_qq q̇ acts through the whole Hessian of the loss, which is never computed.

    For q̈ + a q̇ + G V_q = 0, `imex_euler` is `SGD(momentum=μ, lr=lr·G·dt²·μ)` with μ = 1/(1 + a·dt).
    The law of `growing_action` is SGD on three cascaded moving averages of the gradient. A law of
    order n keeps n − 1 tensors for each parameter.

    A nonlinear law must be regular at rest. A step that would leave its domain, as past a
    relativistic law's speed limit, raises `optcontrol.SolverError` and changes nothing. So does an
    implicit step whose Newton iteration fails. Lower `lr` or `dt`, or clip the gradient, and go on.

    The law's friction is its momentum, so the `momentum` that `OneCycleLR` writes has no effect.
    Gradients may be sparse, but parameters may not. `torch.compile` runs `step` as it is, so
    compile the model instead. A saved state resumes exactly, under the same law only.

    Args:
        params: Tensors or parameter groups. A group may set its own `lr`, `dt`, `t0`,
            `weight_decay` and `maximize`. Under a closure, all must share `dt` and `t0`.
        law: A law in one coordinate, with numbers for its parameters and `V` for the loss.
        lr: A gain on the gradient. Schedulers change this, and never `dt`.
        dt: The time that one step advances. A group's clock is `group["time"]`.
        t0: The time at which the first step starts.
        method: An `optcontrol` stepper or its name. `imex_euler`, `exponential_euler` and `euler`
            take one gradient a step, and the first two read coefficients that vary in time at the
            step's end. Any other method needs a closure, which it calls at each of its stages,
            and so cannot work with `GradScaler`. A law that is singular at 0, as that of the kernel
            t³ is, needs `t0 > 0` under all but the first two. Splitting methods are refused.
        weight_decay: As in SGD, this times a weight is added to its gradient, before `lr` acts.
        maximize: Climb the loss.
        allow_unstable: Run a law even though it diverges on every loss, its steps are too long
            for it, or its friction oscillates faster than they can follow within 10⁸ steps.
        check_finite: Raise, and change nothing, if a gradient is not finite or a nonlinear law
            would leave its domain. On an accelerator, that waits for the device.

    >>> w = torch.ones(1, requires_grad=True)
    >>> optimizer = ll.LawOptimizer([w], ll.damped_action().law(), dt=0.5)
    >>> for _ in range(40):
    ...     optimizer.zero_grad()
    ...     ((w - 3) ** 2).sum().backward()
    ...     optimizer.step()
    >>> round(w.item(), 3)
    3.0
    """

    _FORMAT, _VERSION = "LawOptimizer", 2

    def __init__(
        self,
        params: ParamsT,
        law: Law,
        lr: float = 1.0,
        dt: float = 0.1,
        t0: float = 0.0,
        method: str | oc.Stepper = "imex_euler",
        *,
        weight_decay: float = 0.0,
        maximize: bool = False,
        allow_unstable: bool = False,
        check_finite: bool = True,
    ) -> None:
        self.law = law
        self.stepper = stepper_for(method)
        self._weight_law = lowered(law)
        self._names = [f"derivative_{k}" for k in range(1, self._weight_law.order)]
        self.allow_unstable = allow_unstable
        self._judged: set[float] = set()  # the steps that Floquet's multipliers have cleared
        if not allow_unstable:
            _refuse(law, forward_instability(law))
        self._one_gradient = any(self.stepper == oc.get_stepper(m) for m in _ONE_GRADIENT_METHODS)
        options = {"lr": lr, "dt": dt, "t0": t0, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, options, check_finite)

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters, at rest. During training, `t0` defaults to the first group's time."""
        if isinstance(param_group, dict) and any(x["time"] != x["t0"] for x in self.param_groups):
            param_group.setdefault("t0", self.param_groups[0]["time"])
        super().add_param_group(param_group)
        param_group["dt"] = float(param_group["dt"])
        param_group["time"] = param_group["t0"] = float(param_group["t0"])

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if shared := sorted({"law", "method"} & group.keys()):
            raise ValueError(f"A parameter group cannot set {shared[0]}; use a second optimiser.")
        for name in ("dt", "t0"):
            if not math.isfinite(group[name]):
                raise ValueError(f"{name} must be finite, not {group[name]}.")
        t0, dt = float(group["t0"]), float(group["dt"])
        if dt <= 0:
            raise ValueError(f"dt must be positive, not {group['dt']}.")
        if not self.allow_unstable and self._weight_law.varies:
            _refuse(self.law, aliasing(self._weight_law, t0, dt), "cannot be stepped")
            judged, reason = unstable_steps(self.law, self.stepper, t0, dt)
            _refuse(self.law, reason)
            if judged:
                self._judged.add(dt)
            elif self.stepper == oc.get_stepper("imex_euler"):
                _refuse(self.law, imex_instability(self._weight_law, dt))
        self._check_step(t0 + dt, dt)
        if not (self.allow_unstable or self._weight_law.varies):
            _refuse(
                self.law, unstable_steps(self.law, self.stepper, t0, dt)[1], "cannot be stepped"
            )

    def _check_step(self, t: float, dt: float) -> None:
        if not (self.allow_unstable or dt in self._judged):
            law = self._weight_law
            reason = step_too_long(law, self.stepper, t if law.varies else 0.0, dt)
            _refuse(self.law, reason, "cannot be stepped")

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

    def _initial_state(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        state = {name: torch.zeros_like(parameter) for name in self._names}
        if self._weight_law.hessian_damping != 0:
            state["started"] = torch.zeros((), dtype=torch.bool, device="cpu")
        return state

    def _motion(self, parameter: torch.Tensor) -> list[torch.Tensor]:
        """The parameter and its time derivatives."""
        state = self._state(parameter)
        return [parameter, *(state[name] for name in self._names)]

    def _evaluate(self, closure: Closure, casts: dict[str, torch.dtype]) -> Any:
        if not self._one_gradient:
            self.zero_grad()
        return super()._evaluate(closure, casts)

    def _update(self, closure: Closure | None) -> None:
        started: list[torch.Tensor] = []
        try:
            if self._weight_law.hessian_damping != 0:
                self._start_from_rest(started)
            if self._one_gradient:
                for write in [x for group in self.param_groups for x in self._prepare(group)]:
                    write()
            else:
                self._step_with(closure)
        except BaseException:
            self.reset_derivatives(started)
            raise
        for group in self.param_groups:
            group["time"] += group["dt"]

    def _start_from_rest(self, started: list[torch.Tensor]) -> None:
        """At rest the last state q⁽ⁿ⁻¹⁾ + β V_q is β V_q. Parameters given that join `started`."""
        for group in self.param_groups:
            moving = (p for p in group["params"] if p.grad is not None)
            if resting := [p for p in moving if not self._state(p)["started"]]:
                now = group["time"] + group["dt"] * self.stepper.traits.semilinear
                gain = -self._weight_law.first_order(now)[-2, -2] * float(group["lr"])
                for parameter in resting:
                    started.append(parameter)
                    self._motion(parameter)[-1].copy_(gain * self._gradient(parameter, group))
                    self._state(parameter)["started"].fill_(True)

    def _prepare(self, group: Group) -> list[Write]:
        """Raise if the group cannot step with its present gradients, or say how it does."""
        law, dt, lr = self._weight_law, group["dt"], float(group["lr"])
        now = group["time"] + dt * self.stepper.traits.semilinear
        self._check_step(now, dt)
        rule = _rule(law, self.stepper, now if law.varies else 0.0, dt)
        pull = Pull(-lr if group["maximize"] else lr, lr * float(group["weight_decay"]))
        moving = (p for p in group["params"] if p.grad is not None)
        registers = ([*self._motion(p), p.grad.to_dense()] for p in moving)
        if isinstance(rule, NonlinearStep):
            return rule.prepare(registers, pull, self.check_finite)
        return [partial(rule.apply, registers, pull)]

    def _step_with(self, closure: Closure | None) -> None:
        if closure is None:
            raise ValueError(
                "This method evaluates gradients of its own, so it needs step(closure), "
                "where the closure computes the loss, calls backward() and returns it. "
                f"Only {', '.join(_ONE_GRADIENT_METHODS)} need no closure."
            )
        (t, dt), *others = {(group["time"], group["dt"]) for group in self.param_groups}
        if others:
            raise ValueError(
                "This method steps all parameter groups as one system, so they must share "
                "dt and t0. Use lr to give a group its own pace."
            )
        self._check_step(t + dt, dt)
        moving = [(p, g) for g in self.param_groups for p in g["params"] if p.grad is not None]

        def slopes() -> list[torch.Tensor]:
            for p, _ in moving:
                p.grad = torch.zeros_like(p) if p.grad is None else p.grad
            return [float(group["lr"]) * self._gradient(p, group) for p, group in moving]

        if moving:
            states, law = [self._motion(p) for p, _ in moving], self._weight_law
            step_with_closure(
                law, self.stepper, states, slopes, closure, (t, dt), self.check_finite
            )

    def _record(self) -> Record:
        t = self.param_groups[0]["time"] + self.param_groups[0]["dt"]
        return {
            "equation": str(self.law),
            "time": t,
            "factors": self._factors(t),
            "linear": self._weight_law.linear,
        }

    def _factors(self, t: float) -> list[float]:
        system = self._weight_law.first_order(t)
        return [*system[-1].tolist(), *filter(None, system[:-1, -2].tolist())]

    def _check_record(self, record: Record) -> None:
        saved, own = record["factors"], self._factors(record["time"])
        if record["linear"] and self._weight_law.linear:
            same = len(saved) == len(own) and np.allclose(saved, own, rtol=1e-12, atol=0)
        else:
            same = record["equation"] == str(self.law)
        if not same:
            raise ValueError(f"This state belongs to the law {record['equation']}, not {self.law}.")

    def _upgraded(self, state_dict: StateDict) -> StateDict:
        """Version 1 kept its record beside the groups, which had fewer options."""
        if state_dict.get("law", {}).get("version") != 1:
            return state_dict
        record = json.dumps(state_dict["law"] | {"format": self._FORMAT, "version": 2})
        added = {"weight_decay": 0.0, "maximize": False, "momentum": 0.0, "record": record}
        return state_dict | {"param_groups": [added | x for x in state_dict["param_groups"]]}

    def __getstate__(self) -> dict[str, Any]:
        public = ("law", "stepper", "allow_unstable")
        own = (*public, "_weight_law", "_names", "_one_gradient", "_judged")
        return super().__getstate__() | {name: getattr(self, name) for name in own}


def lowered(law: Law) -> WeightLaw:
    """The law as each weight obeys it, if it can be trained with."""
    if not isinstance(law, Law):
        raise TypeError(f"law must be a Law, as action.law() returns, not {type(law).__name__}.")
    weight_law = WeightLaw.from_law(law)
    if unknowns := weight_law.unknowns():
        raise ValueError(f"The law has no value for {unknowns}; give one with law.subs.")
    return weight_law


@lru_cache(maxsize=256)
def _rule(law: WeightLaw, stepper: oc.Stepper, t: float, dt: float) -> Recurrence | NonlinearStep:
    """A step with one gradient that reads the law at the time t. Groups on one clock share it."""
    system = law.first_order(t)
    if law.linear:
        return Recurrence.from_matrix(transition(system, stepper, dt), dt)
    system = np.column_stack([system, -np.eye(law.order)[-1]])
    return NonlinearStep.from_matrix(transition(system, stepper, dt), law, t)


def _refuse(law: Law, reason: str | None, fault: str = "is unstable forward in time") -> None:
    if reason:
        raise ValueError(
            f"The law {law} {fault}: {reason}. To run it anyway, pass allow_unstable=True."
        )
