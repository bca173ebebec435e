"""The narrow pulses in time of a symbolic formula, which a long step could pass over.

Sums and products of polynomials, sines and exponentials of the time vary at one pace throughout.
A narrow feature takes a steep function, and lies where an argument inside that vanishes or turns.
So each steep function is measured about those landmarks, whatever its shape.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import sympy as sp

from optcontrol.systems.calculus import derivative
from optcontrol.systems.crossings import BLOCK, tabulated
from optcontrol.systems.jumps import Switch
from optcontrol.systems.landmarks import MOST_TURNS, Formula, Known, Landmarks, Places
from optcontrol.systems.poles import divisors

_GENTLE = (
    *(sp.sin, sp.cos, sp.re, sp.conjugate),
    *(sp.Abs, sp.sign, sp.Heaviside, sp.floor, sp.ceiling, sp.frac, sp.Mod, sp.Piecewise),
)
_HIGHEST_GENTLE_POWER = 8
_RUNGS = 2.0 ** -np.arange(50)  # distances from a landmark, as shares of the room beside it
_NARROW, _NARROW_AT_START = 2, 12  # rungs; the first steps are short, and find wider pulses unaided
_FLANK = 2.0 ** np.arange(-1, 4)  # the stops on each side, in half-widths


class _Shape(NamedTuple):
    landmarks: Landmarks
    formula: Formula
    singular: list[int]
    """Which of the divisors are inside it."""


class Pulses:
    """With `boxes`, the stretch between two jumps or kinks counts as a pulse too."""

    def __init__(self, known: Known, expressions: Sequence[sp.Expr], boxes: bool = False) -> None:
        self._shapes, shared = [], {}
        singular = _singular(known, expressions)
        for node, switches in dict.fromkeys(steep_parts(known, expressions)):
            if switches not in shared:
                shared[switches] = Landmarks(known, switches)
            inside = list(map(singular.index, _singular(known, [node])))
            self._shapes.append(_Shape(shared[switches], Formula(known, [node]), inside))
        self._singular = Formula(known, singular)
        edges = (tuple(known.switches(x)) for x in expressions) if boxes else ()
        self._boxes = [Landmarks(known, x) for x in dict.fromkeys(edges) if x]
        self.landmarks = [*shared.values(), *self._boxes]

    def find(
        self, values: np.ndarray, first: float, last: float, widest: float = np.inf
    ) -> np.ndarray:
        """The table of times at which to stop, for rows of parameters, on pulses up to a width."""
        found = {x: x.places(values, first, last) for x in self.landmarks}
        stops = [(np.empty(0, int), np.empty(0))]
        for shape in self._shapes:
            places, complete = found[shape.landmarks]
            for start in range(0, len(places.times), block := BLOCK // (2 * len(_RUNGS))):
                part = places.select(slice(start, start + block))
                stops.append(self._stops(shape, values, part, (first, last), widest, complete))
        for rows, times, room in (found[landmarks][0] for landmarks in self._boxes):
            (k,) = np.nonzero((rows[:-1] == rows[1:]) & (room[:-1, 1] < widest))
            stops += [(rows[k], times[k] + share * room[k, 1]) for share in (0, 0.5, 1)]
        rows, times = map(np.concatenate, zip(*stops, strict=True))
        inside = (min(first, last) < times) & (times < max(first, last))
        return tabulated(rows[inside], times[inside], len(values))

    def _stops(
        self,
        shape: _Shape,
        values: np.ndarray,
        places: Places,
        span: tuple[float, float],
        widest: float,
        complete: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The middle, and a few points down each flank.

        The middle alone would not do: another factor may vanish there, and the error estimate of
        a step that is far too long can be small by chance.
        """
        values, centres = values[places.rows], places.times[:, None]
        singular = self._singular.vanishes(values, places.times)
        reach = places.room * [-1, 1]
        rung, isolated = _half_width(shape.formula, values, centres, reach)
        narrow = (rung >= _NARROW) | ((rung > 0) & isolated)
        narrow &= (places.room * _RUNGS[rung] < widest) & (places.room > 0)
        narrow &= (centres != span[0]) | (rung >= _NARROW_AT_START)
        narrow[singular[shape.singular].any(0)] = False
        if not complete and (narrow & isolated).any():
            raise ValueError(
                f"There are more than {MOST_TURNS:,} pulses in this span. Solve it in parts."
            )
        shares = _RUNGS[rung][..., None] * _FLANK
        times = np.hstack([centres, centres + (reach[..., None] * shares).reshape(len(rung), -1)])
        flanks = (narrow[..., None] & (shares < 1)).reshape(len(rung), -1)
        wanted = np.column_stack([narrow.any(1) & ~singular.any(0), flanks])
        half_width = np.where(narrow, places.room * _RUNGS[rung], np.inf).min(1, keepdims=True)
        leeway = np.maximum(abs(times - centres), half_width / 2) / 4
        return places.rows[np.nonzero(wanted)[0]], _shared(times[wanted], leeway[wanted], *span)


