"""Torch's switching operations, each written in terms of the modes of its switches."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, reduce
from inspect import signature
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

Cell = Callable[[Tensor], tuple[Tensor, Tensor]]
Operand = Tensor | float


class Modes(Protocol):
    """A call in progress, which records each switch and gives its modes."""

    hidden: dict[bool, str]

    def side(self, name: str, a: Operand, b: Operand, kink: bool = False) -> Tensor: ...
    def stair(
        self, name: str, x: Tensor, natural: Tensor, cell: Cell, *made_from: Operand
    ) -> Tensor: ...
    def number(self, x: object) -> int | None: ...
    def origin(self, x: object) -> tuple[str, Sequence[Any]]: ...


_CELLS: dict[str, Cell] = {
    "floor": lambda k: (k, k + 1),
    "ceil": lambda k: (k - 1, k),
    "round": lambda k: (k - 0.5, k + 0.5),
    "trunc": lambda k: (k - 1.0 * (k <= 0), k + 1.0 * (k >= 0)),
}
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _compared(test: Callable[[Tensor, float], Tensor], call: Modes, a: Tensor, other: Any) -> Any:
    if isinstance(other, float) and math.isinf(other):
        return None
    return test(call.side("a comparison", a, other), 0.5)


def _sign(call: Modes, x: Tensor, name: str = "sign") -> Tensor:
    return (2 * call.side(name, x, 0) - 1).to(x.dtype)


def _heaviside(call: Modes, x: Tensor, values: Tensor) -> Tensor:
    mode = call.side("heaviside", x, 0).to(x.dtype)
    return torch.where(mode == 0.5, values, mode)


def _copysign(call: Modes, x: Tensor, other: Operand) -> Tensor | None:
    if call.number(other) is None:
        return None
    return torch.where(call.side("copysign", other, 0) < 0.5, -x.abs(), x.abs())


def _atan2(call: Modes, y: Tensor, other: Tensor) -> Tensor:
    """The angle goes on past its cut."""
    angle, side = torch.atan2(y, other), 2 * call.side("atan2", y, 0).to(y.dtype) - 1
    return torch.where((other < 0) & (side * angle < 0), angle + 2 * math.pi * side, angle)


def _threshold(call: Modes, x: Tensor, threshold: float, value: float) -> Tensor:
    if value == threshold:
        return _clamp(call, x, value)
    return torch.where(call.side("threshold", x, threshold) > 0.5, x, value)


def _hardshrink(call: Modes, x: Tensor, lambd: float = 0.5) -> Tensor:
    return x * ((call.side("hardshrink", x, lambd) > 0.5) | (call.side("", x, -lambd) < 0.5))


def _rounded(kind: str, call: Modes, x: Tensor, other: Operand = 1) -> Tensor:
    ratio = x / other
    return call.stair(kind, ratio, getattr(ratio, kind)(), _CELLS[kind], x, other).to(ratio.dtype)


def _remainder(kind: str, call: Modes, x: Tensor, other: Operand = 1) -> Tensor:
    return x - other * _rounded(kind, call, x, other)


def _bucket(call: Modes, x: Tensor, boundaries: Tensor, **options: Any) -> Tensor | None:
    if boundaries.ndim != 1 or not isinstance(x, Tensor) or "sorter" in options:
        return None
    ends = pad(pad(boundaries.double(), (1, 0), value=-math.inf), (0, 1), value=math.inf)
    index = torch.searchsorted(boundaries, x.contiguous(), **options)
    cell: Cell = lambda k: (ends[k.long()], ends[k.long() + 1])  # noqa: E731
    return call.stair("bucketize", x, index, cell).to(index.dtype)


def _unfollowed(name: str, call: Modes, *_: object, **__: object) -> None:
    call.hidden[False] = name


# A kink's branches are mixed in proportion to its mode, which may carry a derivative.


def _mixed(call: Modes, a: Operand, b: Operand, above: Operand, below: Operand) -> Tensor:
    name = "clamp" if above is b or below is b else "a kink"
    mode = call.side(name, a, b, kink=True).to(torch.result_type(a, b))
    return mode * above + (1 - mode) * below


def _leaky(call: Modes, x: Tensor, negative_slope: Operand = 0.01) -> Tensor:
    return _mixed(call, x, 0, x, negative_slope * x)


def _prelu(call: Modes, x: Tensor, weight: Tensor) -> Tensor:
    return _leaky(call, x, weight.reshape([-1, *[1] * (x.ndim - 2)][: x.ndim]))


def _selu(call: Modes, x: Tensor) -> Tensor:
    return _SELU_SCALE * _mixed(call, x, 0, x, _SELU_ALPHA * x.clamp(max=10).expm1())


def _clamp(call: Modes, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if min is not None and torch.as_tensor(min).isfinite().all():
        x = _mixed(call, x, min, x, min)
    elif min is not None:
        x = x.clamp(min=min)
    if max is not None and torch.as_tensor(max).isfinite().all():
        return _mixed(call, x, max, max, x)
    return x if max is None else x.clamp(max=max)


def _bounded(end: str, call: Modes, x: Tensor, other: object) -> Tensor | None:
    """A number in place of a tensor is the axis of a reduction."""
    return _clamp(call, x, **{end: other}) if isinstance(other, Tensor) else None


# A quotient makes a jump of a kink: x / |x| is taken as sign x, which is also defined at 0.


def _factors(call: Modes, x: Operand) -> list[Operand]:
    name, args = call.origin(x)
    if name in ("mul", "rmul", "multiply") and len(args) == 2:
        return [factor for part in args for factor in _factors(call, part)]
    return [-1, *_factors(call, args[0])] if name in ("neg", "negative") else [x]


def _magnitude_of(call: Modes, value: Any) -> Tensor | None:
    """The x of |x|, however that is written."""
    name, args = call.origin(value)
    if name == "sqrt" or (name == "pow" and _is(args[-1], 0.5)):
        name, args = call.origin(args[0])
        twice = name == "mul" and call.number(args[0]) == call.number(args[1])
        name = "abs" if name == "square" or twice or (name == "pow" and _is(args[-1], 2)) else ""
    if name in ("abs", "absolute") or (name.endswith("norm") and value.numel() == args[0].numel()):
        return args[0] if args[0].is_floating_point() and name in _MAGNITUDES else None
    return None


_MAGNITUDES = "abs", "absolute", "norm", "linalg_norm", "linalg_vector_norm"


def _is(x: object, number: float) -> bool:
    return isinstance(x, int | float) and x == number


def _quotient(call: Modes, a: Any, other: Any, rounding_mode: str | None = None) -> Tensor | None:
    if rounding_mode:
        return _rounded(rounding_mode, call, a, other)
    if call.number(other) is None:
        return None
    above, below, signs = _factors(call, a), _factors(call, other), []
    for own, opposite in (below, above), (above, below):
        for k, factor in enumerate(own):
            ramp = own is above and call.origin(factor)[0] == "relu"
            x = call.origin(factor)[1][0] if ramp else _magnitude_of(call, factor)
            if x is None:
                continue
            match = [j for j, y in enumerate(opposite) if call.number(y) == call.number(x)]
            if match or own is below:
                sign = _sign(call, x, "sign" if match else "a divisor").reshape_as(factor)  # type: ignore[arg-type]
                signs.append((sign + 1) / 2 if ramp else sign)
                own[k] = 1 if match else x.reshape_as(sign)
            if match:
                opposite[match[0]] = torch.ones_like(x)
    if not signs:
        return None
    quotient = reduce(operator.mul, [*signs, *above]) / reduce(operator.mul, below)
    return torch.as_tensor(quotient).to(torch.result_type(a, other))


_SPELLINGS: dict[str, Callable[..., Any]] = {
    "gt greater": partial(_compared, operator.gt),
    "ge greater_equal": partial(_compared, operator.ge),
    "lt less": partial(_compared, operator.lt),
    "le less_equal": partial(_compared, operator.le),
    "signbit": lambda call, x: call.side("signbit", x, 0) < 0.5,
    "sign sgn": _sign,
    "heaviside": _heaviside,
    "copysign": _copysign,
    "atan2 arctan2": _atan2,
    "threshold": _threshold,
    "hardshrink": _hardshrink,
    "floor floor_divide floordiv ifloordiv": partial(_rounded, "floor"),
    "ceil": partial(_rounded, "ceil"),
    "round": lambda call, x, decimals=0: _rounded("round", call, x, 10**-decimals) * 10**-decimals,
    "trunc fix": partial(_rounded, "trunc"),
    "remainder mod imod": partial(_remainder, "floor"),
    "fmod frac": partial(_remainder, "trunc"),
    "bucketize": _bucket,
    "searchsorted": lambda call, boundaries, x, **more: _bucket(call, x, boundaries, **more),
    **{name: partial(_unfollowed, name) for name in ("argmax", "argmin", "argsort")},
    "div divide truediv true_divide": _quotient,
    "rdiv rtruediv": lambda call, x, other: _quotient(call, other, x),
    "reciprocal": lambda call, x: _quotient(call, 1, x),
    "pow": lambda call, x, exponent: _quotient(call, 1, x) if _is(exponent, -1) else None,
    "rmod": lambda call, x, other: _remainder("floor", call, other, x),
    "rfloordiv": lambda call, x, other: _rounded("floor", call, other, x),
    "abs absolute": lambda call, x: _leaky(call, x, -1),
    "relu": lambda call, x: _mixed(call, x, 0, x, 0),
    "leaky_relu": _leaky,
    "prelu": _prelu,
    "selu": _selu,
    "clamp clip": _clamp,
    "clamp_min": lambda call, x, min: _clamp(call, x, min),
    "clamp_max": lambda call, x, max: _clamp(call, x, None, max),
    "hardtanh": lambda call, x, min_val=-1, max_val=1: _clamp(call, x, min_val, max_val),
    "relu6": lambda call, x: _clamp(call, x, 0, 6),
    "max maximum": partial(_bounded, "min"),
    "min minimum": partial(_bounded, "max"),
}
RULES = {name: rule for names, rule in _SPELLINGS.items() for name in names.split()}
_CASTS = frozenset({"to", "type", "type_as", "long", "int", "short", "char", "byte"})
_INTEGERS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8
CONSTANT = frozenset({"sign", "sgn", "floor", "ceil", "round", "trunc", "fix", "floordiv"})
"""Between their jumps these depend on nothing."""


def from_modes(
    call: Modes, func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """The result of a torch function, or None if it does not switch."""
    if name in _CASTS and args[0].is_floating_point():
        cast = func(*args, **kwargs)
        integer = type(cast) is int or getattr(cast, "dtype", None) in _INTEGERS
        return func(_rounded("trunc", call, args[0]), *args[1:], **kwargs) if integer else None
    if name not in RULES:
        return None
    options = {k: x for k, x in kwargs.items() if k not in ("inplace", "out", "input")}
    args = (*args, kwargs["input"]) if "input" in kwargs else args
    if any(isinstance(x, Tensor) and x.is_complex() for x in (*args, *options.values())):
        return None
    return RULES[name](call, *args, **options) if _fits(name, len(args), *options) else None


@cache
def _fits(name: str, count: int, *keywords: str) -> bool:
    """Not if this is another overload, such as the maximum of all elements."""
    try:
        signature(RULES[name]).bind(None, *range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True
