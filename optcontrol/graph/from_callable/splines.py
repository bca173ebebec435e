"""Stand-ins for the interpolants of `scipy.interpolate` in one variable."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np
from scipy import interpolate

from optcontrol._core.errors import TracingError
from optcontrol.graph.from_callable.lookups import Pieces, interpolant
from optcontrol.graph.from_callable.values import Held, elementwise


def stand_in(spline: object) -> Callable[..., Held] | None:
    """None if it is not one of scipy's own."""
    if not type(spline).__module__.startswith("scipy."):
        return None
    if isinstance(spline, interpolate.PPoly) and spline.axis == 0 and spline.x[0] < spline.x[-1]:
        pieces = Pieces(spline.x[:-1], spline.c[::-1].swapaxes(0, 1))
        return _extended(
            interpolant(spline, lambda: pieces), spline.extrapolate, *spline.x[[0, -1]]
        )
    if isinstance(spline, interpolate.BSpline) and spline.axis == 0:
        knots = spline.t[spline.k : len(spline.t) - spline.k]
        inside = partial(spline, extrapolate=True)
        function = interpolant(inside, cache(partial(_fitted, inside, knots, spline.k)))
        return _extended(function, spline.extrapolate, knots[0], knots[-1])
    if isinstance(spline, interpolate.UnivariateSpline):
        knots = spline.get_knots()
        degree = len(spline.get_coeffs()) - len(knots) + 1
        return _sampled(spline, knots, degree, bounded=spline.ext == 2)
    if isinstance(spline, interpolate.interp1d):
        # Its kinds change piece at the points or halfway between them.
        knots = np.append(spline.x, spline.x[:-1] / 2 + spline.x[1:] / 2)
        if spline.y.ndim > 1 and spline.axis:
            return None
        return _sampled(spline, knots, 3, bounded=bool(spline.bounds_error))
    return None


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
        beyond = np.nextafter(high, math.inf)
        knots = np.append(knots[knots < high], [2 * low - high, beyond, 2 * high - low])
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
    return Pieces(knots[:-1], coefficients.reshape(len(widths), len(nodes), *values.shape[1:]))
