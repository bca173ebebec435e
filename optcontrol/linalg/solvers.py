"""The `LinearSolver` protocol, and the built-in solvers as they run on scipy's matrices."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, runtime_checkable

import numpy as np

from optcontrol._core.naming import unknown
from optcontrol.backends.numpy_operations import lapack
from optcontrol.backends.operations import Pattern
from optcontrol.backends.sparse.bands import band_of
from optcontrol.backends.sparse.superlu import factored

if TYPE_CHECKING:
    from scipy.sparse import csc_array
    from scipy.sparse.linalg import LinearOperator

Solve: TypeAlias = Callable[[np.ndarray], np.ndarray]

DIRECT = "auto", "dense", "banded", "sparse"
"""The names of the solvers that compiled code has built in."""

_WIDEST_BAND = 100  # diagonals; up to about there LAPACK's band is quicker than SuperLU
_LARGEST_DENSE = 300  # and likewise its dense matrix


@runtime_checkable
class LinearSolver(Protocol):
    """Solves the linear systems of an implicit method, one row of a batch at a time.

    `setup` is called only when the Jacobian or the step has changed too much, and `solve` many
    times in between. Several matrices may be in use at once, also by several threads, so keep what
    belongs to one of them in the result of `setup`.

    The field stays compiled, and calls the solver in Python. That holds the GIL, so spread a batch
    over processes. An exception that it raises ends the solve, and reaches the caller.

    >>> from scipy.sparse import csc_array, linalg
    >>> class SuperLU:
    ...     def setup(self, matrix, gamma):
    ...         return linalg.splu(csc_array(matrix))
    ...
    ...     def solve(self, factors, b):
    ...         return factors.solve(b)
    >>> oc.solve(lambda t, y: -y, (0, 1), [1.0], method="radau5", linear_solver=SuperLU()).success
    True
    """

    def setup(self, matrix: csc_array | LinearOperator, gamma: complex) -> Any:
        """Prepare to solve with M − γJ, and return whatever `solve` needs.

        M is the identity unless the system has a mass matrix. γ is a float, or for a pair of
        stages a complex number, and then the matrix and b are complex too. A large eager function
        without a pattern gives a `LinearOperator`.
        """

    def solve(self, factors: Any, b: np.ndarray) -> np.ndarray:
        """The x with matrix · x = b. One that is not finite makes the step shrink."""


class _ByFunction:
    """Its factors are the function that solves."""

    def solve(self, factors: Solve, b: np.ndarray) -> np.ndarray:
        return factors(b)


class DenseLU(_ByFunction):
    def setup(self, matrix: csc_array, gamma: complex) -> Solve:
        decompose, substitute = lapack("ge", matrix.dtype)
        factors, pivots, _ = decompose(matrix.toarray(order="F"), overwrite_a=True)
        return lambda b: substitute(factors, pivots, b)[0]


class BandedLU(_ByFunction):
    """For matrices within a pattern, whose unknowns are reordered if that narrows the band."""

    def __init__(self, size: int, pattern: Pattern) -> None:
        self.lower, self.upper, ranks = band_of(size, pattern)
        self._ranks = np.arange(size) if ranks is None else ranks
        self._order = np.argsort(self._ranks)

    def setup(self, matrix: csc_array, gamma: complex) -> Solve:
        lower, upper, ranks, order = self.lower, self.upper, self._ranks, self._order
        i, j = ranks[matrix.indices], np.repeat(ranks, np.diff(matrix.indptr))
        # LAPACK's storage, which leaves `lower` rows on top for what pivoting fills in.
        diagonals = np.zeros((2 * lower + upper + 1, len(ranks)), matrix.dtype, order="F")
        diagonals[lower + upper + i - j, j] = matrix.data
        decompose, substitute = lapack("gb", matrix.dtype)
        factors, pivots, _ = decompose(diagonals, lower, upper, overwrite_ab=True)
        return lambda b: substitute(factors, lower, upper, b[order], pivots)[0][ranks]


class SparseLU(_ByFunction):
    def setup(self, matrix: csc_array, gamma: complex) -> Solve:
        return factored(matrix)


class _IncompleteLU(_ByFunction):
    """SuperLU's, with a drop tolerance. A matrix that is not stored gets none."""

    def setup(self, matrix: csc_array | LinearOperator, gamma: complex) -> Solve:
        return factored(matrix, incomplete=True) if hasattr(matrix, "tocsc") else lambda b: b


class _Jacobi(_ByFunction):
    def setup(self, matrix: csc_array | LinearOperator, gamma: complex) -> Solve:
        diagonal = matrix.diagonal() if hasattr(matrix, "tocsc") else np.ones(1)
        reciprocals = 1 / np.where(diagonal == 0, 1, diagonal)
        return lambda b: reciprocals * b


_PRECONDITIONERS: dict[str, LinearSolver] = {"ilu": _IncompleteLU(), "jacobi": _Jacobi()}


