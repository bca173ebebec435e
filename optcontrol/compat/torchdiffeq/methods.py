"""torchdiffeq's `method` and `options`, as arguments of `solve`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypedDict, cast

import numpy as np

from optcontrol._core.arrays import to_host
from optcontrol._core.naming import unknown
from optcontrol._core.types import Array, ArrayLike
from optcontrol.backends.operations import Scalar, Vector
from optcontrol.steppers.base import Memory, Step, Stepper, Wrapper
from optcontrol.steppers.field import Field
from optcontrol.steppers.registry import STEPPERS, RungeKutta, get_stepper
from optcontrol.systems.layout import Layout

if TYPE_CHECKING:
    from torch import Tensor

_ON_GRID = {
    "euler": STEPPERS["euler"],
    "midpoint": STEPPERS["midpoint"],
    "heun2": STEPPERS["heun"],
    "heun3": RungeKutta([[], [1 / 3], [0, 2 / 3]], [1 / 4, 0, 3 / 4]),
    "rk4": RungeKutta([[], [1 / 3], [-1 / 3, 1], [1, -1, 1]], [1 / 8, 3 / 8, 3 / 8, 1 / 8]),
}
_ADAMS = ("explicit_adams", "implicit_adams", "fixed_adams")
_BORROWED = ("fehlberg2", "adaptive_heun")
_NAMES = dict.fromkeys(
    ["dopri8", *_BORROWED, *_ON_GRID, *_ADAMS, "scipy_solver", *STEPPERS, "auto"]
)

# These tune how torchdiffeq's controller meets the tolerances. Ours meets them its own way.
_TUNING = ("first_step", "safety", "ifactor", "dfactor", "dtype")
_ADAPTIVE = ("step_t", "jump_t", "max_step", "min_step", "max_num_steps", "norm", *_TUNING)
_FIXED = ("step_size", "interp", "norm")


class MethodOptions(TypedDict, total=False):
    """The options that are read. Those that only tune torchdiffeq's controller are not."""

    step_size: float | None
    grid_constructor: Callable[..., Tensor] | None
    interp: str
    perturb: bool
    max_order: int
    max_iters: int
    step_t: ArrayLike | None
    jump_t: ArrayLike | None
    min_step: float | None
    max_step: float | None
    max_num_steps: int | None
    norm: Callable[..., Tensor] | None
    solver: str


@dataclass(frozen=True)
class _OnGrid(Wrapper):
    """Interpolates as torchdiffeq does. Given a span, the field sees the grid's times exactly."""

    interp: str
    span: tuple[float, float] | None

    def resume(self, f: Field, t: Scalar, y: Vector, dt: Scalar, memory: Memory) -> Step:
        if self.span:
            f = Field(f.dynamics, replace(f.context, earliest=self.span[0], latest=self.span[1]))
        step = self.inner.resume(f, t, y, dt, memory)

        def interpolant() -> list[Vector]:
            change = step.y - y
            if self.interp == "linear":
                return [change]
            first, last = dt * f(t, y), dt * f(t + dt, step.y)
            return [first, 3 * change - 2 * first - last, first + last - 2 * change]

        return step._replace(interpolant=interpolant)


@dataclass(frozen=True)
class _Normed(Wrapper):
    """Judges a step by the user's norm of its error, in units of the tolerance."""

    norm: Callable[..., Tensor]
    layout: Layout

    def resume(self, f: Field, t: Scalar, y: Vector, dt: Scalar, memory: Memory) -> Step:
        step = self.inner.resume(f, t, y, dt, memory)
        if step.error is None:
            raise ValueError("The option 'norm' needs a method with an error estimate.")
        tensor = self.layout.ops.array
        error, scale = tensor(step.local_error()).detach(), tensor(f.scale(y, step.y)).detach()
        ratio = self.norm(self.layout.unpack(error / scale))
        return step._replace(error=scale * ratio)


