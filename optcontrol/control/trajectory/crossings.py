"""Whether a path crosses a place where the dynamics or the running cost jump with the state.

The costate jumps there too, by an amount that no derivative shows, so a path that meets the smooth
conditions across such a place need not be a minimum.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from optcontrol._core.meshes import subdivided
from optcontrol.control.problem import ControlProblem
from optcontrol.control.trajectory.instance import Instance
from optcontrol.control.trajectory.path import Path
from optcontrol.graph.from_sympy import from_sympy
from optcontrol.graph.nodes import Node
from optcontrol.graph.program import Program
from optcontrol.graph.traversal import substituted
from optcontrol.integrate.posing.inputs import evaluate
from optcontrol.nonsmooth.switches import freeze

_SAMPLES = 8  # in each interval of the mesh
_BISECTIONS = 30
_JUMP = 1e-6  # of the expression's size


def crossed_jump(instance: Instance, path: Path) -> str | None:
    """The explanation, if the path crosses one. Kinks are no trouble."""
    terms, levels = instance.derived(_levels)
    if not levels:
        return None
    times = subdivided(path.edges, np.full(len(path.edges) - 1, _SAMPLES))
    columns = instance.columns(times, path(times)[: len(instance.lower)])
    sizes = abs(evaluate(terms, [*columns])).max(0)
    for level in levels:
        side = partial(_side, level)
        if not len(changes := np.flatnonzero(np.diff(side(columns)))):
            continue
        before, after = narrowed(side, columns[:, changes], columns[:, changes + 1])
        steps = evaluate(terms, [*after]) - evaluate(terms, [*before])
        if (jumps := (abs(steps) > _JUMP * sizes).any(1)).any():
            return (
                f"At t = {times[changes[jumps.argmax()]]:.4g} the path crosses a jump of the "
                "dynamics or the cost, which derivatives cannot judge. Round the jump off, for "
                "example with tanh."
            )
    return None


def narrowed(
    side: Callable[[np.ndarray], np.ndarray], before: np.ndarray, after: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Bisect the lines between points, which are columns, towards where their side changes."""
    first = side(before)
    for _ in range(_BISECTIONS):
        middle = (before + after) / 2
        short = side(middle) == first
        before, after = np.where(short, middle, before), np.where(short, after, middle)
    return before, after


def _side(level: Program, columns: np.ndarray) -> np.ndarray:
    return evaluate(level, [*columns])[:, 0]


def _levels(problem: ControlProblem) -> tuple[Program, list[Program]]:
    """The rates and the cost; and for each switch on the state, the side that a point is on."""
    inputs = (*problem.states, *problem.controls, problem.time, *problem.parameters)
    terms = from_sympy((*problem.rates, problem.running_cost), inputs)
    states, modes, levels = range(len(problem.states)), dict[Node, Node](), []
    for switch in freeze(terms, states, len(inputs)).switches:
        modes[switch.mode] = switch.natural(*substituted([switch.argument], modes))
        levels += [Program([modes[switch.mode]])] * (not switch.kink)
    return Program(terms), levels
