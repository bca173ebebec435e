"""Stand-ins for ufuncs and their reductions, from which numpy's other functions are built."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, reduce
from typing import TypeGuard

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from optcontrol._core.errors import TracingError
from optcontrol.graph.from_callable import algebra, selections, terms
from optcontrol.graph.from_callable.values import (
    Array,
    Held,
    Places,
    Scalar,
    as_array,
    elementwise,
    from_term,
    held,
    is_traced,
    moved,
    plain,
)
from optcontrol.graph.nodes import apply
from optcontrol.graph.table import OPERATIONS

Axes = int | tuple[int, ...] | None


def standing_for(function: Callable[..., object], rule: Callable[..., Held] | None = None) -> Held:
    """The function itself on plain arguments, and the rule if any is traced."""

    def stand_in(*arguments: Held, **options: Held) -> Held:
        if any(map(is_traced, arguments)) or (options and any(map(is_traced, options.values()))):
            if rule is None:
                raise TracingError(f"it calls {function.__name__}, which has no compiled form")
            return rule(*arguments, **options)
        return held(function(*plain(arguments), **{k: plain(x) for k, x in options.items()}))

    vars(stand_in).update(__wrapped__=function)
    if isinstance(function, type) and issubclass(function, int | float | complex | np.generic):
        vars(stand_in).update(dtype=np.dtype(function))  # so that it equals its dtype
    return stand_in


def is_elementwise(x: object) -> TypeGuard[np.ufunc]:
    """Whether it is a ufunc with one result and no axes of its own."""
    return type(x) is np.ufunc and x.nout == 1 and not x.signature


@cache
def ufunc(function: np.ufunc) -> Held:
    """The stand-in for a ufunc of numpy or `scipy.special`."""
    name = function.__name__
    direct = function.nin == 1 and name in OPERATIONS

    def stand_in(*arguments: Held, out: Held = None, where: Held = True) -> Held:
        if direct and out is None and len(arguments) == 1:
            (x,) = arguments
            if type(x) is Scalar and not x.node.boolean:
                return Scalar(apply(name, x.node))
        if len(arguments) == function.nin + 1:
            arguments, out = arguments[:-1], arguments[-1]
        if out is None and selections.Selection in map(type, arguments):
            return selections.mapped(stand_in, *arguments)
        result = elementwise(name, function, *arguments)
        if out is None and where is True:
            return result
        return _stored(result if where is True else chosen(where, result, out), out)

    def outer(a: Held, b: Held) -> Held:
        return stand_in(as_array(a)[(..., *[None] * as_array(b).ndim)], b)

    def reduce(array: Held, axis: Axes = 0, **options: Held) -> Held:
        if name not in _REDUCTIONS:
            raise TracingError(f"it calls {name}.reduce")
        rule = summed if function is np.add else folding(function)
        return standing_for(function.reduce, rule)(array, axis, **options)

    def at(a: Array, indices: Held, b: Held) -> None:
        if name not in ("add", "subtract"):
            raise TracingError(f"it calls {name}.at")
        places = np.arange(a.size).reshape(a.shape)[plain(indices)]
        weights = moved(np.broadcast_to, b, np.shape(places)).ravel()
        stand_in(a, bincount(np.ravel(places), weights, a.size).reshape(a.shape), out=a)

    vars(stand_in).update(__wrapped__=function, outer=outer, reduce=reduce, at=at)
    return stand_in


_REDUCTIONS = ("add", "multiply", "maximum", "minimum", "logical_and", "logical_or")


def _stored(result: Held, out: Array | None) -> Held:
    if out is None:
        return result
    out.update(as_array(result))
    return out


def with_out(rule: Callable[..., Held]) -> Callable[..., Held]:
    return lambda *arguments, out=None, **options: _stored(rule(*arguments, **options), out)


def bincount(x: Held, weights: Held, minlength: int = 0) -> Held:
    bins = np.asarray(plain(x))
    offsets = np.append(0, np.bincount(bins, minlength=minlength).cumsum())
    if as_array(weights).shape != bins.shape:
        raise ValueError("The weights and list don't have the same length.")
    return algebra.segment_totals(as_array(weights)[np.argsort(bins, kind="stable")], offsets)


def axes_of(x: Array, axis: Axes) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def _kept(result: Held, x: Array, axes: tuple[int, ...], keepdims: bool) -> Held:
    shape = tuple(1 if k in axes else length for k, length in enumerate(x.shape))
    return reshaped(result, shape) if keepdims else result


def summed(a: Held, axis: Axes = None, *, keepdims: bool = False) -> Held:
    x = as_array(a)
    axes = axes_of(x, axis)
    return _kept(from_term(terms.summed(terms.recorded(x.read()), axes)), x, axes, keepdims)


def folding(function: np.ufunc) -> Callable[..., Held]:
    """A reduction by halves, so that the graph grows with the logarithm of the length."""

    def fold(a: Held, axis: Axes = None, *, keepdims: bool = False) -> Held:
        whole = as_array(a)
        whole = as_array(whole * 1.0) if whole.boolean and function is np.multiply else whole
        axes = axes_of(whole, axis)
        x = moved(
            np.moveaxis,
            whole != 0 if "logical" in function.__name__ else whole,
            axes,
            range(len(axes)),
        )
        x = reshaped(x, (-1, *x.shape[len(axes) :]))
        rest = []
        while len(x) > 1:
            half = len(x) // 2
            rest += [x[-1]] * (len(x) % 2)
            x = ufunc(function)(x[:half], x[half : 2 * half])
        return _kept(reduce(ufunc(function), rest, moved(np.copy, x)[0]), whole, axes, keepdims)

    return fold


def scan(function: np.ufunc, a: Held, axis: int | None = None) -> Held:
    a = as_array(a) * 1.0
    x = moved(np.ravel, a) if axis is None else moved(np.moveaxis, a, axis, 0)
    for level in range(math.ceil(math.log2(len(x)))):
        x[2**level :] = ufunc(function)(x[2**level :], x[: -(2**level)])
    return moved(np.moveaxis, x, 0, axis or 0)


def chosen(condition: Held, *choices: Held) -> Held:
    if not choices:
        return Places(as_array(as_array(condition) != 0))
    return elementwise("where", np.where, condition, *choices)


def reshaped(a: Held, *shape: Held, **options: Held) -> Held:
    return moved(np.reshape, a, shape[0] if len(shape) == 1 else shape, **options)
