"""Stand-ins for the interpolants of `scipy.interpolate` in one variable."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import TypeAlias

import numpy as np
from scipy import interpolate

from optcontrol._core.errors import TracingError
from optcontrol.graph.from_callable.lookups import Pieces, interpolant
from optcontrol.graph.from_callable.values import (
    Held,
    as_array,
    elementwise,
    held,
    is_traced,
    moved,
    plain,
)

_Piecewise: TypeAlias = (
    interpolate.PPoly
    | interpolate.BPoly
    | interpolate.BSpline
    | interpolate.UnivariateSpline
    | interpolate.interp1d
)


class _Spline:
    """It can be called, and has the derivatives and antiderivatives of the spline."""

    def __init__(self, spline: _Piecewise) -> None:
        self._spline = spline
        self._derivatives: dict[int, Callable[[Held], Held]] = {}

    def __call__(self, x: Held, nu: int = 0) -> Held:
        if not is_traced(x):
            return held(self._spline(plain(x), nu) if nu else self._spline(plain(x)))
        if nu not in self._derivatives:
            self._derivatives[nu] = _derivative(self._spline, nu)
        value, count = self._derivatives[nu](x), as_array(x).ndim
        if (axis := getattr(self._spline, "axis", 0) % (value.ndim - count + 1)) and count:
            return moved(np.moveaxis, value, range(count), range(axis, axis + count))
        return value

    def derivative(self, *order: int, **named: int) -> _Spline:
        return _Spline(self._spline.derivative(*order, **named))

    def antiderivative(self, *order: int, **named: int) -> _Spline:
        return _Spline(self._spline.antiderivative(*order, **named))


def stand_in(spline: object) -> _Spline | None:
    """None if it is not a piecewise polynomial."""
    return _Spline(spline) if isinstance(spline, _Piecewise) else None


def splev(x: Held, tck: Held, der: int, ext: int) -> Held:
    knots, coefficients, degree = plain(tck)
    if np.ndim(coefficients) > 1:
        raise TracingError("it calls splev for a curve in several dimensions")
    function = partial(interpolate.splev, tck=(knots, coefficients, degree), der=der, ext=ext)
    return _sampled(function, np.asarray(knots), degree, bounded=ext == 2)(x)


def _derivative(spline: _Piecewise, nu: int) -> Callable[[Held], Held]:
    """The stand-in for one, with the axes of its argument first."""

    def function(x: np.ndarray, **options: bool) -> np.ndarray:
        values = spline(x, nu, **options) if nu else spline(x, **options)
        return np.moveaxis(values, getattr(spline, "axis", 0), 0)

    if isinstance(spline, interpolate.UnivariateSpline):
        knots = spline.get_knots()
        degree = len(spline.get_coeffs()) - len(knots) + 1
        return _sampled(function, knots, degree, bounded=spline.ext == 2)
    if isinstance(spline, interpolate.interp1d):
        # Its kinds change piece at the points or halfway between them.
        knots = np.append(spline.x, spline.x[:-1] / 2 + spline.x[1:] / 2)
        return _sampled(function, knots, 3, bounded=bool(spline.bounds_error))
    inside = partial(function, extrapolate=True)
    if isinstance(spline, interpolate.BSpline):
        knots = spline.t[spline.k : len(spline.t) - spline.k]
        pieces = _fitted(inside, knots, spline.k)
    elif (knots := spline.x)[0] > knots[-1]:
        raise TracingError("it reads a spline whose knots fall")
    elif isinstance(spline, interpolate.BPoly):
        pieces = _fitted(inside, knots, len(spline.c) - 1)
    else:
        pieces = Pieces(
            knots[:-1], (spline.derivative(nu) if nu else spline).c[::-1].swapaxes(0, 1)
        )
    return _extended(interpolant(inside, lambda: pieces), spline.extrapolate, knots[0], knots[-1])


def _extended(
    function: Callable[..., Held], extrapolate: bool | str, low: float, high: float
) -> Callable[..., Held]:
    if extrapolate == "periodic":
        return lambda x: function(low + (x - low) % (high - low))
    if extrapolate:
        return function
    nan_outside = partial(elementwise, "where", np.where)
    return lambda x: function(nan_outside((x < low) | (x > high), math.nan, x))


def _sampled(
    function: Callable[..., np.ndarray], knots: np.ndarray, degree: int, bounded: bool
) -> Callable[..., Held]:
    low, high = knots.min(), knots.max()
    if not bounded:
        knots = np.append(knots, [2 * low - high, 2 * high - low])
    pieces = cache(partial(_fitted, function, knots, degree))
    return interpolant(function, pieces, (low, high) if bounded else None)


@cache
def _nodes(degree: int) -> tuple[np.ndarray, np.ndarray]:
    """Chebyshev's nodes inside (0, 1), and the map from values there to coefficients."""
    nodes = (1 - np.cos(np.pi * (np.arange(degree + 1) + 0.5) / (degree + 1))) / 2
    return nodes, np.linalg.inv(np.vander(nodes, increasing=True))


def _fitted(function: Callable[..., np.ndarray], knots: np.ndarray, degree: int) -> Pieces:
    """The pieces of a function that is a polynomial between knots, from its values."""
    knots, (nodes, to_powers) = np.unique(knots), _nodes(degree)
    widths = np.diff(knots)[:, None]
    values = function((knots[:-1, None] + widths * nodes).ravel())
    if values.dtype.kind == "c":
        raise TracingError("it reads a complex spline")
    samples = values.reshape(len(widths), len(nodes), -1)
    first = samples[:, :1]
    coefficients = to_powers @ (samples - first)
    # Rounding leaves a trace of each higher power, which would grow outside the knots.
    rounding = 8**degree * np.spacing(abs(samples).max(1, keepdims=True))
    coefficients[abs(coefficients) <= rounding] = 0.0
    coefficients[:, :1] += first
    coefficients /= (widths ** np.arange(degree + 1))[..., None]
    # Where it jumps, the value at the knot itself may be of neither piece, and gets its own.
    exact = function(knots).reshape(len(knots), -1)
    ends = (coefficients[-1] * widths[-1] ** np.arange(degree + 1)[:, None]).sum(0)
    scale = np.append(rounding[:, 0], rounding[-1], 0) * 2**10
    fitted = np.vstack([coefficients[:, 0], ends])
    differs = ~(abs(exact - fitted) <= scale) & ~(np.isnan(exact) & np.isnan(fitted))
    jumps = np.flatnonzero(differs.any(1))
    points = np.zeros((len(jumps), *coefficients.shape[1:]))
    points[:, 0] = exact[jumps]
    starts = np.where(differs.any(1), np.nextafter(knots, math.inf), knots)[:-1]
    starts = np.insert(starts, jumps, knots[jumps])
    coefficients = np.insert(coefficients, jumps, points, 0)
    return Pieces(starts, coefficients.reshape(len(starts), len(nodes), *values.shape[1:]))
