"""The forms that a guess may take, as one function from times (k,) to states (k, n)."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from scipy.interpolate import make_interp_spline

from optcontrol._core.arrays import as_array, by_label, to_host
from optcontrol._core.types import Array, ArrayLike, ExprLike, Floats, Key
from optcontrol.bvp.problem import Conditions, TwoPointProblem
from optcontrol.bvp.solution import BoundaryValueSolution
from optcontrol.graph.from_sympy import to_program
from optcontrol.integrate.output.solution import Solution
from optcontrol.integrate.posing.binding import initial_state, state_keys
from optcontrol.integrate.posing.inputs import evaluate
from optcontrol.systems.callables import System
from optcontrol.systems.ode import ODE

Guess = Callable[[np.ndarray], np.ndarray]
Earlier = Solution | BoundaryValueSolution
GivenGuess: TypeAlias = (
    "ArrayLike | Mapping[Key, ExprLike] | Callable[..., ArrayLike] | Earlier | None"
)


def first_state(guess: GivenGuess, start: Floats) -> Array:
    """A state of the guess's own kind and size, which is how a callable's are known."""
    if guess is None or isinstance(guess, Mapping):
        raise TypeError("A callable needs guess=, as an array or a function of the time.")
    if isinstance(guess, Solution | BoundaryValueSolution):
        guess = guess.y
    state = as_array(guess(start) if callable(guess) else guess, "The guess")
    return state[0] if state.ndim > 1 else state.reshape(-1)


def as_function(
    guess: GivenGuess,
    mesh: np.ndarray,
    size: int,
    system: System,
    problem: TwoPointProblem,
    vectorized: bool,
) -> Guess:
    def ordered(state: Any) -> np.ndarray:
        if isinstance(system, ODE) and hasattr(state, "items"):
            state = initial_state(system, state, {}, mesh[0])
        return to_host(state, "The guess")

    if isinstance(system, ODE) and getattr(guess, "ndim", None) == 1:
        guess = by_label(guess)  # one state, of which some may be left out
    if guess is None or isinstance(guess, Mapping):
        assert isinstance(system, ODE)  # a callable's guess has given its first state
        return _by_state(guess or {}, mesh[[0, -1]], system, problem)
    if isinstance(guess, BoundaryValueSolution):
        earlier = to_host(guess.t)
        return _sized(lambda t: to_host(guess(t.clip(earlier[0], earlier[-1]))), size)
    if isinstance(guess, Solution):
        order = np.argsort(to_host(guess.t))
        return _sized(_lines(to_host(guess.t)[order], to_host(guess.y)[order]), size)
    if callable(guess) and vectorized:
        return _sized(lambda t: np.array(ordered(guess(t[:, None].copy()))), size)
    if callable(guess):
        return _sized(lambda t: np.array([ordered(guess(s)).ravel() for s in t.tolist()]), size)
    values = ordered(guess)
    if values.shape not in ((), (size,), (len(mesh), size)):
        raise ValueError(
            f"The guess has shape {values.shape}. Give one state, ({size},), or one for each time "
            f"of mesh=, ({len(mesh)}, {size})."
        )
    return _sized(_lines(mesh, np.broadcast_to(values, (len(mesh), size))), size)


def _lines(times: np.ndarray, values: np.ndarray) -> Guess:
    spline = make_interp_spline(times, values, k=1, check_finite=False)
    return lambda t: spline(t.clip(times[0], times[-1]))


def _sized(function: Guess, size: int) -> Guess:
    def checked(t: np.ndarray) -> np.ndarray:
        values = function(t)
        if values.shape != (len(t), size):
            shape = values.shape[1:] if values.shape[:-1] == t.shape else values.shape
            raise ValueError(f"The guess has shape {shape}, for {size} states.")
        if not np.isfinite(values).all():
            raise ValueError("The guess is not finite.")
        return values

    return checked


def _by_state(
    given: Mapping[Key, ExprLike], ends: np.ndarray, system: ODE, problem: TwoPointProblem
) -> Guess:
    """Expressions in the time. A state that has none runs straight between its known values."""
    size = len(system.states)
    first, last = (_fixed_values(end, size) for end in (problem.initial, problem.final))
    known = [np.where(np.isnan(a), b, a) for a, b in ((first, last), (last, first))]
    straight = _lines(ends, np.nan_to_num(known))
    given = state_keys(system).spread(given)
    columns = list(map(system.equations.states.index, given))
    program = to_program([system.in_symbols(x) for x in given.values()], [system.time])

    def function(t: np.ndarray) -> np.ndarray:
        values = straight(t)
        values[:, columns] = evaluate(program, [t])
        return values

    return _sized(function, size)


def _fixed_values(conditions: Conditions, size: int) -> np.ndarray:
    """The value of each component that a linear condition holds alone, and otherwise NaN."""
    values, zero = np.full(size, np.nan), np.zeros(size)
    slopes, elsewhere = conditions.slopes(zero), conditions.slopes(zero + 1)
    for value, slope, other in zip(conditions.values(zero), slopes, elsewhere, strict=True):
        if np.count_nonzero(slope) == 1 and (slope == other).all():
            values[slope != 0] = -value / slope.sum()
    return values
