"""A system as a graph, and the programs that are derived from it on demand."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Protocol

import numpy as np

from optcontrol.backends.operations import Pattern
from optcontrol.graph.derivatives import Jacobian, along, derivative, jacobian, products
from optcontrol.graph.linear_terms import split_linear
from optcontrol.graph.nodes import ZERO, Node, concat, constants, stretch
from optcontrol.graph.program import Program
from optcontrol.graph.rolling import unrolled
from optcontrol.graph.traversal import inputs_read, ordered
from optcontrol.systems.mass import MassMatrix

TIME = 0
"""The first input. Then come the parameters, the terms of the signals, the modes and the states."""

_SHORT = 32  # elements in a vector that is differentiated as scalars
_FEW = 8  # tangents of a vector, each of which is cheaper to derive alone than from the Jacobian


class Formula(Protocol):
    """What is read from the sympy expressions of a system that has them."""

    @property
    def separable(self) -> bool:
        """Whether the positions' rates depend on momenta alone, and the reverse."""

    @property
    def declared(self) -> tuple[int, ...] | None:
        """The states that the system says are positions."""

    @property
    def positions(self) -> frozenset[int] | None:
        """Which states are positions, if the system has such. The others are momenta."""


@dataclass(frozen=True, eq=False)
class Equations:
    """y′ = the `rates` end to end, with the scalars whose zeros are events."""

    rates: tuple[Node, ...]
    events: tuple[Node, ...] = ()
    parameters: int = 0
    signal_terms: int = 0
    """Inputs that are constant between breakpoints: the polynomial pieces of signals."""
    formula: Formula | None = None
    traced: bool = False
    """Some of the rates come from a Python function, which the formula does not show."""
    given_jacobian: Jacobian | None = None
    resets: tuple[tuple[Node, ...], ...] = ()
    """For each event the new state, end to end, or nothing."""
    modes: int = 0
    """Inputs that hold each switch on one branch."""
    columns: tuple[int | None, ...] = ()
    """The system's own states are followed by a tangent for each of these: the index of the
    parameter that it is the derivative by, or None for a change in the initial state."""
    quadratures: int = 0
    """How many of the last states are integrals, which no rate reads."""
    mass: MassMatrix | None = None
    """It multiplies y′."""
    cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)
    """What others derive from these equations, such as kernels."""

    @cached_property
    def size(self) -> int:
        return sum(rate.size for rate in self.rates)

    @cached_property
    def states(self) -> range:
        """Their indices among the inputs."""
        first = 1 + self.parameters + self.signal_terms + self.modes
        return range(first, first + self.size)

    @property
    def own_size(self) -> int:
        """Without the tangents."""
        return self.size // (1 + len(self.columns))

    @property
    def own_rates(self) -> tuple[Node, ...]:
        ends = accumulate(rate.size for rate in self.rates)
        return self.rates[: sum(end <= self.own_size for end in ends)]

    @property
    def _constants(self) -> range:
        return range(1, 1 + self.parameters)

    @cached_property
    def digest(self) -> str:
        """Equations with the same digest compile to the same code, in any process."""
        given = self.given_jacobian and (*(x.tobytes() for x in self.jacobian[1]), self.jacobian[0])
        formula = self.formula and (self.formula.declared,)
        counts = self.parameters, self.signal_terms, self.columns, self.traced, self.quadratures
        events = self.events and (Program(self.events), [*map(Program, self.resets)])
        return repr((self.rate, events, counts, given, formula, self.mass))

    @cached_property
    def rate(self) -> Program:
        return Program(self.rates)

    @cached_property
    def autonomous(self) -> bool:
        return TIME not in inputs_read([*self.rates, *self.events])

    @cached_property
    def jacobian(self) -> tuple[Program, Pattern]:
        rows, columns, entries = self.given_jacobian or jacobian(
            self.rates, self.states, whole=True
        )
        return Program(entries), (rows, columns)

    @cached_property
    def time_derivative(self) -> Program:
        return Program(derivative(self.rates, TIME))

    @cached_property
    def constraints(self) -> Equations:
        """Only the algebraic equations that the mass matrix leaves."""
        assert self.mass
        if self.columns:
            return self.without_tangents.constraints.with_tangents(self.columns)
        return replace(self, rates=tuple(self.mass.constraints(self.rates)), given_jacobian=None)

    @cached_property
    def semilinear(self) -> tuple[Program, Pattern, Equations]:
        """L and N, where L takes every term that is a state times a constant."""
        linear, rest = split_linear(unrolled(self.rates, math.inf), self.states, self._constants)
        rows, columns, entries = jacobian(linear, self.states, whole=True)
        return Program(entries), (rows, columns), replace(self, rates=tuple(rest))

    @cached_property
    def halves(self) -> tuple[Equations, Equations] | None:
        """The field with only the positions moving, and with only the momenta."""
        if self.formula is None or (positions := self.formula.positions) is None:
            return None
        own = self.own_size

        def keeping(kind: bool) -> Equations:
            rates = (
                x if (k % own in positions) == kind else ZERO for k, x in enumerate(self.rates)
            )
            return replace(self, rates=tuple(rates))

        return keeping(True), keeping(False)

    @property
    def with_tangent(self) -> Equations:
        return self.with_tangents((None,))

    @cached_property
    def without_tangents(self) -> Equations:
        mass = self.mass and self.mass.first(self.own_size)
        return replace(self, rates=self.own_rates, columns=(), mass=mass)

    def with_tangents(self, columns: tuple[int | None, ...]) -> Equations:
        """Append s′ = (∂f/∂y) s + ∂f/∂p for each of the `columns`."""
        if columns and (key := ("tangents", columns)) not in self.cache:
            changes = self._variations(self.rates, columns)
            rates = (*self.rates, *(x for change in changes for x in change))
            mass = self.mass and self.mass.repeated(1 + len(columns))
            self.cache[key] = replace(
                self, rates=rates, columns=columns, given_jacobian=None, mass=mass
            )
        widened: Equations = self.cache[key] if columns else self
        return widened

    def variations(self, outputs: Sequence[Node]) -> list[list[Node]]:
        """For each tangent, the change that it makes in these nodes, end to end."""
        return self._variations(outputs, self.columns)

    def _variations(
        self, outputs: Sequence[Node], columns: tuple[int | None, ...]
    ) -> list[list[Node]]:
        size, first, outputs = self.own_size, self.states.start, unrolled(outputs, _SHORT)
        scalar = all(x.size == 1 for x in outputs)
        if columns == (None,) or (len(columns) <= _FEW and not scalar):
            return [along(outputs, self._direction(outputs, *x)) for x in enumerate(columns, 1)]
        slopes, rows = jacobian(outputs, self.states[:size]), sum(x.size for x in outputs)
        varying, changes = {TIME, *range(self._constants.stop, first + size)}, []
        for k, column in enumerate(columns, 1):
            change = products(slopes, [stretch("input", first + size * k, size)], rows)
            if column is not None:
                forcing = derivative(outputs, 1 + column, varying)
                if not scalar:
                    forcing, change = [concat(forcing)], [concat(change)]
                change = list(map(Node.__add__, forcing, change))
            changes.append(change)
        return changes

    def _direction(self, outputs: Sequence[Node], k: int, column: int | None) -> dict[Node, Node]:
        """How the inputs that these nodes read change along the k-th tangent."""
        direction = {}
        for x in (x for x in ordered(outputs) if x.op == "input"):
            if x.start in self.states:
                direction[x] = stretch("input", x.start + k * self.own_size, x.size)
            elif column is not None and x.start <= 1 + column < x.start + x.size:
                direction[x] = constants(1.0 * (x.start + np.arange(x.size) == 1 + column))
        return direction
