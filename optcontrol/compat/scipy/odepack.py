"""`odeint`: scipy's call and result, on `solve`."""

from __future__ import annotations

import warnings
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from optcontrol._core.arrays import as_array
from optcontrol._core.errors import Status, TracingError
from optcontrol._solve import solve
from optcontrol.compat.scipy import arguments
from optcontrol.compat.scipy.arguments import Function
from optcontrol.steppers.registry import STEPPERS

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from optcontrol.integrate.output.solution import Solution

Info = dict[str, np.ndarray | int | str]

_TOLERANCE = 1.49012e-8
_MESSAGES = {
    Status.FINISHED: "Integration successful.",
    Status.NOT_FINITE_AT_START: "Illegal input detected (y0 or its derivative is not finite).",
    Status.STEP_FAILED: "Repeated convergence failures (the next state is not finite).",
    Status.STEP_TOO_SMALL: "Repeated error test failures (the step became too short).",
    Status.TOO_MANY_STEPS: "Excess work done on this call (raise mxstep).",
    Status.ZENO: "Excess work done on this call (the derivative switches endlessly often).",
    Status.POLE: "Repeated error test failures (the derivative has a pole in time).",
}


def odeint(
    func: Function,
    y0: ArrayLike,
    t: ArrayLike,
    args: tuple[object, ...] = (),
    Dfun: Function | None = None,
    col_deriv: int = 0,
    full_output: int = 0,
    ml: int | None = None,
    mu: int | None = None,
    rtol: ArrayLike | None = None,
    atol: ArrayLike | None = None,
    tcrit: ArrayLike | None = None,
    h0: float = 0.0,
    hmax: float = 0.0,
    hmin: float = 0.0,
    ixpr: int = 0,
    mxstep: int = 0,
    mxhnil: int = 0,
    mxordn: int = 12,
    mxords: int = 5,
    printmessg: int = 0,
    tfirst: bool = False,
) -> Any:
    """Integrate y′ = func(y, t, *args), with the arguments and result of scipy's `odeint`.

    A `func` that can be traced is compiled and solved by `solve`'s "auto" method, with a derived
    Jacobian. Any other goes to scipy's own `odeint`.

    A compiled `func` is never called beyond the last time, and gets a copy of y. There is no limit
    of 500 steps between outputs: `mxstep` times the number of intervals limits the whole solve.
    `tcrit` gives breakpoints, and `ixpr`, `mxhnil`, `mxordn` and `mxords` have no effect.

    `full_output` takes a second solve. Its `hu`, `tcur` and `nst` are exact, while `nfe` and `nje`
    are the totals, shared out by the steps. `mused` and `nqu` describe the method that ended the
    solve, and `tsw` is NaN if that was the stiff one.

    Args:
        Dfun, col_deriv, ml, mu: The Jacobian and its band, as in scipy.
        rtol, atol, tcrit, h0, hmax, hmin, mxstep: The tolerances and limits on the steps, as in
            scipy.
        ixpr, mxhnil, mxordn, mxords, printmessg: scipy's settings of LSODA and its messages.
        tfirst: `func` takes (t, y) in place of (y, t).

    Returns:
        The states (len(t), len(y0)), and with `full_output` also a dict of statistics. A failure
        gives scipy's `ODEintWarning`, and NaN at the times that were not reached.

    >>> from optcontrol.compat.scipy import odeint
    >>> odeint(lambda y, t: -y, 1.0, [0, 1]).round(6)
    array([[1.      ],
           [0.367879]])
    """

    def on_scipy() -> Any:
        from scipy.integrate import odeint

        jacobian = Dfun, col_deriv, full_output, ml, mu
        steps = rtol, atol, tcrit, h0, hmax, hmin, ixpr, mxstep, mxhnil, mxordn, mxords
        return odeint(func, y0, t, args, *jacobian, *steps, printmessg, tfirst)

    state, times = _vector(y0, "Initial condition y0"), _vector(t, "Output times t")
    if not isinstance(args, tuple):
        raise TypeError(f"Extra arguments must be in a tuple, as in args=({args},).")
    if len(times) and np.count_nonzero(
        times[1:] < times[:-1] if times[0] <= times[-1] else times[1:] > times[:-1]
    ):
        raise ValueError("The values in t must be monotonically increasing or decreasing.")
    if not (len(state) and len(times)) or times[0] == times[-1]:
        y = np.tile(state, (len(times), 1))
        return (y, _nothing_done(times)) if full_output else y

    def in_our_order(function: Function) -> Function:
        return arguments.with_args(function, args) if tfirst else lambda t, y: function(y, t, *args)

    span = float(times[0]), float(times[-1])
    if Dfun is not None and not _fits(in_our_order(Dfun), span[0], state, ml, mu, col_deriv):
        return on_scipy()  # which raises only if it comes to need the Jacobian
    run = partial(
        solve,
        in_our_order(func),
        span,
        state,
        backend="llvm",
        on_failure="status",
        rtol=_tolerance(rtol),
        atol=_tolerance(atol),
        first_step=abs(h0) or None,
        min_step=hmin or None,
        max_step=hmax or None,
        max_steps=mxstep * (len(times) - 1) or None,
        breakpoints=tcrit,
    )
    try:
        solution = run(t_eval=times)
    except TracingError:  # scipy raises any fault of the function's own again
        return on_scipy()
    if solution.status < 0 or printmessg:
        from scipy.integrate import ODEintWarning

        warnings.warn(_MESSAGES[solution.status], ODEintWarning, stacklevel=2)
    return (solution.y, _statistics(run(), times)) if full_output else solution.y


