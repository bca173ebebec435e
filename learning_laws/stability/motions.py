"""A law's small motions in numbers: y′ = A(t, k) y at the curvature k."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import sympy as sp

import optcontrol as oc
from learning_laws.stability.hurwitz import Verdict


@dataclass(frozen=True, eq=False)
class Motions:
    """The state is the one that `LawOptimizer` steps."""

    matrix: sp.Matrix
    linear: sp.Matrix
    """The part of A that a semilinear method takes as linear."""
    time: sp.Symbol
    curvature: sp.Symbol

    @property
    def computable(self) -> bool:
        """Whether every function in A has a numerical form."""
        try:
            return bool(self._functions)
        except ValueError:
            return False

    def at(self, t: float | np.ndarray, curvature: float | np.ndarray) -> np.ndarray:
        """A, with the axes of t and the curvature, broadcast, in front."""
        return self._shaped(self._functions[0](t, curvature))

    def linear_at(self, t: float | np.ndarray) -> np.ndarray:
        return self._shaped(self._functions[1](t, 0.0))

    def scales(self, t: float | np.ndarray, rates: list[float]) -> np.ndarray:
        """The curvatures at which the loss's pull rivals the law's own rates, and these."""
        free, loaded = (self.at(np.atleast_1d(t), k) for k in (0.0, 1.0))
        own = np.sort(abs(np.linalg.eigvals(free))).max(0)
        speeds = np.append(own, rates)
        speeds = speeds[speeds > 1e-9 * speeds.max()]
        pull = abs(np.linalg.det(loaded) - np.linalg.det(free)).max()
        return np.polyval(np.poly(-own), speeds) / (pull or 1.0)

    def _shaped(self, entries: np.ndarray) -> np.ndarray:
        return entries.reshape(*entries.shape[:-1], *self.matrix.shape)

    @cached_property
    def _functions(self) -> list[oc.Function]:
        def entry(x: sp.Expr) -> sp.Expr:  # a frozen one may be a ratio of exp(1000)s
            return x if x.has(self.time) else sp.N(x, 20)

        inputs = [self.time, self.curvature]
        return [oc.Function(list(map(entry, x)), inputs) for x in (self.matrix, self.linear)]


def eigenvalues(matrices: np.ndarray) -> np.ndarray:
    """Those of each matrix; infinite if it is not finite."""
    finite = np.isfinite(matrices).all((-1, -2))[..., None]
    return np.where(finite, np.linalg.eigvals(np.where(finite[..., None], matrices, 0)), math.inf)


def verdict_on_powers(matrix: np.ndarray, accuracy: float) -> Verdict:
    """Whether the powers of a matrix decay, stay bounded or grow.

    They grow in proportion to the power if an eigenvalue on the unit circle lacks an eigenvector.
    An error in the matrix splits such an eigenvalue by about the error's square root.
    """
    values = eigenvalues(matrix)
    if abs(excess := abs(values).max() - 1) > accuracy:
        return "unstable" if excess > 0 else "stable"
    on_circle = values[abs(values) >= 1 - accuracy]
    for value in on_circle:
        sizes = np.linalg.svd(matrix - value * np.eye(len(matrix)), compute_uv=False)
        repeats = (abs(on_circle - value) <= math.sqrt(accuracy * sizes[0])).sum()
        if repeats > 1 and sizes[-repeats] > math.sqrt(accuracy):
            return "unstable"
    return "marginal"
