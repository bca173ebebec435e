"""The kinks of a cost or an inequality that slack variables can take the place of.

Where nothing is ever gained by a higher |a|, max(a, b), −min(a, b) or √(a² + b²), a slack s that
is no less than it can stand in for it, under constraints that are smooth.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import sympy as sp

from optcontrol.control.problem import ControlProblem
from optcontrol.control.trajectory.instance import Instance
from optcontrol.graph.from_sympy import to_program
from optcontrol.graph.program import Program
from optcontrol.integrate.posing.inputs import evaluate
from optcontrol.systems.calculus import derivative

Kinks = tuple[sp.Expr, ...]


class Slacks:
    """One for each kink. `inputs` are the variables, the time and the parameters."""

    def __init__(self, kinks: Kinks, inputs: Sequence[sp.Symbol]) -> None:
        self.symbols = [sp.Dummy() for _ in kinks]
        pairs = list(zip(kinks, self.symbols, strict=True))
        self.stand_ins = {kink: _sense(kink) * slack for kink, slack in pairs}
        self.floors = [floor for pair in pairs for floor in _floors(*pair)]
        """What must be at most zero."""
        self.of_norms = np.array([kink.is_Pow for kink in kinks], bool)
        """Which slacks divide, and so must stay positive."""
        self._heights = to_program([_sense(kink) * kink for kink in kinks], inputs)

    def start(self, columns: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their values at some points, and their sizes given those of the variables."""
        moves = np.pad(np.diag(sizes), ((0, len(columns) - len(sizes)), (1, 0)))
        heights = evaluate(self._heights, [*columns[:, None] + moves[..., None]]).T
        changes = np.nan_to_num(heights - heights[..., :1], posinf=0, neginf=0)
        reach = np.maximum(abs(heights[..., 0]).max(1), abs(changes).max((1, 2)))
        reach = np.where(reach > 0, reach, 1)[:, None]
        return heights[..., 0] + 0.01 * reach * self.of_norms[:, None], reach


def convex_kinks(instance: Instance, end: float) -> tuple[Kinks, Kinks]:
    """Those that slacks can replace along the path, up to the time `end`; and those at the end."""

    def convex(weights: dict[sp.Expr, Program], count: int) -> Kinks:
        if not weights:
            return ()
        times = np.linspace(end, instance.start, count)
        inputs = [*instance.columns(times, np.empty((0, count)))]
        values = {kink: evaluate(weight, inputs) for kink, weight in weights.items()}
        return tuple(kink for kink, x in values.items() if x.min() >= 0 and x.max() > 0)

    along, final = instance.derived(_candidates, instance.free_time)
    return convex(along, 101), convex(final, 1)


def is_norm(term: sp.Basic) -> bool:
    """Whether it is the root of a sum of squares, with no constant to round its tip."""

    def is_square(part: sp.Expr) -> bool:
        weight, rest = part.as_coeff_Mul()
        return bool(weight > 0) and all(x.is_Pow and x.exp.is_even for x in sp.Mul.make_args(rest))

    return (
        isinstance(term, sp.Pow)
        and term.exp.is_Number
        and float(term.exp) == 0.5
        and all(map(is_square, sp.Add.make_args(term.base)))
    )


def _candidates(problem: ControlProblem, free_time: bool) -> list[dict[sp.Expr, Program]]:
    along = (*problem.states, *problem.controls)
    at_end = (*problem.states, *[problem.time] * free_time)
    return [
        _weights(problem, problem.running_cost, problem.path_inequalities, along),
        _weights(problem, problem.terminal_cost, problem.final_inequalities, at_end),
    ]


def _weights(
    problem: ControlProblem, cost: sp.Expr, inequalities: Kinks, variables: Sequence[sp.Symbol]
) -> dict[sp.Expr, Program]:
    """The slopes of the cost and inequalities by each kink, if no path can change their signs."""
    kinks = _kinks_in(cost)
    for constraint in inequalities:  # |a| ≤ r is never active at its kink
        varying = constraint.as_independent(*variables, as_Add=True)[1]
        kinks |= {x for x in _kinks_in(constraint) if x != varying or x.func is not sp.Abs}
    weights, slack = {}, sp.Dummy()
    real = {x: sp.Dummy(real=True) for x in (slack, *variables)}
    for kink in sorted((x for x in kinks if x.has(*variables)), key=sp.default_sort_key):
        replaced = (x.xreplace({kink: _sense(kink) * slack}) for x in (cost, *inequalities))
        slopes = [derivative(x, slack) for x in replaced]
        slopes = [sp.S.One if x.xreplace(real).is_positive else x for x in slopes]
        if not any(x.has(*real) for x in slopes):
            weights[kink] = to_program(slopes, (problem.time, *problem.parameters))
    return weights


def _kinks_in(expression: sp.Expr) -> set[sp.Expr]:
    return {*expression.atoms(sp.Abs, sp.Max, sp.Min), *filter(is_norm, expression.atoms(sp.Pow))}


def _sense(kink: sp.Expr) -> int:
    return -1 if isinstance(kink, sp.Min) else 1


def _floors(kink: sp.Expr, slack: sp.Symbol) -> list[sp.Expr]:
    """For a norm √q it is q/s − s, which unlike q − s² is convex and has a slope at the tip."""
    if kink.is_Pow:
        return [kink.base / slack - slack]
    return [branch - slack for branch in _branches(_sense(kink) * kink)]


def _branches(term: sp.Expr) -> list[sp.Expr]:
    """What the term is the greatest of."""
    weight, kink = term.as_coeff_Mul()
    if not isinstance(kink, sp.Abs | sp.Max | sp.Min) or weight * _sense(kink) < 0:
        return [term]
    parts = (kink.args[0], -kink.args[0]) if isinstance(kink, sp.Abs) else kink.args
    return [branch for part in parts for branch in _branches(weight * part)]
