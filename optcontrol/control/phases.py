"""`Phases`: control problems that follow one another."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

import sympy as sp

from optcontrol._core.arrays import as_dict
from optcontrol._core.free import Free
from optcontrol._core.types import ExprLike, Key
from optcontrol.control.problem import ControlProblem
from optcontrol.control.statement import Memoizing
from optcontrol.systems.ode import as_written

Links: TypeAlias = "Mapping[int, Mapping[Key, ExprLike | Free]]"


@dataclass(frozen=True, eq=False)
class Phases(Memoizing):
    """Control problems that follow one another, and whose costs add up, for `optimize`.

    Each phase may have its own states, controls, dynamics and constraints. A state carries over
    from the phase before unless a link says otherwise, and an initial value is a further condition.

    A later phase begins when the one before ends. Its `t_span` is `(0, duration)`, or gives the
    time of its end: `(start, end)` after a fixed end, and `(oc.Free(), end)` after any. In its
    formulas the time is that since the whole problem's origin. A phase whose start is free cannot
    read a `Signal`: write that input as `oc.Table(times, values)(t)`.

    An integral in a constraint is taken over its phase. In a list of guesses, the time's entry is
    a duration or an end, as the phase's span is.

    Args:
        phases: The `ControlProblem`s, in order.
        links: {k: {state: its value at the start of phase k}}, counting from 0. A value is an
            expression in the states at the end of phase k − 1, the time and the parameters, or
            `Free`, which lets the state jump. Link 0 takes the end of the last phase, and so closes
            a cycle.

    >>> v, m, u = sp.symbols("v m u")
    >>> burn = oc.ControlProblem({v: u / m, m: -u}, [u], t_span=(0, 1))
    >>> oc.Phases([burn.replace(initial=[0, 9]), burn], links={1: {m: m - 2}}).entry(1)
    {v: v, m: m - 2}
    """

    phases: tuple[ControlProblem, ...]
    links: Links = field(default_factory=dict)
    _cache: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        phases = tuple(self.phases) if isinstance(self.phases, Iterable) else ()
        if not phases or not all(isinstance(x, ControlProblem) for x in phases):
            raise TypeError(f"Phases takes a list of oc.ControlProblem, not {self.phases!r}.")
        links = {k: dict(as_dict(x, "A link")) for k, x in as_dict(self.links, "links").items()}
        if strays := links.keys() - range(len(phases)):
            raise ValueError(
                f"There is no phase {strays.pop()!r} to link to. A link's key is the index of the "
                f"phase that it begins, from 0 to {len(phases) - 1}."
            )
        vars(self).update(phases=phases, links=links)
        for k in range(len(phases)):
            self._check(k)

    def entry(self, k: int) -> dict[sp.Symbol, sp.Expr | Free]:
        """The states at the start of phase k, from those at the end of the one before."""
        before, phase = self.phases[k - 1], self.phases[k]
        carried = {x: x for x in phase.states if k and x in before.states}
        given = phase.by_state(self.links.get(k, {})).items()
        return carried | {
            x: value if isinstance(value, Free) else before.system.in_symbols(value)
            for x, value in given
        }

    def counts_duration(self, k: int) -> bool:
        """Whether the span of phase k gives its duration, and not the time of its end."""
        return k > 0 and not self.phases[k].free_start and self.phases[k].t_span[0] == 0

    def fixed_end(self, k: int) -> float | None:
        """The time at which phase k ends, if that is known beforehand."""
        end = self.phases[k].t_span[1]
        start = self.fixed_end(k - 1) if self.counts_duration(k) else 0.0
        return None if start is None or isinstance(end, Free) else start + end

    def replace(self, **changes: Iterable[ControlProblem] | Links) -> Self:
        """The same, but for these arguments of its constructor."""
        return replace(self, **changes)  # type: ignore[arg-type]

    def _check(self, k: int) -> None:
        before, phase, entry = self.phases[k - 1], self.phases[k], self.entry(k)
        absent = {x for y in self.phases for x in (*y.states, *y.controls)} - {*before.states}
        for x, value in entry.items():
            if not isinstance(value, Free) and (used := absent & value.free_symbols):
                raise ValueError(
                    f"The link for {as_written(x)} uses {as_written(min(used, key=str))}, which is "
                    "no state of the phase before."
                )
        if not k:
            return
        for x in phase.states:
            if x not in entry and x not in phase.initial and x not in phase.periodic:
                raise ValueError(
                    f"The state {as_written(x)} of phase {k} is not in the phase before. Give it "
                    "an initial value or a link."
                )
        start, end = phase.t_span[0], self.fixed_end(k - 1)
        follows = end is not None and abs(start - end) <= 1e-12 * abs(end)
        if not (phase.free_start or start == 0 or follows):
            ending = "is free" if end is None else f"is at {end:g}"
            raise ValueError(
                f"Phase {k} starts at {start:g}, but the end of the one before {ending}. Give its "
                "t_span as (0, duration), or as (oc.Free(), end)."
            )
