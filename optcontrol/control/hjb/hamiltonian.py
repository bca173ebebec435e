"""H(y, p, t) for a grid, with bounds on the speeds |∂H/∂p| at which information travels."""

from __future__ import annotations

import math
from collections.abc import Sequence

import sympy as sp

from optcontrol.control.closed_forms import ball_radius
from optcontrol.control.problem import ControlProblem
from optcontrol.graph.derivatives import gradients
from optcontrol.graph.from_sympy import from_sympy, to_program
from optcontrol.graph.nodes import ONE, ZERO, Node, inputs, where
from optcontrol.graph.program import Program
from optcontrol.graph.table import OPERATIONS, Operation, call
from optcontrol.graph.traversal import dependents, inputs_read, substituted


def refuse_unrepresentable(problem: ControlProblem) -> None:
    """A value function on a grid is finite everywhere, and needs H in closed form."""
    controls = problem.controls
    reason = None
    if len(problem.states) > 4:
        reason = f"{len(problem.states)} states, but a grid has at most four axes. Use oc.optimize"
    elif problem.free_time:
        reason = "a free final time. Fix it, or use oc.optimize"
    elif problem.final_equalities or problem.final_inequalities:
        reason = "final conditions. Write them as a penalty in terminal_cost, or use oc.optimize"
    elif any(problem.bounds[x] != (-sp.oo, sp.oo) for x in problem.states) or not all(
        constraint.has(*controls)
        for constraint in (*problem.path_equalities, *problem.path_inequalities)
    ):
        reason = "a constraint on the state. Write it as a penalty in running_cost"
    elif unsolved := [u for u in controls if u not in problem.pontryagin().minimizer]:
        reason = (
            f"no closed form for the minimising {unsolved[0]}. A control must enter linearly "
            "within a box or a ball, or with a convex quadratic cost, or as a heading"
        )
    if reason:
        raise ValueError(f"solve_hjb cannot represent this problem: it has {reason}.")


class GridHamiltonian:
    """The programs that a sweep of the grid runs."""

    def __init__(self, problem: ControlProblem) -> None:
        known = (problem.time, *problem.states, *problem.parameters)
        radii: list[sp.Expr] = [
            ball_radius(c, _controls_in(problem, c)) for c in problem.path_inequalities
        ]
        self.convexity = problem.pontryagin().convexity
        self.program = _Speeds(problem, known, radii).program()
        """H and each speed, from t, y, the parameters, p and a box that holds p."""
        at_rest = dict.fromkeys(inputs(len(problem.states), len(known)), ZERO)
        (self.least_cost,) = substituted(self.program.outputs[:1], at_rest)
        """The least running cost, H(y, 0, t)."""
        self.terminal = to_program([problem.terminal_cost], known)
        self.positive = to_program([*self.convexity, *radii], known)
        """The weights and radii that the closed form takes to be positive."""
        terms = (*problem.rates, problem.running_cost, *radii)
        self.terms = to_program(terms, (*known, *problem.controls))
        self.symbols = set().union(*(term.free_symbols for term in terms))
        graph, n = [*self.terms.outputs, *self.terminal.outputs], len(problem.states)
        self.rough = is_rough(graph, n)
        switches = [x for x in _operations(graph, n) if x.branch or x.cell]
        self.switches, self.jumps = bool(switches), not all(x.kink for x in switches)
        """Whether a term changes branch with the state, and whether other than at a kink."""


def is_rough(terms: Sequence[Node], n: int) -> bool:
    """Whether they can jump, or have a narrow feature, in the n states that follow the time."""
    moving = dependents(terms, range(1, 1 + n))
    divides = any(x.op == "div" and x.args[1] in moving for x in moving)
    return divides or any(x.branch or x.cell or x.steep for x in _operations(terms, n))


def _operations(terms: Sequence[Node], n: int) -> list[Operation]:
    return [OPERATIONS[x.op] for x in dependents(terms, range(1, 1 + n)) if x.args]


