"""The times at which the arguments inside a formula vanish or turn, and the formula near them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from optcontrol._core.types import Floats
from optcontrol.graph.from_sympy import to_program
from optcontrol.systems.bounds import Bounds, Interval
from optcontrol.systems.calculus import derivative
from optcontrol.systems.crossings import CrowdedError
from optcontrol.systems.jumps import Switch, Switches, switches_in
from optcontrol.systems.layout import FLOAT64

MOST_TURNS, MOST_TURNS_IN_ALL = 100_000, 8_000_000  # in one row, and in a batch
_BEGINNING = 1 / 25  # as a share of those, how many stand for a span that has too many
_FEWEST_TURNS = 25


class Rows(NamedTuple):
    """The parameters (k, parameters) and the spans (k,) that are examined."""

    values: np.ndarray
    first: np.ndarray
    last: np.ndarray

    @classmethod
    def of(cls, table: np.ndarray) -> Rows:
        """From a table whose first two columns are the spans."""
        return cls(table[:, 2:], table[:, 0], table[:, 1])

    def select(self, index: np.ndarray) -> Rows:
        return Rows(self.values[index], self.first[index], self.last[index])


class Places(NamedTuple):
    """A list of times, with the row of each and the room on either side of it."""

    rows: np.ndarray
    times: np.ndarray
    room: np.ndarray
    """(times, 2): how far it is back and on to the next landmark, or to the end of the span."""

    def select(self, index: np.ndarray | slice) -> Places:
        return Places(self.rows[index], self.times[index], self.room[index])


@dataclass(frozen=True)
class Known:
    """The symbols whose values are known before the solve."""

    time: sp.Symbol
    parameters: tuple[sp.Symbol, ...]

    @cached_property
    def symbols(self) -> frozenset[sp.Symbol]:
        return frozenset((self.time, *self.parameters))

    def timed(self, node: sp.Basic) -> bool:
        """Whether it depends on the time, and on nothing that is unknown."""
        return self.time in node.free_symbols <= self.symbols

    def switches(self, node: sp.Basic) -> list[Switch]:
        return [switch for switch in switches_in(node) if self.timed(switch.argument)]

    def nodes(self, expressions: Iterable[sp.Basic]) -> Iterator[sp.Basic]:
        """The subexpressions that hold the time, each once, and inner ones first."""
        holds: dict[sp.Basic, bool] = {self.time: True}

        def visit(node: sp.Basic) -> Iterator[sp.Basic]:
            if node not in holds:
                for argument in node.args:
                    yield from visit(argument)
                holds[node] = any(holds[argument] for argument in node.args)
                if holds[node]:
                    yield node

        for expression in expressions:
            yield from visit(expression)

    def core(self, argument: sp.Expr) -> sp.Expr:
        """A simpler expression, which vanishes or turns wherever this one does."""
        varying = [x for x in argument.args if x.has(self.time)]
        if len(varying) == 1 and (
            isinstance(argument, sp.Mul | sp.Pow | sp.Abs | sp.exp | sp.cosh)
            or (argument.is_Add and as_real(argument).is_nonnegative)
        ):
            return self.core(varying[0])
        return argument

    def zeros_and_turns(self, argument: sp.Expr) -> list[Switch]:
        """Those of a + b sin(ωt + φ), or of the same with a cosine, need no search."""
        core = self.core(argument)
        offset, term = core.as_independent(self.time, as_Add=True)
        amplitude, wave = term.as_independent(self.time, as_Add=False)
        if not isinstance(wave, sp.sin | sp.cos):
            return [Switch(core)]
        phase, level = wave.args[0], -offset / amplitude
        if self.switches(phase) or derivative(phase, self.time).has(self.time):
            return [Switch(core)]
        half_turns = phase / sp.pi - (sp.S.Half if isinstance(wave, sp.sin) else 0)
        crosses = not level.is_number or abs(level) < 1
        zeros = [(half_turns + k * sp.acos(level) / sp.pi) / 2 for k in (-1, 1) if crosses]
        return [Switch(x, periodic=True) for x in (half_turns, *zeros)]

    def bounds(self, rows: Rows, others: Sequence[sp.Symbol] = ()) -> Bounds:
        """Over each row's span. The `others` get the numbers that they get in a `Formula`."""
        values, first, last = rows if len(rows.first) > 1 else (x[0] for x in rows)  # for speed
        numbers = map(Interval.around, (*values.T, *_ordinary(len(others))))
        fixed = dict(zip((*self.parameters, *others), numbers, strict=True))
        return Bounds({self.time: Interval.around(first, last), **fixed})

    def others(self, expressions: Iterable[sp.Basic]) -> list[sp.Symbol]:
        """The symbols in these whose values are not known."""
        symbols = {x for expression in expressions for x in expression.free_symbols}
        return sorted(symbols - self.symbols, key=sp.default_sort_key)


