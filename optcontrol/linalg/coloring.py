"""Sparse Jacobians by differences, for a pattern that is given or found."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from optcontrol._core.types import Array
from optcontrol.backends.eager import EagerOperations
from optcontrol.backends.operations import Pattern
from optcontrol.linalg.differences import differences, outward_steps

_GOLDEN = (5**0.5 - 1) / 2
_JITTER = 1e-3  # of the state, so that no entry vanishes only because a component does


def uneven(size: int, number: int = 1) -> np.ndarray:
    """Numbers between 0.5 and 1.5 without any regularity that a field would share."""
    return 0.5 + number * _GOLDEN * np.arange(1, size + 1) ** 2 % 1


class Coloring:
    """Groups of columns with no row in common, which one difference serves together.

    Curtis, Powell and Reid, IMA J. Appl. Math. 13, 1974.
    """

    def __init__(self, size: int, pattern: Pattern) -> None:
        self.pattern, order = pattern, np.argsort(pattern[1], kind="stable")
        rows, starts = pattern[0][order].tolist(), pattern[1][order].searchsorted(range(size + 1))
        colors, taken = [], [0] * size  # each row's colours, as the bits of an integer
        for start, stop in pairwise(starts.tolist()):
            used = 0
            for row in (own := rows[start:stop]):
                used |= taken[row]
            lowest_free = ~used & (used + 1)
            for row in own:
                taken[row] |= lowest_free
            colors.append(lowest_free.bit_length() - 1)
        self._colors, self.count = np.array(colors), max(colors) + 1

    def entries(self, ops: EagerOperations, function: Callable[[Any], Any], y: Array) -> np.ndarray:
        """Those of the function's Jacobian, for each row of the batch."""
        rows, columns = self.pattern
        directions = (ops.array(self._colors == k) for k in range(self.count))
        changes, steps = map(ops.to_numpy, differences(ops, function, y, directions))
        entries = changes[..., rows, self._colors[columns]] / steps[..., columns]
        return np.atleast_2d(entries).astype(float)

    def misses(
        self,
        ops: EagerOperations,
        function: Callable[[Any], Any],
        y: Array,
        entries: np.ndarray,
        trial: int,
    ) -> np.ndarray:
        """For each component, the share of its change along one direction that J does not show."""
        (rows, columns), size = self.pattern, y.shape[-1]
        direction = uneven(size, trial)
        found = differences(ops, function, y, [ops.array(direction)])
        change, steps = (ops.to_numpy(x).reshape(-1, size) for x in found)
        terms = entries * (direction * steps)[:, columns]
        shown, bound = (
            np.array([np.bincount(rows, x, size) for x in part]) for part in (terms, abs(terms))
        )
        return abs(shown - change) / (bound + abs(change) + ops.tiny)


def found_pattern(
    ops: EagerOperations, function: Callable[[Any], Any], y: Array, per_column: float
) -> np.ndarray | None:
    """The places, as column · n + row, at which the Jacobian near y is not zero in some row.

    It takes one call for each column, and gives up once they have more entries than `per_column`.
    """
    size = y.shape[-1]
    steps = outward_steps(ops, y, _JITTER) * ops.array(uneven(size))
    base, index, places, count = y + steps, ops.array(np.arange(size), ops.xp.int64), [], 0
    value = function(base)
    for j in range(size):
        changed = function(ops.xp.where(index == j, base + steps, base)) != value
        places.append(j * size + np.flatnonzero(ops.to_numpy(changed).reshape(-1, size).any(0)))
        if (count := count + len(places[-1])) > per_column * j + 4 * size:
            return None
    return np.concatenate(places)
