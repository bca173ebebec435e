"""From a checked problem to its minimiser."""

from itertools import islice

import numpy as np
import sympy as sp
from sympy.core.function import AppliedUndef

import optcontrol as oc
from learning_laws.arguments import GivenGuess
from learning_laws.minimizer import guesses
from learning_laws.minimizer.corners import require_no_corner
from learning_laws.minimizer.path import Path
from learning_laws.minimizer.problem import Problem
from learning_laws.minimizer.proximal import convex_guesses
from learning_laws.minimizer.second_variation import SecondVariation
from learning_laws.minimizer.stationary import stationary
from learning_laws.potential import V
from optcontrol.calculus import Jet, derivative

_ATTEMPTS = 4
_NO_MINIMUM = (
    "No minimum of the action was found: some variation still lowers it. An action whose kinetic "
    "energy and potential have opposite signs, as in mechanics, has none over a long span; "
    "integrate its law instead. If the loss is not convex, give a guess= nearer to a minimum."
)


def minimize(problem: Problem, guess: GivenGuess | None, rtol: float) -> Path:
    """Solve for a stationary path where the action is convex, and check that it still is there."""
    _check_inputs(problem)
    _check_kernel(problem)
    _require_convex_kinetics(problem)
    motion = problem.own_motion
    if ((motion.places >= 0).sum(0) != 2 * problem.orders).any():
        raise ValueError(
            f"The law {problem.law} is not of twice the order of its Lagrangian, whose kinetic "
            "energy is therefore degenerate. Make it strictly convex in each highest derivative."
        )
    _check_velocity(problem, problem.orders)
    first = guesses.automatic(problem) if guess is None else guesses.given(problem, guess)
    failure = oc.SolverError(_NO_MINIMUM)
    for path in islice(convex_guesses(problem, first), _ATTEMPTS):
        try:
            solution = stationary(problem, path, rtol)
        except oc.SolverError as error:
            if error.t is not None:  # no mesh resolves it, and no guess would help
                raise
            failure = error
            continue
        found = guesses.Guess.of(solution, motion, solution.mesh)
        if SecondVariation.along(problem, found).is_positive():
            return _path(problem, solution)
    raise failure


def integrate(problem: Problem, rtol: float) -> Path:
    """The path of a law that needs no condition at the end, as the limit of minimisers."""
    _require_convex_kinetics(problem)
    motion = problem.own_motion
    _check_velocity(problem, (motion.places >= 0).sum(0))
    start = motion.state(problem.start)
    # The tolerance of a step is tighter than that of the path, since errors add up.
    local = max(rtol / 100, 1e-14)
    options = {"rtol": local, "atol": local * min(1, abs(start).max() or 1), **motion.options}
    solution = oc.solve(motion.system, problem.span, start, dense=True, **options)
    return _path(problem, solution)


def _path(problem: Problem, solution: oc.BoundaryValueSolution | oc.Solution) -> Path:
    path = Path(solution, problem.own_motion.columns, problem.like)
    require_no_corner(problem, guesses.Guess.of(solution, problem.own_motion, np.unique(path.t)))
    return path


def _require_convex_kinetics(problem: Problem) -> None:
    """Legendre's condition. Under exp(−t/ε) it is all that a minimum needs as ε → 0."""
    jet = Jet(problem.action.coordinates)
    lagrangian = jet.to_symbols(problem.action.lagrangian)
    for q, order in jet.orders(lagrangian).items():
        highest = jet.symbol(q, order)
        if order and derivative(derivative(lagrangian, highest), highest).is_negative:
            raise oc.SolverError(
                "The action has no minimum: its kinetic energy is concave in "
                f"{jet.to_functions(highest)}, so ever faster motions lower it without end. "
                "Give that term a positive factor."
            )


def _check_inputs(problem: Problem) -> None:
    momenta = sp.Tuple(problem.action.kernel, *problem.law.boundary_conditions)
    functions = momenta.atoms(AppliedUndef) - {*problem.action.coordinates}
    if inputs := [x for x in functions if x.func != V]:
        raise ValueError(
            f"The input {inputs[0]} is in the kernel or the kinetic energy, where the law needs "
            "its derivatives. Write it there as an expression in the time."
        )


def _check_velocity(problem: Problem, fixed: np.ndarray) -> None:
    """`fixed` counts the derivatives of each weight that can be chosen at the start."""
    if problem.start[1, fixed < 2].any():
        raise ValueError(
            "v0 cannot be chosen where the Lagrangian holds no acceleration: the minimiser has a "
            "starting velocity of its own. Leave v0 out."
        )


def _check_kernel(problem: Problem) -> None:
    """Its sign alone is evaluated, in arbitrary precision, since it may be far beyond a float."""
    kernel, time = problem.action.kernel, problem.action.time
    values = (kernel.subs(time, t).evalf() for t in np.linspace(*problem.span, 9).tolist())
    if not (np.isfinite(problem.growth_samples).all() and all(x.is_positive for x in values)):
        raise ValueError(f"The kernel {kernel} must be positive throughout {problem.span}.")
