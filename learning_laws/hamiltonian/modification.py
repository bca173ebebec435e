"""Changing the input so that the costate stays at rest."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from learning_laws.hamiltonian.checks import require_positive
from learning_laws.hamiltonian.controls.optimizers import Weights
from learning_laws.hamiltonian.controls.weights import DEFAULT_WEIGHTS
from learning_laws.hamiltonian.model.parts import Parts
from learning_laws.hamiltonian.model.transition import Transition
from learning_laws.hamiltonian.model.trees import leaves


@dataclass(frozen=True)
class InputModification:
    """A network G whose output replaces the input, for the model and for the loss.

    A costate that starts at zero and stays there meets p(T) = 0. So after each step `weights` moves
    G's own weights down equation 19 of "Continual Learning through Hamilton Equations",

        Υ = (‖z − G(z)‖² + penalty ‖∂H/∂y‖²) / 2P,

    with P the size of the first tensor in z. G returns the structure that it is given. Override
    `index` for another Υ.

    >>> model, G = ll.from_cell(nn.RNNCell(3, 1)), ll.InputModification(nn.Linear(3, 3))
    >>> learner = ll.HamiltonianLearner(model, nn.MSELoss(), torch.zeros(1), modification=G)
    >>> learner.step(torch.ones(3), torch.ones(1)).input.shape
    torch.Size([3])
    """

    network: nn.Module
    penalty: float = 1.0
    weights: Weights = DEFAULT_WEIGHTS

    def __post_init__(self) -> None:
        require_positive(self, "penalty", or_zero=True)

    def index(self, z: Any, modified: Any, slope: Parts) -> Tensor:
        """Υ, from the input before and after G, and ∂H/∂y."""
        before, after = (
            {path: x for path, x in leaves(tree, "z").items() if isinstance(x, Tensor)}
            for tree in (z, modified)
        )
        expected, found = ({k: tuple(x.shape) for k, x in d.items()} for d in (before, after))
        if found != expected or not expected:
            raise ValueError(
                f"The modified input must have the tensors of the input, {expected}, not {found}."
            )
        changes = [x - after[path] for path, x in before.items() if x.is_floating_point()]
        distance, push = (sum(x.square().sum() for x in parts) for parts in (changes, slope))
        size = next(iter(before.values())).numel()
        return torch.as_tensor(distance + self.penalty * push) / (2 * size)

    @torch.enable_grad()
    def index_of(self, z: object, transition: Transition, costate: Parts) -> Tensor:
        """Υ, with its graph, for a step whose input is G(z)."""
        slope = transition.by_state(
            transition.loss, transition.reaction(costate), create_graph=True
        )
        return self.index(z, transition.z, slope)
