"""The times at which a symbolic field has a pole, past which no solution goes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import sympy as sp

from optcontrol.systems.crossings import tabulated
from optcontrol.systems.divergence import APPROACH, closest, diverges
from optcontrol.systems.jumps import Switch
from optcontrol.systems.landmarks import Formula, Known, Landmarks, Rows, as_real
from optcontrol.systems.layout import FLOAT64

_STATE_SIZES = (1.0, -3.0, 100.0)


def _at_gamma_poles(x: sp.Expr) -> sp.Expr:
    """Zero at 0, −1, −2 and so on, and nowhere else."""
    return sp.sin(sp.pi * sp.Min(x, sp.S.Half))


_DIVISORS: dict[type, Any] = {
    sp.tan: sp.cos,
    sp.sec: sp.cos,
    sp.cot: sp.sin,
    sp.csc: sp.sin,
    sp.coth: sp.Id,
    sp.csch: sp.Id,
    sp.gamma: _at_gamma_poles,
    sp.factorial: lambda x: _at_gamma_poles(x + 1),
    sp.polygamma: lambda _, x: _at_gamma_poles(x),
    sp.zeta: lambda s, *_: s - 1,
    sp.yn: lambda _, x: x,
}


def divisors(known: Known, expressions: Iterable[sp.Basic]) -> list[sp.Expr]:
    """The functions of the time alone that are divided by, and may be zero."""
    found = []
    for node in known.nodes(expressions):
        if type(node) in _DIVISORS:
            found.append(_DIVISORS[type(node)](*node.args))
        elif node.is_Pow and not node.exp.is_nonnegative:
            mixed = node.base.is_Add and not known.timed(node.base)
            found += sp.Mul.make_args(sp.factor_terms(node.base)) if mixed else [node.base]
    return [x for x in dict.fromkeys(found) if known.timed(x) and not as_real(x).is_positive]


class Poles:
    """Zeros of divisors at which the rates diverge for some state. The solve tries its own."""

    def __init__(self, known: Known, rates: Sequence[sp.Expr]) -> None:
        self._known, self._rates, self.divisors = known, rates, divisors(known, rates)
        self.landmarks = [
            Landmarks(known, [*known.switches(x), Switch(known.core(x))]) for x in self.divisors
        ]

    @cached_property
    def _formulas(self) -> tuple[list[Formula], Formula]:
        known = self._known
        timed = (rate.as_independent(known.time, as_Add=True)[1] for rate in self._rates)
        rates = [_every_branch(known, x) for x in dict.fromkeys(timed) if divisors(known, [x])]
        return [Formula(known, [x]) for x in self.divisors], Formula(known, rates)

    def find(self, rows: Rows) -> list[np.ndarray]:
        """For each divisor, the table of its poles inside the spans."""
        tables, values, bounds = [], rows.values, self._known.bounds(rows)
        for k, landmarks in enumerate(self.landmarks):
            interval = bounds(self.divisors[k])
            clear = abs(interval.nearest_to_zero) > 1e-12 * interval.width
            if clear.all():
                tables.append(np.empty((len(values), 0)))
                continue
            places, _ = landmarks.places(rows, ~clear)
            _, first, last = rows.select(places.rows)
            margin = np.minimum(abs(places.times - first), abs(places.times - last))
            places = places.select(margin > 8 * np.spacing(abs(places.times)))
            if len(places.times):
                divisor = self._formulas[0][k]
                places = places.select(divisor.vanishes(values[places.rows], places.times)[0])
                step = closest(FLOAT64, places.times, places.room.max(1))
                places = places.select(
                    self._diverge(values[places.rows], places.times, np.asarray(step))
                )
            tables.append(tabulated(places.rows, places.times, len(values)))
        return tables

    def _diverge(self, values: np.ndarray, times: np.ndarray, step: np.ndarray) -> np.ndarray:
        rates, found = self._formulas[1], np.zeros(len(times), bool)
        for size in _STATE_SIZES if len(rates.state) else (1.0,):
            for side in (-1, 1):
                near = rates(values, times[:, None] + side * step[:, None] * APPROACH, size)
                found |= np.asarray(diverges(list(np.moveaxis(near, -1, 0)))).any(0)
        return found


def _every_branch(known: Known, node: sp.Basic) -> sp.Basic:
    """Where the state chooses between branches, take a sum of them all."""
    if not node.args or node.free_symbols <= known.symbols:
        return node

    def by_state(*parts: sp.Basic) -> bool:
        return any(x.free_symbols - known.symbols for x in parts)

    if isinstance(node, sp.Heaviside):
        return sp.S.One
    if isinstance(node, sp.Max | sp.Min):
        branches = node.args
    elif isinstance(node, sp.Piecewise) and by_state(*(holds for _, holds in node.args)):
        branches = tuple(value for value, _ in node.args)
    else:
        return node.func(*(_every_branch(known, x) for x in node.args))
    return sp.Add(*(_every_branch(known, x) / sp.sqrt(k + 1.0) for k, x in enumerate(branches)))