def _vector(given: ArrayLike, name: str) -> np.ndarray:
    array = np.asarray(as_array(given, name))
    if array.dtype.kind == "c":
        raise TypeError(f"{name} must be real. solve_ivp takes complex states.")
    if array.ndim > 1:
        raise ValueError(f"{name} must be one-dimensional.")
    return array.astype(float).reshape(-1)


def _tolerance(given: ArrayLike | None) -> ArrayLike:
    return _TOLERANCE if given is None else given


def _fits(
    jacobian: Function, t: float, y: np.ndarray, ml: int | None, mu: int | None, col_deriv: int
) -> bool:
    """Whether the Jacobian can be evaluated here, and has the shape that the options declare."""
    bands = [width for width in (ml, mu) if width is not None and width >= 0]
    expected = (sum(bands) + 1 if bands else len(y), len(y))[:: -1 if col_deriv else 1]
    try:
        shape = np.asarray(jacobian(t, y.copy()), float).shape
    except Exception:
        return False
    return [n for n in shape if n != 1] == [n for n in expected if n != 1]


def _nothing_done(times: np.ndarray) -> Info:
    zeros = np.zeros(len(times[1:]))
    return {
        **{name: zeros.copy() for name in ("hu", "tolsf", "tsw")},
        **{name: zeros.astype(np.int32) for name in ("nst", "nfe", "nje", "nqu", "mused")},
        "tcur": times[1:],
        "imxer": -1,
        "lenrw": 0,
        "leniw": 0,
        "message": "Nothing was done; the integration time was 0.",
    }


def _statistics(path: Solution, times: np.ndarray) -> Info:
    """For each interval between the output times, from a solution that holds every step.

    Evaluations and Jacobians are counted over the whole solve, and shared out by the steps.
    """
    stats, info, sign = path.stats, _nothing_done(times), np.sign(times[-1] - times[0])
    steps = np.searchsorted(sign * path.t, sign * times[1:]).clip(max=len(path.t) - 1)
    share, traits = steps / max(stats.steps, 1), STEPPERS[stats.methods[-1]].traits
    counts = {
        "nst": steps,
        "nfe": np.ceil(share * stats.evaluations),
        "nje": np.ceil(share * stats.jacobians),
        "nqu": np.full(len(steps), traits.order),
        "mused": np.full(len(steps), 1 + traits.implicit),
    }
    return info | {
        **{name: count.astype(np.int32) for name, count in counts.items()},
        "hu": np.diff(path.t, prepend=path.t[0])[steps],
        "tcur": path.t[steps],
        "tsw": np.full(len(steps), np.nan if traits.implicit else times[0]),
        "message": _MESSAGES[path.status],
    }
