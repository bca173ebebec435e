"""Values for a parameter that change: a recorded signal, or feedback from the state."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from optcontrol._core.arrays import is_tensor, to_host
from optcontrol._core.naming import unknown
from optcontrol._core.types import ArrayLike, Floats, Key

KINDS = ("linear", "previous", "cubic")


class Signal:
    """A sampled input z(times[k]) = values[k], for use as a parameter.

    `kind` joins the samples by lines ("linear"), holds them ("previous") or is a "cubic" spline.

    Further axes of `values` broadcast against the batch of a symbolic system, and reach a callable
    as they are. Solvers stop at every knot, and never read outside the record.

    >>> oc.Signal([0, 1, 2], [0, 10, 0])([0.5, 1.25])
    array([5. , 7.5])
    """

    def __init__(self, times: ArrayLike, values: ArrayLike, kind: str = "linear") -> None:
        if kind not in KINDS:
            raise ValueError(unknown("kind of signal", kind, KINDS))
        if any(getattr(x, "requires_grad", False) for x in (times, values)):
            raise ValueError("A Signal carries no gradient: detach it, or use it in a callable.")
        times = np.array(to_host(times, "A Signal's array of times"))
        values = np.array(to_host(values, "A Signal's array of values"))
        if times.ndim != 1 or len(times) < 2 or values.shape[:1] != times.shape:
            raise ValueError(
                "A Signal needs two or more times and a value for each; got shapes "
                f"{times.shape} and {values.shape}."
            )
        if not (np.diff(times) > 0).all() or not np.isfinite(times).all():
            raise ValueError("A Signal's times must be finite and strictly increasing.")
        if missing := np.argwhere(~np.isfinite(values))[:1].tolist():
            raise ValueError(f"The Signal's value at t = {times[missing[0][0]]} is not finite.")
        self.times, self.values, self.kind = times, values, kind
        self.coefficients = self._pieces()
        """Entry [j, k] multiplies (t − times[k])ʲ between knots k and k + 1."""

    def _pieces(self) -> np.ndarray:
        if self.kind == "cubic":
            from scipy.interpolate import CubicSpline

            return CubicSpline(self.times, self.values).c[::-1]
        if self.kind == "previous":
            return self.values[None, :-1]
        slopes = (np.diff(self.values, axis=0).T / np.diff(self.times)).T
        return np.stack([self.values[:-1], slopes])

    def check_covers(self, t: Floats) -> None:
        first, last = self.times.item(0), self.times.item(-1)
        slack = 4 * math.ulp(max(abs(first), abs(last)))
        if np.count_nonzero(outside := (t < first - slack) | (t > last + slack)):
            raise ValueError(
                f"The Signal is read at t = {np.asarray(t)[outside][0]}, outside its record "
                f"[{first}, {last}]."
            )

    def piece(self, t: Floats) -> np.ndarray:
        """The index of the knot at or before t, short of the last."""
        return self.times[1:-1].searchsorted(t, "right")

    def __call__(self, t: ArrayLike) -> np.ndarray:
        """The values at times t, with shape (*t.shape, *values.shape[1:])."""
        t = t.numpy(force=True) if is_tensor(t) else t
        if type(t) is float:
            return self.elementwise(t)
        t = to_host(t, "The time")
        return self.elementwise(t.reshape(t.shape + (1,) * (self.values.ndim - 1)))

    def elementwise(self, t: Floats) -> np.ndarray:
        """The values at times that broadcast against one sample, each entry at its own time."""
        self.check_covers(t)
        piece, entries = self.piece(t), self.values.shape[1:]
        place = (piece, *np.indices(entries, sparse=True)) if entries else piece
        value, elapsed = self.coefficients[-1][place], t - self.times[piece]
        for coefficient in self.coefficients[-2::-1]:
            value = value * elapsed + coefficient[place]
        return value


@dataclass(frozen=True)
class Feedback:
    """A parameter that follows the state: a sympy expression, or a callable `policy(t, y)`.

    An expression is compiled with the system. A callable runs on numpy or torch.

    >>> x, u = sp.symbols("x u")
    >>> oc.solve(oc.ODE({x: u}), (0, 1), [1], params={u: oc.Feedback(-x)}).y_final.round(6)
    array([0.367879])
    """

    policy: Any


Params: TypeAlias = "Mapping[Key, ArrayLike | Signal | Feedback]"
"""The value of each parameter of a symbolic system."""
