"""numpy's and scipy's elementwise functions on the graph, by the names of their ufuncs."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from optcontrol._core.errors import TracingError
from optcontrol.graph.nodes import ONE, ZERO, Node, apply, broadcast, number, sign, truth, where
from optcontrol.graph.table import OPERATIONS, call


class Complex(NamedTuple):
    real: Node
    imag: Node


Number: TypeAlias = Node | Complex


def parts(x: Number) -> tuple[Node, ...]:
    return x if isinstance(x, Complex) else (x,)


def by_parts(function: Callable[[Node], Node], x: Number) -> Number:
    """Apply what is linear over the reals."""
    return Complex(function(x.real), function(x.imag)) if isinstance(x, Complex) else function(x)


def as_complex(x: Number) -> Complex:
    return x if isinstance(x, Complex) else Complex(number(x), broadcast(ZERO, x.size))


def _remainder(a: Node, b: Node) -> Node:
    """It has the sign of the divisor, as in Python."""
    rest = call("fmod", a, b)
    signed = where((rest < 0) ^ (b < 0), rest + b, rest)
    return where(call("eq", rest, 0), call("copysign", 0, b), signed)


def _floor_quotient(a: Node, b: Node) -> Node:
    rest = call("fmod", a, b)
    whole = call("rint", (a - rest) / b) - number(call("ne", rest, 0) & ((rest < 0) ^ (b < 0)))
    return where(call("eq", b, 0), a / b, whole)


def _is_nan(x: Node) -> Node:
    return apply("ne", x, x)


def _extreme(op: str, nan_wins: bool) -> Callable[[Node, Node], Node]:
    return lambda a, b: where(_is_nan(b if nan_wins else a), b, apply(op, a, b))


def _log_add_exp(a: Node, b: Node) -> Node:
    return where(apply("eq", a, b), a + math.log(2), apply("maximum", a, b) + _soft(a - b))


def _soft(x: Node) -> Node:
    return call("log1p", call("exp", -abs(x)))


def _select(mask: Node, a: Number, b: Number) -> Number:
    if isinstance(a, Complex) or isinstance(b, Complex):
        return Complex(*map(partial(where, truth(mask)), as_complex(a), as_complex(b)))
    return where(truth(mask), *((a, b) if a.boolean and b.boolean else (number(a), number(b))))


_NUMPY_NAMES = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "negative": "neg",
    "absolute": "abs",
    "fabs": "abs",
    "less": "lt",
    "less_equal": "le",
    "equal": "eq",
    "not_equal": "ne",
    "digamma": "psi",
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
_REAL: dict[str, Callable[..., Node]] = {
    **{name: partial(apply, name) for name in OPERATIONS},
    **{name: partial(apply, op) for name, op in _NUMPY_NAMES.items()},
    **{f"{x}{n}": partial(call, f"{x}v", n) for x in "jyik" for n in (0, 1)},
    "power": operator.pow,
    "float_power": operator.pow,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "positive": lambda x: x,
    "conjugate": lambda x: x,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "cbrt": lambda x: call("copysign", abs(x) ** (1 / 3), x),
    "exp2": lambda x: call("pow", 2, x),
    "remainder": _remainder,
    "floor_divide": _floor_quotient,
    "maximum": _extreme("maximum", nan_wins=True),
    "minimum": _extreme("minimum", nan_wins=True),
    "fmax": _extreme("maximum", nan_wins=False),
    "fmin": _extreme("minimum", nan_wins=False),
    "sign": sign,
    "heaviside": lambda x, at_zero: where(call("eq", x, 0), at_zero, (sign(x) + 1) / 2),
    "deg2rad": lambda x: math.pi / 180 * x,
    "radians": lambda x: math.pi / 180 * x,
    "rad2deg": lambda x: 180 / math.pi * x,
    "degrees": lambda x: 180 / math.pi * x,
    "logaddexp": _log_add_exp,
    "isnan": _is_nan,
    "signbit": lambda x: call("copysign", 1, x) < 0,
    "isinf": lambda x: call("eq", abs(x), math.inf),
    "isfinite": lambda x: abs(x) < math.inf,
    "sinc": lambda x: where(call("eq", x, 0), 1, call("sin", math.pi * x) / (math.pi * x)),
    "angle": lambda x: call("atan2", 0, x),
    "expit": lambda x: 1 / (1 + call("exp", -x)),
    "logit": lambda x: call("log", x / (1 - x)),
    "exprel": lambda x: where(call("eq", x, 0), 1, call("expm1", x) / x),
    "ndtr": lambda x: call("erfc", -math.sqrt(0.5) * x) / 2,
    "exp1": lambda x: where(x < 0, math.nan, -call("expi", -x)),
}
_LOGICAL: dict[str, Callable[..., Node]] = {
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "logical_not": operator.invert,
}
# What numpy computes when every argument is a truth value.
_OF_TRUTHS = {
    **dict.fromkeys(("bitwise_and", "multiply", "minimum"), "logical_and"),
    **dict.fromkeys(("bitwise_or", "add", "maximum"), "logical_or"),
    "bitwise_xor": "logical_xor",
    "invert": "logical_not",
}


def _product(a: Complex, b: Complex) -> Complex:
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _quotient(a: Complex, b: Complex) -> Complex:
    """Scaled, so that the divisor's square does not overflow."""
    size = abs(b.real) + abs(b.imag)
    unit = Complex(b.real / size, -b.imag / size)
    divisor = b.real * unit.real - b.imag * unit.imag
    return Complex(*(x / divisor for x in _product(a, unit)))


