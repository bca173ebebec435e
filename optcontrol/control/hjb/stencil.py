"""What is computed at each node of the grid and at its edges, as graphs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, reduce
from itertools import pairwise

from optcontrol.control.hjb.differences import Differences, first_order, weno5
from optcontrol.control.hjb.grid import GHOSTS
from optcontrol.control.hjb.hamiltonian import GridHamiltonian
from optcontrol.control.problem import ControlProblem
from optcontrol.graph.intervals import greater, lesser
from optcontrol.graph.nodes import ZERO, Node, inputs, number, stretch, truth, where
from optcontrol.graph.program import Program
from optcontrol.graph.table import call
from optcontrol.graph.traversal import inputs_read, ordered, substituted

EXTRAPOLATED_FROM = 5
"""The nodes at an edge that its ghosts depend on."""


@dataclass(frozen=True)
class Scheme:
    differences: Differences
    reach: int
    """The nodes that the differences read on each side."""
    stages: tuple[tuple[float, float], ...]
    """For each Euler step, when it starts and the share of the step's first value that it keeps."""
    monotone: bool
    """Whether the dissipation covers every gradient on the grid, and not just those at the node."""


# Crandall and Lions (1984); Osher and Shu (1991), with their third-order TVD Runge–Kutta method.
SCHEMES = {
    "weno5": Scheme(weno5, 3, ((0, 0), (1, 3 / 4), (1 / 2, 1 / 3)), monotone=False),
    "monotone": Scheme(first_order, 1, ((0, 0),), monotone=True),
}


class Stencil:
    """One stage at one node: u + dt·rate + keep·(base − u − dt·rate).

    The rate is H at the mean of the one-sided gradients, plus each speed times half their gap.
    Whatever does not depend on u is a coefficient, computed beforehand in float64. So the drift's
    sines and cosines stay out of the innermost loop.

    Near a jump or a narrow valley WENO undershoots, and the minimum over the controls spreads that
    over the grid. So a problem that can have one gets the lower bound of a monotone scheme.
    """

    def __init__(self, problem: ControlProblem, scheme: Scheme) -> None:
        size, span = len(problem.states), 2 * scheme.reach + 1
        known = 1 + size + len(problem.parameters)
        *scales, is_real = inputs(size + 1, known)
        fixed = known + size + 1
        varying = inputs(1 + size * span + 2 + 2 * size, fixed)
        base, values = varying[0], varying[1 : 1 + size * span]
        keep, dt, *box = varying[1 + size * span :]

        sides = [scheme.differences(*values[k * span : (k + 1) * span]) for k in range(size)]
        means = [(left + right) * x for (left, right), x in zip(sides, scales, strict=True)]
        gaps = [(right - left) * x for (left, right), x in zip(sides, scales, strict=True)]
        arguments = [*means, *(box if scheme.monotone else [*means, *map(abs, gaps)])]
        hamiltonian = problem.derived(GridHamiltonian)
        given = dict(zip(inputs(3 * size, known), arguments, strict=True))
        rate, *speeds = substituted(hamiltonian.program.outputs, given)
        total = ZERO
        for speed, gap, scale in zip(speeds, gaps, scales, strict=True):
            rate, total = rate + speed * gap, total + speed * (2 * scale)
        moved = values[scheme.reach] + dt * rate
        if hamiltonian.rough and not scheme.monotone:
            lines = [values[k * span : (k + 1) * span] for k in range(size)]
            moved = greater(
                moved, _least_nearby(lines, not hamiltonian.jumps) + dt * hamiltonian.least_cost
            )
        outputs = [moved + keep * (base - moved)]
        self.measures_speed = any(index >= fixed for index in inputs_read([total]))
        """Whether Σ speed/spacing depends on the gradient, and so is `update`'s second output."""
        if self.measures_speed:
            outputs.append(where(truth(is_real), total, 0))

        reads = {x: inputs_read([x]) for x in _independent_parts(outputs, set(varying))}
        spatial = {*range(1, 1 + size), is_real.start}
        scalars = [x for x, read in reads.items() if read.isdisjoint(spatial)]
        tables = [x for x in reads if x not in scalars]
        self.scalars, self.tables = len(scalars), [reads[x] for x in tables]
        """How many coefficients are the same at all nodes, and the inputs that each other reads."""
        self.coefficients = Program(
            [*map(number, scalars + tables), *[total] * (not self.measures_speed)]
        )
        """The scalars, the tables, and Σ speed/spacing unless that is measured.

        Its inputs are t, y, the parameters, each axis's 1/2h, and whether the node is no ghost.
        """
        places = {x: stretch("input", k) for k, x in enumerate(varying + scalars + tables)}
        self.update = Program(
            substituted(outputs, {x: truth(k) if x.boolean else k for x, k in places.items()})
        )
        """From base, u along each axis, keep, dt, a box of gradients, and the coefficients.

        The box is given by its centre and its half-widths.
        """


def _least_nearby(lines: Sequence[Sequence[Node]], curved: bool) -> Node:
    """From seven values along each axis, their least within a cell of the middle.

    If `curved`, it lies as far below the nodes as an Euler step can, given a curvature that three
    of them agree on. So smooth minima keep their order.
    """
    least, dip = lines[0][3], ZERO
    for _, a, b, c, d, e, _ in lines:
        bend = reduce(lesser, (a + c - 2 * b, b + d - 2 * c, c + e - 2 * d))
        least, dip = lesser(least, lesser(b, d)), dip + greater(bend, 0)
    return least - 0.625 * dip if curved else least


def _independent_parts(outputs: list[Node], varying: set[Node]) -> list[Node]:
    """The largest parts of a graph, other than constants, that depend on no varying node."""
    parts: dict[Node, None] = {}
    for node in ordered(outputs):
        if not varying.isdisjoint(node.args):
            varying.add(node)
            parts |= {x: None for x in node.args if x not in varying and x.value is None}
    return list(parts)


@cache
def wrapping() -> Program:
    """The ghosts at both ends of a periodic axis, which are copies."""
    return Program(inputs(2 * GHOSTS))


@cache
def extrapolation() -> Program:
    """The ghosts beyond an edge, from the nodes going inwards from it, a floor and a ceiling.

    They keep the curvature that those nodes agree on, if it is convex. That is exact for a
    quadratic, and linear past a kink. A concave extension could reach −∞ in finite time where the
    true value does not.

    A slope that leads down and out would draw paths off the grid, and steepen for ever. It is
    eased until the parabola's fall is no more than twice the height above the floor. One that leads
    up is eased so as not to pass the ceiling.
    """
    *values, floor, ceiling = inputs(EXTRAPOLATED_FROM + 2)
    slopes = [outer - inner for outer, inner in pairwise(values)]
    first, second, third = (outer - inner for outer, inner in pairwise(slopes))
    edge, slope = values[0], slopes[0]
    bend = call("maximum", call("minimum", call("minimum", first, second), third), 0)
    steepest = 4 * bend * call("maximum", edge - floor, 0)  # NaN or ∞ if there is no floor
    slope = where((slope < 0) & (slope * slope > steepest), -call("sqrt", steepest), slope)
    room = call("maximum", ceiling - edge, 0)
    too_high = (slope > 0) & (3 * slope + 6 * bend > room)
    slope, bend = where(too_high, call("minimum", slope, room / 3), slope), where(too_high, 0, bend)
    ghosts = [edge]
    for _ in range(GHOSTS):
        slope += bend
        ghosts.append(ghosts[-1] + slope)
    return Program(ghosts[1:])
