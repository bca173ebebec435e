"""A control problem with numbers for its parameters, its initial state and its span."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import sympy as sp

from optcontrol._core.arrays import as_float
from optcontrol._core.free import Free
from optcontrol._core.spans import checked_span
from optcontrol._core.types import Floats
from optcontrol.control.closed_forms import FULL_TURN
from optcontrol.control.problem import ControlProblem
from optcontrol.control.statement import Derived, Initial, Values, values_at
from optcontrol.control.terms.breakpoints import jump_times, switches_in_time
from optcontrol.control.trajectory.path import Path
from optcontrol.control.trajectory.posing.graphs import Graphs
from optcontrol.graph.derivatives import derivative
from optcontrol.graph.from_sympy import to_program
from optcontrol.graph.nodes import ZERO
from optcontrol.graph.traversal import dependents, inputs_read, substituted
from optcontrol.systems.layout import FLOAT64
from optcontrol.systems.ode import ODE, as_written, plain_symbol
from optcontrol.systems.signals import Params, Signal


class Link(NamedTuple):
    """A state of some phase whose initial value is a function of another's end."""

    phase: int
    state: int
    name: str


@dataclass(frozen=True, eq=False)
class Instance:
    """A phase, with what can change between solves without anything being derived again."""

    problem: ControlProblem
    values: Values
    start: float
    end: tuple[float, float]
    """The earliest and the latest final time."""
    initial: np.ndarray
    """(2, n): the least and the greatest initial state, equal unless it is free."""
    lower: np.ndarray
    upper: np.ndarray
    """Bounds on the states, and then on the controls."""
    turns: Mapping[int, tuple[float, float]]
    """The bounds of angles that may go all the way round. They are solved for without them."""
    guesses: Mapping[sp.Symbol, float]
    """Those that a `Free` makes for an initial value or for the final time."""
    links: tuple[Link, ...] = ()
    """What the problem's last final equalities are equal to, in place of zero."""
    extra_edges: tuple[float, ...] = ()
    """Times that a mesh should have edges at, although the problem is smooth there."""
    final_modes: tuple[float, ...] = ()
    """Those on which the switches of the terms at the final time are frozen, if they are."""

    @classmethod
    def of(
        cls,
        problem: ControlProblem,
        params: Params | None,
        initial: Initial,
        t_span: tuple[float, float | Free] | None,
        links: tuple[Link, ...] = (),
    ) -> Instance:
        values = problem.values(params)
        start, end = checked_span(problem.t_span if t_span is None else t_span)
        ends = (end.lower, end.upper) if isinstance(end, Free) else (end, end)
        for value in values.values():
            if isinstance(value, Signal):
                value.check_covers(np.array([start, ends[1]]))
        given = problem.initial | problem.by_state(initial)
        known = {problem.time: start} | dict(zip(values, values_at(values, start), strict=True))
        first = np.array([_initial_range(x, given.get(x), known) for x in problem.states]).T
        lower, upper = problem.box(values)
        wide = (k for k in range(len(first.T), len(lower)) if upper[k] - lower[k] > FULL_TURN)
        turns = {k: (lower[k], upper[k]) for k in wide if problem.derived(_is_angle, k)}
        for k in turns:
            lower[k], upper[k] = -np.inf, np.inf
        free = (given | {problem.time: end}).items()
        guesses = {x: v.guess for x, v in free if isinstance(v, Free) and v.guess is not None}
        return cls(problem, values, start, ends, first, lower, upper, turns, guesses, links)

    @property
    def free_time(self) -> bool:
        return self.end[0] < self.end[1]

    @property
    def signals(self) -> dict[sp.Symbol, Signal]:
        return {x: value for x, value in self.values.items() if isinstance(value, Signal)}

    def derived(self, make: Callable[..., Derived], *form: Hashable) -> Derived:
        return self.problem.derived(make, *form)

    def columns(self, t: Floats, rows: np.ndarray) -> np.ndarray:
        """Inputs for a native function: the given rows, then the time and the parameters."""
        count = len(rows)
        columns = np.empty((count + 1 + len(self.values), *rows.shape[1:]))
        columns[:count], columns[count] = rows, t
        for k, value in enumerate(values_at(self.values, t), count + 1):
            columns[k] = value
        return columns

    def along(self, path: Path, times: np.ndarray, shift: Floats = 0.0) -> np.ndarray:
        """The inputs of the graphs on a path."""
        return self.columns(times, path(times)[: len(self.lower)] + shift)

    def params_for(self, system: ODE) -> dict[sp.Expr, float | Signal]:
        """The values of those parameters that a derived system uses."""
        plain = {x: plain_symbol(x) for x in system.parameters}
        return {x: self.values[symbol] for x, symbol in plain.items() if symbol in self.values}

    @property
    def smooth_in_time(self) -> bool:
        return not self.signals and self.problem.time not in self.derived(switches_in_time)

    def breakpoints(self, end: float, *, interpolated: bool = True) -> np.ndarray:
        """The times between the start and `end` at which the problem jumps or has a kink.

        Without `interpolated`, the knots of continuous signals are left out.
        """
        if not (self.extra_edges or self.signals or self.derived(Graphs).timed):
            return np.empty(0)
        signals = [x for x in self.signals.values() if interpolated or x.kind == "previous"]
        found = [
            np.array(self.extra_edges),
            *(signal.times for signal in signals),
        ]
        if (jumps := jump_times(self.problem, self.values, self.start, end)) is not None:
            found.append(jumps.ravel())
        times = np.unique(np.concatenate(found))
        return times[(self.start < times) & (times < end)]

    def off_breakpoints(self, times: np.ndarray, end: float) -> np.ndarray:
        """Of some rising times, those that are clear of the ends, the jumps and one another."""
        fixed = np.array([self.start, *self.breakpoints(end, interpolated=False), end])
        apart = np.minimum(abs(times[:, None] - fixed).min(1), np.diff(times, prepend=-np.inf))
        return times[apart > 1e-8 * (end - self.start)]

    @cached_property
    def targets(self) -> dict[int, float]:
        """The final values that are known beforehand, by the index of the state."""
        problem = self.problem
        known = {x: value for x, value in self.values.items() if isinstance(value, float)}
        return {
            problem.states.index(x): number_of(value, known)
            for x, value in problem.final.items()
            if value.free_symbols <= known.keys()
        }


