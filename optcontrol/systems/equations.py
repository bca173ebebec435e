"""A system as a graph, and the programs that are derived from it on demand."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from optcontrol.backends.operations import Pattern
from optcontrol.graph.derivatives import Jacobian, derivative, directional, jacobian, products
from optcontrol.graph.linear_terms import split_linear
from optcontrol.graph.nodes import ZERO, Node, inputs
from optcontrol.graph.program import Program
from optcontrol.graph.traversal import inputs_read

TIME = 0
"""The first input. Then come the parameters, the terms of the signals and the states."""


class Barrier(NamedTuple):
    """It lies where an argument is near zero, or if it is `sharp`, where that changes sign."""

    argument: Program
    sensitivity: Program
    """The sum of the magnitudes of the argument's slopes by the states."""
    sharp: bool


class Formula(Protocol):
    """What is read from the sympy expressions of a system that has them."""

    @property
    def barriers(self) -> Sequence[Barrier] | None:
        """None if they are too many to watch."""

    @property
    def fastest_decay(self) -> Node | None:
        """The largest |k| of the factors exp(kt)."""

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
    """Some of the rates come from a Python function, so no formula shows their narrow features."""
    given_jacobian: Jacobian | None = None
    tangents: int = 0
    """How many of the states, at the end, are derivatives of the others."""
    cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)
    """What others derive from these equations, such as kernels."""

    @cached_property
    def size(self) -> int:
        return sum(rate.size for rate in self.rates)

    @cached_property
    def states(self) -> range:
        """Their indices among the inputs."""
        first = 1 + self.parameters + self.signal_terms
        return range(first, first + self.size)

    @property
    def _constants(self) -> range:
        return range(1, 1 + self.parameters)

    @cached_property
    def digest(self) -> str:
        """Equations with the same digest compile to the same code, in any process."""
        given = self.given_jacobian and (*(x.tobytes() for x in self.jacobian[1]), self.jacobian[0])
        formula = self.formula and (self.barriers, self.fastest_decay, self.formula.declared)
        counts = self.parameters, self.signal_terms, self.tangents, self.traced
        return repr((self.rate, self.event_programs, counts, given, formula))

    @cached_property
    def rate(self) -> Program:
        return Program(self.rates)

    @cached_property
    def event_programs(self) -> list[Program]:
        return [Program([event]) for event in self.events]

    @cached_property
    def autonomous(self) -> bool:
        return TIME not in inputs_read([*self.rates, *self.events])

    @cached_property
    def jacobian(self) -> tuple[Program, Pattern]:
        rows, columns, entries = self.given_jacobian or jacobian(self.rates, self.states)
        return Program(entries), (rows, columns)

    @cached_property
    def time_derivative(self) -> Program:
        return Program(derivative(self.rates, TIME))

    @property
    def barriers(self) -> Sequence[Barrier] | None:
        """None if they are not known."""
        return self.formula.barriers if self.formula and not self.traced else None

    @cached_property
    def fastest_decay(self) -> Program | None:
        decay = self.formula.fastest_decay if self.formula else None
        return None if decay is None else Program([decay])

    @cached_property
    def semilinear(self) -> tuple[Program, Pattern, Equations]:
        """L and N, where L takes every term that is a state times a constant."""
        linear, rest = split_linear(self.rates, self.states, self._constants)
        rows, columns, entries = jacobian(linear, self.states)
        return Program(entries), (rows, columns), replace(self, rates=tuple(rest))

    @cached_property
    def halves(self) -> tuple[Equations, Equations] | None:
        """The field with only the positions moving, and with only the momenta."""
        if self.formula is None or (positions := self.formula.positions) is None:
            return None
        own = self.size - self.tangents

        def keeping(kind: bool) -> Equations:
            rates = (
                x if (k % own in positions) == kind else ZERO for k, x in enumerate(self.rates)
            )
            return replace(self, rates=tuple(rates))

        return keeping(True), keeping(False)

    @cached_property
    def with_tangent(self) -> Equations:
        """Append s′ = (∂f/∂y) s for one vector s, without forming the Jacobian."""
        tangent = dict(zip(self.states, inputs(self.size, self.states.stop), strict=True))
        rates = (*self.rates, *directional(self.rates, tangent))
        return replace(self, rates=rates, tangents=self.size)

    def with_sensitivities(self, by_state: bool, parameters: tuple[int, ...]) -> Equations:
        """Append s′ = (∂f/∂y) s + ∂f/∂p for each component of y0 if asked, then each parameter."""
        key = "sensitivities", by_state, parameters
        if key not in self.cache:
            size, rates = self.size, list(self.rates)
            slopes = jacobian(self.rates, self.states)
            varying = {TIME, *range(self._constants.stop, self.states.stop)}
            forcings = [derivative(self.rates, 1 + k, varying) for k in parameters]
            for forcing in [[ZERO] * size] * (size * by_state) + forcings:
                tangent = inputs(size, self.states.start + len(rates))
                rates += map(Node.__add__, forcing, products(slopes, tangent, size))
            self.cache[key] = replace(self, rates=tuple(rates), tangents=len(rates) - size)
        widened: Equations = self.cache[key]
        return widened
