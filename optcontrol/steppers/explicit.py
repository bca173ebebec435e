"""Explicit Runge–Kutta methods."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.polynomial import Polynomial

from optcontrol.backends.operations import Block, Scalar, Vector
from optcontrol.steppers import coefficients
from optcontrol.steppers.base import Step, StepperWithMemory
from optcontrol.steppers.tableau import Tableau, WeightRows, Weights, as_block
from optcontrol.steppers.traits import Traits

if TYPE_CHECKING:
    from optcontrol.steppers.field import Field


@dataclass(frozen=True)
class Interpolation:
    """For each power of θ, the weights of the stages, after any that only the interpolant needs."""

    weights: Block
    extra_stages: Block = ()

    @classmethod
    def hermite(
        cls, b: Sequence[float], bubbles: WeightRows = (), extra: WeightRows = ()
    ) -> Interpolation:
        """The cubic through both ends' states and slopes, plus θ²(1−θ)², θ³(1−θ)², θ³(1−θ)³, …"""
        stages = np.eye(len(b) + len(extra))
        change, first, last = b @ stages[: len(b)], stages[0], stages[len(b) - 1]
        terms = [change, first - change, 2 * change - first - last, *bubbles]
        weights, basis = np.zeros((len(terms) + 1, len(stages))), Polynomial([1])
        for k, term in enumerate(terms):
            basis *= Polynomial([1, -1] if k % 2 else [0, 1])
            weights[: k + 2] += np.outer(basis.coef.astype(float), term)
        return cls(as_block(weights[1:]), tuple(tuple(map(float, row)) for row in extra))


@dataclass(frozen=True)
class ExplicitRungeKutta(StepperWithMemory):
    """If the last stage is the new state, its slope is remembered as the next step's first."""

    tableau: Tableau
    interpolation: Interpolation | None = field(default=None, hash=False, repr=False)

    @property
    def traits(self) -> Traits:
        return self.tableau.traits

    @cached_property
    def _rows(self) -> list[tuple[float, tuple[float, ...]]]:
        return [(self.tableau.c[i], row[:i]) for i, row in enumerate(self.tableau.a)][1:]

    @cached_property
    def _first_same_as_last(self) -> bool:
        return self.tableau.a[-1] == self.tableau.b

    def start(self, f: Field, t: Scalar, y: Vector) -> tuple[Vector, ...]:
        return (f(t, y),) if self._first_same_as_last and f.context.adaptive else ()

    def slope(self, f: Field, t: Scalar, y: Vector, memory: tuple[Vector, ...]) -> Vector:
        return memory[0] if memory else f(t, y)

    def resume(
        self, f: Field, t: Scalar, y: Vector, dt: Scalar, memory: tuple[Vector, ...]
    ) -> Step:
        combine, stages, slopes = f.ops.combine, [y], f.ops.terms(y, len(self.tableau.b))
        slopes.append(self.slope(f, t, y, memory))
        spare = self._first_same_as_last and not memory  # a fixed step may not need its last slope
        for c, row in self._rows[:-1] if spare else self._rows:
            stages.append(combine(row, slopes, dt, y))
            slopes.append(f(t + c * dt, stages[-1]))
        y_new = stages[-1] if memory else combine(self.tableau.b[: len(slopes)], slopes, dt, y)

        def all_slopes() -> list[Vector]:
            return [*slopes, f(t + dt, y_new)] if spare else slopes

        def error() -> Vector:
            return self._error(f, y, y_new, dt, all_slopes())

        def interpolant() -> list[Vector]:
            assert self.interpolation is not None
            extended = [*all_slopes()]
            for row in self.interpolation.extra_stages:
                extended.append(f(t + sum(row) * dt, combine(row, extended, dt, y)))
            return [combine(row, extended, dt) for row in self.interpolation.weights]

        def end_slopes() -> tuple[Vector, Vector]:
            first, at_end = dt * slopes[0], self.tableau.c[len(slopes) - 1] == 1
            return first, dt * slopes[-1] if at_end else 2 * (y_new - y) - first

        def stiffness() -> Scalar:
            """The last two stages are at one time, so their difference probes the Jacobian."""
            scale = f.scale(y, y_new)
            apart, pull = (stages[-1] - stages[-2]) / scale, (slopes[-2] - slopes[-1]) / scale
            ops, apart, pull = f.ops, f.dynamics.head(apart), f.dynamics.head(pull)
            gap, force, along = ops.dot_each((apart, apart), (pull, pull), (apart, pull))
            square = gap + 1e-300
            return ops.maximum(dt * along / square, abs(dt) * ops.sqrt(force / square) / 2)

        return Step(
            y_new,
            error=error if self.tableau.b_error else None,
            interpolant=interpolant if self.interpolation else None,
            memory=(slopes[-1],) if memory else (),
            stiffness=stiffness if memory and self.tableau.c[-2] == 1 else None,
            end_slopes=end_slopes,
        )

    def _error(
        self, f: Field, y: Vector, y_new: Vector, dt: Scalar, slopes: Sequence[Vector]
    ) -> Vector:
        return f.ops.combine(self.tableau.b_error or (), slopes, dt)


