"""The impulses in a problem's curvature, where a path crosses a kink of a cost or a rate.

If the Hamiltonian is κ max(s, 0) plus a smooth part, its Hessian has the term κ δ(s) ∇s ∇sᵀ. Along
a path that crosses s(y, t) = 0 at the rate ṡ, the value's Hessian is therefore greater just before
the crossing than just after it, by

    κ ∇s ∇sᵀ / |ṡ|.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NoReturn

import numpy as np

from optcontrol._solve import solve
from optcontrol.control.lqr.linear_quadratic import Impulse, shift_by
from optcontrol.control.lqr.surfaces import Across, Surfaces

Function = Callable[[float], np.ndarray]

_BAND = 1e-6  # of the variables' sizes: a path that is this near a surface is on it
_REACH = 16 * _BAND
_STEPS = 64
_ALIKE = 0.01  # what differs by less, between the two edges of the band, is taken to be smooth


class Passage:
    """A path over a span, among some surfaces.

    `point(t)` is (t, y, u, parameters), and `knots` are the ends of the span and the times between
    them at which the path or the problem may jump.
    """

    def __init__(self, surfaces: Surfaces, point: Function, knots: np.ndarray) -> None:
        self._surfaces, self._point = surfaces, point
        self._hair = 256 * np.spacing(abs(knots).max())
        self._knots, self._start, self._end = knots, knots[0] + self._hair, knots[-1] - self._hair
        self._grid = np.linspace(self._start, self._end, _STEPS + 1)
        self._survey = np.array([*map(self._point, self._grid)]).T
        self._sizes = _sizes(self._survey[surfaces.variables])
        self._distances = cache(lambda t: surfaces.distances(self._point(t), self._sizes))

    def check_end(self) -> None:
        """Refuse a path that ends where the surfaces' term has a kink or a jump."""
        surfaces, end, sizes = self._surfaces, self._knots[-1], self._sizes
        for k in np.flatnonzero(abs(self._distances(end)) < _BAND).tolist():
            found = surfaces.across(k, surfaces.nearest(k, self._point(end), sizes, _REACH), sizes)
            if found.flaw or found.bends.any():
                self._refuse(k, end, "ends on a kink or a jump of the terminal cost")

    def first_contact(self) -> float | None:
        """When the path first comes to any surface, however briefly."""
        return min((enters for _, enters, _ in self._visits()), default=None)

    def ends_in_contact(self) -> bool:
        return bool((abs(self._distances(self._knots[-1])) < _BAND).any())

    def impulses(self, costate: Function, timed: np.ndarray) -> list[Impulse]:
        """In order of time. `timed` are those knots that belong to the problem, not to the path."""
        total: list[Impulse] = []
        found = (self._impulse(*visit, costate, timed) for visit in self._visits())
        for impulse in sorted(filter(None, found), key=lambda x: x.t):
            if total and impulse.t - total[-1].t <= self._hair:
                impulse = Impulse(impulse.t, impulse.cost + total.pop().cost)
            total.append(impulse)
        return total

    def _visits(self) -> Iterator[tuple[int, float, float]]:
        """Each surface, with the times at which the path enters and leaves the band about it.

        So a touch and a rest show as a crossing does, whatever noise the path has within the band.
        """

        def beyond(k: int, edge: float, t: float, _: np.ndarray) -> float:
            return self._distances(float(t))[k] - edge

        start, end, count = self._start, self._end, len(self._surfaces)
        clock = solve(
            lambda t, y: 0 * y,
            (start, end),
            0.0,
            method="euler",
            backend="numpy",
            dt=(end - start) / _STEPS,
            breakpoints=self._knots[1:-1],
            events=[partial(beyond, k, edge) for k in range(count) for edge in (-_BAND, _BAND)],
        )
        for k in range(count):
            times = np.sort(np.concatenate(clock.t_events[2 * k : 2 * k + 2])).tolist()
            times = [start] * bool(abs(self._distances(start)[k]) < _BAND) + times
            yield from ((k, *pair) for pair in zip(times[::2], [*times[1::2], end], strict=False))

    def _impulse(
        self, k: int, enters: float, leaves: float, costate: Function, timed: np.ndarray
    ) -> Impulse | None:
        surfaces, sizes, hair, t = self._surfaces, self._sizes, self._hair, (enters + leaves) / 2
        refuse = partial(self._refuse, k)
        if leaves - enters <= 2 * hair:
            self._check_jump(k, t, timed)
            return None
        within = self._grid[(enters < self._grid) & (self._grid < leaves)]
        found: list[Across] = []
        for s in (enters + hair, *within, leaves - hair):
            on = surfaces.nearest(k, self._point(s), sizes, _REACH)
            found.append(surfaces.across(k, on, sizes))
            if flaw := found[-1].flaw:
                refuse(s, f"meets {flaw}")
            if found[-1].bends.any() and found[-1].slopes[surfaces.controls].any():
                refuse(s, "meets a kink that involves a control")
        if not any(x.bends.any() for x in found):
            return None
        if not self._is_steady(k, enters, leaves):
            refuse(enters, "rests, grazes or turns on a kink of a cost or a rate")
        if leaves == self._end:
            refuse(leaves, "ends on a kink of the running cost or a rate")
        if enters == self._start:  # as at any crossing, the value is that from then on
            return None
        first, last = found[0].bends, found[-1].bends
        typical = np.fmax.reduce(abs(surfaces.terms(self._survey, sizes)[..., 1:]), axis=(0, 2))
        if (abs(first - last) > _ALIKE * (abs(first) + _ALIKE * typical)).any():
            refuse(t, "crosses a kink just as the kink changes with the time or the control")
        slopes = (found[0].slopes + found[-1].slopes) / 2
        bend = np.append(costate(t), 1) @ (first + last) / 2
        states = surfaces.states
        level = np.append(slopes[states], 0) @ shift_by(self._point(t)[states], [])
        return Impulse(t, bend / self._speed(slopes, enters, leaves) * np.outer(level, level) / 2)

    def _check_jump(self, k: int, t: float, timed: np.ndarray) -> None:
        """A jump over a surface costs nothing if the problem sets its time, whatever the state."""
        surfaces, sizes, hair = self._surfaces, self._sizes, self._hair
        before, after = self._point(t - hair), self._point(t + hair)
        moves = abs(after - before)[surfaces.states]
        variable = "state" if (moves > _BAND * sizes[: len(moves)]).any() else "control"
        if variable == "state" or abs(timed - t).min() > 2 * hair:
            found = surfaces.across(k, surfaces.between(k, before, after), sizes)
            if found.flaw or found.bends.any():
                self._refuse(k, t, f"has a {variable} that jumps over {found.flaw or 'a kink'}")

    def _is_steady(self, k: int, enters: float, leaves: float) -> bool:
        """Whether the distance runs along one line through the band, and as far again each way."""
        times = np.clip(enters + (leaves - enters) * np.arange(-1, 3), self._start, self._end)
        distances = np.array([self._distances(t)[k] for t in times])
        line = distances[1] + (distances[2] - distances[1]) * (times - enters) / (leaves - enters)
        return bool(np.ptp(line) > 0 and abs(distances - line).max() < _ALIKE * np.ptp(line) / 2)

    def _speed(self, slopes: np.ndarray, enters: float, leaves: float) -> float:
        """|ṡ|. If the path follows the dynamics, they give its rate better than its samples do."""
        velocity = (self._point(leaves) - self._point(enters)) / (leaves - enters)
        own = slopes @ velocity
        middle = self._point((enters + leaves) / 2)
        velocity[self._surfaces.states] = self._surfaces.terms(middle, self._sizes)[:-1, 0]
        driven = slopes @ velocity
        return abs(driven if abs(driven - own) < _ALIKE * abs(own) else own)

    def _refuse(self, k: int, t: float, deed: str) -> NoReturn:
        t = self._knots[0] if t <= self._start + self._hair else t
        raise ValueError(
            f"At t = {t:.6g} the path {deed}, in {self._surfaces.source(k)}. "
            "Riccati's equation cannot follow the value there. Round it off, use a t_span that "
            "leaves it out, or use oc.solve_hjb."
        )


def _sizes(rows: np.ndarray) -> np.ndarray:
    """Mostly each variable's range. One that is zero but for a solver's noise borrows a size."""
    largest = abs(rows).max(1)
    unit = min(largest.max(), 1.0) or 1.0
    return np.where(largest > _BAND * unit, np.ptp(rows, axis=1) + 1e-3 * largest, unit)
