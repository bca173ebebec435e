"""Minimising the control Hamiltonian numerically, where it has no closed form."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, lru_cache, partial

import numpy as np
import sympy as sp

from optcontrol._core.types import ArrayLike
from optcontrol.control.statement import ProblemStatement, Values, values_at
from optcontrol.graph.derivatives import gradients
from optcontrol.graph.from_sympy import from_sympy, to_program
from optcontrol.graph.nodes import Node, inputs, where
from optcontrol.graph.program import Program
from optcontrol.graph.table import OPERATIONS
from optcontrol.graph.traversal import dependents
from optcontrol.integrate.posing.inputs import evaluate
from optcontrol.nonsmooth.features import Features, suspects
from optcontrol.systems.ode import as_written

_SAMPLES = 256
_NOISE = 1e-9
_BOXES, _HALVINGS = 16, 32
_FAR = 1e6  # the reach of the boxes of a control without bounds
_FARTHEST = 1e12  # a search that gets this far has found no minimum


class NoMinimum(ValueError):
    """The Hamiltonian falls without end."""


def spread(lower: np.ndarray, upper: np.ndarray, count: int) -> np.ndarray:
    """Points (count, m) that fill a box evenly, and an unbounded side on a logarithmic scale.

    They follow the additive recurrence of the generalised golden ratio, stretched so that some
    lie on the faces.
    """
    unit = _in_unit_box(len(lower), count)
    bounded = np.isfinite(upper - lower)
    far = np.clip(0, lower, upper) + 0.01 * np.sinh(20 * (unit - 0.5))
    near = np.where(bounded, lower, 0) + unit * np.where(bounded, upper - lower, 0)
    return np.clip(np.where(bounded, near, far), lower, upper)


@lru_cache(maxsize=64)
def _in_unit_box(size: int, count: int) -> np.ndarray:
    ratio = 2.0
    for _ in range(30):
        ratio = (1 + ratio) ** (1 / (size + 1))
    unit = (0.5 + np.arange(count)[:, None] * ratio ** -np.arange(1.0, size + 1)) % 1
    return np.clip(1.2 * unit - 0.1, 0, 1)


class BranchAndBound:
    """Looks for minima that are too narrow for trials, by interval bounds on boxes of controls."""

    def __init__(self, level: Node, constraints: Sequence[Node], controls: int, known: int) -> None:
        """The inputs are the controls, then those that are known. Constraints are at most zero."""
        ends = inputs(2 * controls, controls + known)
        pairs = {u: (ends[k], ends[controls + k]) for k, u in enumerate(inputs(controls))}
        features = Features(pairs, zeros=True, path=False)
        self._needed = bool(suspects([level], features)) or any(
            OPERATIONS[x.op].branch or OPERATIONS[x.op].cell
            for x in dependents([level], range(controls))
            if x.op in OPERATIONS
        )
        self._terms = features, level, constraints

    @cached_property
    def _program(self) -> Program:
        features, level, constraints = self._terms
        value, least = level, features(level).low
        for c in constraints:
            value, least = where(c > 0, np.inf, value), where(features(c).low > 0, np.inf, least)
        return Program([value, least, features.hidden(level)])

    def __call__(
        self, known: np.ndarray, lower: np.ndarray, upper: np.ndarray, noise: float
    ) -> np.ndarray:
        """For each column of `known`, the best middle of a box. None is split that cannot hide a
        gain of `noise`, and of the others only those with the least bounds."""
        count, columns = known.shape[1], np.arange(known.shape[1])
        ends = np.arcsinh(np.clip([lower, upper], -_FAR, _FAR))
        low, width = np.tile(ends[0, :, None, None], count), (ends[1] - ends[0])[:, None, None]
        best, levels = np.sinh(low + width / 2)[:, 0], np.full(count, np.inf)
        for axis in [*np.flatnonzero(lower < upper)] * _HALVINGS * self._needed:
            width[axis] /= 2
            low = np.hstack([low, low])
            low[axis, low.shape[1] // 2 :] += width[axis]
            middles = np.sinh(low + width / 2)
            given = [*middles, *known, *np.sinh(low), *np.sinh(low + width)]
            values, least, hidden = np.moveaxis(evaluate(self._program, given), -1, 0)
            lowest = np.nan_to_num(values, nan=np.inf).argmin(0)
            better = values[lowest, columns] < levels
            levels[better] = values[lowest, columns][better]
            best[:, better] = middles[:, lowest, columns][:, better]
            pending = (hidden > noise) & (least < levels - noise)
            if not (most := min(pending.sum(0).max(), _BOXES)):
                break
            low = low[:, np.argsort(np.where(pending, least, np.inf), axis=0)[:most], columns]
        return np.clip(best.T, lower, upper).T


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
        symbols = (*controls, *known)
        level = from_sympy([hamiltonian], symbols)
        self._objective = Program(level + gradients(level, range(len(controls)))[0])
        self._constraints = {
            kind: to_program([-c for c in group if c.has(*controls)], symbols)
            for kind, group in (
                ("eq", problem.path_equalities),
                ("ineq", problem.path_inequalities),
            )
            if any(c.has(*controls) for c in group)
        }
        limits = from_sympy([c for c in problem.path_inequalities if c.has(*controls)], symbols)
        self._narrow_minima = BranchAndBound(level[0], limits, len(controls), len(known))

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
        narrow = self._narrow_minima(np.array(known)[:, None], lower, upper, _NOISE)
        at, trials = partial(_at, known), np.vstack([spread(lower, upper, _SAMPLES), narrow.T])
        levels = np.nan_to_num(at(self._objective, trials.T)[0], nan=np.inf)
        violation = np.zeros(len(trials))
        if "ineq" in self._constraints:
            violation = np.maximum(-at(self._constraints["ineq"], trials.T), 0).sum(0)
        return self._descend(known, trials[np.lexsort((levels, violation))[0]], lower, upper)

    def _descend(
        self, known: list[float], start: np.ndarray, lower: np.ndarray, upper: np.ndarray
    ) -> np.ndarray:
        """The local minimum that `start` leads down to. `known` is (t, y, p, parameters)."""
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
        admissible = all(
            kind == "ineq" and (at(c, start) >= 0).all() for kind, c in self._constraints.items()
        )
        if admissible and at(self._objective, start)[0] < result.fun:  # it left a narrow minimum
            return start
        slope = at(self._objective, result.x)[1:]
        at_large = ~np.isfinite(upper - lower) & (abs(slope) > 1e-5 * (1 + abs(result.fun)))
        onward = np.clip(result.x - at_large * np.sign(slope) * (1 + abs(result.x)), lower, upper)
        falling = not self._constraints and at(self._objective, onward)[0] < result.fun
        if falling or not abs(result.x).max() < _FARTHEST:
            names = ", ".join(str(as_written(u)) for u in self._problem.controls)
            raise NoMinimum(
                f"The Hamiltonian has no minimum over {names} at t = {known[0]:g}. Bound the "
                "controls, or add a cost that is convex in them."
            )
        return result.x


def _at(known: list[float], program: Program, u: np.ndarray) -> np.ndarray:
    return evaluate(program, [*u, *known]).T
