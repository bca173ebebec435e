"""A graph's switches, as the loop sees them."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from optcontrol.backends.operations import Mask, Scalar, Vector
from optcontrol.graph.intervals import lesser
from optcontrol.graph.nodes import Node, apply, constants, where
from optcontrol.graph.rolling import unrolled
from optcontrol.graph.table import OPERATIONS
from optcontrol.graph.traversal import Substitution, dependents, ordered, renumbered, substituted
from optcontrol.nonsmooth import functions
from optcontrol.nonsmooth.crossings import Modes, Switches
from optcontrol.nonsmooth.functions import GraphFunction, GraphScalar, Nodes, slices
from optcontrol.nonsmooth.sliding import Share, sliding_field
from optcontrol.nonsmooth.switches import Switch, freeze, natural_modes
from optcontrol.steppers.path import Hull
from optcontrol.systems.dynamics import GraphDynamics, SignalTerms
from optcontrol.systems.equations import Equations


class _Modal(NamedTuple):
    """Graphs over the inputs of `equations`, but for `natural`, which has the given system's."""

    equations: Equations
    rates: Nodes
    arguments: Nodes
    distances: Nodes
    """The margins of the switches, where it does not slide."""
    margins: Nodes
    natural: Nodes
    changed: tuple[Nodes, ...]
    """The new modes, from a mark on each switch that has been crossed."""
    ranks: Node
    may_stick: bool
    has_jumps: bool


def _modal(given: Equations, slides: bool, unknown: frozenset[int]) -> _Modal | None:
    """The inputs that are `unknown` come from Python, so nothing can be said of their switches."""
    rates = unrolled(given.own_rates, math.inf) if slides else given.own_rates
    first = given.states.start
    found = freeze(rates, given.states, given.states.stop, unknown).switches
    if not (count := sum(x.mode.size for x in found)):
        return None
    natural = natural_modes(found)

    plain = tuple(renumbered(rates, lambda k: k + (1 + slides) * count * (k >= first)))
    base = replace(
        given.without_tangents, rates=plain, modes=(1 + slides) * count, given_jacobian=None
    )
    rates, switches = freeze(plain, base.states, first, unknown)
    others, shares = slices([x.mode for x in switches], first + count), [Share()] * len(switches)
    field = rates
    if slides:
        field, shares = sliding_field(rates, switches, others, base.states)
    if any(x.op in OPERATIONS and OPERATIONS[x.op].turns for x in ordered(plain)):
        # A branch such as √x may not exist past its switch.
        unchecked = substituted(plain, {x: x.args[0] for x in ordered(plain) if x.op == "checked"})
        field = [where(abs(x) < math.inf, x, y) for x, y in zip(field, unchecked, strict=True)]
    equations = replace(base, rates=tuple(field), events=(), resets=()).with_tangents(given.columns)

    arguments = tuple(x.argument for x in switches)
    moving = dependents(arguments, base.states)
    jumps = np.repeat([not x.kink for x in switches], [x.mode.size for x in switches])
    return _Modal(
        equations,
        tuple(rates),
        arguments,
        tuple(x.margin for x in switches),
        tuple(
            where(s, lesser(w, 1 - w), x.margin) for x, (s, w) in zip(switches, shares, strict=True)
        ),
        tuple(natural[x.mode] for x in found),
        _changed(switches, others, shares, slices(arguments, equations.states.stop))[: 1 + slides],
        constants(jumps * np.arange(1.0, count + 1)),
        any(not x.kink and x.argument in moving for x in switches),
        bool(jumps.any()),
    )


def jumps_of(g: GraphFunction) -> list[tuple[GraphScalar, GraphScalar]]:
    """The argument and the mode of each switch at which a function of scalars may jump."""
    states = g.dynamics.equations.states
    switches = freeze(g.nodes, states, states.stop).switches
    natural, bind = natural_modes(switches), partial(GraphScalar, g.dynamics)
    return [
        (bind((natural(x.argument),)), bind((natural(x.mode),))) for x in switches if not x.kink
    ]


def _changed(
    switches: list[Switch], others: list[Node], shares: list[Share], marks: list[Node]
) -> tuple[Nodes, Nodes]:
    """A switch whose argument jumps, because an inner one changes, takes its natural mode."""
    new, new_others = Substitution(), []
    for switch, other, (slides, share), mark in zip(switches, others, shares, marks, strict=True):
        argument, crossed = new(switch.argument), mark > 0
        mode = switch.natural(argument)
        mode = where(crossed & slides, where(share > 0.5, other, switch.mode), mode)
        if argument is not switch.argument:
            crossed |= apply("ne", argument, switch.argument)
        new[switch.mode] = where(crossed, mode, switch.mode)
        new_others.append(where(crossed, mode, other))
    return tuple(new[x.mode] for x in switches), tuple(new_others)


class GraphSwitches(Switches):
    arguments: GraphFunction
    bounded = True

    def __init__(self, given: GraphDynamics, modal: _Modal) -> None:
        self.dynamics = frozen = replace(given, equations=modal.equations, modes=[])
        self.modes, self.may_stick = frozen.modes, modal.may_stick
        self.has_jumps = modal.has_jumps
        bind = partial(GraphFunction, frozen)
        self.rates, self.arguments, self._distances, self._margins = map(bind, modal[1:5])
        self._ranks, self._changed = bind((modal.ranks,)), list(map(bind, modal.changed))
        self._natural = GraphFunction(given, modal.natural)

    @classmethod
    def of(cls, dynamics: GraphDynamics, slides: bool) -> GraphSwitches | None:
        unknown = frozenset(k for k, x in enumerate(dynamics.parameters, 1) if callable(x))
        cache, key = dynamics.equations.cache, (_Modal, slides, unknown)
        if key not in cache:
            cache[key] = _modal(dynamics.equations, slides, unknown)
        return cache[key] and cls(dynamics, cache[key])

    def natural(self, t: Scalar, y: Vector, terms: SignalTerms) -> Modes:
        return (self._natural.vector(t, y, terms),) * len(self._changed)

    def changed(self, t: Scalar, y: Vector, terms: SignalTerms, marks: Vector) -> Modes:
        return tuple(part.vector(t, y, terms, marks) for part in self._changed)

    def margins(self, t: Scalar, y: Vector, terms: SignalTerms) -> Vector:
        return self._margins.vector(t, y, terms)

    def noise(self, t: Scalar, y: Vector, terms: SignalTerms, error: Vector) -> Vector:
        return self._distances.vector(t, y, terms, error, of=functions.noise)

    def speeds(self, t: Scalar, y: Vector, terms: SignalTerms, slope: Vector) -> Vector:
        return self.arguments.vector(t, y, terms, slope, of=functions.speeds)

    def ranks(self, t: Scalar, y: Vector, terms: SignalTerms) -> Vector:
        return self._ranks.vector(t, y, terms)

    def may_cross(self, hull: Hull, terms: SignalTerms) -> Mask:
        return self._distances.holds(functions.may_be_negative, hull, terms)

    def may_hide(self, hull: Hull, terms: SignalTerms, band: Vector) -> Mask:
        return self._distances.holds(functions.may_hide_zeros, hull, terms, band)
