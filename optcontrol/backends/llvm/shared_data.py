"""The operations of a graph that read, search or mark the data that all rows share."""

from __future__ import annotations

from collections.abc import Callable

from optcontrol.backends.llvm import ir
from optcontrol.backends.llvm.emitter import Counter, Emitter
from optcontrol.backends.llvm.ir import DOUBLE, INTEGER
from optcontrol.backends.llvm.values import Index, Scalar


def _index(emitter: Emitter, number: ir.Value) -> Index:
    return Index(emitter, emitter.builder.fptosi(number, INTEGER))


def _read(emitter: Emitter, data: ir.Value, *positions: Scalar) -> Scalar:
    """The number at their sum. Each is made an integer by itself, so reads can share that work."""

    def one(lane: int) -> ir.Value:
        address = data
        for position in positions:
            address = emitter.offset(address, _index(emitter, emitter.lane(position.ir, lane)))
        return emitter.builder.load(address, DOUBLE)

    return emitter.gather(one)


def _search(emitter: Emitter, data: ir.Value, *arguments: Scalar) -> Scalar:
    """By bisection, the last of `count` sorted numbers from `position` on that is at most x.

    The result is its index, and 0 if there is none.
    """

    def bisect(data: ir.Value, x: ir.Value, position: ir.Value, count: ir.Value) -> ir.Value:
        builder, knots = emitter.builder, emitter.offset(data, _index(emitter, position))
        low, remaining = Counter(emitter, 0), Counter(emitter, _index(emitter, count))
        with emitter.repeat(lambda: 1 - remaining.get() < 0):
            half = Index(emitter, builder.lshr(remaining.get().ir, INTEGER(1)))
            middle = low.get() + half
            knot = builder.load(emitter.offset(knots, middle), DOUBLE)
            reached = builder.compare("fcmp ole", knot, x)
            low.set(Index(emitter, builder.select(reached, middle.ir, low.get().ir)))
            remaining.set(remaining.get() - half)
        return builder.sitofp(low.get().ir, DOUBLE)

    def one(lane: int) -> ir.Value:
        given = [data, *(emitter.lane(x.ir, lane) for x in arguments)]
        return emitter.subroutine("search", bisect, given, DOUBLE, inline=False)

    return emitter.gather(one)


def _checked(emitter: Emitter, data: ir.Value, x: Scalar, fault: Scalar) -> Scalar:
    """Set the first number of the data to 1 if the fault is not 0."""
    with emitter.branch(fault != 0):
        emitter.builder.store(DOUBLE(1.0), data)
    return x


DATA_OPERATIONS: dict[str, Callable[..., Scalar]] = {
    "read": _read,
    "search": _search,
    "checked": _checked,
}
