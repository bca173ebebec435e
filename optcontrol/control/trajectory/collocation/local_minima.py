"""The local minima of a Hamiltonian that is not convex in the control.

Derivatives keep a control at the one where it is. The minimum condition asks for the lowest.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from optcontrol.backends.llvm.threaded import ThreadedFunction
from optcontrol.control.argmin import spread
from optcontrol.control.problem import ControlProblem
from optcontrol.control.trajectory.path import Path, evenly
from optcontrol.control.trajectory.posing.graphs import Graphs
from optcontrol.control.trajectory.posing.hamiltonian import ControlHamiltonian
from optcontrol.control.trajectory.posing.instance import Instance
from optcontrol.control.trajectory.transcription.slacks import ANYWHERE
from optcontrol.control.trajectory.transcription.terms import Terms
from optcontrol.graph.bounds import Bounds
from optcontrol.graph.derivatives import gradients
from optcontrol.graph.nodes import Node, inputs, stretch
from optcontrol.graph.program import Program
from optcontrol.graph.traversal import dependents, inputs_read
from optcontrol.integrate.posing.inputs import evaluate
from optcontrol.nonsmooth.switches import freeze, is_switch

_ALONG = np.array([0, 1, 1 / 64, 1 / 16, 1 / 4, 1 / 2, 3 / 4, 15 / 16, 63 / 64])  # the ends first
_SURVEY = 64  # points at which other minima are looked for
_TRIALS_PER_CONTROL = 48
_ELSEWHERE = 12  # values of the control along the path that serve as trials too
_REFINED = 6  # points at which another minimum is found exactly
_PATTERN, _SHRINKINGS = 8, 9  # trials for each control, and rounds of them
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
    """Which controls may have more than one minimum."""
    linear: np.ndarray
    """Which enter linearly. The mesh finds their switches, so those are no jumps between minima."""
    noise: float
    """A ridge that is no higher than this does not count."""

    @classmethod
    def along(cls, instance: Instance, path: Path, cost: float, terms: Terms) -> LocalMinima | None:
        """None if ℋ is known to have one minimum."""
        searched, quadratic, hessian = instance.derived(_suspects, terms.slacks.terms)
        if count := int(quadratic.sum()):
            times, n = evenly(path, _SURVEY), len(instance.problem.states)
            columns = np.vstack([instance.along(path, times), path(times)[-n:]])
            matrices = np.nan_to_num(hessian(columns).T.reshape(-1, count, count), nan=-1)
            if not (np.linalg.eigvalsh(matrices) >= 0).all():
                searched = searched | quadratic
        noise = 1e-6 * cost / (path.edges[-1] - path.edges[0])
        return cls(instance, searched, np.array(terms.linear), noise) if searched.any() else None

    def parted(self, t: np.ndarray, points: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Whether a ridge lies between each point's control and another."""
        levels = ControlHamiltonian(self.instance, t, points)
        others = np.where(self.linear[:, None], levels.own, others)
        return self._ridged(self._walk(levels, others[:, None])[1])[0]

    def rivals(self, t: np.ndarray, points: np.ndarray) -> Rivals:
        """Try many controls at a few points, and the best of those at every point."""
        evenly_spaced = np.searchsorted(t, np.linspace(t[0], t[-1], _SURVEY // 2))
        few = np.union1d(evenly_spaced, np.arange(0, len(t), 1 + 2 * len(t) // _SURVEY))
        levels = ControlHamiltonian(self.instance, t[few], points[:, few])
        elsewhere = levels.own[:, :: 1 + len(few) // _ELSEWHERE]
        count = _TRIALS_PER_CONTROL * int(self.searched.sum())
        trials = np.hstack([elsewhere, spread(levels.lower, levels.upper, count).T])
        narrow = levels.narrow_minima(self.noise)[:, None]
        found = self._best(levels, np.hstack([trials[..., None].repeat(len(few), axis=2), narrow]))
        if not (found.savings > -np.inf).any():
            return Rivals(points[:0], np.zeros(len(t)))
        refined = self._refined(t[few], points[:, few], found)
        after = np.searchsorted(few, np.arange(len(t)))
        beside = found.controls[:, [np.maximum(after - 1, 0), after]]
        anywhere = np.hstack([elsewhere, refined])[..., None].repeat(len(t), axis=2)
        levels = ControlHamiltonian(self.instance, t, points)
        controls, savings = self._best(levels, np.hstack([beside, anywhere]))
        return Rivals(controls, np.maximum(savings, 0))

    def _refined(self, t: np.ndarray, points: np.ndarray, rivals: Rivals) -> np.ndarray:
        """Of the other minima, at the times when they come nearest to being the lowest.

        Each is found by a pattern search on a shrinking box.
        """
        savings = rivals.savings
        around = np.concatenate([[-np.inf], savings, [-np.inf]])
        tops = np.flatnonzero((savings > around[:-2]) & (savings >= around[2:]))
        tops = tops[np.argsort(-savings[tops])[:_REFINED]]
        levels = ControlHamiltonian(self.instance, t[tops], points[:, tops])
        best = rivals.controls[:, tops]
        ones, columns = self.searched.astype(float), np.arange(len(tops))
        pattern = np.vstack([0 * ones, spread(-ones, ones, _PATTERN * int(ones.sum()))]).T[
            ..., None
        ]
        size = abs(best - levels.own).max(0) / 4
        for _ in range(_SHRINKINGS):
            trials = levels.clipped(levels.projected(best[:, None] + size * pattern))
            best, size = trials[:, levels(trials).argmin(0), columns], size / 3
        return best

    def _best(self, levels: ControlHamiltonian, trials: np.ndarray) -> Rivals:
        """The savings are −∞ where none of the lowest trials is near another minimum.

        A ridge can be too narrow to see, so a long fall that is not convex counts as one. A short
        one never counts if a linear control moves, since a singular arc leaves a little to gain.
        """
        own, columns = levels.own[:, None], np.arange(len(levels.level))
        trials = levels.clipped(
            levels.projected(np.where(self.searched[:, None, None], trials, own))
        )
        lowest = np.argsort(levels(trials), axis=0)[: max(trials.shape[1] // 4, _REFINED)]
        trials, heights = self._walk(levels, trials[:, lowest, columns])
        with np.errstate(invalid="ignore"):
            falls = heights[0] - heights[1]
            chords = heights[0] - _ALONG[2:, None, None] * falls
            steep = (falls > _LONG * self.noise) & (heights[2:] > chords + self.noise).any(0)
            switched = (trials != own)[self.linear].any(0)
            ridged = self._ridged(heights) & ~(switched & (abs(falls) < _LONG * self.noise))
            # The far side of a plateau is no other minimum than its near edge.
            plain = np.where(steep | ridged | np.isnan(falls), -np.inf, falls).max(0)
            steep &= ~(abs(falls - plain) <= 1e-3 * abs(falls) + self.noise)
        savings = np.where((steep | ridged) & (falls < np.inf), falls, -np.inf)
        best = savings.argmax(0)
        return Rivals(trials[:, best, columns], savings[best, columns])

    def _walk(
        self, levels: ControlHamiltonian, trials: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Go straight towards trials (controls, trials, points): the ends, and ℋ on the way."""
        n, own = len(self.instance.problem.states), levels.own[:, None]
        steps = np.where(self.searched[:, None, None], trials - own, 0)
        for k in self.instance.turns:
            steps[k - n] = (steps[k - n] + np.pi) % (2 * np.pi) - np.pi
        ways = own[:, None] + _ALONG[:, None, None] * steps[:, None]
        if self.instance.problem.path_equalities:  # follow them, unless the way leaves them far
            onto = levels.projected(ways)
            ways = np.where(abs(onto - ways).max(0) < 0.3 * abs(steps).max(0), onto, ways)
        heights = levels(ways)
        near = (abs(steps) <= _APART * abs(own).max(2, keepdims=True)).all(0)
        heights[2:][near & (heights[2:] == np.inf)] = -np.inf
        return ways[:, 1], heights

    def _ridged(self, levels: np.ndarray) -> np.ndarray:
        return levels[2:].max(0) > levels[:2].max(0) + self.noise


def _suspects(
    problem: ControlProblem, terms: tuple[Node, ...]
) -> tuple[np.ndarray, np.ndarray, ThreadedFunction]:
    """The controls that may have several minima, and any that may unless ℋ is convex on the path.

    The last are those in which ℋ is quadratic, and its Hessian by them is the third result.
    Controls that neither ℋ nor a constraint couples are judged apart.
    """
    n, graphs = len(problem.states), problem.derived(Graphs)
    count, controls = len(graphs.inputs), graphs.variables[n:]
    hamiltonian = sum(map(operator.mul, inputs(n, count), terms[1:]), terms[0])
    equalities = terms[1 + n :][: len(problem.path_equalities)]
    limits = [*terms[1 + n :][: len(graphs.along) - 1 - n], *(-c for c in equalities)]
    slopes = gradients([hamiltonian], controls, limits=False)[0]
    groups = [{k} for k in controls]
    for read in (
        *(inputs_read([x]) | {k} for k, x in zip(controls, slopes, strict=True)),
        *(inputs_read([c]) for c in limits),
    ):
        joined = set().union(*(x for x in groups if x & read))
        groups = [x for x in groups if not x & read] + [joined] * bool(joined)
    searched, quadratic = set[int](), set[int]()
    for group in map(sorted, groups):
        if not all(_is_convex(c, group) for c in limits):
            searched.update(group)
        elif not _is_convex(hamiltonian, group):
            curvatures = gradients([slopes[k - n] for k in group], group, limits=False)
            fixed = inputs_read(x for row in curvatures for x in row).isdisjoint(group)
            (quadratic if fixed and _is_smooth(hamiltonian, group) else searched).update(group)
    hessian = gradients([slopes[k - n] for k in sorted(quadratic)], sorted(quadratic), limits=False)
    return (
        np.isin(controls, [*searched]),
        np.isin(controls, [*quadratic]),
        ThreadedFunction([x for row in hessian for x in row], count + n),
    )


def _is_smooth(level: Node, varied: list[int]) -> bool:
    if not any(map(is_switch, dependents([level], varied))):
        return True
    first = 1 + max(inputs_read([level]) | {*varied})
    arguments = (x.argument for x in freeze([level], varied, first).switches)
    return inputs_read(arguments).isdisjoint(varied)


def _is_convex(level: Node, varied: list[int]) -> bool:
    """Whether interval bounds on its Hessian show that, whatever the other inputs are."""
    if not _is_smooth(level, varied):
        return False
    hessian = gradients(gradients([level], varied, limits=False)[0], varied, limits=False)
    if all(x.value == 0 for row in hessian for x in row):
        return True
    bounds = Bounds({stretch("input", k): ANYWHERE for k in inputs_read([level])})
    ends = evaluate(Program([end for row in hessian for x in row for end in bounds(x)]), [])
    low, high = ends.reshape(len(varied), -1, 2).T
    with np.errstate(all="ignore"):
        radii = (high - low) / 2
        np.fill_diagonal(radii, 0)
        least = low + radii - np.diag(radii.sum(1))
    return bool(np.isfinite(least).all() and np.linalg.eigvalsh(least)[0] >= 0)
