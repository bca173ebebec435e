"""The parameters and signals of a symbolic problem that is solved once, not as a batch."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy as sp

from optcontrol.backends.lowering import Program
from optcontrol.control.problem import ControlProblem, Values, as_written
from optcontrol.integrate.events import Event
from optcontrol.integrate.schedule import to_host
from optcontrol.integrate.symbolic import SymbolicModel
from optcontrol.systems.layout import FLOAT64
from optcontrol.systems.ode import ODE, plain_symbol
from optcontrol.systems.signals import Feedback, Signal


@dataclass(frozen=True)
class Inputs:
    model: SymbolicModel

    @classmethod
    def of(
        cls, system: ODE, params: Mapping[Any, Any] | None, others: Iterable[sp.Expr] = ()
    ) -> Inputs:
        """Check `params` as `solve` does. `others` are expressions with more parameters."""
        events = [Event(x) for x in others if x.free_symbols - {*system.equations.states}]
        start = np.zeros(len(system.states))
        model = SymbolicModel.of(system, start, params or {}, events, (0.0, 0.0))
        if model.layout.batch or any(isinstance(x, Feedback) for x in model.values.values()):
            raise ValueError("Each parameter must be one number, or a Signal of single numbers.")
        for symbol, value in model.values.items():
            if not isinstance(value, Signal) and not np.isfinite(to_host(value)):
                raise ValueError(f"The parameter {symbol} is {value}.")
        return cls(model)

    def at(self, t: Any, symbols: Iterable[sp.Symbol]) -> list[Any]:
        values = (self.model.values[symbol] for symbol in symbols)
        return [x(t) if isinstance(x, Signal) else float(to_host(x)) for x in values]


def breakpoints_within(
    start: float, end: float, signals: Iterable[Signal], *known: Any
) -> np.ndarray:
    """The ends, and between them the signals' knots and the `known` times, which may be None."""
    found = [np.ravel(to_host(x)) for x in known if x is not None]
    for signal in signals:
        signal.check_covers(np.array([start, end]))
        found.append(signal.times)
    times, hair = np.unique(np.concatenate([[], *found])), 64 * np.spacing(max(-start, end))
    times = times[(start + hair < times) & (times < end - hair)]
    return np.concatenate([[start], times[np.diff(times, prepend=start) > hair], [end]])


def jump_times(
    problem: ControlProblem, values: Values, start: float, end: float
) -> np.ndarray | None:
    """When a rate, the running cost or a constraint jumps or turns, whatever the path does."""
    if jump_times not in problem.cache:
        held = dict.fromkeys(map(as_written, (*problem.states, *problem.controls)), sp.S.Zero)
        terms = {sp.Dummy(): as_written(term) for term in problem.along_path}
        problem.cache[jump_times] = ODE(held | terms, problem.time)
    system = problem.cache[jump_times]
    params = {x: values[plain_symbol(x)] for x in system.parameters}
    return Inputs.of(system, params).model.jumps(start, end)


def evaluate(program: Program, inputs: Sequence[Any]) -> np.ndarray:
    """Run a program on inputs that broadcast together. Its outputs make the last axis."""
    with np.errstate(all="ignore"):
        outputs = program(FLOAT64, [np.asarray(x, float) for x in inputs])
    result = np.empty((len(outputs), *np.broadcast_shapes(*map(np.shape, inputs))))
    for k, output in enumerate(outputs):
        result[k] = output
    return np.moveaxis(result, 0, -1)


def times_and_states(
    s: Any, y: Any, t_span: tuple[float, float], size: int, problem: ControlProblem | None
) -> tuple[np.ndarray, np.ndarray]:
    """Check the arguments of a value function, and broadcast them to (…) and (…, n)."""
    if isinstance(y, Mapping) and problem is not None:
        given = problem.by_state(y)
        if missing := [x for x in problem.states if x not in given]:
            raise ValueError(f"There is no value for the state {missing[0]}.")
        y = np.stack(np.broadcast_arrays(*(to_host(given[x]) for x in problem.states)), -1)
    s, y, (start, end) = to_host(s), np.atleast_1d(to_host(y)), t_span
    if y.shape[-1] != size:
        raise ValueError(f"y has shape {y.shape}, but its last axis must hold the {size} states.")
    slack = 4 * math.ulp(max(abs(start), abs(end)))
    if (outside := s[~((start - slack <= s) & (s <= end + slack))]).size:
        raise ValueError(f"The time {outside[0]:g} is outside the span [{start:g}, {end:g}].")
    batch = np.broadcast_shapes(s.shape, y.shape[:-1])
    return np.broadcast_to(s.clip(start, end), batch), np.broadcast_to(y, (*batch, size))
