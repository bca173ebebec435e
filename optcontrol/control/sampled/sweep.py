"""Optimal control of torch callables on given steps: the costate sweep."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optcontrol._core.arrays import to_host
from optcontrol._core.errors import SolverError
from optcontrol._core.naming import unknown
from optcontrol._core.options import checks_options
from optcontrol._core.types import ArrayLike
from optcontrol._solve import step
from optcontrol.backends.operations import leaves, map_tree
from optcontrol.control.sampled.descent import (
    Bound,
    Descent,
    SampledOptimum,
    Sweep,
    Tensors,
    arranged_like,
)
from optcontrol.steppers.base import Stepper
from optcontrol.systems.callables import CallableHamiltonian, Semilinear

_QUADRATURES = ("method", "start", "end")


@dataclass(frozen=True, eq=False)
class SampledProblem:
    """Minimise ∫ ℓ(t, y, u, z) dt + g(y(T)) along ẏ = f(t, y, u, z), with u and z held each step.

    These are equations 3 and 4 of "Continual Learning through Hamilton Equations". The costates
    are those of the steps as taken, so the gradient is exact for any method and any length of step.

    >>> cost = lambda t, y, u, z: y**2 + u**2
    >>> problem = oc.SampledProblem(lambda t, y, u, z: u, cost, torch.tensor(1.0), [0, 1, 2])
    >>> round(problem.sweep(torch.zeros(2)).cost, 4)
    2.0
    """

    dynamics: Any
    """f(t, y, u, z), a `Semilinear` with such a part, or a `Hamiltonian` H(q, p, u, z)."""
    running_cost: Callable[..., Tensor | float | None] | None
    """ℓ(t, y, u, z): one number, or None on a step that has no cost."""
    initial: Tensors
    """The state at the first time: a tensor, or a tuple of them."""
    times: ArrayLike
    """The ends of the steps, which need not be regular."""
    _: KW_ONLY
    inputs: Sequence[Any] | None = None
    """A sample z of any kind for each step. Without them z is None."""
    terminal_cost: Callable[..., Tensor | float] | None = None
    """The g above."""
    transport: Callable[..., Tensors] | None = None
    """A jump y ← transport(t, y, u, z) before each step."""
    method: str | Stepper = "rk4"
    quadrature: str = "method"
    """Integrate ℓ along with the state, or hold its value at the "start" or "end" of each step."""
    _times: list[float] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        times = to_host(self.times, "times")
        if times.ndim != 1 or len(times) < 2 or not np.isfinite(times).all():
            raise ValueError(f"times must be two or more finite times, not {self.times!r}.")
        if not (np.diff(times) > 0).all():
            raise ValueError("times must increase strictly.")
        if self.inputs is not None and len(self.inputs) != len(times) - 1:
            raise ValueError(f"There are {len(times) - 1} steps, but {len(self.inputs)} inputs.")
        if self.quadrature not in _QUADRATURES:
            raise ValueError(unknown("quadrature", self.quadrature, _QUADRATURES))
        if isinstance(self.dynamics, CallableHamiltonian) and self.quadrature == "method":
            raise ValueError("A Hamiltonian has no room for the cost: set quadrature='start'.")
        _require_tensors(self.initial, "initial")
        object.__setattr__(self, "_times", times.tolist())

    def advance(self, k: int, y: Tensors, u: Tensors) -> tuple[Tensors, Tensor]:
        """The state after step k, and that step's cost. Override it to discretise another way."""
        t, end = self._times[k : k + 2]
        z = None if self.inputs is None else self.inputs[k]
        if self.transport is not None:
            y = self.transport(t, y, u, z)
        system, like = _held(self.dynamics, u, z), leaves(y)[0]

        def cost(s: float | Tensor, state: Tensors) -> Tensor:
            s = torch.as_tensor(s, dtype=torch.float64)
            value = None if self.running_cost is None else self.running_cost(s, state, u, z)
            return _number(value, like, "running_cost")

        if self.quadrature == "method":
            system, start = _with_cost(system, cost, y), (*leaves(y), like.new_zeros(()))
            *parts, spent = step(system, t, start, end - t, method=self.method, check=False)
            return tuple(parts) if isinstance(y, tuple) else parts[0], spent
        after = step(system, t, y, end - t, method=self.method, check=False)
        return after, (end - t) * (cost(t, y) if self.quadrature == "start" else cost(end, after))

    def sweep(self, controls: Tensors) -> Sweep:
        """Run the state forward, then the costate backward from p(T) = Dg (equation 11).

        `controls` has one entry for each step, along the first axis of each tensor.

        Raises:
            SolverError: If the state, the cost or the costate is not finite, with the step.
        """
        self._check(controls)
        with torch.inference_mode(False), torch.enable_grad():
            controls = map_tree(lambda u: u.detach().clone().requires_grad_(), controls)
            states, costs = [map_tree(lambda y: _watched(y.detach().clone()), self.initial)], []
            for k, parts in enumerate(zip(*(u.unbind() for u in leaves(controls)), strict=True)):
                y, cost = self.advance(k, states[-1], arranged_like(controls, parts))
                states.append(map_tree(_watched, y))
                costs.append(cost)
            last = None if self.terminal_cost is None else self.terminal_cost(states[-1])
            like = leaves(states[-1])[0]
            terms = torch.stack([_number(x, like, "terminal_cost") for x in (*costs, last)])
            path = map_tree(lambda *y: torch.stack(y).detach(), *states)
            self._require_finite(path, "state", 0)
            self._require_finite(terms.detach().cumsum(0), "cost", 0)
            watched = (*leaves(controls), *leaves(tuple(states)))
            slopes = torch.autograd.grad(_watched(terms.sum()), watched, materialize_grads=True)
        count, parts_of_y = len(leaves(controls)), len(leaves(path))
        gradient = arranged_like(controls, slopes[:count])
        costates = arranged_like(
            path, [torch.stack(slopes[count + i :: parts_of_y]) for i in range(parts_of_y)]
        )
        self._require_finite(tuple(p[1:] for p in leaves(costates)), "costate", -1)
        self._require_finite(gradient, "gradient", -1)
        total = math.fsum(terms.tolist())
        return Sweep(total, map_tree(Tensor.detach, controls), path, costates, gradient)

    @checks_options
    def optimize(
        self,
        controls: Tensors,
        *,
        bounds: tuple[Bound, Bound] = (None, None),
        rtol: float | None = None,
        atol: float | None = None,
        max_iterations: int = 1000,
        on_failure: str = "raise",
    ) -> SampledOptimum:
        """Descend from `controls` to a stationary path, by L-BFGS in the inner product of L².

        Args:
            bounds: The least and greatest control, each None or broadcasting against `controls`.
            rtol, atol: Stop when `stationarity` is within atol + rtol |cost|. They default to the
                precision to the powers 1/3 and 4/5. The cost's own error is nearer rtol².
            on_failure: "status" returns the best path found, which never costs more than the
                first, with `converged` false.

        Raises:
            SolverError: If the descent does not converge, or the first sweep is not finite.
        """
        if on_failure not in ("raise", "status"):
            raise ValueError(unknown("on_failure", on_failure, ("raise", "status")))
        self._check(controls)
        precision = max(torch.finfo(x.dtype).eps for x in leaves((controls, self.initial)))
        rtol = precision ** (1 / 3) if rtol is None else rtol
        atol = precision ** (4 / 5) if atol is None else atol
        if not (rtol >= 0 and atol >= 0 and max_iterations >= 0):
            raise ValueError("rtol, atol and max_iterations must not be negative.")
        descent = Descent(self.sweep, self._times, controls, bounds, rtol, atol)
        best = descent.run(max_iterations)
        if not best.converged and on_failure == "raise":
            cause = (
                "Raise max_iterations=, unless the cost is unbounded below."
                if best.iterations >= max_iterations
                else "No step lowers the cost: it may have a kink, be random or unbounded below, "
                "or need float64 or a looser rtol=."
            )
            raise SolverError(
                f"The descent did not converge in {best.iterations} iterations. The cost went from "
                f"{best.initial_cost:.6g} to {best.cost:.6g}, and the stationarity is "
                f"{best.stationarity:.3g}. {cause} on_failure='status' returns the best path."
            )
        return best

    def _check(self, controls: Tensors) -> None:
        _require_tensors(controls, "controls")
        for part in leaves(controls):
            if part.shape[:1] != (len(self._times) - 1,):
                raise ValueError(
                    f"The controls have shape {tuple(part.shape)}, but their first axis must hold "
                    f"the {len(self._times) - 1} steps."
                )

    def _require_finite(self, path: Tensors, what: str, which: int) -> None:
        rows = [x.isfinite().reshape(len(x), -1).all(1) for x in leaves(path)]
        if failed := (~torch.stack(rows).all(0)).nonzero().flatten().tolist():
            t = self._times[failed[which]]
            raise SolverError(
                f"The {what} is not finite at step {failed[which]}, t = {t:g}. The steps may be "
                "too long for the method, or the path may blow up or leave a function's domain.",
                t,
            )


