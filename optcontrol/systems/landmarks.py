"""The times at which the arguments inside a formula vanish or turn, and the formula near them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

from optcontrol.backends.lowering import Program
from optcontrol.systems.crossings import CrowdedError
from optcontrol.systems.jumps import Switch, Switches, switches_in
from optcontrol.systems.layout import FLOAT64

MOST_TURNS = 100_000
_FIRST_TURNS = 4096  # the most that stand for those of a span with too many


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

    def timed(self, node: sp.Basic) -> bool:
        """Whether it depends on the time, and on nothing that is unknown."""
        return self.time in node.free_symbols <= {self.time, *self.parameters}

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

    def places(self, values: np.ndarray, first: float, last: float) -> tuple[Places, bool]:
        """For rows of parameters, and whether they are all: a crowded span gives its beginning."""
        if len(values) > 1:
            table, end = self._table(list(values.T[self.used]), first, last)
        else:
            table, end = self._remembered(tuple(values[0, self.used]), first, last)
        table = table if len(table) == len(values) else table.repeat(len(values), 0)
        (low, high), (rows, k) = sorted((first, end)), np.nonzero(table < np.inf)
        gaps = np.diff(np.minimum(table, high), prepend=low, append=high)
        return Places(rows, table[rows, k], gaps[rows[:, None], k[:, None] + [0, 1]]), end == last

    def _table(
        self, values: Sequence[Any], first: float, last: float, most: int = MOST_TURNS
    ) -> tuple[np.ndarray, float]:
        """The times, and the end of the part of the span that they are for."""
        try:
            return self.times(values, min(first, last), max(first, last), most=most), last
        except CrowdedError:
            if (nearer := first + (last - first) / 16) == first:
                raise
            return self._table(values, first, nearer, _FIRST_TURNS)


class Formula:
    """Expressions as functions of the time, with numbers of no special kind for the state."""

    def __init__(self, known: Known, expressions: Sequence[sp.Expr]) -> None:
        inputs = [known.time, *known.parameters]
        others = {x for expression in expressions for x in expression.free_symbols} - {*inputs}
        self._program = Program(expressions, [*inputs, *sorted(others, key=sp.default_sort_key)])
        self.state = 1 / np.sqrt(3.0 + np.arange(len(others)))

    def __call__(self, values: np.ndarray, t: np.ndarray, size: float = 1.0) -> np.ndarray:
        """(expressions, k, m), at times (k, m) in rows of parameters (k, parameters)."""
        outputs = self._program(FLOAT64, [t, *values.T[:, :, None], *(size * self.state)])
        return np.array([x + 0 * t for x in outputs]).reshape(len(outputs), *t.shape)

    def vanishes(self, values: np.ndarray, times: np.ndarray) -> np.ndarray:
        """(expressions, k): whether each is zero at each time, as nearly as a float can be."""
        hair = 2.0**-44 * abs(times) + 1e-300
        sizes = abs(self(values, times[:, None] + hair[:, None] * [0, -1, 1]))
        return sizes[..., 0] <= 2 * abs(sizes[..., 1:] - sizes[..., :1]).max(-1)
