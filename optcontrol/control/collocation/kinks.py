"""The kinks of a running cost that slack variables can take the place of."""

from __future__ import annotations

import numpy as np
import sympy as sp

from optcontrol.backends.lowering import Program
from optcontrol.control.instance import Instance
from optcontrol.control.problem import ControlProblem
from optcontrol.systems.layout import FLOAT64


def convex_kinks(instance: Instance, end: float) -> tuple[sp.Expr, ...]:
    """Each |a| or max(a, b) that the cost never falls with, from the start to `end`."""
    weights = instance.derived(_weights)
    if not weights:
        return ()
    times = np.linspace(instance.start, end, 101)
    inputs = [*instance.columns(times, np.empty((0, len(times))))]
    values = {kink: weight(FLOAT64, inputs)[0] for kink, weight in weights.items()}
    return tuple(kink for kink, x in values.items() if np.min(x) >= 0 and np.max(x) > 0)


def floors(kink: sp.Expr) -> tuple[sp.Expr, ...]:
    """What the kink is the greatest of."""
    return kink.args if isinstance(kink, sp.Max) else (kink.args[0], -kink.args[0])


def _weights(problem: ControlProblem) -> dict[sp.Expr, Program]:
    """The slope of the cost by each kink, where that is known before the path is."""
    cost, variables, weights = problem.running_cost, (*problem.states, *problem.controls), {}
    for kink in sorted(cost.atoms(sp.Abs, sp.Max), key=sp.default_sort_key):
        slack = sp.Dummy(real=True)
        weight = cost.xreplace({kink: slack}).diff(slack)
        if kink.has(*variables) and not weight.has(slack, *variables):
            weights[kink] = Program([weight], (problem.time, *problem.parameters))
    return weights
