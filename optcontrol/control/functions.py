"""The terms of a control problem that are given as numpy functions, traced into expressions."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeAlias, TypeGuard

import numpy as np
import sympy as sp

from optcontrol._core.arrays import by_label
from optcontrol._core.errors import TracingError
from optcontrol._core.types import ArrayLike, ExprLike, Key
from optcontrol.control.state_space import Plant, is_system
from optcontrol.graph.from_callable.standalone import standalone
from optcontrol.graph.nodes import TRUE, Node, number, truth
from optcontrol.graph.program import Program
from optcontrol.integrate.posing.inputs import evaluate
from optcontrol.systems.expressions import as_entries, flattened
from optcontrol.systems.ode import name_of, spread_rates, time_of
from optcontrol.systems.to_sympy import to_sympy

Function: TypeAlias = Callable[..., ArrayLike]
"""Of (t, y, u), or at the final time of (t, y), and then of parameters by name."""
Variables: TypeAlias = "int | Key | Sequence[Key]"
"""Their number, or their symbols or names."""
Parameters: TypeAlias = "Sequence[Key] | Mapping[Key, int | tuple[int, ...]]"
"""Their symbols or names, or by name the shape of each."""

_RELATIONS = {"lt": sp.Le, "le": sp.Le, "eq": sp.Eq}
_CONNECTIVES = {"and": sp.And, "or": sp.Or, "not": sp.Not}
_WITH_CONTROLS = ("dynamics", "running_cost", "constraints")


def is_function(x: object) -> TypeGuard[Function]:
    return callable(x) and not isinstance(x, sp.Basic | sp.FunctionClass)


class Functions:
    """A problem's variables, as its functions take them. What is no function passes unchanged."""

    def __init__(
        self,
        dynamics: Any,
        states: Variables | None,
        controls: Variables,
        parameters: Parameters | None,
        initial: object,
        time: sp.Symbol | None,
    ) -> None:
        if is_system(dynamics):
            if (plant := Plant.of(dynamics)).dt:
                raise ValueError("A ControlProblem is continuous. oc.dlqr takes a discrete system.")
            dynamics = plant.rate
            states = (plant.states or len(plant.A)) if states is None else states
            if plant.inputs and isinstance(controls, int) and controls == len(plant.inputs):
                controls = plant.inputs
        self.dynamics: Any = list(dynamics) if isinstance(dynamics, Iterator) else dynamics
        self.controls: Any = _variables(controls, "u")
        self._initial, self._time = by_label(initial), time
        if states is None and is_function(dynamics):
            states = _states_of(self._initial)
        self.states: Any = None if states is None else _variables(states, "y")
        listed = [parameters] if isinstance(parameters, str | sp.Basic) else parameters or ()
        named = listed if isinstance(listed, Mapping) else dict.fromkeys(listed, ())
        self._parameters = {
            name_of(x): _variables(x, "") if shape == () else sp.IndexedBase(name_of(x), shape)
            for x, shape in named.items()
        }
        if is_function(dynamics):
            if len(set(own := self._states)) < len(own):
                raise ValueError(f"The states {own} must be distinct.")
            rates = self._traced(dynamics, "dynamics", self._expression)
            if len(rates) != len(own):
                raise ValueError(f"dynamics gives {len(rates)} rates for {len(own)} states.")
            self.dynamics = dict(zip(own, rates, strict=True))
        elif states is not None and flattened(self.states) != spread_rates(self.dynamics)[0]:
            raise ValueError("The states are not the keys of the dynamics. Give states=None.")

    def cost(self, given: ExprLike | Function, argument: str) -> ExprLike:
        if not is_function(given):
            return given
        if len(values := self._traced(given, argument, self._expression)) != 1:
            raise ValueError(f"{argument} must give one number, not {len(values)}.")
        return values[0]

    def relations(self, given: Iterable[sp.Basic | Function], argument: str) -> list[sp.Basic]:
        def parts(node: Node, variables: Sequence[sp.Expr]) -> list[sp.Basic]:
            if (node := truth(node)).op == "and":
                return [x for part in node.args for x in parts(part, variables)]
            if node is TRUE or (node.op in ("lt", "le") and _is_unlimited(*node.args)):
                return []
            if node.op not in _RELATIONS:
                raise TypeError(
                    f"A function in {argument}= must return comparisons, as in [y[0] <= 1, "
                    "u[0] == y[1]], with one of <=, >= and == in each."
                )
            return [_relation(node, variables)]

        return [
            relation
            for x in given
            for relation in (self._traced(x, argument, parts) if is_function(x) else [x])
        ]

    def region(self, given: sp.Basic | Function, argument: str) -> sp.Basic:
        """From a function of (t, y) that returns a condition, or several that must all hold."""

        def condition(node: Node, variables: Sequence[sp.Expr]) -> list[sp.Basic]:
            if node.op in _CONNECTIVES:
                return [_CONNECTIVES[node.op](*(condition(x, variables)[0] for x in node.args))]
            if node.op not in _RELATIONS:
                raise TypeError(
                    f"A function for {argument} must return comparisons, as in y @ y <= 1, or "
                    "several joined by &, | and ~."
                )
            return [_relation(node, variables)]

        return sp.And(*self._traced(given, argument, condition)) if is_function(given) else given

    @property
    def _states(self) -> Sequence[sp.Expr]:
        if is_function(self.dynamics):
            return flattened(self.states)
        return spread_rates(self.dynamics)[0]

    @staticmethod
    def _expression(node: Node, variables: Sequence[sp.Expr]) -> list[sp.Basic]:
        return [to_sympy(number(node), variables)]

    def _traced(
        self,
        function: Function,
        argument: str,
        written: Callable[[Node, Sequence[sp.Expr]], list[sp.Basic]],
    ) -> list[sp.Basic]:
        states, controls = np.array(self._states), np.array(flattened(self.controls), object)
        if isinstance(self.controls, sp.Expr) and self.controls in controls:  # one, given bare
            controls = controls.reshape(())
        given = [time_of(self._states, self._time), states, controls]
        given = given[: 3 if argument in _WITH_CONTROLS else 2]
        named = self._parameters_of(function, len(given), argument)
        arrays = [as_entries(x) for x in (*given, *named.values())]
        shapes = [x.shape for x in arrays]
        variables = [x for array in arrays for x in array.flat]
        if taken := set(named) & {name_of(x) for x in (*states, *controls.flat)}:
            raise ValueError(f"The parameter {min(taken)} has the name of a state or a control.")
        try:
            outputs = standalone(
                function, shapes[: len(given)], dict(zip(named, shapes[len(given) :], strict=True))
            )
            _compare(function, outputs, shapes, list(named), self._trials(variables))
        except TracingError as error:
            names = [*"tyu"[: len(given)], *named]
            sizes = ", ".join(f"{x} {shape}" for x, shape in zip(names, shapes, strict=True))
            raise TracingError(
                f"{argument} cannot be turned into a formula, which an optimiser needs for its "
                f"derivatives: {error}. The arguments' shapes were {sizes}, as set by states=, "
                "controls= and parameters=."
            ) from error
        return [x for node in outputs for x in written(node, variables)]

    def _trials(self, variables: Sequence[sp.Expr]) -> np.ndarray:
        """Points (4, variables) in general position, of which two are near the initial state."""
        points = np.random.default_rng(0).uniform(0.1, 1, (4, len(variables)))
        points[0] *= -1
        given: Any = self._initial
        if isinstance(given, Mapping):
            values = [given.get(x, given.get(name_of(x))) for x in self._states]
        else:
            values = list(given) if np.iterable(given) else [given]
        for k, value in enumerate(values[: len(self._states)]):
            if isinstance(value, Real):
                points[2:, 1 + k] = float(value) + 0.01 * points[2:, 1 + k]
        return points

    def _parameters_of(self, function: Function, count: int, argument: str) -> dict[str, sp.Basic]:
        """Its further arguments that have no default, or that are listed in `parameters`."""
        try:
            bound = (signature := inspect.signature(function)).bind_partial(*range(count))
        except TypeError:
            taken = ", ".join("tyu"[:count])
            raise TypeError(f"A function for {argument} must take ({taken}).") from None
        found: dict[str, sp.Basic] = {}
        for name, own in signature.parameters.items():
            if own.kind is own.VAR_KEYWORD:
                found |= self._parameters
            elif name in bound.arguments or own.kind is own.VAR_POSITIONAL:
                continue
            elif name in self._parameters or own.default is own.empty:
                found[name] = self._parameters.get(name, sp.Symbol(name))
        return found