@dataclass(frozen=True)
class Krylov(_ByFunction):
    """Restarted GMRES (Saad and Schultz, 1986), preconditioned on the right.

    Args:
        preconditioner: "ilu" (an incomplete LU), "jacobi" (the diagonal), None, or a
            `LinearSolver` whose answers need only be rough, but must be linear in b.
        rtol: The residual to reach, relative to b. By default a tenth of the solve's own, within
            1e-10 to 1e-4.
        restart: The most vectors that are kept.
        iterations: After this many the system counts as unsolved, and the step shrinks.

    >>> solver = oc.Krylov("jacobi")
    >>> sol = oc.solve(lambda t, y: -y, (0, 1), np.ones(2), method="radau5", linear_solver=solver)
    >>> sol.y_final.round(4)
    array([0.3679, 0.3679])
    """

    preconditioner: LinearSolver | str | None = "ilu"
    rtol: float | None = None
    restart: int = 30
    iterations: int = 1000

    def __post_init__(self) -> None:
        given = self.preconditioner
        if isinstance(given, str) and given not in _PRECONDITIONERS:
            raise ValueError(unknown("preconditioner", given, _PRECONDITIONERS))
        if not (given is None or isinstance(given, str)):
            _check_protocol("preconditioner", given)
        if not (self.rtol is None or 0 < self.rtol < 1):
            raise ValueError(f"Krylov's rtol must lie between 0 and 1, not {self.rtol}.")
        if not min(self.restart, self.iterations) >= 1:
            raise ValueError("Krylov's restart and iterations must be at least 1.")

    def setup(self, matrix: csc_array | LinearOperator, gamma: complex) -> Solve:
        from scipy.sparse.linalg import LinearOperator, gmres

        given = self.preconditioner
        inner = _PRECONDITIONERS[given] if isinstance(given, str) else given
        rough = prepared(inner, matrix, gamma) if inner else lambda b: b
        product = LinearOperator(matrix.shape, lambda x: matrix @ rough(x), dtype=matrix.dtype)
        limits = {"restart": self.restart, "maxiter": -(-self.iterations // self.restart)}

        def solve(b: np.ndarray) -> np.ndarray:
            if not 0 < (size := abs(b).max()) < np.inf:
                return b
            x, unsolved = gmres(product, b / size, rtol=self.rtol or 1e-9, **limits)
            return b * np.nan if unsolved else size * rough(x)

        return solve


def prepared(solver: LinearSolver, matrix: csc_array | LinearOperator, gamma: complex) -> Solve:
    """Set a solver up. It never sees a matrix that is not finite, and its results are checked."""
    if hasattr(matrix, "tocsc") and not np.isfinite(matrix.data).all():
        return lambda b: b * np.nan
    factors = solver.setup(matrix, gamma)
    if isinstance(solver, _ByFunction):
        return factors

    def solve(b: np.ndarray) -> np.ndarray:
        if not np.isfinite(b).all():
            return b * np.nan
        x = np.array(solver.solve(factors, b.copy()))
        if x.shape != b.shape or (b.dtype.kind == "c") != (x.dtype.kind == "c"):
            raise ValueError(
                f"{type(solver).__name__}.solve must return an array like b, {b.dtype} of shape "
                f"{b.shape}, and not {x.dtype} of shape {x.shape}."
            )
        return x

    return solve


def check_choice(choice: LinearSolver | str) -> None:
    if not isinstance(choice, str):
        _check_protocol("linear_solver", choice)
    elif choice not in (names := (*DIRECT, "krylov")):
        raise ValueError(unknown("linear_solver", choice, names))


def _check_protocol(name: str, given: object) -> None:
    if isinstance(given, type) or not isinstance(given, LinearSolver):
        raise TypeError(
            f"{name} must be a name, or an object with setup(matrix, gamma) and "
            f"solve(factors, b), not {given!r}."
        )


def linear_tolerance(rtol: float, attainable: float) -> float:
    """The relative residual that keeps a linear solve's error well within a step's tolerance."""
    return max(min(0.1 * rtol, 1e-4), attainable)


def with_tolerance(
    choice: LinearSolver | str, rtol: float, attainable: float = 1e-10
) -> LinearSolver:
    """The solver that a choice stands for where no direct one is used."""
    solver = Krylov() if isinstance(choice, str) else choice
    if isinstance(solver, Krylov) and solver.rtol is None:
        return replace(solver, rtol=linear_tolerance(rtol, attainable))
    return solver


def solver_for(
    choice: LinearSolver | str, size: int, pattern: Pattern, rtol: float
) -> LinearSolver:
    """The solver that a choice stands for, with matrices of this pattern."""
    if not (isinstance(choice, str) and choice in DIRECT):
        return with_tolerance(choice, rtol)
    if choice in ("dense", "sparse"):
        return DenseLU() if choice == "dense" else SparseLU()
    banded = BandedLU(size, pattern)
    if choice == "banded" or banded.lower + banded.upper <= min(_WIDEST_BAND, size / 2):
        return banded
    crowded = 10 * len(pattern[0]) > size * size
    return DenseLU() if size <= _LARGEST_DENSE or crowded else SparseLU()
