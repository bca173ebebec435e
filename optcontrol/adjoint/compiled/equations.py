"""The adjoint equations as a graph, which the same kernel integrates as any other.

Their time τ is the distance that a row has come along its tape, and runs back to 0. Their state is
λ = ∂L/∂y, then the gradient μ = ∂L/∂p so far, and then the adjoints ρ of the tape's scalars r:

    dλ/dt = −(∂f/∂y)ᵀ λ,    dμ/dt = −(∂f/∂p)ᵀ λ.

The path y(t) and the modes are read from the tape, which lies in the data. On entering a segment,
a timed reset adds the loss's derivative by an output, or applies the transpose of a jump.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from optcontrol.graph.nodes import (
    ZERO,
    Node,
    Table,
    apply,
    broadcast,
    concat,
    constants,
    inputs,
    segment_sums,
    stretch,
    take,
    where,
)
from optcontrol.graph.reverse import pullback
from optcontrol.graph.table import call
from optcontrol.graph.traversal import ordered, substituted
from optcontrol.integrate.tape import (
    COLUMN,
    MOVE,
    NEXT_PLACE,
    RESET,
    SURFACE,
    SWITCH,
    Header,
    surfaces,
)
from optcontrol.nonsmooth.functions import Nodes
from optcontrol.nonsmooth.modes import GraphSwitches
from optcontrol.systems.dynamics import GraphDynamics
from optcontrol.systems.equations import TIME, Equations
from optcontrol.systems.layout import FLOAT64

Term = TypeVar("Term", Node, np.ndarray)


class Terms(NamedTuple, Generic[Term]):
    """What is constant in a segment. All but the first two are positions in the data."""

    direction: Term
    """That of time, or 0 in a segment of no length."""
    length: Term
    """How many records it covers."""
    knots: Term
    """The τ at which each of those begins."""
    records: Term
    jump: Term
    """The record whose transpose is applied on entering. Any step stands for none."""
    impulse: Term
    """The vector that is added to λ on entering."""


class Adjoint:
    """That of a system, for the parameters with the indices `columns`."""

    def __init__(self, given: Equations, columns: Sequence[int], locates: bool, slides: bool):
        self._given = self.frozen = given
        self._dynamics = GraphDynamics(FLOAT64, given, ())
        self._arguments: Nodes = ()
        switches = GraphSwitches.of(self._dynamics, slides) if locates else None
        if switches:
            self.frozen = switches.rates.dynamics.equations
            self._arguments = switches.arguments.nodes if switches.has_jumps else ()
        self.jumps = bool(self._arguments or any(given.resets))
        self._columns = [1 + k for k in columns]
        self._terms = Terms(*inputs(len(Terms._fields), 1 + given.parameters))
        self.sizes = given.size, len(columns), int(self.jumps), sum(x.size for x in self._arguments)
        """Of λ, μ, the ρ of r, and those of the switches' arguments."""
        starts = accumulate(self.sizes, initial=1 + given.parameters + len(Terms._fields))
        self._state = [
            stretch("input", first, size) if size else ZERO
            for first, size in zip(starts, self.sizes, strict=False)
        ]
        self.first_mode = len(COLUMN) + given.signal_terms
        self.first_state = self.first_mode + self.frozen.modes
        """These two are columns of a record."""
        self._equations: dict[int, Equations] = {}

    @classmethod
    def of(cls, given: Equations, columns: tuple[int, ...], locates: bool, slides: bool) -> Adjoint:
        if (key := ("adjoint", columns, locates, slides)) not in given.cache:
            given.cache[key] = cls(given, columns, locates, slides)
        found: Adjoint = given.cache[key]
        return found

    def equations(self, width: int) -> Equations:
        """For a tape whose records have this length."""
        if width not in self._equations:
            self._equations[width] = Equations(
                self._rates(width),
                (ZERO,),
                self._given.parameters,
                len(Terms._fields),
                resets=(self._reset,),
                quadratures=sum(self.sizes[1:]),
            )
        return self._equations[width]

    def _rates(self, width: int) -> Nodes:
        terms, tau, size = self._terms, stretch("input", TIME), self._given.size
        index = call("search", tau, terms.knots, terms.length)
        record = terms.records + width * index
        header = _header(record)
        theta = (tau - call("read", terms.knots + index)) / abs(header.h)
        y = ZERO
        for first in reversed(range(self.first_state, width - size + 1, size)):
            y = y * theta + _read(record, first, size)
        t = call(
            "minimum", call("maximum", header.t + theta * header.h, header.earliest), header.latest
        )
        weights = -terms.direction * self._state[0]
        rates = self._pulled_back(self.frozen, self.frozen.rates, weights, record, t, y)[:2]
        flat = [x for group in rates for x in group]
        if self.jumps:  # a segment of no length may stand on a jump, where the field is not finite
            flat = [where(terms.length > 0, x, 0) for x in flat]
        return *flat, *(broadcast(ZERO, size) for size in self.sizes[2:] if size)

    def _pulled_back(
        self, equations: Equations, nodes: Nodes, weights: Node, record: Node, t: Node, y: Node
    ) -> list[list[Node]]:
        """The gradients of weights · nodes by the state, the parameters and the time."""
        states, given = equations.states, self._given
        sizes = [x.size for x in nodes]
        starts = accumulate(sizes, initial=states.stop)
        seeds = [stretch("input", *place) for place in zip(starts, sizes, strict=False)]
        varying = {TIME, *range(1 + given.parameters, states.stop)}
        groups = pullback(nodes, seeds, states, self._columns, [TIME], varying=varying)
        held = _read(record, len(COLUMN), states.start - 1 - given.parameters)
        sources = {TIME: t, 1 + given.parameters: held, states.start: y, states.stop: weights}

        def on_tape(x: Node) -> Node:
            first = max(k for k in sources if k <= x.start)
            return take(sources[first], Table(np.arange(x.size) + (x.start - first)))

        read = (x for x in ordered(x for group in groups for x in group) if x.op == "input")
        moved = {x: on_tape(x) for x in read if not 1 <= x.start <= given.parameters}
        return [substituted(group, moved) for group in groups]

    @cached_property
    def _reset(self) -> Nodes:
        """The state after an impulse, or after the transpose of one of the tape's jumps."""
        (costate, gradient, rho, marked), record = self._state, self._terms.jump
        size, header = self._given.size, _header(record)
        y, after_y = _read(record, self.first_state, size), self.first_state + size
        new = [costate + _read(self._terms.impulse, 0, size), gradient, rho, marked]

        def is_a(kind: float, which: int = 0) -> Node:
            return call("eq", header.kind, kind) & call("eq", header.which, which)

        def transposed(equations: Equations, nodes: Nodes, weights: Node) -> list[Node]:
            groups = self._pulled_back(equations, nodes, weights, record, header.t, y)
            return [concat(group or [ZERO]) for group in groups]

        def change(chosen: Node, *values: Node) -> None:
            for k, (value, old) in enumerate(zip(values, self._state, strict=False)):
                new[k] = new[k] if value is old else where(chosen, value, new[k])

        if self.jumps:
            along = costate * _read(record, after_y, size)
            change(is_a(MOVE), costate, gradient, rho + segment_sums(along, Table([0, size])))
        for k, nodes in enumerate(surfaces(self._dynamics)):
            by_state, by_parameters, _ = transposed(self._given, nodes, rho)
            chosen = is_a(SURFACE, k) & call("ne", rho, 0)
            change(chosen, costate + by_state, gradient + by_parameters, ZERO)
        for k, nodes in enumerate(self._given.resets):
            if nodes:
                by_state, by_parameters, by_time = transposed(self._given, nodes, costate)
                later = where(call("ne", header.value, 0), header.value * by_time, 0)
                change(is_a(RESET, k), by_state, gradient + by_parameters, rho + later)
        if self._arguments:  # the jumps of one crossing share the δy that came before the first
            total = marked + rho * _read(record, after_y, marked.size)
            by_state, by_parameters, _ = transposed(self.frozen, self._arguments, total)
            first = header.place - call("floor", header.place) <= NEXT_PLACE
            change(is_a(SWITCH), costate, gradient, ZERO, total)
            change(is_a(SWITCH) & first, costate + by_state, gradient + by_parameters, ZERO, ZERO)
        return tuple(broadcast(x, size) for x, size in zip(new, self.sizes, strict=True) if size)


def _header(record: Node) -> Header:
    return Header._make(_read(record, k) for k in COLUMN)


def _read(position: Node, first: int, size: int = 1) -> Node:
    """So many numbers of the data, from `first` after a position."""
    return apply("read", position, constants(np.arange(first, first + max(size, 1), 1.0)))
