"""A continuous problem over one interval with the control held, as one step of a discrete problem.

With z = (y, 1, u) the motion is ż = Fz. The step is Φ, and its cost is W, where

    Φ̇ = FΦ,    Ẇ = Φᵀ cost Φ,    from Φ = I and W = 0.

Where the system is unstable, the best control all but cancels its growth, and W would lose the
digits of what is left. So the interval is cut into pieces that grow little, and these are joined in
an orthonormal basis of the motions, in which nothing grows.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.linalg import expm, matrix_balance

from optcontrol._core.errors import SolverError
from optcontrol._solve import solve
from optcontrol.control.lqr.continuous import FEWEST_STEPS
from optcontrol.control.lqr.linear_quadratic import Coefficients, LinearQuadratic

_GROWTH_OF_A_PIECE, _MOST_GROWTH = 3, 34  # e-foldings


class _Piece(NamedTuple):
    """Each motion has coordinates w. It runs from z = `first` w to `last` w, for wᵀ `cost` w."""

    first: np.ndarray
    last: np.ndarray
    cost: np.ndarray


def held(c: Coefficients, dt: float) -> Coefficients:
    """The step of constant coefficients."""
    count = _count_pieces(c, dt)
    return _step([_exact_piece(c, dt / count)] * count, c, dt)


def transition(c: Coefficients, dt: float) -> Coefficients:
    """The same with only its dynamics to be relied on, but always in the control itself."""
    piece = _exact_piece(c, dt)
    return Coefficients(piece.last[: len(c.A)], piece.cost)


def sampled(
    model: LinearQuadratic, start: float, end: float, dt: float, rtol: float
) -> Callable[[float], Coefficients]:
    """From the time of a sample within the span to the step that begins there."""
    if model.constant:
        step = held(model.at(start), dt)
        return lambda t: step
    impulses, knots = model.impulses(start, end), model.breakpoints(start, end)
    n, size = model.at(start).dynamics.shape

    def rate(t: float, pair: np.ndarray) -> np.ndarray:
        c, step = model.at(t), pair[0]
        return np.stack([_field(c) @ step, step.T @ c.cost @ step])

    def integrated(begins: float, ends: float) -> _Piece:
        costs = {x.t: x.cost for x in impulses if begins < x.t <= ends}
        pair = np.stack([np.eye(size), np.zeros((size, size))])
        for first, last in pairwise(sorted({begins, *costs, ends})):
            pair = solve(
                rate,
                (first, last),
                pair,
                rtol=rtol,
                max_step=(end - start) / FEWEST_STEPS,
                breakpoints=knots[(first <= knots) & (knots <= last)],
                t_eval=[last],
                backend="numpy",
            ).y_final.copy()
            if last in costs:
                pair[1] += pair[0, : n + 1].T @ costs[last] @ pair[0, : n + 1]
        return _Piece(np.eye(size), *pair)

    def from_time(t: float) -> Coefficients:
        # The same sum as gives the next sample's time, so that no impulse falls in between.
        following = min(end, start + round((t - start) / dt + 1) * dt)
        middle = model.at((t + following) / 2)
        times = np.linspace(t, following, 1 + _count_pieces(middle, dt)).tolist()
        return _step([integrated(*ends) for ends in pairwise(times)], middle, dt)

    return from_time


def _count_pieces(c: Coefficients, dt: float) -> int:
    growth = np.linalg.eigvals(c.A).real.max() * dt
    if growth > _MOST_GROWTH:
        raise SolverError(
            f"Within dt = {dt:g} the system grows past the precision of float64, so that no "
            "rounded control could hold it. Take a shorter dt."
        )
    return max(1, math.ceil(growth / _GROWTH_OF_A_PIECE))


def _exact_piece(c: Coefficients, length: float) -> _Piece:
    """By one matrix exponential (Van Loan, 1978).

    That holds exp(−Fᵀ t), which overflows for a fast stable mode. So it is taken over a fraction
    of the length, which is then doubled.
    """
    field, size = _field(c), len(c.cost)
    fastest = np.linalg.norm(matrix_balance(c.A, permute=False)[0], 1)
    doublings, unit = max(0, math.frexp(fastest * length)[1]), abs(c.cost).max() or 1.0
    joint = np.block([[-field.T, c.cost / unit], [np.zeros((size, size)), field]])
    joint = expm(joint * math.ldexp(length, -doublings))
    step = joint[size:, size:]
    cost = unit * step.T @ joint[:size, size:]
    for _ in range(doublings):
        step, cost = step @ step, cost + step.T @ cost @ step
    return _Piece(np.eye(size), step, cost)


def _step(pieces: list[_Piece], c: Coefficients, dt: float) -> Coefficients:
    """Of several pieces, in (y, 1) and the m coordinates that those leave free."""
    n = len(c.A)
    if len(pieces) == 1:
        return Coefficients(pieces[0].last[:n], (pieces[0].cost + pieces[0].cost.T) / 2)
    sizes = _sizes(c, dt)[:, None]
    scaled = [_Piece(x.first, x.last * sizes.T / sizes, x.cost * sizes * sizes.T) for x in pieces]
    first, last, cost = reduce(_joined, scaled)
    free = _null_space(first[: n + 1])
    basis = np.linalg.inv(np.vstack([first[: n + 1], free.T])) / sizes.T
    cost, controls = basis.T @ cost @ basis, (sizes * first @ basis)[n + 1 :]
    return Coefficients((sizes * last @ basis)[:n], (cost + cost.T) / 2, controls=controls)


def _sizes(c: Coefficients, dt: float) -> np.ndarray:
    """Of (y, 1, u), such that each moves the states about as much as they move one another."""
    balanced, (states, _) = matrix_balance(c.A, permute=False, separate=True)
    pushes = abs(c.dynamics[:, len(states) :] / states[:, None]).max(0)
    rate = np.linalg.norm(balanced, 1) + 1 / dt
    return np.append(states, rate / np.where(pushes > 0, pushes, rate))


def _joined(before: _Piece, after: _Piece) -> _Piece:
    early, late = np.split(_null_space(np.hstack([before.last, -after.first])), 2)
    cost = early.T @ before.cost @ early + late.T @ after.cost @ late
    return _Piece(before.first @ early, after.last @ late, cost)


def _null_space(rows: np.ndarray) -> np.ndarray:
    """Orthonormal columns. The rows count as independent, however nearly they are not."""
    return np.linalg.qr(rows.T, "complete")[0][:, len(rows) :]


def _field(c: Coefficients) -> np.ndarray:
    return np.vstack([c.dynamics, np.zeros((len(c.cost) - len(c.A), len(c.cost)))])