def _require_tensors(value: Tensors, name: str) -> None:
    parts = value if isinstance(value, tuple) else (value,)
    if not parts or not all(isinstance(x, Tensor) and x.is_floating_point() for x in parts):
        raise TypeError(f"{name} must be a floating-point tensor or a tuple of them.")


def _watched(x: Tensor) -> Tensor:
    """The same values as a node of their own in the graph."""
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()


def _number(value: Tensor | float | None, like: Tensor, name: str) -> Tensor:
    value = torch.as_tensor(0.0 if value is None else value, dtype=like.dtype, device=like.device)
    if value.numel() != 1:
        raise ValueError(f"{name} must return one number, not shape {tuple(value.shape)}.")
    return value.reshape(())


def _held(dynamics: Any, u: Tensors, z: object) -> Any:
    """The system during one step."""
    if isinstance(dynamics, Semilinear):
        return Semilinear(dynamics.linear, _held(dynamics.nonlinear, u, z))
    if isinstance(dynamics, CallableHamiltonian):
        return replace(dynamics, H=_held(dynamics.H, u, z))
    return lambda *arguments: dynamics(*arguments, u, z)


def _with_cost(system: Any, cost: Callable[..., Tensor], y: Tensors) -> Any:
    """The system with the cost so far as one more part of its state."""
    if isinstance(system, Semilinear):
        linear = system.linear
        blocks = linear if isinstance(linear, tuple) else (linear,) * len(leaves(y))
        return Semilinear((*blocks, 0.0), _with_cost(system.nonlinear, cost, y))

    def rate(t: float | Tensor, parts: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        state = arranged_like(y, parts[:-1])
        rates = system(t, state)
        return (*(rates if isinstance(y, tuple) else (rates,)), cost(t, state))

    return rate
