"""How much one step of an integrator amplifies a law's small motions."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import sympy as sp

import optcontrol as oc
from learning_laws.stability.hurwitz import Verdict

_ROUNDING = 1e-12


@dataclass(frozen=True, eq=False)
class Amplification:
    """Steps on y′ = A(k) y, with A the companion matrix at curvature k.

    As in `LawOptimizer`, a semilinear method takes A(0) as its linear part, and the pull of the
    loss as the rest.
    """

    coefficients: Callable[[np.ndarray], list[np.ndarray]]
    """From curvatures to (1, aₙ₋₁, …, a₀)."""
    stepper: oc.Stepper
    dt: float

    @classmethod
    def of(
        cls, coefficients: list[sp.Expr], curvature: sp.Symbol, stepper: oc.Stepper, dt: float
    ) -> Amplification:
        numbers = [sp.N(c, 20) for c in coefficients]  # a frozen one may be a ratio of exp(1000)s
        return cls(sp.lambdify(curvature, numbers, "numpy"), stepper, float(dt))

    def radius(self, curvatures: np.ndarray, dt: float | None = None) -> np.ndarray:
        """The spectral radius of a step at each curvature."""
        dt = self.dt if dt is None else dt
        matrices = companions(self.coefficients, curvatures)
        method = self._method
        if not self.stepper.traits.semilinear:
            return abs(method(dt * np.linalg.eigvals(matrices))).max(-1)
        linear = companions(self.coefficients, np.zeros(1))[0]
        system = oc.Semilinear(linear, lambda t, y: y @ (matrices - linear).mT)
        units = np.broadcast_to(np.eye(len(linear)), matrices.shape)
        steps = oc.step(system, 0.0, units, dt, method=self.stepper, check=False)
        finite = np.isfinite(steps).all((1, 2))
        radii = abs(np.linalg.eigvals(np.where(finite[:, None, None], steps, 0))).max(-1)
        return np.where(finite, radii, math.inf)

    def verdict(self, curvature: float) -> Verdict:
        excess = self.radius(np.array([curvature]))[0] - 1
        return "stable" if excess < -_ROUNDING else "marginal" if excess < _ROUNDING else "unstable"

    def max_curvature(self) -> float:
        """The upper end of the lowest range of curvatures at which a step does not amplify."""
        scales = self.scales()
        samples = np.geomspace(1e-4 * scales.min(), 1e4 * scales.max(), 1000)
        stable = samples[self.radius(samples) < 1 + _ROUNDING]
        if not len(stable):
            return 0.0
        return float(
            stable[0] + oc.stability_limit(lambda k: self.radius(stable[0] + k), 1 / scales)
        )

    def max_step(self, curvature: float) -> float:
        linear, whole = companions(self.coefficients, np.array([0.0, curvature]))
        return self._method.max_step(linear, explicit=whole - linear)

    def scales(self) -> np.ndarray:
        """The curvatures at which the loss's pull rivals the law's own rates, and the step's."""
        free, loaded = companions(self.coefficients, np.array([0.0, 1.0]))
        rates = np.append(abs(np.linalg.eigvals(free)), 1 / self.dt)
        rates = rates[rates > 1e-9 * rates.max()]
        sizes = np.abs([*free[-1], 1.0]) @ rates ** np.arange(len(free) + 1)[:, None]
        return sizes / (abs(loaded - free)[-1, 0] or 1.0)

    @cached_property
    def _method(self) -> oc.Stability:
        method = oc.stability(self.stepper)
        if method.multistep:
            raise ValueError(
                f"{type(self.stepper).__name__} is a multistep method, but LawOptimizer keeps no "
                "memory between steps, and would only ever take its start-up step. Choose a "
                "one-step method. For oc.solve, use oc.stability(method).max_step(eigenvalues)."
            )
        return method


def companions(
    coefficients: Callable[[np.ndarray], list[np.ndarray]], curvatures: np.ndarray
) -> np.ndarray:
    """For each curvature, the matrix that gives ẏ from y = (q, q̇, …, q⁽ⁿ⁻¹⁾)."""
    _, _, *lower = np.broadcast_arrays(curvatures, *coefficients(curvatures))
    matrices = np.tile(np.eye(len(lower), k=1), (len(curvatures), 1, 1))
    matrices[:, -1] = -np.stack(lower[::-1], -1)
    return matrices
