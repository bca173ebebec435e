"""Ordinary differential equations written in sympy."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import sympy as sp
from sympy.core.function import AppliedUndef

from optcontrol.systems.symbolic import SymbolicEquations

_UNNAMED_TIME = sp.Dummy("t", dummy_index=0)  # the same in every process


def name_of(variable: sp.Basic) -> str:
    """What a state or parameter may be called in a dict: `q` for the symbol q or for q(t)."""
    return str(getattr(variable, "name", variable))


class ODE:
    """The system y′ = f(t, y), given as {state: its rate}.

    A state is a symbol, a function q(t) or a derivative of one. Every other symbol, and every
    other function z(t), is a parameter that `solve` takes in `params`. All of them are real.

    >>> x, v, mu = sp.symbols("x v mu")
    >>> ODE({x: v, v: mu * (1 - x**2) * v - x}).parameters
    (mu,)
    """

    def __init__(self, rates: Mapping[sp.Expr, Any], time: sp.Symbol | None = None) -> None:
        self._define(rates, time)

    def _define(
        self,
        rates: Mapping[sp.Expr, Any],
        time: sp.Symbol | None,
        positions: int | None = None,
    ) -> None:
        """The first `positions` states are positions, if that is given."""
        if not isinstance(rates, Mapping) or not rates:
            raise TypeError(f"An ODE takes a dict {{state: rate}}, not {rates!r}.")
        self.states: tuple[sp.Expr, ...] = tuple(rates)
        self.time: sp.Symbol = time_of(self.states, time)
        self._symbols = {state: plain_symbol(state) for state in self.states}
        self.rates: tuple[sp.Expr, ...] = tuple(map(as_expression, rates.values()))
        plain = [self.in_symbols(rate) for rate in self.rates]
        self.parameters: tuple[sp.Expr, ...] = self.parameters_in(plain)
        self.equations = SymbolicEquations(
            tuple(self._symbols[state] for state in self.states),
            tuple(plain),
            self.time,
            tuple(map(plain_symbol, self.parameters)),
            None if positions is None else tuple(range(positions)),
        ).shared()

    def in_symbols(self, expression: Any) -> sp.Expr:
        """Write an expression with a plain symbol for each function of time."""
        expression = as_expression(expression)
        if not expression.has(AppliedUndef, sp.Derivative):
            return expression
        pending = expression.atoms(sp.Derivative) - self._symbols.keys()
        for term in pending:
            if self.time in term.variables and term.expr.free_symbols & self._symbols.keys():
                raise ValueError(f"{term} would be 0, as its state is a symbol. Write its rate.")
        expression = expression.xreplace({term: term.doit() for term in pending})
        for term in expression.atoms(sp.Derivative) - self._symbols.keys():
            raise ValueError(f"{term} is not a state. Make it one, or write out what it equals.")
        functions = expression.atoms(AppliedUndef, sp.Derivative)
        for term in functions - self._symbols.keys():
            if term.args != (self.time,):
                raise ValueError(
                    f"{term} is an undefined function. Substitute an expression for it; only a "
                    "function of the time alone (named by time=) can be given in params."
                )
        return expression.xreplace({term: plain_symbol(term) for term in functions})

    def parameters_in(self, expressions: Iterable[sp.Expr]) -> tuple[sp.Expr, ...]:
        """The parameters of expressions in plain symbols, as the user wrote them."""
        known = {self.time, *self._symbols.values()}
        symbols = set().union(*(expression.free_symbols for expression in expressions))
        written = [x.function if isinstance(x, _Function) else x for x in symbols - known]
        parameters = tuple(sorted(written, key=sp.default_sort_key))
        named: dict[str, sp.Basic] = {}
        for variable in (self.time, *self.states, *parameters):
            other = named.setdefault(name_of(variable), variable)
            if other != variable and not any(isinstance(x, sp.Dummy) for x in (other, variable)):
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
        rows = [
            rf"\frac{{d}}{{d{sp.latex(self.time)}}} {sp.latex(state)} &= {sp.latex(rate)}"
            for state, rate in zip(self.states, self.rates, strict=True)
        ]
        return r"$\begin{aligned}" + r" \\ ".join(rows) + r"\end{aligned}$"


class _Function(sp.Symbol):
    """The symbol that stands for a function of time, or for a derivative of one."""

    __slots__ = ("function",)

    def __new__(cls, function: sp.Expr) -> Any:
        symbol = sp.Symbol.__xnew__(cls, str(function))
        symbol.function = function
        return symbol

    def __getnewargs_ex__(self) -> Any:
        return (self.function,), {}

    def _hashable_content(self) -> Any:
        return (self.name, self.function)


def plain_symbol(variable: sp.Expr) -> sp.Symbol:
    return variable if isinstance(variable, sp.Symbol) else _Function(variable)


def as_expression(value: Any) -> sp.Expr:
    """Accept numbers and sympy objects. Text is never evaluated."""
    expression = None if isinstance(value, str) else sp.sympify(value, strict=True)
    if not isinstance(expression, sp.Basic) or expression.is_Matrix:
        raise TypeError(f"Expected a number or a scalar sympy expression, not {value!r}.")
    return expression


def time_of(states: Iterable[Any], time: sp.Symbol | None) -> sp.Symbol:
    """The time: as given, or as the states that are functions show."""
    if time is not None and not isinstance(time, sp.Symbol):
        raise TypeError(f"time must be a sympy symbol, not {time!r}.")
    for state in states:
        function = state.expr if isinstance(state, sp.Derivative) else state
        if isinstance(function, AppliedUndef) and len(function.args) == 1:
            time = function.args[0] if time is None else time
            if function.args != (time,) or not time.is_Symbol:
                raise ValueError(f"The state {state} is not a function of the time {time}.")
        elif not isinstance(state, sp.Symbol) or state == time:
            raise TypeError(
                f"A state must be a sympy symbol other than the time, or a function such as q(t), "
                f"not {state!r}."
            )
    return _UNNAMED_TIME if time is None else time
