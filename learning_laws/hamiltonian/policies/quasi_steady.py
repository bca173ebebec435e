"""The costate at rest, which gives the gradient of the loss at the model's equilibrium."""

from dataclasses import dataclass

import torch

from learning_laws.hamiltonian.checks import require_positive
from learning_laws.hamiltonian.model.parts import Memory, Parts
from learning_laws.hamiltonian.model.stepping import adjoint, advance, apply
from learning_laws.hamiltonian.model.transition import Transition
from learning_laws.hamiltonian.policies.adjoint_system import solve_adjoint


@dataclass(frozen=True)
class QuasiSteady:
    """The costate at rest: ṗ = 0, so f_yᵀp = −ℓ_y.

    This is exact when the state settles faster than the stream changes, and H_w is then the
    gradient of the loss at the model's equilibrium. It gives no credit to earlier samples.

    p is one implicit step, of length `horizon`, of the costate equation in reversed time:
    (I/horizon − f_yᵀ) p = ℓ_y. The horizon therefore matters only to modes that decay more slowly
    than that, and keeps p finite where f_y is singular.

    With `linear_only`, the model's declared linear part stands in for f_y. That is exact for
    ẏ = Ly + N(w, z), needs no Jacobian, and causes no host synchronisation.

    >>> model, costate = ll.from_cell(nn.RNNCell(1, 1)), ll.QuasiSteady()
    >>> learner = ll.HamiltonianLearner(model, nn.MSELoss(), torch.zeros(1), costate=costate)
    >>> learner.step(torch.ones(1), torch.ones(1), dt=0.1).prediction.shape
    torch.Size([1])
    """

    horizon: float = 1e6
    linear_only: bool = False

    def __post_init__(self) -> None:
        require_positive(self, "horizon")

    def init(self, state: Parts) -> Memory:
        return {}

    def update(self, memory: Memory, transition: Transition) -> tuple[Parts, Memory]:
        if self.linear_only:
            if not transition.dynamics.declares_linear:
                raise ValueError("QuasiSteady(linear_only=True) needs a model that has `linear`.")
            return backward_from_rest(transition, self.horizon), memory
        forcing = transition.loss_gradient
        if transition.loss is None or not any(part.numel() for part in forcing):
            return forcing, memory
        return solve_adjoint(transition.rate, transition.start, 1 / self.horizon, forcing), memory


def backward_from_rest(transition: Transition, duration: float) -> Parts:
    """One step back from p = 0, with only the declared linear part: (I/duration − Lᵀ) p = ℓ_y."""
    forcing, linear = transition.loss_gradient, adjoint(transition.linear)

    def rate(costate: Parts) -> Parts:
        return tuple(map(torch.add, forcing, map(apply, linear, costate)))

    rest = tuple(map(torch.zeros_like, forcing))
    return advance(rate, linear, rest, duration, "imex_euler", forcing)
