"""Giving a symbolic system its initial state and the values of its parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import sympy as sp

from optcontrol.backends.eager import EagerOperations
from optcontrol.backends.lowering import Program
from optcontrol.integrate.events import Event, EventFunction
from optcontrol.integrate.models import Model, per_row
from optcontrol.integrate.schedule import to_host
from optcontrol.naming import unknown
from optcontrol.systems.dynamics import Dynamics, SymbolicDynamics
from optcontrol.systems.equations import Equations
from optcontrol.systems.jumps import Jumps
from optcontrol.systems.layout import Layout, as_array, is_complex, is_tensor, operations_for
from optcontrol.systems.ode import ODE, name_of, plain_symbol
from optcontrol.systems.signals import Feedback, Signal


@dataclass(frozen=True)
class SymbolicModel(Model):
    system: ODE
    equations: Equations
    """With events, signals and symbolic feedback written in."""
    layout: Layout
    y0: Any
    values: Mapping[sp.Symbol, Any]
    """Each a float, an array that broadcasts against the batch, a Signal or a Feedback."""
    events: Sequence[Event]
    signals: Sequence[Signal]

    @classmethod
    def of(
        cls,
        system: ODE,
        y0: Any,
        params: Mapping[Any, Any],
        events: Sequence[Event],
        times: Sequence[Any],
    ) -> SymbolicModel:
        """`times` are the ends of the span as given, which can widen the batch or need autograd."""
        equations, values = _bound(system, params, events)
        signals = [x for x in values.values() if isinstance(x, Signal)]
        for symbol in equations.parameters:
            _require(values, symbol)
        y0 = _initial_state(system, y0, values, times[0])
        arrays = [x for x in (*values.values(), *times) if hasattr(x, "shape")]
        batch, precise = tuple(y0.shape[:-1]), [y0]
        if arrays or signals:
            shapes = [x.shape for x in arrays] + [x.values.shape[1:] for x in signals]
            batch = _common_batch(batch, shapes)
            if not (is_tensor(y0) and y0.is_floating_point()):
                precise += filter(is_tensor, arrays)
        ops = operations_for(precise)
        layout, y0 = Layout(ops, batch, (y0.shape[-1:],)), ops.array(y0)
        if batch:
            y0 = ops.xp.broadcast_to(y0, batch + y0.shape[-1:]).reshape(-1, y0.shape[-1])
        return cls(system, equations, layout, y0, values, events, signals)

    @property
    def tabulated_signals(self) -> Sequence[Signal]:
        return self.signals

    @property
    def compilable(self) -> bool:
        """Whether there is no Python to call on the way."""
        return len(self.events) == len(self.equations.events) and not any(
            isinstance(self.values[symbol], Feedback) for symbol in self.equations.parameters
        )

    def on(self, ops: EagerOperations) -> SymbolicModel:
        """The same model on another eager back end."""
        return replace(self, layout=replace(self.layout, ops=ops), y0=ops.array(self.y0))

    def by_row(self, symbol: sp.Symbol) -> Any:
        """A constant parameter on the host: a float, or one value for each row."""
        value = self.values[symbol]
        return (
            value
            if isinstance(value, float)
            else np.broadcast_to(to_host(value), self.layout.batch).ravel()
        )

    def column(self, symbol: sp.Symbol) -> Any:
        """A parameter as a scalar of the layout's back end, or as a function that gives one."""
        value, layout = self.values[symbol], self.layout
        if isinstance(value, Feedback):
            return per_row(layout, value.policy, f"The feedback for {symbol}")
        value = layout.ops.array(value)
        return (
            layout.ops.xp.broadcast_to(value, layout.batch).reshape(-1, 1) if value.ndim else value
        )

    def eager(self) -> tuple[Dynamics, list[EventFunction]]:
        equations = self.equations
        parameters = [self.column(symbol) for symbol in equations.parameters]
        dynamics = SymbolicDynamics(self.layout.ops, equations, parameters)
        programs = iter(equations.event_programs)
        return dynamics, [
            partial(dynamics.scalar, next(programs))
            if isinstance(event.condition, sp.Basic)
            else per_row(self.layout, event.condition, "An event")
            for event in self.events
        ]

    @property
    def switches(self) -> Jumps:
        cache = self.equations.cache
        if Jumps not in cache:
            constant = [
                x for x in self.equations.parameters if not isinstance(self.values[x], Feedback)
            ]
            cache[Jumps] = Jumps(self.equations, frozenset(constant))
        return cache[Jumps]

    @property
    def has_breakpoints(self) -> bool:
        return bool(self.signals or self.switches)

    def jumps(self, low: float, high: float) -> np.ndarray | None:
        if not (switches := self.switches):
            return None
        return switches.times([self.by_row(x) for x in switches.parameters], low, high)

    def evaluate(self, expression: Any, t: Any, y: Any) -> Any:
        ops, equations = self.layout.ops, self.equations
        if isinstance(expression, str):
            expression = _resolve(
                expression, [*self.system.states, *self.system.parameters], "name"
            )
        if not isinstance(expression, sp.Basic):
            raise TypeError("Index a solution with a sympy expression, as in sol[x]; use sol.y[k].")
        expression = self.system.in_symbols(expression)
        if expression in equations.states:
            return y[..., equations.states.index(expression)]
        laws = {x: v.policy for x, v in self.values.items() if isinstance(v, Feedback)}
        expression = expression.xreplace({x: p for x, p in laws.items() if isinstance(p, sp.Basic)})
        t = t.reshape(t.shape + (1,) * (y.ndim - 1 - t.ndim))
        inputs = {equations.time: t} | {x: y[..., i] for i, x in enumerate(equations.states)}
        for symbol in expression.free_symbols & self.values.keys():
            inputs[symbol] = self._along(self.values[symbol], t, y)
        with np.errstate(all="ignore"):
            (value,) = Program([expression], list(inputs))(ops, list(inputs.values()))
        return (
            value
            if expression.is_Boolean or expression.is_Relational
            else ops.array(value) + 0 * y[..., 0]
        )

    def _along(self, value: Any, t: Any, y: Any) -> Any:
        """A parameter's values along a trajectory."""
        layout, ops = self.layout, self.layout.ops
        if isinstance(value, Signal):
            return ops.array(value.elementwise(to_host(t)))
        if isinstance(value, Feedback):
            policy = per_row(layout, value.policy, "The feedback")
            times = [s.reshape(-1, 1) if layout.batch else float(s) for s in t]
            columns = [
                policy(s, state) + 0 * state.reshape(layout.rows, -1)[:, :1]
                for s, state in zip(times, y, strict=True)
            ]
            return ops.array(ops.xp.stack(columns)).reshape(y.shape[:-1])
        return ops.array(value)

    def suspicion(self) -> str:
        pieces = {piece for rate in self.equations.rates for piece in rate.atoms(sp.Piecewise)}
        gaps = sorted(str(piece) for piece in pieces if piece.args[-1].cond is not sp.true)
        return f" {gaps[0]} is NaN where no branch applies." if gaps else ""


