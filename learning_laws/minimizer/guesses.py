"""Paths from which Newton's method sets out."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import sympy as sp

import optcontrol as oc
from learning_laws.arguments import GivenGuess, weights_of
from learning_laws.laws.law import Law
from learning_laws.minimizer.motion import Motion
from learning_laws.minimizer.problem import Problem
from optcontrol.calculus import Jet, gradient

_MOST_INTERVALS = 30
_DESCENT_TIME = 100
_MOST_STEPS = 5000


class Guess(NamedTuple):
    derivatives: Callable[[np.ndarray], np.ndarray]
    """From times to (q, q̇, …) as (…, orders, weights), for as many orders as are known."""
    mesh: np.ndarray

    @classmethod
    def of(
        cls, solution: oc.Solution | oc.BoundaryValueSolution, motion: Motion, mesh: np.ndarray
    ) -> Guess:
        """From a solution of a motion's system."""
        return cls(lambda t: motion.derivatives(np.asarray(solution(t))), mesh)

    def weights(self, times: np.ndarray) -> np.ndarray:
        """q, as (times, weights)."""
        return self.derivatives(times)[:, 0]


def given(problem: Problem, guess: GivenGuess) -> Guess:
    """The user's weights, or function from the time to weights."""
    function = guess if callable(guess) else lambda t: guess
    at_one = np.vectorize(
        lambda t: weights_of("guess", function(float(t)), problem.like.shape)[None],
        signature="()->(orders,weights)",
    )
    return Guess(at_one, np.linspace(*problem.span, _MOST_INTERVALS // 2))


def automatic(problem: Problem) -> Guess:
    """A path that one forward integration gives.

    A kernel that decays weighs the present most, so its minimiser is near a causal law: the
    Euler–Lagrange equation with each d/dt of a momentum neglected beside ḣ/h, which is
    Σₖ (−ḣ/h)ᵏ ∂L/∂q⁽ᵏ⁾ = 0. For action 22 that is equation 26. Other kernels pull the path towards
    a minimum of the potential, which steepest descent finds.
    """
    action, (start, end) = problem.action, problem.span
    jet = Jet(action.coordinates)
    lagrangian = jet.to_symbols(action.lagrangian)
    causal, descent = [], []
    for q, order in jet.orders(lagrangian).items():
        slopes = gradient(lagrangian, [jet.symbol(q, k) for k in range(order + 1)])
        rest = {x: sp.S.Zero for x, (_, k) in jet.variables(slopes[0]).items() if k}
        causal.append(sp.Add(*((-problem.growth) ** k * x for k, x in enumerate(slopes))))
        descent.append((end - start) / _DESCENT_TIME * jet.symbol(q, 1) + slopes[0].xreplace(rest))
    for equations in [causal, descent] if problem.growth_samples.max() < 0 else [descent]:
        with suppress(ValueError, oc.SolverError):  # a law that cannot be run is no guess
            return _along(problem, Law(list(map(jet.to_functions, equations)), action.coordinates))
    return given(problem, problem.start[0])


def _along(problem: Problem, law: Law) -> Guess:
    motion = problem.motion(law)
    start = motion.state(problem.start)
    options = {"rtol": 1e-4, "dense": True, "max_steps": _MOST_STEPS, **motion.options}
    flow = oc.solve(motion.system, problem.span, start, **options)
    chosen = np.linspace(0, len(flow.t) - 1, min(_MOST_INTERVALS, len(flow.t) // 2) + 1)
    return Guess.of(flow, motion, flow.t[chosen.round().astype(int)])
