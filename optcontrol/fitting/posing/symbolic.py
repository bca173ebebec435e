"""Setting up an experiment on a system that is written in sympy."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import sympy as sp

from optcontrol._core.arrays import as_float
from optcontrol._core.errors import TracingError
from optcontrol.fitting.posing.setup import Conditions, Observation, Setup
from optcontrol.fitting.posing.unknowns import Unknown, places
from optcontrol.graph.derivatives import gradients
from optcontrol.graph.from_sympy import to_program
from optcontrol.graph.program import Program
from optcontrol.integrate.output.solution import Solution
from optcontrol.integrate.posing.binding import expressions_beside, state_keys
from optcontrol.integrate.posing.inputs import evaluate
from optcontrol.integrate.posing.keys import Block, Keys
from optcontrol.integrate.posing.models import Model, Variable
from optcontrol.integrate.posing.variables import Variables
from optcontrol.systems.expressions import ARRAYS, as_entries, free_symbols
from optcontrol.systems.ode import ODE, as_written, plain_symbol
from optcontrol.systems.signals import Feedback, Signal

if TYPE_CHECKING:
    from optcontrol._core.types import Floats

_program = lru_cache(maxsize=64)(to_program)


def symbolic_setups(
    system: ODE,
    experiments: Sequence[Conditions],
    options: Mapping[str, Any],
    observe: Mapping[str, object],
) -> list[Setup]:
    """A parameter may appear in any experiment's events, initial values or observed expressions."""
    starts = [_initial_values(system, x.y0) for x in experiments]
    observed = [
        [
            entry
            for key, shape in x.measurements.shapes.items()
            for entry in _resolved(system, key, observe.get(str(key), key), shape)
        ]
        for x in experiments
    ]
    beside = [
        [y for params in x.params for y in expressions_beside(system, params, x.events)]
        for x in experiments
    ]
    written = [x for start in starts for x in start.values() if isinstance(x, sp.Basic)]
    others = [*written, *(x for group in (*observed, *beside) for x in group)]
    keys = _parameter_keys(system, tuple(dict.fromkeys(others)))
    return [
        _SymbolicSetup(system, x, options, keys, starts[k], observed[k], beside[k])
        for k, x in enumerate(experiments)
    ]


@lru_cache(maxsize=32)
def _parameter_keys(system: ODE, others: tuple[sp.Expr, ...]) -> Keys:
    written = system.parameters_in([*system.equations.parameters, *others])
    return Keys(map(plain_symbol, written), "parameter")


def shape_of_key(system: ODE, key: object) -> tuple[int, ...]:
    """As far as the system's own states and parameters, or the key itself, show it."""
    if isinstance(key, sp.Symbol):
        return ()
    for keys in (state_keys(system), _parameter_keys(system, ())):
        with suppress(ValueError):
            return found.shape if isinstance(found := keys[key], Block) else ()
    return tuple(map(int, getattr(key, "shape", None) or ())) if isinstance(key, ARRAYS) else ()


def _initial_values(system: ODE, layers: Iterable[Any]) -> dict[sp.Symbol, object]:
    """By state or velocity: a float, an unknown, or an expression in the parameters."""
    given: dict[sp.Symbol, Any] = dict.fromkeys(map(plain_symbol, system.algebraic), 0.0)
    for layer in layers:
        given |= state_keys(system).spread(layer)
    for state, x in given.items():
        if isinstance(x, sp.Basic) and not x.is_number:
            given[state] = system.in_symbols(x)
        elif not isinstance(x, Unknown):
            given[state] = as_float(x, f"The initial value of {state}")
    return given


def _resolved(system: ODE, key: Hashable, meaning: object, shape: tuple[int, ...]) -> list[sp.Expr]:
    """The expression for each place of a column."""
    if isinstance(meaning, str):
        try:
            meaning = state_keys(system).named(meaning)
        except ValueError as error:
            raise ValueError(
                f"{error} Say what the column measures, as in observe={{{key!r}: expression}}, "
                "which also passes over the columns that it does not list."
            ) from None
    if (callable(meaning) and not isinstance(meaning, sp.Basic)) or isinstance(meaning, int):
        raise TypeError(f"The column {key!r} of a symbolic system must be an expression or a name.")
    entries = as_entries(meaning, [*system.states, *system.parameters])
    if entries.size != math.prod(shape):
        raise ValueError(f"The column {key} has rows of shape {shape}, for {entries.size} values.")
    plain = state_keys(system).plain.intersection(system.equations.states)
    return [x if x in plain else system.in_symbols(x) for x in entries.flat]


