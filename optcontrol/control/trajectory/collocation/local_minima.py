"""The wells of a Hamiltonian that is not convex in the control.

Derivatives keep a control in the well where it is. The minimum condition asks for the deepest.
"""

from __future__ import annotations

import operator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from optcontrol.control.argmin import HamiltonianMinimizer, NoMinimum, spread
from optcontrol.control.problem import ControlProblem
from optcontrol.control.statement import values_at
from optcontrol.control.trajectory.collocation.slacks import ANYWHERE
from optcontrol.control.trajectory.collocation.terms import Terms
from optcontrol.control.trajectory.graphs import Graphs
from optcontrol.control.trajectory.instance import Instance
from optcontrol.control.trajectory.path import Path, evenly
from optcontrol.control.trajectory.residuals import hamiltonians
from optcontrol.graph.bounds import Bounds
from optcontrol.graph.derivatives import gradients
from optcontrol.graph.from_sympy import to_program
from optcontrol.graph.nodes import Node, inputs, stretch
from optcontrol.graph.program import Program
from optcontrol.graph.traversal import inputs_read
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


@dataclass(frozen=True, eq=False)
class LocalMinima:
    """Points are rows (y, u, p), with a column for each time."""

    instance: Instance
    searched: np.ndarray
    """Which controls may have more than one well."""
    linear: np.ndarray
    """Which enter linearly. The mesh finds their switches, so those are no leaps."""
    noise: float
    """A ridge that is no higher than this does not count."""

    @classmethod
    def along(cls, instance: Instance, path: Path, cost: float, terms: Terms) -> LocalMinima | None:
        """None if ℋ is known to have one well."""
        searched, convexity, doubtful = instance.derived(_suspects, terms.slacks.terms)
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
        narrow = self._search.narrow_minima(
            self._known(t[few], points[:, few]), instance.lower[n:], instance.upper[n:], self.noise
        )
        trials = np.hstack([trials[..., None].repeat(len(few), axis=2), narrow[:, None]])
        found = self._best(t[few], points[:, few], trials)
        if not (found.savings > -np.inf).any():
            return Rivals(points[n:-n], np.zeros(len(t)))
        bottoms = self._bottoms(t[few], points[:, few], found)
        after = np.searchsorted(few, np.arange(len(t)))
        beside = found.controls[:, [np.maximum(after - 1, 0), after]]
        anywhere = np.column_stack([elsewhere, *bottoms])[..., None].repeat(len(t), axis=2)
        controls, savings = self._best(t, points, np.hstack([beside, anywhere]))
        return Rivals(controls, np.maximum(savings, 0))

    @property
    def _search(self) -> HamiltonianMinimizer:
        return self.instance.problem.pontryagin().argmin

    def _known(self, t: np.ndarray, points: np.ndarray) -> np.ndarray:
        n, values = len(self.instance.problem.states), values_at(self.instance.values, t)
        return np.array(np.broadcast_arrays(t, *points[:n], *points[-n:], *values))

    def _bottoms(self, t: np.ndarray, points: np.ndarray, rivals: Rivals) -> list[np.ndarray]:
        """Of the other wells, at the times when they come nearest to being the deepest."""
        instance, n, savings = self.instance, len(self.instance.problem.states), rivals.savings
        around = np.pad(savings, 1, constant_values=-np.inf)
        tops = np.flatnonzero((savings > around[:-2]) & (savings >= around[2:]))
        known = self._known(t, points)
        lower, upper, found = instance.lower[n:], instance.upper[n:], []
        for k in tops[np.argsort(-savings[tops])[:_SOUNDINGS]]:
            with np.errstate(all="ignore"), suppress(NoMinimum):
                found.append(
                    self._search.descend([*known[:, k]], rivals.controls[:, k], lower, upper)
                )
        return found

    def _best(self, t: np.ndarray, points: np.ndarray, trials: np.ndarray) -> Rivals:
        """The savings are −∞ where no trial is in another well.

        A ridge can be too narrow to see, so a long fall that is not convex counts as one. A short
        one never counts if a linear control moves, since a singular arc leaves a little to gain.
        """
        n, lower, upper = (
            len(self.instance.problem.states),
            self.instance.lower,
            self.instance.upper,
        )
        trials = self._search.projected(self._known(t, points), trials)
        trials, levels = self._walk(t, points, np.clip(trials.T, lower[n:], upper[n:]).T)
        with np.errstate(invalid="ignore"):
            falls = levels[0] - levels[1]
            chords = levels[0] - _ALONG[2:, None, None] * falls
            steep = (falls > _LONG * self.noise) & (levels[2:] > chords + self.noise).any(0)
        switched = (trials != points[n:-n, None])[self.linear].any(0)
        ridged = self._ridged(levels) & ~(switched & (abs(falls) < _LONG * self.noise))
        # The far side of a plateau is no other well than its near edge.
        plain = np.where(steep | ridged | np.isnan(falls), -np.inf, falls).max(0)
        steep &= ~np.isclose(falls, plain, rtol=1e-3, atol=self.noise)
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
        if self.instance.problem.path_equalities:  # follow them, unless the way leaves them far
            onto = self._search.projected(self._known(t, points), ways)
            ways = np.where(abs(onto - ways).max(0) < 0.3 * abs(steps).max(0), onto, ways)
        levels = hamiltonians(self.instance, t, points, ways)
        near = (abs(steps) <= _APART * abs(own).max(2, keepdims=True)).all(0)
        levels[2:][near & (levels[2:] == np.inf)] = -np.inf
        return ways[:, 1], levels

    def _ridged(self, levels: np.ndarray) -> np.ndarray:
        return levels[2:].max(0) > levels[:2].max(0) + self.noise


