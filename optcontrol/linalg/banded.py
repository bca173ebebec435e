"""Jacobians whose entries lie in a narrow band, perhaps after reordering the state."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from optcontrol.backends.eager import DenseMatrix
from optcontrol.backends.numpy_operations import as_one_system, lapack
from optcontrol.backends.operations import Block, BlockSolver, Scalar
from optcontrol.backends.sparse.bands import band_of

_LEAST_SIZE = 20  # below it, finding a band costs more than it saves
_WIDEST = 0.5  # of the size; a wider band saves too little to repay its tables


@dataclass(frozen=True, eq=False)
class Band:
    """`lower` and `upper` diagonals beside the main one. Component i has the place `ranks[i]`."""

    lower: int
    upper: int
    ranks: np.ndarray

    @classmethod
    def of(cls, entries: np.ndarray) -> Band | None:
        """The band that holds what is not zero in a square matrix, if it is narrow."""
        size = len(entries)
        if size < _LEAST_SIZE or np.count_nonzero(entries) > _WIDEST * size * size:
            return None
        rows, columns = np.nonzero(entries)
        lower, upper, ranks = band_of(size, (rows, columns))
        band = cls(lower, upper, np.arange(size) if ranks is None else ranks)
        return band if band.width <= _WIDEST * size else None

    @property
    def width(self) -> int:
        return self.lower + self.upper + 1

    @cached_property
    def order(self) -> np.ndarray:
        """The component at each place."""
        return np.argsort(self.ranks)

    @cached_property
    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows and the columns of its entries, in the state's own order."""
        size = len(self.ranks)
        columns, diagonals = np.divmod(np.arange(size * self.width), self.width)
        rows = columns + diagonals - self.upper
        inside = (rows >= 0) & (rows < size)
        return self.order[rows[inside]], self.order[columns[inside]]

    @property
    def groups(self) -> np.ndarray:
        """A number below `width` for each column. Those with the same one share no row."""
        return self.ranks % self.width


class BandedJacobian:
    """Shifted solves with a matrix that is zero outside the band, in time linear in its size."""

    def __init__(self, matrix: DenseMatrix, band: Band) -> None:
        self._matrix, self._band = matrix, band
        rows, columns = band.places
        i, j = band.ranks[rows], band.ranks[columns]
        # LAPACK's storage, which leaves `lower` rows on top for what pivoting fills in.
        self._diagonals = np.zeros((band.lower + band.width, len(band.ranks)), order="F")
        self._diagonals[band.width - 1 + i - j, j] = matrix.entries[rows, columns]

    def shifted(self, h: Scalar, block: Block) -> BlockSolver:
        band = self._band

        def factor(weight: complex) -> Callable[[np.ndarray], np.ndarray]:
            system = self._diagonals * -weight
            system[band.width - 1] += 1
            decompose, substitute = lapack("gb", system.dtype)
            lower, upper, order, ranks = band.lower, band.upper, band.order, band.ranks
            factors, pivots, _ = decompose(system, lower, upper, overwrite_ab=True)
            return lambda b: substitute(factors, lower, upper, b[order], pivots)[0][ranks]

        return as_one_system(h, block, factor) or self._matrix.shifted(h, block)
