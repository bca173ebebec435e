"""Continuous piecewise polynomials, held by their values at the Gauss points of a mesh."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from optcontrol._core.meshes import times_within


@dataclass(frozen=True, eq=False)
class GaussBasis:
    """The Lagrange polynomials on 0 and the Gauss points of (0, 1)."""

    points: np.ndarray

    def __call__(self, fractions: np.ndarray) -> np.ndarray:
        """Those of the Gauss points, which all vanish at 0: (*fractions.shape, stages)."""
        x, gaps = fractions[..., None], self.points[:, None] - self.points
        own = gaps == 0
        factors = np.where(own, 1.0, (x[..., None] - self.points) / np.where(own, 1.0, gaps))
        return factors.prod(-1) * x / self.points

    @cached_property
    def at_end(self) -> np.ndarray:
        return self(np.ones(()))

    @cached_property
    def coupling(self) -> np.ndarray:
        """A column: at each point, minus the slope of the polynomial that is 1 at 0."""
        return self.slopes.sum(1)[:, None]

    @cached_property
    def slopes(self) -> np.ndarray:
        """Entry [i, j] is the slope of polynomial j at point i: the Runge–Kutta matrix inverted."""
        return self.slopes_at(self.points)

    def slopes_at(self, fractions: np.ndarray) -> np.ndarray:
        powers = np.arange(1, len(self.points) + 1)[:, None]
        return np.linalg.solve(self.points**powers, powers * fractions ** (powers - 1)).T


@cache
def gauss_basis(stages: int) -> GaussBasis:
    return GaussBasis((np.polynomial.legendre.leggauss(stages)[0] + 1) / 2)


@dataclass(frozen=True, eq=False)
class Spline:
    """On interval i, nodes[i] + Σⱼ rises[i, j] ℓⱼ, with ℓⱼ from the `GaussBasis`."""

    mesh: np.ndarray
    nodes: np.ndarray
    """(intervals + 1, n)"""
    rises: np.ndarray
    """(intervals, stages, n): the values at the Gauss points, less that at the start."""

    @classmethod
    def through(
        cls, function: Callable[[np.ndarray], np.ndarray], mesh: np.ndarray, stages: int
    ) -> Spline:
        """Interpolate a function from times (k,) to states (k, n)."""
        nodes, times = function(mesh), times_within(mesh, gauss_basis(stages).points)
        return cls(
            mesh, nodes, function(times.ravel()).reshape(*times.shape, -1) - nodes[:-1, None]
        )

    @property
    def basis(self) -> GaussBasis:
        return gauss_basis(self.rises.shape[1])

    @property
    def stages(self) -> np.ndarray:
        return self.nodes[:-1, None] + self.rises

    def within(self, fractions: np.ndarray) -> np.ndarray:
        """The values at `times_within(mesh, fractions)`."""
        return self.nodes[:-1, None] + self.basis(fractions) @ self.rises

    def __call__(self, times: np.ndarray) -> np.ndarray:
        index = np.searchsorted(self.mesh[1:-1], times, side="right")
        weights = self.basis((times - self.mesh[index]) / np.diff(self.mesh)[index])
        values = self.nodes[index]
        for j in range(weights.shape[-1]):
            values = values + weights[..., j, None] * self.rises[index, j]
        return values

    def moved(self, by: Spline, factor: float) -> Spline:
        return Spline(self.mesh, self.nodes + factor * by.nodes, self.rises + factor * by.rises)

    def largest(self) -> np.ndarray:
        """The greatest magnitude of each component."""
        return np.maximum(abs(self.nodes).max(0), abs(self.stages).max((0, 1)))

    def norm(self, scale: np.ndarray) -> float:
        """The root mean square, in units of `scale`."""
        squares = np.square(self.nodes / scale).mean() + np.square(self.stages / scale).mean()
        return float(np.sqrt(squares / 2))
