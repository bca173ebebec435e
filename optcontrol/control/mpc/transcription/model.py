"""A problem as a controller sees it: an integrand, and a cost and constraints at the nodes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import sympy as sp

from optcontrol.backends.llvm.threaded import ThreadedFunction
from optcontrol.control.mpc.qp import QuadraticProgram
from optcontrol.control.mpc.terms import Constraint, Terms
from optcontrol.control.mpc.transcription.functions import TwiceDifferentiable
from optcontrol.control.mpc.transcription.horizon import TABLEAUS
from optcontrol.control.mpc.transcription.integrand import NativeIntegrand
from optcontrol.control.mpc.transcription.shooting import Shooting
from optcontrol.control.problem import ControlProblem
from optcontrol.control.terms.kinks import SENSES, branches
from optcontrol.graph.from_sympy import from_sympy
from optcontrol.graph.nodes import ONE, TRUE, ZERO, Node, constant, inputs, stretch, where
from optcontrol.graph.table import call
from optcontrol.graph.traversal import dependents
from optcontrol.systems.ode import as_written


class Row(NamedTuple):
    """A constraint at each node where `holds` is true. Elsewhere its value is 0, and it is free."""

    value: Node
    lower: Node
    upper: Node
    holds: Node
    name: str


class Model:
    """The compiled functions of the controls u, the states y, the time and the parameters.

    The `integrand` takes those and a step's length h, and gives h times the rates and the smooth
    part of the running cost.

    The `nodes` take those, then the previous interval's controls and the `weights`. They give a
    cost and then the rows. Their variables are (slacks, u, y, previous u), of which the last are
    only the `remembered` controls, whose rates matter. The first rows are the controls' bounds.
    """

    def __init__(self, problem: ControlProblem, terms: Terms, lengths: np.ndarray) -> None:
        self.controls, self.states = m, n = len(problem.controls), len(problem.states)
        symbols = (*problem.controls, *problem.states, problem.time, *problem.parameters)
        self.remembered = [k for k, u in enumerate(problem.controls) if u in terms.rates]
        known = len(symbols)
        previous = inputs(len(self.remembered), known)
        held, trapezoid, per_gap, later, last = inputs(5, known + len(previous))
        self._count = last.start + 1
        self._slacks: dict[Node, Node] = {}
        self._floors: list[Row] = []

        def graph(expression: sp.Expr) -> Node:
            return from_sympy([expression], symbols)[0]

        def row(constraint: Constraint, holds: Node) -> Row:
            value, lower, upper = map(graph, constraint[:3])
            if lower.value == -math.inf:
                value = self._epigraph(value, holds)
            return Row(value, lower, upper, holds, constraint.name)

        running, final = held > 0, last > 0
        cost, smooth = where(final, self._epigraph(graph(terms.terminal_cost), final), 0), ZERO
        for weight, term in self._summands(graph(terms.running_cost), ONE):
            if not self._is_convex_kink(weight, term):
                smooth += weight * term
            elif self._reads(term, range(m)):
                cost += where(running, held * self._epigraph(weight * term, running), 0)
            else:
                cost += trapezoid * self._epigraph(weight * term, TRUE)
        rows = [
            row(x, running if x.value.has(*problem.controls) else later > 0) for x in terms.path
        ] + [row(x, final) for x in terms.final]
        for k, before in zip(self.remembered, previous, strict=True):
            price, bounds = terms.rates[problem.controls[k]]
            change = stretch("input", k) - before
            cost += graph(price) * per_gap * change * change
            if bounds:
                lower, upper = map(graph, bounds[1:3])
                rows.append(Row(per_gap * change, lower, upper, per_gap > 0, bounds.name))

        rows += self._floors
        self.names, self.slacks = [x.name for x in rows], len(self._slacks)
        self.state_names = [str(as_written(x)) for x in problem.states]
        self.path = slice(self.slacks, self.slacks + m + n)
        """Where the controls and the states lie among the variables."""
        variables = [x.start for x in (*self._slacks, *inputs(m + n), *previous)]
        values = [where(x.holds, x.value, 0) for x in rows]
        self.nodes = TwiceDifferentiable([cost, *values], variables, self._count, self._slacks)
        lowers = [where(x.holds, x.lower, -math.inf) for x in rows]
        uppers = [where(x.holds, x.upper, math.inf) for x in rows]
        self.limits = ThreadedFunction([*lowers, *uppers], self._count)
        """Takes what the `nodes` do, and gives the rows' lower and then their upper limits."""
        changes = [
            stretch("input", known) * x for x in (*from_sympy(problem.rates, symbols), smooth)
        ]
        self.integrand = TwiceDifferentiable(changes, range(m + n), known + 1)
        native = NativeIntegrand(self.integrand, len(lengths))
        self.integrators = {name: Shooting(native, x) for name, x in TABLEAUS.items()}
        self._weights = _weights(lengths, False), _weights(lengths, True)

    def weights(self, has_previous: bool) -> np.ndarray:
        """The last inputs of the `nodes`."""
        return self._weights[has_previous]

    def quadratic_program(self) -> QuadraticProgram:
        """Room for one. A node's previous controls follow from the node before, as states do."""
        decisions, states = self.slacks + self.controls, self.states + len(self.remembered)
        nodes = self._weights[0].shape[1]
        program = QuadraticProgram(nodes, decisions, states, len(self.names), self.controls)
        for k, control in enumerate(self.remembered, self.states):
            program.transitions[:, k, self.slacks + control] = 1
        return program

    def _reads(self, node: Node, variables: range | None = None) -> bool:
        return node in dependents([node], variables or range(self.controls + self.states))

    def _summands(self, node: Node, weight: Node) -> Iterator[tuple[Node, Node]]:
        """weight · node as a sum of terms, each with a weight that no variable changes."""
        pending = [(weight, node)]
        while pending:
            weight, node = pending.pop()
            op, args = node.op, node.args
            if op in ("add", "sub"):
                pending += [(weight if op == "add" else -weight, args[1]), (weight, args[0])]
            elif op == "neg":
                pending.append((-weight, args[0]))
            elif op in ("mul", "div") and not self._reads(args[1]):
                pending.append((call(op, weight, args[1]), args[0]))
            elif op == "mul" and not self._reads(args[0]):
                pending.append((weight * args[0], args[1]))
            else:
                yield weight, node

    def _is_convex_kink(self, weight: Node, term: Node) -> bool:
        """Or whether it may be, if the weight's sign is not yet known."""
        if term.op not in SENSES or not self._reads(term):
            return False
        return weight.value is None or weight.value * SENSES[term.op] > 0

    def _epigraph(self, node: Node, holds: Node) -> Node:
        """With a slack for each convex kink among its summands, held above the kink's branches."""
        total = ZERO
        for weight, term in self._summands(node, ONE):
            if self._is_convex_kink(weight, term):
                sense = SENSES[term.op]
                slack = stretch("input", -1 - len(self._slacks))
                self._slacks[slack] = sense * term
                for branch in branches(term, sense):
                    floor = self._epigraph(branch, holds) - slack
                    self._floors.append(Row(floor, constant(-math.inf), ZERO, holds, "a kink"))
                term = where(sense * weight > 0, sense * slack, term)
            total += weight * term
        return total


def _weights(lengths: np.ndarray, has_previous: bool) -> np.ndarray:
    """At each node: how long its control is held, the trapezoidal weight, the reciprocal of the
    time in which the control changes, and whether it is not the first, and whether it is the last.
    """
    held, before = np.append(lengths, 0), np.append(0, lengths)
    per_gap = (held > 0) / lengths[0]
    per_gap[0] *= has_previous
    return np.array([held, (held + before) / 2, per_gap, before > 0, held == 0])
