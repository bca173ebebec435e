"""Events: the times at which a function of the state changes sign, and what happens then."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from optcontrol._core.arrays import is_sympy, to_host
from optcontrol._core.types import ArrayLike, Key, StateLike
from optcontrol.backends.operations import Scalar, Vector
from optcontrol.integrate.state import EventKind
from optcontrol.systems.dynamics import SignalTerms

if TYPE_CHECKING:
    import sympy as sp

EventFunction: TypeAlias = Callable[[Scalar, Vector, SignalTerms], Scalar]
ResetFunction: TypeAlias = Callable[[Scalar, Vector, SignalTerms], Vector]
Reset: TypeAlias = "Mapping[Key, object] | Callable[..., StateLike]"


@dataclass(frozen=True)
class Event:
    """A zero of `condition`, a sympy expression or a callable `g(t, y)`.

    `direction` 1 takes only crossings from below as the integration goes, −1 only those from
    above, and 0 both. A relation such as `x > 1` happens when it becomes true. A terminal event
    ends its row, and `terminal=n` does so the n-th time. A zero at the very start is an event only
    with `at_start`, and then has the direction in which the condition leaves it.

    `reset` changes the state each time, and the solve goes on. It is a dict from states to sympy
    expressions, which all read the state before the event, or a callable `(t, y)` that returns the
    new state. With a reset and a direction, `at_start` goes without saying.

    Resets at the same time go in their order. One that takes the state across the zero of an event
    with a direction sets that event off at once. `sol.t` has the time of a reset twice, with the
    state before and after; `y_events`, and an output at that time, have the state before. Resets
    that pile up end the row with `Status.ZENO`, on the side of the surface from which it came. A
    state with the rate 0 can remember a mode, such as whether a heater is on.

    `Event.at(times)` happens at given `times` instead.

    >>> x, v = sp.symbols("x v")
    >>> bounce = oc.Event(x, direction=-1, reset={v: -v / 2})
    >>> oc.solve(oc.ODE({x: v, v: -2}), (0, 2.6), [1, 0], events=bounce).t_events[0].round(9)
    array([1. , 2. , 2.5])
    """

    condition: sp.Basic | Callable[..., ArrayLike]
    direction: int = 0
    terminal: int = False
    at_start: bool = False
    reset: Reset | None = field(default=None, hash=False)
    times: np.ndarray | None = field(default=None, kw_only=True, compare=False)
    """Those of an event that `at` has made."""

    @classmethod
    def at(cls, times: ArrayLike, reset: Reset | None = None) -> Event:
        """An event at given times: a list for all rows, or an array `(*batch, count)`.

        A time at the start of the span counts, and one at its end does not, so that solves can
        follow one another. An output at such a time has the state before the reset. Pad
        the shorter rows of an array with `np.inf`.
        """
        entries = np.ravel(times) if isinstance(times, list | tuple) else [times]
        if any(getattr(x, "requires_grad", 0) or getattr(x, "free_symbols", 0) for x in entries):
            raise ValueError(
                "Event.at takes plain numbers. For a time that is a parameter or needs a gradient, "
                "use oc.Event(t - time, direction=1, reset=...)."
            )
        table = np.sort(np.atleast_1d(to_host(times, "The times of an event")))
        if np.isnan(table).any():
            raise ValueError("The times of an event must be numbers, but one is NaN.")
        if (twice := table[..., 1:][table[..., 1:] == table[..., :-1]]).size and twice[0] < np.inf:
            raise ValueError(f"An event is given the time {twice[0]} twice. Use two events.")
        return cls(_never, reset=reset, times=table)

    def __post_init__(self) -> None:
        if self.direction not in (-1, 0, 1):
            raise ValueError(f"An event's direction is -1, 0 or 1, not {self.direction!r}.")
        if not (
            isinstance(self.terminal, Real | np.bool_) and self.terminal >= 0 == self.terminal % 1
        ):
            raise ValueError(
                f"An event's terminal is True, False or a count, not {self.terminal!r}."
            )
        if not (self.reset is None or callable(self.reset) or isinstance(self.reset, Mapping)):
            raise TypeError(
                f"A reset is a dict {{state: new value}} or a callable (t, y), not {self.reset!r}."
            )

    def kind(self) -> EventKind:
        """What a kernel needs to know about it, beside its condition."""
        return EventKind(
            self.direction,
            int(self.terminal),
            bool(self.at_start),
            self.reset is not None,
            self.times is not None,
        )

    @classmethod
    def listed(cls, given: Any) -> list[Event]:
        """From one event or condition, several, or None."""
        if given is None:
            return []
        single = callable(given) or isinstance(given, Event) or is_sympy(given)
        return list(map(cls.of, [given] if single else given))

    @classmethod
    def of(cls, given: Event | sp.Basic | Callable[..., ArrayLike]) -> Event:
        """Accept a bare condition, and the attributes that scipy reads from a callable."""
        if not isinstance(given, Event):
            direction = getattr(given, "direction", 0)
            given = cls(given, (direction > 0) - (direction < 0), getattr(given, "terminal", False))
        condition = given.condition
        if is_sympy(condition):
            import sympy as sp

            if isinstance(condition, sp.Eq):
                return replace(given, condition=condition.lhs - condition.rhs)
            if isinstance(condition, sp.Lt | sp.Le | sp.Gt | sp.Ge):
                difference = condition.gts - condition.lts
                return replace(given, condition=difference, direction=given.direction or 1)
            if isinstance(condition, sp.Expr):
                return given
        if not callable(condition):
            raise TypeError(
                "An event is a real expression, one relation or a callable g(t, y), "
                f"not {condition!r}."
            )
        return given


def _never(t: object, y: object) -> float:
    """The condition of an event at given times."""
    return 1.0
