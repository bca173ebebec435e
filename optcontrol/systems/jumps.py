"""The times at which a symbolic field jumps or has a kink, whatever the state does."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import sympy as sp

from optcontrol.backends.lowering import Program
from optcontrol.systems.calculus import derivative
from optcontrol.systems.equations import Equations
from optcontrol.systems.layout import FLOAT64

MOST_JUMPS = 1_000_000
_SAMPLES = 2048
_NO_SIGNALS = np.array([[-np.inf, np.inf]])


@dataclass(frozen=True)
class Switch:
    """Something changes where `argument` crosses zero or, if `periodic`, any integer."""

    argument: sp.Expr
    periodic: bool = False
    continuous: bool = False


def switches_in(node: sp.Basic) -> Iterator[Switch]:
    """Inner ones first, since an outer argument is smooth only between their times."""
    for argument in node.args:
        yield from switches_in(argument)
    if isinstance(node, sp.Rel):
        yield Switch(node.lhs - node.rhs)
    elif isinstance(node, sp.Heaviside | sp.sign | sp.Abs):
        yield Switch(node.args[0], continuous=isinstance(node, sp.Abs))
    elif isinstance(node, sp.Max | sp.Min):
        yield from (Switch(a - b, continuous=True) for a, b in combinations(node.args, 2))
    elif isinstance(node, sp.floor | sp.ceiling | sp.frac):
        yield Switch(node.args[0], periodic=True)
    elif isinstance(node, sp.Mod):
        yield Switch(node.args[0] / node.args[1], periodic=True)


class Jumps:
    """The switches of a system that depend only on the time, signals and constant parameters."""

    def __init__(self, equations: Equations, constants: frozenset[sp.Symbol]) -> None:
        time, terms = equations.time, equations.signal_terms
        switches = [
            switch
            for switch in dict.fromkeys(s for rate in equations.rates for s in switches_in(rate))
            if time in switch.argument.free_symbols <= {time, *constants, *terms}
            and not (switch.continuous and switch.argument.has(*terms))  # it is not stepped over
        ]
        symbols = {x for switch in switches for x in switch.argument.free_symbols}
        self.parameters = [x for x in equations.parameters if x in symbols]
        self.follow_signals = not symbols.isdisjoint(terms)
        self.moved_by = {x for s in switches if not s.continuous for x in s.argument.free_symbols}
        """The parameters on which the time of a jump, and not just of a kink, depends."""
        self._linear, self._others = [], []
        for switch in switches:
            slope = derivative(switch.argument, time)
            if slope.has(time) or switch.argument.has(*terms) or any(switches_in(switch.argument)):
                program = Program([switch.argument, slope], [time, *self.parameters, *terms])
                self._others.append((program, switch.periodic))
            else:
                at_zero = switch.argument.xreplace({time: sp.S.Zero})
                self._linear.append((Program([at_zero, slope], self.parameters), switch.periodic))

    def __bool__(self) -> bool:
        return bool(self._linear or self._others)

    def times(
        self, values: Sequence[Any], low: float, high: float, pieces: np.ndarray | None = None
    ) -> np.ndarray:
        """Those in [low, high], in one row or in one for each of the batch, padded with ∞.

        `pieces` is the table of the signals' segments, if the jumps follow them.
        """
        tables = np.arange(1 if pieces is None else len(pieces))
        columns = np.column_stack(np.broadcast_arrays(tables, *values))
        distinct, rows = np.unique(columns, axis=0, return_inverse=True)
        with np.errstate(all="ignore"):
            found = [
                self._times(list(row), low, high, _NO_SIGNALS if pieces is None else pieces[int(k)])
                for k, *row in distinct
            ]
        table = np.full((len(found), max(map(len, found))), np.inf)
        for row, times in zip(table, found, strict=True):
            row[: len(times)] = times
        return table if len(found) == 1 else table[rows.ravel()]

    def _times(
        self, values: list[float], low: float, high: float, pieces: np.ndarray
    ) -> np.ndarray:
        found = knots = pieces[1:, 0]
        for program, periodic in self._linear:
            at_zero, slope = np.array(program(FLOAT64, values))
            levels = np.zeros(1)
            if periodic:
                first, last = sorted((at_zero + slope * low, at_zero + slope * high))
                _check_count(last - first)
                levels = np.arange(np.floor(first), np.ceil(last) + 1)
            found = np.union1d(found, (levels - at_zero) / slope)
        found = found[(low <= found) & (found <= high)]

        def level(program: Program, periodic: bool, t: np.ndarray, output: int = 0) -> np.ndarray:
            """The side that the argument (output 0) or its slope (output 1) is on."""
            terms = pieces[np.searchsorted(knots, t, "right"), 2:].T
            value = np.nan_to_num(program(FLOAT64, [t, *values, *terms])[output] + 0 * t)
            return np.floor(value) if periodic and output == 0 else np.sign(value)

        for switch in self._others:
            changes = _level_changes(partial(level, *switch), found, low, high)
            found = np.union1d(found, changes)
        return found


def _check_count(count: float) -> None:
    if not count <= MOST_JUMPS:
        raise ValueError(
            f"The field jumps more than {MOST_JUMPS:,} times in this span. Solve it in parts."
        )


def _level_changes(
    level: Callable[..., np.ndarray], known: np.ndarray, low: float, high: float
) -> np.ndarray:
    """Sample finely enough to see the argument turn; between turns it crosses a level once."""
    hair = 1e-14 * abs(known) + 1e-300
    landmarks = np.clip(np.concatenate([known - hair, known + hair, [0.0]]), low, high)
    count = _SAMPLES
    while True:
        uneven = (np.arange(count) + np.random.default_rng(0).random(count)) / count
        grid = np.union1d([low, *(low + (high - low) * uneven), high], landmarks)
        turns = _changes(lambda t: level(t, 1), grid)
        _check_count(len(turns))
        if 16 * len(turns) <= count + 32 * len(known):
            return _changes(level, np.union1d(grid, turns))
        count *= 4


def _changes(level: Callable[[np.ndarray], np.ndarray], grid: np.ndarray) -> np.ndarray:
    """Bisect every cell whose ends differ, down to neighbouring floats."""
    levels, found = level(grid), []
    cells = np.stack([grid[:-1], grid[1:], levels[:-1], levels[1:]])
    while (cells := cells[:, cells[2] != cells[3]]).size:
        _check_count(cells.shape[1] / 2)
        done = cells[1] - cells[0] <= np.spacing(abs(cells[:2]).max(0)) + 1e-300
        found.append(np.where(cells[0, done] == 0, 0.0, cells[1, done]))
        left, right, before, after = cells[:, ~done]
        middle = left + (right - left) / 2
        between = level(middle)
        cells = np.hstack([[left, middle, before, between], [middle, right, between, after]])
    times = np.unique(np.concatenate([np.empty(0), *found]))
    return times[np.diff(times, prepend=-np.inf) > 2 * np.spacing(abs(times)) + 1e-299]
