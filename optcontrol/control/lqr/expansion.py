"""A control problem's Taylor expansion: linear dynamics and a quadratic cost."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import TypeAlias, cast

import numpy as np
import sympy as sp

from optcontrol._core.arrays import by_label
from optcontrol._core.options import checks_options
from optcontrol._core.types import ArrayLike, Key
from optcontrol.backends.llvm.threaded import ThreadedFunction
from optcontrol.control.lqr.control_jumps import first_control_jump
from optcontrol.control.lqr.impulses import Passage
from optcontrol.control.lqr.linear_quadratic import (
    Coefficients,
    Impulse,
    LinearQuadratic,
    Varying,
    checked_array,
    shift_by,
)
from optcontrol.control.lqr.surfaces import Surfaces, nudges, steps, with_unsplit_powers
from optcontrol.control.problem import ControlProblem
from optcontrol.control.statement import values_at
from optcontrol.control.terms.breakpoints import jump_times, stops_within
from optcontrol.control.terms.tables import outside_tables
from optcontrol.graph.derivatives import gradients
from optcontrol.graph.from_sympy import from_sympy
from optcontrol.graph.nodes import Node, stretch
from optcontrol.graph.traversal import inputs_read
from optcontrol.integrate.posing.inputs import breakpoints_within
from optcontrol.systems.calculus import gradient
from optcontrol.systems.signals import Params, Signal

_MOMENT = 1e-3  # of the span: a path that is off a kink again by then only crosses it

Point: TypeAlias = "Varying | Mapping[Key, float] | None"
"""A constant point or a path: in order, or by symbol with 0 for those left out."""


@checks_options
def linearize(
    problem: ControlProblem,
    state: Point = None,
    control: Point = None,
    *,
    costate: Point = None,
    params: Params | None = None,
) -> LinearQuadratic:
    """Expand the dynamics to first order and the costs to second, about a point or a path.

    The result is in the problem's own variables, not their deviations, and is exact for a problem
    that is already linear and quadratic. Bounds and inequalities must be slack, and are dropped.

    The path may cross kinks of the running cost and the rates. Where the gradient of ℋ jumps by κ∇s
    on the surface s = 0, the value's Hessian is greater by κ∇s∇sᵀ/|ṡ| before the crossing than
    after. The result's `impulses` lists these, and `lqr` includes them.

    Where the expansion differs from side to side, it is refused with a `ValueError` when it is read
    or solved. That is where the path rests on a kink, grazes it, changes speed abruptly on it or
    ends on it; meets a jump with the state, a corner such as that of `sp.Max(x, v, 0)`, or a kink
    that involves a control; or has a control that jumps between two minima of ℋ. A path counts as
    on a surface within a millionth of its variables' ranges.

    Args:
        state, control: Each a dict, a vector or a function of the time. The default is zero.
        costate: With an optimal path's, the dynamics' curvature p · f″ joins the cost, which gives
            the neighbouring optimal feedback (Bryson and Ho, "Applied Optimal Control", chapter 6).
        params: A number or a `Signal` for each parameter.

    >>> x, u = sp.symbols("x u")
    >>> problem = oc.ControlProblem({x: sp.sin(x) + u}, [u], x**2 + u**2, t_span=(0, np.inf))
    >>> oc.lqr(oc.linearize(problem)).gain().round(4)  # 1 + √2
    array([[2.4142]])
    """
    if not isinstance(problem, ControlProblem):
        raise TypeError(f"linearize takes an oc.ControlProblem, not {type(problem).__name__}.")
    problem.check_is_markovian("Riccati's equation")
    if problem.free_time or problem.final_equalities or problem.path_equalities:
        raise ValueError(
            "Riccati's equation needs a fixed final time and no equality constraints. Write a "
            "final condition as a penalty in terminal_cost."
        )
    expansion, values = problem.derived(_Expansion), problem.values(params)
    n, m = len(problem.states), len(problem.controls)
    about = [
        _path(problem, given, symbols, kind)
        for given, symbols, kind in (
            (state, problem.states, "state"),
            (control, problem.controls, "control"),
            (costate, problem.states, "costate"),
        )
    ]

    def point(t: float) -> np.ndarray:
        return np.concatenate([[t], *(path(t) for path in about), values_at(values, t)])

    def rests_on_kink(function: ThreadedFunction, inputs: np.ndarray) -> bool:
        final = function is expansion.terminal
        surfaces = expansion.final_surfaces if final else expansion.surfaces
        if not (surfaces and _jumps(function, inputs, n + m)):
            return False
        if final or not varies:
            return True
        t, (start, end) = inputs[0], problem.t_span
        assert isinstance(end, float)
        moment = np.copysign(_MOMENT * (end - start), (start + end) / 2 - t)
        return _jumps(function, point(t + moment), n + m)

    def expand(function: ThreadedFunction, t: float) -> tuple[np.ndarray, np.ndarray]:
        inputs = point(t)
        final = function is expansion.terminal
        if cause := outside_tables(problem, values, t, [*inputs[1 : 1 + n + m]], final):
            raise ValueError(f"At t = {t:g} {cause}")
        limits = expansion.final_limits if final else expansion.limits
        if limits.outputs and not (limits(inputs) < 0).all():
            raise _not_slack(t)
        entries = function(inputs)
        if not np.isfinite(entries).all():
            raise ValueError(f"At t = {t:g} the problem has no finite derivatives at the point.")
        if rests_on_kink(function, inputs):
            raise ValueError(
                f"At t = {t:g} the point is on a kink of a cost or a rate, so the expansion "
                "differs from side to side. Round the kink off, or use oc.solve_hjb."
            )
        return entries, shift_by(inputs[1 : 1 + n], inputs[1 + n : 1 + n + m])

    def at(t: float) -> Coefficients:
        entries, shift = expand(expansion.running, t)
        rows = entries.reshape(-1, n + 1 + m)
        dynamics, cost = rows[:n], rows[n:]
        return Coefficients(dynamics @ shift, shift.T @ cost @ shift, abs(shift[:, n]).max())

    def terminal(t: float) -> np.ndarray:
        entries, shift = expand(expansion.terminal, t)
        shift = shift[: n + 1, : n + 1]
        return shift.T @ entries.reshape(n + 1, n + 1) @ shift

    signals = [x for x in (*values.values(), state, control, costate) if isinstance(x, Signal)]
    varies = signals or expansion.timed or any(map(callable, (state, control, costate)))

    def breakpoints(start: float, end: float) -> np.ndarray:
        return stops_within(problem, values, start, end, signals)

    def impulses(start: float, end: float) -> list[Impulse]:
        if not varies:
            return []
        path = cache(lambda t: np.array([t, *about[0](t), *about[1](t), *values_at(values, t)]))
        among = partial(Passage, point=path, knots=breakpoints(start, end))
        if expansion.walls and (t := among(expansion.walls).first_contact()) is not None:
            raise _not_slack(t)
        if expansion.final_walls and among(expansion.final_walls).ends_in_contact():
            raise _not_slack(end)
        if expansion.final_surfaces:
            among(expansion.final_surfaces).check_end()
        inputs = [x for x in values.values() if isinstance(x, Signal)]
        timed = breakpoints_within(start, end, inputs, jump_times(problem, values, start, end))
        if expansion.may_have_wells and callable(control) and costate is not None:
            t = first_control_jump(
                expansion.with_weights, point, expansion.surfaces.controls, timed
            )
            if t is not None:
                raise ValueError(
                    f"At t = {t:.6g} the control jumps, or passes a maximum of the Hamiltonian. "
                    "Riccati's equation needs it to stay at one minimum, with R positive definite."
                )
        return among(expansion.surfaces).impulses(about[2], timed) if expansion.surfaces else []

    recipe = partial(linearize, costate=costate, params=values), (problem, state, control)
    return LinearQuadratic(at, terminal, breakpoints, not varies, recipe, problem, impulses)


def is_linear_quadratic(problem: ControlProblem) -> bool:
    """Whether `linearize` leaves nothing out."""
    variables = (*problem.states, *problem.controls)

    def within(expression: sp.Expr, degree: int) -> bool:
        if not degree:
            return not sp.expand(expression).has(*variables)
        slopes = gradient(expression, variables)
        smooth = not expression.has(*variables) or expression.is_polynomial(*variables)
        return bool(smooth) and all(within(slope, degree - 1) for slope in slopes)

    return (
        all(pair == (-sp.oo, sp.oo) for pair in problem.bounds.values())
        and not (problem.path_inequalities or problem.final_inequalities)
        and all(within(rate, 1) for rate in problem.rates)
        and all(within(cost, 2) for cost in (problem.running_cost, problem.terminal_cost))
    )


def _not_slack(t: float) -> ValueError:
    return ValueError(f"At t = {t:g} the point is on or past a bound or a constraint.")


def _jumps(function: ThreadedFunction, inputs: np.ndarray, count: int) -> bool:
    """Whether an output jumps with the `count` variables, which come after the time."""
    sizes = np.maximum(abs(inputs[1 : 1 + count]), 1e-3) / 200
    outputs = function(nudges(inputs, sizes)).transpose(1, 2, 0)
    return bool((steps(outputs) > 1e-9 * abs(outputs).max()).any())


def _path(
    problem: ControlProblem, given: Point, symbols: tuple[sp.Symbol, ...], kind: str
) -> Callable[[float], np.ndarray]:
    def ordered(point: object) -> ArrayLike | None:
        if not isinstance(point := by_label(point), Mapping):
            return cast("ArrayLike | None", point)
        named = problem.keys(symbols, kind).spread(point)
        return [named.get(x, 0.0) for x in symbols]

    if callable(given):
        return lambda t: checked_array(kind, ordered(given(t)), (len(symbols),))
    fixed = checked_array(kind, ordered(given), (len(symbols),))
    return lambda t: fixed


class _Expansion:
    """The coefficients in the deviations (δy, 1, δu), as functions of (t, y, u, p, parameters)."""

    def __init__(self, problem: ControlProblem) -> None:
        y, u, costates = problem.states, problem.controls, [sp.Dummy() for _ in problem.states]
        inputs = (problem.time, *y, *u, *costates, *problem.parameters)
        rates, cost, final = problem.rates, problem.running_cost, problem.terminal_cost
        self.timed = any(term.has(problem.time) for term in (*rates, cost))
        self.surfaces = Surfaces(problem, [*rates, cost])
        self.final_surfaces = Surfaces(problem, [final])
        n, self._m, self._size = len(y), len(u), len(y) + 1 + len(u)
        variables = range(1, self._size)
        *field, running, terminal = with_unsplit_powers([*rates, cost, final], inputs)
        pairs = zip(field, gradients(field, variables, limits=False), strict=True)
        rows = [x for f, slopes in pairs for x in (*slopes[:n], f, *slopes[n:])]
        work = (stretch("input", k) * f for k, f in enumerate(field, variables.stop))
        form = _quadratic_form(running, sum(work, running), variables, n)
        self.running = ThreadedFunction([*rows, *form], len(inputs))
        weights = form[:: self._size + 1][-self._m :]
        self.may_have_wells = not inputs_read(weights).isdisjoint(variables[n:])
        form = _quadratic_form(terminal, terminal, variables[:n], n)
        self.terminal = ThreadedFunction(form, len(inputs))
        bounds = [x for v, (low, high) in problem.bounds.items() for x in (low - v, v - high)]
        limits = [x for x in (*bounds, *problem.path_inequalities) if not x.has(-sp.oo)]
        self.limits, self.final_limits = (
            ThreadedFunction(from_sympy(x, inputs), len(inputs))
            for x in (limits, problem.final_inequalities)
        )
        self.walls = Surfaces(problem, [], limits)
        self.final_walls = Surfaces(problem, [], problem.final_inequalities)

    def with_weights(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For points as columns, a row of the running coefficients for each; and their R."""
        entries = self.running(points).T
        return entries, entries.reshape(len(entries), -1, self._size)[:, -self._m :, -self._m :]


def _quadratic_form(cost: Node, curved: Node, variables: range, n: int) -> list[Node]:
    """The symmetric matrix with the value and slope of `cost`, and the curvature of `curved`.

    Its row and column for the constant follow those of the n states.
    """
    slopes, curved_slopes = gradients([0.5 * cost, 0.5 * curved], variables, limits=False)
    rows = gradients(curved_slopes, variables, limits=False)
    rows = [[*row[:n], slope, *row[n:]] for row, slope in zip(rows, slopes, strict=True)]
    rows.insert(n, [*slopes[:n], cost, *slopes[n:]])
    return [entry for row in rows for entry in row]
