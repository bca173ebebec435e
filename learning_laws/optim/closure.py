"""Any stepper on a model's weights: each stage asks the closure for a gradient of its own."""

from collections.abc import Callable, Sequence
from functools import partial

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
    start, first = torch.stack(list(map(flatten, columns))), flatten(slopes())
    implicit = stepper.traits.implicit

    def slope_at(position: torch.Tensor) -> torch.Tensor:
        # Comparing values waits for an accelerator, which an explicit stage otherwise never does.
        if (position.is_cpu or implicit) and torch.equal(position, start[0]):
            return first
        unflatten(position, weights)
        closure()
        return flatten(slopes())

    def field(time: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        now, slope = float(time) if law.varies else t, slope_at(y[0])
        rate = torch.empty_like(y)
        for row, (*factors, constant) in zip(rate, law.first_order(now).tolist(), strict=True):
            row.fill_(constant)
            for factor, x in zip(factors, (*y, slope), strict=True):
                if factor:
                    row.add_(x, alpha=factor)
        if not law.linear:
            rate[-1] -= law.remainder_at(now, y, slope)
        return rate

    def write(state: torch.Tensor) -> None:
        for row, column in zip(state, columns, strict=True):
            unflatten(row, column)

    # A closure that calls backward() cannot be differentiated again.
    step = partial(
        oc.step, method=stepper, jacobian="differences" if implicit else None, check=implicit
    )
    try:
        if stepper.traits.semilinear:  # as in place, it reads the law at the step's end
            linear = start.new_tensor(law.first_order(t + dt)[:, : law.order])
            split = oc.Semilinear(linear, lambda time, y: field(time, y.T).T - y @ linear.T)
            end = step(split, t, start.T, dt).T
        else:
            end = step(field, t, start, dt)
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
