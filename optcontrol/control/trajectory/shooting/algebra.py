"""The banded linear algebra of multiple shooting: Newton's step, and Jacobi's condition."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
from scipy.linalg.lapack import dgbsv, dpbtrf

_TRANSITION_ERROR = 1e-4  # how far a transition matrix may be from symplectic
_RIGID = 1e8  # the weight of a constraint, against a cost near 1


def newton_step(transitions: np.ndarray, jumps: np.ndarray, end: np.ndarray, n: int) -> np.ndarray:
    """Solve δzₖ₊₁ = Φₖ δzₖ + jumpₖ, with δy₀ = 0 and the end's conditions linearised.

    `end` has rows (residual, gradient by the last node and the multipliers). The result holds
    every node and then the multipliers, and is NaN if the system is singular.
    """
    count, size = jumps.shape
    below, above, blank, inner, last = _band(count, size, n, end.shape[1] - 1)
    band = blank.copy()
    entries = band.reshape(-1)
    entries[inner], entries[last] = transitions, end[:, 1:]
    residuals = np.concatenate([np.zeros(n), jumps, end[:, 0]], axis=None)
    *_, step, singular = dgbsv(below, above, band.T, -residuals, True, True)
    return step * np.nan if singular else step


@lru_cache(maxsize=32)
def _band(
    count: int, size: int, n: int, width: int
) -> tuple[int, int, np.ndarray, np.ndarray, np.ndarray]:
    """The bandwidths, the constant entries in LAPACK's storage, and the places of the others."""
    below, above, total = max(n + size, width) - 1, max(size, width - 1) - n, count * size + width
    height = 2 * below + above + 1

    def place(row: np.ndarray, column: np.ndarray) -> np.ndarray:
        return column * height + below + above + row - column

    blank, joints = np.zeros((total, height)), np.arange(count * size)
    blank.flat[place(np.arange(n), np.arange(n))] = 1
    blank.flat[place(n + joints, size + joints)] = -1
    arcs, final = joints.reshape(count, size), np.arange(count * size, total)
    inner = place(n + arcs[:, :, None], arcs[:, None])
    return below, above, blank, inner, place(final[n:, None], final)


def has_no_conjugate_point(
    transitions: np.ndarray, hessian: np.ndarray, normals: np.ndarray
) -> bool:
    """Whether the second variation is positive, given the arcs' symplectic transition matrices.

    An arc with blocks [[A, B], [C, D]] that goes from δy to δy′ costs at least δyᵀQ δy + rᵀG⁻¹r,
    where Q = −D⁻¹C, G = −BD⁻¹ and r = δy′ − D⁻ᵀδy. The sum over the arcs and the end is a banded
    quadratic form in the states at the nodes. Adding a little to G, and charging for the end's
    constraints instead of imposing them, both lower it: success is a sufficient condition.
    """
    count, n = len(transitions), transitions.shape[1] // 2
    try:
        inverse = np.linalg.inv(transitions[:, n:, n:])
        reach = -transitions[:, :n, n:] @ inverse
        reach, diagonal = (reach + reach.mT) / 2, np.arange(n)
        own = abs(reach[:, diagonal, diagonal])
        margin = _TRANSITION_ERROR * (own + 0.01 * own.max(1, keepdims=True)) + 1 / _RIGID
        reach[:, diagonal, diagonal] += margin
        factor = np.linalg.cholesky(reach)
    except np.linalg.LinAlgError:
        return False
    whitening = np.linalg.inv(factor)
    root = np.concatenate([-whitening @ inverse.mT, whitening], axis=2)
    forms = root.mT @ root
    forms[:, :n, :n] -= inverse @ transitions[:, n:, :n]
    final = hessian + normals.T * (_RIGID / (np.vecdot(normals, normals) + 1e-200)) @ normals
    places, total = _lower_band(count, n, len(final))
    band = np.bincount(places, np.concatenate([forms, final], axis=None), 2 * n * total + 1)
    factor, failed = dpbtrf(band[:-1].reshape(total, 2 * n)[n:].T, lower=True)
    return not failed and bool(np.isfinite(factor[0]).all())


@lru_cache(maxsize=32)
def _lower_band(count: int, n: int, width: int) -> tuple[np.ndarray, int]:
    """Where the entries of the arcs' and the end's forms go. Upper ones go to a spare place."""
    total = count * n + width

    def places(index: np.ndarray) -> np.ndarray:
        row, column = index[..., :, None], index[..., None, :]
        return np.where(row >= column, 2 * n * column + row - column, 2 * n * total).ravel()

    arcs = n * np.arange(count)[:, None] + np.arange(2 * n)
    return np.append(places(arcs), places(np.arange(count * n, total))), total