def _resolve(key: Any, variables: Sequence[sp.Expr], kind: str) -> sp.Expr:
    """The variable that a key of a dict means: itself, or the one with that name."""
    if not isinstance(key, str) and key in variables:
        return key
    named = {name_of(variable): variable for variable in variables}
    name = key if isinstance(key, str) else name_of(key)
    if name not in named:
        raise ValueError(unknown(kind, name, named))
    if isinstance(key, str | sp.FunctionClass):
        return named[name]
    raise ValueError(
        f"Two different symbols are called {name}: {sp.srepr(key)} and the system's "
        f"{sp.srepr(named[name])}. Create it once and use it throughout."
    )


def _require(values: Mapping[sp.Symbol, Any], symbol: sp.Symbol) -> Any:
    if symbol not in values:
        raise ValueError(
            f"The parameter {symbol} has no value. Give params={{{symbol}: …}}, or if it is the "
            f"time, say time={symbol} when you make the system."
        )
    return values[symbol]


def _bound(
    system: ODE, params: Mapping[Any, Any], events: Sequence[Event]
) -> tuple[Equations, dict[sp.Symbol, Any]]:
    """The equations with these events and kinds of parameter, and the values by plain symbol."""
    if not (params or events):
        return system.equations, {}
    conditions = [
        system.in_symbols(e.condition) for e in events if isinstance(e.condition, sp.Basic)
    ]
    values = _parameter_values(system, params, conditions)
    varying = [(x, _form(v)) for x, v in values.items() if isinstance(v, Signal | Feedback)]
    if not (varying or conditions):
        return system.equations, values
    return _specialised(system.equations, tuple(varying), tuple(conditions)), values


def _parameter_values(
    system: ODE, params: Mapping[Any, Any], conditions: Sequence[sp.Expr]
) -> dict[sp.Symbol, Any]:
    if not params:
        return {}
    given = {key: _parameter_value(system, key, value) for key, value in params.items()}
    others = [
        *conditions,
        *(
            v.policy
            for v in given.values()
            if isinstance(v, Feedback) and isinstance(v.policy, sp.Basic)
        ),
    ]
    known = system.parameters
    if others:
        known = system.parameters_in([*map(plain_symbol, known), *others])
    return {plain_symbol(_resolve(key, known, "parameter")): value for key, value in given.items()}