class _Speeds:
    """H, and bounds on its slopes by p.

    Since ∂H/∂p = f(y, u*) and f is affine in the controls, a range for the minimiser u* gives one
    for each speed. That range is the set of controls itself unless their cost is quadratic. Then
    it depends on a box that holds p, given by its centre and its half-widths.
    """

    def __init__(
        self, problem: ControlProblem, known: Sequence[sp.Symbol], radii: Sequence[sp.Expr]
    ) -> None:
        pontryagin, n = problem.pontryagin(), len(problem.states)
        # A heading is a point on the unit circle, which spares the stencil any trigonometry.
        headings = [u for u, kind in pontryagin.kinds.items() if kind == "angle"]
        compass = {f(u): sp.Dummy() for u in headings for f in (sp.cos, sp.sin)}
        others = [u for u in problem.controls if u not in headings]
        box = [sp.Dummy() for _ in range(2 * n)]
        symbols = (*known, *pontryagin.costates, *box, *others, *compass.values())
        node = dict(zip(symbols, inputs(len(symbols)), strict=True))
        self._costates, self._centre, self._width = (
            inputs(n, len(known) + k * n) for k in range(3)
        )
        self._at_rest = {node[u]: ZERO for u in (*others, *compass.values())}
        terms = (x.xreplace(compass) for x in (pontryagin.control_hamiltonian, *problem.rates))
        self._hamiltonian, *self._rates = from_sympy(terms, symbols)
        laws = from_sympy([pontryagin.minimizer[u] for u in others], symbols)
        self._laws = dict(zip(self._at_rest, laws, strict=False))
        self._bounds = {node[u]: from_sympy(problem.bounds[u], symbols) for u in others}
        self._balls = [
            ([node[u] for u in _controls_in(problem, c)], radius)
            for c, radius in zip(problem.path_inequalities, from_sympy(radii, symbols), strict=True)
        ]
        for u in headings:
            group = [node[compass[sp.cos(u)]], node[compass[sp.sin(u)]]]
            self._balls.append((group, ONE))
            slopes = _slopes(self._hamiltonian, group)
            norm = _norm(slopes)
            self._laws |= zip(group, (where(norm > 0, -x / norm, 0) for x in slopes), strict=True)
        controls = {u.start for u in self._at_rest}
        for written, rate in zip(problem.rates, self._rates, strict=True):
            if controls & inputs_read(_slopes(rate, [*self._at_rest])):
                raise ValueError(
                    f"solve_hjb cannot represent this problem: the rate {written} is not affine in "
                    "the controls."
                )
        quadratic = [node[u] for u in others if pontryagin.kinds[u] == "quadratic"]
        self._ranges = dict(zip(quadratic, self._stationary_ranges(quadratic), strict=True))

    def program(self) -> Program:
        return Program(
            [*substituted([self._hamiltonian], self._laws), *map(self._speed, self._rates)]
        )

    def _stationary_ranges(self, group: list[Node]) -> list[tuple[Node, Node]]:
        """The centre and half-width of each stationary control over the box, in which it is linear.

        The curvature is positive definite, so Gauss–Jordan elimination needs no pivoting.
        """
        slopes = _slopes(self._hamiltonian, group)
        rows = [substituted([*_slopes(x, group), -x], self._at_rest) for x in slopes]
        for k in range(len(rows)):
            pivot = [x / rows[k][k] for x in rows[k]]
            rows = [[x - row[k] * y for x, y in zip(row, pivot, strict=True)] for row in rows]
            rows[k] = pivot
        laws = [row[-1] for row in rows]
        centres = substituted(laws, dict(zip(self._costates, self._centre, strict=True)))
        widths = [_reach(_slopes(law, self._costates), self._width) for law in laws]
        return list(zip(centres, widths, strict=True))

    def _speed(self, rate: Node) -> Node:
        gains = dict(zip(self._at_rest, _slopes(rate, [*self._at_rest]), strict=True))
        (middle,), reach = substituted([rate], self._at_rest), ZERO
        for group, radius in self._balls:
            own = [gains.pop(u) for u in group]
            bound = radius * _norm(own)
            if group[0] in self._ranges:
                sizes = [abs(self._ranges[u][0]) + self._ranges[u][1] for u in group]
                bound = call("minimum", bound, _reach(own, sizes))
            reach += bound
        for u, gain in gains.items():
            centre, width = self._range(u)
            middle, reach = middle + gain * centre, reach + abs(gain) * width
        return abs(middle) + reach

    def _range(self, u: Node) -> tuple[Node, Node]:
        """The centre and half-width of the values of a control that lies in no ball."""
        lower, upper = self._bounds[u]
        if u in self._ranges:
            centre, width = self._ranges[u]
            if (lower.value, upper.value) == (-math.inf, math.inf):
                return centre, width
            lower, upper = [
                call("minimum", call("maximum", x, lower), upper)
                for x in (centre - width, centre + width)
            ]
        return 0.5 * (lower + upper), 0.5 * (upper - lower)


def _controls_in(problem: ControlProblem, constraint: sp.Expr) -> list[sp.Symbol]:
    return [u for u in problem.controls if constraint.has(u)]


def _slopes(scalar: Node, variables: Sequence[Node]) -> list[Node]:
    return gradients([scalar], [x.start for x in variables])[0]


def _norm(components: Sequence[Node]) -> Node:
    return sum((x * x for x in components), ZERO) ** 0.5


def _reach(gains: Sequence[Node], sizes: Sequence[Node]) -> Node:
    return sum((abs(gain) * size for gain, size in zip(gains, sizes, strict=True)), ZERO)
