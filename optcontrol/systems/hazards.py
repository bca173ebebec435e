"""The times that steps must not pass over, although nothing jumps there: pulses and poles."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from optcontrol._core.types import Floats
from optcontrol.systems.crossings import merged
from optcontrol.systems.jumps import distinct_rows
from optcontrol.systems.landmarks import MOST_TURNS, MOST_TURNS_IN_ALL, Known, Rows
from optcontrol.systems.poles import Poles, divisors
from optcontrol.systems.pulses import Pulses, steep_parts
from optcontrol.systems.symbolic import SymbolicEquations


class Horizon(NamedTuple):
    """A span has so many pulses that they are listed only from its `first` time to this one."""

    first: Floats
    time: Floats

    def check(self, *times: Floats) -> None:
        """Refuse times that lie beyond it."""
        if any(np.any((t - self.time) * np.sign(self.time - self.first) > 0) for t in times):
            raise ValueError(
                f"There are more than {MOST_TURNS:,} pulses in this span, or "
                f"{MOST_TURNS_IN_ALL:,} in all its rows. Solve it in parts."
            )


class Stops(NamedTuple):
    times: np.ndarray
    """One row, or one for each of the batch, padded with ∞."""
    has_poles: bool
    horizon: Horizon | None


class Hazards:
    """Those of some equations, for adaptive steps or for fixed ones.

    Fixed steps resolve the field as finely as was asked, so they stop only for poles and events.
    """

    def __init__(
        self, equations: SymbolicEquations, constants: frozenset[sp.Symbol], adaptive: bool
    ) -> None:
        rates, events = equations.rates, equations.events
        known = Known(equations.time, tuple(x for x in equations.parameters if x in constants))
        watched = [*rates * adaptive, *events]
        steep = list(steep_parts(known, watched))
        switches = [x for _, own in steep for x in own] + known.switches(sp.Tuple(*events))
        parts = [
            *(node for node, _ in steep),
            *(switch.argument for switch in switches),
            *(x for x in (*rates, *events) if divisors(known, [x])),
        ]
        symbols = {x for part in parts for x in part.free_symbols}
        self.parameters = tuple(x for x in known.parameters if x in symbols)
        """Only those that matter, so that rows which differ in others are examined once."""
        known = Known(equations.time, self.parameters)
        self._poles = Poles(known, rates)
        pulses = Pulses(known, rates * adaptive), Pulses(known, events, boxes=True)
        self._pulses = [x for x in pulses if x.landmarks]
        self._landmarks = [x for part in (self._poles, *pulses) for x in part.landmarks]
        self._moving = sorted({k for landmarks in self._landmarks for k in landmarks.used})
        self._remembered = lru_cache(maxsize=16)(self._find)
        self._everywhere = lru_cache(maxsize=16)(self._all_landmarks)

    def __bool__(self) -> bool:
        return bool(self._landmarks)

    def stops(self, values: Sequence[Any], first: Any, last: Any, dt: float) -> Stops | None:
        """With fixed steps of length `dt` or else ∞. The others are floats, or go by row."""
        if not all(type(value) is float for value in (first, last, *values)):
            return self._find(values, first, last, dt)
        if self._few:
            times, (low, high) = (
                self._everywhere(*[values[k] for k in self._moving]),
                sorted((first, last)),
            )
            if times[bisect_left(times, low)] > high:
                return None
        return self._remembered(tuple(values), first, last, dt)

    def pole_near(self, values: Sequence[Any], t: float, last: float) -> tuple[float, sp.Expr]:
        """The next pole from t on, and the divisor that vanishes there. It is ±∞ if none is."""
        behind = t - 1e-9 * (last - t) - np.sign(last - t) * 1e-12 * abs(t)
        with np.errstate(all="ignore"):
            tables = self._poles.find(Rows.of(np.array([[behind, last, *values]], float)))
        pairs = zip(tables, self._poles.divisors, strict=True)
        poles = [(float(time), divisor) for table, divisor in pairs for time in table[0]]
        return min(poles, key=lambda pole: abs(pole[0] - t), default=(np.inf, sp.S.One))

    @cached_property
    def _few(self) -> bool:
        """Whether the landmarks can be listed once for every span."""
        return all(landmarks.in_closed_form for landmarks in self._landmarks)

    def _all_landmarks(self, *moving: float) -> list[float]:
        always = Rows.of(np.array([[-1e300, 1e300, *[0.0] * len(self.parameters)]]))
        always.values[0, self._moving] = moving
        with np.errstate(all="ignore"):
            found = [x.places(always)[0].times for x in self._landmarks]
        return [*np.sort(np.concatenate(found)).tolist(), np.inf]

    def _find(self, values: Sequence[Any], first: Floats, last: Floats, dt: float) -> Stops | None:
        distinct, index = distinct_rows([first, last, *values])
        if not len(distinct) or np.all(first == last):
            return None
        with np.errstate(all="ignore"):
            poles = self._poles.find(rows := Rows.of(distinct))
            found = [x.find(rows, dt / 4) for x in self._pulses]
        tables = [*poles, *(table for table, _ in found)]
        if not any(table.size for table in tables):
            return None
        times, covered = merged(*tables), min((share for _, share in found), default=1.0)
        return Stops(
            times[:1] if (times == times[0]).all() else times[index],
            any(table.size for table in poles),
            Horizon(first, first + covered * (last - first)) if covered < 1 else None,
        )
