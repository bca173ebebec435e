"""Hamilton's equations of a problem, their linearisation and their end conditions, compiled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import sympy as sp

from optcontrol.backends.llvm.function import NativeFunction
from optcontrol.backends.llvm.host import register_width
from optcontrol.control.instance import Instance
from optcontrol.control.problem import ControlProblem, as_written
from optcontrol.integrate.solve import solve
from optcontrol.systems.calculus import gradient
from optcontrol.systems.equations import regular
from optcontrol.systems.ode import ODE

_MOST_STEPS = 500  # on one arc, besides a few for each breakpoint


class Extremals:
    """With z = (y, p): the systems for (z, cost) and (z, δz), and the minimising control."""

    def __init__(self, problem: ControlProblem) -> None:
        pontryagin, time = problem.pontryagin(), problem.time
        z, laws = (*problem.states, *pontryagin.costates), list(pontryagin.minimizer.values())
        rates = (*problem.rates, *pontryagin.costate_rates)
        tangent = [sp.Dummy() for _ in z]

        def along(expressions: Sequence[sp.Expr], variables: Any, changes: Any) -> list[sp.Expr]:
            sums = [sp.S.Zero] * len(expressions)
            for (i, j), slope in problem.system.equations.partials(expressions, variables).items():
                sums[i] += regular(slope) * changes[j]
            return sums

        def system(states: Sequence[sp.Expr], rates: Sequence[sp.Expr]) -> ODE:
            pairs = zip(states, map(pontryagin.minimized, rates), strict=True)
            return ODE({as_written(x): as_written(rate) for x, rate in pairs}, time)

        linearized = along(rates, (*z, *problem.controls), tangent + along(laws, z, tangent))
        self.flow = system((*z, sp.Dummy()), (*rates, problem.running_cost))
        self.tangent = system((*z, *tangent), (*rates, *linearized))
        data = (time, *problem.parameters)
        self.rates = NativeFunction(self.tangent.equations.rates, (*z, *tangent, *data))
        """Of `tangent`."""
        self.controls = NativeFunction([*laws, *pontryagin.convexity], (*z, *data))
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
        self._function = NativeFunction(
            [*map(regular, first + second)],
            (*states, *pontryagin.costates, *multipliers, time, *problem.parameters),
            lanes=1,
        )
        self._split, self._widths = len(first), (1 + len(unknowns), len(curvature))

    def __call__(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows (condition, its gradient); and the end's Hessian above its constraints' normals."""
        results, (first, second) = self._function(columns), self._widths
        return results[: self._split].reshape(-1, first), results[self._split :].reshape(-1, second)


def advance(
    instance: Instance, system: ODE, span: Any, start: np.ndarray, method: Any, **tolerances: Any
) -> np.ndarray:
    """The ends of many arcs, in one call; NaN for those that fail."""
    knots = sum(len(signal.times) for signal in instance.signals.values())
    run = solve(
        system,
        span,
        start,
        method=method,
        params=instance.params_for(system),
        t_eval=(),
        max_steps=_MOST_STEPS * (1 if method == "tsit5" else 40) + 4 * knots,
        on_failure="status",
        threads=1,
        lanes=register_width(),
        **tolerances,
    )
    ends = run.y_final
    ends[run.status < 0] = np.nan
    return ends


@dataclass(frozen=True, eq=False)
class Arcs:
    """A path that follows Hamilton's equations from the node at the start of each arc."""

    instance: Instance
    edges: np.ndarray
    nodes: np.ndarray
    """(edges, 2n): y and p."""
    multipliers: np.ndarray
    sizes: np.ndarray
    """Of y and p."""
    rtol: float
    method: str

    def follow(self, arcs: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Columns (y, p, the cost since the arc began)."""
        n, start = len(self.sizes) // 2, np.zeros((len(arcs), len(self.sizes) + 1))
        start[:, :-1] = self.nodes[arcs]
        atol = self.rtol * np.append(self.sizes, (self.sizes[:n] * self.sizes[n:]).max())
        flow, span = self.instance.derived(Extremals).flow, (self.edges[arcs], times)
        return advance(self.instance, flow, span, start, self.method, rtol=self.rtol, atol=atol).T

    def with_controls(self, times: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows (y, u, p), and those that must be positive."""
        instance, n = self.instance, len(z) // 2
        laws, m = (
            instance.derived(Extremals).controls(instance.columns(times, z)),
            len(instance.lower) - n,
        )
        return np.concatenate([z[:n], laws[:m], z[n:]]), laws[m:]

    def canonical(self, times: np.ndarray) -> np.ndarray:
        """Rows (y, p)."""
        arcs = np.searchsorted(self.edges[1:], times, side="right")
        if (self.edges[arcs] == times).all():
            return self.nodes[arcs].T
        return self.follow(arcs, times)[:-1]

    def __call__(self, times: np.ndarray) -> np.ndarray:
        return self.with_controls(times, self.canonical(times))[0]
