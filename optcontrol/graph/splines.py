"""Tensor-product splines of fixed numbers, as operations of the graph.

`Search` finds the piece of an axis that holds a coordinate, and `Spline` evaluates given pieces. So
a spline and all its derivatives share their searches, and freezing a search continues a piece.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from itertools import product
from operator import or_
from typing import NamedTuple

import numpy as np

from optcontrol._core.types import Floats
from optcontrol.graph.intervals import Interval, lesser
from optcontrol.graph.nodes import FALSE, ZERO, Node, Table, apply
from optcontrol.graph.table import Operation, Tabulated

_MOST_GATHERED = 2**18  # coefficients at a time, on numpy
_ROUNDING = 2.0**-40


class Basis(NamedTuple):
    """The B-splines along one axis, or a derivative of them, as polynomials on each piece."""

    starts: Table
    """Of the pieces. The first is −∞."""
    rows: Table
    """For each piece: an origin, the index of its first B-spline, and then for each of the
    degree + 1 that are not zero there, its coefficients in rising powers of x − origin."""
    degree: int
    size: int
    """The number of B-splines."""
    order: int = 0
    """Of the derivative."""

    @classmethod
    def of(cls, knots: np.ndarray, degree: int) -> Basis:
        """Past the first and the last knot, each B-spline goes on along its tangent."""
        from scipy.interpolate import BSpline

        width, count, origins = degree + 1, len(knots) - degree - 1, np.unique(knots)
        starts = origins = origins[:-1] if degree == 1 else np.append(origins[0], origins)
        first = np.minimum(knots.searchsorted(origins, "right"), count) - width
        # B-splines that are `width` apart never overlap, so one spline holds all of them.
        combs = BSpline(knots, np.eye(width)[np.arange(count) % width], degree)
        powers = np.stack([combs(origins, j) / math.factorial(j) for j in range(width)], -1)
        powers = powers[np.arange(len(first))[:, None], (first[:, None] + range(width)) % width]
        if degree > 1:
            powers[[0, -1], :, 2:] = 0
            starts = np.append(origins[:-1], np.nextafter(origins[-1], math.inf))
        rows = np.column_stack([origins, first, powers.reshape(len(first), -1)])
        return cls(_floats(np.append(-math.inf, starts[1:])), _floats(rows), degree, count)

    @property
    def factors(self) -> list[int]:
        """What the derivative multiplies each power from its own order on by."""
        return [math.perm(j, self.order) for j in range(self.order, self.degree + 1)]

    def piece(self, x: Node) -> Node:
        """It is a switch where the slope or the value jumps from piece to piece."""
        if len(self.starts) == 1:
            return ZERO
        return apply(Search(self.starts, self.degree - self.order <= 1), x)

    def at(self, x: np.ndarray, piece: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each point, the index of the first B-spline, and the values of it and the next."""
        width, last = self.degree + 1, len(self.starts) - 1
        rows = self.rows.values.reshape(last + 1, -1)[np.fmin(np.fmax(piece, 0), last).astype(int)]
        powers, offset = rows[:, 2:].reshape(-1, width, width), (x - rows[:, 0])[:, None]
        terms = (powers[..., self.order :] * self.factors if self.order else powers).transpose(
            2, 0, 1
        )
        return rows[:, 1].astype(int), reduce(lambda total, c: total * offset + c, terms[::-1])

    def samples(self, per_piece: int) -> np.ndarray:
        """Points evenly spaced within each piece, but for those that go on along a tangent."""
        origins = self.rows.values.reshape(len(self.starts), -1)[:, 0]
        if self.degree == 1:  # the last B-spline rises from 0 to 1 over the last piece
            origins = np.append(origins, origins[-1] + 1 / self.rows.values[-1])
        places = np.arange(per_piece * (len(edges := np.unique(origins)) - 1) + 1) / per_piece
        return np.interp(places, np.arange(len(edges)), edges)

    def combined(self, coefficients: np.ndarray, axis: int, x: np.ndarray) -> np.ndarray:
        """The array with its values at the points x in place of its coefficients along an axis."""
        first, weights = self.at(x, self.starts.values.searchsorted(x, "right") - 1)
        lines = np.moveaxis(coefficients, axis, -1)
        terms = (lines[..., first + k] * w for k, w in enumerate(weights.T))
        return np.moveaxis(reduce(np.add, terms), -1, axis)