class _SymbolicSetup(Setup):
    system: ODE

    def __init__(
        self,
        system: ODE,
        conditions: Conditions,
        options: Mapping[str, Any],
        keys: Keys,
        start: dict[sp.Symbol, Any],
        observed: list[sp.Expr],
        beside: list[sp.Expr],
    ) -> None:
        super().__init__(system, conditions, options)
        self._all = {x: v for params in conditions.params for x, v in keys.spread(params).items()}
        needed = system.equations.parameter_set | free_symbols(beside)
        self.params = {x: value for x, value in self._all.items() if x in needed}
        states = system.equations.states
        self._symbols = {v: x for x, v in self._all.items() if isinstance(v, Unknown)}
        self._symbols |= {v: x for x, v in start.items() if isinstance(v, Unknown)}
        self.unknowns = list(self._symbols)
        for x, value in self._all.items():
            if isinstance(value, Unknown) and self._symbols[value] != x:
                raise ValueError(
                    f"{value.name} is an array, so give a list with a Free for each entry."
                )

        self._start: Program | None = None
        self.y0 = np.array([start.get(x) for x in states], object)
        if start.keys() != set(states) or any(isinstance(x, sp.Basic) for x in start.values()):
            self._start = self._initial_program(start)
        elif not any(places(self.y0)):
            self.y0 = self.y0.astype(float)

        index = {x: k for k, x in enumerate(states)}
        indices = list(map(index.get, observed))
        self.observed_states = None if None in indices else [index[x] for x in observed]
        self.guess_initial_values(indices)
        laws = {x: v.policy for x, v in self._all.items() if isinstance(v, Feedback)}
        laws = {x: system.in_symbols(law) for x, law in laws.items() if not _is_python(law)}
        self._observed = tuple(x.xreplace(laws) for x in observed)
        self._read = self._parameters_in(self._observed)

    def _parameters_in(self, expressions: Sequence[sp.Expr]) -> list[sp.Symbol]:
        symbols = free_symbols(expressions) - {self.system.time, *state_keys(self.system).plain}
        if missing := symbols - self._all.keys():
            symbol = missing.pop()
            raise ValueError(f"The parameter {symbol} has no value. Give it one in params.")
        return [x for x in self._all if x in symbols]

    def _initial_program(self, start: dict[sp.Symbol, Any]) -> Program:
        """From the unknowns to the state and its derivatives. Velocities may stand for momenta."""
        system, states = self.system, self.system.equations.states
        for state, x in start.items():
            if isinstance(x, sp.Basic) and x.has(*states):
                raise ValueError(f"The initial value of {state} may hold parameters, but no state.")
        given = {x: x if isinstance(v, Unknown) else sp.sympify(v) for x, v in start.items()}
        velocities = {x: plain_symbol(x) for x in getattr(system, "velocities", ())}
        if given.keys() & velocities.values():
            for momentum, x in system.momenta.items():  # type: ignore[attr-defined]
                formula = system.in_symbols(x.xreplace(velocities))
                if formula.free_symbols & (state_keys(system).plain - given.keys()):
                    continue
                given.setdefault(plain_symbol(momentum), formula.xreplace(given))
        if missing := [x for x in states if x not in given]:
            raise ValueError(f"y0 has no value for {as_written(missing[0])}.")
        expressions, t0 = [given[x] for x in states], self.conditions.t0
        fixed = {system.time: sp.Float(t0)}
        for x in self._parameters_in(expressions):
            if not isinstance(value := self._all[x], Unknown):
                fixed[x] = sp.Float(
                    as_float(value(t0) if isinstance(value, Signal) else value, str(x))
                )
        inputs = tuple(self._symbols.values())
        nodes = _program(tuple(x.xreplace(fixed) for x in expressions), inputs).outputs
        slopes = gradients(nodes, range(len(inputs)))
        return Program([*nodes, *(x for column in zip(*slopes, strict=True) for x in column)])

    def initial(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self._start is None:
            return super().initial(values)
        found = evaluate(self._start, [values[:, x.index] for x in self.unknowns])
        found = np.broadcast_to(found, (len(values), found.shape[-1]))
        parts = found.reshape(len(values), -1, self.y0.size)
        return parts[:, 0], parts[:, 1:]

    def _graph(self) -> Program:
        return _program(
            self._observed, (self.system.time, *self._read, *self.system.equations.states)
        )

    def _along(self, symbol: sp.Symbol, values: np.ndarray, times: np.ndarray) -> Floats:
        value = self._all[symbol]
        if isinstance(value, Feedback):
            raise TracingError(
                f"what is observed depends on {symbol}, which a Python function sets"
            )
        if isinstance(value, Signal):
            return value(times)
        return (
            float(values[value.index])
            if isinstance(value, Unknown)
            else as_float(value, str(symbol))
        )

    def observe(self, solution: Solution, values: np.ndarray) -> np.ndarray:
        parameters = (
            solution[x]
            if isinstance(self._all[x], Feedback)
            else self._along(x, values, solution.t)
            for x in self._read
        )
        return evaluate(self._graph(), [solution.t, *parameters, *solution.y.T])

    def variables(self) -> Variables:
        symbols = self._symbols.values()
        return Variables(tuple(Variable(x if x in self.params else None) for x in symbols), {})

    def observation(self, model: Model, values: np.ndarray, times: np.ndarray) -> Observation:
        place = {x: k for k, x in enumerate(self._read)}
        parameters = [self._along(x, values, times) for x in self._read]
        return Observation(
            self._graph().outputs, parameters, tuple(map(place.get, self._symbols.values()))
        )


def _is_python(law: object) -> bool:
    return callable(law) and not isinstance(law, sp.Basic)
