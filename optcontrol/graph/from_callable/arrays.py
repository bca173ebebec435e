"""Stand-ins for numpy's functions of whole arrays, and for the methods of an array."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from optcontrol._core.errors import TracingError
from optcontrol.graph.from_callable import algebra, lookups, selections
from optcontrol.graph.from_callable.ufuncs import (
    Axes,
    axes_of,
    bincount,
    chosen,
    folding,
    is_elementwise,
    reshaped,
    scan,
    standing_for,
    summed,
    ufunc,
    with_out,
)
from optcontrol.graph.from_callable.values import (
    Array,
    Held,
    Scalar,
    as_array,
    define_methods,
    elementwise,
    is_traced,
    moved,
    original,
    plain,
)


def vectorized(function: Callable[..., Held], *arguments: Held) -> Held:
    """What `np.vectorize` does with `otypes=[float]`."""
    shape = np.broadcast_shapes(*(as_array(x).shape for x in arguments))
    columns = (_tolist(moved(np.broadcast_to, x, shape).ravel()) for x in arguments)
    return reshaped(as_array(list(map(function, *columns))) * 1.0, shape)


def _mean(a: Held, axis: Axes = None, *, keepdims: bool = False) -> Held:
    total = summed(a, axis, keepdims=keepdims)
    return total / (as_array(a).size // total.size)


def _var(a: Held, axis: Axes = None, *, ddof: int = 0) -> Held:
    total = summed(abs(as_array(a) - _mean(a, axis, keepdims=True)) ** 2, axis)
    return total / (as_array(a).size // total.size - ddof)


def _diff(a: Held, n: int = 1, axis: int = -1, prepend: Held = None, append: Held = None) -> Held:
    x = moved(np.moveaxis, a, axis, -1)
    if n and not (prepend is None and append is None):
        parts = (as_array(part) for part in (prepend, a, append) if part is not None)
        edge = (*x.shape[:-1], 1)
        x = moved(
            np.concatenate,
            [
                moved(np.moveaxis, part, axis, -1)
                if part.ndim
                else moved(np.broadcast_to, part, edge)
                for part in parts
            ],
            -1,
        )
    for _ in range(n):
        x = x[..., 1:] != x[..., :-1] if x.dtype == bool else x[..., 1:] - x[..., :-1]
    return moved(np.moveaxis, x, -1, axis)


def _norm(a: Held, ord: float | None = None, axis: Axes = None, keepdims: bool = False) -> Held:
    x, ord = as_array(a), None if str(ord) == "fro" else ord
    if ord is not None and (len(axes_of(x, axis)) > 1 or not ord > 0):
        raise TracingError(f"it takes a norm with ord={ord}")
    if ord == math.inf:
        return folding(np.maximum)(abs(x), axis, keepdims=keepdims)
    if ord in (None, 2):
        squares = x.real**2 + x.imag**2 if x.dtype.kind == "c" else x**2
        return summed(squares, axis, keepdims=keepdims) ** 0.5
    return summed(abs(x) ** ord, axis, keepdims=keepdims) ** (1 / (ord or 1))


def _clip(
    a: Held, a_min: Held = None, a_max: Held = None, *, min: Held = None, max: Held = None
) -> Held:
    if a_min is a_max is min is max is None:
        return moved(np.copy, a)
    for function, bounds in ((np.maximum, (a_min, min)), (np.minimum, (a_max, max))):
        a = reduce(ufunc(function), [bound for bound in bounds if bound is not None], a)
    return a


def _place_of(extreme: np.ufunc) -> Callable[..., Held]:
    """argmax or argmin: the first place with that value, which is NaN if any is."""

    def place(a: Held, axis: int | None = None) -> Held:
        x = moved(np.ravel, a) if axis is None else moved(np.moveaxis, a, axis, -1)
        found = (x == folding(extreme)(x, -1, keepdims=True)) | (x != x)
        return folding(np.minimum)(chosen(found, np.arange(x.shape[-1]), x.shape[-1]), -1)

    return place


def _linspace(start: Held, stop: Held, num: int = 50, endpoint: bool = True) -> Held:
    shares = np.linspace(0, 1, num, endpoint).reshape(-1, *[1] * as_array(stop - start).ndim)
    return chosen(shares == 1, stop, start + (stop - start) * Array(shares))


def _select(condlist: Held, choicelist: Held, default: Held = 0) -> Held:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = chosen(condition, choice, default)
    return default


def _piecewise(x: Held, condlist: Held, funclist: Held) -> Held:
    """Later conditions win, and a function beyond them is for the rest."""
    x = as_array(x)
    conditions = condlist if isinstance(condlist, list | tuple) else [condlist]
    if x.dtype != float or not 0 <= len(funclist) - len(conditions) <= 1:
        raise TracingError("it calls piecewise on what is not real, or with too many functions")
    funclist = [_on_selection(f, x) if callable(f) else f for f in funclist]
    rest = funclist[-1] if len(funclist) > len(conditions) else 0.0
    return _select(
        conditions[::-1], funclist[: len(conditions)][::-1], moved(np.full, x.shape, rest * 1.0)
    )


def _on_selection(function: Callable[[Held], Held], x: Array) -> Held:
    """A function's value at each element. It is refused unless it works on each alone."""
    everywhere = (x == x) | (x != x)
    return selections.whole(
        function(selections.selected(x, as_array(everywhere))), as_array(everywhere)
    )


