"""`solve_ivp`: scipy's call and result, on `solve`."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from optcontrol._core.arrays import as_float
from optcontrol._core.errors import TracingError
from optcontrol._core.naming import unknown
from optcontrol._solve import solve
from optcontrol.compat.scipy import arguments
from optcontrol.compat.scipy.arguments import Function
from optcontrol.compat.scipy.jacobians import check_shape, eager_options
from optcontrol.compat.scipy.results import OdeResult, from_solution, without_states
from optcontrol.integrate.tracing.calls import KeepsState
from optcontrol.steppers.base import Stepper
from optcontrol.steppers.registry import STEPPERS

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

# These go to `solve` as they are.
_OWN = frozenset({"backend", "breakpoints", "dt", "linear_solver", "max_steps"})
_EXPLICIT = _OWN | {"rtol", "atol", "first_step", "max_step"}
_IMPLICIT = _EXPLICIT | {"jac", "jac_sparsity"}
_LSODA = _EXPLICIT | {"jac", "lband", "uband", "min_step"}

# For each of scipy's methods, ours and the options that have an effect.
_METHODS = {
    "RK23": ("bosh3", _EXPLICIT),
    "RK45": ("dopri5", _EXPLICIT),
    "DOP853": ("dop853", _EXPLICIT),
    "Radau": ("radau5", _IMPLICIT),
    "BDF": ("bdf", _IMPLICIT),
    "LSODA": ("auto", _LSODA),
}
_MULTISTEP = ("BDF", "LSODA")  # they call an eager function far less often than ours would


class _StateChangedError(Exception):
    """scipy lends a function the solver's own state, so a write to it changes the solution."""


