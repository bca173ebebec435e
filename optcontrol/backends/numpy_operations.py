"""The numpy back end."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from optcontrol._core.types import ArrayLike, Floats
from optcontrol.backends.eager import EagerOperations
from optcontrol.backends.operations import Block, BlockSolver, Mass, Scalar, Vector, as_complex
from optcontrol.graph.table import Tabulated

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_as_array = lru_cache(maxsize=1024)(np.array)


def special(name: str, *arguments: np.ndarray | float) -> np.ndarray:
    """A function of `scipy.special`. A name such as "airy:1" picks one of several results."""
    if isinstance(name, Tabulated):
        return np.asarray(name(*arguments))
    import scipy.special

    function, _, index = name.partition(":")
    result: np.ndarray = getattr(scipy.special, function)(*arguments)
    return result[int(index)] if index else result


@lru_cache
def lapack(storage: str, dtype: np.dtype) -> Sequence[Callable[..., Any]]:
    """The LU factorisation and the solve with its factors: "ge" is dense, and "gb" banded."""
    from scipy.linalg import get_lapack_funcs

    return get_lapack_funcs((f"{storage}trf", f"{storage}trs"), dtype=dtype)


def as_one_system(
    h: Scalar, block: Block, factor: Callable[[complex], Callable[[np.ndarray], np.ndarray]]
) -> BlockSolver | None:
    """`Jacobian.shifted` through `factor(w)`, which prepares to solve with I − wJ, if it can be.

    A block [[a, b], [−b, a]] makes one complex system, for half the work of the real one.
    """
    weight = as_complex(block)
    if type(h) is not float or weight is None:
        return None
    solve = factor(weight * h)
    if len(block) == 1:
        return lambda b: [solve(cast(np.ndarray, b[0]))]

    def solve_pair(b: Sequence[Any]) -> list[Vector]:
        x = solve(b[0] + 1j * b[1])
        return [x.real, x.imag]

    return solve_pair


class _Terms(list[Vector]):
    """Vectors that are also kept as the rows of a matrix."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.matrix = matrix

    def append(self, vector: np.ndarray) -> None:
        self.matrix[len(self)] = vector
        list.append(self, vector)


class NumpyOperations(EagerOperations):
    xp = np

    def __init__(self, dtype: DTypeLike = np.float64) -> None:
        self.dtype = np.dtype(dtype)
        self.epsilon = float(np.finfo(dtype).eps)
        self.tiny = float(np.finfo(dtype).tiny) / self.epsilon

    def array(self, x: Any, dtype: DTypeLike | None = None) -> np.ndarray:
        return np.asarray(x.numpy(force=True) if hasattr(x, "numpy") else x, dtype or self.dtype)

    def measure(self, x: Floats) -> Scalar:
        return float(x) if isinstance(x, float) else x.item() if x.size == 1 else self.precise(x)

    def to_numpy(self, x: ArrayLike) -> np.ndarray:
        return np.asarray(x)

    def apply(self, name: str, *arguments: Floats) -> Floats:
        function = vars(np).get(name)
        result = function(*arguments) if function else special(name, *arguments)
        return float(result) if {*map(type, arguments)} == {float} else result

    def largest(self, y: np.ndarray) -> Scalar:
        if y.ndim == 1:
            sizes = abs(y)
            return sizes.item(sizes.argmax())  # quicker than max(), and it too finds a NaN
        return abs(y).max(-1, keepdims=True).astype(np.float64)

    def least(self, y: np.ndarray) -> Scalar:
        return y.item(y.argmin()) if y.ndim == 1 else y.min(-1, keepdims=True).astype(np.float64)

    def dot(self, a: np.ndarray, b: np.ndarray) -> Scalar:
        return float(a.dot(b)) if a.ndim == 1 else np.vecdot(a, b, dtype=np.float64)[:, None]

    def sparse_product(self, matrix: Mass, y: np.ndarray) -> Vector:
        (rows, columns, values), product = matrix, np.zeros_like(y)
        np.add.at(product.T, rows, (values * y[..., columns]).T)
        return product

    def maximum(self, a: Floats, b: Floats) -> Floats:
        return (b if a < b else a) if type(a) is float and type(b) is float else np.maximum(a, b)

    def terms(self, like: np.ndarray, count: int) -> list[Vector]:
        return _Terms(np.empty((count, len(like)), self.dtype)) if like.ndim == 1 else []

    def combine(
        self,
        weights: Sequence[Floats],
        vectors: Sequence[np.ndarray],
        scale: Any = 1.0,
        base: np.ndarray | None = None,
    ) -> Vector:
        """A small state costs by the call, so one product takes the whole sum."""
        if type(vectors) is _Terms:
            factor = _as_array(scale, self.dtype)  # numpy is slow to take a Python float
            total = (_as_array(weights, self.dtype) * factor).dot(vectors.matrix[: len(weights)])
        elif len(weights) > 1 and vectors[0].ndim == 1 and vectors[0].size < 1000:
            total = np.array(weights, self.dtype).dot(np.array(vectors[: len(weights)]))
            total *= _as_array(scale, self.dtype)
        else:
            return super().combine(weights, vectors, scale, base)
        if base is not None:
            total += base
        return total

    def shifted_solver(self, matrix: np.ndarray, h: Scalar, block: Block) -> BlockSolver | None:
        """For one row, straight through LAPACK."""

        def factor(weight: complex) -> Callable[[np.ndarray], np.ndarray]:
            system = np.multiply(matrix, -weight, order="F")
            system.ravel("F")[:: len(system) + 1] += 1
            decompose, substitute = lapack("ge", system.dtype)
            factors, pivots, _ = decompose(system, overwrite_a=True)

            def solve(b: np.ndarray) -> np.ndarray:
                if b.shape == pivots.shape:
                    return substitute(factors, pivots, b)[0]
                columns = b.reshape(-1, len(system)).T
                return substitute(factors, pivots, columns)[0].T.reshape(b.shape)

            return solve

        return as_one_system(h, block, factor) if matrix.ndim == 2 else None

    def factor(self, matrix: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        if matrix.ndim == 2:
            decompose, substitute = lapack("ge", matrix.dtype)
            factors, pivots, _ = decompose(matrix)
            return lambda columns: substitute(factors, pivots, columns)[0]
        singular = np.linalg.slogdet(matrix).sign == 0
        matrix = np.where(singular[:, None, None], math.nan, matrix)
        return lambda columns: np.linalg.solve(matrix, columns)