_THIRD_ORDER_ERROR = tuple(map(float, coefficients.DOP853_ERROR_3))
_FLOOR = 0.06  # on a scalar problem, the rejections that it saves pay for the steps it shortens


class Dop853(ExplicitRungeKutta):
    """Its estimates of orders 5 and 3 are blended into one that behaves as order 7.

    Hairer's blend goes as the square of the fifth-order estimate, so where that passes through zero
    it accepts steps that are far too long. It is kept above a multiple of the third-order estimate
    squared over the step's motion, which has nearly its order and vanishes elsewhere.
    """

    @cached_property
    def traits(self) -> Traits:
        return replace(self.tableau.traits, error_order=7)

    def _error(
        self, f: Field, y: Vector, y_new: Vector, dt: Scalar, slopes: Sequence[Vector]
    ) -> Vector:
        ops, scale = f.ops, f.scale(y, y_new)
        fifth = abs(super()._error(f, y, y_new, dt, slopes))
        third = abs(ops.combine(_THIRD_ORDER_ERROR, slopes, dt))
        high, low = ops.largest_each(fifth / scale, third / scale)
        blend = fifth * (high / ops.sqrt(high * high + 0.01 * low * low + 1e-300))
        motion = ops.like_state(abs(dt)) * (abs(slopes[0]) + abs(slopes[-1])) + third + ops.tiny
        return ops.maximum(blend, _FLOOR * third * (third / motion))


def _pair(
    a: WeightRows,
    b_error: Weights,
    bubbles: WeightRows = (),
    extra: WeightRows = (),
    kind: type = ExplicitRungeKutta,
) -> ExplicitRungeKutta:
    tableau = Tableau.of(a, [*a[-1], 0], b_error)
    return kind(tableau, Interpolation.hermite(tableau.b, bubbles, extra))


EULER = ExplicitRungeKutta(Tableau.of([[]], [1]))
HEUN = ExplicitRungeKutta(Tableau.of([[], [1]], [1 / 2, 1 / 2]))
MIDPOINT = ExplicitRungeKutta(Tableau.of([[], [1 / 2]], [0, 1]))
RK4 = ExplicitRungeKutta(
    Tableau.of([[], [1 / 2], [0, 1 / 2], [0, 0, 1]], [1 / 6, 1 / 3, 1 / 3, 1 / 6])
)
BOSH3 = _pair(coefficients.BOSH3_A, coefficients.BOSH3_EMBEDDED)
DOPRI5 = _pair(coefficients.DOPRI5_A, coefficients.DOPRI5_EMBEDDED, coefficients.DOPRI5_BUBBLES)
TSIT5 = _pair(coefficients.TSIT5_A, coefficients.TSIT5_ERROR, coefficients.TSIT5_BUBBLES)
DOP853 = _pair(
    coefficients.DOP853_A,
    coefficients.DOP853_ERROR_5,
    coefficients.DOP853_BUBBLES,
    coefficients.DOP853_EXTRA_STAGES,
    kind=Dop853,
)
