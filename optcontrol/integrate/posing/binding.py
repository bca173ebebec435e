"""Reading the initial state and the parameters that a user gives a symbolic system."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from typing import Any, TypeAlias, TypeGuard

import numpy as np
import sympy as sp

from optcontrol._core.arrays import as_array, by_label, is_complex, is_tensor, to_host
from optcontrol._core.types import Array, ArrayLike, Key
from optcontrol.graph.from_sympy import to_program
from optcontrol.integrate.events.event import Event, Reset
from optcontrol.integrate.posing.keys import Block, Keys
from optcontrol.integrate.posing.options import Parameters
from optcontrol.integrate.posing.tensor_values import Columns, TensorValues, given_symbols, samples
from optcontrol.systems.expressions import MATRICES, as_entries, free_symbols
from optcontrol.systems.layout import FLOAT64, operations_for
from optcontrol.systems.ode import ODE, as_written, plain_symbol
from optcontrol.systems.signals import Feedback, Signal
from optcontrol.systems.symbolic import SymbolicEquations

Bound: TypeAlias = "float | Array | Signal | Feedback"
"""The checked value of one scalar parameter. An array broadcasts against the batch."""

_VARYING = (Signal, Feedback)
_NUMBERS = frozenset({float, int, np.float64})


def state_keys(system: ODE) -> Keys:
    """The states, and the velocities that may stand in for momenta."""
    velocities = tuple(getattr(system, "velocities", ()))
    cache, key = system.equations.cache, (Keys, "states", velocities)
    if key not in cache:
        cache[key] = Keys([*system.equations.states, *map(plain_symbol, velocities)], "state")
    keys: Keys = cache[key]
    return keys


def _parameter_keys(system: ODE, others: tuple[sp.Expr, ...]) -> Keys:
    """The parameters of the system and of the other expressions."""
    if others:
        return _more_parameter_keys(system, others)
    cache = system.equations.cache
    if Keys not in cache:
        cache[Keys] = Keys(system.equations.parameters, "parameter")
    keys: Keys = cache[Keys]
    return keys


@lru_cache(maxsize=32)
def _more_parameter_keys(system: ODE, others: tuple[sp.Expr, ...]) -> Keys:
    written = system.parameters_in([*system.equations.parameters, *others])
    return Keys(map(plain_symbol, written), "parameter")


def require_values(equations: SymbolicEquations, values: Mapping[sp.Symbol, Bound]) -> None:
    if not equations.parameter_set <= given_symbols(values):
        symbol = next(x for x in equations.parameters if x not in values)
        raise ValueError(
            f"The parameter {symbol} has no value. Give params={{{symbol}: …}}, or if it is the "
            f"time, say time={symbol} when you make the system."
        )


def bind_parameters(
    system: ODE, params: Mapping[Key, Any], events: Sequence[Event]
) -> tuple[SymbolicEquations, Mapping[sp.Symbol, Bound]]:
    """The equations with these events and kinds of parameter, and the values by plain symbol."""
    if not (params or events):
        return system.equations, {}
    conditions = tuple(
        system.in_symbols(e.condition) for e in events if isinstance(e.condition, sp.Basic)
    )
    resets = tuple(_new_state(system, e.reset) for e in events)
    others = (*conditions, *(x for reset in resets for x in reset))
    varying: tuple[tuple[sp.Symbol, int | sp.Expr | None], ...] = ()
    if (kinds := set(map(type, params.values()))) <= _NUMBERS:
        keys = _parameter_keys(system, others)
        # Sets and dicts hand on their hashes, so the usual case runs no Python for a parameter.
        if not set(params) <= keys.plain:
            values = _values(system, params, keys)
        elif kinds <= {float}:
            values = dict(params)
        else:
            values = dict(zip(params, map(float, params.values()), strict=True))
    else:
        laws = (law for value in params.values() for law in _laws(system, value))
        values = _values(system, params, _parameter_keys(system, (*others, *laws)))
        if any(issubclass(kind, _VARYING) for kind in set(map(type, samples(values)))):
            varying = tuple((x, _form(v)) for x, v in values.items() if isinstance(v, _VARYING))
    if not (varying or others):
        return system.equations, values
    return _specialised(
        system.equations, varying, conditions, resets if any(resets) else ()
    ), values


def expressions_beside(system: ODE, params: Parameters, events: Sequence[Event]) -> list[sp.Expr]:
    """The symbolic conditions, resets and feedback laws, which may have their own parameters."""
    return [
        *(system.in_symbols(e.condition) for e in events if isinstance(e.condition, sp.Basic)),
        *(x for e in events for x in _new_state(system, e.reset)),
        *(law for value in params.values() for law in _laws(system, value)),
    ]


def _new_state(system: ODE, reset: Reset | None) -> tuple[sp.Expr, ...]:
    """A value for every state, or nothing if the reset is not symbolic."""
    if not isinstance(reset, Mapping):
        return ()
    states = system.equations.states
    for key in reset:
        if key in system.parameters:
            raise ValueError(f"A reset changes only states. Make {key} one, with the rate 0.")
    given = state_keys(system).spread(reset)
    if velocities := given.keys() - set(states):
        raise ValueError(f"A reset gives momenta, not the velocity {as_written(velocities.pop())}.")
    return tuple(system.in_symbols(given[x]) if x in given else x for x in states)


def _is_symbolic(feedback: Feedback) -> bool:
    return isinstance(feedback.policy, (sp.Basic, *MATRICES)) or not callable(feedback.policy)


def _laws(system: ODE, value: object) -> Iterable[sp.Expr]:
    """The symbolic feedback in a parameter's value."""
    if isinstance(value, Feedback) and _is_symbolic(value):
        return map(system.in_symbols, as_entries(value.policy).flat)
    return [x for item in value for x in _laws(system, item)] if _is_mixed(value) else ()


