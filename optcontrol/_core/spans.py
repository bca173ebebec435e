"""Spans of time, whose end may be free."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from optcontrol._core.arrays import as_float, rounding_slack, to_host
from optcontrol._core.types import ArrayLike


@dataclass(frozen=True)
class Free:
    """A final time or an initial value that is to be optimised, between these bounds."""

    lower: float = -math.inf
    upper: float = math.inf

    def __post_init__(self) -> None:
        for name, absent in (("lower", -math.inf), ("upper", math.inf)):
            given = getattr(self, name)
            object.__setattr__(self, name, absent if given is None else as_float(given, "A bound"))
        if not self.lower < self.upper:
            raise ValueError(f"Free needs lower < upper, not {self.lower} and {self.upper}.")


def checked_span(t_span: Sequence[float | Free]) -> tuple[float, float | Free]:
    """The start as a float, and a later end: a float, or `Free` with bounds from the start on."""
    try:
        start, end = t_span
        start = as_float(start, "The start")
        end = end if isinstance(end, Free) else as_float(end, "The end")
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"t_span must be two numbers, or a number and oc.Free(lower, upper), not {t_span!r}: "
            f"{error}"
        ) from None
    if isinstance(end, Free):
        if math.isfinite(start) and start < end.upper:
            return start, Free(max(start, end.lower), end.upper)
    elif 0 < end - start < math.inf:
        return start, end
    raise ValueError(f"t_span must be finite and run forward, not {t_span!r}.")


def within_span(times: ArrayLike, start: float, end: float, beyond: float = 0.0) -> np.ndarray:
    """The times at which a result is read. Any that rounding or `beyond` excuses is pulled in."""
    times, slack = to_host(times, "The time"), rounding_slack(times, start, end)
    inside = (start - slack <= times) & (times <= end + slack + beyond)
    if not inside.all():
        raise ValueError(f"The time {times[~inside][0]} is outside the span [{start}, {end}].")
    return np.asarray(np.minimum(np.maximum(times, start), end))
