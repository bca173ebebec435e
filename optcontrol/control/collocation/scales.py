"""The sizes by which a nonlinear program is scaled, and against which its errors are measured."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from optcontrol.control.instance import Instance
from optcontrol.control.path import Path, magnitudes


class Scales(NamedTuple):
    variables: np.ndarray
    """The size of each state and control."""
    floor: np.ndarray
    """Below this, a variable is taken to be zero but for noise."""
    cost: float = 0.0
    """Zero if it is yet to be judged from the derivatives at the start."""

    @classmethod
    def judged(cls, instance: Instance, guess: Path) -> Scales:
        """From a guess, the values at both ends and the bounds."""
        n = len(instance.problem.states)
        points = guess(np.linspace(guess.edges[0], guess.edges[-1], 9))[:-n]
        if not np.isfinite(points).all():
            raise ValueError("The guess is not finite throughout the span.")
        points[:n, 0] = np.clip(points[:n, 0], *instance.initial)
        points[list(instance.targets), -1] = list(instance.targets.values())
        points[abs(points) < 1e-9 * abs(points).max()] = 0
        sizes, half = magnitudes(points), (instance.upper - instance.lower) / 2
        sizes = np.where(points.any(1) | (half == 0), sizes, np.minimum(sizes, half))
        return cls(sizes, 1e-3 * sizes)