def _nan_to_num(x: Held, *, nan: Held = 0.0, posinf: Held = None, neginf: Held = None) -> Held:
    x, largest = as_array(x), np.finfo(float).max
    finite = chosen(x > largest, largest if posinf is None else posinf, x)
    return chosen(x != x, nan, chosen(x < -largest, -largest if neginf is None else neginf, finite))


def _isclose(a: Held, b: Held, rtol: Held = 1e-5, atol: Held = 1e-8) -> Held:
    a, b = as_array(a), as_array(b)
    return (abs(a - b) <= atol + rtol * abs(b)) & (abs(b) < math.inf) | (a == b)


def _average(a: Held, axis: Axes = None, weights: Held = None) -> Held:
    if weights is None:
        return _mean(a, axis)
    if as_array(weights).shape != as_array(a).shape or is_traced(weights) or axis is not None:
        raise TracingError("it takes an average with weights that are traced, or along an axis")
    return summed(as_array(a) * weights) * (1 / float(np.sum(plain(weights))))


def _kron(a: Held, b: Held) -> Held:
    a, b = as_array(a), as_array(b)
    left, right = (np.arange(x.size).reshape(x.shape) for x in (a, b))
    return a.ravel()[np.kron(left, right * 0 + 1)] * b.ravel()[np.kron(left * 0 + 1, right)]


def _polyval(p: Held, x: Held) -> Held:
    x = as_array(x) if isinstance(x, (list, tuple)) else x
    return reduce(lambda total, coefficient: total * x + coefficient, p, 0 * x)


def _cross(a: Held, b: Held) -> Held:
    a, b = as_array(a), as_array(b)
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        raise TracingError("it takes a cross product in other than three dimensions")
    return a[..., [1, 2, 0]] * b[..., [2, 0, 1]] - a[..., [2, 0, 1]] * b[..., [1, 2, 0]]


def _pad(a: Held, pad_width: Held, mode: str = "constant", *, constant_values: Held = 0) -> Held:
    if mode not in ("constant", "edge", "wrap", "reflect", "symmetric"):
        raise TracingError(f"it pads with mode={mode!r}")
    options = {"constant_values": constant_values} if mode == "constant" else {}
    return moved(np.pad, as_array(a), plain(pad_width), mode, **options)


def _array(a: Held, dtype: Held = None, **options: Held) -> Held:
    """A list of scalars is how most functions end, and needs no boxes."""
    if type(a) in (list, tuple) and not options and dtype is None:
        return as_array(a)
    return moved(np.array, a, dtype=dtype, **options)


