"""Where the functions that compiled code calls by name lie in this process."""

from __future__ import annotations

import ctypes
import re
from functools import cache
from importlib import import_module

from optcontrol.backends.llvm.linear import callbacks

PREFIXES = "scipy.", callbacks.PREFIX
"""How their names begin."""


@cache
def address(symbol: str) -> int:
    """A function of scipy's is named after its Cython module, and is the version for float64."""
    if symbol.startswith(callbacks.PREFIX):
        return callbacks.address(symbol)
    from scipy import LowLevelCallable

    path, _, function = symbol.rpartition(".")
    module, exported = import_module(path), re.compile(rf"(__pyx_fuse_[\d_]+)?{function}")
    versions = (
        LowLevelCallable.from_cython(module, name)
        for name in filter(exported.fullmatch, module.__pyx_capi__)
    )
    real = next(x for x in versions if not re.search("complex|float|long", x.signature))
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return int(pointer(real.function, real.signature.encode()))
