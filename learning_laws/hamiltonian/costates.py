"""Causal stand-ins for the costate.

The costate obeys ṗ = −ℓ_y − f_yᵀp backward from p(T) = 0, so it depends on samples that have not
arrived. A policy estimates it from those that have.
"""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import torch

import optcontrol as oc
from learning_laws.hamiltonian.dynamics import Parts
from learning_laws.hamiltonian.transition import Memory, Transition


class CostatePolicy(Protocol):
    """A rule for the costate. It changes none of its arguments, so that a step can be undone."""

    def init(self, state: Parts) -> Memory:
        """The memory at the start of a stream."""

    def update(self, memory: Memory, transition: Transition) -> tuple[Parts, Memory]:
        """The costate at this step, shaped like the state, and the new memory."""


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
    """

    horizon: float = 1e6
    linear_only: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.horizon < math.inf:
            raise ValueError(f"horizon must be positive and finite, not {self.horizon}.")

    def init(self, state: Parts) -> Memory:
        return {}

    def update(self, memory: Memory, transition: Transition) -> tuple[Parts, Memory]:
        forcing = transition.loss_gradient

        def reversed_rate(t: Any, costate: Parts) -> Parts:
            return tuple(map(torch.add, forcing, transition.pullback(costate)))

        system: Any = reversed_rate
        if self.linear_only:
            linear = transition.dynamics.linear(forcing, transposed=True)
            if linear is None:
                raise ValueError("QuasiSteady(linear_only=True) needs a model that has `linear`.")
            system = oc.Semilinear(linear, lambda t, costate: forcing)
        method = "imex_euler" if self.linear_only else "backward_euler"
        zero = tuple(map(torch.zeros_like, forcing))
        return oc.step(system, 0.0, zero, self.horizon, method=method, check=False), memory
