"""The statement of an optimal control problem."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import FrozenInstanceError
from functools import cached_property
from typing import Any, NoReturn, Self, TypeAlias, TypeVar

import numpy as np
import sympy as sp

from optcontrol._core.arrays import as_dict, as_float, by_label, to_host
from optcontrol._core.free import Free
from optcontrol._core.garbage import collector_paused
from optcontrol._core.options import checks_options
from optcontrol._core.spans import checked_span
from optcontrol._core.types import ArrayLike, ExprLike, Floats, Key
from optcontrol.control.functions import Function, Functions, Parameters, Variables
from optcontrol.control.state_space import StateSpace
from optcontrol.graph.from_sympy import to_program
from optcontrol.graph.program import Program
from optcontrol.integrate.posing.keys import Block, Keys
from optcontrol.systems.expressions import flattened
from optcontrol.systems.layout import FLOAT64
from optcontrol.systems.ode import ODE, Rates, as_expression, as_written, name_of, plain_symbol
from optcontrol.systems.signals import Params, Signal

Values = dict[sp.Symbol, float | Signal]
Initial: TypeAlias = "Mapping[Key, ExprLike | Free] | Sequence[ExprLike | Free] | ArrayLike | None"
"""The initial state, by symbol or in order."""
Bounds: TypeAlias = "Mapping[Key, tuple[ExprLike | None, ExprLike | None]]"
Derived = TypeVar("Derived")
Entry = TypeVar("Entry")


def _refuse_change(*_: object, **__: object) -> NoReturn:
    raise FrozenInstanceError(
        "A ControlProblem cannot be changed. Make another, as with problem.replace(running_cost=…)."
    )


class _FrozenDict(dict[sp.Symbol, Entry]):
    __setitem__ = __delitem__ = __ior__ = _refuse_change
    update = setdefault = pop = popitem = clear = _refuse_change

    def __reduce__(self) -> tuple[type[Self], tuple[dict[sp.Symbol, Entry]]]:
        return type(self), (dict(self),)


class Memoizing:
    """Keeps what solvers derive from a problem, but not in a pickle."""

    _cache: dict[Hashable, Any]

    def derived(self, make: Callable[..., Derived], *form: Hashable) -> Derived:
        """`make(self, *form)`, such as compiled code, which is kept for the next time."""
        if (key := (make, *form)) not in self._cache:
            with collector_paused():
                self._cache[key] = make(self, *form)
        return self._cache[key]

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_cache": {}}


class ProblemStatement(Memoizing):
    """The checked terms of a `ControlProblem`, from which its optimality conditions are derived."""

    @checks_options
    def __init__(
        self,
        dynamics: Rates | Function | StateSpace,
        controls: Variables,
        running_cost: ExprLike | Function = 0,
        terminal_cost: ExprLike | Function = 0,
        *,
        t_span: tuple[float | Free, float | Free],
        initial: Initial = None,
        final: Mapping[Key, ExprLike | Free] | Sequence[ExprLike | Free | None] | None = None,
        final_constraints: Iterable[sp.Basic | Function] | sp.Basic | Function = (),
        bounds: Bounds | None = None,
        constraints: Iterable[sp.Basic | Function] | sp.Basic | Function = (),
        periodic: Iterable[Key] | Key = (),
        time: sp.Symbol | None = None,
        states: Variables | None = None,
        parameters: Parameters | None = None,
    ) -> None:
        self._cache = {}
        constraints, final_constraints = _listed(constraints), _listed(final_constraints)
        periodic = _listed(periodic)
        time = time or _variable_of_integration(constraints, final_constraints)
        traced = Functions(dynamics, states, controls, parameters, initial, time)
        running_cost = traced.cost(running_cost, "running_cost")
        terminal_cost = traced.cost(terminal_cost, "terminal_cost")
        constraints = traced.relations(constraints, "constraints")
        final_constraints = traced.relations(final_constraints, "final_constraints")
        self.system = ODE(traced.dynamics, time)
        """The dynamics as written, with the controls among its parameters."""
        plain = self.system.in_symbols
        self.time: sp.Symbol = self.system.time
        self.states: tuple[sp.Symbol, ...] = self.system.equations.states
        self.rates: tuple[sp.Expr, ...] = self.system.equations.rates
        controls = flattened(traced.controls, self.system.parameters)
        for u in controls:
            if getattr(u, "is_integer", False):
                raise ValueError(
                    f"The control {u} is declared an integer, and integer controls are not "
                    "supported. Declare it real, with bounds, to solve the relaxed problem."
                )
        self.controls: tuple[sp.Symbol, ...] = tuple(map(plain, controls))
        self._check_controls()
        self.running_cost: sp.Expr = _scalar(plain(running_cost), "running_cost")
        self.terminal_cost: sp.Expr = _scalar(plain(terminal_cost), "terminal_cost")
        self.free_start, span = _split_span(t_span)
        """The bounds of a start that is free. `t_span` then begins with the earliest."""
        self.t_span: tuple[float, float | Free] = span
        self.initial: dict[sp.Symbol, sp.Expr | Free] = {
            x: value if isinstance(value, Free) else plain(value)
            for x, value in self.by_state(initial).items()
        }
        ends = self.by_state(final)
        ranges = [c for x, end in ends.items() if isinstance(end, Free) for c in _within(x, end)]
        self.final: dict[sp.Symbol, sp.Expr] = {
            x: plain(value) for x, value in ends.items() if not isinstance(value, Free)
        }
        self.bounds: dict[sp.Symbol, tuple[sp.Expr, sp.Expr]] = self._read_bounds(bounds)
        """(lower, upper) for every state and control: ±oo, numbers or parameters."""
        self.periodic = tuple(self.by_state(dict.fromkeys(periodic, 0)))
        """The states that end as they began."""
        relations = [part for x in constraints for part in _conjuncts(x)]
        totals = [x for x in relations if isinstance(x, sp.Basic) and x.has(sp.Integral)]
        equal, below = self.read_relations(
            [*final_constraints, *totals, *ranges], "final_constraints"
        )
        self.final_equalities = (*(x - value for x, value in self.final.items()), *equal)
        """Expressions that are zero at the final time, those of `final` first."""
        self.final_inequalities = below
        """Expressions that are at most zero at the final time."""
        self.path_equalities, self.path_inequalities = self.read_relations(
            [x for x in relations if x not in totals], "constraints"
        )
        self.integrals = self._find_integrals(totals)
        """The integrals over the whole span that the terms at the final time hold."""
        self.parameters: tuple[sp.Symbol, ...] = self._find_parameters()
        self.initial, self.final = _FrozenDict(self.initial), _FrozenDict(self.final)
        self.bounds = _FrozenDict(self.bounds)
        self._arguments: dict[str, Any] = {
            "dynamics": copy(traced.dynamics),
            "controls": traced.controls,
            "running_cost": running_cost,
            "terminal_cost": terminal_cost,
            "t_span": (self.free_start or span[0], span[1]),
            "initial": copy(initial),
            "final": copy(final),
            "final_constraints": final_constraints,
            "bounds": copy(bounds),
            "constraints": constraints,
            "periodic": periodic,
            "time": time,
            "states": traced.states,
            "parameters": copy(parameters),
        }

    def __setattr__(self, name: str, value: object) -> None:
        """What has been derived from a problem could not follow a change to it."""
        if "_arguments" in vars(self):
            _refuse_change()
        super().__setattr__(name, value)

    __delattr__ = _refuse_change

    def replace(self, **changes: Any) -> Self:
        """The same problem, but for these arguments of its constructor."""
        return type(self)(**self._arguments | changes)

    @property
    def free_time(self) -> bool:
        return isinstance(self.t_span[1], Free)

    @property
    def along_path(self) -> tuple[sp.Expr, ...]:
        """The rates, the running cost and the path constraints."""
        return (*self.rates, self.running_cost, *self.path_equalities, *self.path_inequalities)

    @property
    def at_end(self) -> tuple[sp.Expr, ...]:
        """The terminal cost and the final constraints."""
        return (self.terminal_cost, *self.final_equalities, *self.final_inequalities)

    def traced(self, **changes: Any) -> Functions:
        """What turns further functions of its variables, or other dynamics, into expressions."""
        names = "dynamics", "states", "controls", "parameters", "initial"
        return Functions(**{x: self._arguments[x] for x in names} | changes, time=self.time)

    def check_is_markovian(self, solver: str) -> None:
        """Refuse a problem whose best control depends on more than the time and the state."""
        for present, name in (
            (self.periodic, "periodic states"),
            (self.integrals, "an integral over the whole span"),
            (self.free_start, "a free start"),
        ):
            if present:
                raise ValueError(f"{solver} takes no problem with {name}. oc.optimize solves one.")

    @cached_property
    def costates(self) -> tuple[sp.Symbol, ...]:
        return tuple(self.new_symbol(f"p_{name_of(as_written(x))}") for x in self.states)

    def new_symbol(self, name: str) -> sp.Symbol:
        """One that differs from the problem's own, even if it has the name of one."""
        return sp.Dummy(name) if name in self._names else sp.Symbol(name)

    @cached_property
    def _names(self) -> set[str]:
        used = (*self.states, *self.controls, *self.parameters, self.time)
        return {name_of(as_written(symbol)) for symbol in used}

    @cached_property
    def state_constrained(self) -> bool:
        """Whether a bound or a path constraint involves the state."""
        path = (*self.path_equalities, *self.path_inequalities)
        return any(self.bounds[x] != (-sp.oo, sp.oo) for x in self.states) or any(
            constraint.has(*self.states) for constraint in path
        )

    def values(self, params: Params | None) -> Values:
        """Check `params`, and return a float or a `Signal` for each parameter, in order."""
        given = self.keys(self.parameters, "parameter").spread(as_dict(params, "params"))
        for symbol in self.parameters:
            if symbol not in given:
                raise ValueError(
                    f"The parameter {symbol} has no value. Give params={{{symbol}: …}}, or if it "
                    f"is the time, say time={symbol} when you state the problem."
                )
        return {symbol: _parameter_value(symbol, given[symbol]) for symbol in self.parameters}

    def box(self, values: Values) -> tuple[np.ndarray, np.ndarray]:
        """The lower and the upper bounds as numbers: those of the states, then of the controls."""
        program, symbols = self._box
        for symbol in symbols:
            if isinstance(values[symbol], Signal):
                raise ValueError(f"A bound uses the Signal {symbol}. Put it in constraints=.")
        lower, upper = np.array(program(FLOAT64, [values[x] for x in symbols])).reshape(-1, 2).T
        if not (lower <= upper).all():
            k = int(np.argmin(lower <= upper))
            raise ValueError(
                f"The bounds ({lower[k]:g}, {upper[k]:g}) of {[*self.bounds][k]} are not in order."
            )
        return lower, upper

    @cached_property
    def _box(self) -> tuple[Program, list[sp.Symbol]]:
        ends = [end for pair in self.bounds.values() for end in pair]
        symbols = [x for x in self.parameters if any(end.has(x) for end in ends)]
        return to_program(ends, symbols), symbols

    def by_state(self, given: Any) -> dict[sp.Symbol, Any]:
        """A dict by state or name, or a value or None for each state in order, by symbol."""
        given = by_label(given)
        if given is None or isinstance(given, Mapping):
            return self.keys(self.states, "state").spread(given or {})
        given = list(given) if isinstance(given, sp.MatrixBase) else given
        if isinstance(given, np.ndarray) and given.dtype != object:
            given = to_host(given, "The state")
        entries = given.tolist() if hasattr(given, "tolist") else given
        entries = entries if isinstance(entries, Sequence) else [entries]
        if len(entries) != len(self.states):
            raise ValueError(
                f"Expected a value for each of the states {self.states}, but got {len(entries)}."
            )
        return {x: y for x, y in zip(self.states, entries, strict=True) if y is not None}

    def keys(self, symbols: Sequence[sp.Symbol], kind: str) -> Keys:
        """Finds these plain symbols by what the user wrote."""
        return self.derived(_keys, tuple(symbols), kind)

    def resolve(self, key: Key, symbols: Sequence[sp.Symbol], kind: str) -> sp.Symbol:
        """Which of the plain symbols a key means: a symbol, an entry, a function or a name."""
        if isinstance(found := self.keys(symbols, kind)[key], Block):
            raise TypeError(f"Expected one {kind}, but {key} is an array. Name an entry of it.")
        return found

    def _check_controls(self) -> None:
        if not all(u.is_Symbol for u in self.controls):
            raise TypeError(f"controls must list symbols or functions u(t), not {self.controls}.")
        if len({*self.states, *self.controls, self.time}) <= len(self.states) + len(self.controls):
            raise ValueError(
                f"The controls {self.controls} must be distinct, and be no state nor the time."
            )

    def _read_bounds(self, bounds: Bounds | None) -> dict[sp.Symbol, tuple[sp.Expr, sp.Expr]]:
        variables = (*self.states, *self.controls)
        box = dict.fromkeys(variables, (-sp.oo, sp.oo))
        pairs = as_dict(bounds, "bounds")
        for key, pair in pairs.items():
            if not (isinstance(pair, (tuple, list, np.ndarray)) and len(pair) == 2):
                raise TypeError(f"The bounds of {key} must be a pair (lower, upper), not {pair!r}.")
        keys = self.keys(variables, "state or control")
        lowers, uppers = (keys.spread({x: pair[k] for x, pair in pairs.items()}) for k in (0, 1))
        for variable in lowers:
            pair = lowers[variable], uppers[variable]
            lower, upper = (
                absent if end is None else self.system.in_symbols(end)
                for end, absent in zip(pair, (-sp.oo, sp.oo), strict=True)
            )
            if any(end.has(*variables, self.time) for end in (lower, upper)):
                raise ValueError(f"A bound of {variable} is not constant. Put it in constraints=.")
            if (upper - lower).is_negative or (upper - lower).has(sp.nan):
                raise ValueError(f"The bounds ({lower}, {upper}) of {variable} are not in order.")
            box[variable] = lower, upper
        return box

    def read_relations(
        self, relations: Iterable[sp.Basic] | sp.Basic, argument: str
    ) -> tuple[tuple[sp.Expr, ...], tuple[sp.Expr, ...]]:
        """The expressions that must be zero, and those that must be at most zero."""
        equal: list[sp.Expr] = []
        below = []
        for relation in (part for x in _listed(relations) for part in _conjuncts(x)):
            if isinstance(relation, sp.Eq):
                equal += map(self.system.in_symbols, flattened(relation.lhs - relation.rhs))
            elif isinstance(relation, sp.Le | sp.Lt | sp.Ge | sp.Gt):
                below.append(self.system.in_symbols(relation.lts - relation.gts))
            elif relation is not sp.true:
                raise TypeError(
                    f"{argument} takes relations such as x <= 1 and sp.Eq(x, 1), not {relation!r}."
                    + " Python's == compares at once: write sp.Eq." * isinstance(relation, bool)
                )
        return tuple(equal), tuple(below)

    def _find_integrals(self, totals: Sequence[sp.Basic]) -> tuple[sp.Integral, ...]:
        """`totals` were given among the constraints that hold at all times."""
        found = sorted(sp.Tuple(*self.at_end).atoms(sp.Integral), key=sp.default_sort_key)
        for integral in found:
            (time, *ends), *inner = integral.limits
            whole = not ends or all(
                (a - b).is_zero for a, b in zip(ends, self._limits, strict=False)
            )
            if time != self.time or inner or integral.function.has(sp.Integral) or not whole:
                raise ValueError(
                    f"{as_written(integral)} must run once over the whole span, as in "
                    f"sp.Integral(…, {self.time}). Make any other integral a state."
                )
        for relation in totals:
            outside = relation.xreplace({x: sp.Dummy() for x in relation.atoms(sp.Integral)})
            if self.system.in_symbols(outside.lhs - outside.rhs).has(self.time, *self.states):
                raise ValueError(
                    f"{relation} has a state or the time outside its integral. If it is to hold "
                    "at the final time, give it in final_constraints=."
                )
        return tuple(found)

    @property
    def _limits(self) -> tuple[float, float | sp.Symbol]:
        start, end = self.t_span
        return start, self.time if isinstance(end, Free) else end

    def _find_parameters(self) -> tuple[sp.Symbol, ...]:
        along = (*self.along_path, *(x.function for x in self.integrals))
        at_end = [x.xreplace({i: sp.Dummy() for i in self.integrals}) for x in self.at_end]
        at_start = [value for value in self.initial.values() if not isinstance(value, Free)]
        ends = [end for pair in self.bounds.values() for end in pair]
        terms = [*along, *self.at_end, *at_start, *ends, *self.controls]
        written = self.system.parameters_in(terms)
        for u in self.controls:
            if not any(expression.has(u) for expression in along):
                raise ValueError(f"The control {u} is in no rate, running cost or constraint.")
            if any(expression.has(u) for expression in at_end):
                raise ValueError(
                    f"The control {u} has no value at the single time T, so it cannot enter the "
                    "terminal cost or a final condition. Make it a state, and control its rate."
                )
        for value in at_start:
            if value.has(*self.states, *self.controls, sp.nan, sp.oo, -sp.oo):
                raise ValueError(f"The initial value {value} must be finite, and known beforehand.")
        return tuple(x for x in map(plain_symbol, written) if x not in self.controls)