def _exponential(z: Complex) -> Complex:
    size = ONE if z.real is ZERO else call("exp", z.real)
    return Complex(size * call("cos", z.imag), size * call("sin", z.imag))


def _trigonometric(own: str, other: str, x: Node, y: Node) -> Complex:
    return Complex(call(own, x) * call("cosh", y), call(other, x) * call("sinh", y))


def _logarithm(z: Complex) -> Complex:
    return Complex(call("log", call("hypot", *z)), call("atan2", z.imag, z.real))


def _power(base: Complex, exponent: Complex) -> Complex:
    whole = exponent.real.value
    if whole is None or whole % 1 or exponent.imag is not ZERO:
        power = _exponential(_product(exponent, _logarithm(base)))
        at_zero = call("eq", abs(base.real) + abs(base.imag), 0) & (exponent.real > 0)
        return Complex(*(where(at_zero, 0, x) for x in power))
    result = one = as_complex(broadcast(ONE, base.real.size))
    for _ in range(int(abs(whole))):
        result = _product(result, base)
    return _quotient(one, result) if whole < 0 else result


_COMPLEX: dict[str, Callable[..., Number]] = {
    "add": lambda a, b: Complex(a.real + b.real, a.imag + b.imag),
    "subtract": lambda a, b: Complex(a.real - b.real, a.imag - b.imag),
    "negative": lambda z: Complex(-z.real, -z.imag),
    "positive": lambda z: z,
    "conjugate": lambda z: Complex(z.real, -z.imag),
    "multiply": _product,
    "square": lambda z: _product(z, z),
    "divide": _quotient,
    "power": _power,
    "sqrt": lambda z: _power(z, Complex(ONE / 2, ZERO)),
    "absolute": lambda z: call("hypot", *z),
    "angle": lambda z: call("atan2", z.imag, z.real),
    "exp": _exponential,
    "log": _logarithm,
    "reciprocal": lambda z: _quotient(Complex(ONE, ZERO), z),
    "sin": lambda z: _trigonometric("sin", "cos", z.real, z.imag),
    "cos": lambda z: _trigonometric("cos", "sin", z.real, -z.imag),
    "equal": lambda a, b: apply("eq", a.real, b.real) & apply("eq", a.imag, b.imag),
    "not_equal": lambda a, b: apply("ne", a.real, b.real) | apply("ne", a.imag, b.imag),
}


def applied(name: str, arguments: Sequence[Number]) -> Number:
    """The function with this name, on vectors of one size and scalars."""
    if name == "where":
        mask, a, b = arguments
        return _select(mask if isinstance(mask, Node) else abs(mask.real) + abs(mask.imag), a, b)
    reals = [x for x in arguments if type(x) is Node]
    if len(reals) < len(arguments):
        if name in _COMPLEX:
            return _COMPLEX[name](
                *(x if isinstance(x, Complex) else Complex(number(x), ZERO) for x in arguments)
            )
        raise TracingError(f"it takes {name} of a complex number")
    if name in ("absolute", "floor", "ceil", "trunc") and reals[0].boolean:
        return reals[0]
    if name in _OF_TRUTHS and all(x.boolean for x in reals):
        name = _OF_TRUTHS[name]
    if name in _LOGICAL:
        return _LOGICAL[name](*map(truth, reals))
    if name not in _REAL:
        raise TracingError(f"it calls {name}, which has no compiled form")
    return _REAL[name](*map(number, reals))
