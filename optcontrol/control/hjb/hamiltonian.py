"""H(y, p, t) for a grid, with bounds on the speeds |∂H/∂p| at which information travels."""

from __future__ import annotations

from collections.abc import Sequence

import sympy as sp

from optcontrol.control.closed_forms import ball_radius
from optcontrol.control.problem import ControlProblem
from optcontrol.graph.from_sympy import to_program
from optcontrol.systems.calculus import gradient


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
    """The programs that a sweep of the grid runs.

    Since ∂H/∂p = f(y, u*) and f is affine in the controls, a range for the minimiser u* gives one
    for each speed. That range is the set of controls itself unless their cost is quadratic. Then
    it depends on a box that holds p, given by its centre and its half-widths.
    """

    def __init__(self, problem: ControlProblem) -> None:
        self._problem, pontryagin = problem, problem.pontryagin()
        self._costates = pontryagin.costates
        self._centre, self._width = ([sp.Dummy() for _ in problem.states] for _ in range(2))
        laws, compass = dict(pontryagin.minimizer), {}
        self._balls: list[tuple[list[sp.Symbol], sp.Expr]] = []
        for constraint in problem.path_inequalities:
            group = [u for u in problem.controls if constraint.has(u)]
            self._balls.append((group, ball_radius(constraint, group)))
        for u in (u for u, kind in pontryagin.kinds.items() if kind == "angle"):
            # A heading is a point on the unit circle, which spares the stencil any trigonometry.
            group = [sp.Dummy(), sp.Dummy()]
            compass[sp.cos(u)], compass[sp.sin(u)] = group
            self._balls.append((group, sp.S.One))
            del laws[u]
        self._control_hamiltonian = pontryagin.control_hamiltonian.xreplace(compass)
        self._rates = [rate.xreplace(compass) for rate in problem.rates]
        self._controls = [*laws, *compass.values()]
        self._at_rest = dict.fromkeys(self._controls, sp.S.Zero)
        for group, _ in self._balls[len(problem.path_inequalities) :]:
            slopes = gradient(self._control_hamiltonian, group)
            norm = _norm(slopes)
            for u, slope in zip(group, slopes, strict=True):
                laws[u] = sp.Piecewise((-slope / norm, sp.Gt(norm, 0, evaluate=False)), (0, True))
        self._ranges = self._quadratic_ranges()
        self.convexity = pontryagin.convexity
        known = (problem.time, *problem.states, *problem.parameters)
        hamiltonian, speeds = (
            self._control_hamiltonian.xreplace(laws),
            map(self._speed, self._rates),
        )
        self.program = to_program(
            [hamiltonian, *speeds], (*known, *self._costates, *self._centre, *self._width)
        )
        """H and each speed, from t, y, the parameters, p and the box."""
        self.terminal = to_program([problem.terminal_cost], known)
        self.positive = to_program([*self.convexity, *(r for _, r in self._balls)], known)
        """The weights and radii that the closed form takes to be positive."""
        terms = (*problem.rates, problem.running_cost, *(r for _, r in self._balls))
        self.terms = to_program(terms, (*known, *problem.controls))
        self.symbols = set().union(*(term.free_symbols for term in terms))

    def _quadratic_ranges(self) -> dict[sp.Symbol, tuple[sp.Expr, sp.Expr]]:
        """The least and the greatest stationary point over the box, in which it is linear."""
        for rate in self._rates:
            if any(gain.has(*self._controls) for gain in gradient(rate, self._controls)):
                raise ValueError(
                    f"solve_hjb cannot represent this problem: the rate {rate} is not affine in "
                    "the controls."
                )
        group = [u for u, kind in self._problem.pontryagin().kinds.items() if kind == "quadratic"]
        if not group:
            return {}
        slopes = gradient(self._control_hamiltonian, group)
        curvature = sp.Matrix([gradient(slope, group) for slope in slopes])
        stationary = curvature.LUsolve(-sp.Matrix(slopes).xreplace(self._at_rest))
        ranges = {}
        for u, law in zip(group, stationary, strict=True):
            middle = law.xreplace(dict(zip(self._costates, self._centre, strict=True)))
            reach = _reach(gradient(law, self._costates), self._width)
            ranges[u] = middle - reach, middle + reach
        return ranges

    def _speed(self, rate: sp.Expr) -> sp.Expr:
        gains = dict(zip(self._controls, gradient(rate, self._controls), strict=True))
        middle, reach = rate.xreplace(self._at_rest), sp.S.Zero
        for group, radius in self._balls:
            own = [gains.pop(u) for u in group]
            bound = radius * _norm(own)
            if group[0] in self._ranges:
                sizes = [_max(-self._ranges[u][0], self._ranges[u][1]) for u in group]
                bound = _min(bound, _reach(own, sizes))
            reach += bound
        for u, gain in gains.items():
            lower, upper = self._problem.bounds[u]
            if u in self._ranges:
                lower, upper = (_min(upper, _max(lower, end)) for end in self._ranges[u])
            middle += gain * (lower + upper) / 2
            reach += _reach([gain], [(upper - lower) / 2])
        return _abs(middle) + reach


def _abs(x: sp.Expr) -> sp.Expr:
    return sp.Abs(x, evaluate=bool(x.is_number))


def _max(a: sp.Expr, b: sp.Expr) -> sp.Expr:
    return b if a == -sp.oo else sp.Max(a, b, evaluate=False)


def _min(a: sp.Expr, b: sp.Expr) -> sp.Expr:
    return b if a == sp.oo else sp.Min(a, b, evaluate=False)


def _norm(components: Sequence[sp.Expr]) -> sp.Expr:
    return sp.sqrt(sp.Add(*(x**2 for x in components)))


def _reach(gains: Sequence[sp.Expr], sizes: Sequence[sp.Expr]) -> sp.Expr:
    return sp.Add(*(_abs(gain) * size for gain, size in zip(gains, sizes, strict=True)))
