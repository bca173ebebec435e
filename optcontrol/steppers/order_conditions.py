"""Butcher's order conditions: the order of a tableau, and the digits that it was typed without."""

from __future__ import annotations

from collections.abc import Iterator
from decimal import Decimal

import numpy as np

_HIGHEST_ORDER = 12
_TOLERANCE = 1e-7  # of a condition, in proportion
_COARSEST, _FINEST = 1e-6, 1e-13  # the last digit of a number that was rounded by hand
_EXACT = 1e-14  # what is left of a condition once the digits are restored


def _defects(a: np.ndarray, b: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """b · Φ(τ) − 1/γ(τ), and γ(τ), for the rooted trees τ of each size. Tableaus may be stacked."""
    branches: list[tuple[int, np.ndarray, int]] = []  # the size, aΦ and γ of each tree so far

    def forests(size: int, first: int) -> Iterator[tuple[np.ndarray, int]]:
        if size == 0:
            yield np.ones(b.shape), 1
        for index in range(first, len(branches)):
            nodes, weight, density = branches[index]
            if nodes > size:
                break
            for other_weight, other_density in forests(size - nodes, index):
                yield weight * other_weight, density * other_density

    for size in range(1, _HIGHEST_ORDER + 1):
        trees = [(weight, size * density) for weight, density in forests(size - 1, 0)]
        defects = [(b * weight).sum(-1) - 1 / density for weight, density in trees]
        yield np.array(defects), np.array([density for _, density in trees])
        branches += [(size, (a @ w[..., None])[..., 0], density) for w, density in trees]


def order_of(a: np.ndarray, b: np.ndarray) -> int:
    for order, (defects, densities) in enumerate(_defects(a, b)):
        if not (abs(defects) * densities <= _TOLERANCE).all():
            return order
    return _HIGHEST_ORDER


def _last_digits(values: np.ndarray) -> np.ndarray:
    """The place value of each, or 0 for a number as short as 0.25, which is meant exactly."""
    written = [Decimal(repr(x)).as_tuple() for x in values.tolist()]
    places = np.array([float(f"1e{x.exponent}") for x in written])
    rounded = places <= _COARSEST
    ends_in_zeros = np.array([len(x.digits) > 4 for x in written])
    return np.where(rounded, places, ends_in_zeros * places.max(where=rounded, initial=0))


def restore_digits(table: np.ndarray, error_is_difference: bool) -> np.ndarray:
    """Move each rounded coefficient, within its last digit, to meet as many conditions as can be.

    The table has the rows of a, then b, and perhaps b_error. Equal coefficients stay equal.
    """
    stages = table.shape[1]
    values, places = np.unique(abs(table), return_inverse=True)
    digits = _last_digits(values)
    if not (digits >= _FINEST * np.maximum(values, 1)).any():
        return table
    # A unit of each last digit, as an imaginary part, gives the conditions' derivatives.
    moves = np.sign(table) * np.diag(digits)[:, places.reshape(table.shape)]
    moved = table + 1j * moves
    a, b, second = moved[:, :stages], moved[:, stages], moved[:, stages + 1 :].swapaxes(0, 1)
    weights = [b, *(b - x if error_is_difference else x for x in second)]
    met, shift = np.zeros((0, len(values)), complex), np.zeros(len(values))
    slack = max(_EXACT, digits.max() ** 2)  # the conditions are linearised
    for row in weights:
        for defects, _ in _defects(a, row):
            trial = np.vstack([met, defects])
            slopes, residuals = trial.imag, np.median(trial.real, 1)
            system = np.vstack([slopes / slack, np.eye(len(values))])
            found = np.linalg.lstsq(system, np.append(-residuals / slack, 0 * shift))[0]
            if abs(found).max() > 2 or abs(slopes @ found + residuals).max() > 1e3 * slack:
                break
            met, shift = trial, found
    if abs(np.median(met.real, 1)).max(initial=0) <= _EXACT:  # short, but exact: 393/640
        return table
    return table + np.tensordot(shift, moves, 1)
