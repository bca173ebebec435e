"""How the weights answer the Hamiltonian H = ℓ + p·f."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

import optcontrol as oc
from learning_laws.hamiltonian.transition import Memory


class WeightControl(Protocol):
    """A rule for the weights, which it sees as one vector. It changes none of its arguments."""

    def init(self, weights: Tensor) -> Memory:
        """The memory before any learning."""

    def update(
        self, memory: Memory, weights: Tensor, gradient: Callable[[Tensor], Tensor], dt: float
    ) -> tuple[Tensor, Memory]:
        """The new weights and memory. `gradient(w)` is ∂H/∂w at this step's state and costate."""


@dataclass(frozen=True)
class WeightVelocity:
    """The weights are states too, and the control is their velocity, at a cost of m‖ẇ‖²/2.

    This is the closing proposal of "Continual Learning through Hamilton Equations". H is then
    least at an explicit velocity, so one backward pass a step is enough. With the weights' costate
    flipped to run forward, and damped at the rate θ = `friction`,

        ẇ = −p_w / m,    ṗ_w = θ (H_w − p_w).

    A fixed mass makes this SGD with momentum exp(−θ dt) and rate dt/m on the averaged gradient.
    An `adaptive` mass is `mass` times the root mean square of H_w, remembered at the rate
    `forgetting`, plus `epsilon`. That is Adam (Kingma and Ba, 2015), for steps of any length.
    """

    mass: float = 100.0
    friction: float = 0.1
    adaptive: bool = False
    forgetting: float = 1e-3
    epsilon: float = 1e-8

    def __post_init__(self) -> None:
        for name in ("mass", "friction", "forgetting", "epsilon"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be positive and finite, not {getattr(self, name)}.")

    def init(self, weights: Tensor) -> Memory:
        memory = {"costate": torch.zeros_like(weights)}
        if self.adaptive:
            memory |= {"power": torch.zeros_like(weights), "age": weights.new_zeros(())}
        return memory

    def update(
        self, memory: Memory, weights: Tensor, gradient: Callable[[Tensor], Tensor], dt: float
    ) -> tuple[Tensor, Memory]:
        force = gradient(weights)
        costate = _relax(memory["costate"], force, self.friction, dt)
        velocity = costate / -self.mass
        updated = {"costate": costate}
        if self.adaptive:
            power = _relax(memory["power"], force.square(), self.forgetting, dt)
            age = memory["age"] + dt
            # Both averages start from zero, and are divided by how far they have filled.
            spread = (power / -torch.expm1(-self.forgetting * age)).sqrt() + self.epsilon
            velocity = velocity / (spread * -torch.expm1(-self.friction * age))
            updated |= {"power": power, "age": age}
        moved = oc.step(lambda t, w: velocity, 0.0, weights, dt, method="euler", check=False)
        return moved, updated


def _relax(value: Tensor, goal: Tensor, rate: float, dt: float) -> Tensor:
    """The exact step of ẋ = rate (goal − x)."""
    system = oc.Semilinear(-rate, lambda t, x: rate * goal)
    return oc.step(system, 0.0, value, dt, method="exponential_euler", check=False)
