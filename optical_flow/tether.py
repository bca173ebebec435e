"""A weight control that cannot wander far from where it started."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from learning_laws import WeightControl
from learning_laws.hamiltonian.transition import Memory


@dataclass(frozen=True)
class Tethered:
    """`control`, with a pull ẇ = −rate (w − w₀) back to the first weights."""

    control: WeightControl
    rate: float

    def init(self, weights: Tensor) -> Memory:
        return self.control.init(weights) | {"home": weights.clone()}

    def update(
        self, memory: Memory, weights: Tensor, gradient: Callable[[Tensor], Tensor], dt: float
    ) -> tuple[Tensor, Memory]:
        moved, changes = self.control.update(memory, weights, gradient, dt)
        return moved.lerp(memory["home"], -math.expm1(-self.rate * dt)), memory | changes
