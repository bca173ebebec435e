"""The online learner of "Continual Learning through Hamilton Equations", section 3."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import optcontrol as oc
from learning_laws.hamiltonian.checks import require_rule
from learning_laws.hamiltonian.controlled import ControlledWeights
from learning_laws.hamiltonian.guard import Guard, Proposal
from learning_laws.hamiltonian.model.dynamics import (
    Dynamics,
    State,
    as_parts,
    shaped_like,
    trainable,
)
from learning_laws.hamiltonian.model.stepping import Parts
from learning_laws.hamiltonian.model.transition import (
    Memory,
    Transition,
    as_leaves,
    copied,
    gradient,
)
from learning_laws.hamiltonian.model.trees import snapshot
from learning_laws.hamiltonian.modification import InputModification
from learning_laws.hamiltonian.policies.costates import CostatePolicy, Window
from learning_laws.hamiltonian.policies.horizon import RecedingHorizon
from learning_laws.hamiltonian.policies.quasi_steady import backward_from_rest
from learning_laws.hamiltonian.weights import DEFAULT_WEIGHTS, WeightControl
from optcontrol.arguments import widest_float

_STATE_VERSION = 1


@dataclass(frozen=True)
class LearnerOutput:
    """A prediction and its loss, both from before the sample was learned from."""

    prediction: Any
    loss: Tensor | None
    input: Any
    """The input that the model saw, after any modification."""
    costate: State | None
    """The p in H = ℓ + p·f, or None if the step is frozen or the policy gives a `Window`."""


class HamiltonianLearner:
    """Lowers the sequential risk (1/T) ∫ ℓ dt of ẏ = f(y, w, z), one sample at a time.

    Each step advances the state y with `method`, takes a costate p from the `costate` policy, and
    lets the `weights` control lower H = ℓ + p·f. The defaults are `RecedingHorizon()`, and the
    policy's `default_weights` or else `WeightVelocity(adaptive=True, max_rate=0.03)`.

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
        *,
        modification: InputModification | None = None,
    ) -> None:
        self.model, self.modification = model, modification
        self.costate = costate or RecedingHorizon()
        require_rule("costate", self.costate, "RecedingHorizon()")
        self.weights: WeightControl = weights or getattr(
            self.costate, "default_weights", DEFAULT_WEIGHTS
        )
        self.dynamics = Dynamics(model, loss, method, state)
        self.controlled = ControlledWeights("weights", self.dynamics.parameters, self.weights)
        self._modules = {"model": model}
        if modification is not None:
            self._modules["modifier"] = modification.network
            parameters = trainable(modification.network, "The input modification")
            self._modifier = ControlledWeights(
                "input modification", parameters, modification.weights
            )
        layers = (layer for module in self._modules.values() for layer in module.modules())
        self._buffered = [layer for layer in layers if list(layer.buffers(recurse=False))]
        self._device = self.dynamics.parameters[0].device
        precise = widest_float(self._device)
        self._guard = Guard(self._device, precise)
        self._cost = torch.zeros((), dtype=precise, device=self._device)
        self._duration = torch.zeros_like(self._cost)
        self._state: Parts = ()
        self._costate_memory: Memory = {}
        self.reset_state(state)

    @property
    def state(self) -> State:
        """A copy of y."""
        return self.dynamics.as_state(tuple(part.clone() for part in self._state))

    @property
    def risk(self) -> float:
        """The mean over time of every loss so far, or NaN if there has been none."""
        return float(self._cost / self._duration)

    @property
    def duration(self) -> Tensor:
        """The time over which `risk` is a mean, on the device. A discarded step adds none."""
        return self._duration.clone()

    @property
    def costate_memory(self) -> Memory:
        """A copy of what the costate policy keeps between steps."""
        return copied(self._costate_memory)

    def reset_state(self, state: State | None = None) -> None:
        """Start a new stream, keeping the weights and the risk.

        The state returns to its initial value. `state`, of any shape, replaces that value.
        Tensors that keep their shape are overwritten, so a CUDA graph of `step` stays valid.
        """
        if state is not None:
            self._initial: Parts = tuple(part.detach().clone() for part in as_parts(state))
        kept = dict(enumerate(self._state))
        self._state = tuple(_refilled(kept.get(k), x) for k, x in enumerate(self._initial))
        memory = copied(self.costate.init(self._state))
        self._costate_memory = {
            name: _refilled(self._costate_memory.get(name), x) for name, x in memory.items()
        }

    def step(
        self, z: Any, target: Any = None, dt: float = 1.0, learn: bool = True, *, check: bool = True
    ) -> LearnerOutput:
        """Hold the input `z` for a time `dt`, predict, and then learn from the loss.

        A step that is not finite changes nothing, and raises `DivergenceError`. With
        `check=False` the error waits for `check()`, so that the step need not read the device.
        """
        if torch.is_inference_mode_enabled():  # which enable_grad does not undo
            with torch.inference_mode(False):
                return self.step(snapshot(z), snapshot(target), dt, learn, check=check)
        if learn and not all(p.requires_grad for p in self.dynamics.parameters):
            raise ValueError(
                "A parameter was frozen after the learner was made. Make a new learner, or use "
                "learn=False to freeze them all."
            )
        dt = float(dt)
        if not 0 < dt < math.inf:
            raise ValueError(f"dt must be positive and finite, not {dt}.")
        self.dynamics.require_stable(self._state, dt)
        buffers = [x for module in self._buffered for x in module.buffers(recurse=False)]
        before, proposal = [x.clone() for x in buffers], Proposal(self._device)
        graph = learn and getattr(self.costate, "needs_graph", True)
        with torch.no_grad():
            try:
                prediction, transition = self._predict(z, target, dt, graph, proposal)
                # Only the prediction counts toward buffers, however often learning calls the model.
                proposal.write(buffers, [x.clone() for x in buffers])
                costate = self._learn(z, transition, proposal) if learn else None
                if not learn and hasattr(self.costate, "observe"):
                    memory = self.costate.observe(self._costate_memory, transition)
                    proposal.remember("costate", self._costate_memory, memory)
            finally:
                for buffer, value in zip(buffers, before, strict=True):
                    buffer.copy_(value)
            # These may be views of tensors that the commit overwrites.
            prediction, loss, costate = snapshot((prediction, transition.loss, costate))
            self._guard.commit(proposal, wait=check)
        if check:
            self.check()
        return LearnerOutput(prediction, loss, transition.z, costate)

    def check(self) -> None:
        """Raise `DivergenceError` if a step has been discarded since the last check."""
        self._guard.check()

    def _predict(
        self, z: Any, target: Any, dt: float, graph: bool, proposal: Proposal
    ) -> tuple[Any, Transition]:
        dynamics = self.dynamics
        z = z if self.modification is None else self.modification.network(z)
        start = as_leaves(dynamics.transport(self._state, z))
        with torch.set_grad_enabled(graph):
            rate = dynamics.rate(start, z)
        end = as_leaves(dynamics.advance(start, z, dt, rate))
        with torch.set_grad_enabled(graph):
            prediction, loss = dynamics.score(start, end, rate, z, target)
        proposal.require("state", end)
        proposal.write(self._state, end)
        if loss is not None:
            cost = torch.add(self._cost, loss, alpha=dt)
            proposal.require("loss", (cost,))
            proposal.write((self._cost, self._duration), (cost, self._duration + dt))
        return prediction, Transition(dynamics, z, target, dt, start, end, rate, loss)

    def _learn(self, z: Any, transition: Transition, proposal: Proposal) -> State | None:
        given, memory = self.costate.update(self._costate_memory, transition)
        if isinstance(given, Window):
            costate, moved = None, self._lower_window(given, proposal)
        else:
            costate = shaped_like(transition.end, given, "The costate")
            proposal.require("costate", costate)
            moved = self._lower_hamiltonian(transition, costate, proposal)
        if self.modification is not None or hasattr(self.costate, "conclude"):
            with nullcontext() if moved is None else self.controlled.holding(moved):
                memory = self._conclude(z, transition, costate, memory, proposal)
        proposal.remember("costate", self._costate_memory, memory)
        return None if costate is None else self.dynamics.as_state(costate)

    def _lower_hamiltonian(
        self, transition: Transition, costate: Parts, proposal: Proposal
    ) -> Tensor | None:
        def force(step: Transition) -> Parts:
            return gradient(step.loss, self.controlled.parameters, step.reaction(costate))

        if transition.loss is None:
            return None
        return self.controlled.propose(
            force(transition),
            lambda: force(transition.again(transition.z)),
            transition.dt,
            proposal,
        )

    def _lower_window(self, window: Window, proposal: Proposal) -> Tensor | None:
        if (cost := window.cost) is None:
            return None

        def force() -> Parts:
            with torch.enable_grad():
                return gradient(cost(), self.controlled.parameters)

        return self.controlled.propose(force(), force, window.duration, proposal)

    def _conclude(
        self,
        z: Any,
        transition: Transition,
        costate: Parts | None,
        memory: Memory,
        proposal: Proposal,
    ) -> Memory:
        """Step 5 of Algorithm 1: the costate's step and the input's, at the new weights."""
        modification = self.modification

        @torch.enable_grad()
        def again() -> Transition:
            return transition.again(z if modification is None else modification.network(z))

        final = again()
        held = costate or backward_from_rest(final, final.dt)
        if hasattr(self.costate, "conclude"):
            memory = self.costate.conclude(memory, final)
        if modification is not None and final.loss is not None:

            def force(step: Transition) -> Parts:
                return gradient(modification.index_of(z, step, held), self._modifier.parameters)

            self._modifier.propose(force(final), lambda: force(again()), transition.dt, proposal)
        return memory

    def _memories(self) -> dict[str, Memory]:
        memories = {"costate": self._costate_memory, "weights": self.controlled.memory}
        return memories | ({"modifier_weights": self._modifier.memory} if self.modification else {})

    def _tensors(self) -> dict[str, Tensor]:
        groups: dict[str, Mapping[str, Tensor]] = {
            **{name: module.state_dict() for name, module in self._modules.items()},
            "state": {str(index): part for index, part in enumerate(self._state)},
            **self._memories(),
            "totals": {"cost": self._cost, "duration": self._duration, "steps": self._guard.steps},
        }
        return {f"{g}.{name}": x for g, group in groups.items() for name, x in group.items()}

    def state_dict(self) -> dict[str, Tensor]:
        """A flat copy, tensors only, of everything that the next step depends on."""
        return {"version": torch.tensor(_STATE_VERSION), **copied(self._tensors())}

    @torch.no_grad()
    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        """Resume from `state_dict()`. If that does not fit this learner, nothing is changed."""
        saved = dict(saved)
        if (version := int(saved.pop("version", 0))) != _STATE_VERSION:
            raise ValueError(
                f"The saved learner has format version {version}, not {_STATE_VERSION}."
            )
        memories = self._memories()
        roots = tuple(f"{group}.{key}/" for group, memory in memories.items() for key in memory)
        fixed = {name: x for name, x in self._tensors().items() if not name.startswith(roots)}
        grown = [name for name in saved if name.startswith(roots)]
        if misfits := sorted(fixed.keys() ^ (saved.keys() - grown)) or [
            name for name, tensor in fixed.items() if tensor.shape != saved[name].shape
        ]:
            raise ValueError(f"The saved learner differs from this one in {', '.join(misfits)}.")
        for name, tensor in fixed.items():
            tensor.copy_(saved[name])
        for memory in memories.values():
            for key in [key for key in memory if "/" in key]:
                del memory[key]
        for name in grown:
            group, _, key = name.partition(".")
            memories[group][key] = saved[name].to(self._device, copy=True)


def _refilled(old: Tensor | None, new: Tensor) -> Tensor:
    """A copy of `new`, in the memory of `old` if it fits there."""
    if old is None or old.is_inference():
        return new.clone()
    own, needed = ((x.shape, x.stride(), x.dtype, x.device) for x in (old, new))
    return old.copy_(new) if own == needed else new.clone()
