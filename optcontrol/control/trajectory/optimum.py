"""What `optimize` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import sympy as sp

from optcontrol._core.meshes import subdivided
from optcontrol._core.spans import within_span
from optcontrol._core.types import ArrayLike, Key
from optcontrol.control.trajectory.instance import Instance
from optcontrol.control.trajectory.path import Outcome, Path, Residuals
from optcontrol.graph.from_sympy import to_program
from optcontrol.integrate.posing.inputs import evaluate
from optcontrol.systems.expressions import MATRICES, as_entries, read_shape
from optcontrol.systems.ode import as_written

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PLOTTED_POINTS = 400


@dataclass(frozen=True, eq=False)
class Optimum:
    """A local minimum, if `success`, with the errors of its conditions in `residuals`.

    `state(s)`, `control(s)` and `costate(s)` take any times s and add a last axis. `best[x]` is any
    expression in the states, controls, costates, parameters and time, at the times `best.t`.
    """

    cost: float
    residuals: Residuals
    status: Outcome
    message: str
    transcription: str
    """"shooting" or "collocation": the one that gave this path."""
    iterations: int
    path: Path = field(repr=False)
    instance: Instance = field(repr=False)

    @property
    def success(self) -> bool:
        return self.status is Outcome.OPTIMAL

    @property
    def t_final(self) -> float:
        return float(self.path.edges[-1])

    @property
    def mesh(self) -> np.ndarray:
        """The edges of the collocation intervals or of the shooting arcs."""
        return self.path.edges.copy()

    @property
    def multipliers(self) -> np.ndarray:
        """ν, in the order of `Pontryagin.multipliers`."""
        return self.path.multipliers.copy()

    @cached_property
    def t(self) -> np.ndarray:
        """Times that resolve the path: several in each interval of the mesh."""
        edges = self.path.edges
        share = _PLOTTED_POINTS * np.diff(edges) / (edges[-1] - edges[0])
        return subdivided(edges, np.maximum(share, 4).astype(int))

    def state(self, times: ArrayLike) -> np.ndarray:
        return self._at(times)[..., : len(self.instance.problem.states)]

    def control(self, times: ArrayLike) -> np.ndarray:
        """Where it jumps, the value from then on."""
        n = len(self.instance.problem.states)
        return self._at(times)[..., n:-n]

    def costate(self, times: ArrayLike) -> np.ndarray:
        """The gradient of the cost to go by the state."""
        return self._at(times)[..., len(self.instance.lower) :]

    def hamiltonian(self, times: ArrayLike) -> np.ndarray:
        """ℓ + p · f, which is constant if the problem is autonomous."""
        return self.evaluate(self.instance.problem.pontryagin().control_hamiltonian, times)

    def evaluate(self, expression: Key, times: ArrayLike) -> np.ndarray:
        """An expression, or a variable by its name, at any times."""
        problem, times = self.instance.problem, self._within(times)
        variables = (*problem.states, *problem.controls, *problem.pontryagin().costates)
        inputs = (*variables, problem.time, *problem.parameters)
        if isinstance(expression, str):
            expression = problem.keys(inputs, "name").named(expression)
        if not isinstance(expression, (sp.Basic, *MATRICES)):
            raise TypeError(f"Expected a sympy expression, as in best[x], not {expression!r}.")
        columns = self.instance.columns(times, np.moveaxis(self._at(times), -1, 0))
        entries = as_entries(expression, map(as_written, inputs))
        program = to_program(map(problem.system.in_symbols, entries.flat), inputs)
        values = evaluate(program, [*columns])
        return values.reshape((*values.shape[:-1], *read_shape(entries)))[()]

    def __getitem__(self, expression: Key) -> np.ndarray:
        return self.evaluate(expression, self.t)

    def plot(self, *expressions: Key) -> Figure:
        """Draw the states, controls and costates, or the given expressions, against time."""
        from optcontrol.control.trajectory.plotting import plot_optimum

        title = f"cost {self.cost:.7g}" + f" ({self.status})" * (not self.success)
        return plot_optimum(self.instance, self.t, self.__getitem__, expressions, title)

    def _within(self, times: ArrayLike) -> np.ndarray:
        """A free final time is only as exact as the solve, so a little beyond it counts as it."""
        start, end = self.path.edges[0], self.path.edges[-1]
        return within_span(times, start, end, 1e-6 * (end - start) * self.instance.free_time)

    def _at(self, times: ArrayLike) -> np.ndarray:
        times = self._within(times)
        rows = self.path(times.ravel())
        for k, (lower, upper) in self.instance.turns.items():
            rows[k] = _wrapped(rows[k], lower, upper)
        return rows.T.reshape(*times.shape, len(rows))


def _wrapped(angle: np.ndarray, lower: float, upper: float) -> np.ndarray:
    """Turned to lie within the bounds. One that is at the lower bound but for noise stays there."""
    noise, start = 1e-6, np.clip(-np.pi, lower, upper - 2 * np.pi)
    turned = start - noise + (angle - start + noise) % (2 * np.pi)
    return np.clip(
        np.where((lower <= angle) & (angle < upper - noise), angle, turned), lower, upper
    )