@lru_cache(maxsize=64)
def _ordinary(count: int) -> np.ndarray:
    return 1 / np.sqrt(3.0 + np.arange(count))


@lru_cache(maxsize=1024)
def as_real(expression: sp.Expr) -> sp.Expr:
    """With symbols that sympy knows to be real, so that it can tell the sign."""
    return expression.xreplace({x: sp.Dummy(real=True) for x in expression.free_symbols})


class Landmarks(Switches):
    """The zeros and the extrema of some arguments, and the jumps between which they are smooth."""

    samples, with_turns = 256, True

    def __init__(self, known: Known, switches: Sequence[Switch]) -> None:
        symbols = {x for switch in switches for x in switch.argument.free_symbols}
        self.used = [k for k, x in enumerate(known.parameters) if x in symbols]
        """Which of the known parameters move them."""
        super().__init__(switches, known.time, [known.parameters[k] for k in self.used])
        self._remembered = lru_cache(maxsize=4)(self._table)

    def places(self, rows: Rows, chosen: np.ndarray | None = None) -> tuple[Places, float]:
        """Those in the chosen rows, and for what share of the spans: crowded ones are cut short."""
        index = np.arange(len(rows.first)) if chosen is None else np.flatnonzero(chosen)
        values, first, last = rows.select(index)
        most = min(MOST_TURNS, max(MOST_TURNS_IN_ALL // len(index), _FEWEST_TURNS))
        if len(index) > 1:
            table, share = self._table(list(values.T[self.used]), first, last, most)
        else:
            table, share = self._remembered(tuple(values[0, self.used]), first[0], last[0], most)
        table = table if len(table) == len(index) else table.repeat(len(index), 0)
        low, high = Interval.around(first[:, None], _along(first, last, share)[:, None])
        gaps = np.diff(np.hstack([low, np.minimum(table, high), high]))
        row, k = np.nonzero(table < np.inf)
        room = np.column_stack([gaps[row, k], gaps[row, k + 1]])
        return Places(index[row], table[row, k], room), share

    def _table(
        self, values: Sequence[Floats], first: Floats, last: Floats, most: int
    ) -> tuple[np.ndarray, float]:
        share, allowed = 1.0, most
        while True:
            low, high = Interval.around(first, _along(first, last, share))
            try:
                return self.times(values, low, high, most=allowed), share
            except CrowdedError:
                share, allowed = share / 16, max(int(_BEGINNING * most), _FEWEST_TURNS)
                if np.all(_along(first, last, share) == first):
                    raise


def _along(first: Floats, last: Floats, share: float) -> Any:
    return last if share == 1 else first + share * (last - first)


class Formula:
    """Expressions as functions of the time, with numbers of no special kind for the state."""

    def __init__(self, known: Known, expressions: Sequence[sp.Expr]) -> None:
        others = known.others(expressions)
        self._program = to_program(expressions, [known.time, *known.parameters, *others])
        self.state = _ordinary(len(others))

    def __call__(self, values: np.ndarray, t: np.ndarray, size: float = 1.0) -> np.ndarray:
        """(expressions, k, m), at times (k, m) in rows of parameters (k, parameters)."""
        outputs = self._program(FLOAT64, [t, *values.T[:, :, None], *(size * self.state)])
        return np.array([x + 0 * t for x in outputs]).reshape(len(outputs), *t.shape)

    def vanishes(self, values: np.ndarray, times: np.ndarray) -> np.ndarray:
        """(expressions, k): whether each is zero at each time, as nearly as a float can be."""
        hair = 2.0**-44 * abs(times) + 1e-300
        sizes = abs(self(values, times[:, None] + hair[:, None] * [0, -1, 1]))
        return sizes[..., 0] <= 2 * abs(sizes[..., 1:] - sizes[..., :1]).max(-1)