def _is_mixed(value: object) -> TypeGuard[list[object] | tuple[object, ...]]:
    """Whether it is a list with a signal or feedback in it."""
    return isinstance(value, (list, tuple)) and any(
        isinstance(item, _VARYING) or _is_mixed(item) for item in value
    )


def _values(system: ODE, params: Parameters, keys: Keys) -> Mapping[sp.Symbol, Bound]:
    """An entry that is given alone overrides its array's."""
    wholes: dict[sp.Symbol, Bound] = {}
    values: dict[sp.Symbol, Bound] = {}
    arrays: list[Columns] = []
    tensors: dict[sp.Symbol, Any] = {}
    for key, value in params.items():
        found = keys[key]
        if not isinstance(found, Block):
            if type(value) is float:
                values[found] = value
            elif is_tensor(value) and not value.is_complex():
                tensors[found] = value
            else:
                values[found] = _parameter_value(system, key, value)
        elif isinstance(value, Feedback) and _is_symbolic(value):
            wholes.update((x, Feedback(system.in_symbols(v))) for x, v in found.pairs(value.policy))
        elif _is_mixed(value):
            wholes.update((x, _parameter_value(system, x, v)) for x, v in found.pairs(value))
        elif isinstance(value, _VARYING):
            raise TypeError(f"{key} is an array, so give a list with a value for each entry.")
        else:
            columns = found.select(as_array(_parameter_value(system, key, _vector(value, found))))
            if isinstance(columns, np.ndarray):
                entries = _unstacked(columns.astype(float, copy=False))
                wholes.update(zip(found.symbols, entries, strict=True))
            else:
                arrays.append(Columns(found.symbols, columns, found.members))
                wholes = {x: v for x, v in wholes.items() if x not in found.members}
    if arrays or tensors:
        return TensorValues.of(arrays, tensors, wholes, values)
    return wholes | values if wholes else values


def _vector(value: object, block: Block) -> object:
    """A matrix is sympy's way to write a vector too."""
    if isinstance(value, sp.MatrixBase) and len(block.shape) == 1 and 1 in value.shape:
        return sp.Array(list(value))
    return value


def _unstacked(columns: Array) -> Iterable[Array | float]:
    """Along the last axis. Single numbers in float32 stay in it."""
    if not isinstance(columns, np.ndarray):
        return columns.unbind(-1)
    if columns.ndim > 1 or columns.dtype == np.float32:
        return np.moveaxis(columns, -1, 0)
    return list(map(float, columns.tolist()))


def _parameter_value(system: ODE, key: Key, value: Any) -> Any:
    if isinstance(value, (float, int)):
        return float(value)
    if isinstance(value, Signal):
        return value
    if isinstance(value, Feedback):
        return Feedback(system.in_symbols(value.policy)) if _is_symbolic(value) else value
    if isinstance(value, str) or callable(value) or getattr(value, "free_symbols", None):
        raise TypeError(
            f"The parameter {key} must be a number or an array, not {value!r}. For one that "
            "changes, use oc.Signal or oc.Feedback."
        )
    array = _as_numbers(value, f"The parameter {getattr(key, 'name', key)}")
    if is_complex(array):
        raise TypeError(f"The parameter {key} is complex, but symbolic systems are real.")
    if not isinstance(array, np.ndarray):
        return array.clone()  # the solution keeps the values that it was solved with
    return array.copy() if array.ndim else float(array)


