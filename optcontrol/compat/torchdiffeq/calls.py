"""`odeint`, `odeint_adjoint` and `odeint_event`, with torchdiffeq's signatures and defaults."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from optcontrol._core.arrays import to_host
from optcontrol._core.errors import SolverError, Status
from optcontrol._solve import solve
from optcontrol.compat.torchdiffeq.methods import (
    MethodOptions,
    adaptive_arguments,
    check_options,
    fixed_arguments,
    is_fixed,
)
from optcontrol.integrate.events.event import Event
from optcontrol.steppers.base import Stepper
from optcontrol.systems.layout import Layout

Tensors = Tensor | tuple[Tensor, ...]
Function = Callable[..., Tensor | Sequence[Tensor]]
"""Of the time and the state."""
Condition = Callable[..., Tensor]
Tolerance: TypeAlias = "float | Tensor | tuple[Tolerance, ...] | list[Tolerance]"

# An event has no deadline. The search for it ends after this many fixed steps, or this long.
_MOST_FIXED_STEPS, _LONGEST_WAIT = 20_000, 1e30
_CALLBACKS = [
    f"callback_{kind}step{way}" for kind in ("", "accept_", "reject_") for way in ("", "_adjoint")
]


def odeint(
    func: Function,
    y0: Tensors,
    t: Tensor,
    *,
    rtol: Tolerance = 1e-7,
    atol: Tolerance = 1e-9,
    method: str | Stepper | None = None,
    options: Mapping[str, Any] | None = None,
    event_fn: Condition | None = None,
) -> Any:
    """The solution of y′ = func(t, y), y(t[0]) = y0 at the times t, as torchdiffeq gives it.

    Fixed steps of Runge–Kutta methods agree with torchdiffeq's to rounding, unless a jump splits
    them, and other methods to the tolerance. "dopri8" runs as `dop853`. `func` is never called
    outside the span, and gets a call or two beforehand to find its switches. Gradients by `t` are
    those of the exact solution, and an event's time and state are differentiable. A failure raises
    `SolverError`. In place of `odeint_dense`, use `solve` with `dense=True`.

    These options differ:

    - `norm` is by default the largest component, and `step_t` and `jump_t` are breakpoints.
    - `max_num_steps` times the number of intervals in `t` limits the whole solve.
    - `max_iters` defaults to 50, and reaching it is an error.
    - The Adams methods take equal steps of `step_size`. A shorter last one is "rk4".
    - `first_step`, `safety`, `ifactor`, `dfactor` and `dtype` have no effect.
    - A positive `min_step`, `func.callback_*` and any unknown option are errors.

    Args:
        func: Takes a scalar tensor in the state's precision, and the state.
        y0: A tensor or a tuple of tensors.
        t: Increasing or decreasing times.
        rtol, atol: Numbers, tensors, or one for each part of a tuple. The least rtol holds for all.
        method: One of torchdiffeq's names, by default "dopri5", or any other that `solve` takes.
            "rk4" is the 3/8 rule, and fixed steps are those of `t` unless `step_size` is given.
        options: torchdiffeq's options for that method.
        event_fn: Integrate from t[0] in the direction of t[1] until any component of
            `event_fn(t, y)` is zero. Return that time, and the states at the start and then.

    >>> oc.odeint(lambda t, y: -y, torch.ones(()), torch.tensor([0.0, 1.0]))
    tensor([1.0000, 0.3679])
    """
    return _integrate(func, y0, t, [rtol], [atol], method, options, event_fn, "auto")


def odeint_adjoint(
    func: Function,
    y0: Tensors,
    t: Tensor,
    *,
    rtol: Tolerance = 1e-7,
    atol: Tolerance = 1e-9,
    method: str | Stepper | None = None,
    options: Mapping[str, Any] | None = None,
    event_fn: Condition | None = None,
    adjoint_rtol: Tolerance | None = None,
    adjoint_atol: Tolerance | None = None,
    adjoint_method: str | None = None,
    adjoint_options: Mapping[str, Any] | None = None,
    adjoint_params: Iterable[Tensor] | None = None,
) -> Any:
    """The same as `odeint`, with gradients in memory that grows as the square root of the steps.

    The gradient is that of the forward steps, which are recomputed, and reaches every tensor that
    `func` uses, whether or not it is in `adjoint_params`. There is no backward solve:
    `adjoint_rtol` and `adjoint_atol` tighten the one solve, and `adjoint_method` and
    `adjoint_options` are only checked.

    Args:
        func, y0, t, rtol, atol, method, options, event_fn: As for `odeint`.

    >>> k = torch.tensor(1.0, requires_grad=True)
    >>> y = oc.odeint_adjoint(lambda t, y: -k * y, torch.ones(()), torch.tensor([0.0, 1.0]))
    >>> torch.autograd.grad(y[-1], k)
    (tensor(-0.3679),)
    """
    check_options(adjoint_method or method or "dopri5", adjoint_options or {})
    if adjoint_params is not None and not all(isinstance(x, Tensor) for x in adjoint_params):
        raise TypeError("adjoint_params must hold tensors.")
    # A backward tolerance can have parts for the adjoint state, which does not exist here.
    rtols = [rtol] if adjoint_rtol is None else [rtol, adjoint_rtol]
    atols = [atol] if adjoint_atol is None else [atol, _least(adjoint_atol)]
    return _integrate(func, y0, t, rtols, atols, method, options, event_fn, "checkpoint")


def odeint_event(
    func: Function,
    y0: Tensors,
    t0: Tensor,
    *,
    event_fn: Condition,
    reverse_time: bool = False,
    odeint_interface: Callable[..., tuple[Tensor, Tensors]] = odeint,
    **kwargs: Any,
) -> Any:
    """The time at which `event_fn(t, y)` first vanishes, and the states at t0 and then.

    Both are differentiable. The other arguments go to `odeint_interface`.

    Args:
        func, y0: As for `odeint`.
        reverse_time: Integrate backward from t0.

    >>> fall = lambda t, y: -torch.ones_like(y)
    >>> oc.odeint_event(fall, torch.tensor(2.0), torch.tensor(0.0), event_fn=lambda t, y: y)[0]
    tensor(2.0000)
    """
    if getattr(odeint_interface, "__module__", "").startswith("torchdiffeq"):
        raise ValueError(
            "odeint_interface must be optcontrol's odeint or odeint_adjoint: torchdiffeq's give "
            "the time of the event no gradient."
        )
    start = t0.reshape(1)
    onward = (1 + start.detach().abs()) * (-1 if reverse_time else 1)
    t = torch.cat([start, start.detach() + onward])
    return odeint_interface(func, y0, t, event_fn=event_fn, **kwargs)


@dataclass(frozen=True)
class _Field:
    """Calls `func` as torchdiffeq would."""

    func: Function
    layout: Layout
    jumps: Tensor | None
    recording: bool
    """Whether `func` may count on grad mode, even in the calls that only steer the steps."""

    def time(self, t: Tensor) -> Tensor:
        """Round to the state's precision, but never onto a jump."""
        rounded = t.to(self.layout.ops.dtype)
        if self.jumps is None or rounded.dtype == t.dtype:
            return rounded
        plain, exact = rounded.detach(), t.detach()
        way = torch.tanh(1e300 * (exact - plain)).to(plain)  # a sign() would count as a switch
        aside = plain.nextafter(plain + way * (1 + plain.abs()))
        return rounded + torch.where(torch.isin(plain, self.jumps), aside - plain, 0)

    def __call__(self, t: Tensor, y: Tensors) -> Tensor | Sequence[Tensor]:
        layout, t, recorded = self.layout, self.time(t), torch.is_grad_enabled()
        if not recorded:
            y = layout.join(x.detach().requires_grad_(self.recording) for x in layout.parts(y))
        with torch.set_grad_enabled(recorded or self.recording):
            rate = self.func(t, y)
        if not (layout.is_tuple and isinstance(rate, tuple | list) and len(rate) == len(y)):
            return rate
        return tuple(
            x.reshape(part.shape) if isinstance(x, Tensor) and x.numel() == part.numel() else x
            for x, part in zip(rate, y, strict=True)
        )