def _suspects(
    problem: ControlProblem, terms: tuple[Node, ...]
) -> tuple[np.ndarray, Program | None, np.ndarray]:
    """The controls that may have wells; what must be positive; and those that may if it is not."""
    conditions, controls = problem.pontryagin(), problem.controls
    loose = [u for u in controls if conditions.kinds[u] == "numerical"]
    n, count = len(problem.states), len(problem.derived(Graphs).inputs)
    hamiltonian = sum(map(operator.mul, inputs(n, count), terms[1:]), terms[0])
    inequalities = terms[1 + n + len(problem.path_equalities) :][: len(problem.path_inequalities)]
    varied = [n + controls.index(u) for u in loose]
    equalities = [side for c in terms[1 + n :][: len(problem.path_equalities)] for side in (c, -c)]
    if not loose or all(_is_convex(x, varied) for x in (hamiltonian, *inequalities, *equalities)):
        loose = []
    known = (*problem.states, *controls, *conditions.costates, problem.time, *problem.parameters)
    return (
        np.array([u in loose for u in controls]),
        to_program(conditions.convexity, known) if conditions.convexity else None,
        np.array([conditions.kinds[u] == "quadratic" for u in controls]),
    )


def _is_convex(level: Node, varied: list[int]) -> bool:
    """Whether interval bounds on its Hessian show that, whatever the other inputs are."""
    read = inputs_read([level])
    arguments = (x.argument for x in freeze([level], varied, 1 + max(read | {*varied})).switches)
    if not inputs_read(arguments).isdisjoint(varied):
        return False
    hessian = gradients(gradients([level], varied, limits=False)[0], varied, limits=False)
    bounds = Bounds({stretch("input", k): ANYWHERE for k in read})
    ends = evaluate(Program([end for row in hessian for x in row for end in bounds(x)]), [])
    low, high = ends.reshape(len(varied), -1, 2).T
    with np.errstate(all="ignore"):
        radii = (high - low) / 2
        np.fill_diagonal(radii, 0)
        least = low + radii - np.diag(radii.sum(1))
    return bool(np.isfinite(least).all() and np.linalg.eigvalsh(least)[0] >= 0)
