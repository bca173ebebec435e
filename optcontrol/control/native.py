"""Sympy expressions compiled for evaluation at many points."""

from collections.abc import Iterable, Sequence

import sympy as sp

from optcontrol.backends.llvm.function import NativeFunction
from optcontrol.graph.from_sympy import to_program


def native(
    expressions: Iterable[sp.Basic], symbols: Sequence[sp.Basic], lanes: int | None = None
) -> NativeFunction:
    return NativeFunction(to_program(expressions, symbols), len(symbols), lanes)