def _relation(comparison: Node, variables: Sequence[sp.Expr]) -> sp.Basic:
    left, right = comparison.args
    return _RELATIONS[comparison.op](to_sympy(left - right, variables), 0)


def _is_unlimited(lesser: Node, greater: Node) -> bool:
    return lesser.value == -math.inf or greater.value == math.inf


def _compare(
    function: Function,
    outputs: Sequence[Node],
    shapes: Sequence[tuple[int, ...]],
    names: Sequence[str],
    points: np.ndarray,
) -> None:
    """With plain calls, at those of the points at which the function has a value."""
    program = Program(list(map(number, outputs)))
    traced, nudged = (evaluate(program, [*x.T]) for x in (points, points * (1 + 1e-9)))
    for point, value, near in zip(points, traced, nudged, strict=True):
        parts = np.split(point.copy(), np.cumsum(list(map(math.prod, shapes)))[:-1])
        given = [x.reshape(shape)[()] for x, shape in zip(parts, shapes, strict=True)]
        count = len(given) - len(names)
        try:
            with np.errstate(all="ignore"):
                result = function(*given[:count], **dict(zip(names, given[count:], strict=True)))
        except (ArithmeticError, ValueError, IndexError):
            continue
        plain = _flat(result)
        finite = np.isfinite(plain)
        slack = 1e-9 * (1 + abs(plain[finite]).max(initial=0)) + abs(near - value)
        if not np.isclose(value, plain, 1e-7, np.nan_to_num(slack))[finite].all():
            raise TracingError(f"at {point} it returns {plain}, but its trace gives {value}")


