"""The terms of the nonlinear program, with exact sparse derivatives, which serve all meshes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import sympy as sp

from optcontrol.backends.llvm.threaded import ThreadedFunction
from optcontrol.control.problem import ControlProblem
from optcontrol.control.terms.derivatives import jacobian_and_hessian
from optcontrol.control.trajectory.posing.graphs import Graphs
from optcontrol.control.trajectory.posing.switches import Switches
from optcontrol.control.trajectory.transcription.polynomials import DEGREE, NODES
from optcontrol.control.trajectory.transcription.slacks import Slacks
from optcontrol.graph.derivatives import Jacobian, jacobian
from optcontrol.graph.nodes import Node, inputs
from optcontrol.graph.traversal import inputs_read, substituted

MESH_DATA = 10
"""A node's first data: the coefficients of its time and of its interval's length, its place and
weight in the interval, the length of its phase over the interval's, and the least that may be."""


class Differentiated:
    """Scalars with their Jacobian, and the lower Hessian of their weighted sum.

    Both functions take the rows (variables, data, one multiplier for each scalar).
    """

    def __init__(self, outputs: Sequence[Node], variables: int, data: int) -> None:
        self.count, self.variables = len(outputs), variables
        first, second = jacobian_and_hessian(outputs, range(variables), variables + data)
        slopes = _entries(first)
        curvatures = {(i, j): x for (i, j), x in _entries(second).items() if j <= i}
        self.jacobian, self.hessian = (
            np.array(list(entries), int).reshape(-1, 2).T for entries in (slopes, curvatures)
        )
        """The rows and the columns of the entries."""
        rows = variables + data + self.count
        self.first = ThreadedFunction([*outputs, *slopes.values()], rows)
        self.second = ThreadedFunction([*curvatures.values()], rows)


def _entries(matrix: Jacobian) -> dict[tuple[int, int], Node]:
    """Those that are not zero, by row and column."""
    return {(i, j): entry for i, j, entry in zip(*matrix, strict=True) if entry.value != 0}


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
        switching: bool,
        frozen: bool,
        frozen_end: bool,
    ) -> None:
        """`moving` are the signals whose time of reading depends on an unknown time.

        If `frozen`, the modes of the switches are data, and a constraint follows for each that
        keeps the path on its side. If `switching`, times within the span are unknown, and the last
        constraint keeps them in order.
        """
        n, graphs = len(problem.states), problem.derived(Graphs)
        self.equalities = len(problem.path_equalities)
        self.slacks, self.end_slacks = slacks
        self.switches = switches = problem.derived(Switches, self.slacks.terms)
        along = [*switches.frozen, *switches.sides] if frozen else [*self.slacks.terms]
        limits = [*graphs.along[1 + n :], *switches.sides * frozen]
        lines, faces = _lines(graphs, limits, self.equalities)
        self.linear = [k in lines for k in graphs.variables[n:]]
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
        unknowns, values, stretched = iter(inputs(count)), {}, {}
        outwards = (fraction - NODES[0]) / (1 - NODES[0])
        for x in (*graphs.inputs[:n], *linear):
            values[x] = next(unknowns)
            if linear.get(x):
                left, right = values[x], next(unknowns)
                values[x], stretched[x] = ((1 - s) * left + s * right for s in (fraction, outwards))
        time, step = data[0 if self.timed else MESH_DATA], data[3]
        for k, unknown in enumerate(unknowns):
            time, step = time + data[1 + k] * unknown, step + data[4 + k] * unknown
        values |= _at_time(problem, moving, time, data[MESH_DATA : MESH_DATA + known])
        along = substituted(
            along, values | dict(zip(modes, data[MESH_DATA + known :], strict=True))
        )
        for k in faces:  # these hold at both ends of the lines, and so all along them
            (along[1 + n + k],) = substituted([limits[k]], values | stretched)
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
        self.end = Differentiated(final, len(variables) + free_time, len(data))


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


def _lines(graphs: Graphs, limits: Sequence[Node], equalities: int) -> tuple[set[int], list[int]]:
    """The controls that enter linearly, and which of the constraints confine those to a polytope.

    They are in no other constraint.
    """
    terms = graphs.along[: 1 + graphs.states]
    controls, still = graphs.variables[graphs.states :], np.flatnonzero(graphs.still).tolist()
    parameters = {*range(len(graphs.variables) + 1, len(graphs.inputs)), *still}
    _, columns, slopes = jacobian(terms, controls)
    pairs = [(controls[j], slope) for j, slope in zip(columns, slopes, strict=True)]
    lines = {k for k in controls if k not in inputs_read(x for own, x in pairs if own == k)}
    flat = [
        k
        for k, c in enumerate(limits)
        if k >= equalities and inputs_read(jacobian([c], controls).entries) <= parameters
    ]
    while True:
        faces = [k for k in flat if inputs_read([limits[k]]) <= lines | parameters]
        others = inputs_read(c for k, c in enumerate(limits) if k not in faces)
        if lines.isdisjoint(others):
            return lines, faces
        lines -= others
