"""Any stepper on a model's weights: each stage asks the closure for a gradient of its own."""

from collections.abc import Callable, Sequence
from functools import reduce

import torch

import optcontrol as oc
from learning_laws.laws.weight_law import WeightLaw

State = Sequence[torch.Tensor]
"""One parameter and its time derivatives: q, q̇, …, q⁽ⁿ⁻¹⁾."""


def step_with_closure(
    law: WeightLaw,
    stepper: oc.Stepper,
    states: Sequence[State],
    lrs: Sequence[float],
    closure: Callable[[], object] | None,
    t: float,
    dt: float,
) -> None:
    """Advance the states in place from t to t + dt, or leave them as they were if that fails.

    The parameters come with their gradients at the start of the step, and keep them. A
    stepper that needs no others needs no closure.
    """
    weights = [state[0] for state in states]
    gradients = [weight.grad for weight in weights]
    start = torch.stack([_flatten(column) for column in zip(*states, strict=True)], dim=-1)
    # As in place, a semilinear stepper reads the law at the step's end.
    frozen = law.first_order(t + dt)
    order, implicit = law.order, stepper.traits.implicit
    at_end = closure is None and stepper.traits.semilinear

    def evaluate(position: torch.Tensor) -> list[torch.Tensor | None]:
        if closure is None:
            return gradients
        # Comparing values waits for an accelerator, which an explicit step otherwise never does.
        if (position.is_cpu or implicit) and torch.equal(position, start[:, 0]):
            return gradients
        _unflatten(position, weights)
        for weight in weights:
            weight.grad = None
        with torch.enable_grad():
            closure()
        return [weight.grad for weight in weights]

    def gradient(position: torch.Tensor) -> torch.Tensor:
        parts = zip(weights, evaluate(position), lrs, strict=True)
        return _flatten(
            [torch.zeros_like(w) if g is None else lr * g.to_dense() for w, g, lr in parts]
        )

    def remainder(time: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        now = float(time) if law.varies and not at_end else t + dt
        *coefficients, gain, forcing = (law.first_order(now) if law.varies else frozen)[-1]
        rate, slope = torch.zeros_like(y), gradient(y[:, 0])
        rate[:, -1] = gain * slope + forcing
        if not law.linear:
            rate[:, -1] -= law.remainder_at(now, y, slope)
        for k, change in enumerate(coefficients - frozen[-1, :order]):
            if change:
                rate[:, -1] += change * y[:, k]
        return rate

    end = start
    try:
        field = oc.Semilinear(frozen[:, :order], remainder)
        # A closure that calls backward() cannot be differentiated again.
        jacobian = "differences" if implicit else None
        end = oc.step(field, t, start, dt, method=stepper, jacobian=jacobian, check=implicit)
    finally:
        for k, column in enumerate(zip(*states, strict=True)):
            _unflatten(end[:, k], column)
        for weight, g in zip(weights, gradients, strict=True):
            weight.grad = g


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _flatten(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """One real vector on the first tensor's device, in float32 or wider."""
    parts = [_real(tensor.detach()).reshape(-1) for tensor in tensors]
    dtype = reduce(torch.promote_types, (part.dtype for part in parts), torch.float32)
    return torch.cat([part.to(parts[0].device, dtype) for part in parts])


def _unflatten(vector: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
    targets = [_real(tensor.detach()) for tensor in tensors]
    for target, part in zip(targets, vector.split([x.numel() for x in targets]), strict=True):
        target.copy_(part.reshape(target.shape))
