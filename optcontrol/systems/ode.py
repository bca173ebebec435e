"""Ordinary differential equations written in sympy."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import sympy as sp
from sympy.core.function import AppliedUndef

from optcontrol._core.garbage import collector_paused
from optcontrol.systems.expressions import (
    ENTRIES,
    MATRICES,
    Shape,
    as_expressions,
    by_state,
    free_symbols,
    instances,
    place_of,
    subexpressions,
)
from optcontrol.systems.impulses import Impulse
from optcontrol.systems.symbolic import SymbolicEquations

Rates: TypeAlias = Mapping[Any, object] | Iterable[tuple[object, object]]

_UNNAMED_TIME = sp.Dummy("t", dummy_index=0)  # the same in every process


def name_of(variable: object) -> str:
    """What a `variable` may be called in a dict: "q" for the symbol q or for q(t).

    >>> oc.calculus.name_of(sp.Function("q")(sp.Symbol("t")))
    'q'
    """
    if isinstance(variable, ENTRIES):  # as sympy prints it, in a tenth of the time
        base, *indices = variable.args
        return f"{name_of(base)}[{', '.join(str(getattr(k, 'p', k)) for k in indices)}]"
    return str(getattr(variable, "name", variable))


class ODE:
    """The system y′ = f(t, y), given as {state: its rate}.

    A state is a symbol, an entry x[0], a function q(t) or a derivative of one. Every other symbol
    or entry, and every other function z(t), is a parameter that `solve` takes in `params`. All of
    them are real.

    A key may stand for many states: a matrix, a tuple, an `IndexedBase`, or x[i] for all i. A list
    of pairs (key, rate) serves for a mutable `sp.Matrix`, which a dict does not take.

    Args:
        rates: {state: its rate}.
        time: The symbol for the time, if the rates depend on it.

    >>> x, v, mu = sp.symbols("x v mu")
    >>> oc.ODE({x: v, v: mu * (1 - x**2) * v - x}).parameters
    (mu,)
    """

    shape: Shape | None = None
    """That of the states, if they were given as one matrix or base."""
    algebraic: tuple[sp.Expr, ...] = ()
    """The last states, whose `rates` must vanish instead."""
    impulses: Sequence[Impulse] = ()
    """The jumps of the state that belong to the equations, in plain symbols."""

    @collector_paused()
    def __init__(self, rates: Rates, time: sp.Symbol | None = None) -> None:
        rates = list(rates) if isinstance(rates, Iterator) else rates
        states, values = spread_rates(rates)
        keys = list(rates) if isinstance(rates, Mapping) else [key for key, _ in rates]
        if len(keys) == 1 and isinstance(key := keys[0], (*MATRICES, sp.IndexedBase)):
            self.shape = key.shape and tuple(map(int, key.shape))
        self._define(states, values, time)

    def _define(
        self,
        states: Sequence[sp.Expr],
        rates: Iterable[object],
        time: sp.Symbol | None,
        positions: tuple[int, ...] | None = None,
    ) -> None:
        """`positions` has the indices of the states that are positions, if there are such."""
        self.time: sp.Symbol = time_of(states, time)
        self.states: tuple[sp.Expr, ...] = tuple(as_expressions(states))
        self._symbols = {state: plain_symbol(state) for state in self.states}
        if len(self._symbols) < len(states):
            twice = next(x for x, count in Counter(states).items() if count > 1)
            raise ValueError(f"The state {twice} is given more than one rate.")
        self.rates: tuple[sp.Expr, ...] = tuple(as_expressions(rates))
        plain = self._in_symbols(self.rates)
        self.parameters: tuple[sp.Expr, ...] = self.parameters_in(plain)
        self.equations = SymbolicEquations(
            tuple(self._symbols.values()),
            tuple(plain),
            self.time,
            tuple(map(plain_symbol, self.parameters)),
            positions,
        ).shared()

    def in_symbols(self, expression: object) -> sp.Expr:
        """Write an expression with a plain symbol for each entry and each function of time."""
        return self._in_symbols([as_expression(expression)])[0]

    def _in_symbols(self, expressions: Sequence[sp.Expr]) -> Sequence[sp.Expr]:
        nodes = subexpressions(expressions)
        if pending := set(instances(nodes, sp.Derivative)) - self._symbols.keys():
            for term in pending:
                if self.time in term.variables and term.expr.free_symbols & self._symbols.keys():
                    raise ValueError(
                        f"{term} would be 0, as its state is a symbol. Write its rate."
                    )
            done = {term: term.doit() for term in pending}
            nodes = subexpressions(expressions := [x.xreplace(done) for x in expressions])
            for term in set(instances(nodes, sp.Derivative)) - self._symbols.keys():
                raise ValueError(
                    f"{term} is not a state. Make it one, or write out what it equals."
                )
        for term in instances(nodes, AppliedUndef):
            if term.args != (self.time,):
                raise ValueError(
                    f"{term} is an undefined function. Substitute an expression for it; only a "
                    "function of the time alone (named by time=) can be given in params."
                )
        terms = set(instances(nodes, AppliedUndef, sp.Derivative, *ENTRIES))
        symbols = {term: self._symbols.get(term) or plain_symbol(term) for term in terms}
        return [x.xreplace(symbols) for x in expressions] if symbols else expressions

    def parameters_in(self, expressions: Iterable[sp.Expr]) -> tuple[sp.Expr, ...]:
        """The parameters of expressions in plain symbols, as the user wrote them."""
        symbols = free_symbols(list(expressions)) - {self.time, *self._symbols.values()}
        parameters = tuple(sorted(map(as_written, symbols), key=_order))
        variables = self.time, *self.states, *parameters
        named: dict[str, sp.Basic] = {}
        for variable in (x.args[0] if isinstance(x, ENTRIES) else x for x in variables):
            other = named.setdefault(name_of(variable), variable)
            if other is variable or other == variable:
                continue
            if not any(isinstance(x, sp.Dummy) for x in (other, variable)):
                raise ValueError(
                    f"Two different symbols are called {name_of(variable)}: {sp.srepr(other)} "
                    f"and {sp.srepr(variable)}. Create it once and use it throughout."
                )
        return parameters

    def __repr__(self) -> str:
        rates = dict(zip(self.states, self.rates, strict=True))
        time = "" if self.time == _UNNAMED_TIME else f", time={self.time}"
        return f"ODE({rates}{time})"

    def _repr_latex_(self) -> str:
        by_time = rf"\frac{{d}}{{d{sp.latex(self.time)}}}"
        sides = ["0" if x in self.algebraic else f"{by_time} {sp.latex(x)}" for x in self.states]
        rows = [f"{x} &= {sp.latex(rate)}" for x, rate in zip(sides, self.rates, strict=True)]
        return r"$\begin{aligned}" + r" \\ ".join(rows) + r"\end{aligned}$"


def spread_rates(rates: Rates) -> tuple[tuple[sp.Expr, ...], tuple[object, ...]]:
    """The scalar states, and the value that goes with each."""
    items = rates.items() if isinstance(rates, Mapping) else rates
    pairs = list(items) if isinstance(items, Iterable) else []
    if not pairs or not all(isinstance(x, tuple) and len(x) == 2 for x in pairs):
        raise TypeError(
            f"An ODE takes a dict {{state: rate}} or a list of such pairs, not {rates!r}."
        )
    states, values = zip(*(x for pair in pairs for x in by_state(*pair)), strict=True)
    return states, values


def _order(variable: sp.Expr) -> tuple[object, ...]:
    """Sympy's order, and then the entries of each array in the order of their indices."""
    if isinstance(variable, ENTRIES):
        base, indices = place_of(variable)
        return 1, base.name, indices
    return 0, variable.sort_key()


