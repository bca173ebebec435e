"""Setting up an experiment on a Python function."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from optcontrol._core.arrays import to_host
from optcontrol._core.errors import TracingError
from optcontrol._core.naming import unknown
from optcontrol.fitting.posing.setup import Conditions, Observation, Setup
from optcontrol.fitting.posing.unknowns import Unknown, all_filled, filled, places
from optcontrol.graph.from_callable.trace import tracing
from optcontrol.graph.nodes import Node, stretch
from optcontrol.graph.traversal import renumbered
from optcontrol.integrate.output.solution import Solution
from optcontrol.integrate.posing.models import Model, Variable
from optcontrol.integrate.posing.variables import Keyword, Variables
from optcontrol.integrate.tracing.calls import Calls, Varied
from optcontrol.systems.signals import Feedback, Signal

if TYPE_CHECKING:
    from optcontrol._core.types import Key
    from optcontrol.systems.callables import System

Function = Callable[..., object]
_WHOLE_STATE = "y"


class CallableSetup(Setup):
    """The field and each observed function get the parameters that they name."""

    def __init__(
        self,
        system: System,
        conditions: Conditions,
        options: Mapping[str, Any],
        observe: Mapping[str, object],
    ) -> None:
        super().__init__(system, conditions, options)
        self._all = {name: x for params in conditions.params for name, x in params.items()}
        self.y0, names = _initial_state(conditions)
        self._observed = [
            x
            for key, shape in conditions.measurements.shapes.items()
            for x in self._resolved(key, observe.get(str(key), key), shape, names)
        ]
        functions = [x for x in self._observed if callable(x)]
        self._taken = {g: _named_by(g, self._all) for g in functions}
        # What nothing names goes to the field, whose error then says so.
        elsewhere = {
            name
            for g in [*functions, *filter(callable, observe.values())]
            for name in _named_by(g, self._all)
        }
        own = _named_by(system, self._all) if elsewhere else ()
        self.params = {k: x for k, x in self._all.items() if k in own or k not in elsewhere}
        marked = [*self._all.values(), self.y0]
        self.unknowns = [x for value in marked for _, x in places(value)]
        states = [None if callable(x) else x for x in self._observed]
        self.observed_states = None if functions else [x for x in states if x is not None]
        self.guess_initial_values(states)

    def _resolved(
        self, key: Hashable, meaning: Any, shape: tuple[int, ...], names: list[str]
    ) -> list[int | Function]:
        """For each place of a column, a function or a flat index into the state."""
        found: list[int | Function] = [meaning]
        if not callable(meaning):
            if isinstance(meaning, str):
                alone = self.y0.size == len(self.conditions.measurements.shapes) == 1 and not names
                if not alone and meaning not in (*names, _WHOLE_STATE):
                    raise ValueError(
                        f"The column {key!r} is no part of the state. Say what it measures, as in "
                        f"observe={{{key!r}: 0}} or with a function g(t, y), or name the states by "
                        f"giving y0 as a dict. {unknown('state', meaning, names) if names else ''}"
                    )
                meaning = names.index(meaning) if meaning in names else ...
            try:
                indices = np.arange(self.y0.size).reshape(self.y0.shape or 1)[meaning]
            except IndexError:
                raise ValueError(
                    f"The column {key!r} is no index into a state of shape {self.y0.shape}."
                ) from None
            found = indices.ravel().tolist()
        if len(found) != math.prod(shape):
            raise ValueError(
                f"The column {key!r} has rows of shape {shape}, for {len(found)} values."
            )
        return found

    def observe(self, solution: Solution, values: np.ndarray) -> np.ndarray:
        params, flat = all_filled(self._all, values), solution.y.reshape(len(solution.t), -1)

        def at(g: Function, t: float, y: np.ndarray) -> float:
            own = {str(name): _value_at(params[name], t, y) for name in self._taken[g]}
            return float(to_host(g(t, y.copy(), **own), "An observed function's result").item())  # type: ignore[arg-type]

        points = list(zip(solution.t.tolist(), solution.y, strict=True))
        return np.column_stack(
            [[at(g, *x) for x in points] if callable(g) else flat[:, g] for g in self._observed]
        )

    def variables(self) -> Variables:
        own = {x: Variable(name, k) for name, v in self.params.items() for k, x in places(v)}
        names = dict.fromkeys(x.parameter for x in own.values())
        keywords = {str(x): Keyword(np.shape(self.params[x])) for x in names}  # type: ignore[call-overload]
        return Variables(tuple(own.get(x, Variable(None)) for x in self.unknowns), keywords)

    def observation(self, model: Model, values: np.ndarray, times: np.ndarray) -> Observation:
        params, size = dict(self._all), self.y0.size
        numbers: list[float] = []
        place: dict[Unknown, int] = {}
        for name, value in self._all.items():
            if found := {x: len(numbers) + k for k, x in places(value)}:
                given = filled(value, values)
                params[name], place = Varied(given, len(numbers), False), place | found
                numbers += np.ravel(given).tolist()  # type: ignore[call-overload]

        def trace() -> list[Node]:
            calls = Calls(model.layout, size)
            return [
                calls.scalar(g, {str(name): params[name] for name in self._taken[g]})
                if callable(g)
                else stretch("input", 1 + g)
                for g in self._observed
            ]

        nodes, recording = tracing(trace)
        if recording.first_error:
            raise TracingError(f"an observed function raises {recording.first_error!r}")
        nodes = renumbered(nodes, lambda k: k and (k + len(numbers) if k <= size else k - size))
        columns = tuple(map(place.get, self.unknowns))
        return Observation(tuple(nodes), numbers, columns, recording.data())


def _initial_state(conditions: Conditions) -> tuple[np.ndarray, list[str]]:
    """A dict names the states, in its order."""
    *earlier, given = conditions.y0
    names: list[str] = []
    if isinstance(given, Mapping):
        named = {**earlier[0], **given} if earlier and isinstance(earlier[0], Mapping) else given
        names, given = list(map(str, named)), np.array([*named.values()], object)
    if not any(places(given)):
        return to_host(given, "y0"), names  # type: ignore[arg-type]
    return np.asarray(given, object), names


def _named_by(function: object, params: Mapping[Key, object]) -> list[Key]:
    """Those of the parameters that a function takes after the time and the state."""
    try:
        taken = inspect.signature(function).parameters  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return list(params)
    if any(x.kind is x.VAR_KEYWORD for x in taken.values()):
        return list(params)
    return [name for name in params if name in list(taken)[2:]]


def _value_at(value: object, t: float, y: np.ndarray) -> object:
    if isinstance(value, Feedback):
        return value.policy(t, y.copy())
    return value(t) if isinstance(value, Signal) else value
