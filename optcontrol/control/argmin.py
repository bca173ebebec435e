"""Minimising the control Hamiltonian numerically, where it has no closed form."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import sympy as sp

from optcontrol._core.types import ArrayLike
from optcontrol.control.statement import ProblemStatement, Values, values_at
from optcontrol.graph.derivatives import gradients
from optcontrol.graph.from_sympy import from_sympy, to_program
from optcontrol.graph.program import Program
from optcontrol.integrate.posing.inputs import evaluate
from optcontrol.systems.ode import as_written

_SAMPLES = 256
_FARTHEST = 1e12  # a search that gets this far has found no minimum


class NoMinimum(ValueError):
    """The Hamiltonian falls without end."""


def spread(lower: np.ndarray, upper: np.ndarray, count: int) -> np.ndarray:
    """Points (count, m) that fill a box evenly, and an unbounded side on a logarithmic scale.

    They follow the additive recurrence of the generalised golden ratio, stretched so that some
    lie on the faces.
    """
    ratio = 2.0
    for _ in range(30):
        ratio = (1 + ratio) ** (1 / (len(lower) + 1))
    unit = (0.5 + np.arange(count)[:, None] * ratio ** -np.arange(1.0, len(lower) + 1)) % 1
    unit = np.clip(1.2 * unit - 0.1, 0, 1)
    bounded = np.isfinite(upper - lower)
    far = np.clip(0, lower, upper) + 0.01 * np.sinh(20 * (unit - 0.5))
    near = np.where(bounded, lower, 0) + unit * np.where(bounded, upper - lower, 0)
    return np.clip(np.where(bounded, near, far), lower, upper)


class HamiltonianMinimizer:
    """Takes the best of many trial controls, and improves it with scipy's SLSQP."""

    def __init__(
        self,
        problem: ProblemStatement,
        hamiltonian: sp.Expr,
        costates: Sequence[sp.Symbol],
        closed_form: Sequence[sp.Expr] | None,
    ) -> None:
        """`closed_form` lists each control's law, then what must be positive for those to hold."""
        self._problem, controls = problem, problem.controls
        known = (problem.time, *problem.states, *costates, *problem.parameters)
        self._closed_form = None if closed_form is None else to_program(closed_form, known)
        inputs = (*controls, *known)
        level = from_sympy([hamiltonian], inputs)
        self._objective = Program(level + gradients(level, range(len(controls)))[0])
        self._constraints = {
            kind: to_program([-c for c in group if c.has(*controls)], inputs)
            for kind, group in (
                ("eq", problem.path_equalities),
                ("ineq", problem.path_inequalities),
            )
            if any(c.has(*controls) for c in group)
        }

    def __call__(self, t: ArrayLike, y: ArrayLike, p: ArrayLike, values: Values) -> np.ndarray:
        size, count = len(self._problem.states), len(self._problem.controls)
        t, y, p = (np.asarray(x, float) for x in (t, y, p))
        if y.shape[-1:] != (size,) or p.shape[-1:] != (size,):
            raise ValueError(f"y and p need a last axis of {size}, not {y.shape} and {p.shape}.")
        parameters = values_at(values, t)
        known = np.broadcast_arrays(t, *np.moveaxis(y, -1, 0), *np.moveaxis(p, -1, 0), *parameters)
        controls = np.full((*known[0].shape, count), np.nan)
        lower, upper = (end[size:] for end in self._problem.box(values))
        with np.errstate(all="ignore"):
            if self._closed_form is not None:
                results = evaluate(self._closed_form, known)
                convex = (results[..., count:] > 0).all(-1, keepdims=True)
                controls = np.where(convex, results[..., :count], np.nan)
            for index in map(tuple, np.argwhere(np.isnan(controls).any(-1))):
                controls[index] = self._minimize([x[index] for x in known], lower, upper)
        return controls

    def _minimize(self, known: list[float], lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        at, trials = partial(_at, known), spread(lower, upper, _SAMPLES)
        levels = np.nan_to_num(at(self._objective, trials.T)[0], nan=np.inf)
        violation = np.zeros(_SAMPLES)
        if "ineq" in self._constraints:
            violation = np.maximum(-at(self._constraints["ineq"], trials.T), 0).sum(0)
        return self.descend(known, trials[np.lexsort((levels, violation))[0]], lower, upper)

    def descend(
        self, known: list[float], start: np.ndarray, lower: np.ndarray, upper: np.ndarray
    ) -> np.ndarray:
        """The bottom of the well that `start` is in. `known` is (t, y, p, parameters)."""
        from scipy.optimize import Bounds, minimize

        at = partial(_at, known)
        result = minimize(
            lambda u: at(self._objective, u)[0],
            start,
            jac=lambda u: at(self._objective, u)[1:],
            method="SLSQP",
            bounds=Bounds(lower, upper),
            constraints=[
                {"type": kind, "fun": lambda u, program=program: at(program, u)}
                for kind, program in self._constraints.items()
            ],
            options={"ftol": 1e-16, "maxiter": 200},
        )
        slope = abs(at(self._objective, result.x)[1:])
        at_large = ~np.isfinite(upper - lower) & (lower < result.x) & (result.x < upper)
        sloping = not self._constraints and (slope[at_large] > 1e-5 * (1 + abs(result.fun))).any()
        if sloping or not abs(result.x).max() < _FARTHEST:
            names = ", ".join(str(as_written(u)) for u in self._problem.controls)
            raise NoMinimum(
                f"The Hamiltonian has no minimum over {names} at t = {known[0]:g}. Bound the "
                "controls, or add a cost that is convex in them."
            )
        return result.x


def _at(known: list[float], program: Program, u: np.ndarray) -> np.ndarray:
    return evaluate(program, [*u, *known]).T
