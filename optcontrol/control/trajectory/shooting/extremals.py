"""Hamilton's equations of a problem, their linearisation and their end conditions, compiled."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import sympy as sp

from optcontrol.backends.llvm.function import NativeFunction
from optcontrol.control.problem import ControlProblem
from optcontrol.graph.derivatives import directional, gradients
from optcontrol.graph.from_sympy import from_sympy, from_sympy_at, to_program
from optcontrol.graph.nodes import ONE, Node, inputs, where
from optcontrol.graph.program import Program
from optcontrol.graph.traversal import substituted
from optcontrol.systems.ode import ODE, as_written


class Extremals:
    """With z = (y, p): the systems for z and for (z, cost), and the minimising control.

    An error estimate can overlook the kink where a control saturates, but not a jump. So each
    system ends with a state whose rate jumps there, and whose tolerance keeps that step short.
    """

    def __init__(self, problem: ControlProblem) -> None:
        pontryagin, time = problem.pontryagin(), problem.time
        z, laws = (*problem.states, *pontryagin.costates), list(pontryagin.minimizer.values())
        rates = [pontryagin.minimized(x) for x in (*problem.rates, *pontryagin.costate_rates)]

        def system(states: Sequence[sp.Expr], rates: Sequence[sp.Expr]) -> ODE:
            pairs = zip((*states, sp.Dummy()), (*rates, sentinel), strict=True)
            return ODE({as_written(x): as_written(rate) for x, rate in pairs}, time)

        kinks = sorted(sp.Tuple(*laws).atoms(sp.Max, sp.Min), key=sp.default_sort_key)
        sentinel = sp.Add(*(sp.Piecewise((1, x.args[0] > x.args[1]), (0, True)) for x in kinks))
        self.canonical = system(z, rates)
        self.flow = system((*z, sp.Dummy()), (*rates, pontryagin.minimized(problem.running_cost)))
        size, data = len(z), (time, *problem.parameters)
        nodes = [*inputs(size), *inputs(len(data), 2 * size)]
        field = from_sympy_at(rates, dict(zip((*z, *data), nodes, strict=True)))
        field += directional(field, dict(enumerate(inputs(size, size))))
        self.rates = NativeFunction(Program(field), 2 * size + len(data))
        """Of z and of a change δz, from those, the time and the parameters."""
        program = to_program([*laws, *pontryagin.convexity], (*z, *data))
        self.controls = NativeFunction(program, size + len(data))
        """Followed by what must be positive for them to be a minimum."""


class EndConditions:
    """What vanishes at the final time, in the unknowns (y, p, T if it is free, ν).

    A final inequality ψ ≤ 0 with multiplier ν is the one equation max(ψ, −ν) = 0.
    """

    def __init__(self, problem: ControlProblem, free_time: bool) -> None:
        pontryagin, n = problem.pontryagin(), len(problem.states)
        known = (*problem.states, *pontryagin.costates, *pontryagin.multipliers)
        symbols = (*known, problem.time, *problem.parameters, *problem.controls)
        nodes, time, count = inputs(len(symbols)), len(known), len(symbols) - len(problem.controls)
        terms = (pontryagin.endpoint_cost, problem.running_cost, pontryagin.control_hamiltonian)
        cost, running, hamiltonian, *rates = from_sympy([*terms, *problem.rates], symbols)
        ends = from_sympy([*problem.final_equalities, *problem.final_inequalities], symbols)
        laws = dict(
            zip(nodes[count:], from_sympy(pontryagin.minimizer.values(), symbols), strict=True)
        )

        *slopes, by_time = gradients([cost], [*range(n), time])[0]
        equalities = len(problem.final_equalities)
        pairs = [*zip(ends, nodes[2 * n : time], strict=True)][equalities:]
        conditions = [
            *(p - slope for p, slope in zip(nodes[n : 2 * n], slopes, strict=True)),
            *substituted([hamiltonian + by_time] * free_time, laws),
            *ends[:equalities],
            *(where(psi + nu > 0, psi, -nu) for psi, nu in pairs),
        ]
        unknowns = [*range(2 * n), *[time] * free_time, *range(2 * n, time)]
        rows = zip(conditions, gradients(conditions, unknowns), strict=True)
        first = [x for condition, row in rows for x in (condition, *row)]

        def rate(x: Node) -> Node:
            return directional([x], dict(enumerate(rates)) | {time: ONE})[0]

        def by_end(x: Node) -> list[Node]:
            """Derivatives by the state at the present final time, and by going on beyond it."""
            return gradients([x], range(n))[0] + ([rate(x)] if free_time else [])

        # The second variation at the end (Bryson and Ho, Applied Optimal Control, section 6.6).
        curvature = gradients(slopes, range(n))
        if free_time:
            border = by_end(rate(cost) + running)
            curvature = [[*row, x] for row, x in zip(curvature, border, strict=False)] + [border]
        second = substituted([x for row in (*curvature, *map(by_end, ends)) for x in row], laws)
        entries = first + second  # most are constants, which are not worth compiling
        self._constants = np.array([x.value or 0.0 for x in entries])
        self._varying = np.flatnonzero([x.value is None for x in entries])
        self._function = NativeFunction(
            Program([entries[k] for k in self._varying]), count, lanes=1
        )
        self._split, self._widths = len(first), (1 + len(unknowns), len(curvature))

    def __call__(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows (condition, its gradient); and the end's Hessian above its constraints' normals."""
        results, (first, second) = self._constants.copy(), self._widths
        results[self._varying] = self._function(columns)
        return results[: self._split].reshape(-1, first), results[self._split :].reshape(-1, second)
