"""Any stepper on a model's weights: each stage asks the closure for a gradient of its own."""

from collections.abc import Callable, Sequence

import torch

import optcontrol as oc
from learning_laws.base_optimizer import all_finite
from learning_laws.laws.weight_law import WeightLaw
from learning_laws.optim.flat import flatten, unflatten
from learning_laws.optim.nonlinear import OUT_OF_RANGE

State = Sequence[torch.Tensor]
"""One parameter and its time derivatives: q, q̇, …, q⁽ⁿ⁻¹⁾."""


def step_with_closure(
    law: WeightLaw,
    stepper: oc.Stepper,
    states: Sequence[State],
    slopes: Callable[[], Sequence[torch.Tensor]],
    closure: Callable[[], object],
    span: tuple[float, float],
    check: bool,
) -> None:
    """Advance the states in place over `span` = (t, dt), or leave them as they were if that fails.

    `slopes` gives each parameter's V_q from the gradient that it holds. The parameters come with
    their gradients at the start of the step, and keep them.
    """
    t, dt = span
    weights = [state[0] for state in states]
    gradients = [weight.grad for weight in weights]
    columns = list(zip(*states, strict=True))
    start, first = torch.stack(list(map(flatten, columns)), dim=-1), flatten(slopes())
    # As in place, a semilinear stepper reads the law at the step's end.
    frozen = law.first_order(t + dt)
    order, implicit = law.order, stepper.traits.implicit

    def slope_at(position: torch.Tensor) -> torch.Tensor:
        # Comparing values waits for an accelerator, which an explicit stage otherwise never does.
        if (position.is_cpu or implicit) and torch.equal(position, start[:, 0]):
            return first
        unflatten(position, weights)
        closure()
        return flatten(slopes())

    def remainder(time: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        now = float(time) if law.varies else t + dt
        system = law.first_order(now) if law.varies else frozen
        *coefficients, gain, forcing = system[-1]
        rate, slope = torch.zeros_like(y), slope_at(y[:, 0])
        rate[:, -1] = gain * slope + forcing
        if law.hessian_damping != 0:
            rate[:, -2] = system[-2, order] * slope
        if not law.linear:
            rate[:, -1] -= law.remainder_at(now, y, slope)
        for k, change in enumerate(coefficients - frozen[-1, :order]):
            if change:
                rate[:, -1] += change * y[:, k]
        return rate

    def write(state: torch.Tensor) -> None:
        for k, column in enumerate(columns):
            unflatten(state[:, k], column)

    try:
        field = oc.Semilinear(frozen[:, :order], remainder)
        # A closure that calls backward() cannot be differentiated again.
        jacobian = "differences" if implicit else None
        end = oc.step(field, t, start, dt, method=stepper, jacobian=jacobian, check=implicit)
        write(end)
        if check:
            beyond = [] if law.linear else [law.remainder_at(t + dt, end, first)]
            _require_finite([*(x.detach() for state in states for x in state), *beyond], law)
    except BaseException:
        write(start)
        raise
    finally:
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient


def _require_finite(results: Sequence[torch.Tensor], law: WeightLaw) -> None:
    if not all_finite(results):
        cause = "the step is not finite" if law.linear else OUT_OF_RANGE
        raise oc.SolverError(
            f"No step was taken: the gradient is not finite at one of its stages, or {cause}. "
            "Lower lr or dt, or clip the gradient."
        )