def _parameter_value(system: ODE, key: Any, value: Any) -> Any:
    if isinstance(value, (float, int)):
        return float(value)
    if isinstance(value, Signal):
        return value
    if isinstance(value, Feedback):
        python = callable(value.policy) and not isinstance(value.policy, sp.Basic)
        return value if python else Feedback(system.in_symbols(value.policy))
    if isinstance(value, str) or callable(value) or getattr(value, "free_symbols", None):
        raise TypeError(
            f"The parameter {key} must be a number or an array, not {value!r}. For one that "
            "changes, use oc.Signal or oc.Feedback."
        )
    array = as_array(value)
    if is_complex(array):
        raise TypeError(f"The parameter {key} is complex, but symbolic systems are real.")
    return array if array.ndim or is_tensor(array) else float(array)


def _form(value: Signal | Feedback) -> int | sp.Expr | None:
    """As much of a varying parameter as shapes the equations."""
    if isinstance(value, Signal):
        return len(value.coefficients)
    return value.policy if isinstance(value.policy, sp.Basic) else None


@lru_cache(maxsize=128)
def _specialised(
    equations: Equations,
    varying: tuple[tuple[sp.Symbol, int | sp.Expr | None], ...],
    events: tuple[sp.Expr, ...],
) -> Equations:
    """Write in the events, symbolic feedback, and each signal as a polynomial about its knot."""
    time, terms, signals = equations.time, [], {}
    for symbol, form in varying:
        if isinstance(form, int):
            knot, *coefficients = own = [sp.Dummy(real=True) for _ in range(form + 1)]
            signals[symbol] = sum(c * (time - knot) ** j for j, c in enumerate(coefficients))
            terms += own
    laws = {symbol: form for symbol, form in varying if isinstance(form, sp.Basic)}
    rates, events = (
        tuple(x.xreplace(laws).xreplace(signals) for x in group)
        for group in (equations.rates, events)
    )
    symbols = set().union(*(x.free_symbols for x in (*rates, *events))) - {
        *equations.states,
        time,
        *terms,
    }
    if circular := symbols & laws.keys():
        raise ValueError(f"A feedback law uses {circular.pop()}, which is itself feedback.")
    parameters = tuple(sorted(symbols, key=sp.default_sort_key))
    return replace(
        equations, rates=rates, parameters=parameters, events=events, signal_terms=tuple(terms)
    )


def _initial_state(system: ODE, y0: Any, values: dict[sp.Symbol, Any], t0: Any) -> Any:
    size = len(system.states)
    if hasattr(y0, "items"):
        y0 = _from_dict(system, y0, values | {system.time: t0})
    y0 = as_array(y0)
    if y0.ndim == 0 and size == 1:
        y0 = y0.reshape(1)
    if y0.shape[-1:] != (size,):
        raise ValueError(
            f"y0 has shape {tuple(y0.shape)}, but its last axis must hold the {size} states "
            f"{', '.join(map(str, system.states[:10]))}."
        )
    if is_complex(y0):
        raise TypeError("y0 is complex, but symbolic systems are real. Use a callable.")
    return y0


def _from_dict(system: ODE, y0: Mapping[Any, Any], values: Mapping[sp.Symbol, Any]) -> Any:
    """States by symbol or name. Velocities may stand in for the momenta that they determine."""
    velocities = list(getattr(system, "velocities", ()))
    given = {
        _resolve(key, [*system.states, *velocities], "state"): as_array(x) for key, x in y0.items()
    }
    ops = operations_for([*given.values(), *filter(is_tensor, values.values())])
    if any(map(is_complex, given.values())):
        raise TypeError("y0 is complex, but symbolic systems are real. Use a callable.")
    given = {state: ops.array(x) for state, x in given.items()}
    if given.keys() & velocities:
        momenta = system.momenta  # type: ignore[attr-defined]
        if given.keys() & momenta.keys():
            raise ValueError("y0 may give the velocities or the momenta, but not some of each.")
        constants = {
            x: ops.array(v) for x, v in values.items() if not isinstance(v, Signal | Feedback)
        }
        inputs = given | constants
        for state in (*system.states[: len(momenta)], *velocities):
            if state not in given:
                raise ValueError(f"y0 has no value for {state}.")
        given |= zip(
            momenta,
            Program(list(momenta.values()), list(inputs))(ops, list(inputs.values())),
            strict=True,
        )
    if missing := [state for state in system.states if state not in given]:
        raise ValueError(f"y0 has no value for {missing[0]}.")
    columns = [ops.array(given[state]) for state in system.states]
    shape = _common_batch((), [column.shape for column in columns])
    return ops.xp.stack([ops.xp.broadcast_to(column, shape) for column in columns], -1)


def _common_batch(batch: tuple[int, ...], shapes: Sequence[Any]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(batch, *shapes)
    except ValueError:
        raise ValueError(
            f"The batch {batch} of y0 and the shapes {[tuple(shape) for shape in shapes]} of the "
            "other inputs do not broadcast together."
        ) from None
