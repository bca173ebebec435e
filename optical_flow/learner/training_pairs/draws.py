"""Random numbers that are the same on every device, and that a CUDA graph can replay."""

import math

import numpy as np
from torch import Tensor

from optical_flow.devices import constant

_PERIOD = 2**31


class Draws:
    """Numbers from an integer on the device: multiples of square roots, scrambled."""

    def __init__(self, number: Tensor) -> None:
        multipliers = constant(_multipliers, on=number.device).long()
        turns = multipliers * (number % _PERIOD) % _PERIOD
        self._left = (turns * (turns % 1021 + 1) % _PERIOD).float() * (2 / _PERIOD) - 1

    def uniform(self, *shape: int) -> Tensor:
        """In [−1, 1)."""
        count = math.prod(shape)
        drawn, self._left = self._left[:count], self._left[count:]
        return drawn.view(shape)

    def log_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return (self.uniform(*shape) * (math.log(high / low) / 2)).exp_() * math.sqrt(low * high)

    def chance(self, share: float, *shape: int) -> Tensor:
        return self.uniform(*shape) < 2 * share - 1


def _multipliers() -> np.ndarray:
    """The CPU makes them, since devices round square roots apart."""
    return np.sqrt(np.arange(2, 2048, 4, dtype=np.float32)) % 1 * _PERIOD