def number_of(expression: sp.Expr, known: Mapping[sp.Symbol, Floats]) -> float:
    if expression.is_number:
        return float(expression)
    return float(to_program([expression], list(known))(FLOAT64, list(known.values()))[0])


def _initial_range(
    state: sp.Symbol, value: sp.Expr | Free, known: Mapping[sp.Symbol, Floats]
) -> list[float]:
    if isinstance(value, Free):
        return [value.lower, value.upper]
    if value is None:
        raise ValueError(
            f"The state {as_written(state)} has no initial value. Give it in initial=, as a number "
            "or as oc.Free()."
        )
    if isinstance(value, str) or np.ndim(value):
        raise TypeError(f"The initial value of {state} must be one number, not {value!r}.")
    number = number_of(value, known) if isinstance(value, sp.Basic) else as_float(value, state.name)
    if not abs(number) < np.inf:
        raise ValueError(f"The initial value of {state} is {number}, but must be finite.")
    return [number, number]


def _is_angle(problem: ControlProblem, k: int) -> bool:
    """Whether variable k enters through sines and cosines alone, of whole multiples of it."""
    terms = problem.derived(Graphs).along
    waves = [x for x in dependents(terms, [k]) if x.op in ("sin", "cos")]
    multiples = derivative([x.args[0] for x in waves], k)
    whole = {x: ZERO for x, n in zip(waves, multiples, strict=True) if (n.value or 0.5) % 1 == 0}
    return bool(whole) and k not in inputs_read(substituted(terms, whole))
