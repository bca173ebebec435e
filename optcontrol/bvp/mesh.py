"""The first mesh, and its refinement."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from optcontrol.bvp.problem import TwoPointProblem

_THIN = 8  # a layer is this many times thinner than its interval before the mesh is graded
_MOST_PARTS = 4


def with_breakpoints(mesh: np.ndarray, breakpoints: np.ndarray) -> np.ndarray:
    """Add the breakpoints, in place of any nodes that only rounding tells from them."""
    hair = 64 * np.spacing(abs(mesh).max())
    above = np.searchsorted(breakpoints, mesh).clip(1, len(breakpoints) - 1)
    distance = np.minimum(abs(mesh - breakpoints[above]), abs(mesh - breakpoints[above - 1]))
    return np.union1d(mesh[distance > hair], breakpoints)


def with_layers(
    mesh: np.ndarray,
    breakpoints: np.ndarray,
    problem: TwoPointProblem,
    guess: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """Grade the mesh wherever the field can have a boundary layer.

    A mode exp(λt) that decays quickly shows just after a breakpoint, and one that grows quickly
    just before. Gauss collocation does not damp a layer that it cannot resolve, so the error would
    appear everywhere and give the refinement no hint of its source.
    """
    added, places = [mesh], np.searchsorted(mesh, breakpoints)
    for side, indices in ((1, places[:-1]), (-1, places[1:])):
        ends, lengths = mesh[indices], abs(mesh[indices + side] - mesh[indices])
        inside = ends + side * lengths / 64
        states = guess(inside)
        blocks, n = problem.jacobians(inside, states).tocsr(), states.shape[1]
        for k, (end, length) in enumerate(zip(ends, lengths, strict=True)):
            matrix = blocks[k * n : (k + 1) * n, k * n : (k + 1) * n].toarray()
            # The norm of a power bounds the eigenvalues, at a small part of their cost.
            bound = np.linalg.norm(np.linalg.matrix_power(length / _THIN * matrix, 8), 1)
            if bound <= 1 or not np.isfinite(matrix).all():
                continue
            decay = length * (-side * np.linalg.eigvals(matrix).real).max()
            if decay > _THIN:
                added.append(end + side * length * 0.5 ** np.arange(1, np.log2(4 * decay)))
    return np.unique(np.concatenate(added))


def parts_for(errors: np.ndarray, order: int) -> np.ndarray:
    """How to cut intervals with these local errors, in units of the tolerance.

    Errors far below the worst wait, since they are often only its echo.
    """
    worst = errors.max()
    goal = max(min(0.5, worst / 4), worst / _MOST_PARTS**order)
    return np.ceil((errors / goal) ** (1 / order)).clip(1, _MOST_PARTS).astype(int)
