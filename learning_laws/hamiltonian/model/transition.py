"""What a costate policy is shown of one step, and how it gives credit for several."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from learning_laws.hamiltonian.model.dynamics import Dynamics, Sample
from learning_laws.hamiltonian.model.loss import Score
from learning_laws.hamiltonian.model.parts import Parts, Terms, as_leaves, gradient
from learning_laws.hamiltonian.model.stepping import Linear


@dataclass(frozen=True)
class Transition:
    """One step of ẏ = f(y, w, z), from `start` to `end`, with its autograd graph.

    States are tuples of tensors here, even if the model's state is one tensor. `start` and `end`
    are leaves of the graph, so nothing is differentiated through the integrator.

    >>> class Watching(ll.QuasiSteady):
    ...     def update(self, memory, transition: ll.Transition):
    ...         print(transition.dt, transition.start)
    ...         return super().update(memory, transition)
    >>> model = ll.from_cell(nn.RNNCell(1, 1))
    >>> learner = ll.HamiltonianLearner(model, nn.MSELoss(), torch.zeros(1), costate=Watching())
    >>> output = learner.step(torch.ones(1), torch.ones(1), dt=0.5)
    0.5 (tensor([0.], requires_grad=True),)
    """

    dynamics: Dynamics
    """The model and the loss, with the method that steps them."""
    z: Any
    target: Any
    """What the prediction is scored against."""
    dt: float
    """The length of the step."""
    start: Parts
    end: Parts
    rate: Parts
    """f at `start`."""
    loss: Tensor | None
    """The sample's loss, or None if it has none."""

    @classmethod
    def taken(
        cls, dynamics: Dynamics, y: Parts, sample: Sample, graph: bool
    ) -> tuple["Transition", Score]:
        """The step from y, and its score."""
        start = as_leaves(dynamics.transport(y, sample.z))
        end, rate, score = dynamics.take(start, sample, graph)
        return cls(dynamics, *sample, start, end, rate, score.loss), score

    @property
    def linear(self) -> Linear:
        """The model's declared linear part, or zeros."""
        return self.dynamics.linear(self.start)

    @cached_property
    def loss_gradient(self) -> Parts:
        """∂ℓ/∂y, or zeros if the sample has no loss."""
        if not self.dynamics.scores_start:
            return gradient(self.loss, self.end)
        return self.by_state(self.loss)

    def by_state(
        self, loss: Tensor | None, terms: Terms | None = None, *, create_graph: bool = False
    ) -> Parts:
        """∂(loss + Σ p·x)/∂y, where y is the state at both ends of the step."""
        slopes = gradient(loss, self.start + self.end, terms, create_graph=create_graph)
        return tuple(map(torch.add, slopes[: len(self.start)], slopes[len(self.start) :]))

    def pullback(self, costate: Parts) -> Parts:
        """f_yᵀp at `start`."""
        differentiable = any(part.requires_grad for part in costate)
        return gradient(None, self.start, self.reaction(costate), create_graph=differentiable)

    @torch.enable_grad()
    def hamiltonian(self, costate: Parts) -> Tensor:
        """H = ℓ + p·f, with its graph."""
        assert self.loss is not None
        return sum(((p.detach() * f).sum() for p, f in self.reaction(costate)), self.loss)

    def hamiltonian_gradient(self, costate: Parts) -> Parts:
        """∂H/∂y = ℓ_y + f_yᵀp."""
        return tuple(map(torch.add, self.loss_gradient, self.pullback(costate)))

    def reaction(self, costate: Parts) -> Terms:
        """p·f."""
        return list(zip(costate, self.rate, strict=True))

    @torch.enable_grad()
    def again(self, z: object, state: Parts | None = None) -> "Transition":
        """This step at the weights now in the model and the input z, or resting at `state`."""
        start, end = (self.start, self.end) if state is None else (state, state)
        rate = self.dynamics.rate(start, z)
        loss = self.dynamics.score(start, end, rate, z, self.target).loss
        return Transition(self.dynamics, z, self.target, self.dt, start, end, rate, loss)


@dataclass(frozen=True)
class Window:
    """What a policy returns in place of p, to give the weights credit for several steps at once.

    The gradient of `cost()`, taken at the weights that the model then holds, stands for H_w, and
    acts on them for the time `duration`. If `cost` is None, they rest. `scores()` gives the
    predictions behind that cost, with their graphs, to a control that needs the loss's curvature.

    >>> class Resting:
    ...     def init(self, state):
    ...         return {}
    ...
    ...     def update(self, memory, transition):
    ...         return ll.Window(), memory
    >>> model = ll.from_cell(nn.RNNCell(1, 1))
    >>> learner = ll.HamiltonianLearner(model, nn.MSELoss(), torch.zeros(1), costate=Resting())
    >>> learner.step(torch.ones(1), torch.ones(1)).costate is None
    True
    """

    cost: Callable[[], Tensor] | None = None
    duration: float = 0.0
    scores: Callable[[], list[Score]] | None = None