def _flat(value: ArrayLike) -> np.ndarray:
    if isinstance(value, list | tuple):
        return np.concatenate(list(map(_flat, value)))
    return np.ravel(value).astype(float)


def _states_of(initial: Any) -> Variables:
    if initial is None:
        raise TypeError(
            "With dynamics as a function, give states= (a number or names) or initial=."
        )
    if isinstance(initial, Mapping):
        return list(initial)
    return len(list(initial)) if np.iterable(initial) else 1


def _variables(given: Any, letter: str) -> Any:
    """With a symbol for each name, and an array's entries for a number or "x[0]", "x[1]" and on."""
    if isinstance(given, Real) and not (isinstance(given, Integral) and int(given) >= 0):
        raise ValueError(f"A number of states or controls must be a whole number, not {given!r}.")
    if isinstance(given, Integral) and not isinstance(given, sp.Basic):
        return [sp.IndexedBase(letter, (given,))[k] for k in range(given)]
    if isinstance(given, list) and given and isinstance(given[0], str):
        letter = given[0].removesuffix("[0]")
        if given == [f"{letter}[{k}]" for k in range(len(given))]:
            return _variables(len(given), letter)
    if isinstance(given, list | tuple | Iterator):
        return [sp.Symbol(x) if isinstance(x, str) else x for x in given]
    return sp.Symbol(given) if isinstance(given, str) else given