def solve_ivp(
    fun: Function,
    t_span: Iterable[float],
    y0: ArrayLike,
    method: str | type | Stepper = "RK45",
    t_eval: ArrayLike | None = None,
    dense_output: bool = False,
    events: Function | Iterable[Function] | None = None,
    vectorized: bool = False,
    args: Iterable[object] | None = None,
    **options: Any,
) -> OdeResult:
    """Integrate y′ = fun(t, y, *args), with the arguments and result of scipy's `solve_ivp`.

    `fun` and the events are compiled if they can be traced, and then their Jacobian is derived.
    Otherwise they run eagerly: in `solve`'s loop, or in scipy's own for "BDF" and "LSODA"
    and for a `fun` that changes its `y`.

    It differs from scipy's in these ways:

    - Every component meets the tolerance, so the steps, `nfev`, `njev` and `nlu` differ.
    - For a compiled function, `jac` is called once to check its shape, and `jac_sparsity`, `lband`
      and `uband` are not needed.
    - A `fun` that changes its `y` gets a copy if a method or an option of `solve` is used.
    - Two zeros of an event within one step are both reported.
    - Every method takes a complex `y0`. A `fun` that returns complex values for a real `y0`, or one
      number for several states, is treated as in scipy, but stays eager.
    - The result is a dict with attributes but no `OptimizeResult`, and its `sol` is not scipy's
      class. An infinite end of the span is ±1e100.

    Args:
        t_span, y0, t_eval, dense_output, events, vectorized, args: As in scipy.
        method: One of scipy's names or `OdeSolver` classes, or any method of `solve`.
        options: scipy's `rtol`, `atol`, `first_step`, `max_step`, `min_step`, `jac`,
            `jac_sparsity`, `lband` and `uband`, and `solve`'s `backend`, `breakpoints`, `dt`,
            `linear_solver` and `max_steps`.

    Returns:
        scipy's fields, with `backend` ("llvm", "numpy" or "scipy") and `eager_reason`.

    >>> oc.solve_ivp(lambda t, y: -y, (0, 1), [1.0], t_eval=[0, 1]).y.round(3)
    array([[1.   , 0.368]])
    """
    t0, t1 = t_span
    t0, t1 = as_float(t0, "t_span"), as_float(t1, "t_span")

    def on_scipy(reason: str | None) -> OdeResult:
        from scipy.integrate import solve_ivp

        options.pop("backend", None)
        given = fun, (t0, t1), y0, method, t_eval, dense_output, events, vectorized, args
        return OdeResult(solve_ivp(*given, **options), backend="scipy", eager_reason=reason)

    if isinstance(method, type):
        if method.__name__ not in _METHODS or not method.__module__.startswith("scipy."):
            return on_scipy(f"{method.__name__} is a solver of the user's own")
        method = method.__name__
    ours, effective = _method(method)
    if extraneous := [f"`{name}`" for name in options if name not in effective]:
        message = "The following arguments have no effect for a chosen solver"
        warnings.warn(f"{message}: {', '.join(extraneous)}.", stacklevel=2)
        options = {name: value for name, value in options.items() if name in effective}

    args, state = arguments.unpacked(args), arguments.initial_state(y0)
    times = None if t_eval is None else arguments.output_times(t_eval, t0, t1)
    if events is not None:
        events = [events] if callable(events) else list(events)
    most = math.inf if options.get("dt") is None else None
    settings: dict[str, Any] = {"max_steps": most, "on_failure": "status"}
    settings |= arguments.step_limits(options, abs(t1 - t0))
    tolerances = arguments.tolerances(
        options.get("rtol", 1e-3), options.get("atol", 1e-6), len(state)
    )
    options |= tolerances
    if not len(state):
        return without_states(t0, t1, times, None if events is None else len(events), dense_output)
    jac = options.get("jac")
    if effective is _IMPLICIT:
        if jac is not None:
            check_shape("jac", jac(t0, state.copy(), *args) if callable(jac) else jac, len(state))
        elif (pattern := options.get("jac_sparsity")) is not None:
            check_shape("jac_sparsity", pattern, len(state))
    own = {name: options[name] for name in _OWN.intersection(options)}
    backend = own.pop("backend", "auto")
    settings |= tolerances | own
    settings.update(method=ours, t_eval=times, dense=dense_output)
    settings["events"] = events and arguments.as_events(events, args)
    suits_scipy = isinstance(method, str) and method in _METHODS and not own
    fun_of_vector, extra = (_on_one_column(fun, args), ()) if vectorized else (fun, args)
    field = (KeepsState if suits_scipy else arguments.with_args)(fun_of_vector, extra)
    span = t0, arguments.finite_end(t1)

    solution, reason = None, None
    if backend != "numpy":
        try:
            solution = solve(
                field, span, state, backend="llvm" if backend == "auto" else backend, **settings
            )
        except TracingError as error:  # a fault of the function's own is raised again below
            if backend != "auto":
                raise
            reason = str(error)
    if solution is None:
        if method in _MULTISTEP and not own and (method == "BDF" or state.dtype.kind != "c"):
            return on_scipy(reason)
        field = _eager_field(fun_of_vector, extra, state, suits_scipy)
        settings |= eager_options(len(state), args, options)
        try:
            solution = solve(field, span, state, backend="numpy", **settings)
        except _StateChangedError:
            return on_scipy("it changes y, which in scipy is the solver's own state")
    result = from_solution(solution, times, events is not None)
    result["eager_reason"] = reason
    if not (jac is None or callable(jac)):
        result["njev"] = 0
    return result


def _method(method: str | Stepper) -> tuple[str | Stepper, frozenset[str]]:
    if isinstance(method, str) and method in _METHODS:
        return _METHODS[method]
    if isinstance(method, Stepper) or method == "auto" or method in STEPPERS:
        return method, _IMPLICIT | _LSODA
    raise ValueError(unknown("method", method, [*_METHODS, "auto", *STEPPERS]))


def _on_one_column(fun: Function, args: tuple[object, ...]) -> Function:
    return lambda t, y: np.asarray(fun(t, y[:, None], *args)).reshape(-1)


def _eager_field(
    fun: Function, args: tuple[object, ...], y0: np.ndarray, watch_state: bool
) -> Function:
    """Call it as scipy does, at a numpy time, and broadcast and cast its result to the state.

    So a division by zero in the time gives ∞ and a shorter step, where Python's floats would raise.
    """
    shape, dtype, float64, asarray = y0.shape, y0.dtype, np.float64, np.asarray

    def field(t: float, y: np.ndarray) -> ArrayLike:
        before = y.tobytes()
        value = fun(float64(t), y, *args)
        if watch_state and y.tobytes() != before:
            raise _StateChangedError
        rate = asarray(value)
        if rate.dtype is dtype and rate.shape == shape:
            return rate
        if rate.dtype.kind in "biufc" and (rate.size == 1 or rate.shape in (shape, (1, *shape))):
            return np.broadcast_to(rate.reshape(-1), shape).astype(dtype)
        return value  # `solve` says what is wrong with it

    return field
