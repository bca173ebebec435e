"""The functions of `scipy.special`, called from native code through their Cython interface."""

from __future__ import annotations

from optcontrol.backends.llvm import ir
from optcontrol.backends.llvm.emitter import Emitter
from optcontrol.backends.llvm.ir import DOUBLE, INT32, VOID
from optcontrol.backends.llvm.splines import tabulated
from optcontrol.backends.llvm.values import Number, Scalar
from optcontrol.graph.table import Tabulated

_PREFIX = "scipy.special.cython_special."
_RESULTS = {"airy": 4, "sici": 2, "fresnel": 2}  # those that write their results through pointers


def special(emitter: Emitter, name: str, *arguments: Number) -> Scalar:
    """Emit a call for each lane. A name such as "airy:1" picks one of several results."""
    if isinstance(name, Tabulated):
        return tabulated(emitter, name, *arguments)
    function, _, index = name.partition(":")
    values = [emitter.scalar(x).ir for x in arguments]

    def call(lane: int) -> ir.Value:
        given = [emitter.lane(value, lane) for value in values]
        if not index:  # Cython adds a flag to each signature that has a result
            return emitter.call_external(_PREFIX + function, [*given, INT32(0)])
        results = [emitter.allocate(DOUBLE) for _ in range(_RESULTS[function])]
        emitter.call_external(_PREFIX + function, [*given, *results], VOID)
        return emitter.builder.load(results[int(index)], DOUBLE)

    return emitter.gather(call)
