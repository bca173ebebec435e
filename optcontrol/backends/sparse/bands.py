"""The band, or the diagonals, that hold the entries of a sparse matrix."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from optcontrol.backends.operations import Pattern

_REORDER_LIMIT = 40
_MOST_DIAGONALS, _LEAST_FILL = 32, 0.25


def band_of(size: int, pattern: Pattern) -> tuple[int, int, np.ndarray | None]:
    """The diagonals below and above the main one, and each index's rank if they are reordered."""
    rows, columns = (np.append(0, indices) for indices in pattern)
    ranks = _narrower_band(size, rows, columns) if size > _REORDER_LIMIT else None
    offsets = rows - columns if ranks is None else ranks[rows] - ranks[columns]
    return int(offsets.max()), -int(offsets.min()), ranks


def _narrower_band(size: int, rows: np.ndarray, columns: np.ndarray) -> np.ndarray | None:
    """Each index's rank in the reverse Cuthill–McKee order, if that halves the band."""
    width = abs(rows - columns).max()
    if width < 8 or np.bincount(rows).max() > width:  # no order could halve it
        return None
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    graph = csr_array((np.ones(len(rows)), (rows, columns)), shape=(size, size))
    ranks = np.argsort(reverse_cuthill_mckee(graph))
    return ranks if 2 * abs(ranks[rows] - ranks[columns]).max() < width else None


class Diagonals(NamedTuple):
    """A layout for products: the fullest diagonals, each as long as a vector, and then the rest.

    A stencil's entries lie on a few diagonals, which need no indices and run in SIMD lanes.
    """

    offsets: list[int]
    """Of each diagonal, as column less row."""
    rest: Pattern
    positions: np.ndarray
    """Where each entry lies."""
    length: int

    @classmethod
    def of(cls, size: int, pattern: Pattern) -> Diagonals:
        rows, columns = pattern
        offsets, which, counts = np.unique(columns - rows, return_inverse=True, return_counts=True)
        fullest = np.argsort(-counts, kind="stable")[:_MOST_DIAGONALS]
        kept = fullest[counts[fullest] >= _LEAST_FILL * size]
        numbers = np.full(len(offsets), -1)
        numbers[kept] = np.arange(len(kept))
        positions, others = numbers[which] * size + rows, np.flatnonzero(numbers[which] < 0)
        positions[others] = len(kept) * size + np.arange(len(others))
        rest = rows[others], columns[others]
        return cls(offsets[kept].tolist(), rest, positions, len(kept) * size + len(others))

    @property
    def cost(self) -> float:
        """Of a product, in nanoseconds."""
        return 0.15 * self.length + 0.65 * len(self.rest[0])
