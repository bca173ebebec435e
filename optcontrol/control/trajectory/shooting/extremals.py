"""Hamilton's equations of a problem, their linearisation and their end conditions, compiled."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import sympy as sp

from optcontrol.control.native import native
from optcontrol.control.problem import ControlProblem
from optcontrol.control.statement import as_written
from optcontrol.systems.calculus import gradient, partials, regular
from optcontrol.systems.ode import ODE


class Extremals:
    """With z = (y, p): the systems for (z, cost) and (z, δz), and the minimising control.

    An error estimate can overlook the kink where a control saturates, but not a jump. So each
    system ends with a state whose rate jumps there, and whose tolerance keeps that step short.
    """

    def __init__(self, problem: ControlProblem) -> None:
        pontryagin, time = problem.pontryagin(), problem.time
        z, laws = (*problem.states, *pontryagin.costates), list(pontryagin.minimizer.values())
        rates = (*problem.rates, *pontryagin.costate_rates)
        tangent = [sp.Dummy() for _ in z]

        def along(
            expressions: Sequence[sp.Expr], variables: Sequence[sp.Expr], changes: Sequence[sp.Expr]
        ) -> list[sp.Expr]:
            sums = [sp.S.Zero] * len(expressions)
            for (i, j), slope in partials(expressions, variables).items():
                sums[i] += regular(slope) * changes[j]
            return sums

        def system(states: Sequence[sp.Expr], rates: Sequence[sp.Expr]) -> ODE:
            pairs = zip(states, map(pontryagin.minimized, rates), strict=True)
            return ODE({as_written(x): as_written(rate) for x, rate in pairs}, time)

        linearized = along(rates, (*z, *problem.controls), tangent + along(laws, z, tangent))
        kinks = sorted(sp.Tuple(*laws).atoms(sp.Max, sp.Min), key=sp.default_sort_key)
        sentinel = sp.Add(*(sp.Piecewise((1, x.args[0] > x.args[1]), (0, True)) for x in kinks))
        self.flow = system((*z, sp.Dummy(), sp.Dummy()), (*rates, problem.running_cost, sentinel))
        self.tangent = system((*z, *tangent, sp.Dummy()), (*rates, *linearized, sentinel))
        data = (time, *problem.parameters)
        self.rates = native(self.tangent.equations.rates[:-1], (*z, *tangent, *data))
        """Of `tangent`."""
        self.controls = native([*laws, *pontryagin.convexity], (*z, *data))
        """Followed by what must be positive for them to be a minimum."""


class EndConditions:
    """What vanishes at the final time, in the unknowns (y, p, T if it is free, ν).

    A final inequality ψ ≤ 0 with multiplier ν is the one equation max(ψ, −ν) = 0.
    """

    def __init__(self, problem: ControlProblem, free_time: bool) -> None:
        pontryagin, time, states = problem.pontryagin(), problem.time, problem.states
        cost, multipliers = pontryagin.endpoint_cost, pontryagin.multipliers
        *slopes, by_time = gradient(cost, (*states, time))
        count, ends = len(problem.final_equalities), [time] * free_time
        pairs = zip(problem.final_inequalities, multipliers[count:], strict=True)
        conditions = [
            *pontryagin.transversality[: len(states)],
            *[pontryagin.hamiltonian + by_time] * free_time,
            *problem.final_equalities,
            *(sp.Piecewise((psi, psi + nu > 0), (-nu, True)) for psi, nu in pairs),
        ]
        unknowns = (*states, *pontryagin.costates, *ends, *multipliers)

        def rate(expression: sp.Expr) -> sp.Expr:
            return sp.Matrix(gradient(expression, (*states, time))).dot([*problem.rates, 1])

        def by_end(expression: sp.Expr) -> list[sp.Expr]:
            """Derivatives by the state at the present final time, and by going on beyond it."""
            return gradient(expression, states) + ([rate(expression)] if free_time else [])

        # The second variation at the end (Bryson and Ho, Applied Optimal Control, section 6.6).
        curvature = [gradient(slope, states) for slope in slopes]
        if free_time:
            border = by_end(rate(cost) + problem.running_cost)
            curvature = [[*row, x] for row, x in zip(curvature, border, strict=False)] + [border]
        normals = map(by_end, (*problem.final_equalities, *problem.final_inequalities))
        second = [pontryagin.minimized(x) for row in (*curvature, *normals) for x in row]
        first = [x for c in conditions for x in (c, *gradient(c, unknowns))]
        self._function = native(
            [*map(regular, first + second)],
            (*states, *pontryagin.costates, *multipliers, time, *problem.parameters),
            lanes=1,
        )
        self._split, self._widths = len(first), (1 + len(unknowns), len(curvature))

    def __call__(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows (condition, its gradient); and the end's Hessian above its constraints' normals."""
        results, (first, second) = self._function(columns), self._widths
        return results[: self._split].reshape(-1, first), results[self._split :].reshape(-1, second)