def _shared(times: np.ndarray, leeway: np.ndarray, first: float, last: float) -> np.ndarray:
    """Round to nested grids, so that pulses which overlap share their stops."""
    origin = first + 0.01 * np.e * (last - first)  # no round number, which may be singular
    spacing = 2.0 ** np.ceil(np.log2(leeway))
    rounded = origin + spacing * np.round((times - origin) / spacing)
    return np.where(spacing > 1e-12 * np.maximum(abs(origin), abs(times)), rounded, times)


def _half_width(
    formula: Formula, values: np.ndarray, centres: np.ndarray, reach: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """On each side of each centre, the innermost rung at which most of the change has happened.

    Also whether all is flat beyond the outer rungs, so that nothing leads the steps to it.
    """
    distances = np.maximum(abs(reach)[..., None] * _RUNGS, 8 * np.spacing(abs(centres))[..., None])
    times = centres[..., None] + np.sign(reach)[..., None] * distances
    heights = formula(values, times.reshape(len(times), -1)).reshape(times.shape)
    change = np.fmax(abs(heights - heights[..., -1:]), 0)
    most = change.max(-1)
    rung = len(_RUNGS) - 1 - (change > 0.55 * most[..., None])[..., ::-1].argmax(-1)
    changes = (most > 1e-12 * abs(heights[..., -1])) & (most < np.inf)
    return np.where(changes, rung, 0), abs(change[..., 0] - change[..., 1]) < 1e-6 * most


def _singular(known: Known, expressions: Sequence[sp.Expr]) -> list[sp.Expr]:
    """Where one of these vanishes a formula is infinite or 0/0, and no place to stop."""
    logs = (x.args[0] for x in known.nodes(expressions) if isinstance(x, sp.log))
    return list(dict.fromkeys([*divisors(known, expressions), *filter(known.timed, logs)]))


def _is_steep(known: Known, node: sp.Basic) -> bool:
    if isinstance(node, sp.exp) or (node.is_Pow and not node.base.has(known.time)):
        exponent = node.args[-1]
        return bool(known.switches(exponent)) or derivative(exponent, known.time).has(known.time)
    if node.is_Pow:
        return not (node.exp.is_Number and node.exp % 1 == 0 and _is_gentle_power(node.exp))
    return isinstance(node, sp.Function) and not isinstance(node, _GENTLE)


def _is_gentle_power(exponent: sp.Expr) -> bool:
    return 0 < exponent <= _HIGHEST_GENTLE_POWER


def steep_parts(
    known: Known, expressions: Sequence[sp.Expr]
) -> Iterator[tuple[sp.Expr, tuple[Switch, ...]]]:
    """What can be narrow, each with the switches that give its landmarks."""
    for node in known.nodes(expressions):
        if _is_steep(known, node) and (switches := _inside(known, node)):
            yield node, switches
        if isinstance(node, sp.Mul | sp.Piecewise) and (gates := known.switches(node)):
            for part in known.nodes([node]):  # what a jump sets off may be over at once
                if isinstance(part, sp.exp) or _is_steep(known, part):
                    yield part, tuple(gates)
        if node.is_Mul:
            factors = [x for x in node.args if isinstance(x, sp.Pow | sp.exp) and known.timed(x)]
            powers = (x.exp for x in factors if x.is_Pow and x.base.has(known.time))
            if factors[1:] and not all(n.is_Number and n <= _HIGHEST_GENTLE_POWER for n in powers):
                # One factor's steep rise meets another's steep fall.
                growth = sp.Add(*(derivative(x, known.time) / x for x in factors))
                product = sp.Mul(*factors)
                yield product, (*_inside(known, product), Switch(sp.together(growth)))


def _inside(known: Known, steep: sp.Basic) -> tuple[Switch, ...]:
    arguments = []
    for node in known.nodes([steep]):
        if node.is_Pow and known.timed(node.base):
            arguments.append(node.base)
        if _is_steep(known, node):
            arguments += [part for x in node.args for part in _timed_parts(known, x)]
    return tuple(dict.fromkeys([*known.switches(steep), *map(Switch, map(known.core, arguments))]))


def _timed_parts(known: Known, node: sp.Basic) -> Iterator[sp.Expr]:
    """The node, or if it also holds the state, those of its terms and factors that do not."""
    if known.timed(node):
        yield node
    elif node.is_Add or node.is_Mul:
        if timed := [x for x in node.args if known.timed(x)]:
            yield node.func(*timed)
        for other in node.args:
            if other not in timed:
                yield from _timed_parts(known, other)
