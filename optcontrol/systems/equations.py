"""A symbolic system in plain symbols, and the programs that are derived from it on demand."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from typing import Any

import sympy as sp

from optcontrol.backends.lowering import FiniteOrZero, Program
from optcontrol.systems.calculus import derivative, gradient

Entries = dict[tuple[int, int], sp.Expr]


@dataclass(frozen=True, eq=False)
class Equations:
    """y′ = rates, with the expressions whose zeros are events."""

    states: tuple[sp.Symbol, ...]
    rates: tuple[sp.Expr, ...]
    time: sp.Symbol
    parameters: tuple[sp.Symbol, ...]
    positions: frozenset[sp.Symbol] | None = None
    """The states that are positions, if the system says; the others are momenta."""
    events: tuple[sp.Expr, ...] = ()
    signal_terms: tuple[sp.Symbol, ...] = ()
    """Inputs that are constant between breakpoints: the polynomial pieces of signals."""
    tangents: int = 0
    """How many of the states, at the end, are derivatives of the others."""
    cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)
    """What others derive from these equations, such as kernels."""

    def shared(self) -> Equations:
        """Systems that are written alike share their equations, and so their compiled kernels."""
        return _shared(*self._definition())

    def __reduce__(self) -> tuple[Any, ...]:
        """A process that is sent the same equations again finds its kernels for them."""
        return _shared, self._definition()

    def _definition(self) -> tuple[Any, ...]:
        return tuple(getattr(self, x.name) for x in fields(self) if x.init)

    def lower(self, expressions: Sequence[sp.Basic]) -> Program:
        inputs = (*self.states, self.time, *self.parameters, *self.signal_terms)
        return Program(expressions, inputs)

    def partials(self, expressions: Sequence[sp.Expr], variables: Sequence[sp.Symbol]) -> Entries:
        """The entries of a Jacobian that are not zero."""
        column = {variable: j for j, variable in enumerate(variables)}
        entries = {}
        for i, expression in enumerate(expressions):
            present = sorted(expression.free_symbols & column.keys(), key=column.__getitem__)
            for variable, slope in zip(present, gradient(expression, present), strict=True):
                if slope != 0:
                    entries[i, column[variable]] = slope
        return entries

    @cached_property
    def rate(self) -> Program:
        return self.lower(self.rates)

    @cached_property
    def autonomous(self) -> bool:
        return not any(x.has(self.time) for x in (*self.rates, *self.events))

    @cached_property
    def fastest_decay(self) -> Program | None:
        """The largest |k| of the factors exp(kt), as the first component of a vector."""
        timed = (x for x in (*self.rates, *self.events) if x.has(self.time))
        exponents = {x.args[0] for expression in timed for x in expression.atoms(sp.exp)}
        slopes = {derivative(x, self.time) for x in exponents} - {sp.S.Zero}
        sizes = [sp.Abs(k, evaluate=False) for k in slopes if k.free_symbols <= {*self.parameters}]
        zeros = [sp.S.Zero] * (len(self.states) - 1)
        return self.lower([sp.Max(*sizes, evaluate=False), *zeros]) if sizes else None

    @cached_property
    def event_programs(self) -> list[Program]:
        return [self.lower([event]) for event in self.events]

    @cached_property
    def jacobian(self) -> tuple[Program, list[tuple[int, int]]]:
        entries = self.partials(self.rates, self.states)
        return self.lower([regular(slope) for slope in entries.values()]), list(entries)

    @cached_property
    def time_derivative(self) -> Program:
        return self.lower([regular(derivative(rate, self.time)) for rate in self.rates])

    @cached_property
    def semilinear(self) -> tuple[Program, list[tuple[int, int]], Equations]:
        """L and N, where L takes every term that is a state times a constant."""
        column = {state: j for j, state in enumerate(self.states)}
        varying = {*self.states, self.time, *self.signal_terms}
        linear: Entries = {}
        remainders = []
        for i, rate in enumerate(self.rates):
            others = []
            for term in _terms(rate, varying):
                coefficient, factor = term.as_independent(
                    *term.free_symbols & varying, as_Add=False
                )
                if factor in column:
                    linear[i, column[factor]] = linear.get((i, column[factor]), 0) + coefficient
                else:
                    others.append(term)
            remainders.append(sp.Add(*others))
        remainder = replace(self, rates=tuple(remainders))
        return self.lower(list(linear.values())), list(linear), remainder

    @cached_property
    def partition(self) -> frozenset[sp.Symbol] | None:
        """The positions: as declared, or so that no rate depends on a state of its own kind."""
        if self.positions is not None:
            return self.positions
        linked: dict[sp.Symbol, set[sp.Symbol]] = {state: set() for state in self.states}
        for state, rate in zip(self.states, self.rates, strict=True):
            for other in rate.free_symbols & linked.keys():
                linked[state].add(other)
                linked[other].add(state)
        is_position: dict[sp.Symbol, bool] = {}
        for first in self.states:
            pending = [] if first in is_position else [(first, True)]
            while pending:
                state, kind = pending.pop()
                if state not in is_position:
                    is_position[state] = kind
                    pending += [(other, not kind) for other in linked[state]]
                elif is_position[state] != kind:
                    return None
        return frozenset(state for state, kind in is_position.items() if kind)

    @cached_property
    def halves(self) -> tuple[Equations, Equations]:
        """The field with only the positions moving, and with only the momenta."""

        def keeping(kind: bool) -> Equations:
            pairs = zip(self.states, self.rates, strict=True)
            positions = self.partition or frozenset()
            rates = [rate if (x in positions) == kind else sp.S.Zero for x, rate in pairs]
            return replace(self, rates=tuple(rates))

        return keeping(True), keeping(False)

    @cached_property
    def separable(self) -> bool:
        """Whether the positions' rates depend on momenta alone, and the reverse."""
        positions = self.partition or frozenset()
        momenta = set(self.states) - positions
        for state, rate in zip(self.states, self.rates, strict=True):
            own = positions if state in positions else momenta
            if rate.free_symbols & own and sp.expand(rate).free_symbols & own:
                return False
        return True


