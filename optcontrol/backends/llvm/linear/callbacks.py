"""The way from a kernel to a linear solver that is written in Python.

A kernel names these functions and holds no address of theirs. It tells its systems apart by the
address of their storage, and each thread keeps the factors of the kernel that it is running.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from optcontrol.backends.sparse.superlu import factored

if TYPE_CHECKING:
    from scipy.sparse import csc_array

Solve: TypeAlias = Callable[[np.ndarray], np.ndarray]
Factor: TypeAlias = Callable[["csc_array", complex], Solve]
"""From M − γJ and γ to the function that solves with it."""

PREFIX = "optcontrol.callbacks."

_REALS, _INTEGERS = ctypes.POINTER(ctypes.c_double), ctypes.POINTER(ctypes.c_int32)
_INTEGER, _REAL = ctypes.c_int64, ctypes.c_double


def _superlu(matrix: csc_array, gamma: complex) -> Solve:
    return factored(matrix)


class Factors:
    """Those of a running kernel. An exception cannot pass through it, so it waits in `error`."""

    def __init__(self, factor: Factor | None = None) -> None:
        self._factor = factor or _superlu
        self._solvers: dict[int, tuple[Solve, type]] = {}
        self.error: BaseException | None = None

    def setup(self, key: int, by_superlu: bool, matrix: csc_array, gamma: complex) -> None:
        """A complex γ comes with the real form of its matrix, in blocks of two by two."""
        factor = _superlu if by_superlu else self._factor
        self._solvers.pop(key, None)
        if gamma.imag:
            own = (matrix[::2, ::2] + 1j * matrix[1::2, ::2]).tocsc()
            self._solvers[key] = factor(own, gamma), complex
        else:
            self._solvers[key] = factor(matrix, gamma.real), float

    def solve(self, key: int, x: np.ndarray) -> None:
        solve, kind = self._solvers[key]
        x.view(kind)[:] = solve(x.view(kind).copy())


class _Running(threading.local):
    def __init__(self) -> None:
        self.factors = Factors()


_running = _Running()


@contextmanager
def solving_with(factor: Factor | None) -> Iterator[Factors]:
    """For the kernels that this thread runs meanwhile; None is SuperLU. The factors then go."""
    outer, _running.factors = _running.factors, Factors(factor)
    try:
        yield _running.factors
    finally:
        _running.factors = outer


def _attempt(call: Callable[[Factors], None]) -> bool:
    factors = _running.factors
    if factors.error is None:
        try:
            with np.errstate(all="ignore"):
                call(factors)
        except BaseException as error:
            factors.error = error
    return factors.error is None


@ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, _INTEGER, _INTEGER, _INTEGERS, _INTEGERS, _REALS, _REAL, _REAL
)
def _setup(
    key: int,
    by_superlu: int,
    size: int,
    starts: ctypes.Array[ctypes.c_int32],
    rows: ctypes.Array[ctypes.c_int32],
    values: ctypes.Array[ctypes.c_double],
    *gamma: float,
) -> None:
    def call(factors: Factors) -> None:
        from scipy.sparse import csc_array

        parts = (values, starts[size]), (rows, starts[size]), (starts, size + 1)
        arrays = tuple(np.ctypeslib.as_array(x, (length,)).copy() for x, length in parts)
        factors.setup(key, bool(by_superlu), csc_array(arrays, shape=(size, size)), complex(*gamma))

    _attempt(call)


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, _INTEGER, _REALS)
def _solve(key: int, size: int, values: ctypes.Array[ctypes.c_double]) -> None:
    x = np.ctypeslib.as_array(values, (size,))
    if not _attempt(lambda factors: factors.solve(key, x)):
        x[:] = np.nan


def address(symbol: str) -> int:
    function = {"setup": _setup, "solve": _solve}[symbol.removeprefix(PREFIX)]
    return ctypes.cast(function, ctypes.c_void_p).value or 0
