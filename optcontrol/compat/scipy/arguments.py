"""The arguments of `solve_ivp`, checked as scipy checks them, and in the terms of `solve`."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from optcontrol._core.arrays import as_array
from optcontrol.integrate.events.event import Event

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

Function: TypeAlias = "Callable[..., ArrayLike]"

_LEAST_RTOL, _MOST_RTOL = 100 * 2.0**-52, 0.99
_HUGE = 1e100  # stands for ∞, and its square does not overflow


def with_args(function: Function, args: tuple[object, ...]) -> Function:
    return (lambda t, y: function(t, y, *args)) if args else function


def unpacked(args: Iterable[object] | None) -> tuple[object, ...]:
    try:
        return () if args is None else tuple(args)
    except TypeError as error:
        raise TypeError(
            f"Supplied 'args' cannot be unpacked. Give a tuple, as in args=({args},)."
        ) from error


def initial_state(y0: ArrayLike) -> np.ndarray:
    state = np.asarray(as_array(y0, "`y0`"))
    state = state.astype(complex if state.dtype.kind == "c" else float, copy=False)
    if state.ndim != 1:
        raise ValueError("`y0` must be 1-dimensional.")
    if np.count_nonzero(np.isfinite(state)) < len(state):
        raise ValueError("All components of the initial state `y0` must be finite.")
    return state


def finite_end(t1: float) -> float:
    return math.copysign(_HUGE, t1) if math.isinf(t1) else t1


def output_times(t_eval: ArrayLike, t0: float, t1: float) -> np.ndarray:
    times = np.asarray(as_array(t_eval, "`t_eval`"))
    if times.ndim != 1:
        raise ValueError("`t_eval` must be 1-dimensional.")
    rising = times if t0 <= t1 else times[::-1]
    unsorted = np.count_nonzero(rising[1:] <= rising[:-1])
    if len(times):
        first, last = (times.min(), times.max()) if unsorted else (rising[0], rising[-1])
        if first < min(t0, t1) or last > max(t0, t1):
            raise ValueError("Values in `t_eval` are not within `t_span`.")
    if unsorted and t0 != t1:
        raise ValueError("Values in `t_eval` are not properly sorted.")
    return times


def as_events(functions: Iterable[Function], args: tuple[object, ...]) -> list[Event]:
    events = []
    for function in functions:
        terminal, direction = getattr(function, "terminal", 0), getattr(function, "direction", 0)
        if terminal and not (terminal > 0 and int(terminal) == terminal):
            raise ValueError(
                "The `terminal` attribute of each event must be a boolean or positive integer."
            )
        sign = 1 if direction > 0 else -1 if direction < 0 else 0
        events.append(Event(with_args(function, args), sign, int(terminal or 0), at_start=True))
    return events


def tolerances(rtol: ArrayLike, atol: ArrayLike, size: int) -> dict[str, float | np.ndarray]:
    """Within the ranges that `solve` takes. An infinite atol leaves a component uncontrolled."""
    if (
        type(rtol) is type(atol) is float
        and _LEAST_RTOL <= rtol <= _MOST_RTOL
        and 0 <= atol <= _HUGE
    ):
        return {"rtol": rtol, "atol": atol}
    relative, absolute = np.asarray(rtol, float), np.asarray(atol, float)
    if (relative < _LEAST_RTOL).any():
        message = f"At least one element of `rtol` is too small. It is raised to {_LEAST_RTOL}."
        warnings.warn(message, stacklevel=3)
    if absolute.ndim and absolute.shape != (size,):
        raise ValueError("`atol` has wrong shape.")
    if (absolute < 0).any():
        raise ValueError("`atol` must be positive.")
    return {
        "rtol": relative.clip(_LEAST_RTOL, _MOST_RTOL)[()],
        "atol": np.minimum(absolute, _HUGE),
    }


def step_limits(options: dict[str, Any], span: float) -> dict[str, float]:
    limits = {}
    if (first_step := options.get("first_step")) is not None:
        if first_step <= 0:
            raise ValueError("`first_step` must be positive.")
        if first_step > span:
            raise ValueError("`first_step` exceeds bounds.")
        limits["first_step"] = first_step
    if (max_step := options.get("max_step", math.inf)) < math.inf:
        if max_step <= 0:
            raise ValueError("`max_step` must be positive.")
        limits["max_step"] = max_step
    if min_step := options.get("min_step"):
        if min_step < 0:
            raise ValueError("`min_step` must be nonnegative.")
        limits["min_step"] = min_step
    return limits
