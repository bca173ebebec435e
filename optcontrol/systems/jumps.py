"""The times at which a symbolic field jumps or has a kink, whatever the state does."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import sympy as sp

from optcontrol._core.types import Floats
from optcontrol.graph import derivatives
from optcontrol.graph.from_sympy import to_program
from optcontrol.graph.program import Program
from optcontrol.systems.calculus import derivative
from optcontrol.systems.crossings import Search, check_count, merged
from optcontrol.systems.expressions import instances, subexpressions
from optcontrol.systems.layout import FLOAT64

MOST_JUMPS = 1_000_000
_SWITCHING = (
    *(sp.Rel, sp.Heaviside, sp.sign, sp.Abs, sp.Max, sp.Min),
    *(sp.floor, sp.ceiling, sp.frac, sp.Mod),
)
_NO_SIGNALS = np.array([[[-np.inf, np.inf]]])


@dataclass(frozen=True)
class Switch:
    """Something changes where `argument` crosses zero or, if `periodic`, any integer."""

    argument: sp.Expr
    periodic: bool = False
    continuous: bool = False


def switches_in(*expressions: sp.Basic) -> Iterator[Switch]:
    """Inner ones first, since an outer argument is smooth only between their times."""
    for node in instances(subexpressions(expressions), *_SWITCHING):
        if isinstance(node, sp.Rel):
            yield Switch(node.lhs - node.rhs)
        elif isinstance(node, sp.Heaviside | sp.sign | sp.Abs):
            yield Switch(node.args[0], continuous=isinstance(node, sp.Abs))
        elif isinstance(node, sp.Max | sp.Min):
            yield from (Switch(a - b, continuous=True) for a, b in combinations(node.args, 2))
        elif isinstance(node, sp.Mod):
            yield Switch(node.args[0] / node.args[1], periodic=True)
        else:
            yield Switch(node.args[0], periodic=True)


def distinct_rows(values: Sequence[Floats]) -> tuple[np.ndarray, np.ndarray | slice]:
    """The different rows (k, values) that floats and columns make, and which each row is."""
    if not any(isinstance(value, np.ndarray) for value in values):
        return np.array([values], float), slice(None)
    columns = np.column_stack(np.broadcast_arrays(*values))
    order = np.lexsort(columns.T)  # many times quicker than unique(axis=0)
    new = np.ones(len(order), bool)
    new[1:] = (columns[order[1:]] != columns[order[:-1]]).any(1)
    rows = np.empty_like(order)
    rows[order] = new.cumsum() - 1
    return columns[order[new]], rows if new[1:].any() else slice(None)


class Switches:
    """Finds the times of switches whose arguments hold only the time, parameters and `terms`."""

    samples = 2048
    """How finely an argument that is not linear in time is sampled at first."""
    with_turns = False
    """Whether the times at which the arguments turn count too."""

    def __init__(
        self,
        switches: Iterable[Switch],
        time: sp.Symbol,
        parameters: Sequence[sp.Symbol],
        terms: Sequence[sp.Symbol] = (),
    ) -> None:
        self.parameters = parameters
        self._linear, self._others = [], []
        for switch in dict.fromkeys(switches):
            slope = derivative(switch.argument, time)
            if slope.has(time) or switch.argument.has(*terms) or any(switches_in(switch.argument)):
                argument = to_program([switch.argument], [time, *parameters, *terms])
                by_time = Program(derivatives.derivative(argument.outputs, 0))
                self._others.append((argument, by_time, switch.periodic))
            else:
                at_zero = switch.argument.xreplace({time: sp.S.Zero})
                self._linear.append((to_program([at_zero, slope], parameters), switch.periodic))

    def __bool__(self) -> bool:
        return bool(self._linear or self._others)

    @property
    def in_closed_form(self) -> bool:
        """Whether each switch has one time, which needs no search."""
        return not (self._others or any(periodic for _, periodic in self._linear))

    def times(
        self,
        values: Sequence[Floats],
        low: float | np.ndarray,
        high: float | np.ndarray,
        pieces: np.ndarray | None = None,
        most: int = MOST_JUMPS,
    ) -> np.ndarray:
        """Those in [low, high], in one row or in one for each of the batch, padded with ∞.

        `pieces` is the table of the signals' segments, if the switches follow them.
        """
        pieces = _NO_SIGNALS if pieces is None else pieces
        tables = np.arange(len(pieces)) if len(pieces) > 1 else 0
        distinct, rows = distinct_rows([tables, low, high, *values])
        with np.errstate(all="ignore"):
            return self._times(distinct, pieces, most)[rows]

    def _times(self, values: np.ndarray, pieces: np.ndarray, most: int) -> np.ndarray:
        """Each row of `values` is the index of its pieces, its span, and then its parameters."""
        tables, columns = values[:, :1].astype(int), values.T[3:, :, None]
        low, high = values[:, 1:2], values[:, 2:3]
        knots = pieces[0, 1:, 0]
        lines = [knots[None].repeat(len(values), 0)]
        for program, periodic in self._linear:
            at_zero, slope = (x + 0.0 * tables for x in program(FLOAT64, list(columns)))
            levels = 0.0
            if periodic:
                first = at_zero + np.minimum(slope * low, slope * high)
                count = (abs(slope) * (high - low)).max(initial=0, where=np.isfinite(slope))
                check_count(count, most)
                levels = np.floor(first) + np.arange(count + 2)
            lines.append((levels - at_zero) / slope)
        found = np.hstack(lines)
        found = merged(np.where((low <= found) & (found <= high), found, np.inf))

        def level(program: Program, periodic: bool, rows: np.ndarray, t: np.ndarray) -> np.ndarray:
            """The side that an argument or its slope is on."""
            terms: Any = ()
            if pieces is not _NO_SIGNALS:
                terms = pieces.transpose(2, 0, 1)[2:, tables[rows], knots.searchsorted(t, "right")]
            (value,) = program(FLOAT64, [t, *columns[:, rows], *terms])
            side = (np.floor if periodic else np.sign)(value + 0 * t)
            return np.where(np.isfinite(side), side, 0.0)

        for argument, slope, periodic in self._others:
            sides = partial(level, argument, periodic), partial(level, slope, False)
            search = Search(*sides, low, high, most, touches=periodic or not self.with_turns)
            crossings, turns = search(found, self.samples)
            found = merged(found, crossings, *[turns] * self.with_turns)
        return found


class Jumps(Switches):
    """The switches of a system that depend only on the time, signals and constant parameters."""

    def __init__(
        self,
        rates: Sequence[sp.Expr],
        time: sp.Symbol,
        constants: Sequence[sp.Symbol] = (),
        terms: Sequence[sp.Symbol] = (),
    ) -> None:
        known = {time, *constants, *terms}
        switches = [
            switch
            for switch in dict.fromkeys(switches_in(*rates))
            if time in switch.argument.free_symbols <= known
            and not (switch.continuous and switch.argument.has(*terms))  # it is not stepped over
        ]
        symbols = {x for switch in switches for x in switch.argument.free_symbols}
        super().__init__(switches, time, [x for x in constants if x in symbols], terms)
        self.follow_signals = not symbols.isdisjoint(terms)
        self.moved_by = {x for s in switches if not s.continuous for x in s.argument.free_symbols}
        """The parameters on which the time of a jump, and not just of a kink, depends."""
