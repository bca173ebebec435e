"""Measuring how fast `LawOptimizer` moves toward a minimum, or away from it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np
import sympy as sp
import torch

import optcontrol as oc
from learning_laws.laws.law import Law
from learning_laws.laws.weight_law import WeightLaw
from learning_laws.optim.optimizer import LawOptimizer
from learning_laws.testing.strategies import QuadraticLoss

_STEPS = 16  # of a law that does not vary
_CYCLE, _MOST_STEPS = 256, 20_000  # of a periodic law: unless one period takes more, and at most
_SMALL = 1e-8  # a motion on which a nonlinear law is linear
_ROUNDING = 1e-6  # in the growth of one step


@dataclass(frozen=True, eq=False)
class Training:
    """Runs of `LawOptimizer` from t0, over as nearly a whole number of periods as they can be."""

    law: Law
    method: str | oc.Stepper
    dt: float
    t0: float

    def growth(self, loss: QuadraticLoss) -> np.ndarray:
        """For each curvature, the log of the factor by which motions grow in a step, in the end.

        It is infinite where a step fails.
        """
        try:
            return self._run(loss)
        except oc.SolverError:
            if len(loss.curvatures) == 1:
                return np.array([math.inf])
            return np.concatenate([self.growth(QuadraticLoss((k,))) for k in loss.curvatures])

    def _run(self, loss: QuadraticLoss) -> np.ndarray:
        """The growth, from the largest eigenvalue of a run's matrix, which holds no transient.

        One copy of the weights starts from each unit state. One more starts from rest, and is taken
        from them. After each step they are scaled back to their first size.
        """
        order, directions = self._lowered.order, loss.directions
        size = 1.0 if self._lowered.linear else _SMALL
        weights = torch.zeros(order + 1, len(directions), dtype=torch.float64, requires_grad=True)
        optimizer = LawOptimizer(
            [weights], self.law, dt=self.dt, t0=self.t0, method=self.method, allow_unstable=True
        )

        def closure() -> torch.Tensor:
            optimizer.zero_grad()
            value = loss(weights)
            value.backward()
            return value

        optimizer.step(closure)  # which creates the derivatives
        optimizer.param_groups[0]["time"] = self.t0
        state = optimizer.state[weights]
        tensors = [weights.detach(), *(state[f"derivative_{k}"] for k in range(1, order))]
        # By derivative, copy and curvature.
        motions = torch.eye(order, order + 1).double()[..., None].expand(-1, -1, len(directions))
        exponents = torch.zeros_like(directions[0])
        for _ in range(self._steps):
            for tensor, motion in zip(tensors, motions, strict=True):
                tensor.copy_(size * motion @ directions.T)
            optimizer.step(closure)
            motions = torch.stack(tensors) @ directions / size
            motions = motions - motions[:, -1:]
            scales = motions.abs().amax((0, 1)).clamp(min=1e-300)
            motions, exponents = motions / scales, exponents + scales.log()
        radii = torch.linalg.eigvals(motions[:, :-1].permute(2, 0, 1)).abs().amax(1)
        return ((exponents + radii.log()) / self._steps).numpy()

    @property
    def resolution(self) -> float:
        """The least growth or decay that `growth` can tell from none.

        A run that ends off a whole period moves a double multiplier by the root of that phase.
        """
        periods = 0.0 if self._period is None else self._steps * self.dt / self._period
        return _ROUNDING + math.sqrt(8 * math.pi * abs(periods - round(periods))) / self._steps

    @cached_property
    def _lowered(self) -> WeightLaw:
        return WeightLaw.from_law(self.law)

    @cached_property
    def _period(self) -> float | None:
        return self.law.stability(at={self.law.time: sp.oo, self.law.coordinates[0]: 0}).period

    @cached_property
    def _steps(self) -> int:
        if self._period is None:
            return _STEPS
        if (count := math.ceil(self._period / self.dt)) > _MOST_STEPS:
            raise ValueError(f"A period takes {count} steps, and at most {_MOST_STEPS} are run.")
        return Fraction(self.dt / self._period).limit_denominator(max(_CYCLE, count)).denominator