def check_options(method: str | Stepper, options: Mapping[str, Any]) -> MethodOptions:
    """Return the options, if the method takes them all and their values are valid."""
    if isinstance(method, str) and ":" not in method and method not in _NAMES:
        raise ValueError(unknown("method", method, _NAMES))
    known: tuple[str, ...]
    if method in tuple(_ON_GRID):
        known = (*_FIXED, "grid_constructor", "perturb")
    elif method in _ADAMS:
        known = (*_FIXED, "max_order", "max_iters")
    elif method == "scipy_solver":
        known = ("solver", "min_step", "max_step")
    elif method in ("dopri5", "dopri8", "bosh3", *_BORROWED):
        known = _ADAPTIVE
    else:
        known = (*_ADAPTIVE, "step_size")
    for name in options:
        if name not in known:
            raise ValueError(unknown(f"{method} option", name, known))
    if (step_size := options.get("step_size")) is not None and not step_size > 0:
        raise ValueError(f"step_size must be positive, not {step_size}. t sets the direction.")
    if options.get("min_step"):
        raise ValueError(
            "The option 'min_step' is not available, since it accepts steps that miss the "
            "tolerance. Loosen rtol and atol, or bound the work with 'max_num_steps'."
        )
    if (interp := options.get("interp", "linear")) not in ("linear", "cubic"):
        raise ValueError(unknown("interp", interp, ("linear", "cubic")))
    return cast(MethodOptions, options)


def is_fixed(method: str | Stepper, options: MethodOptions) -> bool:
    return method in (*_ON_GRID, *_ADAMS) or options.get("step_size") is not None


def _torchdiffeq_stepper(name: str) -> Any:
    from optcontrol.adapters.torchdiffeq_methods import METHODS

    return METHODS[name]


def fixed_arguments(method: str | Stepper, options: MethodOptions, grid: Array) -> dict[str, Any]:
    """The steps are `step_size` long, or without it lie between the times of the grid."""
    times, step_size = to_host(grid), options.get("step_size")
    span = float(times.min()), float(times.max())
    if getattr(step_size, "requires_grad", False):
        raise ValueError("step_size carries no gradient. Differentiate by t instead.")
    dt, breakpoints = None if step_size is None else float(step_size), None
    if method in _ADAMS:
        tuning = {name: x for name, x in options.items() if name in ("max_order", "max_iters")}
        stepper = replace(_torchdiffeq_stepper(method), **{"max_order": 12} | tuning)
        if dt is None:
            dt = (span[1] - span[0]) / max(len(times) - 1, 1) or 1.0
            if not np.allclose(abs(np.diff(times)), dt, rtol=1e-3, atol=0):
                raise ValueError(f"{method} needs equal steps: space t evenly, or give step_size.")
    elif method in tuple(_ON_GRID):
        stepper = _ON_GRID[method]
        if dt is None:
            dt, breakpoints = 2 * max(map(abs, span)) or 1.0, times
        elif options.get("perturb"):
            breakpoints = times[0] + np.copysign(
                np.arange(0, span[1] - span[0], dt), times[-1] - times[0]
            )
    else:
        return adaptive_arguments(method, options, len(times), None) | {"dt": dt}
    exact = None if options.get("perturb") else span
    stepper = _OnGrid(stepper, options.get("interp", "linear"), exact)
    return {"method": stepper, "dt": dt, "breakpoints": breakpoints}


def adaptive_arguments(
    method: str | Stepper, options: MethodOptions, outputs: int, layout: Layout | None
) -> dict[str, Any]:
    """The option `norm` is applied if there is a layout to give it the state in."""
    if method == "scipy_solver":
        method = f"scipy:{options.get('solver', 'LSODA')}"
    elif method in _BORROWED:
        method = _torchdiffeq_stepper(str(method))
    elif method == "dopri8":
        method = "dop853"
    if layout and (norm := options.get("norm")) is not None:
        if isinstance(method, str) and method not in STEPPERS:
            raise ValueError(f"{method} cannot take the option 'norm'; 'dopri5' can.")
        method = _Normed(get_stepper(method), norm, layout)
    stops = [
        to_host(x).ravel() for x in (options.get("step_t"), options.get("jump_t")) if x is not None
    ]
    most, longest = options.get("max_num_steps"), options.get("max_step")
    return {
        "method": method,
        "breakpoints": np.concatenate(stops) if stops else None,
        "max_step": None if longest is None else float(longest),
        "max_steps": None if most is None else float(most) * max(outputs - 1, 1),
    }
