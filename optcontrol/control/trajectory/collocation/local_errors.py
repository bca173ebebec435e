"""How far the true motion under a path's control strays from the path, on each interval."""

from __future__ import annotations

import numpy as np
from numpy.polynomial import legendre

from optcontrol._core.meshes import times_within
from optcontrol.backends.llvm.threaded import ThreadedFunction
from optcontrol.control.problem import ControlProblem
from optcontrol.control.trajectory.posing.graphs import Graphs, Linearization, running_terms
from optcontrol.control.trajectory.posing.instance import Instance
from optcontrol.control.trajectory.transcription.polynomials import DEGREE, Polynomials
from optcontrol.graph.bounds import Bounds
from optcontrol.graph.nodes import Node, count_true, inputs
from optcontrol.nonsmooth.features import Features, suspects

_STAGES = DEGREE + 1
_NODES = (1 + legendre.leggauss(_STAGES)[0]) / 2
_POWERS = np.arange(1, _STAGES + 1)
_INTEGRALS = (
    np.append(_NODES, 1)[:, None] ** _POWERS
    / _POWERS
    @ np.linalg.inv(np.vander(_NODES, increasing=True))
)
"""From the left edge to each node and to the right edge, of the values at the nodes."""
_SLOPES = np.arange(DEGREE + 1)[:, None] * _NODES ** np.arange(-1, DEGREE)[:, None]
_CELLS, _MOST_SUSPECTS = (3, 24, 192), 100  # in an interval, and intervals
_HAIR = 1e-9  # of an interval, which keeps its samples off a jump at an edge
_MOST_ENTRIES = 2**21  # of the matrices that are solved at once


def local_errors(instance: Instance, path: Polynomials, costs: np.ndarray) -> np.ndarray:
    """The errors of the cost and the states: (intervals, nodes and then the right edge, 1 + n).

    They are Newton's correction towards a step of Gauss's method of order 10 from each left edge,
    which is stable however stiff the motion is. `costs` are the path's own, by interval.
    """
    n, lengths = len(instance.problem.states), np.diff(path.edges)[:, None, None]
    columns = instance.columns(times_within(path.edges, _NODES), path.at(_NODES)[:-n])
    errors = np.empty((len(costs), _STAGES + 1, 1 + n))
    batch = 1 + _MOST_ENTRIES // (_STAGES * n) ** 2
    for first in range(0, len(costs), batch):
        some = slice(first, first + batch)
        values, slopes = instance.derived(Linearization)(columns[:, some])
        with np.errstate(all="ignore"):
            rates, slopes = lengths[some] * values, lengths[some, None] * slopes[..., :n]
            rates[..., 1:] -= (path.coefficients[:n, :, some].mT @ _SLOPES).transpose(1, 2, 0)
            coupling = np.einsum("ij,kjab->kiajb", -_INTEGRALS[:-1], slopes[:, :, 1:])
            matrices = coupling.reshape(len(rates), _STAGES * n, -1) + np.eye(_STAGES * n)
            drifts = (_INTEGRALS[:-1] @ rates[..., 1:]).reshape(len(rates), -1, 1)
            corrections = np.linalg.solve(matrices, drifts).reshape(len(rates), _STAGES, n, 1)
            errors[some] = _INTEGRALS @ (rates + (slopes @ corrections)[..., 0])
    errors[:, :-1, 0] = 0
    errors[:, -1, 0] -= costs
    return np.where(np.isnan(errors), np.inf, abs(errors))


def hidden_changes(instance: Instance, path: Polynomials, crossed: np.ndarray) -> np.ndarray:
    """What narrow features may add to the cost and the states: (intervals, 1 + n).

    An interval in which one is suspected is cut into ever more cells, until their samples resolve
    it. What the shortest may still hide is bounded, but for those at the ends of the span and at
    right edges where a switch is `crossed`: a formula may be 0/0 there.
    """
    n, moving, lengths = len(instance.problem.states), bool(instance.signals), np.diff(path.edges)
    found, which = np.zeros((1 + n, len(lengths))), np.arange(len(lengths))
    if not (suspect := instance.derived(_suspect, moving)):
        return found.T
    for cells in _CELLS:
        fractions = np.linspace(_HAIR, 1 - _HAIR, 2 * cells + 1)
        times = path.edges[which, None] + lengths[which, None] * fractions
        columns = instance.columns(times, path.at(fractions, which)[:-n])
        first, middle, last = columns[..., :-1:2], columns[..., 1::2], columns[..., 2::2]
        hull = np.concatenate([first, 2 * middle - (first + last) / 2, last])
        if cells > _CELLS[0]:
            rates = instance.derived(running_terms)
            seen = instance.columns(
                times_within(path.edges, _NODES)[which], path.at(_NODES, which)[:-n]
            )
            with np.errstate(all="ignore"):
                found[:, which] = abs(
                    rates(columns) @ _simpson(cells) - rates(seen) @ _INTEGRALS[-1]
                )
        suspected = suspect(hull)[0] > 0
        if last_round := cells == _CELLS[-1] or suspected.any(1).sum() > _MOST_SUSPECTS:
            marked = np.concatenate([[True], crossed[:-1], [True]]) & (cells == _CELLS[-1])
            suspected[:, [0, -1]] &= ~np.column_stack([marked[which], marked[which + 1]])
        if not suspected.any():
            break
        if last_round:
            hidden = np.nan_to_num(instance.derived(_hidden, moving)(hull), nan=0.0, posinf=1e100)
            found[:, which] += (hidden * suspected).mean(2)
            break
        which = which[suspected.any(1)]
    return np.fmin(found * lengths, 1e100).T


def _simpson(cells: int) -> np.ndarray:
    return np.concatenate([[1], np.tile([4, 2], cells)[:-1], [1]]) / (6 * cells)


def _hull(
    problem: ControlProblem, moving_parameters: bool
) -> tuple[list[Node], dict[Node, list[Node]], int]:
    """The cost and the rates, the three Bézier points of their inputs, and how many those are."""
    graphs = problem.derived(Graphs)
    count = len(graphs.inputs)
    moving = graphs.inputs[: count if moving_parameters else len(graphs.variables) + 1]
    points = {
        x: [x, *inputs(1, count + k), *inputs(1, 2 * count + k)] for k, x in enumerate(moving)
    }
    return graphs.along[: 1 + len(problem.states)], points, 3 * count


def _suspect(problem: ControlProblem, moving_parameters: bool) -> ThreadedFunction | None:
    terms, points, count = _hull(problem, moving_parameters)
    tests = suspects(terms, Bounds(points, path=True))
    return ThreadedFunction([count_true(tests)], count) if tests else None


def _hidden(problem: ControlProblem, moving_parameters: bool) -> ThreadedFunction:
    terms, points, count = _hull(problem, moving_parameters)
    return ThreadedFunction([*map(Features(points).hidden, terms)], count)
