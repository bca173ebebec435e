"""Causal stand-ins for the costate.

The costate obeys ṗ = −ℓ_y − f_yᵀp backward from p(T) = 0, so it depends on samples that have not
arrived. A policy estimates it from those that have.
"""

from dataclasses import dataclass
from typing import Protocol

import torch

import optcontrol as oc
from learning_laws.hamiltonian.checks import require_positive
from learning_laws.hamiltonian.model.parts import Memory, Parts, numbered
from learning_laws.hamiltonian.model.stepping import adjoint, advance
from learning_laws.hamiltonian.model.transition import Transition, Window


class CostatePolicy(Protocol):
    """A rule for the costate. It changes none of its arguments, so that a step can be undone.

    Two more methods are optional. Each takes what `update` does, and returns only the memory:
    `observe` sees the steps with `learn=False`, and `conclude` sees each other step again, at the
    weights that it led to. A policy that returns only `Window`s, and does not differentiate the
    transition, may say `needs_graph = False`.

    >>> class OneStep:
    ...     def init(self, state):
    ...         return {}
    ...
    ...     def update(self, memory, transition):
    ...         return tuple(transition.dt * slope for slope in transition.loss_gradient), memory
    >>> model, costate = ll.from_cell(nn.RNNCell(1, 1)), OneStep()
    >>> learner = ll.HamiltonianLearner(model, nn.MSELoss(), torch.zeros(1), costate=costate)
    >>> learner.step(torch.ones(1), torch.ones(1), dt=0.1).prediction.shape
    torch.Size([1])
    """

    def init(self, state: Parts) -> Memory:
        """The memory at the start of a stream."""

    def update(self, memory: Memory, transition: Transition) -> tuple[Parts | Window, Memory]:
        """The costate at this step, shaped like the state, and the new memory."""


@dataclass(frozen=True)
class Forward:
    """The paper's policy: ṗ = −∂H/∂y, run forward from p = 0 (equations 18b and 21).

    The weights answer the costate so far, which then takes its step at the new weights. It grows
    as fast as the state decays, by 1 + c dt a step for ẏ = c (F − y). With p·f divided by
    `average`, as ℓ is by the number of pixels, it grows by 1 + c dt / average, and an
    `InputModification` can hold it near zero.

    `method="euler"` is equation 21. "imex_euler" and "exponential_euler" take the declared linear
    part implicitly or exactly; where c dt / average passes 1, only the latter follows the growth.

    >>> model, costate = ll.from_cell(nn.RNNCell(1, 1)), ll.Forward()
    >>> learner = ll.HamiltonianLearner(model, nn.MSELoss(), torch.zeros(1), costate=costate)
    >>> learner.step(torch.ones(1), torch.ones(1), dt=0.1).prediction.shape
    torch.Size([1])
    """

    average: float = 1.0
    method: str | oc.Stepper = "euler"

    def __post_init__(self) -> None:
        require_positive(self, "average")
        oc.get_stepper(self.method)

    def init(self, state: Parts) -> Memory:
        return numbered(_zeros(state))

    def update(self, memory: Memory, transition: Transition) -> tuple[Parts, Memory]:
        return self._averaged(tuple(memory.values())), memory

    def conclude(self, memory: Memory, transition: Transition) -> Memory:
        def rate(costate: Parts) -> Parts:
            return tuple(-x for x in transition.hamiltonian_gradient(self._averaged(costate)))

        linear = adjoint(transition.linear, -1 / self.average)
        return numbered(advance(rate, linear, tuple(memory.values()), transition.dt, self.method))

    def _averaged(self, costate: Parts) -> Parts:
        return tuple(part / self.average for part in costate)


@dataclass(frozen=True)
class Flipped:
    """The costate equation with its sign flipped, and damped: ṗ = gain ∂H/∂y − damping p.

    That is stable forward wherever the state is (Betti et al., "Hamiltonian Learning", 2024). The
    declared linear part and the damping are implicit. p then averages past losses, where the true
    costate averages future ones, so it gives no credit to earlier samples.

    >>> model, costate = ll.from_cell(nn.RNNCell(1, 1)), ll.Flipped(damping=2)
    >>> learner = ll.HamiltonianLearner(model, nn.MSELoss(), torch.zeros(1), costate=costate)
    >>> learner.step(torch.ones(1), torch.ones(1), dt=0.1).prediction.shape
    torch.Size([1])
    """

    damping: float = 1.0
    gain: float = 1.0

    def __post_init__(self) -> None:
        require_positive(self, "damping", or_zero=True)
        require_positive(self, "gain")

    def init(self, state: Parts) -> Memory:
        return numbered(_zeros(state))

    def update(self, memory: Memory, transition: Transition) -> tuple[Parts, Memory]:
        def rate(costate: Parts) -> Parts:
            slopes = zip(transition.hamiltonian_gradient(costate), costate, strict=True)
            return tuple(torch.sub(self.gain * x, p, alpha=self.damping) for x, p in slopes)

        linear = adjoint(transition.linear, self.gain, -self.damping)
        costate = advance(rate, linear, tuple(memory.values()), transition.dt, "imex_euler")
        return costate, numbered(costate)


def _zeros(state: Parts) -> Parts:
    return tuple(map(torch.zeros_like, state))
