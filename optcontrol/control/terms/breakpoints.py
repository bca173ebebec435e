"""The times at which the terms of a control problem jump or have a narrow pulse."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import sympy as sp

from optcontrol.control.problem import ControlProblem
from optcontrol.control.statement import Values
from optcontrol.graph.traversal import inputs_read
from optcontrol.integrate.posing.inputs import Inputs, breakpoints_within
from optcontrol.nonsmooth.switches import freeze
from optcontrol.systems.ode import ODE, as_written, plain_symbol
from optcontrol.systems.signals import Signal


def jump_times(
    problem: ControlProblem, values: Values, start: float, end: float
) -> np.ndarray | None:
    """When a rate, the running cost or a constraint jumps or turns, whatever the path does."""
    signals = (x for x, value in values.items() if isinstance(value, Signal))
    if problem.derived(switches_in_time).isdisjoint([problem.time, *signals]):
        return None
    return _inputs_of_terms(problem, values).model.jumps(start, end)


def stops_within(
    problem: ControlProblem, values: Values, start: float, end: float, signals: Sequence[Signal]
) -> np.ndarray:
    """The breakpoints of the signals and of the problem's terms, with those terms' pulses."""
    timed = any(term.has(problem.time) for term in problem.along_path)
    pulses = _inputs_of_terms(problem, values).pulses(start, end) if timed else None
    return breakpoints_within(start, end, signals, jump_times(problem, values, start, end), pulses)


def switches_in_time(problem: ControlProblem) -> set[sp.Symbol]:
    """The symbols in those switches along the path that no state or control enters."""
    equations = problem.derived(_terms_as_rates).equations
    graph = equations.graph
    arguments = [
        x.argument
        for x in freeze(graph.rates, range(graph.states.stop), graph.states.stop).switches
    ]
    read = (inputs_read([x]) for x in arguments)
    fixed = (x for x in read if x.isdisjoint(graph.states))
    return {equations.inputs[k] for x in fixed for k in x if k < graph.states.start}


def _inputs_of_terms(problem: ControlProblem, values: Values) -> Inputs:
    system = problem.derived(_terms_as_rates)
    return Inputs.of(system, {x: values[plain_symbol(x)] for x in system.parameters})


def _terms_as_rates(problem: ControlProblem) -> ODE:
    variables = map(as_written, (*problem.states, *problem.controls))
    held = {x: sp.S.Zero for x in variables if not isinstance(x, sp.Integral)}
    return ODE(held | {sp.Dummy(): as_written(term) for term in problem.along_path}, problem.time)
