"""The Euler–Lagrange equations as a boundary-value problem."""

import numpy as np

import optcontrol as oc
from learning_laws.minimizer.guesses import Guess
from learning_laws.minimizer.problem import Problem

_SMALLEST = 1e-30


def stationary(
    problem: Problem,
    guess: Guess,
    rtol: float,
    max_intervals: int | None = None,
) -> oc.BoundaryValueSolution:
    """Solve the law, with the start fixed and the natural conditions at the end."""
    motion = problem.own_motion
    start = motion.state(problem.start)
    kept = motion.places[np.arange(len(motion.places))[:, None] < problem.orders]
    size = _size(problem, guess)
    solution = oc.solve_bvp(
        motion.system,
        problem.span,
        motion.fixed({i: start[i] for i in kept.tolist()}),
        motion.vanishing(problem.law.boundary_conditions, problem.span[1]),
        guess=lambda t: motion.state(guess.derivatives(t[:, 0])),
        vectorized=True,
        mesh=guess.mesh,
        rtol=rtol,
        atol=_tolerance(problem, rtol * size),
        max_intervals=max_intervals,
        **motion.options,
    )
    found = Guess.of(solution, motion, solution.mesh)
    if _SMALLEST < _size(problem, found) < size / 10:  # the guess made the tolerance too loose
        return stationary(problem, found, rtol, max_intervals)
    return solution


def _size(problem: Problem, path: Guess) -> float:
    return max(abs(path.weights(path.mesh)).max(), abs(problem.start[0]).max()) or 1.0


def _tolerance(problem: Problem, error: float) -> np.ndarray:
    """An absolute tolerance for each state, from the error allowed in a weight.

    Derivatives beyond those in the Lagrangian's start change on the kernel's own time scale.
    """
    motion, (start, end) = problem.own_motion, problem.span
    slow = 1 / (end - start)
    fast = max(slow, np.median(abs(problem.growth_samples)))
    powers = np.arange(len(motion.places))[:, None]
    rates = slow ** np.minimum(powers, problem.orders) * fast ** (powers - problem.orders).clip(0)
    return motion.state(error * rates)