def _asarray(a: Held, dtype: Held = None) -> Held:
    x = as_array(a)
    return x if dtype is None or x.dtype == original(dtype) else _astype(x, dtype)


def _astype(x: Array, dtype: Held, copy: bool = True) -> Held:
    kind = np.dtype(original(dtype))
    if x.boolean and kind.kind in "iuf":
        return x * 1.0
    if is_traced(x) and kind.kind == "b":
        return x != 0
    if is_traced(x) and kind == np.dtype(int):
        return ufunc(np.trunc)(x)
    return moved(np.array, x, dtype=dtype, copy=copy or None)


def _like(function: Callable[..., np.ndarray]) -> Callable[..., Held]:
    def stand_in(a: Held, *arguments: Held, **options: Held) -> Held:
        x = as_array(a)
        return moved(function, np.empty(x.shape, x.dtype), *arguments, **options)

    return stand_in


def _part(name: str) -> Callable[[Held], Held]:
    def part(x: Held) -> Held:
        result = moved(getattr(np, name), x)
        return result[()] if type(result) is Array and not result.shape else result

    return part


def _conjugate(x: Array) -> Held:
    """The method, unlike the function, gives a real array itself."""
    return ufunc(np.conjugate)(x) if x.dtype.kind == "c" or not x.shape else x


def _item(x: Array) -> Held:
    item = reshaped(x, ())[()]
    return Scalar(item.node, python=True) if type(item) is Scalar else plain(item).item()


def _tolist(x: Array) -> Held:
    return [_tolist(as_array(item)) for item in x] if x.shape else _item(x)


def _round(a: Held, decimals: int = 0) -> Held:
    return ufunc(np.rint)(as_array(a) * 10.0**decimals) / 10.0**decimals


