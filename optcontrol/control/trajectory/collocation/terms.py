"""The terms of the nonlinear program, with exact sparse derivatives, compiled for all meshes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import sympy as sp

from optcontrol.backends.llvm.function import NativeFunction
from optcontrol.control.problem import ControlProblem
from optcontrol.control.trajectory.collocation.kinks import Kinks, Slacks
from optcontrol.control.trajectory.collocation.polynomials import DEGREE
from optcontrol.graph.derivatives import derivative, jacobian
from optcontrol.graph.from_sympy import from_sympy, from_sympy_at
from optcontrol.graph.nodes import ZERO, Node, inputs
from optcontrol.graph.program import Program


class Differentiated:
    """Scalars with their Jacobian, and the lower Hessian of their weighted sum.

    Both functions take the rows (variables, data, one multiplier for each scalar).
    """

    def __init__(
        self, outputs: Sequence[Node], variables: int, data: int, lanes: int | None = None
    ) -> None:
        self.count, self.variables = len(outputs), variables
        multipliers = inputs(self.count, variables + data)
        slopes, weighted = _entries(outputs, variables), [ZERO] * variables
        for (i, j), slope in slopes.items():
            weighted[j] += multipliers[i] * slope
        curvatures = {(i, j): x for (i, j), x in _entries(weighted, variables).items() if j <= i}
        self.jacobian, self.hessian = (
            np.array(list(entries), int).reshape(-1, 2).T for entries in (slopes, curvatures)
        )
        """The rows and the columns of the entries."""
        rows = variables + data + self.count
        self.first = NativeFunction(Program([*outputs, *slopes.values()]), rows, lanes)
        self.second = NativeFunction(Program([*curvatures.values()]), rows, lanes)


def _entries(outputs: Sequence[Node], variables: int) -> dict[tuple[int, int], Node]:
    """Those of the Jacobian that are not zero, by row and column."""
    found = zip(*jacobian(outputs, range(variables)), strict=True)
    return {(i, j): entry for i, j, entry in found if entry.value != 0}


class Terms:
    """What a node contributes, (h w ℓ, h w f, path constraints), and the end, (g, constraints).

    A node's time is a + bT and its interval's length c + dT, for the final time T. An interval's
    unknowns lie in a window: the state at its left edge, the controls, then the state at each node.

    A control that enters linearly is a line on each interval, so that it keeps its bounds between
    the nodes and does not ring on a singular arc. Any other has a value at each node, as has the
    slack of a kink along the path. A kink at the end has one slack.
    """

    def __init__(
        self,
        problem: ControlProblem,
        free_time: bool,
        moving: tuple[sp.Symbol, ...],
        kinks: tuple[Kinks, Kinks],
        straight: bool,
        leaping: bool,
    ) -> None:
        """`moving` are the signals whose time of reading depends on the unknown final time.

        `straight` makes a line of every control that can be one. If `leaping`, the times of the
        control's leaps are unknown, and an interval's T may be one of those.
        """
        n, tied = len(problem.states), sp.Tuple(*problem.path_equalities)
        symbols = (*problem.states, *problem.controls, problem.time, *problem.parameters)
        terms = from_sympy([problem.running_cost, *problem.rates], symbols)
        constrained = sp.Tuple(*tied, *problem.path_inequalities)
        self.linear = [
            (straight and not tied.has(u)) or (not constrained.has(u) and _are_affine(terms, k))
            for k, u in enumerate(problem.controls, n)
        ]
        self.slacks, self.end_slacks = (Slacks(group, symbols) for group in kinks)
        slacks, self.equalities = self.slacks.symbols, len(problem.path_equalities)
        cost, *path = _smoothed(
            self.slacks, problem.running_cost, problem.path_equalities, problem.path_inequalities
        )

        linear = dict(zip(problem.controls, self.linear, strict=True)) | dict.fromkeys(
            slacks, False
        )
        places, width = [], n
        for is_line in linear.values():
            if is_line:
                places += [np.full(DEGREE, width), np.full(DEGREE, width + 1)]
            else:
                places.append(width + np.arange(DEGREE))
            width += 2 if is_line else DEGREE
        self.width = width + DEGREE * n
        places = [*(width + k + n * np.arange(DEGREE) for k in range(n)), *places]
        self.timed = free_time or leaping
        self.places = np.array(places + [np.full(DEGREE, self.width)] * self.timed)
        """(variables, nodes): where in the window each lies. If `timed`, T comes just after."""

        count, known = len(self.places), 1 + len(problem.parameters) + 2 * len(moving)
        a, b, c, d, fraction, weight, *data = inputs(6 + known, count)
        unknowns, values = iter(inputs(count)), {}
        for symbol in (*problem.states, *linear):
            values[symbol] = next(unknowns)
            if linear.get(symbol):
                values[symbol] = (1 - fraction) * values[symbol] + fraction * next(unknowns)
        step, time = c, data[0]
        if self.timed:
            end = next(unknowns)
            step, time = c + d * end, a + b * end
        values |= _at_time(problem, moving, time, data)
        along = from_sympy_at([cost, *problem.rates, *path], values)
        along[: 1 + n] = [step * weight * x for x in along[: 1 + n]]
        self.node = Differentiated(along, count, 6 + known)

        final = _smoothed(
            self.end_slacks,
            problem.terminal_cost,
            problem.final_equalities,
            problem.final_inequalities,
        )
        variables = (*problem.states, *self.end_slacks.symbols)
        values = dict(zip(variables, inputs(len(variables)), strict=True))
        after = inputs(free_time + known, len(variables))  # T if it is free, and then the data
        values |= _at_time(problem, moving, after[0], after[free_time:])
        self.end = Differentiated(
            from_sympy_at(final, values), len(variables) + free_time, known, lanes=1
        )


def _at_time(
    problem: ControlProblem, moving: Sequence[sp.Symbol], time: Node, data: Sequence[Node]
) -> dict[sp.Symbol, Node]:
    """The time and the parameters, with each moving signal expanded about the time of reading.

    The data are that time, the parameters, and two derivatives of each moving signal.
    """
    values = dict(zip(problem.parameters, data[1:], strict=False))
    slopes, delay = data[1 + len(values) :], time - data[0]
    for z, first, second in zip(moving, slopes[::2], slopes[1::2], strict=True):
        values[z] += delay * (first + 0.5 * delay * second)
    return values | {problem.time: time}


def _smoothed(
    slacks: Slacks, cost: sp.Expr, equalities: Sequence[sp.Expr], inequalities: Sequence[sp.Expr]
) -> list[sp.Expr]:
    cost, *inequalities = (x.xreplace(slacks.stand_ins) for x in (cost, *inequalities))
    return [cost, *equalities, *inequalities, *slacks.floors]


def _are_affine(terms: Sequence[Node], variable: int) -> bool:
    return all(x.value == 0 for x in derivative(derivative(terms, variable), variable))
