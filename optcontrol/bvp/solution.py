"""What `solve_bvp` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from optcontrol._core.meshes import times_within
from optcontrol._core.spans import within_span
from optcontrol._core.types import Array, ArrayLike, Key
from optcontrol.bvp.polynomials import Spline
from optcontrol.integrate.posing.models import Model

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False)
class BoundaryValueSolution:
    """The path that `solve_bvp` found, with an estimate of its error.

    `y[k]` is the state at `t[k]`, `sol(s)` that at any times, and `sol[x]` any expression.

    The times are the mesh with each interval in six parts, so that they are enough for a plot.

    >>> sol = oc.solve_bvp(lambda t, y: [y[1], -2], (0, 1), {0: 0}, {0: 0}, guess=[0.0, 0.0])
    >>> sol(0.25).round(6)
    array([0.1875, 0.5   ])
    """

    mesh: np.ndarray
    error: np.ndarray
    """For each component, an estimate from above of its largest error."""
    residual: float
    """The largest residual of a boundary condition."""
    _path: Spline = field(repr=False)
    _model: Model = field(repr=False)

    @property
    def t(self) -> Array:
        times = np.append(times_within(self.mesh, np.arange(6) / 6), self.mesh[-1])
        return self._model.layout.ops.precise(times)

    @property
    def y(self) -> Array:
        return self(self.t)

    def __call__(self, times: ArrayLike) -> Array:
        return self._model.layout.ops.array(self._path(within_span(times, *self.mesh[[0, -1]])))

    def __getitem__(self, expression: Key) -> Array:
        return self._model.evaluate(expression, self.t, self.y)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_model": self._model.for_reading()}

    def __repr__(self) -> str:
        return (
            f"<BoundaryValueSolution of {len(self.error)} states on {len(self.mesh) - 1} "
            f"intervals, with error below {self.error.max():.1e}>"
        )

    def plot(self, *expressions: Key, ax: Axes | None = None) -> Axes:
        """Draw the states, or the given expressions, against time."""
        from optcontrol.integrate.output.plotting import plot_solution

        return plot_solution(self, self._model, expressions, ax)
