"""Elementary functions that run in SIMD lanes, where the C library would take them one by one.

Each reduces its argument to a short interval and sums a series there, to within two units in the
last place. Arguments beyond the reach of the reduction go to the C library.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import factorial

from optcontrol.backends.llvm import ir
from optcontrol.backends.llvm.emitter import Array, Emitter
from optcontrol.backends.llvm.ir import DOUBLE, INTEGER
from optcontrol.backends.llvm.special import special
from optcontrol.backends.llvm.values import Mask, Number, Scalar
from optcontrol.graph.table import OPERATIONS

# Constants split so that the leading parts times a modest integer are exact (Cody and Waite).
_HALF_PI = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)
_LOG_2 = (0.6931471803691238, 1.9082149292705877e-10)

_INTRINSICS = ("sqrt", "floor", "ceil", "trunc", "rint")


def elementary(emitter: Emitter, name: str, *arguments: Number) -> Scalar:
    """Emit the function that C's math library, or else `scipy.special`, calls `name`."""
    x = emitter.scalar(arguments[0])
    if name in _INTRINSICS:
        return _intrinsic(name, x)
    if emitter.element is not DOUBLE:
        return _in_double_precision(emitter, name, arguments)
    if name in OPERATIONS and OPERATIONS[name].special:
        return special(emitter, name, *arguments)
    if name not in SERIES or emitter.lanes == 1:
        return emitter.libm(name, *arguments)

    def body(argument: ir.Value) -> ir.Value:
        x = Scalar(emitter, argument)
        result = Array.allocate(emitter, 1)
        result[0], beyond = SERIES[name](x)
        with emitter.branch(beyond):
            exact = emitter.subroutine((name, "libm"), from_libm, [x.ir], emitter.real, False)
            result[0] = emitter.where(beyond, Scalar(emitter, exact), result[0])
        return result[0].ir

    def from_libm(argument: ir.Value) -> ir.Value:
        return emitter.libm(name, Scalar(emitter, argument)).ir

    return Scalar(emitter, emitter.subroutine(name, body, [x.ir], emitter.real))


def _in_double_precision(
    emitter: Emitter, name: str, arguments: Sequence[Scalar | float]
) -> Scalar:
    """A function of float32 numbers, which is computed in float64 and then rounded."""
    builder, wide = emitter.builder, emitter.in_double_precision()
    given = [Scalar(wide, builder.fpext(emitter.scalar(x).ir, wide.real)) for x in arguments]
    return Scalar(emitter, builder.fptrunc(elementary(wide, name, *given).ir, emitter.real))


def _intrinsic(name: str, x: Scalar) -> Scalar:
    return Scalar(x.emitter, x.emitter.intrinsic(name, x.ir))


def _polynomial(coefficients: Sequence[float], x: Scalar) -> Number:
    """Σ coefficients[k] xᵏ, by Horner's rule."""
    total: Number = 0.0
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def _reduce(x: Scalar, period: Sequence[float]) -> tuple[Scalar, Scalar]:
    """Return the nearest whole number of periods, and the remainder."""
    count = _intrinsic("rint", x * (1 / sum(period)))
    for part in period:
        x = x - count * part
    return count, x


def _sine(x: Scalar, quarter_turns: int = 0) -> tuple[Scalar, Mask]:
    count, r = _reduce(x, _HALF_PI)
    square = r * r
    odd = _polynomial([(-1) ** k / factorial(2 * k + 1) for k in range(1, 9)], square)
    cosine = _polynomial([(-1) ** k / factorial(2 * k) for k in range(9)], square)
    turns = (count + quarter_turns) * 0.25
    phase = turns - _intrinsic("floor", turns)
    value = x.emitter.where(abs(phase - 0.5) == 0.25, cosine, r + r * square * odd)
    return x.emitter.where(phase < 0.5, value, -value), abs(x) > 1e6


def _exponential_parts(x: Scalar) -> tuple[Scalar, Scalar]:
    """Return s and m with eˣ = s (1 + m), where s is a power of two."""
    emitter, builder = x.emitter, x.emitter.builder
    count, r = _reduce(x, _LOG_2)
    biased = builder.bitcast((count + (2.0**52 + 1023)).ir, emitter.bits)
    power = builder.bitcast(builder.shl(biased, emitter.constant(INTEGER, "52")), emitter.real)
    tail = _polynomial([1 / factorial(k) for k in range(2, 14)], r)
    return Scalar(emitter, power), r + r * r * tail


def _exponential(x: Scalar) -> tuple[Scalar, Mask]:
    power, excess = _exponential_parts(x)
    return power + power * excess, abs(x) > 700


def _hyperbolic_tangent(x: Scalar) -> tuple[Scalar, Mask]:
    where = x.emitter.where
    power, excess = _exponential_parts(2 * where(abs(x) > 20, 20.0, abs(x)))
    grown = (power - 1) + power * excess
    value = grown / (grown + 2)
    return where(x < 0, -value, value), x != x


def _logarithm(x: Scalar) -> tuple[Scalar, Mask]:
    emitter, builder = x.emitter, x.emitter.builder
    shift = emitter.constant(INTEGER, "52")
    exponent = builder.sub(
        builder.lshr(builder.bitcast((x * 2**0.5).ir, emitter.bits), shift),
        emitter.constant(INTEGER, "1023"),
    )
    scaled = builder.sub(builder.bitcast(x.ir, emitter.bits), builder.shl(exponent, shift))
    excess = Scalar(emitter, builder.bitcast(scaled, emitter.real)) - 1  # in [√½ − 1, √2 − 1]
    count = Scalar(emitter, builder.sitofp(exponent, emitter.real))
    s = excess / (excess + 2)  # log(1 + excess) = 2 artanh s
    tail = s * s * _polynomial([2 / (2 * k + 1) for k in range(1, 12)], s * s)
    value = count * _LOG_2[0] + (excess - s * (excess - tail) + count * _LOG_2[1])
    return value, ~((x > 1e-300) & (x < 1e300))


SERIES: dict[str, Callable[[Scalar], tuple[Scalar, Mask]]] = {
    "sin": _sine,
    "cos": lambda x: _sine(x, quarter_turns=1),
    "exp": _exponential,
    "tanh": _hyperbolic_tangent,
    "log": _logarithm,
}
"""Each gives its value, and where the argument is beyond its reach."""
