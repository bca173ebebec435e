"""The second-order check of a solution of the nonlinear program."""

from __future__ import annotations

import numpy as np
from scipy.linalg.lapack import dsysv

from optcontrol.control.trajectory.collocation.program import NonlinearProgram
from optcontrol.control.trajectory.collocation.uno import Iterate

_FLAT = 1e-6  # curvature that is less negative than this, in scaled units, counts as none
_TINY = 1e-12  # the least slack or multiplier that is divided by
_GIVE = 1e-18  # of an equality, so that redundant ones leave the matrix regular


def is_minimum(program: NonlinearProgram, iterate: Iterate) -> bool:
    """Whether the Lagrangian curves upward along every direction that the constraints allow.

    It does if the KKT matrix has no more negative eigenvalues than there are constraints (Nocedal
    and Wright, Numerical Optimization, theorem 16.3). Inequalities weigh in by their multiplier
    over their slack, as in the barrier. The intervals are eliminated from the last to the first,
    and the inertias of the pivots add up (Haynsworth).
    """
    n, count, size = program.n, program.intervals, len(iterate.x)
    rows, columns, entries = _kkt(program, iterate)
    per_interval = program.nodes.rows[1:].size // count
    own_rows = size + np.arange(count * per_interval).reshape(count, -1)
    border = np.r_[n + count * program.stride : size, size + program.end.rows[1:, 0] - 1]
    fronts = np.hstack(
        [program.windows[: n + program.stride].T, own_rows, np.tile(border, (count, 1))]
    )
    width = fronts.shape[1]
    kept = np.r_[:n, width - len(border) : width]
    carried = np.r_[program.stride : program.stride + n, width - len(border) : width]
    pivot = slice(n, width - len(border))

    stage = np.full(size + len(program.floor), -1)
    stage[fronts[:, pivot]] = np.arange(count)[:, None]
    owner = np.maximum(np.maximum(stage[rows], stage[columns]), 0)
    order = np.argsort(owner, kind="stable")
    shares = np.split(order, np.searchsorted(owner[order], np.arange(1, count)))
    place, schur, negative = np.empty_like(stage), np.zeros((len(kept), len(kept))), 0
    for front, share in zip(fronts[::-1], shares[::-1], strict=True):
        place[front] = np.arange(width)
        flat = place[rows[share]] * width + place[columns[share]]
        matrix = np.bincount(flat, entries[share], width**2).reshape(width, width)
        matrix[carried[:, None], carried] += schur
        factors, swaps, solved, _ = dsysv(matrix[pivot, pivot], matrix[pivot, kept])
        negative += _negative_pivots(factors, swaps)
        schur = matrix[kept[:, None], kept] - matrix[kept, pivot] @ solved
    factors, swaps, *_ = dsysv(schur, schur)
    return negative + _negative_pivots(factors, swaps) <= len(program.floor)


def _negative_pivots(factors: np.ndarray, swaps: np.ndarray) -> int:
    """Each 2 × 2 pivot of Bunch and Kaufman has one eigenvalue of either sign."""
    return int((factors.diagonal()[swaps > 0] < 0).sum() + (swaps < 0).sum() // 2)


def _kkt(program: NonlinearProgram, iterate: Iterate) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows, columns and entries, with repeats to be summed."""
    x, multipliers, (lower, upper) = iterate.x, iterate.multipliers, program.bounds
    room = np.maximum([x - lower, upper - x], _TINY)
    stiffness = np.where(lower == upper, 1 / _GIVE, (iterate.bound_multipliers / room).sum(0))
    slack = np.where(program.floor < 0, -program.constraints(x), 0)
    softness = np.maximum(slack, 0) / np.maximum(abs(multipliers), _TINY) + _GIVE
    hessian, pattern = program.hessian(x, 1.0, multipliers), program.hessian_pattern
    below = np.hstack([pattern, program.jacobian_pattern + np.array([[len(x)], [0]])])
    halved = np.where(pattern[0] == pattern[1], hessian / 2, hessian)
    entries = np.append(halved, program.jacobian(x))
    diagonal = np.arange(len(x) + len(slack))
    return (
        np.concatenate([below[0], below[1], diagonal]),
        np.concatenate([below[1], below[0], diagonal]),
        np.concatenate([entries, entries, stiffness + _FLAT, -softness]),
    )
