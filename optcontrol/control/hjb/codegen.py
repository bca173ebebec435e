"""Arithmetic that writes itself down as Python source, for numba to compile.

Whatever does not depend on a `Traced` value is computed at once by numpy, and reaches the source
as a coefficient. So the source holds only numbers and names made here, and the drift's sines and
cosines stay out of the innermost loop.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from optcontrol._core.types import Floats
from optcontrol.backends.numpy_operations import NumpyOperations
from optcontrol.backends.operations import Operations


def _operator(template: str) -> Callable[..., Traced]:
    return lambda self, *other: self.trace.emit(template, self, *other)


@dataclass(frozen=True, eq=False)
class Traced:
    trace: Trace
    name: str

    __array_ufunc__ = None  # numpy defers to the reflected operators

    __add__ = __radd__ = _operator("{} + {}")
    __mul__ = __rmul__ = _operator("{} * {}")
    __sub__, __rsub__ = _operator("{} - {}"), _operator("{1} - {0}")
    __truediv__, __rtruediv__ = _operator("{} / {}"), _operator("{1} / {0}")
    __and__ = __rand__ = _operator("{} & {}")
    __or__ = __ror__ = _operator("{} | {}")
    __xor__ = __rxor__ = _operator("{} ^ {}")
    __eq__, __ne__ = _operator("{} == {}"), _operator("{} != {}")  # type: ignore[assignment]
    __lt__, __gt__ = _operator("{} < {}"), _operator("{} > {}")
    __le__, __ge__ = _operator("{} <= {}"), _operator("{} >= {}")
    __neg__, __abs__ = _operator("-{}"), _operator("abs({})")


Term: TypeAlias = Traced | Floats


class Trace(NumpyOperations):
    """The elementwise operations that a `Program` needs. In the source, `real` is the precision."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: dict[str, Traced] = {}
        self.coefficients: list[Floats] = []
        """The source calls these c0, c1, …"""

    @property
    def lines(self) -> list[str]:
        return [f"{value.name} = {code}" for code, value in self._lines.items()]

    def named(self, name: str) -> Traced:
        return Traced(self, name)

    def spell(self, x: Any) -> str:
        if isinstance(x, Traced):
            return x.name
        if type(x) is bool:
            return str(x)
        if type(x) in (int, float) and math.isfinite(x):
            return f"real({x!r})"
        index = next((k for k, c in enumerate(self.coefficients) if c is x), len(self.coefficients))
        self.coefficients[index : index + 1] = [x]
        return f"(c{index} != 0)" if np.asarray(x).dtype == bool else f"c{index}"

    def emit(self, template: str, *arguments: Term) -> Traced:
        code = template.format(*map(self.spell, arguments))
        return self._lines.setdefault(code, Traced(self, f"v{len(self._lines)}"))

    def apply(self, name: str, *arguments: Any) -> Any:
        if not any(isinstance(x, Traced) for x in arguments):
            return super().apply(name, *arguments)
        return self.emit(f"math.{name}({', '.join(['{}'] * len(arguments))})", *arguments)

    maximum, minimum = Operations.maximum, Operations.minimum

    def where(self, mask: Any, a: Any, b: Any) -> Any:
        if type(mask) is bool or not any(isinstance(x, Traced) for x in (mask, a, b)):
            return super().where(mask, a, b)
        return self.emit("select({}, {}, {})", mask, a, b)
