"""The narrow pulses in time of a symbolic formula, which a long step could pass over.

Sums and products of polynomials, sines and exponentials of the time vary at one pace throughout.
A narrow feature takes a steep function, and lies where an argument inside that vanishes or turns.
So each steep function is measured about those landmarks, whatever its shape, unless bounds on its
argument show that its slope changes little, so that it keeps the argument's pace.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import sympy as sp

from optcontrol.systems.bounds import Interval
from optcontrol.systems.calculus import derivative
from optcontrol.systems.crossings import BLOCK, tabulated
from optcontrol.systems.jumps import Switch
from optcontrol.systems.landmarks import Formula, Known, Landmarks, Places, Rows
from optcontrol.systems.poles import divisors

_GENTLE = (
    *(sp.sin, sp.cos, sp.re, sp.conjugate),
    *(sp.Abs, sp.sign, sp.Heaviside, sp.floor, sp.ceiling, sp.frac, sp.Mod, sp.Piecewise),
)
_HIGHEST_GENTLE_POWER = 8
_SATURATING = (sp.tanh, sp.sech, sp.atan, sp.asinh, sp.erf, sp.erfc)
_MILD = 4.0  # the most e-foldings of a function's slope that do not make it `_NARROW`
_RUNGS = 2.0 ** -np.arange(50)  # distances from a landmark, as shares of the room beside it
_OUTER_RUNGS = _RUNGS[[*range(8), -1]]
_NARROW, _NARROW_AT_START = 2, 12  # rungs; the first steps are short, and find wider pulses unaided
_FLANK = 2.0 ** np.arange(-1, 4)  # the stops on each side, in half-widths


class _Shape(NamedTuple):
    formula: Formula
    log_slope: sp.Expr
    others: list[sp.Symbol]
    singular: list[int]
    """Which of the divisors are inside it."""


class Pulses:
    """With `boxes`, the stretch between two jumps or kinks counts as a pulse too."""

    def __init__(self, known: Known, expressions: Sequence[sp.Expr], boxes: bool = False) -> None:
        shapes: dict[tuple[Switch, ...], list[_Shape]] = {}
        singular = _singular(known, expressions)
        for node, switches in dict.fromkeys(steep_parts(known, expressions)):
            inside = list(map(singular.index, _singular(known, [node])))
            shape = _Shape(Formula(known, [node]), _log_slope(node), known.others([node]), inside)
            shapes.setdefault(switches, []).append(shape)
        self._known, self._shapes = known, {Landmarks(known, x): shapes[x] for x in shapes}
        self._singular = Formula(known, singular)
        edges = (tuple(known.switches(x)) for x in expressions) if boxes else ()
        self._boxes = [Landmarks(known, x) for x in dict.fromkeys(edges) if x]
        self.landmarks = [*self._shapes, *self._boxes]

    def find(self, rows: Rows, widest: float) -> tuple[np.ndarray, float]:
        """The table of times at which to stop, on pulses up to a width.

        Also the share of the spans in which it has all the isolated ones.
        """
        stops, covered = [], 1.0
        for shape, places, share in self._candidates(rows):
            for start in range(0, len(places.times), block := BLOCK // (2 * len(_RUNGS))):
                part = places.select(slice(start, start + block))
                owners, times, isolated = self._stops(shape, rows, part, widest)
                stops.append((owners, times))
                covered = min(covered, share) if isolated else covered
        for landmarks in self._boxes:
            owners, times, room = landmarks.places(rows)[0]
            (k,) = np.nonzero((owners[:-1] == owners[1:]) & (room[:-1, 1] < widest))
            stops += [(owners[k], times[k] + share * room[k, 1]) for share in (0, 0.5, 1)]
        if not stops:
            return np.empty((len(rows.first), 0)), covered
        owners, times = map(np.concatenate, zip(*stops, strict=True))
        low, high = Interval.around(rows.first, rows.last)
        inside = (low[owners] < times) & (times < high[owners])
        return tabulated(owners[inside], times[inside], len(rows.first)), covered

    def _candidates(self, rows: Rows) -> Iterator[tuple[_Shape, Places, float]]:
        """Each shape with its landmarks in the rows where it is steep, and how far those go."""
        for landmarks, shapes in self._shapes.items():
            steep = np.empty((len(shapes), len(rows.first)), bool)
            for own, shape in zip(steep, shapes, strict=True):
                bounds = self._known.bounds(rows, shape.others)
                own[:] = ~(bounds(shape.log_slope).width <= _MILD)
            if steep.any():
                places, share = landmarks.places(rows, np.logical_or.reduce(steep))
                for own, shape in zip(steep, shapes, strict=True):
                    yield shape, places if own.all() else places.select(own[places.rows]), share

    def _stops(
        self, shape: _Shape, rows: Rows, places: Places, widest: float
    ) -> tuple[np.ndarray, np.ndarray, bool]:
        """Rows and times for the middle and a few points down each flank, and if any is isolated.

        The middle alone would not do: another factor may vanish there, and the error estimate of
        a step that is far too long can be small by chance.
        """
        (values, first, last), centres = rows.select(places.rows), places.times[:, None]
        singular = self._singular.vanishes(values, places.times)
        reach = places.room * [-1, 1]
        rung, isolated = _half_width(shape.formula, values, centres, reach)
        narrow = (rung >= _NARROW) | ((rung > 0) & isolated)
        narrow &= (places.room * _RUNGS[rung] < widest) & (places.room > 0)
        narrow &= (centres != first[:, None]) | (rung >= _NARROW_AT_START)
        narrow[singular[shape.singular].any(0)] = False
        shares = _RUNGS[rung][..., None] * _FLANK
        times = np.hstack([centres, centres + (reach[..., None] * shares).reshape(len(rung), -1)])
        flanks = (narrow[..., None] & (shares < 1)).reshape(len(rung), -1)
        wanted = np.column_stack([narrow.any(1) & ~singular.any(0), flanks])
        half_width = np.where(narrow, places.room * _RUNGS[rung], np.inf).min(1, keepdims=True)
        leeway = np.maximum(abs(times - centres), half_width / 2) / 4
        k, _ = np.nonzero(wanted)
        stops = _shared(times[wanted], leeway[wanted], first[k], last[k])
        return places.rows[k], stops, bool((narrow & isolated).any())


def _shared(
    times: np.ndarray, leeway: np.ndarray, first: np.ndarray, last: np.ndarray
) -> np.ndarray:
    """Round to nested grids, so that pulses which overlap share their stops."""
    origin = first + 0.01 * math.e * (last - first)  # no round number, which may be singular
    spacing = 2.0 ** np.ceil(np.log2(leeway))
    rounded = origin + spacing * np.round((times - origin) / spacing)
    return np.where(spacing > 1e-12 * np.maximum(abs(origin), abs(times)), rounded, times)


def _half_width(
    formula: Formula,
    values: np.ndarray,
    centres: np.ndarray,
    reach: np.ndarray,
    rungs: np.ndarray = _OUTER_RUNGS,
) -> tuple[np.ndarray, np.ndarray]:
    """On each side of each centre, the innermost rung at which most of the change has happened.

    Also whether all is flat beyond the outer rungs, so that nothing leads the steps to it.
    """
    distances = np.maximum(abs(reach)[..., None] * rungs, 8 * np.spacing(abs(centres))[..., None])
    times = centres[..., None] + np.sign(reach)[..., None] * distances
    heights = formula(values, times.reshape(len(times), -1)).reshape(times.shape)
    change = np.fmax(abs(heights - heights[..., -1:]), 0)
    most = change.max(-1)
    rung = len(rungs) - 1 - (change > 0.55 * most[..., None])[..., ::-1].argmax(-1)
    changes = (most > 1e-12 * abs(heights[..., -1])) & (most < np.inf)
    (deeper,) = np.nonzero(((rung >= len(rungs) - 2) & (reach != 0)).any(1))
    rung, isolated = np.where(changes, rung, 0), abs(change[..., 0] - change[..., 1]) < 1e-6 * most
    if len(deeper) and rungs is not _RUNGS:
        again = values[deeper], centres[deeper], reach[deeper]
        rung[deeper], isolated[deeper] = _half_width(formula, *again, _RUNGS)
    return rung, isolated


def _log_slope(steep: sp.Expr) -> sp.Expr:
    """Varies about as much as the log of the function's slope, and is NaN if that is not known."""
    if steep.is_Mul:
        return sp.Add(*map(_log_slope, steep.args))
    if steep.is_Pow or isinstance(steep, sp.log):
        size = sp.log(sp.Abs(steep.args[0], evaluate=False), evaluate=False)
        return (steep.exp - 1) * size if steep.is_Pow else size
    if isinstance(steep, sp.exp | sp.sinh | sp.cosh):
        return steep.args[0]
    return 2 * steep.args[0] if isinstance(steep, _SATURATING) else sp.nan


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
    own = (switch for x in arguments for switch in known.zeros_and_turns(x))
    return tuple(dict.fromkeys([*known.switches(steep), *own]))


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