def _least(tolerance: Tolerance) -> float:
    if isinstance(tolerance, tuple | list):
        return min(map(_least, tolerance))
    return float(to_host(tolerance).min())


def _absolute(atol: Tolerance, most: float) -> Any:
    if isinstance(atol, tuple | list):
        return tuple(_absolute(part, most) for part in atol)
    return min(atol, most) if isinstance(atol, float | int) else np.minimum(to_host(atol), most)


def _check(func: Function, y0: Tensors, t: Tensor, has_event: bool) -> None:
    if not all(isinstance(x, Tensor) for x in (y0 if isinstance(y0, tuple) else (y0,))):
        raise TypeError("y0 must be a tensor or a tuple of tensors. For arrays, use oc.solve.")
    if not (isinstance(t, Tensor) and t.is_floating_point()):
        raise TypeError("t must be a floating-point tensor.")
    if t.ndim != 1 or not len(t) or not ((t.diff() > 0).all() or (t.diff() < 0).all()):
        raise ValueError("t must be one-dimensional, and strictly increasing or decreasing.")
    if has_event and len(t) != 2:
        raise ValueError(
            f"With event_fn, t is the start and one time after it, not {len(t)} times."
        )
    if callbacks := [name for name in _CALLBACKS if hasattr(func, name)]:
        raise ValueError(
            f"func.{callbacks[0]} would never be called. oc.solve reports every step in sol.t and "
            "sol.y, and counts them in sol.stats."
        )


