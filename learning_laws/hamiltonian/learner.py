"""The online learner of "Continual Learning through Hamilton Equations", section 3."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

import optcontrol as oc
from learning_laws.hamiltonian.costates import CostatePolicy, QuasiSteady
from learning_laws.hamiltonian.dynamics import Dynamics, Parts, State, as_parts
from learning_laws.hamiltonian.guard import Guard
from learning_laws.hamiltonian.loss import RunningLoss
from learning_laws.hamiltonian.transition import Memory, Transition, gradient, pairing
from learning_laws.hamiltonian.weights import WeightControl, WeightVelocity


@dataclass(frozen=True)
class LearnerOutput:
    """A prediction and its loss, both from before the sample was learned from."""

    prediction: Any
    loss: Tensor | None


@dataclass(frozen=True)
class _Proposal:
    """What a step would change: new tensors by name of quantity, and the ones they replace."""

    quantities: dict[str, list[Tensor]] = field(default_factory=dict)
    writes: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def add(self, name: str, new: Parts, old: Parts | None = None) -> None:
        self.quantities.setdefault(name, []).extend(new)
        if old is not None:
            self.writes.extend(zip(old, new, strict=True))

    def add_memory(self, name: str, new: Memory, old: Memory) -> None:
        self.add(name, tuple(new[key] for key in old), tuple(old.values()))


class HamiltonianLearner:
    """Lowers the sequential risk (1/T) ∫ ℓ dt of ẏ = f(y, w, z), one sample at a time.

    Each step advances the state y with `method`, takes a costate p from the `costate` policy, and
    lets the `weights` control lower H = ℓ + p·f. The defaults are `QuasiSteady()` and
    `WeightVelocity(adaptive=True)`.

    `model(y, z)` is ẏ, and its trainable parameters are w. The state is a tensor or a tuple of
    them. The model may also have:

    - `linear`: the stiff linear part of ẏ, in any form that `optcontrol.Semilinear` takes.
      `model(y, z)` is still the whole of ẏ.
    - `readout(y)`: the prediction, which is otherwise y.
    - `transport(y, z)`: a fixed map applied to the state before each step.

    The loss is `loss(prediction, target)`. It also gets `z`, and ẏ as `rate`, if it has parameters
    of those names, and an unsupervised loss leaves `target` out.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., Tensor],
        state: State,
        method: str | oc.Stepper = "imex_euler",
        costate: CostatePolicy | None = None,
        weights: WeightControl | None = None,
    ) -> None:
        self.model = model
        self.costate = costate or QuasiSteady()
        self.weights = weights or WeightVelocity(adaptive=True)
        self._parameters: Parts = tuple(p for p in model.parameters() if p.requires_grad)
        if not self._parameters:
            raise ValueError("The model has no trainable parameters, so nothing can be learned.")
        self._dynamics = Dynamics(model, method, state)
        self._loss = RunningLoss(loss)
        self._weight_memory = _copied(self.weights.init(_flatten(self._parameters)))
        device = self._parameters[0].device
        self._guard = Guard(device)
        precise = torch.float32 if device.type == "mps" else torch.float64
        self._cost = torch.zeros((), dtype=precise, device=device)
        self._duration = torch.zeros_like(self._cost)
        self.reset_state(state)

    @property
    def state(self) -> State:
        """A copy of y."""
        return self._dynamics.as_state(tuple(part.clone() for part in self._state))

    @property
    def risk(self) -> float:
        """The mean over time of every loss so far, or NaN if there has been none."""
        return float(self._cost / self._duration)

    def reset_state(self, state: State | None = None) -> None:
        """Start a new stream, keeping the weights and the risk.

        The state returns to its initial value. `state`, of any shape, replaces that value.
        """
        if state is not None:
            self._initial: Parts = tuple(part.detach().clone() for part in as_parts(state))
        self._state = tuple(part.clone() for part in self._initial)
        self._costate_memory = _copied(self.costate.init(self._state))

    def step(
        self, z: Any, target: Any = None, dt: float = 1.0, learn: bool = True, *, check: bool = True
    ) -> LearnerOutput:
        """Hold the input `z` for a time `dt`, predict, and then learn from the loss.

        A step that is not finite changes nothing, and raises `DivergenceError`. With
        `check=False` the error waits for `check()`, so that the step never reads the device.
        """
        dt = float(dt)
        if not 0 < dt < math.inf:
            raise ValueError(f"dt must be positive and finite, not {dt}.")
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        with torch.set_grad_enabled(learn):
            output, proposal = self._propose(z, target, dt, learn)
        with torch.no_grad():
            finite = self._guard.admit(proposal.quantities)
            # A new memory may be an old tensor, so everything is read before anything is written.
            kept = [torch.where(finite, new, old) for old, new in proposal.writes]
            for (old, _), value in zip(proposal.writes, kept, strict=True):
                old.copy_(value)
            for buffer, before in buffers:
                buffer.copy_(torch.where(finite, buffer, before))
        if check:
            self.check()
        return output

    def check(self) -> None:
        """Raise `DivergenceError` if a step has been discarded since the last check."""
        self._guard.check()

    def _propose(
        self, z: Any, target: Any, dt: float, learn: bool
    ) -> tuple[LearnerOutput, _Proposal]:
        dynamics, proposal = self._dynamics, _Proposal()
        with torch.no_grad():
            start = _leaves(dynamics.transport(self._state, z))
        rate = dynamics.rate(start, z)
        end = _leaves(dynamics.advance(start, z, dt, rate))
        prediction = dynamics.readout(end)
        loss = self._loss(prediction, target, z, dynamics.as_state(rate))

        proposal.add("state", end, self._state)
        if loss is not None:
            totals = self._cost + dt * loss.detach(), self._duration + dt
            proposal.add("loss", totals, (self._cost, self._duration))
        if learn:
            # ℓ sees the state at the end of the step, and at its start through ẏ.
            slopes = gradient(loss, start + end)
            slope = tuple(map(torch.add, slopes[: len(start)], slopes[len(start) :]))
            self._learn(
                Transition(dynamics, z, target, dt, start, end, rate, slope), loss, proposal
            )
        return LearnerOutput(_detached(prediction), _detached(loss)), proposal

    @torch.no_grad()
    def _learn(self, transition: Transition, loss: Tensor | None, proposal: _Proposal) -> None:
        costate, memory = self.costate.update(self._costate_memory, transition)
        proposal.add("costate", costate)
        proposal.add_memory("costate", memory, self._costate_memory)
        if loss is None:
            return
        weights = _flatten(self._parameters)
        force = self._hamiltonian_gradient(loss, costate, transition.rate)

        def gradient_at(trial: Tensor) -> Tensor:
            if trial is weights:
                return force
            try:
                self._load(trial)
                return self._reevaluate(transition, costate)
            finally:
                self._load(weights)

        moved, memory = self.weights.update(
            self._weight_memory, weights, gradient_at, transition.dt
        )
        proposal.add("weights", (moved,))
        proposal.writes.extend(zip(self._parameters, self._split(moved), strict=True))
        proposal.add_memory("weights", memory, self._weight_memory)

    @torch.enable_grad()
    def _hamiltonian_gradient(self, loss: Tensor | None, costate: Parts, rate: Parts) -> Tensor:
        reaction = pairing(_detached(costate), rate)
        return _flatten(gradient(reaction if loss is None else loss + reaction, self._parameters))

    @torch.enable_grad()
    def _reevaluate(self, transition: Transition, costate: Parts) -> Tensor:
        """∂H/∂w at the weights now in the model, with the state and costate held."""
        dynamics, z = self._dynamics, transition.z
        rate = dynamics.rate(transition.start, z)
        prediction = dynamics.readout(transition.end)
        loss = self._loss(prediction, transition.target, z, dynamics.as_state(rate))
        return self._hamiltonian_gradient(loss, costate, rate)

    def _split(self, weights: Tensor) -> Parts:
        pieces = weights.split([parameter.numel() for parameter in self._parameters])
        return tuple(map(Tensor.view_as, pieces, self._parameters))

    def _load(self, weights: Tensor) -> None:
        for parameter, value in zip(self._parameters, self._split(weights), strict=True):
            parameter.copy_(value)

    def _tensors(self) -> dict[str, Tensor]:
        groups: dict[str, Mapping[str, Tensor]] = {
            "model": self.model.state_dict(),
            "state": {str(index): part for index, part in enumerate(self._state)},
            "costate": self._costate_memory,
            "weights": self._weight_memory,
            "totals": {"cost": self._cost, "duration": self._duration, "steps": self._guard.steps},
        }
        return {f"{g}.{name}": x for g, group in groups.items() for name, x in group.items()}

    def state_dict(self) -> dict[str, Tensor]:
        """A flat copy, tensors only, of everything that the next step depends on."""
        return _copied(self._tensors())

    @torch.no_grad()
    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        """Resume from `state_dict()`. If that does not fit this learner, nothing is changed."""
        tensors = self._tensors()
        if misfits := sorted(tensors.keys() ^ saved.keys()) or [
            name for name, tensor in tensors.items() if tensor.shape != saved[name].shape
        ]:
            raise ValueError(f"The saved learner differs from this one in {', '.join(misfits)}.")
        for name, tensor in tensors.items():
            tensor.copy_(saved[name])


def _flatten(tensors: Parts) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def _leaves(state: Parts) -> Parts:
    return tuple(part.detach().requires_grad_() for part in state)


def _copied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def _detached(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_detached, value))
    if type(value) is dict:
        return {key: _detached(item) for key, item in value.items()}
    return value.detach() if isinstance(value, Tensor) else value
