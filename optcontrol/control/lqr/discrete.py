"""Riccati's difference equation and its constant solution. The `dynamics` give the next state."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from scipy.linalg import solve_discrete_are

from optcontrol._core.arrays import rounding_slack
from optcontrol._core.errors import SolverError
from optcontrol.control.lqr.linear_quadratic import Coefficients
from optcontrol.control.lqr.stabilizability import why_unstabilizable
from optcontrol.control.lqr.steady import completed

_MOST_STEPS, _MOST_NUMBERS = 10**6, 10**8
_NEWTON_STEPS = 2
_ON_TIME = 1e-6  # of a period: a span's end or a knot so near to a sample is on it
_READ_ON_TIME = 1e-3  # the same for a caller's clock, which may be a long sum or in float32


def sample_times(start: float, end: float, dt: float, size: int) -> Sequence[float]:
    """With both ends. `size` is that of (y, 1, u)."""
    most = min(_MOST_STEPS, _MOST_NUMBERS // size**2)
    if (steps := (end - start) / dt) > most:
        raise ValueError(
            f"t_span has {steps:.3g} steps of {dt:g}, and the limit is {most} for this many states "
            "and controls. Take an infinite horizon, or a longer dt."
        )
    if (
        abs(steps - (count := max(1, round(steps))))
        > _ON_TIME + rounding_slack(end, start, end) / dt
    ):
        raise ValueError(f"t_span must be a whole number of steps of {dt:g}, not {steps:.9g}.")
    return [start + k * dt for k in range(count + 1)]


def on_knots(times: Sequence[float], knots: np.ndarray, dt: float) -> Sequence[float]:
    """With a signal's own times, so that rounding puts no sample just before one of its jumps."""
    moved, index = list(times), np.rint((knots - times[0]) / dt).astype(int)
    for k, knot in zip(index.tolist(), knots.tolist(), strict=True):
        if 0 < knot - times[k] <= _ON_TIME * dt:
            moved[k] = knot
    return moved


def at_samples(table: np.ndarray, start: float, dt: float, s: np.ndarray) -> np.ndarray:
    """The rows of a table that has one for each sample from the start."""
    index = np.rint((s - start) / dt).astype(int)
    slack = _READ_ON_TIME * dt + rounding_slack(s, start, start + len(table) * dt)
    if (between := abs(s - start - index * dt) > slack).any():
        raise ValueError(
            f"The time {s[between][0]} is between samples, which are {dt:g} apart from {start:g}. "
            "Hold the control of the last one."
        )
    if (index == len(table)).any():
        raise ValueError("There is no control at the final time: the last is a step before it.")
    return table[index]


def backward(
    at: Callable[[float], Coefficients], final: np.ndarray, times: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """V's form at each of the times, and (K, −k) at each but the last."""
    forms, gains = [final], []
    for t in reversed(times[:-1]):
        c = at(t)
        try:
            with np.errstate(over="raise", invalid="raise"):
                form, gain = _step(c, forms[-1])
        except np.linalg.LinAlgError:
            raise SolverError(
                f"At t = {t:g} no one control is best: R + BᵀPB is not positive definite. The cost "
                "is unbounded below, or some control has no effect on it.",
                t,
            ) from None
        except FloatingPointError:
            raise SolverError(f"From t = {t:g} the cost is too large for float64.", t) from None
        forms.append(form)
        gains.append(c.gain_of_controls(gain))
    return np.array(forms[::-1]), np.array(gains[::-1])


def algebraic(c: Coefficients, unreached: str | None = None) -> tuple[np.ndarray, np.ndarray]:
    """V's form and (K, −k) on an infinite horizon. `unreached` names a mode known to be so."""

    def change(form: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        before, gain = _step(c, form)
        return before - form, gain

    def riccati() -> np.ndarray:
        """scipy's loses digits where a step changes little. Newton's method restores them."""
        unit = abs(c.R + c.B.T @ c.Q @ c.B).max() or 1.0
        q, r = ((x + x.T) / (2 * unit) for x in (c.Q, c.R))
        found = unit * solve_discrete_are(c.A, c.B, q, r, s=c.N / unit)
        for _ in range(_NEWTON_STEPS):
            residual, gain = change(np.pad(found, (0, 1)))
            found = found + _summed(residual[:-1, :-1], c.A - c.B @ gain[:, :-1])
        return found

    return completed(c, riccati, change, unreached or why_unstabilizable(c.A, c.B, True), True)


def _summed(cost: np.ndarray, step: np.ndarray) -> np.ndarray:
    """A quadratic cost over 2⁵³ steps, by doubling (Smith, 1968), which no scaling disturbs."""
    for _ in range(53):
        if not abs(step).max() > 1e-100:
            break
        cost, step = cost + step.T @ cost @ step, step @ step
    return np.asarray_chkfinite((cost + cost.T) / 2)


def _step(c: Coefficients, form: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From V's form after a step to that before it, and (K, −k)."""
    size = len(form)
    step = np.vstack([c.dynamics, np.eye(1, len(c.cost), size - 1)])
    total = c.cost + step.T @ form @ step
    np.linalg.cholesky(total[size:, size:])
    gain = np.linalg.solve(total[size:, size:], total[size:, :size])
    # Joseph's form, a sum of squares in which nothing cancels.
    feedback = np.vstack([np.eye(size), -gain])
    closed = step @ feedback
    before = feedback.T @ c.cost @ feedback + closed.T @ form @ closed
    return (before + before.T) / 2, gain
