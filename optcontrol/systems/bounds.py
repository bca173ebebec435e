"""Bounds on a formula over a span of time, by interval arithmetic (Moore, 1966)."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
import sympy as sp

# Each is monotonic on either side of zero.
_SIMPLE: dict[type, Callable[[Any], Any]] = {
    sp.exp: np.exp,
    sp.log: np.log,
    sp.sinh: np.sinh,
    sp.cosh: np.cosh,
    sp.tanh: np.tanh,
    sp.atan: np.arctan,
    sp.Abs: np.abs,
    sp.sign: np.sign,
}
_WAVES: dict[type, Callable[[Any], Any]] = {sp.sin: np.sin, sp.cos: np.cos}
_EXTREMES: dict[type, Callable[[Any, Any], Any]] = {sp.Max: np.maximum, sp.Min: np.minimum}


class Interval(NamedTuple):
    """Its ends are numpy's numbers, or arrays with one for each row. NaN stands for no bound."""

    low: Any
    high: Any

    @classmethod
    def around(cls, *values: Any) -> Interval:
        return cls(reduce(np.minimum, values), reduce(np.maximum, values))

    @property
    def width(self) -> Any:
        return self.high - self.low

    @property
    def nearest_to_zero(self) -> Any:
        return np.minimum(np.maximum(self.low, 0.0), self.high)

    def times(self, other: Interval) -> Interval:
        return Interval.around(*(a * b for a in self._ends for b in other._ends))

    def power(self, exponent: Interval) -> Interval:
        least = self.nearest_to_zero
        bases = *self, np.where((least == 0) & (exponent.low <= 0), np.nan, least)
        return Interval.around(*(a**b for a in bases for b in exponent._ends))

    @property
    def _ends(self) -> tuple[Any, ...]:
        return self[:1] if self.low is self.high else self


class Bounds:
    """Gives an interval that holds every value of an expression, for symbols in intervals."""

    def __init__(self, symbols: Mapping[sp.Symbol, Interval]) -> None:
        self._found: dict[sp.Basic, Interval] = {**symbols}

    def __call__(self, node: sp.Basic) -> Interval:
        if node not in self._found:
            self._found[node] = self._find(node)
        return self._found[node]

    def _find(self, node: sp.Basic) -> Interval:
        kind = type(node)
        if node.is_Number or node.is_NumberSymbol:
            return _number(node)
        if kind is sp.Add:
            return Interval(*map(sum, zip(*map(self, node.args), strict=True)))
        if kind is sp.Mul:
            return reduce(Interval.times, map(self, node.args))
        if kind is sp.Pow:
            return self(node.base).power(self(node.exp))
        if kind in _SIMPLE:
            x = self(node.args[0])
            return Interval.around(*map(_SIMPLE[kind], (*x, x.nearest_to_zero)))
        if kind in _WAVES:  # whose slope is at most 1
            x = self(node.args[0])
            middle, reach = _WAVES[kind](x.low + x.width / 2), x.width / 2
            return Interval(np.fmax(middle - reach, -1.0), np.fmin(middle + reach, 1.0))
        if kind in _EXTREMES:
            ends = zip(*map(self, node.args), strict=True)
            return Interval(*(reduce(_EXTREMES[kind], x) for x in ends))
        return _number(sp.nan)


@lru_cache(maxsize=1024)
def _number(number: sp.Expr) -> Interval:
    return Interval.around(np.float64(number))
