"""The wells of a Hamiltonian that is not convex in the control.

Derivatives keep a control in the well where it is. The minimum condition asks for the deepest.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import sympy as sp

from optcontrol.control.argmin import NoMinimum, spread
from optcontrol.control.problem import ControlProblem
from optcontrol.control.statement import values_at
from optcontrol.control.trajectory.collocation.terms import Terms
from optcontrol.control.trajectory.instance import Instance
from optcontrol.control.trajectory.path import Path, evenly
from optcontrol.control.trajectory.residuals import hamiltonians
from optcontrol.graph.bounds import Bounds
from optcontrol.graph.derivatives import gradients
from optcontrol.graph.from_sympy import from_sympy, to_program
from optcontrol.graph.nodes import constant, inputs
from optcontrol.graph.program import Program
from optcontrol.integrate.posing.inputs import evaluate
from optcontrol.nonsmooth.switches import freeze

_ALONG = np.array([0, 1, 1 / 64, 1 / 16, 1 / 4, 1 / 2, 3 / 4, 15 / 16, 63 / 64])  # the ends first
_SURVEY = 64  # points at which other wells are looked for
_TRIALS_PER_CONTROL = 48
_ELSEWHERE = 12  # values of the control along the path that serve as trials too
_SOUNDINGS = 6  # points at which the bottom of another well is found exactly
_LONG = 1000  # times the noise
_APART = 0.25  # of the control's size. Less is a step along a curved constraint, and not over it


class Rivals(NamedTuple):
    """At each point, the best control that lies beyond a ridge, and how much lower ℋ is there."""

    controls: np.ndarray
    savings: np.ndarray
    bottomless: bool = False
    """Whether ℋ falls without end out there, so that no control minimises it."""


@dataclass(frozen=True, eq=False)
class Wells:
    """Points are rows (y, u, p), with a column for each time."""

    instance: Instance
    searched: np.ndarray
    """Which controls may have more than one well."""
    linear: np.ndarray
    """Which enter linearly. The mesh finds their switches, so those are no leaps."""
    noise: float
    """A ridge that is no higher than this does not count."""

    @classmethod
    def along(cls, instance: Instance, path: Path, cost: float, terms: Terms) -> Wells | None:
        """None if ℋ is known to have one well."""
        searched, convexity, doubtful = instance.derived(_suspects, tuple(terms.slacks.stand_ins))
        if convexity is not None:
            times = evenly(path, _SURVEY)
            if not (evaluate(convexity, [*instance.columns(times, path(times))]) > 0).all():
                searched = searched | doubtful
        noise = 1e-6 * cost / (path.edges[-1] - path.edges[0])
        return cls(instance, searched, np.array(terms.linear), noise) if searched.any() else None

    def parted(self, t: np.ndarray, points: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Whether a ridge lies between each point's control and another."""
        n = len(self.instance.problem.states)
        others = np.where(self.linear[:, None], points[n:-n], others)
        return self._ridged(self._walk(t, points, others[:, None])[1])[0]

    def rivals(self, t: np.ndarray, points: np.ndarray) -> Rivals:
        """Try many controls at a few points, and the best of those at every point."""
        instance, n = self.instance, len(self.instance.problem.states)
        few = np.unique(np.searchsorted(t, np.linspace(t[0], t[-1], _SURVEY)))
        elsewhere = points[n:-n, few[:: 1 + len(few) // _ELSEWHERE]]
        count = _TRIALS_PER_CONTROL * int(self.searched.sum())
        trials = np.hstack([elsewhere, spread(instance.lower[n:], instance.upper[n:], count).T])
        found = self._best(t[few], points[:, few], trials[..., None])
        if not (found.savings > -np.inf).any():
            return Rivals(points[n:-n], np.zeros(len(t)))
        try:
            bottoms, bottomless = self._bottoms(t[few], points[:, few], found), False
        except NoMinimum:
            bottoms, bottomless = [], True
        after = np.searchsorted(few, np.arange(len(t)))
        beside = found.controls[:, [np.maximum(after - 1, 0), after]]
        anywhere = np.column_stack([elsewhere, *bottoms])[..., None].repeat(len(t), axis=2)
        controls, savings, _ = self._best(t, points, np.hstack([beside, anywhere]))
        return Rivals(controls, np.maximum(savings, 0), bottomless)

    def _bottoms(self, t: np.ndarray, points: np.ndarray, rivals: Rivals) -> list[np.ndarray]:
        """Of the other wells, at the times when they come nearest to being the deepest."""
        instance, n, savings = self.instance, len(self.instance.problem.states), rivals.savings
        around = np.pad(savings, 1, constant_values=-np.inf)
        tops = np.flatnonzero((savings > around[:-2]) & (savings >= around[2:]))
        search = instance.problem.pontryagin().argmin
        known = np.broadcast_arrays(t, *points[:n], *points[-n:], *values_at(instance.values, t))
        with np.errstate(all="ignore"):
            return [
                search.descend(
                    [x[k] for x in known],
                    rivals.controls[:, k],
                    instance.lower[n:],
                    instance.upper[n:],
                )
                for k in tops[np.argsort(-savings[tops])[:_SOUNDINGS]]
            ]

    def _best(self, t: np.ndarray, points: np.ndarray, trials: np.ndarray) -> Rivals:
        """The savings are −∞ where no trial is in another well.

        A ridge can be too narrow to see, so a long fall that is not convex counts as one. A short
        one never counts if a linear control moves, since a singular arc leaves a little to gain.
        """
        trials, levels = self._walk(t, points, trials)
        with np.errstate(invalid="ignore"):
            falls = levels[0] - levels[1]
            chords = levels[0] - _ALONG[2:, None, None] * falls
            steep = (falls > _LONG * self.noise) & (levels[2:] > chords + self.noise).any(0)
        n = len(self.instance.problem.states)
        switched = (trials != points[n:-n, None])[self.linear].any(0)
        ridged = self._ridged(levels) & ~(switched & (abs(falls) < _LONG * self.noise))
        savings = np.where((steep | ridged) & (falls < np.inf), falls, -np.inf)
        best, columns = savings.argmax(0), np.arange(len(t))
        return Rivals(trials[:, best, columns], savings[best, columns])

    def _walk(
        self, t: np.ndarray, points: np.ndarray, trials: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Go straight towards trials (controls, trials, points): the ends, and ℋ on the way."""
        n = len(self.instance.problem.states)
        own = points[n:-n, None]
        steps = np.where(self.searched[:, None, None], trials - own, 0)
        for k in self.instance.turns:
            steps[k - n] = (steps[k - n] + np.pi) % (2 * np.pi) - np.pi
        ways = own[:, None] + _ALONG[:, None, None] * steps[:, None]
        levels = hamiltonians(self.instance, t, points, ways)
        near = (abs(steps) <= _APART * abs(own).max(2, keepdims=True)).all(0)
        levels[2:][near & (levels[2:] == np.inf)] = -np.inf
        return ways[:, 1], levels

    def _ridged(self, levels: np.ndarray) -> np.ndarray:
        return levels[2:].max(0) > levels[:2].max(0) + self.noise


def _suspects(
    problem: ControlProblem, convex_kinks: tuple[sp.Expr, ...]
) -> tuple[np.ndarray, Program | None, np.ndarray]:
    """The controls that may have wells; what must be positive; and those that may if it is not."""
    conditions, controls = problem.pontryagin(), problem.controls
    tied = sp.Tuple(*problem.path_equalities)
    loose = [u for u in controls if conditions.kinds[u] == "numerical" and not tied.has(u)]
    smoothed = {kink: sp.Dummy() for kink in convex_kinks}
    terms = (conditions.control_hamiltonian, *problem.path_inequalities)
    if not loose or all(_is_convex(x.xreplace(smoothed), loose) for x in terms):
        loose = []
    known = (*problem.states, *controls, *conditions.costates, problem.time, *problem.parameters)
    return (
        np.array([u in loose for u in controls]),
        to_program(conditions.convexity, known) if conditions.convexity else None,
        np.array([conditions.kinds[u] == "quadratic" for u in controls]),
    )


def _is_convex(expression: sp.Expr, controls: list[sp.Symbol]) -> bool:
    """Whether interval bounds on its Hessian show that, whatever the other symbols are."""
    symbols = [*controls, *sorted(expression.free_symbols - {*controls}, key=str)]
    level, varied = from_sympy([expression], symbols), range(len(controls))
    if freeze(level, varied, len(symbols)).switches:
        return False
    hessian = gradients(gradients(level, varied, limits=False)[0], varied, limits=False)
    bounds = Bounds({x: [constant(-1e9), constant(1e9)] for x in inputs(len(symbols))})
    ends = evaluate(Program([end for row in hessian for x in row for end in bounds(x)]), [])
    low, high = ends.reshape(len(controls), -1, 2).T
    with np.errstate(all="ignore"):
        radii = (high - low) / 2
        np.fill_diagonal(radii, 0)
        least = low + radii - np.diag(radii.sum(1))
    return bool(np.isfinite(least).all() and np.linalg.eigvalsh(least)[0] >= 0)