class Search(Tabulated):
    """The index of the last of the `starts` that is at most its argument."""

    starts: Table
    switches: bool

    @classmethod
    def of(cls, knots: np.ndarray, switches: bool) -> Search:
        """Its first piece reaches back for ever."""
        return cls(_floats(np.append(-math.inf, knots[1:])), switches)

    def __new__(cls, starts: Table, switches: bool = False) -> Search:
        self = super().__new__(cls, f"search({starts.name}, {switches})")
        self.starts, self.switches = starts, switches
        return self

    def __reduce__(self) -> tuple[type, tuple[Table, bool]]:
        return Search, (self.starts, self.switches)

    @cached_property
    def row(self) -> Operation:
        return Operation(special=True, cell=self._ends if self.switches else None)

    def _ends(self, index: Node) -> tuple[Node, Node]:
        entry = entries(np.append(self.starts.values, math.inf))
        return entry(index), entry(index + 1)

    def __call__(self, *arguments: Floats) -> np.ndarray:
        return np.asarray(self.starts.values.searchsorted(arguments[0], "right") - 1.0)


class Spline(Tabulated):
    """Σ c[i, j, …] Bᵢ(x) Bⱼ(y) ⋯, from the coordinates and then the piece along each axis."""

    bases: tuple[Basis, ...]
    coefficients: Table

    def __new__(cls, bases: Sequence[Basis], coefficients: Table) -> Spline:
        axes = [(x.starts.name, x.rows.name, x.order) for x in bases]
        self = super().__new__(cls, f"spline({axes}, {coefficients.name})")
        self.bases, self.coefficients = tuple(bases), coefficients
        return self

    def __reduce__(self) -> tuple[type, tuple[tuple[Basis, ...], Table]]:
        return Spline, (self.bases, self.coefficients)

    def at(self, *coordinates: Node) -> Node:
        pieces = (basis.piece(x) for basis, x in zip(self.bases, coordinates, strict=True))
        return apply(self, *coordinates, *pieces)

    def derivative(self, axis: int) -> Spline | None:
        """None if it is zero on every piece."""
        bases = list(self.bases)
        bases[axis] = basis = bases[axis]._replace(order=bases[axis].order + 1)
        return Spline(bases, self.coefficients) if basis.factors else None

    @cached_property
    def row(self) -> Operation:
        slopes = [*map(self.derivative, range(len(self.bases))), *[None] * len(self.bases)]
        return Operation(
            lambda _, *args: [apply(slope, *args) if slope else ZERO for slope in slopes],
            special=True,
            bounds=self._bounds,
            steep=self._is_steep if any(slopes) else None,
        )

    @property
    def _array(self) -> np.ndarray:
        return self.coefficients.values.reshape([basis.size for basis in self.bases])

    @cached_property
    def _windows(self) -> np.ndarray:
        widths = [basis.degree + 1 for basis in self.bases]
        return np.lib.stride_tricks.sliding_window_view(self._array, widths)

    def __call__(self, *arguments: Floats) -> np.ndarray:
        columns, count = (
            np.empty((len(arguments), *np.broadcast(*arguments).shape)),
            len(self.bases),
        )
        for k, argument in enumerate(arguments):
            columns[k] = argument
        flat, result = columns.reshape(len(columns), -1), np.empty(columns[0].size)
        step = 1 + _MOST_GATHERED // 4**count
        for start in range(0, len(result), step):
            part = flat[:, start : start + step]
            firsts, weights = zip(*map(Basis.at, self.bases, part, part[count:]), strict=True)
            total = self._windows[firsts]
            for weight in weights:
                total = np.einsum("nk...,nk->n...", total, weight)
            result[start : start + step] = total
        return result.reshape(columns.shape[1:])

    @cached_property
    def _profiles(self) -> list[_Profile]:
        def along(axis: int) -> _Profile:
            points = [x.samples(3 if k == axis else 1) for k, x in enumerate(self.bases)]
            values = self._array
            for k, basis in enumerate(self.bases):
                values = basis.combined(values, k, points[k])
            return _Profile(points[axis], np.moveaxis(values, axis, 0))

        return list(map(along, range(len(self.bases))))

    def _bending(self, args: Sequence[Interval]) -> list[tuple[_Profile, Interval]]:
        """The coordinates that move, other than along one straight piece."""
        axes = zip(self.bases, args, args[len(self.bases) :], strict=False)
        return [
            (self._profiles[k], x)
            for k, (basis, x, piece) in enumerate(axes)
            if not (x.is_point or (piece.is_point and len(basis.factors) <= 2))
        ]

    def _bounds(self, *args: Interval) -> Interval:
        """The values at the corners, and the most by which it can sag or bulge between them."""
        axes = zip(args, args[len(self.bases) :], strict=False)
        corners = product(*(dict.fromkeys(zip(x, piece, strict=True)) for x, piece in axes))
        low, high = Interval.around(
            apply(self, *(x for x, _ in corner), *(piece for _, piece in corner))
            for corner in corners
        )
        sag = sum((profile.sag(x) for profile, x in self._bending(args)), ZERO)
        return Interval(low - sag, high + sag)

    def _is_steep(self, *args: Interval) -> Node:
        return reduce(or_, (profile.may_hold_bump(x) for profile, x in self._bending(args)), FALSE)


