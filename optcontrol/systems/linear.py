"""The linear part L of y′ = Ly + N(t, y), with the two ways of taking a stiff step of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from math import factorial
from typing import Any

import numpy as np

from optcontrol._core.arrays import as_array, is_complex
from optcontrol.backends.eager import DenseMatrix, EagerOperations
from optcontrol.backends.operations import (
    UNIT_BLOCK,
    FullMatrix,
    Mask,
    Matrix,
    Operations,
    Scalar,
    Vector,
)
from optcontrol.systems.callables import Diagonal, Linear
from optcontrol.systems.layout import Layout

_SERIES_RADIUS, _SERIES_TERMS = 0.02, 7  # the first term left out is below 1e-16
_Doubled = tuple[Scalar, FullMatrix, FullMatrix]


class LinearPart(ABC):
    @abstractmethod
    def __call__(self, y: Vector) -> Vector:
        """Ly."""

    @abstractmethod
    def solve(self, h: Scalar, b: Vector) -> Vector:
        """(I − hL)⁻¹ b."""

    def solver(self, h: Scalar) -> Callable[[Vector], Vector]:
        """`solve` for several b, with one factorisation."""
        return partial(self.solve, h)

    @abstractmethod
    def flow(self, h: Scalar, y: Vector, forcing: Vector) -> Vector:
        """The solution of y′ = Ly + forcing after a time h."""


class MatrixPart(LinearPart):
    """Factors and exponentials are kept while the step stays the same."""

    def __init__(self, ops: Operations, matrix: Matrix) -> None:
        self._ops, self._matrix = ops, matrix
        self._solver = ops.cached(lambda h: matrix.shifted(h, UNIT_BLOCK))
        self._exponentials = ops.cached(self._scale_and_square)

    def __call__(self, y: Vector) -> Vector:
        return self._matrix(y)

    def solve(self, h: Scalar, b: Vector) -> Vector:
        return self.solver(h)(b)

    def solver(self, h: Scalar) -> Callable[[Vector], Vector]:
        solve = self._solver(h)
        return lambda b: solve([b])[0]

    def flow(self, h: Scalar, y: Vector, forcing: Vector) -> Vector:
        change, integral = self._exponentials(h)
        return y + (change(y) + integral(forcing))

    def _scale_and_square(self, h: Scalar) -> tuple[FullMatrix, FullMatrix]:
        """exp(hL) − I, which keeps slow modes precise beside fast ones, and ∫₀ʰ exp(sL) ds."""
        ops, matrix = self._ops, self._matrix.full()
        size = abs(h) * matrix.norm()
        fraction = ops.while_loop(
            lambda x: (x * size > _SERIES_RADIUS) & (x > 1e-300), lambda x, _: x * 0.5, 1.0
        )
        scaled, identity = matrix * (h * fraction), matrix.identity()
        series = identity * (1 / factorial(_SERIES_TERMS))
        for k in range(_SERIES_TERMS - 1, 0, -1):
            series = series @ scaled + identity * (1 / factorial(k))

        def double(carry: _Doubled, _: Mask) -> _Doubled:
            fraction, change, integral = carry
            return 2 * fraction, change @ change + change * 2.0, integral @ change + integral * 2.0

        start: _Doubled = fraction, series @ scaled, series * (h * fraction)
        return ops.while_loop(lambda carry: carry[0] < 1, double, start)[1:]


class DiagonalPart(LinearPart):
    """Elementwise multiplication of one part of a state, in the part's own shape."""

    def __init__(self, ops: EagerOperations, values: Scalar, shape: tuple[int, ...]) -> None:
        self._ops, self._values, self._shape = ops, values, shape

    def _aligned(self, h: Any) -> Any:
        return h if isinstance(h, float) else h.reshape(self._shape)

    def __call__(self, y: Vector) -> Vector:
        return self._values * y

    def solve(self, h: Scalar, b: Vector) -> Vector:
        return b / (1 - self._aligned(h) * self._values)

    def flow(self, h: Scalar, y: Vector, forcing: Vector) -> Vector:
        ops, h = self._ops, self._aligned(h)
        z = h * self._values
        small = abs(z) < 1e-8
        safe = ops.where(small, 1.0, z)
        return ops.exp(z) * y + h * ops.where(small, 1 + z / 2, ops.expm1(safe) / safe) * forcing


class DeclaredPart(LinearPart):
    """The linear part that a `Semilinear` declares, applied to each part of the state."""

    def __init__(self, layout: Layout, linear: Linear) -> None:
        count = len(layout.shapes)
        declared = linear if layout.is_tuple and isinstance(linear, tuple) else (linear,) * count
        if len(declared) != count:
            raise ValueError(f"The state has {count} parts, but linear has {len(declared)}.")
        self._layout = layout
        self._parts = [
            self._part(*item) for item in zip(declared, layout.shapes, layout.complex, strict=True)
        ]

    def _part(self, linear: Linear, shape: tuple[int, ...], complex_state: bool) -> LinearPart:
        ops, batch = self._layout.ops, self._layout.batch
        values: Any = linear.values if isinstance(linear, Diagonal) else linear
        if isinstance(values, int | float):
            return DiagonalPart(ops, float(values), batch + (1,) * len(shape))
        values = as_array(values)
        if is_complex(values) and not complex_state:
            raise TypeError("The linear part is complex, but y0 is real. Give a complex y0.")
        values = ops.array(values, (ops.array(0.0) * 1j).dtype if complex_state else None)
        if isinstance(linear, Diagonal) or values.ndim == 0:
            if np.broadcast_shapes(values.shape, batch + shape) == batch + shape:
                return DiagonalPart(ops, values, batch + (1,) * len(shape))
        elif values.shape == shape[-1:] * 2:
            return MatrixPart(ops, DenseMatrix(ops, values))
        raise ValueError(
            f"A linear part of shape {tuple(values.shape)} does not fit a state of shape "
            f"{batch + shape}. Give a number, a square matrix for the last axis, or oc.Diagonal."
        )

    def _each(self, act: Callable[..., Vector], *vectors: Vector) -> Vector:
        layout = self._layout
        states = [layout.parts(layout.unpack(vector)) for vector in vectors]
        return layout.pack(layout.join(map(act, self._parts, *states)))

    def __call__(self, y: Vector) -> Vector:
        return self._each(lambda part, x: part(x), y)

    def solve(self, h: Scalar, b: Vector) -> Vector:
        return self._each(lambda part, x: part.solve(h, x), b)

    def flow(self, h: Scalar, y: Vector, forcing: Vector) -> Vector:
        return self._each(lambda part, x, g: part.flow(h, x, g), y, forcing)