@lru_cache(maxsize=128)
def _shared(*definition: Any) -> Equations:
    return Equations(*definition)


def regular(slope: sp.Expr, constants: Collection[sp.Symbol] = ()) -> sp.Expr:
    """Take each product in a slope as zero where its formula is 0/0 or ∞/∞.

    That is its limit in the slope of v √(u² + v²) at rest, and in that of a steep sigmoid.
    Dividing by the `constants` is left as it is.
    """
    if isinstance(slope, sp.Piecewise):
        return sp.Piecewise(*((regular(value, constants), holds) for value, holds in slope.args))
    if slope.is_Add:
        return sp.Add(*(regular(term, constants) for term in slope.args))
    if not slope.has(sp.Pow, sp.log):
        return slope
    factors = sp.Mul.make_args(slope)
    product = sp.Mul(*(regular(x, constants) if x.is_Add or x.is_Piecewise else x for x in factors))
    singular = any(
        (isinstance(x, sp.log) or (x.is_Pow and not x.exp.is_nonnegative))
        and x.args[0].free_symbols.difference(constants)
        for x in factors
    )
    return FiniteOrZero(product) if singular else product


def _terms(expression: sp.Expr, varying: set[sp.Symbol]) -> list[sp.Expr]:
    """Split into a sum, multiplying out only as far as can expose a linear term."""
    if expression.is_Add:
        return [term for part in expression.args for term in _terms(part, varying)]
    factors = sp.Mul.make_args(expression)
    for k, factor in enumerate(factors):
        if factor.is_Add and factor.free_symbols & varying:
            rest = sp.Mul(*factors[:k], *factors[k + 1 :])
            if rest in varying or not rest.free_symbols & varying:
                return [term for part in factor.args for term in _terms(rest * part, varying)]
    return [expression]
