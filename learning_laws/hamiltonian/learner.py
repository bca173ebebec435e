"""The online learner of "Continual Learning through Hamilton Equations", section 3."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import optcontrol as oc
from learning_laws.hamiltonian.checks import require_rule
from learning_laws.hamiltonian.controls.controlled import ControlledWeights
from learning_laws.hamiltonian.controls.cost_to_come import CostToCome
from learning_laws.hamiltonian.controls.optimizers import (
    Scheduler,
    Weights,
    controlled_by,
)
from learning_laws.hamiltonian.controls.weights import DEFAULT_WEIGHTS
from learning_laws.hamiltonian.guard import Guard, Proposal
from learning_laws.hamiltonian.model.dynamics import Dynamics, Sample
from learning_laws.hamiltonian.model.inspection import Buffers, evaluating
from learning_laws.hamiltonian.model.loss import Score
from learning_laws.hamiltonian.model.modules import ModuleDynamics
from learning_laws.hamiltonian.model.parts import (
    Memory,
    Parts,
    State,
    copied,
    numbered,
    shaped_like,
)
from learning_laws.hamiltonian.model.transition import Transition, Window
from learning_laws.hamiltonian.model.trees import flat, snapshot
from learning_laws.hamiltonian.modes import autocast_only_in, eagerly, is_autocasting
from learning_laws.hamiltonian.modification import InputModification
from learning_laws.hamiltonian.policies.costates import CostatePolicy
from learning_laws.hamiltonian.policies.horizon import RecedingHorizon
from learning_laws.hamiltonian.policies.quasi_steady import backward_from_rest
from learning_laws.hamiltonian.saving import VERSION, Contents, version_of
from optcontrol.arguments import widest_float


@dataclass(frozen=True)
class LearnerOutput:
    """A prediction and its loss, both from before the sample was learned from.

    >>> learner = ll.HamiltonianLearner.from_module(nn.Linear(1, 1), nn.MSELoss())
    >>> output = learner.step(torch.ones(1), torch.zeros(1))
    >>> torch.allclose(output.loss, output.prediction**2)
    True
    """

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
    `from_module` makes a learner of an ordinary torch module.

    `weights` may also be a `Law`, a torch optimiser, or what makes one of the parameters, such as
    its class. What makes one gets the module instead, if its first argument is named `model`.
    `learner.weights` is then the optimiser, which takes one step for each sample, whatever `dt`.
    `scheduler` is a scheduler of it, or what makes one, and takes a step whenever the weights do.
    Complex weights need a torch optimiser.

    `model(y, z)` is ẏ, and w is the parameters of the model and the loss that are trainable at
    each step. So a layer may be frozen, unfrozen or replaced at any time, except under `LBFGS`.
    The state is a tensor or a tuple of tensors. The model may also have:

    - `linear`: the stiff linear part of ẏ, in any form that `optcontrol.Semilinear` takes.
      `model(y, z)` is still the whole of ẏ. A `method` that would amplify a decaying mode of
      this part is refused. Stiffness that is not declared is not checked.
    - `readout(y)`: the prediction, which is otherwise y.
    - `transport(y, z)`: a fixed map applied to the state before each step.

    The loss is `loss(prediction, target)`. It also gets `z`, and ẏ as `rate`, if it has parameters
    of those names, and an unsupervised loss leaves `target` out.

    An `InputModification`, as `modification`, replaces the input with a network's output.

    Under `torch.autocast` the model and the loss run in mixed precision, with no scaling of the
    loss, unless `Riccati` or Newton's method is used. A compiled module runs uncompiled under
    `CostToCome`, a modification, or a policy other than `RecedingHorizon` and
    `QuasiSteady(linear_only=True)`.

    >>> module = nn.Sequential(nn.GRU(1, 4), nn.Linear(4, 1))
    >>> learner = ll.HamiltonianLearner.from_module(module, nn.MSELoss())
    >>> losses = [learner.step(torch.ones(1), torch.ones(1)).loss for _ in range(10)]
    >>> bool(losses[-1] < losses[0])
    True
    """

    modification: InputModification | None = None

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., Tensor],
        state: State,
        method: str | oc.Stepper = "imex_euler",
        costate: CostatePolicy | None = None,
        weights: Weights | None = None,
        *,
        modification: InputModification | None = None,
        scheduler: Scheduler | None = None,
    ) -> None:
        self._assemble(Dynamics(model, loss, method, state), costate, weights, scheduler)
        if modification is not None:
            self.modification, modules = modification, {"modifier": modification.network}
            self._modifier = controlled_by(modification.weights, "input modification", modules)
            self._modules |= modules
        self.reset_state(state)

    @classmethod
    def from_module(
        cls,
        module: nn.Module,
        loss: Callable[..., Tensor],
        weights: Weights | None = None,
        *,
        costate: CostatePolicy | None = None,
        scheduler: Scheduler | None = None,
        state: State | Callable[[Any], State] | None = None,
        stateful: bool | None = None,
    ) -> "HamiltonianLearner":
        """A learner whose prediction is `module(x)`, and whose state is that of the module.

        These carry a state from one sample to the next:

        - Torch's recurrent layers and cells, alone or in an `nn.Sequential`. x is one time step,
          or, for a layer and with three axes, several.
        - A module whose `forward(x, state)` returns `(output, state)`. At rest it gets `state`,
          which is None unless it is given here, as tensors or as a function of x.
        - A module that calls recurrent layers on single time steps, without a state.

        Any other has no state, and each sample stands alone. `stateful` overrules that choice. Row
        i of each batch continues row i of the last, and a row that is new starts from zero.

        The first sample decides. A second argument is taken for a state if it is required, is named
        like one (`h`, `hidden`, `state`, `carry`), or comes back from the recurrent layers. A state
        kept in an attribute of the module is not seen or saved. Without a state, a tuple or dict x
        that fits the module's arguments is spread over them. One call is one step, whatever `dt`.
        """
        learner = cls.__new__(cls)
        dynamics = ModuleDynamics(module, loss, state, stateful)
        learner._assemble(dynamics, costate, weights, scheduler)
        learner.reset_state()
        return learner

    def _assemble(
        self,
        dynamics: Dynamics,
        costate: CostatePolicy | None,
        weights: Weights | None,
        scheduler: Scheduler | None,
    ) -> None:
        self.dynamics, self.model = dynamics, dynamics.model
        self.costate = costate or RecedingHorizon()
        require_rule("costate", self.costate, "RecedingHorizon()")
        self._modules = {"model": self.model}
        if dynamics.loss.module not in (None, self.model):
            self._modules["loss"] = dynamics.loss.module
        if weights is None:
            weights = getattr(self.costate, "default_weights", DEFAULT_WEIGHTS)
        self.controlled = controlled_by(weights, "weights", dict(self._modules), scheduler)
        self.weights, dynamics.parameters = self.controlled.control, self.controlled.parameters
        self._device = next(p for x in self._modules.values() for p in x.parameters()).device
        precise = widest_float(self._device)
        self._guard = Guard(self._device, precise)
        self._cost = torch.zeros((), dtype=precise, device=self._device)
        self._duration = torch.zeros_like(self._cost)
        self._initial: Parts = ()
        self._state: Memory = {}
        self._costate_memory: Memory = {}

    @property
    def state(self) -> State:
        """A copy of y. For a module at rest, or one that has no state, it is None."""
        return snapshot(self.dynamics.as_state(tuple(self._state.values())))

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
            self._initial = snapshot(self.dynamics.as_parts(state))
        self._state = _refilled(self._state, numbered(self._initial))
        self._costate_memory = _refilled(self._costate_memory, self.costate.init(self._initial))

    def predict(self, z: object, dt: float = 1.0) -> Any:
        """What the next step would predict from `z`, in evaluation mode. Nothing is changed."""
        dt, y = _checked(dt), tuple(self._state.values())
        with torch.inference_mode(False), self._precision(), evaluating(*self._modules.values()):
            self.dynamics.require_stable(y, dt)
            return snapshot(self.dynamics.predict(y, self._modified(z), dt))

    def step(
        self,
        z: object,
        target: object = None,
        dt: float = 1.0,
        learn: bool = True,
        *,
        check: bool = True,
    ) -> LearnerOutput:
        """Hold the input `z` for a time `dt`, predict, and then learn from the loss.

        `learn=False` moves the state and no weights, as does a sample that lacks the `target` that
        the loss needs. Dropout and batch statistics follow the module's own mode.

        A step that is not finite changes nothing, and raises `DivergenceError`. With
        `check=False` the error waits for `check()`. The step then never reads the device under
        `Forward`, `Flipped` or `QuasiSteady(linear_only=True)`, with `WeightVelocity`.
        """
        if torch.is_inference_mode_enabled():  # which enable_grad does not undo
            with torch.inference_mode(False):
                sample = snapshot(z), snapshot(target), dt
                return HamiltonianLearner.step(self, *sample, learn, check=check)
        proposal = Proposal(self._device, wait=check)
        with self._precision(), self._compilation(), torch.no_grad(), proposal:
            with Buffers(self._modules.values()) as buffers:
                transition, score = self._take(z, target, _checked(dt), learn, proposal)
                # Only the prediction counts toward buffers, however often learning calls the model.
                proposal.write(buffers.tensors, buffers.values())
                costate = self._learn(z, transition, learn, proposal)
            # These may be views of tensors that the commit overwrites.
            prediction, loss, costate = snapshot((score.prediction, score.loss, costate))
            self._guard.commit(proposal)
        if check:
            self.check()
        return LearnerOutput(prediction, loss, transition.z, costate)

    def check(self) -> None:
        """Raise `DivergenceError` if a step has been discarded since the last check."""
        self._guard.check()

    @property
    def _needs_graph(self) -> bool:
        return getattr(self.costate, "needs_graph", True)

    def _precision(self) -> AbstractContextManager:
        if not is_autocasting(self._device):
            return nullcontext()
        exact = any(getattr(rule, "full_precision", False) for rule in (self.costate, self.weights))
        return autocast_only_in(self.dynamics, self._device, enabled=not exact)

    def _compilation(self) -> AbstractContextManager:
        once = not self._needs_graph or getattr(self.costate, "linear_only", False)
        if once and self.modification is None and not isinstance(self.weights, CostToCome):
            return nullcontext()
        return eagerly()

    def _modified(self, z: object) -> object:
        if self.modification is None:
            return z
        with self.dynamics.autocast():
            return self.modification.network(z)

    def _take(
        self, z: object, target: object, dt: float, learn: bool, proposal: Proposal
    ) -> tuple[Transition, Score]:
        """Predict, and propose the next state and the risk."""
        dynamics, y, z = self.dynamics, tuple(self._state.values()), self._modified(z)
        dynamics.require_stable(y, dt)
        graph = learn and (self._needs_graph or not dynamics.has_state(z))
        transition, score = Transition.taken(dynamics, y, Sample(z, target, dt), graph)
        proposal.require("state", transition.end)
        if dynamics.fixed_shapes:
            proposal.write(y, transition.end)
        elif transition.end:
            proposal.replace(self._state, numbered(transition.end))
        if score.loss is not None:
            cost = torch.add(self._cost, score.loss, alpha=dt)
            proposal.require("loss", (cost,))
            proposal.write((self._cost, self._duration), (cost, self._duration + dt))
        elif not transition.end:  # nothing else would keep a NaN out of the buffers
            outputs = (x for x in flat(score.prediction) if isinstance(x, Tensor))
            proposal.require("state", (x.nan_to_num(math.nan, 0, 0) for x in outputs))
        return transition, score

    def _learn(
        self, z: object, transition: Transition, learn: bool, proposal: Proposal
    ) -> State | None:
        """Propose the policy's memory and the weights. Returns p, if there is one."""
        costate, memory = None, self._costate_memory
        if restarts := self._needs_graph and self._reshapes(transition):
            memory = copied(self.costate.init(transition.end))
        if learn:
            self._follow_parameters()
        if not transition.start and (self._needs_graph or not transition.end):
            if learn and transition.loss is not None:  # with no state to go with p, H is the loss
                sample = Sample(transition.z, transition.target, transition.dt)
                scores = partial(self.dynamics.replay, (), [sample], [True])
                window = Window(_hamiltonian(transition, ()), transition.dt, scores)
                self.controlled.propose(window, transition.loss, proposal)
        elif learn:
            costate, memory = self._lower_hamiltonian(z, transition, memory, proposal)
        elif hasattr(self.costate, "observe"):
            memory = self.costate.observe(memory, transition)
        if restarts:
            proposal.replace(self._costate_memory, memory)
        elif memory is not self._costate_memory:
            proposal.remember("costate", self._costate_memory, memory)
        return None if costate is None else self.dynamics.as_state(costate)

    def _reshapes(self, transition: Transition) -> bool:
        return [x.shape for x in transition.end] != [x.shape for x in self._state.values()]

    def _follow_parameters(self) -> None:
        for controlled in self._controls().values():
            if not controlled.follow():
                raise ValueError(
                    f"Every parameter of the {controlled.owner} is frozen, so nothing can be "
                    "learned. Use learn=False."
                )
        self.dynamics.parameters = self.controlled.parameters

    def _lower_hamiltonian(
        self, z: object, transition: Transition, memory: Memory, proposal: Proposal
    ) -> tuple[Parts | None, Memory]:
        given, memory = self.costate.update(memory, transition)
        costate = moved = None
        concludes = self.modification is not None or hasattr(self.costate, "conclude")
        propose = partial(self.controlled.propose, proposal=proposal, needed=concludes)
        if not isinstance(given, Window):
            costate = shaped_like(transition.end, given, "The costate")
            proposal.require("costate", costate)
            if transition.loss is not None:
                window = Window(_hamiltonian(transition, costate), transition.dt)
                moved = propose(window, transition.hamiltonian(costate))
        elif given.cost is not None:
            moved = propose(given, None)
        if concludes:
            with nullcontext() if moved is None else self.controlled.holding(moved):
                memory = self._conclude(z, transition, costate, memory, proposal)
        return costate, memory

    def _conclude(
        self,
        z: object,
        transition: Transition,
        costate: Parts | None,
        memory: Memory,
        proposal: Proposal,
    ) -> Memory:
        """Step 5 of Algorithm 1: the costate's step and the input's, at the new weights."""
        modification = self.modification

        @torch.enable_grad()
        def again() -> Transition:
            return transition.again(self._modified(z))

        final = again()
        held = costate or backward_from_rest(final, final.dt)
        if hasattr(self.costate, "conclude"):
            memory = self.costate.conclude(memory, final)
        if modification is not None and final.loss is not None:
            window = Window(lambda: modification.index_of(z, again(), held), transition.dt)
            self._modifier.propose(window, modification.index_of(z, final, held), proposal)
        return memory

    def _controls(self) -> dict[str, ControlledWeights]:
        modifier = {} if self.modification is None else {"modifier_weights": self._modifier}
        return {"weights": self.controlled, **modifier}

    def _contents(self, version: int = VERSION) -> Contents:
        """Version 1 knew nothing of a loss's own parameters."""
        modules = {k: x for k, x in self._modules.items() if k != "loss" or version > 1}
        self.controlled.follow({k: modules[k] for k in self.controlled.modules if k in modules})
        totals = {"cost": self._cost, "duration": self._duration, "steps": self._guard.steps}
        memories = {"state": self._state, "costate": self._costate_memory, "totals": totals}
        batched = {"state", "costate"} if self._needs_graph else {"state"}
        resizable = set() if self.dynamics.fixed_shapes else batched
        return Contents(modules, memories, self._controls(), resizable, self._device)

    def state_dict(self) -> dict[str, Tensor]:
        """A flat copy, tensors only, of everything that the next step depends on.

        It suits `torch.save`, safetensors and `torch.distributed.checkpoint`. Lazy layers need one
        `predict` before it.
        """
        return self._contents().saved()

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        """Resume from `state_dict()`. If that does not fit this learner, nothing is changed."""
        self._contents(version_of(saved)).load(saved)


def _checked(dt: float) -> float:
    if not 0 < (dt := float(dt)) < math.inf:
        raise ValueError(f"dt must be positive and finite, not {dt}.")
    return dt


def _hamiltonian(transition: Transition, costate: Parts) -> Callable[[], Tensor]:
    """H as a function of the weights in the model."""
    return lambda: transition.again(transition.z).hamiltonian(costate)


def _refilled(old: Memory, new: Memory) -> Memory:
    """A copy of `new`, in the tensors of `old` where it fits them."""
    result = copied(new)
    for name in old.keys() & new.keys():
        own, needed = ((x.shape, x.stride(), x.dtype, x.device) for x in (old[name], result[name]))
        if own == needed and not old[name].is_inference():
            result[name] = old[name].copy_(result[name])
    return result
