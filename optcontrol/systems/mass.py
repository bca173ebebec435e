"""The constant matrix of M y′ = f(t, y), and the algebraic equations that it leaves."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, cast

import numpy as np

from optcontrol._core.arrays import to_host
from optcontrol._core.types import ArrayLike
from optcontrol.backends.operations import Mass
from optcontrol.graph.derivatives import Jacobian, products
from optcontrol.graph.nodes import Node, constant, constants
from optcontrol.linalg.sparse import is_sparse

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_ROUNDING = 1e-13  # of the largest singular value, once the rows and columns are scaled
_SMALL, _LARGEST_SINGULAR = 50, 3000  # coupled rows
_STRAIGHT = 200  # entries of a matrix that multiplies a graph one at a time


@dataclass(frozen=True, eq=False)
class MassMatrix:
    """Equal ones are usually the same object, which keeps what is derived from it."""

    size: int
    entries: Mass
    """By row, and without zeros."""

    @staticmethod
    def of(given: object, size: int) -> MassMatrix:
        """From a matrix, dense or sparse, from its diagonal, or from one number for all of that."""
        if getattr(given, "requires_grad", False) or getattr(given, "free_symbols", None):
            raise ValueError("mass= takes fixed numbers. Divide the equations by any parameters.")
        if callable(given):
            raise TypeError(
                "mass= must be constant. For M(t, y) y′ = f, add algebraic states z with y′ = z "
                "and 0 = M z − f."
            )
        if is_sparse(given):
            matrix = given.tocoo(copy=True)  # type: ignore[attr-defined]
            matrix.sum_duplicates()
            shape, places, values = matrix.shape, matrix.coords, to_host(matrix.data, "mass")
        else:
            array = to_host(cast(ArrayLike, given), "mass")
            array = array if array.ndim else np.full(size, array)
            places = array.nonzero()
            shape, values = array.shape, array[places]
            if array.ndim == 1:
                shape, places = shape * 2, places * 2
        if shape != (size, size):
            raise ValueError(
                f"mass has shape {shape}, but a row's state has {size} real numbers. Give a "
                f"matrix of shape {(size, size)}, or its diagonal."
            )
        return _shared(size, np.array([*places, values], float)[:, values != 0].tobytes())

    def __reduce__(self) -> tuple[object, tuple[int, bytes]]:
        return _shared, (self.size, np.array(self.entries).tobytes())

    def __repr__(self) -> str:
        return f"MassMatrix({hashlib.sha256(np.array(self.entries).tobytes()).hexdigest()})"

    def repeated(self, count: int) -> MassMatrix:
        """For so many copies of the state, end to end."""
        rows, columns, values = (np.tile(x, count) for x in self.entries)
        shifts = self.size * np.repeat(np.arange(count), len(self.entries[0]))
        return _shared(
            count * self.size, np.array([rows + shifts, columns + shifts, values]).tobytes()
        )

    def first(self, size: int) -> MassMatrix:
        """For the first of several copies of a state."""
        return _shared(size, np.array(self.entries)[:, self.entries[0] < size].tobytes())

    @cached_property
    def row_scales(self) -> np.ndarray:
        """What brings each row's largest entry to 1."""
        largest = np.zeros(self.size)
        np.maximum.at(largest, self.entries[0], abs(self.entries[2]))
        return 1 / np.where(largest > 0, largest, 1.0)

    @cached_property
    def projector(self) -> Mass:
        """A projector Q with QM = 0, so that the algebraic equations are Q f = 0."""
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import connected_components

        (rows, columns, values), scales = self.entries, self.row_scales
        scaled = csr_array((scales[rows] * values, (rows, columns)), (self.size,) * 2)
        empty = np.setdiff1d(np.arange(self.size), rows)
        parts = [(empty, empty, np.ones(len(empty)))]
        _, labels = connected_components(abs(scaled) @ abs(scaled).T, directed=False)
        for label in np.flatnonzero(np.bincount(labels) > 1):
            own = np.flatnonzero(labels == label)
            null = _left_null_space(scaled[own])
            places = np.flatnonzero(abs(null).max(1, initial=0) > _ROUNDING)
            null, own = null[places], own[places]
            block = null @ null.T * scales[own] / scales[own, None]
            parts.append((np.repeat(own, len(own)), np.tile(own, len(own)), block.ravel()))
        rows, columns, values = map(np.concatenate, zip(*parts, strict=True))
        order = np.lexsort([columns, rows])
        return rows[order], columns[order], values[order]

    @cached_property
    def singular(self) -> bool:
        return len(self.projector[0]) > 0

    @cached_property
    def free(self) -> np.ndarray:
        """Which states the algebraic equations surely set, or all if M does not single any out."""
        absent = np.bincount(self.entries[1], minlength=self.size) == 0
        return absent | ~absent.any()

    def constraints(self, rates: Sequence[Node]) -> list[Node]:
        """Q f, end to end."""
        return _product(self.projector, rates, self.size)

    def scaled(self, rates: Sequence[Node]) -> list[Node]:
        """The rates in the units of the states' own, roughly. They may leave out the last ones."""
        places = np.arange(sum(x.size for x in rates))
        return _product((places, places, self.row_scales[places]), rates, len(places))


@lru_cache(maxsize=64)
def _shared(size: int, content: bytes) -> MassMatrix:
    rows, columns, values = np.frombuffer(content).reshape(3, -1)
    if not np.isfinite(values).all():
        raise ValueError("mass must be finite.")
    order = np.lexsort([columns, rows])
    return MassMatrix(size, (rows[order].astype(int), columns[order].astype(int), values[order]))


def _product(matrix: Mass, vector: Sequence[Node], size: int) -> list[Node]:
    rows, columns, values = matrix
    straight = len(values) <= _STRAIGHT or all(x.size == 1 for x in vector)
    entries = list(map(constant, values)) if straight else [constants(values)]
    return products(Jacobian(rows, columns, entries), vector, size)


def _left_null_space(matrix: csr_array) -> np.ndarray:
    """An orthonormal basis, in columns. A large matrix is first tried for full rank, sparsely."""
    from scipy.linalg import null_space
    from scipy.sparse.linalg import splu

    matrix = matrix[:, np.unique(matrix.indices)]
    matrix = (matrix / abs(matrix).max(0).toarray().reshape(1, -1)).tocsr()
    if (count := matrix.shape[0]) > _SMALL:
        try:
            pivots = abs(splu((matrix @ matrix.T).tocsc()).U.diagonal())
        except RuntimeError:  # exactly singular
            pivots = np.zeros(1)
        if pivots.min() > count * _ROUNDING * pivots.max():
            return np.zeros((count, 0))
    if count > _LARGEST_SINGULAR:
        raise ValueError(
            f"mass has a singular block of {count} coupled rows, and the limit is "
            f"{_LARGEST_SINGULAR}. Write each algebraic equation with a row of zeros."
        )
    return null_space(matrix.toarray().T, _ROUNDING)