class _Profile:
    """How a function bends along one axis, on whichever line of the others it bends the most."""

    def __init__(self, points: np.ndarray, values: np.ndarray) -> None:
        lines, widths = values.reshape(len(points), -1), np.diff(points)[:, None]
        bends = np.diff(np.diff(lines, axis=0) / widths, axis=0)
        bends[abs(bends) * np.minimum(widths[1:], widths[:-1]) <= _ROUNDING * abs(lines).max()] = 0
        bends = np.pad(bends, ((1, 1), (0, 0)))
        self._search, self._range = Search(_floats(np.append(-math.inf, points))), np.ptp(lines)
        self._variation = entries(np.cumsum([0, 0, *abs(bends).max(1)]))
        # A bump bends one way, then the other, and then the first way again.
        ends = np.minimum(_last_of_three(bends), _last_of_three(-bends)).min(1)
        reach = np.append(points, math.inf)[ends]
        self._reach = entries(np.append(reach[0], reach)) if reach[0] < math.inf else None

    def sag(self, x: Interval) -> Node:
        """A curve is within a quarter of its chord's length times the variation of its slope."""
        low, high = (apply(self._search, end) for end in x)
        variation = self._variation(high + 2) - self._variation(low)
        return lesser(0.25 * x.width * variation, self._range)

    def may_hold_bump(self, x: Interval) -> Node:
        return x.high >= self._reach(apply(self._search, x.low)) if self._reach else FALSE


def _last_of_three(bends: np.ndarray) -> np.ndarray:
    """From each row on, where a column has been positive, negative and positive; or its length."""
    rows = np.arange(len(bends) + 1)[:, None]
    padded = np.pad(bends, ((0, 1), (0, 0)))
    positive, negative = (
        np.minimum.accumulate(np.where(mask, rows, len(bends))[::-1])[::-1]
        for mask in (padded > 0, padded < 0)
    )
    return np.take_along_axis(positive, np.take_along_axis(negative, positive, 0), 0)[:-1]


def _floats(values: np.ndarray) -> Table:
    return Table(values, np.float64)


def entries(values: np.ndarray) -> Callable[[Node], Node]:
    """The function i ↦ values[i], as a spline of degree 0. Past an end it gives the last entry."""
    index = np.arange(len(values))
    rows = np.column_stack([index, index, np.ones(len(values))])
    spline = Spline([Basis(_floats(index), _floats(rows), 0, len(values))], _floats(values))
    return lambda i: apply(spline, ZERO, i)
