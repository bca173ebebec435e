"""Descent on whole paths, for actions that are not convex near the first guess.

Each step minimises the action with pull · ‖q − anchor(t)‖²/2 added to its Lagrangian, where the
anchor is the last path. That is an implicit step of the paper's equation 5, and the pull is kept
just strong enough to make the step convex, as in the method of Levenberg and Marquardt.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import sympy as sp

import optcontrol as oc
from learning_laws.minimizer.guesses import Guess
from learning_laws.minimizer.problem import Problem
from learning_laws.minimizer.second_variation import SecondVariation
from learning_laws.minimizer.stationary import stationary

_MOST_STEPS = 80
_RTOL = 1e-3
# Lengths of a step, relative to the largest weight.
_SETTLED, _STUCK = 2e-2, 1e-10
# Weights that grow by this factor show that the action has no lower bound.
_RUNAWAY = 1e6


def convex_guesses(problem: Problem, path: Guess) -> Iterator[Guess]:
    """Descend from a path, and yield those from which Newton's method promises a minimum."""
    variation = SecondVariation.along(problem, path)
    if variation.is_positive():
        yield path
    steps, knots = _Steps(problem), path.mesh
    pull, settled, most_intervals = variation.curvature, _SETTLED, None
    bound = _RUNAWAY * max(1.0, abs(path.weights(knots)).max())
    for _ in range(_MOST_STEPS):
        while 0 < pull < 2 * variation.curvature and not variation.is_positive(pull / 2):
            pull *= 2
        if not (0 < pull < 100 * variation.curvature and variation.is_positive(pull)):
            return
        if (following := steps.take(path, knots, pull, most_intervals)) is None:
            pull *= 4
            continue
        after = SecondVariation.along(problem, following)
        if not after.is_positive(pull):
            pull *= 4
            continue
        weights = following.weights(knots)
        size, moved = abs(weights).max(), abs(weights - path.weights(knots)).max()
        path, variation, pull, most_intervals = following, after, pull / 4, 2 * len(following.mesh)
        if moved <= settled * size and variation.is_positive():
            # Newton's method fails quickly on a bounded mesh, where the final solve would refine.
            if free := steps.take(path, knots, 0.0, most_intervals):
                yield free
            settled = moved / size / 2
        if moved <= _STUCK * size or size > bound:
            return


class _Steps:
    """The penalised problem, whose law is derived once."""

    def __init__(self, problem: Problem) -> None:
        action, self._pull = problem.action, sp.Symbol("[pull]")
        self._anchors = {q: sp.Function(f"[{q.name}]")(action.time) for q in action.coordinates}
        penalty = sp.Add(*(self._pull * (q - x) ** 2 / 2 for q, x in self._anchors.items()))
        action = replace(action, lagrangian=action.lagrangian + penalty)
        self._problem = replace(problem, action=action, law=action.law(problem.span))

    def take(
        self, path: Guess, knots: np.ndarray, pull: float, most_intervals: int | None
    ) -> Guess | None:
        """The next path, or None if Newton's method does not find it."""
        weights = path.weights(knots)
        columns = weights.T if self._problem.loss is None else [weights]
        signals = (oc.Signal(knots, column, kind="cubic") for column in columns)
        anchors = dict(zip(self._anchors.values(), signals, strict=True))
        problem = replace(
            self._problem, inputs={**self._problem.inputs, self._pull: pull, **anchors}
        )
        try:
            solution = stationary(problem, path, _RTOL, most_intervals)
        except oc.SolverError:
            return None
        return Guess.of(solution, problem.own_motion, solution.mesh)
