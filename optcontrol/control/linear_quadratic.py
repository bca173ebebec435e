"""Linear dynamics with a quadratic cost: given as matrices, or as a problem's Taylor expansion."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import sympy as sp

from optcontrol.backends.lowering import Program
from optcontrol.control.inputs import breakpoints_within, evaluate, jump_times
from optcontrol.control.problem import ControlProblem
from optcontrol.integrate.schedule import to_host
from optcontrol.systems.calculus import gradient
from optcontrol.systems.signals import Signal


@dataclass(frozen=True, eq=False)
class Coefficients:
    """With z = (y, 1, u), the rate is `dynamics` z and the running cost is zᵀ `cost` z.

    The constant 1 carries a drift, a reference and any other term of lower degree.
    """

    dynamics: np.ndarray
    cost: np.ndarray

    @property
    def A(self) -> np.ndarray:
        return self.dynamics[:, : len(self.dynamics)]

    @property
    def B(self) -> np.ndarray:
        return self.dynamics[:, len(self.dynamics) + 1 :]

    @property
    def Q(self) -> np.ndarray:
        return self.cost[: len(self.dynamics), : len(self.dynamics)]

    @property
    def R(self) -> np.ndarray:
        return self.cost[len(self.dynamics) + 1 :, len(self.dynamics) + 1 :]

    @property
    def N(self) -> np.ndarray:
        return self.cost[: len(self.dynamics), len(self.dynamics) + 1 :]


@dataclass(frozen=True, eq=False)
class LinearQuadratic:
    """What `lqr` solves. `at(t)` has the matrices A, B, Q, R and N."""

    at: Callable[[float], Coefficients]
    terminal: Callable[[float], np.ndarray]
    """For a final time, the terminal cost as a quadratic form in (y, 1)."""
    breakpoints: Callable[[float, float], np.ndarray]
    """For a span, the times at which the coefficients may jump."""
    constant: bool
    _recipe: tuple[Callable[..., LinearQuadratic], tuple[Any, ...]] = field(repr=False)
    """The call that made it. That pickles, which its closures do not."""
    problem: ControlProblem | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> LinearQuadratic:
        """From the arguments of `lqr`, by name. Each is an array, a function of time or None."""

        def read(name: str, t: float, shape: tuple[int, ...] | None = None) -> np.ndarray:
            return _array(name, given[name](t) if callable(given[name]) else given[name], shape)

        def at(t: float) -> Coefficients:
            n, b = len(np.atleast_1d(read("A", t))), read("B", t)
            m = b.shape[-1] if b.ndim > 1 else max(1, b.size // n)
            cross, zero = read("N", t, (n, m)), np.zeros
            cost = np.block(
                [
                    [read("Q", t, (n, n)), zero((n, 1)), cross],
                    [zero((1, n + 1 + m))],
                    [cross.T, zero((m, 1)), read("R", t, (m, m))],
                ]
            )
            parts = read("A", t, (n, n)), read("drift", t, (n, 1)), read("B", t, (n, m))
            shift = _shift(read("reference", t, (n,)), zero(m))
            return Coefficients(np.hstack(parts), shift.T @ (cost + cost.T) @ shift / 2)

        def terminal(t: float) -> np.ndarray:
            n = len(np.atleast_1d(read("A", t)))
            weight, shift = read("terminal", t, (n, n)), _shift(read("reference", t, (n,)), [])[:n]
            return shift.T @ (weight + weight.T) @ shift / 2

        signals = [x for x in given.values() if isinstance(x, Signal)]
        constant = not any(map(callable, given.values()))
        recipe = cls.of, (given,)
        return cls(at, terminal, lambda a, b: breakpoints_within(a, b, signals), constant, recipe)


def _array(name: str, given: Any, shape: tuple[int, ...] | None) -> np.ndarray:
    """None is zero, a number for a weight is that multiple of I, and a vector may be a column."""
    value = np.zeros(shape or ()) if given is None else to_host(given)
    if not np.isfinite(value).all():
        raise ValueError(f"{name} is not finite.")
    if shape is None or value.shape == shape:
        return value
    if not value.ndim and name in ("Q", "R", "terminal"):
        return value * np.eye(shape[0])
    if value.ndim > 1 or not value.size == max(shape) == np.prod(shape):
        raise ValueError(f"{name} has shape {value.shape}, but must have shape {shape}.")
    return value.reshape(shape)


def _shift(state: Any, control: Any) -> np.ndarray:
    """The matrix that takes (y, 1, u) to (y − state, 1, u − control)."""
    point = np.concatenate([state, [0], control])
    shift = np.eye(len(point))
    shift[:, len(state)] -= point
    return shift


def linearize(
    problem: ControlProblem,
    state: Any = None,
    control: Any = None,
    *,
    costate: Any = None,
    params: Mapping[Any, Any] | None = None,
) -> LinearQuadratic:
    """Expand the dynamics to first order and the costs to second, about a point or a path.

    The result is in the problem's own variables, not their deviations, and is exact for a problem
    that is already linear and quadratic. Bounds and inequalities must be slack, and are dropped.

    Args:
        state, control: Each a dict, a vector or a function of the time. The default is zero.
        costate: With an optimal path's, the dynamics' curvature p · f″ joins the cost, which gives
            the neighbouring optimal feedback (Bryson and Ho, "Applied Optimal Control", chapter 6).
        params: A number or a `Signal` for each parameter.
    """
    if problem.free_time or problem.final_equalities or problem.path_equalities:
        raise ValueError(
            "Riccati's equation needs a fixed final time and no equality constraints. Write a "
            "final condition as a penalty in terminal_cost."
        )
    if _Expansion not in problem.cache:
        problem.cache[_Expansion] = _Expansion(problem)
    expansion, values = problem.cache[_Expansion], problem.values(params)
    n, m = len(problem.states), len(problem.controls)
    about = [
        _path(problem, given, symbols, kind)
        for given, symbols, kind in (
            (state, problem.states, "state"),
            (control, problem.controls, "control"),
            (costate, problem.states, "costate"),
        )
    ]

    def expand(program: Program, t: float) -> tuple[np.ndarray, np.ndarray]:
        y, u, p = (path(t) for path in about)
        known = [x(t) if isinstance(x, Signal) else x for x in values.values()]
        inputs = [t, *y, *u, *p, *known]
        limits = expansion.final_limits if program is expansion.terminal else expansion.limits
        if not (evaluate(limits, inputs) < 0).all():
            raise ValueError(f"At t = {t:g} the point is on or past a bound or a constraint.")
        entries = evaluate(program, inputs)
        if not np.isfinite(entries).all():
            raise ValueError(f"At t = {t:g} the problem has no finite derivatives at the point.")
        return entries, _shift(y, u)

    def at(t: float) -> Coefficients:
        entries, shift = expand(expansion.running, t)
        dynamics, cost = np.split(entries.reshape(-1, n + 1 + m), [n])
        return Coefficients(dynamics @ shift, shift.T @ cost @ shift)

    def terminal(t: float) -> np.ndarray:
        entries, shift = expand(expansion.terminal, t)
        shift = shift[: n + 1, : n + 1]
        return shift.T @ entries.reshape(n + 1, n + 1) @ shift

    signals = [x for x in (*values.values(), state, control, costate) if isinstance(x, Signal)]
    varies = signals or expansion.timed or any(map(callable, (state, control, costate)))

    def breakpoints(start: float, end: float) -> np.ndarray:
        return breakpoints_within(start, end, signals, jump_times(problem, values, start, end))

    recipe = partial(linearize, costate=costate, params=values), (problem, state, control)
    return LinearQuadratic(at, terminal, breakpoints, not varies, recipe, problem)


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


def _path(
    problem: ControlProblem, given: Any, symbols: tuple[sp.Symbol, ...], kind: str
) -> Callable[[float], np.ndarray]:
    if isinstance(given, Mapping):
        named = {problem.resolve(key, symbols, kind): value for key, value in given.items()}
        given = [named.get(x, 0.0) for x in symbols]
    return lambda t: _array(kind, given(t) if callable(given) else given, (len(symbols),))


class _Expansion:
    """Programs for the coefficients in the deviations (δy, 1, δu)."""

    def __init__(self, problem: ControlProblem) -> None:
        y, u, costates = problem.states, problem.controls, [sp.Dummy() for _ in problem.states]
        inputs = (problem.time, *y, *u, *costates, *problem.parameters)
        terms = (*problem.rates, problem.running_cost)
        self.timed = any(term.has(problem.time) for term in terms)
        rows = [x for f in problem.rates for x in (*gradient(f, y), f, *gradient(f, u))]
        work = sp.Add(*(p * f for p, f in zip(costates, problem.rates, strict=True)))
        cost = problem.running_cost
        self.running = Program([*rows, *_quadratic_form(cost, cost + work, y, u)], inputs)
        final = problem.terminal_cost
        self.terminal = Program(_quadratic_form(final, final, y, ()), inputs)
        bounds = [x for v, (low, high) in problem.bounds.items() for x in (low - v, v - high)]
        self.limits = Program([*bounds, *problem.path_inequalities], inputs)
        self.final_limits = Program(problem.final_inequalities, inputs)


def _quadratic_form(cost: sp.Expr, curved: sp.Expr, y: Any, u: Any) -> list[sp.Expr]:
    """The symmetric matrix with the value and slope of `cost`, and the curvature of `curved`."""
    variables, n = (*y, *u), len(y)
    slopes = [slope / 2 for slope in gradient(cost, variables)]
    rows = [gradient(slope / 2, variables) for slope in gradient(curved, variables)]
    rows = [[*row[:n], slope, *row[n:]] for row, slope in zip(rows, slopes, strict=True)]
    rows.insert(n, [*slopes[:n], cost, *slopes[n:]])
    return [entry for row in rows for entry in row]
