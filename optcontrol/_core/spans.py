"""Spans of time, whose end may be free."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from optcontrol._core.arrays import rounding_slack, to_host
from optcontrol._core.types import ArrayLike


@dataclass(frozen=True)
class Free:
    """A final time or an initial value that is to be optimised, between these bounds."""

    lower: float = -math.inf
    upper: float = math.inf

    def __post_init__(self) -> None:
        for name, absent in (("lower", -math.inf), ("upper", math.inf)):
            given = getattr(self, name)
            object.__setattr__(self, name, absent if given is None else float(given))
        if not self.lower < self.upper:
            raise ValueError(f"Free needs lower < upper, not {self.lower} and {self.upper}.")


def checked_span(t_span: Sequence[float | Free]) -> tuple[float, float | Free]:
    """The start as a float, and a later end: a float, or `Free` with bounds from the start on."""
    try:
        start, end = t_span
        start, end = float(cast(float, start)), end if isinstance(end, Free) else float(end)
    except (TypeError, ValueError):
        raise TypeError(
            f"t_span must be two numbers, or a number and oc.Free(lower, upper), not {t_span!r}."
        ) from None
    if isinstance(end, Free):
        if math.isfinite(start) and start < end.upper:
            return start, Free(max(start, end.lower), end.upper)
    elif 0 < end - start < math.inf:
        return start, end
    raise ValueError(f"t_span must be finite and run forward, not {t_span!r}.")


def within_span(times: ArrayLike, start: float, end: float, beyond: float = 0.0) -> np.ndarray:
    """The times at which a result is read. Any that rounding or `beyond` excuses is pulled in."""
    slack, times = rounding_slack(times, start, end), to_host(times)
    inside = (start - slack <= times) & (times <= end + slack + beyond)
    if not inside.all():
        raise ValueError(f"The time {times[~inside][0]} is outside the span [{start}, {end}].")
    return np.asarray(np.minimum(np.maximum(times, start), end))