def _grid(func: Function, y0: Tensors, t: Tensor, options: MethodOptions) -> Tensor:
    if (constructor := options.get("grid_constructor")) is None:
        return t
    if options.get("step_size") is not None:
        raise ValueError("Give step_size or grid_constructor, not both.")
    grid = constructor(func, y0, t)
    if grid[0] != t[0] or grid[-1] != t[-1]:
        raise ValueError("The grid from grid_constructor must run from t[0] to t[-1].")
    return grid


def _integrate(
    func: Function,
    y0: Tensors,
    t: Tensor,
    rtols: list[Tolerance],
    atols: list[Any],
    method: str | Stepper | None,
    given: Mapping[str, Any] | None,
    event_fn: Condition | None,
    gradient: str,
) -> Any:
    """The tightest tolerances hold. Any atol after the first is a number."""
    method = method or "dopri5"
    options = check_options(method, given or {})
    _check(func, y0, t, event_fn is not None)
    layout, fixed, times = Layout.of(y0, 0), is_fixed(method, options), to_host(t)
    if event_fn is not None:
        step_size = options.get("step_size")
        if fixed and step_size is None:
            raise ValueError("With event_fn, a fixed-step method needs the option 'step_size'.")
        wait = _MOST_FIXED_STEPS * float(step_size) if step_size else _LONGEST_WAIT
        times = times[0] + np.array([0, np.copysign(wait, times[1] - times[0])])
    if fixed:
        arguments = fixed_arguments(
            method, options, _grid(func, y0, t, options) if event_fn is None else times
        )
    else:
        arguments = adaptive_arguments(method, options, len(t), layout)
    jumps = None
    if options.get("perturb") or options.get("jump_t") is not None:
        jumps = layout.ops.array(arguments["breakpoints"])
        arguments["breakpoints"] = jumps
    if getattr(options.get("jump_t"), "requires_grad", False) and torch.is_grad_enabled():
        raise ValueError("jump_t carries no gradient. Solve up to the jump and on from it.")
    field = _Field(func, layout, jumps, gradient == "auto" and torch.is_grad_enabled())
    atol = _absolute(atols[0], min(atols[1:], default=np.inf))
    arguments |= {"rtol": _least(rtols), "atol": atol, "gradient": gradient}
    if event_fn is None:
        return solve(field, (t[0], times[-1]), y0, t_eval=t, **arguments).y
    return _until_event(field, y0, t[0], times[-1], event_fn, arguments)


def _until_event(
    field: _Field,
    y0: Tensors,
    t0: Tensor,
    t1: float,
    event_fn: Condition,
    arguments: dict[str, Any],
) -> tuple[Tensor, Tensors]:
    layout = field.layout
    with torch.no_grad():
        signs = event_fn(field.time(layout.ops.precise(t0)), y0).sign()
    t_event, y_event = t0, y0
    if signs.all():
        event = Event(lambda t, y: (signs * event_fn(field.time(t), y)).min(), terminal=True)
        solution = solve(field, (t0, t1), y0, t_eval=np.empty(0), events=event, **arguments)
        if solution.status != Status.EVENT:
            raise SolverError(f"event_fn did not reach zero by t = {t1:g}.", t1)
        t_event, y_event = solution.t_final.to(t0), solution.y_final
    ends = zip(layout.parts(y0), layout.parts(y_event), strict=True)
    return t_event, layout.join(torch.stack(pair) for pair in ends)