def values_at(values: Values, t: Floats) -> list[Floats]:
    """Each parameter at the time or times t."""
    return [x(t) if isinstance(x, Signal) else x for x in values.values()]


def _keys(_: ProblemStatement, symbols: Sequence[sp.Symbol], kind: str) -> Keys:
    return Keys(symbols, kind)


def _listed(given: Iterable[sp.Basic] | sp.Basic) -> list[sp.Basic]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _variable_of_integration(*groups: Sequence[sp.Basic]) -> sp.Symbol | None:
    relations = (x for group in groups for x in group if isinstance(x, sp.Basic))
    return next((x.limits[0][0] for c in relations for x in c.atoms(sp.Integral)), None)


def _split_span(
    t_span: Sequence[float | Free],
) -> tuple[Free | None, tuple[float, float | Free]]:
    """A free start, if there is one, and the span from the earliest start."""
    if not (isinstance(t_span, tuple | list) and len(t_span) == 2 and isinstance(t_span[0], Free)):
        return None, checked_span(t_span, infinite=True)
    start = t_span[0]
    _, end = checked_span((max(start.lower, -sys.float_info.max / 2), t_span[1]))
    return start, (start.lower, end)


def _conjuncts(relation: sp.Basic) -> Sequence[sp.Basic]:
    return relation.args if isinstance(relation, sp.And) else [relation]


def _scalar(value: sp.Basic, argument: str) -> sp.Expr:
    if not isinstance(as_expression(value), sp.Expr):
        raise TypeError(f"{argument} must be a number or an expression, not {value!r}.")
    return value


def _parameter_value(symbol: sp.Symbol, value: ArrayLike | Signal | Free) -> float | Signal:
    if isinstance(value, Signal) and value.values.ndim == 1:
        return value
    if isinstance(value, Free):
        raise TypeError(
            f"The parameter {symbol} needs a value here. Only oc.optimize takes oc.Free."
        )
    try:
        number = as_float(None if isinstance(value, str) else value, f"The parameter {symbol.name}")
    except TypeError as error:
        raise TypeError(
            f"The parameter {symbol} must be one number, or an oc.Signal of one number at each "
            f"time, not {value!r}."
        ) from error
    if not math.isfinite(number):
        raise ValueError(f"The parameter {symbol} is {number}, but must be finite.")
    return number


def _within(state: sp.Symbol, free: Free) -> list[sp.Basic]:
    limits = as_written(state) >= free.lower, as_written(state) <= free.upper
    return [c for c, end in zip(limits, (free.lower, free.upper), strict=True) if np.isfinite(end)]
