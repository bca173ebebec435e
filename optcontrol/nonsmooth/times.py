"""The times of the switches and the pulses that no state moves, for solvers that need a mesh."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence

import numpy as np

from optcontrol.graph.nodes import Node, inputs, number
from optcontrol.graph.program import Program
from optcontrol.graph.table import OPERATIONS, call
from optcontrol.graph.traversal import dependents, inputs_read, ordered
from optcontrol.nonsmooth.features import Features
from optcontrol.systems.equations import TIME
from optcontrol.systems.layout import FLOAT64

MOST_TIMES = 1_000_000
Known = Callable[[np.ndarray], Sequence[np.ndarray | float]]
"""From times within segments, the inputs that follow the time and come before the states."""


def switching_times(
    outputs: Sequence[Node], states: Container[int], known: Known, knots: np.ndarray
) -> np.ndarray:
    """When a scalar graph changes branch, between the `knots` that bound its smooth segments."""
    found = [np.empty(0)]
    for node in _of_time_alone(outputs, states):
        operation = OPERATIONS[node.op]
        if operation.cell or operation.branch or node.op == "fmod":
            if operation.branch:
                argument = operation.surface(*node.args)
                stair = number(argument > 0) - number(argument < 0)
            else:
                stair = node if operation.cell else call("trunc", node.args[0] / node.args[1])
                argument = stair.args[0]
            cells = _Cells(stair, argument, known, zeros=True)
            found.append(cells.changes(knots))
    return _distinct(np.concatenate(found), knots)


def pulse_times(
    outputs: Sequence[Node], states: Container[int], known: Known, knots: np.ndarray
) -> np.ndarray:
    """Times on and about each narrow pulse or steep edge of a scalar graph, which resolve it."""
    steep = (x for x in _of_time_alone(outputs, states) if OPERATIONS[x.op].steep or x.op == "div")
    found = [_Cells(x, x, known, zeros=False).about_pulses(knots) for x in steep]
    return _distinct(np.concatenate([np.empty(0), *found]), knots)


def _of_time_alone(outputs: Sequence[Node], states: Container[int]) -> list[Node]:
    timed = dependents(outputs, {TIME}) - dependents(outputs, states)
    return [x for x in ordered(outputs) if x in timed and x.op in OPERATIONS]


def _resolution(t: np.ndarray, knots: np.ndarray) -> np.ndarray:
    return np.spacing(np.maximum(abs(t), 2.0**-30 * (knots[-1] - knots[0])))


def _distinct(times: np.ndarray, knots: np.ndarray) -> np.ndarray:
    times = np.sort(times)
    return times[np.diff(times, prepend=-np.inf) > 8 * _resolution(times, knots)]


class _Cells:
    """Bisects all the cells of a span at once, for as long as bounds show something in them."""

    def __init__(self, value: Node, argument: Node, known: Known, zeros: bool) -> None:
        self._known, self._count = known, max(inputs_read([value])) + 1
        (t,), ends = inputs(1), inputs(2, self._count)
        features = Features({t: ends}, zeros)
        own = *features.ends(value), *features(value), features.hidden(argument)
        first, last = features.ends(argument)
        self._program = Program([*own, abs(first) + abs(last)])

    def _look(self, left: np.ndarray, right: np.ndarray) -> Sequence[np.ndarray]:
        if len(left) > 2 * MOST_TIMES:
            raise ValueError(
                f"This span holds more than {MOST_TIMES:,} jumps or pulses. Solve it in parts."
            )
        given = [left, *map(np.asarray, self._known((left + right) / 2))][: self._count]
        with np.errstate(all="ignore"):
            return np.broadcast_arrays(left, *self._program(FLOAT64, [*given, left, right]))[1:]

    def changes(self, knots: np.ndarray) -> np.ndarray:
        left, right, found = knots[:-1], knots[1:], []
        while len(left):
            first, last, low, high, hidden, room = self._look(left, right)
            differ, short = abs(last - first) > 0, right - left <= _resolution(right, knots)
            coarse = right - left > 2.0**-14 * (knots[-1] - knots[0])
            found.append(right[differ & short])
            pending = (differ | ((low < high) & (coarse | (hidden > 0.1 * room)))) & ~short
            left, right = _parts(left[pending], right[pending], min(2 + 500 // len(left), 32))
        return np.concatenate(found)

    def about_pulses(self, knots: np.ndarray) -> np.ndarray:
        """The ends of the short cells in which the value changes by a fair part of its range."""
        left, right, cells, peak = knots[:-1], knots[1:], [], 0.0
        while len(left):
            first, last, low, high, hidden, _ = self._look(left, right)
            sizes = np.fmax(abs(first), abs(last))
            peak = max(peak, sizes.max(initial=0, where=sizes < np.inf))
            pending = (hidden > 1e-6 * peak) & (right - left > 2**16 * _resolution(right, knots))
            cells.append(np.array([left, right, high - low])[:, ~pending])
            left, right = _parts(left[pending], right[pending], 2)
        left, right, change = np.hstack(cells)
        narrow = (right - left < (knots[-1] - knots[0]) / 32) & (change > 1e-6 * peak)
        return np.concatenate([left[narrow], right[narrow]])


def _parts(left: np.ndarray, right: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    edges = np.linspace(left, right, count + 1)
    return edges[:-1].ravel(), edges[1:].ravel()
