"""An online forecast of a signal's discounted future, q(t) = ∫₀^∞ exp(Dτ) s(t + τ) dτ."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.linalg import solve_sylvester

from learning_laws.hamiltonian.model.stepping import gain

_SLOWEST, _FASTEST = 0.5, 8.0  # the filters' rates, over the slowest and the fastest of D
_RIDGE = 1e-8


@dataclass(frozen=True)
class Forecast:
    """q ≈ Θφ, where the features φ are s, s through a bank of low-pass filters, and 1.

    Θ makes the residual of an implicit step of −q̇ = Dq + s uncorrelated with the features at the
    step's start. That is least-squares temporal-difference learning (Bradtke and Barto, 1996), and
    with a matrix D it is Sylvester's equation, Θ `change` − D Θ `power` = `gains`.
    """

    discount: np.ndarray
    """D, whose eigenvalues have negative real parts."""
    slowest: np.ndarray
    """The least rate of decay of D."""
    rates: np.ndarray
    features: np.ndarray
    power: np.ndarray
    """Σ dt φφᵀ"""
    change: np.ndarray
    """Σ (φ − φ′) φᵀ, with φ′ the next features."""
    gains: np.ndarray
    """Σ dt s′φᵀ"""

    @classmethod
    def start(cls, discount: np.ndarray, filters: int, signal: np.ndarray) -> Self:
        roots = np.linalg.eigvals(discount)
        speeds, slowest = abs(roots), np.array(-roots.real.max())
        rates = np.geomspace(_SLOWEST * speeds.min(), _FASTEST * speeds.max(), filters)
        features = np.append(np.tile(signal, 1 + filters), 1.0)
        power, change = np.zeros((2, len(features), len(features)))
        gains = np.zeros((len(signal), len(features)))
        return cls(discount, slowest, rates, features, power, change, gains)

    def seen(self, signal: np.ndarray, dt: float, forgetting: float) -> Self:
        """With one more sample, dt later. `forgetting` is a share of the slowest decay."""
        last, kept = self.features, np.exp(-forgetting * self.slowest * dt)
        filtered = last[len(signal) : -1].reshape(-1, len(signal))
        shares = np.array([rate * gain("imex_euler", -rate, dt) for rate in self.rates.tolist()])
        filtered = filtered + shares[:, None] * (signal - filtered)
        features = np.concatenate([signal, filtered.ravel(), [1.0]])
        return replace(
            self,
            features=features,
            power=kept * self.power + dt * np.outer(last, last),
            change=kept * self.change + np.outer(last - features, last),
            gains=kept * self.gains + dt * np.outer(signal, last),
        )

    def value(self) -> np.ndarray:
        """q now.

        The present counts as a sample that lasts half the longest time of D, the least that keeps
        the equation regular. So where the features are new, the forecast is that s stays as it is.
        """
        features, size = self.features, len(self.discount)
        lasting = features / (2 * self.slowest)
        power = self.power + np.outer(lasting, features)
        gains = self.gains + np.outer(features[:size], lasting)
        if not np.isfinite(power).all():
            return np.full(size, np.nan)
        scale = np.sqrt(np.where(power.diagonal() > 0, power.diagonal(), 1.0))
        scales = np.outer(scale, scale)
        whiten = np.linalg.inv(np.linalg.cholesky(power / scales + _RIDGE * np.eye(len(scale))))
        whiten = whiten / scale
        theta = solve_sylvester(-self.discount, whiten @ self.change @ whiten.T, gains @ whiten.T)
        return theta @ (whiten @ features)