class _StandIn(sp.Symbol):
    """The symbol for an entry of an array, a function of time, or a derivative of one."""

    __slots__ = ("written",)

    def __new__(cls, written: sp.Expr) -> _StandIn:
        name = name_of(written) if isinstance(written, ENTRIES) else str(written)
        symbol: _StandIn = sp.Symbol.__xnew__(cls, name)
        symbol.written = written
        return symbol

    def __getnewargs_ex__(self) -> tuple[tuple[sp.Expr], dict[str, object]]:
        return (self.written,), {}

    def _hashable_content(self) -> tuple[str, sp.Expr]:
        return (self.name, self.written)


def plain_symbol(variable: sp.Expr) -> sp.Symbol:
    return variable if isinstance(variable, sp.Symbol) else _StandIn(variable)


def as_written(expression: sp.Basic) -> sp.Expr:
    """Put back the entries and the functions of time that plain symbols stand for."""
    if isinstance(expression, sp.Symbol):
        return expression.written if isinstance(expression, _StandIn) else expression
    return expression.xreplace({x: x.written for x in expression.atoms(_StandIn)})


def as_expression(value: object) -> sp.Expr:
    """A scalar from a number, a sympy expression or a 1×1 matrix. Text is never evaluated."""
    return as_expressions([value])[0]


def time_of(states: Iterable[sp.Basic], time: sp.Symbol | None) -> sp.Symbol:
    """The time: as given, or as the states that are functions show."""
    if time is not None and not isinstance(time, sp.Symbol):
        raise TypeError(f"time must be a sympy symbol, not {time!r}.")
    for state in states:
        function = state.expr if isinstance(state, sp.Derivative) else state
        if isinstance(function, AppliedUndef) and len(function.args) == 1:
            time = function.args[0] if time is None else time
            if function.args != (time,) or not time.is_Symbol:
                raise ValueError(f"The state {state} is not a function of the time {time}.")
        elif not isinstance(state, (sp.Symbol, *ENTRIES)) or state == time:
            raise TypeError(
                "A state must be a sympy symbol other than the time, an entry such as x[0], or a "
                f"function such as q(t), not {state!r}."
            )
    return _UNNAMED_TIME if time is None else time
