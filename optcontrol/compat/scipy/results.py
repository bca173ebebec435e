"""What `solve_ivp` returns, in scipy's shapes: states run down the first axis, times the second."""

from __future__ import annotations

from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from optcontrol._core.errors import Status

if TYPE_CHECKING:
    from collections.abc import Callable

    from numpy.typing import ArrayLike

    from optcontrol.integrate.output.dense import DenseOutput
    from optcontrol.integrate.output.solution import Solution

_TOO_SMALL = "Required step size is less than spacing between numbers."
_MESSAGES = {
    Status.FINISHED: "The solver successfully reached the end of the integration interval.",
    Status.EVENT: "A termination event occurred.",
    Status.NOT_FINITE_AT_START: "The derivative is not finite at the start.",
    Status.STEP_FAILED: _TOO_SMALL,
    Status.STEP_TOO_SMALL: _TOO_SMALL,
    Status.TOO_MANY_STEPS: "The limit on the number of steps was reached.",
    Status.ZENO: "The derivative switches endlessly often in a finite time.",
    Status.POLE: _TOO_SMALL,
}


class OdeResult(dict[str, Any]):
    """A dict whose entries are also its attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setattr__(self, name: str, value: object) -> None:
        self[name] = value

    def __delattr__(self, name: str) -> None:
        del self[name]

    def __dir__(self) -> list[str]:
        return list(self)

    def __repr__(self) -> str:
        width = max(map(len, self), default=0)
        with np.printoptions(precision=3, threshold=6, edgeitems=2):
            values = [str(value).replace("\n", "\n  " + width * " ") for value in self.values()]
        return "\n".join(f"{name:>{width}}: {x}" for name, x in zip(self, values, strict=True))


class OdeSolution:
    """The state at any time. Beyond `t_min` and `t_max`, the nearest step's polynomial goes on."""

    def __init__(self, states: Callable[[np.ndarray], np.ndarray], ts: np.ndarray) -> None:
        self._states = states
        self.ts = ts
        """The times between the steps, in the order of integration."""
        self.n_segments = len(ts) - 1
        self.ascending = bool(ts[-1] >= ts[0])
        self.t_min, self.t_max = sorted(ts[[0, -1]])

    @cached_property
    def interpolants(self) -> list[OdeSolution]:
        """One for each step, valid between its own `t_min` and `t_max`."""
        return [OdeSolution(self._states, self.ts[k : k + 2]) for k in range(self.n_segments)]

    def __call__(self, t: ArrayLike) -> np.ndarray:
        """The state (n,) at one time, or the states (n, len(t)) at several."""
        times = np.asarray(t, float)
        if times.ndim > 1:
            raise ValueError("`t` must be a float or a 1-D array.")
        return self._states(times).T


def from_solution(solution: Solution, t_eval: np.ndarray | None, has_events: bool) -> OdeResult:
    """`t_eval` is as the user gave it."""
    t: np.ndarray | list[float]
    t, y, status, stats = solution.t, solution.y, solution.status, solution.stats
    if t_eval is None:
        kept = [0, 0] if len(t) == 1 and status >= 0 else _distinct(solution.t)
        t, y = solution.t[kept], y[kept].T
    else:
        count = len(t_eval)
        if status != Status.FINISHED:  # the states at the times that were not reached are NaN
            count -= int(np.isnan(y[:, 0]).sum())
        t, y = (t_eval[:count].copy(), y[:count].T) if count else ([], [])
    sol = None
    if (dense := solution._dense) is not None:
        ts = np.append(dense.step_starts(), solution.t_final)
        sol = OdeSolution(
            partial(_states, dense, solution.t_final, solution.y_final.copy()), ts[_distinct(ts)]
        )
    return OdeResult(
        message=_MESSAGES[status],
        success=status >= 0,
        status=max(int(status), -1),
        t=t,
        y=y,
        sol=sol,
        t_events=solution.t_events if has_events else None,
        y_events=[x if len(x) else np.empty(0) for x in solution.y_events] if has_events else None,
        nfev=stats.evaluations - stats.jacobian_evaluations,
        njev=stats.jacobians,
        nlu=stats.factorizations,
        backend=stats.backend,
        eager_reason=None,
    )


def _states(dense: DenseOutput, end: float, final: np.ndarray, times: np.ndarray) -> np.ndarray:
    """At the end, the final state itself: the last polynomial meets it only to rounding."""
    if not times.ndim:
        return final.copy() if (t := float(times)) == end else dense.layout.unpack(dense.at(t))
    states = dense.layout.unpack(dense.of_rows(np.zeros(1, int), times), times.shape)
    return np.where((times == end)[:, None], final, states)


def _distinct(times: np.ndarray) -> np.ndarray | slice:
    """The index of the start, and of the last of each run of steps too short to move the time."""
    moves = times[1:] != times[:-1]
    if np.count_nonzero(moves) == len(moves):
        return slice(None)
    return np.flatnonzero(np.concatenate([[True], moves[1:] & (times[1:-1] != times[0]), [True]]))


def without_states(
    t0: float, t1: float, t_eval: np.ndarray | None, events: int | None, dense: bool
) -> OdeResult:
    """The result for a system of no equations."""
    ts = np.array([t0, t1])
    t = ts if t_eval is None else t_eval.copy()
    return OdeResult(
        message=_MESSAGES[Status.FINISHED],
        success=True,
        status=0,
        t=t,
        y=np.empty((0, len(t))),
        sol=OdeSolution(_no_states, ts) if dense else None,
        t_events=None if events is None else [np.empty(0)] * events,
        y_events=None if events is None else [np.empty(0)] * events,
        nfev=0,
        njev=0,
        nlu=0,
        backend="numpy",
        eager_reason=None,
    )


def _no_states(times: np.ndarray) -> np.ndarray:
    return np.empty((*times.shape, 0))
