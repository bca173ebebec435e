"""The terms of the nonlinear program, with exact sparse derivatives, compiled for all meshes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import sympy as sp

from optcontrol.control.native import native
from optcontrol.control.problem import ControlProblem
from optcontrol.control.trajectory.collocation.kinks import Kinks, Slacks
from optcontrol.control.trajectory.collocation.polynomials import DEGREE
from optcontrol.systems.calculus import gradient, partials, regular


class Differentiated:
    """Expressions with their Jacobian, and the lower Hessian of their weighted sum.

    Both functions take the rows (variables, data, one multiplier for each expression).
    """

    def __init__(
        self,
        problem: ControlProblem,
        expressions: Sequence[sp.Expr],
        variables: Sequence[sp.Symbol],
        data: Sequence[sp.Symbol],
        lanes: int | None = None,
    ) -> None:
        self.count, self.variables = len(expressions), len(variables)
        multipliers = [sp.Dummy() for _ in expressions]
        jacobian = partials(expressions, variables)
        slopes = [sp.S.Zero] * len(variables)
        for (i, j), slope in jacobian.items():
            slopes[j] += multipliers[i] * slope
        hessian = {
            (i, j): curvature
            for i, slope in enumerate(slopes)
            for (_, j), curvature in partials([slope], variables[: i + 1]).items()
        }
        self.jacobian, self.hessian = (
            np.array(list(entries), int).reshape(-1, 2).T for entries in (jacobian, hessian)
        )
        """The rows and the columns of the entries."""
        inputs = (*variables, *data, *multipliers)
        self.first = native([*expressions, *map(regular, jacobian.values())], inputs, lanes)
        self.second = native([*map(regular, hessian.values())], inputs, lanes)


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
        time, n = problem.time, len(problem.states)
        end, a, b, c, d, fraction, weight, now = (sp.Dummy() for _ in range(8))
        tied = sp.Tuple(*problem.path_equalities)
        self.linear = [
            (straight and not tied.has(u)) or _enters_linearly(problem, u) for u in problem.controls
        ]
        inputs = (*problem.states, *problem.controls, time, *problem.parameters)
        self.slacks, self.end_slacks = (Slacks(group, inputs) for group in kinks)
        slacks, self.equalities = self.slacks.symbols, len(problem.path_equalities)
        cost, *path = _smoothed(
            self.slacks, problem.running_cost, problem.path_equalities, problem.path_inequalities
        )

        variables, places, width, lines = [], [], n, {}
        for u, linear in zip(
            (*problem.controls, *slacks), self.linear + [False] * len(slacks), strict=True
        ):
            if linear:
                left, right = sp.Dummy(), sp.Dummy()
                lines[u] = (1 - fraction) * left + fraction * right
                variables += [left, right]
                places += [np.full(DEGREE, width), np.full(DEGREE, width + 1)]
            else:
                variables.append(u)
                places.append(width + np.arange(DEGREE))
            width += 2 if linear else DEGREE
        self.width = width + DEGREE * n
        places = [*(width + k + n * np.arange(DEGREE) for k in range(n)), *places]
        self.timed = free_time or leaping
        self.places = np.array(places + [np.full(DEGREE, self.width)] * self.timed)
        """(variables, nodes): where in the window each lies. If `timed`, T comes just after."""

        taylor = {z: (sp.Dummy(), sp.Dummy()) for z in moving}
        expanded = {
            z: z + z1 * (time - now) + z2 * (time - now) ** 2 / 2 for z, (z1, z2) in taylor.items()
        }
        data = (now, *problem.parameters, *(x for pair in taylor.values() for x in pair))
        step, free_times = (c + d * end, a + b * end) if self.timed else (c, now)
        along = [step * weight * x for x in (cost, *problem.rates)] + path
        self.node = Differentiated(
            problem,
            [x.xreplace(expanded).xreplace(lines | {time: free_times}) for x in along],
            [*problem.states, *variables, *[end] * self.timed],
            (a, b, c, d, fraction, weight, *data),
        )
        final = _smoothed(
            self.end_slacks,
            problem.terminal_cost,
            problem.final_equalities,
            problem.final_inequalities,
        )
        self.end = Differentiated(
            problem,
            [x.xreplace(expanded).xreplace({time: end if free_time else now}) for x in final],
            [*problem.states, *self.end_slacks.symbols, *[end] * free_time],
            data,
            lanes=1,
        )


def _smoothed(
    slacks: Slacks, cost: sp.Expr, equalities: Sequence[sp.Expr], inequalities: Sequence[sp.Expr]
) -> list[sp.Expr]:
    cost, *inequalities = (x.xreplace(slacks.stand_ins) for x in (cost, *inequalities))
    return [cost, *equalities, *inequalities, *slacks.floors]


def _enters_linearly(problem: ControlProblem, u: sp.Symbol) -> bool:
    if any(c.has(u) for c in (*problem.path_equalities, *problem.path_inequalities)):
        return False
    slopes = (gradient(x, [u])[0] for x in (problem.running_cost, *problem.rates))
    return all(gradient(slope, [u])[0] == 0 for slope in slopes)
