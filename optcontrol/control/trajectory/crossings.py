"""Whether a path crosses a place where the dynamics or the running cost jump with the state.

The costate jumps there too, by an amount that no derivative shows, so a path that meets the smooth
conditions across such a place need not be a minimum.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import sympy as sp

from optcontrol._core.meshes import subdivided
from optcontrol.control.problem import ControlProblem
from optcontrol.control.trajectory.instance import Instance
from optcontrol.control.trajectory.path import Path
from optcontrol.graph.from_sympy import to_program
from optcontrol.graph.program import Program
from optcontrol.integrate.posing.inputs import evaluate
from optcontrol.systems.jumps import switches_in
from optcontrol.systems.ode import as_written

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
    for argument, level in levels.items():
        side = partial(_side, level)
        if not len(changes := np.flatnonzero(np.diff(side(columns)))):
            continue
        before, after = narrowed(side, columns[:, changes], columns[:, changes + 1])
        steps = evaluate(terms, [*after]) - evaluate(terms, [*before])
        if (jumps := (abs(steps) > _JUMP * sizes).any(1)).any():
            return (
                f"At t = {times[changes[jumps.argmax()]]:.4g} the path crosses a jump of the "
                f"dynamics or the cost in {as_written(argument)}, which derivatives cannot "
                "judge. Round the jump off, for example with tanh."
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


def _levels(problem: ControlProblem) -> tuple[Program, dict[sp.Expr, Program]]:
    """The rates and the cost; and for each switch on the state, the side that a point is on."""
    inputs = (*problem.states, *problem.controls, problem.time, *problem.parameters)
    terms = (*problem.rates, problem.running_cost)
    return to_program(terms, inputs), {
        x.argument: to_program(
            [sp.floor(x.argument) if x.periodic else sp.sign(x.argument)], inputs
        )
        for term in terms
        for x in switches_in(term)
        if not x.continuous and x.argument.has(*problem.states)
    }
