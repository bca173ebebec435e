"""Stand-ins for numpy's functions of whole arrays, and for the methods of an array."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import TypeGuard

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from optcontrol._core.errors import TracingError
from optcontrol.graph.from_callable import algebra, lookups, selections, terms
from optcontrol.graph.from_callable.values import (
    METHODS,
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
    original,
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
        return _stored(result if where is True else _where(where, result, out), out)

    def outer(a: Held, b: Held) -> Held:
        return stand_in(as_array(a)[(..., *[None] * as_array(b).ndim)], b)

    def reduce(array: Held, axis: Axes = 0, **options: Held) -> Held:
        if name not in _REDUCTIONS:
            raise TracingError(f"it calls {name}.reduce")
        rule = _sum if function is np.add else _folding(function)
        return standing_for(function.reduce, rule)(array, axis, **options)

    def at(a: Array, indices: Held, b: Held) -> None:
        if name not in ("add", "subtract"):
            raise TracingError(f"it calls {name}.at")
        places = np.arange(a.size).reshape(a.shape)[plain(indices)]
        weights = moved(np.broadcast_to, b, np.shape(places)).ravel()
        stand_in(a, _bincount(np.ravel(places), weights, a.size).reshape(a.shape), out=a)

    vars(stand_in).update(__wrapped__=function, outer=outer, reduce=reduce, at=at)
    return stand_in


_REDUCTIONS = ("add", "multiply", "maximum", "minimum", "logical_and", "logical_or")


def _stored(result: Held, out: Array | None) -> Held:
    if out is None:
        return result
    out.update(as_array(result))
    return out


def _with_out(rule: Callable[..., Held]) -> Callable[..., Held]:
    return lambda *arguments, out=None, **options: _stored(rule(*arguments, **options), out)


def vectorized(function: Callable[..., Held], *arguments: Held) -> Held:
    """What `np.vectorize` does with `otypes=[float]`."""
    shape = np.broadcast_shapes(*(as_array(x).shape for x in arguments))
    columns = (_tolist(moved(np.broadcast_to, x, shape).ravel()) for x in arguments)
    return _reshape(as_array(list(map(function, *columns))) * 1.0, shape)


def _bincount(x: Held, weights: Held, minlength: int = 0) -> Held:
    bins = np.asarray(plain(x))
    offsets = np.append(0, np.bincount(bins, minlength=minlength).cumsum())
    if as_array(weights).shape != bins.shape:
        raise ValueError("The weights and list don't have the same length.")
    return algebra.segment_totals(as_array(weights)[np.argsort(bins, kind="stable")], offsets)


def _axes(x: Array, axis: Axes) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def _kept(result: Held, x: Array, axes: tuple[int, ...], keepdims: bool) -> Held:
    shape = tuple(1 if k in axes else length for k, length in enumerate(x.shape))
    return _reshape(result, shape) if keepdims else result


def _sum(a: Held, axis: Axes = None, *, keepdims: bool = False) -> Held:
    x = as_array(a)
    axes = _axes(x, axis)
    return _kept(from_term(terms.summed(terms.recorded(x.read()), axes)), x, axes, keepdims)


def _mean(a: Held, axis: Axes = None, *, keepdims: bool = False) -> Held:
    total = _sum(a, axis, keepdims=keepdims)
    return total / (as_array(a).size // total.size)


def _var(a: Held, axis: Axes = None, *, ddof: int = 0) -> Held:
    total = _sum(abs(as_array(a) - _mean(a, axis, keepdims=True)) ** 2, axis)
    return total / (as_array(a).size // total.size - ddof)


def _folding(function: np.ufunc) -> Callable[..., Held]:
    """A reduction by halves, so that the graph grows with the logarithm of the length."""

    def fold(a: Held, axis: Axes = None, *, keepdims: bool = False) -> Held:
        whole = as_array(a)
        whole = as_array(whole * 1.0) if whole.boolean and function is np.multiply else whole
        axes = _axes(whole, axis)
        x = moved(
            np.moveaxis,
            whole != 0 if "logical" in function.__name__ else whole,
            axes,
            range(len(axes)),
        )
        x = _reshape(x, (-1, *x.shape[len(axes) :]))
        rest = []
        while len(x) > 1:
            half = len(x) // 2
            rest += [x[-1]] * (len(x) % 2)
            x = ufunc(function)(x[:half], x[half : 2 * half])
        return _kept(reduce(ufunc(function), rest, moved(np.copy, x)[0]), whole, axes, keepdims)

    return fold


def _scan(function: np.ufunc, a: Held, axis: int | None = None) -> Held:
    a = as_array(a) * 1.0
    x = moved(np.ravel, a) if axis is None else moved(np.moveaxis, a, axis, 0)
    for level in range(math.ceil(math.log2(len(x)))):
        x[2**level :] = ufunc(function)(x[2**level :], x[: -(2**level)])
    return moved(np.moveaxis, x, 0, axis or 0)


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
    if ord is not None and (len(_axes(x, axis)) > 1 or not ord > 0):
        raise TracingError(f"it takes a norm with ord={ord}")
    if ord == math.inf:
        return _folding(np.maximum)(abs(x), axis, keepdims=keepdims)
    if ord in (None, 2):
        squares = x.real**2 + x.imag**2 if x.dtype.kind == "c" else x**2
        return _sum(squares, axis, keepdims=keepdims) ** 0.5
    return _sum(abs(x) ** ord, axis, keepdims=keepdims) ** (1 / (ord or 1))


def _clip(
    a: Held, a_min: Held = None, a_max: Held = None, *, min: Held = None, max: Held = None
) -> Held:
    if a_min is a_max is min is max is None:
        return moved(np.copy, a)
    for function, bounds in ((np.maximum, (a_min, min)), (np.minimum, (a_max, max))):
        a = reduce(ufunc(function), [bound for bound in bounds if bound is not None], a)
    return a


def _where(condition: Held, *choices: Held) -> Held:
    if not choices:
        return Places(as_array(as_array(condition) != 0))
    return elementwise("where", np.where, condition, *choices)


def _place_of(extreme: np.ufunc) -> Callable[..., Held]:
    """argmax or argmin: the first place with that value, which is NaN if any is."""

    def place(a: Held, axis: int | None = None) -> Held:
        x = moved(np.ravel, a) if axis is None else moved(np.moveaxis, a, axis, -1)
        found = (x == _folding(extreme)(x, -1, keepdims=True)) | (x != x)
        return _folding(np.minimum)(_where(found, np.arange(x.shape[-1]), x.shape[-1]), -1)

    return place


def _linspace(start: Held, stop: Held, num: int = 50, endpoint: bool = True) -> Held:
    shares = np.linspace(0, 1, num, endpoint).reshape(-1, *[1] * as_array(stop - start).ndim)
    return _where(shares == 1, stop, start + (stop - start) * Array(shares))


def _select(condlist: Held, choicelist: Held, default: Held = 0) -> Held:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = _where(condition, choice, default)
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
    finite = _where(x > largest, largest if posinf is None else posinf, x)
    return _where(x != x, nan, _where(x < -largest, -largest if neginf is None else neginf, finite))


def _isclose(a: Held, b: Held, rtol: Held = 1e-5, atol: Held = 1e-8) -> Held:
    a, b = as_array(a), as_array(b)
    return (abs(a - b) <= atol + rtol * abs(b)) & (abs(b) < math.inf) | (a == b)


def _average(a: Held, axis: Axes = None, weights: Held = None) -> Held:
    if weights is None:
        return _mean(a, axis)
    if as_array(weights).shape != as_array(a).shape or is_traced(weights) or axis is not None:
        raise TracingError("it takes an average with weights that are traced, or along an axis")
    return _sum(as_array(a) * weights) * (1 / float(np.sum(plain(weights))))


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


def _reshape(a: Held, *shape: Held, **options: Held) -> Held:
    return moved(np.reshape, a, shape[0] if len(shape) == 1 else shape, **options)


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
    item = _reshape(x, ())[()]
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
    np.sum: _sum,
    np.mean: _mean,
    np.var: _var,
    np.std: lambda *arguments, **options: _var(*arguments, **options) ** 0.5,
    np.prod: _folding(np.multiply),
    np.max: _folding(np.maximum),
    np.amax: _folding(np.maximum),
    np.min: _folding(np.minimum),
    np.amin: _folding(np.minimum),
    np.any: _folding(np.logical_or),
    np.all: _folding(np.logical_and),
    np.cumsum: partial(_scan, np.add),
    np.cumprod: partial(_scan, np.multiply),
    np.argmax: _place_of(np.maximum),
    np.argmin: _place_of(np.minimum),
    np.linspace: _linspace,
    np.nansum: lambda a, axis=None: _sum(_where(ufunc(np.isnan)(a), 0.0, a), axis),
    np.diff: _diff,
    np.clip: _with_out(_clip),
    np.average: _average,
    np.bincount: _bincount,
    np.count_nonzero: lambda a, axis=None: _sum(as_array(a) != 0, axis),
    np.isclose: _isclose,
    np.kron: _kron,
    np.nan_to_num: _nan_to_num,
    np.piecewise: _piecewise,
    np.around: _round,
    np.copyto: lambda dst, src: dst.update(moved(np.broadcast_to, src, dst.shape)),
    np.complex128: lambda x: x + 0j,
    np.linalg.multi_dot: lambda arrays: reduce(algebra.dot, arrays),
    np.linalg.matrix_power: algebra.matrix_power,
    np.where: _where,
    np.select: _select,
    np.polyval: _polyval,
    np.cross: _cross,
    np.pad: _pad,
    np.round: _round,
    np.sinc: partial(elementwise, "sinc", np.sinc),
    np.angle: partial(elementwise, "angle", np.angle),
    np.float64: lambda x: x * np.float64(1) if type(x) is Scalar else _asarray(x, float),
    np.trace: lambda a: _sum(moved(np.diagonal, a), -1),
    np.outer: lambda a, b: moved(np.ravel, a)[:, None] * moved(np.ravel, b),
    np.vdot: lambda a, b: _sum(ufunc(np.conjugate)(moved(np.ravel, a)) * moved(np.ravel, b)),
    np.matmul: _with_out(algebra.matmul),
    np.dot: _with_out(algebra.dot),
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
METHODS.update(
    {name: STAND_INS[getattr(np, name)] for name in _SAME_AS_FUNCTIONS},
    T=STAND_INS[np.transpose],
    mT=STAND_INS[np.matrix_transpose],
    transpose=partial(moved, np.ndarray.transpose),
    flatten=partial(moved, np.ndarray.flatten),
    fill=lambda x, value: x.__setitem__(..., value),
    conj=_conjugate,
    conjugate=_conjugate,
    reshape=_reshape,
    astype=_astype,
    item=_item,
    tolist=_tolist,
    __matmul__=standing_for(np.matmul, algebra.matmul),
    __setitem__=selections.assigned,
    __getitem__=lookups.indexed,
)
