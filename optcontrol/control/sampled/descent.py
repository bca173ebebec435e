"""Descent along the gradients that a costate sweep gives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from scipy.linalg import norm
from scipy.optimize import Bounds, minimize
from torch import Tensor

from optcontrol._core.arrays import to_host
from optcontrol._core.errors import SolverError
from optcontrol._core.summary import summary
from optcontrol._core.types import ArrayLike
from optcontrol.backends.operations import map_tree
from optcontrol.systems.layout import Layout

Tensors: TypeAlias = Tensor | tuple[Tensor, ...]
Bound: TypeAlias = "ArrayLike | tuple[ArrayLike | None, ...] | None"
"""None for no bound, or what broadcasts against the controls or against each of their parts."""

_CURVATURE_PAIRS = 30


def arranged_like(model: Tensors, parts: Sequence[Tensor]) -> Tensors:
    return tuple(parts) if isinstance(model, tuple) else parts[0]


@dataclass(frozen=True, eq=False)
class Sweep:
    """The states and costates of a `SampledProblem` for given controls.

    Time is the first axis of every tensor.

    >>> cost = lambda t, y, u, z: y**2 + u**2
    >>> problem = oc.SampledProblem(lambda t, y, u, z: u, cost, torch.tensor(1.0), [0, 1, 2])
    >>> problem.sweep(torch.zeros(2)).costates
    tensor([4., 2., 0.])
    """

    cost: float
    """The whole cost of these controls."""
    controls: Tensors
    """One for each step."""
    states: Tensors
    """One more than the controls: the start of each step, and the end of the last."""
    costates: Tensors
    """The gradient of the remaining cost by each state, so that the last is Dg."""
    gradient: Tensors
    """The gradient of the cost by the controls: each step's length times its ∂H/∂u."""

    def __repr__(self) -> str:
        return f"<Sweep with the cost {self.cost:.6g}>"


@dataclass(frozen=True, eq=False)
class SampledOptimum(Sweep):
    """The `Sweep` at the best controls that `SampledProblem.optimize` found.

    >>> cost = lambda t, y, u, z: (u - 2) ** 2
    >>> problem = oc.SampledProblem(lambda t, y, u, z: u, cost, torch.tensor(0.0), [0, 1, 2])
    >>> problem.optimize(torch.zeros(2)).controls.round(decimals=2)
    tensor([2., 2.])
    """

    converged: bool
    """Whether the search met its tolerance."""
    stationarity: float
    """‖∂H/∂u‖ ‖u‖ in L²: the most that the cost falls, to first order, if u moves by its size."""
    iterations: int
    """How many steps of descent it took."""
    initial_cost: float
    """The cost of the controls from which it began."""

    def __repr__(self) -> str:
        ending = "converged" if self.converged else "did not converge"
        return summary(
            f"SampledOptimum that {ending} in {self.iterations} iterations",
            cost=self.cost,
            initial_cost=self.initial_cost,
            stationarity=self.stationarity,
        )


class Descent:
    """scipy's L-BFGS-B on √dt u, so that neither the steps nor their number bias the search."""

    def __init__(
        self,
        sweep: Callable[[Tensors], Sweep],
        times: Sequence[float],
        controls: Tensors,
        bounds: tuple[Bound, Bound],
        rtol: float,
        atol: float,
    ) -> None:
        self._run, self._like, self._rtol, self._atol = sweep, controls, rtol, atol
        self._layout = Layout.of(controls, 1)
        self._roots = np.sqrt(np.diff(times))[:, None]
        self._low, self._high = (
            (self._flat(self._spread(bound, default)) * self._roots).ravel()
            for bound, default in zip(bounds, (-math.inf, math.inf), strict=True)
        )
        if not (self._low <= self._high).all():
            raise ValueError("A lower bound is above its upper bound, or is NaN.")
        self._x = (self._flat(controls) * self._roots).ravel().clip(self._low, self._high)
        self._best = self._sweep(self._x)

    def _flat(self, parts: Tensors) -> np.ndarray:
        return to_host(self._layout.pack(parts))

    def _spread(self, bound: Bound, default: float) -> Tensors:
        if not (isinstance(bound, tuple) and isinstance(self._like, tuple)):
            bound = map_tree(lambda _: bound, self._like)
        return map_tree(
            lambda u, x: (
                torch.as_tensor(default if x is None else x, dtype=u.dtype).to(u).expand_as(u)
            ),
            self._like,
            bound,
        )

    def _sweep(self, x: np.ndarray) -> Sweep:
        flat = self._layout.ops.array(x.reshape(len(self._roots), -1) / self._roots)
        return self._run(map_tree(Tensor.to, self._layout.unpack(flat), self._like))

    def _slope(self, sweep: Sweep) -> np.ndarray:
        return (self._flat(sweep.gradient) / self._roots).ravel()

    def _objective(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        best = self._best
        try:
            sweep = best if np.array_equal(x, self._x) else self._sweep(x)
        except SolverError:
            sweep = None
        # A trial that blows up is reported as a parabola that sends the search well back.
        with np.errstate(over="ignore", invalid="ignore"):
            promised = abs(self._slope(best) @ (x - self._x))
            if sweep is None or sweep.cost > best.cost + 1e3 * (promised + abs(best.cost)):
                return best.cost + 4 * promised, -9 * self._slope(best)
        if sweep.cost < best.cost:
            self._x, self._best = x.copy(), sweep
        return sweep.cost, self._slope(sweep)

    def _stationarity(self) -> float:
        x, slope = self._x, self._slope(self._best)
        held = np.where(slope > 0, x <= self._low, x >= self._high)
        return float(norm(slope[~held], check_finite=False)) * float(norm(x) or 1.0)

    def _converged(self) -> bool:
        return self._stationarity() <= self._atol + self._rtol * abs(self._best.cost)

    def run(self, max_iterations: int) -> SampledOptimum:
        def stop(_: np.ndarray) -> None:
            if self._converged():
                raise StopIteration

        first, iterations, before = self._best.cost, 0, math.inf
        # A line search that fails with stale curvature often succeeds without it.
        while iterations < max_iterations and self._best.cost < before:
            before = self._best.cost
            limits = {"maxiter": max_iterations - iterations, "maxfun": math.inf}
            bounded = np.isfinite(self._low).any() or np.isfinite(self._high).any()
            result = minimize(
                self._objective,
                self._x,
                jac=True,
                method="L-BFGS-B",
                bounds=Bounds(self._low, self._high) if bounded else None,
                callback=stop,
                options={"ftol": 0, "gtol": 0, "maxcor": _CURVATURE_PAIRS, **limits},
            )
            iterations += max(1, result.get("nit", 0))
            if self._converged():
                break
        return SampledOptimum(
            **vars(self._best),
            converged=self._converged(),
            stationarity=self._stationarity(),
            iterations=iterations,
            initial_cost=first,
        )
