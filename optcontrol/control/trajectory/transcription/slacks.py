"""The kinks of a cost or an inequality that slack variables can take the place of.

Where nothing is ever gained by a higher |a|, max(a, b), −min(a, b) or √(a² + b²), a slack s that
is no less than it can stand in for it, under constraints that are smooth.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from optcontrol.control.problem import ControlProblem
from optcontrol.control.terms.kinks import SENSES, branches
from optcontrol.control.trajectory.posing.graphs import Graphs
from optcontrol.control.trajectory.posing.instance import Instance
from optcontrol.graph.bounds import Bounds
from optcontrol.graph.derivatives import gradients
from optcontrol.graph.nodes import Node, constant, inputs
from optcontrol.graph.program import Program
from optcontrol.graph.traversal import dependents, inputs_read, ordered, substituted
from optcontrol.integrate.posing.inputs import evaluate
from optcontrol.nonsmooth.switches import freeze

Kinks = tuple[Node, ...]
ANYWHERE = [constant(x) for x in (-1e9, 0, 1e9)]
"""The points that bound an input about which nothing is known."""
_SENSES = SENSES | {"sqrt": 1}


class Slacks:
    """One for each kink. They are the inputs before the first, with negative indices."""

    def __init__(self, kinks: Kinks, terms: Sequence[Node], equalities: int) -> None:
        """The `terms` are a cost, so many that are left as they are, and then inequalities."""
        self.inputs = inputs(len(kinks), -len(kinks))
        pairs = list(zip(kinks, self.inputs, strict=True))
        smooth = substituted(terms, {kink: _SENSES[kink.op] * slack for kink, slack in pairs})
        smooth[1 : 1 + equalities] = terms[1 : 1 + equalities]
        self.terms = (*smooth, *(floor for pair in pairs for floor in _floors(*pair)))
        """With the slacks in them, and followed by the inequalities that hold the slacks up."""
        self.of_norms = np.array([kink.op == "sqrt" for kink in kinks], bool)
        """Which slacks divide, and so must stay positive."""
        self._heights = Program([_SENSES[kink.op] * kink for kink in kinks])

    def start(self, columns: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their values at some points, and their sizes given those of the variables."""
        moves = np.pad(np.diag(sizes), ((0, len(columns) - len(sizes)), (1, 0)))
        heights = evaluate(self._heights, [*columns[:, None] + moves[..., None]]).T
        changes = np.nan_to_num(heights - heights[..., :1], posinf=0, neginf=0)
        reach = np.maximum(abs(heights[..., 0]).max(1), abs(changes).max((1, 2)))
        reach = np.where(reach > 0, reach, 1)[:, None]
        return heights[..., 0] + 0.01 * reach * self.of_norms[:, None], reach


def slacks_of(instance: Instance, end: float) -> tuple[Slacks, Slacks]:
    """Those along the path, up to the time `end`; and those at the end."""

    def is_convex(slopes: Program, count: int) -> bool:
        times = np.linspace(end, instance.start, count)
        columns = instance.columns(times, np.zeros((len(instance.lower), count)))
        least, usual = np.split(evaluate(slopes, [*columns]), 2, axis=1)
        return bool(least.min() >= 0 and 0 < usual.max() < np.inf)

    along, final = instance.derived(_candidates, instance.free_time)
    return instance.derived(
        _slacks,
        tuple(kink for kink, slopes in along.items() if is_convex(slopes, 101)),
        tuple(kink for kink, slopes in final.items() if is_convex(slopes, 1)),
    )


def _slacks(problem: ControlProblem, along: Kinks, final: Kinks) -> tuple[Slacks, Slacks]:
    graphs = problem.derived(Graphs)
    return (
        Slacks(along, graphs.along, len(problem.states) + len(problem.path_equalities)),
        Slacks(final, graphs.at_end, len(problem.final_equalities)),
    )


def is_kink(node: Node) -> bool:
    """Whether it is one of the four kinds. A norm has no constant to round its tip."""
    return _is_sum_of_squares(node.args[0]) if node.op == "sqrt" else node.op in _SENSES


def _is_sum_of_squares(node: Node) -> bool:
    if node.op == "mul" and node.args[0] is node.args[1]:
        return True
    parts = node.args[node.op == "mul" and (node.args[0].value or 0) > 0 :]
    return node.op in ("add", "mul") and all(map(_is_sum_of_squares, parts))


def _candidates(problem: ControlProblem, free_time: bool) -> list[dict[Node, Program]]:
    graphs = problem.derived(Graphs)
    along = graphs.along[1 + len(problem.states) + len(problem.path_equalities) :]
    at_end = graphs.at_end[1 + len(problem.final_equalities) :]
    return [
        _slopes([graphs.along[0], *along], graphs.variables, len(graphs.inputs)),
        _slopes(
            [graphs.at_end[0], *at_end],
            range(len(graphs.variables) + free_time),
            len(graphs.inputs),
        ),
    ]


def _slopes(terms: Sequence[Node], variables: range, count: int) -> dict[Node, Program]:
    """Those of a cost and inequalities by each kink: their lower bounds, then values at zero."""
    found, (slack,), varying = {}, inputs(1, -1), dependents(terms, variables)
    bounds = Bounds(dict.fromkeys([slack, *inputs(len(variables))], ANYWHERE))
    for kink in (x for x in ordered(terms) if x in varying and is_kink(x)):
        replaced = substituted(terms, {kink: _SENSES[kink.op] * slack})
        users = [x for x, old in zip(replaced, terms, strict=True) if x is not old]
        only_limited = replaced[0] is terms[0] and inputs_read(users).isdisjoint(variables)
        if kink.op == "abs" and only_limited:  # |a| ≤ r is never active at its kink
            continue
        if -1 not in inputs_read(x.argument for x in freeze(users, [-1], count).switches):
            slopes = [x for (x,) in gradients(users, [-1], limits=False)]
            ends = [bounds(x).low for x in slopes] + [bounds.at(x, 1) for x in slopes]
            found[kink] = Program(ends)
    return found


def _floors(kink: Node, slack: Node) -> list[Node]:
    """For a norm √q it is q/s − s, which unlike q − s² is convex and has a slope at the tip."""
    if kink.op == "sqrt":
        return [kink.args[0] / slack - slack]
    return [branch - slack for branch in branches(kink, _SENSES[kink.op])]
