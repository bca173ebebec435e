"""The terms of the nonlinear program, with exact sparse derivatives, compiled for all meshes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import sympy as sp

from optcontrol.backends.llvm.function import NativeFunction
from optcontrol.control.problem import ControlProblem
from optcontrol.control.trajectory.collocation.polynomials import DEGREE
from optcontrol.control.trajectory.collocation.slacks import Slacks
from optcontrol.control.trajectory.graphs import Graphs
from optcontrol.control.trajectory.switches import Switches
from optcontrol.graph.derivatives import derivative, jacobian
from optcontrol.graph.nodes import ZERO, Node, inputs
from optcontrol.graph.program import Program
from optcontrol.graph.traversal import inputs_read, substituted

MESH_DATA = 10
"""A node's first data: the coefficients of its time and of its interval's length, its place and
weight in the interval, the length of its phase over the interval's, and the least that may be."""


class Differentiated:
    """Scalars with their Jacobian, and the lower Hessian of their weighted sum.

    Both functions take the rows (variables, data, one multiplier for each scalar).
    """

    def __init__(
        self, outputs: Sequence[Node], variables: int, data: int, lanes: int | None = None
    ) -> None:
        self.count, self.variables = len(outputs), variables
        multipliers = inputs(self.count, variables + data)
        slopes, weighted = _entries(outputs, variables), [ZERO] * variables
        for (i, j), slope in slopes.items():
            weighted[j] += multipliers[i] * slope
        curvatures = {(i, j): x for (i, j), x in _entries(weighted, variables).items() if j <= i}
        self.jacobian, self.hessian = (
            np.array(list(entries), int).reshape(-1, 2).T for entries in (slopes, curvatures)
        )
        """The rows and the columns of the entries."""
        rows = variables + data + self.count
        self.first = NativeFunction(Program([*outputs, *slopes.values()]), rows, lanes)
        self.second = NativeFunction(Program([*curvatures.values()]), rows, lanes)


def _entries(outputs: Sequence[Node], variables: int) -> dict[tuple[int, int], Node]:
    """Those of the Jacobian that are not zero, by row and column."""
    found = zip(*jacobian(outputs, range(variables)), strict=True)
    return {(i, j): entry for i, j, entry in found if entry.value != 0}


class Terms:
    """What a node contributes, (h w ℓ, h w f, path constraints), and the end, (g, constraints).

    A node's time and its interval's length are linear in two unknown times: see `FreeTimes`. An
    interval's unknowns lie in a window: the state at its left edge, the controls, then the state at
    each node.

    A control that enters linearly is a line on each interval, so that it keeps its bounds between
    the nodes and does not ring on a singular arc. Any other has a value at each node, as has the
    slack of a kink along the path. A kink at the end has one slack.
    """

    def __init__(
        self,
        problem: ControlProblem,
        free_time: bool,
        moving: tuple[sp.Symbol, ...],
        slacks: tuple[Slacks, Slacks],
        straight: bool,
        switching: bool,
        frozen: bool,
        frozen_end: bool,
    ) -> None:
        """`moving` are the signals whose time of reading depends on an unknown time.

        `straight` makes a line of every control that can be one. If `frozen`, the modes of the
        switches are data, and a constraint follows for each that keeps the path on its side. If
        `switching`, times within the span are unknown, and the last constraint keeps them in order.
        """
        n, graphs = len(problem.states), problem.derived(Graphs)
        self.equalities = len(problem.path_equalities)
        self.slacks, self.end_slacks = slacks
        self.switches = switches = problem.derived(Switches, self.slacks.terms)
        along = [*switches.frozen, *switches.sides] if frozen else [*self.slacks.terms]
        tied = inputs_read(graphs.along[1 + n :][: self.equalities])
        limited = inputs_read([*graphs.along[1 + n :], *switches.sides * frozen])
        self.linear = [
            (straight and k not in tied)
            or (k not in limited and _are_affine(graphs.along[: 1 + n], k))
            for k in graphs.variables[n:]
        ]
        linear = dict(zip(graphs.inputs[n:], self.linear, strict=False))
        linear |= dict.fromkeys(self.slacks.inputs, False)
        places, width = [], n
        for is_line in linear.values():
            if is_line:
                places += [np.full(DEGREE, width), np.full(DEGREE, width + 1)]
            else:
                places.append(width + np.arange(DEGREE))
            width += 2 if is_line else DEGREE
        self.width = width + DEGREE * n
        places = [*(width + k + n * np.arange(DEGREE) for k in range(n)), *places]
        self.timed = 2 if switching else int(free_time)
        self.places = np.array(
            places + [np.full(DEGREE, self.width + k) for k in range(self.timed)]
        )
        """(variables, nodes): where in the window each lies. The unknown times come just after."""

        count, known = len(self.places), 1 + len(problem.parameters) + 2 * len(moving)
        modes = switches.modes * frozen
        data = inputs(MESH_DATA + known + len(modes), count)
        fraction, weight, stretch, shortest = data[6:MESH_DATA]
        unknowns, values = iter(inputs(count)), {}
        for x in (*graphs.inputs[:n], *linear):
            values[x] = next(unknowns)
            if linear.get(x):
                values[x] = (1 - fraction) * values[x] + fraction * next(unknowns)
        time, step = data[0 if self.timed else MESH_DATA], data[3]
        for k, unknown in enumerate(unknowns):
            time, step = time + data[1 + k] * unknown, step + data[4 + k] * unknown
        values |= _at_time(problem, moving, time, data[MESH_DATA : MESH_DATA + known])
        along = substituted(
            along, values | dict(zip(modes, data[MESH_DATA + known :], strict=True))
        )
        along[: 1 + n] = [step * weight * x for x in along[: 1 + n]]
        along += [shortest - stretch * step] * switching
        self.node = Differentiated(along, count, len(data))

        variables = (*graphs.inputs[:n], *self.end_slacks.inputs)
        values = dict(zip(variables, inputs(len(variables)), strict=True))
        self.end_switches = switches = problem.derived(Switches, self.end_slacks.terms, free_time)
        final = [*switches.frozen, *switches.sides] if frozen_end else [*self.end_slacks.terms]
        modes = switches.modes * frozen_end
        data = inputs(known + len(modes), len(variables) + free_time)
        (time,) = inputs(1, len(variables))  # T if it is free, or else the first of the data
        values |= _at_time(problem, moving, time, data[:known])
        final = substituted(final, values | dict(zip(modes, data[known:], strict=True)))
        self.end = Differentiated(final, len(variables) + free_time, len(data), lanes=1)


def _at_time(
    problem: ControlProblem, moving: Sequence[sp.Symbol], time: Node, data: Sequence[Node]
) -> dict[Node, Node]:
    """The time and the parameters, with each moving signal expanded about the time of reading.

    The data are that time, the parameters, and two derivatives of each moving signal.
    """
    values = dict(zip(problem.parameters, data[1:], strict=False))
    slopes, delay = data[1 + len(values) :], time - data[0]
    for z, first, second in zip(moving, slopes[::2], slopes[1::2], strict=True):
        values[z] += delay * (first + 0.5 * delay * second)
    own = problem.derived(Graphs).inputs[-1 - len(values) :]
    return dict(zip(own, [time, *values.values()], strict=True))


def _are_affine(terms: Sequence[Node], variable: int) -> bool:
    return all(x.value == 0 for x in derivative(derivative(terms, variable), variable))
