"""Newton's iteration for f(y) = 0, with the conserved totals in place of the dependent rates."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from optcontrol.equilibria.conservation import Laws
from optcontrol.equilibria.field import AutonomousField
from optcontrol.equilibria.matrices import Matrix, Solve, row_factors

_CONVERGED = 1e-11  # a step, relative to the state
_STALLED = 1e-6  # one that rounding keeps from shrinking
_BALANCED = 1e-8  # a rate, relative to its terms
_FLOOR = 1e-6  # of its typical size, below which a state's error is taken absolutely
_SINGULAR = 1e12  # a condition number, unless the Jacobian has too few digits to show it
_FARTHEST = 100.0
_LEAST_DAMPING = 1e-6


class Root(NamedTuple):
    y: np.ndarray
    jacobian: Matrix
    error: np.ndarray
    """The step that would come next."""
    isolated: bool
    """Whether the Jacobian is regular where the totals are fixed."""


@dataclass(frozen=True)
class Balance:
    field: AutonomousField
    laws: Laws
    guess: np.ndarray
    """Its totals are kept."""
    sizes: np.ndarray
    """The typical size of each state."""

    def residual(self, y: np.ndarray) -> np.ndarray:
        rates = self.field.rate(y)[self.laws.others]
        return np.concatenate([rates, self.laws.weights @ (y - self.guess)])

    def at_rest(self, y: np.ndarray) -> Root | None:
        """The point itself, if its rates balance."""
        jacobian = self.field.jacobian(y)
        return Root(y, jacobian, 0 * y, False) if self._balances(y, jacobian, False) else None

    def _balances(self, y: np.ndarray, jacobian: Matrix, isolated: bool) -> bool:
        """Whether each rate is nothing beside its terms. A pivot's has those of its whole law.

        A state that drifts along a singular direction gets no credit for the size that it gains.
        """
        sizes = abs(y) if isolated else np.minimum(abs(y), _FARTHEST * self.sizes)
        terms = abs(jacobian) @ (sizes + _FLOOR * self.sizes)
        terms[self.laws.pivots] = abs(self.laws.combinations) @ terms
        return bool((abs(self.field.rate(y)) <= _BALANCED * terms).all())

    def newton(self, y: np.ndarray, iterations: int) -> Root | None:
        """Damped by the natural monotonicity test: the next correction must be smaller.

        Deuflhard, Newton Methods for Nonlinear Problems, 2004, section 3.3.
        """
        residual, damping = self.residual(y), 1.0
        for _ in range(iterations):
            jacobian = self.field.jacobian(y)
            solve, regular = self._solver(y, jacobian)
            if solve is None or not np.isfinite(step := -solve(residual)).all():
                return None
            scale = abs(y) + _FLOOR * self.sizes
            if (length := (abs(step) / scale).max()) <= _CONVERGED:
                return self._root(y + step, solve, regular)
            scale += np.minimum(abs(step), self.sizes)
            norm, damping = np.linalg.norm(step / scale), min(1.0, 4 * damping)
            while True:
                following = self.residual(trial := y + damping * step)
                if np.linalg.norm(solve(following) / scale) <= (1 - damping / 4) * norm:
                    break
                if length <= _STALLED:
                    return self._root(y, solve, regular)
                if (damping := damping / 2) < _LEAST_DAMPING:
                    return None
            y, residual = trial, following
        return None

    def _solver(self, y: np.ndarray, jacobian: Matrix) -> tuple[Solve | None, bool]:
        """For a singular Jacobian, that of a very long implicit Euler step."""
        sizes = abs(y) + self.sizes
        if solve := self.laws.solver(jacobian, sizes):
            return solve, True
        speed = (abs(jacobian) @ sizes / sizes).max()
        return self.laws.solver(jacobian, sizes, 1e-10 * speed or 1e-10), False

    def _root(self, y: np.ndarray, solve: Solve, regular: bool) -> Root | None:
        jacobian, sizes, others = self.field.jacobian(y), abs(y) + self.sizes, self.laws.others
        probe = np.zeros(len(y))
        probe[: len(others)] = np.cos(others) / row_factors(jacobian, sizes)[others]
        most = min(_SINGULAR, 1 / self.field.accuracy)
        isolated = regular and bool((abs(solve(probe)) < most * sizes).all())
        if not self._balances(y, jacobian, isolated):
            return None
        return Root(y, jacobian, -solve(self.residual(y)), isolated)
