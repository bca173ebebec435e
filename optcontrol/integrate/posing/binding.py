"""Reading the initial state and the parameters that a user gives a symbolic system."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import sympy as sp

from optcontrol._core.arrays import as_array, is_complex, is_tensor
from optcontrol._core.naming import unknown
from optcontrol.graph.from_sympy import to_program
from optcontrol.integrate.events import Event
from optcontrol.systems.layout import operations_for
from optcontrol.systems.ode import ODE, name_of, plain_symbol
from optcontrol.systems.signals import Feedback, Signal
from optcontrol.systems.symbolic import SymbolicEquations


def resolve(key: Any, variables: Sequence[sp.Expr], kind: str) -> sp.Expr:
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


def require_value(values: Mapping[sp.Symbol, Any], symbol: sp.Symbol) -> Any:
    if symbol not in values:
        raise ValueError(
            f"The parameter {symbol} has no value. Give params={{{symbol}: …}}, or if it is the "
            f"time, say time={symbol} when you make the system."
        )
    return values[symbol]


def bind_parameters(
    system: ODE, params: Mapping[Any, Any], events: Sequence[Event]
) -> tuple[SymbolicEquations, dict[sp.Symbol, Any]]:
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
    return {plain_symbol(resolve(key, known, "parameter")): value for key, value in given.items()}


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
    if is_tensor(array):
        return array.clone()  # the solution keeps the values that it was solved with
    return array.copy() if array.ndim else float(array)


def _form(value: Signal | Feedback) -> int | sp.Expr | None:
    """As much of a varying parameter as shapes the equations."""
    if isinstance(value, Signal):
        return len(value.coefficients)
    return value.policy if isinstance(value.policy, sp.Basic) else None


@lru_cache(maxsize=128)
def _specialised(
    equations: SymbolicEquations,
    varying: tuple[tuple[sp.Symbol, int | sp.Expr | None], ...],
    events: tuple[sp.Expr, ...],
) -> SymbolicEquations:
    """Write in the events, symbolic feedback, and each signal as a polynomial about its knot."""
    time, terms, signals = equations.time, [], {}
    for symbol, form in varying:
        if isinstance(form, int):
            # Named, or a forked worker, which numbers its dummies alike, could make equal ones.
            knot, *coefficients = own = [sp.Dummy("piece", real=True) for _ in range(form + 1)]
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


def initial_state(system: ODE, y0: Any, values: dict[sp.Symbol, Any], t0: Any) -> Any:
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
    _require_real([y0])
    return y0


def _require_real(parts: Iterable[Any]) -> None:
    if any(map(is_complex, parts)):
        raise TypeError("y0 is complex, but symbolic systems are real. Use a callable.")


def _from_dict(system: ODE, y0: Mapping[Any, Any], values: Mapping[sp.Symbol, Any]) -> Any:
    """States by symbol or name. Velocities may stand in for the momenta that they determine."""
    velocities = list(getattr(system, "velocities", ()))
    given = {
        resolve(key, [*system.states, *velocities], "state"): as_array(x) for key, x in y0.items()
    }
    ops = operations_for([*given.values(), *filter(is_tensor, values.values())])
    _require_real(given.values())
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
            to_program(list(momenta.values()), list(inputs))(ops, list(inputs.values())),
            strict=True,
        )
    if missing := [state for state in system.states if state not in given]:
        stand_in = dict(zip(system.states[len(velocities) :], velocities, strict=False))
        other = f", or for its velocity {stand_in[missing[0]]}" if missing[0] in stand_in else ""
        raise ValueError(f"y0 has no value for {missing[0]}{other}.")
    columns = [ops.array(given[state]) for state in system.states]
    shape = common_batch((), [column.shape for column in columns])
    return ops.xp.stack([ops.xp.broadcast_to(column, shape) for column in columns], -1)


def common_batch(batch: tuple[int, ...], shapes: Sequence[Any]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(batch, *shapes)
    except ValueError:
        raise ValueError(
            f"The batch {batch} of y0 and the shapes {[tuple(shape) for shape in shapes]} of the "
            "other inputs do not broadcast together."
        ) from None
