"""A problem's terms as a graph, and bounds on them along a path."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from optcontrol._core.types import Floats
from optcontrol.control.problem import ControlProblem
from optcontrol.control.trajectory.instance import Instance
from optcontrol.control.trajectory.path import Path
from optcontrol.graph.from_sympy import from_sympy
from optcontrol.graph.nodes import Node, inputs
from optcontrol.graph.program import Program
from optcontrol.integrate.posing.inputs import evaluate
from optcontrol.nonsmooth.features import Features

Curve = Callable[[np.ndarray], np.ndarray]

_PIECES = 8
_SHORTEST = 1e-12  # of the span
_MOST_CELLS = 2**14


class Graphs:
    """The inputs are the states, the controls, the time and the parameters."""

    def __init__(self, problem: ControlProblem) -> None:
        symbols = (*problem.states, *problem.controls, problem.time, *problem.parameters)
        self.inputs = inputs(len(symbols))
        self.variables = range(len(problem.states) + len(problem.controls))
        path = (*problem.path_equalities, *problem.path_inequalities)
        self.along = from_sympy([problem.running_cost, *problem.rates, *path], symbols)
        """The running cost, the rates, the equalities and the inequalities."""
        final = (*problem.final_equalities, *problem.final_inequalities)
        self.at_end = from_sympy([problem.terminal_cost, *final], symbols)


def columns_along(
    instance: Instance, path: Path, times: np.ndarray, shift: Floats = 0.0
) -> np.ndarray:
    """The inputs of the graphs."""
    return instance.columns(times, path(times)[: len(instance.lower)] + shift)


class Sampler:
    """Finds times at which to sample a path, so that nothing of interest lies between them."""

    def __init__(self, count: int, suspect: Callable[[Features], Sequence[Node]]) -> None:
        """From bounds on the first `count` inputs in a cell, `suspect` says whether to split it.

        Its data are the inputs from 4 · `count` on.
        """
        points = [inputs(3, count + 3 * k) for k in range(count)]
        features = Features(dict(zip(inputs(count), points, strict=True)), zeros=True)
        self._suspect = Program(suspect(features))

    def __call__(self, path: Curve, edges: np.ndarray, data: Sequence[float]) -> np.ndarray:
        """In each cell, the path is bounded by the Bézier points of a parabola."""
        found, cells = [edges], edges[None]
        while 0 < len(cells) <= _MOST_CELLS:
            left, right = cells[:, :-1].ravel(), cells[:, 1:].ravel()
            rows = path(np.concatenate([left, (left + right) / 2, right])).reshape(-1, 3, len(left))
            rows[:, 1] = 2 * rows[:, 1] - (rows[:, 0] + rows[:, 2]) / 2
            split = evaluate(self._suspect, [*rows[:, 0], *rows.reshape(-1, len(left)), *data]).any(
                1
            )
            split &= right - left > _SHORTEST * max(np.ptp(edges), abs(edges).max())
            cells = np.linspace(left[split], right[split], _PIECES + 1).T
            found.append(cells.ravel())
        return np.unique(np.concatenate(found))
