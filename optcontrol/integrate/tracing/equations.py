"""The equations of a model whose Python functions have been traced."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice, zip_longest
from typing import NamedTuple

import numpy as np

from optcontrol.backends.llvm.function import NativeFunction
from optcontrol.graph.derivatives import Jacobian
from optcontrol.graph.from_callable.rows import one_row
from optcontrol.graph.memory import remembered
from optcontrol.graph.nodes import Node, Table, stretch
from optcontrol.graph.program import Program
from optcontrol.graph.traversal import renumbered, substituted
from optcontrol.integrate.tracing.costs import Costs
from optcontrol.systems.equations import Equations
from optcontrol.systems.mass import MassMatrix


class Traces(NamedTuple):
    """What the functions gave for a batch of `rows` states of this `size`."""

    rows: int
    size: int
    rates: tuple[Node, ...]
    """Empty if the system is symbolic."""
    feedback: tuple[tuple[int, Node], ...]
    """Each law with the index of the symbolic system's parameter that it sets."""
    events: tuple[Node | None, ...]
    """None for those that the symbolic system has."""
    resets: tuple[tuple[Node, ...], ...]
    """Empty for each event that has none in Python."""
    jacobian: tuple[Table, Table, Node] | None
    symbolic: Equations | None
    variables: int = 0
    """How many numbers among the parameters are inputs, to be differentiated by."""
    mass: MassMatrix | None = None


@dataclass(frozen=True, eq=False)
class Traced:
    equations: Equations
    """Its last parameters are the variables, and then the numbers that differ between rows."""
    parameter_places: np.ndarray
    """(parameters, rows): where the latter are in the data."""
    values: Program
    """What the Python functions give, from a row's time, its states and those parameters."""
    variables: int

    @cached_property
    def costs(self) -> Costs:
        return Costs(self.equations)

    @cached_property
    def probe(self) -> NativeFunction:
        count = 1 + self.equations.size + self.variables + len(self.parameter_places)
        return NativeFunction(self.values, count, lanes=1)


@remembered(64)
def traced(traces: Traces) -> Traced:
    """It keeps the graphs alive, so that tracing again finds the same nodes."""
    rows, size, rates, feedback, events, resets, jacobian, symbolic, variables, mass = traces
    values = [*rates, *(law for _, law in feedback), *filter(None, events), *chain(*resets)]
    nodes, places = [*values, *(jacobian[2:] if jacobian else ())], np.empty((0, rows), int)
    if rows > 1:
        nodes, places = one_row(nodes, rows, size, variables)
    program = Program(nodes[: len(values)])

    given, terms = (symbolic.parameters, symbolic.signal_terms) if symbolic else (0, 0)
    added = variables + len(places)
    first_state = 1 + given + added + terms
    own = iter(
        renumbered(nodes, lambda k: k and (k - 1 + first_state if k <= size else k - size + given))
    )
    own_rates = tuple(next(own) for _ in rates)
    laws = {stretch("input", 1 + index): next(own) for index, _ in feedback}
    base = symbolic or Equations(())
    written = renumbered(
        [*base.rates, *base.events, *chain(*base.resets)], lambda k: k + added * (k > given)
    )
    symbolic_nodes = iter(substituted(written, laws))
    equations = replace(
        base,
        rates=own_rates or tuple(islice(symbolic_nodes, len(base.rates))),
        events=tuple(next(symbolic_nodes if event is None else own) for event in events),
        resets=tuple(
            (*islice(own, len(python)), *islice(symbolic_nodes, len(formulas)))
            for python, formulas in zip_longest(resets, base.resets, fillvalue=())
        ),
        parameters=given + added,
        mass=mass,
        traced=bool(rates or feedback),
        given_jacobian=jacobian and Jacobian(jacobian[0].values, jacobian[1].values, [next(own)]),
    )
    return Traced(equations, places, program, variables)
