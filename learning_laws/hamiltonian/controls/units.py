"""The units of a stream's loss and targets, estimated as it goes."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from learning_laws.hamiltonian.controls.expansion import Expansion

_RECENT = 10  # early errors are large, so their averages span only the last tenth of the stream
_DWARFED = 0.1  # targets of the outputs' own order of magnitude are simply learned


class Units(NamedTuple):
    """Running means. The goal is the output that the loss asks for, o − g/h, such as a target."""

    steps: float = 0.0
    loss: float = 0.0
    """Of |ℓ|."""
    power: float = 0.0
    """Of ‖g‖²."""
    curvature: float = 0.0
    """Of the trace of h."""
    error: float = 0.0
    """Of the mean square of o − goal."""
    goal: float = 0.0
    goal_squared: float = 0.0
    first_loss: float = 0.0
    """This and the rest are no means, but say how much of the first readout is kept."""
    degree: float = 0.0
    """The first loss grew as this power of the readout."""
    gain: float = 0.0

    def seen(self, step: Expansion, curvature: float, forgetting: float) -> Self:
        recent = max(forgetting, _RECENT / (self.steps + _RECENT))
        lasting = max(forgetting, 1 / (self.steps + 1))
        power, size = float(step.slope @ step.slope), len(step.slope)
        curvature = _toward(self.curvature, curvature, recent)
        length = size / curvature if curvature else 0.0
        goal = torch.sub(step.outputs, step.slope, alpha=length)
        return type(self)(
            self.steps + 1,
            _toward(self.loss, abs(step.loss), recent),
            _toward(self.power, power, recent),
            curvature,
            _toward(self.error, power * length * length / size, recent),
            _toward(self.goal, float(goal.mean()), lasting),
            _toward(self.goal_squared, float(goal @ goal) / size, lasting),
            self.first_loss,
            self.degree,
            self.gain,
        )

    def with_gain(
        self, step: Expansion, gradient: Tensor, weights: Tensor, readout: Tensor
    ) -> Self:
        """A first readout whose outputs dwarf the targets is scaled down to the largest so far.

        The loss without a readout gives the targets' size. `readout` is its part of the weights.
        """
        if self.gain == 1 or not (self.first_loss or step.loss):
            return self
        degree = self.degree or min(2.0, max(1.0, float(gradient @ readout) / step.loss))
        first = self.first_loss or step.loss
        share = step.loss_at(weights - readout) / first
        gain = max(self.gain, share ** (1 / degree)) if first > 0 and 0 <= share < 1 else 1.0
        gain = gain if self.first_loss or gain < _DWARFED else 1.0
        return self._replace(first_loss=first, degree=degree, gain=gain)

    @property
    def dispersion(self) -> float:
        """The φ at which the variance of g/φ is the mean of h/φ, as for a log-likelihood."""
        return self.power / self.curvature if self.curvature else 0.0

    def of_weights(self, parameters: tuple[Tensor, ...], readout: set[Tensor]) -> list[float]:
        """A readout's bias has the goals' size, its matrix their spread, and all else 1."""
        size = math.sqrt(self.goal_squared + self.error)
        spread = math.sqrt(max(0.0, self.goal_squared - self.goal * self.goal))
        matrix = spread if any(p.ndim < 2 for p in readout) else size
        return [1.0 if p not in readout else size if p.ndim < 2 else matrix for p in parameters]


def _toward(mean: float, value: float, share: float) -> float:
    return mean + share * (value - mean)