_MOVING = (
    *("atleast_1d", "atleast_2d", "append", "array_split", "block", "broadcast_to"),
    *("column_stack", "concatenate", "copy", "delete", "diag", "diagonal", "dstack"),
    *("expand_dims", "fill_diagonal", "flip", "fliplr", "flipud", "full", "hsplit", "hstack"),
    *("insert", "meshgrid", "moveaxis", "ravel", "repeat", "reshape", "roll", "split", "squeeze"),
    *("stack", "swapaxes", "take", "tile", "transpose", "tril", "triu", "vsplit", "vstack"),
    *("ascontiguousarray", "matrix_transpose"),
)
# Pure, but only for arguments that are plain.
_PLAIN = (
    *("arange", "logspace", "geomspace", "eye", "identity", "zeros", "ones", "indices"),
    *("triu_indices", "tril_indices", "diag_indices", "ix_", "nonzero", "flatnonzero", "sort"),
    *("argsort", "polyfit", "unique", "allclose", "array_equal"),
    *("int8", "int16", "uint8", "complex64", "bool_", "argwhere", "vander"),
    *("float32", "int32", "int64", "finfo", "dtype", "median", "ndindex"),
)
_RULES: dict[Callable[..., object], Callable[..., Held]] = {
    np.sum: summed,
    np.mean: _mean,
    np.var: _var,
    np.std: lambda *arguments, **options: _var(*arguments, **options) ** 0.5,
    np.prod: folding(np.multiply),
    np.max: folding(np.maximum),
    np.amax: folding(np.maximum),
    np.min: folding(np.minimum),
    np.amin: folding(np.minimum),
    np.any: folding(np.logical_or),
    np.all: folding(np.logical_and),
    np.cumsum: partial(scan, np.add),
    np.cumprod: partial(scan, np.multiply),
    np.argmax: _place_of(np.maximum),
    np.argmin: _place_of(np.minimum),
    np.linspace: _linspace,
    np.nansum: lambda a, axis=None: summed(chosen(ufunc(np.isnan)(a), 0.0, a), axis),
    np.diff: _diff,
    np.clip: with_out(_clip),
    np.average: _average,
    np.bincount: bincount,
    np.count_nonzero: lambda a, axis=None: summed(as_array(a) != 0, axis),
    np.isclose: _isclose,
    np.kron: _kron,
    np.nan_to_num: _nan_to_num,
    np.piecewise: _piecewise,
    np.around: _round,
    np.copyto: lambda dst, src: dst.update(moved(np.broadcast_to, src, dst.shape)),
    np.complex128: lambda x: x + 0j,
    np.linalg.multi_dot: lambda arrays: reduce(algebra.dot, arrays),
    np.linalg.matrix_power: algebra.matrix_power,
    np.where: chosen,
    np.select: _select,
    np.polyval: _polyval,
    np.cross: _cross,
    np.pad: _pad,
    np.round: _round,
    np.sinc: partial(elementwise, "sinc", np.sinc),
    np.angle: partial(elementwise, "angle", np.angle),
    np.float64: lambda x: x * np.float64(1) if type(x) is Scalar else _asarray(x, float),
    np.trace: lambda a: summed(moved(np.diagonal, a), -1),
    np.outer: lambda a, b: moved(np.ravel, a)[:, None] * moved(np.ravel, b),
    np.vdot: lambda a, b: summed(ufunc(np.conjugate)(moved(np.ravel, a)) * moved(np.ravel, b)),
    np.matmul: with_out(algebra.matmul),
    np.dot: with_out(algebra.dot),
    np.inner: lambda a, b: algebra.dot(a, as_array(b).T),
    np.einsum: algebra.einsum,
    np.linalg.norm: _norm,
    np.linalg.solve: algebra.solve,
    np.linalg.inv: lambda a: algebra.solve(a, np.eye(len(a))),
    np.linalg.det: algebra.det,
    np.interp: lookups.interp,
    np.searchsorted: lookups.searchsorted,
    **{
        function: partial(algebra.linear_map, function)
        for function in (np.gradient, np.convolve, np.correlate, np.trapezoid)
    },
}
STAND_INS: dict[object, Held] = {
    **{x: ufunc(x) for x in vars(np).values() if is_elementwise(x)},
    **{getattr(np, name): partial(moved, getattr(np, name)) for name in _MOVING},
    **{getattr(np, name): standing_for(getattr(np, name)) for name in _PLAIN},
    **{function: standing_for(function, rule) for function, rule in _RULES.items()},
    **{function: _like(function) for function in (np.zeros_like, np.ones_like, np.full_like)},
    np.empty: standing_for(np.zeros),
    np.empty_like: _like(np.zeros_like),
    np.array: _array,
    np.asarray: _asarray,
    np.asanyarray: _asarray,
    np.real: _part("real"),
    np.imag: _part("imag"),
    np.shape: lambda a: as_array(a).shape,
    np.ndim: lambda a: as_array(a).ndim,
    np.size: lambda a, axis=None: as_array(a).size if axis is None else as_array(a).shape[axis],
    np.iscomplexobj: lambda x: as_array(x).dtype.kind == "c",
    np.fromiter: lambda items, dtype: _array(list(items), dtype),
    np.isscalar: lambda x: type(x) is Scalar or np.isscalar(x),
}
_SAME_AS_FUNCTIONS = (
    *("all", "any", "argmax", "argmin", "clip", "copy", "cumsum", "diagonal", "dot", "imag", "max"),
    *("mean", "min", "prod", "ravel", "real", "repeat", "round", "squeeze", "std", "sum"),
    *("swapaxes", "take", "trace", "var"),
)
define_methods(
    dict(
        {name: STAND_INS[getattr(np, name)] for name in _SAME_AS_FUNCTIONS},
        T=STAND_INS[np.transpose],
        mT=STAND_INS[np.matrix_transpose],
        transpose=partial(moved, np.ndarray.transpose),
        flatten=partial(moved, np.ndarray.flatten),
        fill=lambda x, value: x.__setitem__(..., value),
        conj=_conjugate,
        conjugate=_conjugate,
        reshape=reshaped,
        astype=_astype,
        item=_item,
        tolist=_tolist,
        __matmul__=standing_for(np.matmul, algebra.matmul),
        __setitem__=selections.assigned,
        __getitem__=lookups.indexed,
    )
)
