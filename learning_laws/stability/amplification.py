"""How much one step of an integrator amplifies the small motions of a law that does not vary."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

import optcontrol as oc
from learning_laws.stability.hurwitz import Verdict
from learning_laws.stability.motions import Motions, eigenvalues, verdict_on_powers

_ROUNDING = 1e-12


@dataclass(frozen=True, eq=False)
class Amplification:
    """Steps on y′ = A(k) y at the curvature k, as `LawOptimizer` takes them."""

    motions: Motions
    method: oc.Stability
    dt: float

    def radius(self, curvatures: np.ndarray, dt: float | None = None) -> np.ndarray:
        """The spectral radius of a step at each curvature."""
        dt = self.dt if dt is None else dt
        if self.method.stepper.traits.semilinear:
            return abs(eigenvalues(self._steps(curvatures, dt))).max(-1)
        return abs(self.method(dt * np.linalg.eigvals(self.motions.at(0.0, curvatures)))).max(-1)

    def verdict(self, curvature: float) -> Verdict:
        if abs(excess := self.radius(np.array([curvature]))[0] - 1) < _ROUNDING:
            return verdict_on_powers(self._steps(np.array([curvature]), self.dt)[0], _ROUNDING)
        return "stable" if excess < 0 else "unstable"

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
        linear = self.motions.linear_at(0.0)
        return self.method.max_step(linear, explicit=self.motions.at(0.0, curvature) - linear)

    def scales(self) -> np.ndarray:
        """The curvatures at which the loss's pull rivals the law's own rates, and the step's."""
        return self.motions.scales(0.0, [1 / self.dt])

    def _steps(self, curvatures: np.ndarray, dt: float) -> np.ndarray:
        """The matrix of a step at each curvature, transposed."""
        matrices, linear = self.motions.at(0.0, curvatures), self.motions.linear_at(0.0)
        system = oc.Semilinear(linear, lambda t, y: y @ (matrices - linear).mT)
        units = np.broadcast_to(np.eye(len(linear)), matrices.shape)
        return np.asarray(oc.step(system, 0.0, units, dt, method=self.method.stepper, check=False))
