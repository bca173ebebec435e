"""The functions of `scipy.special`, called from native code through their Cython interface."""

from __future__ import annotations

import ctypes
import re
from functools import cache

from llvmlite import ir

from optcontrol.backends.llvm.emitter import DOUBLE, Emitter
from optcontrol.backends.llvm.values import Number, Scalar

PREFIX = "scipy.special."
"""How the names of these functions begin in a module."""

_RESULTS = {"airy": 4, "sici": 2, "fresnel": 2}  # those that write their results through pointers


def special(emitter: Emitter, name: str, *arguments: Number) -> Scalar:
    """Emit a call for each lane. A name such as "airy:1" picks one of several results."""
    function, _, index = name.partition(":")
    values = [emitter.scalar(x).ir for x in arguments]

    def call(lane: int) -> ir.Value:
        given = [emitter.lane(value, lane) for value in values]
        if not index:  # Cython adds a flag to each signature that has a result
            return emitter.call_external(PREFIX + function, [*given, ir.IntType(32)(0)])
        results = [emitter.allocate(DOUBLE) for _ in range(_RESULTS[function])]
        emitter.call_external(PREFIX + function, [*given, *results], ir.VoidType())
        return emitter.builder.load(results[int(index)], typ=DOUBLE)

    return emitter.gather(call)


@cache
def address(symbol: str) -> int:
    """Where the version of a function for float64 lies in this process."""
    from scipy import LowLevelCallable
    from scipy.special import cython_special

    exported = re.compile(rf"(__pyx_fuse_[\d_]+)?{symbol.removeprefix(PREFIX)}")
    versions = (
        LowLevelCallable.from_cython(cython_special, name)
        for name in filter(exported.fullmatch, cython_special.__pyx_capi__)
    )
    real = next(x for x in versions if not re.search("complex|float|long", x.signature))
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return int(pointer(real.function, real.signature.encode()))