def _as_numbers(value: ArrayLike | sp.Basic, what: str = "y0") -> Array:
    """A matrix of one entry is a number, and not a batch."""
    if not isinstance(value, MATRICES):
        return as_array(value, what)
    entries = as_entries(value)
    return to_host(entries.reshape(()) if entries.shape == (1, 1) else entries, what)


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
    resets: tuple[tuple[sp.Expr, ...], ...],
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
    rates, events, *new = (
        tuple(x.xreplace(laws).xreplace(signals) for x in group)
        for group in (equations.rates, events, *resets)
    )
    symbols = free_symbols([*rates, *events, *chain(*new)]) - {*equations.states, time, *terms}
    if circular := symbols & laws.keys():
        raise ValueError(f"A feedback law uses {circular.pop()}, which is itself feedback.")
    parameters = tuple(sorted(symbols, key=sp.default_sort_key))
    return replace(
        equations,
        rates=rates,
        parameters=parameters,
        events=events,
        signal_terms=tuple(terms),
        resets=tuple(new),
    )


def initial_state(system: ODE, y0: Any, values: Mapping[sp.Symbol, Bound], t0: ArrayLike) -> Array:
    size = len(system.states)
    if hasattr(y0, "items") and isinstance(y0 := by_label(y0), (dict, Mapping)):
        y0 = _from_dict(system, y0, values, t0)
    elif isinstance(y0, sp.MatrixBase) and len(y0) == size:
        y0 = list(y0)
    y0 = as_array(y0, "y0")
    if (shape := system.shape) and y0.shape[-1:] != (size,) and y0.shape[-len(shape) :] == shape:
        y0 = y0.reshape(*y0.shape[: -len(shape)], size)
    if y0.ndim == 0 and size == 1:
        y0 = y0.reshape(1)
    if system.algebraic and (y0.shape[-1:] or (1,)) == (size - len(system.algebraic),):
        ops, y0 = operations_for([y0]), y0.reshape(y0.shape or (1,))
        guess = ops.array(np.zeros((*y0.shape[:-1], len(system.algebraic))))
        y0 = ops.xp.concatenate([ops.array(y0), guess], axis=-1)
    if y0.shape[-1:] != (size,):
        raise ValueError(
            f"y0 has shape {tuple(y0.shape)}, but its last axis must hold the {size} states "
            f"{', '.join(map(str, system.states[:10]))}."
        )
    if y0.dtype is not FLOAT64.dtype:
        _require_real([y0])
    return y0


def _require_real(parts: Iterable[Array]) -> None:
    if any(map(is_complex, parts)):
        raise TypeError("y0 is complex, but symbolic systems are real. Use a callable.")


def _from_dict(
    system: ODE, y0: Mapping[Key, ArrayLike], values: Mapping[sp.Symbol, Bound], t0: ArrayLike
) -> Array:
    """States by symbol, name or array. Velocities may stand in for the momenta."""
    keys, states = state_keys(system), system.equations.states
    tensors = _tensors([*samples(values), t0])
    if not tensors and tuple(y0) == states and _NUMBERS.issuperset(map(type, y0.values())):
        return np.array([*y0.values()], float)
    wholes: dict[sp.Symbol, Array | float] = {}
    given: dict[sp.Expr, Any] = {}
    for key, value in y0.items():
        if isinstance(found := keys[key], Block):
            array = found.select(_as_numbers(_vector(value, found)))
            _require_real([array])
            wholes.update(zip(found.symbols, _unstacked(array), strict=True))
        else:
            given[found] = value if type(value) in _NUMBERS else _as_numbers(value)
    given = dict.fromkeys(states[len(states) - len(system.algebraic) :], 0.0) | wholes | given
    if not tensors and _NUMBERS.issuperset(map(type, given.values())):
        with suppress(KeyError):
            if len(given) == len(states):
                return np.array([given[x] for x in states], float)
    given = {state: as_array(x) for state, x in given.items()}
    ops = operations_for([*given.values(), *tensors])
    _require_real(given.values())
    given = {as_written(state): ops.array(x) for state, x in given.items()}
    velocities = list(getattr(system, "velocities", ()))
    if given.keys() & velocities:
        momenta = system.momenta  # type: ignore[attr-defined]
        if given.keys() & momenta.keys():
            raise ValueError("y0 may give the velocities or the momenta, but not some of each.")
        constants = {**values, system.time: t0}.items()
        inputs = given | {
            as_written(x): ops.array(v) for x, v in constants if not isinstance(v, _VARYING)
        }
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
    shape = common_batch((), list(dict.fromkeys(column.shape for column in columns)))
    columns = [x if x.shape == shape else ops.xp.broadcast_to(x, shape) for x in columns]
    return ops.xp.stack(columns, -1)


def _tensors(values: Sequence[object]) -> list[Array]:
    return [] if _NUMBERS.issuperset(map(type, values)) else list(filter(is_tensor, values))


def common_batch(batch: tuple[int, ...], shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(batch, *shapes)
    except ValueError:
        raise ValueError(
            f"The batch {batch} of y0 and the shapes {[tuple(shape) for shape in shapes]} of the "
            "other inputs do not broadcast together."
        ) from None
