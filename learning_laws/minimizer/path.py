"""What `Action.minimize` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike

import optcontrol as oc
from optcontrol.arguments import to_host

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PLOT_POINTS = 500


@dataclass(frozen=True, eq=False, repr=False)
class Path:
    """The path that minimises an action, as `Action.minimize` finds it.

    `path(s)` is q at any times s, and `path(s, derivative=1)` is q̇.

    Time is the first axis, and the others are those of `q0`. Values are in float64: tensors on
    its device if `q0` is a tensor, and numpy arrays otherwise.

    >>> action = ll.decaying_action(0.1, potential=lambda t, q: q**2 / 2)
    >>> round(float(action.minimize(t_span=(0, 5), q0=1, v0=0)(1)), 4)
    0.698
    """

    solution: oc.BoundaryValueSolution | oc.Solution
    """Of the law as a first-order system."""
    _columns: list[np.ndarray]
    """For each derivative, where it lies in that system's state."""
    _like: np.ndarray | torch.Tensor

    @property
    def t(self) -> np.ndarray:
        """The times that the solver chose."""
        return to_host(self.solution.t)

    @property
    def q(self) -> Any:
        """The path at the times `t`."""
        return self(self.t)

    def __call__(self, times: ArrayLike, derivative: int = 0) -> Any:
        if derivative not in range(len(self._columns)):
            raise ValueError(
                f"This path has derivatives from 0 to {len(self._columns) - 1}, not {derivative}."
            )
        times = to_host(times)
        values = self.solution(times)[..., self._columns[derivative]]
        values = values.reshape((*times.shape, *self._like.shape))
        if isinstance(self._like, torch.Tensor):
            return self._like.new_tensor(values)
        return values[()]

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw each weight against time."""
        import matplotlib.pyplot as plt

        ax = ax or plt.subplots(layout="constrained")[1]
        times = np.union1d(self.t, np.linspace(self.t[0], self.t[-1], _PLOT_POINTS))
        ax.plot(times, to_host(self(times)).reshape(len(times), -1))
        ax.set(xlabel="$t$", ylabel="$q$")
        return ax

    def __repr__(self) -> str:
        size = len(self._columns[0])
        return f"<Path of {size} weight{'s' * (size > 1)} from {self.t[0]:g} to {self.t[-1]:g}>"
