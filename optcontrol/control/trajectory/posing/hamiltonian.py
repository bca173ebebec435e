"""The Hamiltonian as a function of the controls alone, for trying many of them at each point."""

from __future__ import annotations

import operator
from functools import cached_property

import numpy as np

from optcontrol.backends.llvm.threaded import ThreadedFunction
from optcontrol.control.argmin import BranchAndBound
from optcontrol.control.problem import ControlProblem
from optcontrol.control.trajectory.posing.graphs import Graphs
from optcontrol.control.trajectory.posing.instance import Instance
from optcontrol.graph.derivatives import gradients
from optcontrol.graph.nodes import ZERO, inputs
from optcontrol.graph.traversal import dependents, ordered, substituted

_ROUNDING = 1e-12
_SWEEPS, _ON_CONSTRAINT = 16, 1e-9


class _Split:
    """The terms that the controls enter, as functions of those and of *coefficients*.

    The coefficients are the largest parts of the terms that no control enters.
    """

    def __init__(self, problem: ControlProblem) -> None:
        graphs, n = problem.derived(Graphs), len(problem.states)
        count, self.controls = len(graphs.inputs), len(problem.controls)
        varied = dependents(graphs.along, graphs.variables[n:])
        cost, *terms = (x if x in varied else ZERO for x in graphs.along)
        level = sum(map(operator.mul, inputs(n, count), terms), cost)
        last = n + len(problem.path_equalities)
        tied, limits = ([x for x in own if x in varied] for own in (terms[n:last], terms[last:]))
        outputs = [level, *tied, *limits]
        varied = dependents(outputs, graphs.variables[n:])
        parts = ordered(outputs, lambda x: x not in varied)
        fixed = [x for x in parts if x not in varied and x.value is None]
        self.coefficients = ThreadedFunction(fixed, count + n)
        """Takes the inputs of the graphs, and then the costates."""
        own = inputs(self.controls + len(fixed))
        given = graphs.inputs[n : n + self.controls]
        places = {x: y > 0 if x.boolean else y for x, y in zip([*given, *fixed], own, strict=True)}
        self._level, *constraints = substituted(outputs, places)
        self._tied, self._limits = constraints[: len(tied)], constraints[len(tied) :]
        self.values = ThreadedFunction(
            [self._level, *map(abs, self._tied), *self._limits], len(own)
        )

    @cached_property
    def equalities(self) -> list[ThreadedFunction]:
        """Each with its slopes."""
        rows = zip(self._tied, gradients(self._tied, range(self.controls)), strict=True)
        return [ThreadedFunction([c, *slopes], self.values.inputs) for c, slopes in rows]

    @cached_property
    def branch_and_bound(self) -> BranchAndBound:
        return BranchAndBound(self._level, self._limits, self.controls, self.coefficients.outputs)


class ControlHamiltonian:
    """ℋ at some points (y, u, p), up to a constant for each.

    Controls have the shape (m, …, points).
    """

    def __init__(self, instance: Instance, t: np.ndarray, points: np.ndarray) -> None:
        n, self._split = len(instance.problem.states), instance.derived(_Split)
        self.own, self.lower, self.upper = points[n:-n], instance.lower[n:], instance.upper[n:]
        columns = np.concatenate([instance.columns(t, points[:-n]), points[-n:]])
        self._coefficients = self._split.coefficients(columns)
        values = self._split.values(self._columns(self.own))
        self.level, self._allowed = values[0], np.maximum(values[1:], 0) + _ROUNDING

    def _columns(self, controls: np.ndarray) -> np.ndarray:
        columns = np.empty((self._split.values.inputs, *controls.shape[1:]))
        columns[: len(controls)] = controls
        columns[len(controls) :] = _along(self._coefficients, controls)
        return columns

    def __call__(self, controls: np.ndarray) -> np.ndarray:
        """It is ∞ where they break a constraint by more than the point's own control does."""
        values = self._split.values(self._columns(controls))
        barred = np.isnan(values[0]) | (values[1:] > _along(self._allowed, controls)).any(0)
        values[0][barred] = np.inf
        return values[0]

    def projected(self, controls: np.ndarray) -> np.ndarray:
        """Moved onto the equality constraints by Kaczmarz's method."""
        if not (equalities := self._split.equalities):
            return controls
        columns = self._columns(controls)
        with np.errstate(all="ignore"):
            for _ in range(_SWEEPS):
                settled = True
                for values in (equality(columns) for equality in equalities):
                    miss, slopes = values[0], values[1:]
                    columns[: len(controls)] -= miss / np.square(slopes).sum(0) * slopes
                    settled &= not (abs(miss) > _ON_CONSTRAINT).any()
                if settled:
                    break
        return columns[: len(controls)]

    def clipped(self, controls: np.ndarray) -> np.ndarray:
        """Moved within their bounds."""
        return np.minimum(np.maximum(controls.T, self.lower), self.upper).T

    def narrow_minima(self, noise: float) -> np.ndarray:
        """A control for each point, at any minimum that is too narrow for trials to find."""
        return self._split.branch_and_bound(self._coefficients, self.lower, self.upper, noise)


def _along(rows: np.ndarray, controls: np.ndarray) -> np.ndarray:
    return rows.reshape(len(rows), *[1] * (controls.ndim - 2), rows.shape[1])
