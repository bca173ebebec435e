"""Path equalities that the dynamics keep by themselves, as they keep a quaternion's norm.

Collocation keeps them only to its own error. To impose them too would bend the controls to hide
that error, and leave the multipliers undetermined.
"""

from __future__ import annotations

import numpy as np

from optcontrol.control.problem import ControlProblem
from optcontrol.control.trajectory.posing.graphs import Graphs
from optcontrol.control.trajectory.posing.instance import Instance
from optcontrol.graph.derivatives import gradients
from optcontrol.graph.nodes import ONE, ZERO
from optcontrol.graph.program import Program
from optcontrol.graph.table import OPERATIONS
from optcontrol.graph.traversal import inputs_read, ordered
from optcontrol.integrate.posing.inputs import evaluate
from optcontrol.systems.signals import Signal

_SAMPLES, _ROUNDING = 16, 1e-12
_ON = 1e-9  # of the change that the initial state's own size would make


def kept_equalities(instance: Instance) -> list[int]:
    """The indices of those whose rate is zero everywhere, and which hold at a fixed start."""
    kept, (first, last) = [], instance.initial
    point = np.pad(np.where(first == last, first, np.nan), (0, len(instance.lower) - len(first)))
    numbers = [np.nan if isinstance(x, Signal) else x for x in instance.values.values()]
    for k, program in instance.derived(_first_integrals).items():
        value, *slopes = evaluate(program, [*point, instance.start, *numbers])
        kept += [k] * bool(abs(value) <= _ON * np.nansum(abs(point[: len(first)] * slopes)))
    return kept


def _first_integrals(problem: ControlProblem) -> dict[int, Program]:
    """By its index, each with its gradient. Random points show that a smooth rate is zero."""
    graphs, n, found = problem.derived(Graphs), len(problem.states), {}
    rates, time = graphs.along[1 : 1 + n], len(graphs.variables)
    for k, level in enumerate(graphs.along[1 + n :][: len(problem.path_equalities)]):
        if not inputs_read([level]).isdisjoint(graphs.variables[n:]):
            continue
        (slopes,) = gradients([level], [*range(n), time])
        terms = [x * rate for x, rate in zip(slopes, [*rates, ONE], strict=True) if x is not ZERO]
        operations = (OPERATIONS[x.op] for x in ordered(terms) if x.op in OPERATIONS)
        if any(x.branch or x.cell or x.steep for x in operations):
            continue
        points = np.random.default_rng(0).uniform(0.1, 2, (len(graphs.inputs), _SAMPLES))
        values = evaluate(Program(terms), [*points])
        if terms and (abs(values.sum(1)) <= _ROUNDING * abs(values).sum(1)).all():
            found[k] = Program([level, *slopes[:n]])
    return found
